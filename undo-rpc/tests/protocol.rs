//! The protocol, line by line.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::io::{Read, Write};

use serde_json::{Value, json};
use undo_fs::Store;

fn request(method: &str, params: Value) -> String {
    json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params }).to_string()
}

fn call(method: &str) -> String {
    request(method, json!({}))
}

fn put(path: &str) -> String {
    request("apply", json!({ "ops": [{ "op": "put", "path": path, "data": "x" }] }))
}

/// The answers on one connection, and the names that are committed afterwards.
fn converse_raw(input: impl Read) -> (Vec<Value>, Vec<String>) {
    let (root, mut output) = (tempfile::tempdir().unwrap(), Vec::new());
    let store = Store::open(&root).unwrap();
    undo_rpc::serve(store.clone(), input, &mut output).unwrap();
    let names = store.reader().list(".").unwrap().iter().map(|name| name.to_string_lossy().into()).collect();
    (serde_json::Deserializer::from_slice(&output).into_iter().map(Result::unwrap).collect(), names)
}

fn converse(lines: &[String]) -> (Vec<Value>, Vec<String>) {
    converse_raw(lines.join("\r\n").as_bytes())
}

#[track_caller]
fn assert_outcomes(lines: &[String], kinds: &str, committed: &[&str]) {
    let (answers, names) = converse(lines);
    let got: Vec<&str> =
        answers.iter().map(|answer| answer["error"]["data"]["kind"].as_str().unwrap_or("ok")).collect();
    assert_eq!((got.join(" "), names), (kinds.into(), committed.iter().map(|&name| name.into()).collect()));
}

#[test]
fn a_pipeline_cannot_commit_half_a_plan() {
    let failed = "transaction_failed";
    let bad_begins = [
        call("BEGIN"),
        request("begin", json!({ "typo": 1 })),
        r#"{"jsonrpc":"2.0","method":"begin"}"#.into(),
        call("begin_transaction"),
        format!("[{}]", call("begin")),
        call("begin").replacen('{', r#"{"id":1,"#, 1),
    ];
    for begin in bad_begins {
        assert_outcomes(&[begin, put("a"), call("commit"), put("b")], &format!("invalid {failed} {failed} ok"), &["b"]);
    }
    for (bad, kind) in
        [(put("no/dir"), "io"), (call("begin"), "invalid"), (call("aply"), "invalid"), ("[]".into(), "invalid")]
    {
        let lines = [call("begin"), put("a"), bad, put("b"), call("status"), call("commit"), call("commit")];
        assert_outcomes(&lines, &format!("ok ok {kind} {failed} {failed} {failed} no_transaction"), &[]);
    }
    assert_outcomes(&[call("begin"), put("a"), "{oops".into(), call("commit")], "ok ok invalid", &[]);
    assert_outcomes(&[call("begin"), put("a")], "ok ok", &[]);
}

#[test]
fn a_failed_read_or_a_rollback_to_leaves_the_transaction_working() {
    let named = |method| request(method, json!({ "name": "s" }));
    let lines = [
        call("begin"),
        put("a"),
        call("stat"),
        request("read", json!({ "path": "no" })),
        named("savepoint"),
        put("b"),
        put("../c"),
        named("rollback_to"),
        call("commit"),
    ];
    assert_outcomes(&lines, "ok ok invalid io ok ok outside_root ok ok", &["a"]);
}

#[test]
fn an_oversized_line_is_answered_and_closes() {
    let start = [call("begin"), put("a"), String::new()].join("\n");
    let (answers, names) = converse_raw(start.as_bytes().chain(std::io::repeat(b' ')));
    assert_eq!((&answers[2]["error"]["data"]["kind"], answers.len(), names.len()), (&json!("limit"), 3, 0));
}

#[test]
fn an_error_names_the_path_the_cause_and_the_operation() {
    let apply = |second: Value| request("apply", json!({ "ops": [{ "op": "mkdir", "path": "d" }, second] }));
    let (answers, names) = converse(&[
        apply(json!({ "op": "unlink", "path": "gone" })),
        apply(json!({ "op": "chmod", "path": "d", "mode": 644 })),
        call("nope"),
    ]);
    let error = json!({ "code": -32000, "message": "\"gone\": No such file or directory (os error 2)", "data": { "kind": "io", "errno": "ENOENT", "index": 1 } });
    assert_eq!(answers[0], json!({ "jsonrpc": "2.0", "id": 7, "error": error }));
    assert_eq!(answers[1]["error"]["data"], json!({ "kind": "invalid", "index": 1 }));
    assert_eq!((&answers[2]["error"]["code"], names.len()), (&json!(-32601), 0));
}

#[test]
fn bytes_that_are_not_utf8_travel_as_base64_both_ways() {
    let odd = json!({ "base64": "/wo=" });
    let create = request("apply", json!({ "ops": [{ "op": "create", "path": odd, "data": odd, "mode": "4750" }] }));
    let about = |method, path: &Value| request(method, json!({ "path": path }));
    let (answers, _) = converse(&[create, about("read", &odd), about("list", &json!(".")), about("stat", &odd)]);
    assert_eq!(answers[1]["result"], json!({ "data": odd, "eof": true }));
    assert_eq!(answers[2]["result"], json!({ "names": [odd], "more": false }));
    assert_eq!((&answers[3]["result"]["mode"], &answers[3]["result"]["type"]), (&json!("4750"), &json!("file")));
}

#[test]
fn an_upload_is_applied_whole_or_not_at_all() {
    let upload = |data: Value| request("upload", json!({ "data": data }));
    let finish = |path, data| request("apply_upload", json!({ "op": { "op": "put", "path": path, "data": data } }));
    let (good, bad) = (upload(json!("part")), upload(json!({ "base64": "?" })));
    let lines = [bad, good.clone(), finish("a", ""), good.clone(), finish("b", "own"), good.clone(), finish("c", "")];
    assert_outcomes(&lines, "invalid invalid invalid ok invalid ok ok", &["c"]);
    assert_outcomes(&[call("begin"), good.clone(), call("rollback"), finish("stale", "")], "ok ok ok invalid", &[]);
    let read = request("read", json!({ "path": "d" }));
    let (answers, _) = converse(&[good.clone(), call("begin"), call("commit"), good, finish("d", ""), read]);
    assert_eq!(answers[5]["result"]["data"], "partpart");
}

#[test]
fn a_daemon_that_is_lost_during_a_commit_of_any_kind_leaves_the_outcome_unknown() {
    let dir = tempfile::tempdir().unwrap();
    let listener = std::os::unix::net::UnixListener::bind(dir.path().join("socket")).unwrap();
    for (has_transaction, kind) in [(false, undo_rpc::ErrorKind::OutcomeUnknown), (true, undo_rpc::ErrorKind::Io)] {
        let mut client = undo_rpc::Client::connect(dir.path().join("socket")).unwrap();
        let (mut daemon, _) = listener.accept().unwrap();
        if has_transaction {
            writeln!(daemon, "{}", json!({ "result": { "xid": 1 } })).unwrap();
            client.begin().unwrap();
        }
        drop(daemon);
        assert_eq!(client.apply([]).unwrap_err().kind, kind);
    }
}
