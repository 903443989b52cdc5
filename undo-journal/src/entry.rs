//! Making an entry of a stretch that has ended. Each step can be repeated after a crash.
//!
//! 1. [`Intake::prepare`] writes the manifest, which the caller then syncs.
//! 2. [`Intake::file_away`] deletes what the manifest does not need, and renames the stretch into the archive.

use std::io::{ErrorKind, Result};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rustix::io::Errno;
use undo_disk::{BLOCK, Id, Identity, Obj, PlaceBuf, RenameFlag, Syncer, Unsynced, unless};
use undo_entry::assemble::{Shelf, assemble};
use undo_entry::gather::Gathered;
use undo_entry::manifest_file::{self, MANIFEST, Opened};
use undo_entry::observation::{Observation, Observed, PAPERS};
use undo_entry::{Manifest, Object, OldBytes, Outcome, Summary, changes};
use undo_state::{FileType, Timestamp};
use undo_table::Scratch;

use crate::Spool;
use crate::image::{self, SMALL};
use crate::journal::{self, JOURNAL, Note};
use crate::recorder::seal_abandoned;
use crate::stretch::{Stretch, Tracked, shelf_name};

/// What the process that has the store open needs to take stretches in.
pub struct Intake<'a> {
    /// Where they wait.
    pub spool: &'a Spool,
    /// Room for their tables.
    pub scratch: &'a Scratch,
    /// The store's own.
    pub syncer: &'a Syncer,
    /// Keeps for good an object that lies in this directory, and that no journal accounts for.
    pub rescue: &'a dyn Fn(&Obj, &Obj) -> Result<()>,
    /// Is told the ctimes that a stretch has found and left on a large file whose bytes it has not changed.
    pub note_ctimes: NoteCtimes<'a>,
}

type NoteCtimes<'a> = &'a dyn Fn(Identity, [Timestamp; 2]);

/// Deletes what the stretch `dir` holds, but for the paths that are to be `kept`. Its journal goes last.
pub(crate) fn clear(dir: &Obj, kept: impl Fn(&[u8]) -> Result<bool>, note_ctimes: NoteCtimes) -> Result<()> {
    let clear = |dir: &Obj, prefix: &[u8]| {
        dir.all_names(|name| {
            if name != JOURNAL && name != PAPERS.as_bytes() && !kept(&[prefix, name].concat())? {
                let link = prefix.is_empty().then(|| dir.lookup(name)).transpose()?.flatten();
                let large = link.filter(|it| image::is_large(&it.stat) && it.stat.nlink > 1);
                // A spare link of a file that has become immutable stays, and does no harm.
                unless(Errno::PERM, dir.node.unlink(name))?;
                if let Some(Obj { stat, node, .. }) = large {
                    note_ctimes(Identity::of(&stat), [stat.ctime, node.stat()?.ctime]);
                }
            }
            Ok::<_, std::io::Error>(true)
        })
    };
    clear(dir, b"")?;
    if let Some(papers) = dir.lookup(PAPERS.as_bytes())? {
        clear(&papers, &[PAPERS.as_bytes(), b"/"].concat())?;
        unless(Errno::NOTEMPTY, dir.node.remove_dir(PAPERS.as_bytes()))?;
    }
    if kept(JOURNAL)? { Ok(()) } else { unless(Errno::NOENT, dir.node.unlink(JOURNAL)).map(drop) }
}

