//! Sealing: noting the state that the recording's changes have left, before another program can add its own.

use std::io::Result;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use undo_disk::{Handle, Id, Obj, PlaceBuf, Syncer, bytes_of, components};
use undo_entry::Facts;

use super::open::{Key, Open};
use crate::Spool;
use crate::finder::{Finder, if_visible};
use crate::image::{self, SMALL};
use crate::journal::Note;
use crate::stretch::{Stretch, Tracked, shelf_name};

/// So many keys are sealed while the command's calls wait.
const AT_ONCE: usize = 32;
const MAX_WRITTEN_SIZE: usize = 1 << 20;
const MAX_WRITTEN_FILES: usize = 1000;
const MAX_WRITTEN_BYTES: usize = 16 << 20;

/// Copies of the versions that were left in the tree, so that a diff or a merge outlives later edits.
#[derive(Default)]
pub(super) struct Written {
    files: HashMap<PlaceBuf, (u128, Vec<u8>)>,
    bytes: usize,
}

impl Written {
    fn remove(&mut self, place: &PlaceBuf) {
        self.bytes -= self.files.remove(place).map_or(0, |(_, bytes)| bytes.len());
    }

    /// New files get half the room, so that the modified ones find some. Git's index always does, since only the old one
    /// can show that `git status` has staged nothing.
    fn offer(&mut self, place: PlaceBuf, digest: u128, bytes: Vec<u8>, is_modified: bool) {
        self.remove(&place);
        let share = if is_modified { 1 } else { 2 };
        let fits =
            self.files.len() < MAX_WRITTEN_FILES / share && self.bytes + bytes.len() <= MAX_WRITTEN_BYTES / share;
        let is_index = *place.name == *b"index" && bytes.starts_with(b"DIRC");
        if is_index || fits && (1..=MAX_WRITTEN_SIZE).contains(&bytes.len()) {
            self.bytes += bytes.len();
            self.files.insert(place, (digest, bytes));
        }
    }
}

/// What to do with a file that the recording may still have open for writing. It is given open for reading.
type WithOpen<'a> = &'a mut dyn FnMut(&mut Open, &Obj, Option<bool>) -> Result<()>;

impl Open {
    pub(super) fn tick(&mut self, epilogue: Option<Vec<u8>>) -> Result<()> {
        self.ticks += 1;
        epilogue.into_iter().for_each(|epilogue| self.note(Note::Epilogue(epilogue)));
        let now = self.ticks;
        self.adopt(|awaited| awaited.tick + 1 < now)?;
        self.write()
    }

    pub(super) fn seal_some(&mut self) -> Result<bool> {
        let (mut finder, now) = (Finder::new(&self.spool.root), self.ticks);
        let is_due = |tick: u64| tick + 1 < now;
        for _ in 0..AT_ONCE {
            let Some((_, key)) = self.queue.pop_front_if(|(tick, _)| is_due(*tick)) else {
                return self.write().map(|()| false);
            };
            match self.touched.get(&key).copied() {
                Some(tick) if !is_due(tick) => self.queue.push_back((now - 1, key)),
                // If the kernel does not say whether a file is open, it waits for the cut.
                Some(_) => self.seal_key(&mut finder, &key, &is_due, &mut |open, file, is_open| {
                    if is_open.is_some() {
                        open.queue.push_back((now, Key::Object(file.id())));
                        open.carried.insert(file.id(), file.clone());
                    }
                    Ok(())
                })?,
                None => {}
            }
        }
        self.write().map(|()| true)
    }

    /// Seals all but the files that are open for writing, before some of it goes out of sight.
    pub(super) fn seal_closed(&mut self) -> Result<()> {
        self.adopt(|_| false)?;
        let mut finder = Finder::new(&self.spool.root);
        for key in Vec::from_iter(self.touched.keys().cloned()) {
            self.seal_key(&mut finder, &key, &|_| false, &mut |open, file, _| {
                Ok(_ = open.carried.insert(file.id(), file.clone()))
            })?;
        }
        Ok(())
    }

    /// Seals everything, and has `carry` seal the files that are still open for writing.
    pub(super) fn seal_all(
        &mut self,
        is_open: &dyn Fn(u64) -> bool,
        mut carry: impl FnMut(&mut Open, &Obj) -> Result<()>,
    ) -> Result<()> {
        self.adopt(|_| true)?;
        let mut with_open = |open: &mut Open, file: &Obj, is_known_open: Option<bool>| {
            if is_known_open.unwrap_or_else(|| is_open(file.stat.ino)) {
                carry(open, file)
            } else {
                open.seal(file, None)
            }
        };
        let (mut finder, queued) =
            (Finder::new(&self.spool.root), Vec::from_iter(self.queue.iter().map(|(_, key)| key.clone())));
        let mut seal_each = |open: &mut Open, keys: Vec<Key>| {
            keys.iter().try_for_each(|key| match open.touched.contains_key(key) {
                true => open.seal_key(&mut finder, key, &|_| true, &mut with_open),
                false => Ok(()),
            })
        };
        seal_each(self, queued)?;
        while !self.touched.is_empty() {
            seal_each(self, self.touched.keys().cloned().collect())?;
        }
        self.queue.clear();
        self.compare_large(&mut finder)
    }

