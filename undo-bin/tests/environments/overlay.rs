//! On overlayfs each change is either undone exactly, also after a remount, or refused by name.

const SETUP: &str = r#"
overlay() {
    cd "$TOP"; mkdir -p upper/u upper/w merged
    needs mount -t overlay -o "lowerdir=lower,upperdir=upper/u,workdir=upper/w$1" none merged; cd merged/app
}
remount() { cd "$TOP"; umount merged; overlay "$1"; }
tree() { find . -name .undo -prune -o -printf '%p %y %m %U %i\n' -type f -printf '%n %T@\n' -exec cat {} \; | sort; }
"#;

/// `image` fills the lower layer.
#[track_caller]
fn check(image: &str, script: &str) {
    crate::check(&format!("{SETUP}\nmkdir -p lower/app; (cd lower/app; {image}); sleep 0.02\n{script}"));
}

#[test]
fn held_changes_are_undone_after_a_remount() {
    check(
        "mkdir d; echo a > d/a; echo b > b; echo c > c; ln -s b link",
        r#"overlay; before=$(tree)
        undo-bin run --hold h -- sh -ec 'echo x >> d/a; mv b d/b; rm c link; chmod 700 d; mkdir new; echo y > new/f'
        remount; undo-bin rollback --keep-mtimes h; same "$(tree)" "$before""#,
    );
}

#[test]
fn a_user_works_among_roots_files() {
    check(
        "mkdir -p var/data; echo old | tee f g setuid var/data/db; ln -s f link; chmod 666 g; chmod 4755 setuid
        chown 65534 .; chown -R 65534 var/data",
        r#"overlay; before=$(tree)
        for script in 'mv f moved' 'rm link' 'echo new > var/data/db'; do
            aborted user undo-bin run -- sh -ec "$script; exit 9"; same "$(tree)" "$before"
        done
        user undo-bin run --hold h -- sh -ec 'echo new > g; rm -f f; echo new > f'
        remount; user undo-bin rollback h; same "$(cat f g)" "$(printf 'old\nold')"
        refused "setuid" user undo-bin run -- rm -f setuid; same "$(stat -c %a setuid)" 4755"#,
    );
}

#[test]
fn layers_apart_are_refused_without_xino_and_work_with_it() {
    check(
        "for i in $(seq 30); do mkdir d$i; done",
        r#"mkdir upper; needs mount -t tmpfs none upper; overlay ,xino=off
        refused "xino=on" undo-bin run -- chmod 777 d1; test ! -e .undo
        remount ,xino=on; before=$(tree)
        undo-bin run --hold h -- sh -ec 'for i in $(seq 100); do : > n$i; done; chmod 777 d*'
        remount ,xino=on; undo-bin rollback --keep-mtimes h; same "$(tree)" "$before""#,
    );
}

#[test]
fn a_lower_hard_link_is_refused_unless_the_overlay_keeps_it() {
    check(
        "echo old > a; ln a b",
        r#"overlay ,index=off; echo old > c; ln c d; before=$(tree)
        for script in 'echo new > a' 'rm b' 'chmod 600 a'; do refused "hard link" undo-bin run -- sh -c "$script"; done
        aborted undo-bin run -- sh -ec 'echo new > c; rm d; exit 9'; same "$(tree)" "$before"
        cd "$TOP"; umount merged; rm -r upper; overlay ,index=on; before=$(tree)
        undo-bin run --hold h -- sh -ec 'echo new > a; echo newer > b; rm a'
        remount ,index=on; undo-bin rollback --keep-mtimes h; same "$(tree)" "$before""#,
    );
}

#[test]
fn a_rootless_overlay_refuses_only_the_files_that_it_would_renumber() {
    let inside = r#"overlay ,userxattr; echo edited >> edited; chown -h 0 touched; mkdir own; mv moved own; cp -a f copy
        for name in f edited own/moved link touched; do refused "rootless" undo-bin run -- rm $name; done
        remount ,userxattr; before=$(tree)
        undo-bin run --hold h -- sh -ec 'echo new >> copy; mv copy d; chmod 700 d; echo new > d/new; ln -s f l; rm l'
        remount ,userxattr; undo-bin rollback --keep-mtimes h; same "$(tree)" "$before""#;
    check(
        "mkdir d; echo old | tee f edited moved; ln -s f link; ln -s f touched",
        &format!(
            "cat > inside <<'END'\n{SETUP}\n{inside}\nEND\nneeds unshare -Ur true\nunshare -Urm sh -exc \"$PRELUDE . ./inside\""
        ),
    );
}

#[test]
fn layers_on_other_subvolumes_are_refused() {
    crate::check(&format!(
        r#"{SETUP}
        truncate -s 200M image; needs mkfs.btrfs -q image; mkdir m; needs mount -o loop image m; TOP=$TOP/m; cd m
        btrfs subvolume create lower; btrfs subvolume create upper
        mkdir lower/app; for i in $(seq 30); do mkdir -m 755 lower/app/d$i; done; overlay
        needs test "$(printf '6.10\n%s' "$(uname -r)" | sort -V | head -n 1)" = 6.10
        refused "subvolume" undo-bin run -- sh -c 'for i in $(seq 100); do : > n$i; done; chmod 777 d*'
        same "$(stat -c %a d* | sort -u) $(ls | wc -l)" "755 30"
        cd "$TOP"; umount merged; mv lower old; mkdir upper/lower; ln -s upper/lower lower; cp -a old/app lower
        rm -r upper/u upper/w; overlay; before=$(tree)
        aborted undo-bin run -- sh -ec ': > new; chmod 777 d*; exit 9'; same "$(tree)" "$before""#
    ));
}
