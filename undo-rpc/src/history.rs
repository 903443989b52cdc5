//! History over the protocol: its parameters, what each method does, and the client's side of them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use undo_history::{History, Kind, Problem, Report, State, Target};

use crate::reply::{self, Changes, Data, Entries, EntryKind, Forgotten, Names, Retention, Reverted, Stat};
use crate::request::Request;
use crate::{Bytes, Client, Error, ErrorKind, Result};

/// The most conflicts or changes that one answer lists.
const MAX_LISTED: usize = 100_000;
/// What has been worked out for one read of an entry serves the next, if that comes this soon.
const FRESH: Duration = Duration::from_secs(1);

/// Which of an entry's two states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// The one that its transaction found.
    #[default]
    Before,
    /// The one that its transaction made, also if that was rolled back.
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
    /// Go on past conflicts.
    pub force: bool,
    /// Check and report, and change nothing.
    pub dry_run: bool,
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

fn to_paths(paths: Vec<Bytes>) -> Vec<PathBuf> {
    paths.into_iter().map(Into::into).collect()
}

fn conflicts(conflicts: &[undo_history::Conflict]) -> Vec<reply::Conflict> {
    let problem = |problem| match problem {
        Problem::Missing => reply::Problem::Missing,
        Problem::New => reply::Problem::New,
        Problem::NotRestorable => reply::Problem::NotRestorable,
        Problem::InUse => reply::Problem::InUse,
        _ => reply::Problem::Changed,
    };
    conflicts
        .iter()
        .take(MAX_LISTED)
        .map(|it| reply::Conflict { path: (&*it.path).into(), problem: problem(it.problem) })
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
            From::UnknownEntry(_) | From::Gap(_) => ErrorKind::UnknownEntry,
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
        let undo_history::Entry { id, time, label, is_undone: undone, bytes, is_damaged: damaged, .. } = entry;
        reply::Entry { id, time: time.sec, kind, label, undone, added, modified, renamed, removed, bytes, damaged }
    }
}

impl From<Report> for Reverted {
    fn from(report: Report) -> Self {
        let changes: Vec<reply::Change> = report.changes.into_iter().map(Into::into).collect();
        let count = |kind| changes.iter().filter(|change| change.change == kind).count() as u64;
        use reply::ChangeKind::{Added, Modified, Removed, Renamed};
        let [added, modified, renamed, removed] = [Added, Modified, Renamed, Removed].map(count);
        let (entries, label, conflicts) = (report.entries, report.label, conflicts(&report.conflicts));
        let changes = changes.into_iter().take(MAX_LISTED).collect();
        let kind = if report.kind == Kind::Undo { EntryKind::Undo } else { EntryKind::Redo };
        Reverted { entries, kind, label, added, modified, renamed, removed, changes, conflicts }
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
        (request.paths, request.force, request.dry_run) = (to_paths(self.paths), self.force, self.dry_run);
        Ok(request)
    }
}

/// A value that took long to work out, and what it was asked for with.
#[derive(Debug)]
struct Recent<K, V>(Option<(K, V, Instant)>);

impl<K: PartialEq, V> Recent<K, V> {
    fn with<T>(
        &mut self,
        key: K,
        make: impl FnOnce() -> Result<V>,
        read: impl FnOnce(&mut V) -> Result<T>,
    ) -> Result<T> {
        let known = self.0.take().filter(|(known, _, used)| *known == key && used.elapsed() < FRESH);
        let mut value = known.map_or_else(make, |(_, value, _)| Ok(value))?;
        let result = read(&mut value);
        self.0 = Some((key, value, Instant::now()));
        result
    }
}

/// One connection's view of history.
#[derive(Debug)]
pub(crate) struct Browser {
    pub(crate) history: History,
    state: Recent<(u64, Side), State>,
    changes: Recent<u64, Vec<undo_fs::Change>>,
}

impl Browser {
    pub(crate) fn new(store: &undo_fs::Store) -> Browser {
        Browser { history: History::new(store), state: Recent(None), changes: Recent(None) }
    }

    /// Call it before anything that may change the tree.
    pub(crate) fn forget_state(&mut self) {
        self.state = Recent(None);
    }

    pub(crate) fn entries(&self, paths: Vec<Bytes>, limit: Option<usize>) -> Result<Entries> {
        let entries = self.history.entries(&to_paths(paths))?.into_iter().take(limit.unwrap_or(usize::MAX));
        Ok(Entries { entries: entries.map(Into::into).collect() })
    }

