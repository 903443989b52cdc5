//! A full disk costs the command that filled it, and no older entry.

/// A small disk, on which entry @1 holds the only copy of `precious`. `fill` leaves no space free.
const SITE: &str = r#"
truncate -s 64M image; mkfs.ext4 -q -m 0 -b 4096 -I 256 image; mkdir m; needs mount -o loop image m; mkdir m/app; cd m/app
head -c 3M /dev/urandom > $TOP/precious; cp $TOP/precious .; run 'rm precious'
fill() { cat /dev/zero >> ../fill || :; sync -f .; cat /dev/zero >> ../fill || :; }
is_kept() { rm -f ../fill; undo-bin undo @1; cmp precious $TOP/precious; same "$(undo-bin status | grep -c expired)" 0; }
"#;

#[track_caller]
fn check(script: &str) {
    crate::check(&format!("{SITE}\n{script}"));
}

#[test]
fn the_output_of_a_command_that_fills_the_disk_goes_first() {
    for output in ["cat /dev/zero > big", "cat /dev/zero >> old", "mkdir d; split -b 1M /dev/zero d/"] {
        check(&format!(
            r#"echo old > old; refused "No space" run '{output}'
            same "$(ls) $(cat old) $(entries)" "old old @1"; head -c 20M /dev/zero > ../fill; is_kept"#
        ));
    }
}

#[test]
fn a_command_that_fills_the_disk_and_succeeds_costs_no_entry() {
    check("run 'cat /dev/zero > big || :' || :; undo-bin log; rm -f big; is_kept");
}

#[test]
fn a_removal_that_history_cannot_keep_is_rolled_back() {
    check(
        r#"mkdir tree; (cd tree; seq -f 'a-name-that-takes-some-room-%g' 3000 | xargs touch); fill; truncate -s -600K ../fill
        echo '{"op": "remove_tree", "path": "tree"}' > $TOP/plan
        refused --no-history undo-bin apply $TOP/plan; same "$(ls tree | wc -l)" 3000
        undo-bin apply --no-history $TOP/plan; same "$(ls)" ""; is_kept"#,
    );
}

#[test]
fn so_is_a_command_whose_removals_or_old_bytes_find_no_room() {
    for change in ["rm -r tree", "echo x | dd of=file conv=notrunc"] {
        check(&format!(
            r#"cp $TOP/precious file; mkdir tree; (cd tree; seq 1500 | xargs touch)
            refused --no-history run '{change}; cat /dev/zero > ../fill || :; sync -f .; cat /dev/zero >> ../fill || :
                truncate -s -200K ../fill'
            cmp file $TOP/precious; same "$(ls tree | wc -l)" 1500; is_kept"#
        ));
    }
}
