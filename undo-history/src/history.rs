//! The handle, and listing entries.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};

use foldhash::HashMap;
use undo_fs::archive::{Counts, Item, Keep, Manifest, Spot};
use undo_fs::{Change, Store, Timestamp, Transaction};

use crate::ledger::{Items, Ledger, Tag};
use crate::{Error, Result};

/// A longer label is cut short.
const MAX_LABEL: usize = 1024;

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
    /// Nothing is known of it but its number. It can only be forgotten.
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

/// For each item, whether it lies at or beneath one of `paths`, before or after. With no paths, every item does.
pub(crate) fn items_beneath(manifest: &Manifest, paths: &[PathBuf]) -> Vec<bool> {
    let mut is_chosen = vec![paths.is_empty(); manifest.items.len()];
    let sides: [fn(&Item) -> &Option<Spot>; 2] = [|item| &item.before, |item| &item.after];
    for side in sides.into_iter().filter(|_| !paths.is_empty()) {
        let spots =
            manifest.items.iter().enumerate().skip(1).filter_map(|(index, item)| Some((side(item).as_ref()?, index)));
        let by_spot: HashMap<&Spot, usize> = spots.collect();
        let mut is_beneath = vec![false; manifest.items.len()];
        for path in paths {
            let mut names = path.components().filter(|name| *name != Component::CurDir);
            let child = |dir: usize, name: Component| {
                by_spot.get(&Spot { parent: dir as u32, name: name.as_os_str().as_bytes().into() }).copied()
            };
            names.try_fold(0, child).inspect(|&index| is_beneath[index] = true);
        }
        for index in manifest.top_down(side) {
            is_beneath[index] |=
                side(&manifest.items[index]).as_ref().is_some_and(|spot| is_beneath[spot.parent as usize]);
            is_chosen[index] |= is_beneath[index];
        }
    }
    is_chosen
}

impl History {
    /// The history of `store`.
    pub fn new(store: &Store) -> History {
        History { store: store.clone() }
    }

    /// Starts a transaction that leaves an entry, whether it commits or not, unless it changes nothing. Entries that
    /// are past the limits expire first.
    pub fn begin(&self, label: &str) -> Result<Transaction> {
        self.try_to_expire();
        let (mut txn, label) = (self.store.begin(), label[..label.floor_char_boundary(MAX_LABEL)].into());
        txn.keep(Keep::Always, Tag { label, ..Tag::default() }.encode()?);
        Ok(txn)
    }

    /// An entry appears when its transaction is purged. One that is stuck keeps no other from being listed.
    pub(crate) fn finish_pending(&self) {
        if let Err(error) = self.store.drain() {
            tracing::warn!(%error, "history lacks the entry of a transaction that is not finished");
        }
    }

    fn try_to_expire(&self) {
        self.expire().err().inspect(warn_of_expiry);
    }

    pub(crate) fn ledger(&self) -> Result<Ledger> {
        self.finish_pending();
        Ledger::load(self.store.archive())
    }

    fn manifest(&self, id: u64) -> Result<Manifest> {
        self.store.archive().manifest(id)?.ok_or_else(|| Error::damaged(id, "its manifest cannot be read"))
    }

    /// Whether any of `items` of an entry is a change at or beneath `paths`.
    pub(crate) fn changes_any(&self, id: u64, items: &Items, paths: &[PathBuf]) -> Result<bool> {
        if paths.is_empty() {
            return Ok(true);
        }
        let manifest = self.manifest(id)?;
        let mut all = manifest.items.iter().zip(items_beneath(&manifest, paths)).zip(0..);
        Ok(all.any(|((item, is_beneath), index)| is_beneath && items.contains(&index) && manifest.is_changed(item)))
    }

    /// The entries that changed something at or beneath `paths`, or with no paths all of them, newest first. It first
    /// waits for the undo of transactions that have ended, and lets old entries expire.
    pub fn entries(&self, paths: &[PathBuf]) -> Result<Vec<Entry>> {
        self.finish_pending();
        let archive = self.store.archive();
        let catalog = crate::catalog::load(archive)?;
        let ledger = match self.expire_among(&catalog).inspect_err(warn_of_expiry) {
            Ok(0) => Ledger::of(archive, catalog)?,
            _ => self.ledger()?,
        };
        let (everything, mut entries) = (std::iter::once(0..u32::MAX).collect(), Vec::new());
        for (id, row) in ledger.entries.into_iter().rev() {
            let row = match self.changes_any(id, &everything, paths) {
                Ok(false) => continue,
                Err(Error::Damaged { .. }) => None,
                listed => listed.map(|_| row)?,
            };
            entries.push(match row {
                Some(row) => {
                    let (kind, is_undone, summary) = (row.kind(), row.is_undone(), row.summary);
                    Entry {
                        id,
                        time: summary.time,
                        kind,
                        label: row.tag.label,
                        is_undone,
                        counts: summary.counts,
                        bytes: summary.bytes,
                        is_damaged: false,
                    }
                }
                None => {
                    let (time, label, counts) = Default::default();
                    Entry {
                        id,
                        time,
                        kind: Kind::Committed,
                        label,
                        is_undone: false,
                        counts,
                        bytes: 0,
                        is_damaged: true,
                    }
                }
            });
        }
        Ok(entries)
    }

    /// What the transaction of entry `id` did, also if it was rolled back, by path.
    pub fn changes(&self, id: u64) -> Result<Vec<Change>> {
        let outcome = self.ledger()?.row(id)?.summary.outcome;
        Ok(self.manifest(id)?.changes(outcome))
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

fn warn_of_expiry(error: &Error) {
    tracing::warn!(%error, "old entries of history cannot be deleted");
}
