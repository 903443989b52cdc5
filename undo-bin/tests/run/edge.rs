//! The root's edge: changes outside it, and files that come in.

use serde_json::Value;

use crate::site::{Site, outcome};

const GIT: &str = "git -c user.name=n -c user.email=n@example.org";

impl Site {
    /// A site with a home, a cache and a temporary directory beside its root.
    fn with_surroundings() -> Site {
        let site = Site::new();
        site.bare("mkdir -p ../home/.cache ../tmp; echo old > ../home/rc");
        site
    }

    fn sh_at_home(&self, flags: &str, script: &str) -> (i32, String, String) {
        let mut run = self.run_with(flags, script);
        run.env("HOME", self.dir.path().join("home")).env("TMPDIR", self.dir.path().join("tmp"));
        outcome(run.env_remove("XDG_CACHE_HOME").output().unwrap())
    }

    /// The paths under `key` in the summary, from the directory above the root.
    fn named(&self, key: &str, flags: &str, script: &str) -> Vec<String> {
        let (_, out, err) = self.sh_at_home(&format!("--json {flags}"), script);
        let summary: Value = serde_json::from_str(out.lines().last().expect(&err)).unwrap();
        let top = format!("{}/", self.dir.path().canonicalize().unwrap().display());
        let paths = summary[key].as_array().into_iter().flatten();
        paths.map(|path| path.as_str().unwrap().replace(&top, "")).collect()
    }
}

#[test]
fn the_summary_names_what_changed_outside_and_nothing_else() {
    let site = Site::with_surroundings();
    let quiet =
        "echo > /dev/null; echo > $TMPDIR/t; echo > ~/.cache/c; : >> ~/rc; touch ~/brief; rm ~/brief; rm -f ~/no";
    assert_eq!(site.sh_at_home("", quiet).2, "undo-bin: committed: no changes\n");
    assert_eq!(site.named("outside", "", "echo new > ~/rc; mkdir ~/d; rm conf"), ["home/d", "home/rc"]);
    let (_, _, err) =
        site.sh_at_home("--dry-run --outside allow", "for i in $(seq 11); do echo > ~/$i; done; echo > ~/\"0\x1b\"");
    assert!(err.contains("/home/0\\u{1b}\"\n") && err.contains(": 2 more, which --json lists\n"), "{err}");
    assert!(err.ends_with("no changes; 12 paths outside the root changed\n"), "{err}");
}

#[test]
fn a_change_through_a_symlink_is_named_even_in_a_cache() {
    let site = Site::with_surroundings();
    site.bare("mkdir d ../tmp/far ../tmp/late; ln -s ../home/.cache cache; ln -s ../../tmp/far d/far");
    assert_eq!(site.named("outside", "", "echo > cache/a; echo > ~/.cache/b"), ["home/.cache/a"]);
    assert_eq!(site.named("outside", "", "cd d/far; echo > f; cd $TMPDIR; echo > g"), ["tmp/far/f"]);
    let script = "(cd $TMPDIR; echo > h); ln -s ../tmp/late late; cd late; echo > f";
    assert_eq!(site.named("outside", "", script), ["tmp/late/f"]);
    let (_, _, err) = site.sh_at_home("--dry-run", "rm cache/a");
    assert!(err.contains("/home/.cache/a (through cache)\n"), "{err}");
}

#[test]
fn refusing_fails_every_kind_of_change_but_to_devices_and_temporary_files() {
    let site = Site::with_surroundings();
    site.bare("ln -s ../home/rc rc; mkdir ../home/d");
    let listing = || site.bare("find ../home -printf '%p %m %s %n %T@\\n' | sort");
    let before = listing();
    for script in [
        "echo new > rc",
        "echo new >> ~/rc",
        "echo > ~/.cache/new",
        "mkdir ~/new",
        "mkfifo ~/new",
        "ln -s x ~/new",
        "ln ~/rc ~/new",
        "rm ~/rc",
        "rmdir ~/d",
        "mv ~/rc ~/new",
        "mv ~/rc new",
        "chmod 600 ~/rc",
        "chmod 600 /dev/stdin < ~/rc",
        "touch ~/d",
        "truncate -s 0 ~/rc",
    ] {
        let (status, _, err) = site.sh_at_home("--outside refuse", script);
        assert!(
            status != 0 && err.contains("Read-only") && err.contains("outside the root refused"),
            "{script}: {err}"
        );
        assert_eq!(listing(), before, "{script}");
    }
    for alias in ["alias", "excluded", "$TMPDIR/alias"] {
        let script = format!("ln ~/rc {alias} && echo new > {alias}");
        assert_ne!(site.sh_at_home("--outside refuse --exclude excluded", &script).0, 0);
        assert_eq!(listing(), before);
    }
    let allowed = "set -e; echo > /dev/null; echo > /dev/stdout; rm -f ~/none; echo new > $TMPDIR/t; mv $TMPDIR/t conf";
    assert_eq!(site.sh_at_home("--outside refuse", allowed).0, 0);
    assert_eq!(site.named("refused", "--outside refuse", "rm ~/rc"), ["home/rc"]);
}

