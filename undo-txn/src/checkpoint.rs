//! Checkpoints, which bound the index's memory and what recovery reads, and free the log that nothing needs.
//!
//! A checkpoint copies the transaction table and freezes the index at one position of the log. It flushes the log,
//! writes the index as a run, and replaces the checkpoint file by a rename. Old runs and segments go only after that,
//! so a crash at any point leaves either the old checkpoint or the new one, with all that it refers to.
//!
//! That takes five syncs. A *soft* checkpoint syncs nothing, and frees nothing. It serves a restart after a kill,
//! where nothing unsynced is lost, so durable ones can be rarer: see [`crate::Config::boot`].

use std::collections::BTreeSet;

use undo_record::Xid;
use undo_wal::Position;

use crate::engine::Core;
use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::manifest::{Lead, Manifest};
use crate::table::Table;

/// Replaying a record takes about as long as reading this many bytes of the log.
const RECORD_WEIGHT: u64 = 512;
/// Below this many records, replaying the tail is quicker than a checkpoint, so only its bytes count.
const MANY_RECORDS: u64 = 2048;

/// A checkpoint is durable once the log since the last such has this many times the weight that makes one due.
const SOFT_PER_DURABLE: u64 = 4;

/// The settings and the state of soft checkpoints.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Soft {
    pub(crate) boot: Option<u128>,
    /// The weight of the log from the last durable checkpoint to the last soft one.
    pub(crate) weight: u64,
    /// The runs with lower numbers are synced, and a durable checkpoint may list them.
    pub(crate) first_run: u64,
}

/// A checkpoint that has just been taken.
pub(crate) struct Taken {
    pub(crate) replay_from: Position,
    /// The transactions whose records were still needed at that position.
    pub(crate) live: BTreeSet<Xid>,
    /// Whether the checkpoint lists for erasure the images of a transaction in `live` that a recovery would not know
    /// of.
    pub(crate) lists_live_images: bool,
}

impl Table {
    /// The size of the log since the last checkpoint, or more if it is many small records.
    fn tail_weight(&self) -> u64 {
        if self.urgency() > self.tail_bytes {
            self.tail_bytes.max(self.tail_records * RECORD_WEIGHT)
        } else {
            self.tail_bytes
        }
    }

    /// What makes a checkpoint due. A soft one is cheap, so it is due after half as many records.
    pub(crate) fn urgency(&self) -> u64 {
        let records = self.tail_records * if self.soft.boot.is_some() { 2 } else { 1 };
        self.tail_bytes.max(if records < MANY_RECORDS { 0 } else { records * RECORD_WEIGHT })
    }
}

impl<R> Core<R> {
    pub(crate) fn checkpoint_is_due(&self, table: &Table) -> bool {
        table.urgency() + table.freed_bytes >= self.config.checkpoint_bytes || table.has_stale_checkpoint
    }
}

impl Journal {
    /// Takes a durable checkpoint if, once it is this caller's turn, `is_due` still wants one. Transactions go on meanwhile.
    pub(crate) fn checkpoint(&self, is_due: impl Fn() -> bool) -> Result<()> {
        self.bound_tail(0, is_due)
    }

    /// Like [`Journal::checkpoint`], but the checkpoint is soft if that will do. `budget` is what makes one due.
    pub(crate) fn bound_tail(&self, budget: u64, is_due: impl Fn() -> bool) -> Result<()> {
        let next_run = &mut *self.checkpointing.lock();
        if !is_due() {
            return Ok(());
        }
        let table = self.table.lock();
        let is_near_a_durable_one =
            table.soft.weight.saturating_add(table.tail_weight()) < budget.saturating_mul(SOFT_PER_DURABLE);
        let boot =
            table.soft.boot.filter(|_| is_near_a_durable_one && table.freed_bytes == 0 && !table.has_stale_checkpoint);
        drop(table);
        match boot.map(|boot| self.write_checkpoint(next_run, Some(boot))) {
            Some(Err(Error::Damaged(_))) | None => self.take_checkpoint(next_run).map(drop),
            Some(soft) => soft.map(drop),
        }
    }

