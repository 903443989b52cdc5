//! What an entry holds.

use super::check;

#[test]
fn each_kind_of_change_goes_back_and_forth() {
    check(
        r#"mkdir -p d/e gone/deep; for f in a b c d/f d/e/g gone/deep/h; do echo $f > $f; done; seq 9000 > long; ln a a2
        ln -s a link; mkfifo pipe; truncate -s 100K sparse; echo x >> sparse
        state() { find . -path ./.undo -prune -o -printf '%p %y %m %l\n' -type f -printf '%p %s %T@\n' -exec md5sum {} + | sort; }
        before=$(state)
        record 'echo new > a; echo more >> long; sed -i s/b/x/ b; mv c d/c; mv d moved; rm -r gone pipe; ln -sfn b link
            chmod 700 . moved/e; touch -d 2001-01-01 moved/f; mkdir -p new/dir; echo n > new/dir/n; : > sparse; ln b b2'
        after=$(state)
        undo-bin undo --keep-mtimes; same "$(state)" "$before"; [ a -ef a2 ]; [ $(stat -c %b sparse) -lt 100 ]
        undo-bin redo --keep-mtimes; same "$(state)" "$after""#,
    );
}

#[test]
fn what_changes_nothing_in_the_end_leaves_no_entry_and_no_store() {
    check(
        r#"echo 1 > f; record 'touch t; rm t; : >> f; mv f g; mv g f; rm nothing || :'
        same "$(ls -A)" f; same "$(stat -c %h f)" 1"#,
    );
}

#[test]
fn a_descriptor_that_outlives_marks_writes_into_each_entry() {
    check(
        r#"echo 0 > old; record 'exec 3> new 4>> old; for n in 1 2 3; do echo $n >&3; echo $n >&4; undo-bin mark; undo-bin mark; done'
        same "$(entries)" "@3 @2 @1"
        undo-bin undo; same "$(cat old new | xargs)" "0 1 2 1 2"
        undo-bin undo; undo-bin undo; same "$(ls; cat old)" "old
0""#,
    );
}

#[test]
fn a_file_that_goes_while_it_is_open_comes_back_as_it_was_and_without_its_writer() {
    for (size, removal) in [("9", "rm f"), ("9", "echo new > g; mv g f"), ("5M", "rm f")] {
        // The second round removes a file that an undo has made.
        check(&format!(
            r#"yes | head -c {size} > f; chmod 640 f; cp f ../out/f
            record 'for round in 1 2; do exec 3>> f; undo-bin mark; {removal}; undo-bin mark
                echo while gone >&3; undo-bin undo; echo when back >&3; cmp f ../out/f; done'
            same "$(stat -c '%n %a' *)" "f 640""#
        ));
    }
}

#[test]
fn writes_are_recorded_again_when_an_open_file_itself_comes_back() {
    for away_and_back in [
        "echo old > f; ln f g; undo-bin mark; exec 3<> f; rm f; undo-bin undo",
        "exec 3> f; echo old >&3; undo-bin undo --force; undo-bin mark; undo-bin mark; undo-bin redo",
    ] {
        check(&format!(
            r#"record '{away_and_back}; undo-bin mark; echo new >&3'
            has "$(cat f)" new; undo-bin undo; same "$(cat f)" old"#
        ));
    }
}

#[test]
fn an_open_file_is_followed_to_whichever_name_it_keeps() {
    for gone in ["f", "g", "h"] {
        check(&format!(
            r#"echo old > f; record 'exec 3>> f; ln f g; ln f h; undo-bin mark; undo-bin mark; rm {gone}; undo-bin mark; echo new >&3'
            same "$(undo-bin log | grep -c 'not recorded')" 0
            undo-bin undo; same "$(cat * | xargs)" "old old"; undo-bin undo; same "$(cat f g h | uniq)" old"#
        ));
    }
}

#[test]
fn a_write_to_an_open_file_that_has_kept_only_an_unknown_name_is_named() {
    for end in ["", "exec 3>&-; sleep 0.7;", "echo more >> g;"] {
        check(&format!(
            r#"echo old > f; ln f g
            record 'exec 3>> f; rm f; echo one >&3; undo-bin mark idle; touch a; undo-bin mark writes; echo two >&3; {end} touch b'
            log=$(undo-bin log); same "$(echo "$log" | grep -c 'not recorded')" 1; has "$(echo "$log" | head -1)" "not recorded: f""#
        ));
    }
}

