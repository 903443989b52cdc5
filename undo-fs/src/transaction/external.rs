//! What a transaction does for another process that changes files in it.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use undo_disk::{Id, Identity};
use undo_format::attributes::Extent;
use undo_format::key::{Mtimes, blanket_announcement};
use undo_ignore::Patterns;
use undo_tree::external::contents::SaveAhead;
use undo_tree::external::{External, Failure, Request, Subject};
use undo_tree::undo::Seen;
use undo_tree::write::Plannable;
use undo_tree::write::copier::Pace;
use undo_tree::write::covers::Covers;
use undo_tree::write::direct_readers::DirectReaders;
use undo_tree::write::planner::Cursor;
use undo_txn::Xid;

use super::Transaction;
use crate::Result;

impl Transaction {
    fn admit_command(&mut self) {
        if self.writer.undone.is_none() {
            self.writer.undone = Some(self.inner.resource().part::<DirectReaders>().add(self.inner.xid()));
            // Only the supervisor knows which paths a cover must leave out.
            self.writer.ahead.excluded = None;
        }
    }

    /// Does something for another process.
    fn serve(&mut self, pace: Pace, request: &impl Plannable) -> Result<Option<Cursor>, Failure> {
        self.admit_command();
        let outcome = self.drive_at(pace, std::slice::from_ref(request), None).map_err(Failure::from);
        if let Err(Failure::TimedOut(_)) = outcome {
            // After one timeout no lock is waited for. Otherwise a command that goes on to a thousand locked files
            // would wait for each.
            self.set_lock_timeout(Duration::ZERO);
        }
        outcome
    }
}

/// Lets another process change files in the transaction.
///
/// ```
/// use undo_fs::external::{Extent, External, Request, Subject};
///
/// # let root = tempfile::tempdir()?;
/// let file = root.path().join("notes");
/// std::fs::write(&file, "old")?;
/// let store = undo_fs::Store::open(&root)?;
/// let mut txn = store.begin();
/// txn.request(&Request::Expose(Subject::Path("notes".into()), Extent::Content))?;
/// std::fs::write(&file, "new")?; // As another process would.
/// txn.rollback_and_wait()?;
/// assert_eq!(std::fs::read(&file)?, b"old");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl External for Transaction {
    fn root(&self) -> &Path {
        self.root()
    }

    fn xid(&self) -> Xid {
        self.xid()
    }

    fn request(&mut self, request: &Request) -> Result<(), Failure> {
        let (files, id) = (self.inner.resource(), |file: &Identity| Id::new(file.ino, file.born));
        match request {
            Request::KeepMtimes(keeps) if !self.has_begun => {
                self.unlogged_mtimes = Some(Mtimes::keeping_old(*keeps));
                return Ok(());
            }
            Request::LogAhead { excluded } => {
                let patterns =
                    Patterns::from_lines(excluded).map_err(|problem| Failure::Fatal(io::Error::other(problem)))?;
                let patterns = files.log_ahead_after.and(Some(patterns));
                self.admit_command();
                self.writer.ahead.excluded = patterns;
                return Ok(());
            }
            // These three requests log nothing, so even a transaction that has failed accepts them.
            Request::Vouch(all, time) => {
                all.iter().for_each(|file| files.part::<Seen>().vouch(self.xid(), id(file), *time));
                return Ok(());
            }
            Request::Resume(file, mtime) => {
                files.part::<Seen>().resume(self.xid(), id(file), *mtime, files.disk.now().into());
                return Ok(());
            }
            Request::Contest(file) => {
                files.part::<Seen>().contest(self.xid(), id(file));
                return Ok(());
            }
            _ => {}
        }
        self.has_partial_files |= matches!(request, Request::Expose(_, Extent::Bytes(_)));
        let served = self.serve(Pace::Wait, request).map(drop);
        self.is_making = match request {
            Request::Announce { .. } => self.is_making || served.is_ok(),
            Request::Adopt { .. } | Request::Retract(_) => served.is_err(),
            _ => self.is_making,
        };
        served
    }

    fn save_ahead(&mut self, file: &Subject, range: Range<u64>) -> Result<u64, Failure> {
        let stopped_at = self.serve(Pace::Yield, &SaveAhead(file, range.clone()))?;
        Ok(stopped_at.map_or(range.end, |cursor| cursor.done.max(range.start)))
    }

    fn heartbeat(&mut self) -> io::Result<()> {
        self.admit_command();
        // Locks do not keep another program from replacing a directory, so paths are resolved afresh now and then.
        self.writer.parents.clear();
        let mut beat = || {
            self.inner.check()?;
            self.inner.resource().home.must_exist().inspect_err(|error| self.inner.fail(error))?;
            // There may be no worker to do this.
            self.inner.read(|view| {
                view.resource().part::<Covers>().withdraw_lapsed(view)?;
                if self.is_making { Ok(()) } else { view.withdraw(&blanket_announcement(view.xid())) }
            })?;
            self.inner.heartbeat()?;
            // The caller may start a sync of the filesystem next, and a change that had to flush would wait for that.
            let is_due = self.writer.ahead.take_due_flush(self.inner.resource().disk.now());
            if is_due { self.inner.apply(|_, _| Ok(())) } else { Ok(()) }
        };
        beat().map_err(io::Error::other)
    }

    fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.store.lock_descriptor()
    }
}
