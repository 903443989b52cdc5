//! Saying what is going on while a command runs.
//!
//! The threads of `undo-exec` may both be waiting for the store. So a third one names the transaction that they wait
//! for, and shows how far a long save has got. If no daemon has the store, it also serves reads to other
//! commands, such as `status`, and has checkpoints taken in the background.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use parking_lot::{Condvar, Mutex, MutexGuard};
use undo_exec::Notice;
use undo_fs::Xid;
use undo_rpc::Server;
use undo_rpc::reply::Transaction;
use undo_screen::shown;

use crate::output::{byte_progress_bar, note, origin_of};
use crate::root::Root;

/// How long a command runs before reads are served. A shorter one is spared the cost, and others just wait for it.
const BRIEF: Duration = Duration::from_millis(50);
/// How long a lock is awaited in silence.
const PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);

#[derive(Default)]
struct State {
    has_started: bool,
    /// When the request to the store that is under way began.
    waiting_since: Option<Instant>,
    saving: Option<Saving>,
    is_over: bool,
}

/// A save that a call is waiting for.
#[derive(Clone)]
struct Saving {
    path: PathBuf,
    done: u64,
    total: u64,
    began: Instant,
    /// When the save last reported progress. The reports stop without notice if its caller dies.
    heard: Instant,
}

/// The handle by which the run keeps its companion informed.
#[derive(Clone, Default)]
pub(super) struct Companion(Arc<(Mutex<State>, Condvar)>);

impl Companion {
    /// Runs `work`, which is the whole of transaction `xid`, beside the companion's thread.
    pub(super) fn accompany<T>(&self, root: &Root, xid: Xid, work: impl FnOnce() -> T) -> T {
        /// Ends the thread also if `work` panics.
        struct Farewell<'a>(&'a Companion);
        impl Drop for Farewell<'_> {
            fn drop(&mut self) {
                self.0.state().is_over = true;
                self.0.0.1.notify_all();
            }
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("undo-companion".into());
            if let Err(error) = thread.spawn_scoped(scope, || self.watch(root, xid)) {
                tracing::debug!(%error, "the run goes on without a companion");
            }
            let _farewell = Farewell(self);
            work()
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }

    pub(super) fn while_waiting<T>(&self, request: impl FnOnce() -> T) -> T {
        self.state().waiting_since = Some(Instant::now());
        let outcome = request();
        self.state().waiting_since = None;
        outcome
    }

    /// Prints a notice, with the way out.
    pub(super) fn tell(&self, notice: &Notice) {
        let remedy = match notice {
            Notice::Started => return self.state().has_started = true,
            &Notice::Saving { ref path, done, total, .. } => {
                let (mut state, heard) = (self.state(), Instant::now());
                let began = state.saving.as_ref().map_or(heard, |saving| saving.began);
                state.saving = (done < total).then(|| Saving { path: path.clone(), done, total, began, heard });
                return;
            }
            Notice::Leftovers(_) => {
                "end them to go on, or press Ctrl-C to stop the run; `--leftovers kill` and `--leftovers release` do not wait"
            }
            Notice::Unreadable(_) => {
                "start that program outside the run, or give undo-bin CAP_SYS_PTRACE (for a container, `--cap-add \
                 SYS_PTRACE`); apt also works with `-o APT::Sandbox::User=root`"
            }
            Notice::TooLarge(_) => "raise the limit (`ulimit -f`) of undo-bin, or of its daemon, or exclude the file",
            _ => return note(notice),
        };
        note(notice);
        note(remedy);
    }

    /// Returns false once the run is over.
    fn pause(&self, duration: Duration) -> bool {
        let mut state = self.state();
        self.0.1.wait_while_for(&mut state, |state| !state.is_over, duration);
        !state.is_over
    }

    fn show_progress(&self, bar: &mut Option<ProgressBar>) {
        self.state().saving.take_if(|saving| saving.heard.elapsed() > PATIENCE);
        let saving = self.state().saving.clone().filter(|saving| saving.began.elapsed() > TICK);
        let Some(Saving { path, done, total, .. }) = saving else { return *bar = None };
        let bar = bar.get_or_insert_with(byte_progress_bar);
        bar.set_message(format!("saving {}", shown(path.as_os_str().as_bytes())));
        bar.set_length(total);
        bar.set_position(done);
    }

    fn watch(&self, root: &Root, xid: Xid) {
        // Serving waits until the command has started, or the keeper could inherit the server's descriptors.
        while self.pause(BRIEF) && !self.state().has_started {}
        let serve = |store| {
            Server::start_read_only(store).inspect_err(|error| tracing::debug!(%error, "readers must wait for the run"))
        };
        let store = root.store.as_ref().filter(|_| !self.state().is_over);
        // Without a thread for them, the transaction takes its own checkpoints.
        let (_server, _checkpointer) = (store.map(serve), store.map(undo_fs::Store::checkpoint_behind));
        let (mut named, mut bar) = (None, None);
        while self.pause(TICK) {
            self.show_progress(&mut bar);
            let waiting_since = self.state().waiting_since;
            // An error is ignored here: whatever keeps the store from answering fails the request too, which reports
            // it.
            if waiting_since.is_some_and(|since| since.elapsed() >= PATIENCE)
                && let Ok(Some(holder)) = holder(root, xid)
                && named.replace(holder.xid) != Some(holder.xid)
            {
                name(&holder);
            }
        }
    }
}

/// The transaction whose lock `waiter` waits for.
fn holder(root: &Root, waiter: Xid) -> Result<Option<Transaction>> {
    let status = root.client()?.status()?;
    let holder = status.active.iter().find(|txn| txn.xid == waiter.get()).and_then(|txn| txn.waits_for);
    Ok(status.active.into_iter().chain(status.prepared).find(|txn| Some(txn.xid) == holder))
}

fn name(holder: &Transaction) {
    let held = holder.gid.as_ref().map(|id| format!(", held as {id:?}")).unwrap_or_default();
    let origin = origin_of(holder).map(|origin| format!(": {origin}")).unwrap_or_default();
    note(format_args!("waiting for a lock of transaction {}{held}{origin}", holder.xid));
    match &holder.gid {
        Some(id) => note(format_args!(
            "decide it with `undo-bin commit {id:?}` or `undo-bin rollback {id:?}`, and run this again"
        )),
        None => note("let it finish, or end its process; `--lock-timeout` says how long to wait"),
    }
}
