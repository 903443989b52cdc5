//! Root and a directory's owner take turns at its store.

#[track_caller]
fn check(script: &str) {
    crate::check(&format!("mkdir -p app/sub; echo old > app/f; chown -R 65534 app; cd app\n{script}"));
}

#[test]
fn each_can_work_after_the_other() {
    check(
        r#"for turn in 1 2; do
            undo-bin run -- sh -c 'echo root >> f'; undo-bin status; same "$(find .undo -user 0 ! -path '*/history.root*')" ""
            (cd sub; user undo-bin run -- sh -c 'echo user >> ../f'; test ! -e .undo)
            aborted undo-bin run -- sh -c 'rm f; exit 9'; user undo-bin dump; user undo-bin recover
        done
        same "$(echo $(cat f))" "old root user root user""#,
    );
}

#[test]
fn roots_log_is_never_handed_over() {
    check(
        r#"echo SECRET > key; chmod 600 key; undo-bin run -- sh -c 'echo other > key'
        same "$(user grep -rls SECRET .undo)" ""; grep -rq SECRET .undo/history.root"#,
    );
}

#[test]
fn roots_daemon_leaves_the_store_to_the_owner() {
    check(
        r#"undo-bin daemon --metrics off >/dev/null 2>&1 & daemon=$!; trap 'kill $daemon || :' EXIT
        await test -L .undo/daemon
        undo-bin run -- rm f; refused "belongs to root" user undo-bin status
        kill $daemon; wait $daemon; user undo-bin run -- touch f

        undo-bin daemon --metrics off >/dev/null 2>&1 & daemon=$!; await test -L .undo/daemon
        kill -9 $daemon; wait $daemon || :
        refused "belongs to root" user undo-bin status; undo-bin status; user undo-bin run -- rm f"#,
    );
}

#[test]
fn held_work_keeps_the_store_with_whoever_holds_it() {
    check(
        r#"undo-bin run --hold h -- sh -c 'echo new > f'
        for command in status dump recover "commit h" "diff h" "run -- true" "daemon --metrics off"; do
            refused "held work" user undo-bin $command
        done
        undo-bin rollback h

        user undo-bin run --hold h -- sh -c 'echo new > f'; before=$(ls -lR .undo; cat .undo/log/* | cksum)
        refused "as that user" undo-bin rollback h; same "$(ls -lR .undo; cat .undo/log/* | cksum)" "$before"
        chown 0 .undo; refused "as that user" undo-bin recover; chown 65534 .undo
        user undo-bin rollback h; same "$(cat f)" old"#,
    );
}

#[test]
fn root_does_not_act_on_a_log_that_others_may_write() {
    check(
        r#"undo-bin run --hold h -- sh -c 'echo new > f'; chmod -R a+rwX .undo
        refused "other users may write" undo-bin rollback h
        chmod -R go-w .undo; undo-bin rollback h; same "$(cat f)" old"#,
    );
}

#[test]
fn rescued_files_pass_to_the_owner() {
    check(
        r#"undo-bin run --hold h -- rm f; user sh -c 'echo PRECIOUS > f'; undo-bin rollback h || :
        user undo-bin status | grep rescued; user grep -r PRECIOUS .undo/rescued"#,
    );
}

#[test]
fn a_directory_of_roots_that_is_passed_off_as_a_store_is_not_given_away() {
    check(
        r#"mkdir -m 700 private; echo secret > private/key; user mv private .undo
        undo-bin run -- true; same "$(stat -c %u .undo)" 0"#,
    );
}

#[test]
fn a_denial_names_what_is_in_the_way() {
    check(
        r#"mkdir ../roots; mkdir -m 700 ../closed; mkdir ../closed/inner
        refused "may not make a store in" user undo-bin --root ../roots run -- true
        refused "may not enter" user undo-bin --root ../closed/inner status
        undo-bin --root ../roots retention; refused "belongs to user 0" user undo-bin --root ../roots status
        user undo-bin retention; chown 0 .undo/log
        for command in status dump; do refused 'log", which belongs to user 0' user undo-bin $command; done"#,
    );
}

#[test]
fn history_stays_with_whoever_made_it() {
    check(
        r#"undo-bin retention; user mkdir -p .undo/history; mkdir -p -m 700 .undo/history.root
        undo-bin run -- true; same "$(stat -c %u .undo .undo/history .undo/history.root | xargs)" "65534 65534 0""#,
    );
}
