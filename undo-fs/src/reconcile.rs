//! After a power cut: finding the changes whose records were lost, by comparing each standing cover with the disk.
//!
//! It changes nothing in the tree. It logs the images that the transaction would have, and from then on reads and undo
//! work as after any crash. A difference may also be another program's work, so undo rescues all that it displaces.
//!
//! | the disk has | it is taken for |
//! |---|---|
//! | A covered object in the transaction's stash | Removed or replaced by the transaction |
//! | A covered name that is missing or replaced, and its object is not in the stash | Another program's work, which stays. The transaction may have changed the object first, so what the cover has of it is rescued |
//! | An object that was born within the cover's life, at a name that was free | Made by the transaction |
//! | Other attributes, or other bytes | Changed by the transaction |
//! | Either of the last two, with a ctime well past the cover's life | Another program's work since the restart. It stays, and what the cover has of the older state is rescued |

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use rustix::io::Errno;
use undo_cover::{Cover, Dir, Entry};
use undo_disk::{BLOCK, Id, Obj, Place, Stat};
use undo_format::attributes::{Attributes, Extent, Touched};
use undo_format::image::{BlockImage, Image, ObjectImage, SlotImage, State};
use undo_format::key::{self, Key, Role, decode_key};
use undo_state::{FileType, Xattrs};
use undo_tree::error::unless;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::stash::Bin;
use undo_tree::undo::Restorer;
use undo_tree::write::planner::Planner;
use undo_txn::{Engine, Standing};

use crate::Result;

/// Reconciles and withdraws each cover that a crash has left standing.
pub(crate) fn settle_covers(engine: &Engine<Files>) -> Result<()> {
    for (key, xid, image) in engine.logged_ahead(key::COVERS)? {
        let cover = matches!(decode_key(&key)?, Key::Cover(..)).then(|| Cover::decode(&image)).flatten();
        let cover = cover.ok_or_else(|| undo_txn::Error::Damaged("a cover".into()))?;
        let has_lost_nothing = cover.boot.is_some() && cover.boot == engine.config().boot;
        if !has_lost_nothing {
            let is_disk_full = &Cell::new(false);
            engine.amend(xid, |plan| Reconciler { planner: Planner::new(plan), cover: &cover, is_disk_full }.run())?;
        }
        engine.withdraw(&key)?;
    }
    Ok(())
}

struct Reconciler<'a> {
    planner: Planner<'a>,
    cover: &'a Cover,
    /// Set by a rescue that has found no space. If the plan runs again, the reserve is then left to the log and to undo.
    is_disk_full: &'a Cell<bool>,
}

