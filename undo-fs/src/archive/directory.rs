//! The archive's directory: listing, reading and deleting entries, and the files that its user keeps beside them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use undo_txn::{Engine, View};

use super::delete::delete_entry;
use super::file_away::MANIFEST;
use super::framing::{self, Reader, Writer};
use super::observe::PAPERS;
use super::{Inspector, Manifest, Summary, tag};
use crate::disk::{Disk, Space};
use crate::error::unless;
use crate::files::Files;
use crate::format::key::{self, Id};
use crate::home::Home;
use crate::namespace::object::Obj;
use crate::read::Viewpoint;
use crate::write::dirty::Dirty;
use crate::{Error, RenameFlag, Result};

/// The highest number that a deleted entry had, so that no number is used twice.
const LAST_NUMBER: &[u8] = b"last-number";
/// What an entry's name ends in while it is being deleted.
const DOOMED: &str = ".deleted";
const CACHE: &str = ".cache";
/// On a full disk, entries are deleted until this much is free. No one step of undo needs more.
const ELBOW_ROOM: u64 = 16 << 20;

#[derive(Debug)]
pub(crate) struct Directory {
    name: &'static [u8],
    dir: OnceLock<Obj>,
    last_number: Mutex<Option<u64>>,
    /// Whether the last listing has met an entry whose deletion was cut short.
    has_remains: AtomicBool,
    /// Held to delete entries, or to move things out of them.
    in_use: Mutex<()>,
}

fn number_in(name: &[u8]) -> Option<u64> {
    str::from_utf8(name).ok()?.parse().ok()
}

fn numbers_in(dir: &Obj) -> Result<Vec<u64>> {
    listing(dir).map(|(numbers, _)| numbers)
}

/// The entries' numbers in order, and the highest of those that are being deleted.
fn listing(dir: &Obj) -> Result<(Vec<u64>, Option<u64>)> {
    let (mut numbers, mut doomed) = (Vec::new(), None);
    dir.all_names(|name| {
        numbers.extend(number_in(name));
        doomed = doomed.max(name.strip_suffix(DOOMED.as_bytes()).and_then(number_in));
        Ok(true)
    })?;
    numbers.sort_unstable();
    Ok((numbers, doomed))
}

impl Directory {
    pub(crate) fn open(home: &Home, disk: &dyn Disk) -> Result<Directory> {
        // Root and the owner of a tree can take turns with one store, and neither may act on the other's entries.
        let name = crate::home::history_of(disk.uid()).as_bytes();
        let (dir, last_number, has_remains, in_use) = Default::default();
        let directory = Directory { name, dir, last_number, has_remains, in_use };
        if let Some(dir) = home.dir.lookup(name)?.filter(|dir| dir.is_dir() && dir.stat.uid == disk.uid()) {
            directory.adopt(dir);
        }
        Ok(directory)
    }

    fn adopt(&self, dir: Obj) -> &Obj {
        self.dir.get_or_init(|| Obj::top(dir.node, dir.stat, Id::of(&dir.stat), self.name))
    }

    pub(crate) fn existing(&self) -> Option<&Obj> {
        self.dir.get()
    }

    pub(super) fn made(&self, files: &Files, dirty: &mut Dirty) -> Result<Obj> {
        files.touch(dirty, [&files.home.dir]);
        if let Some(dir) = self.existing() {
            return Ok(dir.clone());
        }
        match files.home.dir.own_dir(self.name)? {
            dir if dir.stat.uid == files.disk.uid() => Ok(self.adopt(dir).clone()),
            dir => Err(Error::Refused(format!("{:?} belongs to user {}", dir.trail.path(), dir.stat.uid))),
        }
    }

    pub(super) fn next_number(&self, view: &View<Files>) -> Result<u64> {
        let mut last = self.last_number.lock();
        let highest = || -> Result<u64> {
            let assigned = tag::highest_number(view, key::ALL_NUMBERS)?.map(|(number, _)| number);
            let Some(dir) = self.existing() else { return Ok(assigned.unwrap_or(0)) };
            let (mut numbers, doomed) = listing(dir)?;
            Ok(assigned.max(numbers.pop()).max(doomed).max(framing::read(dir, LAST_NUMBER)?).unwrap_or(0))
        };
        let number = last.map_or_else(highest, Ok)?.saturating_add(1);
        Ok(*last.insert(number))
    }

