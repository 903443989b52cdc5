//! A revert in two lanes. The simulated disk runs one after the other, so any reliance on the order of the log shows.

mod common;

use std::cell::Cell;

use undo_fs::{Op, Options, Store, Transaction};
use undo_sim::{Crash, Fault, Machine, Snapshot, check_disk, check_reads};

use common::Outcome;

const FILES: usize = 200;

/// Takes all permissions from many files and their directory, and moves some of the files on the way.
fn locked_out(uid: u32) -> Outcome<(Machine, Store, Transaction, Snapshot)> {
    let machine = Machine::new(uid);
    let store = machine.open(&Options::default().instant_abort_threshold(0))?;
    let make = (0..FILES).map(|file| Op::Put { path: format!("d/{file}").into(), data: vec![1], mode: None });
    store.apply(
        &[Op::Mkdir { path: "d".into(), mode: None, parents: false }].into_iter().chain(make).collect::<Vec<_>>(),
    )?;
    store.drain()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    for file in 0..FILES {
        txn.chmod(format!("d/{file}"), 0)?;
        if file == FILES / 2 {
            txn.rename("d/0", format!("d/{FILES}"))?;
            txn.rename("d/1", "d/0")?;
        }
    }
    txn.chmod("d", 0)?;
    Ok((machine, store, txn, old))
}

#[test]
fn it_is_exact_through_a_crash_at_any_point() -> Outcome {
    for uid in [0, 1000] {
        let (machine, store, txn, old) = locked_out(uid)?;
        machine.capture(0.1);
        txn.rollback_and_wait()?;
        check_disk(&machine.image().restart(Crash::LOSE_ALL, 0), &old)?;
        drop(store);
        for (seed, image) in (0..).zip(machine.captured()) {
            let machine = image.restart(Crash::ALL[seed as usize % Crash::ALL.len()], seed);
            let store = machine.open(&Options::default())?;
            check_reads(store.reader(), &old)?;
            store.drain()?;
            check_reads(store.reader(), &old)?;
        }
    }
    Ok(())
}

#[test]
fn a_failure_in_either_lane_leaves_nothing_out() -> Outcome {
    for after in (0..600).step_by(37) {
        let (machine, store, txn, old) = locked_out(0)?;
        txn.rollback()?;
        machine.fail(Some(Fault { after, times: 1, is_full: false }));
        if store.drain().is_ok() || machine.counts().log_faults == 0 && store.drain().is_ok() {
            check_disk(&machine.image().restart(Crash::LOSE_ALL, 0), &old)?;
        } else {
            assert!(machine.counts().log_faults > 0, "after {after} calls");
        }
    }
    Ok(())
}

#[test]
fn a_key_that_a_writer_takes_between_two_stretches_keeps_its_new_mode() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&Options::default().instant_abort_threshold(0))?;
    let each = |op: fn(std::path::PathBuf) -> Op| Vec::from_iter((0..3000).map(|file| op(file.to_string().into())));
    store.apply(&each(|path| Op::Put { path, data: Vec::new(), mode: None })).and_then(|_| store.drain())?;
    let mut txn = store.begin();
    txn.apply(&each(|path| Op::Chmod { path, mode: 0o600 }))?;
    txn.rollback()?;
    let (is_restored, has_written) = (|| Some(machine.node("2999").ok()?.stat().ok()?.mode != 0o600), Cell::new(false));
    store.work(0, &|| {
        if is_restored() == Some(true) && !has_written.replace(true) {
            let mut writer = store.begin();
            writer.chmod("1500", 0o700).and_then(|()| writer.commit()).unwrap();
            store.work(0, &|| true);
        }
        true
    });
    store.drain()?;
    assert!(has_written.get());
    assert_eq!([machine.node("1499")?.stat()?.mode, machine.node("1500")?.stat()?.mode], [0o644, 0o700]);
    Ok(())
}
