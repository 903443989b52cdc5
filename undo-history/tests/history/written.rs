//! An entry also keeps the small files that it left in the tree, so its diff outlives later edits.

use std::fs;

use undo_fs::{Op, State};
use undo_history::{Error, Side};

use crate::support::Site;

/// `size` bytes that no other file has.
fn bytes(name: &str, size: usize) -> Vec<u8> {
    let mut bytes = vec![b'.'; size];
    bytes[..name.len()].copy_from_slice(name.as_bytes());
    bytes
}

/// Overwrites each file outside history. Returns those whose bytes on `side` of entry 1 can still be read.
fn survivors(site: &Site, side: Side, files: &[(String, usize)]) -> Vec<String> {
    site.store.drain().unwrap();
    files.iter().for_each(|(name, _)| fs::write(site.path(name), "later").unwrap());
    let state = site.history.state(1, side).unwrap();
    let is_kept = |(name, size): &&(String, usize)| match state.part(name.as_ref(), 0, usize::MAX, None) {
        Err(Error::NotKept(_)) => false,
        read => (assert!(read.unwrap().data == bytes(name, *size), "{name}"), true).1,
    };
    files.iter().filter(is_kept).map(|(name, _)| name.clone()).collect()
}

/// Commits the files. A name that starts with `put` or `write` is there before, and is changed in that way.
fn kept_of(files: &[(String, usize)]) -> Vec<String> {
    let is_old = |name: &&str| name.starts_with("put") || name.starts_with("write");
    let site = Site::new(&Vec::from_iter(files.iter().map(|(name, _)| &**name).filter(is_old)));
    let op = |(name, size): &(String, usize)| match (name.into(), bytes(name, *size)) {
        (path, data) if name.starts_with("write") => Op::Write { path, data, offset: Some(0) },
        (path, data) => Op::Put { path, data, mode: None },
    };
    site.commit(|txn| txn.apply(&Vec::from_iter(files.iter().map(op))));
    survivors(&site, Side::After, files)
}

#[test]
fn a_file_is_kept_up_to_one_mib() {
    let sizes = |how| [(how, 1 << 20), (how, (1 << 20) + 1)].map(|(how, size)| (format!("{how}-{size}"), size));
    let files = ["new", "put", "write"].map(sizes).concat();
    assert_eq!(kept_of(&files), ["new-1048576", "put-1048576", "write-1048576"]);
}

#[test]
fn modified_files_come_first_within_the_limits_of_number_and_size() {
    for (limit, size) in [(1000, 20), (16, 1 << 20)] {
        let mut names = Vec::from_iter((0..limit + 2).map(|number| format!("new-{number}")));
        names.insert(0, "put-first".into());
        names.push("write-last".into());
        let kept = kept_of(&Vec::from_iter(names.into_iter().map(|name| (name, size))));
        assert_eq!((kept.len(), &*kept[0], &*kept[limit - 1]), (limit, "put-first", "write-last"));
    }
}

#[test]
fn a_rollback_keeps_the_versions_that_it_has_put_back() {
    let files = ["put", "write", "removed"].map(|name| (name.to_owned(), name.len()));
    let site = Site::new(&["put", "write", "removed"]);
    let mut txn = site.history.begin("fails").unwrap();
    txn.put("put", "new").and_then(|()| txn.append("write", "!")).and_then(|()| txn.unlink("removed")).unwrap();
    drop(txn);
    assert_eq!(survivors(&site, Side::Before, &files[..2]), ["put", "write"]);
    assert_eq!(
        site.history.state(1, Side::After).unwrap().part("write".as_ref(), 0, 99, None).unwrap().data,
        b"write!"
    );
}
