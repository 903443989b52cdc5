//! Rare meetings of another program's work with undo, each of which random workloads need many seeds to reach.

mod common;

use std::time::Duration;

use undo_fs::RenameFlag;
use undo_fs::archive::Keep;
use undo_home::STORE_DIR;
use undo_sim::{Crash, Machine};

use common::{Outcome, options, recovers_to, rescued_texts, restarts, small_tree};

fn move_directly(machine: &Machine, [from_dir, from]: [&str; 2], [to_dir, to]: [&str; 2]) -> Outcome {
    let (from_dir, to_dir) = (machine.node(from_dir)?, machine.node(to_dir)?);
    Ok(from_dir.rename(from.as_bytes(), &*to_dir, to.as_bytes(), RenameFlag::NoReplace)?)
}

fn create_directly(machine: &Machine, dir: &str, name: &str, text: &str) -> Outcome {
    let dir = machine.node(dir)?;
    let file = dir.make_file(0o644)?;
    Ok(file.write_at(text.as_bytes(), 0).and_then(|()| dir.link(name.as_bytes(), &*file))?)
}

#[test]
fn another_programs_directory_is_rescued_from_a_kept_rollback_and_not_left_to_expire() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.keep(Keep::Always, Vec::new());
    txn.mkdir("made")?;
    machine.node("made")?.make_dir(b"theirs", 0o755)?;
    create_directly(&machine, "made/theirs", "file", "their text")?;
    txn.rollback_and_wait()?;
    store.drain()?;
    assert_eq!(rescued_texts(&machine, &store)?, [b"their text"]);
    Ok(())
}

#[test]
fn a_held_file_that_is_out_of_sight_when_it_is_sealed_keeps_a_later_edit() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.write_at("other", "our own bytes", 0)?;
    move_directly(&machine, [".", "other"], ["dir", "away"])?;
    txn.prepare("held")?;
    let machine = machine.image().restart(Crash::Kill, 0);
    let store = machine.open(&options())?;
    move_directly(&machine, ["dir", "away"], [".", "other"])?;
    machine.node("other")?.write_at(b"theirs", 0)?;
    store.rollback_prepared("held", true)?;
    store.drain()?;
    assert!(rescued_texts(&machine, &store)?.contains(&b"theirsn bytes".into()));
    Ok(())
}

#[test]
fn undo_finishes_when_a_directory_is_due_back_in_one_that_another_program_has_moved_into_it() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.rename("dir/sub", "sub")?;
    move_directly(&machine, [".", "dir"], ["sub", "dir"])?;
    // This tells undo where `dir` is now.
    txn.chmod("sub/dir/inner", 0o600)?;
    txn.rollback()?;
    store.drain()?;
    assert!(store.status().transactions.is_empty());
    let in_tree = machine.snapshot();
    let is_kept = |text: &str| -> Outcome<bool> {
        let paths = ["sub/deep", "sub/dir/inner", "dir/sub/deep", "dir/inner"];
        Ok(paths.iter().any(|path| store.read(path).is_ok_and(|found| found == text.as_bytes()))
            || rescued_texts(&machine, &store)?.contains(&text.into()))
    };
    assert!(is_kept("dir/sub/deep")? && is_kept("dir/inner")?, "{in_tree:?}");
    Ok(())
}

#[test]
fn an_earlier_writers_time_does_not_hide_an_edit_of_a_held_file_that_is_handed_over() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut earlier = store.begin();
    earlier.write_at("edited", "committed", 5000).and_then(|()| earlier.commit())?;
    let mut held = store.begin();
    held.write_at("edited", "our own bytes", 0).and_then(|()| held.prepare("held"))?;
    store.rollback_prepared("held", false)?;
    let mut later = store.begin();
    later.chmod("edited", 0o600).and_then(|()| later.commit())?;
    machine.wait(Duration::from_millis(1));
    machine.node("edited")?.write_at(b"theirs", 0)?;
    store.drain()?;
    let mut texts = rescued_texts(&machine, &store)?;
    texts.push(store.read("edited")?);
    assert!(texts.iter().any(|text| text.starts_with(b"theirs")));
    Ok(())
}

