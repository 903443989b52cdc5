//! Who may change which files.

use undo_testing::{Cluster, Signal};

use crate::site::Site;

#[test]
fn only_the_two_roles_have_rights() {
    let site = Site::new();
    let mut db = site.session();
    db.sql("CREATE ROLE guest; CREATE ROLE reader IN ROLE undo_read; CREATE ROLE writer IN ROLE undo_write");
    let may_call = |role: &str| {
        format!(
            "SELECT DISTINCT proname FROM pg_proc WHERE pronamespace = 'undo'::regnamespace
             AND has_function_privilege('{role}', oid, 'EXECUTE') ORDER BY 1"
        )
    };
    assert_eq!(db.sql(&may_call("guest")), "");
    assert_eq!(db.sql(&may_call("reader")), "exists getxattr list read stat transactions_as_json");
    db.sql("SET ROLE reader; SELECT undo.read('f'); TABLE undo.transactions");
    db.sql("SET ROLE writer; SELECT undo.put('f', 'new')");
    db.fails("SELECT undo.chmod('f', '4755')", "42501 setuid");
    db.fails(r#"SELECT undo.apply('[{"op": "create", "path": "g", "mode": "2755"}]')"#, "42501 setuid");
    db.fails("SHOW undo.root", "42501");
}

#[test]
fn nothing_leads_out_of_the_root() {
    let site = Site::new();
    let (mut db, data) = (site.session(), site.cluster.data().display());
    db.sql(&format!(
        "SELECT undo.symlink('up', '../data'), undo.symlink('far', '{data}'), undo.symlink('last', '{data}/PG_VERSION')"
    ));
    db.sql("SELECT undo.link('last', 'again')");
    for path in ["../data/PG_VERSION", &format!("{data}/PG_VERSION"), "up/PG_VERSION", "far/PG_VERSION", ".undo/format"]
    {
        for call in [
            "read('@')",
            "put('@', '')",
            "link('@', 'in')",
            "rename('@', 'in')",
            "rename('f', '@')",
            "chmod('@', '777')",
        ] {
            db.fails(&format!("SELECT undo.{}", call.replace('@', path)), "42501");
        }
    }
    for call in ["read('last')", "write('last', '')", "read('again')", "truncate('again', 0)"] {
        db.fails(&format!("SELECT undo.{call}"), "42809");
    }
}

#[test]
fn a_root_that_overlaps_the_cluster_is_refused() {
    let mut site = Site::new();
    let (top, data) = (site.cluster.dir().to_owned(), site.cluster.data().to_owned());
    std::os::unix::fs::symlink(data.join("base"), top.join("link")).unwrap();
    Cluster::make_dir(&site.root.join("space")).unwrap();
    site.session().sql(&format!("CREATE TABLESPACE space LOCATION '{}/space'", site.root.display()));
    for (root, reason) in [
        (top.clone(), "holds the data directory"),
        (top.join("link"), "lies in the data directory"),
        (site.root.clone(), "holds the tablespace"),
        (top.join("missing"), "No such file"),
        ("relative".into(), "absolute"),
    ] {
        site.cluster.stop(Signal::INT).unwrap();
        site.cluster.load_undo(&root).and_then(|()| site.cluster.start()).unwrap();
        site.session().fails("SELECT undo.put('x', '')", &format!("55000 {reason}"));
    }
    assert!(![top.join(".undo"), data.join("base/.undo"), top.join("missing")].iter().any(|path| path.exists()));
}

#[test]
fn a_read_only_transaction_a_parallel_query_and_a_standby_change_nothing() {
    let mut site = Site::new();
    let mut db = site.session();
    db.fails("BEGIN READ ONLY; SELECT undo.read('f'); SELECT undo.unlink('f')", "25006");
    db.sql("ROLLBACK; CREATE FUNCTION rash() RETURNS void PARALLEL SAFE LANGUAGE plpgsql AS $$ BEGIN PERFORM undo.unlink('f'); END $$");
    db.fails("SET force_parallel_mode = on; SELECT rash()", "25000");

    site.cluster.stop(Signal::INT).unwrap();
    std::fs::write(site.cluster.data().join("standby.signal"), "").and_then(|()| site.cluster.start()).unwrap();
    let mut db = site.session();
    db.fails("SELECT undo.unlink('f')", "25006");
    db.fails("SELECT undo.read('f')", "55000 standby");
    assert_eq!(site.on_disk("f"), "old");
}

#[test]
fn a_writer_gets_neither_a_setuid_file_nor_the_roots_own_permissions() {
    let site = Site::new();
    let mut db = site.session();
    db.sql("CREATE ROLE writer IN ROLE undo_write; SELECT undo.chmod('f', '6755')");
    db.sql("BEGIN; SELECT undo.put('f', 'trusted')");
    assert_eq!(db.sql("SELECT (undo.stat('f')).mode"), "6755");
    db.sql(r#"SET ROLE writer; SELECT undo.apply('[{"op": "rename", "from": "f", "to": "g"}, {"op": "put", "path": "g", "data": "x"}]')"#);
    db.sql("COMMIT");
    assert_eq!(db.sql("SELECT (undo.stat('g')).mode"), "0755");
    for call in ["chmod('.', '0')", "chmod('./', '0777')", "setxattr('.', 'user.a', 'b')"] {
        db.fails(&format!("SELECT undo.{call}"), "42501");
    }
    db.sql("RESET ROLE; SELECT undo.chmod('.', '0750')");
}
