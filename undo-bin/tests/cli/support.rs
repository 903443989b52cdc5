//! Running the program.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use undo_rpc::Client;

pub(crate) fn undo_bin(root: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_undo-bin"));
    command.env("XDG_STATE_HOME", undo_testing::state_home());
    command.current_dir(root).args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The exit status, and what it printed on stdout and then on stderr.
pub(crate) fn run(root: &Path, args: &[&str], input: &str) -> (i32, String) {
    let mut child = undo_bin(root, args).spawn().unwrap();
    let fed = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    assert!(fed.is_ok() || !output.status.success());
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Every name, with its type, mode, owner, inode, and, but for directories, its mtime and a checksum.
pub(crate) fn snapshot(root: &Path) -> String {
    let script = r"find . -name .undo -prune -o -type d -printf '%p %m %U %i\n' -o -printf '%p %y %m %U %i %T@\n' | sort
                   find . -name .undo -prune -o -type f -exec cksum {} + | sort";
    String::from_utf8(Command::new("sh").args(["-c", script]).current_dir(root).output().unwrap().stdout).unwrap()
}

/// Makes the undo of a removal fail, with or without root: what it needs is gone, and a file is where it would report
/// that. Returns that file.
pub(crate) fn jam_undo(root: &Path, xid: u64) -> std::path::PathBuf {
    let obstacle = root.join(format!(".undo/rescued/{xid}"));
    std::fs::remove_dir_all(root.join(format!(".undo/stash/{xid}"))).unwrap();
    std::fs::create_dir_all(root.join(".undo/rescued")).and_then(|()| std::fs::write(&obstacle, "")).unwrap();
    obstacle
}

pub(crate) fn wait_until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let attempts = (0..30_000).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(2)));
    attempts.into_iter().find_map(|_| poll()).expect("it never happened")
}

/// Dropping it is a SIGKILL.
pub(crate) struct Daemon(pub(crate) Child);

impl Daemon {
    pub(crate) fn start(root: &Path, flags: &[&str]) -> (Daemon, Client) {
        Daemon::spawn(root, undo_bin(root, &["daemon"]).env("UNDO_METRICS", "off").args(flags))
    }

    pub(crate) fn spawn(root: &Path, command: &mut Command) -> (Daemon, Client) {
        (Daemon(command.spawn().unwrap()), wait_until(|| Client::find(root).unwrap()))
    }

    pub(crate) fn terminate(&self) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), rustix::process::Signal::TERM)
            .unwrap();
    }

    /// Sends SIGTERM, and returns the log.
    pub(crate) fn stop(mut self) -> String {
        self.terminate();
        assert!(self.0.wait().unwrap().success());
        std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// A root that `set_up` has filled, in which the changes of `script` are held as "h".
pub(crate) fn holding(set_up: &str, script: &str) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let set_up = format!("umask 22; {set_up}");
    assert!(Command::new("sh").args(["-ec", &set_up]).current_dir(&dir).status().unwrap().success());
    let (code, text) = run(dir.path(), &["run", "--hold", "h", "--", "sh", "-ec", &format!("umask 22; {script}")], "");
    assert_eq!(code, 0, "{text}");
    dir
}

/// What a command prints, which must succeed. The arguments are split at spaces.
#[track_caller]
pub(crate) fn printed(dir: &Path, args: &str) -> String {
    let (code, text) = run(dir, &args.split(' ').collect::<Vec<_>>(), "");
    assert_eq!(code, 0, "{text}");
    text
}

/// Runs a shell script in the root `app`, which is new and has a store. It can call the functions of `prelude.sh`.
#[track_caller]
pub(crate) fn check(script: &str) {
    check_served(script, false);
}

/// Like [`check`], with a daemon if it `is_served`.
#[track_caller]
pub(crate) fn check_served(script: &str, is_served: bool) {
    let top = tempfile::tempdir().unwrap();
    let (root, programs) = (top.path().join("app"), Path::new(env!("CARGO_BIN_EXE_undo-bin")).parent().unwrap());
    std::fs::create_dir(&root).and_then(|()| std::fs::create_dir(top.path().join("tmp"))).unwrap();
    drop(undo_fs::Store::open(&root).unwrap());
    let _daemon = is_served.then(|| Daemon::start(&root, &[]));
    let output = Command::new("sh")
        .args(["-exc", &format!("{}\n{script}", include_str!("../prelude.sh"))])
        .env_clear()
        .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
        .envs([("HOME", top.path()), ("TMPDIR", &top.path().join("tmp"))])
        .current_dir(root)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    match text.lines().rev().find_map(|line| line.strip_prefix("needs: ")) {
        Some(needed) => undo_testing::skip(format_args!("this machine cannot do `{needed}`")),
        None => assert!(output.status.success(), "{text}"),
    }
}
