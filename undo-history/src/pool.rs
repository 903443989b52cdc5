//! Finding a removed object again.
//!
//! An entry holds what its transaction removed, until an undo moves that back into the tree. If the undo is redone,
//! the object goes into the redo's entry. So it is looked for in its own entry, and then in the later ones that
//! affect that entry: by identity, or by path if an editor has saved it anew in between.

use std::path::PathBuf;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use rangemap::RangeSet;
use undo_fs::archive::{Archive, Facts, Hashing, Inspector, Kept, Manifest, Object};
use undo_fs::external::Identity;
use undo_fs::{FileType, Timestamp};

use crate::draft::{Draft, NodeId, Origin, in_entry};
use crate::ledger::Ledger;
use crate::{Error, Result};

/// An entry whose manifest has been read.
pub(crate) struct Loaded {
    pub(crate) id: u64,
    pub(crate) time: Timestamp,
    pub(crate) manifest: Manifest,
    by_identity: HashMap<Identity, Vec<usize>>,
    by_path: std::cell::OnceCell<HashMap<PathBuf, usize>>,
}

/// An item of an entry, and the node of the object that the entry holds for it.
pub(crate) struct Found {
    pub(crate) entry: Rc<Loaded>,
    pub(crate) item: usize,
    pub(crate) node: NodeId,
}

pub(crate) struct Pool<'a> {
    archive: Archive<'a>,
    loaded: HashMap<u64, Rc<Loaded>>,
    /// The later entries that affect each entry, newest first.
    relatives: HashMap<u64, Vec<u64>>,
    /// The node of each item that has been looked for in its own entry.
    nodes: HashMap<(u64, usize), Option<NodeId>>,
    taken: HashSet<NodeId>,
    is_forced: bool,
    /// The files that were written to in their entries, and are taken as they are.
    pub(crate) written: Vec<NodeId>,
}

/// Whether a kept file is as it was sealed. One with other names follows what is done through them.
fn is_intact(found: &Facts, sealed: &Facts) -> bool {
    let has_same_bytes = || found.digest.zip(sealed.digest).map_or(found.mtime == sealed.mtime, |(a, b)| a == b);
    found.kind == sealed.kind
        && found.target == sealed.target
        && (found.kind != FileType::File
            || found.nlink.max(sealed.nlink) > 1
            || found.size == sealed.size && has_same_bytes())
}

/// Of a large file only the blocks that differ are kept. If those are all that it had, they need no other.
fn note_if_whole(object: &mut Object) {
    const BLOCK: u64 = 4096;
    let (Some(old), Some(bytes)) = (&object.before, object.old_bytes.as_mut().filter(|it| !it.is_mixed)) else {
        return;
    };
    let known: RangeSet<u64> =
        bytes.data.iter().chain(&bytes.holes).filter(|range| !range.is_empty()).cloned().collect();
    // Past the end of the new version, all that was not a hole differs.
    if known.gaps(&(0..old.size.min(object.after.size.next_multiple_of(BLOCK)))).next().is_none() {
        (bytes.is_whole, bytes.holes) = (true, Vec::new());
    }
}

