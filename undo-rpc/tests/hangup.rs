//! What a client's hanging up does to the call that is under way.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::json;
use undo_rpc::{Client, ErrorKind, Op, Server, Store};

#[test]
fn a_close_ends_a_wait_for_a_lock_and_a_half_close_does_not() {
    let root = tempfile::tempdir().unwrap();
    let (store, path) = (Store::open(&root).unwrap(), root.path().join(".undo/socket"));
    let (_server, mut holder) = (Server::start(&store, &path).unwrap(), store.begin());
    holder.lock("f").unwrap();
    let waiting = || store.status().transactions.iter().filter(|txn| txn.waits_for.is_some()).count();
    let [closed, half_closed] = [(); 2].map(|()| {
        let mut stream = UnixStream::connect(&path).unwrap();
        let calls = [
            ("begin", json!({ "lock_timeout_ms": u64::MAX })),
            ("apply", json!({ "ops": [{ "op": "create", "path": "f" }] })),
            ("commit", json!({})),
        ];
        for (method, params) in calls {
            writeln!(stream, "{}", json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })).unwrap();
        }
        stream
    });
    while waiting() < 2 {
        std::thread::sleep(Duration::from_millis(1));
    }
    half_closed.shutdown(Shutdown::Write).unwrap();
    drop(closed);
    Client::connect(&path).unwrap().drain().unwrap();
    assert_eq!(store.status().transactions.len(), 2);

    drop(holder);
    assert_eq!(std::io::read_to_string(half_closed).unwrap().matches("result").count(), 3);
}

#[test]
fn a_client_cancels_its_own_wait() {
    let root = tempfile::tempdir().unwrap();
    let (store, path) = (Store::open(&root).unwrap(), root.path().join(".undo/socket"));
    let (_server, mut holder) = (Server::start(&store, &path).unwrap(), store.begin());
    holder.lock("f").unwrap();
    for mut client in [Client::local(&store), Client::connect(&path).unwrap()] {
        client.cancel_when(|| true).unwrap();
        client.begin_with(None, Some(Duration::MAX)).unwrap();
        assert_eq!(client.apply([Op::Lock { path: "f".into() }]).unwrap_err().kind, ErrorKind::Cancelled);
        assert!(client.commit().is_err());
    }
}
