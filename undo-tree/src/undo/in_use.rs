//! Leaving a file as it is because another program is using it.
//!
//! Old bytes that are put back under a running writer corrupt a database. So do old ranges among another program's new
//! ones. So a file that a command has written counts as *in use* if another program has it open for writing, or if it
//! was saved only in part and another program has written it since. Undo then changes nothing of it, and rescues what
//! it had saved. The files that are named after it, such as `db-journal` beside `db`, are left too. A file that a
//! command has made keeps its name if another program has it open for writing, unless its directory is new as well.
//!
//! A name that was free before a command used it, such as a lock file's or a journal's, may be another program's by
//! now. That is in nobody's way, so it stays, and is no change of the transaction's.
//!
//! The verdict is reached before undo first touches the file or any of those, and is then marked in the index. So all
//! their keys are treated alike, in whatever order they come.

use std::sync::Arc;

use rustix::io::Errno;
use undo_disk::{Id, Obj, Place};
use undo_format::image::{Image, ObjectImage, SlotImage, State};
use undo_format::key::{self, Key, Role, Verdict, decode_key, passing_name};
use undo_state::FileType;
use undo_txn::{ChangeCursor, Phase, Transaction, Undo};

use super::{Edits, Restorer};
use crate::Result;
use crate::error::unless;
use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::tree::Tree;
use crate::read::observers::Observers;
use crate::write::planner::Planner;

impl Tree<'_> {
    /// See [`undo_disk::has_writer`].
    pub fn has_writer(&self, obj: &Obj) -> Result<Option<bool>> {
        let file = unless(Errno::ACCESS, self.with_permissions_lifted(&[obj], || Ok(obj.node.open(false)?)))?;
        Ok(file.map_or(Ok(None), |file| file.has_writer())?)
    }

    /// Whether `live` is another program's, at a name that was free until the transaction's command used it. `old` is
    /// what the name held.
    pub fn is_anothers(&self, live: &Obj, old: Option<Id>) -> Result<bool> {
        let (xid, place) = (self.view.xid(), live.trail.place());
        let announcement = Key::Intention { id: Id::announced(None), xid, role: Role::Announced, place };
        let was_free = old.is_none();
        let is_made_or_moved =
            || -> Result<bool> { Ok(self.log.has_made(live.id())? || self.log.has_role(live.id(), xid, Role::Moved)?) };
        let is_in_own_dir = || self.log.has_made(place.dir);
        // While the name is announced, `live` may be the command's own object, whose identity a crash kept out of
        // the log.
        let is_announced = || self.view.owner(&announcement.encode()).map(|owner| owner.is_some());
        let is_passing_name = || place.name == passing_name(xid).as_bytes();
        Ok(was_free
            && self.log.has_command()?
            && !is_made_or_moved()?
            && !is_in_own_dir()?
            && !is_announced()?
            && !is_passing_name())
    }

    /// The files in a directory that the transaction's command has written, and whose names `place` extends.
    fn stems(&self, place: Place) -> Result<Vec<Id>> {
        if !self.log.has_command()? {
            return Ok(Vec::new());
        }
        let key = |name| Key::WatchedName(self.view.xid(), Place { name, ..place }).encode();
        let ends = (1..place.name.len()).filter(|&end| !place.name[end].is_ascii_alphanumeric());
        let mut stems = Vec::new();
        for stem in ends.map(|end| key(&place.name[..end])) {
            match self.view.scan(&stem, &[], 1, |_| true)?.pop() {
                Some((found, owner)) if found == stem => stems.push(Id::decode(&self.view.image(&owner)?)?),
                Some(_) => {}
                None => break,
            }
        }
        Ok(stems)
    }
}

/// Marks as shared each file that was saved in part and is open for writing now: another program may have written it
/// meanwhile, and no later look could tell. Call it before the transaction is decided.
pub fn note_writers(txn: &mut Transaction<Files>) -> Result<()> {
    // Forcing closes the transaction's own descriptors, which would otherwise count as writers.
    txn.force()?;
    let mut records = ChangeCursor::default();
    while !records.is_finished() {
        txn.plan(|plan| {
            let planner = Planner::new(plan);
            plan.next_changes(&mut records, |key, image| {
                let Key::WatchedName(xid, place) = decode_key(key)? else { return Ok(()) };
                let id = Id::decode(&image)?;
                let is_partial = planner.tree.log.has_role(id, xid, Role::Partial)?;
                let is_open_for_writing = |file: &Obj| planner.tree.has_writer(file).map(|has| has == Some(true));
                if is_partial
                    && let Some(file) = planner.tree.locate_along(id, &[place])?
                    && is_open_for_writing(&file)?
                {
                    planner.lock_intention(id, Role::Shared, place)?;
                }
                Ok(())
            })
        })?;
    }
    Ok(())
}