impl Reconciler<'_> {
    fn run(&self) -> Result<()> {
        let mut dirs: Vec<_> = self.cover.dirs.iter().collect();
        dirs.sort_by_key(|(_, dir)| dir.depth);
        let mut settled = BTreeSet::new();
        for (&id, covered) in dirs {
            // The lock is how the directory is found again, here and by undo, also if it is in the stash.
            self.planner.lock_intention(id, Role::Traversed, covered.place.as_place())?;
            let dir = unless(Errno::ACCESS, self.planner.tree.directory(id))?.flatten();
            dir.map_or(Ok(()), |dir| self.directory(&dir, covered, &mut settled))?;
        }
        let mut unfound = BTreeMap::new();
        for (&dir, covered) in &self.cover.dirs {
            for (name, entry) in &covered.entries {
                if settled.contains(&(entry.id, entry.bytes.is_some())) || !self.may_have_changed(entry.id)? {
                    continue;
                }
                // The power cut may have lost the name or its directory, and kept a later change to the object.
                match unless(Errno::ACCESS, self.planner.tree.locate(entry.id))?.flatten() {
                    Some(obj) => self.object(&obj, entry, true)?,
                    None => _ = unfound.insert((entry.id, entry.bytes.is_some()), (Place { dir, name }, entry)),
                }
            }
        }
        // Of a file's names, one that has its bytes comes first.
        self.keep_unfound(&Vec::from_iter(unfound.into_values().rev()))
    }

    /// Adds to `settled` each covered object that it has compared, and whether with its bytes: a cover may have those
    /// under only one of a file's names.
    fn directory(&self, dir: &Obj, covered: &Dir, settled: &mut BTreeSet<(Id, bool)>) -> Result<()> {
        let tree = &self.planner.tree;
        for (name, entry) in &covered.entries {
            settled.extend(self.older_name(dir, name, entry)?.then_some((entry.id, entry.bytes.is_some())));
        }
        let names = unless(Errno::ACCESS, tree.with_permissions_lifted(&[dir], || Ok(dir.names()?)))?;
        for name in names.iter().flatten().filter(|name| self.cover.takes_for_new(dir.slot(name))) {
            self.lookup(dir, name)?.map_or(Ok(()), |live| self.newcomer(&live, false))?;
        }
        Ok(())
    }

    /// `None` also in a directory that has passed to another user.
    fn lookup(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        unless(Errno::ACCESS, self.planner.tree.lookup_own(dir, name)).map(Option::flatten)
    }

    /// Whether another transaction holds `key`, so that this one cannot have changed it.
    fn is_anothers(&self, key: Key) -> Result<bool> {
        let owner = self.planner.plan.owner(&key.encode())?.filter(|owner| owner.xid != self.planner.plan.xid());
        Ok(owner.is_some_and(|owner| owner.standing == Standing::Open || owner.is_unforced() || owner.has_changed_it()))
    }

    fn is_own(&self, key: Key) -> Result<bool> {
        Ok(self.planner.tree.log.own_change(key)?.is_some())
    }

    /// Whether `id` is an older object that this transaction may have changed.
    fn may_have_changed(&self, id: Id) -> Result<bool> {
        Ok(!self.is_anothers(Key::Object(id))? && !self.planner.tree.log.has_made(id)?)
    }

    /// Returns false if the object of the `entry` is neither at the name nor in the stash.
    fn older_name(&self, dir: &Obj, name: &[u8], entry: &Entry) -> Result<bool> {
        let (place, xid, stash) = (dir.slot(name), self.planner.plan.xid(), &self.planner.tree.files.stash);
        if self.is_anothers(Key::Slot(place))? {
            return Ok(true);
        }
        let live = self.lookup(dir, name)?;
        let in_place = live.clone().filter(|live| live.id() == entry.id);
        let is_unexplained = in_place.is_none() && !self.is_own(Key::Slot(place))?;
        // On btrfs a power cut can leave a file both in its place and in the stash.
        let mut stashed = stash.fetch(xid, entry.id, Bin::find)?;
        // It can also lose an earlier link in the stash, whatever links the file had when it was covered.
        if stashed.is_none() && is_unexplained {
            stashed = stash.fetch(xid, entry.id, Bin::search)?;
        }
        let stashed = stashed.map(|(_, old)| dir.entry(name, old.node, old.stat));
        if let Some(old) = &stashed {
            self.planner.lock_intention(entry.id, Role::Moved, place)?;
            if is_unexplained {
                self.log_slot(place, Some(old.id()))?;
            }
        }
        let found = in_place.as_ref().or(stashed.as_ref());
        found.map_or(Ok(()), |obj| self.object(obj, entry, in_place.is_some()))?;
        if let Some(live) = live.filter(|_| in_place.is_none())
            && self.is_own(Key::Slot(place))?
        {
            self.newcomer(&live, true)?;
        }
        Ok(found.is_some())
    }

    fn log_slot(&self, place: Place, occupant: Option<Id>) -> Result<()> {
        let image = SlotImage { occupant, moves_to: None, receives: None };
        self.planner.plan.save_step(&Key::Slot(place).encode(), image.encode())
    }

    /// Deals with an object that the cover does not have at its name. `replaces` says that it had another there.
    fn newcomer(&self, live: &Obj, replaces: bool) -> Result<()> {
        let (planner, place) = (&self.planner, live.trail.place());
        let is_made = planner.tree.log.has_made(live.id())?;
        if !(is_made || self.cover.may_have_borne(live.stat.born)) || self.is_anothers(Key::Slot(place))? {
            return Ok(());
        }
        if !self.is_own(Key::Slot(place))? {
            let stays = !is_made && !replaces && self.cover.is_late(live.stat.ctime);
            if stays && self.rescue(live, "unrestored", b"this name was free")? {
                return Ok(());
            }
            self.log_slot(place, None)?;
        }
        // Under a command, undo leaves a stranger at a name that was free, unless that name is announced.
        if is_made || planner.plan.owner(&planner.announcement(place))?.is_some() {
            return Ok(());
        }
        planner.plan.annotate(&planner.announcement(place), Id::announced(None).encode())
    }

    /// Logs what undo lacks to give `obj` the attributes and the bytes of its `entry`.
    fn object(&self, obj: &Obj, entry: &Entry, is_in_place: bool) -> Result<()> {
        let (planner, id) = (&self.planner, obj.id());
        if !self.may_have_changed(id)? {
            return Ok(());
        }
        let old = entry.attributes();
        let [present, wanted] = [Attributes::new(&obj.stat, Xattrs::new()), old.clone()].map(|it| self.undone(id, it));
        let (present, wanted) = (present?, wanted?);
        let blocks = entry.bytes.as_ref().map_or(Ok(Vec::new()), |bytes| self.lost_blocks(obj, bytes))?;
        let is_written = entry.bytes.is_some() && (present.size != wanted.size || !blocks.is_empty());
        let is_dated = entry.bytes.is_some() || !matches!(obj.stat.kind, FileType::File | FileType::Dir);
        let differences = [
            (Extent::Mode, present.mode != wanted.mode),
            (Extent::User, present.uid != wanted.uid),
            (Extent::Group, present.gid != wanted.gid),
            (Extent::Time, is_dated && present.mtime != wanted.mtime),
            (Extent::Content, is_written),
        ];
        if differences.iter().all(|(_, differs)| !differs) {
            return Ok(());
        } else if is_in_place && self.cover.is_late(obj.stat.ctime) {
            let is_kept = match entry.bytes.as_ref().filter(|_| is_written) {
                Some(bytes) => self.rescue(obj, "old-content", bytes)?,
                None => true,
            };
            let has_only_a_new_mtime = is_written && differences[..3].iter().all(|(_, differs)| !differs);
            if is_kept && (has_only_a_new_mtime || self.rescue(obj, "old-metadata", old.to_string().as_bytes())?) {
                return Ok(());
            }
        }
        self.suspect(id, obj.trail.place(), is_written)?;
        let as_it_was = Obj { stat: Stat { mode: old.mode, ..obj.stat }, ..obj.clone() };
        for (extent, _) in differences.into_iter().filter(|(_, differs)| *differs) {
            let first = planner.tree.log.own_image(Key::Object(id))?;
            let first = first.as_deref().map(ObjectImage::decode).transpose()?.map(|first| first.state);
            planner.save_attributes(&as_it_was, first, &[extent], || Ok(old.clone()))?;
        }
        self.log_blocks(id, blocks)
    }

    /// Logs that only the cover shows the transaction to have changed object `id`.
    fn suspect(&self, id: Id, place: Place, is_written: bool) -> Result<()> {
        let (planner, xid) = (&self.planner, self.planner.plan.xid());
        planner.plan.lock(&Key::HasSuspects(xid).encode())?;
        planner.lock_intention(id, Role::Suspect, place)?;
        if is_written {
            planner.lock_intention(id, Role::Written, place)?;
        }
        if is_written && planner.tree.log.has_command()? {
            planner.lock_intention(id, Role::Exposed, place)?;
            planner.plan.annotate(&Key::WatchedName(xid, place).encode(), id.encode())?;
            planner.lock_intention(id, Role::Watched, place)?;
        }
        Ok(())
    }

    fn log_blocks<'b>(&self, id: Id, blocks: impl IntoIterator<Item = (u64, &'b [u8])>) -> Result<()> {
        blocks.into_iter().try_for_each(|(offset, bytes)| {
            self.planner.plan.save(&Key::Block(id, offset).encode(), || Ok(BlockImage(Some(bytes)).encode()))
        })
    }

    /// Keeps what the cover has of objects that another program has moved or removed. Nothing shows whether the
    /// transaction had changed them, and if it had, that is the only copy of their older state.
    fn keep_unfound(&self, unfound: &[(Place, &Entry)]) -> Result<()> {
        let attributes = Vec::from_iter(unfound.iter().map(|(_, entry)| entry.attributes().to_string()));
        let parts = unfound.iter().zip(&attributes).flat_map(|(&(place, entry), attributes)| {
            let content = entry.bytes.as_deref().map(|bytes| ("old-content", bytes));
            let parts = content.into_iter().chain([("old-metadata", attributes.as_bytes())]);
            parts.map(move |(ending, text)| ((entry.id, place), ending, text))
        });
        if unfound.is_empty() || self.rescue_all(parts)? {
            return Ok(());
        }
        // Undo rescues the images of what it cannot find.
        for &(place, entry) in unfound {
            self.suspect(entry.id, place, entry.bytes.is_some())?;
            if !self.is_own(Key::Object(entry.id))? {
                let extents = [Extent::Mode, Extent::User, Extent::Group, Extent::Content];
                let extents = &extents[..3 + usize::from(entry.bytes.is_some())];
                let touched = Touched::by(extents, &Stat { mode: entry.mode, ..self.planner.tree.root()?.stat });
                let image = ObjectImage { place, state: State::Was(entry.attributes(), Some(touched)) };
                self.planner.plan.save_step(&Key::Object(entry.id).encode(), image.encode())?;
            }
            self.log_blocks(entry.id, blocks_of(entry.bytes.as_deref().unwrap_or_default()))?;
        }
        Ok(())
    }

    /// What undo would make of these `attributes` of object `id`, by the images that it has.
    fn undone(&self, id: Id, attributes: Attributes) -> Result<Attributes> {
        let log = &self.planner.tree.log;
        let Some(image) = log.own_image(Key::Object(id))? else { return Ok(attributes) };
        match ObjectImage::decode(&image)?.state {
            State::Was(was, touched) => log.undone(self.planner.plan.xid(), id, &was, touched, attributes),
            State::Made { .. } => Ok(attributes),
        }
    }

    /// The blocks of `old` that `file` no longer has, and of which there is no image.
    fn lost_blocks<'b>(&self, file: &Obj, old: &'b [u8]) -> Result<Vec<(u64, &'b [u8])>> {
        let (mut live, mut lost) = (vec![0; old.len()], Vec::new());
        // Lifting the mode of a file that cannot be read makes its ctime late. Unless that is late already, all its
        // blocks count as lost instead.
        let lifted = if self.cover.is_late(file.stat.ctime) { &[file][..] } else { &[] };
        let open =
            unless(Errno::ACCESS, self.planner.tree.with_permissions_lifted(lifted, || Ok(file.node.open(false)?)))?;
        let len = open.map_or(Ok(0), |open| open.read_at(&mut live, 0))?;
        for (offset, bytes) in blocks_of(old) {
            let differs = live[..len].get(offset as usize..offset as usize + bytes.len()) != Some(bytes);
            if differs && !self.is_own(Key::Block(file.id(), offset))? {
                lost.push((offset, bytes));
            }
        }
        Ok(lost)
    }

    fn rescue(&self, obj: &Obj, ending: &str, text: &[u8]) -> Result<bool> {
        self.rescue_all([((obj.id(), obj.trail.place()), ending, text)])
    }

    /// Rescues what the cover knows of objects that stay as they are. Returns false if the disk is full. The change is
    /// then left to undo, which can wait for space.
    fn rescue_all<'p>(&self, parts: impl IntoIterator<Item = ((Id, Place<'p>), &'p str, &'p [u8])>) -> Result<bool> {
        const WHY: &str = "the older state of something that has changed or gone around a power cut, and is left so";
        if self.is_disk_full.get() {
            return Ok(false);
        }
        let (tree, mut dirty) = (&self.planner.tree, Dirty::default());
        let written = parts.into_iter().try_for_each(|(of, ending, text)| {
            if dirty.is_crowded(&*tree.files.disk) {
                tree.files.sync(dirty.take_written())?;
            }
            Restorer { tree }.rescue_left(of, ending, text, WHY, &mut dirty)
        });
        match written.and_then(|()| tree.files.sync(dirty)) {
            Err(error) if tree.files.is_out_of_space(&error) => self.is_disk_full.set(true),
            rescued => rescued?,
        }
        Ok(!self.is_disk_full.get())
    }
}

/// The blocks of a whole file, each with its offset.
fn blocks_of(bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    (0..).step_by(BLOCK as usize).zip(bytes.chunks(BLOCK as usize))
}
