//! The transaction table: every transaction that is not yet forgotten, and what phase it is in.
//!
//! ```text
//! Active ──► Prepared ──► Committed ──┐
//!    │          │            ▲        ├──► forgotten, once purged
//!    ├──────────┼────────────┘        │
//!    └──────────┴──► Aborted ──► Reverted
//! ```
//!
//! An index entry names only its owner, and means what the owner's phase makes it mean. So one change here commits or
//! rolls back any number of keys. The table's lock is never held across I/O, so rollback never waits for a disk.
//!
//! # Invariants of the table and the backlog
//!
//! Each is asserted where it is kept. Recovery publishes each transaction once, so no log can break one.
//!
//! - **B1.** A phase moves only along the arrows above. Any but an abort is logged before it is shown.
//! - **B2.** A transaction waits for its revert exactly while it is aborted, and for its purge exactly while it is
//!   committed or reverted. So none is in both lists, and none that has work left is in neither.
//! - **B3.** Only the holder of a lease logs the progress of a revert, or the end of a purge.
//! - **B4.** No two transactions in the table have had the same number.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use undo_record::{Body, Lsn, Record, Xid};
use undo_wal::Position;

use crate::Phase;
use crate::backlog::{Epoch, Failures, Task};
use crate::erase::{Places, Unerased};
use crate::index::Live;
use crate::restore::Gate;

/// What the log says of a transaction. A checkpoint stores it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Logged {
    pub(crate) phase: Phase,
    pub(crate) gid: Bytes,
    /// The newest record of its chain.
    pub(crate) head: Option<Lsn>,
    /// The newest record that is not yet reverted.
    pub(crate) next: Option<Lsn>,
    pub(crate) records: u64,
    pub(crate) applied: u64,
    pub(crate) bytes: u64,
    /// The resource has something to free when it has ended.
    pub(crate) needs_purge: bool,
    /// Format 1's way to defer a purge: until every transaction aborted before this one ended is reverted.
    pub(crate) defers_purge_v1: bool,
    /// If it commits, it is purged only after these.
    pub(crate) purge_after: Vec<Xid>,
    pub(crate) was_prepared: bool,
    /// It has committed by a promise, and its changes are not yet known to be durable.
    pub(crate) is_promised: bool,
    /// Format 1 did not keep the segments that hold a transaction's releases.
    pub(crate) may_lack_releases: bool,
    /// The time of its last heartbeat, in nanoseconds since 1970.
    pub(crate) last_active: u64,
    /// Zero until undo begins.
    pub(crate) undo_began: u64,
    /// The log segments that hold its chain, its releases and its marks: all that the index has of it.
    pub(crate) segments: Vec<u32>,
    /// Its oldest image that must be erased once it is forgotten.
    pub(crate) first_to_erase: Option<Lsn>,
}

impl Logged {
    /// Whether a recovery would still have something to do for it.
    pub(crate) fn outlives_a_crash(&self) -> bool {
        let has_begun = self.head.is_some() || self.last_active > 0;
        has_begun && (self.needs_purge || !self.phase.has_ended()) || self.phase == Phase::Prepared
    }
}

/// Why a transaction's revert or purge is stuck.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) cause: String,
    pub(crate) history: Failures,
}

/// What is being done to a transaction that has no handle any more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Activity {
    #[default]
    Idle,
    /// It is prepared, and a thread is logging its commit or rollback.
    Deciding,
    Leased(Task),
    /// Its keys were found to be still in use, and its revert cannot be leased before this time.
    PostponedUntil(Instant),
}

#[derive(Debug, Default)]
pub(crate) struct Txn {
    pub(crate) logged: Logged,
    /// What other transactions see. It follows `logged.phase` once that is durable, and leads it for an abort.
    pub(crate) phase: Phase,
    /// The first xid that had not begun when it ended. A deferred purge waits only for transactions below this.
    pub(crate) horizon: u64,
    /// The owner of the lock that it is waiting for.
    pub(crate) waits_for: Option<Xid>,
    pub(crate) activity: Activity,
    pub(crate) failure: Option<Failure>,
    /// Where its last heartbeat is, unless that is known only from a checkpoint.
    pub(crate) heartbeat: Option<Lsn>,
    /// Where the record of its undo's start is, unless that is known only from a checkpoint.
    pub(crate) undo_start: Option<Lsn>,
    pub(crate) aborted_at: Option<Instant>,
    pub(crate) gate: Arc<Gate>,
    /// See [`crate::View::spare_images`].
    pub(crate) spares_images: bool,
}

