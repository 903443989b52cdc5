//! What a user of `std::fs` expects: handles, copies, refusals that do no harm, retries, and `io::Error`s.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use undo_fs::{ErrorKind, Op, Store, Transaction};

fn store_with(files: &[(&str, &[u8])]) -> (tempfile::TempDir, Store) {
    let root = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, data)| std::fs::write(root.path().join(name), data).unwrap());
    let store = Store::open(&root).unwrap();
    (root, store)
}

#[test]
fn a_handle_reads_writes_and_seeks_as_a_plain_file_does() {
    let ((_root, store), mut rng) = (store_with(&[("f", b"what was there")]), fastrand::Rng::with_seed(1));
    let (mut txn, mut plain) = (store.begin(), tempfile::tempfile().unwrap());
    plain.write_all(b"what was there").and_then(|()| plain.rewind()).unwrap();
    let mut file = txn.open_file("f").unwrap();
    for step in 0..300 {
        let len = if step == 100 { 9 << 20 } else { rng.usize(..5000) };
        match if step == 100 { 0 } else { rng.u8(..8) } {
            0..3 => {
                let data = vec![rng.u8(..); len];
                file.write_all(&data).and_then(|()| plain.write_all(&data)).unwrap();
            }
            3..5 => {
                let read = |from: &mut dyn Read| {
                    let mut data = Vec::new();
                    from.take(len as u64).read_to_end(&mut data).map(|_| data).unwrap()
                };
                assert!(read(&mut file) == read(&mut plain), "step {step}");
            }
            5..7 => {
                let distance = rng.i64(-9000..3000);
                let to =
                    [SeekFrom::Start(len as u64), SeekFrom::Current(distance), SeekFrom::End(distance)][rng.usize(..3)];
                assert_eq!(
                    file.seek(to).map_err(|it| it.raw_os_error()),
                    plain.seek(to).map_err(|it| it.raw_os_error())
                );
            }
            _ => file.set_len(len as u64).map(|()| plain.set_len(len as u64).unwrap()).unwrap(),
        }
    }
    drop(file);
    let mut expected = Vec::new();
    plain.rewind().and_then(|()| plain.read_to_end(&mut expected)).unwrap();
    assert!(txn.read("f").unwrap() == expected);
    txn.rollback().unwrap();
    assert_eq!(store.read_to_string("f").unwrap(), "what was there");
}

#[test]
fn a_write_that_fails_when_its_handle_is_dropped_stops_the_commit() {
    let (_root, store) = store_with(&[("f", &[1; 1 << 16])]);
    let mut txn = store.begin();
    txn.limit_undo_bytes(4096);
    txn.open_file("f").unwrap().write_all(&[2; 1 << 16]).unwrap();
    assert_eq!(txn.commit().unwrap_err().kind(), ErrorKind::TransactionFailed);
    assert!(store.read("f").unwrap() == [1; 1 << 16]);
}

#[test]
fn a_copy_has_the_transactions_own_bytes_and_the_mode() {
    let ((_root, store), large) =
        (store_with(&[("other", b"old")]), Vec::from_iter((0..3 << 20).map(|i| (i % 251) as u8)));
    let mut txn = store.begin();
    txn.put("f", large.clone()).and_then(|()| txn.chmod("f", 0o440)).unwrap();
    assert_eq!(["new", "other", "f"].map(|to| txn.copy("f", to).unwrap()), [3 << 20; 3]);
    assert_eq!(io::Error::from(txn.copy("missing", "other").unwrap_err()).kind(), io::ErrorKind::NotFound);
    assert_eq!(
        (txn.exists("new").unwrap(), store.exists("new").unwrap(), txn.exists("f/x").unwrap()),
        (true, false, false)
    );
    txn.commit().unwrap();
    for name in ["f", "new", "other"] {
        assert!(store.read(name).unwrap() == large && store.reader().stat(name).unwrap().mode == 0o440, "{name}");
    }
}

#[test]
fn only_a_refusal_that_has_changed_nothing_leaves_the_transaction_usable() {
    type Call = fn(&mut Transaction) -> undo_fs::Result<()>;
    let calls: [(Call, bool); 8] = [
        (|txn| txn.unlink("missing"), true),
        (|txn| txn.create("f", "again"), true),
        (|txn| txn.mkdir("f/sub"), true),
        (|txn| txn.put("../out", ""), true),
        (|txn| txn.remove_xattr("f", "user.none"), true),
        (|txn| txn.open_file("missing").map(drop), true),
        (|txn| txn.expect("f", None), false),
        (|txn| txn.apply(&[Op::Unlink { path: "f".into() }, Op::Unlink { path: "missing".into() }]), false),
    ];
    for (index, (call, goes_on)) in calls.into_iter().enumerate() {
        let (_root, store) = store_with(&[("f", b"old")]);
        let mut txn = store.begin();
        txn.put("before", "").unwrap();
        call(&mut txn).unwrap_err();
        assert_eq!(txn.put("after", "").and_then(|()| txn.commit()).is_ok(), goes_on, "call {index}");
        let names: &[&str] = if goes_on { &["after", "before", "f"] } else { &["f"] };
        assert!(store.reader().list(".").unwrap() == names && store.read("f").unwrap() == b"old", "call {index}");
    }
}

