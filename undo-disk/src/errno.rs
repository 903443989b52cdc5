//! Errors by their number.

use std::io;

use rustix::io::Errno;

/// Fails as a system call would.
pub fn errno<T>(errno: Errno) -> io::Result<T> {
    Err(errno.into())
}

/// `None` if `result` has failed with this `errno`.
pub fn unless<T>(errno: Errno, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if Errno::from_io_error(&error) == Some(errno) => Ok(None),
        result => result.map(Some),
    }
}
