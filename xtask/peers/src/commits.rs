//! Durable transactions that replace files of 4 KiB.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use undo_fs::{Backend, Op, Options};

use crate::floor::Floor;
use crate::harness::{Harness, faster, rate, row, seconds, sync};

fn data(count: u64) -> Vec<u8> {
    vec![count as u8 | 1; 4096]
}

fn make_files(dir: &Path, count: usize) -> Result<Vec<String>> {
    let names: Vec<String> = (0..count).map(|file| format!("f{file}")).collect();
    names.iter().try_for_each(|name| std::fs::write(dir.join(name), data(0)))?;
    sync(dir).map(|()| names)
}

fn put(name: &str, count: u64) -> Op {
    Op::Put { path: name.into(), data: data(count), mode: None }
}

fn write(name: &str, count: u64) -> Op {
    Op::Write { path: name.into(), data: data(count), offset: Some(0) }
}

/// Which files each commit changes.
#[derive(Clone, Copy)]
struct Work {
    files: usize,
    /// The commits go round this many sets of files.
    sets: usize,
}

impl Work {
    /// Commits that go round 2,000 different files.
    fn spread(files: usize) -> Work {
        Work { files, sets: 2000 / files }
    }

    fn names(self, all: &[String], count: u64) -> &[String] {
        &all[count as usize % self.sets * self.files..][..self.files]
    }
}

fn ours(dir: &Path, work: Work, threads: usize, op: fn(&str, u64) -> Op) -> Result<f64> {
    ours_on(Backend::Auto, dir, work, threads, op)
}

/// The forcing and the clean-up are timed too. The threads share the sets out among them.
fn ours_on(backend: Backend, dir: &Path, work: Work, threads: usize, op: fn(&str, u64) -> Op) -> Result<f64> {
    let (store, names) = (Options::default().backend(backend).open(dir)?, make_files(dir, work.files * work.sets)?);
    let commit = |thread: usize, count: u64| {
        let names = work.names(&names, count * threads as u64 + thread as u64);
        Ok(store.apply(&names.iter().map(|name| op(name, count)).collect::<Vec<_>>())?)
    };
    rate(threads, commit, || Ok(store.drain()?))
}

fn floor(dir: &Path, work: Work, threads: usize) -> Result<f64> {
    let (floor, names) = (Floor::new(dir)?, make_files(dir, work.files * work.sets)?);
    let commit = |thread: usize, count: u64| {
        floor.put(work.names(&names, count * threads as u64 + thread as u64), &data(count), threads > 1)
    };
    floor.with_worker(|finish| rate(threads, commit, finish))
}

fn fstx(dir: &Path, work: Work) -> Result<f64> {
    let names = make_files(dir, work.files * work.sets)?;
    let commit = |_, count| {
        let mut txn = fstx::Transaction::begin(dir)?;
        work.names(&names, count).iter().try_for_each(|name| txn.write(name, data(count)))?;
        Ok(txn.commit()?)
    };
    rate(1, commit, || Ok(()))
}

fn fs_transaction(dir: &Path, work: Work) -> Result<f64> {
    let names = make_files(dir, work.files * work.sets)?;
    let commit = |_, count| {
        let mut change = fs_transaction::ChangeSet::new();
        work.names(&names, count).iter().for_each(|name| _ = change.write(name, data(count)));
        Ok(fs_transaction::exec::block_on(change.apply(&fs_transaction::StdFs, dir))?)
    };
    rate(1, commit, || Ok(()))
}

pub fn measure(harness: &Harness) -> Result<()> {
    let rows = [
        (Work::spread(1), "1", 1.5, 1.5),
        (Work { files: 1, sets: 1 }, "1, always the same", 1.5, 1.5),
        (Work::spread(10), "10", 3., 6.),
        (Work { files: 1000, sets: 1 }, "1000", 4., 8.),
    ];
    for (work, files, put_target, write_target) in rows {
        let [puts, writes, first, second] = harness.race([
            ("put", &|dir| ours(dir, work, 1, put)),
            ("write", &|dir| ours(dir, work, 1, write)),
            ("fstx", &|dir| fstx(dir, work)),
            ("fs-transaction", &|dir| fs_transaction(dir, work)),
        ])?;
        let best = faster(first, second);
        row(&format!("commit put, files: {files}"), "/s", &puts, &best, &format!("at least {put_target}"));
        row(&format!("commit write, files: {files}"), "/s", &writes, &best, &format!("at least {write_target}"));
    }
    Ok(())
}

