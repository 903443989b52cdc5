//! The supervisor's end of the filter: see seccomp_unotify(2).
//!
//! Before Linux 6.18 a reply can be lost. If a signal has just woken the caller, the kernel accepts the reply and then
//! restarts the call all the same, and a change that the supervisor has made would be made twice. So the caller is
//! steadied first. From 5.19 that rules the loss out. Before, it leaves only the moment between two system calls.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};

use super::check;
use crate::processes::is_asleep;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: the caller and the supervisor take turns on one CPU.
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// How long a reply waits for a caller that neither sleeps nor takes its call back.
const MAX_STEADYING: Duration = Duration::from_secs(1);

/// A call that waits for its reply.
#[derive(Clone, Copy, Debug)]
pub struct Notification {
    /// The kernel numbers one filter's calls in sequence.
    pub id: u64,
    pub thread: u32,
    /// Whether it comes from a program of another architecture, whose numbers mean other calls.
    pub is_foreign: bool,
    pub number: u32,
    pub args: [u64; 6],
}

#[derive(Clone, Copy, Debug)]
pub enum Reply {
    /// The kernel makes the call.
    Continue,
    /// The supervisor has made it, with this result.
    Return(i64),
    Fail(Errno),
    /// The caller has its reply already.
    Sent,
}

#[derive(Debug)]
pub struct Listener {
    fd: OwnedFd,
    must_poll: bool,
    /// Whether a signal can take a call back after it has been received, as it can before Linux 5.19.
    is_interruptible: bool,
    /// Any descriptor, for [`Listener::pin`]. It is present on the kernels that need that, and on which it works.
    decoy: Option<OwnedFd>,
    /// The last call that has been offered a descriptor.
    pinned: AtomicU64,
    /// Readable once [`Listener::pause`] has been called.
    pause: Option<OwnedFd>,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Whether the kernel's `release` is older than `major.minor`. One that cannot be parsed counts as older.
fn is_before(release: &str, major: u32, minor: u32) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0u32));
    (numbers.next(), numbers.next()) < (Some(major), Some(minor))
}

