//! Restoring on demand: a writer that needs a key of an aborted transaction restores it at once, ahead of the revert.
//!
//! The writer restores the key, syncs, and logs a `Release`. Only then may it take the key (I5). The revert finds that
//! the key has another owner, and skips it. The aborted transaction's [`Gate`] keeps the two from working at once.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use undo_record::{Body, Xid};

use crate::engine::{Core, time_of};
use crate::{Error, Owner, ResourceManager, Standing, Undo, View};

/// How soon to ask again whether an aborted transaction's keys are still in use.
pub(crate) const IN_USE_RETRY: Duration = Duration::from_millis(5);
/// Within this many nanoseconds of the transaction's last heartbeat, undo does not flush its start time.
const PROMPT: u64 = 1_000_000_000;

/// Held while keys of one aborted transaction are being restored. A writer holds it until it has released them.
pub(crate) type Gate = Mutex<SliceWork>;

/// Whether the keys that the revert's present slice has restored are still as it left them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SliceWork {
    #[default]
    Intact,
    /// A writer began to restore keys and did not finish. Some that the slice had restored may be half done again, so
    /// the slice must not log its progress.
    Disturbed,
}

/// How some calls of [`ResourceManager::restore`] ended, short of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Restored {
    Done,
    /// One called [`View::defer`], and is to be repeated after [`ResourceManager::run_deferred`].
    Deferred,
}

impl<R: ResourceManager> Core<R> {
    pub(crate) fn gate(&self, xid: Xid) -> Option<Arc<Gate>> {
        self.journal.table.lock().txns.get(&xid).map(|txn| txn.gate.clone())
    }

    /// Whether undo must not begin yet.
    pub(crate) fn is_in_use(&self, xid: Xid) -> Result<bool, R::Error> {
        Ok(self.journal.logged(xid, |logged| logged.undo_began == 0)
            && self.with_room(|| self.resource.is_in_use(xid))?)
    }

    /// Restores keys of an aborted transaction for a writer, and releases them. If the resource defers some work it
    /// does that, and releases only the keys before it. The writer asks again for the rest.
    pub(crate) fn restore_keys(
        &self,
        xid: Xid,
        mut keys: &[(Bytes, Owner)],
        go_on: &dyn Fn() -> bool,
    ) -> Result<(), R::Error> {
        let Some(gate) = self.gate(xid) else { return Ok(()) };
        let mut attempt = || {
            while !keys.is_empty() {
                let (mut dirty, mut passed) = (R::Dirty::default(), 0);
                // Without the gate, a worker could start to restore a key again between its sync and its release.
                let mut slice_work = self.ahead_of_workers(|| gate.lock());
                let restored = self.restore_and_release(xid, keys, &mut dirty, &mut passed);
                if matches!(restored, Ok(Restored::Done)) {
                    break;
                }
                *slice_work = SliceWork::Disturbed;
                drop(slice_work);
                restored?;
                self.with_room(|| self.resource.run_deferred(&mut dirty, go_on))?;
                self.resource.sync(dirty)?;
                // The next round takes only the keys already passed, or a resource that defers after a fixed number of
                // keys would never get past them.
                keys = &keys[..passed];
            }
            Ok(())
        };
        attempt().map_err(|error: R::Error| Error::RevertFailed { xid, cause: error.to_string() }.into())
    }

    /// Restores `keys`, syncs, and releases them. `passed` becomes the number of keys before the one that it stopped
    /// at.
    fn restore_and_release(
        &self,
        xid: Xid,
        keys: &[(Bytes, Owner)],
        dirty: &mut R::Dirty,
        passed: &mut usize,
    ) -> Result<Restored, R::Error> {
        let is_unrestored = |view: &View<R>, key: &[u8], owner: &Owner| -> Result<bool, R::Error> {
            Ok(view.owner(key)?.is_some_and(|now| now.lsn == owner.lsn && now.standing == Standing::Aborted))
        };
        let unattended = Some(self.begin_undo(xid)?);
        let mut restore_all = |view: &View<R>| {
            for (number, (key, owner)) in keys.iter().enumerate() {
                *passed = number;
                if is_unrestored(view, key, owner)? {
                    let (key, image, unattended) = (key.clone(), view.image(owner)?, unattended.clone());
                    self.resource.restore(view, &Undo { xid, key, image, unattended }, dirty)?;
                }
            }
            Ok(())
        };
        // A second try starts from the first key: one that failed halfway may have disturbed those before it.
        let restored = self.exclusively(xid, |view| match view.with_room(|| restore_all(view)) {
            Err(_) if view.has_deferred.get() => Ok(Restored::Deferred),
            result => result.map(|()| Restored::Done),
        })?;
        if restored == Restored::Deferred {
            return Ok(restored);
        }
        // I5. The release needs no flush: it precedes the writer's own record, which gets one.
        self.resource.sync(std::mem::take(dirty))?;
        self.exclusively(xid, |view| {
            for (key, owner) in keys {
                if is_unrestored(view, key, owner)? {
                    self.journal.append(xid, Body::Release(key.clone()))?;
                }
            }
            Ok(Restored::Done)
        })
    }

    /// Logs when undo began, if it has not yet, and returns [`Undo::unattended`]. Call it with the gate held.
    pub(crate) fn begin_undo(&self, xid: Xid) -> Result<Range<SystemTime>, R::Error> {
        let (stopped, mut began) = self.journal.logged(xid, |logged| (logged.last_active, logged.undo_began));
        if began == 0 {
            began = self.now();
            self.append_urgently(xid, Body::UndoBegan(began))?;
        }
        self.flush_for_undo(xid, stopped)?;
        Ok(time_of(stopped)..time_of(began))
    }

    /// I1 holds for undo too: the records that it acts on are durable first. An earlier try may have failed at that.
    ///
    /// The last heartbeat, from when the transaction `stopped`, is one of them: without it, a recovery would take undo's
    /// changes for another program's. For the same reason undo that is late needs its start time, even if it began promptly.
    pub(crate) fn flush_for_undo(&self, xid: Xid, stopped: u64) -> Result<(), R::Error> {
        let is_late = self.now().saturating_sub(stopped) > PROMPT;
        let newest = self.journal.table.lock().txns.get(&xid).and_then(|txn| {
            let start = txn.undo_start.filter(|_| is_late || txn.logged.was_prepared);
            txn.logged.head.max(txn.heartbeat).max(start)
        });
        Ok(newest.map_or(Ok(()), |lsn| self.journal.flush_to(lsn)).map_err(Error::from)?)
    }
}