    fn seal_key(
        &mut self,
        finder: &mut Finder,
        key: &Key,
        is_due: &dyn Fn(u64) -> bool,
        with_open: WithOpen,
    ) -> Result<()> {
        match *key {
            Key::Slot(ref place) => {
                let occupant = self.seal_slot(finder, place)?;
                let is_due = |obj: &Obj| self.touched.get(&Key::Object(obj.id())).is_some_and(|&tick| is_due(tick));
                occupant.filter(is_due).map_or(Ok(()), |obj| self.seal_in_tree(&obj, with_open))
            }
            Key::Object(id) => {
                match finder.object(&self.stretch, id)?.map_or_else(|| self.find_carried(id), |obj| Ok(Some(obj)))? {
                    Some(obj) => self.seal_in_tree(&obj, with_open),
                    None => self.seal_gone(id),
                }
            }
        }
    }

    /// A file that was open for writing when it was last looked at, if another program has taken its known names.
    fn find_carried(&mut self, id: Id) -> Result<Option<Obj>> {
        let is_ours = self.stretch.objects.get(&id).is_some_and(|it| it.old_names > 0);
        let Some(file) = self.carried.get(&id).filter(|_| !is_ours) else { return Ok(None) };
        let file = Obj { stat: file.node.stat()?, ..file.clone() };
        if file.stat.nlink == 0 {
            // What was written to it has gone with it.
            self.note(Note::Differs(id, None));
        }
        Ok(Some(file).filter(|file| file.stat.nlink > 0))
    }

    fn seal_slot(&mut self, finder: &mut Finder, place: &PlaceBuf) -> Result<Option<Obj>> {
        let (found, was) =
            (finder.occupant(&self.stretch, place)?, self.stretch.slots.get(place).and_then(|slot| slot.was));
        let left = match &found {
            Some(occupant) => occupant.as_ref().map(Obj::id),
            // The directory is out of sight. What the name held counts as gone if it has been kept for that.
            None => {
                was.filter(|was| self.stretch.objects.get(was).is_none_or(|it| it.shelved == 0 && it.saved.is_none()))
            }
        };
        let occupant = found.flatten();
        match &occupant {
            Some(obj) if !self.stretch.objects.contains_key(&obj.id()) => {
                // A recording that has died could not look at what its last calls had made.
                self.note_newcomer(obj, self.journal.is_none(), false)?;
                self.note(Note::Opening(obj.id(), false));
            }
            Some(obj) => self.note_name(obj),
            None => self.written.remove(place),
        }
        self.note(Note::Left(place.clone(), left));
        self.touched.remove(&Key::Slot(place.clone()));
        Ok(occupant)
    }

    fn seal_in_tree(&mut self, obj: &Obj, with_open: WithOpen) -> Result<()> {
        let Some(file) = image::open(obj)? else { return self.seal(obj, None) };
        let was_opened = self.stretch.objects.get(&obj.id()).is_some_and(|it| it.appends.is_some());
        let has_writer = if was_opened { file.node.has_writer()? } else { Some(false) };
        // The last write may have come since the lookup.
        let file = if was_opened { Obj { stat: file.node.stat()?, ..file } } else { file };
        if has_writer == Some(false) { self.seal(&file, None) } else { with_open(self, &file, has_writer) }
    }

    /// Seals an object that has none of its known names. One that lies on the shelf and nowhere else cannot change, and
    /// is read only when the entry is made.
    fn seal_gone(&mut self, id: Id) -> Result<()> {
        let may_change = |it: &&Tracked| it.is_altered || it.latest().is_some_and(|facts| facts.nlink > 1);
        let is_wanted = self.stretch.objects.get(&id).filter(may_change).is_some_and(|it| it.shelved > 0);
        if let Some(kept) = is_wanted.then(|| self.dir.lookup(&shelf_name(id, 0))).transpose()?.flatten() {
            let file = image::open(&kept)?;
            let digest = file.as_ref().filter(|file| file.stat.size <= SMALL).map(Obj::hash).transpose()?;
            self.note(Note::Sealed(id, Box::new(Facts { digest, ..image::facts(&kept)? })));
        }
        self.touched.remove(&Key::Object(id));
        self.carried.remove(&id);
        Ok(())
    }

    /// Seals an object in the tree. `bytes` has those of a small file, if they have been read.
    pub(super) fn seal(&mut self, obj: &Obj, bytes: Option<Vec<u8>>) -> Result<()> {
        let (id, mut facts) = (obj.id(), image::facts(obj)?);
        self.leave_out_others_attributes(id, &facts);
        let is_readable = !obj.is_dir() && obj.node.is_open() && obj.stat.size <= SMALL;
        if let Some(bytes) = bytes.map(Ok).or_else(|| is_readable.then(|| image::read(obj))).transpose()? {
            let (digest, place) = (image::digest(&bytes), PlaceBuf::from(obj.trail.place()));
            let is_written = self.stretch.objects.get(&id).is_some_and(|it| it.saved.is_some());
            let replaced = self.stretch.slots.get(&place).and_then(|slot| slot.was).filter(|&was| was != id);
            if is_written || replaced.is_some() || self.stretch.objects.get(&id).is_some_and(|it| it.is_made()) {
                self.written.offer(place, digest, bytes, is_written || replaced.is_some());
            }
            facts.digest = Some(digest);
        }
        self.note(Note::Sealed(id, Box::new(facts)));
        self.touched.remove(&Key::Object(id));
        self.carried.remove(&id);
        Ok(())
    }

