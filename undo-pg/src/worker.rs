//! The background worker. It has the root served, and settles what backends have left prepared.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::time::{Duration, Instant};

use pgrx::bgworkers::{BackgroundWorker, BackgroundWorkerBuilder, SignalWakeFlags};
use pgrx::{pg_guard, pg_sys};
use undo_rpc::Client;

use crate::error::{Error, Result};
use crate::name::Start;
use crate::service::Service;
use crate::{settings, settle, starts};

const PERIOD: Duration = Duration::from_millis(200);
/// How long one round waits for a daemon that does not answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a worker that has failed waits before it exits, and so is started again.
const PAUSE: Duration = Duration::from_secs(4);

pub(crate) fn register() {
    BackgroundWorkerBuilder::new("undo worker")
        .set_library("undo")
        .set_function("undo_worker_main")
        .enable_spi_access()
        .set_restart_time(Some(Duration::from_secs(1)))
        .load();
}

/// PostgreSQL calls this in the worker's process, once recovery has ended. So a standby has no worker.
#[pg_guard]
#[unsafe(no_mangle)]
extern "C-unwind" fn undo_worker_main(_argument: pg_sys::Datum) {
    BackgroundWorker::attach_signal_handlers(SignalWakeFlags::SIGTERM);
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(tracing::Level::WARN);
    log.log_internal_errors(false).init();
    // The status of a transaction belongs to the cluster, so no database is needed.
    BackgroundWorker::connect_worker_to_spi(None, None);
    if let Err(error) = work() {
        Error::new(error.code, format!("undo cannot serve its root: {}", error.message)).warn();
        BackgroundWorker::wait_latch(Some(PAUSE));
    }
    // SAFETY: the other threads have ended, or touch nothing of PostgreSQL's. With a status of 0 the postmaster would not
    // start the worker again.
    unsafe { pg_sys::proc_exit(1) }
}

fn work() -> Result<()> {
    let (starts, root) = (starts::record()?, settings::root()?);
    let service = Service::start(root.clone(), settings::metrics()?).map_err(Error::unavailable)?;
    let mut said = HashSet::new();
    loop {
        let goes_on = BackgroundWorker::wait_latch(Some(PERIOD)) && !service.has_ended();
        let problems = settle_all(&root, &starts).unwrap_or_else(|error| vec![error]);
        let known = std::mem::replace(&mut said, problems.iter().map(|it| it.message.clone()).collect());
        problems.into_iter().filter(|it| !known.contains(&it.message)).for_each(Error::warn);
        if !goes_on {
            return service.stop().map_err(Error::unavailable);
        }
    }
}

/// Returns a warning for each transaction that is in doubt.
fn settle_all(root: &Path, starts: &[Start]) -> Result<Vec<Error>> {
    let began = Instant::now();
    let Some(mut client) = Client::find_unless(root, move || began.elapsed() > PATIENCE)? else {
        return Ok(Vec::new());
    };
    let gids = client.prepared()?;
    if gids.is_empty() {
        return Ok(Vec::new());
    }
    let mut client = AssertUnwindSafe(client);
    let in_doubt = BackgroundWorker::transaction(move || settle::settle(&mut client, &gids, starts))?;
    let warning = |(gid, reason)| {
        Error::unavailable(format!("the files that are held as {gid:?} are in doubt: {reason}"))
            .hint("Look at them with `undo-bin diff`, and decide with `undo-bin commit` or `undo-bin rollback`.")
    };
    Ok(in_doubt.into_iter().map(warning).collect())
}