impl Txn {
    pub(crate) fn failures(&self) -> Option<Failures> {
        self.failure.as_ref().map(|failure| failure.history)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    pub(crate) txns: BTreeMap<Xid, Txn>,
    /// Aborted, and not yet reverted.
    pub(crate) aborted: BTreeSet<Xid>,
    /// Committed or reverted, and not yet purged.
    pub(crate) unpurged: BTreeSet<Xid>,
    /// Advances whenever `Core::backlog_changed` is notified.
    pub(crate) epoch: Epoch,
    /// The names of prepared transactions.
    pub(crate) gids: BTreeMap<Bytes, Xid>,
    pub(crate) next_xid: u64,
    /// The images of the system actions in force, oldest first.
    pub(crate) system_actions: Vec<Bytes>,
    /// Log written since the last checkpoint.
    pub(crate) tail_bytes: u64,
    pub(crate) tail_records: u64,
    /// Undo of the large transactions forgotten since the last checkpoint, whose space another would free.
    pub(crate) freed_bytes: u64,
    /// Whether the index has been rebuilt since the last checkpoint.
    pub(crate) has_stale_checkpoint: bool,
    pub(crate) checkpoint_failures: Option<Failures>,
    pub(crate) unerased: Unerased,
    pub(crate) soft: crate::checkpoint::Soft,
    /// What the commits that were promised since the last forcing began would cost to redo.
    pub(crate) promised_weight: u64,
    /// The number that the next transaction had when forcing last failed.
    pub(crate) failed_below: u64,
    /// When the resource has asked to be reminded.
    pub(crate) reminder: Option<Instant>,
}

/// A transaction this large is worth a checkpoint when it goes.
const LARGE: u64 = 256 << 10;

/// Recovery starts each transaction as active, and takes it straight to the phase that the log gives it.
fn may_follow(from: Phase, to: Phase) -> bool {
    use Phase::{Aborted, Active, Committed, Prepared, Reverted};
    matches!((from, to), (Active, _) | (Prepared, Committed | Aborted) | (Aborted, Reverted))
}

impl Table {
    pub(crate) fn phase(&self, xid: Xid) -> Option<Phase> {
        self.txns.get(&xid).map(|txn| txn.phase)
    }

    /// I6: the owners whose index entries must be kept, and the log segments. This takes in more than a checkpoint
    /// lists, as a commit that is not yet durable still has readers.
    pub(crate) fn needs(&self) -> (Live, BTreeSet<u32>) {
        let owners = || self.txns.iter().filter(|(_, txn)| txn.logged.head.is_some());
        let live = Live {
            owners: owners().map(|(&xid, _)| xid).collect(),
            records: owners().map(|(_, txn)| txn.logged.records).sum(),
        };
        (live, owners().flat_map(|(_, txn)| txn.logged.segments.iter().copied()).collect())
    }

    /// Takes in a record of `size` bytes, as it is appended or replayed. `must_erase` says whether its image must be
    /// erased.
    pub(crate) fn take_in(&mut self, lsn: Lsn, record: &Record, size: u64, must_erase: bool) {
        self.tail_bytes += size;
        self.tail_records += 1;
        self.next_xid = self.next_xid.max(record.xid.get().saturating_add(1));
        match &record.body {
            Body::Protect(image) => return self.system_actions.push(image.clone()),
            Body::Mended(depth) => return self.system_actions.truncate(*depth as usize),
            Body::Forget | Body::ForgetSparing => {
                if let Some(txn) = self.txns.get_mut(&record.xid) {
                    txn.spares_images = record.body == Body::ForgetSparing;
                }
                return self.forget(record.xid);
            }
            Body::Erased => return self.unerased.listed = Places::default(),
            Body::Change(_) | Body::Prepare(_) | Body::Clock(_) | Body::After(_) => {
                _ = self.txns.entry(record.xid).or_default()
            }
            _ => {}
        }
        let Some(Txn { logged, heartbeat, undo_start, .. }) = self.txns.get_mut(&record.xid) else { return };
        if let Body::Change(_) | Body::Rewound { .. } = record.body {
            (logged.head, logged.next) = (Some(lsn), Some(lsn));
            logged.bytes += if matches!(&record.body, Body::Change(change) if change.ahead) { 0 } else { size };
        }
        if let Body::Change(_) | Body::Rewound { .. } | Body::Release(_) | Body::Mark(_) = record.body {
            let segment = Position::from(lsn.get()).segment();
            if logged.segments.last() != Some(&segment) {
                logged.segments.push(segment);
            }
        }
        match &record.body {
            Body::Change(change) => {
                logged.records += 1;
                logged.first_to_erase = logged.first_to_erase.or(must_erase.then_some(lsn));
                logged.needs_purge |= change.litters;
                logged.defers_purge_v1 |= change.lingers;
            }
            Body::Clock(time) => (logged.last_active, *heartbeat) = (*time, Some(lsn)),
            Body::UndoBegan(time) => (logged.undo_began, *undo_start) = (*time, Some(lsn)),
            Body::Kept(bytes) => logged.bytes = logged.bytes.saturating_add(*bytes),
            Body::After(other) => logged.purge_after.push(*other),
            Body::Prepare(gid) => {
                (logged.phase, logged.gid, logged.was_prepared) = (Phase::Prepared, gid.clone(), true)
            }
            Body::Promise => (logged.phase, logged.is_promised, logged.needs_purge) = (Phase::Committed, true, true),
            Body::Commit => (logged.phase, logged.is_promised) = (Phase::Committed, false),
            Body::Abort => (logged.phase, logged.is_promised) = (Phase::Aborted, false),
            Body::Progress { next, applied } => {
                (logged.next, logged.applied) = (*next, *applied);
                logged.phase = if next.is_some() { Phase::Aborted } else { Phase::Reverted };
            }
            _ => {}
        }
    }

