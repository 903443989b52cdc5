use std::io;

use undo_record::Xid;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the engine refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The log failed.
    #[error(transparent)]
    Log(#[from] undo_wal::Error),
    /// A record is too large to log, or does not decode.
    #[error(transparent)]
    Record(#[from] undo_record::Error),
    /// The operating system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One of the engine's files does not read back. Holds which, and where.
    #[error("{0} is damaged")]
    Damaged(String),
    /// A later release wrote one of the engine's files.
    #[error("{file} has format version {version}, which is newer than this release reads")]
    Version {
        /// Which file.
        file: String,
        /// Its version.
        version: u32,
    },
    /// This transaction held a lock for longer than the caller would wait.
    #[error("timed out waiting for transaction {0}")]
    LockTimeout(Xid),
    /// This transaction is itself waiting for the caller.
    #[error("deadlock with transaction {0}")]
    Deadlock(Xid),
    /// The caller gave up, through [`crate::Transaction::cancel_when`].
    #[error("it was cancelled")]
    Cancelled,
    /// An earlier call failed, with this message.
    #[error("the transaction has failed and must be rolled back: {0}")]
    Failed(String),
    /// The handle's transaction has been handed to the log, and is decided by its name or by recovery.
    #[error("the transaction is prepared, or its outcome is unknown, so this handle can no longer change it")]
    Spent,
    /// No prepared transaction has this name.
    #[error("no transaction is prepared as {0:?}")]
    UnknownGid(String),
    /// A prepared transaction already has this name.
    #[error("a transaction is already prepared as {0:?}")]
    DuplicateGid(String),
    /// The transaction has no savepoint of this name.
    #[error("there is no savepoint {0:?}")]
    UnknownSavepoint(String),
    /// Only a transaction whose revert or purge is failing can be abandoned.
    #[error("transaction {0} is not waiting to be reverted or cleaned up")]
    NotPending(Xid),
    /// A stated limit was passed.
    #[error("{what} is over the limit of {limit}")]
    Limit {
        /// What was limited.
        what: &'static str,
        /// The limit.
        limit: u64,
    },
    /// Undo or purge failed. It stays pending and is retried; reads are right meanwhile.
    #[error("transaction {xid} cannot be finished: {cause}")]
    RevertFailed {
        /// The transaction whose undo or purge failed.
        xid: Xid,
        /// The message of the failure.
        cause: String,
    },
    /// The log failed while it held the decision. The next recovery decides it one way or the other.
    #[error("the outcome is unknown until recovery: {0}")]
    OutcomeUnknown(undo_wal::Error),
    /// Passes through a closure given to [`crate::Transaction::plan`] or [`crate::Engine::read`], which then runs
    /// the closure again. No caller receives it.
    #[error("the step must start again")]
    Again,
}

impl Error {
    /// The `errno`, if it comes from a system call.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Error::Io(cause) => cause.raw_os_error(),
            Error::Log(cause) => cause.raw_os_error(),
            _ => None,
        }
    }

    /// The kind that this error has as an [`io::Error`].
    pub fn io_kind(&self) -> io::ErrorKind {
        match self {
            Error::Log(cause) => cause.io_kind(),
            Error::Io(cause) => cause.kind(),
            Error::Record(_) | Error::Damaged(_) => io::ErrorKind::InvalidData,
            Error::Version { .. } => io::ErrorKind::Unsupported,
            Error::LockTimeout(_) => io::ErrorKind::TimedOut,
            Error::Deadlock(_) => io::ErrorKind::Deadlock,
            // Not `Interrupted`, which `std::io` retries.
            Error::Cancelled => io::ErrorKind::ConnectionAborted,
            Error::UnknownGid(_) | Error::UnknownSavepoint(_) | Error::NotPending(_) => io::ErrorKind::NotFound,
            Error::DuplicateGid(_) => io::ErrorKind::AlreadyExists,
            Error::Limit { .. } => io::ErrorKind::QuotaExceeded,
            Error::Failed(_) | Error::Spent => io::ErrorKind::InvalidInput,
            Error::RevertFailed { .. } | Error::OutcomeUnknown(_) | Error::Again => io::ErrorKind::Other,
        }
    }
}

/// An error from a system call becomes that call's error, with its `errno`. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        error.raw_os_error().map_or_else(|| io::Error::new(error.io_kind(), error), io::Error::from_raw_os_error)
    }
}
