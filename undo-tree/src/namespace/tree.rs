//! The tree as it is on the disk, uncommitted changes included, while the latch is held.
//!
//! Reading, writing and undo all build on it. `locate` finds an object in it by identity, and
//! `permissions` gets past modes.

use std::cell::RefCell;

use foldhash::HashSet;
use rustix::io::Errno;
use undo_disk::{Id, Obj};
use undo_format::attributes::Attributes;
use undo_txn::{View, Xid};

use crate::Result;
use crate::error::unless;
use crate::namespace::files::Files;
use crate::namespace::locations::Handles;
use crate::namespace::logged::Logged;

/// Whether a directory's mode may keep an entry from being moved out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permissions {
    /// The mode applies, as for any system call.
    Checked,
    /// The mode is lifted if need be, since undo must finish.
    Lifted,
}

pub struct Tree<'a> {
    pub view: &'a View<'a, Files>,
    pub files: &'a Files,
    pub log: Logged<'a>,
    /// The store's cache of open directories, or an empty one if the caller needs trails that are up to date.
    pub handles: &'a Handles,
    /// Objects that a search has failed to find.
    pub missing: RefCell<HashSet<Id>>,
}

impl<'a> Tree<'a> {
    pub fn new(view: &'a View<'a, Files>) -> Self {
        Tree::with_handles(view, &view.resource().handles)
    }

    pub fn with_handles(view: &'a View<'a, Files>, handles: &'a Handles) -> Self {
        Tree {
            view,
            files: view.resource(),
            log: Logged { view, reader: view.xid(), profile: None },
            handles,
            missing: RefCell::default(),
        }
    }

    /// The same tree, for a reader that sees the transaction's before-images in place of its changes.
    pub fn without_own_changes(&self) -> Tree<'a> {
        Tree { log: Logged { reader: Xid::NONE, ..self.log }, ..Tree::with_handles(self.view, self.handles) }
    }

    pub fn root(&self) -> Result<Obj> {
        let root = &self.files.home.root;
        Ok(Obj { stat: root.node.stat()?, ..root.clone() })
    }

    pub fn attributes(&self, obj: &Obj) -> Result<Attributes> {
        Ok(Attributes::new(&obj.stat, self.with_permissions_lifted(&[obj], || Ok(obj.node.xattrs()?))?))
    }

    /// What the disk has under `name`, whatever the directory's mode.
    pub fn lookup(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        self.with_permissions_lifted(&[dir], || Ok(dir.lookup(name)?))
    }

    /// Like [`Tree::lookup`], where another filesystem that is mounted on the name counts as nothing.
    pub fn lookup_own(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        unless(Errno::XDEV, self.lookup(dir, name)).map(Option::flatten)
    }

    /// The hash of the contents of a file that has at most [`undo_format::image::MAX_HASHED`] bytes.
    pub fn hash(&self, obj: &Obj) -> Result<u128> {
        Ok(Obj { node: self.with_permissions_lifted(&[obj], || Ok(obj.node.open(false)?))?, ..obj.clone() }.hash()?)
    }
}
