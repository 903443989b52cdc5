//! The part of a step that moves names: taking out what is new, and putting back what was there.

use undo_entry::{Item, When};
use undo_fs::FileType;
use undo_fs::archive::Hashing;

use super::{Step, Workbench};
use crate::draft::{Children, NodeId, Origin};
use crate::flags::Flags;
use crate::{Conflict, Error, Problem, Result};

impl Step<'_, '_> {
    /// Detaches all that is new or has moved.
    pub(super) fn take_out(&mut self) -> Result<()> {
        self.for_each_selected(|step, number, item| {
            let Some(node) = step.node(number) else { return Ok(()) };
            let (found, sealed, differs) =
                (step.bench.draft.facts(node)?, &item.object.after, step.differing.has(number));
            // A file that came into the tree and was then changed gets its old state back before it leaves, since an
            // older entry or another name may need that state.
            if !item.object.was_there && !differs && found.kind != FileType::Dir {
                step.restore_state(node, number, &step.entry.clone(), &item.object)?;
            }
            let is_brought_in = step.entry.has_brought_in(&item.object);
            if is_brought_in && !step.is_rescued_with_its_directory(item)? {
                step.rescue_if_only_copy(node, number)?;
            }
            if is_brought_in && found.kind == FileType::Dir {
                // An older entry that moved it out must not get it back with what it has gained since.
                step.bench.draft.detach(node)?;
                step.set_node(number, None);
            } else if item.before.is_none() || found.kind != sealed.kind {
                step.bench.remove(node)?;
                // A file that an editor has saved anew stands for the one that the entry knew.
                if !differs && sealed.identity != found.identity {
                    step.bench.removed.add(sealed.identity, node)?;
                }
                step.set_node(number, None);
            } else if item.before != item.after {
                step.bench.removed.note_move(node);
                step.bench.draft.detach(node)?;
            }
            Ok(())
        })
    }

    fn is_rescued_with_its_directory(&self, item: &Item) -> Result<bool> {
        let dir = item.after.as_ref().map(|spot| spot.parent).filter(|&dir| self.selected.has(dir));
        dir.map_or(Ok(false), |dir| Ok(self.entry.has_brought_in(&self.entry.item(dir)?.object)))
    }

    /// Rescues an object that a command moved in from outside the root, unless it has links elsewhere. It has no place
    /// to go back to, and the undo's own entry will expire.
    fn rescue_if_only_copy(&mut self, node: NodeId, number: u32) -> Result<()> {
        let found = self.bench.draft.facts(node)?;
        if found.kind != FileType::Dir && found.nlink > self.entry.manifest.links(found.identity).count() as u64 {
            return Ok(());
        }
        let (Workbench { rescues, draft, .. }, as_path) = (&mut *self.bench, self.entry.shown_path(number)?);
        rescues.add_node(draft, node, as_path, "what a command had moved in from outside the root")
    }

    /// Puts back the `wanted` items, from the top down. They are the selected items and their directories.
    pub(super) fn put_all_back(&mut self, wanted: &Flags) -> Result<()> {
        let (entry, mut needed) = (self.entry.clone(), Vec::new());
        for row in entry.top_down(0, When::Before) {
            let (number, item) = row?;
            if wanted.has(number) {
                needed.extend((!self.selected.has(number)).then_some(number));
                self.put_back(number, &item)?;
            }
        }
        // A directory that was made for something that cannot be restored is not needed after all.
        for number in needed.into_iter().rev() {
            let (Some(dir), draft) = (self.node(number), &mut self.bench.draft) else { continue };
            if draft.node(dir)?.origin == Origin::New && draft.next_child(&mut Children::of(dir))?.is_none() {
                draft.detach(dir)?;
            }
        }
        Ok(())
    }

    /// Gives an item the place and the state that it had. Its directory has been put back already.
    fn put_back(&mut self, number: u32, item: &Item) -> Result<()> {
        let (entry, object, is_selected) = (self.entry.clone(), &item.object, self.selected.has(number));
        match self.node(number) {
            Some(node) if !is_selected && self.bench.draft.node(node)?.is_dir() => return Ok(()),
            Some(node) if is_selected => {
                self.restore_state(node, number, &entry, object)?;
                if number == 0 || self.bench.draft.node(node)?.place.is_some() {
                    return Ok(());
                }
            }
            _ => {}
        }
        let place = item.before.as_ref().and_then(|spot| Some((self.node(spot.parent)?, spot.name.clone())));
        let Some(place) = place else { return self.conflict(number, Problem::NotRestorable) };
        let (node, Workbench { draft, disk, .. }) = (self.node(number).filter(|_| is_selected), &mut *self.bench);
        let occupant = draft.child(disk, place.0, &place.1, Hashing::UnlessLike(object.before()))?;
        if let Some(occupant) = occupant.filter(|_| node.is_none()) {
            let facts = draft.facts(occupant)?;
            // A directory that is there again serves as well as the old one, and keeps what it holds.
            if facts.identity == object.after.identity || facts.kind == FileType::Dir && item.is_dir() {
                if facts.identity == object.after.identity {
                    self.restore_state(occupant, number, &entry, object)?;
                } else if is_selected {
                    self.bench.conflict_at(occupant, Problem::New)?;
                }
                self.set_node(number, Some(occupant));
                return Ok(());
            }
        }
        if node.filter(|_| item.is_dir()).map_or(Ok(false), |dir| draft.lies_in(place.0, dir))? {
            let path = entry.path(number, When::Before)?.unwrap_or_default();
            return Err(Error::Conflicts(vec![Conflict {
                path,
                problem: Problem::NotRestorable,
                is_mergeable: false,
            }]));
        }
        let node = node.map_or_else(|| self.bring_back(number, item), |node| Ok(Some(node)))?;
        self.set_node(number, node);
        let Some(node) = node else { return self.conflict(number, Problem::NotRestorable) };
        if let Some(occupant) = occupant {
            self.bench.conflict_at(occupant, Problem::New)?;
            self.bench.remove(occupant)?;
        }
        if item.after.is_none() {
            self.taken.insert(number);
        }
        self.bench.draft.attach(node, place)
    }
}
