//! Recovery from a cover that a crash has left standing. On a new mount, the store takes a kill for a power cut.

/// A user's command has written to each file of `d1`, and was killed. Its cover also has files of `d2`.
const SITE: &str = r#"
truncate -s 64M image; mkfs.ext4 -q -m 0 -b 4096 -I 256 image; mkdir m; needs mount -o loop image m
mkdir -p m/app/d1 m/app/d2; cd m/app; for n in $(seq 12); do echo old > d1/$n; done
for n in $(seq 12); do yes old | head -c 30K > d2/$n; done; cp d2/1 $TOP/old; chown -R 65534 .; age
exits 137 user undo-bin run -- sh -c 'for f in d1/*; do echo new > $f; done; kill -KILL $(cut -d " " -f 4 /proc/$PPID/stat)'
mount --bind $TOP/m $TOP/m; cd $TOP/m/app
"#;

#[track_caller]
fn check(script: &str) {
    crate::check(&format!("{SITE}\n{script}"));
}

#[test]
fn a_covered_directory_that_has_passed_to_another_user_delays_only_the_undo() {
    check(
        r#"chown 0 d2; chmod 700 d2; exits 3 user undo-bin recover; has "$said" '"d2": Operation not permitted'
        same "$(user undo-bin cat d1/1)" old; cmp .undo/rescued/*/d2%1.*.old-content $TOP/old
        chown 65534 d2; exits 3 user undo-bin recover; same "$(cat d1/* | uniq; stat -c %a d2)" "$(echo old; stat -c %a d1)"; cmp d2/1 $TOP/old"#,
    );
}

#[test]
fn what_a_cover_has_of_removed_files_outlasts_a_disk_that_stays_full() {
    check(
        r#"rm d2/*; cat /dev/zero >> ../fill || :; sync -f .; cat /dev/zero >> ../fill || :
        exits 3 user undo-bin recover; same "$(cat d1/* | uniq)" old
        cmp .undo/rescued/*/d2%1.*.old-blocks $TOP/old"#,
    );
}
