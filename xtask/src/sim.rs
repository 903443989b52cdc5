//! Runs the simulator for as long as asked.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;
use undo_sim::FIRST_BRIEF_SEED;

/// So many brief seeds follow each other one. The two sorts then take about the same time.
const BRIEF_SEEDS: u64 = 8;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Stop after this many crash recoveries
    #[arg(long, default_value_t = 100_000)]
    recoveries: u64,
    /// Stop after this many seconds instead
    #[arg(long)]
    seconds: Option<u64>,
    /// The first seed. With `--recoveries 1`, it replays that seed alone
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run only brief seeds, which have few crashes each
    #[arg(long)]
    brief: bool,
    /// Run only the seeds that have another program at work in the tree
    #[arg(long)]
    outsider: bool,
    /// Threads [default: one for each core]
    #[arg(long)]
    threads: Option<usize>,
}

impl Args {
    fn is_replay(&self) -> bool {
        self.recoveries == 1 && self.seconds.is_none()
    }
}

/// `seed`, and the brief seeds that go with it.
fn seeds(args: &Args, seed: u64) -> impl Iterator<Item = u64> {
    let is_alone = args.is_replay() || seed >= FIRST_BRIEF_SEED;
    let brief = (0..if is_alone { 0 } else { BRIEF_SEEDS }).map(move |nth| FIRST_BRIEF_SEED + seed * BRIEF_SEEDS + nth);
    // A large workload takes about as long with few crashes as with many.
    let brief = brief.filter(|&seed| !undo_sim::is_large(seed));
    let own = (is_alone || !args.brief).then_some(seed);
    own.into_iter().chain(brief).filter(|&seed| !args.outsider || undo_sim::has_outsider(seed))
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (next, done, failed, started) =
        (AtomicU64::new(args.seed), AtomicU64::new(0), AtomicU64::new(0), Instant::now());
    let (meddled, with_history, workloads) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
    let goal = args.seconds.unwrap_or(args.recoveries);
    let reached = || args.seconds.map_or(done.load(Relaxed), |_| started.elapsed().as_secs());
    let bar = crate::shell::progress(goal);
    let work = || -> Result<()> {
        while reached() < goal && failed.load(Relaxed) == 0 {
            let seed = next.fetch_add(1, Relaxed);
            for seed in seeds(args, seed) {
                let report = undo_sim::run_seed(seed).inspect_err(|failure| {
                    failed.store(1, Relaxed);
                    bar.suspend(|| println!("{}", failure.history));
                })?;
                done.fetch_add(report.recoveries, Relaxed);
                meddled.fetch_add(report.beside_an_outsider, Relaxed);
                with_history.fetch_add(report.with_history, Relaxed);
                workloads.fetch_add(1, Relaxed);
            }
            bar.set_position(reached());
            if args.is_replay() {
                break;
            }
        }
        Ok(())
    };
    let threads =
        if args.is_replay() { 1 } else { args.threads.unwrap_or(std::thread::available_parallelism()?.get()) };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    let (done, seconds) = (done.into_inner(), started.elapsed().as_secs());
    println!(
        "{done} crash recoveries, {} of them beside an outsider and {} in walks through history, in {} workloads from seeds {}..{} in {seconds} s: nothing lost, nothing half done",
        meddled.into_inner(),
        with_history.into_inner(),
        workloads.into_inner(),
        args.seed,
        next.into_inner()
    );
    Ok(())
}
