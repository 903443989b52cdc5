//! The part of a step that takes an entry's edit out of a text file which has been edited since.
//!
//! The version that the entry left is the common ancestor of the present one and of the one that is to come back.

use undo_entry::{Facts, Item, When};
use undo_fs::FileType;

use super::Step;
use super::objects::restore_attributes;
use crate::content::Patch;
use crate::state::State;
use crate::{Error, Result};

/// The largest file that is merged. An entry keeps no copy of a larger one that it has written.
const MAX_SIZE: u64 = 1 << 20;

fn is_small_file(facts: &Facts) -> bool {
    facts.kind == FileType::File && facts.size <= MAX_SIZE
}

/// The file at `path`, if history has it and it is text.
fn text(state: &mut State, path: &std::path::Path) -> Result<Option<Vec<u8>>> {
    match state.read_at(path, 0, MAX_SIZE as usize) {
        Err(Error::NotKept(_)) => Ok(None),
        read => Ok(Some(read?.0).filter(|bytes| !bytes.contains(&0))),
    }
}

impl Step<'_, '_> {
    /// The item that had the name of item `number` before: itself, or the file that it was saved over.
    fn predecessor(&self, number: u32, item: &Item) -> Result<Option<(u32, Item)>> {
        let Some(spot) = &item.after else { return Ok(None) };
        let Some(old) = self.entry.child(spot.parent, When::Before, &spot.name)? else { return Ok(None) };
        let old_item = self.entry.item(old)?;
        let is_replaced = item.before.is_none() && old_item.after.is_none() && self.selected.has(old);
        Ok((old == number || is_replaced).then_some((old, old_item)))
    }

    /// Merges a file that has changed since, if the request allows that and it can be done. Returns whether it has.
    pub(super) fn merge(&mut self, number: u32, item: &Item) -> Result<bool> {
        let merged = self.merged(number, item)?;
        self.bench.conflicts.note_mergeable(self.entry.shown_path(number)?, merged.is_some());
        let (Some((old, old_item, bytes)), Some(node)) = (merged.filter(|_| self.bench.merges), self.node(number))
        else {
            return Ok(false);
        };
        let (draft, digest) = (&mut self.bench.draft, twox_hash::XxHash3_128::oneshot(&bytes));
        let object = draft.node(node)?.object;
        draft.change_facts(object, |facts| {
            let mtime = facts.mtime;
            restore_attributes(facts, old_item.object.before(), &item.object.after);
            (facts.size, facts.digest, facts.mtime) = (bytes.len() as u64, Some(digest), mtime);
        })?;
        draft.patch(object, Patch::of_bytes(self.entry.id, bytes))?;
        // Both count as taken back, and the file that is in the tree stays there.
        self.selected.remove(number);
        self.selected.remove(old);
        Ok(true)
    }

    fn merged(&mut self, number: u32, item: &Item) -> Result<Option<(u32, Item, Vec<u8>)>> {
        let (Some((old, old_item)), Some(node)) = (self.predecessor(number, item)?, self.node(number)) else {
            return Ok(None);
        };
        let present = self.bench.draft.facts(node)?;
        let (Some(was_at), Some(left_at)) =
            (self.entry.path(old, When::Before)?, self.entry.path(number, When::After)?)
        else {
            return Ok(None);
        };
        let are_fit = [&present, &item.object.after, old_item.object.before()].into_iter().all(is_small_file);
        if !are_fit || !present.has_attributes_of(&item.object.after) || present.digest.is_none() {
            return Ok(None);
        }
        let Some(base) = text(&mut self.left, &left_at)? else { return Ok(None) };
        let Some(wanted) = text(&mut self.left.other_side(), &was_at)? else { return Ok(None) };
        let content = self.bench.draft.content(self.bench.draft.node(node)?.object)?;
        let edited = content.read(&self.bench.disk, 0, MAX_SIZE as usize)?;
        let merged = (!edited.contains(&0)).then(|| diffy::merge_bytes(&base, &edited, &wanted).ok()).flatten();
        Ok(merged.map(|bytes| (old, old_item, bytes)))
    }
}
