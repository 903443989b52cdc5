//! What a transaction has changed, by path: its oldest images against the disk.
//!
//! One pass down the transaction's records finds the objects that have left a name and those that have entered one.
//! An object that has done both is renamed. The pass goes in short holds of the latch; the transaction's own locks
//! keep what it has changed as it is in between.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use undo_txn::{ChangeCursor, View, Xid};

use crate::external::old_copy::OldCopy;
use crate::files::Files;
use crate::format::image::{BlockImage, Image, ObjectImage, SlotImage, SpanImage, State};
use crate::format::key::decode_key;
use crate::format::key::{self, BLOCK, Id, Key, Place, PlaceBuf};
use crate::namespace::locations::Handles;
use crate::namespace::object::{Obj, bytes_of, into_path, path_of};
use crate::namespace::tree::Tree;
use crate::{Change, ChangeKind, FileType, Page, Reader, Result};

/// Blocks compared, or old paths worked out, in one hold of the latch.
const BURST: usize = 256;

/// An object that is at a name which it did not have.
struct Entered {
    id: Id,
    path: PathBuf,
    /// Which of [`Diff::left`] had the name before.
    replaces: Option<usize>,
}

/// A file that has its old attributes, and may yet have other bytes.
struct Suspect {
    id: Id,
    path: PathBuf,
    /// The keys of its blocks and spans that are still to be compared: each kind's prefix, and where to go on.
    rest: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Default)]
struct Diff {
    records: ChangeCursor,
    missing: HashSet<Id>,
    /// The objects that no longer have a name which they had, newest first.
    left: Vec<(Id, PlaceBuf)>,
    /// The path that each of those had.
    old_paths: Vec<PathBuf>,
    entered: Vec<Entered>,
    suspects: Vec<Suspect>,
    modified: Vec<PathBuf>,
    /// Where each directory was before the transaction.
    old_places: HashMap<Id, Option<PlaceBuf>>,
}

pub(crate) fn diff(reader: Reader, after: Option<&[u8]>, limit: usize) -> Result<Page<Change>> {
    let (files, xid) = (reader.files(), reader.look(|tree| Ok(tree.view.xid()))?);
    let changes = match files.diffs.take(&xid).filter(|_| after.is_some()) {
        Some(changes) => changes,
        None => Arc::new(all_changes(reader, xid)?),
    };
    let rest = &changes[changes.partition_point(|change| Some(bytes_of(&change.path)) <= after)..];
    let page = Page { more: rest.len() > limit, items: rest.iter().take(limit).cloned().collect() };
    if page.more {
        let bytes = changes.len() * 128;
        files.diffs.keep(xid, changes, bytes);
    }
    Ok(page)
}

fn all_changes(reader: Reader, xid: Xid) -> Result<Vec<Change>> {
    // Paths come from trails, so no handle may be from before the transaction's last move.
    let (mut diff, handles) = (Diff::default(), Handles::new(reader.files().disk.handle_budget()));
    let mut advance = |view: &View<Files>| {
        if view.xid() != xid {
            return Err(undo_txn::Error::Failed("it was decided while its changes were being listed".into()).into());
        }
        let tree = Tree::with_handles(view, &handles);
        tree.missing.replace(std::mem::take(&mut diff.missing));
        let advanced = diff.advance(&tree);
        diff.missing = tree.missing.take();
        advanced
    };
    while !reader.look(|tree| advance(tree.view))? {}
    Ok(diff.finish())
}

/// What is at `place` now, if that is in the tree.
fn occupant(tree: &Tree, place: Place) -> Result<Option<Obj>> {
    tree.directory(place.dir)?
        .filter(|dir| dir.trail.is_in_tree())
        .map_or(Ok(None), |dir| tree.lookup_own(&dir, place.name))
}

impl Diff {
    /// Does one burst of work, and returns whether that was the last. After an error it can be called again.
    fn advance(&mut self, tree: &Tree) -> Result<bool> {
        let mut records = self.records;
        let walked = tree.view.next_changes(&mut records, |key, image| match decode_key(key)? {
            Key::Slot(place) => self.slot(tree, place, SlotImage::decode(&image)?.occupant),
            Key::Object(id) => self.object(tree, id, Image::decode(&image)?),
            _ => Ok(()),
        });
        self.records = records;
        walked?;
        for index in (self.old_paths.len()..self.left.len()).take(BURST) {
            let path = self.old_path(tree, self.left[index].1.clone())?;
            self.old_paths.push(path);
        }
        self.compare_bytes(tree)?;
        Ok(records.is_finished() && self.old_paths.len() == self.left.len() && self.suspects.is_empty())
    }

    fn slot(&mut self, tree: &Tree, place: Place, old: Option<Id>) -> Result<()> {
        let new = occupant(tree, place)?;
        if new.as_ref().map(Obj::id) != old && !new.as_ref().map_or(Ok(false), |new| tree.is_anothers(new, old))? {
            let replaces = old.map(|_| self.left.len());
            self.left.extend(old.map(|old| (old, place.into())));
            self.entered.extend(new.map(|new| Entered { id: new.id(), path: new.trail.path(), replaces }));
        }
        Ok(())
    }

