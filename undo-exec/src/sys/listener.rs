//! The supervisor's end of the filter: see seccomp_unotify(2).

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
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
    /// The caller has its reply already.
    Sent,
}

#[derive(Debug)]
pub(crate) struct Listener {
    fd: OwnedFd,
    must_poll: bool,
}

/// Before Linux 6.11, a wait in `SECCOMP_IOCTL_NOTIF_RECV` goes on after the filter's last process is gone.
fn must_poll(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0u32));
    (numbers.next(), numbers.next()) < (Some(6), Some(11))
}

impl Listener {
    pub(super) fn new(fd: OwnedFd) -> Result<Listener> {
        // SAFETY: this request takes its argument by value.
        match check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) }) {
            // Before Linux 6.6 it works without, more slowly.
            Ok(_) | Err(Errno::INVAL) => {
                Ok(Listener { fd, must_poll: must_poll(&rustix::system::uname().release().to_string_lossy()) })
            }
            Err(errno) => Err(errno),
        }
    }

    /// # Safety
    ///
    /// `T` must be the type that `request` takes a pointer to.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i64> {
        // SAFETY: the caller vouches for the type, and the reference is valid for reading and writing.
        retry_on_intr(|| check(unsafe { libc::ioctl(self.fd.as_raw_fd(), request, std::ptr::from_mut(argument)) }))
    }

    fn poll(&self, events: PollFlags, timeout: Option<Timespec>) -> Result<PollFlags> {
        let mut fds = [PollFd::new(&self.fd, events)];
        retry_on_intr(|| poll(&mut fds, timeout.as_ref())).map(|_| fds[0].revents())
    }

    /// Waits until no process has the filter. Returns false if `timeout` comes first.
    pub(crate) fn await_end(&self, timeout: Option<Timespec>) -> Result<bool> {
        loop {
            // A signal can also show as an error event.
            match self.poll(PollFlags::empty(), timeout)? {
                PollFlags::ERR => {}
                events => return Ok(events.contains(PollFlags::HUP)),
            }
        }
    }

    /// The next call, or `None` once no process has the filter.
    pub(crate) fn wait(&self) -> Result<Option<Notification>> {
        let mut must_poll = self.must_poll;
        loop {
            let events = if must_poll { self.poll(PollFlags::IN, None)? } else { PollFlags::IN };
            if events.contains(PollFlags::HUP) {
                return Ok(None);
            } else if events.contains(PollFlags::IN)
                && let Some(call) = self.receive()?
            {
                return Ok(Some(call));
            }
            must_poll = true;
        }
    }

    /// A call that is already waiting.
    pub(crate) fn try_receive(&self) -> Result<Option<Notification>> {
        if self.poll(PollFlags::IN, Some(Timespec::default()))?.contains(PollFlags::IN) {
            self.receive()
        } else {
            Ok(None)
        }
    }

    /// `None` if a signal has taken the call back, or no process has the filter.
    fn receive(&self) -> Result<Option<Notification>> {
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
            Reply::Sent => return Ok(()),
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

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_kernel_known_to_end_the_wait_is_not_polled() {
        let releases = ["5.19.17", "6.8.0-51-generic", "6.10.14", "unknown", "6.11-rc1", "6.12.9+deb13", "7.0.0"];
        assert_eq!(releases.map(super::must_poll), [true, true, true, true, false, false, false]);
    }
}