impl Intake<'_> {
    /// The stretch's manifest and its file, unless that is missing or torn.
    fn manifest(&self, dir: &Obj) -> Result<Option<(Manifest, Obj)>> {
        let opened = dir.lookup(PAPERS.as_bytes())?.map_or(Ok(None), |papers| Opened::in_papers(&papers))?;
        let Some((file, opened)) = opened.map(|it| (it.file().clone(), it)) else { return Ok(None) };
        let Some(manifest) = opened.manifest(self.scratch, Arc::new(file.node.clone()))? else { return Ok(None) };
        match manifest.verify() {
            Err(error) if error.kind() == ErrorKind::InvalidData => Ok(None),
            verified => verified.map(|()| Some((manifest, file))),
        }
    }

    /// Gives the stretch `name` a manifest, unless it has changed nothing. Sync `unsynced` before the next step.
    pub fn prepare(&self, name: &[u8], unsynced: &mut Unsynced) -> Result<()> {
        let dir = self.spool.dir.lookup(name)?.ok_or(Errno::NOENT)?;
        let papers = dir.own_dir(PAPERS.as_bytes())?;
        [&dir, &papers].into_iter().for_each(|dir| self.syncer.touch(unsynced, dir));
        papers.all_names(|name| {
            papers.lookup(name).map(|it| it.iter().for_each(|it| self.syncer.touch(unsynced, it))).map(|()| true)
        })?;
        if self.manifest(&dir)?.is_some() {
            return Ok(());
        }
        let mut stretch = Stretch::default();
        journal::replay(&dir, |note| {
            stretch.apply(&note);
            Ok(())
        })?;
        // Within one boot, all that the recording has written is there, synced or not.
        let is_same_boot = stretch.boot.is_some() && stretch.boot == self.spool.disk.boot();
        let was_killed = is_same_boot && name.ends_with(b".open");
        let is_whole = self.take_inventory([&dir, &papers], &mut stretch, is_same_boot)?;
        let (ended, last_written) = (stretch.ended, dir.lookup(JOURNAL)?.map_or(dir.stat.mtime, |it| it.stat.mtime));
        let is_incomplete = !is_whole || ended.is_none() && !was_killed;
        let stretch = if ended.is_some() && name.ends_with(b".ended") {
            stretch
        } else {
            seal_abandoned(self.spool, &dir, stretch)?
        };
        stretch.moved_ctimes().for_each(|(file, found_and_left)| (self.note_ctimes)(file, found_and_left));

        let mut stock = Stock { dir: &dir, stretch: &stretch, lost: HashMap::default(), is_same_boot, bytes: 0 };
        let gathered = stock.gather(self.scratch, is_incomplete)?;
        let Some(manifest) = assemble(self.scratch, gathered, false, &mut stock)? else { return Ok(()) };
        let (counts, has_built) = (changes::count(&manifest)?, stretch.objects.values().any(|it| it.is_built));
        let summary = |size: u64| Summary {
            time: ended.unwrap_or(last_written),
            outcome: Outcome::Committed,
            tag: stretch.tag.clone(),
            epilogue: stretch.epilogue.clone(),
            counts,
            items: manifest.end,
            bytes: stock.bytes + size.next_multiple_of(BLOCK) + 2 * BLOCK,
            has_built,
            is_incomplete,
        };
        manifest_file::write(self.syncer, &papers, &manifest, summary, unsynced)
    }

    /// Squares the journal with what the stretch holds, since a power cut can take a part of either. Returns whether
    /// nothing is missing.
    fn take_inventory(&self, [dir, papers]: [&Obj; 2], stretch: &mut Stretch, is_same_boot: bool) -> Result<bool> {
        let [mut links, mut copies] = [HashSet::from_iter(dir.names()?), HashSet::from_iter(papers.names()?)];
        let mut is_whole = true;
        for (&id, object) in &mut stretch.objects {
            let shelved = (0..object.shelved).take_while(|&index| links.remove(&shelf_name(id, index))).count() as u32;
            is_whole &= std::mem::replace(&mut object.shelved, shelved) == shelved;
            let Some(bytes) = object.saved.as_ref().map(|saved| &saved.bytes) else { continue };
            let Some((_, name)) = bytes.path.split_once('/') else { continue };
            if copies.contains(name.as_bytes()) && (is_same_boot || is_intact(papers, name, bytes)?) {
                copies.remove(name.as_bytes());
            } else {
                (object.saved, object.differs, is_whole) = (None, None, false);
            }
        }
        for (dir, name) in links.iter().map(|name| (dir, name)).chain(copies.iter().map(|name| (papers, name))) {
            let is_own = [JOURNAL, PAPERS.as_bytes(), MANIFEST].contains(&&name[..]);
            let is_only_copy = |obj: &Obj| !is_own && obj.stat.nlink == 1 && obj.stat.size > 0;
            dir.lookup(name)?.filter(is_only_copy).map_or(Ok(()), |obj| (self.rescue)(dir, &obj))?;
        }
        Ok(is_whole)
    }

    /// Keeps for good the stretch `name`, of which no entry can be made.
    pub fn set_aside(&self, name: &[u8]) -> Result<()> {
        self.spool.dir.lookup(name)?.map_or(Ok(()), |dir| (self.rescue)(&self.spool.dir, &dir))
    }

    /// Moves the prepared stretch `name` into `archive` under the first free number that it is given, or deletes it if it
    /// has changed nothing. Returns whether it has become an entry.
    pub fn file_away(
        &self,
        name: &[u8],
        archive: &Obj,
        mut number: impl FnMut() -> Result<u64>,
        unsynced: &mut Unsynced,
    ) -> Result<bool> {
        let (spool, dir) = (&self.spool.dir, self.spool.dir.lookup(name)?.ok_or(Errno::NOENT)?);
        let Some((manifest, _)) = self.manifest(&dir)? else {
            return clear(&dir, |_| Ok(false), self.note_ctimes)
                .and_then(|()| spool.node.remove_dir(name))
                .map(|()| false);
        };
        for row in manifest.items() {
            let object = row?.1.object;
            if let Some(parts) = object.old_bytes.as_ref().filter(|it| !it.is_whole && !it.path.is_empty()) {
                let copy = dir.lookup_path(parts.path.as_bytes())?.ok_or(Errno::NOENT)?;
                let (unused, copy) = (image::gaps(&parts.data, copy.stat.size), copy.node.open(true)?);
                unused.into_iter().try_for_each(|range| unless(Errno::OPNOTSUPP, copy.punch_hole(range)).map(drop))?;
            }
        }
        let manifest_path = [PAPERS.as_bytes(), b"/", MANIFEST].concat();
        clear(&dir, |path| Ok(path == manifest_path || manifest.shelf.get(&path.into())?.is_some()), self.note_ctimes)?;
        [spool, archive, &dir].into_iter().for_each(|dir| self.syncer.touch(unsynced, dir));
        let rename =
            |to: u64| spool.node.rename(name, &*archive.node, to.to_string().as_bytes(), RenameFlag::NoReplace);
        while unless(Errno::EXIST, rename(number()?))?.is_none() {}
        Ok(true)
    }
}

