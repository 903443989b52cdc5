//! Another program's files and attributes outlive an undo, in the tree or rescued.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use undo_fs::external::{Extent, External, Request, Subject};
use undo_fs::{ErrorKind, Op, Timestamp};

use crate::support::{Fixture, assert_same, options, xattrs};

fn mode(fixture: &Fixture, path: &str) -> u32 {
    fixture.path(path).metadata().unwrap().mode() & 0o7777
}

#[test]
fn a_file_that_the_transaction_has_moved_or_removed_is_not_thereby_its_own() {
    for removes in [false, true] {
        let fixture = Fixture::new(&["app.log"]);
        let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
        txn.mkdir("inbox").and_then(|()| txn.rename("app.log", "app.1")).unwrap();
        for path in ["inbox/mail", "app.log"] {
            fs::write(fixture.path(path), format!("their {path}")).unwrap();
            if removes { txn.unlink(path) } else { txn.rename(path, path.replace('a', "_").replace('/', "-")) }
                .unwrap();
        }
        let fixture = fixture.crash(txn);
        fixture.store.drain().unwrap();
        assert_same(&before, &fixture.on_disk(), "after the revert");
        assert_eq!(fixture.rescued(), ["their app.log", "their inbox/mail"]);
    }
}

#[test]
fn a_rollback_to_a_savepoint_rescues_what_has_taken_a_freed_name() {
    let fixture = Fixture::new(&["app.log"]);
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.savepoint("start").and_then(|()| txn.rename("app.log", "app.1")).unwrap();
    fs::write(fixture.path("app.log"), "theirs").unwrap();
    txn.rename("app.log", "app.2").and_then(|()| txn.rollback_to("start")).and_then(|()| txn.commit()).unwrap();
    fixture.store.drain().unwrap();
    assert_same(&before, &fixture.on_disk(), "after the commit");
    assert_eq!(fixture.rescued(), ["theirs"]);
}

#[test]
fn a_file_made_in_a_directory_that_is_already_stashed_is_rescued() {
    for commits in [false, true] {
        let fixture = Fixture::new(&["old/"]);
        let mut txn = fixture.store.begin();
        txn.mkdir("new").unwrap();
        let dir = fs::File::open(fixture.path(if commits { "old" } else { "new" })).unwrap();
        txn.rmdir("old").unwrap();
        if commits {
            txn.commit().unwrap();
        } else {
            txn.rollback().unwrap();
            assert!(fixture.store.work(0, &|| true) && !fixture.path("new").exists());
        }
        let flags = rustix::fs::OFlags::CREATE | rustix::fs::OFlags::WRONLY;
        rustix::io::write(rustix::fs::openat(&dir, "late", flags, 0o644.into()).unwrap(), b"theirs").unwrap();
        fixture.store.drain().unwrap();
        assert_eq!(fixture.rescued(), ["theirs"]);
    }
}

#[test]
fn an_empty_file_at_a_name_that_was_announced_and_filled_is_rescued() {
    let fixture = Fixture::new(&[]);
    let mut txn = fixture.store.begin();
    txn.mkdir("lock").and_then(|()| txn.rmdir("lock")).unwrap();
    fs::write(fixture.path("lock"), "").unwrap();
    txn.rollback_and_wait().unwrap();
    assert_eq!(fixture.rescued(), [""]);
}

#[test]
fn undo_finishes_when_what_it_would_put_back_is_gone() {
    let fixture = Fixture::new(&["a", "d/f"]);
    let mut txn = fixture.store.begin();
    txn.rename("a", "b").and_then(|()| txn.unlink("d/f")).unwrap();
    fs::remove_file(fixture.path("b")).and_then(|()| fs::remove_dir(fixture.path("d"))).unwrap();
    txn.rollback_and_wait().unwrap();
    let rescued = fixture.rescued();
    assert!(rescued[0].contains("\"a\"") && rescued[1] == "d/f", "{rescued:?}");
}

