//! Other programs, recordings and transactions on the same root.

use super::check;

#[test]
fn another_programs_edit_is_in_no_entry() {
    check(
        r#"seq 20 > a; beside 'sed -i s/^2$/x/ a; touch new'; sealed; echo MINE >> a; echo mine > other
        refused "a has changed since" undo-bin undo
        undo-bin undo --merge; same "$(ls | xargs; cat a)" "$(echo a other; seq 20; echo MINE)"; finish"#,
    );
}

#[test]
fn work_that_another_programs_edit_has_split_is_undone_as_one() {
    check(
        r#"seq 20 > a; beside 'sed -i s/^2$/x/ a'; sealed; echo MINE >> a; go_on 'sed -i s/^9$/y/ a'; finish
        same "$(labels)" "beside|beside"; refused "--merge" undo-bin undo @2
        undo-bin undo --merge; same "$(ls; cat a)" "$(echo a; seq 20; echo MINE)""#,
    );
}

#[test]
fn an_idle_recordings_entry_comes_before_later_work_on_other_files() {
    check(
        r#"beside 'exec 3>> log; touch older'; age; undo-bin record --label second -- touch newer
        same "$(labels)" "beside|second"; undo-bin undo; same "$(ls | xargs)" "log older"
        age; undo-bin record --label third -- touch newest; age; go_on 'echo line >&3'
        same "$(labels | grep -o '[^|]*|[^|]*$')" "third|beside"; finish"#,
    );
}

#[test]
fn recordings_and_runs_leave_entries_in_the_order_of_their_changes() {
    check(
        r#"echo 1 > f; beside 'echo 2 > f'; record 'echo 3 > f'; go_on 'echo 4 > f'
        run 'echo "echo 5 > f; : > ../done" >&7; until rm ../done; do sleep .01; done; echo 6 > f'
        for old in 5 4 3 2 1; do undo-bin undo; same "$(cat f)" $old; done; finish"#,
    );
}

#[test]
fn a_daemon_that_began_earlier_takes_the_entries_in() {
    check(
        r#"echo 1 > f; undo-bin daemon --metrics off & daemon=$!; trap 'kill $daemon' EXIT; await test -S .undo/socket
        record 'echo 2 > f; undo-bin mark; echo 3 > f; undo-bin undo'
        same "$(cat f; entries)" "2
@3 @2 @1""#,
    );
}

#[test]
fn a_recording_waits_for_no_transaction_and_loses_nothing_to_one() {
    check(
        r#"echo old > f; undo-bin run --hold h -- sh -c 'echo held > f'; record 'echo PRECIOUS >> f'
        exits 3 undo-bin rollback h; same "$(cat f)" old; grep -R PRECIOUS .undo/rescued/"#,
    );
}

#[test]
fn the_stores_own_changes_are_not_recorded_twice() {
    check(
        r#"echo 1 > f; echo '{"op": "put", "path": "g", "data": "g"}' > ../plan
        record 'rm f; undo-bin undo; undo-bin redo; undo-bin apply ../plan'; same "$(entries)" "@4 @3 @2 @1"
        exits 125 record 'undo-bin run -- touch h'; has "$said" "inside a recording"
        exits 125 run 'undo-bin record -- touch h'; same "$(ls)" g"#,
    );
}

#[test]
fn an_open_file_is_followed_when_another_program_moves_or_removes_it() {
    check(
        r#"mkdir d; beside 'exec 3> d/f 4> g; echo 1 >&3; undo-bin mark'; mv d e; rm g
        go_on 'undo-bin mark; echo 2 >&3; echo 2 >&4'; finish
        same "$(entries; changes @2)" "@2 @1
modified e/f""#,
    );
}

#[test]
fn another_root_beneath_is_left_alone_and_named() {
    check(
        r#"mkdir inner; undo-bin --root inner retention; record 'touch inner/f mine'
        has "$(undo-bin log)" "1 added; not recorded: inner/f"; undo-bin undo; same "$(ls | xargs; ls inner)" "inner
f""#,
    );
}

#[test]
fn recordings_that_start_together_in_a_new_root_share_its_store() {
    check(
        r#"export XDG_STATE_HOME=$PWD/../state
        for round in $(seq 12); do
            mkdir ../new$round; cd ../new$round; echo old | tee a > b; pids=
            for command in 'rm a' true 'rm b' true; do undo-bin --root . record -- $command & pids="$pids $!"; done
            for pid in $pids; do wait $pid; done
            undo-bin --root . undo --since @1; same "$(cat a b | xargs)" "old old"
        done"#,
    );
}

#[test]
fn a_recording_in_a_copy_of_a_root_or_after_its_store_has_gone_has_history() {
    for (flags, change) in
        [("", "cp -a . ../copy; cd ../copy"), ("--store .undo", "cp -a . ../copy; cd ../copy"), ("", "rm -r ../state")]
    {
        check(&format!(
            r#"export XDG_STATE_HOME=$PWD/../state; mkdir ../new; cd ../new; echo old > f
            undo-bin --root . run {flags} -- touch first; {change}
            undo-bin --root . record -- rm f; undo-bin --root . undo; same "$(cat f)" old"#
        ));
    }
}

#[test]
fn another_programs_file_in_a_new_directory_is_kept() {
    for damage in ["rm -r d", "rm d/f", "echo ours > d/f", "echo ours > g; mv g d/f", "mv d ../out"] {
        check(&format!(
            r#"beside 'mkdir d'; echo theirs > d/f; go_on '{damage}'; finish
            same "$(undo-bin cat --before @2 d/f)" theirs; refused "added since" undo-bin undo
            undo-bin undo @2 -- d/f; same "$(cat d/f)" theirs"#
        ));
    }
}

#[test]
fn a_path_goes_back_to_the_edit_that_split_the_work() {
    check(
        r#"echo 1 > f; beside 'echo 2 > f'; sealed; echo theirs > f; go_on 'rm f'; finish
        refused "changed since" undo-bin undo @2; undo-bin undo @2 -- f; same "$(cat f)" theirs"#,
    );
}

#[test]
fn a_path_goes_back_through_all_parts_of_work_that_nobody_else_has_split() {
    check(
        r#"echo 1 > f; record 'echo half > f; mv ../out d; touch d/x; echo done > f'
        same "$(entries)" "@2 @1"; undo-bin undo @2 -- f; same "$(cat f)" 1"#,
    );
}
