//! Finding a stretch's directories and objects again, by the names that they were last seen under.

use std::io::Result;
use std::num::NonZeroUsize;

use lru::LruCache;
use rustix::io::Errno;
use undo_disk::{Id, Obj, PlaceBuf};

use crate::stretch::Stretch;

pub(crate) const MAX_HANDLES: NonZeroUsize = NonZeroUsize::new(32).expect("it is not zero");

/// It remembers directories, so it must not outlive a change of names.
pub(crate) struct Finder {
    root: Obj,
    dirs: LruCache<Id, Option<Obj>>,
}

/// `None` if the object cannot be looked at: it is closed to this user, or on another filesystem.
pub(crate) fn if_visible<T>(look: Result<T>) -> Result<Option<T>> {
    match look.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::ACCESS | Errno::XDEV) => Ok(None),
        _ => look.map(Some),
    }
}

impl Finder {
    pub(crate) fn new(root: &Obj) -> Finder {
        Finder { root: root.clone(), dirs: LruCache::new(MAX_HANDLES) }
    }

    fn dir(&mut self, stretch: &Stretch, id: Id) -> Result<Option<Obj>> {
        let (mut way, mut next) = (Vec::new(), id);
        let mut dir = loop {
            if next == Id::ROOT {
                break Some(self.root.clone());
            } else if let Some(known) = self.dirs.get(&next) {
                break known.clone();
            }
            // Another program's moves can make the last names form a ring.
            let place = stretch.objects.get(&next).and_then(|it| it.places.last());
            let Some(place) = place.filter(|_| way.len() <= stretch.objects.len()) else { break None };
            way.push((std::mem::replace(&mut next, place.dir), &place.name));
        };
        for (id, name) in way.into_iter().rev() {
            let child = dir.map_or(Ok(None), |dir| if_visible(dir.lookup(name)))?;
            dir = child.flatten().filter(|child| child.id() == id);
            self.dirs.put(id, dir.clone());
        }
        Ok(dir)
    }

    /// What `place` holds. `None` if its directory cannot be found, or looked into.
    pub(crate) fn occupant(&mut self, stretch: &Stretch, place: &PlaceBuf) -> Result<Option<Option<Obj>>> {
        self.dir(stretch, place.dir)?.map_or(Ok(None), |dir| if_visible(dir.lookup(&place.name)))
    }

    /// The object, if it is in the tree under one of its known names.
    pub(crate) fn object(&mut self, stretch: &Stretch, id: Id) -> Result<Option<Obj>> {
        for place in stretch.objects.get(&id).into_iter().flat_map(|it| it.places.iter().rev()) {
            if let Some(found) = self.occupant(stretch, place)?.flatten().filter(|found| found.id() == id) {
                return Ok(Some(found));
            }
        }
        (id == Id::ROOT).then(|| Ok(Obj { stat: self.root.node.stat()?, ..self.root.clone() })).transpose()
    }
}