    /// Deletes the oldest entries, for a caller that has met a full disk. Returns whether there were any.
    pub(crate) fn give_way(&self, files: &Files) -> bool {
        let (Some(dir), Some(_alone)) = (self.existing(), self.in_use.try_lock()) else { return false };
        let delete = || -> Result<bool> {
            let numbers = numbers_in(dir)?;
            for &oldest in &numbers {
                tracing::warn!("the disk is full, so entry @{oldest} is dropped from history");
                delete(files, dir, &[oldest])?;
                if files.disk.space()?.is_none_or(|space| space.free >= ELBOW_ROOM) {
                    break;
                }
            }
            Ok(!numbers.is_empty())
        };
        delete().unwrap_or_else(|error| {
            tracing::error!(%error, "history cannot free its space");
            false
        })
    }
}

fn open_manifest(archive: &Obj, name: &[u8]) -> Result<Option<Reader>> {
    let mut dir = Some(archive.clone());
    for name in [name, PAPERS.as_bytes()] {
        dir = dir.map_or(Ok(None), |dir| dir.lookup(name))?.filter(Obj::is_dir);
    }
    dir.map_or(Ok(None), |papers| Reader::open(&papers, MANIFEST))
}

/// What cannot be deleted is rescued, so that it holds up no other entry.
fn delete_named(files: &Files, dir: &Obj, name: &[u8]) -> Result<()> {
    let summary = open_manifest(dir, name)?.map_or(Ok(None), |mut reader| reader.value::<Summary>())?;
    match delete_entry(files, dir, name, summary.map(|summary| summary.time)) {
        Err(error) if crate::undo::is_undeletable(&error) => dir.lookup(name)?.map_or(Ok(()), |remains| {
            files.rescue_from_history(dir, &remains, &format!("what cannot be deleted ({error})"))
        }),
        deleted => deleted,
    }
}

/// Each entry goes in one step, by a rename. What it holds is deleted afterwards, also if a crash comes between.
fn delete(files: &Files, dir: &Obj, numbers: &[u64]) -> Result<()> {
    let newest = numbers_in(dir)?.pop().filter(|newest| numbers.contains(newest));
    let remember = || match newest {
        Some(newest) if framing::read(dir, LAST_NUMBER)? < Some(newest) => {
            Writer::new().value(&newest)?.replace(files, dir, LAST_NUMBER)
        }
        _ => Ok(()),
    };
    // On a full disk that comes last. A crash can then let the number be used again, which no cache may outlive.
    if unless(Errno::NOSPC, unless(Errno::DQUOT, remember()))?.flatten().is_none() {
        dir.names()?
            .iter()
            .filter(|name| name.ends_with(CACHE.as_bytes()))
            .try_for_each(|name| dir.node.unlink(name))?;
    }
    for number in numbers {
        let (name, doomed) = (number.to_string(), format!("{number}{DOOMED}"));
        match dir.node.rename(name.as_bytes(), &*dir.node, doomed.as_bytes(), RenameFlag::NoReplace) {
            // A full directory has no room for the new name. Without its manifest the entry is refused.
            Err(error) if error.kind() == std::io::ErrorKind::StorageFull => delete_named(files, dir, name.as_bytes())?,
            renamed => _ = unless(Errno::NOENT, renamed)?,
        }
    }
    files.sync_now([dir])?;
    for name in dir.names()?.iter().filter(|name| name.ends_with(DOOMED.as_bytes())) {
        delete_named(files, dir, name)
            .map_err(|error| error.at(dir.trail.path().join(crate::namespace::object::path_of(name))))?;
    }
    // Freed blocks can be used again only once their freeing is durable.
    files.sync_now([dir])?;
    unless(Errno::NOSPC, unless(Errno::DQUOT, remember())).map(drop)
}

/// A store's archive, from [`crate::Store::archive`]. An entry appears when its transaction is purged, so
/// [`drain`](crate::Store::drain) first to see them all.
#[derive(Clone, Copy, Debug)]
pub struct Archive<'a>(pub(crate) &'a Engine<Files>);

/// While it is held, no other caller deletes an entry or moves anything out of one.
#[derive(Debug)]
pub struct ArchiveLock<'a> {
    archive: Archive<'a>,
    _guard: MutexGuard<'a, ()>,
}

