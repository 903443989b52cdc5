//! Limits, and what stays bounded. These count work and space; they time nothing.

use std::fs;
use std::os::unix::fs::MetadataExt;

use undo_fs::{ErrorKind, Op};

use crate::support::{Fixture, options};

/// Thousands of flushes take seconds on a disk, and what is counted here does not depend on one.
fn in_memory(options: undo_fs::Options) -> Fixture {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    Fixture { store: options.backend(undo_fs::Backend::Sync).open(&dir).unwrap(), dir }
}

#[test]
fn removing_a_huge_file_or_a_tree_copies_nothing() {
    let names: Vec<String> = (0..500).map(|i| format!("tree/{}/{i}", i % 7)).collect();
    let fixture = Fixture::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let huge = fs::File::create_new(fixture.path("huge")).unwrap();
    huge.set_len(10 << 30).unwrap();
    let mut txn = fixture.store.begin();
    txn.remove_tree("tree").and_then(|()| txn.put("huge", "small")).unwrap();
    assert!(fixture.store.status().transactions[0].undo_bytes < 1000);
    txn.rollback_and_wait().unwrap();
    assert_eq!(fixture.path("huge").metadata().unwrap().ino(), huge.metadata().unwrap().ino());
    assert!(names.iter().all(|name| fixture.path(name).exists()));
}

#[test]
fn a_large_stash_is_spread_over_bins_and_comes_back_after_a_crash() {
    let names: Vec<String> = (0..600).map(|i| format!("d/{i}")).collect();
    let fixture = Fixture::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let before = fixture.on_disk();
    let mut txn = fixture.store.begin();
    txn.apply(&names.iter().map(|name| Op::Unlink { path: name.into() }).collect::<Vec<_>>()).unwrap();
    let shelf = fs::read_dir(fixture.path(&format!(".undo/stash/{}", txn.xid()))).unwrap();
    assert_eq!(shelf.filter(|entry| entry.as_ref().unwrap().path().is_file()).count(), 256);
    fixture.crash(txn).assert_settles_to(&before);
}

#[test]
fn many_changes_to_one_file_log_one_image() {
    let fixture = Fixture::new(&["f"]);
    let mut txn = fixture.store.begin();
    txn.apply(&(0..500).map(|mode| Op::Chmod { path: "f".into(), mode }).collect::<Vec<_>>()).unwrap();
    // The other record is the pin on the root.
    assert_eq!(txn.rollback().unwrap().records, 2);
}

#[test]
fn each_limit_is_refused_and_rollback_still_works() {
    let fixture = in_memory(options().max_undo_bytes(Some(100_000)));
    fixture.commit(|txn| txn.put("f", vec![1; 200_000]));
    let before = fixture.on_disk();
    let mut txn = fixture.store.begin();
    txn.chmod("f", 0o600).unwrap();
    assert_eq!(txn.write_at("f", vec![2; 200_000], 0).unwrap_err().kind(), ErrorKind::Limit);
    drop(txn);
    assert_eq!(fixture.store.begin().mkdir_all("d/".repeat(257)).unwrap_err().kind(), ErrorKind::Limit);
    let mut txn = fixture.store.begin();
    txn.unlink("f").unwrap();
    (0..1000).for_each(|_| txn.savepoint("s").unwrap());
    assert_eq!(txn.savepoint("s").unwrap_err().kind(), ErrorKind::Limit);
    drop(txn);
    fixture.assert_settles_to(&before);
}

#[test]
fn a_tree_of_the_greatest_depth_is_removed_and_cleaned_up() {
    let fixture = in_memory(options());
    fixture.commit(|txn| txn.mkdir_all("d/".repeat(256)));
    fixture.commit(|txn| txn.remove_tree("d"));
    fixture.assert_settles_to(&Default::default());
}

#[test]
fn an_idle_transaction_pins_only_its_own_segment() {
    let fixture = in_memory(options());
    fixture.commit(|txn| txn.create("idle", "old").and_then(|()| txn.create("busy", "")));
    fixture.store.drain().unwrap();
    let (mut idle, mut largest) = (fixture.store.begin(), 0);
    idle.append("idle", "!").unwrap();
    for round in 0..100_000 {
        fixture.commit(|txn| txn.chmod("busy", 0o600 + round % 2));
        if round % 1000 == 0 {
            let files = fs::read_dir(fixture.path(".undo/log")).unwrap();
            largest = largest.max(files.map(|file| file.unwrap().metadata().unwrap().len()).sum());
        }
    }
    // The ballast, the idle transaction's segment, and the two that the tail can span.
    assert!(largest < 19 << 20, "{largest}");
    let holders: Vec<_> = fixture.store.status().transactions.iter().map(|txn| (txn.xid, txn.held_bytes)).collect();
    assert_eq!(holders, [(idle.xid(), 4 << 20)]);
    assert_eq!(fixture.crash(idle).store.read("idle").unwrap(), b"old");
}

#[test]
fn aborts_without_workers_stay_bounded_and_none_is_forgotten() {
    let fixture = in_memory(options());
    fixture.commit(|txn| {
        txn.apply(
            &(0..10_000)
                .map(|i| Op::Create { path: i.to_string().into(), data: Vec::new(), mode: None })
                .collect::<Vec<_>>(),
        )
    });
    let before = fixture.on_disk();
    for round in 0..100_000 {
        fixture.store.begin().chmod((round % 10_000).to_string(), 0o600).unwrap();
        assert!(round % 5000 > 0 || fixture.store.status().transactions.len() <= 4100);
    }
    fixture.reopen().assert_settles_to(&before);
}

#[test]
fn replacing_one_file_makes_no_directory() {
    let fixture = Fixture::new(&["f"]);
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.put("f", "new").unwrap();
    let stashed: Vec<_> = fs::read_dir(fixture.path(".undo/stash")).unwrap().map(|it| it.unwrap().path()).collect();
    assert_eq!(stashed.iter().map(|path| fs::read(path).unwrap()).collect::<Vec<_>>(), [b"f"]);
    fixture.crash(txn).assert_settles_to(&before);
}
