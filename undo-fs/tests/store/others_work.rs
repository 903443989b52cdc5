//! Undo never destroys what is not its transaction's.

use std::fs;
use std::time::Duration;

use undo_fs::ErrorKind;

use crate::support::{Fixture, assert_same, options};

#[test]
fn one_commits_and_one_aborts_in_the_same_directory() {
    let fixture = Fixture::new(&["d/a", "d/b"]);
    let (mut loser, mut winner) = (fixture.store.begin(), fixture.store.begin());
    loser.put("d/a", "lost").and_then(|()| loser.create("d/x", "lost")).unwrap();
    winner.put("d/b", "won").and_then(|()| winner.create("d/y", "won")).unwrap();
    winner.commit().and_then(|()| loser.rollback_and_wait()).unwrap();
    let data: Vec<_> = fixture.on_disk().into_values().map(|facts| String::from_utf8(facts.data).unwrap()).collect();
    assert_eq!(data, ["", "d/a", "won", "won"]);
}

#[test]
fn a_plain_programs_files_are_rescued() {
    let fixture = Fixture::new(&["old"]);
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.mkdir_all("new/deep")
        .and_then(|()| txn.create("new/deep/ours", "ours"))
        .and_then(|()| txn.unlink("old"))
        .unwrap();
    fs::write(fixture.path("new/deep/theirs"), "in a new directory").unwrap();
    fs::write(fixture.path("old"), "at a freed name").unwrap();
    txn.rollback_and_wait().unwrap();
    assert_same(&before, &fixture.on_disk(), "after the rollback");
    assert_eq!(fixture.rescued(), ["in a new directory", "at a freed name"]);
    assert!(fixture.store.rescued().unwrap()[0].ends_with("new%deep%theirs"));
}

#[test]
fn a_displaced_file_is_rescued_if_its_other_link_is_one_that_a_transaction_takes_back() {
    for is_taken_back_first in [true, false] {
        let fixture = Fixture::new(&["a"]);
        let (mut mover, mut linker) = (fixture.store.begin(), fixture.store.begin());
        mover.rename("a", "b").and_then(|()| mover.rollback()).unwrap();
        linker.savepoint("start").and_then(|()| linker.link("a", "c")).unwrap();
        // Undo has put the file back for the linker, and has yet to see to it that `b` is free.
        fs::rename(fixture.path("a"), fixture.path("b")).unwrap();
        if !is_taken_back_first {
            fixture.store.drain().unwrap();
        }
        linker.rollback_to("start").and_then(|()| linker.commit()).and_then(|()| fixture.store.drain()).unwrap();
        assert_eq!(fixture.rescued(), ["a"], "{is_taken_back_first}");
    }
}

#[test]
fn what_was_moved_into_another_programs_directory_comes_back_though_that_is_displaced_first() {
    let fixture = Fixture::new(&["a/x", "c/y"]);
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.rename("a", "b").unwrap();
    fs::create_dir(fixture.path("a")).and_then(|()| fs::write(fixture.path("a/theirs"), "theirs")).unwrap();
    txn.rename("c", "a/c").and_then(|()| txn.rollback()).unwrap();
    // This has the name `a` restored out of turn. After the restart, nothing remembers where its occupant went.
    let mut writer = fixture.store.begin();
    writer.chmod("a/x", 0o600).unwrap();
    let fixture = fixture.crash(writer);
    fixture.store.drain().unwrap();
    assert_same(&before, &fixture.on_disk(), "after the recovery");
    let [rescued] = &fixture.store.rescued().unwrap()[..] else { panic!("{:?}", fixture.store.rescued()) };
    assert_eq!(fs::read_dir(fixture.dir.path().join(rescued)).unwrap().count(), 1);
}

