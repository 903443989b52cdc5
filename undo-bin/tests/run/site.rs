//! A root to run commands in.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

use crate::tree::Tree;

pub(crate) const UNDO_BIN: &str = env!("CARGO_BIN_EXE_undo-bin");

/// It writes through a descriptor that is already open, from a session of its own, and prints its process's number.
pub(crate) const WRITER: &str =
    "setsid sh -c 'trap \"\" HUP INT TERM; exec 3>>log; echo x >&3; echo $$; while :; do echo x >&3; done' &";

pub(crate) struct Site {
    pub(crate) dir: TempDir,
    pub(crate) root: PathBuf,
    pub(crate) before: Tree,
    pub(crate) daemon: Option<Child>,
}

impl Site {
    pub(crate) fn new() -> Site {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("root");
        fs::create_dir(&root).unwrap();
        for name in ["conf", "log", "mapped"] {
            fs::write(root.join(name), "old\n").unwrap();
        }
        Site { before: Tree::read(&root).unwrap(), dir, root, daemon: None }
    }

    pub(crate) fn alone_and_with_a_daemon() -> [Site; 2] {
        let mut served = Site::new();
        served.serve(served.undo(&[]));
        [Site::new(), served]
    }

    /// Starts a daemon with `undo_bin`, after killing any other.
    pub(crate) fn serve(&mut self, mut undo_bin: Command) {
        self.kill_daemon();
        let mut daemon = undo_bin.args(["daemon", "--metrics", "off"]).stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| {
            assert!(daemon.try_wait().unwrap().is_none());
            undo_rpc::Client::find(&self.root).unwrap().is_some()
        });
        self.daemon = Some(daemon);
    }

    /// For a daemon that gets SIGSTOP. The kernel hangs up a process group that is orphaned while one of it is stopped.
    pub(crate) fn stoppable(&self) -> Command {
        let mut command = self.undo(&[]);
        command.process_group(0);
        command
    }

    pub(crate) fn kill_daemon(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.kill().and_then(|()| daemon.wait()).unwrap();
        }
    }

    /// Runs a script outside any transaction, and returns what it printed.
    pub(crate) fn bare(&self, script: &str) -> String {
        let (status, out, err) = outcome(self.command("sh").args(["-ec", script]).output().unwrap());
        assert_eq!(status, 0, "{err}");
        out
    }

    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.root).env("UNDO_ROOT", &self.root).env("UNDO_BIN", UNDO_BIN).stdin(Stdio::null());
        command.env("XDG_STATE_HOME", self.dir.path().join("state"));
        command
    }

    pub(crate) fn undo(&self, args: &[&str]) -> Command {
        let mut command = self.command(UNDO_BIN);
        command.args(args);
        command
    }

    /// The exit status, standard output and standard error.
    pub(crate) fn call(&self, args: &[&str]) -> (i32, String, String) {
        outcome(self.undo(args).output().unwrap())
    }

    pub(crate) fn sh(&self, script: &str) -> (i32, String, String) {
        self.call(&["run", "--", "sh", "-c", script])
    }

    /// Runs a script with these flags, which are parted by spaces.
    pub(crate) fn sh_with(&self, flags: &str, script: &str) -> (i32, String, String) {
        outcome(self.run_with(flags, script).output().unwrap())
    }

    pub(crate) fn run_with(&self, flags: &str, script: &str) -> Command {
        let mut command = self.undo(&["run"]);
        command.args(flags.split_whitespace()).args(["--", "sh", "-c", script]);
        command
    }

    /// Takes the tree as it now is for what [`Site::assert_unchanged`] expects.
    pub(crate) fn settle(&mut self) {
        self.before = Tree::read(&self.root).unwrap();
    }

    /// Starts a run, and returns once it has printed a line.
    pub(crate) fn start(&self, script: &str) -> (Child, String) {
        let mut command = self.undo(&["run", "--", "sh", "-c", script]);
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let (mut child, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        (child, line.trim().into())
    }

    pub(crate) fn compile(&self, source: &str, flags: &[&str]) -> PathBuf {
        let (c, program) = (self.dir.path().join("program.c"), self.dir.path().join("program"));
        fs::write(&c, source).unwrap();
        assert!(Command::new("cc").args(flags).arg(c).arg("-o").arg(&program).status().unwrap().success());
        program
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.root.join(name)).unwrap()
    }

    pub(crate) fn assert_unchanged(&self) {
        assert_eq!(self.before.differences(&Tree::read(&self.root).unwrap()), "");
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.kill_daemon();
    }
}

pub(crate) fn wait_until(mut is_so: impl FnMut() -> bool) {
    let mut attempts = (0..60_000).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(1)));
    assert!(attempts.any(|_| is_so()), "it never happened");
}

/// Reads on until `text` has come, and returns all that was read.
#[track_caller]
pub(crate) fn read_until(from: &mut (impl Read + AsFd), text: &str) -> String {
    let (mut seen, patience) = (Vec::new(), Timespec { tv_sec: 60, tv_nsec: 0 });
    while !seen.ends_with(text.as_bytes()) {
        let mut byte = [0];
        let is_ready = poll(&mut [PollFd::new(from, PollFlags::IN)], Some(&patience)).unwrap() > 0;
        assert!(is_ready && from.read_exact(&mut byte).is_ok(), "no {text:?} in {:?}", String::from_utf8_lossy(&seen));
        seen.extend(byte);
    }
    String::from_utf8_lossy(&seen).into()
}

pub(crate) fn outcome(Output { status, stdout, stderr }: Output) -> (i32, String, String) {
    (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

pub(crate) fn assert_gone(pid: &str) {
    assert!(!Path::new("/proc").join(pid.parse::<u32>().unwrap().to_string()).exists());
}
