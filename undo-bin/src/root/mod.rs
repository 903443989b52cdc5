//! A root's store, as a command holds it.
//!
//! A command *drains* before it exits: it waits until every aborted transaction is undone on disk, so that the next program
//! finds the files right.

mod locate;
mod reach;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use undo_fs::{Options, Store};
use undo_rpc::reply::Status;
use undo_rpc::{Bytes, Client};
use undo_screen::shown;

use crate::args::Global;
use crate::exit;
use crate::output::{self, note};
use crate::signals::{self, Phase};
pub(crate) use locate::{choose, choose_to_serve, explained, locate, real_path, with_store};
pub(crate) use reach::{Access, reach};
use reach::{Visit, has_daemon, name_of, open_to_read, running_command};

/// Begins a command's transaction. Without a `label`, the user has asked that nothing of it be kept.
pub(crate) fn begin(client: &mut Client, label: Option<&str>, lock_timeout: Option<Duration>) -> Result<u64> {
    // A threshold of 0 makes any rollback return at once. `finish` then does the undo, and shows its progress.
    Ok(match label {
        Some(_) => client.begin_in(label, crate::paths::cwd().as_deref(), Some(0), lock_timeout),
        None => client.begin_keeping_nothing(Some(0), lock_timeout),
    }?)
}

/// Rolls back the open transaction, and leaves any failure for the drain that follows to report.
///
/// Closing the connection would roll back too, but a drain on another connection could then start before the rollback
/// does, and miss it.
pub(crate) fn roll_back_quietly(client: &mut Client) {
    if let Err(error) = client.rollback(false) {
        tracing::debug!(%error, "the drain that follows reports what is pending");
    }
}

/// What a program finds if it reads the directory directly.
pub(crate) enum OnDisk {
    /// No aborted change is left.
    Current,
    /// Aborted changes are still there, because their undo fails with this error.
    UndoPending(anyhow::Error),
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

/// The store, as any command but the daemon holds it.
pub(crate) struct Root {
    /// Absolute, and free of symlinks.
    pub(crate) path: PathBuf,
    pub(crate) json: bool,
    /// The open store. `None` if a daemon or a `run` has it open.
    pub(crate) store: Option<Store>,
    /// Present if a `run` has the store open.
    visit: Option<Arc<Visit>>,
    rescued_before: HashSet<Vec<u8>>,
    /// The entries that had expired early when the command began, and those that it has named since.
    known_expiries: Mutex<HashSet<u64>>,
    /// Whether the store was made for a command that has yet to change anything.
    is_on_trial: AtomicBool,
}

impl Drop for Root {
    fn drop(&mut self) {
        if *self.is_on_trial.get_mut() {
            self.store = None;
            if let Err(error) = undo_home::remove_unused_store(&self.path) {
                note(format_args!("the new store holds nothing, and cannot be removed: {error}"));
            }
        }
    }
}

fn one_shot(global: &Global) -> Options {
    // A command drains where it can report the result, and where a signal can cut that short.
    global.placing(Options::default().workers(0).drain_on_close(false).store_in_state_home())
}

impl Root {
    /// Opens a root that already has a store.
    pub(crate) fn existing(global: &Global) -> Result<Root> {
        Root::open_at(global, with_store(global).and_then(locate::real)?)
    }

    /// Like [`Root::existing`], for a command that only reads. It does not wait for a `run`.
    pub(crate) fn for_reading(global: &Global) -> Result<Root> {
        let path = with_store(global).and_then(locate::real)?;
        let (options, mut run) = (one_shot(global), None);
        let store = open_to_read(&path, &options, || {
            run = running_command(&path);
            Ok(run.is_some() || has_daemon(&path)?)
        })?;
        if let Some(run) = run.as_ref().and_then(Client::server).filter(|run| undo_exec::is_stopped(run.pid)) {
            // Waiting for a suspended run would block the very shell that can continue it.
            anyhow::bail!("the store is open in {}", name_of(&run));
        }
        let visit = run.map(|_| Visit::new(path.clone(), options));
        Root::new(path, global, store, visit)
    }

    /// Opens a root, and makes its store if there is none. The directory must exist.
    pub(crate) fn open(global: &Global) -> Result<Root> {
        Root::open_at(global, real_path(global)?)
    }

    fn open_at(global: &Global, path: PathBuf) -> Result<Root> {
        let store = match reach(&path, &one_shot(global))? {
            Access::Opened(store) => Some(store),
            Access::ServedByDaemon => None,
        };
        Root::new(path, global, store, None)
    }

    /// Like [`Root::open`]. A store that this makes is removed again, unless `--store` has asked for it, it comes to hold
    /// something, or [`Root::keep_store`] is called.
    pub(crate) fn open_on_trial(global: &Global, path: PathBuf) -> Result<Root> {
        // An error is ignored here, since opening the root reports it.
        let is_new = undo_home::has_store(&path).is_ok_and(|has_store| !has_store);
        let root = Root::open_at(global, path)?;
        root.is_on_trial.store(is_new && global.store.is_none() && root.store.is_some(), Ordering::Relaxed);
        Ok(root)
    }

    /// Says that the command has changed the tree, which therefore stays a root.
    pub(crate) fn keep_store(&self) {
        self.is_on_trial.store(false, Ordering::Relaxed);
    }

