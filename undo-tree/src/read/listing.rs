//! What paged listings keep between their pages.
//!
//! A large directory is read once, with no latch held, and the sorted names are kept for the next page. From before
//! that read, the store notes each name of the directory that it fills or empties, and those are looked up afresh.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use undo_disk::{Id, Obj, Place};

use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::read::continuations::Continuations;

/// So many names are worked on in one hold of the latch. A directory with no more is read afresh for each page.
pub const BURST: usize = 2048;

pub type Name = Box<[u8]>;

/// The names of one directory that the store has filled or emptied since a listing began.
#[derive(Debug, Default)]
pub struct Changes {
    pub names: BTreeSet<Name>,
    pub in_order: Vec<Name>,
}

#[derive(Debug)]
pub struct Snapshot {
    /// Sorted.
    pub names: Vec<Name>,
    pub changes: Arc<Mutex<Changes>>,
}

#[derive(Debug, Default)]
pub struct Listings {
    watched: Mutex<Vec<(Id, Weak<Mutex<Changes>>)>>,
    /// The snapshots for later pages, by directory and by the name that the next page starts after.
    pub kept: Continuations<(Id, Name), Snapshot>,
}

impl Files {
    /// Notes a name that is about to be filled or emptied.
    pub fn touch_slot(&self, dirty: &mut Dirty, dir: &Obj, name: &[u8]) {
        self.touch(dirty, [dir]);
        self.part::<Listings>().note_change(dir.slot(name));
    }
}

impl Listings {
    pub fn note_change(&self, place: Place) {
        let mut is_overgrown = false;
        for changes in
            self.watched.lock().iter().filter(|(dir, _)| *dir == place.dir).filter_map(|(_, it)| it.upgrade())
        {
            let mut changes = changes.lock();
            changes.names.insert(place.name.into());
            changes.in_order.push(place.name.into());
            is_overgrown |= changes.in_order.len().is_multiple_of(BURST);
        }
        if is_overgrown {
            self.prune();
        }
    }

    /// Drops the snapshots that are old, or that cost more to keep up than to read again.
    pub fn prune(&self) {
        self.kept.prune(|_, snapshot| snapshot.changes.lock().in_order.len() > snapshot.names.len());
    }

    pub fn watch(&self, dir: Id) -> Arc<Mutex<Changes>> {
        let (changes, mut watched) = (Arc::default(), self.watched.lock());
        watched.retain(|(_, changes)| changes.strong_count() > 0);
        watched.push((dir, Arc::downgrade(&changes)));
        changes
    }
}