#[test]
fn a_file_that_is_closed_before_it_goes_comes_back_itself() {
    check(
        r#"echo old > f; inode=$(stat -c %i f); record 'echo more >> f; rm f; touch spare'
        undo-bin undo; same "$(cat f; stat -c %i f)" "$(echo old; echo $inode)""#,
    );
}

#[test]
fn a_removed_file_comes_back_without_what_a_descriptor_has_since_done_to_its_attributes() {
    for removal in ["rm f", "rm f; sleep 1.1", "echo new > g; mv g f"] {
        check(&format!(
            r#"echo old > f; was=$(stat -c '%i %a %y' f)
            record 'exec 3< f; {removal}; chmod 600 /dev/fd/3; touch -c -d @5 /dev/fd/3'
            undo-bin undo --keep-mtimes; same "$(stat -c '%i %a %y' f)" "$was""#
        ));
    }
}

#[test]
fn a_name_that_another_program_has_changed_is_taken_as_it_now_is() {
    // Which of two objects an entry kept for one name depended on their hashes, so there are several.
    for first in [": >> $f", "chmod 644 $f", "echo first >> $f"] {
        for others in ["echo theirs > new; mv new $f", "echo theirs > $f; mv $f g$f; echo theirs > $f"] {
            check(&format!(
                r#"for f in $(seq 8); do echo old > $f; chmod 644 $f; done
                beside 'for f in $(seq 8); do {first}; done'; for f in $(seq 8); do {others}; done
                go_on 'for f in *; do echo last >> $f; done'; echo exit >&7; finish
                undo-bin undo --force; for f in *; do case $(cat $f) in *last*) exit 1; esac; done"#
            ));
        }
    }
}

#[test]
fn a_file_that_another_program_has_moved_is_listed_only_where_it_is() {
    for first in [": >> f", "mv f g; mv g f"] {
        check(&format!(
            r#"echo old > f; beside '{first}'; sealed; mv f h; go_on 'echo new >> h'; echo exit >&7; finish
            same "$(changes @1)" "modified h"; undo-bin undo; same "$(ls) $(cat h)" "h old""#
        ));
    }
}

#[test]
fn an_undo_of_an_open_files_attributes_is_not_the_recordings_work() {
    for change in ["chmod 600 f", "touch -c f"] {
        check(&format!(
            r#"echo old > f; touch -d @5 f; was=$(stat -c '%a %y' f)
            record 'exec 3>> f; touch g; undo-bin mark; {change}; undo-bin undo; undo-bin undo; echo new >&3'
            same "$(entries) $(ls)" "@5 @4 @3 @2 @1 f"
            undo-bin undo --keep-mtimes --since @1; same "$(stat -c '%a %y' f; cat f)" "$(echo "$was"; echo old)""#
        ));
    }
}

