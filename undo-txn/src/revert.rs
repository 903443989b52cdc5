//! Restoring the keys of aborted transactions: in slices down the chain, or at once for a writer that needs one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use undo_record::{Body, Lsn, Xid};
use undo_wal::Backwards;

use crate::engine::{Core, time_of};
use crate::journal::Journal;
use crate::view::BURST;
use crate::{ChangeCursor, Error, Owner, Phase, ResourceManager, Standing, Undo, View};

/// How soon to ask again whether an aborted transaction's keys are still in use.
pub(crate) const IN_USE_RETRY: Duration = Duration::from_millis(5);
/// An image costs a slice one more record's worth for each time it has this many bytes.
const BYTES_PER_RECORD: usize = 2048;
/// When undo begins later than this after the transaction stopped, in nanoseconds, the time is flushed first: after a
/// crash, undo's own changes must not pass for another program's.
const PROMPT: u64 = 1_000_000_000;

/// How far a revert has got in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Progress {
    next: Option<Lsn>,
    applied: u64,
}

struct Failure {
    xid: Xid,
    cause: String,
    is_out_of_space: bool,
}

/// One slice of revert work, shared by one or more transactions.
pub(crate) struct Slice<'a, R: ResourceManager> {
    pub(crate) budget: usize,
    pub(crate) go_on: &'a dyn Fn() -> bool,
    /// Salvage what cannot be restored, instead of failing.
    pub(crate) abandons: bool,
    pub(crate) dirty: R::Dirty,
}

