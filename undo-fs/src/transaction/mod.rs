//! The handle of a transaction.

mod external;
mod file;
mod operations;
mod retry;
mod seal;

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use undo_disk::Identity;
use undo_format::image::WELL_PAST;
use undo_format::key::{Key, Mtimes};
use undo_tree::namespace::files::Files;
use undo_tree::read::Viewpoint;
use undo_tree::read::versions::Versions;
use undo_tree::write::copier::Pace;
use undo_tree::write::covers::Covers;
use undo_tree::write::planner::{Cursor, Planner};
use undo_tree::write::{Plannable, Writer, may_be_promised};
use undo_txn::{Rollback, Xid};

use crate::archive::sealing::Decision;
use crate::archive::undecided::Diffs;
use crate::archive::{self, ArchiveLock, Edit, Keep};
use crate::nodes::notice::Announcement;
use crate::origin::{Origins, Registration};
use crate::{ErrorKind, Op, Origin, Reader, Result, Store};
pub use file::File;
pub(crate) use retry::Race;

/// A set of changes that happen wholly or not at all. Dropping it rolls it back.
///
/// An operation that is refused before it changes anything, such as an `unlink` of a missing file, leaves it usable.
/// After any other failure it accepts only a rollback, whole or to a savepoint: see [`Transaction::check`]. That goes for
/// a batch that stops halfway, a lock that cannot be had, and an [`Op::Expect`] that is not met.
///
/// Changes that are given to [`Transaction::apply`] together share one flush of the log. A loop of single changes soon
/// [logs ahead](crate::Options::log_ahead_after), and then needs few too.
#[derive(Debug)]
pub struct Transaction {
    inner: undo_txn::Transaction<Files>,
    writer: Writer,
    /// Whether the transaction has let another process write to a file that was saved only in part.
    has_partial_files: bool,
    /// Whether another process may have made an object that is not yet adopted.
    is_making: bool,
    has_had_savepoint: bool,
    origin: Option<Registration>,
    archiving: Archiving,
    /// Whether the transaction has been asked for any change, and so may have logged something.
    has_begun: bool,
    /// A choice of mtimes that waits for the first change, so that a transaction which makes none costs nothing.
    unlogged_mtimes: Option<Mtimes>,
    race: Race,
    /// The last field, so that the store closes only after the rollback that dropping `inner` makes.
    store: Store,
}

/// Whether a transaction is to leave an entry in the archive.
#[derive(Debug)]
enum Archiving {
    No,
    /// An entry is wanted. The tag is logged with the first change, so a transaction that makes none costs nothing.
    Wanted(Keep, Vec<u8>),
    /// No entry is wanted, and a rollback keeps no discarded files either. This choice is logged with the first change.
    NotEvenDiscards,
    Logged,
}

impl Transaction {
    pub(crate) fn new(inner: undo_txn::Transaction<Files>, store: Store) -> Self {
        Transaction {
            writer: Writer::new(&inner),
            inner,
            has_partial_files: false,
            is_making: false,
            has_had_savepoint: false,
            origin: None,
            archiving: Archiving::No,
            has_begun: false,
            unlogged_mtimes: None,
            race: Race::default(),
            store,
        }
    }

    /// Its number.
    pub fn xid(&self) -> Xid {
        self.inner.xid()
    }

    /// See [`crate::Store::root`].
    pub fn root(&self) -> &Path {
        self.inner.resource().disk.path()
    }

    /// Overrides [`crate::Options::instant_abort_threshold`].
    pub fn set_instant_abort_threshold(&mut self, bytes: u64) {
        self.inner.set_instant_abort_threshold(bytes);
    }

    /// Overrides [`crate::Options::lock_timeout`].
    pub fn set_lock_timeout(&mut self, timeout: Duration) {
        self.inner.set_lock_timeout(timeout);
    }

    /// Lowers [`crate::Options::max_undo_bytes`] for this transaction. It cannot raise it.
    pub fn limit_undo_bytes(&mut self, bytes: u64) {
        self.inner.limit_undo_bytes(bytes);
    }

