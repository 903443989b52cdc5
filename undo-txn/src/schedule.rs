//! What background work is due, who is doing it, and what happens when it fails.
//!
//! Workers, inline rollback, `drain` and `abandon` all claim transactions here and run the same slices.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use undo_record::Xid;

use crate::engine::Core;
use crate::error::Result;
use crate::revert::Slice;
use crate::table::{Failure, Table, Txn};
use crate::{Engine, Error, Phase, ResourceManager};

/// Small transactions share a slice, and so a sync, up to this many.
const GROUP: usize = 64;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(30);

/// A piece of background work. It is checked again when it is run, so a stale one does no harm.
#[derive(Clone, Debug)]
pub struct Job(Work);

#[derive(Clone, Debug)]
enum Work {
    Revert(Vec<Xid>),
    Clean(Vec<Xid>),
    Checkpoint,
}

impl Job {
    /// Whether it restores keys.
    pub fn reverts(&self) -> bool {
        matches!(self.0, Work::Revert(_))
    }
}

fn back_off(attempts: u32) -> Duration {
    FIRST_RETRY.saturating_mul(1 << attempts.saturating_sub(1).min(16)).min(LAST_RETRY)
}

impl Table {
    fn can_run(&self, txn: &Txn) -> bool {
        !txn.busy
            && txn.postponed_until.is_none_or(|at| at <= Instant::now())
            && (txn.phase == Phase::Aborted || txn.phase.has_ended() && self.lingers_for(txn).is_none())
    }

    /// Jobs for the runnable transactions that `wanted` accepts. Large and failing ones get a job to themselves.
    fn jobs(&self, slice: usize, limit: usize, wanted: impl Fn(Xid, &Txn) -> bool) -> Vec<Job> {
        let mut jobs = Vec::new();
        for (xids, work) in [(&self.aborted, Work::Revert as fn(_) -> _), (&self.littering, Work::Clean)] {
            let (mut groups, mut group) = (Vec::new(), Vec::new());
            for (&xid, txn) in xids.iter().filter_map(|xid| self.txns.get_key_value(xid)) {
                if groups.len() == limit {
                    break;
                } else if !self.can_run(txn) || !wanted(xid, txn) {
                    continue;
                } else if txn.failure.is_some() || txn.logged.records > (slice / GROUP) as u64 {
                    groups.push(vec![xid]);
                } else {
                    group.push(xid);
                    groups.extend((group.len() == GROUP).then(|| std::mem::take(&mut group)));
                }
            }
            jobs.extend([group].into_iter().chain(groups).filter(|group| !group.is_empty()).map(work).map(Job));
        }
        jobs
    }
}

impl<R: ResourceManager> Core<R> {
    pub(crate) fn checkpoint_is_due(&self, table: &Table) -> bool {
        table.tail_bytes + table.freed_bytes >= self.config.checkpoint_bytes || table.has_stale_checkpoint
    }

    /// The jobs that are due now.
    pub(crate) fn due(&self, table: &Table, limit: usize) -> Vec<Job> {
        let now = Instant::now();
        let is_rested = |_, txn: &Txn| txn.failure.as_ref().is_none_or(|failure| failure.retry_at <= now);
        let mut jobs = table.jobs(self.config.revert_slice, limit, is_rested);
        if self.checkpoint_is_due(table)
            && table.checkpoint_retry_at.is_none_or(|at| at <= now)
            && !self.journal.checkpointing.is_locked()
        {
            jobs.push(Job(Work::Checkpoint));
        }
        jobs
    }

    /// Blocks until some job is due or `stop` is set.
    pub(crate) fn wait_for_work(&self, stop: &AtomicBool) {
        let mut table = self.journal.table.lock();
        while !stop.load(Ordering::Relaxed) && self.due(&table, 1).is_empty() {
            let pending = table.aborted.iter().chain(&table.littering).filter_map(|xid| table.txns.get(xid));
            let retries =
                pending.flat_map(|txn| [txn.failure.as_ref().map(|failure| failure.retry_at), txn.postponed_until]);
            let retries = retries.chain([table.checkpoint_retry_at]).flatten();
            match retries.filter(|&at| at > Instant::now() - FIRST_RETRY).min() {
                Some(at) => drop(self.work_changed.wait_until(&mut table, at + FIRST_RETRY / 10)),
                None => self.work_changed.wait(&mut table),
            }
        }
    }

