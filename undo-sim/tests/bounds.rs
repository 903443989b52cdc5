//! What must not grow with a transaction, shown by counting the calls that reach the disk.

mod common;

use common::{Outcome, changes, small_tree};
use undo_fs::{Op, Options, RenameFlag, Store, Transaction};
use undo_sim::{Counts, Crash, Machine};
use undo_txn::Config;

const CHECKPOINT_BYTES: u64 = 32 << 10;

fn options() -> Options {
    let mut config = Config::default();
    (config.checkpoint_bytes, config.segment_size) = (CHECKPOINT_BYTES, 64 << 10);
    Options::default().config(config)
}

fn path(number: usize) -> String {
    format!("{}/{number}", number % 64)
}

/// An open transaction that has changed `files` committed files, in four ways by turns.
fn large_transaction(files: usize) -> Outcome<(Machine, Store, Transaction)> {
    let machine = Machine::new(0);
    let store = machine.open(&options())?;
    let mut txn = store.begin();
    (0..64).try_for_each(|dir| txn.mkdir(dir.to_string()))?;
    let create = |number| Op::Create { path: path(number).into(), data: vec![1; usize::from(number < 64)], mode: None };
    txn.apply(&(0..files).map(create).collect::<Vec<_>>())?;
    txn.commit()?;
    store.drain()?;
    let change = |number| match (number % 4, path(number).into()) {
        (0, path) => Op::Chmod { path, mode: 0o600 },
        (1, path) => Op::Unlink { path },
        (2, path) => Op::Truncate { path, length: 7 },
        (_, from) => Op::Rename { from, to: path(files + number).into(), flag: RenameFlag::NoReplace },
    };
    let mut txn = store.begin();
    txn.apply(&(0..files).map(change).collect::<Vec<_>>())?;
    Ok((machine, store, txn))
}

/// The work of opening after a crash and reading four changed files, and the records replayed.
fn recovery(machine: &Machine, crash: Crash) -> Outcome<(Counts, u64)> {
    let machine = machine.image().restart(crash, 0);
    let store = machine.open(&options())?;
    for number in 0..4 {
        assert_eq!((store.read(path(number))?, store.reader().stat(path(number))?.mode), (vec![1], 0o644));
    }
    let recovery = store.status().recovery;
    assert_eq!((recovery.losers, recovery.applied_before_open), (1, 0));
    Ok((machine.counts(), recovery.records_replayed))
}

#[test]
fn rollback_and_recovery_cost_the_same_at_any_size() -> Outcome {
    for files in [2000, 60_000] {
        let (machine, store, txn) = large_transaction(files)?;
        // After a power cut recovery starts from the last durable checkpoint, which comes after four times the bytes.
        for (crash, checkpoints) in [(Crash::Kill, 1), (Crash::LOSE_LOG, 4)] {
            // Where the last checkpoint fell decides the exact figures, so both sizes are held to one bound.
            let (counts, replayed) = recovery(&machine, crash)?;
            assert!(replayed <= if checkpoints == 1 { 1536 } else { 8192 + 1536 }, "{files} files: {replayed} records");
            assert!(
                counts.bytes_read <= (512 << 10) * checkpoints && counts.calls <= 250 * checkpoints,
                "{files} files: {counts:?}"
            );
            assert!(counts.flushes <= 2, "{files} files: {counts:?}");
        }
        let before = machine.counts();
        let rollback = txn.rollback()?;
        assert_eq!(machine.counts(), before);
        assert!(rollback.deferred && rollback.records >= files as u64);

        let mut txn = store.begin();
        txn.append(path(1), [2])?;
        txn.commit()?;
        let Counts { calls, flushes, .. } = machine.counts();
        assert!(calls - before.calls <= 200 && flushes - before.flushes <= 20, "{files} files: the first write");
        assert_eq!(store.read(path(1))?, [1, 2]);
    }
    Ok(())
}

#[test]
fn a_small_commit_syncs_only_what_it_changed() -> Outcome {
    let (machine, store) = small_tree()?;
    let (before, old) = (machine.counts(), machine.node("other")?.stat()?.size);
    machine.node("other")?.write_at(&[1; 1 << 16], 0)?;
    let mut txn = store.begin();
    txn.apply(&changes())?;
    txn.commit()?;
    store.drain()?;
    assert_eq!(machine.counts().full_syncs, before.full_syncs);
    let machine = machine.image().restart(Crash::LOSE_ALL, 0);
    assert_eq!(machine.node("other")?.stat()?.size, old, "the other program's data is still unsynced");
    assert_eq!(machine.open(&common::options())?.read("replaced")?, b"new");
    Ok(())
}

