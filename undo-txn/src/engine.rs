//! The engine, and the latch that orders its readers and writers.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, RwLock, RwLockWriteGuard};
use undo_record::{Body, Xid};

use crate::journal::Journal;
use crate::table::Txn;
use crate::{Config, Error, Recovery, ResourceManager, Transaction, View};

/// An open engine. Clones share it. `undo-recovery` makes one.
pub struct Engine<R: ResourceManager>(pub(crate) Arc<Core<R>>);

pub(crate) struct Core<R> {
    pub(crate) resource: R,
    pub(crate) config: Config,
    pub(crate) journal: Journal,
    pub(crate) recovery: OnceLock<Recovery>,
    /// Shared while reading; exclusive while logging, changing, restoring, or publishing a commit. So nothing
    /// overtakes a reader between its look at the index and its look at the data. It is not held while waiting for
    /// a transaction, or, but for [`View::begin_system_action`], across a flush or a sync.
    pub(crate) latch: RwLock<()>,
    /// Callers that wait for the latch or a gate. Workers give way to them.
    pub(crate) waiting: AtomicUsize,
    /// Counts transactions begun, so that workers can tell whether they have the machine to themselves.
    pub(crate) begun: AtomicU64,
    /// With the table's lock: a transaction has released its locks.
    pub(crate) released: Condvar,
    /// With the table's lock: there may be new work, or some has finished.
    pub(crate) work_changed: Condvar,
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

    /// Starts a transaction.
    pub fn begin(&self) -> Transaction<R> {
        self.0.begun.fetch_add(1, Ordering::Relaxed);
        self.0.relieve_backlog();
        let mut table = self.0.journal.table.lock();
        let xid = Xid::new(table.next_xid);
        table.next_xid += 1;
        table.txns.insert(xid, Txn::default());
        Transaction::new(self.0.clone(), xid)
    }

    /// Runs `read` while nothing changes. It may be run twice.
    pub fn read<T>(&self, read: impl FnMut(&View<R>) -> Result<T, R::Error>) -> Result<T, R::Error> {
        self.0.read(Xid::NONE, read)
    }

    /// Like [`Engine::read`], but sees the changes of the transaction prepared as `gid`.
    pub fn read_prepared<T>(
        &self,
        gid: &str,
        mut read: impl FnMut(&View<R>) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        let xid = self.0.prepared(gid)?;
        let value = self.0.read(xid, &mut read)?;
        // A rollback takes no latch, but its revert does. If it came meanwhile, the view was another's.
        if self.0.prepared(gid)? == xid { Ok(value) } else { Err(Error::UnknownGid(gid.into()).into()) }
    }

    /// Takes a checkpoint now. The engine also takes them by itself.
    pub fn checkpoint(&self) -> Result<(), R::Error> {
        Ok(self.0.journal.checkpoint(|| true)?)
    }

    /// Readies the engine for a quick next opening. It stays usable.
    pub fn flush(&self) -> Result<(), R::Error> {
        let journal = &self.0.journal;
        journal.wal.flush().map_err(Error::from)?;
        Ok(journal.checkpoint(|| journal.table.lock().tail_bytes > self.0.config.checkpoint_bytes / 16)?)
    }
}

impl<R: ResourceManager> Core<R> {
    /// Makes workers give way while `acquire` blocks.
    pub(crate) fn ahead_of_workers<T>(&self, acquire: impl FnOnce() -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let guard = acquire();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        guard
    }

    pub(crate) fn read<T>(
        &self,
        xid: Xid,
        mut read: impl FnMut(&View<R>) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        {
            let _shared = self.ahead_of_workers(|| self.latch.read());
            if self.journal.table.lock().protected.is_empty() {
                let view = View::new(self, xid, false);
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
        self.holding(self.ahead_of_workers(|| self.latch.write()), xid, work)
    }

    /// Temporary changes are mended before the latch is given up, and any that could not be before more is done.
    pub(crate) fn holding<T>(
        &self,
        latch: RwLockWriteGuard<'_, ()>,
        xid: Xid,
        work: impl FnOnce(&View<R>) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        let view = View::new(self, xid, true);
        view.undo_system_actions(0)?;
        let result = work(&view);
        let mended = view.undo_system_actions(0);
        if view.is_contended() {
            RwLockWriteGuard::unlock_fair(latch);
        }
        result.and_then(|value| mended.map(|()| value))
    }

    pub(crate) fn now(&self) -> u64 {
        self.resource.now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
    }

    /// Runs `attempt`, and once more if it fails and the resource can make room.
    pub(crate) fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T, R::Error>) -> Result<T, R::Error> {
        attempt().or_else(|error| if self.resource.make_room(&error) { attempt() } else { Err(error) })
    }

    /// Logs a record that ending a transaction depends on.
    pub(crate) fn append_urgently(&self, xid: Xid, body: Body) -> Result<undo_record::Lsn, R::Error> {
        self.with_room(|| Ok(self.journal.append(xid, body.clone())?))
    }
}

pub(crate) fn time_of(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}
