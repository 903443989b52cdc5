//! The saved parts of a large file go only into the very version that they were taken from.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use undo_fs::State;
use undo_history::{Error, Problem, Side, Target};

use crate::support::{Site, exact, request};

const SIZE: usize = 5 << 20;

/// Entry 1 has overwritten the first byte of `big`.
fn site() -> Site {
    let site = Site::new(&["small"]);
    fs::write(site.path("big"), vec![1; SIZE]).unwrap();
    site.commit(|txn| txn.write_at("big", [2], 0).and_then(|()| txn.append("small", "!")));
    site
}

/// Changes a byte, and nothing else but the ctime.
fn write_unseen(site: &Site) {
    let file = fs::File::options().write(true).open(site.path("big")).unwrap();
    let mtime = file.metadata().unwrap().modified().unwrap();
    // File times move in ticks of up to 10 ms.
    std::thread::sleep(Duration::from_millis(20));
    file.write_all_at(&[3], 1 << 20).and_then(|()| file.set_modified(mtime)).unwrap();
}

/// Each moves the ctime, and leaves the file as it was.
const OWN_WORK: [fn(&Site); 10] = [
    |_| {},
    |site| (site.undo(), site.redo()).1,
    |site| (site.commit(|txn| txn.write_at("big", [4], 2 << 20)), site.undo()).1,
    |site| (site.commit(|txn| txn.rename("big", "moved")), site.undo()).1,
    |site| (site.commit(|txn| txn.unlink("big")), site.undo()).1,
    |site| site.history.begin("dry run").unwrap().write_at("big", [4], 2 << 20).unwrap(),
    |site| site.store.begin().rename("big", "moved").unwrap(),
    |site| _ = site.commit(|txn| txn.rename("big", "moved").and_then(|()| txn.rename("moved", "big"))),
    |site| _ = site.commit(|txn| txn.chmod("big", fs::metadata(site.path("big")).unwrap().mode() & 0o777)),
    |site| {
        site.commit(|txn| txn.write_at("big", [4], 2 << 20));
        site.undo();
        site.history.undo(&request(Target::Since(2), &[])).unwrap();
    },
];

#[test]
fn a_ctime_that_the_store_has_caused_is_no_conflict() {
    for (number, work) in OWN_WORK.iter().enumerate() {
        let site = site();
        // File times move in ticks of up to 10 ms.
        std::thread::sleep(Duration::from_millis(20));
        work(&site);
        site.store.drain().unwrap();
        fs::write(site.path("small"), "edited").unwrap();
        assert_eq!(site.conflicts(&request(Target::Entry(1), &[])), [("small".into(), Problem::Changed)], "{number}");
        site.history.undo(&request(Target::Entry(1), &["big"])).unwrap();
        assert!(fs::read(site.path("big")).unwrap() == vec![1; SIZE], "{number}");
    }
}

#[test]
fn a_write_that_keeps_size_and_mtime_is_a_conflict() {
    for work in OWN_WORK {
        let site = site();
        work(&site);
        site.store.drain().unwrap();
        write_unseen(&site);
        assert_eq!(site.conflicts(&exact()), [("big".into(), Problem::Changed)]);
        // With reflinks the entry has the whole file.
        let read = site.history.state(1, Side::Before).unwrap().part("big".as_ref(), 1 << 20, 1, None);
        assert!(matches!(&read, Err(Error::NotKept(_))) || read.unwrap().data == [1]);
    }
}

#[test]
fn work_that_changes_nothing_does_not_hide_such_a_write() {
    for work in &OWN_WORK[5..] {
        let site = site();
        write_unseen(&site);
        work(&site);
        site.store.drain().unwrap();
        assert_eq!(site.conflicts(&request(Target::Entry(1), &[])), [("big".into(), Problem::Changed)]);
    }
}

#[test]
fn a_damaged_copy_is_refused_whole_or_in_parts() {
    for written in [1, SIZE / 8] {
        let site = Site::new(&[]);
        fs::write(site.path("big"), vec![1; SIZE]).unwrap();
        let id = site.commit(|txn| txn.write_at("big", vec![2; written], 0));
        let papers = fs::read_dir(site.archive().join("1/papers")).unwrap().map(|entry| entry.unwrap().path());
        let copies: Vec<_> = papers.filter(|path| !path.ends_with("manifest")).collect();
        let copy = fs::File::options().write(true).open(&copies[0]).unwrap();
        let mtime = copy.metadata().unwrap().modified().unwrap();
        copy.write_all_at(&[9], 0).and_then(|()| copy.set_modified(mtime)).unwrap();

        let tree = site.tree();
        for request in [exact(), crate::support::forced()] {
            assert!(matches!(site.history.undo(&request), Err(Error::Damaged { id: 1, .. })));
        }
        let read = site.history.state(id, Side::Before).unwrap().part("big".as_ref(), 0, 1, None);
        assert!(matches!(read, Err(Error::Damaged { id: 1, .. })), "{read:?}");
        site.assert_holds(&tree, "refused");
    }
}

#[test]
fn later_work_of_the_store_does_not_hide_such_a_write() {
    let hidden = OWN_WORK.iter().enumerate().skip(2).filter(|(_, work)| {
        let site = site();
        write_unseen(&site);
        work(&site);
        site.history.undo(&request(Target::Entry(1), &[])).is_ok()
    });
    assert_eq!(Vec::from_iter(hidden.map(|(number, _)| number)), [] as [usize; 0]);
}
