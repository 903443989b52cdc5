//! Telling whether another program has edited a file that a transaction made or wrote.
//!
//! The [`Finding`] decides how long a rollback keeps what it displaces of the file: for good and by name, for a day, or
//! while there is room.
//!
//! | evidence | can show | lasts |
//! |---|---|---|
//! | The store's [notes](super::seen) of its own writes, and of a command's | Own or edited | While the store is open |
//! | The seal of a prepared transaction | Own or edited | Until undo changes the file |
//! | A change that only a cover has shown | Edited, since it may be | Always |
//! | An mtime well past the transaction's last record | Edited | Always |

use undo_disk::{Id, Obj};
use undo_format::attributes::Attributes;
use undo_format::image::{CLOCK_LAG, Finding, Image, Seal, WELL_PAST};
use undo_format::key::{Key, Role};
use undo_state::{FileType, Timestamp};
use undo_txn::TransactionInfo;

use super::seen::{Note, is_written_after};
use crate::namespace::dirty::Dirty;
use crate::namespace::tree::Tree;
use crate::undo::Seen;
use crate::{Error, Result};

/// Looks for other programs' edits on behalf of one transaction's undo.
#[derive(Clone, Copy)]
pub struct Edits<'a> {
    pub tree: &'a Tree<'a>,
}

