//! A writer's view of the tree: it takes each key that it looks at, so what it finds on the disk is right.

use std::cell::RefCell;
use std::path::Path;

use foldhash::HashSet;
use undo_txn::{Owner, Plan};

use super::parents::Parents;
use super::step::{Change, Step};
use crate::direct_readers::Undone;
use crate::files::Files;
use crate::image::{Image, ObjectImage, SlotImage, State};
use crate::key::{self, Id, Key, Place, Role};
use crate::object::{Obj, bytes_of};
use crate::tree::Tree;
use crate::walk::{Guide, Split, Target};
use crate::{Error, FileType, Op, Result};

/// How far the operations have got. A large one takes several batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    pub(super) index: usize,
    /// Within the operation. Its meaning is the operation's own.
    pub(super) done: u64,
    /// Set by an operation that is not finished.
    pub(super) has_more: bool,
}

pub(super) struct Planner<'a> {
    pub(super) plan: &'a Plan<'a, Files>,
    pub(super) tree: Tree<'a>,
    /// Keys that this batch is going to change, and the prefixes of the directories whose entries it will.
    pub(super) pending: RefCell<HashSet<Vec<u8>>>,
    pub(super) parents: RefCell<Parents>,
    /// For a transaction that reads the directory directly.
    pub(super) undone: Option<&'a Undone>,
}

impl Guide for Planner<'_> {
    fn files(&self) -> &Files {
        self.tree.files
    }

    fn top(&self) -> Result<Obj> {
        self.tree.root()
    }

    fn child(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        self.access(Key::Slot(dir.slot(name)))?;
        match dir.lookup(name)? {
            Some(obj) if obj.node.settle()? => dir.lookup(name),
            found => Ok(found),
        }
    }

    fn pass(&self, obj: &Obj) -> Result<()> {
        self.access(Key::Object(obj.id()))?;
        if obj.is_dir() && obj.id() != Id::ROOT && crate::home::is_root(obj) {
            return Err(Error::OutsideRoot("a directory on the way is a root with a store of its own"));
        }
        // Once blocked nothing can be logged, but the claims further down are still worth collecting.
        if self.plan.is_blocked() { Ok(()) } else { self.note(obj.id(), Role::Pinned, obj.trail.place()) }
    }
}

impl<'a> Planner<'a> {
    pub(super) fn new(plan: &'a Plan<'a, Files>) -> Self {
        Planner { plan, tree: Tree::new(plan), pending: RefCell::default(), parents: RefCell::default(), undone: None }
    }

