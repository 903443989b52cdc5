//! The least of a supervisor: the same calls stop as under `run`, and a closure answers each.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};

use super::filter::install;
use crate::shell::Run;

/// What the benchmarks' commands change files with.
const KNOWN: [libc::c_long; 11] = [
    libc::SYS_openat,
    libc::SYS_mkdirat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    libc::SYS_unlinkat,
    libc::SYS_renameat2,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
];
/// Older calls, whose first argument is a path.
#[cfg(target_arch = "x86_64")]
const BY_PATH: &[libc::c_long] = &[libc::SYS_unlink, libc::SYS_rmdir, libc::SYS_mkdir, libc::SYS_rename];
#[cfg(not(target_arch = "x86_64"))]
const BY_PATH: &[libc::c_long] = &[];

pub(super) enum Reply {
    Continue,
    Return(i64),
}

/// A call that has stopped.
pub(super) struct Call<'a> {
    listener: &'a OwnedFd,
    raw: libc::seccomp_notif,
}

/// # Safety
///
/// `argument` must be the structure that `request` takes.
unsafe fn request<T>(listener: &OwnedFd, request: libc::Ioctl, argument: &mut T) -> io::Result<i64> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(listener.as_raw_fd(), request, std::ptr::from_mut(argument)) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result.into()),
    }
}

impl Call<'_> {
    pub(super) fn thread(&self) -> u32 {
        self.raw.pid
    }

    pub(super) fn argument(&self, index: usize) -> i32 {
        self.raw.data.args[index] as i32
    }

    fn number(&self) -> libc::c_long {
        self.raw.data.nr.into()
    }

    /// Whether the other methods can decode it.
    pub(super) fn is_known(&self) -> bool {
        KNOWN.iter().chain(BY_PATH).any(|&number| number == self.number())
    }

    /// Whether it is a `mkdirat`, which of the benchmarks' commands only tar makes.
    pub(super) fn is_at_mkdir(&self) -> bool {
        self.number() == libc::SYS_mkdirat
    }

    pub(super) fn is_removal(&self) -> bool {
        self.number() == libc::SYS_unlinkat || BY_PATH.iter().take(2).any(|&number| number == self.number())
    }

    /// The flags and the mode of an `openat` that may make its file.
    pub(super) fn creation(&self) -> Option<(OFlags, Mode)> {
        let flags = OFlags::from_bits_retain(self.argument(2) as u32);
        (self.number() == libc::SYS_openat && flags.contains(OFlags::CREATE))
            .then(|| (flags, Mode::from_bits_retain(self.argument(3) as u32)))
    }

    /// The descriptor that the call starts from, and its path from there, if it has one.
    pub(super) fn subject(&self) -> Result<(i32, Option<Vec<u8>>)> {
        let [first, second, ..] = self.raw.data.args;
        let (start, address) = match self.number() {
            libc::SYS_fchmod | libc::SYS_fchown => (first as i32, 0),
            number if BY_PATH.contains(&number) => (libc::AT_FDCWD, first),
            _ => (first as i32, second),
        };
        if address == 0 {
            return Ok((start, None));
        }
        let mut text = vec![0u8; 256];
        let own = libc::iovec { iov_base: text.as_mut_ptr().cast(), iov_len: text.len() };
        let theirs = libc::iovec { iov_base: address as *mut _, ..own };
        // SAFETY: the kernel writes no more than `text` holds.
        let read = unsafe { libc::process_vm_readv(self.thread() as i32, &own, 1, &theirs, 1, 0) };
        text.truncate(text.iter().take(read.max(0) as usize).position(|&byte| byte == 0).context("no path")?);
        Ok((start, Some(text)))
    }

    pub(super) fn confirm(&self) -> io::Result<()> {
        // SAFETY: the request takes a call's id.
        unsafe { request(self.listener, libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { self.raw.id }) }.map(drop)
    }

    /// Gives the caller a descriptor of `file`, and returns its number.
    pub(super) fn give(&self, file: &OwnedFd) -> io::Result<i64> {
        let (id, srcfd, newfd_flags) = (self.raw.id, file.as_raw_fd() as u32, libc::O_CLOEXEC as u32);
        let mut offer = libc::seccomp_notif_addfd { id, flags: 0, srcfd, newfd: 0, newfd_flags };
        // SAFETY: the request takes this structure.
        unsafe { request(self.listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut offer) }
    }
}

pub(super) type Answer<'a> = &'a mut dyn FnMut(&Call) -> Result<Reply>;

/// Answers calls until no thread has the filter. It needs Linux 6.11, which then ends the wait.
fn answer_all(listener: OwnedFd, answer: Answer) -> Result<()> {
    loop {
        // SAFETY: zeros are a valid notification.
        let mut call = Call { listener: &listener, raw: unsafe { std::mem::zeroed() } };
        // SAFETY: the request takes this structure.
        if unsafe { request(&listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call.raw) }.is_ok() {
            let (val, flags) = match answer(&call)? {
                Reply::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
                Reply::Return(value) => (value, 0),
            };
            let mut reply = libc::seccomp_notif_resp { id: call.raw.id, val, error: 0, flags };
            // SAFETY: the request takes this structure.
            if unsafe { request(&listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) }.is_ok() {
                continue;
            }
        }
        let mut events = [PollFd::new(&listener, PollFlags::IN)];
        if poll(&mut events, None).map(|_| events[0].revents().contains(PollFlags::HUP))? {
            return Ok(());
        }
    }
}

pub(super) fn run(command: &mut Command, answer: Answer) -> Result<()> {
    let (give, take) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let parent = scope.spawn(move || {
            give.send(install(&undo_exec::filter_program())?)?;
            command.text().map(drop)
        });
        let answered = take.recv().context("the filter cannot be installed").and_then(|it| answer_all(it, answer));
        answered.and(parent.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
