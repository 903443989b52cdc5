//! Commits with one flush.

use std::time::Duration;

use undo_fs::{ErrorKind, Op, Options};
use undo_sim::{Crash, Fault, Machine};

use crate::common::{self, Outcome};
use crate::{name, put, recover, rescued, tree};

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
fn a_power_cut_that_tears_the_exchange_loses_no_commit() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", "new")])?;
    let mut torn = 0;
    for seed in 0..20 {
        let machine = machine.image().restart(Crash::PowerCut { log: 1.0, tree: 1.0, doubles: true }, seed);
        torn += usize::from(machine.node("d0/f0").is_err());
        assert_eq!(machine.open(&Options::default())?.read("d0/f0")?, b"new");
    }
    assert!(torn > 0);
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
fn the_first_read_after_a_crash_has_the_batch() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", "new")])?;
    let machine = machine.image().restart(Crash::LOSE_TREE, 0);
    assert_eq!(machine.open(&Options::default())?.read("d0/f0")?, b"new");
    Ok(())
}

#[test]
fn redo_leaves_a_later_edit_of_the_new_file() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", "new")])?;
    machine.wait(Duration::from_millis(1));
    machine.node("d0/f0")?.write_at(b"theirs", 0)?;
    assert_eq!(recover(&machine, Crash::Kill, |_| Ok(()))?.1.read("d0/f0")?, b"theirs");
    Ok(())
}

#[test]
fn redo_rescues_a_file_that_another_program_may_have_written_just_before_a_power_cut() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", "new")])?;
    machine.node("d0/f0")?.write_at(b"theirs", 0)?;
    let (machine, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!((store.read("d0/f0")?, rescued(&machine, &store, "f0")?), (b"new".into(), vec!["theirs".into()]));
    Ok(())
}

#[test]
fn a_second_power_cut_long_after_the_first_leaves_the_batch() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", "new")])?;
    let power_cut = Crash::PowerCut { log: 0.0, tree: 0.7, doubles: false };
    for seed in 0..1000 {
        let machine = machine.image().restart(power_cut, seed);
        machine.wait(Duration::from_secs(60));
        let _store = machine.open(&Options::default())?;
        let again = machine.image().restart(power_cut, seed + 1000);
        assert_eq!(again.open(&Options::default())?.read("d0/f0")?, b"new", "seed {seed}");
    }
    Ok(())
}

#[test]
fn a_batch_that_redo_could_get_wrong_commits_in_the_usual_way() -> Outcome {
    for case in ["another link", "no right to read", "syncs that hide errors"] {
        let machine = Machine::new(1000);
        let store = machine.open(&Options::default())?;
        let mut txn = store.begin();
        txn.put("f", "old")?;
        match case {
            "another link" => txn.link("f", "g")?,
            "no right to read" => txn.chmod("f", 0o200)?,
            _ => machine.hide_sync_errors(),
        }
        txn.commit().and_then(|()| store.drain())?;
        let before = machine.counts().flushes;
        store.apply(&[put("f", "new")])?;
        assert!(machine.counts().flushes - before >= 3, "{case}");
    }
    Ok(())
}

#[test]
fn a_batch_that_fails_is_gone_for_good_unless_it_says_that_its_outcome_is_unknown() -> Outcome {
    // A fault that lasts also stops the rollback.
    let faults = |after| [(1, false), (99, false), (99, true)].map(|(times, is_full)| Fault { after, times, is_full });
    for (fault, seconds) in (0..60).flat_map(faults).flat_map(|fault| [(fault, 0), (fault, 1)]) {
        let (machine, store) = tree(5)?;
        machine.slow_down(Duration::from_secs(seconds));
        machine.fail(Some(fault));
        let wanted = match store.apply(&[put("d0/f0", "new")]) {
            Ok(_) => b"new",
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => continue,
            Err(_) => b"old",
        };
        for crash in Crash::ALL {
            assert_eq!(recover(&machine, crash, |_| Ok(()))?.1.read("d0/f0")?, wanted, "{fault:?}, {crash:?}");
        }
    }
    Ok(())
}

/// Redo would take a torn file with so late a ctime for another program's work.
#[test]
fn a_batch_that_has_been_slow_is_forced_before_it_returns() -> Outcome {
    let (machine, store) = tree(5)?;
    machine.slow_down(Duration::from_secs(10));
    store.apply(&[put("d0/f0", "new")])?;
    for seed in 0..50 {
        let store = machine.image().restart(Crash::LOSE_HALF, seed).open(&Options::default())?;
        store.drain()?;
        assert_eq!((store.read("d0/f0")?, store.rescued()?.len()), (b"new".into(), 0), "seed {seed}");
    }
    Ok(())
}

#[test]
fn a_batch_is_forced_before_it_is_purged_and_before_another_transaction_takes_its_file() -> Outcome {
    for wanted in ["new", "own"] {
        let (machine, store) = tree(5)?;
        store.apply(&[put("d0/f0", "new")])?;
        if wanted == "new" {
            store.work(0, &|| true);
        } else {
            let mut txn = store.begin();
            txn.write_at("d0/f0", "own", 0).and_then(|()| txn.commit())?;
        }
        assert_eq!(recover(&machine, Crash::LOSE_TREE, |_| Ok(()))?.1.read("d0/f0")?, wanted.as_bytes());
    }
    Ok(())
}

#[test]
fn after_a_failed_sync_a_file_is_read_back_again_once_its_pages_are_clean() -> Outcome {
    const SIZE: usize = 100_000;
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/f0", &"x".repeat(SIZE))])?;
    machine.fail(Some(Fault { after: 0, times: 1, is_full: false }));
    let before = machine.counts().bytes_read;
    store.drain()?;
    // Each look reads the record and the file.
    assert!(machine.counts().bytes_read - before >= 4 * SIZE as u64, "{}", machine.counts().bytes_read - before);
    Ok(())
}

#[test]
fn redo_rescues_the_bytes_of_a_file_whose_directory_goes_while_it_is_open() -> Outcome {
    let (machine, store) = tree(5)?;
    store.apply(&[put("d0/new", "new")])?;
    let machine = machine.image().restart(Crash::LOSE_TREE, 0);
    let (store, dir) = (machine.open(&Options::default())?, machine.node("d0")?);
    machine.list("d0").iter().try_for_each(|name| dir.unlink(name.as_bytes()))?;
    machine.node(".")?.remove_dir(b"d0")?;
    machine.fail(Some(Fault { after: 0, times: 1, is_full: false }));
    store.drain()?;
    assert_eq!(rescued(&machine, &store, "new-content")?, ["new"]);
    Ok(())
}
