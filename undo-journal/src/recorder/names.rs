//! Looking up names for a stretch, and noticing where another program has changed what the stretch has met.

use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::io::Errno;
use undo_disk::{Id, Obj, PlaceBuf, bytes_of, components};

use super::Unsaved;
use super::open::{Key, Open};
use crate::finder::Finder;
use crate::image;
use crate::journal::Note;
use crate::stretch::Tracked;

type Result<T = (), E = Unsaved> = std::result::Result<T, E>;

/// A name that is about to change.
pub(super) struct Name {
    pub(super) dir: Obj,
    pub(super) name: Box<[u8]>,
    pub(super) occupant: Option<Obj>,
}

impl Open {
    pub(super) fn walk(&mut self, path: &Path) -> Result<Obj> {
        let root = self.spool.root.clone();
        let step = |dir: Obj, name| Ok(self.child(&dir, name)?.ok_or(io::Error::from(Errno::NOENT))?);
        components(bytes_of(path)).try_fold(root, step)
    }

    /// Whether the stretch can have led to `occupant` being at `place`.
    fn explains(&self, place: &PlaceBuf, occupant: Option<&Obj>) -> bool {
        let (id, slot) = (occupant.map(Obj::id), self.stretch.slots.get(place));
        let places = id.and_then(|id| self.stretch.objects.get(&id)).map(|object| &object.places);
        match (slot, places) {
            (Some(slot), _) if slot.left.is_some() => slot.left == Some(id),
            // A directory has one name, so another program has moved one that is found elsewhere.
            (_, Some(places)) if occupant.is_some_and(Obj::is_dir) => places.last() == Some(place),
            (Some(slot), _) => {
                id.is_none() || id == slot.was || places.is_some_and(|all| all.iter().rev().any(|it| it == place))
            }
            // All that the command puts in a directory of its own has a slot.
            (None, _) if self.stretch.objects.get(&place.dir).is_some_and(Tracked::is_made) => id.is_none(),
            (None, _) => self.met.get(place).is_none_or(|&met| Some(met) == id),
        }
    }

    /// Whether `file`, which is met at a new name, has lost the last one that the stretch counts on it still having.
    fn has_been_moved(&self, file: &Obj) -> io::Result<bool> {
        let places = self.stretch.objects.get(&file.id()).map_or(&[][..], |it| &it.places);
        let last = places.iter().rev().find(|&place| self.stretch.still_holds(place, file.id()));
        let Some(last) = last.filter(|last| last.as_place() != file.trail.place()) else { return Ok(false) };
        let occupant = Finder::new(&self.spool.root).occupant(&self.stretch, last)?;
        Ok(occupant.is_some_and(|it| it.is_none_or(|it| it.id() != file.id())))
    }

    /// What `name` holds, which is noted if it is new to the stretch.
    pub(super) fn child(&mut self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        let (place, mut child) = (PlaceBuf::from(dir.slot(name)), dir.lookup(name)?);
        if let Some(new) = child.as_ref().filter(|it| !self.stretch.objects.contains_key(&it.id())) {
            if dir.id() == Id::ROOT && name == undo_home::STORE_DIR.as_bytes() {
                return Err(io::Error::from(Errno::XDEV).into());
            }
            let refused = |error| io::Error::new(ErrorKind::Unsupported, error);
            undo_home::must_not_be_anothers(self.spool.root(), new).map_err(refused)?;
            if new.node.pin_identity()? {
                child = dir.lookup(name)?;
            }
        }
        if !self.explains(&place, child.as_ref()) {
            self.adopt(|_| false)?;
            if !self.explains(&place, child.as_ref()) {
                return Err(Unsaved::NeedsCut);
            }
        }
        if let Some(child) = &child {
            if !self.stretch.slots.contains_key(&place) && !self.met.contains_key(&place) {
                if self.has_been_moved(child)? {
                    return Err(Unsaved::NeedsCut);
                }
                self.met.insert(place, child.id());
            }
            if !self.stretch.objects.contains_key(&child.id()) {
                self.note(Note::Found(child.id(), Box::new(image::facts(child)?)));
            }
            self.note_name(child);
        }
        Ok(child)
    }

    /// Refuses an object that another program has changed since the stretch sealed it.
    pub(super) fn check_seal(&self, obj: &Obj) -> Result {
        let seal = self.stretch.objects.get(&obj.id()).filter(|it| it.is_sealed).and_then(|it| it.left.as_deref());
        let is_broken = seal.is_some_and(|seal| {
            (seal.mode, seal.uid, seal.gid) != (obj.stat.mode, obj.stat.uid, obj.stat.gid)
                || !obj.is_dir() && (seal.size, seal.mtime) != (obj.stat.size, obj.stat.mtime)
        });
        if is_broken { Err(Unsaved::NeedsCut) } else { Ok(()) }
    }

    pub(super) fn unseal_name(&mut self, dir: Obj, name: &[u8]) -> Result<Name> {
        // An entry lists nothing of what came in with a directory, so only the next can keep any of that.
        if dir.trail.ancestry().any(|step| self.stretch.objects.get(&step.id).is_some_and(|it| it.has_arrived)) {
            return Err(Unsaved::NeedsCut);
        }
        let (place, occupant) = (PlaceBuf::from(dir.slot(name)), self.child(&dir, name)?);
        occupant.as_ref().map_or(Ok(()), |obj| self.check_seal(obj))?;
        if self.stretch.slots.get(&place).is_none_or(|slot| slot.left.is_some()) {
            self.note(Note::Slot(place.clone(), occupant.as_ref().map(Obj::id)));
        }
        self.met.remove(&place);
        self.touch(Key::Slot(place));
        occupant.iter().for_each(|obj| self.touch(Key::Object(obj.id())));
        Ok(Name { dir, name: name.into(), occupant })
    }
}
