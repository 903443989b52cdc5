//! A thread that only takes checkpoints, so that a large transaction need not stop for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use undo_txn::{Engine, ResourceManager};

/// The running thread. Dropping it stops the thread. An engine can have one at a time.
#[derive(Debug)]
pub struct Checkpointer<R: ResourceManager> {
    engine: Engine<R>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl<R: ResourceManager> Checkpointer<R> {
    /// Starts it. While it runs, a recovery may have to replay up to twice as much of the log.
    pub fn start(engine: &Engine<R>) -> std::io::Result<Self> {
        let (own, stop) = (engine.clone(), Arc::new(AtomicBool::new(false)));
        let must_stop = stop.clone();
        let thread = thread::Builder::new().name("undo-checkpoint".into()).spawn(move || {
            let backlog = own.backlog();
            loop {
                let seen = backlog.epoch();
                if must_stop.load(Ordering::Relaxed) {
                    return;
                }
                // After a failure the transaction soon tries for itself, and reports the error.
                if backlog.pending_checkpoint().is_some_and(|pending| pending.failures.is_none()) {
                    backlog.checkpoint_if_due();
                }
                backlog.wait(seen, None);
            }
        })?;
        engine.backlog().take_over_checkpoints(true);
        Ok(Checkpointer { engine: engine.clone(), stop, thread: Some(thread) })
    }
}

impl<R: ResourceManager> Drop for Checkpointer<R> {
    fn drop(&mut self) {
        self.engine.backlog().take_over_checkpoints(false);
        self.stop.store(true, Ordering::Relaxed);
        self.engine.backlog().wake();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the thread that takes checkpoints panicked");
        }
    }
}
