//! The archive's directory: numbering, listing and deleting entries.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::io::Errno;
use undo_disk::{Disk, Id, Obj};
use undo_entry::framing::{self, Writer};
use undo_entry::manifest_file::Opened;
use undo_format::key;
use undo_home::Home;
use undo_tree::error::unless;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::files::Files;
use undo_txn::{View, Xid};

use super::capture::Captures;
use super::ctimes::Ctimes;
use super::delete::delete_entry;
use super::tag;
use crate::archive::hook::HasArchive;
use crate::{Error, RenameFlag, Result};

/// The highest number that a deleted entry had, so that no number is used twice.
const LAST_NUMBER: &[u8] = b"last-number";
/// What an entry's name ends in while it is being deleted.
const DOOMED: &str = ".deleted";
pub(super) const CACHE: &str = ".cache";

#[derive(Debug)]
pub(crate) struct Directory {
    name: &'static [u8],
    dir: OnceLock<Obj>,
    last_number: Mutex<Option<u64>>,
    /// Whether the last listing has met an entry whose deletion was cut short.
    pub(super) has_remains: AtomicBool,
    /// Whether an entry has given way on a full disk, and the log may still hold its bytes.
    pub(crate) has_given_way: AtomicBool,
    /// Held to delete entries, or to move things out of them.
    pub(super) in_use: Mutex<()>,
    /// Held to make entries of recorded stretches.
    pub(super) taking_in: Mutex<()>,
    /// See [`Directory::note_change`].
    pub(super) changes: AtomicU64,
    pub(super) ctimes: Ctimes,
    pub(super) captures: Captures,
    /// The transactions whose manifests are synced with their commits, and whether each keeps all the bytes it has logged.
    pub(super) made_early: Mutex<foldhash::HashMap<Xid, bool>>,
    /// A large commit's observations, from its sealing to its purge.
    pub(super) gathered: Mutex<Option<(Xid, undo_entry::gather::Gathered)>>,
}

fn number_in(name: &[u8]) -> Option<u64> {
    str::from_utf8(name).ok()?.parse().ok()
}

pub(super) fn numbers_in(dir: &Obj) -> Result<Vec<u64>> {
    listing(dir).map(|(numbers, _)| numbers)
}

/// The entries' numbers in order, and the highest of those that are being deleted.
pub(super) fn listing(dir: &Obj) -> Result<(Vec<u64>, Option<u64>)> {
    let (mut numbers, mut doomed) = (Vec::new(), None);
    dir.all_names::<Error>(|name| {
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
        let name = undo_home::history_of(disk.uid()).as_bytes();
        let (dir, last_number, has_remains, has_given_way, in_use, taking_in, changes, ctimes, captures, made_early) =
            Default::default();
        let directory = Directory {
            name,
            dir,
            last_number,
            has_remains,
            has_given_way,
            in_use,
            taking_in,
            changes,
            ctimes,
            captures,
            made_early,
            gathered: Mutex::default(),
        };
        directory.find(home, disk)?;
        Ok(directory)
    }

    /// Like [`Directory::existing`], but notices a directory that a recording has made since the store was opened.
    pub(super) fn find(&self, home: &Home, disk: &dyn Disk) -> Result<Option<&Obj>> {
        let found = if self.existing().is_none() { home.dir.lookup(self.name)? } else { None };
        Ok(found
            .filter(|dir| dir.is_dir() && dir.stat.uid == disk.uid())
            .map(|dir| self.adopt(dir))
            .or(self.existing()))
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

    /// Advances the archive's generation. Call it when an entry comes or goes, or a kept transaction ends.
    pub(super) fn note_change(&self) {
        self.changes.fetch_add(1, Ordering::Relaxed);
    }
}

/// Deletes the entry `name`. What cannot be deleted is rescued, so that it holds up no other entry.
fn delete_named(files: &Files, dir: &Obj, name: &[u8]) -> Result<()> {
    match delete_entry(files, dir, name, Opened::of_entry(dir, name)?.map(|opened| opened.summary.time)) {
        Err(error) if undo_tree::undo::is_undeletable(&error) => dir.lookup(name)?.map_or(Ok(()), |remains| {
            files.rescue_from_history(dir, &remains, &format!("what cannot be deleted ({error})"))
        }),
        deleted => deleted,
    }
}

/// Deletes entries. Each is first renamed, so it vanishes in one step. Its files are deleted afterwards, or after a
/// crash by the next call.
pub(super) fn delete(files: &Files, dir: &Obj, numbers: &[u64]) -> Result<()> {
    let newest = numbers_in(dir)?.pop().filter(|newest| numbers.contains(newest));
    let remember = || match newest {
        Some(newest) if framing::read(dir, LAST_NUMBER)? < Some(newest) => {
            Writer::new().value(&newest)?.replace(&files.syncer, dir, LAST_NUMBER)
        }
        _ => Ok(()),
    };
    // A full disk has no room for `LAST_NUMBER` until the entries are deleted, so the write is repeated at the end.
    unless(Errno::NOSPC, unless(Errno::DQUOT, remember()))?;
    // The caches hold the entries' labels, which must not outlive the entries.
    dir.names()?.iter().filter(|name| name.ends_with(CACHE.as_bytes())).try_for_each(|name| dir.node.unlink(name))?;
    files.archive().note_change();
    for number in numbers {
        let (name, doomed) = (number.to_string(), format!("{number}{DOOMED}"));
        match dir.node.rename(name.as_bytes(), &*dir.node, doomed.as_bytes(), RenameFlag::NoReplace) {
            // A full directory has no room for the new name, so the entry is deleted in place. If a crash cuts that
            // short, an entry that has lost its manifest is refused as damaged.
            Err(error) if error.kind() == std::io::ErrorKind::StorageFull => delete_named(files, dir, name.as_bytes())?,
            renamed => _ = unless(Errno::NOENT, renamed)?,
        }
    }
    files.sync_now([dir])?;
    for name in dir.names()?.iter().filter(|name| name.ends_with(DOOMED.as_bytes())) {
        delete_named(files, dir, name).map_err(|error| error.at(dir.trail.path().join(undo_disk::path_of(name))))?;
    }
    // Freed blocks can be used again only once their freeing is durable.
    files.sync_now([dir])?;
    unless(Errno::NOSPC, unless(Errno::DQUOT, remember())).map(drop)
}
