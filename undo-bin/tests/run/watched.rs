//! A run pays for what it writes, undoes only that, and restores no file under another program.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Child;

use serde_json::Value;

use crate::site::{Site, UNDO_BIN, outcome};
use crate::terminal::Terminal;

/// It has `big` open for writing as `F`.
fn perl(script: &str) -> String {
    format!(r#"perl -e '$| = 1; open F, "+<", "big" or die; {script}'"#)
}

/// With `big`, of 8 MiB.
fn sites() -> [Site; 2] {
    Site::alone_and_with_a_daemon().map(|site| {
        fs::write(site.root.join("big"), old()).unwrap();
        site
    })
}

fn old() -> Vec<u8> {
    (0..2u32 << 20).flat_map(u32::to_le_bytes).collect()
}

impl Site {
    fn big(&self) -> Vec<u8> {
        fs::read(self.root.join("big")).unwrap()
    }

    fn open_to_write(&self, name: &str) -> File {
        File::options().write(true).open(self.root.join(name)).unwrap()
    }

    /// What the only rescued file whose name ends so holds.
    fn rescued(&self, ending: &str) -> Vec<u8> {
        let status: Value = serde_json::from_str(&self.call(&["status", "--json"]).1).unwrap();
        let paths = status["rescued"].as_array().unwrap().iter().map(|path| path.as_str().unwrap());
        let found: Vec<_> = paths.filter(|path| path.ends_with(ending)).collect();
        assert_eq!(found.len(), 1, "{status}");
        fs::read(self.root.join(found[0])).unwrap()
    }
}

/// Before Linux 5.19, the writes of [`perl`] have the whole file saved. The test is then skipped.
fn saves_in_parts() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let is_old = release.split(['.', '-']).take(2).map(|number| number.parse().unwrap_or(0)).lt([5, 19]);
    if is_old {
        undo_testing::skip("it needs Linux 5.19");
    }
    !is_old
}

/// Lets a run that reads a line go on, and returns its status.
fn finish(mut run: Child) -> i32 {
    run.stdin.take().unwrap().write_all(b"\n").unwrap();
    run.wait().unwrap().code().unwrap()
}

#[test]
fn a_large_file_costs_what_is_written() {
    if !saves_in_parts() {
        return;
    }
    let chatter = "use Socket; use Fcntl; fcntl F, F_SETFL, O_NONBLOCK; -t F; sysread F, $_, 9; syswrite F, \"\"";
    for site in sites() {
        for script in ["echo line >> big".into(), perl(chatter), perl("sysseek F, 5e6, 0; syswrite F, 1 x 9000")] {
            let (status, _, err) =
                site.call(&["run", "--max-undo-bytes", "100K", "--dry-run", "--", "sh", "-c", &script]);
            assert_eq!(status, 0, "{script}: {err}");
            assert!(site.big() == old());
        }
        let (status, _, err) = site.call(&["run", "--max-undo-bytes", "6M", "--", "sh", "-c", ": > big"]);
        assert!(status == 125 && err.contains("undo, in bytes") && site.big() == old(), "{err}");
        assert!(err.contains("undo-bin: rolled back\n"), "{err}");
    }
}

#[test]
fn a_long_save_shows_its_progress_and_holds_up_no_other_call() {
    let mut site = Site::new();
    fs::write(site.root.join("big"), old()).unwrap();
    let mut daemon = site.command(site.compile(include_str!("../programs/slow_copies.c"), &[]));
    daemon.args(["../go", UNDO_BIN]);
    site.serve(daemon);
    let script = "echo new 1<> big & read _; mkdir made; echo new >> log; echo served; wait; head -c 3 big; exit 9";
    let mut terminal =
        Terminal::start(site.command("env"), &["env", "TERM=xterm", UNDO_BIN, "run", "sh", "-c", script]);
    terminal.enter("", "saving big");
    terminal.enter("", "of 8.00 MiB");
    terminal.enter("\n", "served");
    assert!(site.big() == old());
    site.bare("touch ../go");
    terminal.enter("", "new");
    terminal.enter("", "rolled back: 1 added, 2 modified");
    assert!(terminal.status() == 9 && site.big() == old());
}