    fn object(&mut self, tree: &Tree, id: Id, image: ObjectImage) -> Result<()> {
        let State::Was(was, touched) = image.state else { return Ok(()) };
        let obj = occupant(tree, image.place)?.filter(|obj| obj.id() == id);
        let obj = obj.map_or_else(|| tree.locate(id), |obj| Ok(Some(obj)))?;
        let Some(obj) = obj.filter(|obj| obj.trail.is_in_tree()) else { return Ok(()) };
        let present = tree.attributes(&obj)?;
        if tree.log.undone(tree.view.xid(), id, &was, touched, present.clone())? != present {
            self.modified.push(obj.trail.path());
        } else if obj.stat.kind == FileType::File {
            let rest = [key::blocks_of(id), key::spans_of(id)].map(|prefix| (prefix, Vec::new())).into();
            self.suspects.push(Suspect { id, path: obj.trail.path(), rest });
        }
        Ok(())
    }

    fn compare_bytes(&mut self, tree: &Tree) -> Result<()> {
        let mut budget = BURST;
        while let Some(Suspect { id, path, rest }) = self.suspects.last_mut().filter(|_| budget > 0) {
            let Some((prefix, from)) = rest.last_mut() else {
                self.suspects.pop();
                continue;
            };
            let is_spans = *prefix == key::spans_of(*id);
            let limit = if is_spans { 1 } else { budget };
            let page = tree.view.scan(prefix, from, limit, |owner| owner.xid == tree.view.xid())?;
            budget -= page.len().max(1);
            let obj = if page.is_empty() { None } else { tree.locate(*id)? };
            let (Some(obj), Some((last, _))) = (obj, page.last()) else {
                rest.pop();
                continue;
            };
            let (file, mut now) =
                (tree.with_permissions_lifted(&[&obj], || Ok(obj.node.open(false)?))?, [0; BLOCK as usize]);
            let mut differs = false;
            for (key, owner) in &page {
                let image = tree.view.image(owner)?;
                differs |= match decode_key(key)? {
                    Key::Block(_, offset) => {
                        let (len, mut old) = (
                            file.read_at(&mut now, offset)?,
                            BlockImage::decode(&image)?.0.unwrap_or_default().to_vec(),
                        );
                        old.resize(len, 0);
                        old != now[..len]
                    }
                    Key::Span(_, end) => match SpanImage::decode(&image)? {
                        SpanImage { start, is_copied: true } => {
                            budget = 0;
                            OldCopy::open(tree.files, owner.xid, *id)?.differs_from(&file, start..end)?
                        }
                        SpanImage { start, .. } => file.next_data(start)?.is_some_and(|data| data < end),
                    },
                    _ => false,
                };
            }
            *from = key::after(last);
            if differs {
                self.modified.push(std::mem::take(path));
                rest.clear();
            }
        }
        Ok(())
    }

    /// The path that `place` had. The transaction's oldest location for a directory is from before it moved that.
    fn old_path(&mut self, tree: &Tree, place: PlaceBuf) -> Result<PathBuf> {
        let (mut names, mut dir) = (vec![place.name], place.dir);
        // Another program's moves can make the locations form a ring.
        while dir != Id::ROOT && names.len() <= self.old_places.len() + 1 {
            if let Entry::Vacant(unknown) = self.old_places.entry(dir) {
                let mut oldest: Option<(u64, PlaceBuf)> = None;
                tree.log.find_location(&key::intentions_from(dir, tree.view.xid()), |place, owner| {
                    if oldest.as_ref().is_none_or(|(at, _)| owner.sequence() < *at) {
                        oldest = Some((owner.sequence(), place.into()));
                    }
                    Ok(None::<()>)
                })?;
                unknown.insert(oldest.map(|(_, place)| place));
            }
            let Some(place) = &self.old_places[&dir] else { break };
            names.push(place.name.clone());
            dir = place.dir;
        }
        Ok(names.iter().rev().map(|name| path_of(name)).collect())
    }

    /// Pairs each name that an object has entered with one that it has left, oldest with oldest.
    fn finish(self) -> Vec<Change> {
        let mut unpaired: HashMap<Id, Vec<usize>> = HashMap::default();
        self.left.iter().enumerate().for_each(|(index, (id, _))| unpaired.entry(*id).or_default().push(index));
        let entered: Vec<_> =
            self.entered.iter().rev().map(|new| (new, unpaired.get_mut(&new.id).and_then(Vec::pop))).collect();
        let mut lost: HashSet<usize> = unpaired.into_values().flatten().collect();
        let mut changes = BTreeMap::new();
        for (new, from) in entered {
            let otherwise = if new.replaces.is_some_and(|old| lost.remove(&old)) {
                ChangeKind::Modified
            } else {
                ChangeKind::Added
            };
            add(
                &mut changes,
                &new.path,
                from.map_or(otherwise, |from| ChangeKind::Renamed(self.old_paths[from].clone())),
            );
        }
        lost.into_iter().for_each(|old| add(&mut changes, &self.old_paths[old], ChangeKind::Removed));
        self.modified.iter().for_each(|path| add(&mut changes, path, ChangeKind::Modified));
        changes.into_iter().map(|(path, kind)| Change { path: into_path(path), kind }).collect()
    }
}

/// Merges two things that became of one path.
fn add(changes: &mut BTreeMap<Vec<u8>, ChangeKind>, path: &Path, kind: ChangeKind) {
    let path = if bytes_of(path).is_empty() { b"." } else { bytes_of(path) };
    let kind = match (changes.remove(path), kind) {
        (Some(renamed @ ChangeKind::Renamed(_)), _) | (_, renamed @ ChangeKind::Renamed(_)) => renamed,
        (Some(ChangeKind::Added), ChangeKind::Modified) | (Some(ChangeKind::Modified), ChangeKind::Added) => {
            ChangeKind::Added
        }
        (Some(other), kind) if other != kind => ChangeKind::Modified,
        (_, kind) => kind,
    };
    changes.insert(path.into(), kind);
}
