//! Plans as people save them.
#![allow(clippy::unwrap_used, reason = "tests")]

use undo_fs::Store;
use undo_rpc::{Client, Plan, Server};

const A: &str = r#"{"op": "mkdir", "path": "a"}"#;
const B: &str = r#"{"op": "put", "path": "a/b", "data": "é\n"}"#;

#[test]
fn every_way_of_saving_a_plan_gives_the_same_result() {
    let plans = [
        format!("{A}\n{B}"),
        format!("\u{feff}{A}\r\n\r\n  \t\r\n{B}\r\n\r\n"),
        format!("{A}\r\u{feff}{B}\r"),
        format!("\u{feff}\r\n[\r\n  {A},\r\n  {}\r\n]\r\n", B.replace(", ", ",\r\n")),
    ];
    for plan in plans {
        let root = tempfile::tempdir().unwrap();
        let mut client = Client::local(&Store::open(&root).unwrap());
        assert_eq!(Plan::new(plan.as_bytes()).apply(&mut client, root.path(), |_| {}).unwrap(), 2);
        assert_eq!(std::fs::read_to_string(root.path().join("a/b")).unwrap(), "é\n");
    }
    assert_eq!(["", " [ ] "].map(|plan| Plan::new(plan.as_bytes()).check().unwrap()), [0, 0]);
}

#[test]
fn a_mistake_is_refused_with_its_line_and_what_was_expected() {
    let cases = [
        (r#"{"op": "chmod", "path": "a", "mode": 644}"#, "expected a mode as an octal string"),
        (r#"{"op": "chmod", "path": "a", "mode": "0999"}"#, "expected a mode as an octal string"),
        (r#"{"op": "chmod", "pth": "a"}"#, "unknown field `pth`, expected one of `op`, `path`"),
        (r#"{"op": "chmd", "path": "a"}"#, "unknown variant `chmd`, expected one of `create`"),
        (r#"{"op": "chmod", "path": "a"}"#, "\"chmod\" needs the field `mode`"),
        (r#"{"op": "unlink", "path": "a", "mode": "0644"}"#, "\"unlink\" has no field `mode`"),
        (r#"{"op": "unlink", "path": "a", "path": "b"}"#, "duplicate field `path`"),
        (r#"{"op": "put", "path": "a", "data": "", "source": "b"}"#, "not both"),
        (r#"{"op": "expect", "path": "a"}"#, "either `data` or"),
        (r#"{"op": "put", "path": "a", "data": "unclosed}"#, "control character"),
        ("# a comment", "expected an operation"),
    ];
    for (mistake, expected) in cases {
        for plan in [format!("{A}\r\n\r\n{mistake}\n{A}"), format!("[\n{A},\n{mistake}\n]")] {
            let message = Plan::new(plan.as_bytes()).check().unwrap_err().message;
            assert!(message.starts_with("line 3: ") && message.contains(expected), "{message}");
        }
    }
    let utf16: Vec<u8> = format!("\u{feff}{A}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (plan, expected) in [
        (utf16[2..].into(), "UTF-16"),
        (b"{\"op\": \"mkdir\", \"path\": \"caf\xe9\"}".into(), "save it as UTF-8"),
        (utf16, "UTF-16"),
        (format!("[{A},]").into(), "comma"),
        (format!("[{A}").into(), "ends before"),
        (format!("[{A}]{A}").into(), "nothing may follow"),
    ] {
        assert!(Plan::new(&plan[..]).check().unwrap_err().message.contains(expected));
    }
}

#[test]
fn a_source_of_any_size_streams_to_a_daemon_and_sees_earlier_operations() {
    // Too deep for a socket address.
    let top = tempfile::tempdir().unwrap();
    let root = top.path().join("d".repeat(150));
    let store = Store::open(&root).unwrap();
    let _server = Server::start(&store, root.join(".undo/socket")).unwrap();
    let (big, data) = (top.path().join("big"), (0..5_000_000u32).map(|i| i as u8).collect::<Vec<_>>());
    std::fs::write(&big, &data).unwrap();
    let from = |path: &str, source| serde_json::json!({ "op": "put", "path": path, "source": source });
    let plan = format!(
        "{A}\n{B}\n{}\n{}\n\n{}",
        from("copy", root.join("a/b")),
        from("big", big),
        from("no/dir", root.join("a/b"))
    );

    let mut client = Client::find(&root).unwrap().unwrap();
    let error = Plan::new(plan.as_bytes()).apply(&mut client, &root, |_| {}).unwrap_err();
    assert!(
        error.message.starts_with("line 6: \"no/dir\"") && error.index == Some(4) && error.errno == Some(2),
        "{error}"
    );
    assert_eq!(store.read("copy").unwrap(), "é\n".as_bytes());
    assert!(store.read("big").unwrap() == data);
}
