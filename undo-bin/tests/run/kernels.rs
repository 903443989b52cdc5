//! Older kernels, and processes that the supervisor cannot follow.

use std::path::PathBuf;
use std::process::Stdio;

use rustix::process::{Pid, Signal};
use undo_rpc::{Client, Op};

use crate::site::{Site, UNDO_BIN, outcome, read_until, wait_until};

impl Site {
    fn other_kernel(&self) -> PathBuf {
        let program = self.dir.path().join("other_kernel");
        std::fs::rename(self.compile(include_str!("../programs/other_kernel.c"), &[]), &program).unwrap();
        program
    }
}

#[test]
fn a_run_needs_nothing_that_linux_5_10_lacks() {
    for site in Site::alone_and_with_a_daemon() {
        let kernel = site.other_kernel();
        let run = |flags: &[&str], script: &str| {
            let mut command = site.command(&kernel);
            outcome(command.args(["old", UNDO_BIN, "run"]).args(flags).args(["sh", "-ec", script]).output().unwrap())
        };
        let script = "sed -i s/old/new/ conf; echo more >> log; mkdir d; mv mapped d; chmod -R go= d; ln -s d l";
        assert_eq!(run(&[], &format!("{script}; exit 7")).0, 7);
        site.assert_unchanged();
        let late = "(until [ -e go ]; do sleep 0.01; done; mkdir late) > /dev/null 2>&1 &";
        assert_eq!(run(&["--leftovers", "release"], &format!("{script}; {late}")).0, 0);
        assert_eq!(site.bare("touch go; cat conf log l/mapped"), "new\nold\nmore\nold\n");
        wait_until(|| site.root.join("late").exists());
    }
}

#[test]
fn a_storm_of_signals_repeats_no_call_where_replies_need_steadying() {
    let site = Site::new();
    let program = site.compile(include_str!("../programs/storm.c"), &[]);
    let run = site.command("setarch").args(["--uname-2.6", UNDO_BIN, "run"]).arg(program).args(["500", "200"]).output();
    let (status, out, err) = outcome(run.unwrap());
    assert!(status == 0 && out.starts_with("0 of 800 calls went wrong"), "{out}{err}");
}

/// A lock holds the supervisor up in the middle of the call, until the signal has taken the call back.
#[test]
fn a_call_that_a_signal_restarts_is_made_once() {
    for (call, is_free, result) in [
        ("create", true, "conf:new log:old mapped:old"),
        ("mkdir", true, "log:old mapped:old"),
        ("link", true, "conf:old log:old mapped:old"),
        ("unlink", false, "log:old mapped:old"),
        ("rename", false, "log:old mapped:old moved:first"),
        ("exchange", false, "conf:old log:old mapped:first"),
    ] {
        let [_, site] = Site::alone_and_with_a_daemon();
        site.bare(if is_free { "rm conf" } else { "echo first > conf" });
        let mut holder = Client::find(&site.root).unwrap().unwrap();
        holder.begin().and_then(|_| holder.apply([Op::Lock { path: "conf".into() }])).unwrap();

        let mut run = site.command(site.other_kernel());
        run.args(["old", UNDO_BIN, "run", "--lock-timeout", "600"]);
        run.arg(site.compile(include_str!("../programs/interrupted.c"), &[])).arg(call);
        let mut run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let pid = read_until(run.stdout.as_mut().unwrap(), "\n").trim().parse().unwrap();
        wait_until(|| holder.status().unwrap().active.iter().any(|txn| txn.waits_for.is_some()));
        rustix::process::kill_process(Pid::from_raw(pid).unwrap(), Signal::USR1).unwrap();
        read_until(run.stdout.as_mut().unwrap(), "handling\n");
        holder.commit().unwrap();

        let (status, _, err) = outcome(run.wait_with_output().unwrap());
        assert_eq!(status, 0, "{call}: {err}");
        assert_eq!(site.bare("grep -r . * | xargs").trim(), result, "{call}");
    }
}

#[test]
fn another_listener_is_not_taken_for_a_nested_run() {
    let site = Site::new();
    let run = site.command(site.other_kernel()).args(["listening", UNDO_BIN, "run", "rm", "conf"]).output();
    let (status, _, err) = outcome(run.unwrap());
    assert!(status == 125 && err.contains("another program already listens") && !err.contains("nested"), "{err}");
    site.assert_unchanged();
}

#[test]
fn an_unknown_flag_of_openat2_reaches_the_kernel_only_outside_the_root() {
    let site = Site::new();
    let program = site.compile(include_str!("../programs/unusual.c"), &[]);
    let (_, out, _) = site.sh(&format!("{} futuristic new conf ../new", program.display()));
    assert_eq!(out, format!("{}\n", libc::EINVAL).repeat(3));
    // The kernel's answer is the same, but only a call that is on its way there can be refused.
    let mut refusing = site.run_with("--outside refuse", &format!("{} futuristic new ../new", program.display()));
    let (_, out, _) = outcome(refusing.env("TMPDIR", "/none").output().unwrap());
    assert_eq!(out, format!("{}\n{}\n", libc::EINVAL, libc::EROFS));
    site.assert_unchanged();
}

#[test]
fn a_process_that_hides_its_memory_is_named_once_with_the_remedy() {
    let site = Site::new();
    let program = site.compile(include_str!("../programs/unusual.c"), &[]);
    let mut run = site.command("env");
    if rustix::process::geteuid().is_root() {
        run.args(["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]);
    }
    let (_, out, err) =
        outcome(run.args([UNDO_BIN, "run"]).arg(program).args(["secretive", "a", "b"]).output().unwrap());
    assert_eq!(out, format!("{}\n", libc::EPERM).repeat(2));
    assert!(err.matches("undo-bin: program (pid ").count() == 1 && err.contains("CAP_SYS_PTRACE"), "{err}");
    site.assert_unchanged();
}
