//! Another program edits a transaction's file at once, with no time between.

mod common;

use std::time::Duration;

use common::{Outcome, rescued_texts, small_tree};
use undo_fs::archive::Keep;
use undo_fs::{Result, Timestamp, Transaction};
use undo_sim::{Machine, check_disk};

const EDIT: &[u8] = b"theirs";

/// Each leaves the transaction's file at `other`.
const WRITES: [fn(&mut Transaction) -> Result<()>; 6] = [
    |txn| txn.write_at("other", "our own bytes", 0),
    |txn| txn.truncate("other", 9000),
    |txn| txn.put("other", "our own bytes"),
    |txn| txn.unlink("other").and_then(|()| txn.create("other", "our own bytes")),
    |txn| txn.append("edited", "ours").and_then(|()| txn.rename("edited", "other")),
    |txn| txn.append("other", "our own bytes").and_then(|()| txn.set_mtime("other", Timestamp { sec: 5, nsec: 0 })),
];

/// What the transaction goes on to do after the edit. None overwrites it.
const SEQUELS: [fn(&mut Transaction) -> Result<()>; 5] = [
    |_| Ok(()),
    |txn| txn.append("other", "more"),
    |txn| txn.set_mtime("other", Timestamp { sec: 7, nsec: 0 }),
    |txn| txn.rename("other", "dir/moved"),
    |txn| txn.unlink("other"),
];

#[derive(Clone, Copy, Debug)]
enum Ending {
    Rollback,
    KeptRollback,
    SavepointAndCommit,
    SavepointAndRollback,
    HeldRollback,
}

/// Returns the texts that are rescued.
fn run(write: usize, sequel: usize, ending: Ending, edit: impl Fn(&Machine) -> Outcome) -> Outcome<Vec<Vec<u8>>> {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    if matches!(ending, Ending::KeptRollback) {
        txn.keep(Keep::Always, Vec::new());
    }
    txn.savepoint("start")?;
    WRITES[write](&mut txn)?;
    machine.wait(Duration::from_millis(1));
    edit(&machine)?;
    machine.wait(Duration::from_millis(1));
    SEQUELS[sequel](&mut txn)?;
    match ending {
        Ending::Rollback | Ending::KeptRollback => drop(txn.rollback()?),
        Ending::SavepointAndCommit => txn.rollback_to("start").and_then(|()| txn.commit())?,
        Ending::SavepointAndRollback => drop(txn.rollback_to("start").and_then(|()| txn.rollback())?),
        Ending::HeldRollback => drop(txn.prepare("held").and_then(|()| store.rollback_prepared("held", false))?),
    }
    store.drain()?;
    let texts = rescued_texts(&machine, &store)?;
    if texts.is_empty() {
        check_disk(&machine, &old)?;
    }
    Ok(texts)
}

fn cases() -> impl Iterator<Item = (usize, usize, Ending)> {
    use Ending::*;
    let endings = [Rollback, KeptRollback, SavepointAndCommit, SavepointAndRollback, HeldRollback];
    let pairs = (0..WRITES.len()).flat_map(|write| (0..SEQUELS.len()).map(move |sequel| (write, sequel)));
    pairs.flat_map(move |(write, sequel)| endings.map(|ending| (write, sequel, ending)))
}

#[test]
fn the_edit_is_rescued_once() -> Outcome {
    for case @ (write, sequel, ending) in cases() {
        let texts = run(write, sequel, ending, |machine| Ok(machine.node("other")?.write_at(EDIT, 0)?))?;
        assert!(matches!(&texts[..], [text] if text.starts_with(EDIT)), "{case:?}: {} are rescued", texts.len());
    }
    Ok(())
}

#[test]
fn without_an_edit_nothing_is_rescued() -> Outcome {
    for case @ (write, sequel, ending) in cases() {
        assert_eq!(run(write, sequel, ending, |_| Ok(()))?.len(), 0, "{case:?}");
    }
    Ok(())
}

#[test]
fn one_edit_is_found_among_more_files_than_memory_holds() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    (0..300).try_for_each(|number| txn.create(format!("new{number}"), "our own bytes"))?;
    machine.wait(Duration::from_millis(1));
    machine.node("new7")?.write_at(EDIT, 0)?;
    txn.rollback_and_wait()?;
    store.drain()?;
    assert_eq!(rescued_texts(&machine, &store)?, [b"theirsn bytes"]);
    Ok(())
}
