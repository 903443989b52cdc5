//! A rollback that gives the present time to files whose bytes it changes.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use crate::support::{Fixture, Tree, options};

const REDATED: [&str; 4] = ["cut", "one", "replaced", "written"];

/// Prepares changes of every kind as "gid". Returns the tree as it was before.
fn hold(fixture: &Fixture) -> Tree {
    fs::write(fixture.path("written"), [7; 20_000]).unwrap();
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.write_at("written", [8; 20_000], 0).unwrap();
    txn.truncate("cut", 1).unwrap();
    txn.chmod("replaced", 0o600).and_then(|()| txn.put("replaced", "REPLACED")).unwrap();
    txn.rename("two", "one").and_then(|()| txn.unlink("removed")).unwrap();
    txn.write_at("same", "same", 0).unwrap();
    txn.prepare("gid").unwrap();
    before
}

fn fixture() -> Fixture {
    Fixture::new(&["cut", "one", "removed", "replaced", "same", "two"])
}

/// `before`, with the mtimes that `REDATED` have now, each of which must be later.
fn redated(fixture: &Fixture, mut before: Tree) -> Tree {
    let now = fixture.on_disk();
    for path in REDATED.map(Path::new) {
        assert!(now[path].mtime > before[path].mtime, "{path:?}");
        before.get_mut(path).unwrap().mtime = now[path].mtime;
    }
    before
}

#[test]
fn only_a_rollback_that_asks_gives_the_present_time() {
    let fixture = fixture();
    let before = hold(&fixture);
    fixture.store.rollback_prepared("gid", false).unwrap();
    fixture.assert_settles_to(&before);

    let before = hold(&fixture);
    fixture.store.rollback_prepared_with_mtimes("gid", true, false).unwrap();
    fixture.assert_settles_to(&redated(&fixture, before));
}

#[test]
fn a_writer_that_comes_before_the_revert_finds_the_present_time() {
    let fixture = fixture();
    let before = hold(&fixture);
    fixture.store.rollback_prepared_with_mtimes("gid", false, false).unwrap();
    fixture.commit(|txn| REDATED.into_iter().try_for_each(|path| txn.lock(path)));
    fixture.assert_settles_to(&redated(&fixture, before));
}

#[test]
fn undo_knows_its_own_mtimes_after_a_crash_at_any_record() {
    for records in 1.. {
        let fixture = fixture();
        let before = hold(&fixture);
        fixture.store.rollback_prepared_with_mtimes("gid", false, false).unwrap();
        let log = tempfile::tempdir().unwrap();
        let copy_log = |from: &Path, to: &Path| {
            for name in fs::read_dir(from).unwrap().map(|entry| entry.unwrap().file_name()) {
                if !name.to_string_lossy().starts_with("ballast") {
                    fs::copy(from.join(&name), to.join(&name)).unwrap();
                }
            }
        };
        // The log is saved in the middle of the slice, so it lacks the marks and the progress that are not yet written.
        let asked = Cell::new(0);
        fixture.store.work(0, &|| {
            if asked.replace(asked.get() + 1) == records {
                copy_log(&fixture.path(".undo/log"), log.path());
            }
            asked.get() <= records
        });
        if asked.get() <= records {
            assert!(records > 10, "the revert was interrupted only {records} times");
            break;
        }
        let (Fixture { store, dir }, live) = (fixture, ".undo/log");
        drop(store);
        fs::remove_dir_all(dir.path().join(live)).and_then(|()| fs::create_dir(dir.path().join(live))).unwrap();
        copy_log(log.path(), &dir.path().join(live));

        let fixture = Fixture { store: options().open(&dir).unwrap(), dir };
        fixture.store.drain().unwrap();
        // After a crash, a file that was rewritten with its own bytes cannot be told from one that undo has restored.
        let (mut want, same) = (redated(&fixture, before), Path::new("same"));
        want.get_mut(same).unwrap().mtime = fixture.on_disk()[same].mtime;
        fixture.assert_settles_to(&want);
    }
}

#[test]
fn another_programs_edit_is_still_rescued() {
    let fixture = fixture();
    hold(&fixture);
    fs::write(fixture.path("written"), "theirs").unwrap();
    fixture.store.rollback_prepared_with_mtimes("gid", true, false).unwrap();
    assert_eq!(fixture.rescued(), ["theirs"]);
    assert_eq!(fs::read(fixture.path("written")).unwrap(), [7; 20_000]);
}
