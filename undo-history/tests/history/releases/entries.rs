//! The entries of format 2 can be listed, read and taken back.

use undo_fs::{Change, ChangeKind};
use undo_history::{Entry, Error, Kind, Side, Target};

use super::Case;
use crate::support::request;

const FORGOTTEN: u64 = 2;
const ROLLED_BACK: u64 = 12;
const UNDONE_IN_PART: u64 = 16;
/// It is the undo of the entry before it.
const NEWEST: u64 = 19;

fn open() -> Case {
    Case::open(2, "history")
}

/// Newest first.
fn numbers() -> impl Iterator<Item = u64> {
    (1..=NEWEST).rev().filter(|&id| id != FORGOTTEN)
}

fn describe_entry(Entry { id, time, kind, is_undone, counts, label, is_damaged, .. }: &Entry) -> String {
    assert!(!is_damaged, "@{id} is damaged");
    let effect = if *is_undone { "undone" } else { "in effect" };
    let counts = format!("+{} ~{} >{} -{}", counts.added, counts.modified, counts.renamed, counts.removed);
    format!("@{id} {} {kind:?} {effect} {counts} {label}\n", time.sec)
}

fn describe_change(change: &Change) -> String {
    match &change.kind {
        ChangeKind::Renamed(from) => format!("renamed {} {}\n", from.display(), change.path.display()),
        kind => format!("{} {}\n", format!("{kind:?}").to_lowercase(), change.path.display()),
    }
}

#[test]
fn the_entries_and_the_limits_are_as_the_release_listed_them() {
    let case = open();
    let listed: String = case.history.entries(&[]).unwrap().iter().map(describe_entry).collect();
    assert_eq!(listed, case.recorded("entries"));
    let at_path = case.history.entries(&["appended".into()]).unwrap();
    assert_eq!(at_path.iter().map(|entry| entry.id).collect::<Vec<_>>(), [15, 14, 13, 5]);
    let limits = case.history.retention().unwrap();
    assert_eq!((limits.days, limits.entries, limits.bytes), (365_000, 500, 1 << 30));
}

#[test]
fn each_entry_has_the_changes_that_the_release_listed() {
    let case = open();
    for id in numbers() {
        let listed: String = case.history.changes(id).unwrap().iter().map(describe_change).collect();
        // The release also listed what a tree held that was removed whole. Its directory now stands for that.
        let recorded = case.recorded(&format!("{id}.changes"));
        let recorded: String =
            recorded.split_inclusive('\n').filter(|line| id != 11 || !line.contains("planned/")).collect();
        assert_eq!(listed, recorded, "@{id}");
    }
}

#[test]
fn each_entry_shows_the_trees_before_and_after_it() {
    let case = open();
    numbers().for_each(|id| case.assert_states(id));
}

#[test]
fn each_entry_can_be_taken_back_in_turn() {
    let case = open();
    let entries = case.history.entries(&[]).unwrap();
    assert!(entries.iter().map(|entry| entry.id).eq(numbers()));
    for Entry { id, kind, .. } in entries {
        match kind {
            Kind::Undo => case.redo(Target::Entry(id)),
            Kind::RolledBack => {
                case.redo(Target::Entry(id));
                case.assert_tree(id, Side::After);
                case.undo(Target::Entry(id));
            }
            _ => case.undo(Target::Entry(id)),
        }
        case.assert_tree(id, Side::Before);
    }
    assert!(case.store.root().join("forgotten").exists());
}

#[test]
fn repeated_undo_goes_back_through_the_commits_and_repeated_redo_forward() {
    let case = open();
    // The newest commit is undone already. Entry 13 was undone and redone, and 14 and 15 are the entries of that.
    let commits: Vec<u64> = [UNDONE_IN_PART, 13].into_iter().chain(numbers().filter(|&id| id < ROLLED_BACK)).collect();
    for &id in &commits {
        case.undo(Target::Newest);
        case.assert_tree(id, Side::Before);
    }
    for &id in commits.iter().rev() {
        case.redo(Target::Newest);
        // Only what the partial undo had left comes back.
        case.assert_tree(if id == UNDONE_IN_PART { id + 1 } else { id }, Side::After);
    }
    case.redo(Target::Newest);
    case.assert_tree(NEWEST - 1, Side::After);
}

#[test]
fn old_entries_and_a_new_one_are_undone_together() {
    let case = open();
    let mut txn = case.history.begin("new").unwrap();
    txn.append("appended", "new\n").and_then(|()| txn.write_at("large-patched", "new", 4999)).unwrap();
    txn.remove_tree("new").and_then(|()| txn.commit()).unwrap();
    assert_eq!(case.history.entries(&[]).unwrap()[0].id, NEWEST + 1);

    let over_the_gap = case.history.undo(&request(Target::Since(1), &[]));
    assert!(matches!(over_the_gap, Err(Error::Gap(FORGOTTEN))), "{over_the_gap:?}");
    case.undo(Target::Since(FORGOTTEN + 1));
    case.assert_tree(FORGOTTEN + 1, Side::Before);
    case.redo(Target::Newest);
    case.undo(Target::Entry(NEWEST + 1));
    case.assert_tree(NEWEST, Side::After);
}

#[test]
fn the_entries_can_be_forgotten() {
    let case = open();
    assert_eq!(case.history.forget_all().unwrap().len(), numbers().count());
    assert_eq!(case.history.entries(&[]).unwrap(), []);
    case.assert_tree(NEWEST, Side::After);
}
