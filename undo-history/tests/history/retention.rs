//! History stays within its limits.

use std::fs;

use undo_history::{Error, Retention, Target};

use crate::support::{Site, request};

fn limit(site: &Site, change: impl FnOnce(&mut Retention)) {
    let mut retention = Retention::default();
    change(&mut retention);
    site.history.set_retention(retention).unwrap();
}

#[test]
fn the_oldest_go_first_by_count_size_and_age() {
    let site = Site::new(&[]);
    (0..6).for_each(|_| _ = site.commit(|txn| txn.put("blob", vec![1; 2 << 20])));
    limit(&site, |limits| limits.entries = 4);
    assert_eq!(site.ids(), [6, 5, 4, 3]);
    limit(&site, |limits| limits.bytes = 5 << 20);
    assert_eq!(site.ids(), [6, 5]);
    limit(&site, |limits| limits.bytes = 1);
    assert_eq!(site.ids(), [6], "the newest may exceed the size");
    site.undo();
    limit(&site, |limits| limits.days = 0);
    let site = site.reopen();
    assert_eq!((site.ids().len(), site.history.retention().unwrap().days), (0, 0));
}

#[test]
fn forgetting_frees_the_space_and_no_number_is_used_again() {
    let site = Site::new(&["a", "b"]);
    let id = site.commit(|txn| txn.unlink("a"));
    assert!(matches!(site.history.forget(&[id, 99]), Err(Error::UnknownEntry(99))));
    assert_eq!(site.history.forget_all().unwrap(), [id]);
    assert!(fs::read_dir(site.archive()).unwrap().all(|entry| entry.unwrap().path().is_file()));
    assert!(site.reopen().commit(|txn| txn.unlink("b")) > id);
}

#[test]
fn a_sparse_file_counts_for_what_it_holds() {
    let site = Site::new(&[]);
    fs::File::create(site.path("image")).unwrap().set_len(1 << 40).unwrap();
    site.commit(|txn| txn.unlink("image"));
    assert!(site.history.usage().unwrap().bytes < 1 << 20);
}

#[test]
fn a_listing_passes_over_entries_that_expire_meanwhile() {
    let site = Site::new(&[]);
    limit(&site, |limits| limits.entries = 6);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for turn in 0..200 {
                let mut txn = site.history.begin("put").unwrap();
                txn.put("file", turn.to_string()).and_then(|()| txn.commit()).unwrap();
            }
        });
        while !writer.is_finished() {
            let entries = site.history.entries(&["file".into()]).unwrap();
            assert!(entries.iter().all(|entry| !entry.is_damaged), "{entries:?}");
        }
    });
}

#[test]
fn forgetting_an_undo_that_was_redone_leaves_the_commit_to_be_undone_again() {
    let site = Site::new(&["a"]);
    let old = site.read("a");
    site.commit(|txn| txn.unlink("a"));
    site.undo();
    site.redo();
    site.history.forget(&[2]).unwrap();
    site.history.undo(&request(Target::Entry(1), &[])).unwrap();
    assert_eq!(site.read("a"), old);
}
