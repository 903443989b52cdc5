use std::ffi::OsString;
use std::io;

/// Why a command was not run, or was stopped. The transaction must then be rolled back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program could not be executed.
    #[error("{program:?}: {cause}")]
    #[non_exhaustive]
    Exec {
        /// The program, as the caller gave it.
        program: OsString,
        /// What `exec` said.
        cause: io::Error,
    },
    /// The filter could not be installed, so the command was not started.
    #[error("the command was not run: it needs seccomp user notification (Linux 5.19 or later), which is refused: {0}")]
    Unprotected(io::Error),
    /// This process already has a supervisor, and the kernel allows only one.
    #[error("the command was not run: runs cannot be nested, in each other or in another seccomp supervisor")]
    Nested,
    /// The transaction failed while the command ran.
    #[error("the command was stopped: {0}")]
    Transaction(io::Error),
    /// The supervisor itself failed.
    #[error("cannot supervise the command: {0}")]
    Supervisor(io::Error),
}

impl Error {
    pub(crate) fn supervisor(cause: impl Into<io::Error>) -> Error {
        Error::Supervisor(cause.into())
    }
}
