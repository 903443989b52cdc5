//! A store that someone has damaged reports it, and destroys nothing.

use std::fs;
use std::os::unix::fs::FileExt;

use undo_fs::Op;

use crate::support::{Fixture, assert_same, on_disk, options};

const FIRST_SEGMENT: &str = ".undo/log/0000000001.seg";

#[test]
fn a_deleted_stash_is_reported_and_the_only_version_left_is_kept() {
    let fixture = Fixture::new(&["a", "b"]);
    let mut txn = fixture.store.begin();
    txn.append("b", "!").and_then(|()| txn.put("a", "new")).unwrap();
    fs::remove_dir_all(fixture.path(".undo/stash")).unwrap();
    let fixture = fixture.crash(txn);
    assert!(fixture.store.read("a").unwrap_err().to_string().contains("is missing"));
    fixture.store.drain().unwrap();
    assert_eq!(fixture.on_disk().into_values().map(|facts| facts.data).collect::<Vec<_>>(), [b"b"]);
    let rescued = fixture.rescued();
    assert!(rescued[0] == "new" && rescued[1].contains("held"), "{rescued:?}");
}

#[test]
fn a_deleted_old_segment_is_reported_and_the_stash_is_kept() {
    let fixture = Fixture::new(&["precious"]);
    fixture.commit(|txn| txn.put("big", vec![1; 9 << 20]));
    let mut txn = fixture.store.begin();
    let xid = txn.xid();
    txn.unlink("precious").and_then(|()| txn.truncate("big", 0)).unwrap();
    fs::remove_file(fixture.path(FIRST_SEGMENT)).unwrap();
    let fixture = fixture.crash(txn);
    assert!(fixture.store.drain().unwrap_err().to_string().contains("0000000001.seg"));
    fixture.store.abandon(xid).unwrap();
    assert!(on_disk(&fixture.path(".undo/rescued")).values().any(|facts| facts.data == b"precious"));
}

/// Returns why a store with an unfinished transaction is refused after `damage`.
fn refusal(damage: impl FnOnce(&Fixture)) -> String {
    let fixture = Fixture::new(&["a"]);
    let mut txn = fixture.store.begin();
    txn.unlink("a").and_then(|()| txn.apply(&[Op::Mkdir { path: "b/c".into(), mode: None, parents: true }])).unwrap();
    damage(&fixture);
    let Fixture { store, dir } = fixture;
    drop((txn, store));
    let before = [on_disk(dir.path()), on_disk(&dir.path().join(".undo/stash"))];
    let error = options().open(&dir).unwrap_err().to_string();
    assert_same(&before[0], &on_disk(dir.path()), "the tree");
    assert_same(&before[1], &on_disk(&dir.path().join(".undo/stash")), "the stash");
    error
}

#[test]
fn a_deleted_log_is_refused() {
    assert!(
        refusal(|fixture| fs::remove_dir_all(fixture.path(".undo/log")).unwrap())
            .contains("the log in .undo/log is missing")
    );
}

fn overwrite(fixture: &Fixture, path: &str, bytes: &[u8], offset: u64) {
    fs::OpenOptions::new().write(true).open(fixture.path(path)).unwrap().write_all_at(bytes, offset).unwrap();
}

#[test]
fn a_flipped_byte_is_reported_with_its_position_and_a_torn_tail_is_not() {
    let error = refusal(|fixture| overwrite(fixture, FIRST_SEGMENT, &[0xAA], 55));
    assert!(error.contains("0000000001.seg:32"), "{error}");

    let fixture = Fixture::new(&["a"]);
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.unlink("a").unwrap();
    let end = fs::read(fixture.path(FIRST_SEGMENT)).unwrap().iter().rposition(|&byte| byte != 0).unwrap();
    overwrite(&fixture, FIRST_SEGMENT, &[0xAA; 700], end as u64 - 3);
    fixture.crash(txn).assert_settles_to(&before);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let error = refusal(|fixture| fs::write(fixture.path(".undo/format"), "undo-store 4\n").unwrap());
    assert!(error.contains(".undo/format has format version 4"), "{error}");
}

