use std::fmt::Display;
use std::io;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::reply::Conflict;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error as the protocol carries it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// Its kind.
    pub kind: ErrorKind,
    /// Names the path and the cause.
    pub message: String,
    /// The `errno` behind it, if there is one.
    pub errno: Option<i32>,
    /// Which of `ops` failed, counting from 0.
    pub index: Option<usize>,
    /// The paths that stopped an `undo` or a `redo`.
    pub conflicts: Vec<Conflict>,
    pub(crate) code: i32,
}

/// The kinds of [`Error`]. Most are those of [`undo_fs::ErrorKind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "undo-fs explains them")]
pub enum ErrorKind {
    Invalid,
    OutsideRoot,
    LockTimeout,
    Deadlock,
    /// The method needs an open transaction.
    NoTransaction,
    TransactionFailed,
    UnknownGid,
    DuplicateGid,
    UnknownSavepoint,
    ExpectationFailed,
    Limit,
    RevertFailed,
    /// The outcome of a decision is unknown, as when the connection broke while it was under way.
    OutcomeUnknown,
    Cancelled = 14,
    /// A conflicting change, as when `undo` or `redo` finds paths that have changed since: see [`Error::conflicts`].
    Conflict = 15,
    /// No entry of history has that number.
    UnknownEntry = 16,
    /// An entry of history is not as it was written.
    DamagedEntry = 17,
    /// There is nothing to undo, or to redo.
    NothingToDo = 18,
    /// History does not have those bytes.
    NotKept = 19,
    /// An I/O error, or any kind that a later release adds.
    #[serde(other)]
    Io = 13,
}

pub(crate) const PARSE_ERROR: i32 = -32700;
pub(crate) const INVALID_REQUEST: i32 = -32600;
pub(crate) const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const SERVER_ERROR: i32 = -32000;
/// The limit on a message's length, since a message may quote what the client sent.
const MAX_MESSAGE: usize = 16 << 10;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Error {
        let (mut message, code) =
            (message.to_string(), if kind == ErrorKind::Invalid { INVALID_PARAMS } else { SERVER_ERROR });
        if message.len() > MAX_MESSAGE {
            let cut = message.floor_char_boundary(MAX_MESSAGE / 2)
                ..message.floor_char_boundary(message.len() - MAX_MESSAGE / 2);
            message.replace_range(cut, "…");
        }
        Error { kind, message, errno: None, index: None, conflicts: Vec::new(), code }
    }

    /// The error for JSON that does not parse. It drops serde_json's position, which counts from the start of a part.
    pub(crate) fn unparsed(error: &serde_json::Error) -> Error {
        let (text, position) = (error.to_string(), format!(" at line {} column {}", error.line(), error.column()));
        let text = match text.strip_suffix(&position).unwrap_or(&text) {
            "invalid unicode code point" => "the text is not UTF-8; save it as UTF-8, or give the bytes as base64",
            text => text,
        };
        Error::new(if error.is_io() { ErrorKind::Io } else { ErrorKind::Invalid }, text)
    }

    pub(crate) fn within(self, context: impl Display) -> Error {
        Error { message: format!("{context}: {}", self.message), ..self }
    }
}

impl From<undo_fs::Error> for Error {
    fn from(error: undo_fs::Error) -> Self {
        use undo_fs::ErrorKind as Fs;
        let kind = match error.kind() {
            Fs::Invalid => ErrorKind::Invalid,
            Fs::OutsideRoot => ErrorKind::OutsideRoot,
            Fs::LockTimeout => ErrorKind::LockTimeout,
            Fs::Deadlock => ErrorKind::Deadlock,
            Fs::TransactionFailed => ErrorKind::TransactionFailed,
            Fs::UnknownGid => ErrorKind::UnknownGid,
            Fs::DuplicateGid => ErrorKind::DuplicateGid,
            Fs::UnknownSavepoint => ErrorKind::UnknownSavepoint,
            Fs::ExpectationFailed => ErrorKind::ExpectationFailed,
            Fs::Conflict => ErrorKind::Conflict,
            Fs::Limit => ErrorKind::Limit,
            Fs::RevertFailed => ErrorKind::RevertFailed,
            Fs::Cancelled => ErrorKind::Cancelled,
            Fs::OutcomeUnknown => ErrorKind::OutcomeUnknown,
            _ => ErrorKind::Io,
        };
        Error { errno: error.raw_os_error(), index: error.index(), ..Error::new(kind, &error) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Error { errno: error.raw_os_error(), ..Error::new(ErrorKind::Io, &error) }
    }
}

/// An error that has an `errno` becomes that system call's error. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        use ErrorKind as Own;
        let kind = match error.kind {
            Own::Invalid | Own::OutsideRoot | Own::NoTransaction | Own::TransactionFailed => {
                io::ErrorKind::InvalidInput
            }
            Own::LockTimeout => io::ErrorKind::TimedOut,
            Own::Deadlock => io::ErrorKind::Deadlock,
            Own::UnknownGid | Own::UnknownSavepoint | Own::UnknownEntry | Own::NothingToDo | Own::NotKept => {
                io::ErrorKind::NotFound
            }
            Own::DuplicateGid => io::ErrorKind::AlreadyExists,
            Own::ExpectationFailed | Own::DamagedEntry => io::ErrorKind::InvalidData,
            Own::Limit => io::ErrorKind::QuotaExceeded,
            Own::Cancelled => io::ErrorKind::ConnectionAborted,
            Own::Conflict => io::ErrorKind::ResourceBusy,
            Own::RevertFailed | Own::OutcomeUnknown | Own::Io => io::ErrorKind::Other,
        };
        error.errno.map_or_else(|| io::Error::new(kind, error), io::Error::from_raw_os_error)
    }
}

impl undo_state::ReadError for Error {
    fn errno(&self) -> Option<i32> {
        self.errno
    }

    fn is_not_kept(&self) -> bool {
        self.kind == ErrorKind::NotKept
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WireError {
    code: i32,
    message: String,
    data: Details,
}

#[derive(Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    errno: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    conflicts: Vec<Conflict>,
}

fn errno_name(errno: i32) -> String {
    format!("{:?}", Errno::from_raw(errno))
}

impl From<Error> for WireError {
    fn from(Error { kind, message, errno, index, conflicts, code }: Error) -> Self {
        WireError { code, message, data: Details { kind, errno: errno.map(errno_name), index, conflicts } }
    }
}

impl From<WireError> for Error {
    fn from(WireError { code, message, data: Details { kind, errno, index, conflicts } }: WireError) -> Self {
        Error {
            kind,
            message,
            errno: errno.and_then(|name| (1..256).find(|&errno| errno_name(errno) == name)),
            index,
            conflicts,
            code,
        }
    }
}

/// Serialises as the protocol's error object.
impl Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        WireError::from(self.clone()).serialize(serializer)
    }
}
