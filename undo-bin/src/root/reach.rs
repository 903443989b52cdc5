//! Reaching a root's store: through the daemon, or by opening it.
//!
//! Only one process has a store open at a time. If that is a daemon, a command connects to it. Otherwise the command
//! opens the store itself, and talks to it through the same [`Client`]. A `run` may keep the store for hours, so it serves
//! reads meanwhile, and commands that only read connect to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use undo_fs::{ErrorKind, Options, Store};
use undo_rpc::{Client, Peer};

use super::explained;
use crate::output::note;

/// How long a command inside a run waits for the run to serve reads.
const SERVED_WITHIN: Duration = Duration::from_secs(10);

/// How a store was reached.
pub(crate) enum Access {
    /// This process has it open.
    Opened(Store),
    /// A daemon has it open.
    ServedByDaemon,
}

/// Opens the store, unless a daemon serves it. Waits for any other command that has it open.
pub(crate) fn reach(root: &Path, options: &Options) -> Result<Access> {
    refuse_inside_a_run(root)?;
    let store = open_unless(root, options, || has_daemon(root))?;
    Ok(store.map_or(Access::ServedByDaemon, Access::Opened))
}

pub(super) fn has_daemon(root: &Path) -> Result<bool> {
    Ok(Client::find(root).map_err(|error| explained(root, error))?.is_some())
}

/// The `run` that has the store open, if it serves reads.
pub(super) fn running_command(root: &Path) -> Option<Client> {
    Client::find_reader(root, || Err(std::io::Error::other("the run has ended")))
}

/// Such as "undo-bin run make (pid 7)", with what to do if it is suspended.
pub(super) fn name_of(run: &Peer) -> String {
    let remedy = if undo_exec::is_stopped(run.pid) { ", which is suspended: continue it, as with `fg`" } else { "" };
    format!("`{}` (pid {}){remedy}", run.command, run.pid)
}

fn refuse_inside_a_run(root: &Path) -> Result<()> {
    ensure!(
        !undo_exec::is_supervised(root),
        "this is inside `undo-bin run` on {root:?}, whose transaction is open until its command ends"
    );
    Ok(())
}

/// Waits until the store can be opened, or `is_served` by the process that has it.
fn open_unless(root: &Path, options: &Options, mut is_served: impl FnMut() -> Result<bool>) -> Result<Option<Store>> {
    let mut has_waited = false;
    let mut is_busy = false;
    while !is_served()? {
        if is_busy && !std::mem::replace(&mut has_waited, true) {
            name_the_holder(root);
        }
        match options.open(root) {
            Err(error) if error.kind() == ErrorKind::Busy => is_busy = true,
            opened => return Ok(Some(opened?)),
        }
    }
    Ok(None)
}

/// As [`open_unless`], for a command that only reads, and so may be part of a run.
pub(super) fn open_to_read(
    root: &Path,
    options: &Options,
    mut is_served: impl FnMut() -> Result<bool>,
) -> Result<Option<Store>> {
    // The run that this process is part of begins to serve a moment after its command has started.
    let began = Instant::now();
    while undo_exec::is_supervised(root) {
        if is_served()? {
            return Ok(None);
        } else if began.elapsed() >= SERVED_WITHIN {
            refuse_inside_a_run(root)?;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    open_unless(root, options, is_served)
}

/// Says which process this one waits for, and what to do about it.
fn name_the_holder(root: &Path) {
    note(format_args!("waiting for another process to finish with {root:?}"));
    if let Some(run) = running_command(root).and_then(|run| run.server()) {
        return note(format_args!(
            "it is {}; let it end, or start a daemon to run commands side by side",
            name_of(&run)
        ));
    } else if let Some(holder) = undo_home::holder(root) {
        note(format_args!("it is {}", name_of(&Peer::with_pid(holder))));
    }
    match Client::socket_of(root).ok().filter(|socket| !socket.exists()) {
        Some(socket) => note(format_args!("if that is a daemon, restart it: its socket {socket:?} has been removed")),
        None => note("a program that embeds the library answers if it calls `undo_rpc::Server::start_read_only`"),
    }
}

/// Reading a store that a `run` has open. The run may end at any time, and this process then takes its turn.
pub(super) struct Visit {
    root: PathBuf,
    options: Options,
    opened: Mutex<Option<Store>>,
}

impl Visit {
    pub(super) fn new(root: PathBuf, options: Options) -> Arc<Visit> {
        Arc::new(Visit { root, options, opened: Mutex::default() })
    }

    /// Whether the run has ended, and this process has the store now.
    pub(super) fn has_opened(&self) -> bool {
        self.opened.lock().is_some()
    }

    pub(super) fn client(self: &Arc<Visit>) -> Result<Client> {
        let (mut opened, mut served) = (self.opened.lock(), None);
        if opened.is_none() {
            *opened = open_to_read(&self.root, &self.options, || {
                let visit = self.clone();
                let successor = move || visit.client().map_err(std::io::Error::other);
                served = Client::find(&self.root)?.or_else(|| Client::find_reader(&self.root, successor));
                Ok(served.is_some())
            })?;
        }
        served.or(opened.as_ref().map(Client::local)).context("the store cannot be reached")
    }
}
