//! A store outside its tree, among other users and mounts.

use crate::check;

/// An ext4 image of 24 MiB on `disk`, with a root and a state directory in it.
const ON_AN_IMAGE: &str = r#"truncate -s 24M image; needs mkfs.ext4 -q -m 0 -b 4096 -I 256 image
mkdir disk; needs mount -o loop image disk; mkdir disk/app; cd disk/app; export XDG_STATE_HOME=$TOP/disk/state
echo old > f"#;

#[test]
fn a_users_store_is_found_under_sudo_and_stays_that_users() {
    check(
        r#"mkdir -p home/app/sub home/roots; echo old > home/app/f; chown -R 65534 home; chown 0 home/roots
        cd home/app; unset XDG_STATE_HOME; export HOME=$TOP/home
        undo-bin --root ../roots retention; test ! -e ../.local
        user undo-bin run --hold h -- sh -c 'rm f; chmod -R a-w .; chmod u+w .'; test -L .undo/log; rm -r .undo
        (cd sub; HOME=$TOP refused "belongs to user 65534" undo-bin run -- true); test ! -e .undo -a ! -e sub/.undo
        HOME=/ user undo-bin rollback h; same "$(cat f)" old; same "$(find ../.local .undo -user 0)" """#,
    );
}

#[test]
fn a_daemon_is_found_while_held_work_keeps_the_root_from_being_read() {
    check(
        r#"mkdir -p home/app; chown -R 65534 home; cd home/app; export XDG_STATE_HOME=$TOP/home/state
        for place in .undo ../store; do
            setpriv --reuid 65534 --regid 65534 --clear-groups undo-bin --store $place daemon --metrics off >/dev/null 2>&1 &
            daemon=$!; trap 'kill $daemon || :' EXIT; await test -L .undo/daemon
            user undo-bin run --hold h -- chmod 300 .; user undo-bin rollback h; same "$(stat -c %a .)" 755
            kill $daemon; wait $daemon; user undo-bin detach
        done"#,
    );
}

#[test]
fn a_tree_that_is_given_away_leaves_its_store_behind() {
    check(
        r#"mkdir app; cd app; undo-bin run -- touch f; chown -R 65534 .
        undo-bin status; same "$(find ../state ! -user 0)" ""
        refused "undo-bin detach" user undo-bin status
        user undo-bin detach | grep "no longer names"; user undo-bin run -- rm f"#,
    );
}

#[test]
fn a_mount_of_the_tree_alone_is_refused_and_a_run_cannot_reach_the_store_by_another() {
    check(
        r#"mkdir app bound alias; echo old > app/f; undo-bin --root app run --hold h -- rm app/f
        mount --bind app bound; refused "not on the root's mount" undo-bin --root bound run -- true
        mount --bind state alias; refused "not permitted" undo-bin --root app run -- sh -c 'rm alias/undo/*/format'
        undo-bin --root app rollback h; same "$(cat app/f)" old"#,
    );
}

#[test]
fn a_snapshot_of_the_filesystem_has_its_own_store() {
    check(&format!(
        r#"{ON_AN_IMAGE}
        undo-bin run --hold h -- rm f; cd $TOP; sync -f disk; cp image snapshot; mkdir other; mount -o loop snapshot other
        undo-bin --root other/app rollback h; same "$(cat other/app/f)" old; test ! -e disk/app/f
        undo-bin --root disk/app commit h"#
    ));
}

#[test]
fn undo_finishes_on_a_full_disk() {
    check(&format!(
        r#"{ON_AN_IMAGE}
        head -c 3M /dev/urandom > big; sums=$(cksum big f); undo-bin retention; test -L .undo/log
        fill() {{ cat /dev/zero >> ../filler || :; sync -f .; cat /dev/zero >> ../filler || :; }}
        undo-bin run --hold h -- sh -c ': > big; rm f'; rm -r .undo; fill
        undo-bin rollback h; same "$(cksum big f)" "$sums"

        # There is room for a change, and none for the larger part of the ballast.
        undo-bin run -- true; fill; truncate -s -600K ../filler; sync -f .
        undo-bin run --hold h -- sh -c 'echo new > f; mkdir d'; fill
        undo-bin rollback h; same "$(cksum big f) $(ls | xargs)" "$sums big f""#
    ));
}