/// One transaction that changes 1,000 files, `at_once` in each call, in ms.
fn in_calls(dir: &Path, at_once: usize, op: fn(&str, u64) -> Op) -> Result<f64> {
    let (store, names) = (Options::default().log_contents_ahead(true).open(dir)?, make_files(dir, 1000)?);
    let ops: Vec<_> = names.iter().map(|name| op(name, 2)).collect();
    let commit = || {
        let mut txn = store.begin();
        Ok(ops.chunks(at_once).try_for_each(|ops| txn.apply(ops)).and_then(|()| txn.commit())?)
    };
    Ok(1e3 * seconds(commit)?)
}

/// Commits of `put` beside their floor. Run it with [`measure`], which has their targets.
pub fn measure_floors(harness: &Harness) -> Result<()> {
    for (files, threads) in [(1, 1), (10, 1), (1, 16)] {
        let work = Work::spread(files);
        let [puts, least] = harness
            .race([("put", &|dir| ours(dir, work, threads, put)), ("the floor", &|dir| floor(dir, work, threads))])?;
        row(&format!("commit put, files: {files}, threads: {threads}"), "/s", &puts, &least, "at least 0.8");
    }
    Ok(())
}

pub fn measure_single_calls(harness: &Harness) -> Result<()> {
    let chmod = |name: &str, _| Op::Chmod { path: name.into(), mode: 0o600 };
    for (name, op) in [("put", put as fn(&str, u64) -> Op), ("write", write), ("chmod", chmod)] {
        let [singly, together] =
            harness.race([("singly", &|dir| in_calls(dir, 1, op)), ("one batch", &|dir| in_calls(dir, 1000, op))])?;
        row(&format!("1000 single calls of {name}, and their commit"), "ms", &singly, &together, "at most 3");
    }
    Ok(())
}

pub fn measure_threads(harness: &Harness) -> Result<()> {
    for (name, op) in [("put", put as fn(&str, u64) -> Op), ("write", write)] {
        let [many, one] = harness.race([
            ("16", &|dir| ours(dir, Work::spread(1), 16, op)),
            ("our 1 thread", &|dir| ours(dir, Work::spread(1), 1, op)),
        ])?;
        row(&format!("commit {name} of 1 file, 16 threads"), "/s", &many, &one, "at least 3");
    }
    let work = Work { files: 10, sets: 1 };
    let [together, serial] = harness.race([
        ("io_uring", &|dir| ours(dir, work, 1, write)),
        ("our serial fsyncs", &|dir| ours_on(Backend::Sync, dir, work, 1, write)),
    ])?;
    row("commit write of 10 files, fsyncs together", "/s", &together, &serial, "-");
    Ok(())
}

/// One commit of 600 files, in ms, just after another program has written `mib` without a sync.
fn beside_a_writer(dir: &Path, mib: usize, op: fn(&str, u64) -> Op) -> Result<f64> {
    std::fs::create_dir(dir.join("root"))?;
    let (store, names) = (Options::default().open(dir.join("root"))?, make_files(&dir.join("root"), 600)?);
    let (mut others, chunk) = (std::fs::File::create(dir.join("other"))?, vec![1; 1 << 20]);
    (0..mib).try_for_each(|_| others.write_all(&chunk))?;
    let ops: Vec<_> = names.iter().map(|name| op(name, 2)).collect();
    let commit = || {
        let mut txn = store.begin();
        Ok(txn.apply(&ops).and_then(|()| txn.commit())?)
    };
    Ok(1e3 * seconds(commit)?)
}

pub fn measure_beside_a_writer(harness: &Harness) -> Result<()> {
    for (name, op) in [("put", put as fn(&str, u64) -> Op), ("write", write)] {
        let [beside, quiet] = harness.race([
            ("beside", &|dir| beside_a_writer(dir, 768, op)),
            ("a quiet disk", &|dir| beside_a_writer(dir, 0, op)),
        ])?;
        row(&format!("commit {name} of 600 files, beside 768 MiB unsynced"), "ms", &beside, &quiet, "at most 2");
    }
    Ok(())
}
