//! What `undo-bin run` adds to a command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use super::floor::Floor;
use super::supervisor::{self, Reply};
use super::table::{Samples, Table, figure, millis};
use super::workload::Bench;
use crate::shell::{self, Run, cmd, workspace};

pub(super) fn make_tree(dir: &Path, files: usize, size: impl Fn(usize) -> usize) -> Result<()> {
    for file in 0..files {
        let sub = dir.join(format!("d{}", file / 30));
        if file % 30 == 0 {
            fs::create_dir_all(&sub)?;
        }
        fs::write(sub.join(format!("f{file}")), vec![b'x'; size(file)])?;
    }
    Ok(())
}

/// Gives a tree two branches, between which every file differs.
pub(super) const BRANCHES: &str =
    "git init -q -b turn0; git config gc.auto 0; git config user.name b; git config user.email b@b
        git add .; git commit -qm 0; git checkout -qb turn1; sed -i 1s/^/y/ */*; git commit -qam 1";

/// More than any command writes.
const WARM_BYTES: usize = 256 << 20;

/// How a command is run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Bare,
    /// Under a supervisor that does nothing.
    Idle,
    Floor,
    Run,
    Record,
}

/// A shell script. `$0` is the workspace, and `$1` the number of the turn.
pub(super) struct Case<'a> {
    pub(super) name: &'a str,
    pub(super) root: &'a Path,
    pub(super) script: &'a str,
    pub(super) beside: Way,
    pub(super) target: &'a str,
}

impl Case<'_> {
    /// Whether the script changes nothing, and so is followed by no sync.
    fn is_idle(&self) -> bool {
        self.script == "true"
    }
}

/// The program that is the floor of `true`.
fn idle_run() -> PathBuf {
    shell::target_dir().join("release/idle-run")
}

pub(super) fn time(bench: &Bench, case: &Case, way: Way, turn: usize) -> Result<f64> {
    let (mut command, args): (_, &[&str]) = match way {
        Way::Run => (Command::new(&bench.program), &["run", "--", "sh", "-c"]),
        Way::Record => (Command::new(&bench.program), &["record", "--", "sh", "-c"]),
        Way::Floor if case.is_idle() => {
            let mut command = Command::new(idle_run());
            command.arg(undo_home::store_dir(case.root)?);
            (command, &["sh", "-c"])
        }
        Way::Bare | Way::Idle | Way::Floor => (Command::new("sh"), &["-c"]),
    };
    command.args(args);
    command.arg(case.script).arg(workspace()).arg(turn.to_string()).current_dir(case.root);
    let sync = || Ok::<_, anyhow::Error>(rustix::fs::syncfs(fs::File::open(case.root)?)?);
    let mut floor = (way == Way::Floor && !case.is_idle()).then(|| Floor::new(&case.root.join(".."))).transpose()?;
    sync()?;
    // A virtual machine's first use of a page is dear, so each trial gets pages that have just been used.
    if !case.is_idle() {
        memmap2::MmapMut::map_anon(WARM_BYTES)?.fill(1);
    }
    let started = Instant::now();
    match &mut floor {
        Some(floor) => floor.run(&mut command),
        None if way == Way::Idle => supervisor::run(&mut command, &mut |_| Ok(Reply::Continue)),
        None => command.text().map(drop),
    }?;
    if !matches!(way, Way::Run | Way::Floor) && !case.is_idle() {
        sync()?;
    }
    Ok(millis(started))
}

/// With `floors`, each command is also run on its [`Floor`], or by [`idle_run`] if it changes nothing.
fn race(bench: &Bench, name: &'static str, cases: &[Case], floors: bool) -> Result<Table> {
    let title = "Commands under `run`, beside the same followed by a sync";
    let header = ["work", "beside", "beside_ms", "run_ms", "spread", "ratio", "target", "floor_ms", "over_floor"];
    let mut table = Table::new(name, title, &header[..if floors { 9 } else { 7 }]);
    for case in cases {
        // The store lies outside the tree, as it does by default, on whichever filesystem is measured.
        let store = case.root.with_extension("store");
        cmd!(&bench.program, "run", "--root", ".", "--store", store, "--", "touch", "used")
            .current_dir(case.root)
            .text()?;
        let (is_idle, mut times) = (case.is_idle(), <[Samples; 3]>::default());
        let ways = &[case.beside, Way::Run, Way::Floor][..if floors { 3 } else { 2 }];
        for turn in 0..ways.len() * bench.trials * if is_idle { 20 } else { 1 } {
            times[turn % ways.len()].add(time(bench, case, ways[turn % ways.len()], turn)?);
        }
        let [theirs, ours, floor] = times;
        let beside = if case.beside == Way::Idle { "an idle supervisor" } else { "bare" };
        let figures = [theirs.median(), ours.median(), ours.spread(), figure(ours.middle() / theirs.middle())];
        let over_floor = floors.then(|| [floor.median(), figure(ours.middle() / floor.middle())]);
        let row = [case.name, beside].map(String::from).into_iter().chain(figures).chain([case.target.into()]);
        table.push(row.chain(over_floor.into_iter().flatten()));
    }
    Ok(table)
}

/// Commands that change many files, and `true`.
pub(super) fn changes(bench: &Bench, scratch: &Path) -> Result<Table> {
    shell::cargo().args(["build", "--quiet", "--release", "-p", "xtask", "--bin", "idle-run"]).run()?;
    let [work, repository, small] = ["work", "repository", "small"].map(|name| scratch.join(name));
    make_tree(&work.join("source"), 9000, |file| file * 7919 % 16_000)?;
    make_tree(&work.join("tiny"), 5000, |file| 100 + file * 7919 % 500)?;
    make_tree(&repository, 2000, |file| 100 + file * 7919 % 4000)?;
    make_tree(&small, 100, |_| 0)?;
    cmd!("sh", "-ec", "tar cf source.tar source; tar cf tiny.tar tiny").current_dir(&work).run()?;
    cmd!("sh", "-ec", BRANCHES).current_dir(&repository).run()?;

    let bare = |name, root, script, target| Case { name, root, script, beside: Way::Bare, target };
    let tiny = bare("unpack 5,000 tiny files", &work, "mkdir tiny$1 && tar xf tiny.tar -C tiny$1", "at most 1.5");
    let checkout = "git checkout -q turn$(($1 % 2))";
    let cases = [
        bare("git checkout of 2,000 files", &repository, checkout, "at most 1.8; 2.5 with a delay of 1 ms"),
        bare("unpack 9,000 files", &work, "mkdir out$1 && tar xf source.tar -C out$1", "at most 2"),
        // Each trial removes what one of the row before has unpacked.
        bare("rm -r of them", &work, "rm -r out$1", "at most 1.3"),
        Case { beside: Way::Idle, ..tiny },
        bare("true (no sync)", &small, "true", "at most 4"),
    ];
    race(bench, "commands", &cases, true)
}

/// Commands that mostly do other things.
pub(super) fn overhead(bench: &Bench, scratch: &Path) -> Result<Table> {
    let [work, large] = ["reading", "large"].map(|name| scratch.join(name));
    make_tree(&work.join("source"), 9000, |file| file * 7919 % 16_000)?;
    make_tree(&large, 500_000, |_| 0)?;
    let build = format!(
        "{} build -q --offline -p undo-record --manifest-path \"$0/Cargo.toml\" --target-dir out$1",
        env!("CARGO")
    );
    let read = "for i in 0 1 2 3 4 5 6 7 8 9; do grep -rc y source; done | wc -l";
    let pipe = "dd if=/dev/zero bs=512 count=1000000 status=none | wc -c";

    let bare = |name, root, script, target| Case { name, root, script, beside: Way::Bare, target };
    let cases = [
        bare("cargo build", &work, &build, "at most 1.15"),
        bare("read 9,000 files ten times", &work, read, "at most 1.1"),
        bare("a million writes to a pipe", &work, pipe, "at most 1.15"),
        bare("true, in 500,000 files (no sync)", &large, "true", "at most 4"),
    ];
    race(bench, "overhead", &cases, false)
}
