//! Durable appends.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use undo_wal::storage::Backend;

use crate::harness::{Harness, faster, rate, row, seconds};

const ENTRY: [u8; 256] = [7; 256];
const LARGE: usize = 1 << 20;
const LARGE_COUNT: usize = 256;

fn open(dir: &Path, backend: Backend) -> Result<undo_wal::Wal> {
    Ok(undo_wal::Options::default().backend(backend).open(dir)?)
}

fn ours(dir: &Path, backend: Backend, threads: usize) -> Result<f64> {
    let wal = open(dir, backend)?;
    rate(threads, |_, _| Ok(wal.flush_to(wal.append(&ENTRY)?)?), || Ok(()))
}

/// Waits for an append only when 64 are in flight.
fn pipelined(dir: &Path) -> Result<f64> {
    let (wal, in_flight) = (open(dir, Backend::Auto)?, std::sync::Mutex::new(std::collections::VecDeque::new()));
    let step = |_, _| {
        let mut in_flight = in_flight.lock().expect("one thread");
        in_flight.push_back(wal.append(&ENTRY)?);
        Ok((in_flight.len() == 64)
            .then(|| in_flight.pop_front())
            .flatten()
            .map_or(Ok(()), |oldest| wal.flush_to(oldest))?)
    };
    rate(1, step, || Ok(wal.flush()?))
}

fn okaywal(dir: &Path, threads: usize) -> Result<f64> {
    let log = okaywal::WriteAheadLog::recover(dir, okaywal::LogVoid)?;
    let append = |_, _| {
        let mut entry = log.begin_entry()?;
        entry.write_chunk(&ENTRY)?;
        Ok(entry.commit().map(drop)?)
    };
    let rate = rate(threads, append, || Ok(()))?;
    Ok(log.shutdown().map(|()| rate)?)
}

fn raft_engine(dir: &Path, threads: usize) -> Result<f64> {
    let engine =
        raft_engine::Engine::open(raft_engine::Config { dir: dir.to_string_lossy().into(), ..Default::default() })?;
    let append = |thread: usize, count: u64| {
        let mut batch = raft_engine::LogBatch::default();
        batch.put(thread as u64 + 1, count.to_be_bytes().into(), ENTRY.into())?;
        Ok(engine.write(&mut batch, true).map(drop)?)
    };
    rate(threads, append, || Ok(()))
}

pub fn measure(harness: &Harness) -> Result<()> {
    for (threads, target) in [(1, "at least 0.95"), (16, "at least 1.5"), (64, "at least 1.5")] {
        let [auto, uring, plain, okay, raft] = harness.race([
            ("default", &|dir| ours(dir, Backend::Auto, threads)),
            ("io_uring", &|dir| ours(dir, Backend::Uring, threads)),
            ("our pwrite", &|dir| ours(dir, Backend::Sync, threads)),
            ("okaywal", &|dir| okaywal(dir, threads)),
            ("raft-engine", &|dir| raft_engine(dir, threads)),
        ])?;
        let best = faster(okay, raft);
        row(&format!("durable 256 B appends, threads: {threads}"), "/s", &auto, &best, target);
        row(&format!("the same on io_uring, threads: {threads}"), "/s", &uring, &plain, "-");
        if threads == 1 {
            let [pipelined] = harness.race([("default", &pipelined)])?;
            row("the same, 1 thread with 64 in flight", "/s", &pipelined, &best, "at least 20");
        }
    }
    let data = vec![7; LARGE];
    let large = |dir: &Path| {
        let wal = open(dir, Backend::Auto)?;
        seconds(|| Ok((0..LARGE_COUNT).try_for_each(|_| wal.append(&data).map(drop)).and_then(|()| wal.flush())?))
    };
    let plain = |dir: &Path| {
        let mut file = std::fs::File::create(dir.join("plain"))?;
        seconds(|| Ok((0..LARGE_COUNT).try_for_each(|_| file.write_all(&data)).and_then(|()| file.sync_all())?))
    };
    let [large, plain] = harness.race([
        ("default", &|dir| Ok(LARGE_COUNT as f64 / large(dir)?)),
        ("write and fsync", &|dir| Ok(LARGE_COUNT as f64 / plain(dir)?)),
    ])?;
    row("256 appends of 1 MiB, then a flush", "MiB/s", &large, &plain, "at least 0.85");
    Ok(())
}
