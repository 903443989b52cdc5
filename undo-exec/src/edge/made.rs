//! Which objects outside the root the command has made itself.
//!
//! If one of those comes into the root, a rollback may delete it. Anything else there has a past, and is kept. So a
//! doubt is decided against the command.
//!
//! The kernel makes most calls out there, and the supervisor never sees their results. So a new object is first known
//! by the name that the command has filled, and by its identity from the next call that could change that name.

use foldhash::HashSet;
use undo_fs::Timestamp;

use crate::resolve::Entry;
use crate::stat::Stat;

type Device = (u32, u32);

#[derive(Default)]
pub(crate) struct Made {
    /// With the inode numbers of their directories.
    names: HashSet<(Device, u64, Vec<u8>)>,
    objects: HashSet<(Device, u64, Timestamp)>,
}

fn name_of(entry: &Entry) -> (Device, u64, Vec<u8>) {
    (entry.dir.stat.device, entry.dir.stat.ino, entry.name.clone())
}

fn identity(object: &Stat) -> (Device, u64, Timestamp) {
    (object.device, object.ino, object.born)
}

impl Made {
    /// The name is free, and the command is about to make something there.
    pub(crate) fn expect(&mut self, entry: &Entry) {
        self.names.insert(name_of(entry));
    }

    /// Call it before a name is moved, replaced or linked. Returns whether the command has made what it holds.
    pub(crate) fn settle(&mut self, entry: &Entry, occupant: Option<&Stat>) -> bool {
        if self.names.remove(&name_of(entry)) {
            self.objects.extend(occupant.map(identity));
        }
        occupant.is_some_and(|occupant| self.includes(occupant))
    }

    pub(crate) fn includes(&self, object: &Stat) -> bool {
        self.objects.contains(&identity(object))
    }

    /// The object is about to lose its last name.
    pub(crate) fn forget(&mut self, object: &Stat) {
        self.objects.remove(&identity(object));
    }
}
