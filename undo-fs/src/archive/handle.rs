//! The archive as its user sees it: reading entries, deleting them, and keeping small files beside them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use parking_lot::MutexGuard;
use undo_disk::{Identity, Obj, Space};
use undo_entry::framing::{self, Writer};
use undo_entry::manifest_file::{InEntry, Opened};
use undo_entry::{Manifest, Summary};
use undo_table::Scratch;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::files::Files;
use undo_tree::read::Viewpoint;
use undo_txn::Engine;

use super::Inspector;
use super::directory::{CACHE, delete, listing};
use super::expiry::{self, Cause, Expiry, Pins};
use crate::Result;
use crate::archive::hook::HasArchive;

/// A store's archive, from [`crate::Store::archive`]. An entry appears when its transaction is purged, so
/// [`drain`](crate::Store::drain) first to see them all.
#[derive(Clone, Copy, Debug)]
pub struct Archive<'a>(pub(crate) &'a Engine<Files>);

/// The archive's lock. While it is held, no other caller deletes an entry or moves anything out of one.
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
        let archive = &self.files().archive();
        let (numbers, doomed) = archive.existing().map_or(Ok(Default::default()), listing)?;
        archive.has_remains.store(doomed.is_some(), Ordering::Relaxed);
        Ok(numbers)
    }

    /// Has each recording of the root end its present stretch, for [`Archive::take_in_recorded`].
    pub fn cut_recordings(self) -> Result<()> {
        super::recorded::cut(self.files())
    }

    /// Makes entries of the stretches that recordings have ended.
    pub fn take_in_recorded(self) -> Result<()> {
        super::recorded::take_in(self.0)
    }

    /// Whether the last call of [`Archive::numbers`] met an entry whose deletion a crash cut short. Any
    /// [`ArchiveLock::delete`] frees such remains.
    pub fn has_remains(self) -> bool {
        self.files().archive().has_remains.load(Ordering::Relaxed)
    }

    /// A number that changes whenever an entry comes or goes, or a kept transaction ends.
    pub fn generation(self) -> u64 {
        self.files().archive().changes.load(Ordering::Relaxed)
    }

    fn read<T>(self, read: impl FnOnce(&Obj) -> Result<Option<T>>) -> Result<Option<T>> {
        self.files().archive().existing().map_or(Ok(None), read)
    }

    /// An entry's summary. `None` if the entry is missing or damaged.
    pub fn summary(self, number: u64) -> Result<Option<Summary>> {
        Ok(self.read(|dir| Ok(Opened::of_entry(dir, number.to_string().as_bytes())?))?.map(|opened| opened.summary))
    }

    /// An entry's manifest. `None` if the entry is missing, or its head is damaged. The rest is read as it is needed,
    /// through `scratch`.
    pub fn manifest(self, scratch: &Scratch, number: u64) -> Result<Option<Manifest>> {
        self.read(|dir| {
            let source = InEntry { archive: dir.clone(), name: number.to_string().into_bytes() };
            let Some(opened) = Opened::of_entry(dir, &source.name)? else { return Ok(None) };
            Ok(opened.manifest(scratch, Arc::new(source))?)
        })
    }

    /// New room for tables, on the store's filesystem.
    pub fn scratch(self) -> Scratch {
        self.files().scratch()
    }

    /// The ctimes that the store has found and left on a large file.
    pub fn ctimes(self, file: Identity) -> Result<super::NotedCtimes> {
        self.files().archive().ctimes.get(self.files(), file)
    }

    /// The entries that never expire.
    pub fn pins(self) -> Result<Pins> {
        Ok(self.read(expiry::pins)?.unwrap_or_default())
    }

    /// The last entries that went before their age, oldest first.
    pub fn early_expiries(self) -> Result<Vec<Expiry>> {
        Ok(self.read(expiry::record)?.unwrap_or_default())
    }

    /// Looks at the committed state and into entries, and takes no locks.
    pub fn inspector(self) -> Inspector<'a> {
        Inspector::of_reader(crate::Reader::new(Viewpoint::Committed(self.0)))
    }

    /// A file that [`ArchiveLock::write_file`] has written, unless there is none. Damage is an error.
    pub fn read_file(self, name: &str) -> Result<Option<Vec<u8>>> {
        self.read(|dir| Ok(framing::read_intact(dir, format!("{name}.file").as_bytes())?))
    }

    /// A file that [`ArchiveLock::write_cache`] has written, unless it is missing or damaged.
    pub fn read_cache(self, name: &str) -> Result<Option<Vec<u8>>> {
        self.read(|dir| Ok(framing::read(dir, format!("{name}{CACHE}").as_bytes())?))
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
        ArchiveLock { archive: self, _guard: self.files().archive().in_use.lock() }
    }

    /// The lock, unless someone has it.
    pub fn try_lock(self) -> Option<ArchiveLock<'a>> {
        self.files().archive().in_use.try_lock().map(|guard| ArchiveLock { archive: self, _guard: guard })
    }
}

impl ArchiveLock<'_> {
    /// Deletes entries, and has freed their space when it returns. A transaction that has moved something out of one
    /// must be finished first.
    pub fn delete(&self, numbers: &[u64]) -> Result<()> {
        let files = self.archive.files();
        files.archive().existing().map_or(Ok(()), |dir| delete(files, dir, numbers))
    }

    /// Like [`ArchiveLock::delete`], for entries that go before their age. [`Archive::early_expiries`] then has them.
    pub fn expire_early(&self, entries: &[(u64, Cause)]) -> Result<()> {
        let files = self.archive.files();
        files.archive().existing().map_or(Ok(()), |dir| expiry::expire_early(files, dir, entries))
    }

    /// Durably replaces the pins.
    pub fn set_pins(&self, pins: &Pins) -> Result<()> {
        self.replace(expiry::PINS, pins)
    }

    /// Durably replaces a small file of the caller's own, beside the entries.
    pub fn write_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.replace(format!("{name}.file").as_bytes(), bytes)
    }

    fn replace(&self, name: &[u8], value: &(impl serde::Serialize + ?Sized)) -> Result<()> {
        let (files, mut dirty) = (self.archive.files(), Dirty::default());
        let dir = files.archive().made(files, &mut dirty)?;
        files.sync(dirty)?;
        Ok(Writer::new().value(value)?.replace(&files.syncer, &dir, name)?)
    }

    /// Like [`ArchiveLock::write_file`], for a file that may be lost at any time. Deleting an entry deletes it.
    pub fn write_cache(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let files = self.archive.files();
        let Some(dir) = files.archive().existing() else { return Ok(()) };
        Ok(Writer::new().value(bytes)?.write(
            &files.syncer,
            dir,
            format!("{name}{CACHE}").as_bytes(),
            &mut Dirty::default(),
        )?)
    }
}