    /// Takes a durable checkpoint, and rebuilds the index if that meets damage. `next_run` is what `checkpointing` guards.
    pub(crate) fn take_checkpoint(&self, next_run: &mut u64) -> Result<Taken> {
        // A merge of runs can be the first reader to meet damage in a run.
        self.write_checkpoint(next_run, None)
            .or_else(|error| self.rebuild(error, next_run).and_then(|()| self.write_checkpoint(next_run, None)))
    }

    /// With a `boot` the checkpoint is soft.
    fn write_checkpoint(&self, next_run: &mut u64, boot: Option<u128>) -> Result<Taken> {
        let (mut manifest, mut soft, live, needed, tail_bytes, tail_records, freed_bytes, lists_live_images);
        {
            let _order = self.order.lock();
            self.index.freeze();
            let replay_from = self.wal.end();
            let mut table = self.table.lock();
            table.unerased.list();
            // A transaction that has logged its end, and is not yet forgotten, appears in the checkpoint only by its
            // places to erase.
            let ending = table.txns.values().map(|txn| &txn.logged).filter(|txn| !txn.outlives_a_crash());
            lists_live_images = ending.clone().any(|txn| txn.first_to_erase.is_some());
            let mut unerased = table.unerased.listed.clone();
            ending.for_each(|txn| unerased.add_those_of(txn));
            let txns = table.txns.iter().filter(|(_, txn)| txn.logged.outlives_a_crash());
            manifest = Manifest {
                replay_from,
                next_xid: table.next_xid,
                next_run: *next_run + 1,
                runs: Vec::new(),
                txns: txns.map(|(&xid, txn)| (xid, txn.logged.clone())).collect(),
                system_actions: table.system_actions.clone(),
                unerased,
                spared: table.unerased.spared.clone(),
            };
            (live, needed) = table.needs();
            (tail_bytes, tail_records, freed_bytes) = (table.tail_bytes, table.tail_records, table.freed_bytes);
            soft = Soft { weight: table.soft.weight.saturating_add(table.tail_weight()), ..table.soft };
            // A durable checkpoint that fails may yet be the one on disk, so no soft one may follow it and delete its run.
            if boot.is_none() {
                table.soft.weight = u64::MAX;
            }
        }
        if boot.is_some() { self.wal.write_out() } else { self.wal.flush() }?;
        let durable_to = manifest.replay_from.min(self.wal.durable_end());
        assert!(boot.is_some() || durable_to == manifest.replay_from, "X4: a checkpoint is ahead of the log");
        // A failed checkpoint may yet be the one on disk, so its run's number is never used again.
        *next_run += 1;
        let runs = self.index.write_frozen(*next_run - 1, &live, soft.first_run, boot.is_none())?;
        manifest.runs = runs.iter().map(|run| run.info.clone()).collect();
        match boot {
            Some(boot) => manifest.store_soft(&*self.storage, boot, Lead { weight: soft.weight, durable_to })?,
            None => manifest.store(&*self.storage).map(|()| (soft.weight, soft.first_run) = (0, *next_run))?,
        }
        self.index.install(runs);
        {
            let mut table = self.table.lock();
            table.tail_bytes -= tail_bytes;
            table.tail_records -= tail_records;
            table.soft = soft;
            if boot.is_none() {
                table.freed_bytes -= freed_bytes;
                table.has_stale_checkpoint = false;
            }
        }
        metrics::counter!("undo_checkpoints_total").increment(1);
        if boot.is_some() {
            self.index.remove_unused_runs(soft.first_run)?;
        } else {
            Manifest::remove_soft(&*self.storage)?;
            self.index.remove_unused_runs(0)?;
            self.wal.prune(manifest.replay_from, |segment| needed.contains(&segment))?;
            let segments = self.wal.segment_sizes();
            self.table.lock().unerased.keep_within(&segments);
        }
        Ok(Taken { replay_from: manifest.replay_from, live: live.owners.into_iter().collect(), lists_live_images })
    }
}
