//! Large transactions of awkward shapes: deep, tangled and many-linked.
//!
//! Their diff, a read of everything, and their undo each have a bound on calls that grows with the number of operations
//! and no faster. It holds in the process that made the changes, after a crash, and after a crash in the middle of undo.

use std::path::PathBuf;

use fastrand::Rng;
use undo_fs::external::{Extent, External, Request, Subject};
use undo_fs::{Op, RenameFlag, Store};

use crate::check::Excused;
use crate::check::check_drained;
use crate::seed::World;
use crate::workload::one_of;
use crate::{Failure, Machine, Snapshot, check_reads};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

// Each bound is about twice the most that any of 600 seeds takes.
/// For each operation, as are the next two.
const APPLY_CALLS: u64 = 45;
const UNDO_CALLS: u64 = 40;
const DIFF_CALLS: u64 = 20;
/// For a diff to find out whether a command has changed a sparse file that it could write.
const COMPARE_CALLS: u64 = 1400;
/// For undo to keep the bytes of such a file.
const KEEP_CALLS: u64 = 80;
/// For each operation, and each component of each path that is read.
const READ_CALLS: u64 = 40;

/// What is committed first, and what is then undone.
type Shape = (Vec<Op>, Vec<Request>);

fn applied(ops: impl IntoIterator<Item = Op>) -> Vec<Request> {
    ops.into_iter().map(Request::Apply).collect()
}

fn mkdir(path: impl Into<PathBuf>) -> Op {
    Op::Mkdir { path: path.into(), mode: None, parents: false }
}

fn create(path: impl Into<PathBuf>) -> Op {
    Op::Create { path: path.into(), data: vec![1], mode: None }
}

