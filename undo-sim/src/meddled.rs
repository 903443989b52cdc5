//! Lives with another program at work in the tree.
//!
//! No model says what such a tree should hold. So a transaction here commits only what destroys nothing, and the rest
//! is undone: by a rollback, a savepoint or a crash. In the end undo must have finished, with all the outsider's work
//! and all the first files kept.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use undo_fs::{Op, Phase, Store, Transaction};
use undo_home::STORE_DIR;

use crate::actions::describe;
use crate::disk::Birth;
use crate::life::{CRASH_AGAIN, MAX_DRAIN_CALLS};
use crate::outsider::{Neighbours, Outsider, UNCOMMITTED};
use crate::seed::World;
use crate::workload::{Mix, one_of};
use crate::{Crash, Failure, Machine};

struct Open {
    txn: Transaction,
    /// By itself, or by undo on its behalf.
    written: BTreeSet<Birth>,
    /// By its own operations alone, so a seal covers their contents.
    filled: BTreeSet<Birth>,
    /// It has done nothing but what may be committed.
    is_harmless: bool,
    /// It may write in place, since the outsider has edited none of its files.
    may_write: bool,
    /// It has failed, and may only be rolled back.
    has_stopped: bool,
}

struct Life<'a> {
    world: &'a mut World,
    machine: Machine,
    store: Store,
    outsider: Outsider,
    writers: Writers,
    depth: usize,
}

/// Who has written which files.
struct Writers {
    machine: Machine,
    open: Vec<Open>,
    prepared: BTreeMap<String, BTreeSet<Birth>>,
}

impl Neighbours for Writers {
    fn before_edit(&mut self, file: Birth) -> bool {
        self.open.iter_mut().filter(|open| open.written.contains(&file)).for_each(|open| open.may_write = false);
        // The edit gets an mtime of its own.
        self.machine.wait(Duration::from_millis(1));
        self.prepared.values().any(|filled| filled.contains(&file))
    }
}

pub(crate) fn run(world: &mut World, machine: Machine) -> Result<(), Failure> {
    let mut outsider = Outsider::default();
    outsider.moves = world.rng.bool();
    let populate = |world: &mut World, outsider: &mut Outsider| -> Result<(), Box<dyn std::error::Error>> {
        let store = machine.open(&world.options())?;
        for _ in 0..12 {
            let (op, mut txn) = (Mix::building().guess(&mut world.rng, machine.snapshot(), world.uid), store.begin());
            _ = txn.apply(&[filled_with(op, 1)]).and_then(|()| txn.commit());
        }
        store.drain()?;
        Ok(outsider.adopt(&machine)?)
    };
    populate(world, &mut outsider).map_err(|error| world.failure(&machine, format!("no first tree: {error}")))?;
    live(world, machine, outsider, 0)
}

fn filled_with(mut op: Op, byte: u8) -> Op {
    if let Op::Create { data, .. } | Op::Put { data, .. } | Op::Write { data, .. } = &mut op {
        data.fill(byte);
    }
    op
}

fn live(world: &mut World, machine: Machine, mut outsider: Outsider, depth: usize) -> Result<(), Failure> {
    let (open, prepared) = Default::default();
    let mut writers = Writers { machine: machine.clone(), open, prepared };
    if depth > 0 && world.chance(0.5) {
        machine.wait(Duration::from_millis(one_of(&mut world.rng, &[1, 1, 6000])));
        (0..world.rng.u8(..4)).for_each(|_| outsider.act(&machine, &mut world.rng, &mut writers));
    }
    machine.wait(Duration::from_millis(1));
    let first = world.crash_chance(0.1);
    machine.capture(depth.checked_sub(1).map_or(first, |again| CRASH_AGAIN.get(again).copied().unwrap_or(0.0)));
    let opened = machine.open(&world.options());
    let store = opened.map_err(|error| world.failure(&machine, format!("no open: {error}")))?;
    world.report.recoveries += u64::from(depth > 0);
    world.report.beside_an_outsider += u64::from(depth > 0);
    world.report.nested += u64::from(depth > 1);
    let actions = if depth == 0 { 70 } else { one_of(&mut world.rng, &[0, 0, 0, 3, 8]) };
    let mut life = Life { world, machine, store, outsider, writers, depth };
    let outcome = life.step(|_| Ok(())).and_then(|()| (0..actions).try_for_each(|_| life.step(Life::act)));
    let outcome = outcome.and_then(|()| life.step(Life::finish));
    life.world.report.calls += life.machine.counts().calls;
    life.machine.switch_off();
    outcome
}

