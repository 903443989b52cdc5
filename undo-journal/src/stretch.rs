//! What the notes of one stretch add up to. The recorder and the reader of a journal keep the same books.

use foldhash::{HashMap, HashSet};
use undo_disk::{Id, Identity, PlaceBuf};
use undo_entry::{Facts, OldBytes};
use undo_state::Timestamp;

use crate::journal::{Note, Saved};

/// A name that the stretch may have changed.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) was: Option<Id>,
    /// What it was left holding. `None` until it is sealed.
    pub(crate) left: Option<Option<Id>>,
}

#[derive(Debug, Default)]
pub(crate) struct Tracked {
    /// Its state when it was first met, or first changed in place. One that the stretch has made has none.
    pub(crate) found: Option<Box<Facts>>,
    /// The ctime of a large file when it was first met.
    first_ctime: Option<Timestamp>,
    pub(crate) left: Option<Box<Facts>>,
    pub(crate) saved: Option<Box<Saved>>,
    pub(crate) differs: Option<Option<Box<OldBytes>>>,
    /// The names that it has been seen under, the newest last.
    pub(crate) places: Vec<PlaceBuf>,
    /// How many slots held it at first.
    pub(crate) old_names: u32,
    pub(crate) shelved: u32,
    pub(crate) is_sealed: bool,
    pub(crate) has_arrived: bool,
    pub(crate) is_from_outside: bool,
    pub(crate) is_altered: bool,
    pub(crate) is_redated: bool,
    pub(crate) is_built: bool,
    /// If it has been opened for writing, whether always only to append.
    pub(crate) appends: Option<bool>,
}

#[derive(Debug, Default)]
pub(crate) struct Stretch {
    pub(crate) tag: Vec<u8>,
    pub(crate) epilogue: Vec<u8>,
    pub(crate) boot: Option<u128>,
    pub(crate) ended: Option<Timestamp>,
    pub(crate) slots: HashMap<PlaceBuf, Slot>,
    pub(crate) objects: HashMap<Id, Tracked>,
}

/// The name on the shelf of an object's link number `index`.
pub(crate) fn shelf_name(id: Id, index: u32) -> Vec<u8> {
    format!("{id}.{index}").into_bytes()
}

impl Tracked {
    pub(crate) fn is_made(&self) -> bool {
        self.found.is_none()
    }

    /// Its state as last seen.
    pub(crate) fn latest(&self) -> Option<&Facts> {
        self.left.as_deref().or(self.found.as_deref())
    }

    /// Its state before the stretch, if that has changed it in place. The mtime of a directory follows its names, so it
    /// counts only if it was set.
    pub(crate) fn before(&self) -> Option<Facts> {
        let (found, left) = self.found.as_deref().zip(self.latest()).filter(|_| self.is_altered)?;
        Some(match &self.saved {
            Some(saved) => Facts { digest: saved.digest, ..found.clone() },
            None => {
                let Facts { mode, uid, gid, .. } = *found;
                let mtime = if self.is_redated { found.mtime } else { left.mtime };
                Facts { mode, uid, gid, mtime, xattrs: found.xattrs.clone(), ctime: None, ..left.clone() }
            }
        })
    }

    /// The saved bytes, as far as they differ from those that were left. In doubt they do.
    pub(crate) fn old_bytes(&self) -> Option<&OldBytes> {
        let (saved, found) = self.saved.as_deref().zip(self.found.as_deref())?;
        let is_same = |left: &Facts| match saved.digest.zip(left.digest) {
            Some((old, new)) => old == new,
            None => !self.is_redated && (found.size, found.mtime) == (left.size, left.mtime),
        };
        match &self.differs {
            Some(parts) => parts.as_deref(),
            None => Some(&saved.bytes).filter(|_| !self.left.as_deref().is_some_and(is_same)),
        }
    }

    pub(crate) fn is_changed(&self) -> bool {
        let differs = |(old, new): (Facts, &Facts)| !old.has_attributes_of(new) || old.mtime != new.mtime;
        self.old_bytes().is_some() || self.before().zip(self.latest()).is_some_and(differs)
    }
}

impl Slot {
    pub(crate) fn is_changed(&self) -> bool {
        self.left != Some(self.was)
    }
}

impl Stretch {
    fn object(&mut self, id: Id) -> &mut Tracked {
        self.objects.entry(id).or_default()
    }