fn rename(from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Op {
    Op::Rename { from: from.into(), to: to.into(), flag: RenameFlag::NoReplace }
}

/// As `mkdir -p` and `rm -r` do it. Either the first, the second or both are undone.
fn deep(rng: &mut Rng, size: usize) -> Shape {
    let dirs = || (1..=size / 2).map(|depth| "d/".repeat(depth));
    let build: Vec<Op> = dirs().flat_map(|dir| [mkdir(&dir), create(dir + "f")]).collect();
    let remove =
        dirs().rev().flat_map(|dir| [Op::Unlink { path: format!("{dir}f").into() }, Op::Rmdir { path: dir.into() }]);
    match rng.u8(..3) {
        0 => (Vec::new(), applied(build)),
        1 => (build, applied(remove)),
        _ => (Vec::new(), applied(build.into_iter().chain(remove))),
    }
}

/// Each directory is moved into the next, so that the first ends up deepest.
fn nested(_: &mut Rng, size: usize) -> Shape {
    let dirs = (0..=size).flat_map(|n| [mkdir(format!("d{n}")), create(format!("d{n}/f"))]);
    (dirs.collect(), applied((0..size).map(|n| rename(format!("d{n}"), format!("d{}/s", n + 1)))))
}

/// A few directories are moved into one another at random, each time under a new name.
fn shuffled(rng: &mut Rng, size: usize) -> Shape {
    let mut paths: Vec<PathBuf> = (0..one_of(rng, &[2, 12, 40])).map(|n| format!("d{n}").into()).collect();
    let (before, mut ops) = (paths.iter().flat_map(|dir| [mkdir(dir), create(dir.join("f"))]).collect(), Vec::new());
    while ops.len() < size {
        let from = paths[rng.usize(..paths.len())].clone();
        let to = paths.get(rng.usize(..=paths.len())).cloned().unwrap_or_default().join(format!("n{}", ops.len()));
        if !to.starts_with(&from) {
            for path in &mut paths {
                *path = path.strip_prefix(&from).map_or(path.clone(), |rest| to.iter().chain(rest).collect());
            }
            ops.extend([rename(from, &to), Op::Write { path: to.join("f"), data: vec![2], offset: None }]);
        }
    }
    (before, applied(ops))
}

/// One file has many links. They are removed, or each moved twice, to a name that is logged before its old one.
fn linked(rng: &mut Rng, size: usize) -> Shape {
    let links = (0..size).map(|n| Op::Link { from: "f".into(), to: format!("a{n}").into() });
    let before = [create("f")].into_iter().chain(links).chain((0..size).map(|n| create(format!("c{n}")))).collect();
    let unlink = |name: &'static str| (0..size).map(move |n| Op::Unlink { path: format!("{name}{n}").into() });
    let moves =
        (0..size).flat_map(|n| [rename(format!("a{n}"), format!("b{n}")), rename(format!("b{n}"), format!("c{n}"))]);
    (before, if rng.bool() { applied(unlink("a")) } else { applied(unlink("c").chain(moves)) })
}

/// Many files with a little data and long holes are laid open to a command.
fn sparse(rng: &mut Rng, size: usize) -> Shape {
    let names = || (0..size / 20).map(|n| PathBuf::from(format!("f{n}")));
    let far = |path| Op::Write { path, data: vec![1], offset: Some(rng.u64(1..4) << 20) };
    let before = names().map(create).chain(names().map(far)).collect();
    (before, names().map(|path| Request::Expose(Subject::Path(path), Extent::Content)).collect())
}

pub(crate) fn run(world: &mut World, mut machine: Machine) -> Result<(), Failure> {
    let shape = one_of(&mut world.rng, &[deep, deep, nested, shuffled, shuffled, linked, linked, sparse]);
    let size = world.rng.usize(200..500);
    let shape = shape(&mut world.rng, size);
    // With tiny segments and slices, their own upkeep would hide what is being counted.
    (world.config.segment_size, world.config.checkpoint_bytes, world.config.revert_slice) = (64 << 10, 16 << 10, 64);
    undo(world, &mut machine, shape).map_err(|error| world.failure(&machine, error.to_string()))
}

fn undo(world: &mut World, machine: &mut Machine, (before, ops): Shape) -> Outcome {
    let options = world.options().instant_abort_threshold(0);
    let mut store = machine.open(&options)?;
    let mut txn = store.begin();
    // As for a command, paths have no limit.
    applied(before).iter().try_for_each(|op| txn.request(op))?;
    txn.commit().and_then(|()| store.drain())?;
    let (old, size, mut txn) = (machine.snapshot(), ops.len() as u64 + 20, store.begin());
    machine.within(APPLY_CALLS * size, || ops.iter().try_for_each(|op| txn.request(op)))?;
    let exposed = ops.iter().filter(|op| matches!(op, Request::Expose(..))).count() as u64;
    machine.within(DIFF_CALLS * size + COMPARE_CALLS * exposed, || txn.reader().diff(None, usize::MAX))?;
    world.report.operations += size;
    txn.rollback()?;
    let undo_calls = UNDO_CALLS * size + KEEP_CALLS * exposed;
    for _ in 0..world.rng.u8(..3) {
        let left = std::cell::Cell::new(world.rng.u64(..2 * size));
        machine.within(undo_calls, || {
            while left.get() > 0 && store.work(0, &|| left.replace(left.get().saturating_sub(1)) > 0) {}
        });
        *machine = world.restart(&machine.image());
        store = machine.open(&options)?;
        world.report.recoveries += 1;
    }
    if world.rng.bool() {
        read_all(machine, &store, &old, size)?;
    }
    machine.within(undo_calls, || store.drain())?;
    world.report.calls += machine.counts().calls;
    Ok(check_drained(machine, &old, Excused::copies_if(world.dawdles))?)
}

fn read_all(machine: &Machine, store: &Store, wanted: &Snapshot, size: u64) -> Outcome {
    let components: usize = wanted.0.keys().map(|path| path.split('/').count()).sum();
    Ok(machine.within(READ_CALLS * (components as u64 + size), || check_reads(store.reader(), wanted))?)
}
