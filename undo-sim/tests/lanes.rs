//! A revert in two lanes. The simulated disk runs one after the other, so any reliance on the order of the log shows.

mod common;

use std::cell::Cell;
use std::path::PathBuf;

use undo_fs::{Op, Options, Store, Transaction};
use undo_history::History;
use undo_sim::{Crash, Fault, Machine, Snapshot, check_disk, check_reads};
use undo_txn::Config;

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
            (0..20).try_for_each(|to| txn.rename(format!("d/{}", to + 1), format!("d/{to}")))?;
        }
    }
    txn.chmod("d", 0)?;
    Ok((machine, store, txn, old))
}

#[test]
fn it_is_exact_through_a_crash_at_any_point() -> Outcome {
    for uid in [0, 1000] {
        let (machine, store, txn, old) = locked_out(uid)?;
        machine.capture(0.05);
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

/// One operation for each of so many files, which are named by their numbers.
fn each(files: usize, op: fn(PathBuf) -> Op) -> Vec<Op> {
    Vec::from_iter((0..files).map(|file| op(file.to_string().into())))
}

/// A store in which the undo of so many chmods is pending, and its committed state.
fn chmods(files: usize) -> Outcome<(Machine, Store, Snapshot)> {
    let machine = Machine::new(0);
    let store = machine.open(&Options::default().instant_abort_threshold(0))?;
    store.apply(&each(files, |path| Op::Put { path, data: Vec::new(), mode: None })).and_then(|_| store.drain())?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.apply(&each(files, |path| Op::Chmod { path, mode: 0o600 })).and_then(|_| txn.rollback())?;
    Ok((machine, store, old))
}

#[test]
fn a_reader_that_stops_the_lanes_leaves_nothing_out() -> Outcome {
    let (machine, store, old) = chmods(3000)?;
    std::thread::scope(|scope| {
        let drain = scope.spawn(|| store.drain());
        while !drain.is_finished() {
            assert_eq!(store.reader().stat("0")?.mode, 0o644);
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        drain.join().expect("the drain does not panic")
    })?;
    Ok(check_disk(&machine, &old)?)
}

#[test]
fn a_key_that_a_writer_takes_between_two_stretches_keeps_its_new_mode() -> Outcome {
    let (machine, store, _) = chmods(3000)?;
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

#[test]
fn the_work_of_both_lanes_is_durable_before_the_revert_ends() -> Outcome {
    let (machine, store, old) = chmods(100)?;
    undo_disk::Disk::sync_everything(&machine)?;
    // Beside so much, each object is synced by itself.
    machine.set_foreign_bytes(1 << 40);
    let before = machine.counts().full_syncs;
    store.drain()?;
    assert_eq!(machine.counts().full_syncs, before);
    Ok(check_disk(&machine.image().restart(Crash::LOSE_TREE, 0), &old)?)
}

#[test]
fn one_sync_of_the_filesystem_serves_both_lanes() -> Outcome {
    let (machine, store, old) = chmods(3000)?;
    let before = machine.counts().full_syncs;
    store.drain()?;
    assert_eq!(machine.counts().full_syncs, before + 1);
    Ok(check_disk(&machine.image().restart(Crash::LOSE_TREE, 0), &old)?)
}

#[test]
fn a_slice_of_any_size_leaves_large_work_its_second_thread() -> Outcome {
    for slice in [64, 8192, 1 << 30] {
        let (machine, mut config) = (Machine::new(0), Config::default());
        config.revert_slice = slice;
        let store = machine.open(&Options::default().config(config))?;

        let mut txn = History::new(&store).begin("kept")?;
        txn.apply(&each(1000, |path| Op::Put { path, data: vec![1], mode: None })).and_then(|()| txn.commit())?;
        store.drain()?;
        let after_commit = machine.counts().second_threads;
        assert!(after_commit > 0, "the commit, with a slice of {slice}");

        let mut txn = store.begin();
        txn.apply(&each(1000, |path| Op::Chmod { path, mode: 0o600 })).and_then(|()| txn.rollback_and_wait())?;
        assert!(machine.counts().second_threads > after_commit, "the revert, with a slice of {slice}");
    }
    Ok(())
}

#[test]
fn names_go_back_in_the_order_of_the_log() -> Outcome {
    let machine = Machine::new(0);
    let (store, names) = (machine.open(&Options::default())?, Vec::from_iter((100..300).map(|it| it.to_string())));
    let mut txn = store.begin();
    names.iter().try_for_each(|name| txn.create(name, ""))?;
    machine.capture(0.1);
    txn.rollback_and_wait()?;
    for image in machine.captured() {
        assert!(names.starts_with(&image.restart(Crash::Kill, 0).list(".")[1..]));
    }
    Ok(())
}
