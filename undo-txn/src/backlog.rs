//! The reverts and purges that are still to do, and leases on them. This is what `undo-worker` is built on.
//!
//! The engine starts no threads, and has no opinion on when this work is done. A scheduler looks at what is
//! [`Pending`], takes a [`Lease`] on what it chooses, and runs one slice of it.
//!
//! No choice can do harm. A transaction has one lease at a time, and [`Backlog::lease`] checks again that the task may
//! run, so a scheduler can act on old information. Any order is right, and so is stopping at any record.
//!
//! ```
//! use undo_txn::backlog::Task;
//! # struct Nothing;
//! # impl undo_txn::ResourceManager for Nothing {
//! #     type Error = undo_txn::Error;
//! #     type Dirty = ();
//! #     fn restore(&self, _: &undo_txn::View<Self>, _: &undo_txn::Undo, _: &mut ()) -> Result<(), Self::Error> { Ok(()) }
//! #     fn sync(&self, _: ()) -> Result<(), Self::Error> { Ok(()) }
//! # }
//! # let dir = tempfile::tempdir()?;
//! # let engine = undo_recovery::open(&dir, Nothing)?;
//! let mut txn = engine.begin();
//! txn.set_instant_abort_threshold(0);
//! txn.plan(|plan| plan.save(b"key", || Ok(b"before".to_vec())))?;
//! txn.rollback()?;
//!
//! let backlog = engine.backlog();
//! let xid = backlog.pending(Task::Revert).next().unwrap().xid;
//! let lease = backlog.lease(Task::Revert, &[xid]);
//! assert!(backlog.lease(Task::Revert, &[xid]).xids().is_empty()); // It is taken.
//! lease.run(&|| true);
//! assert!(backlog.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::atomic::Ordering;
use std::time::Instant;

use undo_record::Xid;

use crate::engine::Core;
pub use crate::lease::Lease;
use crate::table::{Activity, Table, Txn};
use crate::{Engine, Error, ResourceManager};

/// What remains to be done for a transaction that has committed or rolled back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Restore the keys of an aborted transaction.
    Revert,
    /// Free what a committed or reverted transaction left behind, and forget it.
    Purge,
}

/// Whether a task can be leased.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// The task can be leased now.
    Ready,
    /// Another thread has a lease on the task.
    Leased,
    /// Not before this time: [`ResourceManager::is_in_use`] has just held the revert back.
    PostponedUntil(Instant),
    /// The purge waits for another transaction. See [`crate::Plan::defer_purge_until`]. Or it waits until a
    /// [promised](crate::Transaction::promise) commit is forced.
    Deferred,
}

/// The failures of a task since its last slice that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failures {
    /// How many slices have failed in a row.
    pub count: u32,
    /// When the last slice failed.
    pub last_at: Instant,
}

impl Failures {
    /// `earlier`, and one more just now.
    pub(crate) fn after(earlier: Option<Failures>) -> Failures {
        Failures { count: earlier.map_or(1, |earlier| earlier.count.saturating_add(1)), last_at: Instant::now() }
    }
}

/// One transaction's task, as it stood a moment ago.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pending {
    /// The transaction.
    pub xid: Xid,
    /// The records in its chain, which is a measure of the task's size.
    pub records: u64,
    /// Whether it can be leased.
    pub readiness: Readiness,
    /// Set if its last slice failed. When to try again is the scheduler's choice.
    pub failures: Option<Failures>,
}

/// A checkpoint that is due, and that nobody is taking.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PendingCheckpoint {
    /// Set if the last try failed.
    pub failures: Option<Failures>,
}

/// A point in the backlog's history, for [`Backlog::wait`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(u64);

/// An engine's unfinished work. It comes from [`Engine::backlog`], and holds no lock.
pub struct Backlog<'a, R>(pub(crate) &'a Core<R>);

impl<R> std::fmt::Debug for Backlog<'_, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Backlog").finish_non_exhaustive()
    }
}

impl<R: ResourceManager> Engine<R> {
    /// The reverts and purges that are still to do, for a scheduler such as `undo-worker`.
    pub fn backlog(&self) -> Backlog<'_, R> {
        Backlog(&self.0)
    }
}

impl<'a, R: ResourceManager> Backlog<'a, R> {
    /// Whether no transaction waits for its revert or its purge.
    pub fn is_empty(&self) -> bool {
        self.0.journal.table.lock().backlog_len() == 0
    }

