use std::io;

use crate::{MAX_ENTRY, Position};

/// The result of a call on the log.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on the log failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
    /// Something that had been flushed does not read back.
    #[error("the log is damaged at {0}")]
    Damaged(Position),
    /// A segment that the log needs is not there.
    #[error("log segment {} is missing", crate::segment::name(*.0))]
    Missing(u32),
    /// A later release wrote the log.
    #[error("the log has format version {0}, which is newer than this release reads")]
    Version(u32),
    /// An earlier write or flush failed, so nothing more can be made durable.
    #[error("the log is closed to writes since a flush failed: {0}")]
    Poisoned(String),
    /// An entry is larger than [`MAX_ENTRY`].
    #[error("an entry of {0} bytes is over the limit of {MAX_ENTRY}")]
    TooLarge(usize),
    /// Nothing has been appended at this position.
    #[error("the log has no entry at {0}")]
    NoEntry(Position),
}

impl Error {
    /// The `errno`, if it comes from a system call.
    pub fn raw_os_error(&self) -> Option<i32> {
        if let Error::Io { cause, .. } = self { cause.raw_os_error() } else { None }
    }

    /// The kind that this error has as an [`io::Error`].
    pub fn io_kind(&self) -> io::ErrorKind {
        match self {
            Error::Io { cause, .. } => cause.kind(),
            Error::Damaged(_) => io::ErrorKind::InvalidData,
            Error::Missing(_) | Error::NoEntry(_) => io::ErrorKind::NotFound,
            Error::Version(_) => io::ErrorKind::Unsupported,
            Error::Poisoned(_) => io::ErrorKind::Other,
            Error::TooLarge(_) => io::ErrorKind::InvalidInput,
        }
    }
}

/// An error from a system call becomes that call's error, with its `errno`. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        error.raw_os_error().map_or_else(|| io::Error::new(error.io_kind(), error), io::Error::from_raw_os_error)
    }
}

pub(crate) fn during(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, cause }
}
