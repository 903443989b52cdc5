//! Finding an object by its identity.
//!
//! A transaction logs the location of each object that it touches or passes through, and each location that it moves
//! one to. If it moves something that an aborted transaction may look for, its purge is deferred until that one is
//! finished, so its locations and its stash stay. An object that undo needs is therefore at a logged location or in
//! some transaction's stash, unless another program has moved it.
//!
//! The store remembers where each move of its own has put an object, so the first place tried is nearly always right.
//! After a crash it has to search. A place can be probed only once its directory is found, and old places can form
//! rings. So the search keeps a stack of the objects that it is looking for, and lets a place wait for its directory.
//! It takes up each object once and probes each place once, and what it finds is remembered.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};
use undo_disk::{Id, Obj, Place, PlaceBuf};
use undo_format::image::{Image, ObjectImage};
use undo_format::key::{self, Key};
use undo_txn::{Standing, Xid};

use crate::Result;
use crate::namespace::locations::Location;
use crate::namespace::stash::Bin;
use crate::namespace::tree::Tree;

/// The sources of an object's possible locations, cheapest and likeliest first.
#[derive(Clone, Copy)]
enum Source {
    /// What the process remembers, and what the caller suggests.
    Memory,
    /// Where each transaction last moved the object.
    LastMoves,
    /// Every place that has been logged, and the stash of each aborted transaction that has a cover.
    AllLocations,
}

/// An object that is being looked for.
struct Quest {
    id: Id,
    sources: std::array::IntoIter<Source, 3>,
    /// The locations that are left from the present source. The next to try comes last.
    locations: Vec<Location>,
}

struct Search<'a> {
    tree: &'a Tree<'a>,
    hints: HashMap<Id, Place<'a>>,
    stack: Vec<Quest>,
    /// Each object that has been taken up, with its location once it is found.
    taken_up: HashMap<Id, Option<Location>>,
    /// Directories that were open already. What is found beneath one is opened again from it.
    bases: HashMap<Id, Obj>,
    tried: HashSet<(Id, Location)>,
    /// For each directory that is not yet found, the objects that may be in it, and under what name.
    waiting: HashMap<Id, Vec<(Id, PlaceBuf)>>,
}

impl Tree<'_> {
    pub fn locate(&self, id: Id) -> Result<Option<Obj>> {
        self.locate_along(id, &[])
    }

    /// Like [`Tree::locate`], with hints to try early. `trail` is the object's likely place, then its parent's, and so
    /// on.
    pub fn locate_along(&self, id: Id, trail: &[Place]) -> Result<Option<Obj>> {
        if let Some(dir) = self.open_directory(id) {
            let stat = dir.node.stat()?;
            return Ok((stat.nlink > 0).then_some(Obj { stat, ..dir }));
        }
        // Most objects are where the caller thinks, in a directory that is open.
        if let Some((dir, place)) = trail.first().and_then(|place| Some((self.open_directory(place.dir)?, place)))
            && let Some(obj) = self.entry_if(&dir, place.name, id)?
        {
            self.handles.put(&obj);
            return Ok(Some(obj));
        }
        self.search(id, trail)
    }

    /// Like [`Tree::locate`], for a caller that needs no fresh `stat`.
    pub fn directory(&self, id: Id) -> Result<Option<Obj>> {
        if let Some(dir) = self.open_directory(id) {
            return Ok(Some(dir));
        }
        // Undo goes up a deep tree one level at a time, so a child of the directory is often open.
        if let Some(dir) = self.handles.child_of(id).map_or(Ok(None), |child| child.climb())? {
            self.handles.put(&dir);
            return Ok(Some(dir));
        }
        self.search(id, &[])
    }

    /// The directory of `place` and the object, if that is where the object is.
    pub fn held_at(&self, id: Id, place: Place) -> Result<Option<(Obj, Obj)>> {
        let Some(dir) = self.directory(place.dir)? else { return Ok(None) };
        Ok(self.entry_if(&dir, place.name, id)?.map(|obj| (dir, obj)))
    }

    fn entry_if(&self, dir: &Obj, name: &[u8], id: Id) -> Result<Option<Obj>> {
        Ok(self.lookup_own(dir, name)?.filter(|obj| obj.id() == id))
    }

    fn open_directory(&self, id: Id) -> Option<Obj> {
        let tops = [Some(&self.files.home.root), self.files.history.dir()];
        tops.into_iter().flatten().find(|top| top.id() == id).cloned().or_else(|| self.handles.get(id))
    }

    fn search(&self, id: Id, trail: &[Place]) -> Result<Option<Obj>> {
        let hints = std::iter::once(id).chain(trail.iter().map(|place| place.dir)).zip(trail.iter().copied()).collect();
        let (stack, taken_up, bases, tried, waiting) = Default::default();
        let mut search = Search { tree: self, hints, stack, taken_up, bases, tried, waiting };
        if let Some(obj) = search.run(id)? {
            return Ok(Some(obj));
        }
        // A power cut can leave gaps in the numbers of a file's stashed links, which only a read of the whole bin gets
        // past. A directory has one link, so the search above needs no such read for the ancestors.
        for xid in self.stashers(id)? {
            if let Some((_, link)) = self.files.stash.fetch(xid, id, Bin::search)? {
                return Ok(Some(link));
            }
        }
        let lost = search.taken_up.into_iter().filter(|(_, location)| location.is_none());
        self.missing.borrow_mut().extend(lost.map(|(id, _)| id));
        Ok(None)
    }

    /// The transactions that may have stashed an object, newest first.
    fn stashers(&self, id: Id) -> Result<Vec<Xid>> {
        let lockers = self.log.lockers(id)?.into_iter().rev().map(|locker| locker.xid);
        let owner = self.view.owner(&Key::Object(id).encode())?.map(|owner| owner.xid);
        Ok(lockers.chain(owner).collect())
    }

    /// The locations that `source` gives for an object, the likeliest first.
    fn logged_locations(&self, id: Id, source: Source) -> Result<Vec<Location>> {
        let mut locations = Vec::new();
        let at = |place: Place| Location::At(place.into());
        if let Source::LastMoves = source {
            for xid in self.stashers(id)? {
                let last_move = self.log.first_location(&key::arrivals_by(id, xid))?;
                locations.extend(last_move.map(Location::At).into_iter().chain([Location::Stashed(xid)]));
            }
            return Ok(locations);
        }
        let mut notes = Vec::new();
        self.log.find_location(&key::intentions_of(id), |place, owner| {
            notes.push((owner.sequence(), at(place)));
            Ok(None::<()>)
        })?;
        if let Some(owner) = self.view.owner(&Key::Object(id).encode())?.filter(|owner| owner.has_image()) {
            notes.push((owner.sequence(), at(ObjectImage::decode(&self.view.image(&owner)?)?.place)));
        }
        // The oldest place comes first, since undo puts the object back there. The rest go from newest to oldest, for a
        // crash that has cost the object its latest moves.
        notes.sort_unstable_by_key(|&(sequence, _)| std::cmp::Reverse(sequence));
        locations.extend(notes.pop().into_iter().chain(notes).map(|(_, location)| location));
        // Redo comes before covers are reconciled, and a removal under one may have lost its record.
        let covers = self.view.scan(key::COVERS, &[], usize::MAX, |owner| owner.standing == Standing::Aborted)?;
        locations.extend(covers.into_iter().map(|(_, owner)| Location::Stashed(owner.xid)));
        Ok(locations)
    }
}

