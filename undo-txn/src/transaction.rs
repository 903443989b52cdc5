//! A transaction at work. Savepoints are in `savepoint`, and its end in `decide`.
//!
//! `plan` logs before-images, and `apply` flushes them before it runs the change (I1). A step that fails may have
//! made half of its change, so the transaction then accepts nothing but a rollback.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use undo_record::{Body, Lsn, Xid};

use crate::engine::Core;
use crate::locks::Patience;
use crate::plan::Obstacles;
use crate::restore::IN_USE_RETRY;
use crate::{Error, Plan, Reader, ResourceManager, View};

/// How stale the time in the log may be while a transaction changes things, in nanoseconds.
const CLOCK_PERIOD: u64 = 500_000_000;
/// Past this many keys saved again since a savepoint, they are forgotten, and may get a needless further image.
const SAVED_AGAIN_LIMIT: usize = 4096;

/// A transaction's side of its chain of records.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    pub(crate) head: Option<Lsn>,
    pub(crate) bytes: u64,
    pub(crate) needs_purge: bool,
    /// The transaction's own limit on `bytes`.
    pub(crate) max_bytes: Option<u64>,
    /// Each savepoint's name, and the head of the chain at it. Oldest first.
    pub(crate) savepoints: Vec<(String, Option<Lsn>)>,
    /// The index knows only a key's oldest image. These keys have a newer one, since the last savepoint.
    pub(crate) saved_again: HashSet<Box<[u8]>>,
    /// The head of the chain at the last savepoint, or rollback to one. A key whose image is no newer needs another.
    pub(crate) mark: Option<Lsn>,
    /// The time of the transaction's last heartbeat, and where that is in the log.
    pub(crate) clock: Option<(u64, Lsn)>,
    /// Set for a transaction that a crash has ended. It logs no more heartbeats, and has no limit.
    pub(crate) is_amended: bool,
}

impl Chain {
    /// Logs the time if it is due, and returns where the last time is.
    pub(crate) fn tick<R: ResourceManager>(&mut self, core: &Core<R>, xid: Xid) -> Result<Lsn, Error> {
        let now = core.now();
        match self.clock {
            Some((last, lsn)) if now.abs_diff(last) <= CLOCK_PERIOD => Ok(lsn),
            _ => Ok(self.clock.insert((now, core.journal.append(xid, Body::Clock(now))?)).1),
        }
    }

    /// Whether `key`, whose oldest image is at `oldest`, may change without a new one.
    pub(crate) fn covers(&self, key: &[u8], oldest: Lsn) -> bool {
        self.is_since_savepoint(oldest) || self.saved_again.contains(key)
    }

    pub(crate) fn is_since_savepoint(&self, lsn: Lsn) -> bool {
        Some(lsn) > self.mark || self.savepoints.is_empty()
    }

    pub(crate) fn note_saved_again(&mut self, key: &[u8]) {
        if self.saved_again.len() == SAVED_AGAIN_LIMIT {
            self.saved_again.clear();
        }
        self.saved_again.insert(key.into());
    }
}

#[derive(Debug)]
pub(crate) enum Health {
    Working,
    /// A step has failed. A rollback to a savepoint lets the transaction go on.
    Failed(String),
    /// Only a whole rollback is left: a sync has failed, or a rollback to a savepoint has stopped halfway.
    Doomed(String),
    Ended,
}

impl Health {
    pub(crate) fn check(&self) -> Result<(), Error> {
        match self {
            Health::Working => Ok(()),
            Health::Failed(cause) | Health::Doomed(cause) => Err(Error::Failed(cause.clone())),
            Health::Ended => Err(Error::Spent),
        }
    }
}

/// A transaction. Dropping it rolls it back.
///
/// A change has two steps: [`Transaction::plan`] takes keys and logs their images, and [`Transaction::apply`]
/// flushes the log and makes the change. After an error in either, only a rollback is accepted.
pub struct Transaction<R: ResourceManager> {
    pub(crate) core: Arc<Core<R>>,
    pub(crate) xid: Xid,
    pub(crate) chain: RefCell<Chain>,
    pub(crate) dirty: R::Dirty,
    pub(crate) health: Health,
    pub(crate) threshold: u64,
    lock_timeout: Duration,
    is_cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// The size of the chain when its changes were last synced.
    forced_at: u64,
    pub(crate) is_promised: bool,
}

impl<R: ResourceManager> std::fmt::Debug for Transaction<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transaction").field("xid", &self.xid).field("health", &self.health).finish_non_exhaustive()
    }
}

impl<R: ResourceManager> Transaction<R> {
    pub(crate) fn new(core: Arc<Core<R>>, xid: Xid) -> Self {
        Transaction {
            xid,
            chain: RefCell::default(),
            dirty: R::Dirty::default(),
            health: Health::Working,
            threshold: core.config.instant_abort_threshold,
            lock_timeout: core.config.lock_timeout,
            is_cancelled: None,
            forced_at: 0,
            is_promised: false,
            core,
        }
    }

