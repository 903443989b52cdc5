//! The controlling terminal, which the supervisor shares with the command.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal};
use rustix::termios::{self, LocalModes};

use crate::processes::is_stopped;
use crate::sys::{self, Keeper, Message};

pub(crate) struct Terminal(OwnedFd);

impl Terminal {
    /// Opens the controlling terminal. `None` if this process has none.
    pub(crate) fn open() -> Option<Terminal> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        rustix::fs::open("/dev/tty", flags, Mode::empty()).ok().map(Terminal)
    }

    /// The terminal, if its keyboard can have sent `signal`. That goes to the whole foreground group, so the command
    /// then has it too.
    pub(crate) fn that_sent(signal: i32) -> Option<Terminal> {
        let terminal = matches!(signal, libc::SIGINT | libc::SIGQUIT).then(Terminal::open).flatten();
        terminal.filter(Terminal::is_ours)
    }

    fn foreground(&self) -> Option<Pid> {
        termios::tcgetpgrp(&self.0).ok()
    }

    fn is_ours(&self) -> bool {
        self.foreground() == Some(process::getpgrp())
    }

    /// Whether it is in non-canonical mode, as editors and prompts set it and scripts do not.
    pub(crate) fn is_read_key_by_key(&self) -> bool {
        termios::tcgetattr(&self.0).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ICANON))
    }

    /// Stops this process as `signal` has stopped `command`, since the shell watches only this one. Returns when both
    /// run again.
    pub(crate) fn follow_stop(&self, keeper: &Keeper, command: u32, signal: i32) -> io::Result<()> {
        // After Ctrl-Z this process was stopped along with the command, and both run again by now, so no stop is
        // needed.
        let Some(pid) = Pid::from_raw(command as i32).filter(|_| is_stopped(command)) else { return Ok(()) };
        let own_group = process::getpgid(Some(pid)).ok().filter(|&group| group != process::getpgrp());
        let had_terminal = own_group.filter(|&group| self.foreground() == Some(group));
        // The group of a session's leader has no shell to continue it.
        let is_job = process::getsid(None)? != process::getpgrp();
        if is_job {
            keeper.send(Message::Suspending)?;
            sys::stop_self(signal)?;
            keeper.send(Message::Resumed)?;
        } else if signal != libc::SIGTSTP {
            return Ok(());
        }
        // A shell in the run has a group of its own, which `fg` knows nothing of.
        let handed_back = had_terminal.filter(|_| self.is_ours()).map_or(Ok(()), |it| termios::tcsetpgrp(&self.0, it));
        let continued = own_group.map_or(Ok(()), |group| process::kill_process_group(group, Signal::CONT));
        match handed_back.and(continued) {
            // The group may have ended meanwhile.
            Ok(()) | Err(Errno::SRCH | Errno::PERM) => keeper.send(Message::Signal(libc::SIGCONT)),
            Err(errno) => Err(errno.into()),
        }
    }
}