#[test]
fn a_dry_run_changes_only_devices_caches_and_its_own_temporary_files() {
    let site = Site::with_surroundings();
    site.bare("mkdir ../tmp/d; echo old | tee ../tmp/f ../home/.cache/c");
    let listing = || site.bare("cd ..; find home/rc tmp/d tmp/f -printf '%p %m %s %n %T@\\n'; ls home tmp");
    let before = listing();
    for script in [
        "echo new > ~/rc",
        "mkdir ~/new",
        "echo new >> $TMPDIR/f",
        "rm $TMPDIR/f",
        "rmdir $TMPDIR/d",
        "mv $TMPDIR/f $TMPDIR/g",
        "mv $TMPDIR/f conf",
        "chmod 600 /dev/stdin < $TMPDIR/f",
        "t=$(mktemp); mv $t $TMPDIR/f || ! rm $t",
    ] {
        for flags in ["--dry-run", "--dry-run --outside refuse"] {
            let (status, _, err) = site.sh_at_home(flags, script);
            assert!(status != 0 && err.contains("refused outside the root: "), "{script}: {err}");
            assert_eq!(err.contains("`--outside allow`"), flags == "--dry-run", "{err}");
            assert_eq!(listing(), before, "{script}");
        }
    }
    for alias in ["alias", "$TMPDIR/alias", "~/.cache/alias"] {
        assert_ne!(site.sh_at_home("--dry-run", &format!("ln $TMPDIR/f {alias}")).0, 0, "{alias}");
    }
    let allowed = "set -e; echo > /dev/null; echo new > ~/.cache/c; d=$(mktemp -d); cd $d; chmod 755 .
        echo 1 > a; echo 2 >> a; chmod 600 /dev/stdin < a; sed -i s/1/3/ a; cp -p a b; ln b c; mv a b; echo > b
        mkdir e; mv e f; ln -s b l; mv c $UNDO_ROOT; cd; rm -r $d";
    let (status, _, err) = site.sh_at_home("--dry-run", allowed);
    assert!(status == 0 && !err.contains("outside"), "{err}");
    assert_eq!((listing(), site.read("../home/.cache/c")), (before, "new\n".into()));
    assert_eq!(site.sh_at_home("--dry-run --outside allow", "rm ~/rc $TMPDIR/f").0, 0);
    site.assert_unchanged();
}

#[test]
fn the_root_cannot_be_removed_and_its_contents_come_back() {
    for script in [
        r#"rm -rf "$PWD""#,
        "cd ..; rm -rf root",
        "cd ..; find root -delete",
        r#"rm -rf "${PWD%/*}""#,
        "rm -rf * .undo; cd ..; mkdir new; mv -T new root",
    ] {
        for site in Site::alone_and_with_a_daemon() {
            for flags in ["--dry-run --outside allow", "", "--on-failure commit"] {
                let (status, _, err) = site.sh_with(flags, &format!("rm -rf ../new; {script}"));
                // A daemon's store lies in the root, which is then never empty.
                assert!(status == 1 && (err.contains("busy") || site.daemon.is_some()), "{script}: {err}");
            }
            assert_eq!((site.bare("ls").as_str(), site.call(&["undo"]).0), ("", 0), "{script}");
            site.assert_unchanged();
        }
    }
}

