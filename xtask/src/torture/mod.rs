//! A real daemon under a mixed load, crashed again and again.

mod full_disk;
mod historian;
mod large_file;
mod moved_file;
pub(crate) mod postgres;
mod runner;
mod streak;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use undo_rpc::Client;

use crate::daemon::Daemon;
use crate::image::Image;
use crate::shell::{self, Run, cmd};
use historian::Historian;
use runner::Runner;
use writer::Writer;

#[derive(clap::Args)]
pub(crate) struct PowerCut {
    /// The filesystems
    #[arg(default_values = ["ext4", "xfs", "btrfs"], value_parser = ["ext4", "xfs", "btrfs"])]
    filesystems: Vec<String>,
    /// Cuts on each
    #[arg(long, default_value_t = 30)]
    cuts: u64,
    /// Decides the load, though not its timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(clap::Args)]
pub(crate) struct Soak {
    /// How long
    #[arg(long, default_value_t = 600)]
    seconds: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Writer,
    Runner,
    Historian,
    Streak,
}

/// The clients, each with what it knows that the tree must hold.
struct Load {
    program: PathBuf,
    root: PathBuf,
    writers: Vec<Writer>,
    runner: Runner,
    historian: Historian,
    streak: streak::Streak,
    rng: Rng,
    /// The rescued files that may be no other program's: those that have been deleted again, and those that stay.
    needless_rescues: usize,
    lasting_rescues: usize,
}

impl Load {
    fn new(program: &Path, root: PathBuf, seed: u64) -> Result<Load> {
        let mut rng = Rng::with_seed(seed);
        writer::SHARED_DIRS.iter().try_for_each(|dir| std::fs::create_dir_all(root.join(dir)))?;
        let (writers, runner) = ((0..4).map(|number| Writer::new(number, rng.fork())).collect(), Runner::new(&root)?);
        let historian = Historian::new(&root, rng.fork())?;
        let streak = streak::Streak::new(&root, rng.fork())?;
        cmd!("sync", "-f", &root).run()?;
        Ok(Load {
            program: program.into(),
            root,
            writers,
            runner,
            historian,
            streak,
            rng,
            needless_rescues: 0,
            lasting_rescues: 0,
        })
    }