impl<'a> Archive<'a> {
    fn files(self) -> &'a Files {
        self.0.resource()
    }

    /// The entries' numbers, oldest first.
    pub fn numbers(self) -> Result<Vec<u64>> {
        let archive = &self.files().archive;
        let (numbers, doomed) = archive.existing().map_or(Ok(Default::default()), listing)?;
        archive.has_remains.store(doomed.is_some(), Ordering::Relaxed);
        Ok(numbers)
    }

    /// Whether [`Archive::numbers`] has last met what a crash left of a deleted entry. Any [`ArchiveLock::delete`]
    /// frees that.
    pub fn has_remains(self) -> bool {
        self.files().archive.has_remains.load(Ordering::Relaxed)
    }

    fn open(self, number: u64) -> Result<Option<Reader>> {
        self.files().archive.existing().map_or(Ok(None), |dir| open_manifest(dir, number.to_string().as_bytes()))
    }

    /// `None` if the entry is missing or damaged.
    pub fn summary(self, number: u64) -> Result<Option<Summary>> {
        self.open(number)?.map_or(Ok(None), |mut reader| reader.value())
    }

    /// `None` if the entry is missing or damaged.
    pub fn manifest(self, number: u64) -> Result<Option<Manifest>> {
        let Some(mut reader) = self.open(number)? else { return Ok(None) };
        let Some(Summary { .. }) = reader.value()? else { return Ok(None) };
        Ok(reader.value::<Manifest>()?.filter(Manifest::is_sound))
    }

    /// Looks at the committed state and into entries, and takes no locks.
    pub fn inspector(self) -> Inspector<'a> {
        Inspector::of_reader(crate::Reader(Viewpoint::Committed(self.0)))
    }

    /// A file that [`ArchiveLock::write_file`] has written, unless it is missing or damaged.
    pub fn read_file(self, name: &str) -> Result<Option<Vec<u8>>> {
        self.files().archive.existing().map_or(Ok(None), |dir| framing::read(dir, format!("{name}.file").as_bytes()))
    }

    /// Likewise, for [`ArchiveLock::write_cache`].
    pub fn read_cache(self, name: &str) -> Result<Option<Vec<u8>>> {
        self.files().archive.existing().map_or(Ok(None), |dir| framing::read(dir, format!("{name}{CACHE}").as_bytes()))
    }

    /// The user whose rights the store has.
    pub fn user(self) -> u32 {
        self.files().disk.uid()
    }

    /// The time, by the clock that stamps entries.
    pub fn now(self) -> SystemTime {
        self.files().disk.now()
    }

    /// How full the filesystem is, if it says.
    pub fn space(self) -> Result<Option<Space>> {
        Ok(self.files().disk.space()?)
    }

    /// Waits for the lock.
    pub fn lock(self) -> ArchiveLock<'a> {
        ArchiveLock { archive: self, _guard: self.files().archive.in_use.lock() }
    }

    /// The lock, unless someone has it.
    pub fn try_lock(self) -> Option<ArchiveLock<'a>> {
        self.files().archive.in_use.try_lock().map(|guard| ArchiveLock { archive: self, _guard: guard })
    }
}

impl ArchiveLock<'_> {
    /// Deletes entries, and has freed their space when it returns. A transaction that has moved something out of one
    /// must be finished first.
    pub fn delete(&self, numbers: &[u64]) -> Result<()> {
        let files = self.archive.files();
        files.archive.existing().map_or(Ok(()), |dir| delete(files, dir, numbers))
    }

    /// Durably replaces a small file of the caller's own, beside the entries.
    pub fn write_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let (files, mut dirty) = (self.archive.files(), Dirty::default());
        let dir = files.archive.made(files, &mut dirty)?;
        undo_txn::ResourceManager::sync(files, dirty)?;
        Writer::new().value(bytes)?.replace(files, &dir, format!("{name}.file").as_bytes())
    }

    /// Like [`ArchiveLock::write_file`], for a file that may be lost at any time.
    pub fn write_cache(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let files = self.archive.files();
        let Some(dir) = files.archive.existing() else { return Ok(()) };
        Writer::new().value(bytes)?.write(files, dir, format!("{name}{CACHE}").as_bytes(), &mut Dirty::default())
    }
}
