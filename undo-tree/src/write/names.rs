//! Planning the operations that fill, move or empty a name.

use std::path::Path;

use rustix::io::Errno;
use undo_disk::{Id, Obj, Place, RenameFlag};
use undo_format::image::{Image, SlotImage};
use undo_format::key::{self, Key, Role, decode_key};
use undo_state::FileType;
use undo_txn::{Owner, Xid};

use super::planner::{Cursor, Planned, Planner};
use super::step::{NewFile, Step};
use crate::error::errno;
use crate::namespace::walk::Target;
use crate::{Error, Result};

const SET_IDS: u32 = 0o6000;

pub fn free(target: Target, is_for_dir: bool) -> Result<Target> {
    match target.reached()? {
        Target { found: Some(_), .. } => errno(Errno::EXIST),
        Target { must_be_dir: true, .. } if !is_for_dir => errno(Errno::NOENT),
        target => Ok(target),
    }
}

fn contains(outer: &Obj, inner: &Obj) -> bool {
    inner.trail.lies_in(&outer.trail)
}

impl Planner<'_> {
    /// Readies `obj` to leave its place, for `to` or for the stash.
    fn uproot(&self, obj: &Obj, to: Option<&Target>) -> Result<()> {
        if obj.id() == Id::ROOT {
            return errno(Errno::BUSY);
        }
        let (id, xid) = (obj.id(), self.plan.xid());
        let is_made = self.access_to_change(Key::Object(id))?.is_some() && self.tree.log.has_made(id)?;
        self.withdraw_others_covers(id)?;
        match to {
            None if is_made => {}
            None => self.note_stashing(obj),
            Some(to) if is_made && !obj.is_dir() => self.note_arrival(to)?,
            Some(_) => self.owe_flush(),
        }
        for by in self.seekers(obj)? {
            self.owe_flush();
            self.plan.defer_purge_until(by)?;
            // Whoever moves one of these directories moves `obj` with it, and must defer their purge too. For a file
            // with several links that includes the directories it leaves: the purge looks for its other links, and one
            // may stay there, or come back at a savepoint.
            let left = (!obj.is_dir() && obj.stat.nlink > 1).then(|| obj.trail.ancestry().skip(1));
            let entered = to.map(|to| to.dir.trail.ancestry());
            let dirs = entered.into_iter().flatten().chain(left.into_iter().flatten());
            for dir in dirs.filter(|dir| dir.id != Id::ROOT) {
                self.plan.lock(&Key::Sought { id: dir.id, xid, by }.encode())?;
            }
        }
        self.lock_intention(id, Role::Moved, obj.trail.place())?;
        let arrival = |to: &Target| {
            self.plan.lock(&Key::Arrival { id, xid, sequence: self.plan.sequence(), place: to.place() }.encode())
        };
        to.map_or(Ok(()), arrival)
    }

    /// [`Planner::note_filling`], unless `target` holds something older, whose going accounts for the name.
    fn note_arrival(&self, target: &Target) -> Result<()> {
        let is_older = target.found.as_ref().map_or(Ok(false), |old| self.tree.log.has_made(old.id()).map(|is| !is))?;
        if is_older { Ok(()) } else { self.note_filling(&target.dir, &target.name) }
    }

    /// Waits for the open transactions that use `obj`. Returns those whose undo may yet have to find it, or
    /// something in it.
    fn seekers(&self, obj: &Obj) -> Result<Vec<Xid>> {
        let others = self.outwait_users(obj)?.into_iter().map(|user| user.xid);
        let mut seekers = Vec::new();
        for user in others.chain(obj.is_dir().then(|| self.plan.xid())) {
            seekers.extend(self.plan.transaction(user).is_some_and(|txn| txn.serves_undo).then_some(user));
            let notes = if obj.is_dir() {
                self.plan.scan(&key::seekers_by(obj.id(), user), &[], usize::MAX, |_| true)?
            } else {
                Vec::new()
            };
            for (note, _) in notes {
                if let Key::Sought { by, .. } = decode_key(&note)? {
                    seekers.extend(self.plan.transaction(by).map(|_| by));
                }
            }
        }
        seekers.sort_unstable();
        seekers.dedup();
        Ok(seekers)
    }

    pub fn create<'o>(&self, target: Target, data: &'o [u8], mode: Option<u32>, replaces: bool) -> Planned<'o> {
        let target = target.reached()?;
        let old = match &target.found {
            _ if target.must_be_dir && !target.name.is_empty() => return errno(Errno::ISDIR),
            Some(_) if !replaces => return errno(Errno::EXIST),
            Some(old) if old.is_dir() => return errno(Errno::ISDIR),
            old => old.as_ref(),
        };
        let old_file = old.filter(|old| old.stat.kind == FileType::File);
        let old_mode = old_file.map(|old| old.stat.mode);
        let mode = mode.or(old_mode.map(|old| if self.is_restricted { old & !SET_IDS } else { old })).unwrap_or(0o644);
        if self.awaits_file(&target.dir, mode & 0o777) {
            return Ok(None);
        }
        old.map_or(Ok(()), |old| self.uproot(old, None))?;
        self.note_arrival(&target)?;
        if self.plan.is_blocked() {
            return Ok(None);
        }
        let inherited = old_file.map(|old| self.tree.attributes(old)).transpose()?;
        let node = self.new_file(&target.dir, mode & 0o777)?;
        let file = target.dir.entry(&target.name, node.clone(), node.stat()?);
        self.log_made(&file)?;
        self.save_slot(target.place(), old, None, None)?;
        let replaced = old.map(|old| old.stat);
        Ok(Some(Step::Place(NewFile { dir: target.dir, file, data, mode, inherited, replaced })))
    }

    pub fn announcement(&self, place: Place) -> Vec<u8> {
        Key::Intention { id: Id::announced(None), xid: self.plan.xid(), role: Role::Announced, place }.encode()
    }

    /// Announces an object that can be made only in place. Its identity is logged just after it is made, and the
    /// announcement is then withdrawn.
    pub fn log_announcement(&self, dir: &Obj, name: &[u8], link_target: Option<&[u8]>) -> Result<()> {
        let place = dir.slot(name);
        self.note_filling(dir, name)?;
        self.save_slot(place, None, None, None)?;
        self.plan.annotate(&self.announcement(place), Id::announced(link_target).encode())
    }

    /// From now on, what appears at `place` is the transaction's only if it has logged its identity.
    pub fn withdraw_announcement(&self, place: Place) -> Result<()> {
        self.plan.unlock(&self.announcement(place))
    }

    pub fn mkdir<'o>(&self, target: Target, mode: Option<u32>, parents: bool, cursor: &mut Cursor) -> Planned<'o> {
        if parents && target.found.as_ref().is_some_and(Obj::is_dir) {
            return Ok(None);
        }
        let target = if parents && !target.is_last { target } else { free(target, true)? };
        self.log_announcement(&target.dir, &target.name, None)?;
        (cursor.has_more, cursor.done) = (!target.is_last, cursor.done + 1);
        Ok(Some(Step::MakeDir(target.dir, target.name, mode.filter(|_| target.is_last).unwrap_or(0o755))))
    }

    pub fn symlink<'o>(&self, target: Target, text: &'o [u8]) -> Planned<'o> {
        let target = free(target, false)?;
        self.log_announcement(&target.dir, &target.name, Some(text))?;
        Ok(Some(Step::MakeSymlink(target.dir, target.name, text)))
    }

    pub fn link<'o>(&self, from: Target, to: &Path) -> Planned<'o> {
        let obj = from.existing()?;
        let to = free(self.resolve(to)?, false)?;
        // In a sticky directory, undo could remove the link only if this user owned one of the two.
        let user = self.tree.files.disk.uid();
        if obj.is_dir() || to.dir.stat.mode & 0o1000 != 0 && ![0, obj.stat.uid, to.dir.stat.uid].contains(&user) {
            return errno(Errno::PERM);
        }
        self.uproot(obj, Some(&to))?;
        self.plan.lock(&Key::Slot(from.place()).encode())?;
        self.save_slot(to.place(), None, Some(from.place()), Some(obj))?;
        Ok(Some(Step::Link { dir: to.dir, name: to.name, obj: obj.clone() }))
    }

    /// The checks come in the order of the kernel's, so the errors are the same.
    pub fn rename<'o>(&self, from: Target, to: &Path, flag: RenameFlag) -> Planned<'o> {
        let (from, to) = (from.reached()?, self.resolve(to)?.reached()?);
        if from.name.is_empty() || to.name.is_empty() {
            return errno(Errno::BUSY);
        }
        let Some(obj) = &from.found else { return errno(Errno::NOENT) };
        let swaps = flag == RenameFlag::Exchange;
        let error = match &to.found {
            Some(_) if flag == RenameFlag::NoReplace => Some(Errno::EXIST),
            None if swaps => Some(Errno::NOENT),
            Some(other) if swaps && to.must_be_dir && !other.is_dir() => Some(Errno::NOTDIR),
            _ if !obj.is_dir() && (from.must_be_dir || to.must_be_dir && !swaps) => Some(Errno::NOTDIR),
            _ if contains(obj, &to.dir) => Some(Errno::INVAL),
            Some(other) if contains(other, &from.dir) => Some(if swaps { Errno::INVAL } else { Errno::NOTEMPTY }),
            Some(other) if other.id() == obj.id() => return Ok(None),
            Some(other) if !swaps && obj.is_dir() && !other.is_dir() => Some(Errno::NOTDIR),
            Some(other) if !swaps && !obj.is_dir() && other.is_dir() => Some(Errno::ISDIR),
            _ => None,
        };
        error.map_or(Ok(()), errno)?;
        // A rollback to a savepoint could not retrace a step that stops with the new file in the stash.
        let may_supplant = !swaps && !obj.is_dir() && to.found.is_some() && !self.plan.has_savepoint();
        let supplants = may_supplant && self.tree.log.has_made(obj.id())?;
        if let Some(other) = &to.found {
            if other.is_dir() && !swaps {
                self.must_be_empty(other)?;
            }
            self.uproot(other, (!supplants).then_some(&from))?;
        }
        self.uproot(obj, Some(&to))?;
        // Undo goes backwards, so it meets the source first, and moves the object straight back.
        self.save_slot(to.place(), to.found.as_ref(), swaps.then(|| from.place()), None)?;
        self.save_slot(from.place(), Some(obj), Some(to.place()), to.found.as_ref().filter(|_| !supplants))?;
        Ok(Some(if supplants { Step::Supplant { from, to } } else { Step::Rename { from, to, swaps } }))
    }

    fn must_be_empty(&self, dir: &Obj) -> Result<()> {
        self.must_not_be_pending(&key::slots_of(dir.id()))?;
        self.access(Key::Object(dir.id()))?;
        self.outwait_users(dir)?;
        let is_undone = |owner: &Owner| self.tree.log.is_anothers_change(owner);
        let has_no_entry = || {
            dir.all_names::<Error>(|name| {
                Ok(self.plan.owner(&Key::Slot(dir.slot(name)).encode())?.is_some_and(|it| is_undone(&it)))
            })
        };
        let held_one = |_: Key, owner: &Owner| Ok(SlotImage::decode(&self.plan.image(owner)?)?.occupant);
        let slots = key::slots_of(dir.id());
        if !self.tree.with_permissions_lifted(&[dir], has_no_entry)?
            || self.plan.has_aborted() && self.tree.log.find_key(&slots, &slots, is_undone, held_one)?.is_some()
        {
            return errno(Errno::NOTEMPTY);
        }
        self.lock_intention(dir.id(), Role::Emptied, dir.trail.place())
    }

    pub fn unlink<'o>(&self, target: Target) -> Planned<'o> {
        if target.existing()?.is_dir() { errno(Errno::ISDIR) } else { self.remove(&target) }
    }

    pub fn rmdir<'o>(&self, target: Target) -> Planned<'o> {
        match target.existing()? {
            obj if !obj.is_dir() => return errno(Errno::NOTDIR),
            obj if obj.id() != Id::ROOT => self.must_be_empty(obj)?,
            _ => {}
        }
        self.remove(&target)
    }

    pub fn remove_tree<'o>(&self, target: &Target) -> Planned<'o> {
        if let Some(dir) = Some(target.existing()?).filter(|obj| obj.is_dir() && obj.id() != Id::ROOT) {
            if dir.node.holds_a_mount()? {
                return errno(Errno::BUSY);
            }
            self.lock_intention(dir.id(), Role::Whole, dir.trail.place())?;
        }
        self.remove(target)
    }

    fn remove<'o>(&self, target: &Target) -> Planned<'o> {
        let obj = target.existing()?;
        self.uproot(obj, None)?;
        self.save_slot(target.place(), Some(obj), None, None)?;
        Ok(Some(Step::Remove { dir: target.dir.clone(), obj: obj.clone() }))
    }
}
