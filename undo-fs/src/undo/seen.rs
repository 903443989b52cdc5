//! The size and mtime that each file had after its transaction's last write, or its undo's.
//!
//! Any other size or mtime is another program's edit, however soon it comes. This is not logged, so a crash loses it.
//! A command writes its files itself, so its transaction has none.

use foldhash::HashMap;
use parking_lot::Mutex;
use undo_txn::Xid;

use crate::format::key::Id;
use crate::namespace::object::Obj;
use crate::namespace::tree::Tree;
use crate::sorted::Table;
use crate::{Error, Result, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
enum Version {
    Own(u64, Timestamp),
    /// The transaction has gone on writing after another program's edit.
    Mixed,
}

impl Version {
    fn of(file: &Obj) -> Result<Version> {
        Ok(file.node.stat().map(|stat| Version::Own(stat.size, stat.mtime))?)
    }
}

type Versions = Table<Id, Version>;

#[derive(Debug, Default)]
pub(crate) struct Seen(Mutex<HashMap<Xid, Versions>>);

impl Seen {
    /// Call it when the transaction is purged.
    pub(crate) fn forget(&self, xid: Xid) {
        self.0.lock().remove(&xid);
    }

    /// Runs `work` on the transaction's versions, if it has any. A failure must stop neither a write nor its undo, so
    /// it costs only the versions.
    fn with<T>(&self, xid: Xid, work: impl FnOnce(&mut Versions) -> Result<Option<T>>) -> Option<T> {
        let mut all = self.0.lock();
        work(all.get_mut(&xid)?).unwrap_or_else(|error: Error| {
            tracing::warn!(%xid, %error, "another program's edit is now recognised only by its time");
            all.remove(&xid);
            None
        })
    }
}

impl Tree<'_> {
    /// Runs `write`, with which the view's transaction writes or dates `file`. A new file is noted with an empty one.
    pub(crate) fn watch_write<T>(&self, file: &Obj, write: impl FnOnce() -> T) -> Result<T> {
        let (seen, xid) = (&self.files.seen, self.view.xid());
        if !seen.0.lock().contains_key(&xid) && !self.log.has_command()? {
            let mut all = seen.0.lock();
            all.retain(|&other, _| self.view.transaction(other).is_some());
            all.insert(xid, Table::new(&self.files.scratch()));
        }
        let was =
            seen.with(xid, |versions| versions.get(&file.id())?.map(|was| Ok((was, Version::of(file)?))).transpose());
        let written = write();
        seen.with(xid, |versions| {
            let is_mixed = was.is_some_and(|(seen, found)| seen != found);
            versions.insert(&file.id(), &if is_mixed { Version::Mixed } else { Version::of(file)? }).map(Some)
        });
        Ok(written)
    }

    /// Call it when undo has changed `file`, also in part.
    pub(super) fn note_undone(&self, file: &Obj) {
        self.files.seen.with(self.view.xid(), |versions| {
            versions.get(&file.id())?.map(|_| versions.insert(&file.id(), &Version::of(file)?)).transpose()
        });
    }

    /// Call it when the version of `file` that its `stat` shows has been rescued.
    pub(super) fn note_rescued(&self, file: &Obj) {
        let version = Version::Own(file.stat.size, file.stat.mtime);
        self.files.seen.with(self.view.xid(), |versions| versions.insert(&file.id(), &version).map(Some));
    }

    /// Whether `file` is not as the view's transaction, or its undo, has left it. `false` if that is not known.
    pub(super) fn is_unlike_seen(&self, file: &Obj) -> Result<bool> {
        let seen = self.files.seen.with(self.view.xid(), |versions| versions.get(&file.id()));
        Ok(seen.is_some_and(|seen| seen != Version::Own(file.stat.size, file.stat.mtime)) && !self.log.has_command()?)
    }
}