    /// Its number.
    pub fn xid(&self) -> Xid {
        self.xid
    }

    /// The engine's resource manager.
    pub fn resource(&self) -> &R {
        &self.core.resource
    }

    /// Overrides [`crate::Config::instant_abort_threshold`].
    pub fn set_instant_abort_threshold(&mut self, bytes: u64) {
        self.threshold = bytes;
    }

    /// Overrides [`crate::Config::lock_timeout`].
    pub fn set_lock_timeout(&mut self, timeout: Duration) {
        self.lock_timeout = timeout;
    }

    /// Lowers [`crate::Config::max_undo_bytes`] for this transaction. It cannot raise it.
    pub fn limit_undo_bytes(&mut self, bytes: u64) {
        self.chain.get_mut().max_bytes = Some(bytes);
    }

    /// Makes a step fail with [`Error::Cancelled`] once `is_cancelled` says so. It is asked before each
    /// [`Transaction::plan`], and every 50 ms while one waits.
    pub fn cancel_when(&mut self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) {
        self.is_cancelled = Some(Arc::new(is_cancelled));
    }

    /// Runs `read` while nothing changes, with a view that sees this transaction's changes. It may be run twice.
    pub fn read<T>(&self, read: impl FnMut(&View<R>) -> Result<T, R::Error>) -> Result<T, R::Error> {
        self.reader().read(read)
    }