impl<R: ResourceManager> Core<R> {
    /// Reverts a slice of the claimed transactions, and makes its progress durable. Returns the failures.
    pub(crate) fn revert_slice(&self, xids: &[Xid], mut slice: Slice<R>) -> Vec<(Xid, String)> {
        let (budget, mut failures) = (slice.budget, self.try_slice(xids, &mut slice));
        let starved = failures.extract_if(.., |failure| failure.is_out_of_space).map(|failure| failure.xid);
        let mut starved: Vec<Xid> = starved.collect();
        starved.retain(|&xid| self.reclaim(xid).map_err(|error| failures.push(self.failure(xid, &error))).is_ok());
        slice.budget = budget;
        failures.extend(self.try_slice(&starved, &mut slice));
        failures.into_iter().map(|failure| (failure.xid, failure.cause)).collect()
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
            if slice.abandons
                && progress.next.is_none()
                && let Err(error) = self.resource.salvage_rest(xid, &mut slice.dirty)
            {
                failures.push(self.failure(xid, &error));
            } else if progress != before || before.next.is_none() {
                advanced.push((xid, progress));
            }
        }
        if let Err(error) = self.record_progress(&advanced, std::mem::take(&mut slice.dirty)) {
            self.resource.make_room(&error);
            failures.retain(|failure| advanced.iter().all(|&(xid, _)| xid != failure.xid));
            failures.extend(advanced.iter().map(|&(xid, _)| self.failure(xid, &error)));
        }
        failures
    }

    /// Has the resource free the space that the transaction's own changes take. One key's failure stops no other's.
    fn reclaim(&self, xid: Xid) -> Result<(), R::Error> {
        let Some(gate) = self.gate(xid) else { return Ok(()) };
        let (mut records, mut dirty) = (ChangeCursor::default(), R::Dirty::default());
        while !records.is_finished() {
            let _gate = gate.lock();
            let unattended = Some(self.journal.logged(xid, |logged| (logged.last_active, logged.undo_began)));
            let unattended = unattended.map(|(stopped, began)| time_of(stopped)..time_of(began));
            self.holding(self.latch.write(), xid, |view| {
                view.next_changes(&mut records, |key, image| {
                    if view.owner(key)?.is_some_and(|owner| owner.xid == xid) {
                        let undo =
                            Undo { xid, key: Bytes::copy_from_slice(key), image, unattended: unattended.clone() };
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

    /// Whether undo must not begin yet.
    pub(crate) fn is_in_use(&self, xid: Xid) -> Result<bool, R::Error> {
        Ok(self.journal.logged(xid, |logged| logged.undo_began == 0)
            && self.with_room(|| self.resource.is_in_use(xid))?)
    }

    fn gate(&self, xid: Xid) -> Option<Arc<Mutex<bool>>> {
        self.journal.table.lock().txns.get(&xid).map(|txn| txn.gate.clone())
    }

    fn walk(&self, xid: Xid, progress: &mut Progress, slice: &mut Slice<R>) -> Result<(), R::Error> {
        let Some(gate) = self.gate(xid) else { return Ok(()) };
        if self.is_in_use(xid)? {
            let mut table = self.journal.table.lock();
            table.txns.entry(xid).and_modify(|txn| txn.postponed_until = Some(Instant::now() + IN_USE_RETRY));
            return Ok(());
        }
        *gate.lock() = false;
        let mut log = self.journal.wal.backwards();
        while progress.next.is_some() && slice.budget > 0 && (slice.go_on)() {
            let gate = gate.lock();
            let unattended = self.begin_undo(xid)?;
            let has_deferred = self.holding(self.latch.write(), xid, |view| {
                for _ in 0..BURST {
                    let Some(lsn) = progress.next.filter(|_| slice.budget > 0) else { break };
                    match self.revert_record(view, &mut log, lsn, &unattended, progress, slice) {
                        Err(_) if view.has_deferred.get() => return Ok(true),
                        reverted => reverted?,
                    }
                    if view.is_contended() || !(slice.go_on)() {
                        break;
                    }
                }
                Ok(false)
            })?;
            parking_lot::MutexGuard::unlock_fair(gate);
            if has_deferred {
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
            ) if slice.abandons => {
                tracing::warn!(%xid, %error, "abandoning the records from here back");
                progress.next = None;
                return Ok(());
            }
            read => read?,
        };
        let mut cost = 1;
        if let Body::Change(change) = body {
            cost += change.image.len() / BYTES_PER_RECORD;
            // I5: a key that a writer has restored since is no longer this transaction's to touch.
            if change.first && !change.bare && view.owner(&change.key)?.is_some_and(|owner| owner.lsn == lsn) {
                let undo = Undo { xid, key: change.key, image: change.image, unattended: Some(unattended.clone()) };
                match view.with_room(|| resource.restore(view, &undo, &mut slice.dirty)) {
                    Err(error) if slice.abandons && !view.has_deferred.get() => {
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
    fn record_progress(&self, advanced: &[(Xid, Progress)], dirty: R::Dirty) -> Result<(), R::Error> {
        if advanced.is_empty() {
            return Ok(());
        }
        self.resource.sync(dirty)?;
        let mut reverted = Vec::new();
        for &(xid, Progress { next, applied }) in advanced {
            // A writer may be restoring the same keys again, and has synced that by the time it leaves the gate.
            let Some(gate) = self.gate(xid) else { continue };
            let is_disturbed = gate.lock();
            if *is_disturbed {
                continue;
            }
            let before = self.journal.logged(xid, |logged| logged.applied);
            // It changes how keys stand, and a view that looks at one twice must get one answer.
            let latch = self.latch.write();
            self.append_urgently(xid, Body::Progress { next, applied })?;
            drop(latch);
            metrics::counter!("undo_reverted_records_total").increment(applied - before);
            reverted.extend(next.is_none().then_some((xid, applied)));
        }
        self.journal.wal.flush().map_err(Error::from)?;
        for (xid, records) in reverted {
            tracing::debug!(%xid, records, "reverted");
            self.publish(xid, Phase::Reverted);
        }
        Ok(())
    }

    /// Restores keys of an aborted transaction for a writer, and releases them. If the resource defers some work it
    /// does only that, and the writer asks again.
    pub(crate) fn restore_keys(
        &self,
        xid: Xid,
        keys: &[(Bytes, Owner)],
        go_on: &dyn Fn() -> bool,
    ) -> Result<(), R::Error> {
        let Some(gate) = self.gate(xid) else { return Ok(()) };
        // Until the keys are released, a worker would take them to be its own, and could disturb them.
        let mut is_disturbed = self.ahead_of_workers(|| gate.lock());
        let still_held = |view: &View<R>, key: &[u8], owner: &Owner| -> Result<bool, R::Error> {
            Ok(view.owner(key)?.is_some_and(|now| now.lsn == owner.lsn && now.standing == Standing::Aborted))
        };
        let mut dirty = R::Dirty::default();
        let mut restore = || -> Result<bool, R::Error> {
            let unattended = Some(self.begin_undo(xid)?);
            let mut restore_all = |view: &View<R>| {
                for (key, owner) in keys {
                    if still_held(view, key, owner)? {
                        let (key, image, unattended) = (key.clone(), view.image(owner)?, unattended.clone());
                        self.resource.restore(view, &Undo { xid, key, image, unattended }, &mut dirty)?;
                    }
                }
                Ok(())
            };
            // A second try starts from the first key: one that failed halfway may have disturbed those before it.
            let has_deferred = self.exclusively(xid, |view| match view.with_room(|| restore_all(view)) {
                Err(_) if view.has_deferred.get() => Ok(true),
                restored => restored.map(|()| false),
            })?;
            if has_deferred {
                return Ok(true);
            }
            // I5. The release needs no flush: it precedes the writer's own record, which gets one.
            self.resource.sync(std::mem::take(&mut dirty))?;
            self.exclusively(xid, |view| {
                for (key, owner) in keys {
                    if still_held(view, key, owner)? {
                        self.journal.append(xid, Body::Release(key.clone()))?;
                    }
                }
                Ok(false)
            })
        };
        let restored = restore();
        *is_disturbed |= !matches!(restored, Ok(false));
        drop(is_disturbed);
        let restored = restored.and_then(|has_deferred| {
            if has_deferred {
                self.with_room(|| self.resource.run_deferred(&mut dirty, go_on))?;
                self.resource.sync(dirty)?;
            }
            Ok(())
        });
        restored.map_err(|error| Error::RevertFailed { xid, cause: error.to_string() }.into())
    }

    /// Logs when undo began, if it has not yet. Call it with the transaction's gate held.
    fn begin_undo(&self, xid: Xid) -> Result<Range<SystemTime>, R::Error> {
        let (stopped, mut began) = self.journal.logged(xid, |logged| (logged.last_active, logged.undo_began));
        if began == 0 {
            began = self.now();
            let lsn = self.append_urgently(xid, Body::UndoBegan(began))?;
            let (was_prepared, head) = self.journal.logged(xid, |logged| (logged.was_prepared, logged.head));
            // I1 holds for undo too: what it does on the strength of a record, a recovery must find that record for.
            let needed = if began.saturating_sub(stopped) > PROMPT || was_prepared { Some(lsn) } else { head };
            needed.map_or(Ok(()), |lsn| self.journal.flush_to(lsn)).map_err(Error::from)?;
        }
        Ok(time_of(stopped)..time_of(began))
    }
}