#[test]
fn create_file_refuses_a_file_that_may_not_be_written_to() {
    crate::support::as_ordinary_user(|| {
        let (_root, store) = store_with(&[("f", b"old")]);
        let mut txn = store.begin();
        txn.chmod("f", 0o444).unwrap();
        crate::support::assert_errno(txn.create_file("f"), rustix::io::Errno::ACCESS);
        txn.commit().unwrap();
        assert!(store.read("f").unwrap() == b"old" && !store.exists("f/").unwrap());
    });
}

#[test]
fn transact_runs_the_loser_of_a_deadlock_again_and_no_other_failure() {
    let ((_root, store), both_have_one, attempts) =
        (store_with(&[("a", b""), ("b", b"")]), Barrier::new(2), AtomicU32::new(0));
    let append = |first: &str, second: &str| {
        store.transact(|txn| -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
            txn.append(first, "x")?;
            if attempts.fetch_add(1, Relaxed) < 2 {
                both_have_one.wait();
            }
            Ok(txn.append(second, "x").map_err(|_| "an error that hides its cause")?)
        })
    };
    std::thread::scope(|scope| {
        scope.spawn(|| append("a", "b").unwrap());
        append("b", "a").unwrap();
    });
    assert_eq!(store.read_all(["a", "b"]).unwrap(), [Some(b"xx".into()), Some(b"xx".into())]);
    assert!(attempts.swap(0, Relaxed) >= 3);

    let failed = store.transact(|txn| {
        txn.unlink("a").inspect(|()| _ = attempts.fetch_add(1, Relaxed)).and_then(|()| txn.unlink("a"))
    });
    assert_eq!((failed.is_err(), attempts.into_inner(), store.exists("a").unwrap()), (true, 1, true));
}

#[test]
fn transact_runs_again_after_a_file_has_changed_while_it_was_read() {
    let ((_root, store), mut attempts) = (store_with(&[("f", &vec![1; 3 << 20])]), 0);
    let data = store.transact(|txn| -> io::Result<Vec<u8>> {
        let (mut file, mut data) = (txn.reader().open("f")?, vec![0]);
        file.read_exact(&mut data)?;
        attempts += 1;
        if attempts == 1 {
            store.transact(|other| other.put("f", "new"))?;
        }
        file.read_to_end(&mut data).map(|_| data)
    });
    assert_eq!((&data.unwrap()[..], attempts), (&b"new"[..], 2));
}

#[test]
fn files_that_are_read_together_show_the_same_commits() {
    let ((_root, store), is_done) = (store_with(&[("a", b"0"), ("b", b"0")]), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let write = |txn: &mut Transaction, n: u32| {
                txn.put("a", n.to_string()).and_then(|()| txn.write_at("b", n.to_string(), 0))
            };
            let written = (1..200).try_for_each(|n| store.transact(|txn| write(txn, n)));
            is_done.store(true, Relaxed);
            written.unwrap();
        });
        while !is_done.load(Relaxed) {
            let files = store.read_all(["a", "missing", "b"]).unwrap();
            assert!(files[0].is_some() && files[0] == files[2] && files[1].is_none(), "{files:?}");
        }
    });
    assert_eq!(store.reader().read_all_within(["a", "b"], 5).unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(store.reader().read_all_within(["a", "b"], 6).unwrap().len(), 2);
}

#[test]
fn an_error_keeps_its_kind_and_errno_as_an_io_error() {
    let (_root, store) = store_with(&[("binary", b"\xff")]);
    let (mut holder, mut txn) = (store.begin(), store.begin());
    holder.lock("f").unwrap();
    txn.set_lock_timeout(Duration::ZERO);
    let errors = [store.read("f").map(drop), store.read_to_string("binary").map(drop), txn.put("f", "")];
    let found = errors.map(|it| io::Error::from(it.unwrap_err())).map(|error| (error.kind(), error.raw_os_error()));
    assert_eq!(
        found,
        [(io::ErrorKind::NotFound, Some(2)), (io::ErrorKind::InvalidData, None), (io::ErrorKind::TimedOut, None)]
    );
}

#[test]
fn logging_ahead_leaves_the_programs_lock_on_a_neighbouring_file() {
    let dir = tempfile::tempdir().unwrap();
    let names: Vec<_> = (10..60).map(|number| format!("file{number}")).collect();
    names.iter().for_each(|name| std::fs::write(dir.path().join(name), "old").unwrap());
    let locked = std::fs::File::open(dir.path().join("file30")).unwrap();
    rustix::fs::fcntl_lock(&locked, rustix::fs::FlockOperation::LockShared).unwrap();
    let store = undo_fs::Store::open(dir.path()).unwrap();
    let mut txn = store.begin();
    names.iter().filter(|name| *name != "file30").for_each(|name| txn.write_at(name, "new", 0).unwrap());
    txn.commit().unwrap();
    let info = format!("/proc/self/fdinfo/{}", std::os::fd::AsRawFd::as_raw_fd(&locked));
    assert!(std::fs::read_to_string(info).unwrap().contains("POSIX"));
}
