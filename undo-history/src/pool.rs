//! Finding a removed object again.
//!
//! An entry holds what its transaction removed, until an undo moves that back into the tree. If the undo is redone,
//! the object goes into the redo's entry. So it is looked for in its own entry, and then in the later ones that
//! affect that entry: by identity, or by path if an editor has saved it anew in between.

use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use foldhash::HashMap;
use undo_entry::{Facts, Item, Kept, Object, When};
use undo_fs::FileType;
use undo_fs::archive::{Hashing, Inspector};
use undo_fs::external::Identity;
use undo_table::Table;

use crate::draft::{Draft, NodeId, Origin, path_of};
use crate::ledger::Ledger;
use crate::loaded::{Library, Loaded};
use crate::{Error, Result};

/// A search through more links of one file than this remembers how far it has come.
pub(crate) const MANY_LINKS: usize = 16;

/// The node of an object that an entry holds, and what that entry says of it.
pub(crate) struct Found {
    pub(crate) entry: Arc<Loaded>,
    pub(crate) object: Object,
    pub(crate) node: NodeId,
}

pub(crate) struct Pool {
    pub(crate) library: Library,
    /// The later entries that affect each entry, newest first.
    relatives: HashMap<u64, Vec<u64>>,
    /// The node of each item that has been looked for in its own entry.
    nodes: Table<(u64, u32), Option<NodeId>>,
    /// The first node of each path at which a file with several names is kept. An entry can have fewer links to such a
    /// file than names, if the rollback that left it has put one elsewhere, or a power cut has lost one.
    linked: Table<Vec<u8>, NodeId>,
    /// For a file with many links in an entry, the items that have not been tried. The next is last.
    untried: HashMap<(u64, Identity), Vec<u32>>,
    is_forced: bool,
    /// The files that were written to in their entries, and are taken as they are.
    pub(crate) written: Vec<NodeId>,
}

/// Whether a kept file is as it was sealed.
fn is_intact(found: &Facts, sealed: &Facts) -> bool {
    let has_same_bytes = || found.digest.zip(sealed.digest).map_or(found.mtime == sealed.mtime, |(a, b)| a == b);
    found.kind == sealed.kind
        && found.target == sealed.target
        && (found.kind != FileType::File || found.size == sealed.size && has_same_bytes())
}

impl Pool {
    pub(crate) fn new(library: &Library, ledger: &Ledger, is_forced: bool) -> Pool {
        let mut relatives: HashMap<u64, Vec<u64>> = HashMap::default();
        // A forgotten entry counts as a relative too, since it may have taken objects out of the entries that it
        // affected.
        for (&id, effects) in &ledger.forgotten {
            effects.iter().for_each(|effect| relatives.entry(effect.entry).or_default().push(id));
        }
        for (id, row) in ledger.rows() {
            row.tag.effects.iter().for_each(|effect| relatives.entry(effect.entry).or_default().push(id));
        }
        Pool {
            library: library.clone(),
            relatives,
            nodes: Table::new(&library.scratch),
            linked: Table::new(&library.scratch),
            untried: HashMap::default(),
            is_forced,
            written: Vec::new(),
        }
    }

    /// Whether an undo or a redo may have moved things out of the entry.
    pub(crate) fn may_have_given(&self, id: u64) -> bool {
        self.relatives.contains_key(&id)
    }

    /// The entries that affect entry `id`, newest first, but for the damaged and the forgotten.
    fn relatives_of(&self, id: u64) -> Result<Vec<Arc<Loaded>>> {
        let relatives = self.relatives.get(&id).into_iter().flatten().map(|&id| self.library.entry(id));
        relatives.filter(|relative| !matches!(relative, Err(Error::Damaged { .. } | Error::UnknownEntry(_)))).collect()
    }

