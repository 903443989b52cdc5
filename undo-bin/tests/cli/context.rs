//! An entry knows where its command ran, how it ended, and what it did outside the root.

use crate::support::{check, check_served};

#[test]
fn log_shows_the_status_the_directory_and_a_pin() {
    let script = r#"mkdir sub; run 'touch a'; (cd sub; aborted run 'touch b; exit 9'); undo-bin pin @2
        undo-bin run --hold h -- touch c; undo-bin commit h
        same "$(undo-bin log | sed 's/.*: //' | xargs -d '\n')" "1 added 1 added; status 9; in sub; pinned 1 added"
        has "$(cd sub; undo-bin log -n 1)" "1 added; in $PWD"
        json=$(undo-bin log --json); same "$(echo "$json" | grep -o '"status":[0-9]*' | xargs)" "status:0 status:9 status:0"
        for field in "\"cwd\":\"$PWD/sub\"" '"pinned":true' '"outside":[]' '"unrecorded":[]'; do has "$json" "$field"; done"#;
    check_served(script, false);
    check_served(script, true);
}

#[test]
fn an_undo_names_what_stays_changed_outside_the_root() {
    check(
        r#"for name in $(seq 10 21); do echo old > ../$name; done
        run 'touch a; echo new > ../10'; run 'touch b; rm ../1[1-9] ../2?'
        has "$(undo-bin log --json)" "\"outside\":[\"$HOME/10\"]"
        exits 0 undo-bin undo --since @1 --dry-run; has "$said" "not taken back: 2 more"
        exits 0 undo-bin undo @1; has "$said" "not taken back: $HOME/10"; same "$(cat ../10)" new"#,
    );
}

#[test]
fn what_was_moved_in_from_outside_is_never_deleted() {
    for moves in [
        "mv ../dir/sub/only .",
        "mv ../dir/sub/only old",
        "mv ../dir/sub/only .; mkdir new; mv only new/name; echo more >> new/name",
        "mv ../dir .",
        "mv ../dir .; mv dir/sub/only .",
        "mv ../dir .; mv dir/sub .; rmdir dir",
        "mv ../dir .; echo more >> dir/sub/only",
        "mv ../dir .; ln dir/sub/only link",
    ] {
        for then in [":", "undo-bin redo; undo-bin undo || :"] {
            check(&format!(
                r#"mkdir -p ../dir/sub; echo precious > ../dir/sub/only; echo old > old; age; run '{moves}'
                exits 3 undo-bin undo; has "$said" rescued; same "$(ls) $(cat old)" "old old"; {then}
                undo-bin forget --all; same "$(grep -rhx -e precious -e more .undo/rescued | uniq)" precious"#
            ));
        }
    }
}

#[test]
fn what_has_another_name_outside_or_is_the_commands_own_is_not_rescued() {
    check(
        r#"echo kept > ../kept; age; run 'cp ../kept copy; mkdir ../made; echo new > ../made/f; mv ../made .; mv made/f .'
        undo-bin undo; same "$(ls) $(undo-bin status | grep -c rescued)" " 0""#,
    );
}
