//! Each operation is undone exactly, and stays beneath the root.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{CWD, RenameFlags, SeekFrom};
use rustix::io::Errno;
use undo_fs::{ErrorKind, Op, RenameFlag, Result, Transaction};

use crate::support::{Fixture, as_ordinary_user, assert_errno, assert_same, is_root, on_disk, through};

#[test]
fn create_over_a_committed_file_is_refused_and_harms_nothing() {
    let fixture = Fixture::new(&["a"]);
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.create("b", "new").unwrap();
    assert_errno(txn.create("a", "new"), Errno::EXIST);
    txn.create("c", "").unwrap();
    fixture.crash(txn).assert_settles_to(&before);
}

#[test]
fn every_swap_of_kinds_at_one_name_is_undone() {
    let makers: [fn(&mut Transaction) -> Result<()>; 3] = [
        |txn| txn.create("x", "file"),
        |txn| txn.mkdir("x").and_then(|()| txn.create("x/in", "in")),
        |txn| txn.symlink("to", "x"),
    ];
    let fixture = Fixture::new(&["x"]);
    for (old, new) in makers.iter().flat_map(|old| makers.iter().map(move |new| (old, new))) {
        for ending in ["commit", "rollback", "rollback_to"] {
            fixture.commit(|txn| txn.remove_tree("x").and_then(|()| old(txn)));
            let (before, mut txn) = (through(fixture.store.reader()), fixture.store.begin());
            txn.savepoint("s").and_then(|()| txn.remove_tree("x")).and_then(|()| new(&mut txn)).unwrap();
            let after = through(txn.reader());
            assert_ne!(before, after);
            match ending {
                "commit" => txn.commit(),
                "rollback" => txn.rollback().map(drop),
                _ => txn.rollback_to("s").and_then(|()| txn.commit()),
            }
            .unwrap();
            fixture.assert_settles_to(if ending == "commit" { &after } else { &before });
        }
    }
}

#[test]
fn holes_come_back_and_undo_is_as_small_as_the_data() {
    const SIZE: u64 = 10 << 30;
    let fixture = Fixture::new(&[]);
    let file = File::create_new(fixture.path("sparse")).unwrap();
    file.set_len(SIZE)
        .and_then(|()| file.write_all_at(&[7; 8192], 0))
        .and_then(|()| file.write_all_at(&[9; 4096], 1 << 32))
        .unwrap();
    let facts = || {
        let next = |at| rustix::fs::seek(&file, at).ok();
        let edges = [
            next(SeekFrom::Hole(0)),
            next(SeekFrom::Data(8192)),
            next(SeekFrom::Hole(1 << 32)),
            next(SeekFrom::Data(1 << 33)),
        ];
        let read = |offset| fixture.store.reader().read_at("sparse", offset, 20_000).unwrap();
        (
            edges,
            read(0),
            read((1 << 32) - 9000),
            file.metadata().map(|meta| (meta.len(), meta.modified().unwrap())).unwrap(),
        )
    };
    let (before, mut txn) = (facts(), fixture.store.begin());
    txn.write_at("sparse", "short", 3).unwrap();
    txn.write_at("sparse", [1; 12_000], 6000).unwrap();
    txn.truncate("sparse", 0).unwrap();
    txn.write_at("sparse", "far", 1 << 33).unwrap();
    assert!(fixture.store.status().transactions[0].undo_bytes < 16 << 10);
    txn.rollback().unwrap();
    assert_eq!((facts().1, facts().2), (before.1.clone(), before.2.clone()));
    fixture.store.drain().unwrap();
    assert_eq!(facts(), before);
}

#[test]
fn moves_into_new_directories_and_under_children_are_undone() {
    for first_touch in ["", "f", "p/c/g", "p/h"] {
        let fixture = Fixture::new(&["f", "p/c/g", "p/h"]);
        let mut txn = fixture.store.begin();
        let before = fixture.on_disk();
        txn.mkdir("new").and_then(|()| txn.rename("f", "new/f")).unwrap();
        txn.rename("p/c", "c").and_then(|()| txn.rename("p", "c/p")).and_then(|()| txn.rename("c", "p")).unwrap();
        txn.rollback().unwrap();
        if !first_touch.is_empty() {
            fixture.commit(|txn| txn.lock(first_touch));
            assert_eq!(fs::read(fixture.path(first_touch)).unwrap(), first_touch.as_bytes());
        }
        fixture.assert_settles_to(&before);
    }
}