    pub(super) fn note_written(&mut self) {
        for (digest, bytes) in std::mem::take(&mut self.written).files.into_values() {
            self.note(Note::Bytes(digest, bytes));
        }
    }

    /// Narrows the copy of a large file to what differs from `new`, its sealed bytes and their length.
    pub(super) fn compare(&mut self, id: Id, new: (&Handle, u64)) -> Result<()> {
        let old = self.stretch.objects.get(&id).and_then(|it| it.saved.as_deref().zip(it.found.as_deref()));
        if let Some((saved, found)) = old.filter(|(saved, found)| saved.bytes.is_whole && found.size > SMALL) {
            let parts = image::difference(&saved.bytes, (&self.copy_of(&saved.bytes)?.node, found.size), new)?;
            self.note(Note::Differs(id, parts));
        }
        Ok(())
    }

    fn compare_large(&mut self, finder: &mut Finder) -> Result<()> {
        let is_due = |it: &Tracked| it.differs.is_none() && it.saved.as_ref().is_some_and(|it| it.digest.is_none());
        let due = self
            .stretch
            .objects
            .iter()
            .filter(|(_, it)| is_due(it))
            .filter_map(|(&id, it)| Some((id, it.left.clone()?)));
        for (id, seal) in due.collect::<Vec<_>>() {
            let is_as_sealed = |file: &Obj| (file.stat.size, Some(file.stat.ctime)) == (seal.size, seal.ctime);
            if let Some(file) =
                finder.object(&self.stretch, id)?.filter(is_as_sealed).map_or(Ok(None), |it| image::open(&it))?
            {
                self.compare(id, (&file.node, seal.size))?;
            }
        }
        Ok(())
    }

    /// Seals what the stretch has touched on the way to `path`, and returns whether any of that has changed.
    pub(super) fn has_changed(&mut self, path: &Path) -> Result<bool> {
        self.adopt(|_| false)?;
        let (mut finder, mut here) = (Finder::new(&self.spool.root), Some(self.spool.root.clone()));
        for name in components(bytes_of(path)) {
            let Some(dir) = here.filter(Obj::is_dir) else { return Ok(false) };
            let place = PlaceBuf::from(dir.slot(name));
            if self.stretch.slots.get(&place).is_some_and(|slot| slot.left.is_none()) {
                self.seal_slot(&mut finder, &place)?;
            }
            if self.stretch.slots.get(&place).is_some_and(|slot| slot.is_changed()) {
                return Ok(true);
            }
            here = if_visible(dir.lookup(name))?.flatten();
        }
        let Some(obj) = here.filter(|obj| self.stretch.objects.contains_key(&obj.id())) else { return Ok(false) };
        if self.touched.contains_key(&Key::Object(obj.id())) {
            self.seal_in_tree(&obj, &mut |_, _, _| Ok(()))?;
        }
        // The stretch's paths may lead through a directory, and an open file may change at any time.
        let is_open = self.touched.contains_key(&Key::Object(obj.id()));
        Ok(obj.is_dir() || is_open || self.stretch.objects.get(&obj.id()).is_some_and(|it| it.is_changed()))
    }
}

/// Seals what a recording that died has left unsealed, as it is now.
pub(crate) fn seal_abandoned(spool: &Spool, dir: &Obj, stretch: Stretch) -> Result<Stretch> {
    let syncer = Arc::new(Syncer::new(spool.disk.clone()));
    let mut open = Open::new(spool, &syncer, dir.clone(), stretch);
    let slots =
        Vec::from_iter(open.stretch.slots.iter().filter(|(_, it)| it.left.is_none()).map(|(place, _)| place.clone()));
    // A directory's last move may not be noted, and then shows only once its new name is sealed. So all names are sealed
    // again while that brings anything to light.
    let mut known = 0;
    loop {
        slots.iter().try_for_each(|place| open.seal_slot(&mut Finder::new(&spool.root), place).map(drop))?;
        let names = open.stretch.objects.values().map(|it| it.places.len().min(2)).sum();
        if std::mem::replace(&mut known, names) == names {
            break;
        }
    }
    let is_due = |it: &Tracked| !it.is_sealed && (it.is_made() || it.is_altered || it.old_names > 0 || it.has_arrived);
    let objects = Vec::from_iter(open.stretch.objects.iter().filter(|(_, it)| is_due(it)).map(|(&id, _)| id));
    objects.into_iter().for_each(|id| open.touch(Key::Object(id)));
    open.seal_all(&|_| false, |open, file| open.seal(file, None))?;
    Ok(open.stretch)
}
