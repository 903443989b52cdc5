//! Those who cache the committed state, and must hear when it changes.

use std::ffi::OsString;
use std::sync::{Arc, Weak};

use foldhash::HashSet;
use parking_lot::{Condvar, Mutex};
use undo_txn::Xid;

/// Something that may now read otherwise. Objects are given by their inode numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// What this name holds in this directory.
    Name(u64, OsString),
    /// This object's attributes, xattrs and contents.
    Object(u64),
    /// This object's count of links.
    Links(u64),
    /// Anything at all.
    Everything,
}

/// Keeps a cache of what a reader by identity has read.
pub trait Observer: Send + Sync {
    /// Called after a change has become visible, and before the call that made it returns. Several threads may call it
    /// at once. It may read from the store, but must not change it or wait for it to drain.
    fn changed(&self, notices: &[Notice]);
}

/// An observer, and the name of the prepared transaction whose changes it sees.
type Entry = (Weak<dyn Observer>, Option<Arc<str>>);

#[derive(Debug, Default)]
pub struct Observers {
    all: Mutex<Vec<Entry>>,
    /// The transactions whose commits are under way, or are being announced.
    announcing: Mutex<Vec<Xid>>,
    announced: Condvar,
    /// The aborted transactions whose undo has left something unlike its before-image.
    unrestored: Mutex<HashSet<Xid>>,
}

impl Observers {
    pub fn add(&self, observer: Weak<dyn Observer>, gid: Option<Arc<str>>) {
        let mut all = self.all.lock();
        all.retain(|(observer, _)| observer.strong_count() > 0);
        all.push((observer, gid));
    }

    pub fn tell(&self, notices: &[Notice], is_meant: impl Fn(Option<&str>) -> bool) {
        let meant: Vec<_> = self.all.lock().iter().filter(|(_, gid)| is_meant(gid.as_deref())).cloned().collect();
        meant.iter().filter_map(|(observer, _)| observer.upgrade()).for_each(|observer| observer.changed(notices));
    }

    /// Makes the purge of `xid` wait for [`Observers::end_announcement`]. If there is no observer, it does nothing and
    /// returns false.
    pub fn begin_announcement(&self, xid: Xid) -> bool {
        let is_observed = self.all.lock().iter().any(|(observer, _)| observer.strong_count() > 0);
        self.announcing.lock().extend(is_observed.then_some(xid));
        is_observed
    }

    pub fn end_announcement(&self, xid: Xid) {
        let mut announcing = self.announcing.lock();
        announcing.iter().position(|&other| other == xid).map(|index| announcing.swap_remove(index));
        self.announced.notify_all();
    }

    pub fn await_announcement(&self, xid: Xid) {
        self.announced.wait_while(&mut self.announcing.lock(), |announcing| announcing.contains(&xid));
    }

    /// Call it when undo leaves a key as it is. The committed state then changes with no commit.
    pub fn note_unrestored(&self, xid: Xid) {
        self.unrestored.lock().insert(xid);
    }

    pub fn announce_revert(&self, xid: Xid) {
        if self.unrestored.lock().remove(&xid) {
            self.tell(&[Notice::Everything], |_| true);
        }
    }

    pub fn announce_rollback(&self, gid: &str) {
        self.tell(&[Notice::Everything], |sees| sees == Some(gid));
    }
}
