//! History over the protocol: its parameters and results, and the client's side of its methods.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use undo_history::{Cause, Kind, Problem, Report, Target};

use crate::reply::{self, Entries, EntryKind, Forgotten, Retention, Reverted};
use crate::request::Request;
use crate::{Bytes, Client, Error, ErrorKind, Result};

/// The most conflicts or changes that one answer lists.
const MAX_LISTED: usize = 100_000;

/// Which of an entry's two states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// The state that the entry's transaction found.
    #[default]
    Before,
    /// The state that the entry's transaction made, even if it was rolled back.
    After,
}

/// The parameters of `undo` and `redo`. Start from [`Revert::default`], which means the newest entry, whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Revert {
    /// The entry.
    pub id: Option<u64>,
    /// In place of `id`, for `undo`: this entry and all later ones.
    pub since: Option<u64>,
    /// Only what lies at or beneath these paths.
    pub paths: Vec<Bytes>,
    /// Leave out what these lines of a `.gitignore` in the root match.
    pub exclude: Vec<String>,
    /// Merge a text file that has been edited since, if those edits do not overlap the entry's.
    pub merge: bool,
    /// Go on past conflicts.
    pub force: bool,
    /// Check and report, and change nothing.
    pub dry_run: bool,
    /// Give every file its old mtime, also where its bytes change.
    pub keep_mtimes: bool,
    /// The caller's working directory. With no `id` and no `paths`, the entry is one of its git work tree.
    pub cwd: Option<Bytes>,
    /// The most changes to list.
    pub limit: Option<usize>,
}

/// The parameters of `epilogue`. Start from [`Epilogue::default`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are those of undo_history::Epilogue")]
pub struct Epilogue {
    pub status: Option<i32>,
    pub outside: Vec<Bytes>,
    pub unrecorded: Vec<String>,
}

impl From<Epilogue> for undo_history::Epilogue {
    fn from(given: Epilogue) -> Self {
        let mut epilogue = undo_history::Epilogue::default();
        (epilogue.status, epilogue.outside, epilogue.unrecorded) =
            (given.status, to_paths(given.outside), given.unrecorded);
        epilogue
    }
}

/// The parameters of `retention`. A limit that is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are those of undo_history::Retention")]
pub struct Limits {
    pub days: Option<u64>,
    pub entries: Option<u64>,
    pub bytes: Option<u64>,
}

pub(crate) fn to_paths(paths: Vec<Bytes>) -> Vec<PathBuf> {
    paths.into_iter().map(Into::into).collect()
}

fn from_paths(paths: &[PathBuf]) -> Vec<Bytes> {
    paths.iter().map(|path| (&**path).into()).collect()
}

/// A working directory as a client gives it.
pub(crate) fn to_cwd(cwd: Option<Bytes>) -> Result<Option<PathBuf>> {
    const MAX_LEN: usize = 64 << 10;
    match cwd {
        Some(cwd) if !cwd.0.starts_with(b"/") || cwd.0.contains(&0) || cwd.0.len() > MAX_LEN => {
            Err(Error::new(ErrorKind::Invalid, "`cwd` must be an absolute path of at most 64 KiB"))
        }
        cwd => Ok(cwd.map(Into::into)),
    }
}

fn conflicts(conflicts: &[undo_history::Conflict]) -> Vec<reply::Conflict> {
    let problem = |problem| match problem {
        Problem::Missing => reply::Problem::Missing,
        Problem::New => reply::Problem::New,
        Problem::NotRestorable => reply::Problem::NotRestorable,
        Problem::InUse => reply::Problem::InUse,
        Problem::Journal => reply::Problem::Journal,
        Problem::ObjectsGone => reply::Problem::ObjectsGone,
        _ => reply::Problem::Changed,
    };
    conflicts
        .iter()
        .take(MAX_LISTED)
        .map(|it| reply::Conflict {
            path: (&*it.path).into(),
            problem: problem(it.problem),
            mergeable: it.is_mergeable,
        })
        .collect()
}

impl From<undo_history::Error> for Error {
    fn from(error: undo_history::Error) -> Error {
        use undo_history::Error as From;
        let kind = match error {
            From::Store(error) => return error.into(),
            From::Conflicts(ref all) => {
                return Error { conflicts: conflicts(all), ..Error::new(ErrorKind::Conflict, &error) };
            }
            From::UnknownEntry(_) | From::Gap(_) | From::GapInDiff(_) => ErrorKind::UnknownEntry,
            From::Incomplete(_) => ErrorKind::Conflict,
            From::Damaged { .. } => ErrorKind::DamagedEntry,
            From::NothingToDo(_) => ErrorKind::NothingToDo,
            From::NotKept(_) => ErrorKind::NotKept,
            _ => ErrorKind::Io,
        };
        Error::new(kind, error)
    }
}

