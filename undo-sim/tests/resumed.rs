//! A transaction that goes back to a savepoint after a failed call, and carries on.

mod common;

use std::time::Duration;

use common::{Outcome, changes, small_tree};
use undo_fs::archive::Keep;
use undo_fs::{Op, RenameFlag, Store, Transaction};
use undo_sim::{Fault, Machine, check_disk, check_reads};

#[derive(Clone, Copy, Debug)]
enum Ending {
    Commit,
    LateRollback,
    CommitPrepared,
    RollBackPrepared,
}

impl Ending {
    /// Returns whether the changes stand.
    fn apply(self, machine: &Machine, store: &Store, mut txn: Transaction) -> Outcome<bool> {
        if matches!(self, Ending::CommitPrepared | Ending::RollBackPrepared) {
            txn.prepare("held")?;
        }
        machine.wait(Duration::from_secs(10));
        match self {
            Ending::Commit => txn.commit()?,
            Ending::LateRollback => drop(txn.rollback()?),
            Ending::CommitPrepared => store.commit_prepared("held")?,
            Ending::RollBackPrepared => drop(store.rollback_prepared("held", false)?),
        }
        Ok(matches!(self, Ending::Commit | Ending::CommitPrepared))
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// How many calls succeed before one fails.
    after: u64,
    is_kept: bool,
    tries_again: bool,
    ending: Ending,
}

/// Each way to fill a name. The first `put` uses the transaction's single, and later ones its shelf.
fn operations() -> Vec<Op> {
    let put = |path: &str| Op::Put { path: path.into(), data: "newer".into(), mode: None };
    let mut ops = changes();
    ops.extend([
        put("other"),
        put("other"),
        put("made/new"),
        Op::Link { from: "edited".into(), to: "link".into() },
        put("link"),
        Op::Symlink { path: "symlink".into(), target: "edited".into() },
        Op::Rename { from: "made/new".into(), to: "edited".into(), flag: RenameFlag::Replace },
    ]);
    ops
}

/// Returns whether a call failed.
fn run(case: Case) -> Outcome<bool> {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    if case.is_kept {
        txn.keep(Keep::Always, Vec::new());
    }
    txn.savepoint("start")?;
    machine.fail(Some(Fault { after: case.after, times: 1, is_full: true }));
    _ = txn.apply(&operations());
    machine.fail(None);
    // After a failed flush the log takes nothing more, so no transaction can carry on.
    if machine.counts().faults == 0 || machine.counts().log_faults > 0 {
        return Ok(machine.counts().faults > 0);
    }
    txn.rollback_to("start")?;
    if case.tries_again {
        txn.apply(&operations())?;
    }
    let new = machine.snapshot();
    let wanted = if case.ending.apply(&machine, &store, txn)? && case.tries_again { new } else { old };
    check_reads(store.reader(), &wanted)?;
    store.drain()?;
    check_disk(&machine, &wanted)?;
    Ok(true)
}

#[test]
fn a_full_disk_at_any_call_leaves_nothing_to_rescue_however_the_transaction_ends() -> Outcome {
    for ending in [Ending::Commit, Ending::LateRollback, Ending::CommitPrepared, Ending::RollBackPrepared] {
        for (is_kept, tries_again) in [(false, false), (false, true), (true, false), (true, true)] {
            for after in 0.. {
                let case = Case { after, is_kept, tries_again, ending };
                if !run(case).map_err(|error| format!("{case:?}: {error}"))? {
                    assert!(after > 30);
                    break;
                }
            }
        }
    }
    Ok(())
}
