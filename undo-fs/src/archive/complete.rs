//! Completing the copy of a large file that a commit has overwritten in part, where that is cheap.
//!
//! The saved parts fit only the version that the commit left. With the rest as well, the old version can come back
//! whatever is written later. The rest is the same in both versions, so it is taken from the file itself.

use std::ops::Range;

use rangemap::RangeSet;
use undo_disk::{BLOCK, Obj};
use undo_entry::{Facts, OldBytes};
use undo_format::key;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::tree::Tree;
use undo_txn::Owner;

use crate::Result;

/// Without reflinks, the rest of the file is copied only if at least one part in this many is saved already.
const WORTH_COPYING: u64 = 16;
/// The most bytes that one step copies, and the most that it shares by reflink.
const CHUNK: u64 = 4 << 20;
const REFLINK_CHUNK: u64 = 256 << 20;

pub(super) struct Completion {
    /// Open for reading.
    file: Obj,
    /// Open for writing.
    copy: Obj,
    may_copy: bool,
    /// The ranges that are still to copy. The next is last.
    gaps: Vec<Range<u64>>,
    /// Where the copy has data.
    data: RangeSet<u64>,
    saved: OldBytes,
}

pub(super) enum Progress {
    UnderWay,
    Done(OldBytes),
    /// The copy cannot be completed cheaply, or the disk is full. Only the saved parts are kept.
    GivenUp,
}

impl Completion {
    /// `None` if there is nothing to complete, or the rest of the file is not that of the old version.
    pub(super) fn new(
        tree: &Tree,
        [file, copy]: [Obj; 2],
        saved: &OldBytes,
        old: &Facts,
    ) -> Result<Option<Completion>> {
        let gaps: Vec<_> = saved.gaps(old.size, file.stat.size).into_iter().rev().collect();
        let is_anothers = |owner: &Owner| tree.log.is_anothers_change(owner);
        let has_pending = |prefix: Vec<u8>| tree.view.scan(&prefix, &[], 1, is_anothers).map(|keys| !keys.is_empty());
        if saved.is_whole
            || saved.is_mixed
            || gaps.is_empty()
            || tree.view.has_aborted()
                && (has_pending(key::blocks_of(file.id()))? || has_pending(key::spans_of(file.id()))?)
        {
            return Ok(None);
        }
        let size = old.size.min(file.node.allocated()?.max(saved.size()));
        let has_room = tree.files.disk.space()?.is_none_or(|space| space.free / 2 > size);
        let (may_copy, data) = (has_room && saved.size() * WORTH_COPYING >= size, saved.data.iter().cloned().collect());
        Ok(Some(Completion { file, copy, may_copy, gaps, data, saved: saved.clone() }))
    }

    /// Does one step. After an error it can be called again.
    pub(super) fn advance(&mut self, tree: &Tree, dirty: &mut Dirty) -> Result<Progress> {
        let Some(gap) = self.gaps.last_mut() else {
            let data = self.data.iter().cloned().collect();
            return Ok(Progress::Done(OldBytes {
                is_whole: true,
                data,
                holes: Vec::new(),
                digest: None,
                ..self.saved.clone()
            }));
        };
        let (from, to) = (&*self.file.node, &self.copy.node);
        let Some(start) = from.next_data(gap.start)?.map(|at| at / BLOCK * BLOCK).filter(|&at| at < gap.end) else {
            self.gaps.pop();
            return Ok(Progress::UnderWay);
        };
        let end = from.next_hole(start)?.max(start + 1).next_multiple_of(BLOCK).min(gap.end);
        tree.files.touch_written(dirty, &self.copy);
        let fill = || -> Result<Option<u64>> {
            let [shared_end, copied_end] = [REFLINK_CHUNK, CHUNK].map(|chunk| end.min(start + chunk));
            if to.reflink(from, start..shared_end)? {
                return Ok(Some(shared_end));
            }
            // A copy stops short if another program has cut the file.
            Ok(self
                .may_copy
                .then(|| to.copy_range(from, start..copied_end))
                .transpose()?
                .filter(|&at| at == copied_end))
        };
        match fill() {
            Ok(Some(end)) => {
                self.data.insert(start..end);
                gap.start = end;
                self.gaps.pop_if(|gap| gap.is_empty());
                Ok(Progress::UnderWay)
            }
            Err(error) if !tree.files.is_out_of_space(&error) => Err(error),
            _ => Ok(Progress::GivenUp),
        }
    }
}