impl Listener {
    pub fn new(fd: OwnedFd, is_interruptible: bool) -> Result<Listener> {
        // SAFETY: this request takes its argument by value.
        match check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) }) {
            // Before Linux 6.6 the flag gives `EINVAL`. The listener works without it, more slowly.
            Ok(_) | Err(Errno::INVAL) => {
                let release = rustix::system::uname().release().to_string_lossy().into_owned();
                // Before Linux 6.11, a wait in `SECCOMP_IOCTL_NOTIF_RECV` goes on after the filter's last process is gone.
                let must_poll = is_before(&release, 6, 11);
                let needs_pin = !is_interruptible && is_before(&release, 6, 18);
                let decoy = needs_pin.then(|| rustix::event::eventfd(0, EventfdFlags::CLOEXEC)).transpose()?;
                Ok(Listener { must_poll, is_interruptible, decoy, ..Listener::plain(fd) })
            }
            Err(errno) => Err(errno),
        }
    }

    /// For the keeper. It assumes nothing of the kernel, and its methods do not allocate.
    pub fn plain(fd: OwnedFd) -> Listener {
        Listener { fd, must_poll: true, is_interruptible: true, decoy: None, pinned: AtomicU64::new(0), pause: None }
    }

    pub fn is_interruptible(&self) -> bool {
        self.is_interruptible
    }

    /// Makes [`Listener::pause`] work, at the price of one more system call for each that is received.
    pub fn allow_pause(&mut self) -> Result<()> {
        (self.pause, self.must_poll) = (Some(rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?), true);
        Ok(())
    }

    /// From now on no call is received, as if no process had the filter. The calls wait for another listener.
    pub fn pause(&self) -> Result<()> {
        rustix::io::write(self.pause.as_ref().ok_or(Errno::INVAL)?, &1u64.to_ne_bytes()).map(drop)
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

    /// Waits for a call. A pause shows as a hang-up.
    fn poll_for_call(&self, timeout: Option<Timespec>) -> Result<PollFlags> {
        let Some(pause) = &self.pause else { return self.poll(PollFlags::IN, timeout) };
        let mut fds = [PollFd::new(&self.fd, PollFlags::IN), PollFd::new(pause, PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        Ok(if fds[1].revents().is_empty() { fds[0].revents() } else { PollFlags::HUP })
    }

    /// Waits until no process has the filter. Returns false if `timeout` comes first.
    pub fn await_end(&self, timeout: Option<Timespec>) -> Result<bool> {
        loop {
            // A signal can also show as an error event.
            match self.poll(PollFlags::empty(), timeout)? {
                PollFlags::ERR => {}
                events => return Ok(events.contains(PollFlags::HUP)),
            }
        }
    }

    /// The next call, or `None` once no process has the filter.
    pub fn wait(&self) -> Result<Option<Notification>> {
        let mut must_poll = self.must_poll;
        loop {
            let events = if must_poll { self.poll_for_call(None)? } else { PollFlags::IN };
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
    pub fn try_receive(&self) -> Result<Option<Notification>> {
        if self.poll_for_call(Some(Timespec::default()))?.contains(PollFlags::IN) { self.receive() } else { Ok(None) }
    }

    /// Waits for a call for at most `patience`, which is under a second. Returns false once no process has the filter.
    pub fn await_call(&self, patience: std::time::Duration) -> Result<bool> {
        let timeout = Timespec { tv_sec: 0, tv_nsec: patience.subsec_nanos().into() };
        Ok(!self.poll_for_call(Some(timeout))?.contains(PollFlags::HUP))
    }

    /// `None` if a signal has taken the call back, or no process has the filter.
    fn receive(&self) -> Result<Option<Notification>> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut raw = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: the request takes a `seccomp_notif`.
        match unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut raw) } {
            Ok(_) => Ok(Some(Notification {
                id: raw.id,
                thread: raw.pid,
                is_foreign: raw.data.arch != crate::table::ARCH,
                number: raw.data.nr as u32,
                args: raw.data.args,
            })),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// Fails unless the caller still waits, so that what was read by its thread's number was its own.
    pub fn confirm(&self, call: &Notification) -> Result<()> {
        // SAFETY: the request takes a `u64`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.map(drop)
    }

    /// Copies `file` to the caller, and returns its number there. Close it before the reply. If a `number` is given,
    /// whatever has that number is closed.
    ///
    /// `SECCOMP_ADDFD_FLAG_SEND` would save a step. But if Ctrl-Z interrupts the supervisor's wait, the caller's
    /// `open` then returns 0; and the caller could run on while `file` is still open here, and get `ETXTBSY`.
    pub fn give(&self, call: &Notification, file: &OwnedFd, number: Option<i32>, closes_on_exec: bool) -> Result<i64> {
        let newfd_flags = if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
        let srcfd = file.as_raw_fd() as u32;
        let (flags, newfd) = number.map_or((0, 0), |number| (libc::SECCOMP_ADDFD_FLAG_SETFD as u32, number as u32));
        let mut raw = libc::seccomp_notif_addfd { id: call.id, flags, srcfd, newfd, newfd_flags };
        self.pinned.store(call.id, Ordering::Relaxed);
        // SAFETY: the request takes a `seccomp_notif_addfd`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut raw) }
    }

    /// Moves the caller into a wait that only death ends. It starts in one that a signal ends too, and changes over when
    /// something first wakes it. The offer of a descriptor under an impossible number does so, and gives it nothing.
    fn pin(&self, call: &Notification, decoy: &OwnedFd) -> Result<()> {
        if self.pinned.load(Ordering::Relaxed) == call.id {
            return Ok(());
        }
        match self.give(call, decoy, Some(i32::MAX), true) {
            Ok(_) | Err(Errno::BADF | Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Waits until the caller sleeps, or has taken its call back. A caller that is awake may be about to take it back.
    fn await_sleep(&self, call: &Notification) {
        let began = Instant::now();
        while !is_asleep(call.thread) && self.confirm(call).is_ok() && began.elapsed() < MAX_STEADYING {
            std::thread::yield_now();
        }
    }

    /// Returns whether the caller was still waiting.
    pub fn reply(&self, call: &Notification, reply: Reply) -> Result<bool> {
        match (reply, &self.decoy) {
            (Reply::Return(_), Some(decoy)) => self.pin(call, decoy)?,
            (Reply::Return(_), None) if self.is_interruptible => self.await_sleep(call),
            _ => {}
        }
        let (val, error, flags) = match reply {
            Reply::Sent => return Ok(true),
            Reply::Continue => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Reply::Return(value) => (value, 0, 0),
            Reply::Fail(errno) => (0, -errno.raw_os_error(), 0),
        };
        let mut raw = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: the request takes a `seccomp_notif_resp`.
        match unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut raw) } {
            Ok(_) => Ok(true),
            Err(Errno::NOENT) => Ok(false),
            Err(errno) => Err(errno),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_kernel_known_to_end_the_wait_is_not_polled() {
        let releases = ["5.19.17", "6.8.0-51-generic", "6.10.14", "unknown", "6.11-rc1", "6.12.9+deb13", "7.0.0"];
        assert_eq!(
            releases.map(|release| super::is_before(release, 6, 11)),
            [true, true, true, true, false, false, false]
        );
    }
}
