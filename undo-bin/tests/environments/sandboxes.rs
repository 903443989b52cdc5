//! A command that makes mounts of its own, as bubblewrap does.

/// `sandbox FLAGS SCRIPT` runs a script in a mount namespace of its own.
#[track_caller]
fn check(script: &str) {
    crate::check(&format!(
        r#"mkdir app app/d new real tmp home home/.cache; echo old | tee app/d/f real/f; export TMPDIR=$TOP/tmp HOME=$TOP/home; cd app
        sandbox() {{ undo-bin run $1 -- unshare -m sh -ec "$2"; }}
        {script}"#
    ));
}

#[test]
fn a_private_tmpfs_is_neither_named_nor_refused() {
    check(
        r#"for place in ../new d; do for flags in "" --dry-run "--outside refuse"; do
            exits 0 sandbox "$flags" "mount -t tmpfs none $place; cd $place; mkdir e; echo > f; chmod 600 f; ln f g; mv f e; rm g"
            case $said in *"no changes") ;; *) exit 1; esac
        done; done
        same "$(cat d/f)" old"#,
    );
}

#[test]
fn a_tmpfs_that_outlasts_the_sandbox_is_not_private() {
    check(
        r#"mount -t tmpfs none ../real
        refused "refused outside the root: $TOP/real/f" sandbox --dry-run "mount --bind ../real ../new; touch ../new/f""#,
    );
}

#[test]
fn a_bind_mount_counts_as_the_place_that_it_shows() {
    check(
        r#"exits 0 sandbox --dry-run "mount --bind ~/.cache ../new; echo > ../new/f"; same "${said##*undo-bin: }" "dry run, rolled back: no changes"
        exits 0 sandbox --dry-run "mount --bind ../tmp ../new; echo > ../new/t; chmod 600 /dev/stdin < ../new/t; rm ../new/t"
        exits 0 sandbox "" "mount --bind ../real ../new; : >> ../new/f"; same "${said##*undo-bin: }" "committed: no changes"
        refused "refused outside the root: $TOP/real/g" sandbox --dry-run "mount --bind ../real ../tmp; echo > ../tmp/g"
        exits 0 sandbox "" "mount --bind ../real ../tmp; echo new > ../tmp/f"; has "$said" "beyond undo: $TOP/real/f""#,
    );
}

#[test]
fn a_part_of_the_root_is_undone_wherever_a_sandbox_shows_it() {
    check(
        r#"echo old | tee d/g top
        exits 0 sandbox --dry-run "mount --bind top ../real/f; echo new > ../real/f
            mount --bind d ../new; cd ../new; echo new > f; mkdir e; mv g e; echo new > e/h"
        has "$said" "rolled back: 2 added, 2 modified, 1 renamed"; same "$(ls d | xargs) $(cat top d/f d/g | xargs)" "f g old old old""#,
    );
}