    /// The transactions that wait for `task`, oldest first. Each is looked up when the iterator reaches it.
    pub fn pending(&self, task: Task) -> impl Iterator<Item = Pending> + use<'a, R> {
        let (core, mut after) = (self.0, Bound::Unbounded);
        std::iter::from_fn(move || {
            let table = core.journal.table.lock();
            let next = table.waiting_for(task).range((after, Bound::Unbounded)).find_map(|&xid| table.pending(xid))?;
            after = Bound::Excluded(next.xid);
            Some(next)
        })
    }

    /// Takes a lease on `task` for those of `xids` that are ready for it. That may be none of them.
    pub fn lease(&self, task: Task, xids: &[Xid]) -> Lease<'a, R> {
        Lease::take(self.0, task, xids)
    }

    /// The checkpoint that is due, if one is.
    pub fn pending_checkpoint(&self) -> Option<PendingCheckpoint> {
        let table = self.0.journal.table.lock();
        let is_pending = self.0.checkpoint_is_due(&table) && !self.0.journal.checkpointing.is_locked();
        is_pending.then_some(PendingCheckpoint { failures: table.checkpoint_failures })
    }

    /// Takes a checkpoint if one is still due. A failure is logged, and shows in [`Backlog::pending_checkpoint`].
    pub fn checkpoint_if_due(&self) {
        if let Err(error) = self.try_checkpoint_if_due() {
            tracing::error!(%error, "checkpoint failed");
        }
    }

    pub(crate) fn try_checkpoint_if_due(&self) -> Result<(), Error> {
        let journal = &self.0.journal;
        let result =
            journal.bound_tail(self.0.config.checkpoint_bytes, || self.0.checkpoint_is_due(&journal.table.lock()));
        let mut table = journal.table.lock();
        table.checkpoint_failures = result.is_err().then(|| Failures::after(table.checkpoint_failures));
        result
    }

    /// Says whether a thread waits here to take each checkpoint as soon as it is due. A large transaction then wakes that
    /// thread, and takes one itself only if the tail has grown twice as long.
    pub fn take_over_checkpoints(&self, takes_them: bool) {
        self.0.has_checkpointer.store(takes_them, Ordering::Relaxed);
    }

    /// How many transactions have begun. While it grows, background work competes with someone.
    pub fn transactions_begun(&self) -> u64 {
        self.0.begun.load(Ordering::Relaxed)
    }

    /// The present point in the backlog's history. Take it before looking for work, so that [`Backlog::wait`] cannot
    /// sleep through work that arrives during the look.
    pub fn epoch(&self) -> Epoch {
        self.0.journal.table.lock().epoch
    }

    /// Blocks until the backlog may have changed since `seen`, or until `deadline`.
    pub fn wait(&self, seen: Epoch, deadline: Option<Instant>) {
        let mut table = self.0.journal.table.lock();
        let is_unchanged = |table: &mut Table| table.epoch == seen;
        match deadline {
            Some(deadline) => _ = self.0.backlog_changed.wait_while_until(&mut table, is_unchanged, deadline),
            None => self.0.backlog_changed.wait_while(&mut table, is_unchanged),
        }
    }

    /// Ends every [`Backlog::wait`] whose epoch was taken before now.
    pub fn wake(&self) {
        self.0.journal.table.lock().epoch.advance();
        self.0.backlog_changed.notify_all();
    }
}

impl Epoch {
    pub(crate) fn advance(&mut self) {
        self.0 += 1;
    }
}

impl<R> Core<R> {
    pub(crate) fn backlog(&self) -> Backlog<'_, R> {
        Backlog(self)
    }
}

impl Table {
    pub(crate) fn backlog_len(&self) -> usize {
        self.aborted.len() + self.unpurged.len()
    }

    pub(crate) fn waiting_for(&self, task: Task) -> &BTreeSet<Xid> {
        match task {
            Task::Revert => &self.aborted,
            Task::Purge => &self.unpurged,
        }
    }

    /// How the task of `xid` stands. `xid` must be in the backlog.
    pub(crate) fn pending(&self, xid: Xid) -> Option<Pending> {
        let txn = self.txns.get(&xid)?;
        Some(Pending { xid, records: txn.logged.records, readiness: self.readiness(txn), failures: txn.failures() })
    }

    fn readiness(&self, txn: &Txn) -> Readiness {
        match txn.activity {
            Activity::Leased(_) | Activity::Deciding => Readiness::Leased,
            Activity::PostponedUntil(at) if at > Instant::now() => Readiness::PostponedUntil(at),
            _ if txn.logged.is_promised => Readiness::Deferred,
            _ if txn.phase.has_ended() && self.purge_waits_for(txn).is_some() => Readiness::Deferred,
            _ => Readiness::Ready,
        }
    }
}
