//! Where the store lies, and what happens to one outside the tree.

use crate::site::{Site, outcome};

const PRELUDE: &str = r#"
undo() { "$UNDO_BIN" "$@"; }
same() { [ "$1" = "$2" ] || { echo "expected '$2', and got '$1'" >&2; exit 1; }; }
refused() {
    words=$1; shift
    if said=$("$@" 2>&1); then echo "not refused: $*" >&2; exit 1; fi
    case $said in *"$words"*) ;; *) echo "refused for another reason: $said" >&2; exit 1; esac
}
aborted() { status=0; "$@" || status=$?; same $status 9; }
store() { dirname "$(readlink -f "${1-.}/.undo/log")"; }
linked() { same "$(echo $(ls -A .undo) "$(cat .undo/.gitignore)")" ".gitignore format log rescued stash *"; test -d .undo/log; }
xattr() { python3 -c "import os; $1"; }
git() { command git -c user.name=a -c user.email=a@example.com "$@"; }
unset UNDO_ROOT
"#;

#[track_caller]
pub(crate) fn check(site: &Site, script: &str) {
    if let Some(missing) = ["git", "rsync", "python3"].iter().find(|program| !undo_testing::has_program(program)) {
        return undo_testing::skip(format_args!("it needs {missing}"));
    }
    let output = site.command("sh").args(["-ec", &format!("{PRELUDE}\nset -x\n{script}")]).output();
    let (status, out, err) = outcome(output.unwrap());
    assert_eq!(status, 0, "{out}{err}");
}

#[test]
fn a_command_puts_a_new_store_outside_where_it_can() {
    check(
        &Site::new(),
        r#"undo retention; linked; same "$(dirname "$(store)")" "$XDG_STATE_HOME/undo"
        same "$(stat -c %a "$(store)")" 700; undo status | grep -F "$(store)"
        in_tree() { test -f .undo/format; test ! -L .undo/format; }
        mkdir ../a ../b ../c ../d ../e ../home
        cd ../a; XDG_STATE_HOME=$PWD/state undo retention; in_tree; test ! -e state
        undo retention; in_tree; undo --store ../elsewhere retention; test ! -e ../elsewhere
        cd ../b; XDG_STATE_HOME=/dev/shm/none undo retention; in_tree; test ! -e /dev/shm/none
        cd ../c; XDG_STATE_HOME=$PWD/../a/state undo retention; in_tree
        cd ../d; undo --store .undo retention; in_tree
        cd ../e; XDG_STATE_HOME=relative HOME=$PWD/../home undo retention; ls ../home/.local/state/undo/*/format"#,
    );
}

#[test]
fn a_store_goes_where_it_is_told_if_it_can_work_there() {
    check(
        &Site::new(),
        r#"mkdir ../full ../other; : > ../full/file
        refused "beneath its root" undo --store sub/store run -- true
        refused "would be taken for" undo --store ../other/.undo run -- true
        refused "root's mount" undo --store /dev/shm/none run -- true
        refused "that is empty" undo --store ../full run -- true
        test ! -e .undo
        UNDO_STORE=../my/store undo run --hold h -- rm conf; same "$(store)" "$(realpath ../my/store)"
        refused "that is empty" undo --root ../other --store ../my/store run -- true
        mv ../my ../moved; undo --store ../moved/store rollback h; undo run -- cat conf
        same "$(store)" "$(realpath ../moved/store)""#,
    );
}

#[test]
fn tools_may_do_what_they_like_to_the_links() {
    let mut served = Site::new();
    served.bare(r#""$UNDO_BIN" retention"#);
    served.serve(served.stoppable());
    for site in [Site::new(), served] {
        // Outside a run, a daemon may put a link back between two steps of a tool.
        let alone = site.daemon.as_ref().map(|daemon| daemon.id()).map_or("alone() { \"$@\"; }".into(), |pid| {
            format!(
                r#"alone() {{
                    kill -STOP {pid}; while grep -h ^State /proc/{pid}/task/*/status | grep -qv stopped; do :; done
                    "$@"; kill -CONT {pid}
                }}"#
            )
        });
        let script = r#"git init -q; git add -A; git commit -qm a; undo retention; before=$(store); mkdir ../empty
            for tool in 'git clean -xfdq' 'git -c user.name=a -c user.email=a@b stash -aq' 'chmod -R a-w,go-rx .undo' \
                'rm -r .undo; echo mine > .undo' 'mv .undo ../away' 'rm .undo/log; mkdir .undo/log' \
                'ln -sfn /dev/null .undo/stash' 'tar --xattrs -cf ../tar .undo; rm -r .undo; tar -xf ../tar'; do
                for wrap in "undo run --hold h --" alone; do
                    rm -rf ../away; $wrap sh -ec "$tool"
                    if [ "$wrap" != alone ]; then same "$(undo diff h | grep undo)" ""; undo commit h; else undo recover; fi
                    same "$(store)" "$before"; test -f .undo/format -a -d .undo/stash; same "$(git status -s)" ""
                done
            done
            same "$(cat "$before"/displaced/.undo.*)" "mine
