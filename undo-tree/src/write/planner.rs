//! A writer's view of the tree.
//!
//! The planner asks the engine for access to each key before it looks at the disk. That waits for an open owner, and
//! restores the key from an aborted one. So what the planner then finds is committed, or the transaction's own.

use std::cell::{Cell, RefCell};
use std::path::Path;

use foldhash::{HashMap, HashSet};
use undo_disk::{Flags, Id, Identity, Obj, Place, bytes_of};
use undo_format::image::{Image, ObjectImage, SlotImage, State};
use undo_format::key::{self, Key, Role};
use undo_state::FileType;
use undo_txn::{Owner, Plan};

use super::parents::{Parents, WORTH_SHARING};
use super::staging::Staging;
use super::step::{Change, Step};
use crate::namespace::files::Files;
use crate::namespace::tree::{Permissions, Tree};
use crate::namespace::walk::{Guide, Parent, Split, Target, in_archive};
use crate::read::committed::Committed;
use crate::write::ahead::Ahead;
use crate::write::copier::Copier;
use crate::write::direct_readers::Undone;
use crate::write::wanted::Wanted;
use crate::{Error, Op, Result};

/// How far the operations have got. A large one takes several batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub index: usize,
    /// The progress within the operation, in a unit of the operation's choosing.
    pub done: u64,
    /// Set by an operation that is not finished.
    pub has_more: bool,
}

/// What an operation's next part is to do, once its images are durable. Some parts only log.
pub type Planned<'o> = Result<Option<Step<'o>>>;

pub struct Planner<'a> {
    pub plan: &'a Plan<'a, Files>,
    pub tree: Tree<'a>,
    /// Keys that this batch is going to change, and the prefixes of the directories whose entries it will.
    pub pending: RefCell<HashSet<Vec<u8>>>,
    pub parents: RefCell<Parents>,
    /// The append-only and immutable directories that this batch's paths have led to.
    pub(super) protected_dirs: RefCell<HashMap<Id, Flags>>,
    /// The keys that undo has restored, if the transaction has a command, which reads the tree directly.
    pub undone: Option<&'a Undone>,
    /// What has been copied for another process's writes.
    pub copier: Option<&'a Copier>,
    /// What decides whether the next change waits for a flush, if the plan is for changes.
    pub ahead: Option<&'a Ahead>,
    pub(super) staging: Option<&'a Cell<Staging>>,
    pub(super) is_restricted: bool,
    /// Whether a path that starts with `/` leads into the archive.
    pub reaches_archive: Cell<bool>,
    /// Whether modes can stop a lookup.
    pub permissions: Cell<Permissions>,
}

impl Guide for Planner<'_> {
    fn files(&self) -> &Files {
        self.tree.files
    }

    fn top(&self) -> Result<Obj> {
        self.tree.root()
    }

    fn child(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        self.depend_on(Key::Slot(dir.slot(name)))?;
        let lookup = || match self.permissions.get() {
            Permissions::Checked => Ok(dir.lookup(name)?),
            Permissions::Lifted => self.tree.lookup(dir, name),
        };
        let found = match lookup()? {
            Some(obj) if obj.node.pin_identity()? => lookup()?,
            found => found,
        };
        found.iter().try_for_each(|obj| self.tree.files.history.note_found(&self.tree, obj))?;
        Ok(found)
    }

    fn pass(&self, obj: &Obj) -> Result<()> {
        self.depend_on(Key::Object(obj.id()))?;
        self.must_be_in_reach(obj)?;
        // A blocked plan can log nothing. It walks on so that the keys further down are restored in the same go.
        if self.plan.is_blocked() { Ok(()) } else { self.lock_intention(obj.id(), Role::Traversed, obj.trail.place()) }
    }
}

impl<'a> Planner<'a> {
    pub fn new(plan: &'a Plan<'a, Files>) -> Self {
        Planner {
            plan,
            tree: Tree::new(plan),
            pending: RefCell::default(),
            parents: RefCell::default(),
            protected_dirs: RefCell::default(),
            undone: None,
            copier: None,
            ahead: None,
            staging: None,
            is_restricted: false,
            reaches_archive: Cell::new(false),
            permissions: Cell::new(Permissions::Checked),
        }
    }

