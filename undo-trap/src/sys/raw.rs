//! Calls that `rustix` does not have, or has only as `unsafe`.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::process::Resource;
use rustix::{mm, thread};

use super::check;

/// Fills `buffer` from the memory of another process's `thread`.
pub fn read_memory(thread: u32, address: u64, buffer: &mut [u8]) -> Result<()> {
    // AArch64 ignores a pointer's top byte, and allocators keep tags there.
    let address = if cfg!(target_arch = "aarch64") { address & (u64::MAX >> 8) } else { address };
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`, and checks the remote range itself.
    let len = check(unsafe { libc::process_vm_readv(thread as i32, &local, 1, &remote, 1, 0) } as i64)?;
    if len as usize == buffer.len() { Ok(()) } else { Err(Errno::FAULT) }
}

/// The soft limit that another process's `thread` has for a resource.
pub fn limit_of(thread: u32, resource: Resource) -> Result<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: with no new limit, the call only fills `limit`.
    check(unsafe { libc::prlimit(thread as i32, resource as _, std::ptr::null(), &mut limit) }).map(|_| limit.rlim_cur)
}

/// Sets the user and the group that this thread, and no other, has for access to files.
pub fn set_fs_ids(uid: u32, gid: u32) -> Result<()> {
    // SAFETY: these take plain numbers. They report no error, but a second call returns what the first achieved.
    let achieved = unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        (libc::setfsuid(uid) as u32, libc::setfsgid(gid) as u32)
    };
    if achieved == (uid, gid) { Ok(()) } else { Err(Errno::PERM) }
}

/// Runs `work` on a thread whose working directory and umask are its own. `None` if no such thread can be had.
pub fn with_own_directory<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    // SAFETY: the descriptor table stays shared, so every descriptor keeps its meaning on this thread.
    let unshared = || unsafe { thread::unshare_unsafe(thread::UnshareFlags::FS) }.ok().map(|()| work());
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, unshared).ok()?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Runs `look` while `file` is mapped, and gives it the mapping's address.
pub fn while_mapped<T>(file: &OwnedFd, look: impl FnOnce(usize) -> T) -> Result<T> {
    // SAFETY: the kernel chooses a free address, and nothing can be read or written there.
    let address = unsafe { mm::mmap(std::ptr::null_mut(), 1, mm::ProtFlags::empty(), mm::MapFlags::PRIVATE, file, 0) }?;
    let seen = look(address.addr());
    // SAFETY: it is the mapping above, to which nothing refers.
    unsafe { mm::munmap(address, 1) }.map(|()| seen)
}

/// Stops this process until it is continued: with `signal` if that would stop it, else with SIGSTOP.
pub fn stop_self(signal: i32) -> Result<()> {
    // SAFETY: zeroes are a valid `sigaction`, the call only fills it, and `raise` runs no handler for these signals.
    unsafe {
        let mut action = std::mem::zeroed::<libc::sigaction>();
        check(libc::sigaction(signal, std::ptr::null(), &mut action))?;
        check(libc::raise(if action.sa_sigaction == libc::SIG_DFL { signal } else { libc::SIGSTOP })).map(drop)
    }
}

/// Makes a Landlock ruleset from the bytes of a `struct landlock_ruleset_attr`.
pub fn create_ruleset(attributes: &[u8]) -> Result<OwnedFd> {
    // SAFETY: the kernel only reads within `attributes`.
    let fd =
        check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, attributes.as_ptr(), attributes.len(), 0) })?;
    // SAFETY: the call has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Takes a shared lock on one byte. It belongs to the open file, and not to a process.
pub fn share_lock_at(file: &OwnedFd, offset: i64) -> Result<()> {
    let lock =
        libc::flock { l_type: libc::F_RDLCK as _, l_whence: libc::SEEK_SET as _, l_start: offset, l_len: 1, l_pid: 0 };
    // SAFETY: the request takes a `flock`, and only reads it.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &lock) }).map(drop)
}

/// Closes every descriptor except `held` and `also`. A pipe that stayed open here would keep its reader waiting.
///
/// # Safety
///
/// `held` must be sorted, and the process must never return to the code that owns the other descriptors.
pub unsafe fn close_all_but(held: &[RawFd], also: RawFd) -> Result<()> {
    let (below, above) = held.split_at(held.partition_point(|&fd| fd < also));
    let mut first = 0;
    for &kept in below.iter().chain([&also]).chain(above).chain([&RawFd::MAX]) {
        if first < kept {
            // SAFETY: the caller vouches that nothing uses these descriptors again.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = kept.saturating_add(1);
    }
    Ok(())
}
