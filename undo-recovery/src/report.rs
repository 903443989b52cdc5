//! What a recovery says of itself: in the log as it goes, and then in the metrics and the engine's status.

use std::time::Instant;

use undo_txn::{Engine, Phase, Recovery, ResourceManager};

pub(crate) struct Report {
    started: Instant,
    records_to_undo: u64,
    recovery: Recovery,
}

impl Report {
    pub(crate) fn start() -> Report {
        Report { started: Instant::now(), records_to_undo: 0, recovery: Recovery::default() }
    }

    /// Analysis is over, and nothing is undone yet.
    pub(crate) fn analysed<R: ResourceManager>(&mut self, engine: &Engine<R>, records_replayed: u64, losers: u64) {
        let aborted = engine.status().transactions.into_iter().filter(|txn| txn.phase == Phase::Aborted);
        self.records_to_undo = aborted.map(|txn| txn.records - txn.applied).sum();
        (self.recovery.records_replayed, self.recovery.losers) = (records_replayed, losers);
        tracing::info!(records_replayed, "recovery: read the checkpoint and the log's tail");
        tracing::info!(transactions = losers, records_to_undo = self.records_to_undo, "recovery: rolled back");
    }

    /// Every loser has been reverted.
    pub(crate) fn undone(&mut self) {
        self.recovery.applied_before_open = self.records_to_undo;
    }

    /// The engine is about to open.
    pub(crate) fn publish<R: ResourceManager>(self, engine: &Engine<R>) {
        let mut recovery = self.recovery;
        recovery.duration = self.started.elapsed();
        tracing::info!(records_applied = recovery.applied_before_open, took = ?recovery.duration, "recovery: open");
        metrics::gauge!("undo_recovery_duration_seconds").set(recovery.duration);
        metrics::counter!("undo_aborts_total", "path" => "recovery").increment(recovery.losers);
        engine.set_recovery_report(recovery);
    }
}
