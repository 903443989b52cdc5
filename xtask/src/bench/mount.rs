//! What a plain program gets through the mount, and what the mount costs a writer.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use undo_rpc::Op;

use super::table::{Samples, Table, figure, millis, validity};
use super::workload::{self, Bench, COMMITTED, Workload};
use crate::daemon::Daemon;
use crate::shell::{MountPoint, Run, cmd};

const SMALL_N: usize = 4000;
const SMALL_FILES: usize = 9000;
const LARGE_FILE: usize = 256 << 20;
/// Reads and commits are quick, so each trial stands for so many.
const PASSES: usize = 5;
const COMMITS: usize = 200;

/// Two timings of one trial after another, in ms.
#[derive(Default)]
struct Pair {
    measured: Samples,
    base: Samples,
    is_wrong: bool,
}

pub(super) fn measure(bench: &Bench, scratch: &Path, largest: usize) -> Result<Table> {
    let header = ["what", "ms", "spread", "over_ms", "spread", "ratio", "target", "files"];
    let (mut table, view) = (Table::new("mount", "Through the mount", &header), MountPoint::new(scratch.join("view"))?);
    let [rollback, restart] = constant_time(bench, &view.0, largest)?;
    let [small, large, paged] = warm_reads(bench, &scratch.join("read"), &view.0)?;
    let [unread, read] = commits(bench, scratch, &view.0)?;
    let rows = [
        (format!("ROLLBACK until a stat is right, at {largest} over {SMALL_N}"), rollback, "at most 2"),
        ("the same from a restart after SIGKILL".into(), restart, "at most 2"),
        (format!("warm reads of {SMALL_FILES} small files, over native"), small, "at most 2"),
        ("a warm read of one large file, over native".into(), large, "at most 1.2"),
        ("the same, where the native file is cached in pages of 4 KiB".into(), paged, "-"),
        ("a one-file commit with the mount, over without".into(), unread, "at most 1.3"),
        ("the same, with the file read between commits".into(), read, "at most 1.3"),
    ];
    for (what, Pair { measured, base, is_wrong }, target) in rows {
        let ratio = figure(measured.middle() / base.middle());
        table.push([
            what,
            measured.median(),
            measured.spread(),
            base.median(),
            base.spread(),
            ratio,
            target.into(),
            validity(!is_wrong),
        ]);
    }
    Ok(table)
}

fn mount_flags(view: &Path) -> Result<[&str; 2]> {
    Ok(["--mount", view.to_str().context("the directory's name is not UTF-8")?])
}

/// The kernel has not seen the files that are asked about, so each `stat` reaches the daemon.
fn constant_time(bench: &Bench, view: &Path, largest: usize) -> Result<[Pair; 2]> {
    let (flags, mut pairs) = (mount_flags(view)?, <[Pair; 2]>::default());
    bench.grow(largest.max(SMALL_N))?;
    for (n, is_base) in (0..bench.trials).flat_map(|_| [(SMALL_N, true), (largest, false)]) {
        for (pair, crashes) in pairs.iter_mut().zip([false, true]) {
            let mut daemon = bench.daemon(&flags)?;
            bench.fill(&mut daemon.client, Workload::Distinct, n, None)?;
            let mut started = Instant::now();
            if crashes {
                drop(daemon);
                // The kernel takes a moment to free a dead process's files.
                std::thread::sleep(Duration::from_millis(100));
                daemon = bench.daemon(&flags)?;
                started = daemon.spawned;
            } else {
                daemon.client.rollback(false)?;
            }
            // Undo comes to the first file last.
            pair.is_wrong |= view.join(workload::path(0)).metadata()?.mode() & 0o777 != COMMITTED;
            if is_base { &mut pair.base } else { &mut pair.measured }.add(millis(started));
            pair.is_wrong |= view.join(workload::path(n - 1)).metadata()?.mode() & 0o777 != COMMITTED;
            daemon.client.drain()?;
            daemon.stop()?;
        }
    }
    Ok(pairs)
}