impl Search<'_> {
    fn run(&mut self, target: Id) -> Result<Option<Obj>> {
        self.take_up(target);
        while let Some((id, location)) = self.next_location()? {
            if let Location::At(place) = &location
                && !self.is_found(place.dir)
            {
                self.waiting.entry(place.dir).or_default().push((id, place.clone()));
                self.take_up(place.dir);
                continue;
            }
            // Finding a directory lets the places in it be probed, which may find further directories.
            let mut ready = vec![(id, location)];
            while let Some((id, location)) = ready.pop() {
                if self.is_found(id) {
                    continue;
                }
                let Some(obj) = self.probe(id, &location)? else { continue };
                self.tree.files.locations.set(&obj, location.clone());
                if id == target {
                    return Ok(Some(obj));
                }
                self.taken_up.insert(id, Some(location));
                let waiting = self.waiting.remove(&id).unwrap_or_default();
                ready.extend(waiting.into_iter().map(|(id, place)| (id, Location::At(place))));
            }
        }
        Ok(None)
    }

    fn take_up(&mut self, id: Id) {
        if let Entry::Vacant(new) = self.taken_up.entry(id) {
            new.insert(None);
            let sources = [Source::Memory, Source::LastMoves, Source::AllLocations].into_iter();
            self.stack.push(Quest { id, sources, locations: Vec::new() });
        }
    }

    fn is_found(&mut self, id: Id) -> bool {
        match self.taken_up.get(&id) {
            Some(location) => location.is_some(),
            None if self.bases.contains_key(&id) => true,
            None => self.tree.open_directory(id).map(|dir| self.bases.insert(id, dir)).is_some(),
        }
    }

    /// The next untried location of the object that was taken up last and is not yet found.
    fn next_location(&mut self) -> Result<Option<(Id, Location)>> {
        while let Some(Quest { id, sources, locations }) = self.stack.last_mut() {
            let id = *id;
            if self.taken_up[&id].is_some() {
                self.stack.pop();
            } else if let Some(location) = locations.pop() {
                if self.tried.insert((id, location.clone())) {
                    return Ok(Some((id, location)));
                }
            } else {
                *locations = match sources.next() {
                    Some(Source::Memory) => {
                        let hint = self.hints.get(&id).map(|&place| Location::At(place.into()));
                        self.tree.files.locations.get(id).into_iter().chain(hint).collect()
                    }
                    Some(source) if !self.tree.missing.borrow().contains(&id) => {
                        self.tree.logged_locations(id, source)?
                    }
                    _ => {
                        self.stack.pop();
                        continue;
                    }
                };
                locations.reverse();
            }
        }
        Ok(None)
    }

    fn probe(&self, id: Id, location: &Location) -> Result<Option<Obj>> {
        let found = match location {
            Location::Stashed(xid) => self.tree.files.stash.fetch(*xid, id, Bin::find)?.map(|(_, link)| link),
            Location::At(place) => {
                self.open(place.dir)?.map_or(Ok(None), |dir| self.tree.entry_if(&dir, &place.name, id))?
            }
        };
        Ok(found.inspect(|obj| self.tree.handles.put(obj)))
    }

    /// A directory that has been found. If its handle is closed, it is opened from its nearest open ancestor.
    fn open(&self, mut id: Id) -> Result<Option<Obj>> {
        let mut way = Vec::new();
        let mut dir = loop {
            match (self.tree.open_directory(id).or_else(|| self.bases.get(&id).cloned()), self.taken_up.get(&id)) {
                (Some(dir), _) => break Some(dir),
                (None, Some(Some(Location::At(place)))) => {
                    way.push((std::mem::replace(&mut id, place.dir), &place.name))
                }
                (None, Some(Some(stashed))) => break self.probe(id, stashed)?,
                (None, _) => break None,
            }
        };
        for (id, name) in way.into_iter().rev() {
            dir = dir.map_or(Ok(None), |dir| self.tree.entry_if(&dir, name, id))?;
        }
        Ok(dir.inspect(|dir| self.tree.handles.put(dir)))
    }
}