    /// Shows everyone a new phase. This one step releases all of a transaction's locks.
    pub(crate) fn publish(&mut self, xid: Xid, phase: Phase) {
        let Some(txn) = self.txns.get_mut(&xid) else { return };
        assert!(may_follow(txn.phase, phase), "B1: transaction {xid} goes from {:?} to {phase:?}", txn.phase);
        let needs_no_record = phase == Phase::Aborted || txn.logged.head.is_none();
        assert!(needs_no_record || txn.logged.phase == phase, "B1: transaction {xid} has not logged {phase:?}");
        if txn.phase.is_open() && !phase.is_open() {
            txn.horizon = self.next_xid;
            if self.gids.get(&txn.logged.gid) == Some(&xid) {
                self.gids.remove(&txn.logged.gid);
            }
        }
        txn.phase = phase;
        match phase {
            Phase::Active => {}
            Phase::Prepared => drop(self.gids.insert(txn.logged.gid.clone(), xid)),
            _ if txn.logged.head.is_none() => self.forget(xid),
            Phase::Aborted => {
                txn.aborted_at = Some(Instant::now());
                self.aborted.insert(xid);
            }
            Phase::Committed | Phase::Reverted if txn.logged.needs_purge => {
                self.aborted.remove(&xid);
                self.unpurged.insert(xid);
            }
            Phase::Committed | Phase::Reverted => self.forget(xid),
        }
        self.assert_listed(xid);
    }

    /// B2, for one transaction, which may be forgotten.
    fn assert_listed(&self, xid: Xid) {
        let phase = self.phase(xid);
        let due = (phase == Some(Phase::Aborted), phase.is_some_and(Phase::has_ended));
        let listed = (self.aborted.contains(&xid), self.unpurged.contains(&xid));
        assert_eq!(listed, due, "B2: the backlog is wrong about transaction {xid}, which is {phase:?}");
    }

    /// B2 and B3, before a record of `task` is logged for `xid`.
    pub(crate) fn assert_leased(&self, xid: Xid, task: Task) {
        self.assert_listed(xid);
        let is_leased = self.txns.get(&xid).is_some_and(|txn| txn.activity == Activity::Leased(task));
        assert!(is_leased && self.waiting_for(task).contains(&xid), "B3: {task:?} of transaction {xid} has no lease");
    }

    fn forget(&mut self, xid: Xid) {
        self.aborted.remove(&xid);
        self.unpurged.remove(&xid);
        let Some(Txn { logged, spares_images, .. }) = self.txns.remove(&xid) else { return };
        self.freed_bytes += if logged.bytes >= LARGE { logged.bytes } else { 0 };
        self.unerased.note_forgotten(&logged, spares_images);
    }

    /// A transaction that holds back the purge of `txn`, because its undo may still need what `txn` left behind.
    ///
    /// If `txn` is reverted, it has put everything back where it found it, and `purge_after` no longer applies.
    pub(crate) fn purge_waits_for(&self, txn: &Txn) -> Option<Xid> {
        let named =
            txn.logged.purge_after.iter().find(|other| txn.phase != Phase::Reverted && self.txns.contains_key(other));
        named
            .or(self.aborted.first().filter(|oldest| txn.logged.defers_purge_v1 && oldest.get() < txn.horizon))
            .copied()
    }
}
