//! The life of one process: it recovers, works, and finishes all that is pending.
//!
//! No crash interrupts a life. The machine takes images of its disks on the way, and each image starts a life of its
//! own, which must find what was promised before the interrupted action or what was promised after it.

use std::cell::RefCell;
use std::time::Duration;

use undo_fs::{Phase, RecoveryMode, Store};

use crate::actions::Open;
use crate::check::{Excused, check_drained, check_reads_as};
use crate::model::Promised;
use crate::seed::World;
use crate::workload::one_of;
use crate::{Crash, Failure, Fault, Machine};

/// The chance of a crash at each step of a life that follows one crash, two, and so on.
pub(crate) const CRASH_AGAIN: [f32; 3] = [0.006, 0.005, 0.004];
/// Many times what any workload of these lives needs. A search that does not end fails here.
pub(crate) const MAX_DRAIN_CALLS: u64 = 200_000;

pub(crate) struct Life<'a> {
    pub(crate) world: &'a mut World,
    pub(crate) machine: Machine,
    pub(crate) store: Store,
    pub(crate) promised: Promised,
    /// What holds instead if the decision that the log failed on did reach the disk.
    pub(crate) in_doubt: Option<Promised>,
    /// What was promised when the present step began, if it has changed that.
    pub(crate) earlier: Option<Promised>,
    pub(crate) open: Vec<Open>,
    /// A worker has paused in the middle of a job, so a drain would wait for ever.
    pub(crate) is_beside_a_worker: bool,
    /// Whether every rollback so far is known to be reverted.
    pub(crate) is_reverted: bool,
    /// How many crashes came before.
    depth: usize,
}

/// Runs a life on `machine`, whose store must hold one of `candidates`.
pub(crate) fn live(world: &mut World, machine: Machine, candidates: &[Promised], depth: usize) -> Result<(), Failure> {
    let first = world.crash_chance(if world.is_long { 0.05 } else { 1.0 });
    machine.capture(depth.checked_sub(1).map_or(first, |again| CRASH_AGAIN.get(again).copied().unwrap_or(0.0)));
    let mode = if world.chance(0.1) { RecoveryMode::Blocking } else { RecoveryMode::Deferred };
    machine.note(|| format!("open, {mode:?}"));
    machine.fail(world.fault());
    let opened = machine.open(&world.options().recovery(mode));
    machine.fail(None);
    world.follow_crashes(&machine, candidates, depth)?;
    let store = match opened {
        Ok(store) if machine.counts().log_faults == 0 => store,
        Err(error) if machine.counts().faults == 0 => return Err(world.failure(&machine, format!("no open: {error}"))),
        _ => return world.crash(&machine.image(), candidates, depth),
    };
    world.report.recoveries += u64::from(depth > 0);
    world.report.nested += u64::from(depth > 1);
    let verdicts: Vec<_> = candidates.iter().map(|candidate| check_store(world.uid, &store, candidate)).collect();
    let mut fitting = candidates.iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_ok());
    let Some(promised) = fitting.next().map(|(promised, _)| promised.clone()) else {
        let causes: Vec<String> = verdicts.into_iter().filter_map(Result::err).collect();
        return Err(world.failure(&machine, format!("after recovery, {}", causes.join("; or else "))));
    };
    // Two can fit if they differ only in holes, or in what the user may not read.
    let in_doubt = fitting.next().map(|(other, _)| other.clone());
    let is_reverted = mode == RecoveryMode::Blocking;
    let (earlier, open, is_beside_a_worker) = Default::default();
    let mut life =
        Life { world, machine, store, promised, in_doubt, earlier, open, is_beside_a_worker, is_reverted, depth };
    let outcome = life.run();
    let counts = life.machine.counts();
    life.world.report.calls += counts.calls;
    life.world.report.faults += counts.faults;
    life.machine.switch_off();
    outcome
}

/// Drains a store for which no more calls are made to fail. A file's sync may still tell of a write that was lost
/// earlier, and then the work must succeed at the next try.
pub(crate) fn drain_past_faults(machine: &Machine, store: &Store) -> Result<(), String> {
    loop {
        let faults = machine.counts().faults;
        match machine.within(MAX_DRAIN_CALLS, || store.drain()) {
            Err(_) if machine.counts().faults > faults => {}
            drained => return drained.map_err(|error| format!("drain failed: {error}")),
        }
    }
}

