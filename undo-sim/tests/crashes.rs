//! Crashes at chosen moments.

mod common;

use std::io::{self, Read};
use std::time::Duration;

use common::{Outcome, changes, options, recovers_to, restarts, small_tree, survives_as};
use undo_fs::{Op, Options, Phase, Store};
use undo_sim::{Crash, Machine, check_disk, check_reads};

#[test]
fn a_transaction_wholly_before_the_checkpoint_is_undone() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.apply(&changes())?;
    store.checkpoint()?;
    let recovery = machine.image().restart(Crash::LOSE_LOG, 0).open(&options())?.status().recovery;
    assert_eq!((recovery.records_replayed, recovery.losers), (0, 1));
    survives_as(&machine, &old)
}

#[test]
fn a_queued_revert_outlives_the_checkpoints_that_pass_it() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.apply(&changes())?;
    assert!(txn.rollback()?.deferred);
    assert_ne!(machine.snapshot(), old);
    loop {
        store.checkpoint()?;
        survives_as(&machine, &old)?;
        if !store.work(0, &|| true) {
            return Ok(check_disk(&machine, &old)?);
        }
    }
}

/// Empty, and takes a checkpoint when it is read.
struct Checkpointing<'a>(&'a Store);

impl Read for Checkpointing<'_> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.checkpoint().map(|()| 0).map_err(io::Error::other)
    }
}

#[test]
fn a_checkpoint_between_logging_and_applying_loses_no_record() -> Outcome {
    for earlier in 0..changes().len() {
        let (machine, store) = small_tree()?;
        let (old, mut txn) = (machine.snapshot(), store.begin());
        txn.apply(&changes()[..earlier])?;
        machine.capture(1.0);
        txn.put_from("other", Checkpointing(&store).chain(&b"new"[..]))?;
        assert_eq!(txn.read("other")?, b"new");
        restarts(&machine.captured()).try_for_each(|machine| recovers_to(&machine, &old))?;
        survives_as(&machine, &old)?;
    }
    Ok(())
}

#[test]
fn crashes_in_revert_and_clean_up_and_then_in_their_recovery_lose_nothing() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.apply(&changes())?;
    machine.capture(1.0);
    txn.rollback_and_wait()?;
    let mut second_crashes = 0;
    for machine in restarts(&machine.captured()) {
        machine.capture(0.02);
        recovers_to(&machine, &old)?;
        for machine in restarts(&machine.captured()) {
            recovers_to(&machine, &old)?;
            second_crashes += 1;
        }
    }
    assert!(second_crashes > 100, "{second_crashes}");
    Ok(())
}

#[test]
fn removals_finish_after_a_crash_just_past_the_commit_record() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.apply(&changes())?;
    txn.commit()?;
    let new = machine.snapshot();
    assert!(check_disk(&machine, &new).is_err_and(|cause| cause.contains("stash")));
    machine.capture(1.0);
    store.drain()?;
    restarts(&machine.captured()).try_for_each(|machine| recovers_to(&machine, &new))
}

#[test]
fn a_prepared_transaction_takes_either_decision_after_many_segments_and_two_crashes() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    let edit_other = |round: u8| {
        let mut txn = store.begin();
        txn.write_at("other", vec![round; 2000], 0).and_then(|()| txn.commit()).and_then(|()| store.checkpoint())
    };
    edit_other(99)?;
    let old = machine.snapshot();
    txn.apply(&changes())?;
    txn.prepare("order")?;
    let new = machine.snapshot();
    (0..100).try_for_each(edit_other)?;
    assert!(store.status().log_bytes < 50_000, "the segments between are freed");
    for first in restarts(&[machine.image()]) {
        let _store = first.open(&options())?;
        for (crash, commits) in Crash::ALL.into_iter().flat_map(|crash| [(crash, true), (crash, false)]) {
            let second = first.image().restart(crash, 1);
            let store = second.open(&options())?;
            assert!(store.status().transactions.iter().any(|txn| txn.phase == Phase::Prepared));
            check_reads(store.reader(), &old)?;
            check_reads(store.prepared_reader("order"), &new)?;
            match commits {
                true => store.commit_prepared("order")?,
                false => assert!(store.rollback_prepared("order", false)?.deferred),
            }
            survives_as(&second, if commits { &new } else { &old })?;
        }
    }
    Ok(())
}

#[test]
fn a_store_whose_making_was_killed_is_durable_before_it_takes_work() -> Outcome {
    let machine = Machine::new(0);
    let empty = machine.snapshot();
    machine.capture(1.0);
    machine.open(&options())?;
    for image in machine.captured() {
        let machine = image.restart(Crash::Kill, 0);
        let store = machine.open(&options())?;
        let mut txn = store.begin();
        txn.create("file", "data")?;
        survives_as(&machine, &empty)?;
    }
    Ok(())
}

/// The seeded workloads are too small to reach the limits at which these go in parts.
#[test]
fn operations_that_take_several_batches_are_undone_from_any_point() -> Outcome {
    let machine = Machine::new(0);
    let options = Options::default().instant_abort_threshold(0);
    let store = machine.open(&options)?;
    let mut txn = store.begin();
    txn.create("large", (0..600_000).map(|number: u32| (number % 251) as u8).collect::<Vec<_>>())?;
    txn.mkdir_all("deep/".repeat(40))?;
    (0..300).try_for_each(|number| txn.create(format!("deep/{number}"), ""))?;
    txn.commit()?;
    store.drain()?;
    machine.wait(Duration::from_millis(1));
    let (old, mut txn) = (machine.snapshot(), store.begin());
    machine.capture(1.0);
    txn.write_at("large", vec![1; 300_000], 450_000)?;
    txn.truncate("large", 5)?;
    machine.capture(0.004);
    txn.apply(&(0..300).map(|number| Op::Unlink { path: format!("deep/{number}").into() }).collect::<Vec<_>>())?;
    txn.remove_tree("deep")?;
    txn.mkdir_all("new/".repeat(40))?;
    txn.rollback_and_wait()?;
    check_disk(&machine, &old)?;
    let images = machine.captured();
    let crashes = Crash::ALL.into_iter().cycle();
    images.iter().zip(crashes).try_for_each(|(image, crash)| recovers_to(&image.restart(crash, 0), &old))
}
