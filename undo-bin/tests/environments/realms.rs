//! Encryption policies and quota projects, which a rename cannot cross.

/// `mark N DIR` gives a directory the Nth policy, or project.
const ENCRYPTED: &str = r#"truncate -s 100M image; needs mkfs.ext4 -q -b 4096 -I 256 -O encrypt image
mark() {
    key=$(yes $1 | head -c 64 | xfs_io -c add_enckey $TOP/disk | awk '{ print $NF }')
    needs xfs_io -c "set_encpolicy $key" $2; needs sh -c "lsattr -d $2 | cut -d ' ' -f 1 | grep -q E"
}"#;
const IN_PROJECTS: &str = r#"truncate -s 300M image; needs mkfs.xfs -q image
mark() { needs xfs_io -c "chproj $1" -c 'chattr +P' $2; }"#;

#[track_caller]
fn check(disk: &str, script: &str) {
    crate::check(&format!(
        r#"{disk}
        mkdir disk; needs mount -o loop image disk; cd disk; mkdir home app; export XDG_STATE_HOME=$PWD/home/state
        no_plain_text() {{ sync -f .; same "$(grep -ac SECRET $TOP/image)" 0; }}
        works() {{
            echo SECRET > f; echo SECRET > g; change='echo new > f; rm g; touch SECRET; ln -s f link'
            aborted run "$change; exit 9"; run "$change"; undo-bin undo; same "$(ls | xargs) $(cat f g | xargs)" "f g SECRET SECRET"
        }}
        {script}"#
    ));
}

#[test]
fn a_store_goes_outside_only_within_the_roots_realm() {
    for disk in [ENCRYPTED, IN_PROJECTS] {
        check(
            disk,
            r#"mark 1 app; cd app; refused "a store must" undo-bin --store ../store run -- touch f; test ! -e ../store
            works; test ! -L .undo/log; same "$(ls ../home)" ""
            cd ..; mark 2 home; mkdir plain other home/same; mark 3 other
            for root in plain other; do (cd $root; works; test ! -L .undo/log; undo-bin detach); done
            cd home/same; works; test -L .undo/log"#,
        );
    }
}

#[test]
fn nothing_of_an_encrypted_root_reaches_the_disk_in_plain_text() {
    check(ENCRYPTED, r#"mark 1 app; cd app; works; undo-bin run --hold h -- sh -c 'echo new > f'; no_plain_text"#);
}

#[test]
fn a_directory_of_another_realm_is_refused_before_it_is_changed() {
    for (disk, reason) in [(ENCRYPTED, "is encrypted"), (IN_PROJECTS, "quota project 1")] {
        check(
            disk,
            &format!(
                r#"cd app; mkdir sub; mark 1 sub; echo SECRET > sub/f
                for change in 'echo new > sub/f' 'rm sub/f' 'touch sub/SECRET' 'mv sub/f .' 'mv sub moved' 'chmod 0 sub'; do
                    refused "{reason}" run "$change"; same "$(ls . sub | xargs) $(cat sub/f)" ".: sub sub: f SECRET"
                done
                [ "{reason}" != "is encrypted" ] || no_plain_text
                undo-bin run --exclude /sub -- touch sub/g new; (cd sub; rm -r g; undo-bin --root .. detach; works)"#
            ),
        );
    }
}

#[test]
fn an_encrypted_file_in_a_plain_directory_is_refused() {
    check(
        ENCRYPTED,
        r#"mark 1 home; echo SECRET > home/f; mv home/f app; cd app
        refused "is encrypted" run 'echo new > f'; refused "is encrypted" run 'rm f'; same "$(cat f)" SECRET; no_plain_text"#,
    );
}

#[test]
fn what_is_of_another_realm_is_not_lost_by_a_move_into_the_root() {
    for disk in [ENCRYPTED, IN_PROJECTS] {
        check(
            disk,
            r#"mkdir gift; mark 1 gift; echo SECRET > gift/f; cd app
            exits 125 run 'mv ../gift .'; same "$(ls) $(cat ../gift/f)" " SECRET""#,
        );
    }
}

#[test]
fn a_file_that_is_older_than_its_directorys_project_is_not_moved() {
    check(
        IN_PROJECTS,
        r#"cd app; echo old > early; mark 1 .; echo new > late
        for change in 'rm early' 'mv late early'; do refused "quota project 0" run "$change"; done
        aborted run 'echo new > early; exit 9'; same "$(cat early late | xargs)" "old new""#,
    );
}

#[test]
fn a_store_that_no_longer_fits_takes_no_change() {
    check(
        ENCRYPTED,
        r#"mark 1 app; mkdir plain; cd plain; undo-bin --store ../store retention; cp -a ../store ../app/store; rm -r ../store
        echo old > f; refused "encryption policy" undo-bin --store ../app/store run -- rm f; same "$(cat f)" old"#,
    );
    check(
        IN_PROJECTS,
        r#"cd app; undo-bin retention; mark 1 .; works; test -L .undo/log
        mark 2 "$(dirname "$(readlink .undo/log)")"; refused "quota project" run 'rm f'; undo-bin detach; works"#,
    );
}
