//! A prepared transaction knows another program's later change exactly, with no wait for the clock.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};

use crate::support::{Fixture, assert_same};

/// Holds `work`, lets `outsider` act, and rolls back. The tree must be as it was. Returns what was rescued.
fn rescued_after(
    paths: &[&str],
    work: impl FnOnce(&mut undo_fs::Transaction) -> undo_fs::Result<()>,
    outsider: impl FnOnce(&Fixture),
) -> Vec<String> {
    let fixture = Fixture::new(paths);
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    work(&mut txn).and_then(|()| txn.prepare("held")).unwrap();
    let fixture = fixture.crash(txn);
    outsider(&fixture);
    fixture.store.rollback_prepared("held", true).unwrap();
    assert_same(&before, &fixture.on_disk(), "after the rollback");
    fixture.rescued()
}

/// Overwrites the first byte, and leaves the size and the mtime as they were.
fn edit_quietly(fixture: &Fixture, path: &str) {
    let file = fs::File::options().write(true).open(fixture.path(path)).unwrap();
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"#", 0).and_then(|()| file.set_modified(mtime)).unwrap();
}

#[test]
fn an_edit_that_keeps_the_size_and_the_mtime_is_rescued() {
    let work = |txn: &mut undo_fs::Transaction| {
        txn.append("written", "!").and_then(|()| txn.rename("written", "moved")).and_then(|()| txn.create("new", "new"))
    };
    let outsider = |fixture: &Fixture| ["moved", "new"].into_iter().for_each(|path| edit_quietly(fixture, path));
    assert_eq!(rescued_after(&["written"], work, outsider), ["#ritten!", "#ew"]);
}

#[test]
fn such_an_edit_is_rescued_from_a_new_directory_that_the_file_is_moved_into() {
    let work = |txn: &mut undo_fs::Transaction| {
        txn.create("edited", "new").and_then(|()| txn.create("only-moved", "same")).and_then(|()| txn.mkdir("dir"))
    };
    let outsider = |fixture: &Fixture| {
        edit_quietly(fixture, "edited");
        for name in ["edited", "only-moved"] {
            fs::rename(fixture.path(name), fixture.path("dir").join(name)).unwrap();
        }
    };
    assert_eq!(rescued_after(&[], work, outsider), ["#ew"]);
}

#[test]
fn such_an_edit_of_a_file_too_large_to_hash_is_rescued_too() {
    let rescued =
        rescued_after(&["f"], |txn| txn.append("f", vec![b'.'; 5 << 20]), |fixture| edit_quietly(fixture, "f"));
    assert!(matches!(&rescued[..], [copy] if copy.len() == (5 << 20) + 1 && copy.starts_with("#.")));
}

#[test]
fn a_new_link_is_no_edit() {
    let work = |txn: &mut undo_fs::Transaction| txn.append("f", "!").and_then(|()| txn.create("new", "new"));
    let link_briefly = |fixture: &Fixture, path| {
        fs::hard_link(fixture.path(path), fixture.path("l")).and_then(|()| fs::remove_file(fixture.path("l")))
    };
    assert!(
        rescued_after(&["f"], work, |fixture| ["f", "new"]
            .into_iter()
            .try_for_each(|path| link_briefly(fixture, path))
            .unwrap())
        .is_empty()
    );
}

#[test]
fn a_later_value_of_an_attribute_that_undo_restores_is_reported() {
    let outsider =
        |fixture: &Fixture| fs::set_permissions(fixture.path("f"), fs::Permissions::from_mode(0o604)).unwrap();
    let rescued = rescued_after(&["f"], |txn| txn.chmod("f", 0o777), outsider);
    assert!(matches!(&rescued[..], [note] if note.starts_with("mode 0604")), "{rescued:?}");
}

#[test]
fn edits_whose_paths_flatten_alike_are_each_kept() {
    let long = "n".repeat(250);
    let paths = ["a/b".into(), "a%b".into(), format!("c/{long}"), format!("d/{long}")];
    let paths = paths.each_ref().map(String::as_str);
    let outsider = |fixture: &Fixture| {
        for path in paths {
            fs::write(fixture.path(path), &path[..2]).unwrap();
            fs::File::open(fixture.path(path)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
    };
    let mut rescued = rescued_after(&paths, |txn| paths.iter().try_for_each(|path| txn.append(path, "!")), outsider);
    rescued.sort();
    assert_eq!(rescued, ["a%", "a/", "c/", "d/"]);
}

#[test]
fn a_new_file_that_is_edited_in_the_stash_is_rescued() {
    let fixture = Fixture::new(&[]);
    let mut txn = fixture.store.begin();
    txn.create("new", "ours").and_then(|()| txn.prepare("held")).unwrap();
    let file = fs::File::options().write(true).open(fixture.path("new")).unwrap();
    fixture.store.rollback_prepared("held", false).unwrap();
    assert!(fixture.store.work(0, &|| true) && !fixture.path("new").exists());
    file.write_all_at(b"theirs", 0).unwrap();
    fixture.store.drain().unwrap();
    assert_eq!(fixture.rescued(), ["theirs"]);
}

#[test]
fn a_file_too_large_to_hash_is_held_only_once_the_clock_has_moved_on() {
    // The clock that stamps files ticks at least this often.
    const TICK: std::time::Duration = std::time::Duration::from_millis(10);
    let fixture = Fixture::new(&["f"]);
    for round in 0..10 {
        let mut txn = fixture.store.begin();
        txn.write_at("f", "!", (5 << 20) + round).and_then(|()| txn.prepare("held")).unwrap();
        assert!(fixture.path("f").metadata().unwrap().modified().unwrap().elapsed().unwrap() > 2 * TICK);
        fixture.store.commit_prepared("held").unwrap();
    }
}

#[test]
fn an_mtime_that_the_next_transaction_sets_is_no_edit() {
    let fixture = Fixture::new(&["f"]);
    let mut held = fixture.store.begin();
    held.link("f", "g").and_then(|()| held.write_at("f", "x", 0)).and_then(|()| held.prepare("held")).unwrap();
    fixture.store.rollback_prepared("held", false).unwrap();
    let mut next = fixture.store.begin();
    next.set_mtime("f", undo_fs::Timestamp { sec: 100, nsec: 0 }).and_then(|()| next.commit()).unwrap();
    fixture.store.drain().unwrap();
    assert_eq!((fs::read(fixture.path("f")).unwrap(), fixture.rescued()), (b"f".into(), vec![]));
}
