//! Telling whether another program has changed an object since its transaction stopped.
//!
//! A prepared transaction has sealed what it changed, so any difference from the seal is another program's. So is any
//! difference from what the store has [seen](super::seen) after its own writes. For the rest there is only the clock: a
//! change well after the transaction's last sign of life is not its own.
//!
//! Undo itself moves ctimes and rewrites contents. So it asks before it first touches a file, keeps any edit, and marks
//! that version of the file as checked. It leaves the mtime as it finds it, or sets one that it has logged, so any
//! other mtime is a new version. A crash can lose the mark; in the doubt that follows, a file is copied rather than
//! lost.

use std::time::{Duration, SystemTime};

use undo_txn::{Owner, TransactionInfo, Xid};

use crate::format::attributes::Attributes;
use crate::format::image::{Image, ObjectImage, Seal, State};
use crate::format::key::{self, Id, Key, Role, Verdict};
use crate::namespace::object::Obj;
use crate::namespace::tree::Tree;
use crate::write::dirty::Dirty;
use crate::{Error, FileType, Result, Timestamp};

/// A transaction logs the time twice a second, so its own changes are never this much later than the last one.
pub(crate) const GRACE: Duration = Duration::from_secs(3);
/// File times come from a clock that lags by up to a few ticks.
pub(crate) const CLOCK_LAG: Duration = Duration::from_millis(20);
/// A seal has the hash of a file up to this size. A larger one goes by its size and times.
pub(crate) const MAX_HASHED: u64 = 4 << 20;

/// What a transaction has done to a file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    Made,
    /// In place, over a file that had this mtime.
    Written(Timestamp),
    /// Likewise, and a later transaction has taken the file over, with some blocks still to be restored.
    HandedOver,
}

/// Whether the ctime can be undo's own doing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ctime {
    Untouched,
    Touched,
}

/// Looks for other programs' edits on behalf of one transaction's undo, and keeps them.
#[derive(Clone, Copy)]
pub(crate) struct Edits<'a> {
    pub(crate) tree: &'a Tree<'a>,
}

