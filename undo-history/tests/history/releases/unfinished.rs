//! Work that a release held, or was killed in the middle of, ends as it would have there.

use undo_fs::Phase;
use undo_history::{Kind, Side, Target};

use super::{Case, listing};

const FORMATS: [u32; 2] = [1, 2];
/// Each case has one transaction, so this is also the number of its entry.
const WORK: u64 = 1;

/// Checks that the transaction is in `phase`, and that the store reads right before any of it is finished.
fn open(format: u32, name: &'static str, phase: Phase) -> Case {
    let case = Case::open(format, name);
    assert_eq!(case.store.status().transactions.iter().map(|txn| txn.phase).collect::<Vec<_>>(), [phase], "{name}");
    let committed = if phase == Phase::Committed { Side::After } else { Side::Before };
    case.assert_lists(&listing::of_state(case.store.reader()), WORK, committed);
    case
}

/// Finishes the transaction, and checks the tree and the entry that it leaves.
fn assert_ends_as(case: &Case, format: u32, kind: Kind) {
    let is_committed = kind == Kind::Committed;
    case.assert_tree(WORK, if is_committed { Side::After } else { Side::Before });
    assert!(case.store.status().transactions.is_empty(), "{}", case.name);
    let entries = case.history.entries(&[]).unwrap();
    let entries: Vec<_> = entries.iter().map(|entry| (entry.id, entry.kind, &*entry.label)).collect();
    if format == 1 {
        // That release had no history.
        return assert_eq!(entries, [], "{}", case.name);
    }
    assert_eq!(entries, [(WORK, kind, "work")], "{}", case.name);
    case.assert_states(WORK);
    if !is_committed {
        case.redo(Target::Newest);
        case.assert_tree(WORK, Side::After);
    }
    case.undo(Target::Newest);
    case.assert_tree(WORK, Side::Before);
    case.redo(Target::Newest);
    case.assert_tree(WORK, Side::After);
}

#[test]
fn held_work_can_be_committed() {
    for format in FORMATS {
        let case = open(format, "held", Phase::Prepared);
        case.assert_lists(&listing::of_state(case.store.prepared_reader("work")), WORK, Side::After);
        case.store.commit_prepared("work").unwrap();
        assert_ends_as(&case, format, Kind::Committed);
    }
}

#[test]
fn held_work_can_be_rolled_back() {
    for format in FORMATS {
        let case = open(format, "held", Phase::Prepared);
        case.store.rollback_prepared("work", true).unwrap();
        assert_ends_as(&case, format, Kind::RolledBack);
    }
}

#[test]
fn work_that_was_killed_while_open_is_rolled_back() {
    for format in FORMATS {
        assert_ends_as(&open(format, "killed_open", Phase::Aborted), format, Kind::RolledBack);
    }
}

#[test]
fn a_revert_that_was_killed_is_finished() {
    for format in FORMATS {
        assert_ends_as(&open(format, "killed_reverting", Phase::Aborted), format, Kind::RolledBack);
    }
}

#[test]
fn a_commit_whose_purge_was_killed_is_finished() {
    for (format, name) in [(1, "unpurged"), (2, "unpurged"), (2, "manifest_written"), (2, "only_manifest_left")] {
        assert_ends_as(&open(format, name, Phase::Committed), format, Kind::Committed);
    }
}