mine"
            for tool in 'rm -rf .[!.]* *' 'rsync -aX --delete ../empty/ .' 'chmod -R g+w .' \
                'git -c user.name=a -c user.email=a@b stash -aq && git stash pop -q'; do
                aborted undo run -- sh -c "$tool && exit 9"; same "$(store)" "$before"; git fsck; cat conf
            done
            undo run --hold h -- rm conf; same "$(grep -rl old . | sort | xargs)" "$(grep -rl --exclude-dir=.undo old . | sort | xargs)"
            undo rollback h"#;
        check(&site, &format!("{alone}\n{script}"));
    }
}

#[test]
fn a_run_cannot_harm_the_store_or_its_xattr() {
    check(
        &Site::new(),
        r#"undo retention; store=$(store); named=$(xattr 'print(os.getxattr(".", "user.undo.store"))')
        for harm in "rm $store/format" "touch .undo/log/x" "chmod 0 $store" "echo > .undo/format" "ln $store/tree x"; do
            refused "not permitted" undo run -- sh -c "$harm"
        done
        refused busy undo run -- mv "$store" ../x; refused busy undo run -- mv "$XDG_STATE_HOME" ../x
        refused "is inside" undo run -- sh -c 'rm -r .undo; "$UNDO_BIN" recover'
        unchanged() { same "$(python3 -c 'import os; print(os.getxattr(".", "user.undo.store"))')" "$named"; }
        undo run -- python3 -c 'import os
os.setxattr(".", "user.undo.store", b"x"); os.removexattr(".", "user.undo.store")
assert len(os.getxattr(".", "user.undo.store")) > 1'
        aborted undo run -- python3 -c 'import os; os.setxattr(".", "user.other", b"x"); os._exit(9)'; unchanged
        echo '[{"op": "removexattr", "path": ".", "name": "user.undo.store"}]' > ../plan
        refused "not permitted" undo apply ../plan; unchanged"#,
    );
}

#[test]
fn a_removed_file_that_is_still_open_is_undone() {
    let site = Site::new();
    site.sh("exec 3<conf; rm conf; echo new > /proc/self/fd/3; chmod 0 /proc/self/fd/3; exit 1");
    site.assert_unchanged();
}

#[test]
fn the_store_is_found_again_with_only_one_clue_left() {
    check(
        &Site::new(),
        r#"mkdir sub; undo retention; before=$(store)
        strip() { xattr 'os.removexattr(".", "user.undo.store")'; }
        elsewhere() { XDG_STATE_HOME=$PWD/../../other HOME=/ "$@"; }
        hold() { undo run --hold h -- rm conf; }
        hold; rm -r .undo; refused "within the root" undo --root sub run -- true
        (cd sub; elsewhere undo rollback h); cat conf; linked
        hold; strip; (cd sub; elsewhere undo rollback h); cat conf
        hold; strip; rm -r .undo; undo rollback h; cat conf; linked; same "$(store)" "$before"

        hold; rm -r .undo; mv ../root ../moved; undo rollback h; cat conf; grep -F "$(realpath .)" "$before/tree"
        hold; rm -r .undo; mkdir ../above; mv ../state ../moved ../above
        cd "$(realpath .)"; elsewhere undo rollback h; cat conf; linked
        refused "a store of its own" sh -c 'rm -r .undo; mkdir ../../outer; cd ../../outer; undo() { "$UNDO_BIN" "$@"; }
            undo retention; mv ../above/moved .; echo "[{\"op\": \"unlink\", \"path\": \"moved/conf\"}]" | undo apply -'"#,
    );
}

#[test]
fn a_copy_gets_a_store_of_its_own_unless_work_was_unfinished() {
    check(
        &Site::new(),
        r#"undo retention; cp -a . ../with; cp -r . ../without; cp -a . ../inside; cp -a . ../early
        for copy in ../with ../without; do
            aborted undo --root $copy run -- sh -c "rm $copy/conf; exit 9"; cat $copy/conf
            test "$(store $copy)" != "$(store)"
        done
        undo --root ../inside --store ../inside/.undo retention; test ! -L ../inside/.undo/log
        same "$(xattr 'print(os.listxattr("../inside"))' | grep undo)" ""
        aborted undo run -- sh -c 'cp -a ../with nested && rm nested/conf && exit 9'; test ! -e nested

        undo run --hold h -- rm conf; cp -a . ../held; cp -r . ../bare; cp -a . ../unlinked; rm -r ../unlinked/.undo
        undo --root ../early retention
        for copy in ../held ../bare ../unlinked; do refused "copy of a tree with unfinished" undo --root $copy status; done
        undo --root ../held detach | grep -F "no longer names the store $(store)"; undo --root ../held retention
        undo rollback h; cat conf; refused "copy of a tree with unfinished" undo --root ../bare status
        undo run -- cp -a . ../later; undo --root ../later status
        undo run -- sh -c 'rm conf; cp -a . ../crashed; kill -9 $(cut -d " " -f 4 /proc/$PPID/stat); sleep 60' || :
        refused "copy of a tree with unfinished" undo --root ../crashed status"#,
    );
}

