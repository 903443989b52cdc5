//! The handle of an open store.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use undo_entry::Outcome;
use undo_format::key::{Key, Mtimes};
use undo_tree::namespace::files::Files;
use undo_tree::read::Viewpoint;
use undo_tree::read::listing::Listings;
use undo_tree::read::observers::Observers;
use undo_tree::undo::Discards;
use undo_txn::backlog::Task;
use undo_txn::{Engine, Phase, Rollback, Status, TransactionStatus, Xid};
use undo_worker::Pool;

use crate::archive::hook::HasArchive;
use crate::archive::undecided::Diffs;
use crate::archive::{Archive, tag};
use crate::nodes::Nodes;
use crate::nodes::notice::Announcement;
use crate::{Error, Op, Options, Reader, Result, Transaction};

/// The most paths that [`Store::rescued`] returns.
const MAX_RESCUED: usize = 10_000;
/// How long closing goes on with clean-up, so that a daemon which stops just after a commit leaves the store idle.
const PATIENCE: Duration = Duration::from_millis(300);

/// A directory tree with transactions. Clones share it, and any thread may use it.
///
/// It stays open while a clone or a [`Transaction`] of it lives. Dropping the last of them [drains](Store::drain), so that
/// other programs find the committed state, and can only log a failure. [`Store::close`] reports it.
/// [`Options::drain_on_close`] leaves the undo to the next opening.
#[derive(Clone, Debug)]
pub struct Store(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    engine: Engine<Files>,
    pool: Option<Pool<Files>>,
    drain_on_close: bool,
    is_closed: bool,
}

impl Shared {
    fn mend_links(&self) {
        let files = self.engine.resource();
        if let Some(outside) = &files.home.outside {
            // In doubt the links are put back.
            let is_recorded = || crate::archive::recorded::is_under_way(files).unwrap_or(false);
            outside.mend(self.engine.status().transactions.iter().any(undo_home::is_unfinished), is_recorded);
        }
    }

    fn drain(&self) -> Result<()> {
        self.engine.drain()?;
        if self.engine.resource().archive().has_given_way.swap(false, Ordering::Relaxed) {
            self.engine.erase_finished()?;
        }
        self.expire_discarded()
    }

    fn expire_discarded(&self) -> Result<()> {
        let files = self.engine.resource();
        files.part::<Discards>().expire(files, &|xid| self.is_purged(xid))
    }

    fn is_purged(&self, xid: Xid) -> bool {
        self.engine.status().transactions.iter().all(|txn| txn.xid != xid)
    }

    fn shrink(&self) -> Result<()> {
        if self.engine.status().transactions.is_empty() {
            self.engine.resource().reserve.trim()?;
        }
        self.engine.shrink()
    }

    /// Takes each step even if an earlier one has failed. Returns the first error, and logs the others.
    fn close(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        let drained = if self.drain_on_close { self.drain() } else { Ok(()) };
        self.pool = None;
        let shrunk = self.shrink();
        let flushed = self.engine.flush().and_then(|()| {
            let files = self.engine.resource();
            Ok(undo_home::owner::hand_over(&files.home, &*files.disk, || finish_clean_up(&self.engine))?)
        });
        self.mend_links();
        if let Some(outside) = &self.engine.resource().home.outside {
            undo_home::sweep_beside(outside.path());
        }
        let mut errors = [drained, flushed, shrunk].into_iter().filter_map(Result::err);
        let first = errors.next();
        errors.for_each(|error| warn_of_unclean_close(&error));
        first.map_or(Ok(()), Err)
    }
}

/// Returns whether nothing is left to finish. It reverts nothing, and gives up on a long clean-up.
fn finish_clean_up(engine: &Engine<Files>) -> bool {
    if engine.backlog().pending(Task::Revert).next().is_some() {
        return false;
    }
    let started = Instant::now();
    undo_worker::purge_while(engine, &|| started.elapsed() < PATIENCE);
    engine.status().transactions.is_empty() && engine.read(|_| Ok(())).is_ok()
}

fn warn_of_unclean_close(error: &Error) {
    tracing::warn!(%error, "the store was not closed cleanly; the next opening does what is left");
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            warn_of_unclean_close(&error);
        }
    }
}

impl Store {
    /// Opens the store of `root` with default [`Options`], making both if need be.
    pub fn open(root: impl AsRef<Path>) -> Result<Store> {
        Options::default().open(root)
    }

    pub(crate) fn files(&self) -> &Files {
        self.0.engine.resource()
    }

