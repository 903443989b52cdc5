//! Expiry as the days pass.

mod common;

use std::time::Duration;

use common::{Outcome, options};
use undo_history::{Cause, History, Request, Retention, Target};
use undo_sim::{Crash, Fault, Machine};

const HOUR: Duration = Duration::from_secs(3600);

fn start() -> Outcome<(Machine, History)> {
    let machine = Machine::new(0);
    let history = History::new(&machine.open(&undo_fs::Options::default())?);
    Ok((machine, history))
}

fn put(history: &History, path: &str, size: usize) -> Outcome {
    let mut txn = history.begin("put")?;
    Ok(txn.put(path, vec![size as u8; size]).and_then(|()| txn.commit())?)
}

/// Oldest first.
fn ids(history: &History) -> Outcome<Vec<u64>> {
    Ok(history.entries(&[])?.iter().rev().map(|entry| entry.id).collect())
}

fn early(history: &History) -> Outcome<Vec<(u64, Cause)>> {
    Ok(history.early_expiries()?.iter().map(|expiry| (expiry.number, expiry.cause)).collect())
}

#[test]
fn the_default_number_spares_a_first_day_and_then_names_what_goes() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&undo_fs::Options::default())?;
    let (history, tag) = (History::new(&store), store.archive());
    put(&history, "0", 1)?;
    store.drain()?;
    // A transaction that history begins would go through all earlier entries.
    let tag = tag.summary(1)?.ok_or("there is no entry")?.tag;
    for number in 1..1002 {
        let mut txn = store.begin();
        txn.keep(undo_fs::archive::Keep::Always, tag.clone());
        txn.mkdir(number.to_string()).and_then(|()| txn.commit())?;
    }
    machine.wait(23 * HOUR);
    assert_eq!((ids(&history)?.len(), early(&history)?), (1002, vec![]));
    machine.wait(HOUR);
    assert_eq!((ids(&history)?.len(), early(&history)?), (1000, vec![(1, Cause::Entries), (2, Cause::Entries)]));
    Ok(())
}

#[test]
fn an_entry_that_alone_is_too_large_goes_after_its_day_and_costs_no_other() -> Outcome {
    let (machine, history) = start()?;
    let mut limits = Retention::default();
    limits.bytes = 100 << 10;
    history.set_retention(limits)?;
    put(&history, "small", 1).and_then(|()| put(&history, "large", 200 << 10))?;
    machine.wait(23 * HOUR);
    assert_eq!(ids(&history)?, [1, 2]);
    machine.wait(HOUR);
    assert_eq!((ids(&history)?, early(&history)?), (vec![1], vec![(2, Cause::Bytes)]));
    machine.wait(14 * 24 * HOUR);
    assert_eq!((ids(&history)?, early(&history)?), (vec![], vec![]), "neither is news any more");
    Ok(())
}

#[test]
fn a_pin_outlasts_a_power_cut_and_a_year() -> Outcome {
    let (machine, history) = start()?;
    put(&history, "file", 1).and_then(|()| put(&history, "file", 2))?;
    history.pin(&[2])?;
    history.undo(&Request::default()).and_then(|_| history.redo(&Request::default()))?;
    put(&history, "other", 1)?;

    let machine = machine.image().restart(Crash::LOSE_ALL, 0);
    let store = machine.open(&options())?;
    let (history, mut request) = (History::new(&store), Request::default());
    store.drain()?;
    machine.wait(365 * 24 * HOUR);
    assert_eq!(ids(&history)?, [2, 3, 4]);
    request.target = Target::Entry(2);
    history.undo(&request)?;
    assert_eq!(store.read("file")?, [1]);
    Ok(())
}

#[test]
fn an_undo_that_has_committed_does_not_fail_over_the_pins() -> Outcome {
    let (machine, history) = start()?;
    put(&history, "file", 1)?;
    history.pin(&[1])?;
    let image = machine.image();
    for after in 0.. {
        let machine = image.restart(Crash::Kill, 0);
        let store = machine.open(&undo_fs::Options::default())?;
        machine.fail(Some(Fault { after, times: 1, is_full: false }));
        let undone = History::new(&store).undo(&Request::default());
        if machine.counts().faults == 0 {
            return Ok(undone.map(drop)?);
        } else if let (Err(error), Ok(names)) = (undone, store.reader().list(".")) {
            assert_eq!(names, ["file"], "after {after} calls: {error}");
        }
    }
    Ok(())
}
