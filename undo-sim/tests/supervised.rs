//! Changes that another program makes with the transaction's leave.

mod common;

use common::{Outcome, restarts, small_tree, survives_as};
use undo_fs::external::{Extent, External, Identity, Name, Request, Subject};
use undo_fs::{Op, Options, Transaction};
use undo_sim::{Crash, Machine};

/// Makes a file as `undo-exec` does, and writes to it as its command would.
fn make(machine: &Machine, txn: &mut Transaction, dir: &str, name: &str) -> Outcome {
    let (path, dir) = (std::path::Path::new(dir).join(name), machine.node(dir)?);
    let announced = Name { path, parent: dir.stat()?.ino };
    txn.request(&Request::Announce { name: announced.clone(), target: None })?;
    let file = dir.make_file(0o644)?;
    dir.link(name.as_bytes(), &*file)?;
    let stat = file.stat()?;
    txn.request(&Request::Adopt { name: announced, made: Identity { ino: stat.ino, born: stat.born }, is_dir: false })?;
    Ok(file.write_at(b"data", 0)?)
}

#[test]
fn adopted_files_are_committed_durably_whether_few_or_many() -> Outcome {
    for (dir, files) in [("dir", 1), ("new", 1), ("dir", 40), ("new", 40)] {
        let (machine, store) = small_tree()?;
        let mut txn = store.begin();
        txn.mkdir("new")?;
        (0..files).try_for_each(|number| make(&machine, &mut txn, dir, &number.to_string()))?;
        txn.commit()?;
        survives_as(&machine, &machine.snapshot())?;
    }
    Ok(())
}

#[test]
fn a_kill_rescues_no_adopted_file_and_a_power_cut_only_those_of_the_last_quarter_second() -> Outcome {
    let machine = Machine::new(0);
    let (store, empty) = (machine.open(&Options::default())?, machine.snapshot());
    let (mut txn, mut images, mut most) = (store.begin(), Vec::new(), 0);
    txn.mkdir("new")?;
    machine.capture(0.2);
    for number in 0..200 {
        make(&machine, &mut txn, "new", &number.to_string())?;
        machine.wait(std::time::Duration::from_millis(10));
        images.extend(machine.captured());
    }
    common::recovers_to(&machine.image().restart(Crash::Kill, 0), &empty)?;
    for machine in restarts(&images) {
        let store = machine.open(&Options::default())?;
        store.drain()?;
        assert_eq!(machine.snapshot().paths(), empty.paths());
        most = most.max(store.rescued()?.len());
    }
    assert!((1..=26).contains(&most), "{most}");
    Ok(())
}

#[test]
fn a_taken_name_is_refused_in_a_directory_from_before_the_last_savepoint() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.mkdir("new")?;
    make(&machine, &mut txn, "new", "kept")?;
    txn.savepoint("here")?;
    let refusal = txn.request(&Request::Announce {
        name: Name { path: "new/kept".into(), parent: machine.node("new")?.stat()?.ino },
        target: None,
    });
    assert_eq!(
        std::io::Error::from(refusal.unwrap_err()).raw_os_error(),
        Some(rustix::io::Errno::EXIST.raw_os_error())
    );
    Ok(())
}

#[test]
fn a_file_is_undone_in_a_directory_that_another_program_has_put_in_place() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    make(&machine, &mut txn, "dir/sub", "first")?;
    let dir = machine.node("dir")?;
    dir.rename(b"sub", &*dir, b"aside", undo_fs::RenameFlag::NoReplace)?;
    dir.make_dir(b"sub", 0o755)?;
    make(&machine, &mut txn, "dir/sub", "second")?;
    txn.rollback_and_wait()?;
    assert_eq!(machine.list("dir/sub"), [] as [&str; 0]);
    Ok(())
}

#[test]
fn a_commit_syncs_an_exposed_file_that_was_written_after_an_earlier_sync() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.write_at("edited", vec![1; 2 << 20], 0)?;
    txn.commit()?;

    let mut txn = store.begin();
    txn.request(&Request::Expose(Subject::Path("other".into()), Extent::Content))?;
    // So much undo makes the transaction sync what it has changed so far.
    txn.request(&Request::Expose(Subject::Path("edited".into()), Extent::Content))?;
    machine.node("other")?.write_at(b"late", 0)?;
    txn.commit()?;
    survives_as(&machine, &machine.snapshot())
}

