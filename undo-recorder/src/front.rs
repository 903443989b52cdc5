//! The process that the user has started. Whoever waits for it or signals it must get what the command would give.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::RecvFlags;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::termios;
use undo_trap::processes::{descendants, is_stopped};
use undo_trap::sys::{Listener, Message, Notification, Reply, channel};

use crate::{Error, recorder, sys};

/// More calls than a recorder has received and not answered.
const MAX_UNANSWERED: i64 = 1 << 16;

struct Command {
    pid: Pid,
    pidfd: OwnedFd,
    /// If the recorder is killed, this keeps the command's calls from failing.
    listener: Option<OwnedFd>,
}

/// Ends this process as one with `status` has ended, also if that was by a signal.
pub fn exit_as(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // The command has left its own core dump, if any. A failure only costs the signal, for which the status stands.
        let _still_here = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
            .and_then(|()| sys::suffer(signal));
    }
    std::process::exit(recorder::shell_status(status))
}

/// Follows the command to its end.
pub(crate) fn stand_in(
    socket: &OwnedFd,
    recorder: Pid,
    program: &OsStr,
    last_call: &AtomicU64,
) -> std::result::Result<ExitStatus, Error> {
    let (signals, mut command, mut has_recorder) = (sys::signal_descriptor()?, None::<Command>, true);
    loop {
        let mut fds = [PollFd::new(&signals, PollFlags::IN), PollFd::new(socket, PollFlags::IN)];
        // A signal waits until there is a command to pass it to.
        let watched = usize::from(command.is_none())..1 + usize::from(has_recorder);
        retry_on_intr(|| poll(&mut fds[watched.clone()], None))?;
        let [has_signal, has_message] = fds.map(|fd| !fd.revents().is_empty());
        if let Some(command) = command.as_ref().filter(|_| has_signal) {
            command.pass_on(sys::take_signal(&signals)?)?;
        }
        let message = match &command {
            _ if has_message => channel::receive(socket.as_fd(), RecvFlags::empty())?,
            Some(command) if !has_recorder && let Some(message) = command.look()? => Some((message, None)),
            _ => continue,
        };
        match (message, &mut command) {
            (Some((Message::Started(pid), Some(pidfd))), None) => {
                command = Pid::from_raw(pid).map(|pid| Command { pid, pidfd, listener: None });
                // A reader of the command's output waits until nobody has that open.
                recorder::close_standard_streams(false)?;
                sys::close_inheritable()?;
            }
            (Some((Message::Started(_), listener)), Some(command)) => command.listener = listener,
            (Some((Message::Stopped(signal), _)), Some(command)) => command.follow_stop(signal)?,
            (Some((Message::Regrouped, _)), Some(command)) => command.follow_into_group()?,
            (Some((Message::Ended(status), _)), _) => return Ok(ExitStatus::from_raw(status)),
            (Some((Message::NotRun(errno), _)), _) => {
                return Err(Error::Exec { program: program.into(), cause: io::Error::from_raw_os_error(errno) });
            }
            (Some((Message::Unprotected(libc::EBUSY), _)), _) => return Err(Error::OtherListener),
            (Some((Message::Unprotected(errno), _)), _) => return Err(io::Error::from_raw_os_error(errno).into()),
            (_, None) => return Err(io::Error::other("the recorder has failed to start").into()),
            (_, Some(command)) => {
                tracing::warn!("the recorder has died; the command goes on, unrecorded");
                // The command is this process's child once the recorder is reaped.
                retry_on_intr(|| process::waitpid(Some(recorder), WaitOptions::empty()))?;
                command
                    .listener
                    .take()
                    .map_or(Ok(()), |listener| replace_recorder(listener, last_call.load(Ordering::SeqCst)))?;
                has_recorder = false;
                process::kill_process(process::getpid(), Signal::CHILD)?;
            }
        }
    }
}

/// Starts a process that lets every call continue, also those that a dead recorder has left unanswered.
fn replace_recorder(listener: OwnedFd, last_call: u64) -> Result<()> {
    if sys::fork()?.is_some() {
        return Ok(());
    }
    let pass_calls = || {
        process::setsid()?;
        process::chdir("/")?;
        sys::close_inherited(&[listener.as_fd()])?;
        recorder::close_standard_streams(true)?;
        let listener = Listener::plain(listener);
        // It may have died between receiving some calls and noting that.
        for id in (-MAX_UNANSWERED..MAX_UNANSWERED).map(|offset| last_call.wrapping_add_signed(offset)) {
            match listener
                .reply(&Notification { id, thread: 0, is_foreign: false, number: 0, args: [0; 6] }, Reply::Continue)
            {
                // That call has yet to be received.
                Ok(_) | Err(Errno::INPROGRESS) => {}
                Err(errno) => return Err(errno),
            }
        }
        while let Some(call) = listener.wait()? {
            listener.reply(&call, Reply::Continue)?;
        }
        Ok(())
    };
    sys::exit(pass_calls().is_err().into())
}

