//! Building an [`Engine`] from what is on the disk. This is what `undo-recovery` is built on; other programs call that.
//!
//! 1. [`Checkpoint::load`] reads the last checkpoint, which says where the log's tail starts.
//! 2. [`RecoveredState::new`] starts from that checkpoint, and [`RecoveredState::configure`] gives it the settings.
//! 3. [`RecoveredState::replay`] takes in each record of the tail, in order.
//! 4. [`RecoveredState::abort`] rolls back each transaction that the log leaves active.
//! 5. [`Engine::from_recovered`] opens the engine.
//!
//! A replayed record goes through the same code as one that is being appended, so the state after step 3 is the state
//! that the engine had when it wrote the last record. No step touches the resource.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use undo_record::{Record, Xid};
use undo_wal::storage::Storage;
use undo_wal::{Position, Wal};

use crate::checkpoint::Soft;
use crate::engine::Core;
use crate::index::Index;
use crate::journal::Journal;
use crate::manifest::{Lead, Manifest, NUMBER_LIMIT};
use crate::table::{Table, Txn};
use crate::{Config, Engine, Error, Phase, Recovery, ResourceManager};

/// The transaction table and the version index, as they were at one position of the log.
#[derive(Debug)]
pub struct Checkpoint {
    manifest: Manifest,
    soft: Soft,
    durable_to: Position,
}

impl Checkpoint {
    /// Reads the last checkpoint. Where there has been none, it is an empty one at the start of the log.
    pub fn load(storage: &dyn Storage) -> Result<Checkpoint, Error> {
        let manifest = Manifest::load(storage)?;
        let soft = Soft { first_run: manifest.next_run, ..Soft::default() };
        Ok(Checkpoint { durable_to: manifest.replay_from, manifest, soft })
    }

    /// Like [`Checkpoint::load`], for a caller that has the log to itself. It gives a later checkpoint that was not synced,
    /// if [`Config::boot`] shows that nothing of that is lost, and deletes it otherwise.
    pub fn load_newest(storage: &dyn Storage, config: &Config) -> Result<Checkpoint, Error> {
        let Checkpoint { manifest, soft, durable_to } = Checkpoint::load(storage)?;
        let newest = manifest.load_soft(storage, config.boot)?;
        let (manifest, Lead { weight, durable_to }) = newest.unwrap_or((manifest, Lead { weight: 0, durable_to }));
        Ok(Checkpoint { manifest, soft: Soft { boot: config.boot, weight, ..soft }, durable_to })
    }

    /// Where the log's tail starts. The checkpoint reflects nothing later.
    pub fn replay_from(&self) -> Position {
        self.manifest.replay_from
    }

    /// How far the log is known to be durable. Only a checkpoint that was not synced has its tail start later.
    pub fn durable_to(&self) -> Position {
        self.durable_to
    }
}

/// An engine's state while it is being recovered.
#[derive(Debug)]
pub struct RecoveredState {
    journal: Journal,
    aborted: BTreeSet<Xid>,
}

impl RecoveredState {
    /// The state at `checkpoint`. It and `log` must both come from `storage`. A damaged index is rebuilt from the log.
    pub fn new(storage: Arc<dyn Storage>, checkpoint: Checkpoint, log: Wal) -> Result<RecoveredState, Error> {
        let Manifest { next_xid, next_run, runs, txns, system_actions, unerased, spared, replay_from } =
            checkpoint.manifest;
        if log.end() < replay_from {
            return Err(undo_wal::Error::Damaged(log.end()).into());
        }
        let mut table = Table { next_xid, system_actions, soft: checkpoint.soft, ..Table::default() };
        (table.unerased.listed, table.unerased.spared) = (unerased, spared);
        table.unerased.keep_within(&log.segment_sizes());
        table.txns.extend(txns.into_iter().map(|(xid, logged)| (xid, Txn { logged, ..Txn::default() })));
        let (index, damage) = match Index::open(storage.clone(), runs) {
            Ok(index) => (index, None),
            Err(error) => (Index::open(storage.clone(), Vec::new())?, Some(error)),
        };
        let (table, checkpointing) = (Mutex::new(table), Mutex::new(next_run));
        let journal = Journal {
            storage,
            wal: log,
            table,
            index,
            order: Mutex::default(),
            checkpointing,
            must_erase: Config::default().must_erase,
        };
        if let Some(error) = damage {
            journal.rebuild(error, &mut journal.checkpointing.lock())?;
        }
        Ok(RecoveredState { journal, aborted: BTreeSet::new() })
    }

    /// Takes on the settings that replaying a record depends on. Call it before [`RecoveredState::replay`].
    pub fn configure(&mut self, config: &Config) {
        self.journal.must_erase = config.must_erase;
    }

    /// The log.
    pub fn log(&self) -> &Wal {
        &self.journal.wal
    }

    /// Takes in the record that the log has at `position`, where it is an entry of `len` bytes.
    ///
    /// Every record from [`Checkpoint::replay_from`] to the end of the log must be given, once and in order.
    pub fn replay(&self, position: Position, record: Record, len: usize) -> Result<(), Error> {
        if record.xid.get() >= NUMBER_LIMIT {
            return Err(undo_wal::Error::Damaged(position).into());
        }
        self.journal.take_in(position, record, len).map(drop)
    }

    /// Each transaction that is not forgotten, oldest first, with the phase that its records give it.
    pub fn transactions(&self) -> Vec<(Xid, Phase)> {
        self.journal.table.lock().txns.iter().map(|(&xid, txn)| (xid, txn.logged.phase)).collect()
    }

    /// Has the engine open with `xid` rolled back, if its records leave it [`Phase::Active`]. An active transaction
    /// that is not rolled back keeps its locks for as long as the engine is open.
    pub fn abort(&mut self, xid: Xid) {
        self.aborted.insert(xid);
    }
}

/// # For a recovery pass
impl<R: ResourceManager> Engine<R> {
    /// Opens an engine on `state`. Reads are right at once, and what is left to undo is in its [`Engine::backlog`].
    pub fn from_recovered(state: RecoveredState, resource: R, config: Config) -> Engine<R> {
        for (xid, logged) in state.transactions() {
            let phase = if logged == Phase::Active && state.aborted.contains(&xid) { Phase::Aborted } else { logged };
            state.journal.table.lock().publish(xid, phase);
        }
        state.journal.table.lock().unerased.schedule();
        Engine(Arc::new(Core::new(resource, config, state.journal)))
    }

    /// Keeps the report that [`Engine::status`] gives of the recovery. Only the first call has an effect.
    pub fn set_recovery_report(&self, report: Recovery) {
        self.0.recovery.get_or_init(|| report);
    }
}
