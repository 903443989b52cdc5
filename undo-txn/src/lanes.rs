//! Reverting on two threads, or *lanes*.
//!
//! A *stretch* is a run of consecutive records whose keys the resource calls independent. It is cut into *parts*, and
//! the lanes take alternate ones. The lane that is done first takes over the other's last parts. Any other key ends the
//! stretch, and so keeps its place in the order of the log.
//!
//! The revert holds the latch for both lanes, and lends each a view that cannot begin a system action. A lane stops at
//! its first error, and when someone waits for the latch. Progress then counts up to the first record that is not done.
//! The rest of the slice goes record by record: so an error comes again where it can be dealt with, and a steady reader
//! wastes no more than one stretch. Some records are then restored twice, which is harmless (I4).

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use undo_record::{Body, Lsn};
use undo_wal::{Backwards, Position};

use crate::engine::Core;
use crate::journal::Journal;
use crate::revert::{Progress, Slice, cost_of};
use crate::view::Latch;
use crate::{ResourceManager, Undo, View};

/// The first stretch is read before the lanes start, so it is short. Each later one is read beside the one before, and
/// is longer, since starting and joining a thread takes as long as about a hundred records.
const FIRST_STRETCH: usize = 512;
const GROWTH: usize = 4;
const LONGEST_STRETCH: usize = 8192;
/// A shorter stretch is not worth a thread. A small slice lowers that to a fraction of itself, so tests reach the lanes.
const SHORTEST_STRETCH: usize = 64;
const LEAST_FRACTION: usize = 128;
/// The most parts of a stretch.
const PARTS: usize = 128;

struct Record {
    lsn: Lsn,
    prev: Option<Lsn>,
    cost: usize,
    /// Present if it has the oldest image of a key that the transaction still owns (I5).
    undo: Option<Undo>,
}

/// How much of a slice's budget `records` take. Two threads do twice as much in a slice's time.
fn cost_in_lanes(records: &[Record]) -> usize {
    records.iter().map(|record| record.cost).sum::<usize>().div_ceil(2)
}

#[derive(Default)]
pub(crate) struct Stretch {
    records: Vec<Record>,
    /// Where the log ended when they were read. Only a later record can take a key from the transaction.
    log_end: Option<Position>,
}

struct Part<'a> {
    records: &'a [Record],
    is_taken: AtomicBool,
    /// How many of the records are done.
    done: AtomicUsize,
}

/// The parts that `lane` gets, each at the moment when it asks for it.
fn parts_for<'a>(lane: usize, parts: &'a [Part<'a>]) -> impl Iterator<Item = &'a Part<'a>> {
    let (own, late) = (parts.iter().skip(lane).step_by(2), parts.iter().skip(parts.len().div_ceil(2)).rev());
    own.chain(late).filter(|part| !part.is_taken.swap(true, Relaxed))
}

impl<R: ResourceManager> Core<R> {
    /// Restores the stretch that starts at `progress`. Returns false if that is left to be done record by record.
    pub(crate) fn revert_stretch(
        &self,
        view: &View<R>,
        log: &mut Backwards,
        unattended: &Range<SystemTime>,
        progress: &mut Progress,
        slice: &mut Slice<R>,
    ) -> Result<bool, R::Error> {
        let mut stretch = std::mem::take(&mut slice.next_stretch);
        if slice.is_serial || !self.resource.has_lanes(view)? {
            return Ok(false);
        }
        let is_current = stretch.log_end == Some(self.journal.wal.end());
        if !is_current || stretch.records.first().map(|record| record.lsn) != progress.next {
            stretch = self.read_stretch(view, log, unattended, progress.next, slice.budget, FIRST_STRETCH);
        }
        let stretch = stretch.records;
        let shortest = (self.config.revert_slice / LEAST_FRACTION).clamp(2, SHORTEST_STRETCH);
        if stretch.iter().filter(|it| it.undo.is_some()).count() < shortest {
            return Ok(false);
        }

        let part = |records| Part { records, is_taken: AtomicBool::new(false), done: AtomicUsize::new(0) };
        let (xid, parts) = (view.xid(), Vec::from_iter(stretch.chunks(stretch.len().div_ceil(PARTS)).map(part)));
        let run = |lane: usize, dirty: &mut R::Dirty| {
            let view = View::new(self, xid, Latch::Shared);
            for (part, record) in parts_for(lane, &parts).flat_map(|it| it.records.iter().map(move |one| (it, one))) {
                if let Some(undo) = &record.undo
                    && (self.resource.restore(&view, undo, dirty).is_err() || view.wants_exclusive.get())
                {
                    break;
                }
                part.done.store(part.done.load(Relaxed) + 1, Relaxed);
                if view.is_contended() {
                    break;
                }
            }
        };
        let after = stretch.last().and_then(|it| it.prev);
        let budget = slice.budget.saturating_sub(cost_in_lanes(&stretch));
        let longest = LONGEST_STRETCH.min(GROWTH * stretch.len());
        let (own, other) = (&mut slice.dirty, slice.other_dirty.get_or_insert_default());
        let mut lead = || {
            slice.next_stretch = self.read_stretch(view, log, unattended, after, budget, longest);
            run(0, own);
        };
        self.resource.side_by_side(&mut lead, &mut || run(1, other));

        let are_done = parts.iter().flat_map(|part| (0..part.records.len()).map(|nth| nth < part.done.load(Relaxed)));
        let done = &stretch[..are_done.take_while(|&is_done| is_done).count()];
        slice.is_serial = done.len() < stretch.len();
        progress.next = done.last().map_or(progress.next, |last| last.prev);
        progress.applied += done.len() as u64;
        slice.budget = slice.budget.saturating_sub(cost_in_lanes(done));
        Ok(true)
    }

    /// It also looks the keys up, since two threads that share the index's cache slow each other down.
    ///
    /// A record or a key that cannot be read ends the stretch. The revert meets the error when it gets there.
    fn read_stretch(
        &self,
        view: &View<R>,
        log: &mut Backwards,
        unattended: &Range<SystemTime>,
        mut next: Option<Lsn>,
        budget: usize,
        longest: usize,
    ) -> Stretch {
        let (mut records, log_end) = (Vec::new(), Some(self.journal.wal.end()));
        while let Some(lsn) =
            next.filter(|_| records.len() < budget.saturating_mul(2).min(longest) && !view.is_contended())
            && let Ok((Body::Change(change), prev)) = Journal::follow_link(log, view.xid(), lsn)
        {
            let has_image = change.first && !change.bare;
            if has_image && !self.resource.is_independent(&change.key, &change.image) {
                break;
            }
            let Ok(owner) = has_image.then(|| view.owner(&change.key)).transpose() else { break };
            let (cost, is_due) = (cost_of(&change), owner.flatten().is_some_and(|owner| owner.lsn == lsn));
            let undo =
                Undo { xid: view.xid(), key: change.key, image: change.image, unattended: Some(unattended.clone()) };
            records.push(Record { lsn, prev, cost, undo: is_due.then_some(undo) });
            next = prev;
        }
        Stretch { records, log_end }
    }
}