/// Whether a copy has reached the disk. A reflink has no digest, and has its length only once it is whole.
fn is_intact(papers: &Obj, name: &str, bytes: &OldBytes) -> Result<bool> {
    let Some(copy) = papers.lookup(name.as_bytes())?.map_or(Ok(None), |it| image::open(&it))? else { return Ok(false) };
    let is_long_enough = bytes.data.last().is_none_or(|last| last.end <= copy.stat.size);
    Ok(is_long_enough
        && bytes.digest.map_or(Ok(true), |it| image::digest_of(&copy.node, &bytes.data).map(|found| found == it))?)
}

struct Stock<'a> {
    dir: &'a Obj,
    stretch: &'a Stretch,
    /// How many more names each object had before than after.
    lost: HashMap<Id, i64>,
    is_same_boot: bool,
    /// The space that the entry's objects and copies take.
    bytes: u64,
}

impl Stock<'_> {
    fn gather(&mut self, scratch: &Scratch, is_incomplete: bool) -> Result<Gathered> {
        let (stretch, mut all) = (self.stretch, Gathered::new(scratch, Outcome::Committed));
        let (staying, mut wanted) = (stretch.staying_dirs(), HashSet::default());
        let is_known = |id: &Id| stretch.objects.get(id).is_some_and(|it| it.latest().is_some());
        let mut name = |place: &PlaceBuf, logged: Option<Id>, left: Option<Id>| {
            let live = left.filter(|id| staying.contains(&place.dir) && is_known(id));
            for (id, change) in [(logged, 1), (live, -1)] {
                id.into_iter().for_each(|id| *self.lost.entry(id).or_default() += change);
            }
            all.add(vec![Observation::Slot { place: place.clone(), logged, live }])
        };
        stretch.slots.iter().try_for_each(|(place, slot)| name(place, slot.was, slot.left.unwrap_or(slot.was)))?;
        for (&id, object) in &stretch.objects {
            let mut kept_names =
                HashSet::from_iter(&object.places).into_iter().filter(|it| !stretch.slots.contains_key(*it));
            kept_names.try_for_each(|place| name(place, Some(id).filter(|_| !object.is_made()), Some(id)))?;
        }
        for (&id, object) in &stretch.objects {
            let Some(observed) = self.observe(id, object, is_incomplete) else { continue };
            wanted.extend(observed.live.digest.into_iter().chain(observed.old_bytes.as_ref().and_then(|it| it.digest)));
            let from_outside = object.is_from_outside.then_some(Observation::FromOutside(id));
            all.add([Observation::Object(id, Box::new(observed))].into_iter().chain(from_outside).collect())?;
        }
        journal::replay(self.dir, |note| match note {
            Note::Bytes(digest, bytes) if wanted.remove(&digest) => all.add(vec![Observation::Bytes(digest, bytes)]),
            _ => Ok(()),
        })?;
        Ok(all)
    }

    fn observe(&self, id: Id, object: &Tracked, is_incomplete: bool) -> Option<Observed> {
        let (live, is_unshelved) =
            (object.latest()?.clone(), self.lost.get(&id).is_some_and(|&lost| lost > object.shelved.into()));
        // A file that is gone, and not on the shelf, is made anew from its copy.
        let old_bytes = if is_unshelved { object.saved.as_ref().map(|saved| &saved.bytes) } else { object.old_bytes() };
        // Calls that the journal has lost may have written to the parts that were not saved.
        let old_bytes = old_bytes.map(|bytes| OldBytes { is_mixed: is_incomplete && !bytes.is_whole, ..bytes.clone() });
        let is_whole = object.has_arrived && live.kind == FileType::Dir;
        Some(Observed { live, logged: object.before(), old_bytes, is_whole })
    }
}

