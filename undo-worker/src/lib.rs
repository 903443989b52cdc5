//! The threads that revert aborted transactions, clean up after ended ones, and take checkpoints.
//!
//! ```
//! # struct Nothing;
//! # impl undo_txn::ResourceManager for Nothing {
//! #     type Error = undo_txn::Error;
//! #     type Dirty = ();
//! #     fn restore(&self, _: &undo_txn::View<Self>, _: &undo_txn::Undo, _: &mut ()) -> Result<(), Self::Error> { Ok(()) }
//! #     fn sync(&self, _: ()) -> Result<(), Self::Error> { Ok(()) }
//! # }
//! # let (dir, resource) = (tempfile::tempdir()?, Nothing);
//! let engine = undo_recovery::open(&dir, resource)?;
//! let pool = undo_worker::Pool::start(&engine, 2)?;
//!
//! let mut txn = engine.begin();
//! txn.set_instant_abort_threshold(0);
//! txn.plan(|plan| plan.save(b"key", || Ok(b"before".to_vec())))?;
//! txn.rollback()?; // Returns at once. The pool restores the key.
//! while !engine.status().transactions.is_empty() {
//!     std::thread::yield_now();
//! }
//! drop(pool); // Stops within one record. Unfinished work resumes at the next start.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use undo_txn::internal::{self, Job};
use undo_txn::{Engine, ResourceManager};

const QUEUE: usize = 64;
/// A worker that wakes waits this long. Whoever woke it is about to need the processor and the latch, and the small
/// jobs that arrive meanwhile share one sync.
const GATHER: Duration = Duration::from_millis(10);
/// While transactions are being begun, a slice ends after this long, so that their syncs find little of its work to
/// wait for, and the worker then rests for as long as the slice took.
const POLITE_SLICE: Duration = Duration::from_millis(1);

/// Running workers. Dropping it stops them.
#[derive(Debug)]
pub struct Pool<R: ResourceManager> {
    shared: Arc<Shared<R>>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared<R: ResourceManager> {
    engine: Engine<R>,
    /// Refilled only when empty, so each due transaction gets a slice before any gets its next.
    queue: ArrayQueue<Job>,
    stop: AtomicBool,
}

impl<R: ResourceManager> Pool<R> {
    /// Starts `workers` threads. With none, nothing is reverted until someone needs it or calls [`Engine::drain`].
    pub fn start(engine: &Engine<R>, workers: usize) -> std::io::Result<Self> {
        let shared = Shared { engine: engine.clone(), queue: ArrayQueue::new(QUEUE), stop: AtomicBool::new(false) };
        let mut pool = Pool { shared: Arc::new(shared), threads: Vec::new() };
        for number in 0..workers {
            let shared = pool.shared.clone();
            pool.threads
                .push(thread::Builder::new().name(format!("undo-worker-{number}")).spawn(move || shared.work())?);
        }
        Ok(pool)
    }
}

impl<R: ResourceManager> Drop for Pool<R> {
    fn drop(&mut self) {
        internal::stop(&self.shared.engine, &self.shared.stop);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
        if self.threads.drain(..).filter_map(|thread| thread.join().err()).count() > 0 {
            tracing::error!("a worker panicked");
        }
    }
}

impl<R: ResourceManager> Shared<R> {
    fn is_running(&self) -> bool {
        !self.stop.load(Ordering::Relaxed)
    }

    fn work(&self) {
        let mut has_more = false;
        while self.is_running() {
            if !has_more {
                internal::wait_for_work(&self.engine, &self.stop);
                thread::park_timeout(GATHER);
            }
            if self.queue.is_empty() {
                // A job that does not fit stays due.
                internal::due(&self.engine, QUEUE / 3).into_iter().for_each(|job| _ = self.queue.push(job));
            }
            has_more = self.queue.pop().filter(|_| self.is_running()).is_some_and(|job| self.run(job));
        }
    }

    /// Returns whether to look for more work at once.
    fn run(&self, job: Job) -> bool {
        let (started, begun, reverts) = (Instant::now(), internal::begun(&self.engine), job.reverts());
        let has_company = || reverts && internal::begun(&self.engine) != begun;
        let go_on = || self.is_running() && !(has_company() && started.elapsed() > POLITE_SLICE);
        // The engine keeps a panic as the transaction's failure, so the worker can go on to others.
        let ran = catch_unwind(AssertUnwindSafe(|| internal::run(&self.engine, job, &go_on)));
        if has_company() {
            thread::park_timeout(started.elapsed().min(GATHER));
        }
        ran.is_ok() && (reverts || !self.queue.is_empty())
    }
}
