//! Deep, wide and closed trees, and other transactions at work.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use undo_fs::external::{External, Request};
use undo_fs::{ErrorKind, Op};
use undo_history::Error;

use crate::support::{Site, exact};

#[test]
fn a_tree_deeper_than_any_path_goes_back_and_forth_on_a_small_stack() {
    const DEPTH: usize = 700;
    let work = || {
        let (site, dir) = (Site::new(&[]), |depth| "deep-name/".repeat(depth));
        let has_bottom = || site.store.reader().stat(dir(DEPTH)).is_ok();
        site.commit(|txn| {
            (1..=DEPTH).for_each(|depth| {
                txn.request(&Request::Apply(Op::Mkdir { path: dir(depth).into(), mode: None, parents: false })).unwrap()
            });
            Ok(())
        });
        site.commit(|txn| txn.remove_tree(dir(1)));
        for (step, expected) in
            [(Site::undo as fn(&Site), true), (Site::undo, false), (Site::redo, true), (Site::redo, false)]
        {
            step(&site);
            assert_eq!(has_bottom(), expected);
        }
        site.history.forget_all().unwrap();
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn thousands_of_edits_are_rolled_back_redone_and_undone() {
    let site = Site::new(&[]);
    (0..1500).for_each(|number| fs::write(site.path(number.to_string()), "old").unwrap());
    let (before, mut txn) = (site.tree(), site.history.begin("wide").unwrap());
    let edit = |number: usize| match number.to_string().into() {
        path if number.is_multiple_of(2) => Op::Put { path, data: "put".into(), mode: None },
        path => Op::Write { path, data: "!".into(), offset: None },
    };
    txn.apply(&(0..1500).map(edit).collect::<Vec<_>>()).unwrap();
    let after = site.tree();
    drop(txn);
    site.redo();
    site.assert_holds(&after, "redone");
    site.undo();
    site.assert_holds(&before, "undone");
}

#[test]
fn modes_that_lock_out_the_owner_stop_nothing() {
    undo_testing::as_ordinary_user(|| {
        let site = Site::new(&["closed/inner/secret", "file"]);
        let chmod = |path, mode| fs::set_permissions(site.path(path), fs::Permissions::from_mode(mode)).unwrap();
        ["closed/inner/secret", "closed/inner", "closed"].into_iter().for_each(|path| chmod(path, 0));
        site.commit(|txn| {
            txn.remove_tree("closed")?;
            txn.append("file", "!")?;
            txn.mkdir("new").and_then(|()| txn.create("new/f", "x"))?;
            ["file", "new/f", "new"].into_iter().try_for_each(|path| txn.chmod(path, 0))
        });
        site.undo();
        site.redo();
        site.undo();
        for path in ["closed", "closed/inner", "closed/inner/secret"] {
            assert_eq!(site.path(path).metadata().unwrap().mode() & 0o777, 0);
            chmod(path, 0o700);
        }
        assert_eq!([site.read("closed/inner/secret"), site.read("file")], ["closed/inner/secret", "file"]);
        site.history.forget_all().unwrap();
    });
}

#[test]
fn an_undo_waits_for_an_open_transaction_and_leaves_no_entry_if_it_fails() {
    let site = Site::new(&["a", "b"]);
    let id = site.commit(|txn| txn.unlink("a").and_then(|()| txn.put("b", "new")));
    let (mut open, mut impatient) = (site.store.begin(), site.store.begin());
    open.append("b", "!").unwrap();
    impatient.set_lock_timeout(Duration::ZERO);
    let refusal = site.history.undo_in(impatient, &exact());
    assert!(matches!(refusal, Err(Error::Store(error)) if error.kind() == ErrorKind::LockTimeout));
    drop(open);
    assert_eq!(site.ids(), [id]);
    site.undo();
    assert_eq!([site.read("a"), site.read("b")], ["a", "b"]);
}

#[test]
fn a_stranger_in_a_rolled_back_directory_is_rescued_and_not_hidden_in_the_entry() {
    let site = Site::new(&[]);
    let mut txn = site.history.begin("failed").unwrap();
    txn.mkdir("dir").and_then(|()| txn.create("dir/ours", "ours")).unwrap();
    fs::write(site.path("dir/theirs"), "theirs").unwrap();
    txn.rollback_and_wait().unwrap();
    site.history.forget_all().unwrap();
    let rescued: Vec<String> =
        site.store.rescued().unwrap().iter().map(|path| fs::read_to_string(site.path(path)).unwrap()).collect();
    assert_eq!(rescued, ["theirs"]);
}

#[test]
fn a_link_that_is_rolled_back_is_not_rescued_while_another_transaction_backs_the_file_up() {
    let site = Site::new(&["a"]);
    site.commit(|txn| txn.create("first-entry", ""));
    let (mut loser, mut replacer) = (site.store.begin(), site.store.begin());
    loser.link("a", "c").and_then(|()| loser.rollback()).unwrap();
    replacer.link("a", "backup").and_then(|()| replacer.put("a", "new")).unwrap();
    site.store.drain().unwrap();
    assert!(site.store.rescued().unwrap().is_empty());
    replacer.commit().unwrap();
    assert_eq!(site.read("backup"), "a");
}
