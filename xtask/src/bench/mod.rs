//! The benchmarks. Each prints a table, and writes it as TSV.

mod commands;
mod databases;
mod entries;
mod filter;
mod floor;
mod history;
mod large_files;
mod memory;
mod mount;
mod plot;
mod postgres;
mod record;
mod recovery;
mod resident;
mod rollback;
mod scale;
mod shapes;
mod supervisor;
mod table;
mod workload;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::shell::{self, Run};
use crate::slow_disk::SlowDisk;
use shapes::Shape;
use table::Table;
use workload::{Bench, Workload};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure
    #[arg(default_values = ["rollback", "knee", "recovery"])]
    parts: Vec<Part>,
    /// Go up to 1,000,000 operations
    #[arg(long)]
    million: bool,
    /// The numbers of operations
    #[arg(long, value_delimiter = ',', default_value = "200,2000,4000,8000,32000,128000", value_parser = clap::value_parser!(u32).range(1..))]
    sizes: Vec<u32>,
    /// Trials of each; a figure is their median
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    trials: u32,
    /// The size of the database for `large-files`
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    megabytes: u64,
    /// The number of paths in the large entry of `entries`
    #[arg(long, default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(10..))]
    paths: u32,
    /// A directory on the filesystem to measure [default: target]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Measure on an ext4 whose disk takes this much longer for each flush (needs root)
    #[arg(long, value_name = "MICROSECONDS")]
    flush_delay: Option<u32>,
    /// Where the TSV files and the plots go [default: target/bench]
    #[arg(long)]
    out: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    /// ROLLBACK against N, at three thresholds
    Rollback,
    /// A fine sweep of N around the default threshold
    Knee,
    /// The restart after SIGKILL against N, in both recovery modes
    Recovery,
    /// Both, for tangled moves, a deep tree and a large file, at 4,000 and at the largest N
    Shapes,
    /// Both, for chmods, at 4,000 and at the largest N alone
    Scale,
    /// The same two curves for SQLite, MariaDB and PostgreSQL, where they are installed
    Databases,
    /// ROLLBACK, the knee, the restart and the costs of the PostgreSQL extension (after `pg-install`)
    Postgres,
    /// The log and commits, beside other crates (built apart, at first use)
    Peers,
    /// Only the commits of `peers`
    Commits,
    /// Commands that change files under `undo-bin run`, beside the bare commands
    Commands,
    /// Commands that change little under `undo-bin run`: a build, reads, a pipe, and `true` in a huge tree
    Overhead,
    /// Commands under `undo-bin record`, beside the bare commands
    Record,
    /// A mark in a huge tree, beside git, and after 10,000 others
    Marks,
    /// Keeping, undoing and listing history, beside a small tree, git and `--no-history`
    History,
    /// Making a large entry beside one of a tenth the size, and a labelled revert beside an unlabelled one
    Entries,
    /// The memory of a command that changes the largest N of paths, of its diff and of its undo (needs GNU time)
    Memory,
    /// Rollback, recovery, reads and commits with the mount (needs FUSE)
    Mount,
    /// Small changes and a rewrite of a large SQLite database under `undo-bin run`
    LargeFiles,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (program, out) = (shell::undo_bin()?, args.out.clone().unwrap_or(shell::target_dir().join("bench")));
    std::fs::create_dir_all(&out)?;
    let dir = args.dir.clone().unwrap_or(shell::target_dir());
    let slow = args.flush_delay.map(|delay| SlowDisk::new(&dir, Duration::from_micros(delay.into()))).transpose()?;
    let scratch = tempfile::tempdir_in(slow.as_ref().map_or(dir, SlowDisk::mount_point))?;
    let mut sizes: Vec<usize> =
        args.sizes.iter().map(|&n| n as usize).chain(args.million.then_some(1_000_000)).collect();
    sizes.sort();
    sizes.dedup();
    let wants = |part| args.parts.contains(&part);
    let _resident = resident::lock(&program)?;
    let bench = Bench::new(program, scratch.path().join("tree"), args.trials as usize);
    let mut is_valid = true;
    let mut report = |table: Table| {
        is_valid &= table.is_valid();
        table.publish(&out).map(|()| table)
    };

    let rollbacks = wants(Part::Rollback).then(|| rollback::sweep(&bench, &sizes).and_then(&mut report)).transpose()?;
    if wants(Part::Knee) {
        report(rollback::knee(&bench)?)?;
    }
    let recoveries =
        wants(Part::Recovery).then(|| recovery::sweep(&bench, &sizes).and_then(&mut report)).transpose()?;
    let databases = wants(Part::Databases)
        .then(|| databases::sweep(scratch.path(), &sizes, bench.trials).and_then(&mut report))
        .transpose()?;
    if let (Some(rollbacks), Some(recoveries)) = (&rollbacks, &recoveries) {
        report(headline(rollbacks, recoveries, sizes[sizes.len() - 1]))?;
        plot::draw(&out, rollbacks, recoveries, databases.as_ref())?;
    }
    if wants(Part::Shapes) {
        report(scale::measure(&bench, "shapes", &Shape::HARD, sizes[sizes.len() - 1])?)?;
    }
    if wants(Part::Scale) {
        report(scale::measure(&bench, "scale", &[Shape::Chmods], sizes[sizes.len() - 1])?)?;
    }
    if wants(Part::Postgres) {
        let mut site = postgres::Site::new(sizes[sizes.len() - 1], bench.trials)?;
        report(site.costs()?)?;
        report(site.rollbacks(&sizes)?)?;
        report(site.knee()?)?;
        report(site.restarts(&sizes)?)?;
    }
    if wants(Part::Peers) {
        report(peers(scratch.path(), &bench, args.million, &[&OTHER_PEERS[..], &COMMITS].concat())?)?;
    } else if wants(Part::Commits) {
        report(peers(scratch.path(), &bench, args.million, &COMMITS)?)?;
    }
    if wants(Part::Overhead) {
        report(commands::overhead(&bench, scratch.path())?)?;
    }
    if wants(Part::Commands) {
        report(commands::changes(&bench, scratch.path())?)?;
    }
    if wants(Part::Record) {
        report(record::commands(&bench, scratch.path())?)?;
    }
    if wants(Part::Marks) {
        report(record::marks(&bench, scratch.path())?)?;
    }
    if wants(Part::History) {
        report(history::measure(&bench, scratch.path())?)?;
    }
    if wants(Part::Entries) {
        report(entries::measure(&bench, scratch.path(), args.paths as usize)?)?;
    }
    if wants(Part::Memory) {
        report(memory::measure(&bench, scratch.path(), sizes[sizes.len() - 1])?)?;
    }
    if wants(Part::Mount) {
        report(mount::measure(&bench, scratch.path(), sizes[sizes.len() - 1])?)?;
    }
    if wants(Part::LargeFiles) {
        report(large_files::measure(&bench, scratch.path(), args.megabytes)?)?;
    }
    println!("The tables and plots are in {}", out.display());
    ensure!(is_valid, "some trials left wrong files, and are marked invalid");
    Ok(())
}

