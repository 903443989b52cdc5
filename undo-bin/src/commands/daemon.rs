//! `daemon`: serving a root on a Unix socket.
//!
//! The server and the workers have threads of their own. The main thread refreshes the gauges and lets history
//! expire, until a signal comes. It does not wait for pending undo then, because the next start resumes that.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::{Result, bail};
use undo_serve::{Mounter, Prometheus, default_socket, listen, tend};

use crate::args::{Daemon, Global};
use crate::exit;
use crate::root::{self, Access};
use crate::signals::{self, Phase, Program};

pub(crate) fn serve(global: &Global, flags: &Daemon) -> Result<u8> {
    let root = &root::choose_to_serve(global)?;
    prepare_process(Program::Daemon)?;
    let metrics = Prometheus::install(flags.metrics)?;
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
        metrics.iter().for_each(|metrics| metrics.refresh(&store));
        if let Some(ended) = mount.take_if(|mount| !mount.is_serving()) {
            tracing::warn!(dir = ?ended.dir(), "the mount has been unmounted; the socket is still served");
        }
        signals::caught().is_none()
    });
    tracing::info!("stopping; unfinished undo resumes at the next start");
    drop((server, mount));
    Ok(exit::DONE)
}

/// Readies this process to serve many clients.
pub(super) fn prepare_process(program: Program) -> Result<()> {
    undo_serve::raise_descriptor_limit()?;
    Ok(signals::catch(program, false)?)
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