    /// Recovers, checks the tree, works for a few transactions and then for `time`, and ends with `crash`.
    fn round(&mut self, time: Duration, crash: impl FnOnce(&Daemon) -> Result<()>) -> Result<()> {
        let io = if self.rng.bool() { "auto" } else { "sync" };
        let mut daemon =
            Daemon::start(&self.program, &self.root, &["--io", io, "--workers", &self.rng.u8(..3).to_string()])?;
        self.check(&mut daemon.client)?;
        let (crashed, (ended, endings)) = (AtomicBool::new(false), mpsc::channel());
        let has_crashed = || crashed.load(Ordering::SeqCst);
        // Only an error before the crash is a fault.
        let repeat = |role, step: &mut dyn FnMut() -> Result<()>| {
            while !has_crashed() {
                let outcome = step();
                ended.send(outcome.is_ok().then_some(role))?;
                outcome.or_else(|error| if has_crashed() { Ok(()) } else { Err(error) })?;
            }
            anyhow::Ok(())
        };
        let clients =
            self.writers.iter().map(|_| Client::find(&self.root)?.context("no daemon")).collect::<Result<Vec<_>>>()?;
        // Counting keeps the crashes spread over the work, however fast the machine is.
        let (awaited, steps) = match self.rng.u8(..5) {
            0 => (Role::Runner, 1),
            4 => (Role::Streak, self.rng.usize(..3)),
            1 | 2 if self.historian.is_sure() => (Role::Historian, self.rng.usize(1..5)),
            _ => (Role::Writer, self.rng.usize(..12)),
        };
        std::thread::scope(|scope| {
            let mut threads =
                vec![scope.spawn(|| repeat(Role::Runner, &mut || self.runner.upgrade(&self.program, &self.root)))];
            let (streak, program, root) = (&mut self.streak, &self.program, &self.root);
            let mut client = Client::find(root)?.context("no daemon")?;
            threads.push(scope.spawn(move || repeat(Role::Streak, &mut || streak.step(program, root, &mut client))));
            if self.historian.is_sure() {
                let (historian, mut client) = (&mut self.historian, Client::find(&self.root)?.context("no daemon")?);
                threads.push(scope.spawn(move || repeat(Role::Historian, &mut || historian.step(&mut client))));
            }
            for (writer, mut client) in self.writers.iter_mut().zip(clients) {
                threads.push(scope.spawn(move || repeat(Role::Writer, &mut || writer.transact(&mut client))));
            }
            endings.iter().map_while(|ending| ending).filter(|&role| role == awaited).take(steps).for_each(drop);
            std::thread::sleep(time);
            crashed.store(true, Ordering::SeqCst);
            let crashed = crash(&daemon);
            drop(daemon);
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))?;
            crashed
        })
    }

    fn check(&mut self, client: &mut Client) -> Result<()> {
        self.writers.iter_mut().try_for_each(|writer| writer.check(client))?;
        self.runner.check(client)?;
        self.historian.check(client)?;
        self.streak.check(client)?;
        // Otherwise the next crash may come in the middle of this recovery's undo.
        if self.rng.bool() {
            client.drain()?;
            self.writers.iter().try_for_each(|writer| writer.check_directory(&self.root))?;
            self.runner.check_directory(&self.root)?;
            let rescued: Vec<_> = client.status()?.rescued.into_iter().map(PathBuf::from).collect();
            self.needless_rescues += rescued.iter().filter(|path| is_of(streak::DIR, path)).count();
            self.streak.check_directory(&self.root, &rescued)?;
            self.historian.check_entries(client, &self.root)?;
            ensure!(
                std::fs::read_dir(self.root.join(".undo/stash"))?.count() == 0,
                "the stash is not empty after a drain"
            );
        }
        // After a power cut, undo is in doubt about two kinds of file, and rescues them: of what has just changed under a cover or in
        // a new directory, and of a file whose undo was under way for a held transaction.
        let was_held = |path: &Path| {
            let xid = path.iter().nth(2).and_then(|xid| xid.to_str()?.parse().ok());
            xid.is_some_and(|xid| self.writers.iter().any(|writer| writer.rolled_back_when_held.contains(&xid)))
        };
        let rescued = client.status()?.rescued.into_iter().map(PathBuf::from);
        let (needless, strays): (Vec<_>, Vec<_>) = rescued.partition(|path| {
            is_of("by-command", path) || is_of(streak::DIR, path) || is_nameless(path) || was_held(path)
        });
        ensure!(strays.is_empty(), "undo did not know its own files: {strays:?}");
        self.lasting_rescues = needless.iter().filter(|path| !is_of(streak::DIR, path)).count();
        Ok(())
    }

    fn summary(&self) -> String {
        let commits: u64 = self.writers.iter().map(|writer| writer.commits).sum();
        let (commands, reverts) = (self.runner.version, self.historian.reverts);
        let (streaks, batches) = (self.streak.version, self.streak.batch_commits);
        let work = format!("{commits} commits, {streaks} that logged ahead, {batches} with one flush");
        let work = format!("{work}, {commands} commands and {reverts} undos or redos");
        format!(
            "{work}: nothing lost, nothing half done; files rescued in doubt: {}",
            self.needless_rescues + self.lasting_rescues
        )
    }
}

fn is_of(dir: &str, rescued: &Path) -> bool {
    rescued.to_string_lossy().contains(dir)
}

/// Whether a rescued file is a new one that a power cut has left in the stash, with no record of its name.
fn is_nameless(rescued: &Path) -> bool {
    is_of("/inode-", rescued)
}

