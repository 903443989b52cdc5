//! A command's writes to a large file that is saved by ranges, by its length, or whole.
//!
//! The simulator plays the supervisor and the command: it asks the store for a range, and then changes that directly.
//! Long runs go to the transaction's copy. At every moment, and after any crash, the store must give the old file.

use std::ops::Range;
use std::time::Duration;

use undo_disk::Disk;
use undo_fs::archive::Keep;
use undo_fs::external::{Extent, External, Request, Subject};
use undo_fs::{Op, Options, Store, Transaction};

use crate::check::{Excused, check_drained, check_tree};
use crate::life::drain_past_faults;
use crate::seed::World;
use crate::workload::one_of;
use crate::{Crash, Failure, Machine, Snapshot, check_reads};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const FILE: &str = "db";
const JOURNAL: &str = "db-journal";
/// The chance of a crash before each call that writes or syncs.
const CRASH: f32 = 0.03;

pub(crate) fn run(world: &mut World, machine: Machine) -> Result<(), Failure> {
    let mut config = world.config.clone();
    // These workloads log whole blocks by the hundred.
    (config.segment_size, config.checkpoint_bytes) = (256 << 10, config.checkpoint_bytes.max(100_000));
    config.revert_slice = config.revert_slice.max(32);
    let mut scene = Scene { options: Options::default().config(config), world, machine, is_late: false };
    let played = scene.play();
    played.map_err(|cause| scene.world.failure(&scene.machine, cause.to_string()))
}

struct Scene<'a> {
    world: &'a mut World,
    machine: Machine,
    options: Options,
    /// Whether a transaction has been prepared, so that an undo which is cut short may rescue a copy.
    is_late: bool,
}

