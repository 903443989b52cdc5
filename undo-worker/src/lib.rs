//! The threads that revert aborted transactions, purge ended ones, and take checkpoints.
//!
//! The engine lists that work in its [backlog](undo_txn::backlog). This crate decides when it is done: what shares a
//! sync (`schedule.rs`), when a failure is tried again (`retry.rs`), how a revert gives way to live transactions
//! (`throttle.rs`), and on which thread (`pool.rs`). None of these choices can change what a reader sees.
//!
//! ```
//! # struct Nothing;
//! # impl undo_txn::ResourceManager for Nothing {
//! #     type Error = undo_txn::Error;
//! #     type Dirty = ();
//! #     fn restore(&self, _: &undo_txn::View<Self>, _: &undo_txn::Undo, _: &mut ()) -> Result<(), Self::Error> { Ok(()) }
//! #     fn sync(&self, _: ()) -> Result<(), Self::Error> { Ok(()) }
//! # }
//! # let (dir, resource) = (tempfile::tempdir()?, Nothing);
//! let engine = undo_recovery::open(&dir, resource)?;
//! let pool = undo_worker::Pool::start(&engine, 2)?;
//!
//! let mut txn = engine.begin();
//! txn.set_instant_abort_threshold(0);
//! txn.plan(|plan| plan.save(b"key", || Ok(b"before".to_vec())))?;
//! txn.rollback()?; // Returns at once. The pool restores the key.
//! while !engine.status().transactions.is_empty() {
//!     std::thread::yield_now();
//! }
//! drop(pool); // Stops within one record. Unfinished work resumes at the next start.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod checkpointer;
mod pool;
mod retry;
mod schedule;
#[cfg(test)]
mod tests;
mod throttle;

use std::time::Instant;

use undo_txn::{Engine, ResourceManager};

pub use crate::checkpointer::Checkpointer;
pub use crate::pool::Pool;
use crate::schedule::Agenda;

/// How many jobs of each task [`step`] chooses from.
const CHOICES: usize = 16;

/// Does on this thread what a worker would do next: one slice of one job, or less if `go_on` says no. Returns false if
/// no job is due.
///
/// `pick`, modulo the number of jobs, chooses one; 0 is the most urgent. A simulator can so replay any order of
/// background work from a seed. A failure shows in [`Engine::status`].
pub fn step<R: ResourceManager>(engine: &Engine<R>, pick: usize, go_on: &dyn Fn() -> bool) -> bool {
    let jobs = Agenda::of(engine, CHOICES, Instant::now()).jobs;
    let Some(index) = pick.checked_rem(jobs.len()) else { return false };
    jobs[index].run(engine, go_on);
    true
}

/// Does on this thread the purges and checkpoints that are due, until none is or `go_on` says no. It reverts nothing.
pub fn purge_while<R: ResourceManager>(engine: &Engine<R>, go_on: &dyn Fn() -> bool) {
    while go_on()
        && let Some(job) = Agenda::of(engine, 1, Instant::now()).jobs.into_iter().find(|job| !job.is_revert())
    {
        job.run(engine, go_on);
    }
}
