//! Logging ahead and commits with one flush: how many flushes they take, and what a crash leaves of them.

mod common;

use std::time::Duration;

use undo_fs::{Op, Options, Store, Transaction};
use undo_sim::{Crash, Fault, Machine, check_reads};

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

/// A transaction that has written to the first ten files, the last few under a cover.
fn under_a_cover(store: &Store) -> Outcome<Transaction> {
    let mut txn = store.begin();
    (0..10).try_for_each(|number| txn.write_at(name(number), "new", 0))?;
    Ok(txn)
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
fn a_loop_of_single_calls_takes_few_flushes_and_a_power_cut_takes_it_back() -> Outcome {
    type Call = fn(&mut Transaction, String) -> undo_fs::Result<()>;
    let calls: [Call; 5] = [
        |txn, path| txn.put(path, "new"),
        |txn, path| txn.write_at(path, "new", 1),
        |txn, path| txn.chmod(path, 0o600),
        |txn, path| txn.unlink(path),
        |txn, path| txn.create(path + ".new", "new"),
    ];
    for (index, call) in calls.into_iter().enumerate() {
        let (machine, store) = tree(300)?;
        let (old, before, mut txn) = (machine.snapshot(), machine.counts().flushes, store.begin());
        (0..300).try_for_each(|number| call(&mut txn, name(number)))?;
        let flushes = machine.counts().flushes - before;
        assert!(flushes <= 15, "call {index}: {flushes}");
        let (_, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
        check_reads(store.reader(), &old)?;
    }
    Ok(())
}

#[test]
fn without_logging_ahead_each_call_flushes() -> Outcome {
    let (machine, _) = tree(50)?;
    let store = machine.open(&Options::default().log_ahead_after(None))?;
    let (before, mut txn) = (machine.counts().flushes, store.begin());
    (0..50).try_for_each(|number| txn.chmod(name(number), 0o600))?;
    assert!(machine.counts().flushes - before >= 50);
    Ok(())
}

#[test]
fn another_programs_edit_under_a_cover_outlives_a_kill_and_is_rescued_after_a_power_cut() -> Outcome {
    let (machine, store) = tree(20)?;
    let _open = under_a_cover(&store)?;
    machine.node(&name(12))?.write_at(b"theirs", 0)?;
    assert_eq!(recover(&machine, Crash::Kill, |_| Ok(()))?.1.read(name(12))?, b"theirs");

    let (machine, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!(store.read(name(12))?, b"old");
    assert_eq!(rescued(&machine, &store, "d2%f2")?, ["theirs"]);
    Ok(())
}

#[test]
fn an_edit_after_the_restart_stays_and_the_older_bytes_are_rescued() -> Outcome {
    let (machine, store) = tree(20)?;
    let _open = under_a_cover(&store)?;
    let (machine, store) = recover(&machine, Crash::LOSE_LOG, |machine| {
        machine.wait(Duration::from_secs(60));
        Ok(machine.node(&name(12))?.write_at(b"theirs", 0)?)
    })?;
    assert_eq!((store.read(name(9))?, store.read(name(12))?), (b"old".into(), b"theirs".into()));
    assert_eq!(rescued(&machine, &store, ".left.")?, ["old"]);
    Ok(())
}

#[test]
fn a_kill_after_a_failed_write_of_the_log_is_taken_for_a_power_cut() -> Outcome {
    let (machine, store) = tree(20)?;
    let _open = under_a_cover(&store)?;
    machine.node(&name(12))?.write_at(b"theirs", 0)?;
    machine.fail(Some(Fault { after: 0, times: 1, is_full: false }));
    assert!(store.checkpoint().is_err());
    let (machine, store) = recover(&machine, Crash::Kill, |_| Ok(()))?;
    assert_eq!(rescued(&machine, &store, "d2%f2")?, ["theirs"]);
    assert!(undo_wal::storage::Storage::open(&machine, undo_wal::FAILED).is_err());
    Ok(())
}

#[test]
fn a_heartbeat_withdraws_a_cover_that_has_lapsed() -> Outcome {
    let (machine, store) = tree(20)?;
    let mut open = under_a_cover(&store)?;
    machine.node(&name(12))?.write_at(b"theirs", 0)?;
    machine.wait(Duration::from_secs(3));
    undo_fs::external::External::heartbeat(&mut open)?;
    let (_, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!((store.read(name(9))?, store.read(name(12))?), (b"old".into(), b"theirs".into()));
    Ok(())
}

#[test]
fn a_commit_beneath_anothers_cover_stands() -> Outcome {
    let (machine, store) = tree(20)?;
    let (_open, mut other) = (under_a_cover(&store)?, store.begin());
    other.write_at(name(12), "own", 0).and_then(|()| other.create("d2/new", "own")).and_then(|()| other.commit())?;
    store.drain()?;
    let (_, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!([store.read(name(9))?, store.read(name(12))?, store.read("d2/new")?], [b"old", b"own", b"own"]);
    Ok(())
}

#[test]
fn a_small_batch_flushes_once_and_outlives_every_crash() -> Outcome {
    let (machine, store) = tree(10)?;
    let before = machine.counts().flushes;
    store.apply(&[put("d0/f0", "new"), put("d1/new", "new"), Op::Unlink { path: "d1/f0".into() }])?;
    assert_eq!(machine.counts().flushes - before, 1);
    for crash in Crash::ALL {
        let (machine, store) = recover(&machine, crash, |_| Ok(()))?;
        // The drain has made the files themselves durable.
        for store in [store, machine.image().restart(Crash::LOSE_ALL, 0).open(&Options::default())?] {
            assert_eq!([store.read("d0/f0")?, store.read("d1/new")?], [b"new"; 2], "{crash:?}");
            assert!(!store.exists("d1/f0")? && store.rescued()?.is_empty(), "{crash:?}");
        }
    }
    Ok(())
}

#[test]
fn a_small_batch_keeps_a_mode_that_hides_the_xattrs_from_their_owner() -> Outcome {
    let store = Machine::new(1000).open(&Options::default())?;
    let mut txn = store.begin();
    txn.put("f", "old").and_then(|()| txn.set_xattr("f", "user.a", "1")).and_then(|()| txn.chmod("f", 0o200))?;
    txn.commit()?;
    store.apply(&[put("f", "new")])?;
    assert_eq!(store.reader().stat("f")?.mode, 0o200);
    Ok(())
}

#[test]
fn redo_leaves_an_edit_after_the_restart_and_rescues_the_commits_bytes() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", "new")])?;
    let (machine, store) = recover(&machine, Crash::LOSE_TREE, |machine| {
        machine.wait(Duration::from_secs(60));
        Ok(machine.node("d0/f0")?.write_at(b"theirs", 0)?)
    })?;
    assert_eq!(store.read("d0/f0")?, b"theirs");
    assert_eq!(rescued(&machine, &store, "new-content")?, ["new"]);
    Ok(())
}

#[test]
fn redo_rescues_the_bytes_of_a_file_whose_directory_goes_after_the_restart() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/new", "new")])?;
    let (machine, store) = recover(&machine, Crash::LOSE_TREE, |machine| {
        let dir = machine.node("d0")?;
        (0..5).try_for_each(|number| dir.unlink(format!("f{number}").as_bytes()))?;
        Ok(machine.node(".")?.remove_dir(b"d0")?)
    })?;
    assert_eq!(rescued(&machine, &store, "new-content")?, ["new"]);
    Ok(())
}

#[test]
fn redo_keeps_the_file_that_it_displaces() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", "new")])?;
    let (machine, store) = recover(&machine, Crash::LOSE_TREE, |_| Ok(()))?;
    assert_eq!((store.read("d0/f0")?, store.rescued()?.len()), (b"new".into(), 0));
    assert_eq!(common::discarded_for_a_day(&machine).len(), 1);
    Ok(())
}

#[test]
fn bytes_that_a_failed_sync_has_lost_are_written_again() -> Outcome {
    let (machine, store) = tree(20)?;
    for number in 0..20 {
        store.apply(&[put(&name(number), "new")])?;
        machine.fail(Some(Fault { after: 0, times: 1, is_full: false }));
        store.drain()?;
    }
    let (_, store) = recover(&machine, Crash::LOSE_ALL, |_| Ok(()))?;
    (0..20).try_for_each(|number| store.read(name(number)).map(|bytes| assert_eq!(bytes, b"new")))?;
    Ok(())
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
