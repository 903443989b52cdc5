//! Saving what a call may displace, before the kernel makes it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use lru::LruCache;
use rustix::io::Errno;
use undo_disk::{Id, Identity, Obj, bytes_of};
use undo_entry::OldBytes;
use undo_entry::observation::PAPERS;
use undo_state::FileType;

use super::names::Name;
use super::open::{Awaited, Key, Open};
use super::strays::Stray;
use super::{Arrival, Change, Target, Unsaved};
use crate::image::{self, SMALL};
use crate::journal::{Note, Saved};
use crate::stretch::{Tracked, shelf_name};

type Result<T = (), E = Unsaved> = std::result::Result<T, E>;

/// The old bytes of a file up to this size go into the manifest.
const MAX_INLINE: u64 = 16 << 10;
/// More names than this are awaited only when calls keep failing.
const MAX_AWAITED: usize = 64;
/// The kernel may have yet to write the bytes of a file that is younger than this.
const WRITEBACK: Duration = Duration::from_secs(60);

pub(super) struct Saving<'a> {
    pub(super) open: &'a mut Open,
    pub(super) dirs: &'a mut LruCache<PathBuf, Obj>,
    pub(super) thread: u32,
}

/// What becomes of an object that loses its name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Removed,
    /// It lives on where its changes are not seen.
    MovedOut,
}

