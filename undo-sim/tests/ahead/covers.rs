//! Changes under a cover.

use std::time::Duration;

use undo_disk::Disk;
use undo_fs::external::{Extent, External, Identity, Name, Request, Subject};
use undo_fs::{Op, Options, RenameFlag, Store, Timestamp, Transaction};
use undo_sim::{Crash, Fault, Machine, check_reads};

use crate::common::Outcome;
use crate::{name, recover, rescued, tree};

/// A transaction that has written to the first ten files, the last few under a cover.
fn under_a_cover(store: &Store) -> Outcome<Transaction> {
    let mut txn = store.begin();
    (0..10).try_for_each(|number| txn.write_at(name(number), "new", 0))?;
    Ok(txn)
}

#[test]
fn a_loop_of_single_calls_takes_few_flushes_and_a_power_cut_takes_it_back() -> Outcome {
    type Call = fn(&mut Transaction, String) -> undo_fs::Result<()>;
    let calls: [Call; 5] = [
        |txn, path| txn.put(path, "new"),
        |txn, path| txn.write_at(path, "new", 1),
        |txn, path| txn.chmod(path, 0o600),
        |txn, path| txn.unlink(path),
        |txn, path| txn.create(path + ".new", "new"),
    ];
    for (index, call) in calls.into_iter().enumerate() {
        let (machine, store) = tree(300)?;
        let (old, before, mut txn) = (machine.snapshot(), machine.counts().flushes, store.begin());
        (0..300).try_for_each(|number| call(&mut txn, name(number)))?;
        let flushes = machine.counts().flushes - before;
        assert!(flushes <= 15, "call {index}: {flushes}");
        let (_, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
        check_reads(store.reader(), &old)?;
    }
    Ok(())
}

#[test]
fn without_logging_ahead_each_call_flushes() -> Outcome {
    let (machine, _) = tree(50)?;
    let store = machine.open(&Options::default().log_ahead_after(None))?;
    let (before, mut txn) = (machine.counts().flushes, store.begin());
    (0..50).try_for_each(|number| txn.chmod(name(number), 0o600))?;
    assert!(machine.counts().flushes - before >= 50);
    Ok(())
}

#[test]
fn another_programs_edit_under_a_cover_outlives_a_kill_and_is_rescued_after_a_power_cut() -> Outcome {
    let (machine, store) = tree(20)?;
    let _open = under_a_cover(&store)?;
    machine.node(&name(12))?.write_at(b"theirs", 0)?;
    assert_eq!(recover(&machine, Crash::Kill, |_| Ok(()))?.1.read(name(12))?, b"theirs");

    let (machine, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!(store.read(name(12))?, b"old");
    assert_eq!(rescued(&machine, &store, "d2%f2")?, ["theirs"]);
    Ok(())
}

#[test]
fn an_edit_after_the_restart_stays_and_the_older_bytes_are_rescued() -> Outcome {
    let (machine, store) = tree(20)?;
    let _open = under_a_cover(&store)?;
    let (machine, store) = recover(&machine, Crash::LOSE_LOG, |machine| {
        machine.wait(Duration::from_secs(60));
        Ok(machine.node(&name(12))?.write_at(b"theirs", 0)?)
    })?;
    assert_eq!((store.read(name(9))?, store.read(name(12))?), (b"old".into(), b"theirs".into()));
    assert_eq!(rescued(&machine, &store, ".left.")?, ["old"]);
    Ok(())
}

/// Changes `d2/f2` under a cover, cuts the power, and has another program `meddle` before the store opens.
fn change_and_lose_the_record(meddle: impl FnOnce(&Machine) -> Outcome) -> Outcome<(Machine, Store)> {
    let (machine, store) = tree(20)?;
    let mut open = under_a_cover(&store)?;
    open.write_at("d2/f2", "new", 0).and_then(|()| open.chmod("d2/f2", 0o666))?;
    assert!(!machine.is_log_durable());
    recover(&machine, Crash::LOSE_LOG, meddle)
}

fn rename(machine: &Machine, (from, old): (&str, &str), (to, new): (&str, &str)) -> Outcome {
    Ok(machine.node(from)?.rename(old.as_bytes(), &*machine.node(to)?, new.as_bytes(), RenameFlag::Replace)?)
}

#[test]
fn the_older_state_of_a_covered_file_is_rescued_if_another_program_has_taken_it_away() -> Outcome {
    type Meddling = fn(&Machine) -> Outcome;
    let cases: [(&str, Meddling); 4] = [
        ("moved", |machine| rename(machine, ("d2", "f2"), ("d0", "moved"))),
        ("moved with its directory", |machine| rename(machine, (".", "d2"), ("d0", "moved"))),
        ("replaced", |machine| put_directly(machine, "f2")),
        ("removed", |machine| Ok(machine.node("d2")?.unlink(b"f2")?)),
    ];
    for (case, meddle) in cases {
        let (machine, store) = change_and_lose_the_record(meddle)?;
        let kept = rescued(&machine, &store, "d2%f2.~")?;
        assert!(kept.len() == 2 && kept.contains(&"old".into()), "{case}: {kept:?}");
        assert!(kept.iter().any(|text| text.contains("644")), "{case}: {kept:?}");
        assert_eq!(rescued(&machine, &store, "d3%")?.len(), 0, "{case}");
    }
    Ok(())
}

/// The power cut may keep the file's second link in the stash, and lose its first.
#[test]
fn a_covered_file_comes_back_if_a_link_that_was_made_since_has_gone_to_the_stash_before_it() -> Outcome {
    type Call = fn(&mut Transaction) -> undo_fs::Result<()>;
    let calls: [Call; 2] = [|txn| txn.unlink("d2/f2"), |txn| txn.put("d2/f2", "new")];
    for call in calls {
        let (machine, store) = tree(20)?;
        let (old, mut open) = (machine.snapshot(), under_a_cover(&store)?);
        open.savepoint("unlinked")?;
        open.link("d2/f2", "d0/link").and_then(|()| open.rollback_to("unlinked"))?;
        call(&mut open)?;
        assert!(!machine.is_log_durable());
        for seed in 0..50 {
            let machine = machine.image().restart(Crash::PowerCut { log: 0.0, tree: 0.6, doubles: false }, seed);
            let store = machine.open(&Options::default())?;
            check_reads(store.reader(), &old)?;
            store.drain()?;
            check_reads(store.reader(), &old)?;
        }
    }
    Ok(())
}

#[test]
fn the_older_bytes_of_a_covered_file_that_is_gone_outlast_a_full_disk_in_recovery() -> Outcome {
    let mut left_to_undo = 0;
    for after in 0..60 {
        let (machine, store) = change_and_lose_the_record(|machine| {
            rename(machine, ("d2", "f2"), ("d0", "moved"))?;
            machine.fail(Some(Fault { after, times: 1, is_full: true }));
            // The fault may fail this opening. The next one goes on.
            _ = machine.open(&Options::default());
            machine.fail(None);
            Ok(())
        })?;
        assert!(rescued(&machine, &store, "d2%f2.~")?.contains(&"old".into()), "after {after}");
        assert!(rescued(&machine, &store, "old-content")?.iter().all(|text| text == "old"), "after {after}");
        left_to_undo += rescued(&machine, &store, ".old-blocks")?.len();
    }
    assert!(left_to_undo > 0);
    Ok(())
}

#[test]
fn a_kill_after_a_failed_write_of_the_log_is_taken_for_a_power_cut() -> Outcome {
    let (machine, store) = tree(20)?;
    let _open = under_a_cover(&store)?;
    machine.node(&name(12))?.write_at(b"theirs", 0)?;
    machine.fail(Some(Fault { after: 0, times: 1, is_full: false }));
    assert!(store.checkpoint().is_err());
    let (machine, store) = recover(&machine, Crash::Kill, |_| Ok(()))?;
    assert_eq!(rescued(&machine, &store, "d2%f2")?, ["theirs"]);
    assert!(undo_wal::storage::Storage::open(&machine, undo_wal::FAILED).is_err());
    Ok(())
}

#[test]
fn a_heartbeat_withdraws_a_cover_that_has_lapsed() -> Outcome {
    let (machine, store) = tree(20)?;
    let mut open = under_a_cover(&store)?;
    machine.node(&name(12))?.write_at(b"theirs", 0)?;
    machine.wait(Duration::from_secs(3));
    undo_fs::external::External::heartbeat(&mut open)?;
    let (_, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!((store.read(name(9))?, store.read(name(12))?), (b"old".into(), b"theirs".into()));
    Ok(())
}

#[test]
fn a_commit_beneath_anothers_cover_stands() -> Outcome {
    let (machine, store) = tree(20)?;
    let (_open, mut other) = (under_a_cover(&store)?, store.begin());
    other.write_at(name(12), "own", 0).and_then(|()| other.create("d2/new", "own")).and_then(|()| other.commit())?;
    store.drain()?;
    let (_, store) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
    assert_eq!([store.read(name(9))?, store.read(name(12))?, store.read("d2/new")?], [b"old", b"own", b"own"]);
    Ok(())
}

fn expose(path: &str, extent: Extent) -> Request {
    Request::Expose(Subject::Path(path.into()), extent)
}

/// Another program durably puts a new file at `d2/NAME`.
fn put_directly(machine: &Machine, name: &str) -> Outcome {
    let dir = machine.node("d2")?;
    let file = dir.make_file(0o644)?;
    file.write_at(b"theirs", 0).and_then(|()| dir.link(b"temporary", &*file))?;
    dir.rename(b"temporary", &*dir, name.as_bytes(), RenameFlag::Replace)?;
    Ok(machine.sync_everything()?)
}

#[test]
fn a_change_that_the_cover_does_not_account_for_waits_for_its_record() -> Outcome {
    type Meddling = fn(&Machine) -> Outcome;
    type Change = fn(&mut Transaction, &Machine) -> undo_fs::Result<()>;
    let nothing: Meddling = |_| Ok(());
    let cases: [(&str, Meddling, Change); 7] = [
        ("an xattr", nothing, |txn, _| txn.set_xattr("d2/f2", "user.a", "1")),
        ("a move", nothing, |txn, _| txn.rename("d2/f2", "d2/moved")),
        ("a link", nothing, |txn, _| txn.link("d2/f2", "d2/linked")),
        ("another mode", |machine| Ok(machine.node("d2/f2")?.chmod(0o600)?), |txn, _| txn.chmod("d2/f2", 0o755)),
        ("another file", |machine| put_directly(machine, "f2"), |txn, _| txn.unlink("d2/f2")),
        (
            "other bytes, of the same size and time",
            |machine| {
                let file = machine.node("d2/f2")?;
                let mtime = file.stat()?.mtime;
                Ok(file.write_at(b"own", 0).and_then(|()| file.set_mtime(mtime))?)
            },
            |txn, _| txn.write_at("d2/f2", "new", 0),
        ),
        ("a cover that has lapsed", nothing, |txn, machine| {
            machine.wait(Duration::from_secs(60));
            txn.write_at("d2/f1", "new", 0).and_then(|()| txn.write_at("d2/f2", "new", 0))
        }),
    ];
    for (case, meddle, change) in cases {
        let (machine, store) = tree(20)?;
        let mut txn = under_a_cover(&store)?;
        meddle(&machine)?;
        let facts = |store: &Store| -> Outcome<_> {
            let stat = store.reader().stat("d2/f2")?;
            Ok((store.reader().list("d2")?, store.read("d2/f2")?, stat.ino, stat.mode, stat.xattrs))
        };
        let old = facts(&store)?;
        change(&mut txn, &machine)?;
        let (_, recovered) = recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?;
        assert_eq!(facts(&recovered).ok(), Some(old), "{case}");
    }
    Ok(())
}

#[test]
fn a_new_mtime_waits_for_its_record_unless_the_cover_has_the_bytes() -> Outcome {
    let (machine, _) = tree(20)?;
    let (store, old) = (machine.open(&Options::default())?, machine.snapshot());
    let mut txn = store.begin();
    (0..10).try_for_each(|number| txn.chmod(name(number), 0o600))?;
    txn.set_mtime(name(12), Timestamp { sec: 1, nsec: 0 })?;
    Ok(check_reads(recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?.1.reader(), &old)?)
}

#[test]
fn a_commands_first_change_waits_for_a_flush_whatever_it_is() -> Outcome {
    let (machine, store) = tree(5)?;
    let mut txn = store.begin();
    txn.lock("d0/f0")?;
    txn.heartbeat()?;
    txn.request(&expose("d0", Extent::Time))?;
    assert!(machine.is_log_durable());
    Ok(())
}

#[test]
fn what_no_covered_change_can_have_made_stays_after_a_power_cut() -> Outcome {
    let (machine, store) = tree(20)?;
    let (dir, mut txn) = (machine.node("d2")?, store.begin());
    let older = dir.make_file(0o644)?;
    older.write_at(b"theirs", 0)?;
    machine.wait(Duration::from_secs(1));
    txn.request(&Request::LogAhead { excluded: vec!["*.log".into()] })?;
    (0..10).try_for_each(|number| txn.write_at(name(number), "new", 0))?;
    dir.link(b"older", &*older)?;
    ["db-journal", "out.log", "edited", "suspect"].into_iter().try_for_each(|name| put_directly(&machine, name))?;
    let (_, store) = recover(&machine, Crash::LOSE_LOG, |machine| {
        machine.wait(Duration::from_secs(60));
        Ok(machine.node("d2/edited")?.write_at(b"theirs", 0)?)
    })?;
    for name in ["older", "db-journal", "out.log", "edited"] {
        assert_eq!(store.read(format!("d2/{name}")).ok(), Some(b"theirs".into()), "{name}");
    }
    assert!(!store.exists("d2/suspect")?);
    Ok(())
}

/// Announces `d2/made`, and returns what is to be adopted there once it is linked.
fn announce(machine: &Machine, txn: &mut Transaction) -> Outcome<Name> {
    let name = Name { path: "d2/made".into(), parent: machine.node("d2")?.stat()?.ino };
    Ok(txn.request(&Request::Announce { name: name.clone(), target: None }).map(|()| name)?)
}

fn adopt(machine: &Machine, txn: &mut Transaction, name: Name, file: &dyn undo_disk::Node) -> Outcome {
    machine.node("d2")?.link(b"made", file)?;
    let made = file.stat().map(|stat| Identity { ino: stat.ino, born: stat.born })?;
    txn.request(&Request::Adopt { name, made, is_dir: false })?;
    Ok(file.write_at(b"own", 0)?)
}

#[test]
fn a_file_whose_birth_time_is_before_the_cover_waits_for_its_record() -> Outcome {
    let (machine, store) = tree(20)?;
    let file = machine.node("d2")?.make_file(0o644)?;
    machine.wait(Duration::from_secs(1));
    let mut txn = under_a_cover(&store)?;
    announce(&machine, &mut txn).and_then(|name| adopt(&machine, &mut txn, name, &*file))?;
    assert!(!recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?.1.exists("d2/made")?);
    Ok(())
}

#[test]
fn a_cover_leaves_out_what_another_transaction_may_change_with_no_new_record() -> Outcome {
    for is_new in [false, true] {
        let (machine, _) = tree(20)?;
        let store = machine.open(&Options::default().log_contents_ahead(true))?;
        let mut other = store.begin();
        let announced = is_new.then(|| announce(&machine, &mut other)).transpose()?;
        (!is_new).then(|| other.request(&expose("d2/f2", Extent::Content))).transpose()?;
        let _open = under_a_cover(&store)?;
        match announced {
            Some(name) => adopt(&machine, &mut other, name, &*machine.node("d2")?.make_file(0o644)?)?,
            None => machine.node("d2/f2")?.write_at(b"own", 0)?,
        }
        other.commit().and_then(|()| store.drain()).and_then(|()| store.checkpoint())?;
        let (_, store) = recover(&machine, Crash::LOSE_ALL, |_| Ok(()))?;
        assert_eq!(store.read(if is_new { "d2/made" } else { "d2/f2" })?, b"own");
    }
    Ok(())
}

#[test]
fn a_write_to_a_large_file_waits_for_its_record() -> Outcome {
    const SIZE: u64 = 6 << 20;
    // The first is saved already, and the second goes to a copy.
    for extent in [Extent::Bytes(0..3), Extent::Content] {
        let (machine, store) = tree(20)?;
        store.apply(&[Op::Put { path: "large".into(), data: vec![1; SIZE as usize], mode: None }])?;
        let mut txn = under_a_cover(&store)?;
        txn.write_at("large", "new", 0)?;
        if extent == Extent::Content {
            // Otherwise the image of the hole past its end would bring the flush.
            txn.request(&expose("large", Extent::Bytes(SIZE..u64::MAX)))?;
        }
        txn.request(&expose("large", extent.clone()))?;
        assert!(machine.is_log_durable(), "{extent:?}");
    }
    Ok(())
}

#[test]
fn removing_a_directory_that_a_pending_undo_has_to_pass_waits_for_its_record() -> Outcome {
    let (machine, store) = tree(20)?;
    let mut aborted = store.begin();
    aborted.set_instant_abort_threshold(0);
    aborted.chmod("d2/f2", 0o600).and_then(|()| aborted.rollback())?;
    let mut txn = store.begin();
    (0..10).try_for_each(|number| txn.mkdir(format!("new{number}")))?;
    ["d0", "d1"].into_iter().try_for_each(|dir| txn.remove_tree(dir))?;
    assert!(!machine.is_log_durable(), "a cover stands");
    txn.remove_tree("d2")?;
    assert!(machine.is_log_durable());
    Ok(())
}

#[test]
fn recovery_leaves_a_covered_name_that_a_held_transaction_has_locked() -> Outcome {
    let (machine, store) = tree(20)?;
    let (_open, mut other) = (under_a_cover(&store)?, store.begin());
    other.lock("d2/locked").and_then(|()| other.prepare("held"))?;
    put_directly(&machine, "locked")?;
    assert_eq!(recover(&machine, Crash::LOSE_LOG, |_| Ok(()))?.1.read("d2/locked")?, b"theirs");
    Ok(())
}