impl Scene<'_> {
    fn play(&mut self) -> Outcome {
        let mut store = self.machine.open(&self.options)?;
        let (mut txn, size) = (store.begin(), one_of(&mut self.world.rng, &[3 << 19, 3 << 19, 9 << 19]));
        txn.create(FILE, self.bytes(size / 2))?;
        txn.write_at(FILE, self.bytes(size / 2 - 99), size / 2 + 70_000)?;
        txn.commit().and_then(|()| store.drain())?;
        for _ in 0..5 {
            let (mut old, faults) = (self.machine.snapshot(), self.machine.counts().faults);
            self.machine.capture(CRASH);
            let played = self.transact(&store, &old);
            self.machine.fail(None);
            self.machine.capture(0.0);
            let has_faulted = self.machine.counts().faults > faults;
            if !has_faulted || played.is_ok() {
                played?;
                drain_past_faults(&self.machine, &store)?;
                // A drain succeeds though the checkpoint after it fails, and that may have closed the log.
                if !has_faulted || store.checkpoint().is_ok() {
                    continue;
                }
                old = self.machine.snapshot();
            }
            self.world.report.faults += 1;
            let restarted = self.machine.image().restart(Crash::LOSE_HALF, self.world.rng.u64(..));
            std::mem::replace(&mut self.machine, restarted).switch_off();
            store = self.machine.open(&self.options)?;
            check_reads(store.reader(), &old)?;
            store.drain()?;
            check_drained(&self.machine, &old, Excused::copies_if(self.is_late))?;
        }
        self.leave_in_use(&store)?;
        self.world.report.calls += self.machine.counts().calls;
        Ok(())
    }

    fn bytes(&mut self, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.world.rng.fill(&mut bytes);
        bytes
    }

    /// It may reach past the file's end.
    fn range(&mut self) -> Outcome<Range<u64>> {
        let (size, rng) = (self.machine.node(FILE)?.stat()?.size, &mut self.world.rng);
        let (start, most) = (rng.u64(..size + 9000), one_of(rng, &[100, 9000, 70_000, 1_200_000, 1_200_000]));
        Ok(start..start + rng.u64(most / 2..most))
    }

    fn begin(&mut self, store: &Store) -> Transaction {
        let mut txn = store.begin();
        txn.set_instant_abort_threshold(0);
        if self.world.rng.bool() {
            txn.keep(Keep::Always, Vec::new());
        }
        txn
    }

    /// One change by the command, or now and then by the transaction itself.
    fn change(&mut self, txn: &mut Transaction) -> Outcome {
        self.machine.wait(Duration::from_millis(1));
        let (file, range, kind) = (self.machine.node(FILE)?, self.range()?, self.world.rng.u8(..12));
        let (size, data) = (file.stat()?.size, self.bytes(range.end - range.start));
        self.machine.note(|| format!("{} makes change {kind} to {range:?} of {size} bytes", txn.xid()));
        self.world.report.operations += 1;
        let machine = &self.machine;
        // The command's own calls do not fail.
        let mut with_leave = |extent, change: &dyn Fn() -> std::io::Result<()>| -> Outcome {
            txn.request(&Request::Expose(Subject::Path(FILE.into()), extent))?;
            machine.fail(None);
            Ok(change()?)
        };
        let length = range.start.max(size / 2);
        match kind {
            0 => with_leave(Extent::Content, &|| file.write_at(&data, range.start)),
            1 => with_leave(Extent::Bytes(size..u64::MAX), &|| file.write_at(&data, size)),
            2 => with_leave(Extent::Bytes(length.min(size)..u64::MAX), &|| file.set_len(length)),
            3 => with_leave(Extent::Bytes(range.clone()), &|| file.punch_hole(range.clone())),
            4 => Ok(txn.write_at(FILE, &data[..data.len().min(9000)], range.start)?),
            5 => Ok(txn.truncate(FILE, size.saturating_sub(20_000))?),
            _ => with_leave(Extent::Bytes(range.clone()), &|| file.write_at(&data, range.start)),
        }
    }

    fn transact(&mut self, store: &Store, old: &Snapshot) -> Outcome {
        let (mut txn, mut savepoint) = (self.begin(store), None);
        for _ in 0..self.world.rng.u8(1..7) {
            if self.world.chance(0.05) {
                txn.savepoint("here")?;
                savepoint = Some(self.machine.snapshot());
            }
            self.machine.fail(self.world.fault());
            self.change(&mut txn)?;
            self.machine.fail(None);
            check_reads(store.reader(), old)?;
        }
        if let Some(then) = savepoint {
            txn.rollback_to("here")?;
            check_tree(&self.machine, &then)?;
        }
        let new = self.machine.snapshot();
        check_reads(txn.reader(), &new)?;
        self.crashes_give(&[old])?;
        match self.world.rng.u8(..4) {
            0 => {
                txn.commit()?;
                self.world.report.commits += 1;
                self.crashes_give(&[old, &new])?;
                drain_past_faults(&self.machine, store)?;
                return self.crashes_give(&[&new]);
            }
            1 => {
                self.is_late = true;
                txn.prepare("held")?;
                check_reads(store.prepared_reader("held"), &new)?;
                store.rollback_prepared("held", false)?;
            }
            _ => drop(txn.rollback()?),
        }
        check_reads(store.reader(), old)?;
        if self.world.rng.bool() {
            // It has just the ranges restored that it needs.
            let (mut next, range) = (self.begin(store), self.range()?);
            next.write_at(FILE, self.bytes(5000), range.start)?;
            check_reads(store.reader(), old)?;
        }
        self.machine.fail(self.world.fault());
        store.drain()?;
        self.machine.fail(None);
        check_drained(&self.machine, old, Excused::copies_if(self.is_late))?;
        self.crashes_give(&[old])
    }

    /// What the crashes so far leave, and one more now.
    fn restarts(&mut self) -> Vec<Machine> {
        let images: Vec<_> = self.machine.captured().into_iter().chain([self.machine.image()]).collect();
        self.world.report.recoveries += images.len() as u64;
        let restart =
            |image: &crate::Image| image.restart(one_of(&mut self.world.rng, &Crash::ALL), self.world.rng.u64(..));
        images.iter().map(restart).collect()
    }

    /// The last crash must give the last of `wanted`, and any other one of them.
    fn crashes_give(&mut self, wanted: &[&Snapshot]) -> Outcome {
        let restarts = self.restarts();
        for (index, machine) in restarts.iter().enumerate() {
            let recover = || -> Outcome {
                let store = machine.open(&self.options)?;
                if store.status().transactions.iter().any(|txn| txn.phase == undo_fs::Phase::Prepared) {
                    store.rollback_prepared("held", false)?;
                }
                let may_be_first = index + 1 < restarts.len() && check_reads(store.reader(), wanted[0]).is_ok();
                let wanted = wanted[if may_be_first { 0 } else { wanted.len() - 1 }];
                check_reads(store.reader(), wanted)?;
                drain_past_faults(machine, &store)?;
                Ok(check_drained(machine, wanted, Excused::copies_if(self.is_late))?)
            };
            if let Err(cause) = recover() {
                self.machine = machine.clone();
                return Err(format!("after a crash, {cause}").into());
            }
        }
        Ok(())
    }

    /// Another program has the file open at the rollback. A crash ends that program, and must not part the file from
    /// its journal, or leave it half restored.
    fn leave_in_use(&mut self, store: &Store) -> Outcome {
        let (mut txn, old) = (self.begin(store), store.read(FILE)?);
        txn.request(&Request::Expose(Subject::Path(FILE.into()), Extent::Bytes(0..700_000)))?;
        self.machine.node(FILE)?.write_at(&self.bytes(700_000), 0)?;
        txn.request(&Request::Apply(Op::Create { path: JOURNAL.into(), data: vec![1], mode: None }))?;
        self.change(&mut txn)?;
        // Some filesystems tell of an earlier fault only now.
        let _told = self.machine.sync_everything();
        let new = self.machine.snapshot();
        let outcomes = [(txn.read(FILE)?, true), (old, false)];
        self.machine.hold_open(FILE);
        self.machine.capture(0.1);
        txn.rollback_and_wait()?;
        check_tree(&self.machine, &new)?;
        for machine in self.restarts() {
            let store = machine.open(&self.options)?;
            drain_past_faults(&machine, &store)?;
            let is_named = store.rescued()?.iter().any(|path| path.to_string_lossy().contains("in-use"));
            let found = (store.read(FILE)?, store.read(JOURNAL).is_ok());
            if !outcomes.contains(&found) || found.1 && !is_named {
                self.machine = machine;
                return Err("a file in use is neither left and named, nor restored".into());
            }
        }
        Ok(())
    }
}
