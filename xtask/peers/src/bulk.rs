//! Large transactions: how their cost grows, and what their revert does to others.

use std::fs;

use anyhow::{Context, Result, ensure};
use undo_fs::{Phase, Store};

use crate::chmods::{chmods, make_files, path, revert};
use crate::harness::{Figures, Harness, row, seconds, sync};

fn resident_mib() -> Result<f64> {
    let pages: f64 = fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).context("no statm")?.parse()?;
    Ok(pages / 256.)
}

/// The 99th percentile of small commits, in ms, over those that start while `go_on` says so.
fn p99(store: &Store, mut go_on: impl FnMut(usize) -> bool) -> Result<f64> {
    let mut times = Vec::new();
    while go_on(times.len()) {
        let mut txn = store.begin();
        times.push(
            1e3 * seconds(|| Ok(txn.write_at("small", [times.len() as u8; 4096], 0).and_then(|()| txn.commit())?))?,
        );
    }
    ensure!(times.len() >= 100, "the revert ended after only {} commits", times.len());
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() * 99 / 100])
}

pub fn measure(harness: &Harness, largest: usize) -> Result<()> {
    let dir = tempfile::tempdir_in(&harness.scratch)?;
    let root = dir.path();
    fs::write(root.join("small"), [0; 4096])?;
    make_files(root, largest)?;
    let store = Store::open(root)?;
    sync(root)?;
    let revert = |txn| revert(root, txn);
    // The allocator keeps what it has had, so memory is measured first, and from the smallest up.
    let cost = |name, n: usize| -> Result<[Figures; 2]> {
        let [mut time, mut memory] = [(); 2].map(|()| Figures(name, Vec::new()));
        for _ in 0..harness.trials.min(3) {
            let mut open = None;
            time.1.push(seconds(|| chmods(&store, n, 0o600).map(|txn| open = Some(txn)))? * 1e6 / n as f64);
            memory.1.push(resident_mib()?);
            open.map(revert).transpose()?;
        }
        Ok([time, memory])
    };
    let base = cost("10,000 operations", 10_000)?;
    let report = |what: &str, [time, memory]: [Figures; 2]| {
        row(&format!("time per chmod, {what}"), "us", &time, &base[0], "-");
        row(&format!("resident memory, {what}"), "MiB", &memory, &base[1], "-");
    };
    let open = |file| {
        let mut txn = store.begin();
        txn.chmod(path(largest - 1 - file), 0o600).map(|()| txn)
    };
    let live = (0..1000).map(open).collect::<Result<Vec<_>, _>>()?;
    report("10,000 beside 1,000 live transactions", cost("", 10_000)?);
    live.into_iter().try_for_each(|txn| revert(txn).map(drop))?;
    for n in [100_000, 1_000_000].into_iter().filter(|&n| n <= largest) {
        report(&format!("{n} operations"), cost("", n)?);
    }

    let during_revert = || {
        chmods(&store, largest, 0o600)?.rollback()?;
        let p99 = p99(&store, |count| {
            count < 5000 && store.status().transactions.iter().any(|txn| txn.phase == Phase::Aborted)
        })?;
        Ok(store.drain().map(|()| p99)?)
    };
    let [busy, idle] =
        harness.race([("busy", &|_| during_revert()), ("no revert", &|_| p99(&store, |count| count < 5000))])?;
    row(&format!("commit p99 while {largest} records revert"), "ms", &busy, &idle, "at most 3");
    Ok(())
}
