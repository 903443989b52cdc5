//! Installing the seccomp filter of `run`, for a supervisor that does less.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`, as `run` sets it.
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// Puts this thread, and what it starts, under `filter`. Returns the listener.
pub(super) fn install(filter: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel only reads the program, and the descriptor that it returns is new.
    unsafe {
        match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) as i32 {
            -1 => Err(io::Error::last_os_error()),
            // Before Linux 6.6 the request fails, and `run` does without it too.
            fd => Ok((libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP), OwnedFd::from_raw_fd(fd)).1),
        }
    }
}
