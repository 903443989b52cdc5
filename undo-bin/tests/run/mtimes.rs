//! Which files a rollback gives the present time, so that builds notice it.

use std::process::Command;

use crate::site::{Site, outcome};

/// Scripts that give `src/a` other bytes, each in its own way.
const BREAKAGES: [&str; 9] = [
    "echo broken > src/a",
    "printf B | dd of=src/a conv=notrunc status=none",
    "sed -i s/good/evil/ src/a",
    "rm src/a; echo evil > src/a",
    "mv src/a a.bak; echo evil > src/a; echo more >> a.bak",
    "cp other/a tmp; mv tmp src/a; mv src/a tmp; mv tmp src/a",
    "mv other/a src/a",
    "rm -r src; mkdir src; echo evil > src/a",
    "mv src old; mv other src",
];

/// A project that is built, in which the build's output is excluded and every source has the mtime 1000.
fn project(mut site: Site) -> Site {
    site.bare(
        r"mkdir -p src other out ../home ../tmp; echo good > src/a; echo evil > other/a; echo out/ > .undoignore
          printf 'OUT = out\n$(OUT)/a: src/a\n\tcp src/a $@\n' > Makefile
          touch -d @1000 src/a other/a conf log mapped",
    );
    site.settle();
    site
}

impl Site {
    /// Runs `command` with a home and a temporary directory beside the root. Returns its exit status and messages.
    fn at_home(&self, mut command: Command) -> (i32, String) {
        command.env("HOME", self.dir.path().join("home")).env("TMPDIR", self.dir.path().join("tmp"));
        let (status, _, err) = outcome(command.output().unwrap());
        (status, err)
    }

    /// Those of `paths` that no longer have the mtime 1000.
    fn redated(&self, paths: &str) -> String {
        self.bare(&format!("find {paths} -newermt @1000")).split_whitespace().collect::<Vec<_>>().join(" ")
    }

    fn hold(&self, flags: &str, script: &str) {
        let (status, err) = self.at_home(self.run_with(&format!("--hold h {flags}"), script));
        assert_eq!(status, 0, "{err}");
    }

    fn roll_back(&self, mut rollback: Command) {
        rollback.args(["rollback", "h"]);
        let (status, err) = self.at_home(rollback);
        assert_eq!(status, 0, "{err}");
    }
}

fn has_make() -> bool {
    let has_make = undo_testing::has_program("make");
    if !has_make {
        undo_testing::skip("it needs make");
    }
    has_make
}

#[test]
fn make_notices_the_rollback_of_a_held_change() {
    for script in BREAKAGES.into_iter().filter(|_| has_make()) {
        let site = project(Site::new());
        site.hold("", script);
        assert_ne!(site.bare("make -s; cat out/a"), "good\n", "{script}");
        site.roll_back(site.undo(&[]));
        assert_eq!(site.bare("make -s; cat out/a"), "good\n", "{script}");
        assert_eq!(site.redated("src/a other/a conf"), "src/a", "{script}");
    }
}

#[test]
fn make_notices_the_rollback_of_a_command_whose_output_stays() {
    for site in Site::alone_and_with_a_daemon().map(project).iter().filter(|_| has_make()) {
        for (script, out) in BREAKAGES.into_iter().zip(["out", "../home"].into_iter().cycle()) {
            site.bare("rm -f out/a ../home/a; touch -d @1000 src/a");
            let (status, err) = site.at_home(site.run_with("", &format!("{script}; make -s OUT={out}; exit 1")));
            assert_eq!(status, 1, "{script}: {err}");
            assert_ne!(site.read(&format!("{out}/a")), "good\n", "{script}");
            assert_eq!(site.bare(&format!("make -s OUT={out}; cat {out}/a")), "good\n", "{script}");
        }
    }
}