impl Edits<'_> {
    pub(super) fn reach_verdict(&self, id: Id) -> Result<Verdict> {
        let (tree, xid) = (self.tree, self.tree.view.xid());
        let watched = || tree.log.first_location(&key::intentions_by(id, xid, Role::Watched));
        let Some(place) = tree.log.has_command()?.then(watched).transpose()?.flatten() else {
            return Ok(Verdict::Restore);
        };
        if tree.log.has_made(id)? {
            return Ok(Verdict::Restore);
        } else if let Some((mark, _)) = tree.view.scan(&key::verdicts_by(id, xid), &[], 1, |_| true)?.pop()
            && let Key::Verdict(.., verdict) = decode_key(&mark)?
        {
            return Ok(verdict);
        }
        let has = |role| tree.log.has_role(id, xid, role);
        let is_partial = has(Role::Partial)? || !has(Role::Exposed)?;
        let is_shared = || has(Role::Shared);
        let may_mix_with_later_writes = |file: &Obj| -> Result<bool> { Ok(is_partial && self.is_written_since(file)?) };
        let verdict = match tree.locate_along(id, &[place.as_place()])? {
            None => Verdict::Restore,
            Some(file) if is_shared()? || may_mix_with_later_writes(&file)? => Verdict::Leave,
            Some(_) if self.decide_to_leave_as_sibling(place.as_place())? => Verdict::Leave,
            Some(file) => match tree.has_writer(&file)? {
                Some(true) => Verdict::Leave,
                Some(false) => Verdict::Restore,
                None => Verdict::Unsure,
            },
        };
        // If a crash lost the mark, undo's own writes would pass for another program's.
        let mark = Key::Verdict(id, xid, verdict).encode();
        if is_partial { tree.view.mark_durably(&mark) } else { tree.view.mark(&mark) }.map(|()| verdict)
    }

    /// A rollback to a savepoint restores a file whoever uses it, since the command itself may.
    pub(super) fn reach_verdict_if_aborted(&self, id: Id) -> Result<Verdict> {
        let is_aborted =
            self.tree.view.transaction(self.tree.view.xid()).is_some_and(|txn| txn.phase == Phase::Aborted);
        if is_aborted { self.reach_verdict(id) } else { Ok(Verdict::Restore) }
    }

    /// Returns whether undo leaves a file's contents and attributes as they are. The first call marks the verdict.
    pub fn decide_to_leave(&self, id: Id) -> Result<bool> {
        Ok(self.reach_verdict(id)? == Verdict::Leave)
    }

    /// Returns whether the transaction's command has made `obj` in an older directory, and another program is using it.
    /// Such a file is marked, so that the answer stands after that program closes it.
    pub(super) fn mark_if_new_and_in_use(&self, obj: &Obj) -> Result<bool> {
        let (tree, xid) = (self.tree, self.tree.view.xid());
        let is_new = obj.stat.kind == FileType::File && tree.log.has_made(obj.id())?;
        let is_in_own_dir = || tree.log.has_made(obj.trail.place().dir);
        let may_be_left = is_new && !is_in_own_dir()? && tree.log.has_command()?;
        if !may_be_left {
            return Ok(false);
        }
        let mark = Key::Verdict(obj.id(), xid, Verdict::Leave).encode();
        if tree.view.owner(&mark)?.is_some() {
            return Ok(true);
        }
        // A file that cannot be read is not worth a change of its mode.
        let file = unless(Errno::ACCESS, obj.node.open(false))?;
        let is_in_use = file.map_or(Ok(None), |file| file.has_writer())? == Some(true);
        if is_in_use { tree.view.mark(&mark).map(|()| true) } else { Ok(false) }
    }

    /// Returns whether `place` is named after a file that undo leaves, as `db-journal` is after `db`. It reaches the
    /// verdicts on such files, and that recursion ends because each name is shorter than the last.
    pub(super) fn decide_to_leave_as_sibling(&self, place: Place) -> Result<bool> {
        self.tree.stems(place)?.into_iter().try_fold(false, |is_left, stem| Ok(is_left || self.decide_to_leave(stem)?))
    }

    /// Returns whether undo leaves the name `place`, which held `old`, as it is. It may mark verdicts. A name that
    /// holds or held a directory is never left.
    pub fn decide_to_leave_name(&self, place: Place, old: Option<Id>) -> Result<bool> {
        let is_sibling = self.decide_to_leave_as_sibling(place)?;
        if !is_sibling && !self.tree.log.has_command()? {
            return Ok(false);
        }
        let live = self.tree.directory(place.dir)?.map_or(Ok(None), |dir| self.tree.lookup_own(&dir, place.name))?;
        let is_in_use = is_sibling || live.as_ref().map_or(Ok(false), |live| self.mark_if_new_and_in_use(live))?;
        if !is_in_use {
            return Ok(false);
        }
        let was = old.map_or(Ok(None), |id| self.tree.locate(id))?;
        let has_changed = live.as_ref().map(Obj::id) != old;
        let involves_a_dir = live.iter().chain(&was).any(|obj| obj.stat.kind == FileType::Dir);
        Ok(has_changed && !involves_a_dir)
    }
}

