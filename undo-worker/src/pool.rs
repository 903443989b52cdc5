//! The threads, and the queue of jobs that they share.
//!
//! A worker sleeps until a job is due, runs one slice of it, and looks again. The queue is only a plan: a job takes its
//! lease when it runs, so one that is stale, or queued twice, does nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use undo_txn::{Engine, ResourceManager};

use crate::schedule::{Agenda, Job};
use crate::throttle::Throttle;

const QUEUE: usize = 64;
/// A worker that wakes waits this long. Whoever woke it is about to need the processor and the latch, and the small
/// jobs that arrive meanwhile share one sync.
const GATHER: Duration = Duration::from_millis(10);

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
        self.shared.stop.store(true, Ordering::Relaxed);
        self.shared.engine.backlog().wake();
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
        while self.is_running() {
            self.wait_for_work();
            thread::park_timeout(GATHER);
            while let Some(job) = self.next_job() {
                let has_returned = self.run(&job);
                // After the last purge in the queue, let more gather. A revert may have further slices.
                if !has_returned || !job.is_revert() && self.queue.is_empty() {
                    break;
                }
            }
        }
    }

    /// Blocks until a job is due, or the pool stops.
    fn wait_for_work(&self) {
        let backlog = self.engine.backlog();
        loop {
            let seen = backlog.epoch();
            let agenda = Agenda::of(&self.engine, 1, Instant::now()).with_timers(&self.engine);
            if !agenda.jobs.is_empty() || !self.is_running() {
                return;
            }
            backlog.wait(seen, agenda.next_due_at);
        }
    }

    fn next_job(&self) -> Option<Job> {
        if self.queue.is_empty() {
            // A job that does not fit in the queue stays due, and a later refill finds it.
            Agenda::of(&self.engine, QUEUE / 3, Instant::now())
                .with_timers(&self.engine)
                .jobs
                .into_iter()
                .for_each(|job| _ = self.queue.push(job));
        }
        self.queue.pop().filter(|_| self.is_running())
    }

    /// Runs one slice of `job`. Returns false if the resource manager panicked.
    fn run(&self, job: &Job) -> bool {
        let (backlog, started) = (self.engine.backlog(), Instant::now());
        let throttle = Throttle::new(job, backlog.transactions_begun());
        let go_on = || self.is_running() && throttle.allows(backlog.transactions_begun(), || started.elapsed());
        // The lease keeps a panic as the transaction's failure, so the worker can go on to others.
        let outcome = catch_unwind(AssertUnwindSafe(|| job.run(&self.engine, &go_on)));
        if let Some(rest) = throttle.rest(backlog.transactions_begun(), started.elapsed()) {
            thread::park_timeout(rest);
        }
        outcome.is_ok()
    }
}