impl Shelf for Stock<'_> {
    fn links(&self, id: Id) -> Result<Vec<Vec<u8>>> {
        let (lost, shelved) = (self.lost.get(&id).copied(), self.stretch.objects.get(&id).map_or(0, |it| it.shelved));
        Ok((0..lost.unwrap_or(0).clamp(0, shelved.into()) as u32).map(|index| shelf_name(id, index)).collect())
    }

    fn take_stock(&mut self, id: Id, object: &mut Object, is_kept: bool) -> Result<()> {
        let Some(tracked) = self.stretch.objects.get(&id) else { return Ok(()) };
        object.is_built = tracked.is_built;
        // Each link on the shelf moves the ctime, and so does deleting a spare one.
        object.after.ctime = object.after.ctime.filter(|_| tracked.shelved == 0);
        if let Some(kept) = is_kept.then(|| self.dir.lookup(&shelf_name(id, 0))).transpose()?.flatten() {
            let (facts, stat) = (&mut object.after, kept.stat);
            // A descriptor that was still open may have written to it, and it is then kept as it is. After a power cut, a
            // difference may be damage, which an undo must notice.
            let is_same = (stat.size, stat.mtime) == (facts.size, facts.mtime);
            if stat.kind == FileType::File
                && (is_same && facts.digest.is_none() || !is_same && stat.nlink == 1 && self.is_same_boot)
            {
                let file = image::open(&kept)?.filter(|_| stat.size <= SMALL);
                (facts.size, facts.mtime, facts.digest) =
                    (stat.size, stat.mtime, file.as_ref().map(Obj::hash).transpose()?);
                if let Some(before) = object.before.as_mut().filter(|_| object.old_bytes.is_none()) {
                    (before.size, before.digest) = (facts.size, facts.digest);
                }
            }
            self.bytes += if stat.size > SMALL { kept.node.allocated()? } else { stat.size.next_multiple_of(BLOCK) };
        }
        if let Some(old) = object.old_bytes.as_ref().filter(|old| !old.path.is_empty()) {
            self.bytes += old.size().next_multiple_of(BLOCK);
            let copy = old.digest.is_none().then(|| self.dir.lookup_path(old.path.as_bytes())).transpose()?.flatten();
            object.copy_seal = copy.map(|copy| (copy.stat.size, copy.stat.mtime));
        }
        Ok(())
    }
}
