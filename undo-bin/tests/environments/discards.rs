//! What a rollback displaces is kept, and another program's edit during a run is named.

/// `meddled SCRIPT EDIT FLAGS…` runs the script, makes the edit where it says `pause`, and lets it fail.
const SITE: &str = r#"
mkdir app; cd app
discarded() { undo-bin rescued list --discarded | grep ^discarded | sed 's/.*from //; s/)$//' | sort | xargs; }
meddled() {
    script=$1 edit=$2; shift 2; rm -f $TOP/paused $TOP/edited
    pause='pause() { : > $TOP/paused; until [ -e $TOP/edited ]; do sleep 0.01; done; }'
    undo-bin run "$@" -- sh -c "$pause; $script; exit 9" 2> $TOP/said & pid=$!
    await test -e $TOP/paused; eval "$edit"; : > $TOP/edited
    ended=0; wait $pid || ended=$?
}
"#;

#[track_caller]
fn check(script: &str) {
    crate::check(&format!("{SITE}\n{script}"));
}

#[test]
fn an_edit_during_a_run_is_rescued_and_named() {
    for script in [
        "echo ours >> notes; pause",
        "echo ours > notes; pause; echo more >> notes",
        "rm notes; echo ours > notes; pause",
        // The two closes come in a row.
        "exec 3>> notes; echo ours >&3; pause; exec 3>&-",
        // Its watch is given up, since so many files follow.
        "echo ours > notes; mkdir d; seq 3000 | (cd d; xargs touch); pause",
        "echo ours > notes; mkdir d; seq 3000 | (cd d; xargs touch); pause; touch notes",
    ] {
        check(&format!(
            r#"for flag in --no-history --label=kept; do
                echo old > notes; meddled '{script}' 'age; echo theirs >> notes' $flag
                same "$ended $(cat notes) $(discarded)" "125 old "; has "$(cat $TOP/said)" notes
                grep -q theirs .undo/rescued/*/notes; undo-bin rescued clear --all
            done"#
        ));
    }
}

#[test]
fn a_command_alone_leaves_nothing_behind_without_history() {
    check(
        r#"mkdir src src/d; echo a > src/d/f; ln -s ../elsewhere src/d/link; tar -cf $TOP/src.tar src; rm -r src
        echo old > old; head -c 5M /dev/zero > large; chown -R 65534 . $TOP/src.tar; mkdir -m 1777 $TOP/tmp
        aborted user env TMPDIR=$TOP/tmp undo-bin run --no-history -- sh -ec '
            tar -xf $TOP/src.tar; echo new > old; echo more >> large; truncate -s 2 old; touch old; cp old copy
            t=$(mktemp); echo arrives > $t; mv $t arrived; mkdir many; cd many
            for i in $(seq 2500); do echo $i > $i; done; echo again >> 1; touch 2; : > 3; truncate -s 9 4; exit 9'
        same "$(ls | xargs) $(find $TOP -path '*/discarded*' -type f -o -path '*/rescued/*' | wc -l)" "large old 0""#,
    );
}

#[test]
fn a_close_before_the_commands_first_write_is_no_edit() {
    check(
        r#"head -c 5M /dev/zero > large; cp large $TOP/was
        meddled 'perl -e "open F, q(+<), q(large); system q(: > \$TOP/paused; until [ -e \$TOP/edited ]; do sleep 0.01; done); print F q(ours)"' ': >> large'
        same $ended 9; cmp large $TOP/was"#,
    );
}

#[test]
fn a_new_file_that_another_program_still_writes_has_its_day() {
    check(
        r#"meddled 'mkdir logs; echo ours > logs/x; pause' 'exec 4>> logs/x; echo theirs >&4' --no-history
        same "$(ls)$(discarded)" logs/x"#,
    );
}

#[test]
fn what_a_killed_run_leaves_can_be_listed_restored_and_forgotten() {
    check(
        r#"echo old > notes; meddled 'echo ours >> notes; echo ours > new; pause' 'echo theirs >> notes; kill -9 $pid' --no-history
        has "$(undo-bin recover 2>&1 || :)" "rescued list --discarded"; same "$(ls) $(cat notes)" "notes old"
        undo-bin rescued clear --all; same "$(undo-bin rescued list)/$(discarded)" "/new notes"
        name=$(undo-bin rescued list --discarded | grep notes | cut -d' ' -f1)
        refused "forget --all" undo-bin rescued clear $name; refused "not a name" undo-bin rescued restore discarded/../format
        undo-bin rescued restore --force $name; same "$(xargs < notes)" "old ours theirs"
        undo-bin forget --all; same "$(discarded)" """#,
    );
}

#[test]
fn a_full_disk_after_a_kill_costs_no_file_that_undo_can_keep() {
    check(
        r#"cd ..; truncate -s 64M image; mkfs.ext4 -q -m 0 -b 4096 -I 256 image; mkdir m; needs mount -o loop image m
        mkdir m/app; cd m/app; echo old > notes
        meddled 'echo ours > new; cat /dev/zero >> notes; pause' 'kill -9 $pid' --no-history
        has "$(undo-bin recover 2>&1 || :)" "no copy is kept"; same "$(ls) $(cat notes)" "notes old"; has "$(discarded)" new"#,
    );
}
