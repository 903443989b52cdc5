//! The part of a step that compares the draft with what the entry left.

use undo_entry::{Facts, Item};
use undo_fs::FileType;
use undo_fs::archive::Hashing;

use super::Step;
use super::objects::restore_attributes;
use crate::content::have_same_content;
use crate::draft::NodeId;
use crate::flags::Flags;
use crate::{Problem, Result};

/// Whether `present` has the attributes that the entry left. For a directory that stays, only those that the entry
/// changed are compared.
fn has_sealed_attributes(present: &Facts, item: &Item) -> bool {
    if present.kind != FileType::Dir || item.before.is_none() {
        return present.has_attributes_of(&item.object.after);
    }
    let mut expected = present.clone();
    restore_attributes(&mut expected, &item.object.after, item.object.before());
    present.has_attributes_of(&expected)
}

impl Step<'_, '_> {
    /// How an item that the entry left in the tree has changed since, if it has.
    pub(super) fn examine(&mut self, number: u32, item: &Item) -> Result<Option<Problem>> {
        let Some(node) = self.find(number)? else { return Ok(item.after.as_ref().map(|_| Problem::Missing)) };
        let (mut present, sealed) = (self.bench.draft.facts(node)?, &item.object.after);
        if present.digest.is_none() && sealed.digest.is_some() && present.kind == FileType::File {
            present = self.with_digest(node)?;
        }
        let has_content = have_same_content(&present, sealed) || self.stages_the_same(node, item)?;
        Ok((!has_content || !has_sealed_attributes(&present, item)).then_some(Problem::Changed))
    }

    /// The facts of a file that may have been loaded without being read.
    fn with_digest(&mut self, node: NodeId) -> Result<Facts> {
        let (draft, disk) = (&mut self.bench.draft, &self.bench.disk);
        let object = draft.node(node)?.object;
        if !draft.object(object)?.is_patched {
            let digest = disk.glance(&draft.disk_path(node)?, Hashing::Read)?.and_then(|facts| facts.digest);
            draft.change_facts(object, |facts| facts.digest = digest)?;
        }
        draft.facts(node)
    }

    pub(super) fn check_seals(&mut self) -> Result<()> {
        self.for_each_selected(|step, number, item| match step.examine(number, item)? {
            Some(Problem::Changed) if step.merge(number, item)? => Ok(()),
            Some(problem) => {
                step.differing.insert(number);
                step.conflict(number, problem)
            }
            None => Ok(()),
        })
    }

    /// Whether an object that is none of the entry's items has been made or written since the entry began.
    pub(super) fn is_later_work(&mut self, node: NodeId) -> Result<bool> {
        if !self.entry.is_newer(&self.bench.draft.facts(node)?) {
            return Ok(false);
        }
        // The undo of a later entry gives a file its old bytes and a new mtime, which is no later work. So the file is
        // compared with the state that this entry left, which has the old mtime.
        let left = self.left.facts(&self.bench.draft.path(node)?)?.filter(|left| !self.entry.is_newer(left));
        left.map_or(Ok(true), |left| Ok(!have_same_content(&self.with_digest(node)?, &left)))
    }

    /// The selected items, and the directories that they were in. Each is looked for now.
    pub(super) fn with_their_directories(&mut self) -> Result<Flags> {
        let mut all = self.selected.clone();
        self.for_each_selected(|step, _, item| {
            let mut above = item.before.as_ref().map(|spot| spot.parent);
            while let Some(dir) = above.filter(|&dir| all.insert(dir)) {
                step.find(dir)?;
                above = step.entry.item(dir)?.before.map(|spot| spot.parent);
            }
            Ok(())
        })?;
        Ok(all)
    }

    /// The nodes of the selected items that have been looked for.
    pub(super) fn claimed(&self) -> Flags {
        self.selected.iter().filter_map(|number| self.node(number)).collect()
    }

    /// Notes what has come into the directories that are to go.
    pub(super) fn find_strangers(&mut self) -> Result<()> {
        let claimed = self.claimed();
        self.for_each_selected(|step, number, item| {
            let is_going = item.is_dir() && item.before.is_none() && !step.differing.has(number);
            let Some(dir) = step.node(number).filter(|_| is_going) else { return Ok(()) };
            let is_unlisted = item.object.is_unlisted || step.entry.has_brought_in(&item.object);
            let (bench, mut dirs) = (&mut *step.bench, vec![dir]);
            while let Some(dir) = dirs.pop() {
                let mut children = bench.draft.list(&mut bench.disk, dir)?;
                while let Some((_, child)) = bench.draft.next_child(&mut children)? {
                    match claimed.has(child) {
                        true => {}
                        false if !is_unlisted => bench.conflict_at(child, Problem::New)?,
                        // The files in a directory that came into the tree whole have no seals, so only a later mtime
                        // shows a change.
                        false => match bench.draft.facts(child)? {
                            Facts { kind: FileType::Dir, .. } => dirs.push(child),
                            facts if facts.mtime > step.entry.time => bench.conflict_at(child, Problem::Changed)?,
                            _ => {}
                        },
                    }
                }
            }
            Ok(())
        })
    }
}
