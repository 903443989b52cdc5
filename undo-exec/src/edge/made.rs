//! Which objects outside the root the command has made itself.
//!
//! If one of those comes into the root, a rollback may delete it. Anything else there has a past, and is kept. So a
//! doubt is decided against the command.
//!
//! The kernel makes most calls out there, and the supervisor never sees their results. So a new object is first known
//! by the name that the command has filled, and by its identity from the next call that could change that name.

use std::os::unix::ffi::OsStrExt;

use foldhash::{HashMap, HashSet};
use rustix::io::Result;
use undo_fs::Timestamp;

use crate::caller::Caller;
use crate::resolve::Entry;
use crate::stat::{Object, Stat};

type Device = (u32, u32);
/// A directory's device and inode number, and a name in that directory.
type Name = (Device, u64, Vec<u8>);
type Identity = (Device, u64, Timestamp);

#[derive(Default)]
pub(crate) struct Made {
    names: HashSet<Name>,
    objects: HashSet<Identity>,
    /// The last names of objects whose removal was let through. It may have failed, or may start again.
    removed: HashMap<Name, Identity>,
}

fn name_of(entry: &Entry) -> Name {
    (entry.dir.stat.device, entry.dir.stat.ino, entry.name.clone())
}

fn identity(object: &Stat) -> Identity {
    (object.device, object.ino, object.born)
}

impl Made {
    /// The name is free, and the command is about to make something there.
    pub(crate) fn expect(&mut self, entry: &Entry) {
        self.names.insert(name_of(entry));
    }

    /// Call it before a name is moved, replaced or linked. Returns whether the command has made what it holds.
    pub(crate) fn settle(&mut self, entry: &Entry, occupant: Option<&Stat>) -> bool {
        let has_stayed = self.removed.remove(&name_of(entry)).is_some_and(|it| Some(it) == occupant.map(identity));
        if self.names.remove(&name_of(entry)) || has_stayed {
            self.objects.extend(occupant.map(identity));
        }
        occupant.is_some_and(|occupant| self.includes(occupant))
    }

    pub(crate) fn includes(&self, object: &Stat) -> bool {
        self.objects.contains(&identity(object))
    }

    /// Whether the command has made `object`. With a `name`, whether that entry of `object` is free or the command's.
    pub(super) fn is_own_or_free(&self, caller: &Caller, object: &Object, name: Option<&[u8]>) -> Result<bool> {
        let has_filled = |dir: &Stat, name: &[u8], found: &Stat| {
            let name = (dir.device, dir.ino, name.into());
            self.names.contains(&name) || self.removed.get(&name) == Some(&identity(found))
        };
        Ok(match (name, &object.found_at) {
            (Some(name), _) => Stat::at(&object.fd, name)?
                .is_none_or(|found| self.includes(&found) || has_filled(&object.stat, name, &found)),
            _ if self.includes(&object.stat) => true,
            (None, Some(entry)) if !entry.is_dots() => has_filled(&entry.dir.stat, &entry.name, &object.stat),
            (None, _) => {
                let path = super::path_of(caller, object)?.unwrap_or_default();
                let Some((dir, name)) = path.parent().zip(path.file_name()) else { return Ok(false) };
                Stat::at(rustix::fs::CWD, dir)?.is_some_and(|dir| has_filled(&dir, name.as_bytes(), &object.stat))
            }
        })
    }

    /// The object is about to lose its last name.
    pub(crate) fn forget(&mut self, entry: &Entry, object: &Stat) {
        if self.objects.remove(&identity(object)) {
            self.removed.insert(name_of(entry), identity(object));
        }
    }
}
