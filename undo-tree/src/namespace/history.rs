//! The hook by which history keeps what an ended transaction has displaced.

use std::any::Any;
use std::fmt::{Debug, Display};

use undo_disk::{Obj, Unsynced};
use undo_format::key::Key;
use undo_txn::Xid;

use crate::Result;
use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::tree::Tree;

/// What space is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// For work that can fail instead.
    Room,
    /// For an undo that has freed its transaction's own output, and still cannot finish.
    LastResort,
}

/// What keeps ended transactions. The default methods keep none, and `()` implements the trait with those.
///
/// [`History::file_away`] takes the place of a purge. The other methods let it see a rollback's work before that is
/// undone.
#[allow(unused_variables, reason = "the defaults do nothing")]
pub trait History: Any + Debug + Send + Sync {
    /// Turns the shelf of the view's transaction into an entry, and says whether it has finished. After `None` the
    /// transaction is purged as usual.
    fn file_away(&self, tree: &Tree, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<Option<bool>> {
        Ok(None)
    }

    /// The directory of the entries, if there is one. A transaction may move things out of it.
    fn dir(&self) -> Option<&Obj> {
        None
    }

    /// Called before a rollback disturbs `key`. It may defer the restore.
    fn before_restoring(&self, tree: &Tree, key: Key, dirty: &mut Dirty) -> Result<()> {
        Ok(())
    }

    /// Whether the rollback of the view's transaction is to leave an entry.
    fn is_kept(&self, tree: &Tree) -> Result<bool> {
        Ok(false)
    }

    /// Whether a rollback of the transaction is under way, and has had its work copied for an entry.
    fn is_keeping(&self, xid: Xid) -> bool {
        false
    }

    /// Lets the rollback of the view's transaction go on without an entry.
    fn give_up(&self, tree: &Tree, cause: &dyn Display) -> Result<()> {
        Ok(())
    }

    /// Deletes old entries, for a caller that has met a full disk. Returns whether any could go.
    fn give_way(&self, files: &Files, need: Need) -> bool {
        false
    }

    /// Called when a writer has looked up `obj`.
    fn note_found(&self, tree: &Tree, obj: &Obj) -> Result<()> {
        Ok(())
    }

    /// Called when undo has changed or moved `obj`, which has `size` bytes.
    fn note_undone(&self, obj: &Obj, size: u64) -> Result<()> {
        Ok(())
    }

    /// Called before each sync, which takes in whatever this adds to `unsynced`.
    fn before_sync(&self, files: &Files, unsynced: &mut Unsynced) {}
}

impl History for () {}
