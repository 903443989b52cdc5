use std::io;
use std::path::PathBuf;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why there is no mount.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `/dev/fuse` cannot be opened, for this reason.
    #[error("the mount needs FUSE, and /dev/fuse cannot be opened: {0}")]
    NoFuse(io::Error),
    /// The directory is no place for the mount.
    #[error("cannot mount at {dir:?}: {reason}")]
    #[non_exhaustive]
    Refused {
        /// The directory.
        dir: PathBuf,
        /// Why the directory is unfit.
        reason: &'static str,
    },
    /// The operating system or `fusermount3` refused.
    #[error("cannot mount at {dir:?}: {}", cause.to_string().trim_end())]
    #[non_exhaustive]
    Failed {
        /// The directory.
        dir: PathBuf,
        /// The error from the operating system or `fusermount3`.
        cause: io::Error,
    },
}

/// An error from a system call becomes that call's error, with its `errno`. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let (errno, kind) = match &error {
            Error::NoFuse(cause) | Error::Failed { cause, .. } => (cause.raw_os_error(), cause.kind()),
            Error::Refused { .. } => (None, io::ErrorKind::InvalidInput),
        };
        errno.map_or_else(|| io::Error::new(kind, error), io::Error::from_raw_os_error)
    }
}
