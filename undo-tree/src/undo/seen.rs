//! What the store expects of each file that a transaction has made or written. Anything else is another program's edit.
//!
//! These notes are not logged, so a crash loses them. [`super::edits`] weighs them with the other evidence.

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use undo_disk::{Id, Obj, Stat};
use undo_format::image::Finding;
use undo_format::key::Role;
use undo_state::Timestamp;
use undo_table::{Scratch, Table};
use undo_txn::Xid;

use super::Edits;
use crate::Result;
use crate::namespace::tree::Tree;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Expected {
    /// This size and mtime, and also this ctime if undo was the last to look at the file.
    Version(u64, Timestamp, Option<Timestamp>),
    /// No write after this time, up to which a command's supervisor has accounted for all.
    NoWriteAfter(Timestamp),
    /// A command may be writing the file.
    Anything,
    /// The store has changed the file, and an error has hidden the result.
    Lost,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Note {
    expected: Expected,
    /// Whose bytes the file holds, if it is as expected.
    finding: Finding,
}

impl Note {
    /// For a file that undo has just looked at or changed.
    pub(super) fn of_undo(stat: &Stat, finding: Finding) -> Note {
        Note { expected: Expected::Version(stat.size, stat.mtime, Some(stat.ctime)), finding }
    }

    pub(super) fn is_undos(self) -> bool {
        matches!(self.expected, Expected::Version(.., Some(_)) | Expected::Lost)
    }

    /// Whether anyone has changed the file in any way since undo last looked at it.
    pub(super) fn is_stale(self, stat: &Stat) -> bool {
        matches!(self.expected, Expected::Version(.., Some(ctime)) if ctime != stat.ctime)
    }

    pub(super) fn judge(self, stat: &Stat, now: Timestamp) -> Finding {
        let news = match self.expected {
            Expected::Version(size, mtime, _) if (size, mtime) != (stat.size, stat.mtime) => Finding::Edited,
            Expected::NoWriteAfter(time) if is_written_after(stat, time, now) => Finding::Edited,
            Expected::Version(..) | Expected::NoWriteAfter(_) => Finding::Own,
            Expected::Anything | Expected::Lost => Finding::Unknown,
        };
        self.finding.max(news)
    }

    /// For a file that a command may write from now on.
    fn lent(self, stat: &Stat, now: Timestamp) -> Note {
        let finding = if self.expected == Expected::Anything { self.finding } else { self.judge(stat, now) };
        Note { expected: Expected::Anything, finding }
    }
}

/// Whether `stat` shows a write after `time`. An mtime in the future was set on purpose, so it shows none.
pub(super) fn is_written_after(stat: &Stat, time: Timestamp, now: Timestamp) -> bool {
    stat.ctime > time && stat.mtime > time && stat.mtime <= now
}

#[derive(Debug)]
struct Notes {
    table: Table<Id, Note>,
    scratch: Scratch,
    /// What a file with no note counts as when it is first written. An error may have cost the note that it had.
    baseline: Finding,
}

/// The notes of each transaction.
#[derive(Debug, Default)]
pub struct Seen(Mutex<HashMap<Xid, Notes>>);

impl Seen {
    /// Call it when the transaction is purged.
    pub fn forget(&self, xid: Xid) {
        self.0.lock().remove(&xid);
    }

    /// Runs `work` on the transaction's notes, if it has any. A failure must stop neither a write nor its undo, so it
    /// costs only the notes.
    fn with<T>(&self, xid: Xid, work: impl FnOnce(&mut Table<Id, Note>) -> Result<Option<T>>) -> Option<T> {
        let mut all = self.0.lock();
        let notes = all.get_mut(&xid)?;
        work(&mut notes.table).unwrap_or_else(|error| {
            tracing::warn!(%xid, %error, "a rollback may now keep another program's edit without naming it");
            (notes.table, notes.baseline) = (Table::new(&notes.scratch), Finding::Unknown);
            None
        })
    }

    pub(super) fn get(&self, xid: Xid, file: Id) -> Option<Note> {
        self.with(xid, |notes| Ok(notes.get(&file)?))
    }

    fn baseline(&self, xid: Xid) -> Finding {
        self.0.lock().get(&xid).map_or(Finding::Own, |notes| notes.baseline)
    }

    /// Replaces the file's note, if it has one.
    fn revise(&self, xid: Xid, file: Id, revise: impl FnOnce(Note) -> Note) {
        self.with(xid, |notes| Ok(notes.get(&file)?.map(|note| notes.insert(&file, &revise(note))).transpose()?));
    }

    /// Call it when the store has changed `file`, and cannot note the result.
    pub(super) fn lose_track(&self, file: Id) {
        let all: Vec<Xid> = self.0.lock().keys().copied().collect();
        all.into_iter().for_each(|xid| self.revise(xid, file, |note| Note { expected: Expected::Lost, ..note }));
    }

    /// [`crate::external::Request::Vouch`].
    pub fn vouch(&self, xid: Xid, file: Id, time: Timestamp) {
        self.revise(xid, file, |note| Note { expected: Expected::NoWriteAfter(time), ..note });
    }

    /// [`crate::external::Request::Resume`].
    pub fn resume(&self, xid: Xid, file: Id, mtime: Timestamp, now: Timestamp) {
        self.revise(xid, file, |note| {
            let is_edited = matches!(note.expected, Expected::NoWriteAfter(time) if time < mtime && mtime <= now);
            Note { expected: Expected::Anything, finding: if is_edited { Finding::Edited } else { note.finding } }
        });
    }

    /// [`crate::external::Request::Contest`].
    pub fn contest(&self, xid: Xid, file: Id) {
        self.revise(xid, file, |note| Note { finding: Finding::Edited, ..note });
    }
}

impl Tree<'_> {
    pub(super) fn put_note(&self, file: Id, note: Note) {
        let (seen, xid) = (self.files.part::<Seen>(), self.view.xid());
        let mut all = seen.0.lock();
        if !all.contains_key(&xid) {
            // A transaction that needs no purge leaves its notes behind. Sweeping them out only when the table is
            // full keeps the cost constant, however many wait for their purge.
            if all.len() == all.capacity() {
                all.retain(|&other, _| self.view.transaction(other).is_some());
                let left = all.len();
                all.reserve(left);
            }
            let scratch = self.files.scratch();
            all.insert(xid, Notes { table: Table::new(&scratch), scratch, baseline: Finding::Own });
        }
        drop(all);
        seen.with(xid, |notes| Ok(notes.insert(&file, &note).map(Some)?));
    }

    /// Call it when a command has made a file in the view's transaction.
    pub fn note_made_by_command(&self, file: Id) {
        self.put_note(file, Note { expected: Expected::Anything, finding: Finding::Own });
    }

    /// Call it before a command may write `file`.
    pub fn lend(&self, file: &Obj) {
        let (seen, xid, now) = (self.files.part::<Seen>(), self.view.xid(), self.files.disk.now().into());
        let first = || Note { expected: Expected::Anything, finding: seen.baseline(xid) };
        self.put_note(file.id(), seen.get(xid, file.id()).map_or_else(first, |note| note.lent(&file.stat, now)));
    }

    /// Call it before a command may set the mtime of `file`.
    pub fn lend_mtime(&self, file: &Obj) {
        let now = self.files.disk.now().into();
        self.files.part::<Seen>().revise(self.view.xid(), file.id(), |note| note.lent(&file.stat, now));
    }

    /// Hands what is known of `file` over to its seal, which also shows an edit that keeps the size and the mtime.
    pub fn note_sealed(&self, file: &Obj) -> Finding {
        let finding = Edits { tree: self }.noted(file);
        self.put_note(file.id(), Note { expected: Expected::Version(file.stat.size, file.stat.mtime, None), finding });
        finding
    }

    /// Call it before a file that the store has filled gets its name.
    pub fn note_made(&self, file: &Obj) -> Result<()> {
        let stat = file.node.stat()?;
        let note = Note { expected: Expected::Version(stat.size, stat.mtime, None), finding: Finding::Own };
        self.put_note(file.id(), note);
        Ok(())
    }

    /// Runs `write`, with which the view's transaction writes or dates `file`.
    pub fn watch_write<T>(&self, file: &Obj, write: impl FnOnce() -> T) -> Result<T> {
        let (before, now) = (file.node.stat()?, self.files.disk.now().into());
        let note = self.files.part::<Seen>().get(self.view.xid(), file.id());
        let finding =
            note.map_or_else(|| self.files.part::<Seen>().baseline(self.view.xid()), |note| note.judge(&before, now));
        let written = write();
        let note = |after: &Stat| {
            self.put_note(file.id(), Note { expected: Expected::Version(after.size, after.mtime, None), finding });
        };
        self.note_change(file, &before, note).map(|()| written)
    }

    /// Notes that undo has changed `file`, even in part, so that the change does not pass for an edit. `file.stat` must
    /// be from before the change.
    pub(super) fn note_undone(&self, file: &Obj) -> Result<()> {
        let seen = self.files.part::<Seen>();
        if seen.0.lock().is_empty() {
            return Ok(());
        }
        let now = self.files.disk.now().into();
        self.note_change(file, &file.stat, |after| {
            seen.revise(self.view.xid(), file.id(), |note| Note::of_undo(after, note.judge(&file.stat, now)));
        })
    }

    /// Gives the file's new state to `note`, for the view's transaction, and then updates the other writers' notes.
    fn note_change(&self, file: &Obj, before: &Stat, note: impl FnOnce(&Stat)) -> Result<()> {
        let noted = file.node.stat().map_err(Into::into).and_then(|after| {
            note(&after);
            self.tell_other_writers(file.id(), before, &after)
        });
        noted.inspect_err(|_| self.files.part::<Seen>().lose_track(file.id()))
    }

    /// A transaction can take a file over while an aborted one has blocks of it yet to restore. Neither must take the
    /// other's change for an edit.
    fn tell_other_writers(&self, file: Id, before: &Stat, after: &Stat) -> Result<()> {
        let now = self.files.disk.now().into();
        for other in if self.view.has_aborted() && !self.view.is_alone() { self.log.lockers(file)? } else { Vec::new() }
        {
            if other.xid != self.view.xid() && self.log.has_role(file, other.xid, Role::Written)? {
                self.files.part::<Seen>().revise(other.xid, file, |note| match note.expected {
                    Expected::Anything => note,
                    _ if note.is_undos() => Note::of_undo(after, note.judge(before, now)),
                    _ => Note {
                        expected: Expected::Version(after.size, after.mtime, None),
                        finding: note.judge(before, now),
                    },
                });
            }
        }
        Ok(())
    }
}
