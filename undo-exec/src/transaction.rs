use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use undo_fs::{ErrorKind, Op, Xid};

/// What a [`crate::Command`] needs of an open transaction, whether the store is in this process or in a daemon.
///
/// Pass an [`undo_fs::Transaction`]. The methods are not part of the stable interface, so do not implement it.
pub trait Transaction: Send {
    /// The store's root.
    #[doc(hidden)]
    fn root(&self) -> &Path;

    /// Its number.
    #[doc(hidden)]
    fn xid(&self) -> Xid;

    /// Applies one operation.
    ///
    /// An error with a [`raw_os_error`](io::Error::raw_os_error) is a refusal: the command gets that `errno`, and
    /// goes on. Any other error stops the command, and [`io::ErrorKind::Interrupted`] says that it was cancelled.
    #[doc(hidden)]
    fn attempt(&mut self, op: &Op) -> io::Result<()>;

    /// Records that the command may still be writing. Must fail if the transaction has.
    #[doc(hidden)]
    fn keep_alive(&mut self) -> io::Result<()>;

    /// The descriptor whose closing rolls the transaction back, if the store is in another process.
    ///
    /// It is kept open until the command's last process is gone, even if this process is killed. So is the lock of
    /// a store in this process, which need not be named here.
    #[doc(hidden)]
    fn connection(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Transaction for undo_fs::Transaction {
    fn root(&self) -> &Path {
        self.root()
    }

    fn xid(&self) -> Xid {
        self.xid()
    }

    fn attempt(&mut self, op: &Op) -> io::Result<()> {
        self.attempt(op).map_err(|error| match error.raw_os_error() {
            Some(errno) => io::Error::from_raw_os_error(errno),
            None if error.kind() == ErrorKind::Cancelled => io::Error::new(io::ErrorKind::Interrupted, error),
            None => io::Error::other(error),
        })
    }

    fn keep_alive(&mut self) -> io::Result<()> {
        self.keep_alive().map_err(io::Error::other)
    }
}
