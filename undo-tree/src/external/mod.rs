//! Changes that another process makes inside a transaction. `undo-exec` runs a command on this.
//!
//! The process changes files with its own system calls, so the store must hear of each change *before* it is made,
//! and log what undo needs. Its supervisor tells the store, through the [`External`] handle of the transaction:
//!
//! | the process is about to | the supervisor sends |
//! |---|---|
//! | start | [`Request::LogAhead`], if it wants fewer flushes |
//! | rename, link or remove | [`Request::Apply`], and the store makes the change for it |
//! | remove or replace a file or link that it has made | [`Request::Discard`], which keeps link counts true |
//! | open a file that it may write | [`Request::Await`], and then lets it |
//! | change an object that exists | [`Request::Expose`], and then lets it |
//! | make something new | [`Request::Announce`], makes it, and sends [`Request::Adopt`] or [`Request::Retract`] |
//! | make or first write a file, as part of a build | [`Request::Built`], before it adopts or exposes the file |
//! | end, or has closed many files | [`Request::Vouch`] for those that no other program has written |
//! | first change something that is not undone | [`Request::KeepMtimes`] with `false`, and then lets it |
//!
//! A large file need not be saved whole: see [`Extent::Bytes`]. Undo leaves a file that the process has written as it
//! is if another program is using it, and rescues what it had saved. So close the process's descriptors first.
//!
//! All the while the supervisor calls [`External::heartbeat`], and holds a [`CommandLock`], so that no undo begins
//! under a process that may still write.
//!
//! `undo_fs::Transaction` has an example.

mod command_lock;
#[doc(hidden)]
pub mod contents;
mod discard;
mod plan;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use undo_state::Timestamp;
use undo_txn::Xid;

use crate::{Error, ErrorKind, Op};
pub use command_lock::CommandLock;
pub use undo_disk::{Identity, has_writer};
pub use undo_format::attributes::Extent;
pub use undo_format::key::passing_name;

/// An open transaction, as the supervisor of another process sees it. The store may be in this process, as with
/// `undo_fs::Transaction`, or in a daemon.
pub trait External: Send {
    /// The store's root.
    fn root(&self) -> &Path;

    /// The transaction's number.
    fn xid(&self) -> Xid;

    /// Has the store do one thing. Paths may be of any depth and length.
    fn request(&mut self, request: &Request) -> Result<(), Failure>;

    /// Does some of the work that exposing `range` of a file takes, and returns within milliseconds unless it needs a
    /// lock. Returns the offset up to which that work is done. Ask again from there: meanwhile a thread goes on
    /// copying.
    ///
    /// It allows no change. That still takes [`Request::Expose`], which is then quick.
    fn save_ahead(&mut self, file: &Subject, range: Range<u64>) -> Result<u64, Failure> {
        let _ = file;
        Ok(range.end)
    }

    /// Logs that the process may still be writing, so that undo does not take its writes for another program's. Call it
    /// a few times a second, and before the first request. It fails if the transaction has failed.
    fn heartbeat(&mut self) -> io::Result<()>;

    /// The descriptor that keeps others from ending the transaction: the connection to the daemon, or the store's lock.
    /// Keep a copy of it open for as long as the process may write.
    fn connection(&self) -> Option<BorrowedFd<'_>>;
}

