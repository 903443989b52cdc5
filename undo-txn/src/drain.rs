//! Working off the backlog on the caller's own thread: for an inline rollback, `drain`, `abandon`, and a `begin`
//! that finds the backlog too long.
//!
//! These take the same leases as the workers, so they are right with any number of workers, or none. They do not
//! retry: a task that fails is reported to the caller, and stays pending.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::MutexGuard;
use undo_record::Xid;

use crate::backlog::{Failures, Pending, Readiness, Task};
use crate::engine::Core;
use crate::error::Result;
use crate::lease::OnError;
use crate::table::Table;
use crate::{Engine, Error, Phase, ResourceManager};

const TASKS: [Task; 2] = [Task::Revert, Task::Purge];
/// The most small transactions that share a lease, and so a sync.
const BATCH: usize = 64;
/// `begin` leaves alone what has failed within this time, so that a lasting failure does not slow every caller.
const RECENT: Duration = Duration::from_secs(30);

impl<R: ResourceManager> Engine<R> {
    /// Does [`Engine::finish_pending`]. It then [erases](Engine::erase_finished) the images of those transactions, takes a
    /// checkpoint if one is due, and fails if either does.
    pub fn drain(&self) -> Result<(), R::Error> {
        self.finish_pending()?;
        // The checkpoint that is due can then serve the shrinking too. If that fails here, closing tries it again.
        let is_due = self.0.checkpoint_is_due(&self.0.journal.table.lock());
        if is_due && let Err(error) = self.begin_to_shrink() {
            tracing::debug!(%error, "the log stays large for now");
        }
        let erased = self.0.with_room(|| Ok(self.backlog().try_erase()?));
        erased.and(self.0.with_room(|| Ok(self.backlog().try_checkpoint_if_due()?)))
    }

    /// Returns when every transaction that has ended so far is durably reverted and purged, and no system action is left
    /// in force. The caller does the work itself where no worker is doing it.
    ///
    /// Fails with [`Error::RevertFailed`], after finishing all the rest, if one cannot be.
    pub fn finish_pending(&self) -> Result<(), R::Error> {
        let core = &self.0;
        let first_unborn = Xid::new(core.journal.table.lock().next_xid);
        let forced = core.force_promised();
        core.work_off(|xid| xid < first_unborn, OnError::Fail)?;
        // A deferred purge may wait for a transaction that began after this call did, so those count too.
        let horizon = {
            let table = core.journal.table.lock();
            table.unpurged.range(..first_unborn).filter_map(|xid| Some(table.txns.get(xid)?.horizon)).max()
        };
        if let Some(horizon) = horizon {
            core.work_off(|xid| xid.get() < horizon, OnError::Fail)?;
        }
        forced.and(core.undo_leftover_actions())
    }

    /// Gives up on what cannot be restored or purged of transaction `xid`. All else of it is finished as usual,
    /// and the resource manager keeps what is left where the user can find it.
    pub fn abandon(&self, xid: Xid) -> Result<(), R::Error> {
        let phase = self.0.journal.table.lock().phase(xid);
        if phase.is_none_or(Phase::is_open) {
            return Err(Error::NotPending(xid).into());
        }
        Ok(self.0.finish(xid).or_else(|_| self.0.work_off(|other| other == xid, OnError::Salvage))?)
    }
}

impl<R: ResourceManager> Core<R> {
    /// Reverts one aborted transaction, and purges it unless that must wait for others.
    pub(crate) fn finish(&self, xid: Xid) -> Result<()> {
        self.work_off(|other| other == xid, OnError::Fail)?;
        self.undo_leftover_actions().map_err(|error| Error::RevertFailed { xid, cause: error.to_string() })?;
        // A failed checkpoint does not fail the rollback: a later one frees the space, or reports why it cannot.
        if self.journal.table.lock().freed_bytes > 0 {
            self.backlog().checkpoint_if_due();
        }
        Ok(())
    }

    /// Retries any system action whose undo has failed. Such an action belongs to no task, so an empty backlog does not
    /// show that it is gone.
    fn undo_leftover_actions(&self) -> Result<(), R::Error> {
        let has_none = self.journal.table.lock().system_actions.is_empty();
        if has_none { Ok(()) } else { self.exclusively(Xid::NONE, |_| Ok(())) }
    }

