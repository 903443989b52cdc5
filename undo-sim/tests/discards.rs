//! A rollback keeps all that it displaces, and only what is known to be its own goes before its day is over.

mod common;

use std::time::Duration;

use common::{Outcome, discarded, options, restarts, small_tree};
use undo_fs::archive::Keep;
use undo_fs::{Result, Store, Transaction};
use undo_sim::{Machine, check_disk};

const HOUR: Duration = Duration::from_secs(60 * 60);
const EDIT: &[u8] = b"theirs";

/// Each leaves the transaction's file at `other`.
const WRITES: [fn(&mut Transaction) -> Result<()>; 4] = [
    |txn| txn.write_at("other", "our own bytes", 0),
    |txn| txn.write_at("other", "our own bytes", 0).and_then(|()| txn.write_at("other", "far", 200_000)),
    |txn| txn.put("other", "our own bytes"),
    |txn| txn.append("edited", "ours").and_then(|()| txn.rename("edited", "other")),
];

fn holds(machine: &Machine, paths: &[String], start: &[u8]) -> bool {
    let mut found = vec![0; start.len()];
    paths.iter().any(|path| machine.node(path).and_then(|file| file.read_at(&mut found, 0)).is_ok() && found == start)
}

/// It leaves the size and the mtime as they were, so nothing shows it.
fn hidden_edit(machine: &Machine) -> Outcome {
    machine.wait(Duration::from_millis(1));
    let file = machine.node("other")?;
    let mtime = file.stat()?.mtime;
    Ok(file.write_at(EDIT, 0).and_then(|()| file.set_mtime(mtime))?)
}

#[test]
fn an_edit_that_nothing_shows_is_among_the_discarded_files() -> Outcome {
    for (number, write) in WRITES.into_iter().enumerate() {
        for to_savepoint in [false, true] {
            let (machine, store) = small_tree()?;
            let mut txn = store.begin();
            txn.savepoint("start").and_then(|()| write(&mut txn))?;
            hidden_edit(&machine)?;
            if to_savepoint { txn.rollback_to("start").and_then(|()| txn.commit()) } else { txn.rollback().map(drop) }?;
            store.drain()?;
            assert!(holds(&machine, &discarded(&machine, true), EDIT), "{number} {to_savepoint}");
        }
    }
    Ok(())
}

#[test]
fn an_edit_just_before_a_crash_has_its_day_whenever_undo_crashes_too() -> Outcome {
    for (write, keeps_nothing) in WRITES.into_iter().flat_map(|write| [(write, false), (write, true)]) {
        let (machine, store) = small_tree()?;
        let mut txn = store.begin();
        keeps_nothing.then(|| txn.keep_nothing());
        write(&mut txn)?;
        hidden_edit(&machine)?;
        undo_disk::Disk::sync_everything(&machine)?;
        for first in restarts(&[machine.image()]).take(1) {
            first.capture(1.0);
            first.open(&options())?.drain()?;
            for second in restarts(&[first.captured(), vec![first.image()]].concat()) {
                second.open(&options())?.drain()?;
                assert!(holds(&second, &discarded(&second, false), EDIT));
            }
        }
    }
    Ok(())
}

#[test]
fn an_edit_after_history_has_its_copy_is_kept_too() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.keep(Keep::Always, Vec::new());
    txn.write_at("other", "our own bytes", 0).and_then(|()| txn.chmod("removed", 0o600))?;
    txn.rollback()?;
    // The revert observes both files for its first restore, and stops after that.
    let is_restored = || machine.node("removed").and_then(|file| file.stat()).is_ok_and(|stat| stat.mode != 0o600);
    store.work(0, &|| !is_restored());
    hidden_edit(&machine)?;
    store.drain()?;
    assert!(holds(&machine, &discarded(&machine, true), EDIT));
    Ok(())
}

fn roll_back(store: &Store, work: impl FnOnce(&mut Transaction) -> Result<()>) -> Result<()> {
    let mut txn = store.begin();
    work(&mut txn).and_then(|()| txn.rollback()).and_then(|_| store.drain())
}

