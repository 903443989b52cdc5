//! A backend's connections to the store. Every wait on them ends when PostgreSQL interrupts the backend.
//!
//! Closing a connection ends any wait, and also rolls back the whole transaction over files. Cancelling a change must cost
//! no more than the present subtransaction. So the store is first asked, on a second connection, to fail just that call.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use undo_rpc::Client;

use crate::error::{Error, Result};
use crate::name::Start;
use crate::{backend, settings, starts};

/// How long a call waits for the worker, which may be starting.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often the store is asked to cancel a change, at intervals of 50 ms, before the connection is closed.
const MOST_REQUESTS: u32 = 10;

/// The store's number for the transaction whose change is under way, or zero.
static CHANGING: AtomicU64 = AtomicU64::new(0);
static REQUESTS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// While it lives, `statement_timeout` ends the main connection's waits. PostgreSQL turns its own timer off before it ends
/// a transaction.
pub(crate) struct Deadline;

impl Deadline {
    pub(crate) fn start() -> Deadline {
        DEADLINE.set(backend::statement_timeout().map(|timeout| Instant::now() + timeout));
        Deadline
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        DEADLINE.set(None);
    }
}

#[derive(Debug)]
pub(crate) struct Link {
    /// The connection that has the transaction.
    pub(crate) client: Client,
    root: PathBuf,
    /// For calls whose failure must not fail the transaction.
    spare: Option<Client>,
    pub(crate) starts: Vec<Start>,
}

fn find_spare(root: &Path) -> undo_rpc::Result<Option<Client>> {
    Client::find_unless(root, backend::is_interrupted)
}

/// Whether the main connection is to give up its call.
fn gives_up(root: &Path) -> bool {
    let xid = CHANGING.load(Ordering::Relaxed);
    let is_being_cancelled = || {
        let ask = || find_spare(root)?.map(|mut spare| spare.cancel(xid)).transpose();
        xid != 0 && REQUESTS.fetch_add(1, Ordering::Relaxed) < MOST_REQUESTS && matches!(ask(), Ok(Some(())))
    };
    backend::is_interrupted() && !is_being_cancelled() || DEADLINE.get().is_some_and(|due| Instant::now() >= due)
}

impl Link {
    /// `None` while the root is not served.
    pub(crate) fn try_open() -> Result<Option<Link>> {
        let root = settings::root()?;
        let (Some(starts), own) = (starts::recorded()?, root.clone()) else { return Ok(None) };
        let client = Client::find_unless(&root, move || gives_up(&own))?;
        Ok(client.map(|client| Link { client, root, spare: None, starts }))
    }

    pub(crate) fn open() -> Result<Link> {
        let began = Instant::now();
        loop {
            if let Some(link) = Link::try_open()? {
                return Ok(link);
            } else if backend::is_interrupted() || began.elapsed() > PATIENCE {
                const HINT: &str = "The server's log says why. The extension needs one of max_worker_processes.";
                return Err(Error::unavailable("undo.root is not being served").hint(HINT));
            }
            std::thread::sleep(Duration::from_millis(1).max(began.elapsed() / 16));
        }
    }

    /// Makes a change in transaction `xid`, which an interrupt cancels.
    pub(crate) fn change(&mut self, xid: u64, change: impl FnOnce(&mut Client) -> undo_rpc::Result<()>) -> Result<()> {
        REQUESTS.store(0, Ordering::Relaxed);
        CHANGING.store(xid, Ordering::Relaxed);
        let changed = change(&mut self.client);
        CHANGING.store(0, Ordering::Relaxed);
        Ok(changed?)
    }

    /// Runs `work` on the spare connection.
    pub(crate) fn aside<T>(&mut self, work: impl FnOnce(&mut Client, &[Start]) -> Result<T>) -> Result<T> {
        let spare = match self.spare.take().filter(|spare| !spare.is_lost()) {
            Some(spare) => spare,
            None => find_spare(&self.root)?.ok_or(Error::unavailable("undo.root is no longer being served"))?,
        };
        work(self.spare.insert(spare), &self.starts)
    }
}
