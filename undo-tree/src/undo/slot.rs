//! Restoring a name: this is where a rename, link, create or removal is undone.
//!
//! A slot's image says which object the name held. The restore finds that object, in the stash or wherever the
//! transaction moved it, and moves it back. It never restores a second name: what is in the way goes to the stash, and
//! is fetched from there when its own slot's turn comes. So a cycle of renames is undone one name at a time, in any
//! order. Whatever no slot fetches, and the transaction did not make, the purge rescues.

use parking_lot::Mutex;
use rustix::io::Errno;
use undo_disk::{Id, Obj, Place, RenameFlag};
use undo_format::image::{Finding, Image, SlotImage};
use undo_format::key::{self, Key, Role};
use undo_state::FileType;
use undo_txn::{Cause, Standing, Undo, Xid};

use super::Restorer;
use super::discards::Life;
use crate::Result;
use crate::error::unless;
use crate::namespace::dirty::Dirty;
use crate::namespace::locations::{Handles, Location, Lru, lru};
use crate::namespace::stash::Bin;
use crate::namespace::tree::{Permissions, Tree};
use crate::undo::Discards;

/// Where a slot's rightful occupant can be had.
enum Source {
    /// A directory, and an entry of it that is out of place and can be moved back.
    Move(Obj, Obj),
    /// No link of the object is spare, so the slot gets a new one.
    Link(Obj),
}

/// Whose a slot's present occupant is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    /// The transaction made the occupant, and no other program has edited it.
    Made,
    /// The occupant is empty, and the transaction stopped between announcing it and logging its identity.
    Announced,
    /// The transaction has moved or linked the occupant.
    Moved,
    /// Another program has put the occupant there, or has edited it.
    Foreign,
}

/// For a file with several links, the key at which the search for a spare one goes on.
struct SpareCursors(Mutex<Lru<(Xid, Id), Vec<u8>>>);

impl Default for SpareCursors {
    fn default() -> Self {
        SpareCursors(Mutex::new(lru(4096)))
    }
}

