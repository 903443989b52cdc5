//! Shared locks on single bytes of a directory. The kernel frees one when the last copy of its descriptor closes.

use std::io;
use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

fn byte(offset: u64, kind: libc::c_int) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: offset as _, l_len: 1, l_pid: 0 }
}

/// Takes the lock that [`Node::has_byte_lock`](crate::Node::has_byte_lock) sees. It never waits.
pub fn lock_byte(dir: impl AsFd, offset: u64) -> io::Result<()> {
    Ok(fcntl(dir, FcntlArg::F_OFD_SETLK(&byte(offset, libc::F_RDLCK))).map(drop)?)
}

pub(super) fn is_held(dir: impl AsFd, offset: u64) -> io::Result<bool> {
    let mut probe = byte(offset, libc::F_WRLCK);
    fcntl(dir, FcntlArg::F_OFD_GETLK(&mut probe))?;
    Ok(libc::c_int::from(probe.l_type) != libc::F_UNLCK)
}
