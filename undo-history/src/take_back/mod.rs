//! Taking back one entry in a draft.
//!
//! Each item is first found by its path, and compared with its seal. Then all that is new or moved is detached, and
//! all that was moved or removed is attached where it was, from the top down. A conflict is noted and then overridden,
//! so the draft is always what a forced undo would give. Nothing is lost by that: whatever the draft displaces goes
//! into the entry of the undo.

mod objects;

use std::path::PathBuf;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use undo_fs::archive::{Facts, Hashing, Inspector, Item, Object, Spot};
use undo_fs::external::Identity;
use undo_fs::{FileType, Timestamp};

use crate::draft::{Draft, NodeId, Origin, ROOT, have_same_content, path_of};
use crate::ledger::Items;
use crate::pool::{Loaded, Pool};
use crate::{Conflict, Error, Problem, Result};
use objects::restore_attributes;

/// A draft, and what the steps of one undo share.
pub(crate) struct Workbench<'a, 'd> {
    pub(crate) draft: Draft,
    pub(crate) disk: Inspector<'d>,
    pub(crate) pool: Pool<'a>,
    pub(crate) conflicts: Vec<Conflict>,
    /// What earlier steps have removed from the draft. An older entry may want it back.
    removed: HashMap<Identity, Vec<NodeId>>,
}

/// The work on one entry.
pub(crate) struct Step<'w, 'a, 'd> {
    bench: &'w mut Workbench<'a, 'd>,
    entry: Rc<Loaded>,
    time: Timestamp,
    /// Items that an earlier undo has taken back, and which are therefore where they were before.
    undone: Items,
    /// The node of each item that has been looked for.
    nodes: HashMap<usize, Option<NodeId>>,
    /// Objects of the draft that this step has restored, since several names can lead to one.
    restored: HashSet<usize>,
    /// The items that this step takes back, with the directories that they turn out to need.
    taken: Items,
}

impl<'a, 'd> Workbench<'a, 'd> {
    pub(crate) fn new(mut disk: Inspector<'d>, pool: Pool<'a>) -> Result<Self> {
        let (conflicts, removed) = Default::default();
        Ok(Workbench { draft: Draft::new(&mut disk)?, disk, pool, conflicts, removed })
    }

    pub(crate) fn step<'w>(&'w mut self, id: u64, row: &crate::ledger::Row) -> Result<Step<'w, 'a, 'd>> {
        let (entry, nodes) = (self.pool.entry(id)?, [(0, Some(ROOT))].into_iter().collect());
        let (time, undone, restored, taken) = (row.summary.time, row.undone.clone(), HashSet::default(), Items::new());
        Ok(Step { bench: self, entry, time, undone, nodes, restored, taken })
    }

    fn remove(&mut self, node: NodeId) {
        self.removed.entry(self.draft.facts(node).identity).or_default().push(node);
        self.draft.detach(node);
    }

    fn is_spare(&self, node: NodeId) -> bool {
        self.draft.nodes[node].place.is_none()
    }

    pub(crate) fn conflict_at(&mut self, node: NodeId, problem: Problem) {
        self.conflicts.push(Conflict { path: self.draft.path(node), problem });
    }
}

/// Whether `present` is as the entry sealed it. Of a directory that stays, only what the entry changed counts.
fn is_as_sealed(present: &Facts, item: &Item, object: &Object) -> bool {
    let mut expected = object.after.clone();
    if present.kind == FileType::Dir && item.before.is_some() {
        expected = present.clone();
        restore_attributes(&mut expected, &object.after, object.before());
    }
    have_same_content(present, &object.after) && present.has_attributes_of(&expected)
}

