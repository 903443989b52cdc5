//! Comparing two texts line by line. Only a line feed ends a line, and each line keeps its own.

use std::ops::Range;

use imara_diff::{Algorithm, Diff, InternedInput};

/// The unchanged lines that a hunk shows on each side of an edit.
const CONTEXT: usize = 3;

pub(crate) struct LineDiff<'a> {
    pub(crate) old: Vec<&'a [u8]>,
    pub(crate) new: Vec<&'a [u8]>,
    edits: Vec<Edit>,
}

/// Lines of the old text, and the lines of the new text that take their place.
pub(crate) struct Edit {
    pub(crate) old: Range<usize>,
    pub(crate) new: Range<usize>,
}

/// Edits that lie close together.
pub(crate) struct Hunk<'a> {
    /// All the lines that the hunk shows, with their context.
    pub(crate) span: Edit,
    pub(crate) edits: &'a [Edit],
}

impl<'a> LineDiff<'a> {
    pub(crate) fn new(old: &'a [u8], new: &'a [u8]) -> LineDiff<'a> {
        let input = InternedInput::new(old, new);
        // As in git, the search for the shortest diff settles for a longer one where it would take too many steps.
        let mut diff = Diff::compute(Algorithm::Myers, &input);
        diff.postprocess_lines(&input);
        let lines = |range: Range<u32>| range.start as usize..range.end as usize;
        let edits = diff.hunks().map(|hunk| Edit { old: lines(hunk.before), new: lines(hunk.after) }).collect();
        let [old, new] = [old, new].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect());
        LineDiff { old, new, edits }
    }

    pub(crate) fn insertions(&self) -> usize {
        self.edits.iter().map(|edit| edit.new.len()).sum()
    }

    pub(crate) fn deletions(&self) -> usize {
        self.edits.iter().map(|edit| edit.old.len()).sum()
    }

    pub(crate) fn hunks(&self) -> impl Iterator<Item = Hunk<'_>> {
        self.edits.chunk_by(|a, b| b.old.start - a.old.end <= 2 * CONTEXT).map(|edits| {
            let (first, last) = (&edits[0], &edits[edits.len() - 1]);
            let (lead, trail) = (CONTEXT.min(first.old.start), CONTEXT.min(self.old.len() - last.old.end));
            let span = Edit {
                old: first.old.start - lead..last.old.end + trail,
                new: first.new.start - lead..last.new.end + trail,
            };
            Hunk { span, edits }
        })
    }
}
