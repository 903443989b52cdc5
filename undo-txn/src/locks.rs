//! Waiting for another transaction's locks, and detecting deadlock.
//!
//! A transaction releases all of its locks at once, so a waiter waits for their owner and not for a key. It records
//! that edge in the table. A wait that would close a cycle is refused instead, so no cycle ever exists.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use undo_record::Xid;

use crate::engine::Core;
use crate::error::{Error, Result};
use crate::table::Table;

/// How often a waiter checks whether it has been cancelled.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// When a transaction stops waiting.
pub(crate) struct Patience<'a> {
    /// `None` if the timeout is too long for the clock.
    pub(crate) deadline: Option<Instant>,
    pub(crate) is_cancelled: &'a dyn Fn() -> bool,
}

impl Patience<'_> {
    /// How long to wait for `owner` before asking again, unless it is time to give up.
    pub(crate) fn next_pause(&self, owner: Xid) -> Result<Duration> {
        match self.deadline.map_or(POLL, |deadline| deadline.saturating_duration_since(Instant::now())) {
            _ if (self.is_cancelled)() => Err(Error::Cancelled),
            Duration::ZERO => Err(Error::LockTimeout(owner)),
            left => Ok(left.min(POLL)),
        }
    }
}

impl<R> Core<R> {
    /// Waits until `owner` is no longer open.
    pub(crate) fn wait_for(&self, waiter: Xid, owner: Xid, patience: &Patience) -> Result<()> {
        let is_open = |table: &Table| table.phase(owner).is_some_and(|phase| phase.is_open());
        let set_edge = |table: &mut Table, edge| table.txns.get_mut(&waiter).map(|txn| txn.waits_for = edge);
        let mut table = self.journal.table.lock();
        if closes_a_cycle(&table, waiter, owner) {
            drop(table);
            metrics::counter!("undo_deadlocks_total").increment(1);
            return Err(Error::Deadlock(owner));
        }
        metrics::counter!("undo_lock_waits_total").increment(1);
        set_edge(&mut table, Some(owner));
        let mut waited = Ok(());
        while waited.is_ok() && is_open(&table) {
            let pause = MutexGuard::unlocked(&mut table, || patience.next_pause(owner));
            waited = pause.map(|pause| _ = self.released.wait_while_for(&mut table, |table| is_open(table), pause));
        }
        set_edge(&mut table, None);
        waited
    }
}

/// Each transaction waits for one other at most, and the edge that would close a cycle is never added.
fn closes_a_cycle(table: &Table, waiter: Xid, owner: Xid) -> bool {
    std::iter::successors(Some(owner), |xid| table.txns.get(xid)?.waits_for).any(|xid| xid == waiter)
}