    /// The means to [`Transaction::read`] from any thread, for as long as the transaction is borrowed.
    pub fn reader(&self) -> Reader<'_, R> {
        Reader { core: &self.core, xid: self.xid, health: &self.health }
    }

    /// Runs `plan` to lock keys and log their images. It is run again each time another transaction was in its way, so
    /// it must not change the resource.
    ///
    /// Fails with [`Error::LockTimeout`] or [`Error::Deadlock`] if a key cannot be had.
    pub fn plan<T>(&mut self, plan: impl FnMut(&Plan<R>) -> Result<T, R::Error>) -> Result<T, R::Error> {
        self.try_plan(plan)?.map_err(|holder| {
            let error = Error::LockTimeout(holder);
            self.fail(&error);
            error.into()
        })
    }

    /// Like [`Transaction::plan`], but a lock timeout leaves the transaction working. The inner error is then the
    /// transaction that was in the way.
    pub fn try_plan<T>(
        &mut self,
        mut plan: impl FnMut(&Plan<R>) -> Result<T, R::Error>,
    ) -> Result<Result<T, Xid>, R::Error> {
        self.guarded(|this| {
            this.keep_bounded()?;
            let (mut deadline, mut has_forced, is_cancelled) = (None, false, this.is_cancelled.clone());
            let is_cancelled = &|| is_cancelled.as_ref().is_some_and(|is_cancelled| is_cancelled());
            loop {
                if is_cancelled() {
                    return Err(Error::Cancelled.into());
                }
                // A plan's system actions can leave timestamps, which must fall within the transaction's life.
                this.tick()?;
                let obstacles = RefCell::<Obstacles>::default();
                let result = this.core.exclusively(this.xid, |view| {
                    plan(&Plan { view, chain: &this.chain, obstacles: &obstacles, logged: Cell::new(0) })
                });
                let timeout = this.lock_timeout;
                let mut patience = || Patience {
                    deadline: *deadline.get_or_insert_with(|| Instant::now().checked_add(timeout)),
                    is_cancelled,
                };
                match (result, obstacles.into_inner()) {
                    // Others can promise anew during each force, so only the first is free of the timeout.
                    (Err(_), Obstacles { unforced: Some(owner), .. }) => {
                        let waited = patience().next_pause(owner);
                        if std::mem::replace(&mut has_forced, true) && matches!(waited, Err(Error::LockTimeout(_))) {
                            return Ok(Err(owner));
                        }
                        this.core.force_promised()?
                    }
                    (Err(_), Obstacles { aborted, .. }) if !aborted.is_empty() => {
                        for (owner, keys) in aborted {
                            if !this.core.is_in_use(owner)? {
                                this.core.restore_keys(owner, &keys, &|| !is_cancelled())?;
                                continue;
                            }
                            match patience().next_pause(owner) {
                                Err(Error::LockTimeout(holder)) => return Ok(Err(holder)),
                                pause => std::thread::sleep(pause?.min(IN_USE_RETRY)),
                            }
                        }
                    }
                    (Err(_), Obstacles { open: Some(owner), .. }) => {
                        match this.core.wait_for(this.xid, owner, &patience()) {
                            Err(Error::LockTimeout(holder)) => return Ok(Err(holder)),
                            waited => waited?,
                        }
                    }
                    (result, _) => return result.map(Ok),
                }
            }
        })
    }

    /// Makes the images logged so far durable, then runs `change`, which may change the keys that were saved and
    /// must note them in the `Dirty` that it is given.
    pub fn apply<T>(
        &mut self,
        change: impl FnOnce(&View<R>, &mut R::Dirty) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        self.guarded(|this| {
            this.flush()?;
            this.change_latched(change)
        })
    }

    /// Like [`Transaction::apply`], but only hands the images to the kernel. They outlive a crash of the process, and
    /// not a power cut.
    ///
    /// The caller must know that undo is right without them. That is so for a change within something that the
    /// transaction has made, and whose own record is flushed: undo removes the whole of it. It is also so for a change
    /// that recovery would find by what the transaction has [logged ahead](Plan::log_ahead).
    pub fn apply_unflushed<T>(
        &mut self,
        change: impl FnOnce(&View<R>, &mut R::Dirty) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        self.guarded(|this| {
            this.heartbeat()?;
            // A promise has flushed the images. Writing what others have logged since would wait for their flush.
            if !this.is_promised {
                this.core.journal.wal.write_out().map_err(Error::from)?;
            }
            this.change_latched(change)
        })
    }

    fn change_latched<T>(
        &mut self,
        change: impl FnOnce(&View<R>, &mut R::Dirty) -> Result<T, R::Error>,
    ) -> Result<T, R::Error> {
        let result = self.core.exclusively(self.xid, |view| change(view, &mut self.dirty));
        // A heartbeat follows the change, since a slow change must not look like another program's later edit.
        let ticked = self.tick();
        result.and_then(|value| ticked.map(|_| value))
    }

    /// Durably logs that the transaction is still at work, at most twice a second.
    ///
    /// Call it a few times a second while saved keys change outside of [`Transaction::apply`]. Otherwise those changes
    /// fall within [`crate::Undo::unattended`], and look like another program's.
    pub fn heartbeat(&mut self) -> Result<(), R::Error> {
        Ok(self.tick()?.map_or(Ok(()), |lsn| self.core.journal.flush_to(lsn)).map_err(Error::from)?)
    }

    /// Marks the transaction as failed, as an error in one of its own calls would.
    pub fn fail(&mut self, cause: &dyn std::fmt::Display) {
        if let Health::Working = self.health {
            self.health = Health::Failed(cause.to_string());
        }
    }

    /// Fails unless the transaction can go on.
    pub fn check(&self) -> Result<(), R::Error> {
        Ok(self.health.check()?)
    }

    /// Runs `work` if the transaction can go on. An error fails the transaction, and so does a panic.
    pub(crate) fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, R::Error>) -> Result<T, R::Error> {
        self.check()?;
        self.health = Health::Failed(String::new());
        let result = work(self);
        if let Health::Failed(_) = self.health {
            self.health = result.as_ref().map_or_else(|error| Health::Failed(error.to_string()), |_| Health::Working);
        }
        result
    }

    /// I1: log first.
    pub(crate) fn flush(&mut self) -> Result<(), R::Error> {
        let newest = self.tick()?.max(self.chain.get_mut().head);
        Ok(newest.map_or(Ok(()), |lsn| self.core.journal.flush_to(lsn)).map_err(Error::from)?)
    }

    /// [`Chain::tick`], unless it has logged nothing.
    pub(crate) fn tick(&mut self) -> Result<Option<Lsn>, R::Error> {
        let chain = self.chain.get_mut();
        Ok(chain.head.map(|_| chain.tick(&self.core, self.xid)).transpose()?)
    }

    /// Makes the changes so far durable. If that fails, the transaction can only be rolled back whole.
    pub fn force(&mut self) -> Result<(), R::Error> {
        self.forced_at = self.chain.get_mut().bytes;
        let synced = self.core.resource.sync(std::mem::take(&mut self.dirty));
        synced.inspect_err(|error| self.health = Health::Doomed(error.to_string()))
    }

    /// Bounds the log's tail, the index's memory, and the unsynced changes that the first writer after an abort
    /// would have to wait for. A large transaction pays for this itself; a small one only if no worker has.
    fn keep_bounded(&mut self) -> Result<(), R::Error> {
        let (budget, bytes) = (self.core.config.checkpoint_bytes, self.chain.get_mut().bytes);
        if bytes - self.forced_at >= budget {
            self.force()?;
        }
        let journal = &self.core.journal;
        let has_checkpointer = self.core.has_checkpointer.load(Ordering::Relaxed);
        if has_checkpointer && journal.table.lock().urgency() >= budget {
            self.core.backlog().wake();
        }
        let due_at = if bytes >= budget / 16 && !has_checkpointer { budget } else { budget.saturating_mul(2) };
        let is_due = || journal.table.lock().urgency() >= due_at;
        if is_due() {
            journal.bound_tail(budget, is_due)?;
        }
        Ok(())
    }
}
