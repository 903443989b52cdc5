//! The old bytes that a transaction logs do not outlast it.

use std::fs;
use std::path::{Path, PathBuf};

use undo_fs::{Store, Transaction};

use crate::support::{Fixture, options};

/// The files of the log, with their bytes. The reserve of space is only zeros.
fn log_files(root: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(root.join(".undo/log")).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| !path.file_name().unwrap().to_string_lossy().starts_with("ballast"));
    // A worker may rename a checkpoint meanwhile.
    paths.filter_map(|path| Some((path.clone(), fs::read(path).ok()?))).collect()
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

fn is_logged(root: &Path, text: &str) -> bool {
    log_files(root).iter().any(|(_, bytes)| find(bytes, text).is_some())
}

/// Opens the store with short segments, so that a few blocks span several.
fn open(root: &Path, workers: usize) -> Store {
    let mut config = undo_txn::Config::default();
    (config.segment_size, config.instant_abort_threshold) = (16 << 10, 0);
    options().config(config).workers(workers).open(root).unwrap()
}

/// Begins a transaction that overwrites a new file, which holds `secret` so many `times`.
fn overwrite(store: &Store, name: &str, secret: &str, times: usize) -> Transaction {
    fs::write(store.root().join(name), secret.repeat(times)).unwrap();
    let mut txn = store.begin();
    txn.write_at(name, vec![b'x'; secret.len() * times], 0).unwrap();
    assert!(is_logged(store.root(), secret));
    txn
}

/// Leaves the log in `root` as a crash would that comes now.
fn crash(store: Store, root: &Path) {
    let files = log_files(root);
    drop(store);
    log_files(root).into_iter().for_each(|(path, _)| fs::remove_file(path).unwrap());
    files.into_iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
}

#[test]
fn a_drain_and_a_close_erase_what_any_finished_transaction_logged() {
    let endings: [fn(&Store, Transaction); 4] = [
        |_, txn| txn.commit().unwrap(),
        |_, txn| _ = txn.rollback_and_wait().unwrap(),
        |store, mut txn| txn.prepare("gid").and_then(|()| store.commit_prepared("gid")).unwrap(),
        |store, mut txn| _ = txn.prepare("gid").and_then(|()| store.rollback_prepared("gid", true)).unwrap(),
    ];
    for (round, end) in endings.iter().cycle().take(16).enumerate() {
        let (dir, times, drains) = (tempfile::tempdir().unwrap(), [1, 10_000][round / 4 % 2], round < 8);
        let store = open(dir.path(), 0);
        end(&store, overwrite(&store, "file", "SECRET", times));
        if drains {
            store.drain().unwrap()
        } else {
            drop(store)
        }
        assert!(!is_logged(dir.path(), "SECRET"), "round {round}");
    }
}

#[test]
fn a_held_transaction_keeps_only_its_own_bytes_in_a_shared_segment() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path(), 0);
    let earlier = overwrite(&store, "earlier", "GONE-1", 1);
    overwrite(&store, "held", "NEEDED", 1).prepare("gid").unwrap();
    earlier.commit().and_then(|()| overwrite(&store, "later", "GONE-2", 10_000).commit()).unwrap();
    drop(store);
    assert!(!is_logged(dir.path(), "GONE-") && is_logged(dir.path(), "NEEDED"));

    open(dir.path(), 0).rollback_prepared("gid", true).unwrap();
    assert_eq!(fs::read(dir.path().join("held")).unwrap(), b"NEEDED");
    assert!(!is_logged(dir.path(), "NEEDED"));
}

#[test]
fn what_a_crash_left_is_erased_after_the_next_opening() {
    for is_behind_a_checkpoint in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        let store = open(dir.path(), 0);
        overwrite(&store, "file", "SECRET", 1).commit().unwrap();
        if is_behind_a_checkpoint {
            store.checkpoint().unwrap();
        }
        crash(store, dir.path());
        assert!(is_logged(dir.path(), "SECRET"));
        drop(open(dir.path(), 0));
        assert!(!is_logged(dir.path(), "SECRET"));
    }
}

#[test]
fn a_torn_erasure_harms_neither_a_rebuild_of_the_index_nor_the_next_erasure() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path(), 0);
    overwrite(&store, "file", "SECRET", 2).commit().unwrap();
    overwrite(&store, "held", "NEEDED", 1).prepare("gid").and_then(|()| store.checkpoint()).unwrap();
    crash(store, dir.path());
    for (path, mut bytes) in log_files(dir.path()) {
        if let Some(at) = find(&bytes, "SECRET") {
            bytes[at..at + 6].fill(0);
        } else if path.extension().is_some_and(|extension| extension == "run") {
            bytes.fill(1);
        }
        fs::write(path, bytes).unwrap();
    }
    let store = open(dir.path(), 0);
    assert_eq!(store.read("held").unwrap(), b"NEEDED");
    store.drain().unwrap();
    assert!(!is_logged(dir.path(), "SECRET"));
}

#[test]
fn workers_erase_without_being_asked() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path(), 1);
    for secret in ["SECRET-1", "SECRET-2"] {
        overwrite(&store, "file", secret, 1).commit().unwrap();
        let mut attempts = (0..6000).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(10)));
        assert!(attempts.any(|_| !is_logged(dir.path(), secret)), "{secret} stays");
    }
}

#[test]
fn nothing_is_written_unless_there_are_bytes_to_erase() {
    let fixture = Fixture::new(&["a", "b", "c"]);
    fixture.commit(|txn| txn.put("a", "new").and_then(|()| txn.unlink("b")).and_then(|()| txn.chmod("c", 0o600)));
    let fixture = fixture.reopen();
    fixture.store.drain().unwrap();
    assert!(!fixture.path(".undo/log/checkpoint").exists());

    // Nor is an erasure repeated by the next opening.
    fixture.commit(|txn| txn.write_at("c", "x", 0));
    let fixture = fixture.reopen();
    let before = log_files(fixture.dir.path());
    fixture.store.discard_finished().unwrap();
    assert!(before == log_files(fixture.reopen().dir.path()));
}