    /// Runs one slice of `job`. A failure is kept with the transaction, for a later retry.
    pub(crate) fn run(&self, job: Job, go_on: &dyn Fn() -> bool, abandons: bool) {
        let (mut xids, reverts) = match job.0 {
            Work::Revert(xids) => (xids, true),
            Work::Clean(xids) => (xids, false),
            Work::Checkpoint => {
                let result = self.checkpoint_if_due().inspect_err(|error| tracing::error!(%error, "checkpoint failed"));
                self.journal.table.lock().checkpoint_retry_at = result.err().map(|_| Instant::now() + back_off(5));
                return;
            }
        };
        {
            let mut table = self.journal.table.lock();
            let is_ready = |txn: &Txn| table.can_run(txn) && (txn.phase == Phase::Aborted) == reverts;
            xids.retain(|xid| table.txns.get(xid).is_some_and(is_ready));
            xids.iter()
                .for_each(|xid| _ = table.txns.get_mut(xid).map(|txn| (txn.busy, txn.postponed_until) = (true, None)));
        }
        let mut claim = Claim { core: self, xids: &xids, reverts, failures: None };
        claim.failures = Some(if reverts {
            let slice = Slice { budget: self.config.revert_slice.max(1), go_on, abandons, dirty: Default::default() };
            self.revert_slice(&xids, slice)
        } else {
            self.clean(&xids, go_on, abandons)
        });
    }

    fn checkpoint_if_due(&self) -> Result<()> {
        self.journal.checkpoint(|| self.checkpoint_is_due(&self.journal.table.lock()))
    }

    /// Keeps the table bounded when the workers are behind, or there are none.
    pub(crate) fn relieve_backlog(&self) {
        let table = self.journal.table.lock();
        if table.aborted.len() + table.littering.len() > self.config.max_backlog {
            let jobs = self.due(&table, 1);
            drop(table);
            jobs.into_iter().for_each(|job| self.run(job, &|| true, false));
        }
    }

    /// Reverts one aborted transaction, and cleans up after it unless that must wait for others.
    pub(crate) fn finish(&self, xid: Xid) -> Result<()> {
        self.work_off(|other| other == xid, false)?;
        // The space is not worth failing a rollback for: a later checkpoint frees it, or reports why not.
        if self.journal.table.lock().freed_bytes > 0 {
            self.run(Job(Work::Checkpoint), &|| true, false);
        }
        Ok(())
    }

    /// Does the work of the transactions that `wanted` accepts, beside any workers, until none is left but what
    /// has failed or waits for others. Each that had failed before gets one more try.
    fn work_off(&self, wanted: impl Fn(Xid) -> bool, abandons: bool) -> Result<()> {
        let attempts = |txn: &Txn| txn.failure.as_ref().map_or(0, |failure| failure.attempts);
        let pending = |table: &Table| -> Vec<Xid> {
            table.aborted.iter().chain(&table.littering).copied().filter(|&xid| wanted(xid)).collect()
        };
        let mut table = self.journal.table.lock();
        let mut allowed: std::collections::BTreeMap<Xid, u32> =
            pending(&table).into_iter().filter_map(|xid| Some((xid, attempts(table.txns.get(&xid)?)))).collect();
        loop {
            // A slice that succeeds clears the count, and a failure after that is a new one.
            allowed.retain(|xid, _| table.txns.get(xid).is_some_and(|txn| txn.failure.is_some()));
            let may_try = |xid, txn: &Txn| wanted(xid) && attempts(txn) <= allowed.get(&xid).copied().unwrap_or(0);
            let jobs = table.jobs(self.config.revert_slice, GROUP, may_try);
            if !jobs.is_empty() {
                parking_lot::MutexGuard::unlocked(&mut table, || {
                    jobs.into_iter().for_each(|job| self.run(job, &|| true, abandons));
                });
                continue;
            }
            let left = pending(&table);
            let left = || left.iter().filter_map(|xid| table.txns.get_key_value(xid));
            if let Some(at) =
                left().filter(|(xid, txn)| may_try(**xid, txn)).filter_map(|(_, txn)| txn.postponed_until).min()
            {
                self.work_changed.wait_until(&mut table, at);
                continue;
            } else if !left().any(|(_, txn)| txn.busy) {
                let failed = left().find_map(|(&xid, txn)| Some((xid, txn.failure.as_ref()?.cause.clone())));
                return failed.map_or(Ok(()), |(xid, cause)| Err(Error::RevertFailed { xid, cause }));
            }
            self.work_changed.wait(&mut table);
        }
    }
}

