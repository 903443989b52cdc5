//! What a transaction says that it changed.

use undo_fs::ChangeKind::{Added, Modified, Removed, Renamed};

use crate::support::Fixture;

#[test]
fn a_diff_has_each_net_change_once_in_path_order() {
    let fixture =
        Fixture::new(&["chmod", "dir/edit", "dir/gone", "over", "put", "same", "source", "tree/a", "tree/b", "undone"]);
    let mut txn = fixture.store.begin();
    txn.chmod("chmod", 0o700).and_then(|()| txn.put("put", "x")).and_then(|()| txn.rename("source", "over")).unwrap();
    txn.append("dir/edit", "x")
        .and_then(|()| txn.unlink("dir/gone"))
        .and_then(|()| txn.rename("dir", "moved"))
        .unwrap();
    txn.append("tree/a", "x").and_then(|()| txn.remove_tree("tree")).unwrap();
    txn.mkdir("new").and_then(|()| txn.create("new/f", "")).and_then(|()| txn.link("same", "link")).unwrap();
    txn.create("brief", "").and_then(|()| txn.unlink("brief")).unwrap();
    txn.rename("same", "away").and_then(|()| txn.rename("away", "same")).unwrap();
    txn.savepoint("s").and_then(|()| txn.append("undone", "x")).and_then(|()| txn.rollback_to("s")).unwrap();
    txn.prepare("p").unwrap();
    let fixture = fixture.crash(txn);

    let first = fixture.store.prepared_reader("p").diff(None, 4).unwrap();
    let rest = fixture.store.prepared_reader("p").diff(Some(&first.items[3].path), 99).unwrap();
    assert!(first.more && !rest.more);
    let got: Vec<_> = first
        .items
        .iter()
        .chain(&rest.items)
        .map(|change| (change.path.to_str().unwrap(), change.kind.clone()))
        .collect();
    let want = [
        ("chmod", Modified),
        ("dir/gone", Removed),
        ("link", Added),
        ("moved", Renamed("dir".into())),
        ("moved/edit", Modified),
        ("new", Added),
        ("new/f", Added),
        ("over", Renamed("source".into())),
        ("put", Modified),
        ("tree", Removed),
    ];
    assert_eq!(got, want);
}
