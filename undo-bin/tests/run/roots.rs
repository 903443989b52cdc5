//! Which directory becomes a root, and roots above other roots.

use crate::placement::check;
use crate::site::Site;

#[test]
fn a_root_keeps_working_when_another_is_made_above_it() {
    for place in ["", "--store .undo"] {
        let script = format!(
            r#"mkdir -p project/sub; echo old > project/f; inner=$(realpath project)
            (cd project; undo {place} run -- rm f); undo run -- touch other
            (cd project/sub; undo undo; undo run --hold h -- touch new; undo rollback h); same "$(cat project/f)" old
            for change in 'rm project/f' 'touch project/sub/new' 'chmod 700 project' 'mv conf project' 'rm -rf project'; do
                refused "the root \"$inner\"" undo run -- sh -c "$change"
            done
            echo '{{"op": "remove_tree", "path": "project"}}' > ../plan; refused "the root \"$inner\"" undo apply ../plan
            aborted undo run -- sh -c 'mv project moved; exit 9'; undo undo @1; test ! -e other
            refused "within the root" undo --root project/sub run -- true
            (cd project; undo run -- rm f; undo detach); undo run -- touch project/f"#
        );
        check(&Site::new(), &script);
    }
}

#[test]
fn a_root_that_has_lost_its_xattr_is_still_left_alone() {
    check(
        &Site::new(),
        r#"mkdir project; undo --root project run -- touch project/f; xattr 'os.removexattr("project", "user.undo.store")'
        refused "a store of its own" undo run -- rm project/f; undo --root project undo"#,
    );
}

#[test]
fn a_root_above_the_state_directory_leaves_the_stores_there_alone() {
    check(
        &Site::new(),
        r#"undo run -- rm conf; cd ..; refused "a store of its own" undo run -- rm -r state
        undo run -- cp -a state copy; undo undo; cd root; undo undo; cat conf"#,
    );
}

#[test]
fn a_git_work_tree_is_one_root() {
    check(
        &Site::new(),
        r#"git init -q; git add -A; git commit -qm a; mkdir -p web/deep; git worktree add -q ../linked; mkdir ../linked/sub
        echo '{"op": "mkdir", "path": "d"}' > ../plan; (cd web; refused "pass --root" undo apply ../../plan)
        (cd web/deep; undo run -- sh -c 'touch page; rm ../../conf'); linked; same "$(find web -name .undo)" ""
        undo undo; cat conf
        cd ../linked/sub; undo run -- touch f; test -d ../.undo -a ! -e .undo"#,
    );
}

#[test]
fn a_work_tree_that_is_no_project_is_no_root() {
    check(
        &Site::new(),
        r#"git init -q; mkdir a b ../c ../c/.git ../c/d; top=$PWD
        cd a; HOME=$top undo run -- touch f; linked
        cd ../b; GIT_CEILING_DIRECTORIES=$top undo run -- touch f; linked
        cd ../../c/d; undo run -- touch f; linked"#,
    );
}

#[test]
fn a_run_that_changes_nothing_leaves_no_new_store() {
    for state in ["$XDG_STATE_HOME", "/dev/shm/none"] {
        let script = format!(
            r#"export XDG_STATE_HOME={state}
            for flags in '-- cat conf' '-- false' '-- ./missing' '--no-history -- sh -c :>t;rm${{IFS}}t' \
                '--no-history --dry-run -- rm conf'; do
                undo run $flags || :; same "$(ls -A | xargs)" "conf log mapped"; refused "has no store" undo status
                same "$(xattr 'print(os.listxattr("."))' | grep undo)$(find ../state -name 'format')" ""
            done
            for flags in '--hold h -- true' '--no-history -- touch new' '--store .undo -- true' '-- sh -c :>new;false'; do
                undo run $flags || :; undo run -- true; undo status; undo detach; rm -f new
            done"#
        );
        check(&Site::new(), &script);
    }
}

#[test]
fn a_command_that_waits_for_a_store_which_is_then_removed_makes_another() {
    check(
        &Site::new(),
        r#"for round in 1 2 3 4 5 6; do
            mkdir ../$round; cd ../$round; pids=; [ $round != 4 ] || export XDG_STATE_HOME=/dev/shm/none
            for change in : : : 'echo >> f' : 'echo >> f'; do undo run -- sh -c "$change" & pids="$pids $!"; done
            for pid in $pids; do wait $pid; done; same "$(wc -l < f) $(undo log | wc -l) $(ls -A | xargs)" "2 2 .undo f"
        done"#,
    );
}