    fn new(path: PathBuf, global: &Global, store: Option<Store>, visit: Option<Arc<Visit>>) -> Result<Root> {
        let (rescued_before, known_expiries, is_on_trial) = Default::default();
        let mut root = Root { path, json: global.json, store, visit, rescued_before, known_expiries, is_on_trial };
        let status = root.client()?.status()?;
        root.rescued_before = status.rescued.into_iter().map(|path| path.0).collect();
        root.known_expiries = Mutex::new(status.expired.iter().map(|expiry| expiry.id).collect());
        Ok(root)
    }

    /// Whether a `run` had the store open when this command began.
    pub(crate) fn is_served_by_a_run(&self) -> bool {
        self.visit.is_some()
    }

    /// A new connection to the store.
    pub(crate) fn client(&self) -> Result<Client> {
        match (&self.store, &self.visit) {
            (Some(store), _) => Ok(Client::local(store)),
            (None, Some(visit)) => visit.client(),
            (None, None) => Client::find(&self.path)?.context("the daemon has stopped"),
        }
    }

    /// Waits until all aborted changes are undone on disk, with a progress bar on a terminal if that takes long.
    fn drain(&self) -> Result<()> {
        signals::begin_drain();
        let (mut client, bar) = (self.client()?, output::progress_bar("undoing"));
        if bar.is_hidden() {
            return Ok(client.drain()?);
        }
        let (done, is_done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut watcher = None;
                while is_done.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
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

    /// Drains at the start of a command that reads the directory directly.
    pub(crate) fn drain_before_reading(&self) -> Result<OnDisk> {
        let on_disk = match self.drain() {
            Err(cause) if !self.client()?.status()?.reverting.is_empty() => OnDisk::UndoPending(cause),
            // If nothing is left to revert, it was a purge that failed, and that leaves the files right.
            _ => OnDisk::Current,
        };
        signals::enter(Phase::Idle);
        Ok(on_disk)
    }

    /// Drains, and reports what needs the user's attention.
    pub(crate) fn finish(&self) -> Finished {
        let drained = self.drain();
        let after = self.client().and_then(|mut client| Ok(client.status()?));
        let rescued =
            after.iter().flat_map(|after| &after.rescued).filter(|path| !self.rescued_before.contains(&path.0));
        let rescued: Vec<Bytes> = rescued.cloned().collect();
        rescued.iter().for_each(|path| note(format_args!("rescued {}", shown(&path.0))));
        if rescued.iter().any(|path| shown(&path.0).contains(".in-use.")) {
            note("what is marked `in-use` was not restored, since another program is using it");
        }
        after.iter().for_each(|after| self.name_expiries(after));
        let pending = after.as_ref().ok().map(|after| after.reverting.iter().map(|txn| txn.xid).collect());
        let is_undone = after.as_ref().is_ok_and(|after| after.reverting.is_empty() && after.cleaning.is_empty());
        let failure = drained.and(after).err();
        if let Some(error) = failure.as_ref().filter(|_| is_undone) {
            note(format_args!("no undo is pending, but the store cannot be cleaned up: {error:#}"));
            note("fix the cause, and run `undo-bin recover`");
        } else if let Some(error) = &failure {
            note(format_args!("undo is still pending: {error:#}"));
            note("run `undo-bin recover`; if that fails too, fix the cause, or give up with `undo-bin abandon`");
        }
        let status = if failure.is_some() || !rescued.is_empty() { exit::NEEDS_ATTENTION } else { exit::DONE };
        Finished { status, rescued, pending }
    }

    /// Names the entries that have gone before their age while the command ran.
    pub(crate) fn name_expiries(&self, status: &Status) {
        let mut known = self.known_expiries.lock();
        let new: Vec<_> = status.expired.iter().filter(|expiry| known.insert(expiry.id)).cloned().collect();
        output::expiries_in_words(&new)
            .for_each(|words| note(format_args!("expired {words}; `undo-bin pin` keeps an entry")));
    }

    /// Tells the signal watchdog that the command's changes are committed or held. An early exit is then a success,
    /// unless other transactions are waiting for undo.
    pub(crate) fn note_kept(&self) {
        let status = self.client().and_then(|mut client| Ok(client.status()?));
        // A failure to get the status is ignored here, since the drain that follows reports it.
        signals::enter(if status.is_ok_and(|status| status.reverting.is_empty()) {
            Phase::Kept
        } else {
            Phase::Undoing
        });
    }

    /// Whether this process has the store open, so that nobody else would finish pending undo.
    pub(crate) fn is_owner(&self) -> bool {
        self.store.is_some() || self.visit.as_ref().is_some_and(|visit| visit.has_opened())
    }

    /// As [`Root::conclude`], for a command that only reads. It leaves pending undo to the store's owner.
    pub(crate) fn conclude_reading(&self, outcome: Result<()>) -> Result<u8> {
        if self.is_owner() {
            return self.conclude(outcome);
        }
        outcome?;
        self.name_expiries(&self.client()?.status()?);
        Ok(exit::DONE)
    }

    /// Reports `outcome` if it is a failure, drains, and returns the exit status.
    pub(crate) fn conclude(&self, outcome: Result<()>) -> Result<u8> {
        Ok(match outcome.map_err(|error| output::report(&error, self.json)) {
            Err(exit::OUTCOME_UNKNOWN) => exit::OUTCOME_UNKNOWN,
            outcome => self.finish().status.max(outcome.err().unwrap_or(exit::DONE)),
        })
    }
}
