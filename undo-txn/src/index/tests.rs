use undo_wal::storage::{Backend, Directory};

use super::*;

fn checkpoint(index: &Index, number: u64, owners: &BTreeSet<Xid>, records: u64) {
    index.freeze();
    index.install(index.write_frozen(number, &Live { owners: owners.clone(), records }, number, true).unwrap());
    index.remove_unused_runs(0).unwrap();
}

fn empty() -> (tempfile::TempDir, Index) {
    let dir = tempfile::tempdir().unwrap();
    let index = Index::open(Arc::new(Directory::open(&dir, Backend::Sync).unwrap()), Vec::new()).unwrap();
    (dir, index)
}

#[test]
fn it_agrees_with_a_map_while_owners_come_and_go() {
    let ((_dir, index), mut rng) = (empty(), fastrand::Rng::with_seed(7));
    let (mut model, mut owners) = (BTreeMap::new(), BTreeSet::new());
    for round in 1..=60 {
        owners.insert(Xid::new(round));
        for step in 0..rng.choice([1, 30, 3000]).unwrap() {
            let key = format!("{:04}{}", rng.u32(..5000), "x".repeat(rng.choice([0, 0, 900]).unwrap())).into_bytes();
            let entry =
                Entry { xid: Xid::new(round), lsn: Lsn::new(round << 32 | step).unwrap(), lock_only: rng.bool() };
            index.insert(&key, entry);
            model.insert(key, entry);
        }
        owners.retain(|_| rng.u8(..8) > 0);
        checkpoint(&index, round, &owners, 1 << 20);

        let alive = |entry: Entry| owners.contains(&entry.xid).then_some(entry);
        let want = model.iter().filter(|(key, _)| key.starts_with(b"1"));
        let want: Vec<_> = want.filter_map(|(key, entry)| Some((Bytes::from(key.clone()), alive(*entry)?))).collect();
        assert_eq!(index.scan(b"1", b"", usize::MAX, alive).unwrap(), want);
        for (key, entry) in model.iter().step_by(7) {
            assert_eq!(index.get(key).unwrap().and_then(alive), alive(*entry));
        }
    }
    checkpoint(&index, 61, &BTreeSet::new(), 0);
    assert_eq!(index.storage.list().unwrap(), Vec::<String>::new());
}

#[test]
fn a_flipped_byte_is_reported() {
    let (dir, index) = empty();
    index.insert(b"key", Entry { xid: Xid::new(1), lsn: Lsn::new(1).unwrap(), lock_only: false });
    checkpoint(&index, 1, &BTreeSet::from([Xid::new(1)]), 1);
    let path = dir.path().join("0000000001.run");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[13] ^= 1;
    std::fs::write(path, bytes).unwrap();
    assert_eq!(index.get(b"key").unwrap_err().to_string(), "the index at 0000000001.run:12 is damaged");
}

#[test]
fn runs_stay_few_and_entries_are_rewritten_a_few_times() {
    let (mut sizes, mut written) = (Vec::new(), 0);
    for round in 1..=1000 {
        let merged: u64 = sizes.split_off(merge::runs_to_keep(&sizes, 8000, round * 8000)).iter().sum();
        sizes.push(merged + 8000);
        written += merged + 8000;
        assert!(sizes.len() <= 15, "{sizes:?}");
    }
    assert!(written <= 5 * 1000 * 8000, "{written}");
}

#[test]
fn a_run_that_is_wrong_despite_its_checksums_is_damage() {
    const PAIR: usize = 1 + 16;
    // The second key becomes equal to the first, or its record becomes none.
    for (at, byte) in [(PAIR, b'a'), (PAIR + 9, 0)] {
        let ((dir, index), owners) = (empty(), BTreeSet::from([Xid::new(1)]));
        for (key, lsn) in [(b"a", 1), (b"b", 2)] {
            index.insert(key, Entry { xid: Xid::new(1), lsn: Lsn::new(lsn).unwrap(), lock_only: false });
        }
        checkpoint(&index, 1, &owners, 2);
        let (path, root) = (dir.path().join("0000000001.run"), index.layers.read().runs[0].info.root);
        let mut bytes = std::fs::read(&path).unwrap();
        let (body, sum) = bytes[root.offset as usize..][..root.len as usize].split_last_chunk_mut().unwrap();
        body[at] = byte;
        *sum = block::checksum(1, root.offset, body);
        std::fs::write(path, bytes).unwrap();
        assert!(matches!(index.scan(b"", b"", usize::MAX, Some), Err(crate::Error::Damaged(_))), "{at}");
    }
}

#[test]
#[should_panic(expected = "X1")]
fn an_older_entry_cannot_follow_a_newer_one() {
    let (_dir, index) = empty();
    for lsn in [2, 1] {
        index.insert(b"key", Entry { xid: Xid::new(1), lsn: Lsn::new(lsn).unwrap(), lock_only: false });
    }
}
