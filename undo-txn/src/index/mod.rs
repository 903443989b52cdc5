//! The version index, which is also the lock table: a key's owner, and the owner's oldest record of it.
//!
//! New entries go into a map in memory. A checkpoint writes that out as an immutable sorted *run*, and the newest
//! entry for a key wins. Nothing is ever deleted key by key: an entry is dead once its owner is forgotten, and
//! goes when its run is merged or dropped. So ending a transaction costs the index nothing.
//!
//! # Invariants
//!
//! Each is asserted where it is kept. A run or a checkpoint on the disk that would break one is reported as damaged.
//!
//! - **X1.** Entries arrive in the order of the log, so the newest layer has a key's newest entry.
//! - **X2.** The keys of a run ascend strictly.
//! - **X3.** A new run has a higher number than those in use, so it overwrites none, and no cached block is stale.
//! - **X4.** A checkpoint refers only to records that are as durable as itself.

mod block;
mod filter;
mod merge;
mod run;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;
use undo_record::{Body, Lsn, Record, Xid};
use undo_wal::storage::Storage;

pub(crate) use block::Extent;
pub(crate) use run::RunInfo;

use crate::error::Result;
use block::Cache;
use merge::{Merge, Source};
use run::Run;
use writer::Writer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    /// [`Xid::NONE`] for a released key.
    pub(crate) xid: Xid,
    pub(crate) lsn: Lsn,
    /// The record has no image.
    pub(crate) lock_only: bool,
}

impl Entry {
    /// What the record at `lsn` enters in the index, if anything.
    pub(crate) fn of(record: &Record, lsn: Lsn) -> Option<(&[u8], Entry)> {
        match &record.body {
            Body::Change(change) if change.first => {
                Some((&change.key, Entry { xid: record.xid, lsn, lock_only: change.bare }))
            }
            Body::Mark(key) => Some((key, Entry { xid: record.xid, lsn, lock_only: true })),
            Body::Release(key) => Some((key, Entry { xid: Xid::NONE, lsn, lock_only: true })),
            _ => None,
        }
    }
}

/// The transactions whose entries must be kept.
#[derive(Debug)]
pub(crate) struct Live {
    pub(crate) owners: BTreeSet<Xid>,
    /// An upper bound on the number of the owners' entries.
    pub(crate) records: u64,
}

type Map = BTreeMap<Box<[u8]>, Entry>;

/// Each list is oldest first.
#[derive(Debug, Default)]
struct Layers {
    fresh: Map,
    /// Being written by a checkpoint, or left by one that failed.
    frozen: Vec<Arc<Map>>,
    runs: Vec<Arc<Run>>,
    /// The record of the entry that was inserted last.
    newest: Option<Lsn>,
}

#[derive(Debug)]
pub(crate) struct Index {
    storage: Arc<dyn Storage>,
    layers: RwLock<Layers>,
    cache: Cache,
}

impl Index {
    pub(crate) fn open(storage: Arc<dyn Storage>, runs: Vec<RunInfo>) -> Result<Index> {
        let runs = runs.into_iter().map(|info| Run::open(&*storage, info).map(Arc::new)).collect::<Result<_>>()?;
        Ok(Index { storage, layers: RwLock::new(Layers { runs, ..Layers::default() }), cache: Cache::default() })
    }

    /// Puts all that `rebuilt` holds in the place of the runs. The entries in memory stay, and still win.
    pub(crate) fn replace_runs(&self, rebuilt: Index) {
        let (rebuilt, mut layers) = (rebuilt.layers.into_inner(), self.layers.write());
        layers.runs = rebuilt.runs;
        layers.frozen.insert(0, Arc::new(rebuilt.fresh));
    }

    pub(crate) fn insert(&self, key: &[u8], entry: Entry) {
        let mut layers = self.layers.write();
        assert!(layers.newest.replace(entry.lsn) < Some(entry.lsn), "X1: {entry:?} is out of order");
        layers.fresh.insert(key.into(), entry);
    }

    /// The newest entry for `key`, dead or alive.
    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<Entry>> {
        let layers = self.layers.read();
        match layers.fresh.get(key).or_else(|| layers.frozen.iter().rev().find_map(|map| map.get(key))) {
            Some(entry) => Ok(Some(*entry)),
            None => self.get_in(&layers.runs, key),
        }
    }

    fn get_in(&self, runs: &[Arc<Run>], key: &[u8]) -> Result<Option<Entry>> {
        let hash = filter::hash(key);
        runs.iter().rev().find_map(|run| run.get(&self.cache, key, hash).transpose()).transpose()
    }

