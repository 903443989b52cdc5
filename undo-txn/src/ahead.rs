//! Logging ahead: letting changes go on before their own images are durable.
//!
//! The resource logs what many keys hold, in one record, and flushes that. Each later change still logs its image, and
//! hands it to the kernel, but waits for no flush. If a power cut loses such images, the resource finds the changes by
//! the earlier record, and logs their images again before any reader or undo needs them. So I1 holds in effect.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use bytes::Bytes;
use undo_record::{Body, Change, Xid};

use crate::backlog::Backlog;
use crate::transaction::Chain;
use crate::view::Latch;
use crate::{Engine, Error, Phase, Plan, ResourceManager, Standing, View};

const RETRY: Duration = Duration::from_secs(5);

/// # Logging ahead
impl<R: ResourceManager> Plan<'_, R> {
    /// Like [`Plan::annotate`], for a `value` that does not count toward the instant-abort threshold either. It stands
    /// until it is replaced or [withdrawn](View::withdraw).
    pub fn log_ahead(&self, key: &[u8], value: Vec<u8>) -> Result<(), R::Error> {
        self.must_be_mended()?;
        let mut chain = self.chain.borrow_mut();
        let mut change = Change::new(chain.head, Bytes::copy_from_slice(key), value.into());
        (change.litters, change.ahead) = (chain.needs_purge, true);
        chain.head = Some(self.view.core.journal.append(self.xid(), Body::Change(change))?);
        Ok(())
    }
}

/// # Logging ahead
impl<R: ResourceManager> View<'_, R> {
    /// Takes back what any transaction has [logged ahead](Plan::log_ahead) under `key`, or its bare lock on that.
    ///
    /// It needs no flush. A crash that keeps this record keeps all the images before it too.
    pub fn withdraw(&self, key: &[u8]) -> Result<(), R::Error> {
        let Some(owner) = self.owner(key)? else { return Ok(()) };
        self.core.append_urgently(owner.xid, Body::Release(Bytes::copy_from_slice(key))).map(drop)
    }

    /// Makes every record so far durable. Others wait meanwhile if this view holds the latch.
    pub fn flush_log(&self) -> Result<(), R::Error> {
        Ok(self.core.journal.wal.flush().map_err(Error::from)?)
    }

    /// Has a worker call [`ResourceManager::remind`] at `time`, or sooner if that is asked for too.
    pub fn remind_at(&self, time: Instant) {
        let mut table = self.core.journal.table.lock();
        if table.reminder.is_none_or(|due| time < due) {
            table.reminder = Some(time);
            drop(table);
            self.core.backlog().wake();
        }
    }
}

impl<R: ResourceManager> Backlog<'_, R> {
    /// When [`Backlog::remind`] is due, if it is [asked for](View::remind_at).
    pub fn reminder_due_at(&self) -> Option<Instant> {
        self.0.journal.table.lock().reminder
    }

    /// Forces the [promised](crate::Transaction::promise) commits and calls [`ResourceManager::remind`], if that is asked
    /// for. A failure is logged, and it is then asked for again.
    pub fn remind(&self) {
        if self.0.journal.table.lock().reminder.take().is_none() {
            return;
        }
        let view = View::new(self.0, Xid::NONE, Latch::NotHeld);
        let forced = self.0.force_promised().and_then(|()| view.flush_log());
        let reminded = self.0.read(Xid::NONE, |view| self.0.resource.remind(view)).and_then(|()| view.flush_log());
        if let Err(error) = forced.and(reminded) {
            tracing::error!(%error, "work in the background has failed, and will be retried");
            view.remind_at(Instant::now() + RETRY);
        }
    }
}

/// # For a recovery pass
impl<R: ResourceManager> Engine<R> {
    /// What the aborted transactions have [logged ahead](Plan::log_ahead) under keys that start with `prefix`, and not
    /// withdrawn: each key, its transaction and its value.
    pub fn logged_ahead(&self, prefix: &[u8]) -> Result<Vec<(Bytes, Xid, Bytes)>, R::Error> {
        let view = View::new(&self.0, Xid::NONE, Latch::NotHeld);
        let found = view
            .scan(prefix, &[], usize::MAX, |owner| matches!(owner.standing, Standing::Aborted | Standing::Restored))?;
        found.into_iter().map(|(key, owner)| Ok((key, owner.xid, view.image(&owner)?))).collect()
    }

    /// [`View::withdraw`], with no latch.
    pub fn withdraw(&self, key: &[u8]) -> Result<(), R::Error> {
        View::new(&self.0, Xid::NONE, Latch::NotHeld).withdraw(key)
    }

    /// Runs `plan` for aborted transaction `xid`, so that it can log the images which a power cut has lost. Call it
    /// before anything else uses the engine. It may be run twice.
    ///
    /// It does nothing once the transaction's undo has begun: all of its images were durable by then.
    pub fn amend(&self, xid: Xid, mut plan: impl FnMut(&Plan<R>) -> Result<(), R::Error>) -> Result<(), R::Error> {
        self.0.with_room(|| {
            let table = self.0.journal.table.lock();
            let txn = table.txns.get(&xid).filter(|txn| txn.phase == Phase::Aborted && txn.logged.undo_began == 0);
            let Some((head, needs_purge)) = txn.map(|txn| (txn.logged.head, txn.logged.needs_purge)) else {
                return Ok(());
            };
            drop(table);
            let chain = &RefCell::new(Chain { head, needs_purge, is_amended: true, ..Chain::default() });
            self.0.exclusively(xid, |view| {
                plan(&Plan { view, chain, obstacles: &RefCell::default(), logged: Cell::new(0) })
            })
        })
    }
}
