//! Turning operations into changes on the disk.
//!
//! Operations go in batches, and each batch in two steps. The [`planner`] resolves paths, takes locks and logs
//! before-images, and changes nothing. Then the log is flushed, once for the whole batch, and only then does each
//! [`step`] make its system calls. So whatever a crash leaves, the log can undo it. [`ahead`] says when the flush can
//! wait.
//!
//! A batch ends where an operation needs the result of an earlier one, or at its budget.

pub mod ahead;
mod attributes;
pub mod content;
pub mod copier;
pub mod covers;
pub mod direct_readers;
pub mod names;
mod parents;
pub mod planner;
pub mod redo;
mod refusals;
mod staging;
mod stash;
pub mod step;
pub mod wanted;

use std::cell::Cell;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use undo_format::key::Key;
use undo_txn::{Plan, Transaction};

use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::tree::Tree;
use crate::write::ahead::Ahead;
use crate::write::copier::{Copier, Pace};
use crate::write::direct_readers::Undone;
use crate::{Error, Op, Result};
pub use parents::Parents;
use planner::{Cursor, Planned, Planner};
pub use redo::may_be_promised;
use staging::Staging;
pub use stash::papers;
use step::{Failed, Step};

const MAX_OPS: usize = 512;
const MAX_LOGGED: u64 = 256 << 10;
/// At [`Pace::Yield`], the caller gets its turn back after so many batches.
const BATCHES_PER_TURN: usize = 8;

/// A command cannot touch the store, so a quick run of its changes shares one check that the store is in place.
const GRACE: Duration = Duration::from_millis(1);

/// An operation of the API, or a request for another process.
pub trait Plannable {
    /// Whether the work is done for another process. Any error that has changed nothing then leaves the transaction
    /// working, as a failed system call would.
    const IS_EXTERNAL: bool;

    fn plan<'o>(&'o self, planner: &Planner, cursor: &mut Cursor) -> Planned<'o>;

    /// Adds this operation's path to `cause`. `index` is the operation's place in the batch.
    fn blame(&self, index: usize, cause: Error) -> Error;
}

impl Plannable for Op {
    const IS_EXTERNAL: bool = false;

    fn plan<'o>(&'o self, planner: &Planner, cursor: &mut Cursor) -> Planned<'o> {
        self.check_paths().and_then(|()| planner.plan(self, cursor))
    }

    fn blame(&self, index: usize, cause: Error) -> Error {
        self.blame(index, cause)
    }
}

/// An error, and the operation that it belongs to.
struct Fault(usize, Error);

/// What a transaction keeps from one call to the next.
#[derive(Debug)]
pub struct Writer {
    #[doc(hidden)]
    pub ahead: Ahead,
    /// What external requests have resolved. They come one operation at a time, mostly in the same few directories.
    pub parents: Parents,
    /// What another program may change until the transaction ends, so that only its last sync covers it.
    pub exposed: Dirty,
    #[doc(hidden)]
    pub copier: Copier,
    /// Whether the next call is to commit with one flush, if it can. Afterwards, whether it has promised to.
    #[doc(hidden)]
    pub promises: bool,
    /// See `undo_fs::Transaction::restrict`.
    pub is_restricted: bool,
    /// Present from when another process first works in the transaction.
    pub undone: Option<Arc<Undone>>,
    /// How many syncs had failed when the transaction began. A later failure may have been a lost write of its own.
    failed_syncs: u64,
}

impl Writer {
    /// For a transaction that has just begun.
    pub fn new(txn: &Transaction<Files>) -> Writer {
        let (files, (parents, exposed, copier, undone)) = (txn.resource(), Default::default());
        let (ahead, failed_syncs) = (Ahead::new(files.log_ahead_after), files.syncer.failures());
        Writer { ahead, parents, exposed, copier, promises: false, is_restricted: false, undone, failed_syncs }
    }

    /// Applies operations in order.
    pub fn apply(&mut self, txn: &mut Transaction<Files>, ops: &[Op]) -> Result<()> {
        self.run(txn, ops, None, Pace::Wait).map(drop)
    }

    /// Runs `ops`. Returns how far they have got, or `None` once they are finished, as they always are at
    /// [`Pace::Wait`]. If the only operation is a `put`, it may take its data from `source`.
    #[doc(hidden)]
    pub fn run(
        &mut self,
        txn: &mut Transaction<Files>,
        ops: &[impl Plannable],
        source: Option<&mut dyn Read>,
        pace: Pace,
    ) -> Result<Option<Cursor>> {
        let staging = Cell::new(if ops.len() == 1 { Staging::Allowed } else { Staging::Off });
        Driver { txn, source: source.map(|source| source as &mut dyn Read), kept: self, staging, is_untouched: false }
            .run(ops, pace)
    }
}