    /// Logs what `op` needs. If it fails nothing has changed, and it may be tried again in the next batch.
    pub(super) fn plan<'o>(&self, op: &'o Op, cursor: &mut Cursor) -> Result<Option<Step<'o>>> {
        op.check()?;
        let target = || self.resolve(op.paths().0);
        match op {
            Op::Create { data, mode, .. } => self.create(target()?, data, *mode, false),
            Op::Put { data, mode, .. } => self.create(target()?, data, *mode, true),
            Op::Write { data, offset, .. } => self.write(target()?.regular_file()?, data, *offset, cursor),
            Op::Truncate { length, .. } => self.truncate(target()?.regular_file()?, *length, cursor),
            Op::Chmod { mode, .. } => self.alter(target()?, Change::Mode(*mode)),
            Op::Chown { uid, gid, .. } => self.alter(target()?, Change::Owner(*uid, *gid)),
            Op::SetMtime { mtime, .. } => self.alter(target()?, Change::Mtime(*mtime)),
            Op::SetXattr { name, data, .. } => self.alter(target()?, Change::Xattr(name, Some(data))),
            Op::RemoveXattr { name, .. } => self.alter(target()?, Change::Xattr(name, None)),
            Op::Mkdir { mode, parents, .. } => self.mkdir(target()?, *mode, *parents, cursor),
            Op::Symlink { target: text, .. } => self.symlink(target()?, bytes_of(text)),
            Op::Link { to, .. } => self.link(target()?, to),
            Op::Rename { to, flag, .. } => self.rename(target()?, to, *flag),
            Op::Unlink { .. } => self.unlink(target()?),
            Op::Rmdir { .. } => self.rmdir(target()?),
            Op::RemoveTree { .. } => self.remove_tree(&target()?),
            Op::Lock { .. } => self.lock(&target()?).map(|()| None),
            Op::Expect { data, .. } => self.expect(&target()?, data.as_deref()).map(|()| None),
            Op::Announce { path, parent, target: text } => {
                self.announce(Split::new(path)?, *parent, text.as_deref().map(bytes_of))
            }
            Op::Adopt { path, parent, ino, born, is_dir } => {
                self.adopt(Split::new(path)?, *parent, Id::new(*ino, *born), *is_dir)
            }
            Op::Retract { path, parent } => self.retract(Split::new(path)?, *parent).map(|()| None),
            Op::Expose { extent, .. } => self.expose(target()?.existing()?, extent, cursor),
        }
    }

    pub(super) fn resolve(&self, path: &Path) -> Result<Target> {
        let split = Split::new(path)?;
        self.find_parent(split)?.map_or_else(|missing| Ok(*missing), |dir| split.finish(self, dir))
    }

    /// [`Split::find_parent`], unless it is known.
    pub(super) fn find_parent(&self, split: Split) -> Result<Result<Obj, Box<Target>>> {
        if let Some(dir) = self.parents.borrow().get(split.parent) {
            return Ok(Ok(dir.clone()));
        }
        let nearest = self.parents.borrow().nearest(split.parent)?;
        Ok(split.find_parent(self, nearest)?.inspect(|dir| self.parents.borrow_mut().insert(split.parent, dir)))
    }

    /// Fails, which ends the batch, if an earlier operation of it is going to change `key`.
    pub(super) fn must_not_be_pending(&self, key: &[u8]) -> Result<()> {
        if self.pending.borrow().contains(key) { Err(undo_txn::Error::Again.into()) } else { Ok(()) }
    }

    /// [`Planner::access`], for a key whose live data a change builds on.
    pub(super) fn access_to_change(&self, key: Key) -> Result<Option<Owner>> {
        let own = self.access(key)?;
        self.undone.map_or(Ok(()), |undone| undone.check(key)).map(|()| own)
    }

    pub(super) fn access(&self, key: Key) -> Result<Option<Owner>> {
        let key = key.encode();
        self.must_not_be_pending(&key)?;
        self.plan.access(&key)
    }

    pub(super) fn note(&self, id: Id, role: Role, place: Place) -> Result<()> {
        self.plan.lock(&Key::Note { id, xid: self.plan.xid(), role, place }.encode())
    }

    /// Waits for the open transactions that use `obj`. Returns the others that have used it.
    pub(super) fn outwait_users(&self, obj: &Obj) -> Result<Vec<Owner>> {
        let mut users = self.tree.noters(obj.id())?;
        users.retain(|user| user.xid != self.plan.xid());
        users.iter().try_for_each(|user| self.plan.wait_for(user))?;
        Ok(users)
    }

    /// `receives` and `moves_to` are those of [`SlotImage`].
    pub(super) fn save_slot(
        &self,
        place: Place,
        occupant: Option<&Obj>,
        moves_to: Option<Place>,
        receives: Option<&Obj>,
    ) -> Result<()> {
        let key = Key::Slot(place).encode();
        if let Some(undone) = self.undone {
            self.plan.access(&key)?;
            undone.check(Key::Slot(place))?;
        }
        self.plan.needs_clean_up();
        let image = SlotImage { occupant: occupant.map(Obj::id), moves_to, receives: receives.map(Obj::id) };
        self.plan.save_step(&key, image.encode())?;
        if let Some(obj) = occupant.filter(|obj| obj.stat.kind != FileType::File) {
            self.parents.borrow_mut().forget(obj);
        }
        self.pending.borrow_mut().extend([key, key::slots_of(place.dir)]);
        Ok(())
    }

    /// Whether the transaction has made the object since its last savepoint, so that it needs no images.
    pub(super) fn is_fresh(&self, id: Id) -> Result<bool> {
        let own = self.plan.access(&Key::Object(id).encode())?;
        Ok(own.is_some_and(|own| self.plan.is_since_savepoint(&own)) && self.tree.has_made(id)?)
    }

    pub(super) fn log_made(&self, obj: &Obj) -> Result<()> {
        self.log_made_at(obj.trail.place(), obj.id(), obj.is_dir())
    }

    pub(super) fn log_made_at(&self, place: Place, id: Id, is_dir: bool) -> Result<()> {
        self.plan.save_step(&Key::Object(id).encode(), ObjectImage { place, state: State::Made { is_dir } }.encode())
    }

    fn lock(&self, target: &Target) -> Result<()> {
        if let Some(obj) = &target.found {
            self.access(Key::Object(obj.id()))?;
            self.plan.lock(&Key::Object(obj.id()).encode())?;
        }
        self.plan.lock(&Key::Slot(target.place()).encode())
    }

    fn expect(&self, target: &Target, data: Option<&[u8]>) -> Result<()> {
        self.lock(target)?;
        let instead = match (&target.found, data) {
            (None, None) => return Ok(()),
            (None, Some(_)) => "it does not exist",
            (Some(_), None) => "it exists",
            (Some(obj), Some(_)) if obj.stat.kind != FileType::File => "it is not a regular file",
            (Some(obj), Some(data))
                if obj.stat.size == data.len() as u64 && self.tree.read_file(obj, 0, data.len())?.0 == data =>
            {
                return Ok(());
            }
            (Some(_), Some(_)) => "it holds other data",
        };
        Err(Error::ExpectationFailed(instead))
    }
}
