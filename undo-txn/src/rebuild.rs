//! Rebuilding a damaged index from the log.
//!
//! The index holds nothing of its own: each entry comes from one record, and a transaction keeps the segments with
//! its records until it is forgotten. Reading those segments in order therefore gives every entry that still counts.
//! A record that is not yet written is left out: it is newer than any run, so its entry is still in memory.

use std::collections::BTreeSet;

use undo_record::{Lsn, Record};

use crate::erase::dead_change;
use crate::error::{Error, Result};
use crate::index::{Entry, Index};
use crate::journal::{Journal, start_of};

/// A rebuild writes out a run when it has this many entries in memory.
const SPILL: usize = 32 << 10;

impl Journal {
    /// Runs `read`. If that meets damage, rebuilds the index and runs it again.
    pub(crate) fn with_index<T>(&self, mut read: impl FnMut(&Index) -> Result<T>) -> Result<T> {
        match read(&self.index) {
            Err(Error::Damaged(_)) => {}
            result => return result,
        }
        let mut next_run = self.checkpointing.lock();
        // The read is tried again first, since another thread may have rebuilt the index meanwhile.
        read(&self.index).or_else(|error| self.rebuild(error, &mut next_run).and_then(|()| read(&self.index)))
    }

    /// Rebuilds the index if `error` is damage, and passes on any other. `next_run` is what `checkpointing` guards.
    pub(crate) fn rebuild(&self, error: Error, next_run: &mut u64) -> Result<()> {
        let table = self.table.lock();
        // No rebuild is safe if releases may be missing: an aborted transaction would get back keys that others have
        // changed since.
        if !matches!(error, Error::Damaged(_)) || table.txns.values().any(|txn| txn.logged.may_lack_releases) {
            return Err(error);
        }
        tracing::warn!(%error, "rebuilding the index from the log");
        let (live, segments): (_, BTreeSet<u32>) = table.needs();
        drop(table);
        let (rebuilt, mut in_memory) = (Index::open(self.storage.clone(), Vec::new())?, 0);
        for segment in segments {
            let mut entries = self.wal.written_entries(start_of(segment));
            let may_be_torn = |entry: &[u8]| dead_change(entry, |xid| live.owners.contains(&xid)).is_some();
            while let Some(entry) = entries.next_or_torn(may_be_torn) {
                let (position, bytes) = match entry {
                    Ok((position, _)) if position.segment() != segment => break,
                    Err(undo_wal::Error::Missing(next)) if next != segment => break,
                    entry => entry?,
                };
                let (record, lsn) = (Record::decode(bytes.into())?, Lsn::new(position.into()));
                if let Some((key, entry)) = lsn.and_then(|lsn| Entry::of(&record, lsn))
                    && live.owners.contains(&record.xid)
                {
                    rebuilt.insert(key, entry);
                    in_memory += 1;
                }
                if in_memory == SPILL {
                    rebuilt.freeze();
                    (*next_run, in_memory) = (*next_run + 1, 0);
                    rebuilt.install(rebuilt.write_frozen(*next_run - 1, &live, u64::MAX, true)?);
                }
            }
        }
        self.index.replace_runs(rebuilt);
        // The checkpoint on the disk still lists the damaged run.
        self.table.lock().has_stale_checkpoint = true;
        Ok(())
    }
}
