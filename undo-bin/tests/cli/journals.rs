//! A database and its journals go back together, or not at all.

use crate::support::check;

#[test]
fn a_later_journal_is_a_conflict_however_the_database_would_change() {
    for (change, journal) in [
        ("echo 2 >> db", "db-wal"),
        ("echo 2 > new; mv new db", "db-journal"),
        ("rm db", "db.wal"),
        ("rm db; ln -s elsewhere db", "db-wal"),
        ("mv db moved", "moved.journal"),
        ("echo 2 > made", "made-wal"),
    ] {
        check(&format!(
            r#"echo 1 > db; run '{change}'; echo later > {journal}
            refused "{journal} is a journal" undo-bin undo; same "$(entries)" @1
            : > {journal}; undo-bin undo; same "$(cat db)" 1
            echo later > {journal}; refused "{journal} is a journal" undo-bin redo"#
        ));
    }
}

#[test]
fn force_takes_the_journals_into_its_entry_and_redo_brings_them_back() {
    check(
        r#"needs sqlite3 db 'pragma journal_mode = wal; create table t (x); insert into t values (1)'
        run 'sqlite3 db "create table u (x); insert into t values (2)"'
        sqlite3 db '.dbconfig no_ckpt_on_close on' 'insert into u values (3); insert into t values (3)'
        rows() { rm -rf ../copy; mkdir ../copy; cp db* ../copy; sqlite3 ../copy/db 'pragma integrity_check; select x from t' | xargs; }
        refused "db-wal is a journal" undo-bin undo
        undo-bin undo --force; same "$(ls) $(rows)" "db ok 1"
        undo-bin redo; same "$(ls | xargs) $(rows)" "db db-shm db-wal ok 1 2 3""#,
    );
}

#[test]
fn a_journal_does_not_come_back_beside_a_later_database() {
    check(
        r#"echo 1 > db; echo old > db-wal; touch other; age; run 'rm db-wal other'; echo 2 >> db
        refused "db-wal cannot be restored" undo-bin undo
        exits 3 undo-bin undo --force; same "$(ls | xargs)" "db other"
        same "$(undo-bin cat --before @1 db-wal)" old"#,
    );
}

#[test]
fn an_undo_by_path_takes_a_database_and_its_journal_together() {
    for path in ["db", "db-wal"] {
        check(&format!(
            r#"echo 1 > db; echo old > db-wal; run 'echo 2 >> db; rm db-wal; touch db.txt'
            undo-bin undo -- {path}; same "$(cat db db-wal | xargs) $(ls | xargs)" "1 old db db-wal db.txt""#
        ));
    }
}

#[test]
fn entries_that_are_undone_newest_first_meet_no_later_journal() {
    check(
        r#"echo 1 > db; echo 1 > db-wal; age; run 'echo 2 >> db'; run 'echo 3 >> db-wal'
        refused "db-wal is a journal" undo-bin undo @1
        undo-bin undo --since @1 --dry-run; undo-bin undo; undo-bin undo; same "$(cat db db-wal | xargs)" "1 1""#,
    );
}

#[test]
fn other_siblings_and_changes_of_mode_raise_no_alarm() {
    check(
        r#"echo 1 | tee main main.c db; run 'echo 2 >> main; chmod 600 db'
        echo later | tee -a main.c main.o main-shm db-wal; mkdir main.journal
        undo-bin undo; same "$(cat main main.c db-wal | xargs)" "1 1 later later""#,
    );
}
