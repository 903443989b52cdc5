//! Which root a command means, and reaching its store: through the daemon, or by opening it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use undo_fs::{ErrorKind, Options, STORE_DIR, Store};
use undo_rpc::{Bytes, Client};

use crate::cli::Global;
use crate::output::{self, note, shown};
use crate::signals::{self, Phase};
use crate::status;

pub(crate) fn choose(global: &Global) -> Result<PathBuf> {
    let nearest = || std::env::current_dir().map(|here| undo_fs::find_root(&here).unwrap_or(here));
    let root = global.root.clone().map_or_else(nearest, Ok).context("cannot find the current directory")?;
    match Client::socket_of(&root) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(explained(&root, error)),
        _ => Ok(root),
    }
}

/// `error`, met on the way to the store of `root`, or in its place the permission that is missing.
pub(crate) fn explained(root: &Path, error: impl Into<anyhow::Error>) -> anyhow::Error {
    match undo_fs::explain_denial(root) {
        Some(cause) => anyhow::Error::new(cause).context(format!("{root:?}")),
        None => error.into().context(format!("{:?}", root.join(STORE_DIR))),
    }
}

/// The root, for a command that must not make a store.
pub(crate) fn with_store(global: &Global) -> Result<PathBuf> {
    let root = choose(global)?;
    ensure!(root.join(STORE_DIR).try_exists().with_context(|| format!("{root:?}"))?, "{root:?} has no store");
    Ok(root)
}

/// Opens the store, waiting for any one-shot command that has it. Gives a connection instead if a daemon has it.
pub(crate) fn open_or_connect(root: &Path, options: &Options) -> Result<Result<Store, Client>> {
    ensure!(
        !undo_exec::is_supervised(root),
        "this is inside `undo-bin run` on {root:?}, whose transaction is open until its command ends"
    );
    let mut has_waited = false;
    loop {
        if let Some(client) = Client::find(root).map_err(|error| explained(root, error))? {
            return Ok(Err(client));
        }
        match options.open(root) {
            Err(error) if error.kind() == ErrorKind::Busy => {}
            opened => return Ok(Ok(opened?)),
        }
        if !std::mem::replace(&mut has_waited, true) {
            note(format_args!("waiting for another process to finish with {root:?}"));
            if let Some(socket) = Client::socket_of(root).ok().filter(|socket| !socket.exists()) {
                note(format_args!("if that is a daemon, restart it: its socket {socket:?} has been removed"));
            }
        }
    }
}

/// How a drain has left the directory.
pub(crate) struct Finished {
    /// The exit status for a command that worked.
    pub(crate) status: u8,
    /// What has been rescued since the command began.
    pub(crate) rescued: Vec<Bytes>,
    /// The transactions whose changes are still to be undone, if that is known.
    pending: Option<Vec<u64>>,
}

impl Finished {
    pub(crate) fn has_undone(&self, xid: u64) -> bool {
        self.pending.as_ref().is_some_and(|pending| !pending.contains(&xid))
    }
}

/// The store of a one-shot command.
pub(crate) struct Root {
    /// Absolute, and free of symlinks.
    pub(crate) path: PathBuf,
    pub(crate) json: bool,
    /// `None` if a daemon has it.
    pub(crate) store: Option<Store>,
    rescued_before: HashSet<Vec<u8>>,
}

impl Root {
    pub(crate) fn existing(global: &Global) -> Result<Root> {
        with_store(global).and_then(|_| Root::open(global))
    }

    /// Makes the store if need be, but not the directory.
    pub(crate) fn open(global: &Global) -> Result<Root> {
        let path = choose(global)?;
        let path = path.canonicalize().with_context(|| format!("{path:?}"))?;
        let store = open_or_connect(&path, &Options::default().workers(0))?.ok();
        let mut root = Root { path, json: global.json, store, rescued_before: HashSet::new() };
        root.rescued_before = root.client()?.status()?.rescued.into_iter().map(|path| path.0).collect();
        Ok(root)
    }

    /// A new session.
    pub(crate) fn client(&self) -> Result<Client> {
        match &self.store {
            Some(store) => Ok(Client::local(store)),
            None => Client::find(&self.path)?.context("the daemon has stopped"),
        }
    }

    /// Waits until the directory itself is right, with a progress bar on a terminal if that takes long.
    pub(crate) fn drain(&self) -> Result<()> {
        signals::begin_drain();
        let (mut client, (done, is_done)) = (self.client()?, mpsc::channel::<()>());
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let (bar, mut watcher) = (output::progress_bar("undoing"), None);
                while !bar.is_hidden()
                    && is_done.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout)
                {
                    // Whatever stops the watcher stops the drain too, which reports it.
                    let Ok(Ok(status)) = watcher.get_or_insert_with(|| self.client()).as_mut().map(Client::status)
                    else {
                        break;
                    };
                    let left: u64 = status.reverting.iter().map(|txn| txn.records - txn.applied).sum();
                    let total = bar.length().unwrap_or(0).max(left);
                    bar.set_length(total);
                    bar.set_position(total - left);
                }
            });
            let drained = client.drain();
            drop(done);
            Ok(drained?)
        })
    }

    /// Drains. The inner error says why the directory still shows aborted changes.
    pub(crate) fn settle(&self) -> Result<Result<()>> {
        let drained = self.drain();
        // A clean-up that fails leaves the directory right.
        let settled = if drained.is_err() && !self.client()?.status()?.reverting.is_empty() { drained } else { Ok(()) };
        signals::enter(Phase::Idle);
        Ok(settled)
    }

    /// Drains, and reports what needs the user's attention.
    pub(crate) fn finish(&self) -> Finished {
        let drained = self.drain();
        let after = self.client().and_then(|mut client| Ok(client.status()?));
        let rescued =
            after.iter().flat_map(|after| &after.rescued).filter(|path| !self.rescued_before.contains(&path.0));
        let rescued: Vec<Bytes> = rescued.cloned().collect();
        rescued.iter().for_each(|path| note(format_args!("rescued {}", shown(&path.0))));
        let pending = after.as_ref().ok().map(|after| after.reverting.iter().map(|txn| txn.xid).collect());
        let failure = drained.and(after).err();
        if let Some(error) = &failure {
            note(format_args!("undo is still pending: {error:#}"));
            note("fix the cause and run `undo-bin recover`, or give up with `undo-bin abandon XID`");
        }
        let status = if failure.is_some() || !rescued.is_empty() { status::NEEDS_ATTENTION } else { status::DONE };
        Finished { status, rescued, pending }
    }

    /// Notes that the command's own changes are committed or held. A signal then leaves only others' undo pending.
    pub(crate) fn note_kept(&self) {
        let status = self.client().and_then(|mut client| Ok(client.status()?));
        // The drain that follows reports a failure.
        signals::enter(if status.is_ok_and(|status| status.reverting.is_empty()) {
            Phase::Kept
        } else {
            Phase::Undoing
        });
    }

    /// Finishes, whether or not the command worked.
    pub(crate) fn conclude(&self, outcome: Result<()>) -> Result<u8> {
        Ok(match outcome.map_err(|error| output::report(&error, self.json)) {
            Err(status::OUTCOME_UNKNOWN) => status::OUTCOME_UNKNOWN,
            outcome => self.finish().status.max(outcome.err().unwrap_or(status::DONE)),
        })
    }
}