impl Edits<'_> {
    fn own(&self) -> Result<TransactionInfo> {
        Ok(self.tree.view.transaction(self.tree.view.xid()).ok_or(undo_txn::Error::NotPending(self.tree.view.xid()))?)
    }

    pub(super) fn note(&self, file: &Obj) -> Option<Note> {
        self.tree.files.part::<Seen>().get(self.tree.view.xid(), file.id())
    }

    /// What the store's notes alone say of `file`.
    pub(super) fn noted(&self, file: &Obj) -> Finding {
        self.note(file).map_or(Finding::Unknown, |note| note.judge(&file.stat, self.tree.files.disk.now().into()))
    }

    /// Whose bytes a file holds that the transaction has made or written.
    pub(super) fn examine(&self, file: &Obj) -> Result<Finding> {
        let (own, now) = (self.own()?, self.tree.files.disk.now().into());
        let note = self.note(file);
        let noted = note.map(|note| note.judge(&file.stat, now));
        let is_settled = noted == Some(Finding::Edited) || note.is_some_and(Note::is_undos);
        let seal = if is_settled || self.may_have_touched(file)? { None } else { self.seal(&own, file.id())? };
        Ok(match seal {
            Some(seal) => self.compare(file, &seal)?,
            None if is_settled || noted == Some(Finding::Own) => noted.unwrap_or(Finding::Unknown),
            None if self.tree.log.is_suspect(file.id())? => Finding::Edited,
            None if self.is_late(&own, file)? => Finding::Edited,
            None => Finding::Unknown,
        })
    }

    /// [`Edits::examine`], for an object that the transaction has made. Only a file with bytes in it can lose any.
    pub(super) fn examine_made(&self, obj: &Obj) -> Result<Finding> {
        if obj.stat.kind == FileType::File && obj.stat.size > 0 { self.examine(obj) } else { Ok(Finding::Own) }
    }

    /// Compares `obj` with its seal and remembers the finding. Call it before undo reads, moves or links `obj`, which
    /// can change the ctime.
    pub fn before_touching(&self, obj: &Obj) -> Result<()> {
        if obj.stat.kind != FileType::File || !self.own()?.was_prepared || self.note(obj).is_some_and(Note::is_undos) {
            return Ok(());
        }
        if self.tree.log.has_made(obj.id())? || self.tree.log.has_role(obj.id(), self.tree.view.xid(), Role::Written)? {
            self.remember(obj)?;
        }
        Ok(())
    }

    /// [`Edits::examine`], whose finding then stands for as long as nobody but undo changes the file.
    pub fn remember(&self, file: &Obj) -> Result<Finding> {
        let finding = self.examine(file)?;
        self.tree.put_note(file.id(), Note::of_undo(&file.stat, finding));
        Ok(finding)
    }

    /// Whether the size or mtime of a file, which undo has not touched, shows a write since the transaction stopped.
    pub(super) fn is_written_since(&self, file: &Obj) -> Result<bool> {
        let own = self.own()?;
        Ok(match self.seal(&own, file.id())? {
            Some(Seal { attributes, .. }) => (attributes.size, attributes.mtime) != (file.stat.size, file.stat.mtime),
            None => self.noted(file) == Finding::Edited || self.is_late(&own, file)?,
        })
    }

    /// Whether an object whose making was announced, and never confirmed, can date from the transaction's time. A late
    /// ctime shows an older object that another program has moved here since, unless undo may have lifted its mode.
    pub(super) fn is_born_in_time(&self, obj: &Obj) -> Result<bool> {
        let late = Timestamp::from(self.own()?.last_active + WELL_PAST);
        let may_be_lifted = self.tree.files.disk.uid() != 0 && self.tree.lifted_mode(&obj.stat).is_some();
        Ok(obj.stat.born <= late && (obj.stat.ctime <= late || may_be_lifted))
    }

    /// Before undo overwrites attributes that another program has set since the seal, or may have set under a cover, this keeps a note of them.
    pub(super) fn keep_attributes(
        &self,
        obj: &Obj,
        present: &Attributes,
        target: &Attributes,
        dirty: &mut Dirty,
    ) -> Result<()> {
        let ownership = |it: &Attributes| (it.mode, it.uid, it.gid);
        if ownership(present) != ownership(target) && self.tree.log.is_suspect(obj.id())? {
            return self.rescue_attributes(obj, present, dirty);
        }
        let own = self.own()?;
        let Some(Seal { attributes: mut sealed, .. }) = self.seal(&own, obj.id())? else { return Ok(()) };
        // A directory's mtime is nobody's work, and a written file's has been rescued with its contents.
        if obj.is_dir() || self.tree.log.has_role(obj.id(), self.tree.view.xid(), Role::Written)? {
            sealed.mtime = present.mtime;
        }
        if present.would_lose_a_change(&sealed, target) { self.rescue_attributes(obj, present, dirty) } else { Ok(()) }
    }

    /// Whether an undo that a crash interrupted may have changed `obj`.
    pub(super) fn may_have_touched(&self, obj: &Obj) -> Result<bool> {
        let interrupted = self.own()?.undo_began.filter(|&began| began < self.tree.files.opened_at);
        Ok(interrupted.is_some_and(|began| obj.stat.ctime >= (began - CLOCK_LAG).into()))
    }

    fn seal(&self, own: &TransactionInfo, id: Id) -> Result<Option<Seal>> {
        let image =
            if own.was_prepared { self.tree.log.logged_image(Key::Seal(id, self.tree.view.xid()))? } else { None };
        Ok(image.as_deref().map(Seal::decode).transpose()?)
    }

    fn compare(&self, file: &Obj, seal: &Seal) -> Result<Finding> {
        let differs = || -> Result<bool> {
            if (file.stat.size, file.stat.mtime) != (seal.attributes.size, seal.attributes.mtime)
                || self.tree.log.has_made(file.id())? && self.tree.attributes(file)? != seal.attributes
            {
                return Ok(true);
            }
            seal.hash.map_or(Ok(file.stat.ctime > seal.ctime), |hash| Ok(self.tree.hash(file)? != hash))
        };
        match differs() {
            // A purge cannot lift the mode of a file in order to read it.
            Err(Error::Engine(undo_txn::Error::Again)) if self.own()?.phase == undo_txn::Phase::Reverted => {
                Ok(Finding::Unknown)
            }
            differs => Ok(if differs? { Finding::Edited } else { seal.finding }),
        }
    }

    /// Whether the mtime of `file` is well past the transaction's last record. It shows no edit if undo has stamped it,
    /// or if a later transaction has taken the file over.
    fn is_late(&self, own: &TransactionInfo, file: &Obj) -> Result<bool> {
        let (log, now) = (&self.tree.log, self.tree.files.disk.now().into());
        Ok(is_written_after(&file.stat, (own.last_active + WELL_PAST).into(), now)
            && !log.is_stamp(self.tree.view.xid(), file.stat.mtime)?
            && log.logged_image(Key::Object(file.id()))?.is_some())
    }
}