/// One call of a [`Writer`].
struct Driver<'a> {
    txn: &'a mut Transaction<Files>,
    source: Option<&'a mut dyn Read>,
    kept: &'a mut Writer,
    staging: Cell<Staging>,
    /// Set when the call fails before it has changed anything.
    is_untouched: bool,
}

struct Batch<'a> {
    steps: Vec<(usize, Step<'a>)>,
    /// Where the next batch starts.
    next: Cursor,
    refusal: Option<Fault>,
    needs_flush: bool,
    parents: Parents,
}

impl Driver<'_> {
    fn run<P: Plannable>(mut self, ops: &[P], pace: Pace) -> Result<Option<Cursor>> {
        self.txn.check()?;
        let (mut cursor, mut batches) = (Cursor::default(), 0);
        while cursor.index < ops.len() {
            let (next, is_copying) = self.run_batch(ops, cursor, pace).map_err(|Fault(index, cause)| {
                let error = ops[index].blame(index, cause);
                let goes_on = if P::IS_EXTERNAL {
                    error.kind() != crate::ErrorKind::Conflict
                } else {
                    self.is_untouched && error.is_refusal()
                };
                if !goes_on {
                    self.txn.fail(&error);
                }
                error
            })?;
            (cursor, batches) = (next, batches + 1);
            if pace == Pace::Yield && cursor.index < ops.len() && (is_copying || batches == BATCHES_PER_TURN) {
                return Ok(Some(cursor));
            }
        }
        Ok(None)
    }

    /// Returns where the next batch starts, and whether that waits for a copy which is under way.
    fn run_batch<P: Plannable>(&mut self, ops: &[P], from: Cursor, pace: Pace) -> Result<(Cursor, bool), Fault> {
        let first = |error| Fault(from.index, error);
        let mut parents = Some(std::mem::take(&mut self.kept.parents)).filter(|_| P::IS_EXTERNAL);
        let planned = self.txn.try_plan(|plan| {
            let mut planner = Planner::new(plan);
            (planner.parents, planner.undone) =
                (parents.take().unwrap_or_default().into(), self.kept.undone.as_deref());
            (planner.copier, planner.ahead) = (Some(&self.kept.copier), Some(&self.kept.ahead));
            (planner.staging, planner.is_restricted) = (Some(&self.staging), self.kept.is_restricted);
            self.kept.ahead.begin(&planner);
            let mut batch = plan_batch(&planner, ops, from)?;
            if batch.refusal.is_none() && !matches!(batch.steps[..], [] | [(_, Step::Copy(..))]) {
                let is_single = ops.len() == 1 && !matches!(batch.steps[0].1, Step::Adopt(..));
                batch.needs_flush = self.kept.ahead.conclude(&planner, is_single)?;
            }
            Ok(batch)
        });
        let planned = planned.and_then(|planned| Ok(planned.map_err(undo_txn::Error::LockTimeout)?));
        let Batch { mut steps, next, refusal, needs_flush, parents } = planned.map_err(first)?;
        if P::IS_EXTERNAL {
            self.kept.parents = parents;
            self.kept.parents.shrink();
        }
        let is_first_batch = from == Cursor::default();
        if let Some(refusal) = refusal {
            self.is_untouched = is_first_batch;
            return Err(refusal);
        } else if Staging::advance(&self.staging) {
            return Ok((from, false));
        } else if steps.is_empty() {
            self.kept.promises = false;
            return Ok((next, false));
        }
        self.txn.resource().reserve.complete();
        for (index, step) in &mut steps {
            step.fill(self.source.take()).map_err(|error| Fault(*index, error))?;
        }
        // An adoption skips the check that the store exists: its object is made already, and is either just
        // announced or in a new directory, where it can have harmed nothing.
        if !matches!(steps[0].1, Step::Adopt(..)) {
            self.txn
                .resource()
                .home
                .must_have_existed(if P::IS_EXTERNAL { GRACE } else { Duration::ZERO })
                .map_err(Error::from)
                .inspect_err(|error| self.txn.fail(error))
                .map_err(first)?;
        }
        if let [(_, Step::Copy(file, range))] = &steps[..] {
            let is_done = self.kept.copier.copy(self.txn, file, range.clone(), pace).map_err(first)?;
            return Ok((next, !is_done));
        }
        // A step that fails leaves its images in the log. Those of attributes say nothing false, but that of a name says
        // that the transaction has changed it.
        let only_alters = steps.iter().all(|(_, step)| matches!(step, Step::Alter(..)));
        let announcements: Vec<_> = steps.iter().filter_map(|(_, step)| step.announcement()).collect();
        let is_whole = is_first_batch && next.index == ops.len();
        self.kept.promises = self.kept.promises && is_whole && redo::promise(self.txn, &steps).map_err(first)?;
        let (mut index, mut made, mut written, mut refusal) = (from.index, Vec::new(), None, None);
        let promises = self.kept.promises;
        let change = |view: &undo_txn::View<Files>, dirty: &mut Dirty| {
            let tree = Tree::new(view);
            for (step_index, step) in steps {
                index = step_index;
                dirty.sync_in_batches();
                let dirty = if matches!(step, Step::Allow { .. } | Step::Adopt(..)) {
                    &mut self.kept.exposed
                } else {
                    &mut *dirty
                };
                dirty.began_at(self.kept.failed_syncs);
                match step.apply(&tree, dirty) {
                    Ok(new) => made.extend(new),
                    // An error from this closure fails the transaction.
                    Err(Failed::Halfway(error)) => return Err(error),
                    Err(Failed::Cleanly(error)) => {
                        refusal = Some(error);
                        return Ok(());
                    }
                }
            }
            if promises {
                return view.mark(&Key::Applied(view.xid()).encode());
            }
            written = dirty.is_crowded(&*tree.files.disk).then(|| dirty.take_written());
            Ok(())
        };
        let applied = if needs_flush && !promises { self.txn.apply(change) } else { self.txn.apply_unflushed(change) };
        if needs_flush && applied.is_ok() {
            self.kept.ahead.note_flush();
        }
        let logged = if announcements.is_empty() || applied.is_err() {
            Ok(())
        } else {
            self.txn.plan(|plan| {
                let planner = Planner::new(plan);
                made.iter().try_for_each(|obj| planner.log_made(obj))?;
                announcements.iter().try_for_each(|place| planner.withdraw_announcement(place.as_place()))
            })
        };
        // A refusal leaves the transaction untouched only for a lone operation. Later ones would have logged images for
        // changes that are now never made.
        self.is_untouched = refusal.is_some() && is_first_batch && ops.len() == 1 && only_alters;
        let synced = written.map_or(Ok(()), |written| self.txn.resource().sync(written));
        applied
            .and(refusal.map_or(Ok(()), Err))
            .and(logged)
            .and(synced)
            .map(|()| (next, false))
            .map_err(|error| Fault(index, error))
    }
}

