//! The revert of an aborted transaction: restoring its keys in slices, from its newest record to its oldest.
//!
//! Each slice restores some keys, syncs the resource, and only then logs how far it got. A crash repeats at most one
//! slice, which is harmless because a restore may be repeated (I4). Until the progress is logged, readers go on using
//! the before-images. A key that a writer has already had restored (`restore.rs`) is skipped. Keys that
//! do not depend on each other are restored on two threads (`lanes.rs`).

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use undo_record::{Body, Change, Lsn, Xid};
use undo_wal::Backwards;

use crate::backlog::Task;
use crate::engine::{Core, time_of};
use crate::journal::Journal;
use crate::lanes::Stretch;
use crate::lease::{OnError, Setback, Setbacks};
use crate::restore::{IN_USE_RETRY, Restored, SliceWork};
use crate::view::BURST;
use crate::{ChangeCursor, Error, Phase, ResourceManager, Undo, View};

/// An image costs a slice one more record's worth for each time it has this many bytes.
const BYTES_PER_RECORD: usize = 2048;

/// How far a revert has got in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    pub(crate) next: Option<Lsn>,
    pub(crate) applied: u64,
}

/// How much of a slice's budget a change takes.
pub(crate) fn cost_of(change: &Change) -> usize {
    1 + change.image.len() / BYTES_PER_RECORD
}

struct Failure {
    xid: Xid,
    cause: String,
    is_out_of_space: bool,
}

/// One slice of revert work, shared by one or more transactions.
pub(crate) struct Slice<'a, R: ResourceManager> {
    /// How many more records it may revert one by one.
    pub(crate) budget: usize,
    go_on: &'a dyn Fn() -> bool,
    on_error: OnError,
    pub(crate) dirty: R::Dirty,
    /// What the second [lane](crate::lanes) has changed, if it has run.
    pub(crate) other_dirty: Option<R::Dirty>,
    /// Once a lane has stopped early, the slice goes on record by record.
    pub(crate) is_serial: bool,
    /// What the first lane has read ahead, while the second was at work.
    pub(crate) next_stretch: Stretch,
    /// The transactions whose keys are still in use.
    postponed: Setbacks,
}

impl<R: ResourceManager> Core<R> {
    /// Reverts a slice of leased transactions, and makes its progress durable. One that runs out of space has the
    /// resource reclaim what its own changes take, and gets another try. Only then is room made at a cost.
    pub(crate) fn revert_slice(&self, xids: &[Xid], go_on: &dyn Fn() -> bool, on_error: OnError) -> Setbacks {
        let budget = self.config.revert_slice.max(1);
        let (dirty, other_dirty, is_serial, next_stretch, postponed) = Default::default();
        let mut slice = Slice { budget, go_on, on_error, dirty, other_dirty, is_serial, next_stretch, postponed };
        let (mut out_of_space, mut failures): (Vec<_>, Vec<_>) =
            self.try_slice(xids, &mut slice).into_iter().partition(|failure| failure.is_out_of_space);
        while !out_of_space.is_empty() {
            let mut reclaimed = Vec::new();
            for Failure { xid, .. } in std::mem::take(&mut out_of_space) {
                match self.reclaim(xid) {
                    Ok(()) => reclaimed.push(xid),
                    Err(error) => failures.push(self.failure(xid, &error)),
                }
            }
            slice.budget = budget;
            let mut again = self.try_slice(&reclaimed, &mut slice);
            if again.iter().any(|failure| failure.is_out_of_space) && self.resource.make_room_at_a_cost() {
                out_of_space.extend(again.extract_if(.., |failure| failure.is_out_of_space));
            }
            failures.extend(again);
        }
        let failures = failures.into_iter().map(|failure| (failure.xid, Setback::Failed(failure.cause)));
        failures.chain(slice.postponed).collect()
    }

    fn failure(&self, xid: Xid, error: &R::Error) -> Failure {
        Failure { xid, cause: error.to_string(), is_out_of_space: self.resource.is_out_of_space(error) }
    }

