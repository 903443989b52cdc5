//! A run at a terminal: Ctrl-C, and job control.

use std::fs::File;
use std::io::Write;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::pty::{self, OpenptFlags};

use crate::site::{Site, UNDO_BIN, read_until, wait_until};

/// Longer than the three seconds in which a run decides what a Ctrl-C was meant for.
const PAST_THE_GRACE: Duration = Duration::from_secs(4);
/// Each read times out, since a shell puts off a trap whose signal comes just before a read.
const READ_KEY_BY_KEY: &str = "stty -icanon min 0 time 1; echo ready; until read line; do :; done";

/// A program in a session of its own, at a new terminal.
pub(crate) struct Terminal {
    screen: File,
    program: Child,
}

impl Terminal {
    /// `env` is a command for that program, with the environment to use.
    pub(crate) fn start(mut env: Command, words: &[&str]) -> Terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&screen).unwrap();
        let stream = || pty::ioctl_tiocgptpeer(&screen, flags).unwrap();
        env.args(["--default-signal", "TERM=dumb", "HISTFILE=", "PAGER=cat", "setsid", "--ctty"]).args(words);
        let program = env.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();
        Terminal { screen, program }
    }

    /// Types `keys`, and returns what is shown up to `answer`.
    #[track_caller]
    pub(crate) fn enter(&mut self, keys: &str, answer: &str) -> String {
        self.screen.write_all(keys.as_bytes()).unwrap();
        read_until(&mut self.screen, answer)
    }

    /// Readline overlooks a signal that comes between its echo and its wait for the next key.
    pub(crate) fn await_sleep(&self) {
        let leader = rustix::termios::tcgetpgrp(&self.screen).unwrap().as_raw_pid();
        wait_until(|| std::fs::read_to_string(format!("/proc/{leader}/stat")).unwrap().contains(") S "));
    }

    pub(crate) fn status(mut self) -> i32 {
        self.program.wait().unwrap().code().unwrap()
    }
}

impl Site {
    fn run_at_terminal(&self, script: &str) -> Terminal {
        let mut terminal = Terminal::start(self.command("env"), &[UNDO_BIN, "run", "sh", "-c", script]);
        terminal.enter("", "ready");
        terminal
    }

    fn shell(&self) -> Terminal {
        let mut terminal = Terminal::start(self.command("env"), &["env", "PS1=outer> ", "bash", "--norc", "-i"]);
        terminal.enter("", "outer> ");
        terminal
    }
}

#[test]
fn a_program_that_reads_key_by_key_handles_its_own_ctrl_c() {
    for site in Site::alone_and_with_a_daemon() {
        let script = format!("trap 'echo handled' INT; echo new > conf; {READ_KEY_BY_KEY}");
        let mut terminal = site.run_at_terminal(&script);
        terminal.enter("\x03", "handled");
        std::thread::sleep(PAST_THE_GRACE);
        terminal.enter("\n", "undo-bin: committed: 1 modified");
        assert_eq!((terminal.status(), &*site.read("conf")), (0, "new\n"));
    }
}

#[test]
fn a_script_that_ignores_ctrl_c_is_killed_and_undone() {
    let site = Site::new();
    let mut terminal = site.run_at_terminal("trap '' INT; rm conf; echo ready; read line");
    terminal.enter("\x03", "stopped by SIGINT, rolled back");
    assert_eq!(terminal.status(), 130);
    site.assert_unchanged();
}

#[test]
fn a_command_that_ends_on_ctrl_c_is_undone_and_not_blamed() {
    let site = Site::new();
    let mut terminal = site.run_at_terminal(&format!("trap 'exit 0' INT; rm conf; {READ_KEY_BY_KEY}"));
    assert!(!terminal.enter("\x03", "stopped by SIGINT, rolled back").contains("failed"));
    assert_eq!(terminal.status(), 130);
    site.assert_unchanged();
}

#[test]
fn a_command_that_stops_itself_or_is_stopped_stops_the_job() {
    let site = Site::new();
    let mut shell = site.shell();
    for (stop, keys) in [("kill -TSTP $$", ""), ("kill -STOP $$", ""), (":", "\x1a")] {
        let script = format!("printf re; echo ady; {stop}; read line; echo $line > conf");
        shell.enter(&format!("\"$UNDO_BIN\" run sh -c '{script}'\n"), "ready");
        shell.enter(keys, "Stopped");
        shell.enter("", "outer> ");
        // A read that is yet to be stopped can take one key.
        shell.enter(" fg\n", "> conf'");
        shell.enter(&format!("{stop}\n"), "undo-bin: committed: 1 modified");
        shell.enter("", "outer> ");
        assert_eq!(site.read("conf"), format!("{stop}\n"));
    }
    shell.enter("exit\n", "exit");
    assert_eq!(shell.status(), 0);
}

#[test]
fn a_shell_in_a_run_has_its_own_jobs_and_can_be_suspended() {
    let site = Site::new();
    let mut shell = site.shell();
    shell.enter("PS1=$(printf 'in%s> ' ner) \"$UNDO_BIN\" run bash --norc\n", "inner> ");
    shell.enter("sh -c 'printf re; echo ady; read line'\n", "ready");
    shell.enter("\x03", "inner> ");
    shell.enter("until \"$UNDO_BIN\" status > /dev/null; do :; done\n", "inner> ");
    assert!(shell.enter("suspend\n", "outer> ").contains("Stopped"));
    assert!(shell.enter("\"$UNDO_BIN\" status\n", "outer> ").contains("is suspended"));
    shell.enter("fg\n", "inner> ");
    shell.enter("echo new > conf; exit\n", "undo-bin: committed: 1 modified");
    shell.enter("", "outer> ");
    shell.enter("exit\n", "exit");
    assert_eq!((shell.status(), &*site.read("conf")), (0, "new\n"));
}
