//! Serving an open store, as `undo-bin daemon` and the PostgreSQL extension do: its socket, mounts, metrics and upkeep.
//!
//! ```
//! # let root = tempfile::tempdir()?;
//! let store = undo_fs::Store::open(&root)?;
//! let _server = undo_serve::listen(&store, &undo_serve::default_socket(&store))?;
//! assert!(undo_rpc::Client::find(&root)?.is_some());
//! # let is_wanted = || false;
//! undo_serve::tend(&store, is_wanted);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod mounter;
mod prometheus;
mod scrape;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use undo_fs::Store;
use undo_rpc::Server;

pub use mounter::Mounter;
pub use prometheus::{Metrics, Prometheus};

const PERIOD: Duration = Duration::from_secs(1);

/// Readies this process to serve many clients. Call it before starting any thread.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    grow_descriptor_table();
    Ok(())
}

/// Makes the kernel enlarge the table of file descriptors now. Once the process has threads, each enlargement would
/// stall a request for several scheduler ticks.
fn grow_descriptor_table() {
    if let Err(error) = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 2047) {
        tracing::debug!(%error, "the descriptor table stays small");
    }
}

/// `.undo/socket` in the root.
pub fn default_socket(store: &Store) -> PathBuf {
    store.root().join(undo_home::STORE_DIR).join("socket")
}

/// Serves the protocol at `socket`, mounts included, until the result is dropped.
pub fn listen(store: &Store, socket: &Path) -> io::Result<Server> {
    Server::start_with_mounter(store, socket, Arc::new(Mounter(store.clone())))
        .map_err(|error| io::Error::new(error.kind(), format!("cannot listen at {socket:?}: {error}")))
}

/// Looks after the store once a second, until `goes_on` says no. Unparking the thread has that asked at once.
pub fn tend(store: &Store, mut goes_on: impl FnMut() -> bool) {
    let (history, mut is_expiry_failing) = (undo_history::History::new(store), false);
    let mut generation = history.generation();
    while goes_on() {
        // A command that has just left an entry lets the older ones expire itself, so that it can name them.
        let is_quiet = std::mem::replace(&mut generation, history.generation()) == generation;
        let failure =
            is_quiet.then(|| history.expire().and_then(|_| Ok(store.expire_discarded()?))).and_then(Result::err);
        if let Some(error) = failure.as_ref().filter(|_| !is_expiry_failing) {
            tracing::warn!(%error, "old entries of history cannot be deleted");
        }
        is_expiry_failing = failure.is_some() || is_expiry_failing && !is_quiet;
        // The store's links are mended only between transactions: a command that deletes them would stumble on new
        // ones.
        if store.status().transactions.iter().all(|txn| txn.phase != undo_fs::Phase::Active) {
            store.mend_links();
        }
        std::thread::park_timeout(PERIOD);
    }
}