    fn name(&mut self, id: Id, place: &PlaceBuf) {
        let places = &mut self.object(id).places;
        if places.last() != Some(place) {
            places.push(place.clone());
        }
    }

    pub(crate) fn apply(&mut self, note: &Note) {
        match *note {
            Note::Began(ref tag, boot) => (self.tag, self.boot) = (tag.clone(), boot),
            Note::Slot(ref place, was) => match self.slots.get_mut(place) {
                Some(slot) => slot.left = None,
                None => {
                    self.slots.insert(place.clone(), Slot { was, left: None });
                    was.into_iter().for_each(|id| self.object(id).old_names += 1);
                }
            },
            Note::Found(id, ref facts) => {
                let object = self.object(id);
                (object.found, object.first_ctime) = (Some(facts.clone()), facts.ctime);
            }
            Note::Made(id) => _ = self.object(id),
            Note::Arrived(id, is_own) => {
                let object = self.object(id);
                (object.has_arrived, object.is_from_outside) = (true, !is_own);
            }
            Note::Named(id, ref place) => self.name(id, place),
            Note::Altering(id, ref facts) => {
                let object = self.object(id);
                (object.found, object.left, object.is_altered) = (Some(facts.clone()), None, true);
            }
            Note::Redating(id) => self.object(id).is_redated = true,
            Note::Opening(id, appends) => {
                let object = self.object(id);
                object.appends = Some(appends && object.appends.unwrap_or(true));
            }
            Note::Built(id) => self.object(id).is_built = true,
            Note::Saved(id, ref saved) => self.object(id).saved = Some(saved.clone()),
            Note::Shelved(id) => self.object(id).shelved += 1,
            Note::Left(ref place, occupant) => {
                self.slots.get_mut(place).into_iter().for_each(|slot| slot.left = Some(occupant));
            }
            Note::Sealed(id, ref facts) => {
                let object = self.object(id);
                (object.left, object.is_sealed) = (Some(facts.clone()), true);
            }
            Note::Unsealed(id) => {
                let object = self.object(id);
                (object.is_sealed, object.differs) = (false, None);
            }
            Note::Differs(id, ref parts) => self.object(id).differs = Some(parts.clone().map(Box::new)),
            Note::Bytes(..) => {}
            Note::Epilogue(ref epilogue) => self.epilogue.clone_from(epilogue),
            Note::Ended(time) => self.ended = Some(time),
        }
    }

    /// Whether it is known to have left all as it was.
    pub(crate) fn is_void(&self) -> bool {
        !self.slots.values().any(Slot::is_changed) && !self.objects.values().any(Tracked::is_changed)
    }

    /// The large files that have their old bytes and another ctime, each with the ctimes that were found and left. The store
    /// must learn of these even if nothing has changed, or it would take them for another program's writes.
    pub(crate) fn moved_ctimes(&self) -> impl Iterator<Item = (Identity, [Timestamp; 2])> {
        self.objects.values().filter(|it| it.old_bytes().is_none()).filter_map(|it| {
            let left = it.left.as_deref()?;
            // Deleting a link on the shelf is going to move it.
            let has_moved = it.first_ctime != left.ctime || it.shelved > 0;
            Some((left.identity, [it.first_ctime?, left.ctime?])).filter(|_| has_moved)
        })
    }

    /// Whether the name `place`, at which the object `id` has been seen, is still that object's as far as is known.
    pub(crate) fn still_holds(&self, place: &PlaceBuf, id: Id) -> bool {
        self.slots.get(place).is_none_or(|slot| slot.left == Some(Some(id)))
    }

    /// The directories that the stretch has left in the tree.
    pub(crate) fn staying_dirs(&self) -> HashSet<Id> {
        let (mut stays, mut met) = (HashSet::from_iter([Id::ROOT]), HashSet::default());
        for mut dir in self.objects.values().flat_map(|object| &object.places).chain(self.slots.keys()).map(|it| it.dir)
        {
            let mut way = Vec::new();
            while !stays.contains(&dir) && met.insert(dir) {
                let place = self.objects.get(&dir).and_then(|it| it.places.last());
                let Some(place) = place.filter(|place| self.still_holds(place, dir)) else { break };
                way.push(std::mem::replace(&mut dir, place.dir));
            }
            if stays.contains(&dir) {
                stays.extend(way);
            }
        }
        stays
    }
}
