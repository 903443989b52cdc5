//! Committing with one flush.
//!
//! An ordinary commit waits for the disk three times: for its images, its changes and its record. A transaction that can
//! log how to redo its changes may *promise* them instead: one flush makes that and the images durable, and commits it.
//! The changes are made next, and *forced* later, together with those of other such transactions.
//!
//! Until then the transaction is not purged, and whoever needs one of its keys forces it first. So no key of a commit
//! that recovery redoes has a later owner, and redo never meets undo.

use std::time::{Duration, Instant};

use undo_record::{Body, Xid};

use crate::engine::Core;
use crate::transaction::Health;
use crate::view::Latch;
use crate::{Engine, Error, Phase, ResourceManager, Transaction, View};

/// A worker forces promised commits after this long.
const FORCE_AFTER: Duration = Duration::from_millis(50);
/// The weight of the unforced commits stays below about this many times [`crate::Config::checkpoint_bytes`].
const MOST_UNFORCED: u64 = 4;

impl<R: ResourceManager> Transaction<R> {
    /// Hold this from the plan to the end of a commit that may be promised. Other such commits then share its flush.
    pub fn committer(&self) -> undo_wal::Committer {
        self.core.journal.wal.committer()
    }

    /// Durably commits the changes that are planned, before they are made. The plan must have logged all that
    /// [`ResourceManager::redo`] needs, and `weight` is what that would cost, in bytes.
    ///
    /// Then make the changes in [`Transaction::apply_unflushed`], and call [`Transaction::commit`], which waits for
    /// nothing. If a change fails, roll back. That takes the promise back with a flush, or fails with
    /// [`Error::OutcomeUnknown`].
    pub fn promise(&mut self, weight: u64) -> Result<(), R::Error> {
        self.guarded(|this| {
            let (core, budget) = (this.core.clone(), this.core.config.checkpoint_bytes);
            if core.journal.table.lock().promised_weight >= budget.saturating_mul(MOST_UNFORCED) {
                core.force_promised()?;
            }
            this.tick()?;
            let lsn = core.journal.append(this.xid, Body::Promise)?;
            // After a failed flush the transaction keeps its locks, and the next recovery decides it.
            core.journal.flush_to(lsn).map_err(Error::OutcomeUnknown).inspect_err(|_| this.health = Health::Ended)?;
            this.is_promised = true;
            core.journal.table.lock().promised_weight += weight;
            Ok(())
        })
    }

    pub(crate) fn keep_promise(&mut self) -> Result<(), R::Error> {
        self.guarded(|this| {
            this.core.resource.defer_sync(std::mem::take(&mut this.dirty))?;
            this.health = Health::Ended;
            this.core.publish(this.xid, Phase::Committed);
            let is_crowded = this.core.journal.table.lock().promised_weight >= this.core.config.checkpoint_bytes;
            let delay = if is_crowded { Duration::ZERO } else { FORCE_AFTER };
            View::new(&this.core, Xid::NONE, Latch::NotHeld).remind_at(Instant::now() + delay);
            Ok(())
        })
    }

    pub(crate) fn break_promise(&self) -> Result<(), R::Error> {
        let unknown = |cause: String| Error::OutcomeUnknown(undo_wal::Error::Poisoned(cause));
        let lsn = self.core.append_urgently(self.xid, Body::Abort).map_err(|error| unknown(error.to_string()))?;
        Ok(self.core.journal.flush_to(lsn).map_err(Error::OutcomeUnknown)?)
    }
}

impl<R: ResourceManager> Core<R> {
    /// The transactions that have committed by a promise, and are not yet forced.
    fn unforced(&self) -> Vec<Xid> {
        let table = self.journal.table.lock();
        table
            .unpurged
            .iter()
            .copied()
            .filter(|xid| table.txns.get(xid).is_some_and(|txn| txn.logged.is_promised))
            .collect()
    }

    fn redo(&self, xids: &[Xid]) -> Result<(), R::Error> {
        xids.iter().try_for_each(|&xid| self.exclusively(xid, |view| view.with_room(|| self.resource.redo(view))))
    }

    /// Makes the changes of the promised commits durable, and logs that. The record needs no flush: it precedes those of
    /// whoever takes their keys.
    pub(crate) fn force_promised(&self) -> Result<(), R::Error> {
        let mut doubtful_below = self.forcing.lock();
        let (xids, weight) = (self.unforced(), self.journal.table.lock().promised_weight);
        // After a failed sync the kernel may call pages clean that it never wrote. Redo can tell only once they are
        // clean, so it looks again after the first sync.
        let mut force = || {
            let forced = match &xids[..xids.partition_point(|xid| xid.get() < *doubtful_below)] {
                _ if xids.is_empty() => Ok(()),
                [] => self.resource.sync_promised(),
                doubtful => (0..2).try_for_each(|_| self.redo(doubtful).and_then(|()| self.resource.sync_promised())),
            };
            forced.inspect_err(|_| {
                let table = &mut *self.journal.table.lock();
                (*doubtful_below, table.failed_below) = (table.next_xid, table.next_xid);
            })
        };
        force().or_else(|error| {
            tracing::warn!(%error, "some commits may have lost writes, and are checked against the log");
            force()
        })?;
        xids.iter().try_for_each(|&xid| self.append_urgently(xid, Body::Commit).map(drop))?;
        if !xids.is_empty() {
            self.journal.table.lock().promised_weight -= weight;
            self.backlog().wake();
        }
        Ok(())
    }
}

impl<R: ResourceManager> Engine<R> {
    /// Makes the changes of the commits that are promised, and were not forced before a crash. A resource whose
    /// transactions [promise](Transaction::promise) must have this called before the first read.
    pub fn redo_promised(&self) -> Result<(), R::Error> {
        let xids = self.0.unforced();
        self.0.redo(&xids)?;
        if !xids.is_empty() {
            View::new(&self.0, Xid::NONE, Latch::NotHeld).remind_at(Instant::now());
        }
        Ok(())
    }
}
