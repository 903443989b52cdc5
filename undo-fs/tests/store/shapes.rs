//! Shapes that must not grow the stack or the log, and real workers racing with writers.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use undo_fs::external::{Extent, External, Request, Subject};
use undo_fs::{ErrorKind, Op, RenameFlag};

use crate::support::{Fixture, assert_same, on_disk, options, through};

#[test]
fn thousands_of_nested_directories_are_read_and_undone_on_a_small_stack() {
    let names: Vec<String> = (0..=3000).map(|number| format!("d{number}/")).chain(["d0/f".into()]).collect();
    let work = move || {
        let fixture = Fixture::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
        let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
        let nest = |n| Op::Rename {
            from: format!("d{n}").into(),
            to: format!("d{}/s", n + 1).into(),
            flag: RenameFlag::Replace,
        };
        txn.apply(&(0..3000).map(nest).collect::<Vec<_>>()).unwrap();
        assert_eq!(txn.reader().diff(None, usize::MAX).unwrap().items.len(), 3000);
        let fixture = fixture.crash(txn);
        assert_eq!(fixture.store.read("d0/f").unwrap(), b"d0/f");
        fixture.assert_settles_to(&before);
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn a_hole_is_one_record_and_comes_back() {
    let fixture = Fixture::new(&["image"]);
    let file = fs::File::options().write(true).open(fixture.path("image")).unwrap();
    file.set_len(1 << 40).and_then(|()| file.write_all_at(b"middle", 1 << 30)).unwrap();
    let (blocks, mut txn) = (file.metadata().unwrap().blocks(), fixture.store.begin());
    txn.request(&Request::Expose(Subject::Path("image".into()), Extent::Content)).unwrap();
    [9000, 1 << 30, 1 << 35, 1 << 40].into_iter().try_for_each(|offset| file.write_all_at(b"theirs", offset)).unwrap();
    drop(file);
    assert!(txn.rollback().unwrap().records < 12);
    let read = |offset| fixture.store.reader().read_at("image", offset, 6).unwrap().0;
    assert_eq!([read(9000), read(1 << 30), read(1 << 40)], [&[0; 6][..], b"middle", b""]);
    // A later writer restores the hole that it writes in, so the rest of the revert cannot undo its work.
    fixture.commit(|txn| txn.write_at("image", "later!", 1 << 35));
    fixture.store.drain().unwrap();
    assert_eq!([read(9000), read(1 << 30), read(1 << 35)], [&[0; 6][..], b"middle", b"later!"]);
    assert!(fixture.path("image").metadata().unwrap().blocks() <= blocks + 16);
}

#[test]
fn a_damaged_index_is_rebuilt_from_the_log() {
    for damage in [|bytes: &mut Vec<u8>| bytes.iter_mut().skip(12).for_each(|byte| *byte = 7), Vec::clear] {
        let fixture = Fixture::new(&["kept", "taken"]);
        let mut txn = fixture.store.begin();
        txn.chmod("kept", 0o600).and_then(|()| txn.chmod("taken", 0o600)).and_then(|()| txn.rollback()).unwrap();
        // The record that hands this key over is in a segment of its own, which has nothing else that is needed.
        fixture.commit(|txn| txn.put("big", vec![1; 5 << 20]));
        let filler = || fixture.commit(|txn| txn.write_at("big", vec![2; 5 << 20], 0));
        filler();
        fixture.commit(|txn| txn.chmod("taken", 0o640));
        filler();
        fixture.store.checkpoint().unwrap();
        let want = through(fixture.store.reader());
        let Fixture { store, dir } = fixture;
        drop(store);
        let files = fs::read_dir(dir.path().join(".undo/log")).unwrap().map(|file| file.unwrap().path());
        let runs: Vec<_> = files.filter(|path| path.extension().is_some_and(|it| it == "run")).collect();
        assert!(!runs.is_empty());
        for run in runs {
            let mut bytes = fs::read(&run).unwrap();
            damage(&mut bytes);
            fs::write(run, bytes).unwrap();
        }
        Fixture { store: options().open(&dir).unwrap(), dir }.assert_settles_to(&want);
    }
}

#[test]
fn writers_that_race_each_other_and_the_workers_leave_nothing_behind() {
    for seed in 0..4 {
        let Fixture { store, dir } = Fixture::new(&["a/a/a", "a/b/", "b/a", "b/b/b/", "c"]);
        drop(store);
        let (before, store) = (
            on_disk(dir.path()),
            options().workers(2).lock_timeout(std::time::Duration::from_millis(20)).open(&dir).unwrap(),
        );
        let abort_some = |mut rng: fastrand::Rng| {
            for _ in 0..40 {
                let mut txn = store.begin();
                for _ in 0..12 {
                    let [from, to] =
                        [(); 2].map(|()| (0..rng.u8(1..4)).map(|_| rng.char('a'..='c').to_string()).collect());
                    let op = match rng.u8(..8) {
                        0 => Op::Put { path: to, data: vec![1], mode: None },
                        1 => Op::Write { path: to, data: vec![2; 5000], offset: None },
                        2 => Op::RemoveTree { path: to },
                        3 => Op::Link { from, to },
                        4 => Op::Mkdir { path: to, mode: None, parents: false },
                        5 => Op::Rename { from, to, flag: RenameFlag::Exchange },
                        _ => Op::Rename { from, to, flag: RenameFlag::Replace },
                    };
                    if let Err(error) = txn.savepoint("step").and_then(|()| txn.apply(&[op])) {
                        assert!(
                            error.raw_os_error().is_some()
                                || matches!(error.kind(), ErrorKind::LockTimeout | ErrorKind::Deadlock),
                            "{error}"
                        );
                        txn.rollback_to("step").unwrap();
                    }
                }
                txn.rollback().unwrap();
                assert_same(&before, &through(store.reader()), &format!("seed {seed}"));
            }
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|thread| _ = scope.spawn(move || abort_some(fastrand::Rng::with_seed(seed * 3 + thread))))
        });
        Fixture { store, dir }.assert_settles_to(&before);
    }
}
