//! The recovery pass: a checkpoint and the log's tail in, an open [`Engine`] out.
//!
//! It reads about [`Config::checkpoint_bytes`] of log, however large the transactions that a crash caught. Those
//! are marked aborted, which makes every read right at once; their undo runs after the engine is open.
//!
//! 1. **Load** (`load.rs`): read the checkpoint, open the log, and replay its tail.
//! 2. **Analysis** (`analysis.rs`): decide the fate of each transaction.
//! 3. **Undo**, only in [`Mode::Blocking`].
//! 4. **Report** (`report.rs`): to the log, the metrics and [`Engine::status`].
//!
//! A transaction's changes are durable before its commit record is, so only a resource that makes promises has anything
//! to [redo](Engine::redo_promised). The first two steps change nothing in the resource, and undo may be repeated, so a
//! crash during recovery needs no special care.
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

mod analysis;
mod load;
mod report;

use std::path::Path;
use std::sync::Arc;

use undo_txn::{Config, Engine, Error, ResourceManager};
use undo_wal::storage::{Backend, Directory, Storage};

use crate::report::Report;

/// When the transactions that a crash caught are undone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// After opening, by workers or by whoever needs their keys.
    #[default]
    Deferred,
    /// Before opening, for programs that read the resource directly. The time grows with the size of the transactions.
    Blocking,
}

/// Opens the engine whose log is in `dir` with default settings, making both if need be. The parent of `dir`
/// must exist.
///
/// It locks `dir` until the engine, its clones, its transactions and its workers are all dropped. Until then another
/// opening, in this process too, fails with an [`undo_txn::Error::Io`] of kind `WouldBlock`.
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

/// Like [`open_with`], for a log in any [`Storage`], and with a look before anything is undone.
///
/// `inspect` gets the engine after analysis, when [`Engine::status`] lists what the crash left and the resource has not
/// been touched. If it fails, recovery stops there and returns its error. A read within it first undoes any system
/// action that the crash interrupted.
pub fn recover<R: ResourceManager>(
    storage: Arc<dyn Storage>,
    resource: R,
    config: Config,
    mode: Mode,
    inspect: impl FnOnce(&Engine<R>) -> Result<(), R::Error>,
) -> Result<Engine<R>, R::Error> {
    let mut report = Report::start();
    let mut loaded = load::load(storage, &config)?;
    let losers = analysis::abort_losers(&mut loaded.state);
    let engine = Engine::from_recovered(loaded.state, resource, config);
    inspect(&engine)?;
    report.analysed(&engine, loaded.records_replayed, losers);
    if mode == Mode::Blocking {
        engine.finish_pending()?;
        // A disk too full for an erasure or a checkpoint must not keep the store shut. A failure is logged, and the
        // work stays due.
        engine.backlog().erase();
        engine.backlog().checkpoint_if_due();
        report.undone();
    }
    // Any read first undoes the system actions that the crash interrupted. If this one cannot, the next call tries.
    if let Err(error) = engine.read(|_| Ok(())) {
        tracing::error!(%error, "recovery: a temporary change cannot be taken back yet");
    }
    report.publish(&engine);
    Ok(engine)
}