impl Restorer<'_> {
    fn leave_name_if_in_use(&self, place: Place, undo: &Undo, dirty: &mut Dirty) -> Result<bool> {
        let old = SlotImage::decode(&undo.image)?.occupant;
        let may_be_anothers = old.is_none() && self.tree.log.has_command()?;
        if may_be_anothers
            && let Some(dir) = self.tree.directory(place.dir)?
            && let Some(live) = self.tree.lookup_own(&dir, place.name)?
            && self.tree.is_anothers(&live, old)?
        {
            // The command's removal of its own file must be durable before the transaction is forgotten.
            self.tree.files.touch_slot(dirty, &dir, place.name);
            self.tree.files.part::<Arc<Observers>>().note_unrestored(undo.xid);
            return Ok(true);
        } else if !self.edits().decide_to_leave_name(place, old)? {
            return Ok(false);
        }
        self.tree.files.part::<Arc<Observers>>().note_unrestored(undo.xid);
        let suffix = format!("{}-{:08x}.in-use.unrestored", place.dir, crc32fast::hash(place.name));
        let why = "a note of a name that is in use, and is left as it is";
        let note = self.salvage_file(&self.path_for(Key::Slot(place), undo), &suffix, why, dirty)?;
        note.node.write_at(undo_format::describe(&undo.key, &undo.image).as_bytes(), 0)?;
        old.map_or(Ok(()), |_| self.salvage(undo, dirty)).map(|()| true)
    }

    /// Returns whether `key` is left as it is. Its image is then rescued.
    pub(super) fn leave_if_in_use(&self, key: Key, undo: &Undo, dirty: &mut Dirty) -> Result<bool> {
        let id = match key {
            Key::Slot(place) => return self.leave_name_if_in_use(place, undo, dirty),
            Key::Object(id) | Key::Block(id, _) | Key::Span(id, _) if self.edits().decide_to_leave(id)? => id,
            _ => return Ok(false),
        };
        self.tree.files.part::<Arc<Observers>>().note_unrestored(undo.xid);
        let part = if self.tree.log.has_role(id, undo.xid, Role::Exposed)? { "content" } else { "blocks" };
        let (path, why) =
            (self.tree.log.logged_path(id)?, "the old bytes of a file that is in use, and is left as it is");
        let mut rescued = || self.salvage_file(&path, &format!("{id}.in-use.old-{part}"), why, dirty);
        let Key::Object(_) = key else { return self.salvage_range(id, undo, rescued).map(|()| true) };
        if let State::Was(was, touched) = ObjectImage::decode(&undo.image)?.state
            && let Some(file) = self.tree.locate(id)?
        {
            let present = self.tree.attributes(&file)?;
            let old = self.tree.log.undone(undo.xid, id, &was, touched, present.clone())?;
            rescued()?.node.set_len(old.size)?;
            if (old.mode, old.uid, old.gid, old.xattrs) == (present.mode, present.uid, present.gid, present.xattrs) {
                return Ok(true);
            }
        }
        self.salvage(undo, dirty).map(|()| true)
    }
}
