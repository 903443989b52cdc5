//! The transactions that the engine knows, which includes the map of aborted ones.
//!
//! ```text
//! Active ──► Prepared ──► Committed ──┐
//!    │          │            ▲        ├──► forgotten, once cleaned up
//!    ├──────────┼────────────┘        │
//!    └──────────┴──► Aborted ──► Reverted
//! ```
//!
//! The table's lock is never held across I/O, so rollback never waits for a disk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use undo_record::{Body, Lsn, Record, Xid};
use undo_wal::Position;

use crate::Phase;
use crate::index::Live;

/// What the log says of a transaction. A checkpoint stores it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Logged {
    pub(crate) phase: Phase,
    pub(crate) gid: Bytes,
    pub(crate) head: Option<Lsn>,
    /// The newest record that is not yet reverted.
    pub(crate) next: Option<Lsn>,
    pub(crate) records: u64,
    pub(crate) applied: u64,
    pub(crate) bytes: u64,
    pub(crate) litters: bool,
    /// Format 1's way to defer a clean-up: until every transaction aborted before this one ended is reverted.
    pub(crate) lingers: bool,
    /// If it commits, it is cleaned up only after these.
    pub(crate) after: Vec<Xid>,
    pub(crate) was_prepared: bool,
    /// Format 1 did not keep the segments that hold a transaction's releases.
    pub(crate) may_lack_releases: bool,
    pub(crate) last_active: u64,
    /// Zero until undo begins.
    pub(crate) undo_began: u64,
    /// The log segments that hold its chain, its releases and its marks: all that the index has of it.
    pub(crate) segments: Vec<u32>,
}

impl Logged {
    /// Whether a recovery would still have something to do for it.
    pub(crate) fn outlives_a_crash(&self) -> bool {
        let has_begun = self.head.is_some() || self.last_active > 0;
        has_begun && (self.litters || !self.phase.has_ended()) || self.phase == Phase::Prepared
    }
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) cause: String,
    pub(crate) attempts: u32,
    pub(crate) retry_at: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Txn {
    pub(crate) logged: Logged,
    /// What other transactions see. It follows `logged.phase` once that is durable, and leads it for an abort.
    pub(crate) phase: Phase,
    /// A lingering clean-up waits for the aborted transactions below this.
    pub(crate) horizon: u64,
    pub(crate) waits_for: Option<Xid>,
    /// Some thread is reverting, cleaning or deciding it.
    pub(crate) busy: bool,
    pub(crate) failure: Option<Failure>,
    pub(crate) aborted_at: Option<Instant>,
    /// Its keys were found to be still in use, and its revert is tried again at this time.
    pub(crate) postponed_until: Option<Instant>,
    /// Held while its keys are being restored. A writer keeps it until the keys it restored are released.
    ///
    /// It guards whether a writer's restore has failed since the present slice began. That may have left half done
    /// what the slice had finished, so the slice must not log its progress.
    pub(crate) gate: Arc<Mutex<bool>>,
}

#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) txns: BTreeMap<Xid, Txn>,
    pub(crate) aborted: BTreeSet<Xid>,
    /// Committed or reverted, and not yet cleaned up.
    pub(crate) littering: BTreeSet<Xid>,
    pub(crate) gids: BTreeMap<Bytes, Xid>,
    pub(crate) next_xid: u64,
    /// The images that take back temporary changes, oldest first.
    pub(crate) protected: Vec<Bytes>,
    /// Log written since the last checkpoint.
    pub(crate) tail_bytes: u64,
    /// Undo of large transactions forgotten since then, whose space a checkpoint would free.
    pub(crate) freed_bytes: u64,
    pub(crate) checkpoint_retry_at: Option<Instant>,
    /// The index has been rebuilt since then.
    pub(crate) has_stale_checkpoint: bool,
}

/// A transaction this large is worth a checkpoint when it goes.
const LARGE: u64 = 256 << 10;

impl Table {
    pub(crate) fn new(next_xid: u64, protected: Vec<Bytes>) -> Table {
        Table {
            txns: BTreeMap::new(),
            aborted: BTreeSet::new(),
            littering: BTreeSet::new(),
            gids: BTreeMap::new(),
            next_xid,
            protected,
            tail_bytes: 0,
            freed_bytes: 0,
            checkpoint_retry_at: None,
            has_stale_checkpoint: false,
        }
    }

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

    /// Takes in a record of `size` bytes, as it is appended or replayed.
    pub(crate) fn note(&mut self, lsn: Lsn, record: &Record, size: u64) {
        self.tail_bytes += size;
        self.next_xid = self.next_xid.max(record.xid.get().saturating_add(1));
        match &record.body {
            Body::Protect(image) => return self.protected.push(image.clone()),
            Body::Mended(depth) => return self.protected.truncate(*depth as usize),
            Body::Forget => return self.forget(record.xid),
            Body::Change(_) | Body::Prepare(_) | Body::Clock(_) | Body::After(_) => {
                _ = self.txns.entry(record.xid).or_default()
            }
            _ => {}
        }
        let Some(Txn { logged, .. }) = self.txns.get_mut(&record.xid) else { return };
        if let Body::Change(_) | Body::Rewound { .. } = record.body {
            (logged.head, logged.next) = (Some(lsn), Some(lsn));
            logged.bytes += size;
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
                logged.litters |= change.litters;
                logged.lingers |= change.lingers;
            }
            Body::Clock(time) => logged.last_active = *time,
            Body::UndoBegan(time) => logged.undo_began = *time,
            Body::After(other) => logged.after.push(*other),
            Body::Prepare(gid) => {
                (logged.phase, logged.gid, logged.was_prepared) = (Phase::Prepared, gid.clone(), true)
            }
            Body::Commit => logged.phase = Phase::Committed,
            Body::Abort => logged.phase = Phase::Aborted,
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
            Phase::Committed | Phase::Reverted if txn.logged.litters => {
                self.aborted.remove(&xid);
                self.littering.insert(xid);
            }
            Phase::Committed | Phase::Reverted => self.forget(xid),
        }
    }

    fn forget(&mut self, xid: Xid) {
        self.aborted.remove(&xid);
        self.littering.remove(&xid);
        self.freed_bytes += self.txns.remove(&xid).map(|txn| txn.logged.bytes).filter(|&n| n >= LARGE).unwrap_or(0);
    }

    /// A transaction whose undo may still need what `txn` left behind.
    ///
    /// One that is reverted has put everything back where it found it, so it waits for nobody.
    pub(crate) fn lingers_for(&self, txn: &Txn) -> Option<Xid> {
        let named = txn.logged.after.iter().find(|other| txn.phase != Phase::Reverted && self.txns.contains_key(other));
        named.or(self.aborted.first().filter(|oldest| txn.logged.lingers && oldest.get() < txn.horizon)).copied()
    }
}
