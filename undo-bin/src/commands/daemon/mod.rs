//! `daemon`: serving a root on a Unix socket.
//!
//! The server and the workers have threads of their own. The main thread refreshes the gauges and lets history
//! expire, until a signal comes. It does not wait for pending undo then, because the next start resumes that.

mod prometheus;
mod scrape;

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use undo_fs::Store;
use undo_rpc::Server;

use crate::args::{Daemon, Global};
use crate::exit;
use crate::mounter::Mounter;
use crate::root::{self, Access};
use crate::signals::{self, Phase, Program};

const PERIOD: Duration = Duration::from_secs(1);

pub(crate) fn serve(global: &Global, flags: &Daemon) -> Result<u8> {
    let root = &root::choose_to_serve(global)?;
    prepare_process(Program::Daemon)?;
    let metrics = prometheus::install(flags.metrics)?;
    // Until here a signal ends the process at once, which is as safe as any crash.
    let Access::Opened(store) = root::reach(root, &global.placing(flags.options()))? else {
        bail!("a daemon already serves {root:?}")
    };
    signals::enter(Phase::Serving);

    let mut mount =
        flags.mount.as_ref().map(|dir| Mounter(store.clone()).at(dir, None, flags.allow_other)).transpose()?;
    let socket = flags.socket.clone().unwrap_or_else(|| default_socket(&store));
    let server = listen(&store, &socket)?;
    tracing::info!(root = ?store.root(), ?socket, log = store.status().log_backend, "ready");
    if let Err(error) = notify_ready() {
        tracing::warn!(%error, "cannot notify the service manager");
    }
    tend(&store, || {
        metrics.iter().for_each(|metrics| prometheus::refresh(&store, metrics));
        if let Some(ended) = mount.take_if(|mount| !mount.is_serving()) {
            tracing::warn!(dir = ?ended.dir(), "the mount has been unmounted; the socket is still served");
        }
        true
    });
    tracing::info!("stopping; unfinished undo resumes at the next start");
    drop((server, mount));
    Ok(exit::DONE)
}

/// Readies this process to serve many clients.
pub(super) fn prepare_process(program: Program) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    grow_descriptor_table();
    Ok(signals::catch(program, false)?)
}

pub(super) fn default_socket(store: &Store) -> PathBuf {
    store.root().join(undo_home::STORE_DIR).join("socket")
}

pub(super) fn listen(store: &Store, socket: &Path) -> Result<Server> {
    Server::start_with_mounter(store, socket, Arc::new(Mounter(store.clone())))
        .with_context(|| format!("cannot listen at {socket:?}"))
}

/// Looks after the store once a second, until a signal comes or `goes_on` says no.
pub(super) fn tend(store: &Store, mut goes_on: impl FnMut() -> bool) {
    let (history, mut is_expiry_failing) = (undo_history::History::new(store), false);
    let mut generation = history.generation();
    while signals::caught().is_none() && goes_on() {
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

/// Tells systemd that the daemon is ready: see sd_notify(3). A leading `@` stands for the abstract namespace.
fn notify_ready() -> io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    }?;
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(Duration::from_secs(5)))?;
    socket.send_to_addr(b"READY=1\n", &address).map(drop)
}

/// Makes the kernel enlarge the table of file descriptors now. Once the process has threads, each enlargement would
/// stall a request for several scheduler ticks.
fn grow_descriptor_table() {
    if let Err(error) = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 2047) {
        tracing::debug!(%error, "the descriptor table stays small");
    }
}