impl Saving<'_> {
    pub(super) fn before(&mut self, change: &Change) -> Result {
        match *change {
            Change::Make { ref at, is_built, appends } => {
                let name = self.name(at)?;
                self.expect(name, |it| {
                    (it.made_after, it.is_built, it.appends) = (Some(SystemTime::now()), is_built, appends)
                });
            }
            Change::Link { ref from, ref to, arrival } => {
                let (source, name) = (from.as_ref().map(|from| self.object(from)).transpose()?, self.name(to)?);
                source.inspect(|source| self.open.touch(Key::Object(source.id())));
                self.expect(name, |it| it.arrival = arrival);
            }
            Change::Rename { ref from, ref to, is_exchange, arrival } => {
                return self.rename([from, to], is_exchange, arrival);
            }
            Change::Remove(ref at) => {
                return self.name(at)?.occupant.map_or(Ok(()), |victim| self.lose(&victim, Fate::Removed));
            }
            Change::Write { ref file, is_built, appends } => {
                let file = self.object(file)?;
                self.open.save_bytes(&file, appends, None)?;
                self.open.note_opening(file.id(), appends);
                if is_built && self.tracked(file.id()).is_some_and(|it| !it.is_built && !it.is_made()) {
                    self.open.note(Note::Built(file.id()));
                }
            }
            Change::Alter { ref object, sets_mtime, shuts } => {
                if shuts && self.open.spool.disk.uid() != 0 {
                    self.open.seal_closed()?;
                }
                let object = self.object(object)?;
                self.alter(&object, sets_mtime)?;
            }
            Change::AlterRemoved { object, sets_mtime } => {
                let link = self.open.dir.lookup(&shelf_name(Id::new(object.ino, object.born), 0))?;
                self.alter(&link.ok_or(io::Error::from(Errno::NOENT))?, sets_mtime)?;
            }
        }
        Ok(())
    }

    fn alter(&mut self, object: &Obj, sets_mtime: bool) -> io::Result<()> {
        self.open.before_altering(object)?;
        self.open.attributed.insert(object.id());
        if sets_mtime {
            self.open.note(Note::Redating(object.id()));
        }
        Ok(())
    }

    fn tracked(&self, id: Id) -> Option<&Tracked> {
        self.open.stretch.objects.get(&id)
    }

    fn rename(&mut self, ends: [&Option<Target>; 2], is_exchange: bool, arrival: Option<Arrival>) -> Result {
        // What the stretch knows of an object that comes back may no longer hold.
        if arrival.is_some_and(|it| {
            self.tracked(Id::new(it.object.ino, it.object.born)).is_some_and(|it| !it.is_made() || it.is_sealed)
        }) {
            return Err(Unsaved::NeedsCut);
        }
        let [from, to] = ends.map(|end| end.as_ref().map(|end| self.name(end)).transpose());
        let (from, to) = (from?, to?);
        let occupant = |end: &Option<Name>| end.as_ref().and_then(|it| it.occupant.clone());
        let (moved, replaced) = (occupant(&from), occupant(&to));
        if moved.iter().chain(&replaced).any(Obj::is_dir) {
            self.dirs.clear();
        }
        let fate_of_replaced = if is_exchange { from.is_none().then_some(Fate::MovedOut) } else { Some(Fate::Removed) };
        let losses = [moved.zip(to.is_none().then_some(Fate::MovedOut)), replaced.zip(fate_of_replaced)];
        [from.filter(|_| is_exchange), to]
            .into_iter()
            .flatten()
            .for_each(|name| self.expect(name, |it| it.arrival = arrival));
        losses.into_iter().flatten().try_for_each(|(obj, fate)| self.lose(&obj, fate))
    }

    fn expect(&mut self, Name { dir, name, occupant }: Name, complete: impl FnOnce(&mut Awaited)) {
        let (thread, tick, was) = (self.thread, self.open.ticks, occupant.map(|it| it.id()));
        let (made_after, arrival, is_built, appends) = Default::default();
        let mut awaited = Awaited { thread, dir, name, was, tick, made_after, arrival, is_built, appends };
        complete(&mut awaited);
        self.open.awaited.drain(..self.open.awaited.len().saturating_sub(MAX_AWAITED));
        self.open.awaited.push(awaited);
    }

    /// The directory of `target`, with all that lead to it noted.
    fn dir(&mut self, target: &Target) -> Result<Obj> {
        let path = target.path.parent().unwrap_or(Path::new(""));
        let is_it = |dir: &Obj| target.dir == Some(Identity::of(&dir.stat));
        if let Some(dir) = self.dirs.get(path).filter(|dir| is_it(dir)) {
            return Ok(dir.clone());
        }
        let above =
            path.parent().zip(path.file_name()).and_then(|(above, name)| Some((self.dirs.get(above)?.clone(), name)));
        let near = above.map(|(above, name)| self.open.child(&above, bytes_of(name.as_ref()))).transpose()?.flatten();
        let dir = near.filter(is_it).map_or_else(|| self.open.walk(path), Ok)?;
        self.dirs.put(path.into(), dir.clone());
        Ok(dir)
    }

    fn object(&mut self, target: &Target) -> Result<Obj> {
        let Some(name) = target.path.file_name() else {
            let root = &self.open.spool.root;
            let root = Obj { stat: root.node.stat()?, ..root.clone() };
            return self.open.check_seal(&root).map(|()| root);
        };
        let dir = self.dir(target)?;
        let obj = self.open.child(&dir, bytes_of(name.as_ref()))?.ok_or(io::Error::from(Errno::NOENT))?;
        self.open.check_seal(&obj).map(|()| obj)
    }

    fn name(&mut self, target: &Target) -> Result<Name> {
        let (dir, name) = (self.dir(target)?, target.path.file_name().ok_or(io::Error::from(Errno::INVAL))?);
        self.open.unseal_name(dir, bytes_of(name.as_ref()))
    }

    /// Keeps `obj`, and all beneath it if it is moved out.
    fn lose(&mut self, obj: &Obj, fate: Fate) -> Result {
        if obj.is_dir() {
            self.dirs.clear();
        }
        self.open.keep(obj, fate)?;
        let mut way = Vec::new();
        if obj.is_dir() && fate == Fate::MovedOut {
            way.push((obj.clone(), obj.names()?));
        }
        while let Some((dir, names)) = way.last_mut() {
            let Some(name) = names.pop() else {
                way.pop();
                continue;
            };
            let Some(child) = self.open.unseal_name(dir.clone(), &name)?.occupant else { continue };
            self.open.keep(&child, fate)?;
            if child.is_dir() {
                way.pop_if(|(_, names)| names.is_empty());
                way.push((child.clone(), child.names()?));
            }
        }
        Ok(())
    }
}

impl Open {
    /// Keeps an older object that is about to lose a name. A directory is made anew from its facts.
    fn keep(&mut self, obj: &Obj, fate: Fate) -> Result {
        let Some(tracked) = self.stretch.objects.get(&obj.id()).filter(|it| !it.is_made() && !obj.is_dir()) else {
            return Ok(());
        };
        let (index, is_file) = (tracked.shelved, obj.stat.kind == FileType::File);
        if tracked.has_arrived && obj.stat.nlink == 1 && fate == Fate::Removed {
            return Err(Unsaved::NeedsCut);
        } else if index >= tracked.old_names {
            return Ok(());
        }
        let (appends, is_built) = (tracked.appends, tracked.is_built);
        let has_writer = if appends.is_some() { image::open(obj)?.map(|file| file.node.has_writer()) } else { None };
        let may_be_open = has_writer.transpose()?.is_some_and(|has| has != Some(false));
        let is_own = [0, obj.stat.uid].contains(&self.spool.disk.uid());
        // A link would follow what is written to a file that lives on, elsewhere or behind a descriptor. A copy would part
        // it from its other names, or from its owner.
        if (fate == Fate::MovedOut || may_be_open && is_own)
            && obj.stat.nlink == 1
            && (obj.stat.kind == FileType::Symlink || is_file && self.save_bytes(obj, false, None).is_ok())
        {
            return Ok(());
        }
        self.strays.extend(appends.filter(|_| may_be_open).map(|appends| Stray {
            file: obj.clone(),
            appends,
            is_built,
        }));
        self.syncer.touch(&mut self.unsynced, &self.dir);
        match self.dir.node.link(&shelf_name(obj.id(), index), &*obj.node) {
            Ok(()) => self.note(Note::Shelved(obj.id())),
            // Another user's file may be removed, and yet not linked.
            Err(_) if obj.stat.kind == FileType::Symlink => {}
            Err(_) if is_file => return Ok(self.save_bytes(obj, false, None)?),
            Err(error) => return Err(error.into()),
        }
        if is_file && obj.stat.mtime > (SystemTime::now() - WRITEBACK).into() {
            self.syncer.touch(&mut self.unsynced, obj);
        }
        Ok(())
    }

