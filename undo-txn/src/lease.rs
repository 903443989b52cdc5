//! Leases, which keep two threads from working on one transaction's revert or purge.
//!
//! A lease is a mark in the transaction table, and lives only in memory. Dropping it removes the mark and records how
//! the slice went, also during a panic, so a failure is never lost (I7) and a transaction never stays leased.

use std::time::Instant;

use undo_record::Xid;

use crate::ResourceManager;
use crate::backlog::{Failures, Readiness, Task};
use crate::engine::Core;
use crate::table::{Activity, Failure};

/// What a slice does with something that it cannot restore or purge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnError {
    /// The slice fails, and the task stays pending.
    Fail,
    /// The resource keeps that thing for the user, and the slice goes on. Only [`crate::Engine::abandon`] asks for
    /// this.
    Salvage,
}

/// Why a slice could not go on with one transaction. The rest have made progress, or had no turn.
#[derive(Debug)]
pub(crate) enum Setback {
    /// The task failed with this message.
    Failed(String),
    /// Its keys are still in use, and it is not worth asking again before this time.
    PostponedUntil(Instant),
}

pub(crate) type Setbacks = Vec<(Xid, Setback)>;

#[derive(Debug)]
enum Stage {
    Unused,
    Running,
    Ran(Setbacks),
}

/// The sole right to work on the revert or the purge of a transaction, or of several that then share one sync.
///
/// It comes from [`Backlog::lease`](crate::backlog::Backlog::lease), and ends when it is run or dropped. Until then
/// [`Engine::drain`](crate::Engine::drain) and a rollback of these transactions wait for it. A writer that needs one
/// of their keys does not.
#[must_use]
pub struct Lease<'a, R> {
    core: &'a Core<R>,
    task: Task,
    xids: Vec<Xid>,
    stage: Stage,
}

impl<R> std::fmt::Debug for Lease<'_, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lease").field("task", &self.task).field("xids", &self.xids).finish_non_exhaustive()
    }
}

impl<'a, R: ResourceManager> Lease<'a, R> {
    pub(crate) fn take(core: &'a Core<R>, task: Task, wanted: &[Xid]) -> Self {
        let (mut table, mut xids) = (core.journal.table.lock(), Vec::new());
        for &xid in wanted {
            if table.waiting_for(task).contains(&xid)
                && table.pending(xid).is_some_and(|pending| pending.readiness == Readiness::Ready)
                && let Some(txn) = table.txns.get_mut(&xid)
            {
                txn.activity = Activity::Leased(task);
                xids.push(xid);
            }
        }
        Lease { core, task, xids, stage: Stage::Unused }
    }

    /// The transactions that the lease covers.
    pub fn xids(&self) -> &[Xid] {
        &self.xids
    }

    /// Does one slice of the task, and makes its progress durable.
    ///
    /// A slice of a revert is [`Config::revert_slice`](crate::Config::revert_slice) records, and a slice of a purge is
    /// the whole of it. Either stops early when `go_on` says no. An error or a panic of the resource manager is kept
    /// as the transaction's [`Failures`], and shows in [`Engine::status`](crate::Engine::status). A panic also
    /// reaches the caller.
    pub fn run(self, go_on: &dyn Fn() -> bool) {
        self.run_with(go_on, OnError::Fail);
    }

    pub(crate) fn run_with(mut self, go_on: &dyn Fn() -> bool, on_error: OnError) {
        self.stage = Stage::Running;
        self.stage = Stage::Ran(match self.task {
            Task::Revert => self.core.revert_slice(&self.xids, go_on, on_error),
            Task::Purge => self.core.purge(&self.xids, go_on, on_error),
        });
    }
}

impl<R> Drop for Lease<'_, R> {
    fn drop(&mut self) {
        let panicked = |&xid| (xid, Setback::Failed("the resource manager panicked".into()));
        let setbacks = match std::mem::replace(&mut self.stage, Stage::Unused) {
            Stage::Unused => None,
            Stage::Running => Some(self.xids.iter().map(panicked).collect()),
            Stage::Ran(setbacks) => Some(setbacks),
        };
        for (xid, setback) in setbacks.iter().flatten() {
            if let Setback::Failed(cause) = setback {
                tracing::error!(%xid, ?cause, "undo or clean-up failed, and will be retried");
                metrics::counter!("undo_revert_failures_total").increment(1);
            }
        }
        let mut table = self.core.journal.table.lock();
        for xid in &self.xids {
            // The end of a revert ends the lease on it, and another thread may have leased the purge since.
            let leased = table.txns.get_mut(xid).filter(|txn| txn.activity == Activity::Leased(self.task));
            let Some(txn) = leased else { continue };
            txn.activity = Activity::Idle;
            let Some(setbacks) = &setbacks else { continue };
            let earlier = txn.failure.take().map(|failure| failure.history);
            for (_, setback) in setbacks.iter().filter(|(other, _)| other == xid) {
                match setback {
                    Setback::PostponedUntil(at) => txn.activity = Activity::PostponedUntil(*at),
                    Setback::Failed(cause) => {
                        txn.failure.get_or_insert(Failure { cause: cause.clone(), history: Failures::after(earlier) });
                    }
                }
            }
        }
        table.epoch.advance();
        self.core.backlog_changed.notify_all();
    }
}