#[test]
fn an_xattr_that_names_another_trees_store_is_not_believed() {
    check(
        &Site::new(),
        r#"mkdir ../other; undo --root ../other run --hold h -- touch ../other/new; undo retention; rm -r "$(store)" .undo
        xattr "n = 'user.undo.store'; os.setxattr('.', n, os.getxattr('.', n).split()[0] + b' $(store ../other)')"
        refused "undo-bin detach" undo rollback h; undo detach; undo run -- true; undo --root ../other commit h"#,
    );
}

#[test]
fn a_root_whose_store_was_deleted_gets_a_new_one() {
    check(&Site::new(), r#"undo retention; rm -r ../state; undo run -- true 2>&1 | grep "has been deleted"; linked"#);
}

#[test]
fn a_daemon_serves_a_store_outside_at_the_documented_paths() {
    let mut site = Site::new();
    site.bare(r#""$UNDO_BIN" retention"#);
    site.serve(site.undo(&[]));
    let connect = || undo_rpc::Client::connect(site.root.join(".undo/socket"));
    crate::site::wait_until(|| connect().is_ok());
    let mut client = connect().unwrap();
    site.bare("rm -r .undo");
    assert!(undo_rpc::Client::find(&site.root).unwrap().is_some());
    crate::site::wait_until(|| undo_rpc::Client::connect(site.root.join(".undo/daemon")).is_ok());
    assert!(site.call(&["detach"]).2.contains("stop its daemon"));
    site.bare("mv ../state ../away");
    assert!(client.apply(&[undo_fs::Op::Unlink { path: "conf".into() }]).is_err());
    site.bare("mv ../away ../state; cat conf");
    site.kill_daemon();
    assert!(!undo_fs::Store::open(&site.root).unwrap().dir().starts_with(&site.root));
}

#[test]
fn commands_that_start_together_make_one_store() {
    check(
        &Site::new(),
        r#"for round in 1 2 3 4 5; do
            mkdir ../$round; cd ../$round
            for place in ../$round.a .undo ../$round.b; do undo --store $place run -- sh -c 'echo >> f' & done; wait
            same "$(wc -l < f) $(find .undo ../$round.* -name format -type f 2> /dev/null | wc -l)" "3 1"
        done"#,
    );
}

#[test]
fn detach_sets_a_damaged_store_aside_wherever_it_lies() {
    check(
        &Site::new(),
        r#"refused "has no store" undo detach
        for place in .undo ../store ../store; do
            echo precious > conf; undo --store $place run --hold h -- rm conf; rm .undo/log/*.seg
            refused "undo-bin detach" undo status
            aside=$(undo detach | sed 's/.* as //'); same "$(cat "$aside"/stash/*/*)" precious
            same "$(ls -A | xargs)" "log mapped"; refused "has no store" undo status
        done
        undo --store .undo retention; XDG_STATE_HOME=/dev/shm undo detach --json | grep -F /root/.undo.detached-1"#,
    );
}

#[test]
fn an_idle_store_is_small_whatever_it_has_been_through() {
    check(
        &Site::new(),
        r#"small() { test "$(du -sk --exclude='history*' "$(store)" | cut -f 1)" -lt 1024; }
        head -c 9M /dev/urandom > big; sum=$(cksum big); undo retention; small
        undo run --hold h -- sh -c 'echo x 1<> big; mkdir d; cd d; seq 3000 | xargs touch'
        test "$(cat .undo/log/ballast* | wc -c)" -ge $((6 << 20))
        undo rollback h; same "$(cksum big)" "$sum"; small
        head -c 100K /dev/urandom > medium
        for _ in 1 2 3 4 5 6 7; do undo run -- sh -c 'echo x 1<> medium'; small; done"#,
    );
}

#[test]
fn of_an_orphaned_store_only_history_expires() {
    check(
        &Site::new(),
        r#"export UNDO_HISTORY=off; undo retention
        for name in idle recent held rescued alive; do
            mkdir ../$name; echo x > ../$name/f; undo --root ../$name retention; eval "$name=$(store ../$name)"
            old=$(store ../$name)/history/1; mkdir -p $old/$(printf 'd/%.0s' $(seq 300)); : > $old/d/f; chmod 0 $old/d
            touch -d '15 days ago' $old
        done
        touch $idle/history/last-number; mkdir $recent/history/2 $rescued/rescued/1; : > $rescued/rescued/1/f
        (cd ../held; undo run --hold h -- rm f); mv ../held ../moved; rm -r ../idle ../recent ../rescued
        undo retention; test -e $idle/history/1

        touch -d '2 days ago' ../state/undo/swept
        for _ in $(seq 100); do [ -z "$(find ../state/undo/swept -mtime +0)" ] || undo retention; done
        test ! -e $idle; same "$(ls $recent/history)" 2; same "$(ls $held/history $rescued/history | grep -v :)" ""
        test -e $rescued/rescued/1/f -a -e $alive/history/1; same "$(ls ../state/undo/trash)" ""
        undo --root ../moved rollback h; cat ../moved/f; chmod 700 $alive/history/1/d"#,
    );
}
