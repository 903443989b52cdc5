//! Calls that fail.

mod common;

use std::cell::Cell;

use common::{Outcome, changes, options, recovers_to, restarts, small_tree, survives_as};
use undo_fs::{ErrorKind, Options, Phase, Store, Transaction};
use undo_sim::{Crash, Fault, Machine, check_disk, check_reads};

fn pending(store: &Store) -> Vec<(Phase, bool)> {
    store.status().transactions.iter().map(|txn| (txn.phase, txn.error.is_some())).collect()
}

#[test]
fn a_denied_restore_is_reported_survives_a_restart_and_holds_up_no_other() -> Outcome {
    let (machine, store) = small_tree()?;
    let old = machine.snapshot();
    for path in ["edited", "other"] {
        let mut txn = store.begin();
        txn.chmod(path, 0o400)?;
        txn.rollback()?;
    }
    machine.freeze(&["edited"]);
    let error = store.drain().expect_err("the file refuses every change");
    assert_eq!(error.kind(), ErrorKind::RevertFailed);
    assert!(error.to_string().contains("edited"), "{error}");
    assert_eq!(pending(&store), [(Phase::Aborted, true)]);
    assert_eq!(machine.node("other")?.stat()?.mode, 0o644);
    check_reads(store.reader(), &old)?;

    let machine = machine.image().restart(Crash::LOSE_LOG, 0);
    machine.freeze(&["edited"]);
    let store = machine.open(&options())?;
    check_reads(store.reader(), &old)?;
    assert!(store.work(0, &|| true));
    assert_eq!(pending(&store), [(Phase::Aborted, true)]);
    let mut txn = store.begin();
    txn.chmod("other", 0o644)?;
    txn.commit()?;
    assert_eq!(store.begin().chmod("edited", 0o600).map_err(|error| error.kind()), Err(ErrorKind::RevertFailed));

    machine.freeze(&[]);
    // The workers' next try comes by itself, once its back-off is over.
    while pending(&store).contains(&(Phase::Aborted, true)) {
        store.work(0, &|| true);
        std::thread::yield_now();
    }
    store.drain()?;
    Ok(check_disk(&machine, &old)?)
}

#[test]
fn a_fault_at_any_call_of_a_commit_leaves_all_or_nothing() -> Outcome {
    let (mut refused, mut unknown) = (0, 0);
    for (is_full, times) in [(false, 1), (true, 1), (false, u64::MAX), (true, u64::MAX)] {
        for after in 0.. {
            let (machine, store) = small_tree()?;
            let (old, mut txn) = (machine.snapshot(), store.begin());
            machine.fail(Some(Fault { after, times, is_full }));
            let (applied, new) = (txn.apply(&changes()), machine.snapshot());
            let outcome = applied.and_then(|()| txn.commit());
            machine.fail(None);
            if machine.counts().faults == 0 {
                break;
            }
            match outcome.map_err(|error| error.kind()) {
                Ok(()) => survives_as(&machine, &new)?,
                Err(ErrorKind::OutcomeUnknown) => {
                    unknown += 1;
                    for machine in restarts(&[machine.image()]) {
                        let is_new = machine.open(&options())?.read("replaced")? == b"new";
                        recovers_to(&machine, if is_new { &new } else { &old })?;
                    }
                }
                Err(_) => {
                    refused += 1;
                    check_reads(store.reader(), &old)?;
                    survives_as(&machine, &old)?;
                }
            }
        }
    }
    assert!(refused > 100 && unknown > 0, "{refused} and {unknown}");
    Ok(())
}

#[test]
fn a_failed_sync_also_fails_the_transactions_whose_writes_it_may_have_lost() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut writer, mut linker) = (machine.snapshot(), store.begin(), store.begin());
    (0..8).try_for_each(|offset| writer.write_at("edited", "!", offset))?;
    // A symlink can be synced only with the whole filesystem, and the kernel reports a lost write only once.
    linker.symlink("target", "link")?;
    machine.fail(Some(Fault { after: 0, times: 1, is_full: false }));
    assert!(linker.commit().is_err());
    assert!(writer.commit().is_err());
    survives_as(&machine, &old)
}

#[test]
fn a_log_that_has_failed_takes_nothing_more() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.lock("edited")?;
    machine.fail(Some(Fault { after: 1, times: 1, is_full: false }));
    assert!(store.checkpoint().is_err());
    assert_eq!(machine.counts().log_faults, 1);
    let flushes = machine.counts().flushes;
    assert!(store.checkpoint().is_err() && txn.chmod("edited", 0o600).is_err());
    assert_eq!(machine.counts().flushes, flushes);
    check_reads(store.reader(), &old)?;
    survives_as(&machine, &old)
}

