//! Putting a process under a filter.

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::sock_filter;
use rustix::io::Errno;

use super::channel::{self, Message};
use super::check;

/// Installs `filter` in this process, and sends its listener over `socket`, or else the error. It does not allocate, so
/// a forked child may call it.
pub fn install(socket: BorrowedFd, filter: &[sock_filter]) -> rustix::io::Result<()> {
    let installed = match listen(filter, libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        // `WAIT_KILLABLE_RECV` needs Linux 5.19. Without it a signal can restart a call that the supervisor has already
        // made.
        Err(Errno::INVAL) => channel::send(socket, Message::Interruptible, None).and_then(|()| listen(filter, 0)),
        installed => installed,
    };
    let protected = Message::Protected(rustix::process::getpid().as_raw_pid());
    match installed {
        Ok(listener) => channel::send(socket, protected, Some(listener.as_fd())),
        Err(errno) => channel::send(socket, Message::Unprotected(errno.raw_os_error()), None).and(Err(errno)),
    }
}

fn listen(filter: &[sock_filter], flags: libc::c_ulong) -> rustix::io::Result<OwnedFd> {
    // Without SPEC_ALLOW some kernels slow the command down with mitigations meant for sandboxes.
    let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads `program` and the instructions that it points to, which outlive the call.
    let try_it = || check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) });
    let fd = match try_it() {
        // Only a privileged process may have a filter and still gain from setuid programs.
        Err(Errno::ACCESS) => rustix::thread::set_no_new_privs(true).and_then(|()| try_it()),
        installed => installed,
    }?;
    // SAFETY: the call has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
