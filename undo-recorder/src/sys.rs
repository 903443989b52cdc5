//! All of the crate's `unsafe`.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::Pid;
use undo_trap::sys::check;

use crate::marks::RECORDER;

/// Returns the child's number, or `None` in the child.
pub(crate) fn fork() -> Result<Option<Pid>> {
    // SAFETY: `Recording::run` asks for a process with one thread, so the child finds no lock held.
    check(unsafe { libc::fork() }).map(|pid| Pid::from_raw(pid as i32))
}

/// Ends a forked process, without the exit handlers of the one that it is a copy of.
pub(crate) fn exit(status: i32) -> ! {
    // SAFETY: it takes a plain number.
    unsafe { libc::_exit(status) }
}

/// Closes all descriptors but the standard ones and `kept`. The process must end by [`exit`], and use no other that it has.
pub(crate) fn close_inherited(kept: &[BorrowedFd]) -> Result<()> {
    let mut kept: Vec<RawFd> = kept.iter().map(AsRawFd::as_raw_fd).chain([1, 2]).collect();
    kept.sort_unstable();
    // SAFETY: only forked processes call it, and they never return to the code that owns the other descriptors.
    unsafe { undo_trap::sys::close_all_but(&kept, 0) }
}

/// Closes what a program inherits beyond its standard streams. Rust's own descriptors are never inherited.
pub(crate) fn close_inheritable() -> std::io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?
        .map(|entry| entry.map(|it| it.file_name()))
        .collect::<std::io::Result<Vec<_>>>()?;
    for fd in names.iter().filter_map(|name| name.to_str()?.parse::<RawFd>().ok()).filter(|&fd| fd > 2) {
        // SAFETY: `Recording::run` says that it gives these descriptors to the command.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == 0 {
                rustix::io::close(fd);
            }
        }
    }
    Ok(())
}

/// Whether this program was started with SIGPIPE ignored. Rust ignores it before `main`, and never passes that on.
static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn look() {
        let action = set_action(libc::SIGPIPE, libc::SIG_IGN);
        set_action(libc::SIGPIPE, action);
        IGNORED_SIGPIPE.store(action == libc::SIG_IGN, Ordering::Relaxed);
    }
    look
};

/// Executes `command` in place of this program, with the signals ignored that this one was started with.
pub fn exec(command: &mut Command) -> std::io::Error {
    if IGNORED_SIGPIPE.load(Ordering::Relaxed) {
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(_ = set_action(libc::SIGPIPE, libc::SIG_IGN))) };
    }
    command.exec()
}

/// A number that this process shares with those that it forks.
pub(crate) fn shared_number() -> Result<&'static AtomicU64> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the new page is zeroed, aligned, and never unmapped.
    unsafe { Ok(&*mm::mmap_anonymous(std::ptr::null_mut(), size_of::<AtomicU64>(), access, MapFlags::SHARED)?.cast()) }
}

/// Makes the call by which a recorded process reaches its recorder.
pub(crate) fn ask_recorder(what: &str, text: &str) -> Result<i64> {
    let (what, text) = (CString::new(what).or(Err(Errno::INVAL))?, CString::new(text).or(Err(Errno::INVAL))?);
    // SAFETY: both strings outlive the call.
    retry_on_intr(|| check(unsafe { libc::syscall(libc::SYS_symlinkat, text.as_ptr(), RECORDER, what.as_ptr()) }))
}

/// The signal state that the command is to start with.
#[derive(Clone, Copy)]
pub(crate) struct Inherited {
    mask: libc::sigset_t,
    on_child: libc::sighandler_t,
}

/// The set of one signal, or of all.
fn set_of(signal: Option<i32>) -> libc::sigset_t {
    // SAFETY: zeroes are a valid `sigset_t`, and the calls only write to it.
    unsafe {
        let mut set = std::mem::zeroed();
        match signal {
            Some(signal) => libc::sigaddset(&raw mut set, signal),
            None => libc::sigfillset(&raw mut set),
        };
        set
    }
}

fn change_mask(how: i32, set: &libc::sigset_t) -> Result<libc::sigset_t> {
    let mut old = set_of(None);
    // SAFETY: both pointers are to live sets.
    check(unsafe { libc::sigprocmask(how, set, &mut old) }).map(|_| old)
}

fn set_action(signal: i32, action: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: each caller gives the default action, none, or one that this process had before.
    unsafe { libc::signal(signal, action) }
}

/// Blocks every signal. If SIGCHLD stayed ignored, the kernel would discard the command's exit status.
pub(crate) fn block_signals() -> Result<Inherited> {
    Ok(Inherited {
        mask: change_mask(libc::SIG_SETMASK, &set_of(None))?,
        on_child: set_action(libc::SIGCHLD, libc::SIG_DFL),
    })
}

impl Inherited {
    pub(crate) fn restore(&self) -> Result<()> {
        set_action(libc::SIGCHLD, self.on_child);
        change_mask(libc::SIG_SETMASK, &self.mask).map(drop)
    }
}

/// A descriptor from which the blocked signals can be read.
pub(crate) fn signal_descriptor() -> Result<OwnedFd> {
    // SAFETY: the call reads the set, and makes a descriptor that nothing else owns.
    unsafe { check(libc::signalfd(-1, &set_of(None), libc::SFD_CLOEXEC)).map(|fd| OwnedFd::from_raw_fd(fd as RawFd)) }
}

/// The next signal, and the process that has sent it. The kernel's own, as from a terminal, have none.
pub(crate) fn take_signal(signals: &OwnedFd) -> Result<(i32, Option<u32>)> {
    let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
    rustix::io::read(signals, &mut bytes)?;
    // SAFETY: the structure holds only numbers, so any bytes are valid.
    let info: libc::signalfd_siginfo = unsafe { std::mem::transmute(bytes) };
    Ok((info.ssi_signo as i32, (info.ssi_code <= 0).then_some(info.ssi_pid)))
}

pub(crate) fn send_signal(pidfd: &OwnedFd, signal: i32) -> Result<()> {
    // SAFETY: it takes plain numbers, and no information.
    match check(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, 0usize, 0) }) {
        Ok(_) | Err(Errno::SRCH) => Ok(()),
        Err(errno) => Err(errno),
    }
}

/// Has `signal` do to this process what it does by default: stop it, or end it.
pub(crate) fn suffer(signal: i32) -> Result<()> {
    let action = set_action(signal, libc::SIG_DFL);
    // SAFETY: no handler runs.
    check(unsafe { libc::raise(signal) })?;
    let mask = change_mask(libc::SIG_UNBLOCK, &set_of(Some(signal)))?;
    change_mask(libc::SIG_SETMASK, &mask)?;
    set_action(signal, action);
    Ok(())
}