#[test]
fn recovery_gives_the_present_time_after_a_kill() {
    let site = project(Site::new());
    let (mut run, _) = site.start("echo evil > src/a; rm conf; cp src/a out/a; echo ready; read never");
    run.kill().and_then(|()| run.wait()).unwrap();
    let (status, _, err) = site.call(&["recover"]);
    assert_eq!((status, &*site.read("src/a")), (0, "good\n"), "{err}");
    assert_eq!(site.redated("src/a conf"), "src/a");
}

#[test]
fn an_output_keeps_its_mtime_with_a_daemon_too() {
    for site in Site::alone_and_with_a_daemon().map(project).iter().filter(|_| has_make()) {
        site.bare("echo stale > other/a; touch -d @999 other/a");
        site.hold("", "echo new > conf; make -s OUT=other");
        assert_eq!(site.read("other/a"), "good\n");
        site.roll_back(site.undo(&[]));
        assert_eq!(site.redated("other/a conf"), "conf");
    }
}

#[test]
fn recovery_leaves_an_output_its_mtime_after_a_kill() {
    if has_make() {
        let site = project(Site::new());
        site.bare("touch -d @999 other/a");
        let (mut run, _) = site.start("touch out/a; echo new > conf; make -s OUT=other; echo ready; read never");
        run.kill().and_then(|()| run.wait()).unwrap();
        let (status, _, err) = site.call(&["recover"]);
        assert_eq!((status, &*site.read("other/a")), (0, "evil\n"), "{err}");
        assert_eq!(site.redated("other/a conf"), "conf");
    }
}

#[test]
fn a_file_whose_bytes_stay_keeps_its_mtime() {
    let site = project(Site::new());
    site.bare("head -c 4194305 /dev/zero > large; head -c 4194304 /dev/zero > limit; touch -d @1000 large limit");
    site.hold(
        "",
        "rm conf; mv log moved; echo old > mapped; cp src/a new; mv new src/a; chmod 600 other/a; touch other/a
         echo >> large; echo >> limit",
    );
    site.roll_back(site.undo(&[]));
    assert_eq!(site.redated("conf log mapped src/a other/a large limit"), "limit");
}

#[test]
fn a_command_that_leaves_nothing_behind_gets_the_old_mtimes() {
    let site = project(Site::new());
    site.bare("touch ../home/rc ../home/moved");
    let quiet = "echo > /dev/null; echo > $TMPDIR/t; : >> ~/rc; touch ~/brief; rm ~/brief; rm -f out/no; mv ~/moved .";
    let (status, err) = site.at_home(site.run_with("", &format!("echo evil > src/a; {quiet}; exit 1")));
    assert_eq!(status, 1, "{err}");
    site.assert_unchanged();
}

#[test]
fn keep_mtimes_gives_the_old_times_everywhere() {
    let (site, script) = (project(Site::new()), "touch out/a; echo evil > src/a; sed -i s/old/new/ conf");
    let mut by_variable = site.run_with("", &format!("{script}; exit 1"));
    by_variable.env("UNDO_KEEP_MTIMES", "1");
    for run in [by_variable, site.run_with("--keep-mtimes", &format!("{script}; exit 1"))] {
        assert_eq!(site.at_home(run).0, 1);
        assert_eq!(site.redated("src/a conf"), "");
    }
    site.hold("", script);
    assert_eq!(site.call(&["rollback", "--keep-mtimes", "h"]).0, 0);
    assert_eq!(site.redated("src/a conf"), "");

    // The flag of the command that rolls back is the one that counts.
    site.hold("--keep-mtimes", script);
    site.roll_back(site.undo(&[]));
    assert_eq!(site.redated("src/a conf"), "src/a conf");
}

#[test]
fn a_redo_follows_a_rollback_that_gave_the_present_time() {
    for script in BREAKAGES {
        let site = project(Site::new());
        site.hold("", script);
        let broken = site.read("src/a");
        site.roll_back(site.undo(&[]));
        let (status, _, err) = site.call(&["redo"]);
        assert_eq!((status, site.read("src/a")), (0, broken), "{script}: {err}");
    }
}