    pub(super) fn before_altering(&mut self, obj: &Obj) -> io::Result<()> {
        if self.stretch.objects.get(&obj.id()).is_some_and(|it| !it.is_made() && !it.is_altered) {
            self.note(Note::Altering(obj.id(), Box::new(image::facts(obj)?)));
        } else if self.only_written(obj.id()).is_some() {
            self.leave_out_others_attributes(obj.id(), &image::facts(obj)?);
        }
        self.touch(Key::Object(obj.id()));
        Ok(())
    }

    /// Saves an older file's bytes, unless they are saved. Of a large one that is only to be appended to, that is its
    /// length. `bytes` has those of a small one, if they have been read.
    pub(super) fn save_bytes(&mut self, obj: &Obj, appends: bool, bytes: Option<&[u8]>) -> io::Result<()> {
        let Some(tracked) = self.stretch.objects.get(&obj.id()) else { return Ok(()) };
        // After appends, the old version is the start of the file.
        let size = tracked.saved.as_ref().and(tracked.found.as_ref()).map_or(obj.stat.size, |found| found.size);
        if tracked.is_made() || tracked.saved.as_ref().is_some_and(|saved| saved.bytes.is_whole || appends) {
            return self.before_altering(obj);
        }
        let saved = if appends && size > SMALL {
            let bytes =
                OldBytes { is_whole: false, data: Vec::new(), digest: Some(image::digest(&[])), ..OldBytes::dense(0) };
            Saved { digest: None, bytes }
        } else {
            let file = image::open(obj)?.ok_or(Errno::ACCESS)?;
            let read = (size <= SMALL && bytes.is_none()).then(|| image::read(&file)).transpose()?;
            self.copy(&file, size, bytes.or(read.as_deref()))?
        };
        self.before_altering(obj)?;
        self.note(Note::Saved(obj.id(), Box::new(saved)));
        Ok(())
    }

    fn copy(&mut self, file: &Obj, size: u64, bytes: Option<&[u8]>) -> io::Result<Saved> {
        let digest = bytes.map(image::digest);
        let has_holes = || Ok::<_, io::Error>(size > 0 && file.node.next_hole(0)? < size);
        if let Some((digest, bytes)) = digest.zip(bytes).filter(|_| size <= MAX_INLINE)
            && !has_holes()?
        {
            let data = if size == 0 { Vec::new() } else { OldBytes::dense(size).data };
            self.note(Note::Bytes(digest, bytes.into()));
            return Ok(Saved {
                digest: Some(digest),
                bytes: OldBytes { data, digest: Some(digest), ..OldBytes::dense(0) },
            });
        }
        let (papers, name) = (self.papers()?, format!("bytes.{}", file.id()));
        let copy = papers.node.make_file(0o600)?;
        self.syncer.touch_written(&mut self.unsynced, &papers.entry(b"", copy.clone(), copy.stat()?));
        let bytes = image::copy(&*self.spool.disk, &file.node, size, bytes, &copy)?;
        papers.node.link(name.as_bytes(), &*copy)?;
        Ok(Saved { digest, bytes: OldBytes { path: format!("{PAPERS}/{name}"), ..bytes } })
    }

    /// The file that holds `bytes`, open for reading.
    pub(super) fn copy_of(&self, bytes: &OldBytes) -> io::Result<Obj> {
        let copy = self.dir.lookup_path(bytes.path.as_bytes())?.map_or(Ok(None), |copy| image::open(&copy))?;
        Ok(copy.ok_or(Errno::NOENT)?)
    }
}
