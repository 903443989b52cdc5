//! Changes that another program makes with the transaction's leave.

mod common;

use common::{Outcome, small_tree, survives_as};
use undo_fs::{Extent, Op};

#[test]
fn a_commit_syncs_an_exposed_file_that_was_written_after_an_earlier_sync() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.write_at("edited", vec![1; 2 << 20], 0)?;
    txn.commit()?;

    let mut txn = store.begin();
    txn.attempt(&Op::Expose { path: "other".into(), extent: Extent::Content })?;
    // So much undo makes the transaction sync what it has changed so far.
    txn.attempt(&Op::Expose { path: "edited".into(), extent: Extent::Content })?;
    machine.node("other")?.write_at(b"late", 0)?;
    txn.commit()?;
    survives_as(&machine, &machine.snapshot())
}
