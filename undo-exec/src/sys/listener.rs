//! The supervisor's end of the filter: see seccomp_unotify(2).

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result, retry_on_intr};

use super::check;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: the caller and the supervisor take turns on one CPU.
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// A call that waits for its reply.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Notification {
    id: u64,
    pub(crate) thread: u32,
    pub(crate) number: u32,
    pub(crate) args: [u64; 6],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reply {
    /// The kernel makes the call.
    Continue,
    /// The supervisor has made it, with this result.
    Return(i64),
    Fail(Errno),
}

#[derive(Debug)]
pub(crate) struct Listener(OwnedFd);

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    pub(super) fn new(fd: OwnedFd) -> Result<Listener> {
        // SAFETY: this request takes its argument by value.
        match check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) }) {
            // Before Linux 6.6 it works without, more slowly.
            Ok(_) | Err(Errno::INVAL) => Ok(Listener(fd)),
            Err(errno) => Err(errno),
        }
    }

    /// # Safety
    ///
    /// `T` must be the type that `request` takes a pointer to.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i64> {
        // SAFETY: the caller vouches for the type, and the reference is valid for reading and writing.
        retry_on_intr(|| check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) }))
    }

    /// Call it when the listener is readable. `None` if a signal has since taken the call back.
    pub(crate) fn receive(&self) -> Result<Option<Notification>> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut raw = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: the request takes a `seccomp_notif`.
        match unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut raw) } {
            Ok(_) => {
                Ok(Some(Notification { id: raw.id, thread: raw.pid, number: raw.data.nr as u32, args: raw.data.args }))
            }
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// Fails unless the caller still waits, so that what was read by its thread's number was its own.
    pub(crate) fn confirm(&self, call: &Notification) -> Result<()> {
        // SAFETY: the request takes a `u64`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.map(drop)
    }

    /// Moves `file` to the caller, and returns its number there.
    ///
    /// `SECCOMP_ADDFD_FLAG_SEND` would save a step. But if Ctrl-Z interrupts the supervisor's wait, the caller's
    /// `open` then returns 0; and the caller could run on while `file` is still open here, and get `ETXTBSY`.
    pub(crate) fn give(&self, call: &Notification, file: OwnedFd, closes_on_exec: bool) -> Result<i64> {
        let newfd_flags = if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
        let srcfd = file.as_raw_fd() as u32;
        let mut raw = libc::seccomp_notif_addfd { id: call.id, flags: 0, srcfd, newfd: 0, newfd_flags };
        // SAFETY: the request takes a `seccomp_notif_addfd`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut raw) }
    }

    /// A caller that has been killed needs no reply.
    pub(crate) fn reply(&self, call: &Notification, reply: Reply) -> Result<()> {
        let (val, error, flags) = match reply {
            Reply::Continue => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Reply::Return(value) => (value, 0, 0),
            Reply::Fail(errno) => (0, -errno.raw_os_error(), 0),
        };
        let mut raw = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: the request takes a `seccomp_notif_resp`.
        match unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut raw) } {
            Ok(_) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}