impl Restorer<'_> {
    pub(super) fn restore_slot(&self, place: Place, image: SlotImage, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let Some(dir) = self.tree.directory(place.dir)? else {
            // Another program has moved or removed the directory, perhaps with the transaction's file still in it.
            let was_free = image.occupant.is_none();
            let is_in_own_dir = || self.tree.log.has_made(place.dir);
            return if was_free && is_in_own_dir()? { Ok(()) } else { self.salvage(undo, dirty) };
        };
        self.tree.files.touch_slot(dirty, &dir, place.name);
        let occupant = self.tree.lookup(&dir, place.name)?;
        if occupant.as_ref().map(Obj::id) == image.occupant {
            let stays = image.occupant.filter(|_| undo.cause() == Cause::Savepoint);
            return stays.map_or(Ok(()), |id| self.restash_replacement(id, undo, dirty));
        }
        let source = image.occupant.map_or(Ok(None), |id| self.source_of(id, image.moves_to, undo))?;
        let is_lost = image.occupant.is_some() && source.is_none();
        let occupant = occupant.map(|obj| self.origin(&obj, image, undo).map(|origin| (obj, origin))).transpose()?;
        let is_abort = undo.cause() == Cause::Abort;
        if is_abort {
            if let Some(Source::Move(from, obj)) = &source {
                self.tree.files.history.before_restoring(self.tree, Key::Slot(from.slot(&obj.trail.name)), dirty)?;
            }
            let moved = source.iter().map(|(Source::Move(_, obj) | Source::Link(obj))| obj);
            moved.chain(occupant.iter().map(|(obj, _)| obj)).try_for_each(|obj| self.edits().before_touching(obj))?;
            if let Some((live, _)) = &occupant {
                self.redate_replaced(&dir, live, dirty)?;
            }
            if let Some(Source::Move(from, live)) = &source {
                self.redate_replaced(from, live, dirty)?;
            }
        }
        let can_exchange = |new: &Obj, from: &Obj, old: &Obj| {
            let involves_a_dir = new.is_dir() || old.is_dir();
            let is_old_stashed = || self.tree.files.stash.is_bin(from);
            is_abort && !involves_a_dir && is_old_stashed()
        };
        match (&occupant, &source) {
            (None, _) => {}
            // One exchange undoes a `put`, so a program that reads the directory never finds the name missing.
            (Some((occupant, Origin::Made)), Some(Source::Move(from, obj))) if can_exchange(occupant, from, obj) => {
                return self.shift(from, obj, &dir, place.name, RenameFlag::Exchange, dirty);
            }
            // The old occupant is lost. Another program's file is then in nobody's way, and stays. A file that the
            // transaction made is the only version left, so it is rescued.
            (Some((_, Origin::Foreign)), _) if is_lost => {}
            (Some((occupant, Origin::Made)), _) if is_lost => self.rescue_entry(&dir, occupant, dirty)?,
            // No older record takes this object back. Its own record may have missed it, if another program moved it.
            (Some((occupant, Origin::Made)), _) if !is_abort && image.receives != Some(occupant.id()) => {
                self.let_go(occupant, place, dirty)?;
                if occupant.is_dir() {
                    self.tree.stash(undo.xid, &dir, occupant, Permissions::Lifted, dirty)?;
                }
            }
            (Some((occupant, Origin::Made | Origin::Moved)), _) => {
                self.tree.stash(undo.xid, &dir, occupant, Permissions::Lifted, dirty)?
            }
            (Some((occupant, Origin::Announced)), _) => self.discard_announced(&dir, occupant, undo, dirty)?,
            // The transaction's changes inside this directory may be yet to undo. Undo can find the directory in the
            // stash, also after a crash, and the purge then rescues it.
            (Some((occupant, Origin::Foreign)), _) if is_abort && self.has_worked_in(occupant)? => {
                self.tree.stash(undo.xid, &dir, occupant, Permissions::Lifted, dirty)?
            }
            (Some((occupant, Origin::Foreign)), _) => {
                self.link_for_redo(occupant, undo)?;
                self.rescue_entry(&dir, occupant, dirty)?;
            }
        }
        let is_dir_removed = || dir.node.stat().map(|stat| stat.nlink == 0);
        match source.map(|source| self.fill(source, &dir, place.name, dirty)) {
            // Another program has removed the directory while it was open here.
            Some(Err(error)) if error.is(Errno::NOENT) && is_dir_removed()? => self.salvage(undo, dirty),
            Some(Ok(false)) => self.salvage(undo, dirty),
            Some(filled) => filled.map(drop),
            None if is_lost => self.salvage(undo, dirty),
            None => Ok(()),
        }
    }

    /// Discards an announced object for a day, since another program may have made it just after the announcement. On a
    /// full disk the object is deleted: it is empty, so no data is lost.
    fn discard_announced(&self, dir: &Obj, obj: &Obj, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let (tree, name, mut moved) = (self.tree, &obj.trail.name, Dirty::default());
        tree.with_permissions_lifted(&[dir, obj][..1 + usize::from(obj.is_dir())], || {
            match tree.files.part::<Discards>().take(tree, [dir, obj], Life::Day, &mut moved) {
                Err(error) if tree.files.is_out_of_space(&error) => {
                    Ok(if obj.is_dir() { dir.node.remove_dir(name) } else { dir.node.unlink(name) }?)
                }
                taken => taken.map(drop),
            }
        })?;
        if undo.cause() == Cause::Abort {
            dirty.absorb(moved);
            return Ok(());
        }
        // After a savepoint's rollback the transaction may announce this name again, and the log would then no longer
        // account for the first object. So its removal is made durable now.
        tree.files.touch(&mut moved, [dir]);
        tree.files.sync(moved)
    }

    /// A `put` whose exchange failed has left its new file in the stash, under the name of `old`. If the transaction
    /// goes on to prepare, the seal must find that file by its own name, or the purge would take it for edited.
    fn restash_replacement(&self, old: Id, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        match self.tree.files.stash.fetch(undo.xid, old, Bin::find_replacement)? {
            Some((bin, new)) if new.id() != old && self.tree.log.has_made(new.id())? => {
                self.tree.stash(undo.xid, &bin, &new, Permissions::Checked, dirty)
            }
            _ => Ok(()),
        }
    }

    /// Whether `obj` is a directory that one of the transaction's paths has gone through.
    fn has_worked_in(&self, obj: &Obj) -> Result<bool> {
        Ok(obj.is_dir() && self.tree.log.has_role(obj.id(), self.tree.view.xid(), Role::Traversed)?)
    }

    /// A file that is about to be rescued is part of what a kept rollback displaces, so its entry gets a link too. That is
    /// made durable first: if a power cut kept only the rescue, undo would not come to the file again.
    fn link_for_redo(&self, obj: &Obj, undo: &Undo) -> Result<()> {
        let files = self.tree.files;
        let (is_abort, can_be_linked) = (undo.cause() == Cause::Abort, !obj.is_dir());
        let leaves_an_entry = || files.history.is_kept(self.tree);
        if is_abort && can_be_linked && leaves_an_entry()? {
            let mut linked = Dirty::default();
            let bin = files.bin_for(undo.xid, obj.id(), &mut linked)?;
            // The kernel may refuse a link to another user's file.
            unless(Errno::PERM, bin.add(obj.id(), |name| Ok(bin.0.node.link(name, &*obj.node)?)))?;
            files.sync(linked)?;
        }
        Ok(())
    }

    /// Puts `source` at `name` in `dir`. Returns false if that is impossible, because another program has moved `dir`
    /// into the very directory that it is to hold.
    fn fill(&self, source: Source, dir: &Obj, name: &[u8], dirty: &mut Dirty) -> Result<bool> {
        match source {
            Source::Link(obj) => {
                self.tree.files.touch(dirty, [&obj]);
                self.tree.with_permissions_lifted(&[dir], || Ok(dir.node.link(name, &*obj.node)?))?;
            }
            Source::Move(from, obj) => match self.shift(&from, &obj, dir, name, RenameFlag::NoReplace, dirty) {
                Err(error) if error.is(Errno::INVAL) && obj.is_dir() => {
                    if !self.untangle(dir.id(), obj.id(), dirty)? {
                        return Ok(false);
                    }
                    self.shift(&from, &obj, dir, name, RenameFlag::NoReplace, dirty)?;
                }
                moved => moved?,
            },
        }
        Ok(true)
    }

    fn shift(&self, from: &Obj, obj: &Obj, to: &Obj, name: &[u8], flag: RenameFlag, dirty: &mut Dirty) -> Result<()> {
        self.tree.files.touch_slot(dirty, from, &obj.trail.name);
        self.tree.files.touch_slot(dirty, to, name);
        let involved = [from, to, obj];
        let involved = &involved[..2 + usize::from(obj.is_dir())];
        self.tree
            .with_permissions_lifted(involved, || Ok(from.node.rename(&obj.trail.name, &*to.node, name, flag)?))?;
        self.tree.files.locations.set(obj, Location::At(to.slot(name).into()));
        self.tree.files.history.note_undone(obj, obj.stat.size)
    }

    /// Where to get the object `id` from. `None` if another program has moved or removed it.
    fn source_of(&self, id: Id, moves_to: Option<Place>, undo: &Undo) -> Result<Option<Source>> {
        let mut found = match moves_to {
            // A rollback to a savepoint retraces each step, so the object is where this step moved it.
            Some(place) if undo.cause() == Cause::Savepoint => self.tree.held_at(id, place)?,
            Some(place) => self.spare_at(id, place)?,
            None => None,
        };
        if found.is_none() {
            found = self.tree.files.stash.fetch(undo.xid, id, Bin::find)?;
        }
        if found.is_none() && undo.cause() == Cause::Abort {
            found = self.find_spare(id)?;
        }
        if found.is_none() {
            found = self.tree.files.stash.fetch(undo.xid, id, Bin::search)?;
        }
        Ok(match found {
            Some((dir, obj)) => Some(Source::Move(dir, obj)),
            None => self.tree.locate(id)?.filter(|obj| !obj.is_dir()).map(Source::Link),
        })
    }

    /// An object can have several links. A slot gives one up only if it is yet to be restored to something else.
    fn spare_at(&self, id: Id, place: Place) -> Result<Option<(Obj, Obj)>> {
        let is_spare = self.tree.log.first_occupant(place)?.is_some_and(|first| first != Some(id));
        if is_spare { self.tree.held_at(id, place) } else { Ok(None) }
    }

    /// Looks for a spare link wherever the transaction has moved the object. Undo makes no place spare that was not,
    /// so the search for a file's next link goes on where the last one ended.
    fn find_spare(&self, id: Id) -> Result<Option<(Obj, Obj)>> {
        let (xid, cursors) = (self.tree.view.xid(), &self.tree.files.part::<SpareCursors>().0);
        let from = cursors.lock().get(&(xid, id)).cloned().unwrap_or_else(|| key::arrivals_by(id, xid));
        self.tree.log.find_key(
            &key::intentions_from(id, xid),
            &from,
            |_| true,
            |key, _| match key {
                Key::Arrival { place, .. } | Key::Intention { role: Role::Moved, place, .. } => {
                    let found = self.spare_at(id, place)?;
                    if found.as_ref().is_some_and(|(_, obj)| !obj.is_dir() && obj.stat.nlink > 1) {
                        cursors.lock().put((xid, id), key.encode());
                    }
                    Ok(found)
                }
                _ => Ok(None),
            },
        )
    }

    fn origin(&self, obj: &Obj, image: SlotImage, undo: &Undo) -> Result<Origin> {
        let is_to_savepoint = undo.cause() == Cause::Savepoint;
        if self.tree.log.has_made(obj.id())? {
            let is_edited = !is_to_savepoint && self.edits().examine_made(obj)? == Finding::Edited;
            return Ok(if is_edited { Origin::Foreign } else { Origin::Made });
        }
        let is_moved = if is_to_savepoint {
            // If another program has taken the name that a link was made from, that link may be the file's last.
            let source = image.moves_to.filter(|_| image.occupant.is_none());
            let has_source =
                || source.map_or(Ok(true), |from| self.tree.held_at(obj.id(), from).map(|it| it.is_some()));
            let is_received_here = image.receives == Some(obj.id());
            is_received_here && has_source()?
        } else {
            self.tree.log.has_role(obj.id(), undo.xid, Role::Moved)?
        };
        Ok(if is_moved {
            Origin::Moved
        } else if self.is_announced(obj)? {
            Origin::Announced
        } else {
            Origin::Foreign
        })
    }

    fn is_announced(&self, obj: &Obj) -> Result<bool> {
        let target = (obj.stat.kind == FileType::Symlink).then(|| obj.node.target()).transpose()?;
        let (expected, xid, place) = (Id::announced(target.as_deref()), self.tree.view.xid(), obj.trail.place());
        let announcement = |id| Key::Intention { id, xid, role: Role::Announced, place };
        let is_announced = match self.tree.log.logged_image(announcement(Id::announced(None)))? {
            Some(image) => Id::decode(&image)? == expected,
            // Format 1 has the expected identity in the key, and no image.
            None => self.tree.view.owner(&announcement(expected).encode())?.is_some(),
        };
        let is_announced = is_announced || target.is_none() && self.tree.log.has_announced_all_in(place.dir)?;
        let is_empty = || -> Result<bool> {
            Ok(match obj.stat.kind {
                FileType::File => obj.stat.size == 0,
                FileType::Dir => {
                    unless(Errno::ACCESS, self.tree.with_permissions_lifted(&[obj], || Ok(obj.is_empty()?)))?
                        == Some(true)
                }
                FileType::Symlink | FileType::Other => true,
            })
        };
        Ok(is_announced && self.edits().is_born_in_time(obj)? && is_empty()?)
    }

    /// Directory `inner` is to hold `outer` but lies within it, so a directory between the two is out of place. Stashes
    /// that directory if an aborted transaction has put it there, and returns whether it did.
    fn untangle(&self, inner: Id, outer: Id, dirty: &mut Dirty) -> Result<bool> {
        // A cached handle's trail may be out of date, so the directory is opened afresh.
        let handles = Handles::new(0);
        let Some(inner) = Tree::with_handles(self.tree.view, &handles).directory(inner)? else {
            return Ok(false);
        };
        for step in inner.trail.ancestry().take_while(|step| step.id != outer) {
            let owner = self.tree.view.owner(&Key::Slot(step.place()).encode())?;
            if let Some(owner) = owner.filter(|owner| owner.standing == Standing::Aborted && owner.has_changed_it())
                && SlotImage::decode(&self.tree.view.image(&owner)?)?.occupant != Some(step.id)
                && let Some((dir, obj)) = self.tree.held_at(step.id, step.place())?
            {
                return self.tree.stash(owner.xid, &dir, &obj, Permissions::Lifted, dirty).map(|()| true);
            }
        }
        Ok(false)
    }
}