    /// What `pick` makes of the keys from `from` on that start with `prefix`, in order, up to `limit` results.
    pub(crate) fn scan<T>(
        &self,
        prefix: &[u8],
        from: &[u8],
        limit: usize,
        mut pick: impl FnMut(Entry) -> Option<T>,
    ) -> Result<Vec<(Bytes, T)>> {
        let layers = self.layers.read();
        let from = from.max(prefix);
        let maps = layers.frozen.iter().map(|map| &**map).chain([&layers.fresh]);
        let mut merge = Merge::new(sources(&layers.runs, Some(&self.cache), maps, from)?);
        let mut found = Vec::new();
        while found.len() < limit
            && let Some((key, entry)) = merge.next()?.filter(|(key, _)| key.starts_with(prefix))
        {
            found.extend(pick(entry).map(|picked| (Bytes::copy_from_slice(key), picked)));
        }
        Ok(found)
    }

    pub(crate) fn size(&self) -> u64 {
        self.layers.read().runs.iter().map(|run| run.info.size()).sum()
    }

    /// Sets the entries in memory aside for [`Index::write_frozen`].
    pub(crate) fn freeze(&self) {
        let mut layers = self.layers.write();
        let fresh = std::mem::take(&mut layers.fresh);
        if !fresh.is_empty() {
            layers.frozen.push(Arc::new(fresh));
        }
    }

    /// Writes the frozen entries, and any runs worth merging with them, as run `number`. Returns the new list.
    ///
    /// The runs from number `first_unsynced` on are not synced. A new run that `syncs` takes them all in, and one that
    /// does not takes in no others. So a durable list never needs a second sync.
    pub(crate) fn write_frozen(
        &self,
        number: u64,
        live: &Live,
        first_unsynced: u64,
        syncs: bool,
    ) -> Result<Vec<Arc<Run>>> {
        let (frozen, mut runs) = {
            let layers = self.layers.read();
            (layers.frozen.clone(), layers.runs.clone())
        };
        assert!(runs.iter().all(|run| run.info.number < number), "X3: the number {number} is used again");
        // A dead run can go unread only if it hides nothing, that is, if no older one stays.
        let is_dead = |run: &&Arc<Run>| live.owners.range(run.info.oldest..=run.info.newest).next().is_none();
        runs.drain(..runs.iter().take_while(is_dead).count());
        let sizes: Vec<u64> = runs.iter().map(|run| run.info.entries).collect();
        let fresh: u64 = frozen.iter().map(|map| map.len() as u64).sum();
        let synced = runs.iter().take_while(|run| run.info.number < first_unsynced).count();
        let kept = match syncs {
            true => merge::runs_to_keep(
                &sizes[..synced],
                (fresh + sizes[synced..].iter().sum::<u64>()).min(live.records),
                live.records,
            ),
            false => merge::runs_to_keep(&sizes, fresh.min(live.records), live.records).max(synced),
        };
        let merged = runs.split_off(kept);
        let at_most = fresh + merged.iter().map(|run| run.info.entries).sum::<u64>();

        let mut merge = Merge::new(sources(&merged, None, frozen.iter().map(|map| &**map), &[])?);
        let mut writer = Writer::new(&*self.storage, number, at_most);
        while let Some((key, entry)) = merge.next()? {
            if live.owners.contains(&entry.xid) {
                writer.push(key, entry)?;
            } else if self.get_in(&runs, key)?.is_some_and(|older| live.owners.contains(&older.xid)) {
                // I5: a released entry hides the older one, which would hand the key back to a transaction that gave it
                // up.
                writer.push(key, Entry { xid: Xid::NONE, ..entry })?;
            }
        }
        runs.extend(writer.finish(syncs)?.map(Arc::new));
        Ok(runs)
    }

    /// Puts the result of [`Index::write_frozen`] in the place of its inputs.
    pub(crate) fn install(&self, runs: Vec<Arc<Run>>) {
        let mut layers = self.layers.write();
        let replaced = (std::mem::take(&mut layers.frozen), std::mem::replace(&mut layers.runs, runs));
        drop(layers);
        drop(replaced);
    }

    /// Deletes the files of runs from number `first` on that are not installed. No durable checkpoint may list those.
    pub(crate) fn remove_unused_runs(&self, first: u64) -> Result<()> {
        let first = run::name(first);
        let used: Vec<String> = self.layers.read().runs.iter().map(|run| run::name(run.info.number)).collect();
        for name in self
            .storage
            .list()?
            .iter()
            .filter(|name| name.ends_with(run::SUFFIX) && **name >= first && !used.contains(name))
        {
            self.storage.remove(name)?;
        }
        Ok(())
    }
}

/// Cursors at `from`, oldest first.
fn sources<'a>(
    runs: &'a [Arc<Run>],
    cache: Option<&'a Cache>,
    maps: impl Iterator<Item = &'a Map>,
    from: &[u8],
) -> Result<Vec<Source<'a>>> {
    let runs = runs.iter().map(|run| run.seek(cache, from).map(Source::Run));
    let maps = maps.map(|map| {
        let mut rest = map.range::<[u8], _>((Bound::Included(from), Bound::Unbounded));
        Ok(Source::Map(rest.next().map(|(key, entry)| (&**key, *entry)), rest))
    });
    runs.chain(maps).collect()
}

#[cfg(test)]
mod tests;
