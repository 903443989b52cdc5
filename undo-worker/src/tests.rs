//! The pool and its schedule, on a resource that counts what it is asked to do.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use undo_txn::backlog::Task;
use undo_txn::{Config, Engine, Error, Phase, ResourceManager, Undo, View, Xid};

use crate::schedule::{Agenda, Job};
use crate::{Pool, purge_while, step};

const SLICE: usize = 128;
/// Only a test that has hung reaches this.
const HUNG: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Fails,
    Panics,
    InUse,
}

#[derive(Debug, Default)]
struct Counts {
    /// The transaction of each restore, in order.
    restored: Vec<Xid>,
    purged: Vec<Xid>,
    syncs: usize,
    /// What goes wrong for a transaction, and how many more times.
    faults: BTreeMap<Xid, (Fault, usize)>,
    /// Makes each purge go on until it is told to stop.
    endless_purges: bool,
}

impl Counts {
    fn take_fault(&mut self, xid: Xid, is_wanted: fn(Fault) -> bool) -> Option<Fault> {
        let (fault, left) = self.faults.get_mut(&xid).filter(|(fault, left)| *left > 0 && is_wanted(*fault))?;
        *left -= 1;
        Some(*fault)
    }
}

#[derive(Debug, Default)]
struct Counter {
    counts: Mutex<Counts>,
    purge_began: Condvar,
}

impl ResourceManager for Counter {
    type Error = Error;
    type Dirty = bool;

    fn restore(&self, _: &View<Self>, undo: &Undo, dirty: &mut bool) -> Result<(), Error> {
        let fault = self.counts.lock().unwrap().take_fault(undo.xid, |fault| !matches!(fault, Fault::InUse));
        match fault {
            Some(Fault::Panics) => panic!("as the test asked"),
            Some(_) => return Err(std::io::Error::other("as the test asked").into()),
            None => self.counts.lock().unwrap().restored.push(undo.xid),
        }
        *dirty = true;
        Ok(())
    }

    fn sync(&self, dirty: bool) -> Result<(), Error> {
        self.counts.lock().unwrap().syncs += usize::from(dirty);
        Ok(())
    }

    fn purge(&self, view: &View<Self>, _: &mut bool, go_on: &dyn Fn() -> bool) -> Result<bool, Error> {
        self.counts.lock().unwrap().purged.push(view.xid());
        self.purge_began.notify_all();
        let is_endless = self.counts.lock().unwrap().endless_purges;
        while is_endless && go_on() {
            std::thread::yield_now();
        }
        Ok(!is_endless)
    }

    fn is_in_use(&self, xid: Xid) -> Result<bool, Error> {
        Ok(self.counts.lock().unwrap().take_fault(xid, |fault| matches!(fault, Fault::InUse)).is_some())
    }
}

struct Fixture {
    engine: Engine<Counter>,
    _dir: TempDir,
}

impl Fixture {
    fn new() -> Fixture {
        let (dir, mut config) = (tempfile::tempdir().unwrap(), Config::default());
        (config.revert_slice, config.instant_abort_threshold) = (SLICE, 0);
        let mode = undo_recovery::Mode::Deferred;
        Fixture { engine: undo_recovery::open_with(&dir, Counter::default(), config, mode).unwrap(), _dir: dir }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.engine.resource().counts.lock().unwrap()
    }

    /// Rolls back a transaction of `records` keys.
    fn aborted(&self, records: usize) -> Xid {
        let mut txn = self.engine.begin();
        let xid = txn.xid();
        txn.plan(|plan| (0..records).try_for_each(|n| plan.save(format!("{xid}/{n}").as_bytes(), || Ok(Vec::new()))))
            .unwrap();
        assert!(txn.rollback().unwrap().deferred);
        xid
    }

    /// Commits a transaction that needs a purge, after that of `after` if there is one.
    fn committed(&self, after: Option<Xid>) -> Xid {
        let mut txn = self.engine.begin();
        let xid = txn.xid();
        txn.plan(|plan| {
            plan.needs_clean_up();
            after.map_or(Ok(()), |other| plan.defer_purge_until(other))?;
            plan.lock(xid.to_string().as_bytes())
        })
        .unwrap();
        txn.commit().unwrap();
        xid
    }

    /// Waits until the backlog is empty, and does none of its work.
    fn await_workers(&self) {
        let (backlog, deadline) = (self.engine.backlog(), Instant::now() + HUNG);
        loop {
            let seen = backlog.epoch();
            if backlog.is_empty() {
                return;
            }
            assert!(Instant::now() < deadline, "{:?}", self.engine.status());
            backlog.wait(seen, Some(deadline));
        }
    }
}

#[test]
fn workers_restore_each_key_once_and_purge_each_transaction_once() {
    let fixture = Fixture::new();
    let _pool = Pool::start(&fixture.engine, 4).unwrap();
    let sizes: BTreeMap<Xid, usize> =
        (0..30).map(|n| 1 + n % 3 * 200).map(|size| (fixture.aborted(size), size)).collect();
    let committed: Vec<Xid> = (0..5).map(|_| fixture.committed(None)).collect();
    fixture.await_workers();
    let (mut counts, mut restored) = (fixture.counts(), BTreeMap::new());
    counts.restored.iter().for_each(|&xid| *restored.entry(xid).or_default() += 1);
    counts.purged.sort();
    assert_eq!((restored, &counts.purged), (sizes, &committed));
}

#[test]
fn small_transactions_share_a_sync() {
    let fixture = Fixture::new();
    (0..130).for_each(|_| _ = fixture.aborted(1));
    let _pool = Pool::start(&fixture.engine, 1).unwrap();
    fixture.await_workers();
    let counts = fixture.counts();
    assert_eq!((counts.restored.len(), counts.syncs), (130, 3));
}