impl Edits<'_> {
    fn own(&self) -> Result<TransactionInfo> {
        Ok(self.tree.view.transaction(self.tree.view.xid()).ok_or(undo_txn::Error::NotPending(self.tree.view.xid()))?)
    }

    /// Whether nothing that has happened so far can count as an edit, nor what undo is about to do.
    fn is_prompt(&self, own: &TransactionInfo) -> bool {
        !own.was_prepared && self.tree.files.disk.now() < own.last_active + GRACE / 2
    }

    fn work_on(&self, obj: &Obj) -> Result<Option<Work>> {
        if obj.stat.kind != FileType::File {
            return Ok(None);
        }
        let has = |role| self.tree.log.has_role(obj.id(), self.tree.view.xid(), role);
        Ok(
            match self.tree.log.logged_image(Key::Object(obj.id()))?.as_deref().map(ObjectImage::decode).transpose()? {
                Some(ObjectImage { state: State::Made { .. }, .. }) => Some(Work::Made),
                // Putting back an mtime of format 1 would hide an edit from the undo of an earlier writer.
                Some(ObjectImage { state: State::Was(was, touched), .. })
                    if has(Role::Written)? || has(Role::Dated)? =>
                {
                    let present = Attributes::new(&obj.stat, was.xattrs.clone());
                    Some(Work::Written(
                        self.tree.log.undone(self.tree.view.xid(), obj.id(), &was, touched, present)?.mtime,
                    ))
                }
                Some(_) => None,
                None => has(Role::Written)?.then_some(Work::HandedOver),
            },
        )
    }

    /// What the transaction has done to a file that is not as the store last saw it. A later transaction's writes to a
    /// file that it has taken over are no edit, and an empty new file has nothing to lose.
    fn seen_edit(&self, obj: &Obj) -> Result<Option<Work>> {
        let work = if self.tree.is_unlike_seen(obj)? { self.work_on(obj)? } else { None };
        Ok(work.filter(|&work| work != Work::HandedOver && (work != Work::Made || obj.stat.size > 0)))
    }

    /// Call it before a rollback to a savepoint changes or drops a file. The transaction is still at work, so the clock
    /// says nothing. If the file is not as the store saw it, this defers the restore until a copy is kept.
    pub(super) fn keep_seen_edit(&self, obj: &Obj, dirty: &mut Dirty) -> Result<()> {
        if self.seen_edit(obj)?.is_some() { self.rescue_seen_edit(obj, dirty) } else { Ok(()) }
    }

    /// Once the copy is kept, this version of the file no longer counts as an edit.
    fn rescue_seen_edit(&self, obj: &Obj, dirty: &mut Dirty) -> Result<()> {
        self.rescue_copy(obj, dirty).map(|()| self.tree.note_rescued(obj))
    }

    /// Call it before undo moves, links or changes `obj`. If the transaction wrote it in place and another program has
    /// edited it since, this defers the restore until a copy is kept.
    pub(super) fn keep_edit(&self, obj: &Obj, dirty: &mut Dirty) -> Result<()> {
        let is_in_doubt = match self.verdict(obj.id())? {
            Verdict::Leave => return Ok(()),
            // History keeps all that a rollback displaces.
            Verdict::CopyFirst => !self.tree.files.captures.is_kept(self.tree)?,
            Verdict::Restore => false,
        };
        if matches!(self.seen_edit(obj)?, Some(Work::Written(_))) {
            self.rescue_seen_edit(obj, dirty)?;
            return self.mark_checked(obj);
        }
        let own = self.own()?;
        let work = if self.is_prompt(&own) && !is_in_doubt { None } else { self.work_on(obj)? };
        let Some(work) = work.filter(|&work| work != Work::Made) else { return Ok(()) };
        if self.is_checked(self.tree.view.xid(), obj, work)? {
            return Ok(());
        } else if is_in_doubt || self.differs(&own, obj, work, self.ctime(&own, obj))? && self.overwrites(obj, work)? {
            self.rescue_copy(obj, dirty)?;
        }
        self.mark_checked(obj)
    }

    /// Whether undo has yet to change the contents of `obj`. A transaction that sets the mtime of a file which it has
    /// taken over has all its blocks restored first, so that mtime costs nobody a copy.
    fn overwrites(&self, obj: &Obj, work: Work) -> Result<bool> {
        let is_due = |owner: &Owner| owner.xid == self.tree.view.xid() && owner.has_changed_it();
        let has_any = |prefix: Vec<u8>| self.tree.view.scan(&prefix, &[], 1, is_due).map(|found| !found.is_empty());
        Ok(work != Work::HandedOver || has_any(key::blocks_of(obj.id()))? || has_any(key::spans_of(obj.id()))?)
    }

    /// Whether another program has edited a file that the transaction made or wrote, and no copy of that is kept.
    /// If not, undo may touch it.
    pub(super) fn is_edited(&self, obj: &Obj) -> Result<bool> {
        if self.seen_edit(obj)?.is_some() {
            return Ok(true);
        }
        let own = self.own()?;
        let work = if self.is_prompt(&own) { None } else { self.work_on(obj)? };
        let Some(work) = work else { return Ok(false) };
        if self.is_checked(self.tree.view.xid(), obj, work)? {
            return Ok(false);
        }
        let is_edited = self.differs(&own, obj, work, self.ctime(&own, obj))?;
        // A new file with one name is not looked at again before its purge.
        if !is_edited && (work != Work::Made || obj.stat.nlink > 1) {
            self.mark_checked(obj)?;
        }
        Ok(is_edited)
    }

    /// Call it before reading a file ahead of its undo. To lift its mode for that would move its ctime.
    pub(crate) fn before_reading(&self, obj: &Obj) -> Result<()> {
        let is_closed = obj.stat.mode & 0o400 == 0 && self.tree.files.disk.uid() != 0;
        if is_closed && !self.is_prompt(&self.own()?) && self.work_on(obj)?.is_some() && !self.is_edited(obj)? {
            self.mark_checked(obj)?;
        }
        Ok(())
    }

    /// Whether a file that the transaction made, and undo has stashed, has been written to through an open descriptor.
    pub(super) fn is_edited_in_stash(&self, obj: &Obj) -> Result<bool> {
        let may_be = obj.stat.kind == FileType::File && obj.stat.size > 0 && !self.is_prompt(&self.own()?);
        Ok(self.seen_edit(obj)?.is_some() || may_be && self.is_written_since(obj)?)
    }

    /// Whether a file that the transaction made is edited, if it has come to the stash within a directory. Another program
    /// has moved it there, so undo has not had its usual look at it.
    pub(super) fn is_edited_unseen(&self, obj: &Obj) -> Result<bool> {
        let own = self.own()?;
        if obj.stat.kind != FileType::File || self.is_prompt(&own) {
            return Ok(false);
        }
        match self.differs(&own, obj, Work::Made, self.ctime(&own, obj)) {
            // A purge cannot lift the mode of a file in order to read it.
            Err(Error::Engine(undo_txn::Error::Again)) => Ok(true),
            differs => differs,
        }
    }

    /// Whether a file that undo has not touched has been written since the transaction stopped.
    pub(super) fn is_written_since(&self, obj: &Obj) -> Result<bool> {
        let own = self.own()?;
        let differs = |Seal { attributes, .. }| (attributes.size, attributes.mtime) != (obj.stat.size, obj.stat.mtime);
        Ok(self.seal(&own, obj.id())?.map_or_else(|| self.has_new_mtime(obj, own.last_active), differs))
    }

    /// Whether another program has edited a file in which aborted transaction `xid` still has blocks to restore.
    pub(crate) fn is_edited_since_handover(&self, xid: Xid, obj: &Obj) -> Result<bool> {
        Ok(self.has_new_mtime(obj, self.last_write(xid, obj.id())?) && !self.is_checked(xid, obj, Work::HandedOver)?)
    }

    /// Whether an object whose making was announced, and never confirmed, can be from the transaction's time. An older one
    /// that another program has moved here since has a new ctime, but so may one whose mode undo has lifted.
    pub(super) fn is_born_in_time(&self, obj: &Obj) -> Result<bool> {
        let late = Timestamp::from(self.own()?.last_active + GRACE);
        let may_be_lifted = obj.stat.mode & 0o400 == 0 && self.tree.files.disk.uid() != 0;
        Ok(obj.stat.born <= late && (obj.stat.ctime <= late || may_be_lifted))
    }

    /// Before undo overwrites attributes that another program has set since the seal, this keeps a note of them.
    pub(super) fn keep_attributes(
        &self,
        obj: &Obj,
        present: &Attributes,
        target: &Attributes,
        dirty: &mut Dirty,
    ) -> Result<()> {
        let own = self.own()?;
        let Some(Seal { attributes: mut sealed, .. }) = self.seal(&own, obj.id())? else { return Ok(()) };
        // A directory's mtime is nobody's work, and a written file's has been rescued with its contents.
        if obj.is_dir() || self.tree.log.has_role(obj.id(), self.tree.view.xid(), Role::Written)? {
            sealed.mtime = present.mtime;
        }
        if present.would_lose_a_change(&sealed, target) { self.rescue_attributes(obj, present, dirty) } else { Ok(()) }
    }

    /// Call it when a file gets its old `mtime` back, which may be before all its blocks do.
    pub(super) fn note_restored_mtime(&self, obj: &Obj, mtime: Timestamp) -> Result<()> {
        let is_due =
            self.own()?.was_prepared && self.tree.log.has_role(obj.id(), self.tree.view.xid(), Role::Written)?;
        if is_due { self.tree.view.mark(&Key::Checked(obj.id(), self.tree.view.xid(), mtime).encode()) } else { Ok(()) }
    }

    fn seal(&self, own: &TransactionInfo, id: Id) -> Result<Option<Seal>> {
        let image =
            if own.was_prepared { self.tree.log.logged_image(Key::Seal(id, self.tree.view.xid()))? } else { None };
        image.as_deref().map(Seal::decode).transpose()
    }

    fn ctime(&self, own: &TransactionInfo, obj: &Obj) -> Ctime {
        let interrupted = own.undo_began.filter(|&began| began < self.tree.files.opened_at);
        if interrupted.is_some_and(|began| obj.stat.ctime >= (began - CLOCK_LAG).into()) {
            Ctime::Touched
        } else {
            Ctime::Untouched
        }
    }

    /// Whether an undo that a crash interrupted may have changed `obj`.
    pub(super) fn may_have_touched(&self, obj: &Obj) -> Result<bool> {
        Ok(self.ctime(&self.own()?, obj) == Ctime::Touched)
    }

    fn is_checked(&self, xid: Xid, obj: &Obj, work: Work) -> Result<bool> {
        let any_version = || self.tree.view.scan(&key::checks_by(obj.id(), xid), &[], 1, |_| true);
        Ok(self.tree.view.owner(&Key::Checked(obj.id(), xid, obj.stat.mtime).encode())?.is_some()
            || self.tree.log.is_stamp(xid, obj.stat.mtime)?
            || work == Work::Written(obj.stat.mtime) && !any_version()?.is_empty())
    }

    fn mark_checked(&self, obj: &Obj) -> Result<()> {
        self.tree.view.mark(&Key::Checked(obj.id(), self.tree.view.xid(), obj.stat.mtime).encode())
    }

    /// The last sign of life of `xid`, and of any later transaction that has changed the mtime of a file which `xid` has
    /// handed over. Each is remembered for as long as `xid`. If `xid` is sealed its own does not count, as it marks the
    /// mtime that it hands over.
    fn last_write(&self, xid: Xid, id: Id) -> Result<SystemTime> {
        let wrote_at = |writer| -> Result<Option<u64>> {
            let lock = |role| self.tree.view.scan(&key::intentions_by(id, writer, role), &[], 1, |_| true);
            Ok([lock(Role::Written)?, lock(Role::Dated)?].iter().flatten().map(|(_, owner)| owner.sequence()).min())
        };
        let (own, mut last) = (wrote_at(xid)?.unwrap_or(0), SystemTime::UNIX_EPOCH);
        for locker in self.tree.log.lockers(id)? {
            if let Some(txn) =
                self.tree.view.transaction(locker.xid).filter(|txn| locker.xid != xid || !txn.was_prepared)
                && wrote_at(locker.xid)? >= Some(own)
            {
                last = last.max(txn.last_active);
            }
        }
        Ok(last)
    }

    /// A time in the future was set on purpose, and says nothing of when.
    fn has_new_mtime(&self, obj: &Obj, stopped: SystemTime) -> bool {
        let late = Timestamp::from(stopped + GRACE);
        obj.stat.ctime > late && obj.stat.mtime > late && obj.stat.mtime <= self.tree.files.disk.now().into()
    }

    fn differs(&self, own: &TransactionInfo, obj: &Obj, work: Work, ctime: Ctime) -> Result<bool> {
        let (stat, is_touched) = (&obj.stat, ctime == Ctime::Touched);
        let seal = match work {
            // It has nothing to lose, and undo itself empties new files when the disk is full.
            Work::Made if stat.size == 0 => return Ok(false),
            Work::HandedOver => return Ok(self.has_new_mtime(obj, self.last_write(self.tree.view.xid(), obj.id())?)),
            Work::Written(old) if is_touched && stat.mtime == old => return Ok(false),
            _ => self.seal(own, obj.id())?,
        };
        let Some(Seal { attributes: sealed, ctime, hash }) = seal else {
            let is_late = stat.ctime > (own.last_active + GRACE).into();
            return Ok(if is_touched { self.has_new_mtime(obj, own.last_active) } else { is_late });
        };
        if (stat.size, stat.mtime) != (sealed.size, sealed.mtime)
            || work == Work::Made && self.tree.attributes(obj)? != sealed
        {
            return Ok(true);
        }
        hash.map_or(Ok(stat.ctime > ctime), |hash| Ok(self.tree.hash(obj)? != hash))
    }
}
