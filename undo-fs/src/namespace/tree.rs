//! The tree as it is on the disk, uncommitted changes included, while the latch is held.
//!
//! Reading, writing and undo all build on it. [`super::locate`] finds an object in it by identity, and
//! [`super::permissions`] gets past modes.

use std::cell::RefCell;

use foldhash::HashSet;
use rustix::io::Errno;
use undo_txn::{Phase, View, Xid};

use crate::RenameFlag;
use crate::Result;
use crate::error::unless;
use crate::files::Files;
use crate::format::attributes::Attributes;
use crate::format::key::Id;
use crate::namespace::locations::{Handles, Location};
use crate::namespace::logged::Logged;
use crate::namespace::object::Obj;
use crate::write::dirty::Dirty;

/// Whether a directory's mode may keep an entry from being moved out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permissions {
    /// It may, as for any system call.
    Checked,
    /// It may not. Undo must finish.
    Lifted,
}

pub(crate) struct Tree<'a> {
    pub(crate) view: &'a View<'a, Files>,
    pub(crate) files: &'a Files,
    pub(crate) log: Logged<'a>,
    /// The store's own, unless the caller needs trails that are up to date.
    pub(crate) handles: &'a Handles,
    /// Objects that a search has failed to find.
    pub(crate) missing: RefCell<HashSet<Id>>,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(view: &'a View<'a, Files>) -> Self {
        Tree::with_handles(view, &view.resource().handles)
    }

    pub(crate) fn with_handles(view: &'a View<'a, Files>, handles: &'a Handles) -> Self {
        Tree {
            view,
            files: view.resource(),
            log: Logged { view, reader: view.xid(), profile: None },
            handles,
            missing: RefCell::default(),
        }
    }

    /// The same tree, for a reader that sees the transaction's before-images in place of its changes.
    pub(crate) fn without_own_changes(&self) -> Tree<'a> {
        Tree { log: Logged { reader: Xid::NONE, ..self.log }, ..Tree::with_handles(self.view, self.handles) }
    }

    pub(crate) fn root(&self) -> Result<Obj> {
        let root = &self.files.home.root;
        Ok(Obj { stat: root.node.stat()?, ..root.clone() })
    }

    pub(crate) fn attributes(&self, obj: &Obj) -> Result<Attributes> {
        Ok(Attributes::new(&obj.stat, self.with_permissions_lifted(&[obj], || Ok(obj.node.xattrs()?))?))
    }

    /// What the disk has under `name`, whatever the directory's mode.
    pub(crate) fn lookup(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        self.with_permissions_lifted(&[dir], || dir.lookup(name))
    }

    /// Like [`Tree::lookup`], where another filesystem that is mounted on the name counts as nothing.
    pub(crate) fn lookup_own(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        unless(Errno::XDEV, self.lookup(dir, name)).map(Option::flatten)
    }

    /// Moves `obj` from `dir` to the stash.
    pub(crate) fn stash(
        &self,
        xid: Xid,
        dir: &Obj,
        obj: &Obj,
        permissions: Permissions,
        dirty: &mut Dirty,
    ) -> Result<()> {
        assert!(![Id::ROOT, self.files.home.dir.id()].contains(&obj.id()), "neither the root nor the store is stashed");
        assert!(
            self.view.transaction(xid).is_some_and(|txn| txn.phase != Phase::Committed),
            "a commit closes its shelf"
        );
        self.files.touch_slot(dirty, dir, &obj.trail.name);
        let bin = self.files.bin_for(xid, obj.id(), dirty)?;
        // A directory that changes its parent must be writable, though one that is removed need not be.
        let lifted: Vec<&Obj> = [obj.is_dir().then_some(obj), (permissions == Permissions::Lifted).then_some(dir)]
            .into_iter()
            .flatten()
            .collect();
        let rename = |name: &[u8]| Ok(dir.node.rename(&obj.trail.name, &*bin.0.node, name, RenameFlag::NoReplace)?);
        self.with_permissions_lifted(&lifted, || bin.add(obj.id(), rename).map(drop))?;
        if obj.is_dir() {
            self.files.locations.set(obj, Location::Stashed(xid));
        }
        Ok(())
    }

    /// Of the contents of a file that has at most [`crate::undo::MAX_HASHED`] bytes.
    pub(crate) fn hash(&self, obj: &Obj) -> Result<u128> {
        Obj { node: self.with_permissions_lifted(&[obj], || Ok(obj.node.open(false)?))?, ..obj.clone() }.hash()
    }
}