/// What a supervisor asks of the store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request {
    /// Apply this operation.
    Apply(Op),
    /// Like [`Request::Apply`], for an unlink or a rename that takes a name from this file. The process has made the
    /// file, or has given it that link, so the link is deleted and not stashed, if undo can do without it.
    ///
    /// Hold a new file open until the clock has passed its birth time. The next one could otherwise get its identity.
    Discard(Op, Identity),
    /// The caller has just seen that a name is free, and is about to make something empty there.
    ///
    /// In a directory that the process has made, one announcement with no `target` also stands for the next such names
    /// there, until a heartbeat or a change of any other kind.
    Announce {
        /// The name.
        name: Name,
        /// Where the new object will point, if it is to be a symlink.
        target: Option<PathBuf>,
    },
    /// Unlinks this path and announces it, for a process that is likely to make a file there next. Adopt or retract the
    /// name before any other change, and before a heartbeat.
    Vacate(PathBuf),
    /// The caller has made what it announced. The process may now change that in any way.
    Adopt {
        /// The name that was announced.
        name: Name,
        /// The object that the name holds now.
        made: Identity,
        /// Whether the object is a directory.
        is_dir: bool,
    },
    /// The caller has not made what it announced.
    Retract(Name),
    /// Wait until no other transaction has a change to this file that may still be undone. Once the process has the
    /// file open for writing, undo would leave that change in place. The request takes no lock.
    Await(Subject),
    /// Save this much of an object. The process may then change that much directly, until the transaction ends.
    Expose(Subject, Extent),
    /// Another program may have written to this file since some of its [`Extent::Bytes`] were exposed. Old bytes would
    /// not fit in with that program's, so undo is to leave the file as it is.
    Share(Identity),
    /// Another program has had this file open for writing. If it is made or exposed already, undo rescues a copy.
    Contest(Identity),
    /// Up to this time no other program has written to these files, but for those that were
    /// [contested](Request::Contest), and the process has closed them. Without this, a rollback keeps their bytes for a
    /// day whatever space that takes.
    Vouch(Vec<Identity>, Timestamp),
    /// The process is about to write or date a file again that was [vouched for](Request::Vouch), and has this mtime
    /// now.
    Resume(Identity, Timestamp),
    /// Whether a rollback gives all files their old mtimes, as it does by default. If not, a file of up to 4 MiB whose
    /// bytes it changes gets the present time. Send `false` before the process changes something that is not undone,
    /// such as the output of a build, which would otherwise look newer than its restored source.
    KeepMtimes(bool),
    /// A build makes or writes this file. Neither it nor a file that it replaces gets the present time, from a rollback
    /// or from history, since an old output would then look up to date.
    Built(Identity),
    /// The store may log ahead, so that few changes wait for the disk. After a power cut it then takes back what has just
    /// changed near the process's work, but for the paths that these lines exclude. They have the syntax of `.gitignore`.
    ///
    /// A supervisor that sends this must send [`Request::Flush`] where that is due.
    LogAhead {
        /// The paths whose changes the supervisor lets through.
        excluded: Vec<Vec<u8>>,
    },
    /// Make the records so far durable. It is due after announcing a name that is to get an object which exists already,
    /// such as an `O_TMPFILE`.
    Flush,
}

/// A name in a directory that the caller has open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    /// The name's path from the root.
    pub path: PathBuf,
    /// The directory's inode number. If the path now leads to another, the request is refused with `ESTALE`.
    pub parent: u64,
}

/// An object that exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The one at this path from the root.
    Path(PathBuf),
    /// One that the transaction has removed, and that the process still has open.
    Removed(Identity),
}

/// Why a request was not met.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A system call would have failed with this `errno`. The process can be told so, and go on.
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Refused(i32),
    /// Another transaction has held a lock for too long. The process can go on, though without this change. Later
    /// requests do not wait for a lock at all.
    #[error(transparent)]
    TimedOut(io::Error),
    /// The process must be stopped. The kind is [`io::ErrorKind::Interrupted`] if the request was cancelled.
    #[error(transparent)]
    Fatal(io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        match error.raw_os_error() {
            Some(errno) => Failure::Refused(errno),
            None if error.kind() == ErrorKind::Cancelled => {
                Failure::Fatal(io::Error::new(io::ErrorKind::Interrupted, error))
            }
            None if error.kind() == ErrorKind::LockTimeout => Failure::TimedOut(io::Error::other(error)),
            None => Failure::Fatal(io::Error::other(error)),
        }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> io::Error {
        match failure {
            Failure::Refused(errno) => io::Error::from_raw_os_error(errno),
            Failure::TimedOut(error) | Failure::Fatal(error) => error,
        }
    }
}
