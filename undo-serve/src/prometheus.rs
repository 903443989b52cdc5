//! The Prometheus endpoint. docs/operating.md lists the metrics.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::str::FromStr;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use undo_fs::{Phase, Store};

const DEFAULT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9464);
const SECONDS: &[f64] = &[1e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.25, 1., 5., 30.];
const ENTRIES: &[f64] = &[1., 2., 4., 8., 16., 32., 64., 256., 1024., 4096.];

/// A name, the label that splits it and that label's values, and its help.
type Family = (&'static str, &'static str, &'static [&'static str], &'static str);

const COUNTERS: &[Family] = &[
    ("undo_transactions_total", "outcome", &["committed", "aborted"], "Transactions that have ended, by outcome."),
    ("undo_aborts_total", "path", &["inline", "deferred", "recovery"], "Aborted transactions, by who reverts them."),
    ("undo_reverted_records_total", "", &[], "Undo records durably reverted."),
    ("undo_revert_failures_total", "", &[], "Attempts at a revert or a clean-up that failed."),
    ("undo_rescued_files_total", "", &[], "Files put in .undo/rescued."),
    ("undo_lock_waits_total", "", &[], "Times that a transaction waited for another."),
    ("undo_deadlocks_total", "", &[], "Waits refused because they would have been a deadlock."),
    ("undo_checkpoints_total", "", &[], "Checkpoints taken."),
    ("undo_wal_written_bytes_total", "", &[], "Bytes appended to the log."),
];

const HISTOGRAMS: &[Family] = &[
    ("undo_commit_duration_seconds", "", &[], "Seconds that a commit took."),
    ("undo_rollback_duration_seconds", "path", &["inline", "deferred"], "Seconds that a rollback took."),
    ("undo_wal_flush_duration_seconds", "", &[], "Seconds that a flush of the log took."),
    ("undo_wal_group_commit_entries", "", &[], "Log entries made durable by one flush."),
];

const GAUGES: &[(&str, &str)] = &[
    ("undo_open_transactions", "Transactions that are active or prepared."),
    ("undo_revert_backlog_transactions", "Aborted transactions that are not yet reverted."),
    ("undo_revert_backlog_records", "Undo records that are not yet reverted."),
    (
        "undo_revert_backlog_oldest_age_seconds",
        "Seconds that the oldest aborted transaction has waited for its revert.",
    ),
    ("undo_failing_transactions", "Transactions whose last attempt at a revert or a clean-up failed."),
    ("undo_rescued_entries", "Entries that are in .undo/rescued now, up to 10000."),
    ("undo_pending_bytes", "Bytes of undo that unfinished transactions hold, by phase."),
    ("undo_history_entries", "Entries in history."),
    ("undo_history_size_bytes", "Disk space that history takes, in bytes."),
    ("undo_wal_size_bytes", "Disk space that the log takes, in bytes."),
    ("undo_index_size_bytes", "Disk space that the version index takes, in bytes."),
    ("undo_recovery_duration_seconds", "Seconds that opening the store took."),
];

/// Where to serve metrics. As text it is `HOST:PORT` or `off`.
#[derive(Clone, Copy, Debug)]
pub enum Metrics {
    /// Nowhere.
    Off,
    /// At this address.
    At(SocketAddr),
}

impl FromStr for Metrics {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Metrics, Self::Err> {
        let address = || text.to_socket_addrs().ok()?.next().map(Metrics::At);
        if text == "off" { Some(Metrics::Off) } else { address() }
            .ok_or("expected HOST:PORT, such as 127.0.0.1:9464, or off")
    }
}

/// This process's metrics, which are being served.
#[derive(Debug)]
pub struct Prometheus(PrometheusHandle);

impl Prometheus {
    /// Starts recording and serving metrics, which a process can do once. Returns `None` if they are off, or if there is no
    /// `choice` and the default address is taken.
    pub fn install(choice: Option<Metrics>) -> io::Result<Option<Prometheus>> {
        Ok(install(choice)?.map(Prometheus))
    }