#[test]
fn own_work_is_not_kept_twice_nor_against_the_users_wish() -> Outcome {
    let choices: [fn(&mut Transaction); 2] = [|txn| txn.keep(Keep::Always, Vec::new()), Transaction::keep_nothing];
    for (write, choose) in WRITES.into_iter().flat_map(|write| choices.map(|choose| (write, choose))) {
        for is_held in [false, true] {
            let (machine, mut store) = small_tree()?;
            let (old, mut txn) = (machine.snapshot(), store.begin());
            choose(&mut txn);
            write(&mut txn)?;
            if is_held {
                txn.prepare("held")?;
                drop((txn, store));
                store = machine.open(&options())?;
                store.rollback_prepared("held", false)?;
            } else {
                txn.rollback()?;
            }
            store.drain()?;
            check_disk(&machine, &old)?;
            assert_eq!([true, false].map(|own| discarded(&machine, own).len()), [0, 0]);
        }
    }
    Ok(())
}

#[test]
fn a_file_that_a_later_transaction_takes_over_is_still_known_as_own() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut aborted = store.begin();
    aborted.write_at("edited", vec![1; 9000], 0).and_then(|()| aborted.rollback())?;
    machine.wait(Duration::from_millis(1));
    let mut later = store.begin();
    later.append("edited", "later").and_then(|()| later.commit()).and_then(|()| store.drain())?;
    assert_eq!((store.rescued()?.len(), discarded(&machine, false).len()), (0, 0));
    Ok(())
}

#[test]
fn discarded_files_go_after_a_day() -> Outcome {
    let (machine, store) = small_tree()?;
    roll_back(&store, WRITES[2])?;
    let mut open = store.begin();
    WRITES[0](&mut open)?;
    for machine in restarts(&[machine.image()]) {
        let count = |hours| -> Outcome<usize> {
            machine.wait(hours * HOUR);
            machine.open(&options())?.drain()?;
            Ok(discarded(&machine, true).len() + discarded(&machine, false).len())
        };
        assert_eq!([count(0)?, count(23)?, count(2)?], [2, 2, 0]);
    }
    Ok(())
}

#[test]
fn the_bound_takes_the_oldest_own_work_and_spares_what_a_crash_left() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut open = store.begin();
    open.create("crashed", "ours")?;
    undo_disk::Disk::sync_everything(&machine)?;
    let machine = machine.image().restart(undo_sim::Crash::LOSE_ALL, 0);
    let store = machine.open(&options())?;
    // A rollback counts as 256 KiB, and each of its files as 16 KiB.
    (0..1000).try_for_each(|number| roll_back(&store, |txn| txn.create(number.to_string(), "ours")))?;
    let name = |path: &String| path.rsplit('/').next().unwrap_or_default().to_owned();
    let mut own = discarded(&machine, true).iter().map(|path| name(path).parse()).collect::<Result<Vec<u32>, _>>()?;
    own.sort_unstable();
    assert_eq!(own, Vec::from_iter(1000 - (256 << 10) / (256 + 16)..1000));
    assert_eq!(Vec::from_iter(discarded(&machine, false).iter().map(name)), ["crashed"]);
    store.forget_discarded()?;
    assert_eq!([true, false].map(|own| discarded(&machine, own).len()), [0, 0]);
    Ok(())
}

#[test]
fn copies_after_a_crash_share_their_syncs() -> Outcome {
    let (machine, store) = small_tree()?;
    let names = || (0..400).map(|number| format!("file{number}"));
    let mut txn = store.begin();
    names().try_for_each(|name| txn.create(name, "old")).and_then(|()| txn.commit())?;
    let mut txn = store.begin();
    names().try_for_each(|name| txn.write_at(name, "new", 0))?;
    undo_disk::Disk::sync_everything(&machine)?;
    let machine = machine.image().restart(undo_sim::Crash::LOSE_ALL, 0);
    let store = machine.open(&undo_fs::Options::default())?;
    let before = machine.counts().flushes;
    store.drain()?;
    // The last few writes have lost their records, and only a cover shows them.
    assert_eq!(discarded(&machine, false).len() + store.rescued()?.len(), 400);
    assert!(machine.counts().flushes - before < 40, "{}", machine.counts().flushes - before);
    Ok(())
}