fn check_store(uid: u32, store: &Store, promised: &Promised) -> Result<(), String> {
    let prepared = store.status().transactions.into_iter().filter(|txn| txn.phase == Phase::Prepared);
    let mut gids: Vec<String> = prepared.filter_map(|txn| txn.gid).collect();
    gids.sort();
    if !gids.iter().eq(promised.prepared.keys()) {
        return Err(format!("{gids:?} are prepared, in place of {:?}", promised.prepared.keys()));
    }
    check_reads_as(uid, store.reader(), &promised.tree.snapshot())
}

impl World {
    pub(crate) fn failure(&self, machine: &Machine, cause: String) -> Failure {
        Failure { seed: self.seed, cause, history: machine.history() }
    }

    pub(crate) fn fault(&mut self) -> Option<Fault> {
        self.chance(self.fault_chance).then(|| {
            let within = one_of(&mut self.rng, &[6, 25, 100]);
            let times = one_of(&mut self.rng, &[1, 1, 2, u64::MAX]);
            Fault { after: self.rng.u64(..within), times, is_full: self.rng.bool() }
        })
    }

    pub(crate) fn pause(&mut self) -> Duration {
        let millis = if self.dawdles { one_of(&mut self.rng, &[1, 1, 300, 700, 60_000]) } else { 1 };
        Duration::from_millis(millis)
    }

    fn follow_crashes(&mut self, machine: &Machine, candidates: &[Promised], depth: usize) -> Result<(), Failure> {
        machine.captured().iter().try_for_each(|image| self.crash(image, candidates, depth))
    }

    fn crash(&mut self, image: &crate::Image, candidates: &[Promised], depth: usize) -> Result<(), Failure> {
        let machine = self.restart(image);
        live(self, machine, candidates, depth + 1)
    }

    /// The machine that some crash leaves of `image`.
    pub(crate) fn restart(&mut self, image: &crate::Image) -> Machine {
        let [log, tree] = [(); 2].map(|()| one_of(&mut self.rng, &[0.0, 0.3, 0.6, 0.9, 1.0]));
        let crash = if self.chance(0.25) { Crash::Kill } else { Crash::PowerCut { log, tree, doubles: self.doubles } };
        let machine = image.restart(crash, self.rng.u64(..));
        machine.wait(self.pause());
        if self.chance(0.03) {
            machine.damage_index();
        }
        machine
    }
}

