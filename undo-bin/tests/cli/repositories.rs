//! A git repository is whole after any undo or redo that succeeds.

/// A repository with one commit. `$COMMIT` makes a second.
const SITE: &str = r#"
needs git init -qb main; git config user.name x; git config user.email x@example.com
git config gc.auto 0; git config maintenance.auto false; echo .undo > .git/info/exclude
echo 1 > a; git add a; git commit -qm one; age
COMMIT='echo 2 >> a; mkdir d; echo new > d/b; git add a d; git commit -qm two'
sound() { git fsck --strict --no-dangling; git log --all --reflog -p > /dev/null; }
objects() { find .git/objects -type f | sort; }
subject() { git log -1 --format=%s "$@"; }
"#;

#[track_caller]
fn check(script: &str) {
    crate::support::check(&format!("{SITE}\n{script}"));
}

#[test]
fn objects_go_if_nothing_has_changed_but_cached_times() {
    check(
        r#"before=$(objects); run "$COMMIT"; after=$(objects)
        refresh() { index=$(cksum .git/index); touch -d "$1" a; git status -s; test "$(cksum .git/index)" != "$index"; }
        refresh 2001-01-01; undo-bin undo; sound; same "$(objects) $(subject) $(git status -s)" "$before one "
        refresh 2002-02-02; undo-bin redo; sound; same "$(objects) $(subject) $(git status -s)" "$after two ""#,
    );
}

#[test]
fn later_work_beside_the_commit_keeps_its_objects() {
    for later in [
        "git branch backup",
        "git tag light",
        "git tag -am note heavy",
        "git notes add -m note",
        "git commit-graph write --reachable",
        "git repack -q",
        "git worktree add -q --detach ../other",
    ] {
        check(&format!(
            r#"run "$COMMIT"; two=$(git rev-parse HEAD); {later}
            undo-bin undo; sound; same "$(subject) $(git show $two:d/b)" "one new"
            undo-bin redo; sound; same "$(subject)" two"#
        ));
    }
}

#[test]
fn later_work_on_top_of_the_commit_is_a_conflict_and_survives_force() {
    for later in [
        "echo 3 > c; git add c",
        "echo 3 > c; git add c; git commit -qm three; git branch keep",
        "echo 3 >> a; git stash -q",
        "git gc -q",
        "git checkout -qb topic",
    ] {
        check(&format!(
            r#"run "$COMMIT"; {later}; all=$(git log --all --format=%H; git ls-files -s)
            if [ "{later}" != "git checkout -qb topic" ]; then refused conflict undo-bin undo; fi
            undo-bin undo --force; sound; same "$(subject main)" one
            undo-bin redo; sound; same "$(git log --all --format=%H; git ls-files -s)" "$all""#
        ));
    }
}

#[test]
fn an_undo_by_path_takes_no_object_from_what_stays() {
    for path in [".git/objects .git/COMMIT_EDITMSG", ".git/refs", ".git/index", ".git/logs .git/objects", ".git", "d"] {
        check(&format!(
            r#"run "$COMMIT"; undo-bin undo -- {path}; sound
            undo-bin undo; sound; same "$(subject) $(git status -s)" "one ""#
        ));
    }
}

#[test]
fn a_commit_does_not_come_back_before_its_parent() {
    check(
        r#"run "$COMMIT"; run 'echo 3 > c; git add c; git commit -qm three'; undo-bin undo; undo-bin undo
        refused "git objects that have been deleted" undo-bin redo @2 --force; sound
        undo-bin redo @1; sound; undo-bin redo @2; sound; same "$(subject)" three"#,
    );
}

#[test]
fn a_ref_does_not_come_back_once_git_has_pruned_its_commit() {
    check(
        r#"run "$COMMIT"; git branch backup; undo-bin undo; git branch -D backup; git prune
        refused "git objects that have been deleted" undo-bin redo --force; sound; same "$(subject)" one"#,
    );
}

#[test]
fn an_undone_gc_keeps_the_pack_that_later_work_needs() {
    check(
        r#"run 'git gc -q'; git tag -am note heavy; git multi-pack-index write
        undo-bin undo; sound; same "$(subject heavy)" one"#,
    );
}

#[test]
fn undo_and_redo_keep_to_the_callers_work_tree() {
    check(
        r#"git worktree add -q other; mkdir other/sub
        run 'touch ours'; (cd other/sub; run 'touch theirs')
        undo-bin undo; test ! -e ours; test -e other/sub/theirs
        refused "nothing to undo in this work tree; entry @2" undo-bin undo
        (cd other; exits 0 undo-bin undo; has "$said" "(in sub)"; test ! -e sub/theirs)
        undo-bin redo; test -e ours; test ! -e other/sub/theirs
        refused "in this work tree" undo-bin redo
        undo-bin redo @2; undo-bin undo -- other; test -e ours; test ! -e other/sub/theirs"#,
    );
}

#[test]
fn no_head_is_left_on_a_branch_that_is_gone() {
    for (work, later, conflict) in [
        ("git branch k", "git checkout -q k", "HEAD has changed"),
        ("git branch k", "git worktree add -q tree k", "HEAD has changed"),
        ("git branch k; git pack-refs --all", "git checkout -q k", "HEAD has changed"),
        ("git checkout -qb k", "git branch -D main", "main has been removed"),
    ] {
        check(&format!("run '{work}'; age; {later}; refused '{conflict}' undo-bin undo; git rev-parse HEAD"));
    }
}

#[test]
fn a_head_goes_back_to_a_packed_branch_and_to_one_that_had_no_commit_yet() {
    check(
        r#"run 'git checkout -qb k'; git pack-refs; undo-bin undo; same "$(git branch --show-current)" main
        git checkout -q --orphan fresh; age; run 'git commit -qm first'; undo-bin undo
        same "$(git branch --show-current)" fresh"#,
    );
}

#[test]
fn a_head_goes_to_an_orphan_branch_and_past_one() {
    check(
        r#"run 'git checkout -q --orphan pages'; undo-bin undo; undo-bin redo; same "$(git branch --show-current)" pages
        run 'git checkout -q main'; git branch later; undo-bin undo --since @1; same "$(git branch --show-current)" main"#,
    );
}

#[test]
fn the_first_commits_of_a_repository_are_undone_one_by_one() {
    check(
        r#"mkdir new; cp .git/config config; cd new; git init -qb main; cp ../config .git; cd ..; age
        run 'cd new; git checkout -qb dev; git commit --allow-empty -qm 1'; run 'cd new; git commit --allow-empty -qm 2'; age
        undo-bin undo; undo-bin undo; same "$(git -C new branch --show-current)" main; undo-bin redo; undo-bin redo"#,
    );
}
