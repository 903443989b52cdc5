//! Trials, and the rows that report them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

/// How long one trial of a rate runs.
const TRIAL: Duration = Duration::from_millis(700);

pub struct Harness {
    pub scratch: PathBuf,
    pub trials: usize,
}

/// A name, and one trial in a new directory.
pub type Contender<'a> = (&'static str, &'a dyn Fn(&Path) -> Result<f64>);

/// One contender's trials.
pub struct Figures(pub &'static str, pub Vec<f64>);

impl Figures {
    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.1.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    pub fn median(&self) -> f64 {
        self.sorted()[self.1.len() / 2]
    }
}

pub fn sync(dir: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(std::fs::File::open(dir)?)?)
}

impl Harness {
    /// The contenders take turns, so that a slow spell of the machine falls on all of them.
    pub fn race<const N: usize>(&self, contenders: [Contender; N]) -> Result<[Figures; N]> {
        let mut figures = contenders.map(|(name, _)| Figures(name, Vec::new()));
        for _ in 0..self.trials {
            for ((_, trial), figures) in contenders.iter().zip(&mut figures) {
                let dir = tempfile::tempdir_in(&self.scratch)?;
                sync(dir.path())?;
                figures.1.push(trial(dir.path())?);
            }
        }
        Ok(figures)
    }
}

/// The one with the higher rate.
pub fn faster(a: Figures, b: Figures) -> Figures {
    if a.median() > b.median() { a } else { b }
}

pub fn row(work: &str, unit: &str, ours: &Figures, theirs: &Figures, target: &str) {
    let text = |value: f64| format!("{value:.*}", (2. - value.log10().floor()).clamp(0., 4.) as usize);
    let (sorted, ratio) = (ours.sorted(), ours.median() / theirs.median());
    let spread = format!("{}-{}", text(sorted[0]), text(sorted[sorted.len() - 1]));
    println!(
        "{work}\t{unit}\t{}\t{spread}\t{}\t{}\t{ratio:.2}\t{target}",
        text(ours.median()),
        theirs.0,
        text(theirs.median())
    );
}

/// Calls a second of `step`, given its thread and its count, on `threads` threads. `finish` is timed too.
pub fn rate(
    threads: usize,
    step: impl Fn(usize, u64) -> Result<()> + Sync,
    finish: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    let (started, step) = (Instant::now(), &step);
    let work = move |thread| {
        (0..).take_while(|_| started.elapsed() < TRIAL).try_fold(0, |_, count| step(thread, count).map(|()| count + 1))
    };
    let calls: u64 = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a trial panicked")).sum::<Result<_>>()
    })?;
    finish()?;
    Ok(calls as f64 / started.elapsed().as_secs_f64())
}

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64())
}
