//! The engine, and the latch that orders its readers and writers.
//!
//! A read has two steps: it looks in the index, and then at the live data or a before-image. The latch keeps every
//! change out from between them. Readers share it. Logging, changing, restoring and publishing a commit each take it
//! exclusively. It is not held while waiting for a transaction, nor across a flush or a sync, except by a system
//! action. Workers give it up as soon as anyone else waits for it.
//!
//! Locks are taken in this order: a transaction's restore gate or the lock of forcing, the latch, the journal's locks, the table.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex, RwLock, RwLockWriteGuard};
use undo_record::{Body, Xid};

use crate::journal::Journal;
use crate::table::{Table, Txn};
use crate::view::Latch;
use crate::{Config, Error, Recovery, ResourceManager, Transaction, View};

/// An open engine. Clones share it. `undo-recovery` makes one.
pub struct Engine<R: ResourceManager>(pub(crate) Arc<Core<R>>);

pub(crate) struct Core<R> {
    pub(crate) resource: R,
    pub(crate) config: Config,
    pub(crate) journal: Journal,
    pub(crate) recovery: OnceLock<Recovery>,
    pub(crate) latch: RwLock<()>,
    /// Callers that wait for the latch or a gate. Workers give way to them.
    pub(crate) waiting: AtomicUsize,
    /// Counts transactions begun, so that workers can tell whether they have the machine to themselves.
    pub(crate) begun: AtomicU64,
    /// Notified when a transaction has released its locks. Waiters use the table's lock.
    pub(crate) released: Condvar,
    /// Notified when there may be new work, or some has finished. Waiters use the table's lock.
    pub(crate) backlog_changed: Condvar,
    /// Held while promised commits are forced. Transactions below this number may have lost writes.
    pub(crate) forcing: Mutex<u64>,
    /// The flush of a [durable mark](View::mark_durably) has failed, though the index has the mark.
    pub(crate) has_lost_mark: AtomicBool,
    /// See [`Backlog::take_over_checkpoints`](crate::backlog::Backlog::take_over_checkpoints).
    pub(crate) has_checkpointer: AtomicBool,
}

impl<R: ResourceManager> Clone for Engine<R> {
    fn clone(&self) -> Self {
        Engine(self.0.clone())
    }
}

impl<R: ResourceManager> std::fmt::Debug for Engine<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("config", &self.0.config).finish_non_exhaustive()
    }
}

impl<R: ResourceManager> Engine<R> {
    /// The resource that the engine was opened with.
    pub fn resource(&self) -> &R {
        &self.0.resource
    }

    /// The settings that the engine was opened with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Starts a transaction. If thousands of others wait for their revert or purge, it first does a slice of that work.
    pub fn begin(&self) -> Transaction<R> {
        self.0.begun.fetch_add(1, Ordering::Relaxed);
        self.0.relieve_backlog();
        let mut table = self.0.journal.table.lock();
        let xid = Xid::new(table.next_xid);
        table.next_xid += 1;
        let earlier = table.txns.insert(xid, Txn::default());
        assert!(earlier.is_none(), "B4: the number {xid} is used again");
        Transaction::new(self.0.clone(), xid)
    }

    /// Runs `read` while nothing changes. It may be run twice.
    pub fn read<T>(&self, read: impl FnMut(&View<R>) -> Result<T, R::Error>) -> Result<T, R::Error> {
        self.0.read(Xid::NONE, read)
    }

    /// Like [`Transaction::read`], for a caller that has lent the open transaction `xid` to a change which is under way.
    pub fn read_within<T>(&self, xid: Xid, read: impl FnMut(&View<R>) -> Result<T, R::Error>) -> Result<T, R::Error> {
        self.0.read(xid, read)
    }

    /// Like [`Engine::read`], but sees the changes of the transaction prepared as `gid`.
    pub fn read_prepared<T>(
        &self,
        gid: &str,
        mut read: impl FnMut(&View<R>) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        let xid = self.0.prepared(gid)?;
        let value = self.0.read(xid, &mut read)?;
        // A rollback needs no latch, so it may have come just before the read, which then saw a half-reverted state.
        if self.0.prepared(gid)? == xid { Ok(value) } else { Err(Error::UnknownGid(gid.into()).into()) }
    }

    /// Takes a checkpoint now. The engine also takes them by itself.
    pub fn checkpoint(&self) -> Result<(), R::Error> {
        Ok(self.0.journal.checkpoint(|| true)?)
    }

    /// Deletes the log's segments, the present one too, but for those in which an unfinished transaction has a record.
    /// In those it [erases](Engine::erase_finished) what it can.
    pub fn discard_finished(&self) -> Result<(), R::Error> {
        self.0.with_room(|| Ok(self.0.journal.wal.start_segment().map_err(Error::from)?))?;
        self.erase_finished()?;
        self.checkpoint()
    }

