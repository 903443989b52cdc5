//! Random writes to a large file, by every road, are undone exactly on each filesystem.

use crate::check;

/// `mount` leaves a new filesystem on `m`. Odd seeds run through a daemon.
fn check_roads(mount: &str) {
    check(&format!(
        r#"needs cc -O1 -pthread -o roads {}/tests/programs/roads.c; PATH=$PWD:$PATH
        mkdir m; {mount}; cd m; mkdir app; export XDG_STATE_HOME=$PWD/state
        punch() {{ fallocate -p -o 64K -l 8K $1; fallocate -p -o 3M -l 2M $1; }}
        seq 1000000 > old; punch old; cd app
        is_old() {{ cmp big ../old; same "$(roads big)" "$exact"; }}
        shows() {{ want=$1; shift; undo-bin cat "$@" big | cmp - ../$want; }}
        trap 'kill $daemon 2>/dev/null || :' EXIT
        for seed in $(seq 0 27); do
            cp ../old big; punch big; exact=$(roads big); cp ../old ../new; roads ../new $seed
            if [ $((seed % 2)) = 1 ]; then
                undo-bin daemon --metrics off 2>/dev/null & daemon=$!
                await test -S .undo/socket
            fi
            aborted undo-bin run -- sh -c "roads big $seed && exit 9"; is_old
            if [ $seed -ge 18 ]; then
                undo-bin redo; cmp big ../new; undo-bin undo; is_old
                undo-bin run --hold h -- roads big $seed; cmp big ../new
                shows old; shows new --held h
                if [ $((seed % 3)) = 0 ]; then undo-bin rollback h; else
                    undo-bin commit h
                    shows old --before @$(undo-bin log --json | grep -o '"id":[0-9]*' | head -1 | cut -d: -f2)
                    undo-bin undo
                fi
                is_old
            fi
            if [ $((seed % 2)) = 1 ]; then kill $daemon; wait $daemon; fi
        done"#,
        env!("CARGO_MANIFEST_DIR")
    ));
}

fn on_image(filesystem: &str) -> String {
    format!("truncate -s 1G image; needs mkfs.{filesystem} -q image; needs mount -o loop image m")
}

#[test]
fn every_road_is_undone_on_ext4() {
    check_roads(&on_image("ext4"));
}

#[test]
fn every_road_is_undone_on_xfs() {
    check_roads(&on_image("xfs"));
}

#[test]
fn every_road_is_undone_on_btrfs() {
    check_roads(&on_image("btrfs"));
}

/// Without `WAIT_KILLABLE_RECV`, a write at a descriptor's position takes another road.
#[test]
fn every_road_is_undone_with_only_the_features_of_linux_5_10() {
    check_roads(&format!(
        r#"needs cc -o other_kernel {}/tests/programs/other_kernel.c; mkdir old
        printf '#!/bin/sh\nexec other_kernel old "$TOP/undo-bin" "$@"\n' > old/undo-bin; chmod +x old/undo-bin
        PATH=$PWD/old:$PATH"#,
        env!("CARGO_MANIFEST_DIR")
    ));
}

#[test]
fn a_whole_file_is_saved_without_taking_space_where_there_are_reflinks() {
    for filesystem in ["xfs", "btrfs"] {
        check(&format!(
            r#"mkdir m; {}; cd m; export XDG_STATE_HOME=$TOP/elsewhere; head -c 100M /dev/urandom > big; sum=$(cksum big)
            free() {{ sync -f .; df -m --output=avail . | tail -1; }}
            undo-bin run -- touch first; before=$(free)
            undo-bin run --hold h -- sh -c 'echo x 1<> big'
            [ $((before - $(free))) -lt 30 ]
            undo-bin rollback h; same "$(cksum big)" "$sum""#,
            on_image(filesystem)
        ));
    }
}

#[test]
fn a_large_file_of_an_overlays_image_is_appended_to_and_undone() {
    check(
        r#"mkdir lower upper work m; seq 900000 > lower/big
        needs mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none m; cd m
        aborted undo-bin run -- sh -c 'echo a >> big; sleep 0.3; echo b >> big; truncate -s 5M big; exit 9'
        cmp big ../lower/big"#,
    );
}

#[test]
fn where_no_lease_can_be_had_a_copy_is_kept() {
    check(
        r#"mkdir app; cd app; echo old > f; chmod 666 f; chown 65534 .
        status=0; user undo-bin run --no-history -- sh -c 'echo new >> f; exit 9' || status=$?
        same "$status $(cat f) $(find $TOP -path '*/discarded/*' -name f | xargs tail -n 1)" "9 old new"
        aborted user undo-bin run -- sh -c 'echo newer >> f; exit 9'
        same "$(cat f)" old"#,
    );
}
