//! Why a store cannot be found, opened or cleared away.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a store cannot be found, opened or cleared away.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another error, and the path that it happened to.
    #[error("{0:?}: {1}")]
    At(PathBuf, Box<Error>),
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The log cannot be read.
    #[error(transparent)]
    Engine(#[from] undo_txn::Error),
    /// The path leads into the tree or the store of this other root.
    #[error(
        "that belongs to the root {0:?}, which has a store of its own; work in that root, or run `undo-bin detach` there"
    )]
    AnotherRoot(PathBuf),
    /// Another process, or another store of this one, has the root open.
    #[error("the store is in use")]
    Busy,
    /// The store cannot be opened safely, for this reason. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// The process may not reach the store, for this reason. Its `errno` is `EACCES`.
    #[error("{0}")]
    Denied(String),
    /// Something that undo or a read needs was removed or moved by another program.
    #[error("{0} is missing: another program has moved or removed it")]
    Missing(String),
}

impl Error {
    /// The `errno`, if it comes from a system call.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Error::At(_, cause) => cause.raw_os_error(),
            Error::Io(cause) => cause.raw_os_error(),
            Error::Engine(cause) => cause.raw_os_error(),
            Error::Denied(_) => Some(Errno::ACCESS.raw_os_error()),
            _ => None,
        }
    }

    /// The kind that it has as an [`io::Error`].
    pub fn io_kind(&self) -> io::ErrorKind {
        match self {
            Error::At(_, cause) => cause.io_kind(),
            Error::Io(cause) => cause.kind(),
            Error::Engine(cause) => cause.io_kind(),
            Error::Busy => io::ErrorKind::ResourceBusy,
            Error::Missing(_) => io::ErrorKind::NotFound,
            Error::AnotherRoot(_) | Error::Refused(_) | Error::Denied(_) => io::ErrorKind::PermissionDenied,
        }
    }

    pub(crate) fn is(&self, errno: Errno) -> bool {
        self.raw_os_error() == Some(errno.raw_os_error())
    }

    pub(crate) fn at(self, path: impl AsRef<Path>) -> Error {
        Error::At(path.as_ref().into(), Box::new(self))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        error.raw_os_error().map_or_else(|| io::Error::new(error.io_kind(), error), io::Error::from_raw_os_error)
    }
}

/// `None` if `result` has failed with this `errno`.
pub(crate) fn unless<T>(errno: Errno, result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.is(errno) => Ok(None),
        result => result.map(Some),
    }
}