#[test]
fn an_old_empty_directory_that_is_moved_to_an_announced_name_after_a_crash_is_kept() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.mkdir("old").and_then(|()| txn.commit())?;
    store.drain()?;
    let (born, mut txn, mut moves) = (machine.node("old")?.stat()?.born, store.begin(), 0);
    machine.wait(Duration::from_millis(1));
    machine.capture(1.0);
    txn.mkdir("announced")?;
    for machine in restarts(&machine.captured()).filter(|machine| machine.node("announced").is_err()) {
        machine.wait(Duration::from_secs(60));
        move_directly(&machine, [".", "old"], [".", "announced"])?;
        let store = machine.open(&options())?;
        store.drain()?;
        let mut paths = store.rescued()?;
        paths.push("announced".into());
        let stats = paths.iter().flat_map(|path| machine.node(&path.to_string_lossy()).and_then(|dir| dir.stat()));
        assert_eq!(stats.filter(|stat| stat.born == born).count(), 1);
        moves += 1;
    }
    assert!(moves > 0);
    Ok(())
}

#[test]
fn a_crash_while_undo_empties_new_files_on_a_full_disk_leaves_the_old_tree() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.truncate("edited", 0)?;
    (0..3).try_for_each(|number| txn.create(format!("new{number}"), vec![7; 9000]))?;
    txn.truncate("other", 0)?;
    store.checkpoint()?;
    machine.fill_up();
    machine.capture(1.0);
    txn.rollback_and_wait()?;
    store.drain()?;
    assert!(machine.list(&format!("{STORE_DIR}/stash")).is_empty());
    restarts(&machine.captured()).try_for_each(|machine| recovers_to(&machine, &old))
}

#[test]
fn an_edit_that_keeps_the_size_and_mtime_of_a_rescued_version_is_rescued_too() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.write_at("other", "our own bytes", 0)?;
    machine.wait(Duration::from_millis(1));
    let file = machine.node("other")?;
    file.write_at(b"1st", 0)?;
    txn.savepoint("s")?;
    txn.chmod("other", 0o600)?;
    txn.rollback_to("s")?;
    assert_eq!(rescued_texts(&machine, &store)?, [b"1st own bytes"]);
    txn.prepare("held")?;
    let mtime = file.stat()?.mtime;
    file.write_at(b"2nd", 0).and_then(|()| file.set_mtime(mtime))?;
    store.rollback_prepared("held", true)?;
    store.drain()?;
    assert!(rescued_texts(&machine, &store)?.contains(&b"2nd own bytes".into()));
    Ok(())
}

#[test]
fn a_kept_removal_commits_although_another_program_has_removed_what_was_due_back_in_its_tree() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut aborted = store.begin();
    aborted.set_instant_abort_threshold(0);
    aborted.apply(&[undo_fs::Op::Rename {
        from: "dir/inner".into(),
        to: "other".into(),
        flag: RenameFlag::Exchange,
    }])?;
    aborted.rollback()?;
    machine.node(".")?.unlink(b"other")?;
    let mut txn = store.begin();
    txn.keep(Keep::Always, Vec::new());
    txn.remove_tree("dir")?;
    txn.commit()?;
    store.drain()?;
    assert_eq!((store.exists("dir")?, store.read("other")?), (false, b"other".into()));
    Ok(())
}

#[test]
fn a_savepoint_keeps_the_edit_of_a_new_file_that_another_program_has_moved_to_a_removed_name() -> Outcome {
    for (made, file) in [("made", "made"), ("made", "made/file")] {
        let (machine, store) = small_tree()?;
        let mut txn = store.begin();
        txn.savepoint("s")?;
        txn.unlink("other")?;
        if made != file {
            txn.mkdir(made)?;
        }
        txn.create(file, "our own bytes")?;
        machine.wait(Duration::from_millis(1));
        machine.node(file)?.write_at(b"1st", 0)?;
        move_directly(&machine, [".", made], [".", "other"])?;
        txn.rollback_to("s")?;
        txn.commit()?;
        store.drain()?;
        assert_eq!(store.read("other")?, b"other");
        assert_eq!(rescued_texts(&machine, &store)?, [b"1st own bytes"], "{file}");
    }
    Ok(())
}
