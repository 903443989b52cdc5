//! What other programs find once a store is closed.

use std::fs;

use undo_fs::{Op, Options, Result, Store, Transaction};

use crate::support::on_disk;

const FILES: usize = 20;

fn opened(dir: &tempfile::TempDir, options: Options) -> Store {
    options.workers(0).instant_abort_threshold(0).open(dir).unwrap()
}

fn filled(store: &Store) -> Transaction {
    let put = |number: usize| Op::Put { path: number.to_string().into(), data: Vec::new(), mode: None };
    let mut txn = store.begin();
    txn.apply(&(0..FILES).map(put).collect::<Vec<_>>()).unwrap();
    txn
}

fn files_in(dir: &tempfile::TempDir) -> usize {
    fs::read_dir(dir).unwrap().filter(|entry| entry.as_ref().unwrap().file_name() != ".undo").count()
}

#[test]
fn every_way_of_letting_go_leaves_the_committed_state() {
    let ways: [fn(Store); 6] = [
        |store| drop(filled(&store)),
        |store| drop((filled(&store), store.clone())),
        |store| drop((store.clone(), filled(&store), store)),
        |store| {
            let txn = filled(&store);
            store.close().unwrap();
            drop(txn);
        },
        |store| filled(&store).rollback().and_then(|_| store.close()).unwrap(),
        |store| {
            let panics = move || {
                let store = store;
                let _txn = filled(&store);
                std::panic::resume_unwind(Box::new(()));
            };
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).unwrap_err();
        },
    ];
    for (number, way) in ways.into_iter().enumerate() {
        let dir = tempfile::tempdir().unwrap();
        way(opened(&dir, Options::default()));
        assert_eq!(files_in(&dir), 0, "way {number}");
        assert_eq!(opened(&dir, Options::default()).status().transactions.len(), 0, "way {number}");
    }
}

#[test]
fn closing_one_clone_drains_and_leaves_the_others_working() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let store = opened(&dir, Options::default());
    filled(&store).rollback()?;
    store.clone().close()?;
    assert_eq!(files_in(&dir), 0);
    filled(&store).commit()?;
    store.close()?;
    assert_eq!(files_in(&dir), FILES);
    Ok(())
}

#[test]
fn undo_is_left_pending_only_by_choice_and_held_work_stays() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let store = opened(&dir, Options::default().drain_on_close(false));
    let mut held = store.begin();
    held.put("held", "").and_then(|()| held.prepare("gid"))?;
    drop(held);
    let before = on_disk(dir.path());
    filled(&store).rollback()?;
    store.close()?;
    assert_eq!(files_in(&dir), FILES + 1);
    opened(&dir, Options::default()).close()?;
    assert!(on_disk(dir.path()).keys().eq(before.keys()));
    opened(&dir, Options::default()).commit_prepared("gid")
}
