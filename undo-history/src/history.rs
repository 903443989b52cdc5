//! The handle, and listing entries.

use std::path::{Path, PathBuf};

use undo_entry::Counts;
use undo_fs::archive::Keep;
use undo_fs::{Store, Timestamp, Transaction};

use crate::ledger::{Ledger, Row};
use crate::loaded::Library;
use crate::tag::{Origin, Tag};
use crate::take_back::changes_any;
use crate::{Epilogue, Error, Result};

/// The most bytes of a label. A longer one is cut short.
pub const MAX_LABEL: usize = 1024;

/// A disk with less than this free counts as full.
const NEARLY_NOTHING: u64 = 4 << 20;

/// The history of a store. It holds no state of its own, so any number may exist, in any thread.
#[derive(Clone, Debug)]
pub struct History {
    pub(crate) store: Store,
}

/// What left an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A transaction that committed.
    Committed,
    /// A transaction that failed, was killed or was a dry run. The entry holds its work.
    RolledBack,
    /// An undo.
    Undo,
    /// A redo.
    Redo,
}

/// One line of history.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its number. Later entries have higher ones.
    pub id: u64,
    /// When its transaction ended.
    pub time: Timestamp,
    /// What left it.
    pub kind: Kind,
    /// Its label.
    pub label: String,
    /// Whether all of it has been taken back. For a rollback that means redone.
    pub is_undone: bool,
    /// What its transaction did.
    pub counts: Counts,
    /// The disk space that it took when it was made.
    pub bytes: u64,
    /// Whether it is pinned, and so never expires.
    pub is_pinned: bool,
    /// The working directory that its transaction began in, if that is known.
    pub cwd: Option<PathBuf>,
    /// How its command ended, and what that changed outside the root.
    pub epilogue: Epilogue,
    /// Whether it is a recording's, and a power cut may have kept its last changes out of it. An undo must then be forced.
    pub is_incomplete: bool,
    /// Whether the entry is damaged. Only its number is then known, and it can only be forgotten.
    pub is_damaged: bool,
}

/// How much history there is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// How many entries.
    pub entries: u64,
    /// The sum of their [`Entry::bytes`].
    pub bytes: u64,
}

impl Entry {
    fn of(id: u64, row: Option<Row>, root: &Path) -> Entry {
        let (time, label, counts, epilogue) = Default::default();
        let damaged = Entry {
            id,
            time,
            kind: Kind::Committed,
            label,
            is_undone: false,
            counts,
            bytes: 0,
            is_pinned: false,
            cwd: None,
            epilogue,
            is_incomplete: false,
            is_damaged: true,
        };
        let Some(row) = row else { return damaged };
        Entry {
            time: row.summary.time,
            kind: row.kind(),
            is_undone: row.is_undone(),
            counts: row.summary.counts,
            bytes: row.summary.bytes,
            cwd: row.tag.origin.cwd(root),
            epilogue: Epilogue::decode(&row.summary.epilogue),
            label: row.tag.label,
            is_incomplete: row.summary.is_incomplete,
            is_damaged: false,
            ..damaged
        }
    }
}

impl History {
    /// The history of `store`.
    pub fn new(store: &Store) -> History {
        History { store: store.clone() }
    }

    /// Starts a transaction that leaves an entry, whether it commits or not, unless it changes nothing. Entries that
    /// are past the limits expire first.
    pub fn begin(&self, label: &str) -> Result<Transaction> {
        self.begin_in(label, None)
    }

    /// Like [`History::begin`], for work that is done from the working directory `cwd`, which is absolute.
    pub fn begin_in(&self, label: &str, cwd: Option<&Path>) -> Result<Transaction> {
        self.try_to_catch_up_with_recordings();
        self.try_to_expire();
        let mut txn = self.store.begin();
        txn.keep(Keep::Always, Tag::of_work(label, Origin::now(&self.store, cwd)).encode()?);
        Ok(txn)
    }

    /// Makes entries of all that recordings have changed so far.
    pub(crate) fn catch_up_with_recordings(&self) -> Result<()> {
        let archive = self.store.archive();
        let catch_up = || archive.cut_recordings().and(archive.take_in_recorded());
        // An undo is most needed when the recorded command has filled the disk.
        let is_full = || archive.space().is_ok_and(|space| space.is_some_and(|space| space.free < NEARLY_NOTHING));
        Ok(catch_up().or_else(|error| if is_full() && self.store.make_room() { catch_up() } else { Err(error) })?)
    }

    /// For a caller that can do without those entries, and that may be about to make room for them.
    pub(crate) fn try_to_catch_up_with_recordings(&self) {
        self.catch_up_with_recordings().err().inspect(warn_of_recordings);
    }

    /// Drains the store, since an entry appears only when its transaction is purged. A failure is only logged, so that
    /// a stuck transaction keeps no other entry from being listed.
    pub(crate) fn finish_pending(&self) {
        match self.store.drain() {
            Ok(()) => {}
            Err(error) if error.kind() == undo_fs::ErrorKind::RevertFailed => {
                tracing::warn!(%error, "history lacks the entry of a transaction that is not finished");
            }
            Err(error) => tracing::warn!(%error, "history is complete, but the log cannot be cleaned up"),
        }
    }

    fn try_to_expire(&self) {
        self.expire().err().inspect(warn_of_expiry);
    }

    pub(crate) fn ledger(&self) -> Result<Ledger> {
        self.finish_pending();
        Ledger::load(self.store.archive())
    }

    /// The entries that changed something at or beneath `paths`, or with no paths all of them, newest first. It first
    /// waits for the undo of transactions that have ended, and lets old entries expire.
    pub fn entries(&self, paths: &[PathBuf]) -> Result<Vec<Entry>> {
        self.finish_pending();
        self.try_to_catch_up_with_recordings();
        let archive = self.store.archive();
        let catalog = crate::catalog::load(archive)?;
        let ledger = match self.expire_among(&catalog).inspect_err(warn_of_expiry) {
            Ok(0) => Ledger::of(archive, catalog)?,
            _ => self.ledger()?,
        };
        let (everything, pins, mut entries) = (std::iter::once(0..u32::MAX).collect(), self.pins()?, Vec::new());
        for (id, row) in ledger.entries.into_iter().rev() {
            let is_wanted =
                || Ok(paths.is_empty() || changes_any(&*Library::new(&self.store).entry(id)?, &everything, paths)?);
            let row = match is_wanted() {
                // Another thread may have let the entry expire by now.
                Ok(false) | Err(Error::UnknownEntry(_)) => continue,
                Err(Error::Damaged { .. }) => None,
                listed => listed.map(|_| row)?,
            };
            entries.push(Entry { is_pinned: pins.contains(&id), ..Entry::of(id, row, self.store.root()) });
        }
        Ok(entries)
    }

    /// A number that changes whenever history does. A [`PastState`](crate::PastState) or a [`Diff`](crate::Diff) must then catch
    /// up.
    pub fn generation(&self) -> u64 {
        self.store.archive().generation()
    }

    /// How much history there is. It waits for nothing.
    pub fn usage(&self) -> Result<Usage> {
        let all = crate::catalog::load(self.store.archive())?;
        Ok(Usage {
            entries: all.len() as u64,
            bytes: all.iter().flat_map(|(_, summary)| summary).map(|summary| summary.bytes).sum(),
        })
    }
}

pub(crate) fn warn_of_recordings(error: &impl std::fmt::Display) {
    tracing::warn!(%error, "history lacks some recorded changes for now");
}

fn warn_of_expiry(error: &Error) {
    tracing::warn!(%error, "old entries of history cannot be deleted");
}
