//! A store that someone has damaged reports it, and destroys nothing.

use std::fs;
use std::os::unix::fs::FileExt;

use undo_fs::{ErrorKind, Op};

use crate::support::{Fixture, assert_same, on_disk, options};

const FIRST_SEGMENT: &str = ".undo/log/0000000001.seg";

#[test]
fn scenario_12_a_deleted_stash_is_reported_and_can_be_abandoned() {
    let fixture = Fixture::new(&["a", "b"]);
    let mut txn = fixture.store.begin();
    let xid = txn.xid();
    txn.append("b", "!").and_then(|()| txn.put("a", "new")).unwrap();
    fs::remove_dir_all(fixture.path(".undo/stash")).unwrap();
    let fixture = fixture.crash(txn);
    assert!(fixture.store.read("a").unwrap_err().to_string().contains("is missing"));
    assert_eq!(fixture.store.drain().unwrap_err().kind(), ErrorKind::RevertFailed);
    assert!(fixture.store.status().transactions[0].error.as_ref().unwrap().starts_with("\"a\": what it held"));
    fixture.store.abandon(xid).unwrap();
    assert_eq!(["a", "b"].map(|name| fs::read_to_string(fixture.path(name)).unwrap()), ["new", "b"]);
    assert!(fixture.rescued()[0].contains("held") && fixture.store.status().transactions.is_empty());
}

#[test]
fn abandoning_does_not_rescue_a_stash_of_empty_bins() {
    let names: Vec<String> = (0..300).map(|index| index.to_string()).collect();
    let fixture = Fixture::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let mut txn = fixture.store.begin();
    let xid = txn.xid();
    txn.put("0", "new").unwrap();
    let stashed = fs::read_dir(fixture.path(&format!(".undo/stash/{xid}"))).unwrap();
    stashed.for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
    txn.apply(&names[1..].iter().map(|name| Op::Unlink { path: name.into() }).collect::<Vec<_>>()).unwrap();
    let fixture = fixture.crash(txn);
    assert_eq!(fixture.store.drain().unwrap_err().kind(), ErrorKind::RevertFailed);
    fixture.store.abandon(xid).unwrap();
    assert_eq!(fixture.store.rescued().unwrap().len(), 1);
}

#[test]
fn scenario_12_a_deleted_old_segment_is_reported_and_the_stash_is_kept() {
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
fn scenario_12_a_deleted_log_is_refused() {
    assert!(
        refusal(|fixture| fs::remove_dir_all(fixture.path(".undo/log")).unwrap())
            .contains("the log in .undo/log is missing")
    );
}

fn overwrite(fixture: &Fixture, path: &str, bytes: &[u8], offset: u64) {
    fs::OpenOptions::new().write(true).open(fixture.path(path)).unwrap().write_all_at(bytes, offset).unwrap();
}

#[test]
fn scenario_19_a_flipped_byte_is_reported_with_its_position_and_a_torn_tail_is_not() {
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
    let error = refusal(|fixture| fs::write(fixture.path(".undo/format"), "undo-store 3\n").unwrap());
    assert!(error.contains(".undo/format has format version 3"), "{error}");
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
