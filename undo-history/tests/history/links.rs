//! Files that are changed through a hard link which is then removed.

use std::path::Path;

use undo_fs::{State, Transaction};
use undo_history::{Error, Side, Target};

use crate::support::{Site, exact, forced, request};

type Work = fn(&mut Transaction) -> undo_fs::Result<()>;

#[test]
fn an_undo_of_several_entries_restores_a_file_that_none_of_them_names() {
    let changes: [Work; 2] = [|txn| txn.append("link", "!"), |txn| txn.chmod("link", 0o600)];
    let afterwards: [Work; 3] =
        [|txn| txn.create("other", ""), |txn| txn.rename("dir", "moved"), |txn| txn.remove_tree("dir")];
    for (change, last) in changes.into_iter().flat_map(|change| afterwards.map(|last| (change, last))) {
        let site = Site::new(&["dir/sub/file", "elsewhere/file"]);
        let old = site.tree();
        let first = site.commit(|txn| txn.link("dir/sub/file", "link"));
        site.commit(|txn| change(txn).and_then(|()| txn.unlink("link")));
        site.commit(last);
        let new = site.tree();
        for _ in 0..2 {
            let report = site.history.undo(&request(Target::Since(first), &[])).unwrap();
            assert!(report.changes.iter().any(|change| change.path == Path::new("dir/sub/file")), "{report:?}");
            site.assert_holds(&old, "after the undo");
            site.redo();
            site.assert_holds(&new, "after the redo");
        }
    }
}

#[test]
fn a_file_whose_other_link_has_left_the_tree_does_not_stop_the_undo() {
    let (site, outside) = (Site::new(&["file"]), tempfile::tempdir().unwrap());
    let first = site.commit(|txn| txn.link("file", "link").and_then(|()| txn.create("new", "")));
    site.commit(|txn| txn.append("link", "!").and_then(|()| txn.unlink("link")));
    std::fs::rename(site.path("file"), outside.path().join("file")).unwrap();
    site.history.undo(&request(Target::Since(first), &[])).unwrap();
    site.assert_holds(&Default::default(), "after the undo");
}

#[test]
fn bytes_that_are_written_through_another_link_are_not_taken_for_the_old_ones() {
    let removals: [Work; 3] =
        [|txn| txn.unlink("dir/file"), |txn| txn.put("dir/file", "new"), |txn| txn.remove_tree("dir")];
    for (remove, is_purged) in removals.into_iter().flat_map(|remove| [(remove, false), (remove, true)]) {
        let site = Site::new(&["dir/file"]);
        std::fs::hard_link(site.path("dir/file"), site.path("link")).unwrap();
        let mut txn = site.history.begin("remove").unwrap();
        remove(&mut txn).and_then(|()| txn.commit()).unwrap();
        if is_purged {
            site.store.drain().unwrap();
        }
        std::fs::write(site.path("link"), "DIR/FILE").unwrap();

        let refusal = site.history.undo(&exact()).unwrap_err().to_string();
        assert!(refusal.contains("through another of its names"), "{refusal}");
        let read = site.history.state(1, Side::Before).unwrap().part("dir/file".as_ref(), 0, 99, None);
        assert!(matches!(read, Err(Error::NotKept(_))), "{read:?}");
        assert_eq!(site.history.undo(&forced()).unwrap().conflicts.len(), 1);
        assert_eq!(site.read("dir/file"), "DIR/FILE");
    }
}