/// Returns the time, and a sum over the bytes that each read ends in.
fn read_all(dir: &Path, paths: &[PathBuf], buffer: &mut [u8]) -> Result<(f64, usize)> {
    let (paths, mut sum) = (Vec::from_iter(paths.iter().map(|path| dir.join(path))), 0);
    let started = Instant::now();
    for path in &paths {
        let mut file = File::open(path)?;
        while let len @ 1.. = file.read(buffer)? {
            sum += len + usize::from(buffer[len - 1]);
        }
    }
    Ok((millis(started), sum))
}

/// Times many small files, a large one, and a large one that was written 4 KiB at a time. ext4 caches a file in units as
/// large as its writes were, and FUSE in units of 4 KiB, so the last shows what the unit alone costs.
fn warm_reads(bench: &Bench, root: &Path, view: &Path) -> Result<[Pair; 3]> {
    let (mut rng, mut buffer, mut pairs) = (fastrand::Rng::with_seed(1), vec![0; 128 << 10], <[Pair; 3]>::default());
    let small = Vec::from_iter((0..SMALL_FILES).map(|n| PathBuf::from(format!("d{}/f{n}", n / 100))));
    let [large, paged] = ["large", "paged"].map(|name| vec![PathBuf::from(name)]);
    for (paths, is_small, write_size) in
        [(&small, true, usize::MAX), (&large, false, usize::MAX), (&paged, false, 4096)]
    {
        for path in paths {
            let mut bytes = vec![0; if is_small { rng.usize(1..16 << 10) } else { LARGE_FILE }];
            rng.fill(&mut bytes);
            fs::create_dir_all(root.join(path).with_file_name(""))?;
            let mut file = File::create(root.join(path))?;
            bytes.chunks(write_size).try_for_each(|part| file.write_all(part))?;
        }
    }
    cmd!("sync", "-f", root).run()?;
    let daemon = Daemon::start(&bench.program, root, &mount_flags(view)?)?;
    for (pair, paths) in pairs.iter_mut().zip([small, large, paged]) {
        for is_warm in (0..=bench.trials * PASSES).map(|pass| pass > 0) {
            let ((mounted, seen), (native, right)) =
                (read_all(view, &paths, &mut buffer)?, read_all(root, &paths, &mut buffer)?);
            pair.is_wrong |= seen != right;
            if is_warm {
                pair.measured.add(mounted);
                pair.base.add(native);
            }
        }
    }
    daemon.stop().map(|_| pairs)
}

/// A file that has been read is in the kernel's cache, and the next commit must take it out.
fn commits(bench: &Bench, scratch: &Path, view: &Path) -> Result<[Pair; 2]> {
    let (plain_root, mut pairs) = (scratch.join("plain"), <[Pair; 2]>::default());
    let mut mounted = Daemon::start(&bench.program, &scratch.join("mounted"), &mount_flags(view)?)?;
    let mut plain = Daemon::start(&bench.program, &plain_root, &[])?;
    for _ in 0..bench.trials * PASSES {
        for (pair, is_read) in pairs.iter_mut().zip([false, true]) {
            for (daemon, dir, medians) in
                [(&mut mounted, view, &mut pair.measured), (&mut plain, &plain_root, &mut pair.base)]
            {
                let mut times = Samples::default();
                for n in 0..COMMITS {
                    let (data, started) = (vec![n as u8; 1024], Instant::now());
                    daemon.client.apply([Op::Put { path: "f".into(), data: data.clone(), mode: None }])?;
                    times.add(millis(started));
                    pair.is_wrong |= (is_read || n == COMMITS - 1) && fs::read(dir.join("f"))? != data;
                }
                medians.add(times.middle());
                daemon.client.drain()?;
            }
        }
    }
    mounted.stop().map(|_| pairs)
}
