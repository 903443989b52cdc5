//! A filesystem or kernel that lacks something is refused by name, and no store is left.

use crate::check;

#[test]
fn a_filesystem_without_birth_times_is_refused() {
    check(
        r#"mkdir m; needs mount -t ramfs none m; cd m; echo old > f
        refused "no birth times" undo-bin run -- sh -c 'echo new > f'
        refused "no birth times" undo-bin --root made/for/it daemon --metrics off
        same "$(ls -A) $(cat f)" "f old""#,
    );
}

#[test]
fn each_missing_call_is_named() {
    check(&format!(
        r#"needs cc -o without {}/tests/programs/without_call.c; mkdir app; cd app
        for feature in O_TMPFILE RENAME_EXCHANGE RENAME_NOREPLACE "hard links" "hole punching" "symbolic links"; do
            refused "lacks $feature" ../without "$feature" undo-bin run -- touch f
            same "$(ls -A)" ""
        done
        undo-bin run -- touch f"#,
        env!("CARGO_MANIFEST_DIR")
    ));
}

#[test]
fn a_filesystem_that_ignores_case_is_refused() {
    check(
        r#"truncate -s 300M image; needs mkfs.xfs -q -n version=ci image; mkdir m; needs mount -o loop image m; cd m
        refused "differ by case" undo-bin run -- touch f
        same "$(ls -A)" """#,
    );
}

#[test]
fn a_directory_that_ignores_case_is_refused() {
    check(
        r#"truncate -s 50M image; needs mkfs.ext4 -q -I 256 -O casefold image; mkdir m; needs mount -o loop image m
        cd m; mkdir folded; needs chattr +F folded
        refused "ignores case" undo-bin run -- touch folded/f
        refused "differ by case" undo-bin --root folded run -- true
        same "$(ls -A folded)" """#,
    );
}

#[test]
fn a_tree_that_holds_a_mount_is_not_removed() {
    check(
        r#"mkdir -p app/tree/point; cd app; echo old > tree/f; needs mount -t tmpfs none tree/point; touch tree/point/g
        echo '{"op": "remove_tree", "path": "tree"}' > ../plan
        refused "busy" undo-bin apply ../plan
        same "$(cat tree/f) $(ls tree/point)" "old g"
        umount tree/point; undo-bin apply ../plan
        same "$(ls; ls .undo/stash)" """#,
    );
}

#[test]
fn what_a_user_removes_and_cannot_delete_is_rescued() {
    check(
        r#"mkdir -p app/tree/roots; cd app; echo kept > tree/roots/f; chown 65534:65534 . tree
        status=0; echo '{"op": "remove_tree", "path": "tree"}' | user undo-bin apply --no-history - || status=$?
        same "$status $(cat .undo/rescued/1/tree/roots/f)" "3 kept"
        user undo-bin recover
        same "$(ls; ls .undo/stash)" """#,
    );
}

#[test]
fn what_cannot_be_deleted_of_an_entry_is_rescued_and_holds_up_no_other() {
    check(
        r#"mkdir -p app/tree/roots; cd app; echo kept > tree/roots/f; touch tree/a tree/z; chown 65534:65534 . tree
        echo '{"op": "remove_tree", "path": "tree"}' | user undo-bin apply -
        status=0; user undo-bin forget --all || status=$?
        same "$status $(find .undo/rescued/ -type f -exec cat {} +) $(find .undo/rescued/ -type f | wc -l)" "3 kept 1"
        user undo-bin run -- touch new; user undo-bin forget --all"#,
    );
}
