//! How a transaction ends: commit, prepare, and the abort policy.
//!
//! A commit syncs the changes, logs and flushes its record, and only then shows others the new phase. So nobody sees a
//! commit that a crash could take back. A rollback only shows the new phase: a transaction with no commit or prepare
//! record is aborted anyway.

use std::time::Instant;

use bytes::Bytes;
use undo_record::{Body, MAX_KEY, Xid};

use crate::engine::Core;
use crate::table::Activity;
use crate::transaction::Health;
use crate::{Engine, Error, Phase, ResourceManager, Transaction};

/// What a rollback did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rollback {
    /// The transaction reached the instant-abort threshold, so its revert was left to the workers.
    pub deferred: bool,
    /// The records in its chain.
    pub records: u64,
}

/// When a rollback waits for the resource itself to be restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wait {
    BelowThreshold,
    Always,
}

/// The abort policy.
fn defers(undo_bytes: u64, threshold: u64) -> bool {
    undo_bytes >= threshold
}

impl<R: ResourceManager> Transaction<R> {
    /// Makes the changes durable and visible.
    ///
    /// After any error but [`Error::OutcomeUnknown`] the transaction is rolled back.
    pub fn commit(mut self) -> Result<(), R::Error> {
        let started = Instant::now();
        if !self.is_promised {
            self.decide(Body::Commit, Phase::Committed)?;
        } else if let Err(error) = self.keep_promise() {
            // The promise stands until it is durably broken, and dropping the handle could not report a failure at that.
            self.break_promise().inspect_err(|_| self.health = Health::Ended)?;
            self.is_promised = false;
            return Err(error);
        }
        metrics::histogram!("undo_commit_duration_seconds").record(started.elapsed());
        Ok(())
    }

    /// Makes the changes durable but not visible, until [`Engine::commit_prepared`] or
    /// [`Engine::rollback_prepared`] names `gid`. That may be after any number of crashes.
    ///
    /// On success, or after [`Error::OutcomeUnknown`], this handle is spent: dropping it does nothing, and its
    /// methods fail. After any other error it can be rolled back.
    pub fn prepare(&mut self, gid: &str) -> Result<(), R::Error> {
        let name = Bytes::copy_from_slice(gid.as_bytes());
        self.guarded(|this| {
            let mut table = this.core.journal.table.lock();
            if gid.len() > MAX_KEY {
                Err(Error::Limit { what: "the name, in bytes,", limit: MAX_KEY as u64 }.into())
            } else if table.gids.contains_key(&name) {
                Err(Error::DuplicateGid(gid.into()).into())
            } else {
                table.gids.insert(name.clone(), this.xid);
                Ok(())
            }
        })?;
        let prepared = self.decide(Body::Prepare(name.clone()), Phase::Prepared);
        prepared.inspect_err(|_| _ = self.core.journal.table.lock().gids.remove(&name))
    }

    fn decide(&mut self, body: Body, phase: Phase) -> Result<(), R::Error> {
        self.guarded(|this| {
            if this.chain.get_mut().head.is_none() && phase == Phase::Committed {
                this.health = Health::Ended;
                this.core.publish(this.xid, phase);
                return Ok(());
            }
            // I2: force, then commit.
            this.force()?;
            let lsn = this.core.journal.append(this.xid, body)?;
            // The record may reach the disk even if the flush fails, so from here on the handle must not roll back.
            // After a failed flush the transaction keeps its locks, and the next recovery decides it.
            this.health = Health::Ended;
            this.core.journal.flush_to(lsn).map_err(Error::OutcomeUnknown)?;
            this.core.publish(this.xid, phase);
            Ok(())
        })
    }

    /// Undoes the changes: from its return, every read and write sees the committed state.
    ///
    /// From the instant-abort threshold up, it does no I/O and takes constant time. Below it, it restores the
    /// resource too. If that fails the transaction is still rolled back, and the error says that its revert is
    /// pending.
    pub fn rollback(mut self) -> Result<Rollback, R::Error> {
        self.abort(Wait::BelowThreshold)
    }

    /// Like [`Transaction::rollback`], but returns only when the resource itself is durably restored.
    pub fn rollback_and_wait(mut self) -> Result<Rollback, R::Error> {
        self.abort(Wait::Always)
    }

    fn abort(&mut self, wait: Wait) -> Result<Rollback, R::Error> {
        // Undo does its own syncs, and must not find the transaction's handles still open.
        self.dirty = R::Dirty::default();
        match std::mem::replace(&mut self.health, Health::Ended) {
            Health::Ended => self.check().map(|()| Rollback::default()),
            _ if self.is_promised => {
                self.break_promise().and_then(|()| self.core.abort(self.xid, self.threshold, wait))
            }
            _ => self.core.abort(self.xid, self.threshold, wait),
        }
    }
}

