//! What history costs.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::commands::make_tree;
use super::table::{Samples, Table, figure, millis};
use super::workload::Bench;
use crate::shell::{Run, cmd};

const EDIT: &[&str] = &["run", "--", "sh", "-c", "echo more >> d0/f0"];
/// Commands that take a few milliseconds get so many times the trials.
const SHORT: usize = 10;

struct Site<'a> {
    bench: &'a Bench,
    root: PathBuf,
}

impl Site<'_> {
    /// The time of a program, which starts with nothing unsynced.
    fn time(&self, program: impl AsRef<Path>, args: &[&str]) -> Result<f64> {
        rustix::fs::syncfs(fs::File::open(&self.root)?)?;
        let started = Instant::now();
        cmd!(program.as_ref()).args(args).current_dir(&self.root).text()?;
        Ok(millis(started))
    }

    fn undo_bin(&self, args: &[&str]) -> Result<f64> {
        self.time(&self.bench.program, args)
    }

    fn sh(&self, script: &str) -> Result<f64> {
        self.time("sh", &["-ec", script])
    }
}

/// Runs `trial`, which times `N` things in turn.
fn sample<const N: usize>(trials: usize, mut trial: impl FnMut() -> Result<[f64; N]>) -> Result<[Samples; N]> {
    let mut all = std::array::from_fn(|_| Samples::default());
    for _ in 0..trials {
        all.iter_mut().zip(trial()?).for_each(|(samples, time)| samples.add(time));
    }
    Ok(all)
}

pub(super) fn measure(bench: &Bench, scratch: &Path) -> Result<Table> {
    let header = ["work", "ms", "spread", "beside", "its_ms", "ratio", "target"];
    let mut table = Table::new("history", "History, with one-shot commands", &header);
    let mut row = |work: &str, ours: &Samples, beside: &str, theirs: &Samples, target: &str| {
        let ratio = figure(ours.middle() / theirs.middle());
        table.push([work.into(), ours.median(), ours.spread(), beside.into(), theirs.median(), ratio, target.into()]);
    };
    let site = |name: &str, files: usize| {
        let site = Site { bench, root: scratch.join("history").join(name) };
        make_tree(&site.root, files, |_| 0)?;
        // Once it has a store, no later command takes a directory further up for the root.
        site.undo_bin(&[&["--root", "."], EDIT].concat()).map(|_| site)
    };

    let (small, large) = (site("small", 100)?, site("large", 500_000)?);
    let [edit, undo, small_edit, small_undo] = sample(bench.trials * SHORT, || {
        Ok([large.undo_bin(EDIT)?, large.undo_bin(&["undo"])?, small.undo_bin(EDIT)?, small.undo_bin(&["undo"])?])
    })?;
    ensure!(fs::read(large.root.join("d0/f0"))? == b"more\n", "undo has left an edit");
    row("a kept edit in 500,000 files", &edit, "in 100 files", &small_edit, "at most 1.2");
    row("its undo", &undo, "in 100 files", &small_undo, "at most 1.2");
    let commit = "git add -A; git -c user.name=x -c user.email=x@example.com -c gc.auto=0 commit -qm edit";
    large.sh(&format!("git init -q; {commit}"))?;
    let [git] = sample(bench.trials, || Ok([large.sh(&format!("echo more >> d0/f0; {commit}"))?]))?;
    row("the same edit", &edit, "git add -A and git commit", &git, "at most 0.02");

    let work = site("work", 1)?;
    make_tree(&scratch.join("history/source"), 9000, |file| file * 7919 % 16_000)?;
    work.sh("tar cf ../source.tar -C .. source")?;
    let [unkept, removal, kept, undo] = sample(bench.trials, || {
        let unkept = work.undo_bin(&["run", "--no-history", "--", "tar", "xf", "../source.tar"])?;
        let removal = work.sh("rm -r source; sync -f .")?;
        let times =
            [unkept, removal, work.undo_bin(&["run", "--", "tar", "xf", "../source.tar"])?, work.undo_bin(&["undo"])?];
        ensure!(!work.root.join("source").exists(), "undo has left the files");
        work.undo_bin(&["forget", "--all"]).map(|_| times)
    })?;
    row("unpacking 9,000 files", &kept, "with --no-history", &unkept, "at most 1.15");
    row("undoing that", &undo, "rm -r and a sync", &removal, "at most 2");

    let (short, long) = (site("short", 1)?, site("long", 1)?);
    (1..1000).try_for_each(|_| cmd!(&bench.program).args(EDIT).current_dir(&long.root).text().map(drop))?;
    for args in [&["log"][..], &["run", "--", "true"]] {
        let [many, one] = sample(bench.trials * SHORT, || Ok([long.undo_bin(args)?, short.undo_bin(args)?]))?;
        row(&format!("{}, with 1,000 entries", args.join(" ")), &many, "with one", &one, "at most 2");
    }
    Ok(table)
}
