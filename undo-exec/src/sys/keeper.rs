//! The keeper: the process that outlives the command's last descendant, and keeps the transaction open until then.
//!
//! A descriptor that is open for writing works on after the supervisor has died. So the keeper holds the store's
//! lock or the daemon's connection, and as a subreaper it is the parent of every orphan. When the supervisor's
//! socket closes it kills them all, and only then exits.
//!
//! A filter cannot be removed, and without a listener its calls fail. So if the supervisor releases the processes
//! that are left, the keeper gives up all that it holds, and lets each of their calls continue until the last has ended.
//!
//! It is a fork of a process with threads, so nothing here may allocate, lock or panic.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::channel::{self, Message};
use super::{Listener, Reply, check};

/// How long to wait before looking for children again: gaining an orphan raises no signal.
const RESCAN: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

pub(super) const NAME: &CStr = c"undo-keeper";

/// The signal state that the command is to start with.
pub(super) struct Inherited {
    mask: libc::sigset_t,
    on_child: libc::sighandler_t,
}

/// Blocks every signal. Returns a descriptor that is readable when a child has ended.
pub(super) fn take_signals() -> Result<(OwnedFd, Inherited)> {
    // SAFETY: zeroes are a valid `sigset_t`, each pointer is to a live one, and `signalfd` makes a new descriptor.
    unsafe {
        let [mut all, mut child, mut mask] = [std::mem::zeroed::<libc::sigset_t>(); 3];
        check(libc::sigfillset(&mut all))?;
        check(libc::sigaddset(&mut child, libc::SIGCHLD))?;
        check(libc::sigprocmask(libc::SIG_SETMASK, &all, &mut mask))?;
        // If SIGCHLD were ignored, the kernel would discard the command's exit status.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let fd = check(libc::signalfd(-1, &child, libc::SFD_CLOEXEC))?;
        Ok((OwnedFd::from_raw_fd(fd as RawFd), Inherited { mask, on_child }))
    }
}

impl Inherited {
    pub(super) fn restore(&self) -> Result<()> {
        // SAFETY: no handler is installed, and the mask is one that the kernel gave.
        unsafe {
            if self.on_child == libc::SIG_IGN {
                libc::signal(libc::SIGCHLD, libc::SIG_IGN);
            }
            check(libc::sigprocmask(libc::SIG_SETMASK, &self.mask, std::ptr::null_mut())).map(drop)
        }
    }
}

/// Runs the keeper until it exits.
pub(super) fn keep(command: i32, socket: BorrowedFd, signals: OwnedFd) -> ! {
    // The keeper takes its own group and name, so that killing the supervisor by group or by name spares it.
    let detached = process::setpgid(None, None).and(rustix::thread::set_name(NAME));
    let closed = close_all_but(&[socket.as_raw_fd()], signals.as_raw_fd());
    let mut state = State {
        command: Pid::from_raw(command),
        is_command_stopped: false,
        suspended: None,
        socket,
        is_killing: detached.and(closed).is_err(),
    };
    // The keeper has nobody to tell of an error, and must not leave while a descendant lives. So it kills them.
    loop {
        match state.step(&signals) {
            Ok(Step::Again) => {}
            Ok(Step::AllGone) => break,
            Ok(Step::Release(listener)) => respond(listener, &signals),
            Err(_) => {
                state.is_killing = true;
                let _perhaps_early = rustix::thread::nanosleep(&RESCAN);
            }
        }
    }
    let told = channel::send(socket, Message::AllGone, None);
    // SAFETY: it runs none of the supervisor's exit handlers.
    unsafe { libc::_exit(told.is_err().into()) }
}

struct State<'a> {
    /// The command, until it is reaped. After that its pid may be another process's.
    command: Option<Pid>,
    is_command_stopped: bool,
    /// The supervisor, while it has stopped itself.
    suspended: Option<Pid>,
    socket: BorrowedFd<'a>,
    is_killing: bool,
}

enum Step {
    Again,
    AllGone,
    Release(OwnedFd),
}

const ANY_CHILD: WaitOptions = WaitOptions::NOHANG.union(WaitOptions::from_bits_retain(libc::__WALL as u32));

