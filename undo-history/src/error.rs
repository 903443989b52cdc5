use std::path::{Path, PathBuf};
use std::{fmt, io};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The most conflicts that an error's message names.
const MAX_NAMED: usize = 5;

/// Why a call was refused or failed. The tree and the entries are as they were, unless the store says that the
/// outcome is unknown.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The store refused or failed.
    #[error(transparent)]
    Store(#[from] undo_fs::Error),
    /// No entry has this number. It may have expired.
    #[error("there is no entry @{0}; it may have expired")]
    UnknownEntry(u64),
    /// An undo of all since some entry would miss the changes of this one. [`crate::Request::force`] undoes the rest.
    #[error("entry @{0} has been forgotten, so its changes would stay; --force undoes the rest")]
    Gap(u64),
    /// A diff of several entries would miss the changes of this one.
    #[error("entry @{0} has been forgotten, so a diff across it would miss its changes")]
    GapInDiff(u64),
    /// A power cut may have kept a recording's last changes out of this entry. [`crate::Request::force`] undoes the rest.
    #[error("entry @{0} is incomplete, since the power failed while it was recorded; --force undoes what it has")]
    Incomplete(u64),
    /// An entry is not as it was written. No other is harmed.
    #[error("entry @{id} is damaged: {cause}")]
    #[non_exhaustive]
    Damaged {
        /// Its number.
        id: u64,
        /// What is wrong with it.
        cause: String,
    },
    /// These paths have changed since. [`crate::Request::force`] goes on all the same.
    #[error("{}", describe(.0))]
    Conflicts(Vec<Conflict>),
    /// There is nothing to take back, for this reason.
    #[error("{0}")]
    NothingToDo(String),
    /// The bytes that this path had are not in history.
    #[error("{0:?}: its bytes of that time were not kept")]
    NotKept(PathBuf),
}

/// A path that is not as an entry left it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// The path.
    pub path: PathBuf,
    /// What is wrong there.
    pub problem: Problem,
    /// Whether [`crate::Request::merge`] would solve it.
    pub is_mergeable: bool,
}

/// The kinds of [`Conflict`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// Its bytes, type, mode, owner or xattrs have changed.
    Changed,
    /// It is gone.
    Missing,
    /// It is in the way of what must come back, or lies in a directory that must go.
    New,
    /// What it should become was not kept, or only in part. Even a forced undo leaves it as it is.
    NotRestorable,
    /// Another program has it open for writing.
    InUse,
    /// It is a database's journal, and holds changes to a later version than the one that would come back.
    Journal,
    /// It would point to git objects that are gone. Even a forced undo changes nothing then.
    ObjectsGone,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Problem::Changed => "has changed since",
            Problem::Missing => "has been removed since",
            Problem::New => "has been added since",
            Problem::NotRestorable => "cannot be restored from what was kept",
            Problem::InUse => "is in use by another program",
            Problem::Journal => "is a journal that has been written since, and would corrupt the older database",
            Problem::ObjectsGone => "would point to git objects that have been deleted since",
        })
    }
}

fn describe(conflicts: &[Conflict]) -> String {
    let named = conflicts.iter().take(MAX_NAMED).map(|Conflict { path, problem, .. }| format!("{path:?} {problem}"));
    let rest = (conflicts.len() > MAX_NAMED).then(|| format!("and {} more", conflicts.len() - MAX_NAMED));
    format!("nothing was changed: {}", named.chain(rest).collect::<Vec<_>>().join(", "))
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        Error::Store(error.into())
    }
}

/// An error from a system call becomes that call's error, with its `errno`. Any other keeps its text.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let kind = match error {
            Error::Store(cause) => return cause.into(),
            Error::UnknownEntry(_)
            | Error::Gap(_)
            | Error::GapInDiff(_)
            | Error::NothingToDo(_)
            | Error::NotKept(_) => io::ErrorKind::NotFound,
            Error::Damaged { .. } | Error::Incomplete(_) => io::ErrorKind::InvalidData,
            Error::Conflicts(_) => io::ErrorKind::ResourceBusy,
        };
        io::Error::new(kind, error)
    }
}

impl undo_state::ReadError for Error {
    fn errno(&self) -> Option<i32> {
        if let Error::Store(cause) = self { cause.raw_os_error() } else { None }
    }

    fn is_not_kept(&self) -> bool {
        matches!(self, Error::NotKept(_))
    }
}

impl Error {
    pub(crate) fn unreadable(id: u64) -> Error {
        Error::damaged(id, "its manifest cannot be read")
    }

    pub(crate) fn altered(id: u64, path: &Path, way_out: &str) -> Error {
        Error::damaged(id, format_args!("what it keeps of {path:?} has been altered{way_out}"))
    }

    pub(crate) fn damaged(id: u64, cause: impl fmt::Display) -> Error {
        Error::Damaged { id, cause: cause.to_string() }
    }
}
