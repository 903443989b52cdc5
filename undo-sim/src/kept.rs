//! Walks through history: labelled transactions, undo, redo and expiry, with a crash possible at each step.
//!
//! The model is a [`Timeline`]: the tree, the entries, and the trees that undo and redo must give. After a crash the
//! store must match the timeline from before the interrupted action or the one from after it, in its tree and its
//! entries together. The walk then goes on from there, which shows that those entries work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use undo_fs::external::{External, Request as Change};
use undo_fs::{Phase, Store, Transaction};
use undo_history::{History, Kind, Request, Retention, Target};
use undo_home::STORE_DIR;

use crate::check::check_same;
use crate::life::drain_past_faults;
use crate::object::{Object, Snapshot};
use crate::seed::World;
use crate::workload::{Mix, one_of};
use crate::{Failure, Machine};

/// The chance of a crash at each step of a walk that follows no crash, one, and two.
const CRASH: [f32; 3] = [0.12, 0.004, 0.002];

type Outcome = Result<(), String>;

#[derive(Clone, Debug, Default)]
struct Timeline {
    tree: Snapshot,
    /// Oldest first.
    entries: Vec<(u64, Kind)>,
    /// What each undo would take back, and the tree that it would give. The next is last.
    past: Vec<(u64, Snapshot)>,
    future: Vec<Redo>,
}

#[derive(Clone, Debug)]
struct Redo {
    /// The entry that it takes back.
    entry: u64,
    /// Unknown for work that a crash cut short.
    tree: Option<Snapshot>,
    /// What it puts back in the past. Empty for a rollback, whose redo is new work.
    undone: Vec<(u64, Snapshot)>,
}

/// What a crash may leave.
#[derive(Clone, Debug)]
enum Allowed {
    Exactly(Timeline),
    /// This, and perhaps the entry of work that was under way.
    Interrupted(Timeline),
    /// This, less any of so many of its oldest entries.
    Expiring(Timeline, usize),
}

struct Walk<'a> {
    world: &'a mut World,
    machine: Machine,
    store: Store,
    history: History,
    now: Timeline,
    /// What a crash within the present action may leave, besides `now`.
    earlier: Vec<Allowed>,
    depth: usize,
}

/// The tree without what history does not promise. Hard links share a number, and no other inode number counts.
fn essence(machine: &Machine) -> Snapshot {
    let (mut tree, mut numbers) = (machine.snapshot(), BTreeMap::new());
    for object in tree.0.values_mut() {
        let next = numbers.len() as u64;
        let mtime = if object.is_dir() { Default::default() } else { object.mtime };
        *object = Arc::new(Object { ino: *numbers.entry(object.ino).or_insert(next), mtime, ..(**object).clone() });
    }
    tree
}

impl Timeline {
    fn with_rollback(mut self, entry: u64, tree: Option<Snapshot>) -> Timeline {
        self.entries.push((entry, Kind::RolledBack));
        Timeline { future: vec![Redo { entry, tree, undone: Vec::new() }], ..self }
    }

    /// Keeps only `entries`. An undo needs every later entry, and a redo the entries that it puts back in effect.
    fn expire_to(mut self, entries: &[(u64, Kind)]) -> Timeline {
        let lost = self.entries.iter().filter(|entry| !entries.contains(entry)).map(|entry| entry.0).max().unwrap_or(0);
        self.past.retain(|(entry, _)| *entry > lost);
        if self.future.iter().any(|redo| redo.undone.first().map_or(redo.entry, |oldest| oldest.0) <= lost) {
            // The newest entry in effect may be one of these, so neither way can be followed.
            (self.past, self.future) = Default::default();
        }
        Timeline { entries: entries.into(), ..self }
    }
}