fn unless_gone(outcome: Result<()>) -> Result<()> {
    if matches!(outcome, Err(Errno::SRCH | Errno::PERM)) { Ok(()) } else { outcome }
}

/// The controlling terminal, if `group` is in its foreground.
fn terminal_of(group: Pid) -> Option<OwnedFd> {
    let terminal = rustix::fs::open("/dev/tty", OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
    terminal.ok().filter(|terminal| termios::tcgetpgrp(terminal) == Ok(group))
}

impl Command {
    /// Its process group, if that is not this process's.
    fn own_group(&self) -> Option<Pid> {
        process::getpgid(Some(self.pid)).ok().filter(|&group| group != process::getpgrp())
    }

    /// Passes a signal on, unless the command has had it too: a terminal signals the whole group, and so does a
    /// descendant, which knows no number of this process's. Only a hang-up may come to a session's leader alone.
    fn pass_on(&self, (signal, sender): (i32, Option<u32>)) -> Result<()> {
        let is_descendant = |pid| descendants(std::process::id()).iter().any(|process| process.pid == pid);
        let went_to_group = || sender.map_or(signal != libc::SIGHUP && signal != libc::SIGALRM, is_descendant);
        let is_due = match signal {
            libc::SIGCHLD | libc::SIGPIPE => false,
            libc::SIGCONT => is_stopped(self.pid.as_raw_pid() as u32),
            _ => self.own_group().is_some() || !went_to_group(),
        };
        match self
            .own_group()
            .zip(Signal::from_named_raw(signal))
            .filter(|_| sender.is_none() || signal == libc::SIGCONT)
        {
            Some((group, signal)) if is_due => unless_gone(process::kill_process_group(group, signal)),
            None if is_due => sys::send_signal(&self.pidfd, signal),
            _ => Ok(()),
        }
    }

    /// What has become of a command that is this process's own child.
    fn look(&self) -> Result<Option<Message>> {
        let status = process::waitpid(Some(self.pid), WaitOptions::NOHANG | WaitOptions::UNTRACED)?;
        Ok(status.map(|(_, status)| status.stopping_signal().map_or(Message::Ended(status.as_raw()), Message::Stopped)))
    }

    /// Stops as `signal` has stopped the command, since the shell watches only this process.
    fn follow_stop(&self, signal: i32) -> Result<()> {
        if !is_stopped(self.pid.as_raw_pid() as u32) {
            return Ok(());
        }
        // Bare, the group of a session's leader ignores Ctrl-Z, since it has no shell to continue it.
        if signal == libc::SIGTSTP && process::getsid(None)? == process::getpgrp() {
            return unless_gone(process::kill_process_group(
                self.own_group().unwrap_or(process::getpgrp()),
                Signal::CONT,
            ));
        }
        let had_terminal = self.own_group().filter(|&group| terminal_of(group).is_some());
        sys::suffer(signal)?;
        // `fg` knows nothing of a group that the command has made.
        terminal_of(process::getpgrp())
            .zip(had_terminal)
            .map_or(Ok(()), |(terminal, group)| unless_gone(termios::tcsetpgrp(terminal, group)))
    }

    /// Bare, a command that leads its job and makes a group of its own stays in the foreground. So its new group gets the
    /// terminal, and is continued in case it has already tried to read that.
    fn follow_into_group(&self) -> Result<()> {
        if process::getpgrp() != process::getpid() {
            return Ok(());
        }
        // The call has been let continue, and may not be over.
        let mut looks = (0..100).map(|turn| {
            std::thread::sleep(Duration::from_millis(turn.min(1)));
            self.own_group()
        });
        let Some((group, terminal)) = looks.find_map(|group| group).zip(terminal_of(process::getpgrp())) else {
            return Ok(());
        };
        unless_gone(termios::tcsetpgrp(terminal, group).and_then(|()| process::kill_process_group(group, Signal::CONT)))
    }
}