    pub(crate) fn forget(&self, ids: Vec<u64>, all: bool) -> Result<Value> {
        let forgotten = match (ids.is_empty(), all) {
            (true, true) => self.history.forget_all()?,
            (false, false) => self.history.forget(&ids).map(|()| ids)?,
            _ => return Err(Error::new(ErrorKind::Invalid, "expected either `ids` or `\"all\": true`")),
        };
        Ok(json!(Forgotten { forgotten }))
    }

    pub(crate) fn retention(&self, limits: Limits) -> Result<Value> {
        let mut set = self.history.retention()?;
        if limits != Limits::default() {
            set.days = limits.days.unwrap_or(set.days);
            set.entries = limits.entries.unwrap_or(set.entries);
            set.bytes = limits.bytes.unwrap_or(set.bytes);
            self.history.set_retention(set)?;
        }
        let used = self.history.usage()?;
        Ok(json!(Retention {
            days: set.days,
            entries: set.entries,
            bytes: set.bytes,
            used_entries: used.entries,
            used_bytes: used.bytes
        }))
    }

    pub(crate) fn diff(&mut self, id: u64, after: Option<Bytes>, limit: usize) -> Result<Value> {
        self.changes.with(
            id,
            || Ok(self.history.changes(id)?),
            |all| {
                let rest = &all[all.partition_point(|change| Some(Bytes::from(&*change.path)) <= after)..];
                Ok(json!(Changes {
                    changes: rest.iter().take(limit).cloned().map(Into::into).collect(),
                    more: rest.len() > limit
                }))
            },
        )
    }

    fn look(
        &mut self,
        id: u64,
        side: Option<Side>,
        read: impl FnOnce(&mut State) -> undo_history::Result<Value>,
    ) -> Result<Value> {
        let side = side.unwrap_or_default();
        let which = if side == Side::Before { undo_history::Side::Before } else { undo_history::Side::After };
        self.state.with((id, side), || Ok(self.history.state(id, which)?), |state| Ok(read(state)?))
    }

    pub(crate) fn stat(&mut self, id: u64, side: Option<Side>, path: &Path) -> Result<Value> {
        self.look(id, side, |state| Ok(json!(Stat::from(undo_fs::Metadata::from(state.stat(path)?)))))
    }

    pub(crate) fn read(
        &mut self,
        id: u64,
        side: Option<Side>,
        path: &Path,
        offset: u64,
        length: usize,
    ) -> Result<Value> {
        self.look(id, side, |state| {
            state.read_at(path, offset, length).map(|(data, eof)| json!(Data { data: Bytes(data), eof, file: None }))
        })
    }

    pub(crate) fn list(
        &mut self,
        id: u64,
        side: Option<Side>,
        path: &Path,
        after: Option<Bytes>,
        limit: usize,
    ) -> Result<Value> {
        self.look(id, side, |state| {
            let mut names = state.list(path)?.into_iter().map(Bytes).filter(|name| Some(name) > after.as_ref());
            Ok(json!(Names { names: names.by_ref().take(limit).collect(), more: names.next().is_some() }))
        })
    }
}

impl Client {
    /// The entries that changed something at or beneath `paths`, or with no paths all of them: the newest `limit`.
    pub fn history(&mut self, paths: Vec<Bytes>, limit: Option<usize>) -> Result<Entries> {
        match self.local_session() {
            // A thousand entries would take longer to pass through JSON than to read.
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

    /// Sets any of the limits on history. Returns them all, and how much is in use.
    pub fn retention(&mut self, limits: Limits) -> Result<Retention> {
        self.call(Request::Retention(limits))
    }

    /// A page of the changes of an entry.
    pub fn diff_entry(&mut self, id: u64, after: Option<Bytes>) -> Result<Changes> {
        self.call(Request::Diff { gid: None, entry: Some(id), after, limit: Some(usize::MAX) })
    }

    /// [`Client::stat`], on one side of an entry.
    pub fn stat_in(&mut self, id: u64, side: Side, path: impl AsRef<Path>) -> Result<Stat> {
        self.call(Request::Stat { path: path.as_ref().into(), gid: None, entry: Some(id), side: Some(side) })
    }

    /// [`Client::read`], on one side of an entry.
    pub fn read_in(&mut self, id: u64, side: Side, path: impl AsRef<Path>, offset: u64) -> Result<Data> {
        let (path, entry, side) = (path.as_ref().into(), Some(id), Some(side));
        self.call(Request::Read { path, offset: Some(offset), length: None, gid: None, entry, side })
    }

    /// [`Client::list`], on one side of an entry.
    pub fn list_in(&mut self, id: u64, side: Side, path: impl AsRef<Path>, after: Option<Bytes>) -> Result<Names> {
        let (path, entry, side) = (path.as_ref().into(), Some(id), Some(side));
        self.call(Request::List { path, after, limit: Some(usize::MAX), gid: None, entry, side })
    }
}
