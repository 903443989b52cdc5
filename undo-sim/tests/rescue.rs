//! Undo tells the transaction's own work from other programs'.

mod common;

use std::time::Duration;

use common::{Outcome, options, recovers_to, restarts, small_tree};
use undo_sim::check_disk;

#[test]
fn a_file_made_in_a_slot_that_was_logged_slices_earlier_is_still_known_as_ours() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.unlink("removed")?;
    (0..5).try_for_each(|number| txn.create(format!("filler{number}"), ""))?;
    txn.create("removed", "again")?;
    txn.rollback_and_wait()?;
    Ok(check_disk(&machine, &old)?)
}

#[test]
fn a_commit_made_while_a_transaction_idled_is_not_taken_for_a_later_edit() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut idler = store.begin();
    idler.chmod("other", 0o644)?;
    machine.wait(Duration::from_secs(60));
    let mut txn = store.begin();
    txn.append("edited", "committed")?;
    txn.commit()?;
    machine.wait(Duration::from_secs(60));
    let old = machine.snapshot();
    machine.capture(1.0);
    idler.write_at("edited", vec![1; 9000], 0)?;
    restarts(&machine.captured()).try_for_each(|machine| recovers_to(&machine, &old))
}

#[test]
fn an_edit_made_between_a_crash_and_its_recovery_is_kept() -> Outcome {
    let (machine, store) = small_tree()?;
    store.begin().write_at("other", "ours", 0)?;
    for machine in restarts(&[machine.image()]) {
        machine.wait(Duration::from_secs(60));
        machine.node("other")?.write_at(b"theirs", 0)?;
        machine.wait(Duration::from_secs(60));
        let store = machine.open(&options())?;
        store.drain()?;
        let (kept, mut text) = (store.rescued()?, [0; 6]);
        assert_eq!((store.read("other")?, kept.len()), (b"other".into(), 1));
        machine.node(&kept[0].to_string_lossy())?.read_at(&mut text, 0)?;
        assert_eq!(&text, b"theirs");
    }
    Ok(())
}