#[test]
fn large_reverts_take_turns_and_do_not_hold_up_a_small_one() {
    let fixture = Fixture::new();
    let [first, second, small] = [3 * SLICE, 2 * SLICE, 1].map(|records| fixture.aborted(records));
    let _pool = Pool::start(&fixture.engine, 1).unwrap();
    fixture.await_workers();
    let mut turns = fixture.counts().restored.clone();
    turns.dedup();
    assert_eq!(turns, [small, first, second, first, second, first]);
}

#[test]
fn a_worker_outlasts_errors_panics_and_keys_in_use() {
    let fixture = Fixture::new();
    let xids = [Fault::Fails, Fault::Panics, Fault::InUse].map(|fault| {
        let xid = fixture.aborted(10);
        fixture.counts().faults.insert(xid, (fault, 2));
        xid
    });
    let _pool = Pool::start(&fixture.engine, 1).unwrap();
    fixture.await_workers();
    let counts = fixture.counts();
    assert_eq!(xids.map(|xid| counts.faults[&xid].1), [0; 3]);
    assert_eq!(xids.map(|xid| counts.restored.iter().filter(|&&other| other == xid).count()), [10; 3]);
}

#[test]
fn a_failed_revert_is_due_again_after_its_pause_and_by_itself() {
    let fixture = Fixture::new();
    let failing = fixture.aborted(1);
    fixture.counts().faults.insert(failing, (Fault::Fails, 1));
    assert!(step(&fixture.engine, 0, &|| true));
    let healthy = fixture.aborted(1);
    let failures = fixture.engine.backlog().pending(Task::Revert).next().unwrap().failures.unwrap();
    let (revert, retry_at) = (|xid| Job::Slice(Task::Revert, vec![xid]), failures.last_at + Duration::from_millis(100));

    let early = Agenda::of(&fixture.engine, 8, failures.last_at);
    assert_eq!((early.jobs, early.next_due_at), (vec![revert(healthy)], Some(retry_at)));
    assert_eq!(Agenda::of(&fixture.engine, 8, retry_at).jobs, [revert(healthy), revert(failing)]);
}

#[test]
fn a_leased_transaction_is_not_scheduled_until_the_lease_is_dropped() {
    let fixture = Fixture::new();
    let xid = fixture.aborted(1);
    assert!(fixture.engine.backlog().lease(Task::Purge, &[xid]).xids().is_empty());
    let lease = fixture.engine.backlog().lease(Task::Revert, &[xid, xid]);
    assert_eq!(lease.xids(), [xid]);
    assert!(!step(&fixture.engine, 0, &|| true));
    let _pool = Pool::start(&fixture.engine, 1).unwrap();
    drop(lease);
    fixture.await_workers();
    assert_eq!(fixture.counts().restored, [xid]);
}

#[test]
fn dropping_the_pool_stops_a_job_and_leaves_it_pending() {
    let fixture = Fixture::new();
    fixture.counts().endless_purges = true;
    let (xid, pool) = (fixture.committed(None), Pool::start(&fixture.engine, 2).unwrap());
    drop(fixture.engine.resource().purge_began.wait_timeout_while(fixture.counts(), HUNG, |c| c.purged.is_empty()));
    drop(pool);
    let status = fixture.engine.status().transactions;
    assert!(matches!(&status[..], [txn] if txn.phase == Phase::Committed && txn.error.is_none()), "{status:?}");

    fixture.counts().endless_purges = false;
    fixture.engine.drain().unwrap();
    assert_eq!(fixture.counts().purged, [xid, xid]);
}

#[test]
fn purge_while_reverts_nothing_and_leaves_a_deferred_purge() {
    let fixture = Fixture::new();
    let aborted = fixture.aborted(1);
    let (deferred, free) = (fixture.committed(Some(aborted)), fixture.committed(None));
    purge_while(&fixture.engine, &|| false);
    assert_eq!(fixture.counts().purged, []);
    purge_while(&fixture.engine, &|| true);
    assert_eq!(fixture.counts().restored, []);
    assert_eq!(fixture.counts().purged, [free]);

    let _pool = Pool::start(&fixture.engine, 1).unwrap();
    fixture.await_workers();
    assert_eq!(fixture.counts().purged, [free, deferred]);
}

#[test]
fn without_workers_begin_keeps_the_backlog_bounded() {
    let fixture = Fixture::new();
    let _pool = Pool::start(&fixture.engine, 0).unwrap();
    (0..4097).for_each(|_| _ = fixture.aborted(1));
    assert_eq!(fixture.counts().restored, []);
    (0..100).for_each(|_| _ = fixture.aborted(1));
    let counts = fixture.counts();
    assert_eq!((counts.restored.len(), counts.syncs), (128, 2));
}

#[test]
fn a_checkpointer_takes_the_checkpoint_that_a_large_transaction_leaves_to_it() {
    let fixture = Fixture::new();
    let (engine, _checkpointer) = (&fixture.engine, crate::Checkpointer::start(&fixture.engine).unwrap());
    let mut txn = engine.begin();
    // That makes a checkpoint due, and is too little for the transaction to take it.
    for key in 0..=engine.config().checkpoint_bytes / 4096 {
        txn.plan(|plan| plan.save(&key.to_be_bytes(), || Ok(vec![1; 4096]))).unwrap();
    }
    txn.plan(|plan| plan.lock(b"last")).unwrap();
    let deadline = Instant::now() + HUNG;
    while engine.status().index_bytes == 0 {
        assert!(Instant::now() < deadline, "the index has not been written out");
        std::thread::yield_now();
    }
}