    /// Takes the object of a removed item, if a later entry holds it.
    pub(crate) fn take_from_relatives(
        &mut self,
        draft: &mut Draft,
        disk: &mut Inspector,
        entry: &Loaded,
        (number, item): (u32, &Item),
    ) -> Result<Option<Found>> {
        let (wanted, relatives) = (&item.object, self.relatives_of(entry.id)?);
        for relative in &relatives {
            if let Some(found) = self.take_any_link(draft, disk, relative, wanted)? {
                return Ok(Some(found));
            }
        }
        let Some(path) = entry.path(number, When::Before)? else { return Ok(None) };
        for relative in &relatives {
            if let Some(namesake) = relative.find(When::Before, &path)?
                && relative.item(namesake)?.object.after.kind == wanted.after.kind
                && let Some(found) = self.take(draft, disk, relative, namesake, wanted)?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn take_any_link(
        &mut self,
        draft: &mut Draft,
        disk: &mut Inspector,
        entry: &Arc<Loaded>,
        wanted: &Object,
    ) -> Result<Option<Found>> {
        let (key, mut found) = ((entry.id, wanted.after.identity), None);
        let (mut links, are_many) = match self.untried.remove(&key) {
            Some(links) => (links, true),
            None => {
                let mut links: Vec<u32> = entry.blame(entry.manifest.links(key.1).collect::<std::io::Result<_>>())?;
                links.reverse();
                let are_many = links.len() > MANY_LINKS;
                (links, are_many)
            }
        };
        while found.is_none()
            && let Some(link) = links.pop()
        {
            found = self.take(draft, disk, entry, link, wanted)?;
        }
        self.untried.extend(are_many.then_some((key, links)));
        Ok(found)
    }

    /// Takes the object of a removed item, if `entry` still holds it. The object must match what `entry` or `wanted`
    /// records of it.
    pub(crate) fn take(
        &mut self,
        draft: &mut Draft,
        disk: &mut Inspector,
        entry: &Arc<Loaded>,
        number: u32,
        wanted: &Object,
    ) -> Result<Option<Found>> {
        let Some(node) = self.node(draft, disk, entry, number)? else { return Ok(None) };
        let loaded = draft.node(node)?;
        if loaded.kept_since.is_some() {
            return Ok(None);
        }
        // The object is checked as the draft has it, and not as the disk does, since an earlier step may have taken
        // back a write through another name.
        let (found, object) = (draft.object(loaded.object)?.facts, entry.item(number)?.object);
        let has_other_names = found.nlink.max(object.after.nlink) > 1;
        let others = [object.before(), &wanted.after, wanted.before()];
        if !(is_intact(&found, &object.after) || has_other_names && others.iter().any(|it| is_intact(&found, it))) {
            let is_written =
                found.identity == object.after.identity && (found.mtime != object.after.mtime || has_other_names);
            if !(is_written && self.is_forced) {
                let how =
                    if has_other_names { "through another of its names" } else { "by a program that had it open" };
                let way_out = format!("; if it was written {how}, --force brings it back as it is now");
                return Err(Error::altered(
                    entry.id,
                    &entry.shown_path(number)?,
                    if is_written { &way_out } else { "" },
                ));
            }
            self.written.push(node);
        }
        draft.change_node(node, |node| node.kept_since = Some(entry.time))?;
        Ok(Some(Found { entry: entry.clone(), object, node }))
    }

    /// Loads what the entry holds for an item, and first the directories that it lies in.
    fn node(&mut self, draft: &mut Draft, disk: &mut Inspector, entry: &Loaded, number: u32) -> Result<Option<NodeId>> {
        let (mut way, mut next, mut node) = (Vec::new(), Some(number), None);
        while let Some(number) = next.take().filter(|_| way.len() <= entry.manifest.end() as usize) {
            if let Some(known) = self.nodes.get(&(entry.id, number))? {
                node = known;
                break;
            }
            let Item { kept, object, .. } = entry.item(number)?;
            next = if let Some(Kept::In(spot)) = &kept { Some(spot.parent) } else { None };
            way.push((number, kept, object.after.kind != FileType::Dir && object.after.nlink > 1));
        }
        for (number, kept, has_links) in way.into_iter().rev() {
            node = match (kept, node) {
                (Some(Kept::At(path)), _) => {
                    let path = entry.within(path_of(&path)).into_os_string().into_vec();
                    match has_links {
                        true => self.link(draft, disk, path)?,
                        false => draft.load(disk, Origin::Kept(path), Hashing::Read)?,
                    }
                }
                (Some(Kept::In(spot)), Some(dir)) if draft.node(dir)?.is_dir() => {
                    draft.load(disk, Origin::Child((dir, spot.name)), Hashing::Read)?
                }
                _ => None,
            };
            self.nodes.insert(&(entry.id, number), &node)?;
        }
        Ok(node)
    }

    /// A node for one more name of the file that is kept at `path`.
    fn link(&mut self, draft: &mut Draft, disk: &mut Inspector, path: Vec<u8>) -> Result<Option<NodeId>> {
        if let Some(first) = self.linked.get(&path)? {
            return draft.share(first).map(Some);
        }
        let first = draft.load(disk, Origin::Kept(path.clone()), Hashing::Read)?;
        first.map_or(Ok(()), |first| self.linked.insert(&path, &first))?;
        Ok(first)
    }
}
