//! Logging ahead and commits with one flush: how many flushes they take, and what a crash leaves of them.

#[path = "../common/mod.rs"]
mod common;
mod covers;
mod engine;
mod promises;

use std::time::Duration;

use undo_fs::{Op, Options, Store};
use undo_sim::{Crash, Machine, check_reads};

use common::Outcome;

fn name(number: usize) -> String {
    format!("d{}/f{}", number / 5, number % 5)
}

fn put(path: &str, data: &str) -> Op {
    Op::Put { path: path.into(), data: data.into(), mode: None }
}

/// So many files that hold "old", in directories of five.
fn tree(files: usize) -> Outcome<(Machine, Store)> {
    let machine = Machine::new(0);
    let store = machine.open(&Options::default().log_contents_ahead(true))?;
    let dirs = (0..files / 5).map(|dir| Op::Mkdir { path: format!("d{dir}").into(), mode: None, parents: false });
    store.apply(&dirs.chain((0..files).map(|number| put(&name(number), "old"))).collect::<Vec<_>>())?;
    store.drain()?;
    machine.wait(Duration::from_secs(1));
    Ok((machine, store))
}

fn recover(machine: &Machine, crash: Crash, meanwhile: impl FnOnce(&Machine) -> Outcome) -> Outcome<(Machine, Store)> {
    let machine = machine.image().restart(crash, 0);
    meanwhile(&machine)?;
    let store = machine.open(&Options::default())?;
    store.drain()?;
    Ok((machine, store))
}

/// What the rescued files hold whose names contain `part`.
fn rescued(machine: &Machine, store: &Store, part: &str) -> Outcome<Vec<String>> {
    let read = |path: String| -> Outcome<String> {
        let mut bytes = [0; 99];
        let len = machine.node(&path)?.read_at(&mut bytes, 0)?;
        Ok(String::from_utf8(bytes[..len].into())?)
    };
    store
        .rescued()?
        .iter()
        .map(|path| path.display().to_string())
        .filter(|path| path.contains(part))
        .map(read)
        .collect()
}

#[test]
fn closing_and_opening_take_no_flush_and_no_crash_between_them_loses_a_commit() -> Outcome {
    let (machine, mut store) = tree(10)?;
    for number in 0..10 {
        let mut txn = store.begin();
        txn.unlink(name(number)).and_then(|()| txn.commit())?;
        store.drain()?;
        let (committed, before) = (machine.snapshot(), machine.counts().flushes);
        store.close()?;
        store = machine.open(&Options::default())?;
        assert_eq!(machine.counts().flushes, before);
        for crash in Crash::ALL {
            let (_, store) = recover(&machine, crash, |_| Ok(()))?;
            check_reads(store.reader(), &committed)?;
            assert!(store.status().transactions.is_empty() && store.rescued()?.is_empty(), "{crash:?}");
        }
    }
    Ok(())
}

#[test]
fn closing_with_work_unfinished_flushes_the_log() -> Outcome {
    let (machine, store) = tree(20)?;
    let mut txn = store.begin();
    txn.set_instant_abort_threshold(0);
    (0..20).try_for_each(|number| txn.put(name(number), "new"))?;
    txn.rollback().and_then(|_| store.close())?;
    let (_, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!((store.read(name(19))?, store.rescued()?.len()), (b"old".into(), 0));
    Ok(())
}

#[test]
fn records_that_were_left_unflushed_are_written_again_before_a_commit_relies_on_them() -> Outcome {
    let (machine, store) = tree(5)?;
    let mut txn = store.begin();
    txn.unlink("d0/f0").and_then(|()| txn.commit())?;
    store.work(0, &|| true);
    store.close()?;
    assert!(!machine.is_log_durable());
    machine.lose_log_writes();
    let store = machine.open(&Options::default())?;
    store.apply(&[put("d0/f1", "new")])?;
    assert_eq!(recover(&machine, Crash::LOSE_ALL, |_| Ok(()))?.1.read("d0/f1")?, b"new");
    Ok(())
}

#[test]
fn a_checkpoint_that_is_due_for_space_or_for_a_rebuilt_index_is_durable() -> Outcome {
    for is_damaged in [false, true] {
        let (machine, store) = tree(2000)?;
        store.apply(&[put("large", &"x".repeat(2 << 20))])?;
        let mut txn = store.begin();
        txn.apply(&Vec::from_iter((0..2000).map(|number| Op::Chmod { path: name(number).into(), mode: 0o600 })))?;
        (0..2 << 20).step_by(8192).try_for_each(|offset| txn.write_at("large", [1; 8192], offset))?;
        store.checkpoint()?;
        if is_damaged {
            (0..20).for_each(|_| machine.damage_index());
            (0..2000).try_for_each(|number| store.read(name(number)).map(drop))?;
        } else {
            txn.commit()?;
        }
        // A soft one would leave the next due at once.
        assert!((0..100).any(|_| !store.work(0, &|| true)), "damaged: {is_damaged}");
    }
    Ok(())
}
