//! How long ROLLBACK takes.

use std::time::Instant;

use anyhow::Result;

use super::table::{Samples, Table, figure, millis, validity};
use super::workload::{Bench, Workload};

const HEADER: &[&str] = &[
    "workload",
    "threshold",
    "N",
    "rollback_ms",
    "spread",
    "path",
    "records",
    "plain_reader_ms",
    "apply_us_per_op",
    "peak_mib",
    "files",
];

fn row(bench: &Bench, workload: Workload, threshold: u64, n: usize) -> Result<[String; 11]> {
    let mut daemon = bench.daemon(&[])?;
    let [mut rollback, mut restored, mut apply] = <[Samples; 3]>::default();
    let (mut is_valid, mut path, mut records) = (true, "", 0);
    for _ in 0..bench.trials {
        let started = Instant::now();
        bench.fill(&mut daemon.client, workload, n, Some(threshold))?;
        apply.add(millis(started) * 1e3 / n as f64);
        let started = Instant::now();
        let outcome = daemon.client.rollback(false)?;
        rollback.add(millis(started));
        is_valid &= bench.reads_right(&mut daemon.client, workload, n)?;
        daemon.client.drain()?;
        restored.add(millis(started));
        is_valid &= bench.is_restored(workload, n)?;
        (path, records) = (if outcome.deferred { "deferred" } else { "inline" }, outcome.records);
    }
    let [threshold, n, records] = [threshold, n as u64, records].map(|number| number.to_string());
    let peak = figure(daemon.peak_memory()?);
    Ok([
        workload.name().into(),
        threshold,
        n,
        rollback.median(),
        rollback.spread(),
        path.into(),
        records,
        restored.median(),
        apply.median(),
        peak,
        validity(is_valid),
    ])
}

fn measure(bench: &Bench, mut table: Table, thresholds: &[u64], sizes: &[usize]) -> Result<Table> {
    let bar = crate::shell::progress((sizes.iter().sum::<usize>() * thresholds.len() * Workload::ALL.len()) as u64);
    for workload in Workload::ALL {
        for &n in sizes {
            bar.set_message(format!("rollback: {}, N = {n}", workload.name()));
            bench.grow(n)?;
            for &threshold in thresholds {
                // History makes the undo slower, and the thresholds have nothing more to show there.
                if workload != Workload::Labelled || threshold == thresholds[0] {
                    table.push(row(bench, workload, threshold, n)?);
                }
                bar.inc(n as u64);
            }
        }
    }
    Ok(table)
}

pub(super) fn sweep(bench: &Bench, sizes: &[usize]) -> Result<Table> {
    let title = "ROLLBACK of N chmods. On one file only the first touch is logged: one image, and the pins on its path";
    measure(bench, Table::new("rollback", title, HEADER), &[65536, 1_000_000_000, 1], sizes)
}

pub(super) fn knee(bench: &Bench) -> Result<Table> {
    let title = "The knee: ROLLBACK drops where the undo reaches the threshold, and moves with the threshold";
    measure(
        bench,
        Table::new("knee", title, HEADER),
        &[65536, 131_072],
        &[100, 300, 500, 600, 700, 900, 1100, 1200, 1400, 2000],
    )
}
