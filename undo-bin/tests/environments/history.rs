//! Real programs' work, undone and redone by an ordinary user.

/// A repository with two branches, edits, and files that git ignores. `round COMMAND` runs that, undoes it, redoes it,
/// and undoes it again.
const SITE: &str = r#"
needs git --version; mkdir home; chown 65534 home; cd home; export UNDO_KEEP_MTIMES=1 HOME=$PWD XDG_STATE_HOME=$PWD/state
user sh -ec 'mkdir app; cd app; git init -qb main; git config user.name x; git config user.email x@example.com
    git config gc.auto 0; git config maintenance.auto false
    commit() { for name; do mkdir -p src/$name; seq 500 > src/$name/f; done; git add -A; git commit -qm "$*"; }
    echo build > .gitignore; commit a b; git checkout -qb topic; commit c; commit d; git checkout -q main; commit e
    git checkout -q topic; mkdir -p build/closed; echo KEY=1 > build/closed/.env; chmod 500 build/closed'
cd app
listing() {
    find . -name .undo -prune -o -type d -printf '%p %m\n' -o -printf '%p %y %m %i %T@ %l\n' | sort
    find . -name .undo -prune -o -type f -exec cksum {} + | sort
}
round() {
    before=$(listing); user undo-bin run -- sh -ec "$1"; after=$(listing); test "$after" != "$before"
    user undo-bin undo; same "$(listing)" "$before"; user git fsck --strict
    user undo-bin redo; same "$(listing)" "$after"; test ! -e .git || user git fsck --strict
    user undo-bin undo; same "$(listing)" "$before"
}
"#;

#[track_caller]
fn check(script: &str) {
    crate::check(&format!("{SITE}\n{script}"));
}

#[test]
fn what_git_destroys_comes_back() {
    check(
        r#"round 'git rebase -q main'; user sh -c 'echo edit >> src/a/f; chmod u+w build/closed'
        round 'git reset -q --hard HEAD~'; round 'git clean -qxfd'"#,
    );
}

#[test]
fn everything_comes_back() {
    check("round 'chmod -R u+w .; rm -rf ./* ./.[!.]*'");
}

#[test]
fn an_installed_package_goes_and_comes_back() {
    check(
        r#"needs user /usr/bin/python3 -m venv ../env
        user sh -ec 'mkdir -p ../p/p ../p/p-1.dist-info; cd ../p; echo "NAME = 1" > p/__init__.py; cd p-1.dist-info
            : > RECORD; printf "Metadata-Version: 2.1\nName: p\nVersion: 1\n" > METADATA
            printf "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n" > WHEEL
            cd ..; ../env/bin/python -m zipfile -c ../p-1-py3-none-any.whl *'
        round '../env/bin/pip install -q --disable-pip-version-check --no-index --find-links .. --target lib p'"#,
    );
}

#[test]
fn a_nearly_full_disk_spares_an_entrys_first_day() {
    crate::check(
        r#"truncate -s 120M image; mkfs.ext4 -q -m 0 image; mkdir m; needs mount -o loop image m; mkdir m/app; cd m/app
        undo-bin run -- sh -c 'head -c 2M /dev/zero > a'; undo-bin run -- touch small; echo mine >> a
        cat /dev/zero > ../fill || :; truncate -s -3M ../fill; sync -f .
        undo-bin undo @1 --force; same "$(undo-bin log | wc -l)" 3; undo-bin redo; same "$(tail -c 5 a)" mine
        undo-bin forget --all; undo-bin run -- rm a; undo-bin run -- touch b; undo-bin undo @5; same "$(tail -c 5 a)" mine"#,
    );
}

#[test]
fn a_commit_that_is_observed_on_two_threads_has_every_file_whatever_its_mode() {
    check(
        r#"round 'mkdir many; for i in $(seq 900); do echo $i > many/$i; done; chmod 0 many/*7; rm -r src'
        user undo-bin redo; echo 901 > many/500
        refused many/500 user undo-bin undo"#,
    );
}
