//! SIGTERM in each phase. What a process waits for here never comes, so its exit shows that the signal was answered.

use std::io::Write;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal};
use undo_fs::Xid;
use undo_fs::external::CommandLock;
use undo_rpc::Client;

use crate::site::{Site, outcome, read_until, wait_until};

fn signal(child: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(child), signal).unwrap();
}

/// The exit status after SIGTERM, and standard error.
fn terminate(child: Child) -> (i32, String) {
    signal(&child, Signal::TERM);
    let (status, _, err) = outcome(child.wait_with_output().unwrap());
    (status, err)
}

impl Site {
    fn spawn(&self, args: &[&str]) -> Child {
        self.undo(args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// A run has been rolled back, or says that it has not.
    #[track_caller]
    fn assert_stopped(&self, (status, err): (i32, String)) {
        if status != 143 {
            assert!(status == 125 && err.contains("undo is still pending"), "{status}, {err}");
            assert_eq!(self.call(&["recover"]).0, 0);
        }
    }
}

#[test]
fn a_wait_for_a_lock_ends() {
    let [_, site] = Site::alone_and_with_a_daemon();
    let mut holder = Client::find(&site.root).unwrap().unwrap();
    holder.begin().and_then(|_| holder.apply([undo_rpc::Op::Lock { path: "conf".into() }])).unwrap();
    let run = site.spawn(&["run", "sh", "-c", "trap '' TERM; rm log; echo new > conf"]);
    wait_until(|| holder.status().unwrap().active.iter().any(|txn| txn.waits_for.is_some()));
    site.assert_stopped(terminate(run));
    site.assert_unchanged();
    assert_eq!(holder.status().unwrap().active.len(), 1);
}

#[test]
fn a_command_can_still_tidy_up() {
    for site in Site::alone_and_with_a_daemon() {
        let (mut run, _) = site.start("trap 'rm conf && : > ../tidied; exit' TERM; echo; while :; do sleep 0.01; done");
        signal(&run, Signal::TERM);
        run.wait().unwrap();
        assert!(site.root.join("../tidied").exists());
    }
}

#[test]
fn an_undo_that_is_cut_short_is_reported_as_pending() {
    for site in Site::alone_and_with_a_daemon() {
        assert_eq!(site.call(&["run", "--hold", "h", "rm", "conf"]).0, 0);
        let status: serde_json::Value = serde_json::from_str(&site.call(&["status", "--json"]).1).unwrap();
        let lock = CommandLock::hold(&site.root, Xid::new(status["prepared"][0]["xid"].as_u64().unwrap())).unwrap();
        let rollback = site.spawn(&["rollback", "h"]);
        wait_until(|| site.call(&["dump"]).1.contains(" abort "));
        let (status, err) = terminate(rollback);
        assert!(matches!(status, 3 | 4) && err.contains("run `undo-bin recover`"), "{status}, {err}");
        drop(lock);
        assert_eq!(site.call(&["recover"]).0, 0);
        site.assert_unchanged();
    }
}

#[test]
fn a_daemon_that_does_not_answer_is_not_waited_for() {
    let mut site = Site::new();
    site.serve(site.stoppable());
    let mut run = site.undo(&["run", "sh", "-c", "rm conf; read line"]);
    let run = run.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| !site.root.join("conf").exists());
    signal(site.daemon.as_ref().unwrap(), Signal::STOP);
    let stopped = terminate(run);
    signal(site.daemon.as_ref().unwrap(), Signal::CONT);
    assert_eq!(stopped.0, 125);
    site.assert_stopped(stopped);
    site.assert_unchanged();
}

#[test]
fn on_failure_decides_after_a_signal() {
    for stop in [Signal::HUP, Signal::TERM, Signal::INT, Signal::QUIT] {
        for (flags, outcome_wanted) in [("--on-failure commit", "committed"), ("--hold h --on-failure hold", "held")] {
            for site in Site::alone_and_with_a_daemon() {
                let script = "trap 'rm log; exit' HUP TERM INT QUIT; rm conf; echo go; while :; do sleep 0.01; done";
                // In a session of its own, the run takes no signal for a key.
                let mut run = site.command("setsid");
                run.args(["env", "--default-signal", crate::site::UNDO_BIN, "run", "--json"]).args(flags.split(' '));
                let mut run = run.args(["sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
                read_until(run.stdout.as_mut().unwrap(), "go\n");
                signal(&run, stop);
                let (status, out, _) = outcome(run.wait_with_output().unwrap());
                assert!(status == 128 + stop.as_raw() && out.contains(outcome_wanted), "{status}: {out}");
                assert_eq!(site.call(&["recover"]).0, 0);
                assert_eq!(site.bare("ls"), "mapped\n");
            }
        }
    }
}

#[test]
fn work_that_is_to_be_kept_outlasts_the_deadline_and_a_wait_for_a_lock() {
    let [_, site] = Site::alone_and_with_a_daemon();
    let mut holder = Client::find(&site.root).unwrap().unwrap();
    holder.begin().and_then(|_| holder.apply([undo_rpc::Op::Lock { path: "conf".into() }])).unwrap();
    let mut run = site.run_with("--on-failure commit --lock-timeout 600", "rm log; read line; echo new > conf");
    let mut run = run.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    run.stdin.take().unwrap().write_all(b"\n").unwrap();
    wait_until(|| holder.status().unwrap().active.iter().any(|txn| txn.waits_for.is_some()));
    signal(&run, Signal::TERM);
    read_until(run.stderr.as_mut().unwrap(), "keeping the changes");
    holder.rollback(true).unwrap();
    assert_eq!(run.wait_with_output().unwrap().status.code(), Some(143));
    assert_eq!(site.bare("ls | xargs; cat conf"), "conf mapped\nold\n");
}

#[test]
fn a_file_size_limit_is_named_and_costs_nothing() {
    let mut site = Site::new();
    site.bare("head -c 30M /dev/urandom > big");
    site.settle();
    let limited = |limit: &str, script: &str| {
        outcome(site.command("prlimit").args([limit, "sh", "-c", script]).output().unwrap())
    };
    for script in [
        "$UNDO_BIN run -- sh -c 'rm conf; echo small > big'",
        "$UNDO_BIN run -- truncate -s -1 big",
        r#"echo '{"op": "truncate", "path": "big", "length": 31457279}' | $UNDO_BIN apply -"#,
    ] {
        let (status, _, err) = limited("--fsize=20000000", script);
        assert!(matches!(status, 1 | 2) && err.contains("file size limit"), "{script}: {status}: {err}");
        site.assert_unchanged();
    }
    // The log itself cannot grow.
    let (status, _, err) = limited("--fsize=1", "$UNDO_BIN run -- rm conf");
    assert!(status == 125 && err.contains("file size limit"), "{status}: {err}");
    assert_eq!(site.call(&["recover"]).0, 0);
    site.assert_unchanged();
    // The command keeps the signal's default action.
    assert_eq!(limited("--fsize=20000000", "$UNDO_BIN run -- truncate -s 21M new").0, 128 + libc::SIGXFSZ);
}