#[test]
fn a_large_file_costs_what_is_written() {
    check(
        r#"yes | head -c 20M > big; cp big ../out/big
        record 'echo more >> big; undo-bin mark; printf X | dd of=big bs=1 seek=9000000 conv=notrunc
            undo-bin mark; exec 3>> big; echo more >&3; truncate -s -5000 big'
        same "$(entries)" "@3 @2 @1"; [ $(du -sk ../state/undo/*/history* | cut -f1) -lt 500 ]
        undo-bin undo --since @1; cmp big ../out/big"#,
    );
}

#[test]
fn work_that_leaves_a_large_file_as_it_was_is_no_conflict_and_hides_none() {
    for work in [
        "chmod 644 big",
        "mv big x; mv x big; touch other",
        "ln big x; rm x",
        "ln big x; rm big; mv x big",
        "! rmdir big",
        "chmod 600 big; undo-bin undo",
    ] {
        check(&format!(
            r#"yes | head -c 5M > big; chmod 644 big; cp big ../out/big
            record 'echo more >> big; undo-bin mark; sleep .02; {work}; undo-bin mark; sleep .02; {work}'
            undo-bin undo @1; cmp big ../out/big; undo-bin forget --all
            record 'echo more >> big'; entry=$(entries); touch -r big ../out/time; sleep .02
            printf X | dd of=big conv=notrunc; touch -r ../out/time big; record 'sleep .02; {work}'
            exits 1 undo-bin undo $entry"#
        ));
    }
}

#[test]
fn no_time_is_taken_for_proof_that_a_large_file_is_unchanged() {
    check(
        r#"needs python3 -V; yes | head -c 5M > big; cp -p big ../out/big
        record 'printf X | dd of=big conv=notrunc; touch -r ../out/big big; rm big'
        undo-bin undo; cmp big ../out/big
        undo-bin record -- python3 -c "if True:
            import mmap, os, time
            file = open('big', 'r+b'); pages = mmap.mmap(file.fileno(), 0)
            for letter in b'ABC': pages[0] = letter; time.sleep(.05); os.system('undo-bin mark')"
        for letter in B A y; do undo-bin undo; same "$(head -c1 big)" $letter; done"#,
    );
}

#[test]
fn what_is_moved_out_comes_back_as_it_was() {
    check(
        r#"mkdir -p d/e; echo f > f; echo g > d/e/g
        record 'mv f d ../out; echo later > ../out/f; rm -r ../out/d'
        undo-bin undo; same "$(cat f d/e/g ../out/f | xargs)" "f g later""#,
    );
}

#[test]
fn what_is_moved_in_is_never_lost_unless_the_command_has_made_it() {
    check(
        r#"beside 'touch first'; echo PRECIOUS > ../out/x; mkdir ../out/d; echo DEAR > ../out/d/y
        go_on 'mv ../out/x ../out/d .; echo new > x; rm -r d x'; finish
        exits 3 undo-bin undo; same "$(ls)" ""; same "$(grep -Rh . .undo/rescued/ | sort | xargs)" "DEAR PRECIOUS"
        record 'mkdir ../out/built; echo 1 > ../out/built/f; echo 2 > ../out/t; mv ../out/built ../out/t .'
        undo-bin undo; same "$(ls)" """#,
    );
}

#[test]
fn a_directory_that_goes_out_and_comes_back_is_taken_back_exactly() {
    check(
        r#"mkdir d; echo f > d/f; beside 'mv d ../out/d'; sealed; go_on 'echo n > ../out/d/n; mv ../out/d d'; finish
        exits 3 undo-bin undo; same "$(ls d; cat d/f)" "f
f""#,
    );
}

#[test]
fn an_excluded_path_is_not_recorded_unless_its_directory_is_new() {
    check(
        r#"echo '*.log' > .undoignore; undo-bin record --exclude /build -- sh -ec 'mkdir build d; touch build/o a.log d/b.log f'
        same "$(changes @1)" "added d added d/b.log added f""#,
    );
}

#[test]
fn a_tree_deeper_than_a_path_is_recorded() {
    check(
        r#"record 'perl -e "for (1..1500) { mkdir q(deep) or die; chdir q(deep); open F, q(>f) }"'
        record 'rm -r deep'; undo-bin undo; same "$(find deep -name f | wc -l)" 1500; undo-bin undo; same "$(ls)" """#,
    );
}

#[test]
fn a_stretch_that_cannot_become_an_entry_holds_up_no_other() {
    check(
        r#"echo 1 > a; echo 2 > b; record 'rm a'; record 'rm b'
        first=$(ls -dtr ../state/undo/*/history*/recorded/*.ended | head -1); mkdir -p $first/in/the/way
        exits 3 undo-bin log; undo-bin undo; same "$(cat b; grep -Rhx 1 .undo/rescued/)" "2
1""#,
    );
}

#[test]
fn a_call_that_seems_to_fail_cannot_slip_past_the_making_of_its_name() {
    check(
        r#"for n in $(seq 300); do echo $n > f$n; done; echo old > old; before=$(grep . *)
        undo-bin record -- perl -e 'for $first (1..3) { fork and next;
                for (my $n = $first; $n <= 300; $n += 3) { 1 until rename "c", "f$n" } exit }
            use POSIX; for ($left = 3; $left; $left -= waitpid(-1, WNOHANG) > 0) { $i++ % 2 ? link "old", "c" : open F, ">>c" }'
        undo-bin undo; same "$(grep . *)" "$before""#,
    );
}

#[test]
fn writes_are_recorded_once_an_open_files_directory_is_moved_in() {
    for from in ["build", "../out/build"] {
        check(&format!(
            r#"mkdir -p {from}/sub; echo build/ > .undoignore
            record 'exec 3> {from}/sub/f; echo 1 >&3; mv {from} dist; undo-bin mark; echo 2 >&3; undo-bin mark; echo 3 >&3'
            undo-bin undo; same "$(xargs < dist/sub/f)" "1 2"; undo-bin undo; same "$(cat dist/sub/f)" 1"#
        ));
    }
}

#[test]
fn what_the_pager_of_a_diff_changes_is_recorded() {
    check(
        r#"needs script --version; echo old > saved
        record 'seq 200 > f; undo-bin mark; GIT_PAGER="tee saved" PAGER="tee saved" script -qec "undo-bin diff --patch @1" /dev/null'
        has "$(cat saved)" 200; undo-bin undo; same "$(cat saved)" old"#,
    );
}