impl Allowed {
    fn fit(&self, tree: &Snapshot, entries: &[(u64, Kind)]) -> Result<Timeline, String> {
        let (Allowed::Exactly(timeline) | Allowed::Interrupted(timeline) | Allowed::Expiring(timeline, _)) = self;
        check_same(tree, &timeline.tree)?;
        let (timeline, wanted) = (timeline.clone(), &timeline.entries);
        match (self, entries.split_last()) {
            _ if entries == wanted => Ok(timeline),
            (Allowed::Interrupted(_), Some((&(id, Kind::RolledBack), rest))) if rest == wanted => {
                Ok(timeline.with_rollback(id, None))
            }
            (Allowed::Expiring(_, count), _)
                if entries.ends_with(&wanted[*count..]) && entries.iter().all(|entry| wanted.contains(entry)) =>
            {
                Ok(timeline.expire_to(entries))
            }
            _ => Err(format!("the entries are {entries:?}, and should be {wanted:?}")),
        }
    }
}

pub(crate) fn run(world: &mut World, machine: Machine) -> Result<(), Failure> {
    let start = Timeline { tree: essence(&machine), ..Timeline::default() };
    live(world, machine, &[Allowed::Exactly(start)], 0)
}

fn live(world: &mut World, machine: Machine, allowed: &[Allowed], depth: usize) -> Result<(), Failure> {
    machine.capture(world.crash_chance(CRASH.get(depth).copied().unwrap_or(0.0)));
    let store = machine.open(&world.options());
    let store = store.map_err(|error| world.failure(&machine, format!("no open: {error}")))?;
    let (history, (now, earlier)) = (History::new(&store), Default::default());
    let mut walk = Walk { world, machine, store, history, now, earlier, depth };
    walk.step(|walk| walk.recover(allowed))?;
    for _ in 0..if depth == 0 { 14 } else { one_of(&mut walk.world.rng, &[0, 1, 1, 2, 4]) } {
        walk.step(Walk::act)?;
    }
    walk.world.report.calls += walk.machine.counts().calls;
    walk.machine.switch_off();
    Ok(())
}

/// For the newest entry, with every old mtime.
fn exact() -> Request {
    let mut request = Request::default();
    request.keep_mtimes = true;
    request
}

fn failed(what: &'static str) -> impl Fn(undo_history::Error) -> String {
    move |error| format!("{what} failed: {error}")
}