impl State<'_> {
    fn step(&mut self, signals: &OwnedFd) -> Result<Step> {
        let has_children = self.reap()?;
        // Another program may continue or kill just the command. The supervisor may not have stopped quite yet, so the
        // signal is repeated until it answers.
        let to_wake = self.suspended.filter(|&pid| !self.is_command_stopped && process::getppid() == Some(pid));
        if let Some(supervisor) = to_wake {
            process::kill_process(supervisor, Signal::CONT)?;
        } else if !has_children {
            return Ok(Step::AllGone);
        }
        let mut fds = [PollFd::new(signals, PollFlags::IN), PollFd::new(&self.socket, PollFlags::IN)];
        if self.is_killing {
            kill_children()?;
            poll(&mut fds[..1], Some(&RESCAN))?;
        } else {
            poll(&mut fds, to_wake.and(Some(&RESCAN)))?;
        }
        let [has_signal, has_message] = fds.map(|fd| !fd.revents().is_empty());
        if has_signal {
            take_signal(signals)?;
        }
        if has_message {
            match channel::receive(self.socket, RecvFlags::empty())? {
                Some((Message::Signal(signal), _)) => {
                    let signal = Signal::from_named_raw(signal).ok_or(Errno::INVAL)?;
                    self.command.map_or(Ok(()), |command| process::kill_process(command, signal))?;
                }
                Some((Message::Hold, Some(held))) => std::mem::forget(held),
                Some((Message::Suspending, _)) => self.suspended = process::getppid(),
                Some((Message::Resumed, _)) => self.suspended = None,
                Some((Message::Release, Some(listener))) => return Ok(Step::Release(listener)),
                _ => self.is_killing = true,
            }
        }
        // A keeper that is killing no longer reads the socket, so it stops waiting for the supervisor's `Resumed`.
        self.suspended.take_if(|_| self.is_killing);
        Ok(Step::Again)
    }

    /// Tells the supervisor what has become of the command. Returns whether any child is left.
    fn reap(&mut self) -> Result<bool> {
        loop {
            match process::wait(ANY_CHILD | WaitOptions::UNTRACED | WaitOptions::CONTINUED) {
                Ok(Some((pid, status))) if Some(pid) == self.command => {
                    self.is_command_stopped = status.stopped();
                    if let Some(signal) = status.stopping_signal() {
                        channel::send(self.socket, Message::Stopped(signal), None)?;
                    } else if !status.continued() {
                        self.command = None;
                        channel::send(self.socket, Message::Ended(status.as_raw()), None)?;
                    }
                }
                Ok(Some(_)) => {}
                Ok(None) => return Ok(true),
                Err(Errno::CHILD) => return Ok(false),
                Err(errno) => return Err(errno),
            }
        }
    }
}

fn take_signal(signals: &OwnedFd) -> Result<()> {
    rustix::io::read(signals, &mut [0; size_of::<libc::signalfd_siginfo>()]).map(drop)
}

/// Lets every call continue, until no descendant is left.
fn respond(listener: OwnedFd, signals: &OwnedFd) -> ! {
    // Both calls fail only for bad arguments. Closing the socket tells the supervisor that the keeper holds nothing.
    let _holds_nothing = process::chdir(c"/").and(close_all_but(&[listener.as_raw_fd()], signals.as_raw_fd()));
    let listener = Listener::plain(listener);
    let step = || {
        while process::wait(ANY_CHILD)?.is_some() {}
        let mut fds = [PollFd::new(signals, PollFlags::IN), PollFd::new(&listener, PollFlags::IN)];
        poll(&mut fds, None)?;
        if !fds[0].revents().is_empty() {
            take_signal(signals)?;
        }
        listener.try_receive()?.map_or(Ok(()), |call| listener.reply(&call, Reply::Continue).map(drop))
    };
    loop {
        match step() {
            Ok(()) => {}
            // SAFETY: it runs none of the supervisor's exit handlers.
            Err(Errno::CHILD) => unsafe { libc::_exit(0) },
            Err(_) => _ = rustix::thread::nanosleep(&RESCAN),
        }
    }
}

/// Kills only direct children, whose pids cannot be reused since only the keeper reaps them. As they die, their own
/// children become the keeper's.
fn kill_children() -> Result<()> {
    let proc = rustix::fs::open(c"/proc", OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?;
    let (me, mut buffer) = (process::getpid(), [MaybeUninit::uninit(); 8192]);
    let (mut entries, mut killed) = (RawDir::new(&proc, &mut buffer), Ok(()));
    while let Some(entry) = entries.next() {
        let entry = entry?;
        if let Some(pid) = pid_in(entry.file_name().to_bytes())
            && parent_of(&proc, entry.file_name()) == Some(me)
        {
            killed = killed.and(process::kill_process(pid, Signal::KILL));
        }
    }
    killed
}

fn pid_in(digits: &[u8]) -> Option<Pid> {
    Pid::from_raw(str::from_utf8(digits).ok()?.parse().ok().filter(|&pid| pid > 0)?)
}

/// `None` if the process has gone, or is hidden from us.
fn parent_of(proc: &OwnedFd, pid: &CStr) -> Option<Pid> {
    let dir = rustix::fs::openat(proc, pid, OFlags::PATH, Mode::empty()).ok()?;
    let mut text = [0; 256];
    let len =
        rustix::io::read(rustix::fs::openat(dir, c"stat", OFlags::RDONLY, Mode::empty()).ok()?, &mut text).ok()?;
    // "PID (NAME) STATE PARENT …", where the name may hold anything.
    let after_name = text.get(..len)?.rsplit(|&byte| byte == b')').next()?;
    pid_in(after_name.split(|&byte| byte == b' ').nth(2)?)
}

fn close_all_but(held: &[RawFd], also: RawFd) -> Result<()> {
    // SAFETY: the keeper never returns to the code that owns the other descriptors.
    unsafe { super::close_all_but(held, also) }
}
