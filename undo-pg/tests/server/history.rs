//! A cluster with another past does not guess.

use crate::site::{Site, eventually};

/// Takes ids until the one that the held files name has committed anew.
fn must_stay_held(site: &Site, reason: &str) {
    let mut db = site.session();
    (0..50).for_each(|row| _ = db.sql(&format!("INSERT INTO t VALUES ({row})")));
    assert_eq!(db.text("f"), "old");
    let error = db.sql("SELECT error FROM undo.transactions WHERE state = 'prepared'");
    assert!(error.contains(reason), "{error}");
    eventually(|| site.cluster.log().contains(reason));
}

#[test]
fn a_copy_from_before_the_transaction_leaves_it_held() {
    let mut site = Site::new();
    site.while_stopped("cp -a data copy");
    site.session().sql("BEGIN; SELECT undo.put('f', 'new'); PREPARE TRANSACTION 'p'");
    site.while_stopped("rm -r data; mv copy data");
    must_stay_held(&site, "restored");
}

#[test]
fn so_does_a_base_backup_from_the_same_start_also_after_more_starts() {
    let mut site = Site::new();
    assert!(site.cluster.command("pg_basebackup").args(["-D", "copy", "-c", "fast", "-N"]).status().unwrap().success());
    site.session().sql("CREATE TABLE filler (); SELECT pg_switch_wal()");
    site.session().sql("BEGIN; SELECT undo.put('f', 'new'); PREPARE TRANSACTION 'p'");
    site.while_stopped("rm -r data; mv copy data");
    must_stay_held(&site, "restored");
    site.session().sql("SELECT pg_switch_wal(); TRUNCATE t; SELECT pg_switch_wal()");
    site.crash();
    must_stay_held(&site, "restored");
}

#[test]
fn so_does_a_promotion() {
    let mut site = Site::new();
    site.session().sql("BEGIN; SELECT undo.put('f', 'new'); PREPARE TRANSACTION 'p'");
    site.while_stopped("touch data/standby.signal");
    site.session().sql("SELECT pg_promote()");
    must_stay_held(&site, "another timeline");

    // A person decides.
    let mut client = undo_rpc::Client::find(&site.root).unwrap().unwrap();
    let gids = client.prepared().unwrap();
    client.commit_prepared(&gids[0]).unwrap();
    assert_eq!(site.session().text("f"), "new");
}

#[test]
fn what_another_program_holds_is_left_alone() {
    let mut site = Site::new();
    let mut client = undo_rpc::Client::find(&site.root).unwrap().unwrap();
    client.begin().and_then(|_| client.apply([undo_rpc::Op::Unlink { path: "f".into() }])).unwrap();
    client.prepare("postgres:theirs").unwrap();
    site.crash();
    let held = site.session().sql("SELECT gid, error FROM undo.transactions WHERE state = 'prepared'");
    assert_eq!(held, "postgres:theirs|null");
}
