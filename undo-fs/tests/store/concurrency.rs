//! Who waits for whom.

use std::sync::Barrier;
use std::time::Duration;

use undo_fs::{ErrorKind, Op, Result, Transaction};

use crate::support::{Fixture, assert_same, through};

#[test]
fn conflicting_changes_wait_and_others_do_not() {
    type Change = fn(&mut Transaction) -> Result<()>;
    let cases: [(Change, Change, bool); 16] = [
        (|txn| txn.append("d/a", "x"), |txn| txn.lock("d"), true),
        (|txn| txn.mkdir_all("d/x/y"), |txn| txn.lock("d/"), true),
        (|txn| txn.unlink("d/a"), |txn| txn.lock("."), true),
        (|txn| txn.lock("d"), |txn| txn.append("d/a", "x"), true),
        (|txn| txn.lock("."), |txn| txn.append("d/a", "x"), true),
        (|txn| txn.lock("."), |txn| txn.lock("."), true),
        (|txn| txn.mkdir("e"), |txn| txn.lock("d"), false),
        (|txn| txn.append("d/a", "x"), |txn| txn.chmod("d/a", 0o600), true),
        (|txn| txn.lock("d/a"), |txn| txn.put("d/a", ""), true),
        (|txn| txn.lock("d/new"), |txn| txn.create("d/new", ""), true),
        (|txn| txn.append("d/a", "x"), |txn| txn.rename("d", "e"), true),
        (|txn| txn.append("d/a", "x"), |txn| txn.chmod("d", 0o700), true),
        (|txn| txn.remove_tree("d"), |txn| txn.append("d/a", "x"), true),
        (|txn| txn.chmod("d", 0o700), |txn| txn.create("d/new", ""), true),
        (|txn| txn.unlink("d/a"), |txn| txn.rename("d/b", "d/c"), false),
        (|txn| txn.mkdir("d/x"), |txn| txn.mkdir("d/y"), false),
    ];
    let fixture = Fixture::new(&["d/a", "d/b"]);
    let before = fixture.on_disk();
    for (number, (first, second, conflicts)) in cases.into_iter().enumerate() {
        let mut holder = fixture.store.begin();
        first(&mut holder).unwrap();
        let outcome = second(&mut fixture.store.begin()).map_err(|error| error.kind());
        assert_eq!(outcome, if conflicts { Err(ErrorKind::LockTimeout) } else { Ok(()) }, "case {number}");
        assert_same(&before, &through(fixture.store.reader()), "a reader");
        drop(holder);
        second(&mut fixture.store.begin()).unwrap();
    }
    fixture.assert_settles_to(&before);
}

#[test]
fn of_two_in_a_deadlock_one_is_refused_and_the_other_goes_on() {
    let (fixture, both_hold) = (Fixture::new(&["a", "b"]), Barrier::new(2));
    let cross = |first, second| {
        let mut txn = fixture.store.begin();
        txn.set_lock_timeout(Duration::MAX);
        txn.lock(first).unwrap();
        both_hold.wait();
        txn.lock(second).err().map(|error| error.kind())
    };
    let outcomes = std::thread::scope(|scope| {
        [scope.spawn(|| cross("a", "b")), scope.spawn(|| cross("b", "a"))].map(|t| t.join().unwrap())
    });
    assert!(outcomes.contains(&None) && outcomes.contains(&Some(ErrorKind::Deadlock)), "{outcomes:?}");
}

#[test]
fn a_prepared_transaction_keeps_its_locks_and_its_name_across_a_restart() {
    let fixture = Fixture::new(&["a"]);
    let mut txn = fixture.store.begin();
    txn.put("a", "new").and_then(|()| txn.prepare("p")).unwrap();
    let fixture = fixture.crash(txn);
    assert_eq!(fixture.store.begin().unlink("a").unwrap_err().kind(), ErrorKind::LockTimeout);
    assert_eq!(fixture.store.begin().prepare("p").unwrap_err().kind(), ErrorKind::DuplicateGid);
    assert_eq!(
        [fixture.store.read("a").unwrap(), fixture.store.prepared_reader("p").read("a").unwrap()],
        [&b"a"[..], b"new"]
    );
    fixture.store.commit_prepared("p").unwrap();
    assert_eq!(fixture.store.rollback_prepared("p", true).unwrap_err().kind(), ErrorKind::UnknownGid);
    assert_eq!(fixture.store.read("a").unwrap(), b"new");
}

#[test]
fn a_reader_can_be_sent_to_other_threads() {
    let fixture = crate::support::Fixture::new(&["f"]);
    let mut txn = fixture.store.begin();
    txn.put("f", "new").unwrap();
    let readers = [fixture.store.reader(), txn.reader()];
    let read = std::thread::scope(|scope| readers.map(|it| scope.spawn(move || it.read("f").unwrap()).join().unwrap()));
    assert_eq!(read, [&b"f"[..], b"new"]);
}

#[test]
fn those_that_wait_to_lock_a_directory_hold_up_neither_its_writer_nor_each_other() {
    for dir in ["d", "."] {
        let fixture = Fixture::new(&["d/a", "d/b"]);
        let (store, mut writer) = (&fixture.store, fixture.store.begin());
        writer.put("d/a", "new").unwrap();
        let read_locked = || {
            let mut txn = store.begin();
            txn.set_lock_timeout(Duration::MAX);
            txn.lock(dir).unwrap();
            ["d/a", "d/b"].map(|path| txn.read(path).unwrap())
        };
        std::thread::scope(|scope| {
            let lockers = [scope.spawn(read_locked), scope.spawn(read_locked)];
            let waiting = || store.status().transactions.iter().filter(|txn| txn.waits_for.is_some()).count();
            while waiting() < 2 && !lockers.iter().any(|locker| locker.is_finished()) {
                std::thread::yield_now();
            }
            writer.put("d/b", "new").and_then(|()| writer.commit()).unwrap();
            assert_eq!(lockers.map(|locker| locker.join().unwrap()), [[b"new"; 2]; 2]);
        });
    }
}

#[test]
fn puts_from_many_threads_keep_each_files_mode_while_others_change_it_and_roll_back() {
    let paths: Vec<String> = (0..8).map(|number| format!("d{}/f{number}", number % 2)).collect();
    let fixture = Fixture::new(&paths.iter().map(String::as_str).collect::<Vec<_>>());
    let (store, mode_of) = (&fixture.store, |number: usize| 0o600 | number as u32);
    fixture.commit(|txn| paths.iter().enumerate().try_for_each(|(number, path)| txn.chmod(path, mode_of(number))));
    let begin = || {
        let mut txn = store.begin();
        txn.set_lock_timeout(Duration::MAX);
        txn
    };
    let put_each_time = |number: usize| {
        for round in 0..25 {
            let put = Op::Put { path: paths[number].clone().into(), data: vec![round], mode: None };
            begin().commit_with(&[put]).unwrap();
            begin().chmod(&paths[(number + 1) % paths.len()], 0o777).unwrap();
        }
    };
    std::thread::scope(|scope| (0..paths.len()).for_each(|number| _ = scope.spawn(move || put_each_time(number))));
    store.drain().unwrap();
    let tree = fixture.on_disk();
    for (number, path) in paths.iter().enumerate() {
        let file = &tree[std::path::Path::new(path)];
        assert_eq!((file.mode, &file.data[..]), (mode_of(number), &[24][..]), "{path}");
    }
}