impl From<undo_history::Entry> for reply::Entry {
    fn from(entry: undo_history::Entry) -> Self {
        let undo_history::Counts { added, modified, renamed, removed } = entry.counts;
        let kind = match entry.kind {
            Kind::RolledBack => EntryKind::RolledBack,
            Kind::Undo => EntryKind::Undo,
            Kind::Redo => EntryKind::Redo,
            _ => EntryKind::Committed,
        };
        reply::Entry {
            id: entry.id,
            time: entry.time.sec,
            kind,
            label: entry.label,
            undone: entry.is_undone,
            added,
            modified,
            renamed,
            removed,
            bytes: entry.bytes,
            cwd: entry.cwd.as_deref().map(Into::into),
            status: entry.epilogue.status,
            pinned: entry.is_pinned,
            outside: from_paths(&entry.epilogue.outside),
            unrecorded: entry.epilogue.unrecorded,
            incomplete: entry.is_incomplete,
            damaged: entry.is_damaged,
        }
    }
}

impl From<undo_history::Expiry> for reply::Expiry {
    fn from(expiry: undo_history::Expiry) -> Self {
        let cause = match expiry.cause {
            Cause::Entries => reply::Cause::Entries,
            Cause::Bytes => reply::Cause::Bytes,
            _ => reply::Cause::FullDisk,
        };
        reply::Expiry { id: expiry.number, time: expiry.time.sec, cause }
    }
}

impl From<Report> for Reverted {
    fn from(report: Report) -> Self {
        let undo_history::Counts { added, modified, renamed, removed } = report.counts;
        Reverted {
            kind: if report.kind == Kind::Undo { EntryKind::Undo } else { EntryKind::Redo },
            conflicts: conflicts(&report.conflicts),
            cwd: report.cwd.as_deref().map(Into::into),
            outside: from_paths(&report.outside),
            changes: report.changes.into_iter().map(Into::into).collect(),
            unrecorded: report.unrecorded,
            entries: report.entries,
            label: report.label,
            added,
            modified,
            renamed,
            removed,
        }
    }
}

impl Revert {
    pub(crate) fn into_request(self) -> Result<undo_history::Request> {
        let mut request = undo_history::Request::default();
        request.target = match (self.id, self.since) {
            (Some(_), Some(_)) => return Err(Error::new(ErrorKind::Invalid, "expected `id` or `since`, not both")),
            (Some(id), None) => Target::Entry(id),
            (None, since) => since.map_or(Target::Newest, Target::Since),
        };
        (request.keep_mtimes, request.cwd) = (self.keep_mtimes, to_cwd(self.cwd)?);
        (request.exclude, request.merge) = (self.exclude, self.merge);
        request.limit = self.limit.map(|limit| limit.min(MAX_LISTED));
        (request.paths, request.force, request.dry_run) = (to_paths(self.paths), self.force, self.dry_run);
        Ok(request)
    }
}

impl Client {
    /// The entries that changed something at or beneath `paths`, or with no paths all of them: the newest `limit`.
    pub fn history(&mut self, paths: Vec<Bytes>, limit: Option<usize>) -> Result<Entries> {
        match self.local_session() {
            // A local client skips JSON, since a thousand entries take longer to encode than to read.
            Some(session) => session.browser.entries(paths, limit),
            None => self.call(Request::History { paths, limit }),
        }
    }

    /// Takes back committed work, in a transaction of its own.
    pub fn undo(&mut self, what: Revert) -> Result<Reverted> {
        self.call(Request::Undo(what))
    }

    /// Brings back what an undo or a rollback took away, in a transaction of its own.
    pub fn redo(&mut self, what: Revert) -> Result<Reverted> {
        self.call(Request::Redo(what))
    }

    /// Deletes entries.
    pub fn forget(&mut self, ids: Vec<u64>) -> Result<Forgotten> {
        self.call(Request::Forget { ids, all: false })
    }

    /// Deletes every entry.
    pub fn forget_all(&mut self) -> Result<Forgotten> {
        self.call(Request::Forget { ids: Vec::new(), all: true })
    }

    /// Keeps entries until they are unpinned or forgotten.
    pub fn pin(&mut self, ids: Vec<u64>) -> Result<()> {
        self.tell(Request::Pin { ids })
    }

    /// Lets entries expire again.
    pub fn unpin(&mut self, ids: Vec<u64>) -> Result<()> {
        self.tell(Request::Unpin { ids })
    }

    /// Adds what is known only at its end to the entry of the open transaction.
    pub fn epilogue(&mut self, epilogue: Epilogue) -> Result<()> {
        self.tell(Request::Epilogue(epilogue))
    }

    /// Sets any of the limits on history. Returns them all, and how much is in use.
    pub fn retention(&mut self, limits: Limits) -> Result<Retention> {
        self.call(Request::Retention(limits))
    }
}
