//! What the functions take and give.

use crate::site::Site;

#[test]
fn each_operation_does_what_a_plan_does() {
    let site = Site::new();
    let mut db = site.session();
    db.sql(
        "SELECT undo.mkdir('d/e', '0750', true), undo.create('d/a'), undo.write('d/a', 'abcdef'), undo.write('d/a', '\\x00ff'::bytea, 1),
            undo.truncate('d/a', 5), undo.chmod('d/a', '640'), undo.set_mtime('d/a', '1969-12-31 23:59:58.25Z'),
            undo.setxattr('d/a', 'user.k', '\\x00'::bytea), undo.setxattr('d/a', 'user.gone', 'x'), undo.removexattr('d/a', 'user.gone'),
            undo.symlink('d/l', 'a'), undo.link('d/a', 'd/b'), undo.put('d/c', 'c'), undo.rename('d/c', 'f', 'exchange'), undo.lock('d');
         SELECT undo.chown('d/a', gid => gid) FROM undo.stat('.')",
    );
    assert_eq!(
        db.sql("SELECT undo.read('d/b'), undo.read('d/b', 3), undo.read('d/b', 1, 2)"),
        r"\x6100ff6465|\x6465|\x00ff"
    );
    assert_eq!(
        db.sql("SELECT type, mode, size, nlink, extract(epoch FROM mtime) FROM undo.stat('d/a')"),
        "file|0640|5|2|-1.750000"
    );
    assert_eq!(db.sql("SELECT undo.getxattr('d/a', 'user.k'), undo.getxattr('d/a', 'user.gone')"), r"\x00|null");
    assert_eq!(
        db.sql("SELECT name, type, target FROM undo.list('d'), undo.stat('d/' || name)"),
        "a|file|null b|file|null c|file|null e|dir|null l|symlink|a"
    );
    db.sql(r#"SELECT undo.rmdir('d/e'), undo.unlink('d/l'), undo.apply('[{"op": "rename", "from": "d/c", "to": "g"}]'), undo.remove_tree('d')"#);
    assert_eq!([db.sql("SELECT * FROM undo.list('.')"), site.on_disk("f"), site.on_disk("g")], ["f g", "c", "old"]);
    assert_eq!(db.sql("SELECT undo.exists('f'), undo.exists('f/x'), undo.exists('d'), undo.read(NULL)"), "t|f|f|null");
}

#[test]
fn a_value_may_be_larger_than_a_request() {
    let site = Site::new();
    let mut db = site.session();
    db.sql("SELECT undo.put('big', repeat('0123456789', 1800000)), undo.create('huge'), undo.truncate('huge', 1::bigint << 31)");
    assert_eq!(
        db.sql("SELECT undo.read('big') = repeat('0123456789', 1800000)::bytea, length(undo.read('big', 1, 17000000))"),
        "t|17000000"
    );
    db.fails("SELECT undo.read('huge')", "54000 1 GiB");
}

#[test]
fn bad_input_gets_a_fitting_error() {
    let site = Site::new();
    let mut db = site.session();
    for (call, error) in [
        ("read('gone')", "58P01 gone"),
        ("create('f')", "58P02 \"f\""),
        ("rmdir('f')", "42809 \"f\""),
        ("put('f', NULL)", "22004 data"),
        ("unlink(NULL)", "22004 path"),
        ("apply(NULL)", "22004 ops"),
        ("chmod('f', 'rwx')", "22023 octal"),
        ("truncate('f', -1)", "22003 -1"),
        ("read('f', -1)", "22003 offset"),
        ("chown('f', 1::bigint << 32)", "22003 uid"),
        ("set_mtime('f', 'infinity')", "22023 finite"),
        ("rename('f', 'g', 'over')", "22023 noreplace"),
        ("put(repeat('n', 300), '')", "42622"),
        ("apply('{}')", "22023"),
        ("apply((repeat('[', 2000) || repeat(']', 2000))::jsonb)", "22023"),
        (r#"apply('[{"op": "put", "path": "g", "source": "/etc/passwd"}]')"#, "22023 source"),
        (r#"apply('[{"op": "unlink", "path": "f"}, {"op": "expect", "path": "g", "data": ""}]')"#, "40001"),
    ] {
        db.fails(&format!("SELECT undo.{call}"), error);
    }
    assert_eq!([db.text("f"), db.sql("SELECT * FROM undo.list('.')")], ["old", "f"]);
}

#[test]
fn names_and_text_are_utf8_whatever_the_database_has() {
    let site = Site::new();
    site.session().sql("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0");
    let mut db = site.session_with("dbname=latin");
    db.sql(r#"CREATE EXTENSION undo; SELECT undo.put('café', 'crème'), undo.apply('[{"op": "create", "path": {"base64": "/w=="}}]')"#);
    assert_eq!([site.on_disk("café"), db.sql("SELECT * FROM undo.list('.')")], ["crème", r#"café f "\xFF""#]);
    db.fails("SELECT undo.read('thé')", "58P01");
}
