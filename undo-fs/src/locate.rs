//! Finding an object by its identity.
//!
//! A transaction notes the place of each object that it touches or passes through, and each place that it moves one
//! to. One that moves an object which an aborted transaction has noted lingers, so its own notes last as long. So
//! an object that undo needs is at a noted place, or in a noter's stash.

use std::collections::BTreeSet;

use crate::Result;
use crate::image::{Image, ObjectImage};
use crate::key::{self, Id, Key, Place};
use crate::object::Obj;
use crate::stash::Bin;
use crate::tree::Tree;

#[derive(Default)]
struct Search<'a> {
    /// The objects being looked for, each as the parent of the one before. Old places can form a ring.
    open: Vec<Id>,
    known: Vec<(Id, Place<'a>)>,
}

impl Tree<'_> {
    pub(crate) fn locate(&self, id: Id) -> Result<Option<Obj>> {
        self.seek(id, &mut Search::default())
    }

    /// Looks first at `trail`: the object's likely place, then its parent's, and so on.
    pub(crate) fn locate_along(&self, id: Id, trail: &[Place]) -> Result<Option<Obj>> {
        let ids = std::iter::once(id).chain(trail.iter().map(|place| place.dir));
        self.seek(id, &mut Search { open: Vec::new(), known: ids.zip(trail.iter().copied()).collect() })
    }

    /// The directory of `place` and the object, if that is where the object is.
    pub(crate) fn held_at(&self, id: Id, place: Place) -> Result<Option<(Obj, Obj)>> {
        let Some(dir) = self.locate_dir(place.dir, &mut Search::default())? else { return Ok(None) };
        Ok(self.lookup(&dir, place.name)?.filter(|obj| obj.id() == id).map(|obj| (dir, obj)))
    }

    /// Like [`Tree::locate`], for a caller that needs no fresh `stat`.
    pub(crate) fn directory(&self, id: Id) -> Result<Option<Obj>> {
        self.locate_dir(id, &mut Search::default())
    }

    pub(crate) fn remember(&self, obj: &Obj) {
        // A file's handle could keep a great deal of deleted data on the disk.
        if obj.is_dir() {
            self.files.dirs.lock().put(obj.id(), obj.clone());
        }
    }

    fn cached(&self, id: Id) -> Option<Obj> {
        if id == Id::ROOT {
            return Some(self.files.home.root.clone());
        }
        self.uses_cache.get().then(|| self.files.dirs.lock().get(&id).cloned()).flatten()
    }

    fn locate_dir(&self, id: Id, search: &mut Search) -> Result<Option<Obj>> {
        self.cached(id).map_or_else(|| self.seek(id, search), |dir| Ok(Some(dir)))
    }

    fn seek(&self, id: Id, search: &mut Search) -> Result<Option<Obj>> {
        if let Some(dir) = self.cached(id) {
            let stat = dir.node.stat()?;
            return Ok((stat.nlink > 0).then_some(Obj { stat, ..dir }));
        }
        if search.open.contains(&id) {
            return Ok(None);
        }
        search.open.push(id);
        let found = self.try_everywhere(id, search)?;
        search.open.pop();
        Ok(found.inspect(|obj| self.remember(obj)))
    }

    fn try_place(&self, id: Id, place: Place, search: &mut Search) -> Result<Option<Obj>> {
        let Some(dir) = self.locate_dir(place.dir, search)? else { return Ok(None) };
        Ok(self.lookup(&dir, place.name)?.filter(|obj| obj.id() == id))
    }

    fn try_everywhere(&self, id: Id, search: &mut Search) -> Result<Option<Obj>> {
        if let Some(&(_, place)) = search.known.iter().find(|(known, _)| *known == id)
            && let Some(obj) = self.try_place(id, place, search)?
        {
            return Ok(Some(obj));
        }
        let mut noters = BTreeSet::new();
        if let Some(holder) = self.view.holder(&Key::Object(id).encode())?.filter(|holder| holder.has_changed_it()) {
            if let Some(obj) = self.try_place(id, ObjectImage::decode(&self.view.image(&holder)?)?.place, search)? {
                return Ok(Some(obj));
            }
            noters.insert(holder.xid);
        }
        let noted = self.find_note(&key::notes_of(id), |place, holder| {
            noters.insert(holder.xid);
            self.try_place(id, place, search)
        })?;
        if noted.is_some() {
            return Ok(noted);
        }
        let stash = &self.files.stash;
        let quick = noters.iter().map(|&xid| stash.fetch(xid, id, Bin::find));
        // A directory has one link, so its names have no gaps.
        let slow = noters.iter().filter(|_| search.open.len() == 1).map(|&xid| stash.fetch(xid, id, Bin::search));
        Ok(quick.chain(slow).find_map(Result::transpose).transpose()?.map(|(_, link)| link))
    }
}