    /// Sets the gauges. Call it about once a second.
    pub fn refresh(&self, store: &Store) {
        refresh(store, &self.0);
    }
}

fn install(choice: Option<Metrics>) -> io::Result<Option<PrometheusHandle>> {
    let Metrics::At(address) = choice.unwrap_or(Metrics::At(DEFAULT)) else { return Ok(None) };
    let listener = match TcpListener::bind(address) {
        Err(error) if choice.is_none() => {
            tracing::warn!(%address, %error, "serving no metrics; choose another address for them");
            return Ok(None);
        }
        listener => listener
            .map_err(|error| io::Error::new(error.kind(), format!("cannot serve metrics at {address}: {error}")))?,
    };
    let builder = PrometheusBuilder::new().set_buckets(SECONDS);
    let builder = builder.and_then(|it| it.set_buckets_for_metric(Matcher::Suffix("_entries".into()), ENTRIES));
    let metrics = builder.and_then(PrometheusBuilder::install_recorder).map_err(io::Error::other)?;
    // Each series exists from the start, so that its first increase shows.
    let series = |label, values: &'static [&'static str]| match values {
        [] => vec![Vec::new()],
        _ => values.iter().map(|&value| vec![metrics::Label::from_static_parts(label, value)]).collect(),
    };
    for &(name, label, values, help) in COUNTERS {
        describe_counter!(name, help);
        series(label, values).into_iter().for_each(|labels| counter!(name, labels).increment(0));
    }
    for &(name, label, values, help) in HISTOGRAMS {
        describe_histogram!(name, help);
        series(label, values).into_iter().for_each(|labels| _ = histogram!(name, labels));
    }
    GAUGES.iter().for_each(|&(name, help)| describe_gauge!(name, help));
    super::scrape::serve(listener, &metrics)?;
    Ok(Some(metrics))
}

fn refresh(store: &Store, metrics: &PrometheusHandle) {
    // Samples pile up until this or a scrape puts them in their buckets.
    metrics.run_upkeep();
    let status = store.status();
    let in_phase = |phase| status.transactions.iter().filter(move |txn| txn.phase == phase);
    for (label, phase) in [("active", Phase::Active), ("prepared", Phase::Prepared), ("reverting", Phase::Aborted)] {
        gauge!("undo_pending_bytes", "phase" => label)
            .set(in_phase(phase).map(|txn| txn.undo_bytes).sum::<u64>() as f64);
        if phase != Phase::Aborted {
            gauge!("undo_open_transactions", "phase" => label).set(in_phase(phase).count() as f64);
        }
    }
    let aborted = || in_phase(Phase::Aborted);
    gauge!("undo_revert_backlog_transactions").set(aborted().count() as f64);
    gauge!("undo_revert_backlog_records").set(aborted().map(|txn| txn.records - txn.applied).sum::<u64>() as f64);
    gauge!("undo_revert_backlog_oldest_age_seconds")
        .set(aborted().filter_map(|txn| txn.aborted_for).max().unwrap_or_default());
    gauge!("undo_failing_transactions")
        .set(status.transactions.iter().filter(|txn| txn.error.is_some()).count() as f64);
    gauge!("undo_wal_size_bytes").set(status.log_bytes as f64);
    gauge!("undo_index_size_bytes").set(status.index_bytes as f64);
    match undo_history::History::new(store).usage() {
        Ok(usage) => {
            gauge!("undo_history_entries").set(usage.entries as f64);
            gauge!("undo_history_size_bytes").set(usage.bytes as f64);
        }
        Err(error) => tracing::warn!(%error, "cannot measure history"),
    }
    match store.rescued() {
        Ok(rescued) => gauge!("undo_rescued_entries").set(rescued.len() as f64),
        Err(error) => tracing::warn!(%error, "cannot count the rescued files"),
    }
}