pub(crate) fn power_cut(args: &PowerCut) -> Result<()> {
    if !shell::is_root() {
        println!("power-cut: skipped, since loop images need root");
        return Ok(());
    }
    let program = shell::undo_bin()?;
    for filesystem in &args.filesystems {
        let image = Image::new(filesystem, 2 << 30)?;
        let bar = shell::progress(args.cuts);
        moved_file::check(&program, &image).context(filesystem.clone())?;
        let mut load = Load::new(&program, image.mount_point().join("root"), args.seed)?;
        // The last round checks the cut before it.
        for cut in 0..=args.cuts {
            let (time, neighbour_syncs) = (Duration::from_micros(load.rng.u64(..10_000)), load.rng.bool());
            let round = load.round(time, |daemon| image.cut_power(&daemon.process, neighbour_syncs));
            round
                .map_err(|error| image.keep_for(error))
                .and_then(|()| image.remount())
                .with_context(|| format!("{filesystem}, after {cut} cuts"))?;
            bar.inc(1);
        }
        drop(bar);
        println!("{} power cuts on {filesystem}, {}", args.cuts, load.summary());
        full_disk::check(&program, filesystem).with_context(|| format!("a full {filesystem}"))?;
        println!("a full {filesystem} opens, rolls back and reads correctly");
    }
    Ok(())
}

pub(crate) fn soak(args: &Soak) -> Result<()> {
    let (dir, bar) = (tempfile::tempdir()?, shell::progress(args.seconds));
    let mut load = Load::new(&shell::undo_bin()?, dir.path().into(), 1)?;
    let (started, mut samples, mut most_discarded) = (Instant::now(), Vec::new(), [0f64; 2]);
    while started.elapsed().as_secs() < args.seconds || samples.len() < 3 {
        let (time, mut sample) = (Duration::from_millis(load.rng.u64(1000..5000)), [0.; 3]);
        load.round(time, |daemon| {
            (sample[0], sample[1]) = (daemon.peak_memory()?, daemon.descriptors()? as f64);
            Ok(())
        })?;
        // Ended transactions wait for clean-up up to a bound, and are not a leak.
        cmd!(&load.program, "recover", "--root", dir.path()).text()?;
        let (mut own, mut after_kills) = (0f64, 0.);
        let discarded = undo_home::discarded_dir(dir.path())?;
        for batch in if discarded.exists() { Vec::from_iter(discarded.read_dir()?) } else { Vec::new() } {
            let batch = batch?.path();
            *if batch.extension().is_some() { &mut own } else { &mut after_kills } += mebibytes_in(&batch)?;
        }
        ensure!(own <= 256., "the discarded files that may go early take {own:.0} MiB");
        most_discarded = [own.max(most_discarded[0]), after_kills];
        sample[2] = mebibytes_in(dir.path())? - own - after_kills;
        samples.push(sample);
        bar.set_position(started.elapsed().as_secs());
    }
    drop(bar);
    println!("{} kills, {}", samples.len(), load.summary());
    let [own, after_kills] = most_discarded;
    println!("discarded, MiB: at most {own:.0} that may go early, and {after_kills:.0} that kills have left for a day");
    for (column, name) in ["memory, MiB", "descriptors", "the rest of the disk, MiB"].into_iter().enumerate() {
        let peak = |part: &[[f64; 3]]| part.iter().map(|sample| sample[column]).fold(0., f64::max);
        let (first, last) = (peak(&samples[..samples.len() / 3]), peak(&samples[samples.len() * 2 / 3..]));
        println!("{name}: at most {first:.0} in the first third, and {last:.0} in the last");
        ensure!(last <= first * 1.5, "{name} is not level");
    }
    Ok(())
}

fn mebibytes_in(dir: &std::path::Path) -> Result<f64> {
    Ok(cmd!("du", "-sk", dir).text()?.split('\t').next().unwrap_or_default().parse::<f64>()? / 1024.)
}
