use std::time::Duration;

use undo_record::Xid;

use crate::{Engine, ResourceManager};

/// Where a transaction is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// At work.
    #[default]
    Active,
    /// Durable, and awaiting a decision.
    Prepared,
    /// Committed, and not yet purged.
    Committed,
    /// Rolled back, and not yet reverted.
    Aborted,
    /// Reverted, and not yet purged.
    Reverted,
}

impl Phase {
    pub(crate) fn is_open(self) -> bool {
        matches!(self, Phase::Active | Phase::Prepared)
    }

    pub(crate) fn has_ended(self) -> bool {
        matches!(self, Phase::Committed | Phase::Reverted)
    }
}

/// What the last recovery found and did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Recovery {
    /// Transactions that the crash caught open, or whose revert was unfinished.
    pub losers: u64,
    /// Records read from the log's tail.
    pub records_replayed: u64,
    /// Records undone before the engine opened.
    pub applied_before_open: u64,
    /// How long the recovery took.
    pub duration: Duration,
}

/// One transaction in a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransactionStatus {
    /// Its number.
    pub xid: Xid,
    /// Its phase.
    pub phase: Phase,
    /// The name it was prepared under.
    pub gid: Option<String>,
    /// The records in its chain.
    pub records: u64,
    /// How many of them are reverted.
    pub applied: u64,
    /// The size of its records.
    pub undo_bytes: u64,
    /// The size of the log segments that it keeps from being deleted. Others may keep the same ones.
    pub held_bytes: u64,
    /// How long it has been waiting for its revert.
    pub aborted_for: Option<Duration>,
    /// The transaction that it waits for: for a lock, or before it can be purged.
    pub waits_for: Option<Xid>,
    /// Why its revert or purge last failed.
    pub error: Option<String>,
}

/// The engine at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Every transaction that is not yet forgotten, oldest first.
    pub transactions: Vec<TransactionStatus>,
    /// The last recovery.
    pub recovery: Recovery,
    /// `"uring"` or `"sync"`.
    pub log_backend: &'static str,
    /// The disk space that the log takes.
    pub log_bytes: u64,
    /// The disk space that the version index takes.
    pub index_bytes: u64,
}

impl<R: ResourceManager> Engine<R> {
    /// What the engine is doing and holding.
    pub fn status(&self) -> Status {
        let core = &*self.0;
        let (log_bytes, index_bytes) = (core.journal.wal.size(), core.journal.index.size());
        let sizes = core.journal.wal.segment_sizes();
        let table = core.journal.table.lock();
        let transactions = table.txns.iter().map(|(&xid, txn)| TransactionStatus {
            xid,
            phase: txn.phase,
            gid: (!txn.logged.gid.is_empty()).then(|| String::from_utf8_lossy(&txn.logged.gid).into()),
            records: txn.logged.records,
            applied: txn.logged.applied,
            undo_bytes: txn.logged.bytes,
            held_bytes: txn.logged.segments.iter().filter_map(|number| sizes.get(number)).copied().map(u64::from).sum(),
            aborted_for: txn.aborted_at.filter(|_| txn.phase == Phase::Aborted).map(|at| at.elapsed()),
            waits_for: if txn.phase.has_ended() { table.purge_waits_for(txn) } else { txn.waits_for },
            error: txn.failure.as_ref().map(|failure| failure.cause.clone()),
        });
        Status {
            transactions: transactions.collect(),
            recovery: core.recovery.get().cloned().unwrap_or_default(),
            log_backend: core.journal.wal.backend(),
            log_bytes,
            index_bytes,
        }
    }
}
