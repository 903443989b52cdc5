//! The lock that keeps undo away from files which a command may still be writing.
//!
//! A command writes through descriptors of its own, and these outlive the process that has the store open. So the
//! process that outlives the command holds a lock on one byte of the stash's directory: the byte whose offset is the
//! transaction's number. The kernel frees it when the last copy of the descriptor closes, however that happens.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use undo_txn::Xid;

/// While any copy of its descriptor is open, no process begins to revert the transaction.
#[derive(Debug)]
pub struct CommandLock(File);

impl CommandLock {
    /// Takes the lock of transaction `xid` in the store of `root`. It never waits.
    pub fn hold(root: &Path, xid: Xid) -> io::Result<CommandLock> {
        let stash = File::open(undo_home::store_dir(root)?.join("stash"))?;
        undo_disk::lock_byte(&stash, xid.get())?;
        Ok(CommandLock(stash))
    }
}

impl AsFd for CommandLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
