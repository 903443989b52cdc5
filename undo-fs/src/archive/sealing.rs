//! Observing a kept transaction that is about to commit or prepare. The observations are forced with its changes.

use rustix::io::Errno;
use undo_entry::framing::Writer;
use undo_entry::gather::Gathered;
use undo_entry::observation::{Observation, SEALED};
use undo_entry::{OldBytes, Outcome};
use undo_tree::error::errno;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::history::Need;
use undo_tree::namespace::tree::Tree;
use undo_tree::write::papers;
use undo_txn::Transaction;

use super::observe::{Observer, Purpose};
use super::tag;
use crate::archive::hook::HasArchive;
use crate::{Error, Result};

/// Observations are written to their file once they take this many bytes.
const MAX_IN_MEMORY: u64 = 1 << 20;
/// The space that is set aside for undo covers the manifest of this many bytes of observations.
const COVERED_BY_RESERVE: u64 = 128 << 10;
/// A manifest takes at most this many times the bytes of its observations.
const GROWTH: u64 = 3;

/// A commit with no more observations than this, and no large copy, makes its manifest at once.
const FEW: usize = 256;

/// How a transaction is about to be decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Prepare,
    Commit {
        /// Whether the only bytes that it has logged are those that its files had before it.
        logs_only_old_bytes: bool,
    },
}

fn old_bytes(observation: &Observation) -> Option<&OldBytes> {
    if let Observation::Object(_, observed) = observation { observed.old_bytes.as_ref() } else { None }
}

struct Sealing {
    decision: Decision,
    /// How many more observations leave the transaction a small one, if it still is.
    room: Option<usize>,
    /// How many older files it has written.
    written: usize,
    observer: Observer,
    sealed: Writer,
    /// A commit's observations so far, which spare its purge reading them back, and those that are yet to join them.
    gathered: Option<Gathered>,
    unsorted: Vec<Observation>,
    is_observed: bool,
}

/// After a failure the purge reads the observations back from their file.
fn sort(gathered: &mut Option<Gathered>, unsorted: &mut Vec<Observation>) {
    let batch = std::mem::take(unsorted);
    if let Some(Err(error)) = gathered.as_mut().map(|all| all.add(batch)) {
        tracing::debug!(%error, "a commit's observations are sorted later");
        *gathered = None;
    }
}

impl Sealing {
    /// Returns whether all is written. After an error it can be called again.
    fn advance(&mut self, tree: &Tree) -> Result<bool> {
        let Sealing { decision, room, written, observer, sealed, gathered, unsorted, is_observed } = self;
        if !*is_observed {
            let is_last = super::in_parallel::advance(observer, tree, &mut || sort(gathered, unsorted))?;
            if !observer.observations.is_empty() {
                sealed.push(&observer.observations)?;
                let copies = || observer.observations.iter().filter_map(old_bytes);
                let are_small = copies().all(|copy| copy.path.is_empty());
                *room = room.filter(|_| are_small).and_then(|room| room.checked_sub(observer.observations.len()));
                *written += copies().count();
                unsorted.append(&mut observer.observations);
            }
            if is_last {
                sealed.push(&[] as &[Observation])?;
                *is_observed = true;
            } else if sealed.in_memory() < MAX_IN_MEMORY {
                return Ok(false);
            }
        }
        let papers = papers(tree.files, tree.view.xid(), &mut observer.dirty)?;
        sealed.spill(&tree.files.syncer, &papers, &mut observer.dirty)?;
        if !*is_observed {
            return Ok(false);
        }
        // The manifest is made after the commit, when it is too late to roll back for want of space.
        let uncovered = sealed.offset().saturating_sub(COVERED_BY_RESERVE);
        if uncovered > 0 && tree.files.disk.space()?.is_some_and(|space| space.free < GROWTH * uncovered) {
            return errno(Errno::NOSPC);
        }
        sealed.write(&tree.files.syncer, &papers, SEALED, &mut observer.dirty)?;
        if room.is_none() {
            sort(gathered, unsorted);
            // Only the latest commit's are kept, which bounds the memory however far the purges lag.
            *tree.files.archive().gathered.lock() = gathered.take().map(|all| (tree.view.xid(), all));
        } else if let (Decision::Commit { logs_only_old_bytes }, Some(_)) = (*decision, room.take())
            && tree.view.is_alone()
        {
            match super::file_away::make_early(tree, logs_only_old_bytes.then_some(*written), &mut observer.dirty) {
                // The purge makes the manifest then, and can free the reserve for it.
                Err(error) if tree.files.is_out_of_space(&error) => {}
                made => made?,
            }
        }
        Ok(true)
    }
}

/// Observes a kept transaction before its commit or prepare. If observing fails, the transaction's
/// [`Keep`](super::Keep) says whether it goes on without an entry. `has_flushed` says that its first records are durable.
pub(crate) fn before_deciding(txn: &mut Transaction<Files>, decision: Decision, has_flushed: bool) -> Result<()> {
    // The tag must be durable before the shelf is made. Otherwise a crash could leave a shelf whose transaction the log
    // does not know, and no purge would delete it.
    if !has_flushed {
        txn.apply(|_, _| Ok(()))?;
    }
    let scratch = txn.resource().scratch();
    let mut sealing = Sealing {
        decision,
        room: Some(FEW),
        written: 0,
        observer: Observer::new(&scratch, Purpose::Commit),
        sealed: Writer::new(),
        gathered: (decision != Decision::Prepare).then(|| Gathered::new(&scratch, Outcome::Committed)),
        unsorted: Vec::new(),
        is_observed: false,
    };
    let mut is_finished = false;
    while !is_finished {
        is_finished = txn.plan(|plan| {
            let tree = Tree::new(plan);
            sealing.advance(&tree).or_else(|error| match error {
                Error::Engine(_) => Err(error),
                _ if tree.files.is_out_of_space(&error) && tree.files.archive().give_way(tree.files, Need::Room) => {
                    Ok(false)
                }
                _ if tag::may_commit_without(&tree, &error)? => tag::give_up(plan, &error).map(|()| true),
                _ => Err(Error::NotKept(Box::new(error))),
            })
        })?;
        let dirty = &mut sealing.observer.dirty;
        if dirty.is_crowded(&*txn.resource().disk) {
            txn.resource().sync(dirty.take_written()).inspect_err(|error| txn.fail(error))?;
        }
    }
    txn.apply_unflushed(|_, dirty| {
        dirty.absorb(sealing.observer.dirty);
        Ok(())
    })
}