impl Life<'_> {
    /// Runs `action`, and then the lives that start from crashes within it.
    fn step(&mut self, action: impl FnOnce(&mut Self) -> Result<(), String>) -> Result<(), Failure> {
        action(self).map_err(|cause| self.world.failure(&self.machine, cause))?;
        let mut images = self.machine.captured();
        let chance = if self.depth == 0 { self.world.crash_chance(0.5) } else { 0.02 };
        images.extend(self.world.chance(chance).then(|| self.machine.image()));
        images.iter().try_for_each(|image| {
            let machine = self.world.restart(image);
            live(self.world, machine, self.outsider.clone(), self.depth + 1)
        })
    }

    fn act(&mut self) -> Result<(), String> {
        self.machine.wait(self.world.pause());
        self.machine.take_written();
        let Writers { open, prepared, .. } = &mut self.writers;
        let index = self.world.rng.usize(..open.len().max(1));
        match self.world.rng.u8(..100) {
            0..25 => self.outsider.act(&self.machine, &mut self.world.rng, &mut self.writers),
            25..33 => return self.work(),
            33..37 if !prepared.is_empty() => {
                let gid = prepared.pop_first().map(|(gid, _)| gid).unwrap_or_default();
                self.machine.note(|| format!("{gid} is rolled back"));
                self.store.rollback_prepared(&gid, false).map_err(|error| format!("a rollback failed: {error}"))?;
            }
            37..39 => return self.drain(),
            92.. if self.world.promises => {
                let op =
                    filled_with(Mix::building().guess(&mut self.world.rng, self.machine.snapshot(), self.world.uid), 1);
                let outcome = matches!(op, Op::Create { .. }).then(|| {
                    let txn = self.store.begin();
                    self.outsider.promised.push(format!("{STORE_DIR}/stash/{}/", txn.xid()));
                    txn.commit_with(std::slice::from_ref(&op))
                });
                self.machine.note(|| format!("one batch commits {}: {outcome:?}", describe(&[op])));
            }
            choice if open.is_empty() || choice < 44 && open.len() < self.world.crowd => {
                let mut txn = self.world.begin(&self.store);
                txn.set_instant_abort_threshold(0);
                txn.savepoint("start").map_err(|error| error.to_string())?;
                let is_harmless = self.world.chance(0.3);
                open.push(Open {
                    txn,
                    written: BTreeSet::new(),
                    filled: BTreeSet::new(),
                    is_harmless,
                    may_write: true,
                    has_stopped: false,
                });
            }
            choice if open[index].has_stopped || choice < 58 => return self.end(index),
            _ => self.apply(index),
        }
        Ok(())
    }

    fn apply(&mut self, index: usize) {
        let (Open { txn, written, filled, is_harmless, may_write, has_stopped }, world) =
            (&mut self.writers.open[index], &mut *self.world);
        let op = match (*is_harmless, self.machine.snapshot()) {
            (true, tree) if world.chance(0.3) => {
                let files = tree.0.iter().filter(|(_, object)| !object.is_dir()).map(|(path, _)| path.into());
                // Past every token, and within no block that the outsider appends to.
                let path = world.rng.choice(files.collect::<Vec<_>>()).unwrap_or_default();
                Op::Write { path, data: vec![1], offset: Some(4095) }
            }
            (true, tree) => filled_with(Mix::harmless().guess(&mut world.rng, tree, world.uid), 1),
            (false, tree) => filled_with(world.mix.guess(&mut world.rng, tree, world.uid), UNCOMMITTED),
        };
        if !*may_write && matches!(op, Op::Write { .. } | Op::Truncate { .. }) {
            return;
        }
        self.machine.note(|| format!("{} applies {}", txn.xid(), describe(std::slice::from_ref(&op))));
        // A refused operation is taken back by itself, so that the transaction can go on.
        let applied = txn.savepoint("step").and_then(|()| txn.apply(std::slice::from_ref(&op)));
        if let (
            Ok(()),
            Op::Create { path, .. } | Op::Put { path, .. } | Op::Write { path, .. } | Op::Truncate { path, .. },
        ) = (&applied, op)
        {
            filled
                .extend(self.machine.node(&path.to_string_lossy()).and_then(|file| file.stat()).map(|stat| stat.born));
        }
        self.machine.note(|| format!("  {:?}", applied.as_ref().map_err(ToString::to_string)));
        world.report.operations += u64::from(applied.is_ok());
        *has_stopped = applied.or_else(|_| txn.rollback_to("step")).and_then(|()| txn.release("step")).is_err();
        written.extend(self.machine.take_written());
    }

    fn end(&mut self, index: usize) -> Result<(), String> {
        let Open { mut txn, filled, is_harmless, has_stopped, .. } = self.writers.open.remove(index);
        let how = if has_stopped { 0 } else { self.world.rng.u8(..4) };
        self.machine.note(|| format!("{} ends by {how}; is harmless: {is_harmless}", txn.xid()));
        let ended = match how {
            1 => {
                let gid = txn.xid().to_string();
                self.writers.prepared.insert(gid.clone(), filled);
                return txn.prepare(&gid).map_err(|error| format!("a prepare failed: {error}"));
            }
            2 | 3 if is_harmless => txn.commit(),
            2 => {
                self.outsider
                    .purgeable
                    .extend(["/", ".file"].map(|end| format!("{STORE_DIR}/stash/{}{end}", txn.xid())));
                txn.rollback_to("start").and_then(|()| txn.commit())
            }
            _ => txn.rollback().map(drop),
        };
        ended.map_err(|error| format!("a transaction could not end: {error}"))
    }

    fn work(&mut self) -> Result<(), String> {
        let (pick, left) = (self.world.rng.usize(..16), std::cell::Cell::new(self.world.rng.i32(0..12)));
        self.machine.note(|| format!("a worker takes job {pick} for {} steps", left.get()));
        self.store.work(pick, &|| left.replace(left.get() - 1) > 0);
        let failure = self.store.status().transactions.into_iter().find_map(|txn| txn.error);
        failure.map_or(Ok(()), |error| Err(format!("work failed: {error}")))
    }

    fn drain(&mut self) -> Result<(), String> {
        self.machine.note(|| "drain".into());
        self.machine.within(MAX_DRAIN_CALLS, || self.store.drain()).map_err(|error| format!("drain failed: {error}"))
    }

    fn finish(&mut self) -> Result<(), String> {
        self.writers.open.clear();
        let held = self.store.status().transactions.into_iter().filter(|txn| txn.phase == Phase::Prepared);
        for gid in held.filter_map(|txn| txn.gid) {
            self.store.rollback_prepared(&gid, false).map_err(|error| format!("a rollback failed: {error}"))?;
        }
        self.drain()?;
        let reported = self.store.rescued().map_err(|error| error.to_string())?;
        let machine = self.machine.image().restart(Crash::LOSE_ALL, 0);
        match (self.store.status().transactions.first(), machine.list(&format!("{STORE_DIR}/stash")).first()) {
            (None, None) => self.outsider.check(&machine, &reported, self.depth > 0),
            left => Err(format!("drain has left {left:?}")),
        }
    }
}
