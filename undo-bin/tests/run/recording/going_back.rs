//! `diff --since`, `--exclude` and `--merge`.

use super::check;

#[test]
fn a_diff_since_an_entry_is_what_all_of_them_did_together() {
    check(
        r#"needs git --version; mkdir -p d/e; seq 5 > a; echo b > b; echo c > d/e/c; echo same > same; cp -a . ../out/old
        record 'sed -i s/1/x/ a; touch t; mv d m; echo other > same; undo-bin mark
            echo 6 >> a; rm t; mv b m/e/b; echo same > same; mkdir n; echo n > n/n'
        run 'chmod +x a'; exits 1 run 'rm a; false'
        same "$(changes --since @1 a n same t)" "modified a added n added n/n touched same"
        same "$(changes --since @3)" "metadata a"; same "$(changes --since @4)" ""; refused "no entry" undo-bin diff --since @9
        undo-bin diff --patch --since @1 > ../patch; cd ../out/old; git apply ../../patch; diff -r -x .undo . ../../root
        cd ../../root; undo-bin undo --since @1; same "$(changes --since @1)" """#,
    );
}

#[test]
fn an_exclusion_keeps_its_new_directories_and_passes_over_entries_that_have_nothing_else() {
    check(
        r#"echo 1 > a; beside 'mkdir -p logs/old empty; exec 3>> logs/dev.log; echo 2 > a; echo x >&3'
        touch empty/later.log; undo-bin log; go_on 'echo y >&3'
        refused "--exclude" undo-bin undo
        undo-bin undo --exclude '*.log'; same "$(cat a logs/dev.log | xargs; find logs empty | xargs)" "1 x y
logs logs/dev.log empty empty/later.log"
        refused "nothing to undo" undo-bin undo --exclude '*.log'; finish"#,
    );
}

#[test]
fn a_merge_keeps_later_edits_of_other_lines() {
    for edit in ["sed -i s/^2$/THEIRS/ a", "cp a t; sed s/^2$/THEIRS/ t > a; rm t"] {
        check(&format!(
            r#"seq 20 > a; record '{edit}; touch new'; echo MINE >> a
            refused "--merge" undo-bin undo
            undo-bin undo --merge; same "$(ls; cat a)" "$(echo a; seq 20; echo MINE)"
            undo-bin redo; same "$(sed -n '2p;$p' a | xargs)" "THEIRS MINE""#
        ));
    }
}

#[test]
fn a_merge_refuses_edits_that_overlap_and_files_that_are_not_text() {
    for later in ["sed -i s/THEIRS/MINE/ a", r"printf '\0' >> a"] {
        check(&format!(
            r#"seq 20 > a; record 'sed -i s/^2$/THEIRS/ a'; {later}; cp a ../out/a
            exits 1 undo-bin undo --merge; has "$said" "--force"; cmp a ../out/a"#
        ));
    }
}

#[test]
fn a_diff_across_a_forgotten_entry_is_refused() {
    check(
        r#"record 'for name in a b c; do undo-bin mark; touch $name; done'; undo-bin forget @2
        refused "@2 has been forgotten" undo-bin diff --since @1; same "$(changes --since @3)" "added c""#,
    );
}

const REPOSITORY: &str = "needs git --version; git init -q; git config user.name a; git config user.email a@b; echo 1 > a; git add a; git commit -qm a";

#[test]
fn an_undo_passes_over_a_refresh_of_the_index_and_takes_a_change_of_it() {
    check(&format!(
        r#"{REPOSITORY}; touch -d 2020-01-01 a
        record 'undo-bin mark edit; echo b > b; undo-bin mark status; git status'
        same "$(labels)" "edit|status"; undo-bin undo; same "$(ls)" a
        record 'git rm -q --cached a'; undo-bin undo; same "$(git status -s)" ""
        ln -s a index; record 'sed -i s/1/2/ index'; undo-bin undo; test -L index"#
    ));
}

#[test]
fn a_stash_of_everything_can_be_popped_after_a_look_at_history() {
    check(&format!(
        r#"{REPOSITORY}; echo b > b
        record 'git stash -aq; undo-bin log; undo-bin diff --since @1; git stash pop -q'; same "$(cat b; git stash list)" b
        record 'rm -r .undo'; undo-bin log; test -d .undo/log"#
    ));
}

#[test]
fn a_build_notices_a_source_that_comes_back_where_another_has_come_and_gone() {
    for away in ["rm d/s", "mv d/s d/old", "mv d old; mkdir d", "rm -r d; mkdir d"] {
        check(&format!(
            r#"needs make --version; printf 'o: d/s\n\tcp d/s o\n' > Makefile; echo o > .undoignore
            mkdir d; echo 1 | tee d/s > d/other; touch -d @1000 d/*
            record 'rm d/other; {away}; undo-bin mark; echo 2 > d/s; make'; age
            undo-bin undo; undo-bin undo; make; same "$(cat o) $(stat -c %Y d/other)" "1 1000""#
        ));
    }
}

#[test]
fn a_build_notices_sources_that_come_back_where_another_directory_has_been() {
    for away in ["rm -r d", "mv d old"] {
        check(&format!(
            r#"needs make --version; printf 'o: d/s\n\tcp d/s o\n' > Makefile; echo o > .undoignore
            mkdir d new; echo 1 > d/s; echo 2 > new/s; touch -d @1000 d/s
            record '{away}; undo-bin mark; mv new d; make'; age
            undo-bin undo; undo-bin undo; make; same "$(cat o)" 1"#
        ));
    }
}

#[test]
fn a_file_keeps_its_mtime_where_only_its_copy_has_been() {
    for undo in ["undo-bin undo --since @1", "undo-bin undo; undo-bin undo; undo-bin redo; undo-bin undo"] {
        check(&format!(
            r#"mkdir d; echo 1 > d/s; touch -d @1000 d/s; record 'mv d old; undo-bin mark; cp -r old d'
            {undo}; same "$(stat -c %Y d/s)" 1000"#
        ));
    }
}