    /// Says whether the next changes are for someone with fewer rights than this process. A `put` then drops the old
    /// file's setuid and setgid bits, and the root's own mode, owner and xattrs cannot be changed.
    pub fn restrict(&mut self, is_restricted: bool) {
        self.writer.is_restricted = is_restricted;
    }

    /// Says which process works in the transaction, for [`crate::Store::origin`].
    pub fn set_origin(&mut self, pid: u32, command: &str) {
        let files = self.inner.resource();
        self.origin = None;
        self.origin = Some(files.part::<Origins>().add(self.xid(), Origin::new(pid, command, files.disk.now())));
    }

    /// Makes a change fail with [`crate::ErrorKind::Cancelled`] once `is_cancelled` says so. It is asked between the
    /// batches of a change, and every 50 ms while one waits for a lock.
    pub fn cancel_when(&mut self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) {
        self.inner.cancel_when(is_cancelled);
    }

    /// Reads the committed state with this transaction's changes.
    pub fn reader(&self) -> Reader<'_> {
        Reader::new(Viewpoint::Open(self.inner.reader())).noting(&self.race)
    }

    /// Reads a whole file: see [`Transaction::reader`].
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.reader().read(path)
    }

    /// See [`Reader::read_to_string`].
    pub fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        self.reader().read_to_string(path)
    }

    /// See [`Reader::exists`].
    pub fn exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        self.reader().exists(path)
    }

    fn drive(&mut self, ops: &[impl Plannable], source: Option<&mut dyn Read>) -> Result<()> {
        self.drive_at(Pace::Wait, ops, source).map(drop)
    }

    /// See [`Writer::run`].
    fn drive_at(
        &mut self,
        pace: Pace,
        ops: &[impl Plannable],
        source: Option<&mut dyn Read>,
    ) -> Result<Option<Cursor>> {
        self.forget_diff();
        if let Archiving::Wanted(keep, tag) = &self.archiving {
            self.inner.plan(|plan| archive::tag::log(plan, *keep, tag))?;
            self.archiving = Archiving::Logged;
        } else if let Archiving::NotEvenDiscards = self.archiving {
            self.inner.plan(|plan| plan.lock(&Key::Unkept(plan.xid()).encode()))?;
            self.archiving = Archiving::No;
        }
        if let Some(mtimes) = self.unlogged_mtimes {
            self.inner.plan(|plan| plan.lock(&Key::Mtimes(plan.xid(), mtimes).encode()))?;
        }
        (self.has_begun, self.unlogged_mtimes) = (true, None);
        self.writer.run(&mut self.inner, ops, source, pace).inspect_err(|error| self.race.note(error))
    }

    /// Drops the diff that is being paged through, so that no page after a change shows the state before it.
    fn forget_diff(&self) {
        self.inner.resource().part::<Diffs>().forget(self.xid());
    }

    /// Has the transaction leave an entry with this `tag` in the [`archive`], unless it changes nothing in the end.
    /// Call it before the first change.
    pub fn keep(&mut self, keep: Keep, tag: Vec<u8>) {
        self.archiving = Archiving::Wanted(keep, tag);
    }

    /// Has a rollback delete what it knows to be the transaction's own work, and not keep it among the
    /// [discarded files](undo_home::discarded_dir). Call it before the first change.
    pub fn keep_nothing(&mut self) {
        self.archiving = Archiving::NotEvenDiscards;
    }

    /// Adds what is known only at the end to the entry of a transaction that is [kept](Transaction::keep), in place of
    /// any earlier epilogue. Call it after the last change.
    pub fn set_epilogue(&mut self, epilogue: &[u8]) -> Result<()> {
        match self.archiving {
            Archiving::Logged => self.inner.plan(|plan| archive::tag::log_epilogue(plan, epilogue)),
            Archiving::No | Archiving::NotEvenDiscards | Archiving::Wanted(..) => Ok(()),
        }
    }

    /// Applies changes that may take things out of entries. The lock must be held until the transaction is decided.
    pub fn edit(&mut self, _: &ArchiveLock, edits: &[Edit]) -> Result<()> {
        self.writer.parents.clear();
        self.drive(edits, None)
    }

    /// Runs `plan`, which may take locks, with the directories that earlier calls have resolved.
    pub(crate) fn with_planner<T>(&mut self, plan: impl Fn(&Planner) -> Result<T>) -> Result<T> {
        self.inner.plan(|engines| {
            let planner = Planner::new(engines);
            planner.parents.replace(std::mem::take(&mut self.writer.parents));
            let value = plan(&planner)?;
            self.writer.parents = planner.parents.take();
            self.writer.parents.shrink();
            Ok(value)
        })
    }

    /// Marks a file that the transaction changes or displaces as the output of a build, as `external::Request::Built`
    /// does for another process.
    pub fn mark_built(&mut self, file: Identity) -> Result<()> {
        self.with_planner(|planner| planner.mark_built(file))
    }

    /// Applies operations in order. [`crate::Error::index`] says which one failed.
    pub fn apply(&mut self, ops: &[Op]) -> Result<()> {
        self.drive(ops, None)
    }

    /// Applies a `Create`, `Put` or `Write` with data of any size from `source`, in place of its own.
    pub fn apply_from(&mut self, op: Op, mut source: impl Read) -> Result<()> {
        const PART: u64 = 4 << 20;
        let (path, mut offset) = match op {
            Op::Create { .. } | Op::Put { .. } => return self.drive(&[op], Some(&mut source)),
            Op::Write { path, offset, .. } => (path, offset),
            _ => return Err(op.blame(0, crate::Error::Invalid("it takes no stream"))),
        };
        loop {
            let mut data = Vec::new();
            let read = source.by_ref().take(PART).read_to_end(&mut data);
            let part = Op::Write { path: path.clone(), data, offset };
            let len = read.map_err(|error| part.blame(0, error.into())).inspect_err(|error| self.fail(error))? as u64;
            // Even a plain refusal fails the transaction, since the source has been consumed and earlier parts may be
            // written.
            self.apply(&[part]).inspect_err(|error| self.fail(error))?;
            offset = offset.map(|offset| offset + len);
            if len < PART {
                return Ok(());
            }
        }
    }

    /// Marks the transaction as failed, as a failed change would.
    pub fn fail(&mut self, cause: &dyn std::fmt::Display) {
        self.inner.fail(cause);
    }

    /// Returns an error if the transaction has failed.
    pub fn check(&self) -> Result<()> {
        self.inner.check()
    }

    /// Marks the present state. A name may be used again, and then means its newest use.
    pub fn savepoint(&mut self, name: &str) -> Result<()> {
        self.writer.parents.clear();
        self.has_had_savepoint = true;
        self.inner.savepoint(name)
    }

    /// Undoes the changes since a savepoint, and lets a failed transaction go on. The savepoint and all locks stay.
    pub fn rollback_to(&mut self, name: &str) -> Result<()> {
        self.writer.parents.clear();
        self.forget_diff();
        self.inner.resource().part::<Versions>().note_rewind(self.xid());
        self.inner.rollback_to(name)
    }

    /// Forgets a savepoint and those after it. The changes stay.
    pub fn release(&mut self, name: &str) -> Result<()> {
        self.inner.release(name)
    }

    /// Makes the changes durable and visible. After any error but [`crate::ErrorKind::OutcomeUnknown`] they are
    /// rolled back.
    pub fn commit(mut self) -> Result<()> {
        self.before_committing().and_then(|()| self.decide())
    }

    fn before_committing(&mut self) -> Result<()> {
        let disk = self.inner.resource().disk.clone();
        // Observing waits for no disk, so a sync of the whole filesystem goes on beside it.
        let syncs_early = matches!(self.archiving, Archiving::Logged)
            && self.writer.exposed.is_everything()
            && disk.syncfs_reports_errors();
        let mut early = syncs_early.then(|| std::mem::take(&mut self.writer.exposed));
        self.sync_exposed()?;
        if let Archiving::Logged = self.archiving {
            archive::recorded::take_in_earlier(self.store.archive().0);
            let logs_only_old_bytes = !self.has_had_savepoint && !self.writer.ahead.has_covered_bytes();
            let decision = Decision::Commit { logs_only_old_bytes };
            let (files, mut observed, mut synced) = (self.store.files(), Ok(()), Ok(()));
            let mut observe = || {
                observed =
                    archive::sealing::before_deciding(&mut self.inner, decision, self.writer.ahead.has_flushed());
            };
            let mut sync = || synced = early.take().map_or(Ok(()), |exposed| files.sync(exposed));
            if syncs_early {
                disk.side_by_side(&mut observe, &mut sync)
            } else {
                observe()
            }
            observed.and(synced)?;
            self.inner.plan(|plan| archive::tag::number(plan))?;
        }
        Ok(())
    }

    fn decide(self) -> Result<()> {
        let announcement = Announcement::of(self.reader(), self.xid());
        self.inner.commit().map(|()| announcement.make())
    }

    /// Applies `ops` and commits. See [`Store::apply`], which this is if the transaction has done nothing else.
    pub fn commit_with(mut self, ops: &[Op]) -> Result<()> {
        self.writer.promises = !self.has_begun && matches!(self.archiving, Archiving::No | Archiving::NotEvenDiscards);
        let _committer = (self.writer.promises && may_be_promised(ops)).then(|| self.inner.committer());
        let began = self.inner.resource().disk.now();
        let ready = self.apply(ops).and_then(|()| {
            // Redo takes a change that comes long after its record for another program's.
            let is_slow =
                self.writer.promises && !(began..began + WELL_PAST / 2).contains(&self.inner.resource().disk.now());
            if is_slow { self.inner.force() } else { Ok(()) }.and_then(|()| self.before_committing())
        });
        // The batch may be promised, and only an explicit rollback says whether that is taken back.
        if let Err(error) = ready {
            return match self.rollback() {
                Err(unknown) if unknown.kind() == ErrorKind::OutcomeUnknown => Err(unknown),
                Err(pending) if error.kind() != ErrorKind::OutcomeUnknown => {
                    tracing::error!(%pending, "a batch that has failed is rolled back, but not yet reverted");
                    Err(error)
                }
                _ => Err(error),
            };
        }
        self.decide()
    }

    /// Makes the changes durable, and leaves the decision to [`crate::Store::commit_prepared`] or
    /// [`crate::Store::rollback_prepared`], after any number of crashes.
    ///
    /// On success, or if the outcome is unknown, this handle is spent: dropping it does nothing, and its methods
    /// fail. After any other error the transaction has failed, and can be rolled back.
    pub fn prepare(&mut self, gid: &str) -> Result<()> {
        self.sync_exposed()?;
        if let Archiving::Logged = self.archiving {
            archive::sealing::before_deciding(&mut self.inner, Decision::Prepare, self.writer.ahead.has_flushed())?;
        }
        seal::seal(&mut self.inner)?;
        if let Some(origin) = &self.origin {
            self.inner.plan(|plan| origin.log(plan))?;
        }
        self.inner.prepare(gid)
    }

    /// Has the next sync take in what another program was allowed to change.
    fn sync_exposed(&mut self) -> Result<()> {
        if self.has_begun {
            self.inner.read(|view| view.resource().part::<Covers>().withdraw_own(view))?;
        }
        self.writer.copier.stop();
        if self.has_partial_files {
            undo_tree::undo::note_writers(&mut self.inner)?;
        }
        if self.writer.exposed.is_empty() {
            return Ok(());
        }
        self.inner.apply_unflushed(|_, dirty| {
            dirty.absorb(std::mem::take(&mut self.writer.exposed));
            Ok(())
        })?;
        if self.inner.resource().disk.syncfs_reports_errors() {
            return Ok(());
        }
        // Here `syncfs` does not report lost writes, so each file gets a sync of its own. Forcing first makes those
        // cheap.
        self.inner.force()?;
        seal::sync_each_file(&mut self.inner)
    }

    /// Undoes the changes. From its return every call through the store sees the committed state.
    ///
    /// From the instant-abort threshold up it takes constant time, and the directory itself is restored later.
    pub fn rollback(self) -> Result<Rollback> {
        self.inner.rollback()
    }

    /// Like [`Transaction::rollback`], but returns only when the directory itself is durably restored.
    pub fn rollback_and_wait(self) -> Result<Rollback> {
        self.inner.rollback_and_wait()
    }
}
