//! Giving the present time to files whose bytes a rollback changes, so that make and its like build them again.
//!
//! Only a transaction that is marked with a [`Key::Mtimes`] of `Present` gets this. Its undo *redates* a small file in
//! two cases:
//!
//! - The file was rewritten in place, and holds other bytes than it is about to get back.
//! - Undo is about to take a file away from a name or a path at which the committed state has one with other bytes.
//!   The committed file is redated first, wherever it lies, since afterwards nothing tells it from one that only comes
//!   back.
//!
//! The [output of a build](built) is never redated.
//!
//! Each slice of the revert logs one time durably, its *stamp*, before it gives that to any file. So undo knows its own
//! mtimes from another program's edits, also after a crash.

use std::sync::Arc;

use rustix::io::Errno;
use undo_disk::{Id, Identity, Obj};
use undo_format::image::MAX_HASHED;
use undo_format::key::{Key, Role};
use undo_state::{FileType, Timestamp};

use super::{Restorer, max_depth};
use crate::error::unless;
use crate::namespace::built;
use crate::namespace::dirty::Dirty;
use crate::namespace::locations::Handles;
use crate::namespace::tree::Tree;
use crate::namespace::walk::Guide;
use crate::read::committed::Committed;
use crate::read::observers::Observers;
use crate::{Error, Result};

/// What the committed state has under `name`, if it can be reached.
fn committed_child(old: &Tree, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
    match (Committed { tree: old }).child(dir, name) {
        // The restore of that name reports a lost file.
        Err(Error::Missing(_)) => Ok(None),
        found => Ok(unless(Errno::XDEV, unless(Errno::ACCESS, found))?.flatten().flatten()),
    }
}