#[test]
fn opening_a_file_undoes_none_of_what_others_write() {
    for site in sites() {
        let (run, _) = site.start(&perl(r#"open G, ">>", "conf" or die; print "open\n"; <STDIN>; exit 9"#));
        site.bare("echo theirs >> big; echo theirs >> conf");
        assert_eq!(finish(run), 9);
        assert!(site.big().ends_with(b"theirs\n") && site.read("conf") == "old\ntheirs\n");
    }
}

#[test]
fn a_file_that_is_open_for_writing_is_left_with_those_named_after_it() {
    for site in sites() {
        let service = site.open_to_write("log");
        let (status, _, err) = site.sh("touch log-journal logo; echo new >> log; echo new > conf; exit 9");
        assert!(status == 125 && err.contains("log.~") && err.contains("another program is using"), "{err}");
        assert_eq!(site.bare("ls; cat log conf"), "big\nconf\nlog\nlog-journal\nmapped\nold\nnew\nold\n");
        assert_eq!(site.rescued(".in-use.old-content"), b"old\n");
        assert_eq!(site.call(&["cat", "log"]).1, "old\nnew\n");
        // The entry has only what the rollback has displaced.
        drop(service);
        assert_eq!(site.call(&["redo"]).0, 0);
        assert_eq!(site.bare("cat log conf logo"), "old\nnew\nnew\n");
    }
}

#[test]
fn a_new_file_that_another_program_has_opened_keeps_its_name() {
    for site in sites() {
        let (run, _) = site.start("echo ours > wal; touch other; echo new > c; mv c conf; echo made; read _; exit 9");
        let _service = [site.open_to_write("wal"), site.open_to_write("conf")];
        assert_eq!(finish(run), 125);
        assert_eq!(site.bare("ls; cat wal conf"), "big\nconf\nlog\nmapped\nwal\nours\nnew\n");
        assert_eq!(site.rescued("/conf"), b"old\n");
    }
}

#[test]
fn a_name_that_the_command_has_used_is_left_to_the_program_that_has_it_now() {
    let (ours, theirs) = ("touch wal; mkdir lock; rm -r wal lock; echo new > conf", "echo theirs > wal; mkdir lock");
    let assert_left = |site: &Site, conf: &str| {
        assert_eq!(site.bare("rmdir lock; cat wal conf; rm wal"), format!("theirs\n{conf}\n"));
    };
    for site in Site::alone_and_with_a_daemon() {
        for (status, back, conf) in [(9, "redo", "new"), (0, "undo", "old")] {
            site.bare("echo old > conf");
            let (run, _) = site.start(&format!("{ours}; echo; read _; exit {status}"));
            site.bare(theirs);
            assert_eq!((finish(run), site.call(&[back]).0), (status, 0));
            assert_left(&site, conf);
        }
        assert_eq!(site.sh_with("--hold h", ours).0, 0);
        site.bare(theirs);
        let diff = site.call(&["diff", "h"]).1;
        assert!(diff.contains("conf") && !diff.contains("wal") && !diff.contains("lock"), "{diff}");
        assert_eq!(site.call(&["rollback", "h"]).0, 0);
        assert_left(&site, "old");
    }
}

#[test]
fn old_ranges_never_go_among_another_programs_writes() {
    if !saves_in_parts() {
        return;
    }
    let poke = perl(r#"syswrite F, "ours"; print "written\n"; <STDIN>; exit $ARGV[0]"#);
    let theirs = |site: &Site| site.open_to_write("big").write_all_at(b"theirs", 1 << 20).unwrap();
    let is_mixed = |site: &Site| site.big().starts_with(b"ours") && site.big()[1 << 20..].starts_with(b"theirs");
    for site in sites() {
        let (run, _) = site.start(&format!("{poke} 9"));
        theirs(&site);
        assert!(finish(run) == 125 && is_mixed(&site));
        assert_eq!(site.rescued(".in-use.old-blocks")[..4096], old()[..4096]);
    }
    for site in sites() {
        let (run, _) = site.start(&format!("{poke} 0"));
        theirs(&site);
        assert_eq!(finish(run), 0);
        let (status, _, err) = site.call(&["undo"]);
        assert!(status == 1 && err.contains("cannot be restored") && is_mixed(&site), "{err}");
    }
    for site in sites() {
        assert_eq!(site.call(&["run", "--hold", "h", "--", "sh", "-c", &poke]).0, 0);
        theirs(&site);
        assert!(site.call(&["rollback", "h"]).0 == 3 && is_mixed(&site));
    }
    // The program is still there when the run is held, and gone before the rollback.
    for site in sites() {
        let service = site.open_to_write("big");
        assert_eq!(site.call(&["run", "--hold", "h", "--", "sh", "-c", &poke]).0, 0);
        drop(service);
        assert_eq!(site.call(&["rollback", "h"]).0, 3);
    }
}

#[test]
fn busy_neighbours_neither_stop_a_restore_nor_hide_a_writer() {
    if !saves_in_parts() {
        return;
    }
    let capacity = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    for (site, is_shared) in sites().into_iter().zip([false, true]) {
        let (run, _) = site.start(&perl(r#"syswrite F, "ours"; close F; print "written\n"; <STDIN>; exit 9"#));
        let signal = |signal| rustix::process::kill_process(rustix::process::Pid::from_child(&run), signal).unwrap();
        // A supervisor that is stopped reads no events.
        signal(rustix::process::Signal::STOP);
        for name in ["conf", "log"].iter().cycle().take(2 * capacity.trim().parse::<usize>().unwrap()) {
            site.open_to_write(name);
        }
        if is_shared {
            site.open_to_write("big").write_all_at(b"theirs", 1 << 20).unwrap();
        }
        signal(rustix::process::Signal::CONT);
        assert_eq!((finish(run), site.big() == old()), if is_shared { (125, false) } else { (9, true) });
    }
}

#[test]
fn the_commands_own_opens_and_earlier_writers_are_not_taken_for_sharing() {
    let reopen = r#"syswrite F, 1; for (1..300) { open G, "+<", "big" or die; syswrite G, 2; close G } exit 9"#;
    for site in sites() {
        let (run, _) = site.start(&perl(&format!(r#"print "open\n"; <STDIN>; {reopen}"#)));
        drop(site.open_to_write("big"));
        assert!(finish(run) == 9 && site.big() == old());
        assert_eq!(site.sh("echo >> big; truncate -s 5M big; : > big; echo >> big; exit 9").0, 9);
        assert!(site.big() == old());
    }
}

#[test]
fn more_files_than_can_be_watched_are_undone_too() {
    let site = Site::new();
    site.bare("for i in $(seq 300); do echo old > $i; done");
    let script = r#"open(F, "+<", $_) or die for 1..300; for (1..300) { open $f[$_], "+<", $_ or die }
        syswrite $f[$_], "new" for 1..300; exit 9"#;
    assert_eq!(site.call(&["run", "--", "perl", "-e", script]).0, 9);
    assert_eq!(site.bare("cat $(seq 300)"), "old\n".repeat(300));
}

#[test]
fn a_process_that_cannot_be_looked_at_has_its_file_saved_whole() {
    let [site, _] = sites();
    let source = r#"#include <fcntl.h>
        #include <sys/prctl.h>
        #include <unistd.h>
        int main(void) { int fd = open("big", O_RDWR); prctl(PR_SET_DUMPABLE, 0); return write(fd, "new", 3) == 3 ? 9 : 1; }"#;
    let (program, mut command) = (site.compile(source, &[]), site.command("setpriv"));
    if rustix::process::geteuid().is_root() {
        command.arg("--bounding-set=-sys_ptrace");
    }
    let (status, _, err) = outcome(command.args([UNDO_BIN, "run", "--"]).arg(program).output().unwrap());
    assert!(status == 9 && site.big() == old(), "{err}");
}

#[test]
fn undo_and_redo_refuse_a_file_in_use() {
    let site = Site::new();
    assert_eq!(site.sh("echo new >> log; echo new > made").0, 0);
    for (verb, name) in [("undo", "made"), ("undo", "log"), ("redo", "log")] {
        if verb == "redo" {
            assert_eq!(site.call(&["undo"]).0, 0);
        }
        let (before, _service) = (site.read("log"), site.open_to_write(name));
        let (status, out, err) = site.call(&[verb, "--json"]);
        assert!(status == 1 && format!("{out}{err}").contains("is in use") && site.read("log") == before, "{out}{err}");
        assert!(err.contains("stop that program") && !err.contains("--force"), "{err}");
    }
    let _service = site.open_to_write("log");
    assert_eq!((site.call(&["redo", "--force"]).0, site.read("log")), (0, "old\nnew\n".into()));
}