    /// The descriptor that bears the store's lock. No other process can open the store while a copy of it is open.
    #[doc(hidden)]
    pub fn lock_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.files().home.watch.as_ref().map(|watch| watch.as_fd())
    }

    pub(crate) fn start(engine: Engine<Files>, workers: usize, drain_on_close: bool) -> Result<Store> {
        // Descriptors are set aside now: recovery may have left undo pending, and the program has yet to open its own
        // files.
        engine.resource().disk.hold_descriptors();
        let pool = Some(Pool::start(&engine, workers)?);
        let store = Store(Arc::new(Shared { engine, pool, drain_on_close, is_closed: false }));
        store.files().home.note_root(store.root());
        store.mend_links();
        store.replenish();
        Ok(store)
    }

    /// Does what dropping the store does, and reports a failure. The next opening does whatever is left.
    ///
    /// While another clone or a transaction lives, it drains and flushes likewise, and the store stays open for them.
    pub fn close(self) -> Result<()> {
        match Arc::try_unwrap(self.0) {
            Ok(mut last) => last.close(),
            Err(shared) => {
                let store = Store(shared);
                let drained = if store.0.drain_on_close { store.drain() } else { Ok(()) };
                drained.and(store.0.engine.flush())
            }
        }
    }

    /// Sets aside space and descriptors for undo, unless undo is pending and may need them now. Also drops the listings
    /// and diffs that readers have left.
    fn replenish(&self) {
        let (files, undo_is_pending) = (self.files(), || !self.0.engine.backlog().is_empty());
        files.reserve.replenish(undo_is_pending);
        if !undo_is_pending() {
            files.disk.hold_descriptors();
            files.handles.set_budget(files.disk.handle_budget());
        }
        files.part::<Listings>().prune();
        files.part::<Diffs>().prune(|| {
            let is_open = |txn: &TransactionStatus| matches!(txn.phase, Phase::Active | Phase::Prepared);
            self.status().transactions.into_iter().filter(is_open).map(|txn| txn.xid).collect()
        });
    }

    /// The root's absolute path.
    pub fn root(&self) -> &Path {
        self.files().disk.path()
    }

    /// The absolute path of the store's own directory: the root's `.undo`, or one outside the root.
    pub fn dir(&self) -> PathBuf {
        self.files().home.path(self.root())
    }

    /// For a store outside its tree: puts back the links in `.undo` and the root's xattr, if another program has
    /// changed them. Opening, [`Store::drain`] and closing do so too. During a recording, a `.undo` that is gone stays
    /// gone unless it is needed.
    pub fn mend_links(&self) {
        self.0.mend_links();
    }

    /// Starts a transaction.
    pub fn begin(&self) -> Transaction {
        self.replenish();
        Transaction::new(self.0.engine.begin(), self.clone())
    }

    /// Applies `ops` as one transaction, and commits it.
    ///
    /// A small batch of `Put`, `Create` and `Unlink` waits for the disk once, and not three times: up to 32 operations on
    /// different names, with up to 256 KiB. Its bytes are then durable in the log, and in the files within about 100 ms,
    /// or when the store is drained or closed. If the power fails before that, the next opening writes them again.
    pub fn apply(&self, ops: &[Op]) -> Result<()> {
        self.begin().commit_with(ops)
    }

    /// Reads the committed state.
    pub fn reader(&self) -> Reader<'_> {
        Reader::new(Viewpoint::Committed(&self.0.engine))
    }

    /// Reads a whole file: see [`Store::reader`].
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.reader().read(path)
    }

    /// See [`Reader::read_to_string`].
    pub fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        self.reader().read_to_string(path)
    }

    /// See [`Reader::read_all`].
    pub fn read_all(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Vec<Option<Vec<u8>>>> {
        self.reader().read_all(paths)
    }

    /// See [`Reader::exists`].
    pub fn exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        self.reader().exists(path)
    }

    pub(crate) fn reader_within(&self, xid: Xid) -> Reader<'_> {
        Reader::new(Viewpoint::Within(&self.0.engine, xid))
    }

    /// Reads the committed state with the changes of the transaction that is prepared as `gid`.
    pub fn prepared_reader<'a>(&'a self, gid: &'a str) -> Reader<'a> {
        Reader::new(Viewpoint::Prepared(&self.0.engine, gid))
    }

    /// Reads the committed state by identity, for a caller that caches it.
    pub fn nodes(&self) -> Nodes {
        Nodes::new(self.clone(), None)
    }

    /// Like [`Store::nodes`], with the changes of the transaction that is prepared as `gid`, until that is decided.
    pub fn prepared_nodes(&self, gid: &str) -> Result<Nodes> {
        let xid = self.0.engine.read_prepared(gid, |view| Ok(view.xid()))?;
        Ok(Nodes::new(self.clone(), Some((gid.into(), xid))))
    }

    /// The entries that [kept](Transaction::keep) transactions have left.
    pub fn archive(&self) -> Archive<'_> {
        Archive(&self.0.engine)
    }

    /// Commits the transaction that is prepared as `gid`.
    pub fn commit_prepared(&self, gid: &str) -> Result<()> {
        self.files().home.must_exist()?;
        crate::archive::recorded::take_in_earlier(&self.0.engine);
        let xid = self.0.engine.read_prepared(gid, |view| {
            tag::read(view, Outcome::Committed)?.map(|_| tag::assign_number(view)).transpose().map(|_| view.xid())
        })?;
        let announcement = Announcement::of(self.prepared_reader(gid), xid);
        self.0.engine.commit_prepared(gid).map(|()| announcement.make())
    }

    /// Rolls back the transaction that is prepared as `gid`. With `wait`, the directory is restored on return.
    pub fn rollback_prepared(&self, gid: &str, wait: bool) -> Result<Rollback> {
        self.files().home.must_exist()?;
        let rollback = self.0.engine.rollback_prepared(gid, wait);
        // Observers are told even after an error, which may mean only that the revert is still pending.
        self.files().part::<Arc<Observers>>().announce_rollback(gid);
        rollback
    }

    /// Like [`Store::rollback_prepared`], and says which mtimes files get, whatever a command in the transaction has
    /// asked for. Without `keep_mtimes`, a file of up to 4 MiB whose bytes change gets the present time, so that builds
    /// notice. A file that only comes back, or moves, keeps its mtime either way.
    pub fn rollback_prepared_with_mtimes(&self, gid: &str, wait: bool, keep_mtimes: bool) -> Result<Rollback> {
        let mtimes = Mtimes::keeping_old(keep_mtimes);
        // The flush of the rollback's own record makes the mark durable.
        self.0.engine.read_prepared(gid, |view| view.mark(&Key::Mtimes(view.xid(), mtimes).encode()))?;
        self.rollback_prepared(gid, wait)
    }

    /// Returns when every transaction that has ended is durably reverted and cleaned up, with or without workers.
    ///
    /// Fails with [`crate::ErrorKind::RevertFailed`], after finishing the rest, if one cannot be. It fails with another
    /// kind if all are finished, and their old bytes cannot be erased from the log or a due checkpoint cannot be taken.
    pub fn drain(&self) -> Result<()> {
        let drained = self.0.drain();
        self.mend_links();
        drained
    }

    /// Gives up on a revert or clean-up that keeps failing. What cannot be put back goes to `.undo/rescued/`.
    pub fn abandon(&self, xid: Xid) -> Result<()> {
        self.0.engine.abandon(xid)
    }

    /// Has another thread take the checkpoints of a large transaction, until the result is dropped.
    #[doc(hidden)]
    pub fn checkpoint_behind(&self) -> std::io::Result<undo_worker::Checkpointer<Files>> {
        undo_worker::Checkpointer::start(&self.0.engine)
    }

    /// Takes a checkpoint now. The store also takes them by itself.
    pub fn checkpoint(&self) -> Result<()> {
        self.0.engine.checkpoint()
    }

    /// Durably erases the old bytes of files that finished transactions have left in the log. If there are none it does
    /// no I/O. [`Store::drain`] and closing do so too, and workers do within seconds, but leave those that an entry
    /// of history holds too.
    pub fn discard_finished(&self) -> Result<()> {
        self.0.engine.erase_finished()
    }

    /// Like [`Store::discard_finished`], and also deletes the names and attributes that finished transactions have
    /// logged, unless an unfinished one shares a segment with them. It always costs several syncs.
    pub fn discard_log_of_finished(&self) -> Result<()> {
        self.0.engine.discard_finished()
    }

    /// The transactions that are not yet finished, the last recovery, and the space in use.
    pub fn status(&self) -> Status {
        self.0.engine.status()
    }

    /// Who began an open or prepared transaction of [`Store::status`], if [`Transaction::set_origin`] was told.
    pub fn origin(&self, txn: &crate::TransactionStatus) -> Result<Option<crate::Origin>> {
        crate::origin::find(&self.0.engine, txn.xid, txn.phase == crate::Phase::Prepared)
    }

    /// What is in `.undo/rescued/`, relative to the root: the newest 10,000. The store never removes these.
    pub fn rescued(&self) -> Result<Vec<PathBuf>> {
        self.files().rescued(MAX_RESCUED)
    }

    /// Deletes what rollbacks displaced over a day ago: see [`undo_home::discarded_dir`]. [`Store::drain`], closing and
    /// the clean-up after a transaction do so too.
    pub fn expire_discarded(&self) -> Result<()> {
        self.0.expire_discarded()
    }

    /// Durably deletes all that the rollbacks of finished transactions have displaced.
    pub fn forget_discarded(&self) -> Result<()> {
        let files = self.files();
        files.part::<Discards>().forget(files, &|xid| self.0.is_purged(xid))
    }

    /// Frees the space that is set aside for undo, for a caller that cannot start on a full disk without some.
    /// Returns whether there was any. The store sets it aside again when it can.
    pub fn make_room(&self) -> bool {
        let files = self.files();
        files.part::<Discards>().give_way(files) | files.reserve.release()
    }

    /// For tests: runs the `pick`th of the jobs that are due, for as long as `go_on` says. False if there is none.
    #[doc(hidden)]
    pub fn work(&self, pick: usize, go_on: &dyn Fn() -> bool) -> bool {
        undo_worker::step(&self.0.engine, pick, go_on)
    }
}