impl Life<'_> {
    fn run(&mut self) -> Result<(), Failure> {
        let actions = match self.depth {
            0 if self.world.is_long => 200,
            0 => 24,
            _ => one_of(&mut self.world.rng, &[0, 0, 0, 0, 3, 8]),
        };
        if self.depth == 0 {
            self.step(Life::populate)?;
        }
        self.carry_on(actions)?;
        if let Some(fault) = self.world.fault().filter(|_| self.can_go_on()) {
            self.machine.fail(Some(fault));
            self.step(Life::drain)?;
        }
        let is_in_doubt = self.in_doubt.is_some() && self.machine.counts().faults > 0;
        if is_in_doubt || self.machine.counts().log_faults > 0 {
            // A log that has failed takes nothing more, so only a restart helps.
            return self.world.crash(&self.machine.image(), &self.candidates(), self.depth);
        }
        self.finish()
    }

    fn can_go_on(&self) -> bool {
        self.in_doubt.is_none() && self.machine.counts().log_faults == 0
    }

    fn carry_on(&mut self, actions: usize) -> Result<(), Failure> {
        for _ in 0..actions {
            if !self.can_go_on() {
                break;
            } else if !self.world.chance(self.world.work_chance) {
                self.step(Life::act)?;
            } else if self.machine.counts().faults == 0 {
                self.work()?;
            } else if !self.is_beside_a_worker {
                // When failed work is due again depends on the real clock, which no seed can replay.
                self.step(Life::drain)?;
            }
        }
        Ok(())
    }

    /// A slice of background work. It may be cut short, or pause with its changes unsynced while others go on.
    fn work(&mut self) -> Result<(), Failure> {
        let (pick, steps, pauses) = (self.world.rng.usize(..16), self.world.rng.i32(0..12), self.world.rng.bool());
        self.machine.note(|| format!("a worker takes job {pick} for {steps} steps; pauses: {pauses}"));
        let (store, was_beside_one) = (self.store.clone(), std::mem::replace(&mut self.is_beside_a_worker, true));
        let reverts = store.status().transactions.iter().any(|txn| txn.phase == Phase::Aborted);
        let state = RefCell::new((&mut *self, steps, Ok(())));
        store.work(pick, &|| {
            let (life, left, outcome) = &mut *state.borrow_mut();
            *left -= 1;
            // A revert holds the latch as it asks, but never just after it was told to stop.
            if pauses && *left == -1 - i32::from(reverts) {
                *outcome = life.carry_on(6);
                life.machine.note(|| "the worker goes on".into());
            }
            *left >= 0 || pauses && (*left < -1 || !reverts)
        });
        state.into_inner().2?;
        self.is_beside_a_worker = was_beside_one;
        self.step(|life| match store.status().transactions.into_iter().find_map(|txn| txn.error) {
            Some(error) if life.machine.counts().faults == 0 => Err(format!("work failed: {error}")),
            _ => Ok(()),
        })
    }

    pub(crate) fn promise(&mut self, next: Promised) {
        self.earlier = Some(std::mem::replace(&mut self.promised, next));
    }

    fn candidates(&self) -> Vec<Promised> {
        [&self.promised].into_iter().chain(&self.in_doubt).cloned().collect()
    }

    /// Runs `action`, and then the lives that start from crashes within it.
    fn step(&mut self, action: impl FnOnce(&mut Self) -> Result<(), String>) -> Result<(), Failure> {
        action(self).map_err(|cause| self.world.failure(&self.machine, cause))?;
        let mut candidates = self.candidates();
        let after = candidates.len();
        candidates.extend(self.earlier.take());
        self.world.follow_crashes(&self.machine, &candidates, self.depth)?;
        // Once an action has returned, what came before it is no longer good enough.
        if self.world.chance(if self.depth == 0 { self.world.crash_chance(0.5) } else { 0.02 }) {
            self.world.crash(&self.machine.image(), &candidates[..after], self.depth)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Failure> {
        while !self.open.is_empty() {
            self.step(|life| life.roll_back(0))?;
        }
        if self.in_doubt.is_some() {
            // Two candidates cannot both follow the decisions below, so this life ends without further crashes.
            self.machine.capture(0.0);
            let gids: Vec<String> = self.promised.prepared.keys().cloned().collect();
            let undone = gids.iter().try_for_each(|gid| self.store.rollback_prepared(gid, false).map(drop));
            undone.map_err(|error| self.world.failure(&self.machine, format!("rollback failed: {error}")))?;
        } else {
            while !self.promised.prepared.is_empty() {
                self.step(Life::decide)?;
            }
        }
        drain_past_faults(&self.machine, &self.store).map_err(|cause| self.world.failure(&self.machine, cause))?;
        let trees: Vec<_> = self.candidates().iter().map(|promised| promised.tree.snapshot()).collect();
        // Undo that was cut short has left new mtimes, which a seal does not excuse.
        let may_copy =
            self.world.dawdles || self.world.has_prepared && (self.depth > 0 || self.machine.counts().faults > 0);
        let may_have_suspects = self.world.log_ahead_after.is_some() && self.machine.has_lost_power();
        let excused = if may_have_suspects { Excused::Suspects } else { Excused::copies_if(may_copy) };
        let wanted = trees.iter().find(|tree| check_drained(&self.machine, tree, excused).is_ok());
        let (machine, wanted) = match wanted {
            Some(wanted) => (self.machine.image().restart(Crash::LOSE_ALL, 0), wanted),
            None => (self.machine.clone(), &trees[0]),
        };
        check_drained(&machine, wanted, excused)
            .map_err(|cause| self.world.failure(&machine, format!("after drain, {cause}")))?;
        if let Some(left) = self.store.status().transactions.first() {
            return Err(self.world.failure(&self.machine, format!("drain has left {left:?}")));
        }
        self.world.follow_crashes(&self.machine, &self.candidates(), self.depth)
    }
}
