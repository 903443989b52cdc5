//! `daemon`.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use undo_rpc::Server;

use crate::cli::Daemon;
use crate::{monitor, root};

const GAUGE_PERIOD: Duration = Duration::from_secs(1);

pub(crate) fn serve(root: &Path, flags: &Daemon) -> Result<u8> {
    grow_descriptor_table();
    let has_metrics = monitor::install(flags.metrics)?;
    // Until here a signal ends the process at once, which is as safe as any crash.
    let Ok(store) = root::open_or_connect(root, &flags.options())? else { bail!("a daemon already serves {root:?}") };
    let (mut signals, (stop, is_stopped)) = (Signals::new([SIGTERM, SIGINT])?, mpsc::channel());
    std::thread::spawn(move || stop.send(signals.forever().next()));

    let socket = flags.socket.clone().unwrap_or_else(|| store.root().join(undo_fs::STORE_DIR).join("socket"));
    let server = Server::start(&store, &socket).with_context(|| format!("cannot listen at {socket:?}"))?;
    tracing::info!(root = ?store.root(), ?socket, log = store.status().log_backend, "ready");
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).context("cannot notify systemd")?;
    loop {
        if has_metrics {
            monitor::refresh(&store);
        }
        if is_stopped.recv_timeout(GAUGE_PERIOD) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    tracing::info!("stopping; unfinished undo resumes at the next start");
    drop(server);
    Ok(crate::status::DONE)
}

/// Once there are threads, each growth of the table stalls a call for several scheduler ticks.
fn grow_descriptor_table() {
    if let Err(error) = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 2047) {
        tracing::debug!(%error, "the descriptor table stays small");
    }
}
