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

pub(crate) fn during(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, cause }
}
