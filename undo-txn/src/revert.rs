//! Restoring the keys of aborted transactions: in slices down the chain, or at once for a writer that needs one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;
use undo_record::{Body, Lsn, Xid};

use crate::engine::{Core, time_of};
use crate::{Error, Holder, Phase, ResourceManager, Standing, Undo, View};

/// Records restored in one hold of the latch, if nobody is waiting for it.
const BURST: usize = 256;
/// An image costs a slice one more record's worth for each time it has this many bytes.
const BYTES_PER_RECORD: usize = 2048;
/// When undo begins later than this after the transaction stopped, in nanoseconds, the time is flushed first.
const PROMPT: u64 = 1_000_000_000;

/// How far a revert has got in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Progress {
    next: Option<Lsn>,
    applied: u64,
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
        let (mut failures, mut advanced) = (Vec::new(), Vec::new());
        for &xid in xids {
            let before = self.journal.logged(xid, |logged| Progress { next: logged.next, applied: logged.applied });
            let mut progress = before;
            failures.extend(self.walk(xid, &mut progress, &mut slice).err().map(|error| (xid, error.to_string())));
            if slice.abandons
                && progress.next.is_none()
                && let Err(error) = self.resource.salvage_rest(xid, &mut slice.dirty)
            {
                failures.push((xid, error.to_string()));
            } else if progress != before || before.next.is_none() {
                advanced.push((xid, progress));
            }
        }
        if let Err(error) = self.record_progress(&advanced, slice.dirty) {
            self.resource.make_room(&error);
            failures.extend(advanced.iter().map(|&(xid, _)| (xid, error.to_string())));
        }
        failures
    }

    fn gate(&self, xid: Xid) -> Option<Arc<Mutex<bool>>> {
        self.journal.table.lock().txns.get(&xid).map(|txn| txn.gate.clone())
    }

    fn walk(&self, xid: Xid, progress: &mut Progress, slice: &mut Slice<R>) -> Result<(), R::Error> {
        let Some(gate) = self.gate(xid) else { return Ok(()) };
        *gate.lock() = false;
        while progress.next.is_some() && slice.budget > 0 && (slice.go_on)() {
            let gate = gate.lock();
            let unattended = self.begin_undo(xid)?;
            self.holding(self.latch.write(), xid, |view| {
                for _ in 0..BURST {
                    let Some(lsn) = progress.next.filter(|_| slice.budget > 0) else { break };
                    self.revert_record(view, lsn, &unattended, progress, slice)?;
                    if view.is_contended() || !(slice.go_on)() {
                        break;
                    }
                }
                Ok(())
            })?;
            parking_lot::MutexGuard::unlock_fair(gate);
            if self.waiting.load(Ordering::Relaxed) > 0 {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    fn revert_record(
        &self,
        view: &View<R>,
        lsn: Lsn,
        unattended: &Range<SystemTime>,
        progress: &mut Progress,
        slice: &mut Slice<R>,
    ) -> Result<(), R::Error> {
        let (xid, resource) = (view.xid(), &self.resource);
        let (body, prev) = match self.journal.read_link(xid, lsn) {
            Err(
                error @ (Error::Damaged(_) | Error::Log(undo_wal::Error::Damaged(_) | undo_wal::Error::Missing(_))),
            ) if slice.abandons => {
                tracing::warn!(%xid, %error, "abandoning the records from here back");
                progress.next = None;
                return Ok(());
            }
            read => read?,
        };
        slice.budget -= 1;
        if let Body::Change(change) = body {
            slice.budget = slice.budget.saturating_sub(change.image.len() / BYTES_PER_RECORD);
            // I5: a key that a writer has restored since is no longer this transaction's to touch.
            if change.first && !change.bare && view.holder(&change.key)?.is_some_and(|holder| holder.lsn == lsn) {
                let undo = Undo { xid, key: change.key, image: change.image, unattended: Some(unattended.clone()) };
                match view.with_room(|| resource.restore(view, &undo, &mut slice.dirty)) {
                    Err(error) if slice.abandons => {
                        tracing::warn!(%xid, %error, "abandoning a record");
                        view.mend_to(0)?;
                        resource.salvage(view, &undo, &mut slice.dirty)?;
                    }
                    restored => restored?,
                }
            }
            progress.applied += 1;
        }
        progress.next = prev;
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

    /// Restores keys of an aborted transaction for a writer, and releases them.
    pub(crate) fn restore_keys(&self, owner: Xid, keys: &[(Bytes, Holder)]) -> Result<(), R::Error> {
        let Some(gate) = self.gate(owner) else { return Ok(()) };
        // Until the keys are released, a worker would take them to be its own, and could disturb them.
        let mut is_disturbed = self.ahead_of_workers(|| gate.lock());
        let still_held = |view: &View<R>, key: &[u8], holder: &Holder| -> Result<bool, R::Error> {
            Ok(view.holder(key)?.is_some_and(|now| now.lsn == holder.lsn && now.standing == Standing::Aborted))
        };
        let restore = || -> Result<(), R::Error> {
            let (unattended, mut dirty) = (Some(self.begin_undo(owner)?), R::Dirty::default());
            let mut restore_all = |view: &View<R>| {
                for (key, holder) in keys {
                    if still_held(view, key, holder)? {
                        let (key, image, unattended) = (key.clone(), view.image(holder)?, unattended.clone());
                        self.resource.restore(view, &Undo { xid: owner, key, image, unattended }, &mut dirty)?;
                    }
                }
                Ok(())
            };
            // A second try starts from the first key: one that failed halfway may have disturbed those before it.
            self.exclusively(owner, |view| view.with_room(|| restore_all(view)))?;
            // I5. The release needs no flush: it precedes the writer's own record, which gets one.
            self.resource.sync(dirty)?;
            self.exclusively(owner, |view| {
                for (key, holder) in keys {
                    if still_held(view, key, holder)? {
                        self.journal.append(owner, Body::Release(key.clone()))?;
                    }
                }
                Ok(())
            })
        };
        let restored = restore();
        *is_disturbed |= restored.is_err();
        restored.map_err(|error| Error::RevertFailed { xid: owner, cause: error.to_string() }.into())
    }

    /// Logs when undo began, if it has not yet. Call it with the transaction's gate held.
    fn begin_undo(&self, xid: Xid) -> Result<Range<SystemTime>, R::Error> {
        let (stopped, mut began) = self.journal.logged(xid, |logged| (logged.last_active, logged.undo_began));
        if began == 0 {
            self.resource.before_undo(time_of(stopped));
            began = self.now();
            let lsn = self.append_urgently(xid, Body::UndoBegan(began))?;
            if began.saturating_sub(stopped) > PROMPT {
                self.journal.flush_to(lsn).map_err(Error::from)?;
            }
        }
        Ok(time_of(stopped)..time_of(began))
    }
}