fn headline(rollbacks: &Table, recoveries: &Table, largest: usize) -> Table {
    let mut table = Table::new("headline", "Ratios within this run, on distinct files", &["what", "figure", "target"]);
    let distinct = Workload::Distinct.name();
    let rollback = |threshold, n: usize| rollbacks.number(&[distinct, threshold, &n.to_string()], "rollback_ms");
    let restart = |mode, n: usize| recoveries.number(&[distinct, mode, &n.to_string()], "first_read_ms");
    let labelled = Workload::Labelled.name();
    let labelled_rollback = |n: usize| rollbacks.number(&[labelled, "65536", &n.to_string()], "rollback_ms");
    let labelled_restart = |n: usize| recoveries.number(&[labelled, "deferred", &n.to_string()], "first_read_ms");
    let peak = [rollbacks, recoveries]
        .iter()
        .flat_map(|table| table.curve(&[distinct], "peak_mib"))
        .map(|(_, mib)| mib)
        .reduce(f64::max);
    let rows = [
        (
            format!("deferred ROLLBACK at {largest} over that at 4000"),
            rollback("1", largest).zip(rollback("1", 4000)).map(|(a, b)| a / b),
            "at most 2",
        ),
        (
            "inline ROLLBACK over deferred, at 32000".into(),
            rollback("1000000000", 32000).zip(rollback("1", 32000)).map(|(a, b)| a / b),
            "at least 200",
        ),
        (
            format!("first read after a crash at {largest}, less a clean start's, ms"),
            restart("deferred", largest).zip(restart("clean start", 0)).map(|(a, b)| a - b),
            "at most 2",
        ),
        (
            format!("labelled ROLLBACK at {largest} over that at 4000"),
            labelled_rollback(largest).zip(labelled_rollback(4000)).map(|(a, b)| a / b),
            "at most 2",
        ),
        (
            format!("first read after a crash of labelled work, at {largest} over that at 4000"),
            labelled_restart(largest).zip(labelled_restart(4000)).map(|(a, b)| a / b),
            "at most 2",
        ),
        ("the daemon's peak memory, MiB".into(), peak, "under 128"),
    ];
    for (what, figure, target) in rows {
        figure.inspect(|&figure| table.push([what, table::figure(figure), target.into()]));
    }
    table
}

const COMMITS: [&str; 4] = ["commits", "floors", "calls", "threads"];
const OTHER_PEERS: [&str; 5] = ["flushes", "log", "neighbour", "chmods", "bulk"];

/// The peers' crates stay out of the workspace, so they are a program of their own. It runs once for each part, so that
/// no part's memory counts in another's.
fn peers(scratch: &Path, bench: &Bench, million: bool, parts: &[&str]) -> Result<Table> {
    let mut table = Table::new(
        "peers",
        "Beside the peers, with the same durability",
        &["work", "unit", "ours", "spread", "beside", "theirs", "ratio", "target"],
    );
    for part in parts {
        let mut command = shell::cargo();
        command
            .args(["run", "--release", "--manifest-path", "xtask/peers/Cargo.toml", "--target-dir"])
            .arg(shell::target_dir().join("peers"));
        command.arg("--").arg(scratch).arg(bench.trials.to_string());
        command.args([if million { "1000000" } else { "100000" }, part]);
        let text = command.stderr(std::process::Stdio::inherit()).text()?;
        text.lines().for_each(|line| table.push(line.split('\t').map(String::from)));
    }
    Ok(table)
}
