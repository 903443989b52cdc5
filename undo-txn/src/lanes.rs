//! Reverting on two threads.
//!
//! A *stretch* is a run of consecutive records whose keys the resource has each given a lane. Its two lanes are restored
//! side by side, each in the order of the log. Any other key ends the stretch, and so keeps its place in that order.
//!
//! The revert holds the latch for both lanes, and lends each a view that cannot begin a system action. A lane stops at
//! its first error, and when someone waits for the latch. Progress then counts up to the first record that is not done.
//! The records after it are restored again, which is harmless (I4), and an error comes again where it can be dealt with.

use std::ops::Range;
use std::time::SystemTime;

use undo_record::{Body, Change, Lsn};
use undo_wal::Backwards;

use crate::engine::Core;
use crate::journal::Journal;
use crate::revert::{Progress, Slice, cost_of};
use crate::view::Latch;
use crate::{ResourceManager, Undo, View};

const LONGEST_STRETCH: usize = 1024;
/// A stretch that is shorter than this part of a slice is not worth a thread.
const LEAST_PART: usize = 128;

struct Record {
    lsn: Lsn,
    change: Change,
    /// `None` if there is nothing to restore.
    lane: Option<usize>,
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
        if slice.has_failed_lane || !self.resource.has_lanes(view)? {
            return Ok(false);
        }
        let stretch = self.read_stretch(view, log, progress.next, slice.budget);
        if stretch.iter().flat_map(|record| record.lane).count() < (self.config.revert_slice / LEAST_PART).max(2) {
            return Ok(false);
        }

        let xid = view.xid();
        let run = |lane: usize, dirty: &mut R::Dirty| {
            let view = View::new(self, xid, Latch::Shared);
            for (done, record) in stretch.iter().enumerate().filter(|(_, record)| record.lane == Some(lane)) {
                let (key, image) = (record.change.key.clone(), record.change.image.clone());
                let undo = Undo { xid, key, image, unattended: Some(unattended.clone()) };
                // I5, as for any other record.
                let restore = |owner: Option<crate::Owner>| match owner.filter(|owner| owner.lsn == record.lsn) {
                    Some(_) => self.resource.restore(&view, &undo, dirty),
                    None => Ok(()),
                };
                if view.owner(&undo.key).and_then(restore).is_err() || view.wants_exclusive.get() {
                    return (done, true);
                } else if view.is_contended() {
                    return (done + 1, false);
                }
            }
            (stretch.len(), false)
        };
        let (mut first, mut second) = Default::default();
        let (own, other) = (&mut slice.dirty, slice.other_dirty.get_or_insert_default());
        self.resource.side_by_side(&mut || first = run(0, own), &mut || second = run(1, other));

        slice.has_failed_lane = first.1 || second.1;
        for Record { change, .. } in &stretch[..first.0.min(second.0)] {
            (progress.next, progress.applied) = (change.prev, progress.applied + 1);
            slice.budget = slice.budget.saturating_sub(cost_of(change));
        }
        Ok(true)
    }

    /// A record that cannot be read ends the stretch. The revert meets the error when it gets there.
    fn read_stretch(&self, view: &View<R>, log: &mut Backwards, mut next: Option<Lsn>, budget: usize) -> Vec<Record> {
        let mut stretch = Vec::new();
        while let Some(lsn) = next.filter(|_| stretch.len() < budget.min(LONGEST_STRETCH) && !view.is_contended())
            && let Ok((Body::Change(change), prev)) = Journal::follow_link(log, view.xid(), lsn)
        {
            let lane = match (change.first && !change.bare).then(|| self.resource.lane(&change.key, &change.image)) {
                Some(None) => break,
                lane => lane.flatten().map(|lane| (lane % 2) as usize),
            };
            stretch.push(Record { lsn, change, lane });
            next = prev;
        }
        stretch
    }
}