/// Gives claimed transactions back, also if the resource manager panics.
struct Claim<'a, R> {
    core: &'a Core<R>,
    xids: &'a [Xid],
    reverts: bool,
    failures: Option<Vec<(Xid, String)>>,
}

impl<R> Drop for Claim<'_, R> {
    fn drop(&mut self) {
        let panicked = || self.xids.iter().map(|&xid| (xid, "the resource manager panicked".into())).collect();
        let failures = self.failures.take().unwrap_or_else(panicked);
        for (xid, cause) in &failures {
            tracing::error!(%xid, ?cause, "undo or clean-up failed, and will be retried");
            metrics::counter!("undo_revert_failures_total").increment(1);
        }
        let mut table = self.core.journal.table.lock();
        for xid in self.xids {
            // One whose revert has ended was given back then, and may have been claimed for its clean-up since.
            let claimed = table.txns.get_mut(xid).filter(|txn| (txn.phase == Phase::Aborted) == self.reverts);
            let Some(txn) = claimed else { continue };
            let attempts = txn.failure.as_ref().map_or(1, |failure| failure.attempts.saturating_add(1));
            let cause = failures.iter().find(|(failed, _)| failed == xid).map(|(_, cause)| cause.clone());
            txn.failure = cause.map(|cause| Failure { cause, attempts, retry_at: Instant::now() + back_off(attempts) });
            txn.busy = false;
        }
        self.core.work_changed.notify_all();
    }
}

impl<R: ResourceManager> Engine<R> {
    /// Returns when every transaction that has ended so far is durably reverted and cleaned up. The caller does
    /// the work itself where no worker is doing it.
    ///
    /// Fails with [`Error::RevertFailed`], after finishing all the rest, if one cannot be.
    pub fn drain(&self) -> Result<(), R::Error> {
        let horizon = self.0.journal.table.lock().next_xid;
        // What lingers may wait for a transaction that began a little later, so those count too.
        let horizon = self.0.work_off(|xid| xid.get() < horizon, false).map(|()| {
            let table = self.0.journal.table.lock();
            table.littering.range(..Xid::new(horizon)).filter_map(|xid| Some(table.txns.get(xid)?.horizon)).max()
        })?;
        horizon.map_or(Ok(()), |horizon| self.0.work_off(|xid| xid.get() < horizon, false))?;
        self.0.run(Job(Work::Checkpoint), &|| true, false);
        Ok(())
    }

    /// Gives up on what cannot be restored or cleaned up of transaction `xid`. All else of it is finished as usual,
    /// and the resource manager keeps what is left where the user can find it.
    pub fn abandon(&self, xid: Xid) -> Result<(), R::Error> {
        let phase = self.0.journal.table.lock().phase(xid);
        if phase.is_none_or(Phase::is_open) {
            return Err(Error::NotPending(xid).into());
        }
        let finished = self.0.finish(xid).or_else(|_| self.0.work_off(|other| other == xid, true));
        Ok(finished?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_slow_down_to_a_ceiling() {
        assert_eq!(
            [1, 2, 3, 9, 10, u32::MAX].map(|n| back_off(n).as_millis()),
            [100, 200, 400, 25_600, 30_000, 30_000]
        );
    }
}
