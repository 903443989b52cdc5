//! Calls that `rustix` does not have.

use rustix::io::{Errno, Result};

use super::check;

/// Fills `buffer` from the memory of another process's `thread`.
pub(crate) fn read_memory(thread: u32, address: u64, buffer: &mut [u8]) -> Result<()> {
    // AArch64 ignores a pointer's top byte, and allocators keep tags there.
    let address = if cfg!(target_arch = "aarch64") { address & (u64::MAX >> 8) } else { address };
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`, and checks the remote range itself.
    let len = check(unsafe { libc::process_vm_readv(thread as i32, &local, 1, &remote, 1, 0) } as i64)?;
    if len as usize == buffer.len() { Ok(()) } else { Err(Errno::FAULT) }
}

/// Sets the user and the group that this thread, and no other, has for access to files.
pub(crate) fn set_fs_ids(uid: u32, gid: u32) -> Result<()> {
    // SAFETY: these take plain numbers. They report no error, but a second call returns what the first achieved.
    let achieved = unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        (libc::setfsuid(uid) as u32, libc::setfsgid(gid) as u32)
    };
    if achieved == (uid, gid) { Ok(()) } else { Err(Errno::PERM) }
}