    /// If no transaction is left, brings the log down to one segment of [`Config::least_segment_size`], if that is set.
    pub fn shrink(&self) -> Result<(), R::Error> {
        let has_begun = self.begin_to_shrink()?;
        Ok(self.0.journal.checkpoint(|| has_begun)?)
    }

    /// Returns whether a checkpoint would now finish [`Engine::shrink`].
    pub(crate) fn begin_to_shrink(&self) -> Result<bool, R::Error> {
        let (journal, Some(least)) = (&self.0.journal, self.0.config.least_segment_size) else { return Ok(false) };
        let is_large = journal.wal.size() > least.into() || journal.index.size() > u64::from(least) / 4;
        let is_due = is_large && journal.table.lock().txns.is_empty();
        Ok(if is_due { journal.wal.shrink().map(|()| true) } else { Ok(false) }.map_err(Error::from)?)
    }

    /// Readies the engine for a quick next opening, and [erases](Engine::erase_finished) what it can. It stays usable.
    pub fn flush(&self) -> Result<(), R::Error> {
        let (forced, erased, journal) = (self.0.force_promised(), self.backlog().try_erase(), &self.0.journal);
        // With nothing unfinished, a lost record can only make recovery repeat a purge or an erasure.
        let is_idle = |table: &Table| table.txns.is_empty() && table.system_actions.is_empty();
        let is_idle = is_idle(&journal.table.lock());
        if is_idle { journal.wal.park() } else { journal.wal.flush() }.map_err(Error::from)?;
        journal.checkpoint(|| {
            let table = journal.table.lock();
            table.tail_bytes > self.0.config.checkpoint_bytes / 16 || table.soft.weight > 0
        })?;
        forced.and(erased.map_err(Into::into))
    }
}

impl<R: ResourceManager> Core<R> {
    pub(crate) fn new(resource: R, config: Config, journal: Journal) -> Self {
        let (recovery, latch, waiting, begun, released, backlog_changed) = Default::default();
        let (has_lost_mark, has_checkpointer) = Default::default();
        let forcing = Mutex::new(journal.table.lock().next_xid);
        Core {
            resource,
            config,
            journal,
            forcing,
            recovery,
            latch,
            waiting,
            begun,
            released,
            backlog_changed,
            has_lost_mark,
            has_checkpointer,
        }
    }

    /// Makes workers give way while `acquire` blocks.
    pub(crate) fn ahead_of_workers<T>(&self, acquire: impl FnOnce() -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let guard = acquire();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        guard
    }

    /// Runs `read` under the shared latch, or under the exclusive one if there is a system action to begin or undo.
    pub(crate) fn read<T>(
        &self,
        xid: Xid,
        mut read: impl FnMut(&View<R>) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        {
            let _shared = self.ahead_of_workers(|| self.latch.read());
            if self.journal.table.lock().system_actions.is_empty() {
                let view = View::new(self, xid, Latch::Shared);
                let result = read(&view);
                if !view.wants_exclusive.get() {
                    return result;
                }
            }
        }
        self.exclusively(xid, read)
    }

    pub(crate) fn exclusively<T>(
        &self,
        xid: Xid,
        work: impl FnOnce(&View<R>) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        self.with_latch(self.ahead_of_workers(|| self.latch.write()), xid, work)
    }

    /// Runs `work`, and undoes its system actions before anyone else can see them. If that fails they stay in force,
    /// so whoever takes the latch next starts by trying again.
    pub(crate) fn with_latch<T>(
        &self,
        latch: RwLockWriteGuard<'_, ()>,
        xid: Xid,
        work: impl FnOnce(&View<R>) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        let view = View::new(self, xid, Latch::Exclusive);
        view.undo_system_actions(0)?;
        let result = work(&view);
        let undone = view.undo_system_actions(0);
        // Work that has given way would take the latch again before a waiter woke. Handing it over after short work too
        // would leave it idle for the time of each wake-up.
        if view.is_giving_way.get() {
            RwLockWriteGuard::unlock_fair(latch);
        }
        result.and_then(|value| undone.map(|()| value))
    }

    pub(crate) fn now(&self) -> u64 {
        self.resource.now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
    }

    /// Runs `attempt`, and once more if it fails and the resource can make room.
    pub(crate) fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T, R::Error>) -> Result<T, R::Error> {
        attempt().or_else(|error| if self.resource.make_room(&error) { attempt() } else { Err(error) })
    }

    /// Logs a record that ending a transaction depends on, using the resource's reserve if the disk is full.
    pub(crate) fn append_urgently(&self, xid: Xid, body: Body) -> Result<undo_record::Lsn, R::Error> {
        self.with_room(|| Ok(self.journal.append(xid, body.clone())?))
    }
}

pub(crate) fn time_of(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}