/// Commits new contents of so many files beside `foreign` unsynced bytes, and cuts the power. Returns the full syncs.
fn full_syncs_of_commit(files: usize, foreign: u64) -> Outcome<u64> {
    let (machine, store) = small_tree()?;
    machine.set_foreign_bytes(foreign);
    let (before, mut txn) = (machine.counts().full_syncs, store.begin());
    let create = |number: usize| Op::Create { path: number.to_string().into(), data: b"new".into(), mode: None };
    txn.apply(&(0..files).map(create).collect::<Vec<_>>())?;
    txn.commit()?;
    let after = machine.image().restart(Crash::LOSE_ALL, 0).open(&common::options())?;
    for number in 0..files {
        assert_eq!(after.read(number.to_string())?, b"new");
    }
    Ok(machine.counts().full_syncs - before)
}

#[test]
fn a_commit_syncs_everything_only_where_that_is_the_cheaper_way() -> Outcome {
    // An idle machine's count is not zero.
    let (quiet, some, much) = (1 << 20, 64 << 20, 768 << 20);
    for (files, foreign, wanted) in [(2, quiet, 0), (10, quiet, 1), (10, some, 0), (600, some, 1), (600, much, 0)] {
        assert_eq!(full_syncs_of_commit(files, foreign)?, wanted, "{files} files beside {foreign} bytes");
    }
    Ok(())
}

#[test]
fn small_records_bring_a_checkpoint_by_their_number() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&Options::default())?;
    let mut txn = store.begin();
    txn.apply(&(0..7000).map(|name| Op::Lock { path: name.to_string().into() }).collect::<Vec<_>>())?;
    txn.create("last", "")?;
    let replayed =
        machine.image().restart(Crash::Kill, 0).open(&Options::default())?.status().recovery.records_replayed;
    assert!(replayed < 2600, "{replayed} records");
    Ok(())
}

#[test]
fn a_writer_gets_more_aborted_keys_than_one_batch_of_syncs_holds() -> Outcome {
    let setups: [fn(&Machine); 2] = [|machine| machine.set_foreign_bytes(1 << 30), Machine::hide_sync_errors];
    for set_up in setups {
        let (machine, store) = small_tree()?;
        set_up(&machine);
        let each = |op: &dyn Fn(std::path::PathBuf) -> Op| Vec::from_iter((0..100).map(|n| op(n.to_string().into())));
        let mut txn = store.begin();
        txn.apply(&each(&|path| Op::Create { path, data: b"old".into(), mode: None }))?;
        txn.commit()?;
        let write = |path| Op::Write { path, data: b"longer".into(), offset: Some(0) };
        let mut txn = store.begin();
        txn.set_instant_abort_threshold(0);
        txn.apply(&each(&write))?;
        txn.rollback()?;
        let (mut txn, limit) = (store.begin(), machine.counts().calls + 100_000);
        txn.cancel_when(move || machine.counts().calls > limit);
        txn.apply(&each(&write))?;
    }
    Ok(())
}

#[test]
fn a_quiet_disk_is_not_synced_whole_where_that_would_hide_errors() -> Outcome {
    let (machine, store) = small_tree()?;
    machine.set_foreign_bytes(0);
    machine.hide_sync_errors();
    let (before, mut txn) = (machine.counts().full_syncs, store.begin());
    (0..10).try_for_each(|name| txn.mkdir(name.to_string()))?;
    txn.commit()?;
    assert_eq!(machine.counts().full_syncs, before);
    Ok(())
}

#[test]
fn a_rollback_that_history_keeps_does_not_count_its_links_for_each() -> Outcome {
    const LINKS: u64 = 400;
    let machine = Machine::new(0);
    let store = machine.open(&options())?;
    let mut maker = store.begin();
    maker.create("f", "data").and_then(|()| maker.commit()).and_then(|()| store.drain())?;
    let mut loser = undo_history::History::new(&store).begin("link")?;
    loser.apply(&Vec::from_iter(
        (0..LINKS).map(|number| Op::Link { from: "f".into(), to: number.to_string().into() }),
    ))?;
    let before = machine.counts().calls;
    loser.rollback_and_wait()?;
    let calls = machine.counts().calls - before;
    assert!(calls <= 40 * LINKS && store.rescued()?.is_empty(), "{calls} calls");
    Ok(())
}

#[test]
fn the_purge_of_many_links_does_not_count_anothers_for_each() -> Outcome {
    const LINKS: u64 = 400;
    let machine = Machine::new(0);
    let store = machine.open(&options())?;
    let links = |prefix: &str| {
        Vec::from_iter((0..LINKS).map(|number| Op::Link { from: "f".into(), to: format!("{prefix}{number}").into() }))
    };
    let mut maker = store.begin();
    maker.create("f", "data").and_then(|()| maker.commit()).and_then(|()| store.drain())?;
    let (mut loser, mut other) = (store.begin(), store.begin());
    loser.set_instant_abort_threshold(0);
    loser.apply(&links("a")).and_then(|()| loser.rollback())?;
    // The file is then in no place that would spare the count.
    other.apply(&links("b")).and_then(|()| other.unlink("f"))?;
    let before = machine.counts().calls;
    store.drain()?;
    let calls = machine.counts().calls - before;
    assert!(calls <= 40 * LINKS && store.rescued()?.is_empty(), "{calls} calls");
    Ok(())
}