#[test]
fn a_store_that_is_deleted_while_open_acknowledges_nothing() {
    let fixture = Fixture::new(&["a"]);
    let mut txn = fixture.store.begin();
    txn.chmod("a", 0o600).unwrap();
    fs::remove_dir_all(fixture.path(".undo")).unwrap();
    for refused in [txn.commit(), fixture.store.begin().create("b", "")] {
        assert!(refused.unwrap_err().to_string().contains(".undo is missing"));
    }
}

/// Each is run in the root, and goes with the name that the refusal gives.
const LOSSES: [(&str, &str); 13] = [
    ("rm -r .undo/log", ".undo/log is"),
    ("mv .undo/log .undo/old", ".undo/log is"),
    ("mv .undo/log .undo/old; cp -a .undo/old .undo/log", ".undo/log is"),
    ("mv .undo old", ".undo is"),
    ("mv .undo old; cp -a old .undo", ".undo is"),
    ("rm -r .undo/stash", "stash is"),
    ("rm -r .undo/stash; mkdir .undo/stash", "stash is"),
    ("rm .undo/format", "format is"),
    ("rm .undo/log/checkpoint", "checkpoint is"),
    ("rm $(ls .undo/log/*.seg | head -n 1)", ".seg is"),
    ("rm $(ls .undo/log/*.seg | tail -n 1)", ".seg is"),
    (": > $(ls .undo/log/*.seg | tail -n 1)", ".seg is"),
    ("cd .undo/log; s=$(ls *.seg | tail -n 1); cp $s copy; mv copy $s", ".seg is"),
];

#[test]
fn nothing_is_changed_or_acknowledged_once_recovery_would_miss_a_file() {
    for (round, (script, name)) in LOSSES.iter().chain(&LOSSES).enumerate() {
        let (dir, mut config) = (tempfile::tempdir().unwrap(), undo_txn::Config::default());
        (config.segment_size, config.instant_abort_threshold) = (4096, 0);
        ["a", "b", "c"].iter().for_each(|file| fs::write(dir.path().join(file), [1; 20_000]).unwrap());
        let store = options().config(config).open(&dir).unwrap();
        let [mut held, mut writer, mut committer] = [(); 3].map(|()| store.begin());
        held.truncate("a", 0).and_then(|()| held.prepare("held")).and_then(|()| store.checkpoint()).unwrap();
        committer.chmod("c", 0o600).unwrap();
        if round >= LOSSES.len() {
            // The store comes to trust the ctimes of its directories.
            std::thread::sleep(std::time::Duration::from_millis(40));
        }
        writer.write_at("b", "logged", 0).unwrap();
        let status = std::process::Command::new("sh").args(["-ec", script]).current_dir(&dir).status().unwrap();
        assert!(status.success(), "{script}");

        // Its block is logged already, so this write needs no new record.
        assert!(writer.write_at("b", "unsafe", 0).is_err(), "{script}");
        for outcome in [store.begin().create("new", ""), committer.commit(), store.commit_prepared("held")] {
            let error = outcome.expect_err(script).to_string();
            assert!(error.contains(&format!("{name} missing")), "{script}: {error}");
        }
        assert!(fs::read(dir.path().join("b")).unwrap().starts_with(b"logged") && !dir.path().join("new").exists());
    }
}

#[test]
fn a_log_that_is_moved_back_works_again() {
    let fixture = Fixture::new(&["a"]);
    fs::rename(fixture.path(".undo/log"), fixture.path(".undo/away")).unwrap();
    assert!(fixture.store.begin().put("a", "refused").is_err());
    fs::rename(fixture.path(".undo/away"), fixture.path(".undo/log")).unwrap();
    fixture.commit(|txn| txn.put("a", "new"));
    assert_eq!(fixture.reopen().store.read("a").unwrap(), b"new");
}