impl<'a> Pool<'a> {
    pub(crate) fn new(archive: Archive<'a>, ledger: &Ledger, is_forced: bool) -> Pool<'a> {
        let mut relatives: HashMap<u64, Vec<u64>> = HashMap::default();
        // A forgotten one counts, for what it has taken away.
        for (&id, effects) in &ledger.forgotten {
            effects.iter().for_each(|effect| relatives.entry(effect.entry).or_default().push(id));
        }
        for (id, row) in ledger.rows() {
            row.tag.effects.iter().for_each(|effect| relatives.entry(effect.entry).or_default().push(id));
        }
        let (loaded, nodes, taken, written) = Default::default();
        Pool { archive, loaded, relatives, nodes, taken, is_forced, written }
    }

    pub(crate) fn entry(&mut self, id: u64) -> Result<Rc<Loaded>> {
        if let Some(loaded) = self.loaded.get(&id) {
            return Ok(loaded.clone());
        }
        let read = self.archive.summary(id)?.zip(self.archive.manifest(id)?);
        let (summary, mut manifest) = read.ok_or_else(|| Error::damaged(id, "its manifest cannot be read"))?;
        manifest.objects.iter_mut().for_each(note_if_whole);
        let mut by_identity: HashMap<Identity, Vec<usize>> = HashMap::default();
        for (index, item) in manifest.items.iter().enumerate().filter(|(_, item)| item.kept.is_some()) {
            by_identity.entry(manifest.object(item).after.identity).or_default().push(index);
        }
        let loaded = Rc::new(Loaded { id, time: summary.time, manifest, by_identity, by_path: Default::default() });
        Ok(self.loaded.entry(id).or_insert(loaded).clone())
    }

    /// Whether an undo or a redo may have moved things out of the entry.
    pub(crate) fn may_have_given(&self, id: u64) -> bool {
        self.relatives.contains_key(&id)
    }

    /// The sound entries that affect entry `id`, newest first.
    fn relatives_of(&mut self, id: u64) -> Result<Vec<Rc<Loaded>>> {
        let relatives = self.relatives.get(&id).cloned().unwrap_or_default().into_iter().map(|id| self.entry(id));
        relatives.filter(|relative| !matches!(relative, Err(Error::Damaged { .. }))).collect()
    }

    /// Takes the object of a removed item, if a later entry holds it.
    pub(crate) fn take_from_relatives(
        &mut self,
        draft: &mut Draft,
        disk: &mut Inspector,
        entry: &Rc<Loaded>,
        item: usize,
    ) -> Result<Option<Found>> {
        let sealed = &entry.manifest.object(&entry.manifest.items[item]).after;
        let relatives = self.relatives_of(entry.id)?;
        for relative in &relatives {
            for &item in relative.by_identity.get(&sealed.identity).into_iter().flatten() {
                if let Some(found) = self.take_own(draft, disk, relative, item)? {
                    return Ok(Some(found));
                }
            }
        }
        let path = entry.manifest.path(item, |item| &item.before).unwrap_or_default();
        for relative in &relatives {
            let manifest = &relative.manifest;
            let kept = || {
                relative.by_identity.values().flatten().filter_map(|&i| Some((manifest.path(i, |it| &it.before)?, i)))
            };
            if let Some(&item) = relative.by_path.get_or_init(|| kept().collect()).get(&path)
                && manifest.object(&manifest.items[item]).after.kind == sealed.kind
                && let Some(found) = self.take_own(draft, disk, relative, item)?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Takes the object of a removed item, if its own entry still holds it.
    pub(crate) fn take_own(
        &mut self,
        draft: &mut Draft,
        disk: &mut Inspector,
        entry: &Rc<Loaded>,
        item: usize,
    ) -> Result<Option<Found>> {
        let Some(node) = self.node(draft, disk, entry, item)?.filter(|&node| self.taken.insert(node)) else {
            return Ok(None);
        };
        let (manifest, on_disk) = (&entry.manifest, &draft.objects[draft.nodes[node].object].on_disk);
        let sealed = &manifest.object(&manifest.items[item]).after;
        if let Some((_, found)) = on_disk.as_ref().filter(|(_, found)| !is_intact(found, sealed)) {
            let is_written = found.identity == sealed.identity && found.mtime != sealed.mtime;
            if !(is_written && self.is_forced) {
                let path = manifest.path(item, |item| &item.before).unwrap_or_default();
                let way_out = "; if a program still had it open, --force brings it back as it is now";
                let cause =
                    format!("what it keeps of {path:?} has been altered{}", if is_written { way_out } else { "" });
                return Err(Error::damaged(entry.id, cause));
            }
            draft.object_mut(node).is_lost = true;
            self.written.push(node);
        }
        draft.nodes[node].kept_since = Some(entry.time);
        Ok(Some(Found { entry: entry.clone(), item, node }))
    }

    /// Loads what the entry holds for `item`, and first the directories that it lies in.
    fn node(&mut self, draft: &mut Draft, disk: &mut Inspector, entry: &Loaded, item: usize) -> Result<Option<NodeId>> {
        let (items, mut way) = (&entry.manifest.items, vec![item]);
        while let Some(&last) =
            way.last().filter(|&&last| !self.nodes.contains_key(&(entry.id, last)) && way.len() <= items.len())
            && let Some(Kept::In(spot)) = &items[last].kept
        {
            way.push(spot.parent as usize);
        }
        let mut node = None;
        for item in way.into_iter().rev() {
            node = match (self.nodes.get(&(entry.id, item)), &items[item].kept, node) {
                (Some(&known), ..) => known,
                (None, Some(Kept::At(path)), _) => {
                    draft.load(disk, Origin::Kept(in_entry(entry.id, path)), Hashing::Read)?
                }
                (None, Some(Kept::In(spot)), Some(dir)) if draft.is_dir(dir) => {
                    draft.load(disk, Origin::Child((dir, spot.name.clone())), Hashing::Read)?
                }
                _ => None,
            };
            self.nodes.insert((entry.id, item), node);
        }
        Ok(node)
    }
}
