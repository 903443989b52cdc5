//! Other programs' direct changes to the root, and an undo that cannot restore something.

use std::fs;

use crate::support::{Site, wait_until};

#[test]
fn direct_changes_show_soon() {
    let Some(site) = Site::new(
        "mkdir d; for f in written replaced removed mode linked; do echo old > d/$f; done; ln d/linked ../far",
    ) else {
        return;
    };
    let describe = "cd d; for f in *; do stat -c '%n %a %h' $f; cat $f; done 2>&1; cat new 2>&1; :";
    let describe = &format!("set +e; {describe}");
    for change in [
        "printf new | dd of=d/written conv=notrunc status=none",
        "echo new > t; mv t d/replaced",
        "rm d/removed",
        "chmod 600 d/mode",
        "echo new > d/new",
        "echo through another link > ../far",
        "rm ../far",
        "mv d e; mkdir d; echo other > d/other",
    ] {
        let before = site.in_view(describe);
        site.in_root(change);
        assert_ne!(before, site.in_root(describe));
        wait_until(|| site.in_view(describe) == site.in_root(describe));
    }
}

#[test]
fn a_direct_change_shows_although_its_event_is_lost() {
    let Some(site) = Site::new("echo old > f; touch a b") else { return };
    assert_eq!(site.read("f"), "old\n");
    let [a, b] = ["a", "b"].map(|name| fs::File::open(site.store.root().join(name)).unwrap());
    let mode = a.metadata().unwrap().permissions();
    // The queue holds 16,384 events, and merges only those that are the same.
    (0..100_000).for_each(|n| [&a, &b][n % 2].set_permissions(mode.clone()).unwrap());
    fs::write(site.store.root().join("f"), "newer").unwrap();
    wait_until(|| site.read("f") == "newer");
}

#[test]
fn what_undo_cannot_put_back_leaves_the_mount() {
    let Some(site) = Site::new("echo old > f") else { return };
    let txn = site.begin(|txn| txn.unlink("f"));
    std::thread::sleep(std::time::Duration::from_millis(100)); // So that the event of that is over.
    assert_eq!(site.read("f"), "old\n");
    site.in_root("rm .undo/stash/*/*");
    txn.rollback().unwrap();
    site.store.drain().unwrap();
    assert!(!site.view("f").exists());
}