    fn try_slice(&self, xids: &[Xid], slice: &mut Slice<R>) -> Vec<Failure> {
        let (mut failures, mut advanced) = (Vec::new(), Vec::new());
        for &xid in xids {
            let before = self.journal.logged(xid, |logged| Progress { next: logged.next, applied: logged.applied });
            let mut progress = before;
            failures.extend(self.walk(xid, &mut progress, slice).err().map(|error| self.failure(xid, &error)));
            if slice.on_error == OnError::Salvage
                && progress.next.is_none()
                && let Err(error) = self.resource.salvage_rest(xid, &mut slice.dirty)
            {
                failures.push(self.failure(xid, &error));
            } else if progress != before || before.next.is_none() {
                advanced.push((xid, progress));
            }
        }
        if let Err(error) = self.record_progress(&advanced, std::mem::take(&mut slice.dirty), slice.other_dirty.take())
        {
            self.resource.make_room(&error);
            failures.retain(|failure| advanced.iter().all(|&(xid, _)| xid != failure.xid));
            failures.extend(advanced.iter().map(|&(xid, _)| self.failure(xid, &error)));
        }
        // B3: a revert can end although a step after its last record failed. Its lease has then ended too, so it must
        // get no second try. What failed was the undo of a system action, which the next holder of the latch repeats.
        failures.retain(|failure| self.journal.table.lock().aborted.contains(&failure.xid));
        failures
    }

    /// Has the resource free the space that the transaction's own changes take. One key's failure stops no other's.
    fn reclaim(&self, xid: Xid) -> Result<(), R::Error> {
        let Some(gate) = self.gate(xid) else { return Ok(()) };
        let (mut records, mut dirty) = (ChangeCursor::default(), R::Dirty::default());
        while !records.is_finished() {
            let _gate = gate.lock();
            // There may be no room to log that undo has begun. The records so far have their room.
            let (stopped, began) = self.journal.logged(xid, |logged| (logged.last_active, logged.undo_began));
            self.flush_for_undo(xid, stopped)?;
            let unattended = Some(time_of(stopped)..time_of(began));
            self.with_latch(self.latch.write(), xid, |view| {
                view.next_changes(&mut records, |key, image| {
                    if view.owner(key)?.is_some_and(|owner| owner.xid == xid) {
                        let undo =
                            Undo { xid, key: Bytes::copy_from_slice(key), image, unattended: unattended.clone() };
                        view.mend()?;
                        if let Err(error) = self.resource.reclaim(view, &undo, &mut dirty) {
                            tracing::warn!(%xid, %error, "some space cannot be freed ahead of its turn");
                            view.undo_system_actions(0)?;
                        }
                    }
                    Ok(())
                })
            })?;
        }
        // Freed blocks can be used again only once their freeing is durable.
        self.resource.sync(dirty)
    }

