//! What clients meet on a real socket: long pipelines, and a daemon of another version.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use serde_json::{Value, json};
use undo_rpc::{Client, ErrorKind, Server, Store};

#[test]
fn a_pipeline_may_be_written_whole_before_any_answer_is_read() {
    const CALLS: usize = 30_000;
    let root = tempfile::tempdir().unwrap();
    let (store, socket) = (Store::open(&root).unwrap(), root.path().join(".undo/socket"));
    let _server = Server::start(&store, &socket).unwrap();
    for half_closes in [false, true] {
        let mut stream = UnixStream::connect(&socket).unwrap();
        stream.set_write_timeout(Some(Duration::from_secs(60))).unwrap();
        let call =
            |id| format!("{}\n", json!({ "jsonrpc": "2.0", "id": id, "method": "stat", "params": { "path": "." } }));
        stream.write_all((0..CALLS).map(call).collect::<String>().as_bytes()).unwrap();
        if half_closes {
            stream.shutdown(std::net::Shutdown::Write).unwrap();
        }
        let answers =
            BufReader::new(stream).lines().take(CALLS).map(|line| serde_json::from_str::<Value>(&line.unwrap()));
        let ids =
            answers.map(Result::unwrap).filter(|answer| answer["result"]["type"] == "dir").map(|it| it["id"].clone());
        assert!(ids.eq((0..CALLS).map(Value::from)));
    }
}

#[test]
fn a_failed_read_of_several_files_leaves_the_transaction_working() {
    let root = tempfile::tempdir().unwrap();
    let mut client = Client::local(&Store::open(&root).unwrap());
    client.begin_keeping_nothing(None, None).unwrap();
    client.read_all(["../outside"], None).unwrap_err();
    client.commit().unwrap();
}

/// Answers as a daemon of protocol 1 does.
fn serve_as_released(stream: UnixStream) {
    for line in BufReader::new(&stream).lines() {
        let refusal =
            |code, message| json!({ "error": { "code": code, "message": message, "data": { "kind": "invalid" } } });
        let answer = match serde_json::from_str::<Value>(&line.unwrap()).unwrap()["method"].as_str().unwrap() {
            "root" => json!({ "result": { "path": "/", "dev": "1", "ino": "2" } }),
            "begin" => {
                refusal(-32602, "unknown field `label`, expected `instant_abort_threshold` or `lock_timeout_ms`")
            }
            "commit" => refusal(-32602, "something else"),
            _ => refusal(-32601, "there is no method \"history\""),
        };
        writeln!(&stream, "{answer}").unwrap();
    }
}

#[test]
fn a_daemon_of_an_earlier_version_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
    std::thread::spawn(move || {
        listener.incoming().for_each(|it| drop(std::thread::spawn(|| serve_as_released(it.unwrap()))))
    });
    let mut client = Client::connect(dir.path().join("socket")).unwrap();
    for error in
        [client.history(Vec::new(), None).unwrap_err(), client.begin_labelled(Some("x"), None, None).unwrap_err()]
    {
        assert_eq!(error.kind, ErrorKind::Invalid);
        assert!(
            error.message.starts_with("the daemon is an earlier version (protocol 1) and this client is"),
            "{error}"
        );
    }
    assert_eq!(client.commit().unwrap_err().message, "something else");
}

#[test]
fn a_paged_read_has_one_version_or_a_conflict_that_fails_no_transaction() {
    let root = tempfile::tempdir().unwrap();
    let (store, socket) = (Store::open(&root).unwrap(), root.path().join(".undo/socket"));
    let _server = Server::start(&store, &socket).unwrap();
    std::fs::write(root.path().join("f"), "old").unwrap();
    let (mut client, mut writer) = (Client::connect(&socket).unwrap(), store.begin());
    client.begin().unwrap();
    let file = client.read("f", 1, None).unwrap().file;
    writer.write_at("f", "new", 0).unwrap();
    assert_eq!(client.read_part_of("f", 2, None, file.as_deref()).unwrap().data.0, b"d");
    writer.commit().unwrap();
    assert_eq!(client.read_part_of("f", 2, None, file.as_deref()).unwrap_err().kind, ErrorKind::Conflict);
    assert_ne!(client.read("f", 2, None).unwrap().file, file);
    client.commit().unwrap();
}
