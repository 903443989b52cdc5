//! Waiting for another transaction.

use std::time::Instant;

use undo_record::Xid;

use crate::engine::Core;
use crate::error::{Error, Result};
use crate::table::Table;

impl<R> Core<R> {
    /// Waits until `owner` is no longer open. `None` is a deadline too far off to reach.
    pub(crate) fn wait_for(&self, waiter: Xid, owner: Xid, deadline: Option<Instant>) -> Result<()> {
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
        match deadline {
            Some(deadline) => drop(self.released.wait_while_until(&mut table, |table| is_open(table), deadline)),
            None => self.released.wait_while(&mut table, |table| is_open(table)),
        }
        set_edge(&mut table, None);
        if is_open(&table) { Err(Error::LockTimeout(owner)) } else { Ok(()) }
    }
}

/// Each transaction waits for one other at most, and the edge that would close a cycle is never added.
fn closes_a_cycle(table: &Table, waiter: Xid, owner: Xid) -> bool {
    std::iter::successors(Some(owner), |xid| table.txns.get(xid)?.waits_for).any(|xid| xid == waiter)
}
