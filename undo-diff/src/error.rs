//! Why a difference cannot be shown.

use std::io;

use undo_state::ReadError;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a difference cannot be shown.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A state cannot be read. It holds that state's own error, and the `errno` behind that.
    #[error("{0}")]
    State(Box<dyn std::error::Error + Send + Sync>, Option<i32>),
    /// The output cannot be written, or a path leads nowhere.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The state knows that the file was there, but not what these bytes were.
    #[error("these bytes were not kept")]
    NotKept,
}

impl Error {
    /// The error for a failed read of a state, or of its changes.
    pub fn of_state(cause: impl ReadError) -> Error {
        let errno = cause.errno();
        if cause.is_not_kept() { Error::NotKept } else { Error::State(Box::new(cause), errno) }
    }
}

/// One that comes from a system call becomes that call's error, with its `errno`. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        match error {
            Error::State(_, Some(errno)) => io::Error::from_raw_os_error(errno),
            Error::State(cause, None) => io::Error::other(cause),
            Error::Io(cause) => cause,
            Error::NotKept => io::Error::new(io::ErrorKind::NotFound, error),
        }
    }
}
