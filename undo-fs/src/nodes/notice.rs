//! Telling observers what a commit has changed.
//!
//! The changes are read from the transaction's log just before it commits. They are announced just after, by the
//! committing thread and with no lock held. The transaction's purge waits for that, so all that it has removed can
//! still be found. With no observer, none of this costs anything.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Weak};

use foldhash::HashSet;
use parking_lot::{Condvar, Mutex};
use undo_txn::{ChangeCursor, Xid};

use crate::format::key::{Id, Key, Role, decode_key};
use crate::{Reader, Result};

/// A commit with more changes than this is announced as [`Notice::Everything`].
const MAX_NOTICES: usize = 1 << 15;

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

/// Keeps a cache of what [`super::Nodes`] has read.
pub trait Observer: Send + Sync {
    /// Called after a change has become visible, and before the call that made it returns. Several threads may call it
    /// at once. It may read from the store, but must not change it or wait for it to drain.
    fn changed(&self, notices: &[Notice]);
}

/// An observer, and the name of the prepared transaction whose changes it sees.
type Entry = (Weak<dyn Observer>, Option<Arc<str>>);

#[derive(Debug, Default)]
pub(crate) struct Observers {
    all: Mutex<Vec<Entry>>,
    /// The transactions whose commits are under way, or are being announced.
    announcing: Mutex<Vec<Xid>>,
    announced: Condvar,
    /// The aborted transactions whose undo has left something unlike its before-image.
    unrestored: Mutex<HashSet<Xid>>,
}

impl Observers {
    pub(super) fn add(&self, observer: Weak<dyn Observer>, gid: Option<Arc<str>>) {
        let mut all = self.all.lock();
        all.retain(|(observer, _)| observer.strong_count() > 0);
        all.push((observer, gid));
    }

    fn tell(&self, notices: &[Notice], is_meant: impl Fn(Option<&str>) -> bool) {
        let meant: Vec<_> = self.all.lock().iter().filter(|(_, gid)| is_meant(gid.as_deref())).cloned().collect();
        meant.iter().filter_map(|(observer, _)| observer.upgrade()).for_each(|observer| observer.changed(notices));
    }

    pub(crate) fn await_announcement(&self, xid: Xid) {
        self.announced.wait_while(&mut self.announcing.lock(), |announcing| announcing.contains(&xid));
    }

    /// Call it when undo leaves a key as it is. The committed state then changes with no commit.
    pub(crate) fn note_unrestored(&self, xid: Xid) {
        self.unrestored.lock().insert(xid);
    }

    pub(crate) fn announce_revert(&self, xid: Xid) {
        if self.unrestored.lock().remove(&xid) {
            self.tell(&[Notice::Everything], |_| true);
        }
    }

    pub(crate) fn announce_rollback(&self, gid: &str) {
        self.tell(&[Notice::Everything], |sees| sees == Some(gid));
    }
}

/// What is to be announced if a transaction commits. Its purge waits until this is dropped.
pub(crate) struct Announcement {
    observers: Arc<Observers>,
    xid: Xid,
    /// `None` if there was no observer.
    notices: Option<Vec<Notice>>,
}

impl Announcement {
    /// `reader` is that of transaction `xid`.
    pub(crate) fn of(reader: Reader, xid: Xid) -> Announcement {
        let observers = reader.files().observers.clone();
        let is_observed = observers.all.lock().iter().any(|(observer, _)| observer.strong_count() > 0);
        let notices = is_observed.then(|| {
            observers.announcing.lock().push(xid);
            notices_of(reader).unwrap_or_else(|error| {
                tracing::debug!(%error, "a commit's changes cannot be listed, so everything counts as changed");
                vec![Notice::Everything]
            })
        });
        Announcement { observers, xid, notices }
    }

    /// An observer that has come during the commit may have read the state before it.
    pub(crate) fn make(self) {
        self.observers.tell(self.notices.as_deref().unwrap_or(&[Notice::Everything]), |_| true);
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        if self.notices.is_some() {
            let mut announcing = self.observers.announcing.lock();
            announcing.iter().position(|&xid| xid == self.xid).map(|index| announcing.swap_remove(index));
            self.observers.announced.notify_all();
        }
    }
}

fn notices_of(reader: Reader) -> Result<Vec<Notice>> {
    let root = reader.files().home.root.stat.ino;
    let ino = |id: Id| if id == Id::ROOT { root } else { id.inode() };
    let (mut notices, mut records) = (Vec::new(), ChangeCursor::default());
    while !records.is_finished() {
        if notices.len() > MAX_NOTICES {
            return Ok(vec![Notice::Everything]);
        }
        reader.look(|tree| {
            tree.view.next_keys(&mut records, |key, image| {
                // A change to a file's contents always logs the file's own key too.
                notices.extend(match (decode_key(key)?, image) {
                    (Key::Slot(place), Some(_)) => {
                        Some(Notice::Name(ino(place.dir), OsString::from_vec(place.name.into())))
                    }
                    (Key::Object(id), Some(_)) => Some(Notice::Object(ino(id))),
                    (Key::Intention { id, role: Role::Moved, .. }, _) => Some(Notice::Links(ino(id))),
                    _ => None,
                });
                Ok(())
            })
        })?;
    }
    Ok(notices)
}