#[test]
fn edits_between_a_crash_and_its_recovery_are_kept() {
    let fixture = Fixture::new(&["chmodded", "put", "unedited", "written"]);
    let (mut want, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.append("written", "!").and_then(|()| txn.append("unedited", "!")).unwrap();
    txn.put("put", "ours").and_then(|()| txn.chmod("chmodded", 0o600)).unwrap();
    let Fixture { store, dir } = fixture;
    drop((txn, store));
    // Late enough for the mtime to show an edit.
    std::thread::sleep(Duration::from_millis(3200));
    for name in ["chmodded", "put", "written"] {
        fs::write(dir.path().join(name), format!("edit of {name}")).unwrap();
    }
    // As `cp -p` leaves it. Nothing shows that edit, so it is kept without being named.
    let copied = fs::File::options().write(true).open(dir.path().join("written")).unwrap();
    copied.set_modified(std::time::UNIX_EPOCH).unwrap();
    let fixture = Fixture { store: options().open(&dir).unwrap(), dir };
    fixture.store.drain().unwrap();
    assert_eq!(fixture.rescued(), ["edit of put"]);
    let discarded = fs::read_dir(undo_home::discarded_dir(fixture.dir.path()).unwrap()).unwrap();
    let mut copies = discarded.filter_map(|dir| fs::read(dir.unwrap().path().join("written")).ok());
    assert!(copies.any(|copy| copy == b"edit of written"));
    // Undo has only the mode to restore there, so the edit stays in place.
    let (got, chmodded) = (fixture.on_disk(), want.first_entry().unwrap().into_mut());
    (chmodded.data, chmodded.mtime) = ("edit of chmodded".into(), got.values().next().unwrap().mtime);
    assert_same(&want, &got, "after recovery");
}

#[test]
fn a_root_has_one_owner_and_none_is_made_within_it() {
    let fixture = Fixture::new(&["sub/"]);
    assert_eq!(options().open(&fixture.dir).unwrap_err().kind(), ErrorKind::Busy);
    for inner in ["sub", "sub/not/yet"] {
        assert!(options().open(fixture.path(inner)).unwrap_err().to_string().contains("within the root"));
    }
    assert_eq!(fs::read_dir(fixture.path("sub")).unwrap().count(), 0);
}

#[test]
fn a_copy_of_a_tree_opens_unless_it_has_unfinished_work() {
    let (fixture, copies) = (Fixture::new(&["a"]), tempfile::tempdir().unwrap());
    let copy = |name: &str| {
        let to = copies.path().join(name);
        assert!(std::process::Command::new("cp").arg("-a").args([fixture.dir.path(), &to]).status().unwrap().success());
        options().open(to)
    };
    fixture.commit(|txn| txn.put("a", "new"));
    assert_eq!(copy("clean").unwrap().read("a").unwrap(), b"new");
    let mut txn = fixture.store.begin();
    txn.unlink("a").unwrap();
    assert!(copy("unfinished").unwrap_err().to_string().contains("this is a copy"));
}

#[test]
fn a_root_does_not_reach_into_a_store_that_was_there_first() {
    let dir = tempfile::tempdir().unwrap();
    drop(options().open(dir.path().join("inner")).unwrap());
    let outer = options().open(&dir).unwrap();
    for path in ["inner/f", "inner/.undo/format"] {
        assert_eq!(outer.begin().put(path, "").unwrap_err().kind(), ErrorKind::OutsideRoot);
    }
    let inner = options().open(dir.path().join("inner")).unwrap();
    let mut txn = inner.begin();
    txn.put("f", "new").and_then(|()| txn.commit()).unwrap();
    assert_eq!(outer.read("inner/f").unwrap(), b"new");
}

#[test]
fn a_file_that_left_with_its_directory_is_reported() {
    let fixture = Fixture::new(&["d/"]);
    let mut txn = fixture.store.begin();
    txn.create("d/new", "").unwrap();
    fs::rename(fixture.path("d"), fixture.path("e")).unwrap();
    let fixture = fixture.crash(txn);
    fixture.store.drain().unwrap();
    assert!(fixture.rescued()[0].contains("\"new\""));
}