impl Restorer<'_> {
    /// The mtime that `file` is to have in place of its `old` one, if it is redated. Call it before undo writes to the
    /// file or sets its attributes, and after it has looked for another program's edit.
    pub(super) fn new_mtime(&self, file: &Obj, old: Timestamp, dirty: &mut Dirty) -> Result<Option<Timestamp>> {
        let (log, xid) = (&self.tree.log, self.tree.view.xid());
        if file.stat.kind != FileType::File || !log.gives_new_mtimes()? {
            return Ok(None);
        } else if log.is_stamp(xid, file.stat.mtime)? {
            self.tree.files.part::<Arc<Observers>>().note_unrestored(xid);
            return Ok(Some(file.stat.mtime));
        } else if dirty.redating.unchanged.contains(&(xid, file.id()))
            || !log.has_role(file.id(), xid, Role::Written)?
            || self.is_built(file)?
            || self.committed_size(file)? > MAX_HASHED
        {
            return Ok(None);
        }
        // An interrupted undo may have written the old bytes, and not yet the stamp.
        let may_be_half_done = file.stat.mtime != old && self.edits().may_have_touched(file)?;
        if may_be_half_done || self.has_other_bytes(file, file)? {
            return self.stamp(dirty).map(Some);
        }
        dirty.redating.unchanged.insert((xid, file.id()));
        Ok(None)
    }

    /// Redates the committed files that `live` has stood in for. Call it before undo takes `live` out of `dir`.
    pub(super) fn redate_replaced(&self, dir: &Obj, live: &Obj, dirty: &mut Dirty) -> Result<()> {
        if !self.tree.log.gives_new_mtimes()? || self.tree.files.stash.is_bin(dir) {
            return Ok(());
        }
        // The transaction may have replaced a directory on the way too, so the path can lead to a second file.
        let by_path = self.counterpart(dir, dirty)?.filter(|&id| id != dir.id());
        let by_path = by_path.map_or(Ok(None), |id| self.tree.directory(id))?;
        std::iter::once(dir).chain(&by_path).try_for_each(|dir| self.redate_entry(dir, live, 0, dirty))
    }

    /// Compares `live` with what the committed directory `dir` has under its name, and likewise all beneath the two.
    fn redate_entry(&self, dir: &Obj, live: &Obj, depth: usize, dirty: &mut Dirty) -> Result<()> {
        let old = committed_child(&self.tree.without_own_changes(), dir, &live.trail.name)?;
        match old.filter(|old| old.id() != live.id()) {
            Some(old) if old.stat.kind == FileType::File && !live.is_dir() => self.redate_file(&old, live, dirty),
            Some(old) if old.is_dir() && live.is_dir() && depth < max_depth(self.tree.files) / 2 => {
                for name in unless(Errno::ACCESS, live.names())?.unwrap_or_default() {
                    let child = unless(Errno::XDEV, unless(Errno::ACCESS, live.lookup(&name)))?.flatten().flatten();
                    child.map_or(Ok(()), |child| self.redate_entry(&old, &child, depth + 1, dirty))?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn redate_file(&self, old: &Obj, live: &Obj, dirty: &mut Dirty) -> Result<()> {
        let (tree, xid) = (self.tree, self.tree.view.xid());
        if tree.log.is_stamp(xid, old.stat.mtime)?
            || self.committed_size(old)? > MAX_HASHED
            || self.is_built(old)?
            || self.is_built(live)?
            || self.is_changed_by_another(old)?
            || self.edits().decide_to_leave(old.id())?
        {
            return Ok(());
        }
        // A stamp on `live` says that undo has already changed the bytes which a build saw.
        if !tree.log.is_stamp(xid, live.stat.mtime)? && !self.has_other_bytes(live, old)? {
            return Ok(());
        }
        tree.files.history.before_restoring(tree, Key::Object(old.id()), dirty)?;
        self.edits().before_touching(old)?;
        if dirty.is_crowded(&*tree.files.disk) {
            return Err(tree.view.defer());
        }
        let stamp = self.stamp(dirty)?;
        tree.files.touch(dirty, [old]);
        // Only its owner may set a file's mtime, and undo must finish all the same.
        if unless(Errno::PERM, old.node.set_mtime(stamp))?.is_none() {
            tracing::warn!(path = ?old.trail.path(), "another user's file cannot be given the present time");
        }
        tree.note_undone(old)
    }

    fn is_built(&self, file: &Obj) -> Result<bool> {
        built::is_built(self.tree, Identity::of(&file.stat))
    }

    /// Whether another unfinished transaction has changed `file`. Its undo would take a new mtime for an edit.
    fn is_changed_by_another(&self, file: &Obj) -> Result<bool> {
        let log = &self.tree.log;
        let has_written = |found: bool, other| Ok(found || log.has_role(file.id(), other, Role::Written)?);
        log.unfinished_lockers(file.id())?
            .into_iter()
            .try_fold(log.before_image(Key::Object(file.id()))?.is_some(), has_written)
    }

    /// The directory that the committed state has at the path where `dir` is now.
    fn counterpart(&self, dir: &Obj, dirty: &mut Dirty) -> Result<Option<Id>> {
        if let Some((_, known)) = dirty.redating.counterpart.filter(|&(id, _)| id == dir.id()) {
            return Ok(known);
        }
        // A cached handle's trail may be out of date, so the directory is opened afresh.
        let (handles, old) = (Handles::new(0), self.tree.without_own_changes());
        let live = Tree::with_handles(self.tree.view, &handles).directory(dir.id())?;
        let mut found = None;
        if let Some(live) = live.filter(|live| live.trail.is_in_tree()) {
            let steps: Vec<_> = live.trail.ancestry().collect();
            found = steps.iter().rev().skip(1).try_fold(Some(old.root()?), |dir, step| match dir {
                Some(dir) => committed_child(&old, &dir, &step.name).map(|child| child.filter(Obj::is_dir)),
                None => Ok(None),
            })?;
        }
        Ok(dirty.redating.counterpart.insert((dir.id(), found.as_ref().map(Obj::id))).1)
    }

    fn committed_size(&self, file: &Obj) -> Result<u64> {
        let committed = Committed { tree: &self.tree.without_own_changes() }.committed(file)?;
        Ok(committed.map_or(file.stat.size, |was| was.size))
    }

    /// Whether `live`, as it is on the disk, differs from the committed bytes of the small file `old`. One that cannot
    /// be read counts as different: a needless rebuild costs less than lifting its mode.
    fn has_other_bytes(&self, live: &Obj, old: &Obj) -> Result<bool> {
        if live.stat.kind != FileType::File || live.stat.size != self.committed_size(old)? {
            return Ok(true);
        }
        let open = |file: &Obj| unless(Errno::ACCESS, file.node.open(false));
        let (Some(file), Some(_)) = (open(live)?, open(old)?) else { return Ok(true) };
        let mut bytes = vec![0; live.stat.size as usize];
        let len = file.read_at(&mut bytes, 0)?;
        Ok(Committed { tree: &self.tree.without_own_changes() }.read_file(old, 0, bytes.len())?.0 != bytes[..len])
    }

    /// The slice's stamp, which is durable on return.
    fn stamp(&self, dirty: &mut Dirty) -> Result<Timestamp> {
        let xid = self.tree.view.xid();
        // The new mtimes change the committed state with no commit, so caches of it must be told.
        self.tree.files.part::<Arc<Observers>>().note_unrestored(xid);
        if let Some(&stamp) = dirty.redating.stamps.get(&xid) {
            return Ok(stamp);
        }
        let stamp = self.tree.files.disk.now().into();
        self.tree.view.mark_durably(&Key::Stamp(xid, stamp).encode())?;
        dirty.redating.stamps.insert(xid, stamp);
        Ok(stamp)
    }
}
