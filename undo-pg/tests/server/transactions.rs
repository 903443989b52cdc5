//! Rows and files end together.

use undo_testing::Signal;

use crate::site::{Site, eventually};

#[test]
fn through_a_commit_a_rollback_an_error_at_commit_and_a_dropped_connection() {
    let site = Site::new();
    let (mut db, mut other) = (site.session(), site.session());
    db.sql("BEGIN; INSERT INTO t VALUES (1); SELECT undo.put('f', 'one')");
    assert_eq!((db.text("f"), other.text("f")), ("one".into(), "old".into()));
    db.sql("COMMIT");
    assert_eq!((other.text("f"), site.on_disk("f")), ("one".into(), "one".into()));

    db.sql("BEGIN; SELECT undo.put('f', 'two'); ROLLBACK");
    assert_eq!(site.on_disk("f"), "one");
    db.fails("BEGIN; SELECT undo.put('f', 'three'); INSERT INTO t VALUES (1); COMMIT", "23505");
    // This error comes after the files are prepared.
    db.fails("BEGIN; CREATE TEMP TABLE u (); SELECT undo.put('f', 'four'); PREPARE TRANSACTION 'p'", "0A000");
    // The server reports an error before it aborts.
    eventually(|| site.on_disk("f") == "one");
    db.sql("BEGIN; SELECT undo.put('f', 'five')");
    drop(db);
    assert_eq!(other.text("f"), "one");
    eventually(|| site.on_disk("f") == "one");
}

#[test]
fn through_any_nesting_of_savepoints() {
    let site = Site::new();
    let (mut db, mut rng) = (site.session(), fastrand::Rng::with_seed(1));
    for _ in 0..30 {
        let (committed, mut saved) = (db.text("f"), Vec::new());
        let mut text = committed.clone();
        db.sql("BEGIN");
        for _ in 0..rng.usize(..40) {
            let level = rng.usize(..saved.len().max(1));
            match rng.u8(..10) {
                0..3 => {
                    db.sql(&format!("SAVEPOINT s{}", saved.len()));
                    saved.push(text.clone());
                }
                3..5 => {
                    text.push(rng.alphabetic());
                    db.sql(&format!("SELECT undo.write('f', '{}')", &text[text.len() - 1..]));
                }
                5 => assert_eq!(db.text("f"), text),
                6 | 7 if !saved.is_empty() => {
                    db.sql(&format!("RELEASE s{level}"));
                    saved.truncate(level);
                }
                choice if !saved.is_empty() => {
                    if choice == 8 {
                        db.fails("SELECT undo.unlink('missing')", "58P01");
                    }
                    db.sql(&format!("ROLLBACK TO s{level}"));
                    saved.truncate(level + 1);
                    text.clone_from(&saved[level]);
                }
                _ => {}
            }
        }
        let commits = rng.u8(..4) > 0;
        db.sql(if commits { "COMMIT" } else { "ROLLBACK" });
        assert_eq!(db.text("f"), if commits { text } else { committed });
    }
}

#[test]
fn through_more_exceptions_than_there_can_be_savepoints() {
    let site = Site::new();
    let mut db = site.session();
    db.sql(
        "DO $$ BEGIN FOR n IN 1..1200 LOOP
             BEGIN PERFORM undo.write('f', '.'); ASSERT n % 3 = 0; EXCEPTION WHEN assert_failure THEN END;
         END LOOP; END $$",
    );
    assert_eq!(site.on_disk("f").len(), 3 + 400);

    db.sql(&format!("BEGIN; SELECT undo.put('f', ''); {}", "SAVEPOINT s; SELECT undo.write('f', '.');".repeat(1000)));
    db.fails("SAVEPOINT s; SELECT undo.write('f', '.')", "54000");
    db.sql("ROLLBACK TO s; COMMIT");
    assert_eq!(site.on_disk("f").len(), 1000);
}

#[test]
fn a_rollback_takes_back_no_savepoint_first() {
    let site = Site::new();
    let mut db = site.session();
    db.sql("BEGIN; SELECT undo.put('a', ''); SAVEPOINT s; SELECT undo.put('f', 'new'); ROLLBACK TO s");
    assert_eq!(site.on_disk("f"), "new");
    db.sql("ROLLBACK");
    assert_eq!(site.on_disk("f"), "old");
}

#[test]
fn through_two_phases_and_a_crash() {
    let mut site = Site::new();
    let mut db = site.session();
    db.sql("BEGIN; SELECT undo.put('f', 'new'); PREPARE TRANSACTION 'yes'");
    db.sql("BEGIN; SELECT undo.put('g', 'new'); PREPARE TRANSACTION 'no'");
    db.sql("SET synchronous_commit = off; SELECT undo.put('kept', 'new')");
    db.sql("BEGIN; INSERT INTO t VALUES (1); SELECT undo.unlink('kept')");
    site.crash();

    let mut db = site.session();
    assert_eq!([db.text("f"), db.text("kept"), db.sql("SELECT count(*) FROM t")], ["old", "new", "0"]);
    assert_eq!(db.sql("SELECT count(*), count(error) FROM undo.transactions WHERE state = 'prepared'"), "2|0");
    site.session().sql("COMMIT PREPARED 'yes'");
    site.session().sql("ROLLBACK PREPARED 'no'");
    assert_eq!(undo_rpc::Client::find(&site.root).unwrap().unwrap().prepared().unwrap(), [""; 0]);
    assert_eq!([db.text("f"), db.sql("SELECT undo.exists('g')")], ["new", "f"]);
}

#[test]
fn changes_that_a_worker_takes_with_it_fail_the_commit_whatever_is_caught() {
    let site = Site::new();
    let (mut db, mut idle) = (site.session(), site.session());
    assert_eq!(idle.text("f"), "old");
    db.sql("BEGIN; INSERT INTO t VALUES (1); SELECT undo.put('f', 'new'); SAVEPOINT s");
    site.signal_worker(Signal::TERM);
    eventually(|| site.cluster.log().contains("exited with exit code 1"));

    db.fails("SELECT undo.put('g', 'new')", "40000");
    db.sql("ROLLBACK TO s");
    db.fails("COMMIT", "40000");
    assert_eq!([idle.text("f"), db.text("f"), db.sql("SELECT count(*) FROM t")], ["old", "old", "0"]);
}

#[test]
fn a_commit_with_files_is_flushed_even_without_rows_and_synchronous_commit() {
    let site = Site::new();
    let mut db = site.session();
    db.sql("SET synchronous_commit = off");
    for _ in 0..20 {
        let id = db.sql("BEGIN; SELECT undo.put('f', 'new'); SELECT pg_current_xact_id()");
        db.sql("COMMIT");
        let flushed = db.sql("SELECT pg_current_wal_flush_lsn()");
        db.sql("CREATE EXTENSION IF NOT EXISTS pg_walinspect");
        let records = format!("pg_get_wal_records_info('{flushed}'::pg_lsn - 4096, '{flushed}')");
        assert_eq!(
            db.sql(&format!("SELECT record_type FROM {records} WHERE xid = '{id}' ORDER BY start_lsn")),
            "NOOP COMMIT"
        );
    }
}
