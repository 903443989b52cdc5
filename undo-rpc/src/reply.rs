//! The results of the methods. Their fields are those of the protocol, and a later release may add more.
#![allow(missing_docs, reason = "docs/protocol.md explains each field")]

use serde::{Deserialize, Serialize};
use undo_fs::{Phase, Timestamp};

use crate::{Bytes, Mode};

macro_rules! replies {
    ($($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $(#[$meta])*
        #[non_exhaustive]
        pub struct $name { $($(#[$field_meta])* pub $field: $type),* }
    )*};
}

replies! {
    #[serde(deny_unknown_fields)]
    Time { sec: i64, #[serde(default)] nsec: u32 }
    Xattr { name: Bytes, data: Bytes }
    /// The result of `stat`.
    Stat {
        #[serde(rename = "type")] kind: FileType, mode: Mode, uid: u32, gid: u32, size: u64, ino: String, nlink: u64, mtime: Time,
        #[serde(skip_serializing_if = "Option::is_none")] target: Option<Bytes>, xattrs: Vec<Xattr>,
    }
    /// The result of `read`.
    Data { data: Bytes, eof: bool, #[serde(skip_serializing_if = "Option::is_none")] file: Option<String> }
    /// The result of `read_all`.
    Files { files: Vec<Option<Bytes>> }
    /// The result of `list`.
    Names { names: Vec<Bytes>, more: bool }
    Change {
        path: Bytes, change: ChangeKind, #[serde(skip_serializing_if = "Option::is_none")] from: Option<Bytes>,
        #[serde(skip_serializing_if = "Option::is_none")] before: Option<Box<Version>>,
        #[serde(skip_serializing_if = "Option::is_none")] after: Option<Box<Version>>,
        #[serde(skip_serializing_if = "Option::is_none")] same_bytes: Option<bool>,
    }
    /// One side of a [`Change`].
    Version { path: Bytes, stat: Stat }
    /// The result of `diff`.
    Changes { changes: Vec<Change>, more: bool }
    /// The result of `rollback` and `rollback_prepared`.
    RolledBack { deferred: bool, records: u64 }
    /// One transaction in a [`Status`].
    Transaction {
        xid: u64, #[serde(skip_serializing_if = "Option::is_none")] gid: Option<String>,
        records: u64, applied: u64, undo_bytes: u64, held_bytes: u64,
        #[serde(skip_serializing_if = "Option::is_none")] waits_for: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")] error: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")] command: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")] pid: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")] age_seconds: Option<f64>,
    }
    Recovery { losers: u64, records_replayed: u64, applied_before_open: u64, seconds: f64 }
    Wal { backend: String, bytes: u64, index_bytes: u64 }
    /// The result of `status`.
    Status {
        active: Vec<Transaction>, prepared: Vec<Transaction>, reverting: Vec<Transaction>, cleaning: Vec<Transaction>,
        rescued: Vec<Bytes>, #[serde(default)] expired: Vec<Expiry>, recovery: Recovery, wal: Wal,
    }
    /// An entry that has gone before its age.
    Expiry { id: u64, time: i64, cause: Cause }
    /// One entry in [`Entries`].
    Entry {
        id: u64, time: i64, kind: EntryKind, label: String, undone: bool,
        added: u64, modified: u64, renamed: u64, removed: u64, bytes: u64,
        cwd: Option<Bytes>, status: Option<i32>, #[serde(default)] pinned: bool,
        #[serde(default)] outside: Vec<Bytes>, #[serde(default)] unrecorded: Vec<String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] incomplete: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] damaged: bool,
    }
    /// The result of `history`.
    Entries { entries: Vec<Entry> }
    Conflict { path: Bytes, problem: Problem, #[serde(default, skip_serializing_if = "std::ops::Not::not")] mergeable: bool }
    /// The result of `undo` and `redo`.
    Reverted {
        entries: Vec<u64>, kind: EntryKind, label: String, added: u64, modified: u64, renamed: u64, removed: u64,
        changes: Vec<Change>, conflicts: Vec<Conflict>, cwd: Option<Bytes>, #[serde(default)] outside: Vec<Bytes>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")] unrecorded: Vec<String>,
    }
    /// The result of `prepared`.
    Prepared { gids: Vec<String> }
    /// The result of `forget`.
    Forgotten { forgotten: Vec<u64> }
    /// The result of `retention`.
    Retention { days: u64, entries: u64, bytes: u64, used_entries: u64, used_bytes: u64 }
    /// The result of `root`.
    Root { path: Bytes, dev: String, ino: String, version: Option<String>, protocol: Option<u32> }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileType {
    File,
    Dir,
    Symlink,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Removed,
    Modified,
    Renamed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryKind {
    Committed,
    RolledBack,
    Undo,
    Redo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Problem {
    Missing,
    New,
    NotRestorable,
    InUse,
    Journal,
    ObjectsGone,
    /// Any value that a later release adds is read as this one too.
    #[serde(other)]
    Changed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    Entries,
    Bytes,
    /// Any cause that a later release adds is read as this one too.
    #[serde(other)]
    FullDisk,
}

impl From<Timestamp> for Time {
    fn from(Timestamp { sec, nsec }: Timestamp) -> Self {
        Time { sec, nsec }
    }
}

impl From<undo_fs::Metadata> for Stat {
    fn from(meta: undo_fs::Metadata) -> Self {
        Stat {
            kind: match meta.kind {
                undo_fs::FileType::File => FileType::File,
                undo_fs::FileType::Dir => FileType::Dir,
                undo_fs::FileType::Symlink => FileType::Symlink,
                undo_fs::FileType::Other => FileType::Other,
            },
            mode: Mode(meta.mode),
            uid: meta.uid,
            gid: meta.gid,
            size: meta.size,
            ino: meta.ino.to_string(),
            nlink: meta.nlink,
            mtime: meta.mtime.into(),
            target: meta.target.as_deref().map(Into::into),
            xattrs: meta
                .xattrs
                .into_iter()
                .map(|(name, data)| Xattr { name: Bytes(name), data: Bytes(data) })
                .collect(),
        }
    }
}

impl TryFrom<Stat> for undo_fs::Metadata {
    type Error = crate::Error;

    fn try_from(stat: Stat) -> crate::Result<Self> {
        Ok(undo_fs::Metadata {
            kind: match stat.kind {
                FileType::File => undo_fs::FileType::File,
                FileType::Dir => undo_fs::FileType::Dir,
                FileType::Symlink => undo_fs::FileType::Symlink,
                FileType::Other => undo_fs::FileType::Other,
            },
            mode: stat.mode.0,
            uid: stat.uid,
            gid: stat.gid,
            size: stat.size,
            ino: stat.ino.parse().map_err(|_| std::io::Error::other("the server's `ino` is not a number"))?,
            nlink: stat.nlink,
            mtime: Timestamp { sec: stat.mtime.sec, nsec: stat.mtime.nsec },
            target: stat.target.map(Into::into),
            xattrs: stat.xattrs.into_iter().map(|xattr| (xattr.name.0, xattr.data.0)).collect(),
        })
    }
}

/// Leaves out the versions.
impl From<Change> for undo_fs::Change {
    fn from(change: Change) -> Self {
        let kind = match change.change {
            ChangeKind::Added => undo_fs::ChangeKind::Added,
            ChangeKind::Removed => undo_fs::ChangeKind::Removed,
            ChangeKind::Modified => undo_fs::ChangeKind::Modified,
            ChangeKind::Renamed => undo_fs::ChangeKind::Renamed(change.from.unwrap_or_default().into()),
        };
        undo_fs::Change::new(change.path.into(), kind)
    }
}

impl From<undo_fs::Change> for Change {
    fn from(change: undo_fs::Change) -> Self {
        let (how, from) = match change.kind {
            undo_fs::ChangeKind::Added => (ChangeKind::Added, None),
            undo_fs::ChangeKind::Removed => (ChangeKind::Removed, None),
            undo_fs::ChangeKind::Modified => (ChangeKind::Modified, None),
            undo_fs::ChangeKind::Renamed(from) => (ChangeKind::Renamed, Some((&*from).into())),
        };
        Change { path: (&*change.path).into(), change: how, from, before: None, after: None, same_bytes: None }
    }
}

impl From<undo_fs::Rollback> for RolledBack {
    fn from(rollback: undo_fs::Rollback) -> Self {
        RolledBack { deferred: rollback.deferred, records: rollback.records }
    }
}

impl Status {
    pub(crate) fn of(store: &undo_fs::Store) -> crate::Result<Status> {
        let status = store.status();
        let in_phase = |phases: &[Phase]| {
            let chosen = status.transactions.iter().filter(|txn| phases.contains(&txn.phase));
            // A failure to read an origin is only logged: a damaged log must not hide the status, which tells how to go
            // on.
            let origin = |txn| {
                store.origin(txn).inspect_err(|error| tracing::warn!(%error, "cannot tell who began a transaction"))
            };
            chosen
                .map(|txn| (txn, origin(txn).ok().flatten()))
                .map(|(txn, origin)| Transaction {
                    xid: txn.xid.get(),
                    gid: txn.gid.clone().or_else(|| (txn.phase == Phase::Prepared).then(String::new)),
                    records: txn.records,
                    applied: txn.applied,
                    undo_bytes: txn.undo_bytes,
                    held_bytes: txn.held_bytes,
                    waits_for: txn.waits_for.map(|xid| xid.get()),
                    error: txn.error.clone(),
                    pid: origin.as_ref().map(|origin| origin.pid),
                    age_seconds: origin.as_ref().map(|origin| origin.began.elapsed().unwrap_or_default().as_secs_f64()),
                    command: origin.map(|origin| origin.command),
                })
                .collect()
        };
        let undo_fs::Recovery { losers, records_replayed, applied_before_open, duration, .. } = status.recovery;
        Ok(Status {
            active: in_phase(&[Phase::Active]),
            prepared: in_phase(&[Phase::Prepared]),
            reverting: in_phase(&[Phase::Aborted]),
            cleaning: in_phase(&[Phase::Committed, Phase::Reverted]),
            rescued: store.rescued()?.iter().map(|path| (&**path).into()).collect(),
            expired: undo_history::History::new(store).early_expiries()?.into_iter().map(Into::into).collect(),
            recovery: Recovery { losers, records_replayed, applied_before_open, seconds: duration.as_secs_f64() },
            wal: Wal { backend: status.log_backend.into(), bytes: status.log_bytes, index_bytes: status.index_bytes },
        })
    }
}
