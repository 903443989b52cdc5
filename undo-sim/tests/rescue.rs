//! Undo tells the transaction's own work from other programs'.

mod common;

use std::time::Duration;

use undo_disk::Disk;
use undo_fs::{RenameFlag, Store, Timestamp};
use undo_sim::{Crash, Machine, check_disk};

use common::{Outcome, options, recovers_to, restarts, small_tree};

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

fn has_rescued(machine: &Machine, store: &Store, start: &[u8]) -> Outcome<bool> {
    for path in store.rescued()? {
        let mut found = vec![0; start.len()];
        machine.node(&path.to_string_lossy())?.read_at(&mut found, 0)?;
        if found == start {
            return Ok(true);
        }
    }
    Ok(false)
}

#[test]
fn a_later_transaction_that_sets_the_mtime_does_not_hide_an_edit() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut aborted = store.begin();
    aborted.write_at("other", "ours", 0)?;
    aborted.rollback()?;
    machine.wait(Duration::from_secs(60));
    let mut dater = store.begin();
    dater.set_mtime("other", Timestamp { sec: 5, nsec: 0 })?;
    machine.node("other")?.write_at(b"theirs", 0)?;
    dater.rollback()?;
    store.drain()?;
    assert_eq!(store.read("other")?, b"theirs");
    Ok(())
}

#[test]
fn old_bytes_are_rescued_if_their_file_was_missing_when_its_size_was_due() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut aborted = store.begin();
    aborted.truncate("other", 1)?;
    aborted.rollback()?;
    machine.root().rename(b"other", &*machine.root(), b"moved", RenameFlag::NoReplace)?;
    // The rename has the size restored, for which the file is not found. It then logs where the file is.
    let mut mover = store.begin();
    mover.rename("moved", "again")?;
    mover.commit()?;
    store.drain()?;
    assert!(store.read("again")? == b"other" || has_rescued(&machine, &store, b"other")?);
    Ok(())
}

#[test]
fn a_removal_that_a_savepoint_has_undone_does_not_doom_a_later_file() -> Outcome {
    for is_made in [false, true] {
        let (machine, store) = small_tree()?;
        let (mut txn, path) = (store.begin(), if is_made { "made" } else { "dir/sub" });
        txn.savepoint("start")?;
        txn.mkdir_all(path)?;
        let dir = machine.node(path)?;
        txn.remove_tree(path)?;
        txn.rollback_to("start")?;
        if !is_made {
            txn.unlink("dir/sub/deep").and_then(|()| txn.rmdir(path))?;
        }
        txn.commit()?;
        let late = dir.make_file(0o644)?;
        late.write_at(b"theirs", 0).and_then(|()| dir.link(b"late", &*late))?;
        store.drain()?;
        assert!(has_rescued(&machine, &store, b"theirs")?);
    }
    Ok(())
}

#[test]
fn undo_after_an_idle_spell_does_not_take_its_own_work_for_an_edit() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.write_at("other", "ours", 0).and_then(|()| txn.create("new", "ours"))?;
    machine.wait(Duration::from_secs(60));
    // This logs the time, and nothing that needs a flush.
    assert!(txn.unlink("missing").is_err());
    machine.capture(1.0);
    txn.rollback_and_wait()?;
    for machine in restarts(&machine.captured()) {
        machine.wait(Duration::from_secs(60));
        recovers_to(&machine, &old)?;
    }
    Ok(())
}

#[test]
fn undo_that_begins_promptly_and_goes_on_late_does_not_take_its_own_work_for_an_edit() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.create("new", "ours").and_then(|()| txn.link("new", "link"))?;
    txn.chmod("edited", 0o600).and_then(|()| txn.rollback())?;
    // A writer begins the undo and fails, so nothing flushes the log.
    machine.freeze(&["edited"]);
    assert!(store.begin().chmod("edited", 0o400).is_err());
    machine.freeze(&[]);
    machine.wait(Duration::from_secs(60));
    machine.capture(1.0);
    store.drain()?;
    restarts(&machine.captured()).try_for_each(|machine| {
        machine.wait(Duration::from_secs(60));
        recovers_to(&machine, &old)
    })
}

#[test]
fn every_old_xattr_of_a_file_that_cannot_be_found_is_rescued() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.set_xattr("other", "user.a", "first").and_then(|()| txn.set_xattr("other", "user.b", "second"))?;
    txn.commit()?;
    let mut txn = store.begin();
    txn.remove_xattr("other", "user.a").and_then(|()| txn.remove_xattr("other", "user.b"))?;
    let machine = machine.image().restart(Crash::Kill, 0);
    let root = machine.node(".")?;
    root.rename(b"other", &*root, b"elsewhere", RenameFlag::Replace)?;

    let store = machine.open(&options())?;
    store.drain()?;
    let [path] = &store.rescued()?[..] else { panic!("{:?}", store.rescued()) };
    let mut text = vec![0; 999];
    machine.node(&path.to_string_lossy())?.read_at(&mut text, 0)?;
    let text = String::from_utf8(text)?;
    assert!(text.contains(r#"user.a="first", user.b="second""#), "{text}");
    Ok(())
}
