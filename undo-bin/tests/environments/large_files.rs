//! A large file that was written in place is kept whole where that is cheap.

/// `write N` overwrites so many blocks of a file of 2,048 in an entry, and then another block outside history.
#[track_caller]
fn check(filesystem: &str, script: &str) {
    crate::check(&format!(
        r#"truncate -s 300M image; needs mkfs.{filesystem} -q image; mkdir m; needs mount -o loop image m; mkdir m/app; cd m/app
        head -c 8M /dev/urandom > $TOP/old; cat $TOP/old > big
        write() {{
            printf '{{"op": "write", "path": "big", "offset": 40960, "data": "%*s"}}' $(($1 * 4096)) '' | undo-bin apply -
            echo later | dd of=big bs=4K seek=2000 conv=notrunc; cp big $TOP/later
        }}
        comes_back() {{
            undo-bin cat --before @1 big | cmp - $TOP/old; refused "big has changed" undo-bin undo
            undo-bin undo --force; cmp big $TOP/old; undo-bin redo; cmp big $TOP/later
        }}
        {script}"#
    ));
}

#[test]
fn a_sixteenth_is_worth_copying_the_rest() {
    check("ext4", "write 128; comes_back");
}

#[test]
fn with_reflinks_one_block_is() {
    check("xfs", "write 1; comes_back");
    check("btrfs", "write 1; comes_back");
}

#[test]
fn of_less_the_parts_are_rescued_and_the_entry_stays_in_effect() {
    check(
        "ext4",
        r#"write 127; refused "not kept" sh -c "undo-bin cat --before @1 big > /dev/null"; refused "big has changed" undo-bin undo
        exits 3 undo-bin undo --force; cmp big $TOP/later; same "$(undo-bin log | grep -c undone)" 0
        undo-bin forget --all; cmp -i 40K -n 508K $TOP/old "$(find .undo/rescued/ -name 'big.*old-blocks')""#,
    );
}

#[test]
fn what_a_command_has_overwritten_comes_back_whole_too() {
    for filesystem in ["ext4", "xfs", "btrfs"] {
        check(
            filesystem,
            "run 'dd if=/dev/zero of=big bs=1M seek=1 count=1 conv=notrunc'; echo later >> big; cp big $TOP/later; comes_back",
        );
    }
}
