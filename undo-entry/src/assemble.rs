//! Making a manifest of observations, which go by identity.
//!
//! Each observed name gives a *link* of an object on the side before, the side after, or both. A link is in the tree
//! on a side if its directory is. An object that has a link on both sides has stayed or moved; any other link is new
//! or gone. It takes three passes, each in the order of a sorted table:
//!
//! 1. By name, to sort the links by object.
//! 2. By object, to pair its links into *drafts* of items, and sort the changed ones by name.
//! 3. By name again, to number them. So the items of a directory are adjacent, and are read in that order later.

use std::io::Result;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use undo_disk::{Id, PlaceBuf};
use undo_state::FileType;
use undo_table::{Cursor, Scratch, Table};

use crate::gather::{Gathered, Name, Sighting};
use crate::pairing::{Pair, pair};
use crate::{Item, Kept, Manifest, Object, Spot};

/// What an ended transaction has on its shelf. One that has not ended has [`NoShelf`].
pub trait Shelf {
    /// The paths of an object's links on the shelf.
    fn links(&self, id: Id) -> Result<Vec<Vec<u8>>>;

    /// Completes an object that has changed. `is_kept` says whether the entry holds it.
    fn take_stock(&mut self, id: Id, object: &mut Object, is_kept: bool) -> Result<()>;
}

pub struct NoShelf;

impl Shelf for NoShelf {
    fn links(&self, _: Id) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }

    fn take_stock(&mut self, _: Id, _: &mut Object, _: bool) -> Result<()> {
        Ok(())
    }
}

/// An item whose directories are still named by identity.
#[derive(Serialize, Deserialize)]
struct Draft {
    id: Id,
    pair: Pair,
    /// The item's path on the shelf, if it is gone and not nested.
    stashed: Option<Vec<u8>>,
    sighting: Sighting,
}

struct Assembly<'a, S> {
    gathered: Gathered,
    shelf: &'a mut S,
    /// Whether the directories that left or entered the tree whole were walked.
    is_walked: bool,
    /// Whether each link is on the side before, and on the side after.
    links: Table<(Id, Id, Vec<u8>), [bool; 2]>,
    /// Whether the root leads to a directory, on one side.
    in_tree: Table<(Id, u8), bool>,
    /// The drafts of all directories, changed or not.
    dirs: Table<Id, Draft>,
    /// The number of each directory that gets an item.
    numbers: Table<Id, u32>,
    next_number: u32,
    manifest: Manifest,
}

/// Makes the manifest of a transaction's observations. `None` if the two sides are the same.
pub fn assemble(
    scratch: &Scratch,
    gathered: Gathered,
    is_walked: bool,
    shelf: &mut impl Shelf,
) -> Result<Option<Manifest>> {
    let mut assembly = Assembly {
        manifest: Manifest::new(scratch, gathered.outcome),
        gathered,
        shelf,
        is_walked,
        links: Table::new(scratch),
        in_tree: Table::new(scratch),
        dirs: Table::new(scratch),
        numbers: Table::new(scratch),
        next_number: 0,
    };
    assembly.sort_links(scratch)?;
    let changed = assembly.pair_links(scratch)?;
    for row in changed.scan(&()) {
        assembly.add(row?.1)?;
    }
    let Assembly { mut manifest, gathered, .. } = assembly;
    manifest.bytes = gathered.bytes;
    Ok(Some(manifest).filter(|manifest| manifest.end > 0))
}