    /// Restores keys of `xid` from `progress` on, in short holds of the latch, until the slice is used up.
    fn walk(&self, xid: Xid, progress: &mut Progress, slice: &mut Slice<R>) -> Result<(), R::Error> {
        let Some(gate) = self.gate(xid) else { return Ok(()) };
        if self.is_in_use(xid)? {
            slice.postponed.push((xid, Setback::PostponedUntil(Instant::now() + IN_USE_RETRY)));
            return Ok(());
        }
        *gate.lock() = SliceWork::Intact;
        let mut log = self.journal.wal.backwards();
        while progress.next.is_some() && slice.budget > 0 && (slice.go_on)() {
            let gate = gate.lock();
            let unattended = self.begin_undo(xid)?;
            let restored = self.with_latch(self.latch.write(), xid, |view| {
                view.mend()?;
                if self.revert_stretch(view, &mut log, &unattended, progress, slice)? {
                    return Ok(Restored::Done);
                }
                for _ in 0..BURST {
                    let Some(lsn) = progress.next.filter(|_| slice.budget > 0) else { break };
                    match self.revert_record(view, &mut log, lsn, &unattended, progress, slice) {
                        Err(_) if view.has_deferred.get() => return Ok(Restored::Deferred),
                        reverted => reverted?,
                    }
                    if view.is_contended() || !(slice.go_on)() {
                        break;
                    }
                }
                Ok(Restored::Done)
            })?;
            parking_lot::MutexGuard::unlock_fair(gate);
            if restored == Restored::Deferred {
                self.with_room(|| self.resource.run_deferred(&mut slice.dirty, slice.go_on))?;
            } else if self.waiting.load(Ordering::Relaxed) > 0 {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    fn revert_record(
        &self,
        view: &View<R>,
        log: &mut Backwards,
        lsn: Lsn,
        unattended: &Range<SystemTime>,
        progress: &mut Progress,
        slice: &mut Slice<R>,
    ) -> Result<(), R::Error> {
        let (xid, resource) = (view.xid(), &self.resource);
        let (body, prev) = match Journal::follow_link(log, xid, lsn) {
            Err(
                error @ (Error::Damaged(_) | Error::Log(undo_wal::Error::Damaged(_) | undo_wal::Error::Missing(_))),
            ) if slice.on_error == OnError::Salvage => {
                tracing::warn!(%xid, %error, "abandoning the records from here back");
                progress.next = None;
                return Ok(());
            }
            read => read?,
        };
        let mut cost = 1;
        if let Body::Change(change) = body {
            cost = cost_of(&change);
            // I5: a key that a writer has restored since is no longer this transaction's to touch.
            if change.first && !change.bare && view.owner(&change.key)?.is_some_and(|owner| owner.lsn == lsn) {
                let undo = Undo { xid, key: change.key, image: change.image, unattended: Some(unattended.clone()) };
                match view.with_room(|| resource.restore(view, &undo, &mut slice.dirty)) {
                    Err(error) if slice.on_error == OnError::Salvage && !view.has_deferred.get() => {
                        tracing::warn!(%xid, %error, "abandoning a record");
                        view.undo_system_actions(0)?;
                        resource.salvage(view, &undo, &mut slice.dirty)?;
                    }
                    restored => restored?,
                }
            }
            progress.applied += 1;
        }
        (progress.next, slice.budget) = (prev, slice.budget.saturating_sub(cost));
        Ok(())
    }

    /// I3 and I5: first the restores are durable, then the record of them.
    fn record_progress(
        &self,
        advanced: &[(Xid, Progress)],
        dirty: R::Dirty,
        other: Option<R::Dirty>,
    ) -> Result<(), R::Error> {
        if advanced.is_empty() {
            return Ok(());
        }
        match other {
            Some(other) => self.resource.sync_both(dirty, other),
            None => self.resource.sync(dirty),
        }?;
        let mut reverted = Vec::new();
        for &(xid, Progress { next, applied }) in advanced {
            // A writer may be restoring the same keys again, and has synced that by the time it leaves the gate.
            let Some(gate) = self.gate(xid) else { continue };
            let work = gate.lock();
            if *work == SliceWork::Disturbed {
                continue;
            }
            self.journal.table.lock().assert_leased(xid, Task::Revert);
            let before = self.journal.logged(xid, |logged| logged.applied);
            // The record changes the `Standing` of keys, which must stay the same for as long as a view lasts.
            let latch = self.latch.write();
            self.append_urgently(xid, Body::Progress { next, applied })?;
            drop(latch);
            metrics::counter!("undo_reverted_records_total").increment(applied - before);
            reverted.extend(next.is_none().then_some((xid, applied)));
        }
        self.journal.wal.flush().map_err(Error::from)?;
        for (xid, records) in reverted {
            tracing::debug!(%xid, records, "reverted");
            self.resource.reverted(xid);
            self.publish(xid, Phase::Reverted);
        }
        Ok(())
    }
}