#[test]
fn a_writer_restores_one_name_of_a_rotation_of_10000() {
    let names: Vec<String> = (0..10_000).map(|i| i.to_string()).collect();
    let fixture = Fixture::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    let rename =
        |from: String, to: String| Op::Rename { from: from.into(), to: to.into(), flag: RenameFlag::NoReplace };
    txn.apply(&names.iter().map(|name| rename(name.clone(), format!("t{name}"))).collect::<Vec<_>>()).unwrap();
    txn.apply(&(0..10_000).map(|i| rename(format!("t{i}"), ((i + 1) % 10_000).to_string())).collect::<Vec<_>>())
        .unwrap();
    txn.rollback().unwrap();
    fixture.commit(|txn| txn.lock("5000"));
    assert_eq!(fixture.on_disk().iter().filter(|(path, facts)| before.get(*path) == Some(facts)).count(), 1);
    fixture.assert_settles_to(&before);
}

#[test]
fn a_file_outlives_the_directory_that_an_aborted_move_left_it_in() {
    for remove in [Op::Rmdir { path: "d".into() }, Op::RemoveTree { path: "d".into() }] {
        let fixture = Fixture::new(&["keep/f", "d/"]);
        let (mut want, mut txn) = (fixture.on_disk(), fixture.store.begin());
        txn.rename("keep/f", "d/f").and_then(|()| txn.rollback()).unwrap();
        fixture.commit(|txn| txn.apply(&[remove]));
        want.remove(std::path::Path::new("d"));
        // The clean-up is not among the jobs until the revert is done.
        assert!(fixture.store.status().transactions[1].waits_for.is_some());
        fixture.reopen().assert_settles_to(&want);
    }
}

#[test]
fn an_ordinary_user_gets_past_its_own_modes() {
    as_ordinary_user(|| {
        for ending in ["rollback", "crash", "rollback_to", "writer"] {
            let mut fixture = Fixture::new(&["d/f", "d/gone", "ro/in/f"]);
            fixture.commit(|txn| txn.set_xattr("d/f", "user.k", "v").and_then(|()| txn.chmod("ro/in", 0o555)));
            let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
            txn.savepoint("s")
                .and_then(|()| txn.append("d/f", "more"))
                .and_then(|()| txn.set_xattr("d/f", "user.k", "w"))
                .unwrap();
            txn.unlink("d/gone")
                .and_then(|()| txn.remove_tree("ro/in"))
                .and_then(|()| txn.create("d/new", ""))
                .unwrap();
            txn.chmod("d/f", 0o400).and_then(|()| txn.chmod("d", 0o000)).unwrap();
            assert_errno(txn.read("d/f"), Errno::ACCESS);
            match ending {
                "crash" => fixture = fixture.crash(txn),
                "rollback_to" => txn.rollback_to("s").and_then(|()| txn.commit()).unwrap(),
                _ => drop(txn),
            }
            if ending == "writer" {
                fixture.commit(|txn| txn.lock("d/f"));
            }
            fixture.assert_settles_to(&before);
            fixture.commit(|txn| txn.remove_tree("ro"));
            fixture.assert_settles_to(&fixture.on_disk());
        }
    });
}

#[test]
fn no_path_leaves_the_root() {
    let (outside, fixture) = (tempfile::tempdir().unwrap(), Fixture::new(&["d/f"]));
    fs::write(outside.path().join("f"), "outside").unwrap();
    for (target, name) in [
        (outside.path().into(), "out"),
        ("../..".into(), "d/up"),
        ("../.undo".into(), "d/home"),
        (fixture.path("d"), "in"),
    ] {
        symlink::<std::path::PathBuf, _>(target, fixture.path(name)).unwrap();
    }
    let (before, outside_before) = (fixture.on_disk(), on_disk(outside.path()));
    let absolute = outside.path().join("f");
    for path in
        ["../f", "d/../../f", absolute.to_str().unwrap(), ".undo/x", "./.undo", "out/f", "d/up/f", "d/home/x", "a\0b"]
    {
        let kind = if path.contains('\0') { ErrorKind::Invalid } else { ErrorKind::OutsideRoot };
        assert_eq!(fixture.store.begin().put(path, "x").unwrap_err().kind(), kind, "{path}");
        assert_eq!(fixture.store.begin().rename("d/f", path).unwrap_err().kind(), kind, "{path}");
        assert_eq!(fixture.store.read(path).unwrap_err().kind(), kind, "{path}");
    }
    assert_errno(fixture.store.begin().chmod("out", 0o777), Errno::LOOP);
    assert_eq!(fixture.store.read("in/f").unwrap(), b"d/f");
    fixture.assert_settles_to(&before);

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                rustix::fs::renameat_with(CWD, fixture.path("d"), CWD, fixture.path("out"), RenameFlags::EXCHANGE)
                    .unwrap();
            }
        });
        for _ in 0..200 {
            let mut txn = fixture.store.begin();
            let outcome = txn.write_at("d/f", "x", 0).and_then(|()| txn.commit());
            is_done.fetch_or(outcome.is_err_and(|error| error.kind() != ErrorKind::OutsideRoot), Ordering::Relaxed);
        }
        assert!(!is_done.swap(true, Ordering::Relaxed));
    });
    assert_same(&outside_before, &on_disk(outside.path()), "outside");
}