    /// Does one slice of each task if the backlog is too long. This bounds the transaction table when the workers are
    /// behind, or there are none.
    pub(crate) fn relieve_backlog(&self) {
        if self.journal.table.lock().backlog_len() <= self.config.max_backlog {
            return;
        }
        let backlog = self.backlog();
        let is_worth_a_try = |failures: Option<Failures>| failures.is_none_or(|last| last.last_at.elapsed() > RECENT);
        for task in TASKS {
            let ready = backlog.pending(task).filter(|pending| pending.readiness == Readiness::Ready);
            let oldest = ready.filter(|pending| is_worth_a_try(pending.failures)).take(BATCH);
            if let Some(xids) = self.batches(oldest).first() {
                backlog.lease(task, xids).run(&|| true);
            }
        }
        if backlog.pending_checkpoint().is_some_and(|checkpoint| is_worth_a_try(checkpoint.failures)) {
            backlog.checkpoint_if_due();
        }
    }

    /// Splits tasks into leases: the small ones together, then each large or failing one by itself.
    fn batches(&self, tasks: impl Iterator<Item = Pending>) -> Vec<Vec<Xid>> {
        let most_records = (self.config.revert_slice / BATCH) as u64;
        let (small, rest): (Vec<_>, Vec<_>) =
            tasks.partition(|pending| pending.failures.is_none() && pending.records <= most_records);
        let batches = small.chunks(BATCH).chain(rest.chunks(1));
        batches.map(|batch| batch.iter().map(|pending| pending.xid).collect()).collect()
    }

    /// Does the tasks of the transactions that `wanted` accepts, beside any workers, until all that is left has failed
    /// or waits for other transactions. A task that had failed before the call gets one more try.
    fn work_off(&self, wanted: impl Fn(Xid) -> bool, on_error: OnError) -> Result<()> {
        let list = |table: &Table, task| -> Vec<Pending> {
            table.waiting_for(task).iter().filter(|&&xid| wanted(xid)).filter_map(|&xid| table.pending(xid)).collect()
        };
        let mut table = self.journal.table.lock();
        let mut old_failures: BTreeMap<Xid, Failures> = (TASKS.iter().flat_map(|&task| list(&table, task)))
            .filter_map(|pending| Some((pending.xid, pending.failures?)))
            .collect();
        loop {
            // After a slice that succeeds, any failure is a new one.
            old_failures.retain(|xid, _| table.txns.get(xid).is_some_and(|txn| txn.failure.is_some()));
            let count = |failures: Option<&Failures>| failures.map_or(0, |failures| failures.count);
            let may_try = |pending: &Pending| count(pending.failures.as_ref()) <= count(old_failures.get(&pending.xid));

            let left = TASKS.map(|task| (task, list(&table, task)));
            let mut leases = Vec::new();
            for (task, pending) in &left {
                let ready = pending.iter().filter(|pending| pending.readiness == Readiness::Ready && may_try(pending));
                leases.extend(self.batches(ready.copied()).into_iter().map(|xids| (*task, xids)));
            }
            let left = || left.iter().flat_map(|(_, pending)| pending);
            let postponed = left().filter_map(|pending| match pending.readiness {
                Readiness::PostponedUntil(at) if may_try(pending) => Some(at),
                _ => None,
            });

            if !leases.is_empty() {
                MutexGuard::unlocked(&mut table, || {
                    for (task, xids) in leases {
                        self.backlog().lease(task, &xids).run_with(&|| true, on_error);
                    }
                });
            } else if let Some(at) = postponed.min() {
                self.backlog_changed.wait_until(&mut table, at);
            } else if left().any(|pending| pending.readiness == Readiness::Leased) {
                self.backlog_changed.wait(&mut table);
            } else {
                let failed =
                    left().find_map(|&Pending { xid, .. }| Some((xid, table.txns.get(&xid)?.failure.as_ref()?)));
                return failed
                    .map_or(Ok(()), |(xid, failure)| Err(Error::RevertFailed { xid, cause: failure.cause.clone() }));
            }
        }
    }
}
