//! Bounding the names that are filled before their records are durable.
//!
//! In a directory that the transaction has made, undo needs no record to remove a name. So a command need not
//! wait for a flush of the log for each new file. But without the record undo cannot tell the file from another
//! program's, and rescues it. A thread therefore syncs the log meanwhile, and the command waits only if it gets far
//! ahead.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use undo_txn::Transaction;

use crate::namespace::files::Files;

/// After a power cut, at most so many names are taken for another program's.
const LIMIT: u32 = 64;
/// From so many names on, a thread syncs the log. It mostly finishes before the limit stops the transaction.
const EARLY: u32 = 24;

#[derive(Debug, Default)]
pub struct Unflushed {
    names: u32,
    /// How many of `names` the sync that is under way covers.
    syncing: Option<u32>,
    syncer: Option<Syncer>,
}

#[derive(Debug)]
struct Syncer {
    requests: Sender<()>,
    outcomes: Receiver<bool>,
    thread: JoinHandle<()>,
}

impl Syncer {
    fn start(txn: &Transaction<Files>) -> Option<Syncer> {
        let (sync, (requests, requested), (report, outcomes)) = (txn.log_syncer(), mpsc::channel(), mpsc::channel());
        // The log keeps a failure, and gives it to the next flush.
        let work = move || _ = requested.iter().try_for_each(|()| report.send(sync().is_ok()));
        let thread = std::thread::Builder::new().name("undo-log-sync".into()).spawn(work).ok()?;
        Some(Syncer { requests, outcomes, thread })
    }
}

impl Unflushed {
    /// Counts a name that is about to be filled. Returns whether the log must be flushed first.
    pub fn add(&mut self, txn: &Transaction<Files>) -> bool {
        if let (Some(taken_in), Some(Syncer { outcomes, .. })) = (self.syncing, &self.syncer)
            && let Some(is_synced) = if self.names >= LIMIT { outcomes.recv().ok() } else { outcomes.try_recv().ok() }
        {
            self.names -= if is_synced { taken_in } else { 0 };
            self.syncing = None;
        }
        let must_flush = self.names >= LIMIT;
        if must_flush {
            self.note_flush();
        } else if self.names >= EARLY && self.syncing.is_none() {
            self.syncer = self.syncer.take().or_else(|| Syncer::start(txn));
            self.syncing = self.syncer.as_ref().and_then(|syncer| syncer.requests.send(()).ok()).map(|()| self.names);
        }
        self.names += 1;
        must_flush
    }

    pub fn note_flush(&mut self) {
        (self.names, self.syncing) = (0, self.syncing.map(|_| 0));
    }
}

/// The thread holds the store open, so it must not outlive the transaction.
impl Drop for Unflushed {
    fn drop(&mut self) {
        if let Some(Syncer { requests, thread, .. }) = self.syncer.take() {
            drop(requests);
            let _already_reported = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    /// Adds one name more than the limit, beside a thread whose syncs are slow and end as `is_synced` says.
    /// Returns the names that had to flush the log themselves, and how many syncs had ended by the last name.
    fn add_past_the_limit(is_synced: bool) -> (Vec<u32>, u32) {
        let dir = tempfile::tempdir().unwrap();
        let engine = crate::open(dir.path()).unwrap();
        let txn = engine.begin();
        let ((requests, requested), (report, outcomes)) = (mpsc::channel(), mpsc::channel());
        let ended = Arc::new(AtomicU32::new(0));
        let count = ended.clone();
        let thread = std::thread::spawn(move || {
            for () in requested {
                std::thread::sleep(std::time::Duration::from_millis(50));
                count.fetch_add(1, Ordering::SeqCst);
                report.send(is_synced).unwrap();
            }
        });
        let mut unflushed = Unflushed { names: 0, syncing: None, syncer: Some(Syncer { requests, outcomes, thread }) };
        let flushing = (0..=LIMIT).filter(|_| unflushed.add(&txn)).collect();
        (flushing, ended.load(Ordering::SeqCst))
    }

    #[test]
    fn the_name_past_the_limit_waits_for_a_slow_sync() {
        let (flushing, ended) = add_past_the_limit(true);
        assert!(flushing.is_empty());
        assert!(ended > 0);
    }

    #[test]
    fn the_name_past_the_limit_flushes_the_log_itself_if_the_sync_has_failed() {
        assert_eq!(add_past_the_limit(false).0, [LIMIT]);
    }
}