impl<S: Shelf> Assembly<'_, S> {
    fn sort_links(&mut self, scratch: &Scratch) -> Result<()> {
        let mut slots = std::mem::replace(&mut self.gathered.slots, Table::new(scratch));
        for row in std::mem::replace(&mut self.gathered.names, Table::new(scratch)).scan(&()) {
            row.and_then(|(name, id)| slots.insert(&name, &[Some(id); 2]))?;
        }
        for row in slots.scan(&()) {
            let ((dir, name), occupants): (Name, _) = row?;
            for id in occupants.into_iter().flatten() {
                self.links.insert(&(id, dir, name.clone()), &occupants.map(|occupant| occupant == Some(id)))?;
            }
        }
        Ok(())
    }

    /// A directory's place on one side. Another program's move can make it seem to have two, and the first counts.
    fn place_of(&self, dir: Id, side: usize) -> Result<Option<PlaceBuf>> {
        let link = self.links.scan(&dir).find(|row| row.as_ref().map_or(true, |(_, sides)| sides[side])).transpose()?;
        Ok(link.map(|((_, dir, name), _)| PlaceBuf { dir, name: name.into() }))
    }

    fn is_in_tree(&mut self, dir: Id, side: usize) -> Result<bool> {
        let (mut way, mut next) = (HashSet::default(), dir);
        let is_in_tree = loop {
            if next == Id::ROOT {
                break true;
            } else if let Some(known) = self.in_tree.get(&(next, side as u8))? {
                break known;
            }
            // Another program's moves can make the directories' places form a ring, so the climb stops at one that it
            // has met.
            let is_observed = way.insert(next) && self.gathered.objects.get(&next)?.is_some();
            let Some(place) = self.place_of(next, side)?.filter(|_| is_observed) else { break false };
            next = place.dir;
        };
        way.into_iter().try_for_each(|dir| self.in_tree.insert(&(dir, side as u8), &is_in_tree))?;
        Ok(is_in_tree)
    }

    /// The changed drafts, by directory and name.
    fn pair_links(&mut self, scratch: &Scratch) -> Result<Table<(Id, Vec<u8>), Draft>> {
        let (mut changed, mut objects, mut links) = (Table::new(scratch), Cursor::new(&()), Cursor::new(&()));
        while let Some((id, sighting)) = objects.next(&self.gathered.objects)? {
            let mut places = [Vec::new(), Vec::new()];
            while links.peek(&self.links)?.is_some_and(|((owner, ..), _)| *owner <= id)
                && let Some(((owner, dir, name), sides)) = links.next(&self.links)?
            {
                for side in (0..2).filter(|&side| sides[side] && owner == id) {
                    places[side].push(PlaceBuf { dir, name: name.clone().into() });
                }
            }
            for draft in self.drafts(id, sighting, places)? {
                let [before, after] = &draft.pair.places;
                if before != after || draft.sighting.object.before.is_some() {
                    // A name can be one draft's place after and another's place before, so the key ends in the side.
                    let (dir, name) = after.as_ref().or(before.as_ref()).map_or((id, &[][..]), |it| (it.dir, &it.name));
                    changed.insert(&(dir, [name, &[0, after.is_some().into()]].concat()), &draft)?;
                }
                if draft.sighting.object.after.kind == FileType::Dir {
                    self.dirs.insert(&id, &draft)?;
                }
            }
        }
        Ok(changed)
    }

    /// The drafts of one object's items. `places` are its links on each side.
    fn drafts(&mut self, id: Id, sighting: Sighting, mut places: [Vec<PlaceBuf>; 2]) -> Result<Vec<Draft>> {
        let Sighting { mut object, is_whole } = sighting;
        let (is_dir, mut nested) = (object.after.kind == FileType::Dir, Vec::new());
        for (side, places) in places.iter_mut().enumerate() {
            for place in std::mem::take(places).into_iter().take(if is_dir { 1 } else { usize::MAX }) {
                match self.is_in_tree(place.dir, side)? {
                    true => places.push(place),
                    false => nested.extend((side == 1).then_some(place)),
                }
            }
        }
        object.was_there = id == Id::ROOT || !places[0].is_empty();
        object.is_from_outside = !object.was_there && self.gathered.from_outside.get(&id)?.is_some();
        object.is_unlisted = is_whole && (!self.is_walked || object.is_from_outside);
        object.whole_bytes = object.old_bytes.as_ref().map_or(Ok(None), |_| self.gathered.whole_bytes.get(&id))?;
        let mut stashed = if places[0].is_empty() { Vec::new() } else { self.shelf.links(id)? };
        let is_committed = self.gathered.outcome == super::Outcome::Committed;
        let pairs = match id {
            Id::ROOT => vec![Pair::default()],
            _ => pair(places, nested, if is_committed && !is_dir { stashed.len() } else { 0 }),
        };
        if !pairs.is_empty() {
            self.shelf.take_stock(id, &mut object, pairs.iter().any(Pair::is_gone))?;
        }
        // Items get an object's links on the shelf from the last to the first, and any further items share the first.
        let mut next_link = || if stashed.len() > 1 { stashed.pop() } else { stashed.first().cloned() };
        let draft = |pair: Pair| {
            let stashed = (pair.is_gone() && pair.nested.is_none()).then(&mut next_link).flatten();
            Draft { id, pair, stashed, sighting: Sighting { object: object.clone(), is_whole } }
        };
        Ok(pairs.into_iter().map(draft).collect())
    }

    /// Gives an item to a draft, and to each directory on the way that has none.
    fn add(&mut self, draft: Draft) -> Result<()> {
        let mut pending = Vec::new();
        self.number(Id::ROOT, &mut pending)?;
        if draft.sighting.object.after.kind == FileType::Dir {
            self.number(draft.id, &mut pending)?;
        } else {
            pending.push((self.next_number, draft));
            self.next_number += 1;
        }
        while let Some((number, Draft { pair, stashed, sighting, .. })) = pending.pop() {
            let kept = match (stashed, pair.nested) {
                (Some(path), _) if sighting.object.after.kind != FileType::Dir => {
                    self.manifest.shelf.insert(&path, &true).map(|()| Some(Kept::At(path)))?
                }
                (Some(path), _) => self.keep(&path, sighting.is_whole).map(|()| Some(Kept::At(path)))?,
                (None, Some(place)) => self.kept_within(place, &mut pending)?,
                (None, None) => None,
            };
            let mut spot = |place: Option<PlaceBuf>| match place {
                Some(PlaceBuf { dir, name }) => {
                    self.number(dir, &mut pending).map(|parent| Some(Spot { parent, name: name.into() }))
                }
                None => Ok((number == 0).then(|| Spot { parent: 0, name: Vec::new() })),
            };
            let [before, after] = pair.places;
            let item = Item { before: spot(before)?, after: spot(after)?, kept, object: sighting.object };
            if let Some(copy) = item.object.old_bytes.as_ref().filter(|copy| !copy.path.is_empty()) {
                self.manifest.shelf.insert(&copy.path.clone().into_bytes(), &true)?;
            }
            self.manifest.add(number, &item)?;
        }
        Ok(())
    }

    /// The number of a directory that is in the tree on some side. If it is new, its draft is added to `pending`.
    fn number(&mut self, dir: Id, pending: &mut Vec<(u32, Draft)>) -> Result<u32> {
        if let Some(number) = self.numbers.get(&dir)? {
            return Ok(number);
        }
        let (number, draft) = (self.next_number, self.dirs.get(&dir)?.ok_or_else(undo_table::damaged)?);
        self.numbers.insert(&dir, &number)?;
        self.next_number += 1;
        pending.push((number, draft));
        Ok(number)
    }

    /// Has the purge leave a path on the shelf. After a rollback the contents of a directory there are not kept with
    /// it, since they are another program's.
    fn keep(&mut self, path: &[u8], is_whole: bool) -> Result<()> {
        self.manifest.shelf.insert(&path.into(), &(is_whole && self.gathered.outcome == super::Outcome::Committed))
    }

    /// Where the entry has a name that lies in a directory which has left the tree.
    fn kept_within(&mut self, place: PlaceBuf, pending: &mut Vec<(u32, Draft)>) -> Result<Option<Kept>> {
        if self.dirs.get(&place.dir)?.is_some() {
            return Ok(Some(Kept::In(Spot { parent: self.number(place.dir, pending)?, name: place.name.into() })));
        }
        // The enclosing directory has no item, because the transaction made and removed it. So the name is kept by its
        // path from the shelf.
        let (mut top, mut names, mut met) = (place.dir, vec![place.name], HashSet::default());
        while let Some(above) = self.place_of(top, 1)?.filter(|_| met.insert(top)) {
            (top, _) = (above.dir, names.push(above.name));
        }
        let Some(path) = self.shelf.links(top)?.pop() else { return Ok(None) };
        self.keep(&path, self.gathered.objects.get(&top)?.is_some_and(|top| top.is_whole))?;
        Ok(Some(Kept::At(names.iter().rev().fold(path, |path, name| [&path[..], b"/", name].concat()))))
    }
}
