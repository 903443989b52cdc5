//! Undo of chosen entries and paths, and of what has changed since.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use undo_fs::State;
use undo_history::{Error, Kind, Problem, Side, Target};

use crate::support::{Site, exact, forced, request};

#[test]
fn what_comes_back_has_its_inode_and_no_extra_link() {
    let site = Site::new(&["d/e/f", "g"]);
    let facts =
        || ["d", "d/e", "d/e/f", "g"].map(|path| site.path(path).metadata().map(|it| (it.ino(), it.nlink())).unwrap());
    let before = facts();
    site.commit(|txn| txn.remove_tree("d").and_then(|()| txn.put("g", "new")));
    for _ in 0..3 {
        site.undo();
        assert_eq!(facts(), before);
        site.redo();
    }
}

#[test]
fn each_conflict_is_named_and_force_destroys_nothing() {
    let site = Site::new(&["edited", "removed", "mode", "moved"]);
    let before = site.tree();
    site.commit(|txn| {
        txn.append("edited", "!")?;
        txn.unlink("removed")?;
        txn.chmod("mode", 0o600)?;
        txn.rename("moved", "here")?;
        txn.mkdir("dir")?;
        txn.create("gone", "")
    });
    ["edited", "removed", "dir/stranger"].iter().for_each(|path| fs::write(site.path(path), "mine").unwrap());
    fs::set_permissions(site.path("mode"), fs::Permissions::from_mode(0o640)).unwrap();
    fs::remove_file(site.path("gone")).unwrap();
    let edited = site.tree();
    let named = [
        ("dir/stranger", Problem::New),
        ("edited", Problem::Changed),
        ("gone", Problem::Missing),
        ("mode", Problem::Changed),
        ("removed", Problem::New),
    ];
    assert_eq!(site.conflicts(&exact()), named.map(|(path, problem)| (path.to_owned(), problem)));
    site.history.undo(&forced()).unwrap();
    site.assert_holds(&before, "forced");
    site.redo();
    site.assert_holds(&edited, "redone");
}

#[test]
fn a_large_file_keeps_only_what_differs_and_gets_no_ranges_once_it_has_changed() {
    let site = Site::new(&["small"]);
    fs::write(site.path("large"), vec![7; 6 << 20]).unwrap();
    let before = site.tree();
    let id = site.commit(|txn| txn.write_at("large", "new", 5 << 20).and_then(|()| txn.append("small", "!")));
    assert!(site.history.usage().unwrap().bytes < 64 << 10);
    assert_eq!(
        site.history.state(id, Side::Before).unwrap().part("large".as_ref(), (5 << 20) - 1, 3, None).unwrap().data,
        [7; 3]
    );
    site.undo();
    site.assert_holds(&before, "undone");
    site.redo();

    fs::File::options().write(true).open(site.path("large")).unwrap().write_all_at(b"mine", 0).unwrap();
    let edited = fs::read(site.path("large")).unwrap();
    assert!(matches!(
        site.history.state(id, Side::Before).unwrap().part("large".as_ref(), 0, 1, None),
        Err(Error::NotKept(_))
    ));
    let left = site.history.undo(&forced()).unwrap().conflicts;
    assert!(left.iter().any(|conflict| conflict.problem == Problem::NotRestorable));
    assert!(fs::read(site.path("large")).unwrap() == edited && site.read("small") == "small");
}

#[test]
fn an_entry_is_undone_in_parts_with_the_directories_that_they_need() {
    for is_whole in [true, false] {
        let site = Site::new(&["d/e/a", "d/e/b", "d/c", "other"]);
        let before = site.tree();
        let id = site.commit(|txn| match is_whole {
            true => txn.remove_tree("d"),
            false => ["d/e/a", "d/e/b", "d/c", "d/e", "d"].iter().try_for_each(|path| txn.remove_tree(path)),
        });
        site.commit(|txn| txn.put("other", "later"));
        site.history.undo(&request(Target::Entry(id), &["d/e/a"])).unwrap();
        assert_eq!(
            site.tree().keys().map(|path| path.to_str().unwrap()).collect::<Vec<_>>(),
            ["d", "d/e", "d/e/a", "other"]
        );
        assert!(matches!(site.history.undo(&request(Target::Entry(id), &["d/e/a"])), Err(Error::NothingToDo(_))));
        site.history.undo(&request(Target::Newest, &["d"])).unwrap();
        assert_eq!(site.read("other"), "later");
        assert!(site.history.entries(&["d/c".into()]).unwrap().last().unwrap().is_undone);
        site.undo();
        site.assert_holds(&before, "all parts");
    }
}

#[test]
fn a_part_of_a_rollback_is_redone_and_undone_again() {
    let site = Site::new(&["a", "b"]);
    let (before, mut txn) = (site.tree(), site.history.begin("failed").unwrap());
    ["a", "b"].iter().try_for_each(|path| txn.append(path, "!")).and_then(|()| txn.rollback()).unwrap();
    assert!(matches!(site.history.undo(&exact()), Err(Error::NothingToDo(_))));
    site.history.redo(&request(Target::Newest, &["b"])).unwrap();
    assert_eq!([site.read("a"), site.read("b")], ["a", "b!"]);
    site.undo();
    site.assert_holds(&before, "undone");
    let kinds: Vec<Kind> = site.history.entries(&[]).unwrap().iter().map(|entry| entry.kind).collect();
    assert_eq!(kinds, [Kind::Undo, Kind::Redo, Kind::RolledBack]);
}

#[test]
fn undo_since_checks_every_entry_before_it_changes_anything() {
    let site = Site::new(&["a", "b"]);
    let first = site.commit(|txn| txn.put("a", "1"));
    site.commit(|txn| txn.put("b", "2"));
    fs::write(site.path("a"), "mine").unwrap();
    let ctime = || site.path("b").metadata().map(|meta| (meta.ctime(), meta.ctime_nsec())).unwrap();
    let untouched = ctime();
    assert_eq!(site.conflicts(&request(Target::Since(first), &[])), [("a".into(), Problem::Changed)]);
    assert_eq!(ctime(), untouched);
}

#[test]
fn a_dry_run_and_a_transaction_that_comes_to_nothing_leave_no_entry() {
    let site = Site::new(&["a"]);
    let id = site.commit(|txn| txn.unlink("a"));
    let mut dry = exact();
    dry.dry_run = true;
    assert_eq!(site.history.undo(&dry).unwrap().changes.len(), 1);
    site.commit(|txn| txn.create("brief", "secret").and_then(|()| txn.unlink("brief")));
    let mut unlabelled = site.store.begin();
    unlabelled.create("b", "").and_then(|()| unlabelled.commit()).unwrap();
    assert_eq!((site.ids(), site.path("a").exists()), (vec![id], false));
}

#[test]
fn an_edit_through_a_name_that_is_then_removed_is_undone_under_the_other() {
    let site = Site::new(&["a"]);
    fs::hard_link(site.path("a"), site.path("b")).unwrap();
    let before = site.tree();
    site.commit(|txn| txn.append("a", "!").and_then(|()| txn.unlink("a")));
    site.undo();
    site.assert_holds(&before, "undone");
}
