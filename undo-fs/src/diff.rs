//! What a transaction has changed, by path: its oldest images against the disk.

use std::path::PathBuf;

use crate::image::{Attributes, BlockImage, Image, ObjectImage, SlotImage, State};
use crate::key::{self, BLOCK, Id, Key, Place, Role};
use crate::metadata::Pager;
use crate::object::{Obj, bytes_of, into_path, path_of};
use crate::tree::{Tree, decode_key};
use crate::{Change, ChangeKind, Page, Result};

struct Diff<'a> {
    tree: &'a Tree<'a>,
    pager: Pager<'a, ChangeKind>,
    /// The directory looked at last, if it is in the tree.
    last_dir: Option<(Id, Option<Obj>)>,
}

impl Tree<'_> {
    pub(crate) fn diff(&self, after: Option<&[u8]>, limit: usize) -> Result<Page<Change>> {
        self.uses_cache.set(false);
        let mut diff = Diff { tree: self, pager: Pager::new(after, limit), last_dir: None };
        self.view.changes(|key, image| match decode_key(key)? {
            Key::Slot(place) => diff.slot(place, SlotImage::decode(&image)?.occupant),
            Key::Object(id) => diff.object(id, Image::decode(&image)?),
            Key::Block(..) | Key::Note { .. } => Ok(()),
        })?;
        Ok(diff.pager.finish(|path, kind| Change { path: into_path(path), kind }))
    }
}

impl Diff<'_> {
    fn add(&mut self, path: PathBuf, kind: ChangeKind) {
        let path = if bytes_of(&path).is_empty() { b"." } else { bytes_of(&path) };
        let kind = match (self.pager.kept.remove(path), kind) {
            (Some(renamed @ ChangeKind::Renamed(_)), _) | (_, renamed @ ChangeKind::Renamed(_)) => renamed,
            (Some(ChangeKind::Added), ChangeKind::Modified) | (Some(ChangeKind::Modified), ChangeKind::Added) => {
                ChangeKind::Added
            }
            (Some(other), kind) if other != kind => ChangeKind::Modified,
            (_, kind) => kind,
        };
        self.pager.offer(path, kind);
    }

    /// What is at `place` now, if that is in the tree.
    fn occupant(&mut self, place: Place) -> Result<Option<Obj>> {
        if self.last_dir.as_ref().is_none_or(|(id, _)| *id != place.dir) {
            self.last_dir = Some((place.dir, self.tree.directory(place.dir)?.filter(|dir| dir.trail.is_in_tree())));
        }
        self.last_dir
            .as_ref()
            .and_then(|(_, dir)| dir.as_ref())
            .map_or(Ok(None), |dir| self.tree.lookup(dir, place.name))
    }

    /// The path that `place` had. The transaction's oldest note of a directory is from before it moved that.
    fn old_path(&self, place: Place) -> Result<PathBuf> {
        let (mut names, mut dir) = (vec![place.name.to_vec()], place.dir);
        while dir != Id::ROOT {
            let mut oldest: Option<(u64, Id, Vec<u8>)> = None;
            self.tree.find_note(&key::notes_of(dir), |place, holder| {
                if holder.xid == self.tree.view.xid() && oldest.as_ref().is_none_or(|(at, ..)| holder.sequence() < *at)
                {
                    oldest = Some((holder.sequence(), place.dir, place.name.into()));
                }
                Ok(None::<()>)
            })?;
            let Some((_, parent, name)) = oldest else { break };
            names.push(name);
            dir = parent;
        }
        Ok(names.iter().rev().map(|name| path_of(name)).collect())
    }

    /// The old path of a slot that `id` has left, or, with `has_entered`, of one that it has entered.
    fn find_move(&mut self, id: Id, has_entered: bool) -> Result<Option<PathBuf>> {
        let tree = self.tree;
        tree.find_note(&key::notes_by(id, tree.view.xid(), Role::Moved), |place, _| {
            let Some(first) = tree.first_occupant(place)? else { return Ok(None) };
            let (held, holds) = (first == Some(id), self.occupant(place)?.is_some_and(|obj| obj.id() == id));
            (held != holds && holds == has_entered).then(|| self.old_path(place)).transpose()
        })
    }

    fn slot(&mut self, place: Place, old: Option<Id>) -> Result<()> {
        let new = self.occupant(place)?;
        if new.as_ref().map(Obj::id) == old {
            return Ok(());
        }
        let is_lost = old.map_or(Ok(false), |old| self.find_move(old, true).map(|moved| moved.is_none()))?;
        match new {
            Some(new) => {
                let otherwise = if is_lost { ChangeKind::Modified } else { ChangeKind::Added };
                let kind = self.find_move(new.id(), false)?.map_or(otherwise, ChangeKind::Renamed);
                self.add(new.trail.path(), kind);
            }
            None if is_lost => self.add(self.old_path(place)?, ChangeKind::Removed),
            None => {}
        }
        Ok(())
    }

    fn object(&mut self, id: Id, image: ObjectImage) -> Result<()> {
        let State::Was(was) = image.state else { return Ok(()) };
        let obj = self.occupant(image.place)?.filter(|obj| obj.id() == id);
        let obj = obj.map_or_else(|| self.tree.locate(id), |obj| Ok(Some(obj)))?;
        let Some(obj) = obj.filter(|obj| obj.trail.is_in_tree()) else { return Ok(()) };
        let was: Attributes = self.tree.changed_by(self.tree.view.xid(), &obj, was)?;
        if was != self.tree.attributes(&obj)? || self.has_other_bytes(&obj)? {
            self.add(obj.trail.path(), ChangeKind::Modified);
        }
        Ok(())
    }

    /// For a file whose size and mtime are as they were.
    fn has_other_bytes(&self, obj: &Obj) -> Result<bool> {
        let (tree, blocks) = (self.tree, key::blocks_of(obj.id()));
        let differs = tree.find_key(
            &blocks,
            &blocks,
            |holder| holder.xid == tree.view.xid(),
            |key, holder| {
                let Key::Block(_, offset) = key else { return Ok(None) };
                let now = tree.insist(&[obj], || tree.read_file(obj, offset, BLOCK as usize))?.0;
                let mut old = BlockImage::decode(&tree.view.image(holder)?)?.0.unwrap_or_default().to_vec();
                old.resize(now.len(), 0);
                Ok((old != now).then_some(()))
            },
        );
        Ok(differs?.is_some())
    }
}
