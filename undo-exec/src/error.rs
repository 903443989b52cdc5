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
    #[error("the command was not run: it needs seccomp user notification (Linux 5.10 or later), which is refused: {0}")]
    Unprotected(io::Error),
    /// This process is part of another run, or was released by one, and the kernel allows only one supervisor.
    #[error("the command was not run: runs cannot be nested, and this process was started under another")]
    Nested,
    /// Something other than a run supervises this process's system calls, and the kernel allows only one supervisor.
    #[error(
        "the command was not run: another program already listens to this process's system calls through seccomp, and \
         Linux allows only one; under WSL, set networkingMode=nat in .wslconfig, and in a container, turn off its \
         system call interception"
    )]
    OtherListener,
    /// `.undoignore` cannot be read, or it or [`crate::Command::exclude`] has a bad pattern.
    #[error("the command was not run: {0}")]
    Exclusions(io::Error),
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

/// One that comes from a system call becomes that call's error, with its `errno`. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let (errno, kind) = match &error {
            Error::Exec { cause, .. }
            | Error::Unprotected(cause)
            | Error::Exclusions(cause)
            | Error::Transaction(cause)
            | Error::Supervisor(cause) => (cause.raw_os_error(), cause.kind()),
            Error::Nested | Error::OtherListener => (None, io::ErrorKind::ResourceBusy),
        };
        errno.map_or_else(|| io::Error::new(kind, error), io::Error::from_raw_os_error)
    }
}