#[test]
fn attributes_are_restored_one_by_one() {
    let fixture = Fixture::new(&["f"]);
    let path = fixture.path("f");
    let set_xattr =
        |name, value: &[u8]| rustix::fs::setxattr(&path, name, value, rustix::fs::XattrFlags::empty()).unwrap();
    set_xattr("user.ours", b"old");
    let (old_mtime, mut txn) = (path.metadata().unwrap().modified().unwrap(), fixture.store.begin());
    txn.set_mtime("f", Timestamp { sec: 5, nsec: 0 }).and_then(|()| txn.set_xattr("f", "user.ours", "new")).unwrap();
    // The mode that counts is the one from before the transaction's own first change of it.
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    txn.chmod("f", 0o777).unwrap();
    set_xattr("user.theirs", b"!");
    let wanted = [("user.ours".into(), "old".into()), ("user.theirs".into(), "!".into())].into();
    let seen = fixture.store.reader().stat("f").unwrap();
    assert_eq!((seen.mode, seen.mtime, &seen.xattrs), (0o640, old_mtime.into(), &wanted));
    txn.rollback_and_wait().unwrap();
    assert_eq!(
        (mode(&fixture, "f"), path.metadata().unwrap().modified().unwrap(), xattrs(&path)),
        (0o640, old_mtime, wanted)
    );
}

#[test]
fn a_rollback_to_a_savepoint_leaves_other_attributes_too() {
    let fixture = Fixture::new(&["f"]);
    let mut txn = fixture.store.begin();
    txn.savepoint("start").and_then(|()| txn.append("f", "!")).unwrap();
    fs::set_permissions(fixture.path("f"), fs::Permissions::from_mode(0o604)).unwrap();
    txn.rollback_to("start").and_then(|()| txn.commit()).unwrap();
    assert_eq!((mode(&fixture, "f"), fixture.store.read("f").unwrap()), (0o604, b"f".into()));
}

#[test]
fn a_command_cannot_build_on_a_change_that_was_undone_since_it_began() {
    let fixture = Fixture::new(&["edited", "other"]);
    let [mut first, mut second] = [(); 2].map(|()| fixture.store.begin());
    second.heartbeat().unwrap();
    first.append("edited", "!").and_then(|()| first.rollback_and_wait()).unwrap();
    second.request(&Request::Expose(Subject::Path("other".into()), Extent::Content)).unwrap();
    let failure = second.request(&Request::Apply(Op::Unlink { path: "edited".into() })).unwrap_err();
    assert_eq!(std::io::Error::from(failure).downcast::<undo_fs::Error>().unwrap().kind(), ErrorKind::Conflict);
    assert_eq!(second.commit().unwrap_err().kind(), ErrorKind::TransactionFailed);
}

#[test]
fn no_revert_begins_while_a_command_holds_its_lock() {
    let Fixture { store, dir } = Fixture::new(&["f"]);
    let mut txn = store.begin();
    let lock = undo_fs::external::CommandLock::hold(dir.path(), txn.xid()).unwrap();
    txn.append("f", "!").unwrap();
    drop((txn, store));
    let store = options().open(&dir).unwrap();
    assert!(store.work(0, &|| true));
    assert_eq!(store.begin().append("f", "?").unwrap_err().kind(), ErrorKind::LockTimeout);
    assert_eq!((fs::read(dir.path().join("f")).unwrap(), store.read("f").unwrap()), (b"f!".into(), b"f".into()));
    drop(lock);
    store.drain().unwrap();
    assert_eq!(fs::read(dir.path().join("f")).unwrap(), b"f");
}

#[test]
fn a_rollback_to_a_savepoint_rescues_a_file_in_a_new_directory_at_once() {
    let fixture = Fixture::new(&[]);
    let mut txn = fixture.store.begin();
    txn.savepoint("start").and_then(|()| txn.mkdir("inbox")).unwrap();
    fs::write(fixture.path("inbox/mail"), "theirs").unwrap();
    txn.rollback_to("start").unwrap();
    assert_eq!(fixture.rescued(), ["theirs"]);
}
