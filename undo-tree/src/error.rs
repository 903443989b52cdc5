use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. [`Error::kind`] sorts them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Says where another error happened.
    #[error("{path:?}{}: {cause}", to.as_ref().map(|to| format!(" to {to:?}")).unwrap_or_default())]
    #[non_exhaustive]
    At {
        /// The path, as the caller gave it.
        path: PathBuf,
        /// The second path of a rename or a link.
        to: Option<PathBuf>,
        /// The operation's place in its batch.
        index: Option<usize>,
        /// What happened.
        cause: Box<Error>,
    },
    /// The operating system refused, or would have.
    #[error(transparent)]
    Io(io::Error),
    /// The engine refused or failed.
    #[error(transparent)]
    Engine(#[from] undo_txn::Error),
    /// An argument makes no sense, for this reason.
    #[error("{0}")]
    Invalid(&'static str),
    /// The path does not stay beneath the root, for this reason.
    #[error("{0}")]
    OutsideRoot(&'static str),
    /// The path leads into the tree or the store of this other root.
    #[error(
        "that belongs to the root {0:?}, which has a store of its own; work in that root, or run `undo-bin detach` there"
    )]
    AnotherRoot(PathBuf),
    /// An `expect` found this instead.
    #[error("not as expected: {0}")]
    ExpectationFailed(&'static str),
    /// Another process, or another store of this one, has the root open.
    #[error("the store is in use")]
    Busy,
    /// The store cannot be opened safely, for this reason. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// The process may not reach the store, for this reason. Its `errno` is `EACCES`.
    #[error("{0}")]
    Denied(String),
    /// A command, which reads the directory directly, may have seen changes that have since been undone.
    #[error(
        "another transaction had changed it and was rolled back, so the command may have read what was undone; run it again"
    )]
    ReadUndone,
    /// A file is being read in parts, and the version that the first part came from is gone.
    #[error("it was changed or replaced while it was being read; read it again, or lock it first")]
    ChangedWhileRead,
    /// The transaction has removed or overwritten something, and its entry in history cannot be made, for this reason.
    #[error(
        "what it removes cannot be kept in history ({0}), so it is not committed; free some space, or do without history (--no-history)"
    )]
    NotKept(Box<Error>),
    /// Something that undo or a read needs was removed or moved by another program.
    #[error("{0} is missing: another program has moved or removed it")]
    Missing(String),
}

/// The kinds of [`Error`] that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system refused, or stored data cannot be used.
    Io,
    /// An argument makes no sense.
    Invalid,
    /// A path does not stay beneath the root.
    OutsideRoot,
    /// Another transaction held a lock for too long. Roll back and try again.
    LockTimeout,
    /// Two transactions were waiting for each other. Roll back and try again.
    Deadlock,
    /// An earlier call failed the transaction.
    TransactionFailed,
    /// No prepared transaction has that name.
    UnknownGid,
    /// A prepared transaction already has that name.
    DuplicateGid,
    /// There is no such savepoint.
    UnknownSavepoint,
    /// An `expect` found something else.
    ExpectationFailed,
    /// A stated limit was passed.
    Limit,
    /// Undo failed, and stays pending.
    RevertFailed,
    /// Only the next recovery can tell whether the transaction committed.
    OutcomeUnknown,
    /// The store is open elsewhere.
    Busy,
    /// The caller gave up, through `Transaction::cancel_when`.
    Cancelled,
    /// The change or the read rests on something that has changed since.
    Conflict,
}

impl Error {
    /// The kind of this error.
    pub fn kind(&self) -> ErrorKind {
        use undo_txn::Error as Engine;
        match self {
            Error::At { cause, .. } => cause.kind(),
            Error::Invalid(_) | Error::Engine(Engine::NotPending(_)) => ErrorKind::Invalid,
            Error::OutsideRoot(_) | Error::AnotherRoot(_) => ErrorKind::OutsideRoot,
            Error::ExpectationFailed(_) => ErrorKind::ExpectationFailed,
            Error::Busy => ErrorKind::Busy,
            Error::ReadUndone | Error::ChangedWhileRead => ErrorKind::Conflict,
            Error::Engine(Engine::Cancelled) => ErrorKind::Cancelled,
            Error::Engine(Engine::LockTimeout(_)) => ErrorKind::LockTimeout,
            Error::Engine(Engine::Deadlock(_)) => ErrorKind::Deadlock,
            Error::Engine(Engine::Failed(_) | Engine::Spent) => ErrorKind::TransactionFailed,
            Error::Engine(Engine::UnknownGid(_)) => ErrorKind::UnknownGid,
            Error::Engine(Engine::DuplicateGid(_)) => ErrorKind::DuplicateGid,
            Error::Engine(Engine::UnknownSavepoint(_)) => ErrorKind::UnknownSavepoint,
            Error::Engine(Engine::Limit { .. }) => ErrorKind::Limit,
            Error::Engine(Engine::RevertFailed { .. }) => ErrorKind::RevertFailed,
            Error::Engine(Engine::OutcomeUnknown(_)) => ErrorKind::OutcomeUnknown,
            _ => ErrorKind::Io,
        }
    }

