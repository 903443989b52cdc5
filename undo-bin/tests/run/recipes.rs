//! The recipes of `docs/jobs.md`, word for word.

use std::path::Path;

use crate::site::{Site, UNDO_BIN, outcome, wait_until};
use crate::terminal::Terminal;

/// The shell code under that heading.
fn recipe(heading: &str) -> String {
    let page = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/jobs.md")).unwrap();
    let section = page.split_once(&format!("## {heading}\n")).unwrap().1;
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0.into()
}

fn path() -> String {
    format!("PATH={}:{}", Path::new(UNDO_BIN).parent().unwrap().display(), std::env::var("PATH").unwrap())
}

impl Site {
    fn follow(&self, script: &str) -> (i32, String, String) {
        outcome(self.command("env").args([&path(), "sh", "-c", script]).output().unwrap())
    }
}

#[test]
fn a_coding_agent() {
    if !undo_testing::has_program("git") {
        return undo_testing::skip("it needs git");
    }
    let site = Site::new();
    site.bare(
        "git init -q; git add .; git config user.name n; git config user.email n@example.org; git commit -qm 1
         echo unsaved >> conf; echo untracked > notes; mkdir target; echo built > target/out",
    );
    let work = || site.bare("cat conf notes; git log --oneline; git status --porcelain -uno");
    let before = work();
    let (status, out, err) = site.follow(&format!("set -e\n{}", recipe("A coding agent")));
    assert!(status == 0 && out.contains("git clean") && err.contains("1 removed"), "{out}{err}");
    assert_eq!(work(), before);

    // A command that fails keeps its work and its status, and one that leaves a process behind still ends.
    let wrapper = recipe("A coding agent").lines().find(|line| line.starts_with("agent()")).unwrap().to_owned();
    assert_eq!(site.follow(&format!("{wrapper}\nagent 'echo fixed > conf; exit 3'")).0, 3);
    assert_eq!(site.follow(&format!("{wrapper}\nagent 'sleep 1000 &'")).0, 0);
    assert_eq!(site.read("conf"), "fixed\n");
}

#[test]
fn an_interactive_shell() {
    let site = Site::new();
    site.bare(r"mkdir ../home; echo 'PS1=ready\>' > ../home/.bashrc");
    let home = format!("HOME={}", site.dir.path().join("home").display());
    let words = ["env", &path(), &home, "sh", "-c", &recipe("An interactive shell")];
    let mut terminal = Terminal::start(site.command("env"), &words);
    terminal.enter("", "ready>");
    terminal.enter("echo new > conf; rm log; printf do; echo ne\n", "done");
    terminal.enter("", "ready>");
    terminal.enter("half a line", "half a line");
    terminal.await_sleep();
    terminal.enter("\x03", "ready>");
    // The shell's status is now that of the line which was given up.
    terminal.enter("\x04", "holding as \"shell\": 1 modified, 1 removed");
    terminal.enter("", "2 files changed");
    terminal.enter("", "committed \"shell\"");
    assert_eq!((terminal.status(), &*site.bare("ls; cat conf")), (0, "conf\nmapped\nnew\n"));
}

/// Ends the service, also when the test fails.
struct Service<'a>(&'a Site);

impl Drop for Service<'_> {
    fn drop(&mut self) {
        self.0.command("bin/service").arg("stop").status().unwrap();
    }
}

#[test]
fn an_upgrade_beside_a_live_service() {
    if !undo_testing::has_program("python3") {
        return undo_testing::skip("it needs python3");
    }
    for site in Site::alone_and_with_a_daemon() {
        std::fs::write(site.dir.path().join("service"), include_str!("../programs/service.py")).unwrap();
        site.bare("mkdir bin data; install ../service bin; echo 1 > version; bin/service restart");
        let _service = Service(&site);
        let answered_by = |version: &str| site.read("data/answered").lines().any(|line| line.ends_with(version));
        for (version, is_kept) in [("broken", false), ("2", true)] {
            site.bare(&format!("mkdir -p ../new/bin; cd ../new; install ../service bin; echo {version} > version"));
            site.bare("tar -cf ../release.tar -C ../new bin version");
            // The service that a failure restarts would keep a pipe open.
            let (status, ..) = site.follow(&format!("exec > ../said 2>&1\n{}", recipe("An upgrade")));
            let (said, running) = (site.read("../said"), if is_kept { version } else { "1" });
            assert!(status == 0 && said.contains(if is_kept { "left running" } else { "rolled back" }), "{said}");
            assert_eq!(site.read("version").trim(), running);
            assert_eq!(site.bare("bin/service check").trim(), running);
            wait_until(|| answered_by(version));
        }
        // Each row that any version has answered for is still there.
        assert_eq!(site.bare("bin/service stop; bin/service audit"), "ok\n");
    }
}
