//! Recordings without root, in sandboxes, on other filesystems and on a full disk.

use crate::check;

/// Runs `script` as a user, in a root of theirs.
#[track_caller]
fn as_user(setup: &str, script: &str) {
    check(&format!(
        r#"mkdir app state; chown 65534 app state; cd app; {setup}
        user sh -exc "$PRELUDE"'
        '"$(cat <<'END'
{script}
END
)""#
    ));
}

#[test]
fn what_cannot_be_recorded_goes_through_and_is_named() {
    as_user(
        "mkdir other; mount -t tmpfs none other; echo old > unreadable; chmod 602 unreadable",
        r#"needs python3 -V
        hidden="import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); open('agent', 'w')"
        record "touch other/f; echo new > unreadable; undo-bin mark; python3 -c \"$hidden\"; undo-bin mark; touch plain"
        log=$(undo-bin log --json); has "$log" other/f; has "$log" unreadable; has "$log" '"unrecorded":["python'
        exits 0 undo-bin undo; has "$said" "was not recorded"; same "$(ls | xargs)" "agent other unreadable"
        exits 0 record 'touch other/g'; has "$said" "other/g\" could not be recorded""#,
    );
}

#[test]
fn an_open_file_that_is_not_recorded_is_named_by_each_entry_that_writes_to_it() {
    // The disk is too small to spare a copy of `large`.
    for opening in [
        "exec 3<> large",
        "ln large twin; undo-bin mark; exec 3<> large; rm large; undo-bin mark; undo-bin mark; undo-bin undo --force",
        "exec 3> new; cat large >&3; undo-bin undo --force; undo-bin mark; undo-bin redo",
        "exec 3> other/f",
        "exec 3>> /mnt/outside",
    ] {
        check(&format!(
            r#"truncate -s 60M image; needs mkfs.ext4 -q image; mkdir m; needs mount -o loop image m; mkdir m/app; cd m/app
            head -c 5M /dev/urandom > large; mkdir other; mount -t tmpfs none other; mount -t tmpfs none /mnt; touch /mnt/outside
            record '{opening}; touch a; undo-bin mark; touch b; undo-bin mark writes; sleep 0.03; echo new >&3; touch c
                undo-bin mark idle; touch d'
            names() {{ undo-bin log --json | grep -o "\"label\":\"$1\"[^}}]*" | grep -o '"outside":[^]]*'; }}
            has "$(names writes)" /; same "$(names idle)" '"outside":['"#
        ));
    }
}

#[test]
fn a_32_bit_program_runs_and_is_named() {
    check(
        r#"needs test "$(uname -m)" = x86_64
        printf '.globl _start\n_start: mov $8, %%eax; mov $name, %%ebx; mov $0644, %%ecx; int $0x80
            mov $1, %%eax; xor %%ebx, %%ebx; int $0x80\nname: .asciz "made"\n' > old.s
        needs as --32 old.s -o old.o; needs ld -m elf_i386 old.o -o old; needs ./old; mkdir app; cd app
        record '../old; touch f'; test -e made; has "$(undo-bin log)" "not recorded: old""#,
    );
}

#[test]
fn another_users_file_and_a_shut_directory_come_back() {
    as_user(
        "echo roots > roots; needs test $(cat /proc/sys/fs/protected_hardlinks) = 1",
        r#"mkdir d; echo a > d/a; echo f > d/f
        record 'rm -f roots; undo-bin mark; mv d/a d/b; echo new > d/f; touch d/n; chmod 644 d'
        same "$(undo-bin diff @2 | xargs)" "metadata d renamed d/a -> d/b modified d/f added d/n"
        chmod 755 d; undo-bin undo --force; same "$(cat d/* | xargs)" "a f"; same "$(undo-bin cat --before @1 roots)" roots"#,
    );
}

#[test]
fn a_setuid_program_gets_a_hint() {
    as_user(
        "cp $(command -v id) ../id; chmod u+s ../id; needs test $(user ../id -u) = 0",
        r#"exits 0 record '$TOP/id -u; $TOP/id -u'; has "$said" 65534; same "$(echo "$said" | grep -c "is setuid")" 1"#,
    );
}

#[test]
fn a_sandbox_inside_judges_calls_itself_and_can_set_marks() {
    check(
        r#"needs bwrap --ro-bind / / true; mkdir app app/shut; cd app; echo old > f; echo old > shut/f
        undo-bin record -- bwrap --ro-bind / / --bind . /mnt --ro-bind shut /mnt/shut --chdir /mnt --unshare-all --clearenv \
            /bin/sh -c "$TOP/undo-bin mark boxed; echo new > f; ! echo new > shut/f"
        has "$(undo-bin log)" "boxed  committed: 1 modified"; undo-bin undo; same "$(cat f shut/f | xargs)" "old old""#,
    );
}

#[test]
fn an_undo_works_inside_a_recording_that_has_filled_the_disk() {
    check(
        r#"truncate -s 80M image; needs mkfs.ext4 -q -m 0 image; mkdir m; needs mount -o loop image m; mkdir m/app; cd m/app
        echo old > f; record 'echo new > f; cat /dev/zero > fill || :; sync .; undo-bin undo'
        same "$(ls; cat f)" "f
old""#,
    );
}

#[test]
fn each_filesystem_takes_few_flushes_and_undoes_a_large_file() {
    // On btrfs the first entry's directory is synced before the command starts, and a sync there is two flushes.
    for (filesystem, at_start) in [("ext4", 0), ("xfs", 0), ("btrfs", 2)] {
        check(&format!(
            r#"truncate -s 400M image; needs mkfs.{filesystem} -q image; mkdir m; needs mount -o loop image m; cd m
            flushes() {{ awk '{{print $16}}' /sys/block/$(basename "$(findmnt -no SOURCE .)")/stat; }}
            mkdir tree; (cd tree; seq 600 | xargs touch); yes | head -c 9M | tee big > ../big; record 'touch first'; sync -f .
            before=$(flushes); record true; same $(($(flushes) - before)) {at_start}
            began=$(date +%s); record 'rm -r tree; printf X | dd of=big bs=1 seek=5000000 conv=notrunc'
            # The journal is synced twice a second, however much is in it.
            [ $(($(flushes) - before)) -le $((20 * ($(date +%s) - began + 2))) ]
            undo-bin undo; cmp big ../big; same $(ls tree | wc -l) 600"#
        ));
    }
}
