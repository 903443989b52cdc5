//! The lock that keeps undo away from files which a command may still be writing.
//!
//! A command writes through descriptors of its own, and these outlive the process that has the store open. So the
//! process that outlives the command holds a lock on one byte of the stash's directory: the byte whose offset is the
//! transaction's number. The kernel frees it when the last copy of the descriptor closes, however that happens.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use undo_txn::Xid;

/// While any copy of its descriptor is open, no process begins to revert the transaction.
#[derive(Debug)]
pub struct CommandLock(File);

fn byte(xid: u64, kind: libc::c_int) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: xid as _, l_len: 1, l_pid: 0 }
}

impl CommandLock {
    /// Takes the lock of transaction `xid` in the store of `root`. It never waits.
    pub fn hold(root: &Path, xid: Xid) -> io::Result<CommandLock> {
        let stash = File::open(crate::store_dir(root)?.join("stash"))?;
        fcntl(&stash, FcntlArg::F_OFD_SETLK(&byte(xid.get(), libc::F_RDLCK)))?;
        Ok(CommandLock(stash))
    }
}

impl AsFd for CommandLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn is_held(stash: impl AsFd, xid: u64) -> io::Result<bool> {
    let mut probe = byte(xid, libc::F_WRLCK);
    fcntl(stash, FcntlArg::F_OFD_GETLK(&mut probe))?;
    Ok(libc::c_int::from(probe.l_type) != libc::F_UNLCK)
}