    /// The `errno` behind this error, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Error::At { cause, .. } | Error::NotKept(cause) => cause.raw_os_error(),
            Error::Denied(_) => Some(Errno::ACCESS.raw_os_error()),
            Error::Io(cause) => cause.raw_os_error(),
            Error::Engine(cause) => cause.raw_os_error(),
            _ => None,
        }
    }

    /// Which operation of a batch failed, counting from 0.
    pub fn index(&self) -> Option<usize> {
        if let Error::At { index, .. } = self { *index } else { None }
    }

    /// The kind that this error has as an [`io::Error`].
    pub fn io_kind(&self) -> io::ErrorKind {
        match self {
            Error::At { cause, .. } | Error::NotKept(cause) => cause.io_kind(),
            Error::Io(cause) => cause.kind(),
            Error::Engine(cause) => cause.io_kind(),
            Error::Invalid(_) | Error::OutsideRoot(_) | Error::AnotherRoot(_) => io::ErrorKind::InvalidInput,
            Error::ExpectationFailed(_) => io::ErrorKind::InvalidData,
            Error::Busy | Error::ReadUndone | Error::ChangedWhileRead => io::ErrorKind::ResourceBusy,
            Error::Refused(_) | Error::Denied(_) => io::ErrorKind::PermissionDenied,
            Error::Missing(_) => io::ErrorKind::NotFound,
        }
    }

    /// Whether the operation was at fault, and not the disk, the log or another transaction.
    pub(crate) fn is_refusal(&self) -> bool {
        const ERRNOS: [Errno; 14] = [
            Errno::NOENT,
            Errno::EXIST,
            Errno::NOTDIR,
            Errno::ISDIR,
            Errno::NOTEMPTY,
            Errno::LOOP,
            Errno::NAMETOOLONG,
            Errno::ACCESS,
            Errno::PERM,
            Errno::INVAL,
            Errno::XDEV,
            Errno::BUSY,
            Errno::NODATA,
            Errno::NOTSUP,
        ];
        match self {
            Error::At { cause, .. } => cause.is_refusal(),
            Error::Invalid(_) | Error::OutsideRoot(_) | Error::AnotherRoot(_) => true,
            Error::Io(_) => ERRNOS.into_iter().any(|errno| self.is(errno)),
            _ => false,
        }
    }

    #[doc(hidden)]
    pub fn is(&self, errno: Errno) -> bool {
        self.raw_os_error() == Some(errno.raw_os_error())
    }

    /// Whether this error says that a file of the archive is not as it was written.
    pub fn is_damage(&self) -> bool {
        match self {
            Error::At { cause, .. } => cause.is_damage(),
            error => matches!(error, Error::Io(cause) if cause.kind() == io::ErrorKind::InvalidData),
        }
    }

    /// This error, with the path that it happened at.
    pub fn at(self, path: impl AsRef<Path>) -> Error {
        Error::At { path: path.as_ref().into(), to: None, index: None, cause: Box::new(self) }
    }
}

impl undo_state::ReadError for Error {
    fn errno(&self) -> Option<i32> {
        self.raw_os_error()
    }
}

/// An error of this type that has passed through an [`io::Error`] comes back as itself.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        error.downcast().unwrap_or_else(Error::Io)
    }
}

impl From<undo_home::Error> for Error {
    fn from(error: undo_home::Error) -> Error {
        use undo_home::Error as Home;
        match error {
            Home::At(path, cause) => Error::from(*cause).at(path),
            Home::Io(cause) => Error::Io(cause),
            Home::Engine(cause) => Error::Engine(cause),
            Home::AnotherRoot(root) => Error::AnotherRoot(root),
            Home::Busy => Error::Busy,
            Home::Refused(reason) => Error::Refused(reason),
            Home::Denied(reason) => Error::Denied(reason),
            Home::Missing(what) => Error::Missing(what),
        }
    }
}

/// An error that comes from a system call becomes that call's error, with its `errno`. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        error.raw_os_error().map_or_else(|| io::Error::new(error.io_kind(), error), io::Error::from_raw_os_error)
    }
}

pub fn errno<T>(errno: Errno) -> Result<T> {
    Err(Error::Io(errno.into()))
}

/// Turns one expected `errno` into `None`.
pub fn unless<T>(errno: Errno, result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.is(errno) => Ok(None),
        result => result.map(Some),
    }
}
