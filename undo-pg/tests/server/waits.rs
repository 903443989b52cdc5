//! Every wait can be ended, and costs no more than its subtransaction.

use undo_testing::Signal;

use crate::site::{Site, eventually};

#[test]
fn a_wait_for_a_lock_ends_by_either_timeout_or_a_cancel() {
    let site = Site::new();
    let (mut holder, mut db) = (site.session(), site.session());
    holder.sql("BEGIN; SELECT undo.lock('f')");
    let pid = db.sql("BEGIN; SELECT undo.put('mine', 'kept'); SAVEPOINT s; SELECT pg_backend_pid()");

    db.fails("SET LOCAL undo.lock_timeout = 50; SELECT undo.put('f', 'new')", "55P03 \"f\"");
    db.sql("ROLLBACK TO s; SET LOCAL undo.lock_timeout = 0; SET LOCAL statement_timeout = 500");
    db.fails("SELECT undo.put('f', 'new')", "57014 statement timeout");
    db.sql("ROLLBACK TO s; SET LOCAL undo.lock_timeout = 0");
    std::thread::scope(|scope| {
        scope.spawn(|| db.fails("SELECT undo.put('f', 'new')", "57014 user request"));
        eventually(|| holder.sql("SELECT count(waits_for) FROM undo.transactions") == "1");
        holder.sql(&format!("SELECT pg_cancel_backend({pid})"));
    });
    db.sql("ROLLBACK TO s; COMMIT");
    assert_eq!([site.on_disk("mine"), site.on_disk("f")], ["kept", "old"]);
}

#[test]
fn a_deadlock_between_a_row_and_a_file_is_broken() {
    let site = Site::new();
    let (mut first, mut second) = (site.session(), site.session());
    first.sql("INSERT INTO t VALUES (1)");
    first.sql("BEGIN; SELECT undo.put('f', 'first')");
    second.sql("BEGIN; UPDATE t SET x = 2; SET LOCAL undo.lock_timeout = 300");
    std::thread::scope(|scope| {
        scope.spawn(|| first.sql("UPDATE t SET x = 3; COMMIT"));
        second.fails("SELECT undo.put('f', 'second')", "55P03");
    });
    assert_eq!([first.text("f"), first.sql("TABLE t")], ["first", "3"]);
}

#[test]
fn a_worker_that_does_not_answer_holds_nobody_past_the_statement_timeout() {
    let site = Site::new();
    let mut db = site.session();
    assert_eq!(db.text("f"), "old");
    site.signal_worker(Signal::STOP);
    db.sql("SET statement_timeout = 200");
    for call in ["read('f')", "put('f', repeat('x', 3000000))", "drain()"] {
        db.fails(&format!("SELECT undo.{call}"), "57014");
    }
    site.signal_worker(Signal::CONT);
    db.sql("RESET statement_timeout");
    assert_eq!(db.text("f"), "old");
}

#[test]
fn a_timeout_ends_a_commits_wait_for_a_stopped_worker() {
    let site = Site::new();
    let mut db = site.session();
    db.sql("BEGIN; INSERT INTO t VALUES (77); SELECT undo.put('f', 'new')");
    db.sql("SET LOCAL statement_timeout = 200");
    site.signal_worker(Signal::STOP);
    db.fails("COMMIT", "40000");
    site.signal_worker(Signal::CONT);
    assert_eq!((db.text("f"), db.sql("TABLE t").contains("77")), ("old".into(), false));
}
