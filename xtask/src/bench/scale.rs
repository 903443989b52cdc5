//! Whether ROLLBACK and the restart stay flat for harder shapes, and at sizes too large for a whole sweep.
//!
//! One transaction gives both figures. It is rolled back, and the daemon is then killed at once. An abort leaves no
//! record, so the restart finds what a crash of the open transaction would have left.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::shapes::Shape;
use super::table::{Samples, Table, figure, millis, validity};
use super::workload::Bench;

const HEADER: &[&str] =
    &["shape", "N", "rollback_ms", "spread", "next_read_ms", "restart_ms", "spread", "restored_s", "peak_mib", "files"];
/// The size that the others are compared with.
const BASE: usize = 4000;
/// A larger transaction is made only once, and its restart is repeated instead.
const MAX_REPEATED: usize = 1_000_000;

fn row(bench: &Bench, shape: Shape, n: usize) -> Result<[String; 10]> {
    shape.prepare(bench, n)?;
    let [mut rollback, mut read, mut restart, mut restored] = <[Samples; 4]>::default();
    let (mut is_valid, mut peak) = (true, 0f64);
    let (transactions, restarts) = if n > MAX_REPEATED { (1, bench.trials) } else { (bench.trials, 1) };
    for _ in 0..transactions {
        let mut daemon = bench.daemon(&[])?;
        shape.fill(bench, &mut daemon.client, n)?;
        let started = Instant::now();
        is_valid &= daemon.client.rollback(false)?.deferred;
        rollback.add(millis(started));
        let started = Instant::now();
        is_valid &= shape.reads_right(bench, &mut daemon.client, n)?;
        read.add(millis(started));
        for _ in 0..restarts {
            peak = peak.max(daemon.peak_memory()?);
            drop(daemon);
            // The kernel takes a moment to free a dead process's files.
            std::thread::sleep(Duration::from_millis(100));
            daemon = bench.daemon(&[])?;
            is_valid &= shape.reads_right(bench, &mut daemon.client, n)?;
            restart.add(millis(daemon.spawned));
        }
        daemon.client.drain()?;
        restored.add(daemon.spawned.elapsed().as_secs_f64());
        is_valid &= shape.is_restored(bench, n)?;
        peak = peak.max(daemon.peak_memory()?);
    }
    Ok([
        shape.name().into(),
        n.to_string(),
        rollback.median(),
        rollback.spread(),
        read.median(),
        restart.median(),
        restart.spread(),
        restored.median(),
        figure(peak),
        validity(is_valid),
    ])
}

pub(super) fn measure(bench: &Bench, name: &'static str, shapes: &[Shape], largest: usize) -> Result<Table> {
    let mut table = Table::new(name, "ROLLBACK, the next read, and the first read after SIGKILL", HEADER);
    for &shape in shapes {
        for n in [BASE, largest.max(BASE)] {
            table.push(row(bench, shape, n)?);
        }
    }
    Ok(table)
}