impl Step<'_, '_, '_> {
    /// Where an item should be now.
    fn spot<'i>(&self, index: usize, item: &'i Item) -> Option<&'i Spot> {
        if self.undone.contains(&(index as u32)) { item.before.as_ref() } else { item.after.as_ref() }
    }

    /// What is where the item should be now. Directories on the way are looked up first.
    fn find(&mut self, index: usize) -> Result<Option<NodeId>> {
        let (entry, mut way) = (self.entry.clone(), vec![index]);
        let items = &entry.manifest.items;
        while let Some(&last) = way.last().filter(|last| !self.nodes.contains_key(last) && way.len() <= items.len())
            && let Some(spot) = self.spot(last, &items[last])
        {
            way.push(spot.parent as usize);
        }
        let mut node = None;
        for index in way.into_iter().rev() {
            let hashing = Hashing::UnlessLike(&entry.manifest.object(&items[index]).after);
            node = match (self.nodes.get(&index), self.spot(index, &items[index]), node) {
                (Some(&known), ..) => known,
                (None, Some(spot), Some(dir)) => {
                    self.bench.draft.child(&mut self.bench.disk, dir, &spot.name, hashing)?
                }
                _ => None,
            };
            self.nodes.insert(index, node);
        }
        Ok(node)
    }

    fn conflict(&mut self, index: usize, problem: Problem) {
        let path = |side: fn(&Item) -> &Option<Spot>| self.entry.manifest.path(index, side);
        let path =
            path(|item| &item.after).or_else(|| path(|item| &item.before)).filter(|path| *path != PathBuf::new());
        self.bench.conflicts.push(Conflict { path: path.unwrap_or(".".into()), problem });
    }

    /// The changed items among `items` that lie at or beneath one of `paths`, on either side. No paths means all.
    pub(crate) fn select(&self, items: &Items, paths: &[PathBuf]) -> Vec<usize> {
        let (manifest, chosen) = (&self.entry.manifest, crate::history::items_beneath(&self.entry.manifest, paths));
        let is_wanted = |&index: &usize| {
            chosen[index] && items.contains(&(index as u32)) && manifest.is_changed(&manifest.items[index])
        };
        (0..manifest.items.len()).filter(is_wanted).collect()
    }

    /// Makes the draft show the state that the entry left, as far as it says. For a reader of that state.
    pub(crate) fn show_as_sealed(mut self) -> Result<()> {
        let entry = self.entry.clone();
        self.undone.clear();
        for index in entry.manifest.top_down(|item| &item.after).into_iter().skip(1) {
            let (item, found) = (&entry.manifest.items[index], self.find(index)?);
            let (sealed, Some(spot)) = (&entry.manifest.object(item).after, &item.after) else { continue };
            let Some(dir) = self.find(spot.parent as usize)? else { continue };
            let draft = &mut self.bench.draft;
            let node = found.filter(|&node| have_same_content(draft.facts(node), sealed)).unwrap_or_else(|| {
                let node = draft.make(sealed.clone());
                draft.object_mut(node).is_lost = true;
                found.inspect(|&other| draft.detach(other));
                draft.attach(node, (dir, spot.name.clone()));
                node
            });
            draft.object_mut(node).facts = sealed.clone();
            self.nodes.insert(index, Some(node));
        }
        Ok(())
    }

    /// Takes back the `selected` items. Returns them, with the directories that they needed.
    pub(crate) fn run(mut self, selected: &[usize]) -> Result<Items> {
        let entry = self.entry.clone();
        let manifest = &entry.manifest;
        self.taken = selected.iter().map(|&index| index as u32..index as u32 + 1).collect();
        // Paths are those of the state that the entry left, so all are followed before anything moves.
        let mut differs = HashSet::default();
        for &index in selected {
            let (item, found) = (&manifest.items[index], self.find(index)?);
            match found {
                _ if item.after.is_none() => {}
                None => self.conflict(index, Problem::Missing),
                Some(node) if is_as_sealed(self.bench.draft.facts(node), item, manifest.object(item)) => {}
                Some(_) => _ = (self.conflict(index, Problem::Changed), differs.insert(index)),
            }
        }
        let with_directories = self.with_their_directories(selected)?;
        let claimed: HashSet<NodeId> = selected.iter().filter_map(|index| self.nodes[index]).collect();
        for &index in selected.iter().filter(|&&index| manifest.items[index].before.is_none()) {
            if let Some(dir) =
                self.nodes[&index].filter(|&node| self.bench.draft.is_dir(node) && !differs.contains(&index))
            {
                self.find_strangers(dir, manifest.object(&manifest.items[index]), &claimed)?;
            }
        }
        let was_there: HashSet<u32> =
            manifest.items.iter().filter(|it| it.before.is_some()).map(|it| it.object).collect();
        for &index in selected {
            let (item, Some(node)) = (&manifest.items[index], self.nodes[&index]) else { continue };
            // A file that came in and was changed leaves as it came: an older entry, or another name, may need it so.
            if !was_there.contains(&item.object) && !differs.contains(&index) && !self.bench.draft.is_dir(node) {
                self.restore_state(node, index, &entry, manifest.object(item));
            }
            if item.before.is_none() || self.bench.draft.facts(node).kind != manifest.object(item).after.kind {
                self.bench.remove(node);
                // A file that an editor has saved anew stands for the one that the entry knew.
                let sealed = manifest.object(item).after.identity;
                if !differs.contains(&index) && sealed != self.bench.draft.facts(node).identity {
                    self.bench.removed.entry(sealed).or_default().push(node);
                }
                self.nodes.insert(index, None);
            } else if item.before != item.after {
                self.bench.draft.detach(node);
            }
        }
        let mut order = manifest.top_down(|item| &item.before);
        order.retain(|index| with_directories.contains(index));
        let needed: Vec<usize> = order.iter().copied().filter(|&it| !self.taken.contains(&(it as u32))).collect();
        order.into_iter().try_for_each(|index| self.put_back(index))?;
        // A directory that was made for something that cannot be restored is not needed after all.
        for dir in needed.into_iter().rev().filter_map(|index| self.nodes[&index]) {
            let node = &self.bench.draft.nodes[dir];
            if node.origin == Origin::New && node.children.values().all(Option::is_none) {
                self.bench.draft.detach(dir);
            }
        }
        Ok(self.taken)
    }

    /// The selected items, and the directories that they were in. Each is looked for now.
    fn with_their_directories(&mut self, selected: &[usize]) -> Result<HashSet<usize>> {
        let (mut all, mut pending) = (HashSet::default(), selected.to_vec());
        while let Some(index) = pending.pop() {
            if all.insert(index) {
                self.find(index)?;
                pending.extend(self.entry.manifest.items[index].before.as_ref().map(|spot| spot.parent as usize));
            }
        }
        Ok(all)
    }

    /// Notes what has come into a directory that is to go.
    fn find_strangers(&mut self, dir: NodeId, object: &Object, claimed: &HashSet<NodeId>) -> Result<()> {
        let Workbench { draft, disk, .. } = &mut *self.bench;
        let mut strangers = draft.children(disk, dir, Hashing::Skip)?;
        strangers.retain(|node| !claimed.contains(node));
        // What a rollback brought back whole has no seals, so only a later mtime gives a file away.
        let mut pending = if object.is_unlisted { std::mem::take(&mut strangers) } else { Vec::new() };
        while let Some(node) = pending.pop() {
            if draft.is_dir(node) {
                pending.extend(
                    draft.children(disk, node, Hashing::Skip)?.into_iter().filter(|node| !claimed.contains(node)),
                );
            } else if draft.facts(node).mtime > self.time {
                strangers.push(node);
            }
        }
        let problem = if object.is_unlisted { Problem::Changed } else { Problem::New };
        strangers.into_iter().for_each(|node| self.bench.conflict_at(node, problem));
        Ok(())
    }

    /// Gives an item the place and the state that it had. Its directory has been put back already.
    fn put_back(&mut self, index: usize) -> Result<()> {
        let entry = self.entry.clone();
        let (item, is_selected) = (&entry.manifest.items[index], self.taken.contains(&(index as u32)));
        let (object, mut node) = (entry.manifest.object(item), self.nodes[&index]);
        if !is_selected && node.is_some_and(|node| self.bench.draft.is_dir(node)) {
            return Ok(());
        }
        if let Some(node) = node.filter(|_| is_selected) {
            self.restore_state(node, index, &entry, object);
            if index == 0 || !self.bench.is_spare(node) {
                return Ok(());
            }
        }
        let place =
            item.before.as_ref().and_then(|spot| Some((self.nodes[&(spot.parent as usize)]?, spot.name.clone())));
        let Some(place) = place else {
            self.conflict(index, Problem::NotRestorable);
            return Ok(());
        };
        let Workbench { draft, disk, .. } = &mut *self.bench;
        let occupant = draft.child(disk, place.0, &place.1, Hashing::UnlessLike(object.before()))?;
        node = node.filter(|_| is_selected);
        if let Some(occupant) = occupant.filter(|_| node.is_none()) {
            let facts = draft.facts(occupant);
            // A directory that is there again serves as well as the old one, and keeps what it holds.
            if facts.identity == object.after.identity
                || facts.kind == FileType::Dir && object.after.kind == FileType::Dir
            {
                if facts.identity == object.after.identity {
                    self.restore_state(occupant, index, &entry, object);
                } else if is_selected {
                    self.bench.conflict_at(occupant, Problem::New);
                }
                self.nodes.insert(index, Some(occupant));
                return Ok(());
            }
        }
        if node.is_some_and(|node| draft.is_dir(node) && draft.ancestry(place.0).any(|above| above == node)) {
            let path = entry.manifest.path(index, |item| &item.before).unwrap_or_default();
            return Err(Error::Conflicts(vec![Conflict { path, problem: Problem::NotRestorable }]));
        }
        let node = node.map_or_else(|| self.bring_back(index), |node| Ok(Some(node)))?;
        self.nodes.insert(index, node);
        let Some(node) = node else {
            self.conflict(index, Problem::NotRestorable);
            return Ok(());
        };
        if let Some(occupant) = occupant {
            let path = self.bench.draft.path(place.0).join(path_of(&place.1));
            let path = path.strip_prefix(".").unwrap_or(&path).into();
            self.bench.conflicts.push(Conflict { path, problem: Problem::New });
            self.bench.remove(occupant);
        }
        if item.after.is_none() {
            self.taken.insert(index as u32..index as u32 + 1);
        }
        self.bench.draft.attach(node, place);
        Ok(())
    }
}