    /// Logs what `op` needs. If it fails nothing has changed, and it may be tried again in the next batch.
    pub fn plan<'o>(&self, op: &'o Op, cursor: &mut Cursor) -> Result<Option<Step<'o>>> {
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
            Op::Lock { path } => self.lock(&self.resolve_to_lock(path)?).map(|()| None),
            Op::Expect { data, .. } => self.expect(&target()?, data.as_deref()).map(|()| None),
        }
    }

    pub fn resolve(&self, path: &Path) -> Result<Target> {
        if self.reaches_archive.get()
            && let Some(target) = self.resolve_in_archive(path)?
        {
            return Ok(target);
        }
        let split = Split::new(path)?;
        split.finish(self, self.find_parent(split)?)
    }

    /// Where `path` leads, if it starts at the archive.
    fn resolve_in_archive(&self, path: &Path) -> Result<Option<Target>> {
        let Some((rest, archive)) = in_archive(self.tree.files, path)? else { return Ok(None) };
        let split = Split::new(rest)?;
        let key = [b"/", split.parent].concat();
        let known = self.parents.borrow().get(&key).cloned();
        let parent = known.map_or_else(|| split.find_parent(self, Some(archive)), |dir| Ok(Parent::Found(dir)))?;
        if let Parent::Found(dir) = &parent {
            self.parents.borrow_mut().insert(&key, dir);
        }
        split.finish(self, parent).map(Some)
    }

    /// Like [`Planner::resolve`], but takes no intention lock on the root if `path` is the root. Two transactions that
    /// want to lock the root would otherwise wait for each other.
    fn resolve_to_lock(&self, path: &Path) -> Result<Target> {
        match Split::new(path) {
            Ok(split) if split.name.is_empty() => split.finish(self, Parent::Found(self.top()?)),
            _ => self.resolve(path),
        }
    }

    /// [`Split::find_parent`], unless the parent is already among [`Planner::parents`].
    pub fn find_parent(&self, split: Split) -> Result<Parent> {
        self.find_parent_sharing(split, WORTH_SHARING)
    }

    /// [`Planner::find_parent`], which goes on from the last path if that has `least` components in common with this one.
    pub fn find_parent_sharing(&self, split: Split, least: usize) -> Result<Parent> {
        if let Some(dir) = self.parents.borrow().get(split.parent) {
            self.note_flags(dir)?;
            return Ok(Parent::Found(dir.clone()));
        }
        let nearest = self.parents.borrow().nearest_from(least, split.parent)?;
        let parent = split.find_parent(self, nearest)?;
        match &parent {
            Parent::Found(dir) => {
                self.note_flags(dir)?;
                self.parents.borrow_mut().insert(split.parent, dir);
            }
            Parent::Missing(target) => self.note_flags(&target.dir)?,
        }
        Ok(parent)
    }

    /// Fails, which ends the batch, if an earlier operation of it is going to change `key`.
    pub fn must_not_be_pending(&self, key: &[u8]) -> Result<()> {
        if self.pending.borrow().contains(key) { Err(undo_txn::Error::Again.into()) } else { Ok(()) }
    }

    /// [`Planner::access`], for a key whose live data a change builds on.
    pub fn access_to_change(&self, key: Key) -> Result<Option<Owner>> {
        let own = self.access(key)?;
        self.undone.map_or(Ok(()), |undone| undone.check(key)).map(|()| own)
    }

    /// Like [`Planner::access`], for a caller that does not ask whether the key is its own. With no other
    /// transaction, no owner can be in the way, and the index need not be read.
    pub fn depend_on(&self, key: Key) -> Result<()> {
        if self.plan.is_alone() { self.must_not_be_pending(&key.encode()) } else { self.access(key).map(drop) }
    }

    pub fn access(&self, key: Key) -> Result<Option<Owner>> {
        let key = key.encode();
        self.must_not_be_pending(&key)?;
        self.plan.access(&key).inspect_err(|_| self.tree.files.part::<Wanted>().add(&key))
    }

    pub fn lock_intention(&self, id: Id, role: Role, place: Place) -> Result<()> {
        let key = Key::Intention { id, xid: self.plan.xid(), role, place }.encode();
        // Of `Whole` and `Emptied` the later lock counts, so one that is taken again is logged again.
        if matches!(role, Role::Whole | Role::Emptied) && self.plan.access(&key)?.is_some() {
            return self.plan.mark(&key);
        }
        self.plan.lock(&key)
    }

    /// Waits for the open transactions that use `obj`. Returns the others that have used it.
    pub fn outwait_users(&self, obj: &Obj) -> Result<Vec<Owner>> {
        let mut users = if self.plan.is_alone() { Vec::new() } else { self.tree.log.lockers(obj.id())? };
        users.retain(|user| user.xid != self.plan.xid());
        users.iter().try_for_each(|user| self.plan.wait_for(user))?;
        Ok(users)
    }

    /// `receives` and `moves_to` are those of [`SlotImage`].
    pub fn save_slot(
        &self,
        place: Place,
        occupant: Option<&Obj>,
        moves_to: Option<Place>,
        receives: Option<&Obj>,
    ) -> Result<()> {
        self.must_be_refillable(place, occupant, occupant.and(moves_to).is_some(), receives)?;
        let key = Key::Slot(place).encode();
        if let Some(undone) = self.undone {
            self.plan.access(&key)?;
            undone.check(Key::Slot(place))?;
        }
        self.withdraw_others_covers(place.dir)?;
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
    pub fn is_fresh(&self, id: Id) -> Result<bool> {
        let own = self.plan.access(&Key::Object(id).encode())?;
        Ok(own.is_some_and(|own| self.plan.is_since_savepoint(&own)) && self.tree.log.has_made(id)?)
    }

    /// Marks the [output of a build](crate::namespace::built). The mark needs no flush of its own: the record that
    /// allows the write comes after it.
    pub fn mark_built(&self, file: Identity) -> Result<()> {
        self.plan.lock(&Key::Built(self.plan.xid(), file).encode()).map(drop)
    }

    pub fn log_made(&self, obj: &Obj) -> Result<()> {
        self.log_made_at(obj.trail.place(), obj.id(), obj.is_dir())
    }

    pub fn log_made_at(&self, place: Place, id: Id, is_dir: bool) -> Result<()> {
        self.plan.save_step(&Key::Object(id).encode(), ObjectImage { place, state: State::Made { is_dir } }.encode())
    }

    pub fn lock(&self, target: &Target) -> Result<()> {
        if let Some(obj) = &target.found {
            self.access(Key::Object(obj.id()))?;
            // The wait comes before the lock. Otherwise the next step of a writer beneath would be a deadlock.
            if obj.is_dir() {
                self.outwait_users(obj)?;
            }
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
                if obj.stat.size == data.len() as u64
                    && (Committed { tree: &self.tree }).read_file(obj, 0, data.len())?.0 == data =>
            {
                return Ok(());
            }
            (Some(_), Some(_)) => "it holds other data",
        };
        Err(Error::ExpectationFailed(instead))
    }
}