/// Has a writer restore an aborted block, with a fault at each of its calls in turn. `around` runs the writer.
fn fail_a_writers_restore(around: impl Fn(&Store, &dyn Fn())) -> Outcome {
    for is_full in [false, true] {
        for after in 0.. {
            let (machine, store) = small_tree()?;
            drop(store);
            // Slices so large that one holds several transactions.
            let (old, store) = (machine.snapshot(), machine.open(&Options::default().instant_abort_threshold(0))?);
            store.begin().write_at("edited", "aborted", 0)?;
            around(&store, &|| {
                let mut txn = store.begin();
                machine.fail(Some(Fault { after, times: 1, is_full }));
                _ = txn.write_at("edited", "also aborted", 0);
                machine.fail(None);
            });
            if machine.counts().faults == 0 {
                assert!(after > 5);
                break;
            }
            check_reads(store.reader(), &old)?;
            survives_as(&machine, &old)?;
        }
    }
    Ok(())
}

#[test]
fn a_restore_that_is_tried_again_on_a_full_disk_keeps_the_mtime() -> Outcome {
    fail_a_writers_restore(|_, write| write())
}

#[test]
fn a_worker_does_not_vouch_for_keys_that_a_writer_has_since_half_restored() -> Outcome {
    fail_a_writers_restore(|store, write| {
        // The worker asks before each transaction, unlatched, and after each record.
        let records = store.status().transactions[0].records;
        _ = store.begin().lock("other");
        let asked = Cell::new(0);
        store.work(0, &|| {
            asked.set(asked.get() + 1);
            if asked.get() == records + 2 {
                write();
            }
            true
        });
    })
}

#[test]
fn a_lifted_mode_that_could_not_be_put_back_does_not_undo_the_second_try() -> Outcome {
    let roll_back: [fn(&Store, Transaction); 3] = [
        |_, mut txn| _ = txn.rollback_to("start"),
        |store, txn| _ = txn.rollback().and_then(|_| store.drain()),
        |store, txn| _ = txn.rollback().and_then(|_| store.begin().append("file", "!")),
    ];
    for roll_back in roll_back {
        for after in 0.. {
            let machine = Machine::new(1000);
            let store = machine.open(&options())?;
            let mut txn = store.begin();
            txn.create("file", "old").and_then(|()| txn.set_xattr("file", "user.a", ""))?;
            txn.commit().and_then(|()| store.drain())?;
            let (old, mut txn) = (machine.snapshot(), store.begin());
            // Even a rollback that retraces each step has to lift this mode, to read the xattr.
            txn.chmod("file", 0o200).and_then(|()| txn.savepoint("start"))?;
            txn.append("file", "er").and_then(|()| txn.chmod("file", 0))?;
            machine.fail(Some(Fault { after, times: 1, is_full: true }));
            roll_back(&store, txn);
            machine.fail(None);
            if machine.counts().faults == 0 {
                assert!(after > 5);
                break;
            }
            survives_as(&machine, &old)?;
        }
    }
    Ok(())
}

#[test]
fn abandoning_finishes_the_rest_and_does_not_rescue_a_stash_of_empty_bins() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    (0..20).try_for_each(|number| txn.create(number.to_string(), ""))?;
    txn.commit()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    let xid = txn.xid();
    (0..20).try_for_each(|number| txn.unlink(number.to_string()))?;
    txn.chmod("other", 0o600)?;
    machine.freeze(&["other"]);
    assert_eq!(txn.rollback_and_wait().map_err(|error| error.kind()), Err(ErrorKind::RevertFailed));
    store.abandon(xid)?;
    assert_eq!(machine.snapshot().paths(), old.paths());
    assert!(matches!(&store.rescued()?[..], [note] if note.to_string_lossy().ends_with(".old-metadata")));
    Ok(())
}

#[test]
fn a_drain_or_a_close_that_succeeds_has_left_no_checkpoint_or_erasure_due() -> Outcome {
    // An overwrite leaves old bytes to erase. A change of mode leaves only a checkpoint to take.
    for (overwrites, closes) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut failures_after_the_revert = 0;
        for after in 0.. {
            let (machine, store) = small_tree()?;
            drop(store);
            let mut config = undo_txn::Config::default();
            (config.instant_abort_threshold, config.checkpoint_bytes) = (0, 1);
            let open_log = || Ok(std::sync::Arc::new(machine.clone()) as _);
            let store =
                Options::default().config(config).workers(0).open_on(std::sync::Arc::new(machine.clone()), open_log)?;
            let (old, mut txn) = (machine.snapshot(), store.begin());
            if overwrites { txn.write_at("edited", "new", 0) } else { txn.chmod("edited", 0o600) }?;
            txn.rollback()?;
            machine.fail(Some(Fault { after, times: u64::MAX, is_full: false }));
            let outcome = if closes { store.close() } else { store.drain() };
            if machine.counts().faults == 0 {
                outcome?;
                break;
            }
            let error = outcome.expect_err("a call has failed, and so has each one after it");
            failures_after_the_revert += u32::from(error.kind() != ErrorKind::RevertFailed);
            recovers_to(&machine.image().restart(Crash::Kill, 0), &old)?;
        }
        assert!(failures_after_the_revert > 0);
    }
    Ok(())
}
