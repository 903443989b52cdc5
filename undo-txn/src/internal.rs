//! What `undo-recovery` and `undo-worker` need. It is not part of the stable interface.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use undo_record::{Record, Xid};
use undo_wal::storage::Storage;
use undo_wal::{Position, Wal};

use crate::engine::Core;
use crate::error::Result;
use crate::index::Index;
use crate::journal::Journal;
use crate::manifest::Manifest;
pub use crate::schedule::Job;
use crate::table::{Table, Txn};
use crate::{Config, Engine, Phase, Recovery, ResourceManager};

/// The engine's state while the log's tail is replayed into it.
#[derive(Debug)]
pub struct Replay {
    journal: Journal,
    from: Position,
    config: Config,
}

impl Replay {
    /// Loads the checkpoint, and opens the log and the index.
    pub fn load(storage: Arc<dyn Storage>, config: Config) -> Result<Replay> {
        let manifest = Manifest::load(&*storage)?;
        let options = undo_wal::Options::default().segment_size(config.segment_size).durable_to(manifest.replay_from);
        let mut table = Table::new(manifest.next_xid, manifest.protected);
        table.txns.extend(manifest.txns.into_iter().map(|(xid, logged)| (xid, Txn { logged, ..Txn::default() })));
        let (index, damage) = match Index::open(storage.clone(), manifest.runs) {
            Ok(index) => (index, None),
            Err(error) => (Index::open(storage.clone(), Vec::new())?, Some(error)),
        };
        let journal = Journal {
            wal: options.open_in(storage.clone())?,
            index,
            table: Mutex::new(table),
            order: Mutex::default(),
            checkpointing: Mutex::new(manifest.next_run),
            storage,
        };
        damage.map_or(Ok(()), |error| journal.rebuild(error, &mut journal.checkpointing.lock()))?;
        Ok(Replay { journal, from: manifest.replay_from, config })
    }

    /// The log, and where its tail starts.
    pub fn tail(&self) -> (&Wal, Position) {
        (&self.journal.wal, self.from)
    }

    /// Takes in a record of `len` bytes.
    pub fn replay(&self, position: Position, record: Record, len: usize) -> Result<()> {
        self.journal.note(position, record, len).map(drop)
    }

    /// Opens the engine, with each transaction in the phase that `fate` gives for the one that it logged.
    pub fn open<R: ResourceManager>(self, resource: R, mut fate: impl FnMut(Phase) -> Phase) -> Engine<R> {
        let mut table = self.journal.table.lock();
        let logged: Vec<(Xid, Phase)> = table.txns.iter().map(|(&xid, txn)| (xid, txn.logged.phase)).collect();
        logged.into_iter().for_each(|(xid, phase)| table.publish(xid, fate(phase)));
        drop(table);
        let (recovery, latch, waiting, begun, released, work_changed) = Default::default();
        let Replay { journal, config, .. } = self;
        Engine(Arc::new(Core { resource, config, journal, recovery, latch, waiting, begun, released, work_changed }))
    }
}

/// Keeps the report of the recovery that opened `engine`.
pub fn set_recovery<R: ResourceManager>(engine: &Engine<R>, recovery: Recovery) {
    engine.0.recovery.get_or_init(|| recovery);
}

/// The jobs that are due now: about `limit` of each kind at most.
pub fn due<R: ResourceManager>(engine: &Engine<R>, limit: usize) -> Vec<Job> {
    engine.0.due(&engine.0.journal.table.lock(), limit)
}

/// Runs one slice of a job, or less if `go_on` says no.
pub fn run<R: ResourceManager>(engine: &Engine<R>, job: Job, go_on: &dyn Fn() -> bool) {
    engine.0.run(job, go_on, false);
}

/// Blocks until some job is due, or [`stop`] is called with `flag`.
pub fn wait_for_work<R: ResourceManager>(engine: &Engine<R>, flag: &AtomicBool) {
    engine.0.wait_for_work(flag);
}

/// Sets `flag`, and wakes whoever waits with it.
pub fn stop<R: ResourceManager>(engine: &Engine<R>, flag: &AtomicBool) {
    let _table = engine.0.journal.table.lock();
    flag.store(true, Ordering::Relaxed);
    engine.0.work_changed.notify_all();
}

/// How many transactions have begun.
pub fn begun<R: ResourceManager>(engine: &Engine<R>) -> u64 {
    engine.0.begun.load(Ordering::Relaxed)
}

/// Whether any transaction waits for its revert or clean-up.
pub fn has_backlog<R: ResourceManager>(engine: &Engine<R>) -> bool {
    let table = engine.0.journal.table.lock();
    !table.aborted.is_empty() || !table.littering.is_empty()
}