fn plan_batch<'a>(planner: &Planner, ops: &'a [impl Plannable], from: Cursor) -> Result<Batch<'a>> {
    let mut batch =
        Batch { steps: Vec::new(), next: from, refusal: None, needs_flush: false, parents: Parents::default() };
    let (plan, disk): (&Plan<Files>, _) = (planner.plan, &*planner.tree.files.disk);
    let end = ops.len().min(from.index + MAX_OPS);
    while batch.next.index < end {
        let (index, mut cursor) = (batch.next.index, batch.next);
        match ops[index].plan(planner, &mut cursor) {
            Ok(step) => batch.steps.extend(step.map(|step| (index, step))),
            Err(again) if plan.is_blocked() && batch.next == from => {
                // The keys that the next operations need are restored with the same sync.
                for op in &ops[index + 1..end] {
                    let _also_blocked = op.plan(planner, &mut Cursor::default());
                }
                return Err(again);
            }
            // The operation may have failed only because the earlier steps have not run yet. So the batch ends here,
            // and the next one plans the operation again.
            Err(_) if batch.next != from => break,
            Err(error) => {
                batch.refusal = Some(Fault(index, error));
                break;
            }
        }
        let is_finished = !std::mem::take(&mut cursor.has_more);
        batch.next = if is_finished { Cursor { index: index + 1, ..Cursor::default() } } else { cursor };
        let is_crowded = batch.steps.len() >= undo_disk::batch_size(disk).min(4) && disk.is_short_of_handles();
        if !is_finished || is_crowded || plan.logged_bytes() >= MAX_LOGGED {
            break;
        }
    }
    // A blocked plan has locked no directory, so what it has resolved may not stay true.
    if !plan.is_blocked() {
        batch.parents = planner.parents.take();
    }
    Ok(batch)
}
