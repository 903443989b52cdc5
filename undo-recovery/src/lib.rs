//! The recovery pass: a checkpoint and the log's tail in, an open [`Engine`] out.
//!
//! It reads about [`Config::checkpoint_bytes`] of log, however large the transactions that a crash caught. Those
//! are marked aborted, which makes every read right at once; their undo runs after the engine is open.
//!
//! ```
//! # struct Nothing;
//! # impl undo_txn::ResourceManager for Nothing {
//! #     type Error = undo_txn::Error;
//! #     type Dirty = ();
//! #     fn restore(&self, _: &undo_txn::View<Self>, _: &undo_txn::Undo, _: &mut ()) -> Result<(), Self::Error> { Ok(()) }
//! #     fn sync(&self, _: ()) -> Result<(), Self::Error> { Ok(()) }
//! # }
//! # let dir = tempfile::tempdir()?;
//! let engine = undo_recovery::open(&dir, Nothing)?;
//! let mut txn = engine.begin();
//! txn.set_instant_abort_threshold(0);
//! txn.plan(|plan| plan.save(b"key", || Ok(b"before".to_vec())))?;
//! txn.apply(|_, _| Ok(()))?;
//! drop((txn, engine)); // As in a crash: nothing has been reverted.
//!
//! let engine = undo_recovery::open(&dir, Nothing)?;
//! assert_eq!(engine.status().recovery.losers, 1);
//! assert_eq!(engine.read(|view| view.before_image(b"key"))?.unwrap(), "before");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use undo_record::Record;
use undo_txn::internal::{self, Replay};
use undo_txn::{Config, Engine, Error, Phase, Recovery, ResourceManager};
use undo_wal::storage::{Backend, Directory, Storage};

/// When the transactions that a crash caught are undone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// After opening, by workers or by whoever needs their keys.
    #[default]
    Deferred,
    /// Before opening, for programs that read the resource directly. It takes as long as they were large.
    Blocking,
}

/// Opens the engine whose log is in `dir` with default settings, making both if need be. The parent of `dir`
/// must exist.
pub fn open<R: ResourceManager>(dir: impl AsRef<Path>, resource: R) -> Result<Engine<R>, R::Error> {
    open_with(dir, resource, Config::default(), Mode::Deferred)
}

/// Like [`open`], with settings. In [`Mode::Blocking`] a revert that fails is an error too.
pub fn open_with<R: ResourceManager>(
    dir: impl AsRef<Path>,
    resource: R,
    config: Config,
    mode: Mode,
) -> Result<Engine<R>, R::Error> {
    let storage = Directory::open(dir, Backend::Auto).map_err(Error::from)?;
    recover(Arc::new(storage), resource, config, mode, |_| Ok(()))
}

/// For `undo-fs`: opens the engine whose log is in `storage`, making it if need be.
///
/// `inspect` sees the engine before anything is undone, and can refuse it.
#[doc(hidden)]
pub fn recover<R: ResourceManager>(
    storage: Arc<dyn Storage>,
    resource: R,
    config: Config,
    mode: Mode,
    inspect: impl FnOnce(&Engine<R>) -> Result<(), R::Error>,
) -> Result<Engine<R>, R::Error> {
    let (started, mut report) = (Instant::now(), Recovery::default());
    let replay = Replay::load(storage, config)?;
    report.records_replayed = replay_tail(&replay)?;
    let engine = replay.open(resource, |logged| {
        let phase = fate(logged);
        report.losers += u64::from(phase == Phase::Aborted);
        phase
    });
    inspect(&engine)?;
    let aborted = engine.status().transactions.into_iter().filter(|txn| txn.phase == Phase::Aborted);
    let to_undo: u64 = aborted.map(|txn| txn.records - txn.applied).sum();
    tracing::info!(records_replayed = report.records_replayed, "recovery: read the checkpoint and the log's tail");
    tracing::info!(transactions = report.losers, records_to_undo = to_undo, "recovery: rolled back");
    if mode == Mode::Blocking {
        engine.drain()?;
        report.applied_before_open = to_undo;
    }
    // Taking the latch mends any temporary change that the crash interrupted. If it cannot, the next call tries.
    if let Err(error) = engine.read(|_| Ok(())) {
        tracing::error!(%error, "recovery: a temporary change cannot be taken back yet");
    }
    report.duration = started.elapsed();
    tracing::info!(records_applied = report.applied_before_open, took = ?report.duration, "recovery: open");
    metrics::gauge!("undo_recovery_duration_seconds").set(report.duration);
    metrics::counter!("undo_aborts_total", "path" => "recovery").increment(report.losers);
    internal::set_recovery(&engine, report);
    Ok(engine)
}

fn replay_tail(replay: &Replay) -> Result<u64, Error> {
    let (wal, from) = replay.tail();
    wal.entries(from).try_fold(0, |count, entry| {
        let (position, bytes) = entry?;
        let len = bytes.len();
        let record = Record::decode(bytes.into()).map_err(|_| undo_wal::Error::Damaged(position))?;
        replay.replay(position, record, len).map(|()| count + 1)
    })
}

/// Presumed abort: only a record keeps a transaction's changes.
fn fate(logged: Phase) -> Phase {
    if logged == Phase::Active { Phase::Aborted } else { logged }
}
