//! Restoring a name. It never restores a second one: what is in the way goes to the stash, and is fetched from
//! there when its own slot's turn comes.

use rustix::io::Errno;
use undo_txn::{Standing, Undo, Xid};

use crate::dirty::Dirty;
use crate::error::errno;
use crate::image::{Image, SlotImage};
use crate::key::{self, Id, Key, Place, Role};
use crate::object::Obj;
use crate::stash::Bin;
use crate::tree::Tree;
use crate::{Error, FileType, RenameFlag, Result};

/// Where a slot's rightful occupant can be had.
enum Source {
    /// This entry of this directory is out of place.
    Move(Obj, Obj),
    /// No link of the object is spare.
    Link(Obj),
}

/// Whose a slot's present occupant is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    /// The transaction made it, and nobody has changed it since.
    Made,
    /// The transaction moved it there.
    Moved,
    Unknown,
}

impl Tree<'_> {
    pub(super) fn restore_slot(&self, place: Place, image: SlotImage, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let Some(dir) = self.directory(place.dir)? else {
            if image.occupant.is_some() {
                return Err(Error::Missing("its directory".into()));
            }
            // Another program has moved or removed the directory, perhaps with the transaction's file still in it.
            return if self.has_made(place.dir)? { Ok(()) } else { self.salvage(undo, dirty) };
        };
        self.files.touch(dirty, [&dir]);
        let occupant = self.lookup(&dir, place.name)?;
        if occupant.as_ref().map(Obj::id) == image.occupant {
            return Ok(());
        }
        // Nothing is moved until it is known that the slot can be filled.
        let source = image.occupant.map(|id| self.source_of(id, image.moves_to, undo)).transpose()?;
        if let Some(occupant) = occupant {
            match (self.origin(&occupant, undo)?, &source) {
                // Undoing a `put`: a program that reads the directory sees one version or the other.
                (Origin::Made, Some(Source::Move(from, obj)))
                    if undo.unattended.is_some()
                        && !occupant.is_dir()
                        && !obj.is_dir()
                        && self.files.stash.is_bin(from) =>
                {
                    return self.shift(from, obj, &dir, place.name, RenameFlag::Exchange, dirty);
                }
                (Origin::Made | Origin::Moved, _) => self.park(undo.xid, &dir, &occupant, true, dirty)?,
                (Origin::Unknown, _) => self.rescue_entry(undo.xid, &dir, &occupant, dirty)?,
            }
        }
        match source {
            None => Ok(()),
            Some(Source::Link(obj)) => {
                self.files.touch(dirty, [&obj]);
                self.insist(&[&dir], || Ok(dir.node.link(place.name, &*obj.node)?))
            }
            Some(Source::Move(from, obj)) => {
                match self.shift(&from, &obj, &dir, place.name, RenameFlag::NoReplace, dirty) {
                    Err(error) if error.is(Errno::INVAL) && obj.is_dir() => {
                        self.untangle(dir.id(), obj.id(), dirty)?;
                        self.shift(&from, &obj, &dir, place.name, RenameFlag::NoReplace, dirty)
                    }
                    moved => moved,
                }
            }
        }
    }

    fn shift(&self, from: &Obj, obj: &Obj, to: &Obj, name: &[u8], flag: RenameFlag, dirty: &mut Dirty) -> Result<()> {
        self.files.touch(dirty, [from, to]);
        let involved = [from, to, obj];
        let involved = &involved[..2 + usize::from(obj.is_dir())];
        self.insist(involved, || Ok(from.node.rename(&obj.trail.name, &*to.node, name, flag)?))
    }

    /// Moves `obj` from `dir` to the stash. With `by_force`, whatever the mode of `dir`.
    pub(crate) fn park(&self, xid: Xid, dir: &Obj, obj: &Obj, by_force: bool, dirty: &mut Dirty) -> Result<()> {
        self.files.touch(dirty, [dir]);
        let bin = self.files.bin_for(xid, obj.id(), dirty)?;
        // A directory that changes its parent must be writable, though one that is removed need not be.
        let lifted: Vec<&Obj> = [obj.is_dir().then_some(obj), by_force.then_some(dir)].into_iter().flatten().collect();
        let rename = |name: &[u8]| Ok(dir.node.rename(&obj.trail.name, &*bin.0.node, name, RenameFlag::NoReplace)?);
        self.insist(&lifted, || bin.add(obj.id(), rename).map(drop))
    }

    fn source_of(&self, id: Id, moves_to: Option<Place>, undo: &Undo) -> Result<Source> {
        // An object can have several links. A slot gives one up only if it is yet to be restored to something else.
        let spare_at = |place: Place| -> Result<Option<(Obj, Obj)>> {
            let is_spare = self.first_occupant(place)?.is_some_and(|first| first != Some(id));
            if is_spare { self.held_at(id, place) } else { Ok(None) }
        };
        let mut found = match moves_to {
            // Going back to a savepoint retraces each step.
            Some(place) if undo.unattended.is_none() => self.held_at(id, place)?,
            Some(place) => spare_at(place)?,
            None => None,
        };
        if found.is_none() {
            found = self.files.stash.fetch(undo.xid, id, Bin::find)?;
        }
        if found.is_none() && undo.unattended.is_some() {
            found = self.find_note(&key::notes_by(id, undo.xid, Role::Moved), |place, _| spare_at(place))?;
        }
        if found.is_none() {
            found = self.files.stash.fetch(undo.xid, id, Bin::search)?;
        }
        match found {
            Some((dir, obj)) => Ok(Source::Move(dir, obj)),
            None => (self.locate(id)?.filter(|obj| !obj.is_dir()).map(Source::Link))
                .ok_or_else(|| Error::Missing(format!("what it held (inode {id})"))),
        }
    }

    fn origin(&self, obj: &Obj, undo: &Undo) -> Result<Origin> {
        let place = obj.trail.place();
        if self.has_made(obj.id())? {
            return Ok(if is_late_edit(self, obj, undo) { Origin::Unknown } else { Origin::Made });
        } else if self.has_note(obj.id(), Role::Moved, place)? {
            return Ok(Origin::Moved);
        }
        // The transaction may have stopped between making an object and logging its identity.
        let target = (obj.stat.kind == FileType::Symlink).then(|| obj.node.target()).transpose()?;
        let is_as_intended = self.has_note(Id::intended(target.as_deref()), Role::Intended, place)?
            && match obj.stat.kind {
                FileType::File => obj.stat.size == 0,
                FileType::Dir => self.insist(&[obj], || obj.all_names(|_| Ok(false)))?,
                FileType::Symlink | FileType::Other => true,
            };
        Ok(if is_as_intended { Origin::Made } else { Origin::Unknown })
    }

    /// Directory `inner` is to hold `outer`, and lies within it. So one on the way between them is out of place.
    fn untangle(&self, inner: Id, outer: Id, dirty: &mut Dirty) -> Result<()> {
        self.uses_cache.set(false);
        let inner = self.directory(inner)?.ok_or_else(|| Error::Missing("its directory".into()))?;
        for step in inner.trail.ancestry().take_while(|step| step.id != outer) {
            let holder = self.view.holder(&Key::Slot(step.place()).encode())?;
            if let Some(holder) =
                holder.filter(|holder| holder.standing == Standing::Aborted && holder.has_changed_it())
                && SlotImage::decode(&self.view.image(&holder)?)?.occupant != Some(step.id)
                && let Some((dir, obj)) = self.held_at(step.id, step.place())?
            {
                return self.park(holder.xid, &dir, &obj, true, dirty);
            }
        }
        errno(Errno::INVAL)
    }
}

fn is_late_edit(tree: &Tree, obj: &Obj, undo: &Undo) -> bool {
    super::rescue::is_late_edit(&obj.stat, None, undo.unattended.as_ref(), tree.files.disk.now())
}
