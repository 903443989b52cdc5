//! Range reads of the example map show the committed state, whatever other transactions have done.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::time::Duration;

use undo_examples::ordered::{Entries, OrderedMap, insert, range, remove_range};
use undo_txn::Error;

fn key(number: u32) -> String {
    format!("{number:04}")
}

fn entries(numbers: impl Iterator<Item = u32>, value: &str) -> Entries {
    numbers.map(|number| (key(number), value.into())).collect()
}

#[test]
fn ranges_match_a_model_through_commits_rollbacks_and_reopenings() {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (mut engine, mut committed) = (OrderedMap::open(dir.path()).unwrap(), Entries::new());
    let mut losers = 0;
    for round in 0..40 {
        let (mut txn, mut own) = (engine.begin(), committed.clone());
        txn.set_instant_abort_threshold(0);
        // More keys than one page of a scan.
        let added = entries((0..1000).filter(|_| rng.bool()), &round.to_string());
        insert(&mut txn, &added).unwrap();
        own.extend(added);
        let (start, end) = (key(rng.u32(..500)), key(rng.u32(400..1000)));
        remove_range(&mut txn, &start..&end).unwrap();
        own.retain(|key, _| !(&start..&end).contains(&key));
        if rng.bool() {
            engine.checkpoint().unwrap();
        }

        let (start, end) = (key(rng.u32(..300)), key(rng.u32(200..1100)));
        let within = |all: &Entries| -> Entries {
            all.clone().into_iter().filter(|(key, _)| (&start..&end).contains(&key)).collect()
        };
        assert_eq!(txn.read(|view| range(view, &start..&end)).unwrap(), within(&own));
        assert_eq!(engine.read(|view| range(view, &start..&end)).unwrap(), within(&committed));
        match rng.u8(..3) {
            0 => committed = txn.commit().map(|()| own).unwrap(),
            1 => assert!(txn.rollback().unwrap().deferred),
            _ => {
                // The changes reach the file, and nothing reverts them before the engine closes.
                txn.force().unwrap();
                drop((txn, engine));
                engine = OrderedMap::open(dir.path()).unwrap();
                losers += engine.status().recovery.losers;
            }
        }
        assert_eq!(engine.read(|view| range(view, &start..&end)).unwrap(), within(&committed));
    }
    engine.drain().unwrap();
    let on_disk: Entries = serde_json::from_slice(&std::fs::read(dir.path().join("map")).unwrap()).unwrap();
    assert_eq!(on_disk, committed);
    assert!(losers > 0 && !committed.is_empty());
}

#[test]
fn removing_a_range_takes_the_keys_that_another_transaction_has_removed() {
    let dir = tempfile::tempdir().unwrap();
    let engine = OrderedMap::open(dir.path()).unwrap();
    let mut txn = engine.begin();
    insert(&mut txn, &entries(0..10, "old")).and_then(|()| txn.commit()).unwrap();
    let mut first = engine.begin();
    first.set_instant_abort_threshold(0);
    remove_range(&mut first, "0".."1").unwrap();

    let mut second = engine.begin();
    second.set_lock_timeout(Duration::ZERO);
    assert!(matches!(remove_range(&mut second, "0".."0005"), Err(Error::LockTimeout(owner)) if owner == first.xid()));
    first.rollback().unwrap();
    let mut third = engine.begin();
    remove_range(&mut third, "0".."0005").and_then(|()| third.commit()).unwrap();
    engine.drain().unwrap();
    assert_eq!(engine.read(|view| range(view, "0".."1")).unwrap(), entries(5..10, "old"));
}