#[test]
fn setuid_bits_and_capabilities_survive_a_write_that_is_undone_late() {
    let fixture = Fixture::new(&["tool"]);
    let capability = [[1, 0, 0, 2], [0, 4, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
    fixture.commit(|txn| txn.chmod("tool", 0o4755));
    if is_root() {
        fixture.commit(|txn| txn.set_xattr("tool", "security.capability", capability));
    } else {
        undo_testing::skip("the part on capabilities needs root");
    }
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.write_at("tool", "x", 0).and_then(|()| txn.rollback()).unwrap();
    // This takes over the metadata, and leaves the block to the revert.
    fixture.commit(|txn| txn.lock("tool"));
    fixture.assert_settles_to(&before);
}

#[test]
fn large_data_streams_in_and_out() {
    let fixture = Fixture::new(&["old"]);
    let data: Vec<u8> = (0..9_000_001u32).map(|i| (i % 251) as u8).collect();
    fixture.commit(|txn| txn.put_from("big", &data[..]));
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    txn.apply_from(Op::Write { path: "big".into(), data: Vec::new(), offset: Some(5) }, &data[..]).unwrap();
    assert_eq!(txn.read("big").unwrap(), [&data[..5], &data].concat());
    txn.truncate("big", 1).and_then(|()| txn.rollback()).unwrap();
    let mut read = Vec::new();
    fixture.store.reader().open("big").unwrap().read_to_end(&mut read).unwrap();
    assert!(read == data);
    fixture.assert_settles_to(&before);
}

#[test]
fn new_objects_get_their_modes_whatever_the_umask() {
    let fixture = Fixture::new(&[]);
    let mkdir = Op::Mkdir { path: "a/b/c/".into(), mode: Some(0o1777), parents: true };
    fixture.commit(|txn| {
        txn.apply(&[mkdir.clone(), mkdir, Op::Create { path: "a/b/c/f".into(), data: "x".into(), mode: Some(0o4777) }])
    });
    assert_eq!(
        ["a", "a/b/c", "a/b/c/f"].map(|path| fixture.path(path).metadata().unwrap().mode() & 0o7777),
        [0o755, 0o1777, 0o4777]
    );
}

#[test]
fn expect_compares_and_a_failure_names_its_operation() {
    let fixture = Fixture::new(&["a"]);
    fixture.commit(|txn| txn.expect("a", Some(b"a")).and_then(|()| txn.expect("no/such", None)));
    for (path, data) in [("a", Some("b")), ("a", None), ("b", Some(""))] {
        let ops = [Op::Lock { path: "x".into() }, Op::Expect { path: path.into(), data: data.map(Into::into) }];
        let error = fixture.store.begin().apply(&ops).unwrap_err();
        assert_eq!((error.kind(), error.index()), (ErrorKind::ExpectationFailed, Some(1)));
    }
}

#[test]
fn listing_pages_through_committed_names() {
    let fixture = Fixture::new(&["a", "b", "c", "d"]);
    let mut txn = fixture.store.begin();
    txn.unlink("b").and_then(|()| txn.rename("d", "aa")).unwrap();
    let page = |after: &str| {
        fixture.store.reader().list_page(".", Some(after.as_ref()), 2).map(|page| (page.items, page.more)).unwrap()
    };
    assert_eq!([page(""), page("b")], [(vec!["a".into(), "b".into()], true), (vec!["c".into(), "d".into()], false)]);
}
