//! Telling observers what a commit has changed.
//!
//! The changes are read from the transaction's log just before it commits. They are announced just after, by the
//! committing thread and with no lock held. The transaction's purge waits for that, so all that it has removed can
//! still be found. With no observer, none of this costs anything.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use undo_disk::Id;
use undo_format::key::{Key, Role, decode_key};
use undo_tree::read::observers::{Notice, Observers};
use undo_txn::{ChangeCursor, Xid};

use crate::{Reader, Result};

/// A commit with more changes than this is announced as [`Notice::Everything`].
const MAX_NOTICES: usize = 1 << 15;

/// What is to be announced if a transaction commits. Its purge waits until this is dropped.
pub(crate) struct Announcement {
    observers: Arc<Observers>,
    xid: Xid,
    /// `None` if there was no observer.
    notices: Option<Vec<Notice>>,
}

impl Announcement {
    /// Lists the changes of transaction `xid`, if there is an observer. `reader` must be that transaction's.
    pub(crate) fn of(reader: Reader, xid: Xid) -> Announcement {
        let observers = reader.files().part::<Arc<Observers>>().clone();
        let notices = observers.begin_announcement(xid).then(|| {
            notices_of(reader).unwrap_or_else(|error| {
                tracing::debug!(%error, "a commit's changes cannot be listed, so everything counts as changed");
                vec![Notice::Everything]
            })
        });
        Announcement { observers, xid, notices }
    }

    /// Tells the observers of the commit. If no changes were listed, everything counts as changed: an observer that
    /// came during the commit may have read the earlier state.
    pub(crate) fn make(self) {
        self.observers.tell(self.notices.as_deref().unwrap_or(&[Notice::Everything]), |_| true);
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        if self.notices.is_some() {
            self.observers.end_announcement(self.xid);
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
