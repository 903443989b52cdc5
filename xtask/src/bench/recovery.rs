//! How long the restart after a crash takes.

use std::time::Duration;

use anyhow::Result;

use super::table::{Samples, Table, figure, millis, validity};
use super::workload::{Bench, Workload};

const HEADER: &[&str] = &[
    "workload",
    "mode",
    "N",
    "open_ms",
    "first_read_ms",
    "spread",
    "replayed",
    "applied_before_open",
    "undo_before_open",
    "sigterm_ms",
    "plain_reader_ms",
    "peak_mib",
    "files",
];

/// With `n` of 0, the daemon before is stopped cleanly.
fn row(bench: &Bench, workload: Workload, mode: &str, n: usize) -> Result<[String; 13]> {
    let [mut open, mut first_read, mut restored] = <[Samples; 3]>::default();
    let (mut is_valid, mut peak, mut counts) = (true, 0f64, [0; 2]);
    let start = || bench.daemon(&["--recovery", if n == 0 { "deferred" } else { mode }]);
    let crash = |peak: &mut f64| {
        let mut daemon = bench.daemon(&[])?;
        if n == 0 {
            daemon.stop()?;
        } else {
            bench.fill(&mut daemon.client, workload, n, None)?;
            *peak = peak.max(daemon.peak_memory()?);
            drop(daemon);
        }
        // The kernel takes a moment to free a dead process's files.
        std::thread::sleep(Duration::from_millis(100));
        start()
    };
    for _ in 0..bench.trials {
        let mut daemon = crash(&mut peak)?;
        open.add(millis(daemon.spawned));
        is_valid &= bench.reads_right(&mut daemon.client, workload, n.max(1))?;
        first_read.add(millis(daemon.spawned));
        daemon.client.drain()?;
        restored.add(millis(daemon.spawned));
        is_valid &= bench.is_restored(workload, n)?;
        let recovery = daemon.client.status()?.recovery;
        (peak, counts) = (peak.max(daemon.peak_memory()?), [recovery.records_replayed, recovery.applied_before_open]);
    }
    // One more, to stop the daemon in the middle of its revert.
    let mut sigterm = "-".into();
    if mode == "deferred" && workload == Workload::Distinct {
        let daemon = crash(&mut peak)?;
        std::thread::sleep(Duration::from_secs_f64(restored.middle() / 3e3));
        sigterm = figure(daemon.stop()?.as_secs_f64() * 1e3);
        start()?.client.drain()?;
        is_valid &= bench.is_restored(workload, n)?;
    }
    let ([replayed, applied], ran) = (counts.map(|count| count.to_string()), if counts[1] > 0 { "yes" } else { "no" });
    let [workload, mode, ran] = [workload.name(), mode, ran].map(String::from);
    Ok([
        workload,
        mode,
        n.to_string(),
        open.median(),
        first_read.median(),
        first_read.spread(),
        replayed,
        applied,
        ran,
        sigterm,
        restored.median(),
        figure(peak),
        validity(is_valid),
    ])
}

pub(super) fn sweep(bench: &Bench, sizes: &[usize]) -> Result<Table> {
    let mut table =
        Table::new("recovery", "The restart after SIGKILL with N chmods in flight, timed from the spawn", HEADER);
    let bar = crate::shell::progress(sizes.iter().sum::<usize>() as u64 * 4);
    for workload in Workload::ALL {
        for &n in sizes {
            bar.set_message(format!("recovery: {}, N = {n}", workload.name()));
            bench.grow(n)?;
            for mode in ["deferred", "blocking"] {
                if workload != Workload::Labelled || mode == "deferred" {
                    table.push(row(bench, workload, mode, n)?);
                }
                bar.inc(n as u64);
            }
        }
    }
    table.push(row(bench, Workload::Distinct, "clean start", 0)?);
    Ok(table)
}
