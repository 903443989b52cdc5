//! The archive, as the hook that the tree calls.

use std::any::Any;
use std::fmt::Display;

use undo_disk::{Obj, Unsynced};
use undo_format::key::Key;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::history::{History, Need};
use undo_tree::namespace::tree::Tree;
use undo_txn::Xid;

use super::directory::Directory;
use crate::Result;

/// Reaches the archive of a store that this crate has opened.
pub(crate) trait HasArchive {
    fn archive(&self) -> &Directory;
}

impl HasArchive for Files {
    fn archive(&self) -> &Directory {
        (&*self.history as &dyn Any).downcast_ref().expect("every store is opened with its archive")
    }
}

impl History for Directory {
    fn file_away(&self, tree: &Tree, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<Option<bool>> {
        super::file_away::try_to_keep(tree, dirty, go_on)
    }

    fn dir(&self) -> Option<&Obj> {
        self.existing()
    }

    fn before_restoring(&self, tree: &Tree, key: Key, dirty: &mut Dirty) -> Result<()> {
        self.captures.before_restoring(tree, key, dirty)
    }

    fn is_kept(&self, tree: &Tree) -> Result<bool> {
        self.captures.is_kept(tree)
    }

    fn is_keeping(&self, xid: Xid) -> bool {
        self.captures.is_keeping(xid)
    }

    fn give_up(&self, tree: &Tree, cause: &dyn Display) -> Result<()> {
        self.captures.give_up(tree, cause)
    }

    fn give_way(&self, files: &Files, need: Need) -> bool {
        self.give_way(files, need)
    }

    fn note_found(&self, tree: &Tree, obj: &Obj) -> Result<()> {
        self.ctimes.note_found(tree, obj)
    }

    fn note_undone(&self, obj: &Obj, size: u64) -> Result<()> {
        self.ctimes.note(obj, size)
    }

    fn before_sync(&self, files: &Files, unsynced: &mut Unsynced) {
        self.ctimes.save(files, unsynced);
    }
}
