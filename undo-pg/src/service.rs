//! The threads of the worker that serve the root. None of them calls into PostgreSQL, or handles its signals.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use undo_fs::{ErrorKind, Options};
use undo_rpc::Client;
use undo_serve::{Metrics, Prometheus};

/// How often it looks whether the daemon that has the root is still there.
const POLL: Duration = Duration::from_millis(200);

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

#[derive(Debug)]
pub(crate) struct Service {
    thread: JoinHandle<Outcome>,
    stops: Arc<AtomicBool>,
}

impl Service {
    pub(crate) fn start(root: PathBuf, metrics: Option<Metrics>) -> std::io::Result<Service> {
        undo_serve::raise_descriptor_limit()?;
        let stops = Arc::<AtomicBool>::default();
        let flag = stops.clone();
        // A thread starts with the signal mask of the one that makes it.
        let own = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let serve = move || serve(&root, metrics, &|| !flag.load(Ordering::Relaxed));
        let thread = thread::Builder::new().name("undo-serve".into()).spawn(serve);
        own.thread_set_mask()?;
        Ok(Service { thread: thread?, stops })
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Closes the store. Undo that is pending resumes at the next start.
    pub(crate) fn stop(self) -> Outcome {
        self.stops.store(true, Ordering::Relaxed);
        self.thread.thread().unpark();
        self.thread.join().unwrap_or_else(|_| Err("its thread has panicked".into()))
    }
}

/// Serves `root` as soon as no other process has it open.
fn serve(root: &Path, metrics: Option<Metrics>, goes_on: &dyn Fn() -> bool) -> Outcome {
    let store = loop {
        if !goes_on() {
            return Ok(());
        } else if Client::socket_of(root).and_then(Client::connect).is_ok() {
            thread::park_timeout(POLL);
            continue;
        }
        match Options::default().drain_on_close(false).log_contents_ahead(true).open(root) {
            Err(error) if error.kind() == ErrorKind::Busy => {}
            store => break store?,
        }
    };
    // The files matter more than their metrics.
    let metrics = Prometheus::install(metrics).inspect_err(|error| tracing::warn!(%error, "serving no metrics"));
    let _server = undo_serve::listen(&store, &undo_serve::default_socket(&store))?;
    let has_failed = || store.dir().join("log").join(undo_wal::FAILED).exists();
    undo_serve::tend(&store, || {
        metrics.iter().flatten().for_each(|metrics| metrics.refresh(&store));
        goes_on() && !has_failed()
    });
    if has_failed() { Err("its log cannot be written".into()) } else { Ok(()) }
}