impl<R: ResourceManager> Drop for Transaction<R> {
    fn drop(&mut self) {
        if !matches!(self.health, Health::Ended)
            && let Err(error) = self.abort(Wait::BelowThreshold)
        {
            tracing::error!(%error, "a dropped transaction is rolled back, but not yet reverted");
        }
    }
}

impl<R: ResourceManager> Engine<R> {
    /// Commits the transaction that is prepared as `gid`.
    pub fn commit_prepared(&self, gid: &str) -> Result<(), R::Error> {
        let started = Instant::now();
        self.0.publish(self.0.log_decision(gid, Body::Commit)?, Phase::Committed);
        metrics::histogram!("undo_commit_duration_seconds").record(started.elapsed());
        Ok(())
    }

    /// Rolls back the transaction that is prepared as `gid`. With `wait`, the resource itself is restored on return.
    pub fn rollback_prepared(&self, gid: &str, wait: bool) -> Result<Rollback, R::Error> {
        let wait = if wait { Wait::Always } else { Wait::BelowThreshold };
        self.0.abort(self.0.log_decision(gid, Body::Abort)?, self.0.config.instant_abort_threshold, wait)
    }
}

impl<R: ResourceManager> Core<R> {
    pub(crate) fn prepared(&self, gid: &str) -> Result<Xid, Error> {
        let table = self.journal.table.lock();
        let xid = table.gids.get(gid.as_bytes()).filter(|&&xid| table.phase(xid) == Some(Phase::Prepared));
        xid.copied().ok_or_else(|| Error::UnknownGid(gid.into()))
    }

    /// Makes a decision on a prepared transaction durable. Of two that race, one finds no such transaction.
    fn log_decision(&self, gid: &str, body: Body) -> Result<Xid, R::Error> {
        let xid = self.prepared(gid)?;
        let switch = |from: Activity, to: Activity| {
            let mut table = self.journal.table.lock();
            let txn = table.txns.get_mut(&xid).filter(|txn| txn.phase == Phase::Prepared && txn.activity == from);
            txn.map(|txn| txn.activity = to)
        };
        switch(Activity::Idle, Activity::Deciding).ok_or_else(|| Error::UnknownGid(gid.into()))?;
        let logged = self.append_urgently(xid, body);
        let flushed = logged.and_then(|lsn| Ok(self.journal.flush_to(lsn).map_err(Error::OutcomeUnknown)?));
        // A failed flush has poisoned the log, so no second decision can follow this one into it.
        flushed.map(|()| xid).inspect_err(|_| _ = switch(Activity::Deciding, Activity::Idle))
    }

    /// Shows everyone a phase that is durable, or that needs no record.
    pub(crate) fn publish(&self, xid: Xid, phase: Phase) {
        // An abort changes nothing for readers, who use the before-images either way, so it needs no latch. A commit or
        // the end of a revert sends them to the live data, so it waits for the reads in progress.
        let has_keys = || self.journal.logged(xid, |logged| logged.head.is_some());
        let latch = (phase.has_ended() && has_keys()).then(|| self.ahead_of_workers(|| self.latch.write()));
        if phase == Phase::Committed && latch.is_some() {
            self.resource.committed(xid);
        }
        let mut table = self.journal.table.lock();
        if let Some(txn) = table.txns.get_mut(&xid) {
            (txn.activity, txn.failure) = (Activity::Idle, None);
        }
        let erasure_was_due = table.unerased.due_at.is_some();
        table.publish(xid, phase);
        let has_new_erasure = !erasure_was_due && table.unerased.due_at.is_some();
        let has_work = table.txns.get(&xid).is_some_and(|txn| !txn.logged.is_promised)
            || phase == Phase::Reverted
            || self.checkpoint_is_due(&table)
            || has_new_erasure;
        if has_work {
            table.epoch.advance();
        }
        drop((table, latch));
        self.released.notify_all();
        if has_work {
            self.backlog_changed.notify_all();
        }
        match phase {
            Phase::Committed => metrics::counter!("undo_transactions_total", "outcome" => "committed").increment(1),
            Phase::Aborted => metrics::counter!("undo_transactions_total", "outcome" => "aborted").increment(1),
            _ => {}
        }
    }

    /// I3: an abort needs no record.
    fn abort(&self, xid: Xid, threshold: u64, wait: Wait) -> Result<Rollback, R::Error> {
        let started = Instant::now();
        let (records, bytes) = self.journal.logged(xid, |logged| (logged.records, logged.bytes));
        let deferred = defers(bytes, threshold);
        self.publish(xid, Phase::Aborted);
        let finished = if wait == Wait::Always || !deferred { self.finish(xid) } else { Ok(()) };
        let path = if deferred { "deferred" } else { "inline" };
        metrics::counter!("undo_aborts_total", "path" => path).increment(1);
        metrics::histogram!("undo_rollback_duration_seconds", "path" => path).record(started.elapsed());
        Ok(finished.map(|()| Rollback { deferred, records })?)
    }
}
