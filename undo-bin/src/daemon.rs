//! `daemon`.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use undo_rpc::Server;

use crate::cli::Daemon;
use crate::signals::{self, Phase, Program};
use crate::{monitor, root};

const GAUGE_PERIOD: Duration = Duration::from_secs(1);

pub(crate) fn serve(root: &Path, flags: &Daemon) -> Result<u8> {
    grow_descriptor_table();
    signals::catch(Program::Daemon, false)?;
    let metrics = monitor::install(flags.metrics)?;
    // Until here a signal ends the process at once, which is as safe as any crash.
    let Ok(store) = root::open_or_connect(root, &flags.options())? else { bail!("a daemon already serves {root:?}") };
    signals::enter(Phase::Serving);

    let socket = flags.socket.clone().unwrap_or_else(|| store.root().join(undo_fs::STORE_DIR).join("socket"));
    let server = Server::start(&store, &socket).with_context(|| format!("cannot listen at {socket:?}"))?;
    tracing::info!(root = ?store.root(), ?socket, log = store.status().log_backend, "ready");
    if let Err(error) = notify_ready() {
        tracing::warn!(%error, "cannot notify the service manager");
    }
    while signals::caught().is_none() {
        metrics.iter().for_each(|metrics| monitor::refresh(&store, metrics));
        std::thread::park_timeout(GAUGE_PERIOD);
    }
    tracing::info!("stopping; unfinished undo resumes at the next start");
    drop(server);
    Ok(crate::status::DONE)
}

/// See sd_notify(3). A leading `@` stands for the abstract namespace.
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

/// Once there are threads, each growth of the table stalls a call for several scheduler ticks.
fn grow_descriptor_table() {
    if let Err(error) = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 2047) {
        tracing::debug!(%error, "the descriptor table stays small");
    }
}