impl Walk<'_> {
    /// Runs `action`, and then the walks that start from crashes within it.
    fn step(&mut self, action: impl FnOnce(&mut Self) -> Outcome) -> Result<(), Failure> {
        action(self).map_err(|cause| self.world.failure(&self.machine, cause))?;
        let mut allowed = vec![Allowed::Exactly(self.now.clone())];
        allowed.append(&mut self.earlier);
        for image in self.machine.captured() {
            let machine = self.world.restart(&image);
            live(self.world, machine, &allowed, self.depth + 1)?;
        }
        // Once an action is over, what came before it is no longer good enough.
        if self.depth == 0 {
            let machine = self.world.restart(&self.machine.image());
            live(self.world, machine, &allowed[..1], 1)?;
        }
        Ok(())
    }

    /// Finishes all that is pending, and returns the entries.
    fn entries(&self) -> Result<Vec<(u64, Kind)>, String> {
        drain_past_faults(&self.machine, &self.store)?;
        if let Some(left) = self.machine.list(&format!("{STORE_DIR}/stash")).pop() {
            return Err(format!("the stash still has {left}"));
        }
        let entries = self.history.entries(&[]).map_err(failed("listing"))?;
        let archive =
            ["history", "history.root"].map(|name| self.machine.list(&format!("{STORE_DIR}/{name}"))).concat();
        if let Some(left) = archive.iter().find(|name| name.ends_with(".deleted") || name.starts_with("waiting")) {
            return Err(format!("history still has {left}"));
        }
        match entries.iter().find(|entry| entry.is_damaged) {
            Some(entry) => Err(format!("entry {} is damaged", entry.id)),
            None => Ok(entries.iter().rev().map(|entry| (entry.id, entry.kind)).collect()),
        }
    }

    fn recover(&mut self, allowed: &[Allowed]) -> Outcome {
        if self.store.status().transactions.iter().any(|txn| txn.phase == Phase::Prepared) {
            self.store.rollback_prepared("held", false).map_err(|error| format!("rollback failed: {error}"))?;
        }
        let (entries, tree) = (self.entries()?, essence(&self.machine));
        // The crash may have come while the limit was lowered.
        if self.history.retention().map_err(failed("retention"))? != Retention::default() {
            self.history.set_retention(Retention::default()).map_err(failed("retention"))?;
        }
        let (fitting, causes): (Vec<_>, Vec<_>) =
            allowed.iter().map(|it| it.fit(&tree, &entries)).partition(Result::is_ok);
        let causes = || causes.into_iter().filter_map(Result::err).collect::<Vec<_>>().join("; or else ");
        self.now = fitting.into_iter().flatten().last().ok_or_else(|| format!("after recovery, {}", causes()))?;
        self.earlier = allowed.into();
        let report = &mut self.world.report;
        report.recoveries += u64::from(self.depth > 0);
        report.with_history += u64::from(self.depth > 0);
        report.nested += u64::from(self.depth > 1);
        Ok(())
    }

    fn act(&mut self) -> Outcome {
        self.machine.wait(self.world.pause().max(Duration::from_millis(1)));
        // After a crash, the entries that it left are tried first.
        match self.world.rng.u8(..if self.depth == 0 { 16 } else { 9 }) {
            0..4 if !self.now.future.is_empty() => self.redo(),
            0..7 if !self.now.past.is_empty() => self.undo(),
            7 if self.now.entries.len() > 2 => self.expire(),
            _ => self.transact(),
        }
    }

    /// Checks that the action has left `tree`, and one new entry of `kind` or none. Returns the entry.
    fn expect(&mut self, tree: &Snapshot, kind: Kind) -> Result<Option<u64>, String> {
        let entries = self.entries()?;
        check_same(&essence(&self.machine), tree)?;
        match entries.split_last() {
            _ if entries == self.now.entries => Ok(None),
            Some((&(id, found), rest)) if found == kind && rest == self.now.entries => Ok(Some(id)),
            _ => Err(format!("the entries are {entries:?}, after {kind:?} on {:?}", self.now.entries)),
        }
    }

    fn work(&mut self, txn: &mut Transaction) -> undo_fs::Result<()> {
        let building = (self.now.tree.0.len() < 3).then(Mix::building);
        let is_command = self.world.rng.bool();
        for _ in 0..self.world.rng.usize(1..10) {
            let world = &mut *self.world;
            let op = building.as_ref().unwrap_or(&world.mix).guess(&mut world.rng, self.machine.snapshot(), world.uid);
            self.machine.note(|| crate::actions::describe(std::slice::from_ref(&op)));
            if is_command {
                // What is refused changes nothing.
                drop(txn.request(&Change::Apply(op)));
            } else {
                txn.savepoint("before")?;
                txn.apply(&[op]).or_else(|_| txn.rollback_to("before"))?;
            }
            world.report.operations += 1;
        }
        Ok(())
    }

    fn transact(&mut self) -> Outcome {
        let (is_held, commits) = (self.world.chance(0.2), self.world.chance(0.65));
        self.machine.note(|| format!("a labelled transaction; held: {is_held}, commits: {commits}"));
        let mut txn = self.history.begin("work").map_err(failed("begin"))?;
        self.work(&mut txn).map_err(|error| format!("a savepoint failed: {error}"))?;
        let (before, after) = (self.now.tree.clone(), essence(&self.machine));
        let decided = match (is_held, commits) {
            (true, true) => txn.prepare("held").and_then(|()| self.store.commit_prepared("held")),
            (true, false) => txn.prepare("held").and_then(|()| self.store.rollback_prepared("held", false).map(drop)),
            (false, true) => txn.commit(),
            (false, false) => txn.rollback().map(drop),
        };
        decided.map_err(|error| format!("the decision failed: {error}"))?;
        self.world.report.commits += u64::from(commits);
        let entry =
            if commits { self.expect(&after, Kind::Committed) } else { self.expect(&before, Kind::RolledBack) }?;
        self.earlier.push(Allowed::Interrupted(self.now.clone()));
        match entry {
            None if before == after => {}
            None => return Err("a transaction has left no entry".into()),
            Some(id) if commits => {
                self.now.entries.push((id, Kind::Committed));
                self.now.past.push((id, before));
                (self.now.tree, self.now.future) = (after, Vec::new());
            }
            Some(id) => self.now = self.now.clone().with_rollback(id, Some(after)),
        }
        Ok(())
    }

    fn undo(&mut self) -> Outcome {
        let (past, mut request) = (&self.now.past, exact());
        let first = if self.world.chance(0.25) { self.world.rng.usize(..past.len()) } else { past.len() - 1 };
        let undone = past[first..].to_vec();
        request.target = if undone.len() > 1 { Target::Since(undone[0].0) } else { Target::Newest };
        self.machine.note(|| format!("undo {:?}", request.target));
        self.history.undo(&request).map_err(failed("undo"))?;
        let (tree, earlier) = (undone[0].1.clone(), self.now.clone());
        match self.expect(&tree, Kind::Undo)? {
            Some(entry) => {
                self.now.entries.push((entry, Kind::Undo));
                self.now.past.truncate(first);
                self.now.future.push(Redo { entry, tree: Some(std::mem::replace(&mut self.now.tree, tree)), undone });
            }
            // The entries came to nothing together, so they are still in effect.
            None if tree == self.now.tree => {}
            None => return Err("an undo has left no entry".into()),
        }
        self.earlier.push(Allowed::Exactly(earlier));
        Ok(())
    }

    fn redo(&mut self) -> Outcome {
        let earlier = self.now.clone();
        let Some(Redo { tree, undone, .. }) = self.now.future.pop() else { return Ok(()) };
        self.machine.note(|| "redo".into());
        self.history.redo(&exact()).map_err(failed("redo"))?;
        let tree = tree.unwrap_or_else(|| essence(&self.machine));
        match self.expect(&tree, Kind::Redo)? {
            Some(entry) => {
                let before = std::mem::replace(&mut self.now.tree, tree);
                self.now.entries.push((entry, Kind::Redo));
                self.now.past.extend(if undone.is_empty() { vec![(entry, before)] } else { undone });
            }
            None if tree == self.now.tree => self.now.future.clear(),
            None => return Err("a redo has left no entry".into()),
        }
        self.earlier.push(Allowed::Exactly(earlier));
        Ok(())
    }

    fn expire(&mut self) -> Outcome {
        let count = self.world.rng.usize(1..=self.now.entries.len());
        let (gone, kept) = self.now.entries.split_at(count);
        self.machine.note(|| format!("{gone:?} are deleted"));
        // No limit on their number takes the newest entry.
        if kept.is_empty() || self.world.rng.bool() {
            self.history.forget(&gone.iter().map(|entry| entry.0).collect::<Vec<_>>()).map_err(failed("forget"))?;
        } else {
            let mut retention = self.history.retention().map_err(failed("retention"))?;
            retention.entries = kept.len() as u64;
            self.history.set_retention(retention).map_err(failed("expiry"))?;
            self.history.set_retention(Retention::default()).map_err(failed("retention"))?;
        }
        let later = self.now.clone().expire_to(kept);
        self.earlier.push(Allowed::Expiring(std::mem::replace(&mut self.now, later), count));
        Allowed::Exactly(self.now.clone()).fit(&essence(&self.machine), &self.entries()?).map(drop)
    }
}