#[test]
fn a_dry_run_leaves_the_repository_around_the_root_as_it_is() {
    if !undo_testing::has_program("git") {
        return undo_testing::skip("it needs git");
    }
    for layout in ["", "--separate-git-dir state/git"] {
        let mut site = Site::new();
        site.bare(&format!(
            "cd ..; mkdir state; git init -q {layout}; echo 1 > top; git add root top; {GIT} commit -qm 1
             echo new > root/conf; {GIT} commit -qam 2"
        ));
        site.settle();
        let state = || site.bare("git rev-parse HEAD; git status --porcelain -uno; git stash list");
        let before = state();
        for command in ["reset --hard HEAD~", "commit --allow-empty -m 3", "checkout -b other"] {
            let (status, _, err) = site.sh_with("--dry-run", &format!("{GIT} {command}"));
            assert!(status != 0 && err.contains("refused outside the root: "), "{command}: {err}");
            assert_eq!(state(), before, "{command}");
            site.assert_unchanged();
        }
        assert_eq!(site.sh_with("--dry-run", "git status && git log").0, 0);
        // The work tree lies in the temporary directory, and is named all the same.
        let summary = site.sh_with("--json --dry-run --outside allow", "echo 2 > ../top").1;
        assert_eq!(serde_json::from_str::<Value>(&summary).unwrap()["outside"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn what_the_command_has_made_outside_comes_in_and_is_undone() {
    for mut site in Site::alone_and_with_a_daemon() {
        site.bare("mkdir ../tmp");
        site.settle();
        // The inode numbers show that `mv` has not fallen back to a copy.
        let script = "set -e; cd ../tmp; rm -rf *; mkdir -p d/e; echo new | tee a b c d/e/f; mv c c2
            before=$(stat -c %i a b c2 d); mv a ../root/conf; ln b ../root/b; rm b; mv c2 d ../root; cd ../root
            [ \"$before\" = \"$(stat -c %i conf b c2 d)\" ]";
        let (status, _, err) = site.sh(&format!("{script}; exit 7"));
        assert_eq!(status, 7, "{err}");
        site.assert_unchanged();
        assert_eq!(site.sh(script).0, 0);
        assert_eq!(site.bare("cat conf b c2 d/e/f"), "new\n".repeat(4));
        assert_eq!(site.call(&["undo"]).0, 0);
        assert_eq!(site.bare("ls -A | grep -vx .undo; cat conf"), "conf\nlog\nmapped\nold\n");
    }
}

#[test]
fn an_older_file_that_has_come_in_is_given_back_by_a_rollback() {
    for script in [
        "mv ../older in",
        "mv ../older conf; echo new > conf",
        "mv ../older in; mv in log",
        "mkdir d; mv ../older d/in; mv d e",
        "ln ../older in; echo new > in; chmod 600 in",
    ] {
        for site in Site::alone_and_with_a_daemon() {
            site.bare("echo older > ../older");
            let look = || site.bare("stat -c '%i %a' ../older; cat ../older");
            let before = look();
            let (status, _, err) = site.sh(&format!("set -e; {script}; exit 7"));
            assert_eq!(status, 7, "{script}: {err}");
            assert_eq!(look(), before, "{script}");
            site.assert_unchanged();
        }
    }
}

#[test]
fn what_cannot_be_given_back_is_rescued() {
    let rescued = |site: &Site| site.bare("grep -rh older .undo/rescued/");
    let site = Site::new();
    site.bare("mkdir ../d; echo older > ../d/f");
    let (status, _, err) = site.sh("mv ../d d; exit 7");
    assert!(status == 125 && err.contains("rescued"), "{err}");
    assert_eq!(rescued(&site), "older\n");
    site.assert_unchanged();

    for flags in ["", "--no-history"] {
        for (script, changes) in [("mv ../f conf", "modified conf\n"), ("mv ../f in; rm in log", "removed  log\n")] {
            let site = Site::new();
            site.bare("echo older > ../f");
            assert_eq!(site.sh_with(&format!("--hold h {flags}"), script).0, 0);
            assert_eq!(site.call(&["diff", "h"]).1, changes);
            assert_eq!(
                (site.call(&["rollback", "--keep-mtimes", "h"]).0, site.call(&["forget", "--all"]).0),
                (3, 0),
                "{script}"
            );
            assert_eq!(rescued(&site), "older\n");
            site.assert_unchanged();
        }
    }
}
