//! What the engine does for a promise, whatever the resource.

use std::sync::Arc;

use undo_sim::Machine;
use undo_txn::backlog::{Readiness, Task};
use undo_txn::{Config, Engine, Error, ResourceManager, Transaction, Undo, View};

use crate::common::Outcome;

struct Nothing;

impl ResourceManager for Nothing {
    type Error = Error;
    type Dirty = ();

    fn restore(&self, _: &View<Self>, _: &Undo, _: &mut ()) -> Result<(), Error> {
        Ok(())
    }

    fn sync(&self, _: ()) -> Result<(), Error> {
        Ok(())
    }
}

fn promised() -> Outcome<(Machine, Engine<Nothing>, Transaction<Nothing>)> {
    let (machine, mode) = (Machine::new(0), undo_recovery::Mode::Deferred);
    let engine = undo_recovery::recover(Arc::new(machine.clone()), Nothing, Config::default(), mode, |_| Ok(()))?;
    let mut txn = engine.begin();
    txn.set_instant_abort_threshold(0);
    txn.plan(|plan| plan.save(b"key", || Ok(vec![1])).map(|()| plan.needs_clean_up()))?;
    let before = machine.counts().flushes;
    txn.promise(1)?;
    assert_eq!(machine.counts().flushes - before, 1);
    Ok((machine, engine, txn))
}

#[test]
fn a_promise_is_durable_at_once_and_so_is_taking_it_back() -> Outcome {
    let (machine, _engine, txn) = promised()?;
    let before = machine.counts().flushes;
    txn.rollback()?;
    assert!(machine.counts().flushes > before && machine.is_log_durable());
    Ok(())
}

#[test]
fn a_promised_commit_is_offered_for_its_purge_only_once_it_is_forced() -> Outcome {
    let (_, engine, txn) = promised()?;
    txn.commit()?;
    let is_ready = || engine.backlog().pending(Task::Purge).any(|it| it.readiness == Readiness::Ready);
    assert!(!is_ready());
    engine.backlog().remind();
    assert!(is_ready());
    Ok(())
}