#[test]
fn links_to_a_new_file_in_a_new_directory_share_flushes_and_are_undone_from_any_crash() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&Options::default())?;
    let mut txn = store.begin();
    txn.create("old", "old").and_then(|()| txn.commit())?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.mkdir("new")?;
    make(&machine, &mut txn, "new", "made")?;
    // This one needs its record, and the flush makes the new file's identity durable too.
    txn.rename("old", "new/old")?;
    let (before, mut images) = (machine.counts(), Vec::new());
    machine.capture(0.3);
    let names = || (0..40).map(|number| std::path::PathBuf::from(format!("new/{number}")));
    let links = names().map(|to| Op::Link { from: "new/made".into(), to });
    for op in links.chain(names().chain(["new/made".into(), "new/old".into()]).map(|path| Op::Unlink { path })) {
        txn.request(&Request::Apply(op))?;
        images.extend(machine.captured());
    }
    assert!(machine.counts().flushes - before.flushes < 10, "{:?}", machine.counts());
    images.push(machine.image());
    restarts(&images).try_for_each(|machine| common::recovers_to(&machine, &old))?;
    txn.commit().and_then(|()| store.drain())?;
    survives_as(&machine, &machine.snapshot())
}

#[test]
fn a_copy_that_reaches_past_the_old_end_is_rescued_only_if_the_file_has_been_cut() -> Outcome {
    const SIZE: u64 = (5 << 20) + 100;
    for cut in [0, 1] {
        let machine = Machine::new(0);
        let store = machine.open(&Options::default().instant_abort_threshold(0))?;
        let mut txn = store.begin();
        txn.create("db", vec![1; SIZE as usize]).and_then(|()| txn.commit())?;
        let mut txn = store.begin();
        txn.write_at("db", "past a hole", SIZE + 20_000)?;
        txn.request(&Request::Expose(Subject::Path("db".into()), Extent::Content))?;
        txn.rollback()?;
        // This has the size restored ahead of the last span.
        let mut writer = store.begin();
        writer.write_at("db", "later", 0).and_then(|()| writer.commit())?;
        machine.node("db")?.set_len(SIZE - cut)?;
        store.drain()?;
        let has_old_blocks = store.rescued()?.iter().any(|path| path.to_string_lossy().ends_with(".old-blocks"));
        assert_eq!(has_old_blocks, cut > 0);
    }
    Ok(())
}

#[test]
fn an_empty_file_in_a_new_directory_is_rescued_unless_the_command_may_just_have_made_it() -> Outcome {
    for (has_paused, data, rescues) in [(false, "", 0), (false, "theirs", 1), (true, "", 1)] {
        let (machine, store) = small_tree()?;
        let (before, mut txn) = (machine.snapshot(), store.begin());
        txn.mkdir("new")?;
        make(&machine, &mut txn, "new", "adopted")?;
        if has_paused {
            machine.wait(std::time::Duration::from_secs(1));
            txn.heartbeat()?;
        }
        txn.request(&Request::Flush)?;
        let dir = machine.node("new")?;
        dir.link(b"unknown", &*dir.make_file(0o644)?)?;
        machine.node("new/unknown")?.write_at(data.as_bytes(), 0)?;
        let machine = machine.image().restart(Crash::Kill, 0);
        let store = machine.open(&Options::default())?;
        store.drain()?;
        assert_eq!((machine.snapshot().paths(), store.rescued()?.len()), (before.paths(), rescues), "{data:?}");
        assert_eq!(common::discarded_for_a_day(&machine).len(), 2 - rescues);
    }
    Ok(())
}

#[test]
fn an_unconfirmed_directory_with_a_late_ctime_is_rescued_unless_undo_may_have_lifted_its_mode() -> Outcome {
    for (mode, rescues) in [(0o555, 0), (0o755, 1)] {
        let machine = Machine::new(1000);
        let store = machine.open(&Options::default())?;
        let (root, mut txn) = (machine.node(".")?, store.begin());
        txn.request(&Request::Announce { name: Name { path: "new".into(), parent: root.stat()?.ino }, target: None })?;
        root.make_dir(b"new", mode)?;

        let machine = machine.image().restart(Crash::Kill, 0);
        machine.wait(std::time::Duration::from_secs(60));
        // An undo that lifts the mode, lowers it again and is then cut short leaves the same trace.
        machine.node("new")?.chmod(mode)?;
        let store = machine.open(&Options::default())?;
        store.drain()?;
        assert_eq!((store.exists("new")?, store.rescued()?.len()), (false, rescues), "{mode:o}");
    }
    Ok(())
}
