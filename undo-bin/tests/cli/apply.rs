//! `apply` commits the plan that its user meant, or nothing.

use std::fs;
use std::path::Path;

use undo_rpc::{Client, Op};

use crate::support::{Daemon, jam_undo, run, undo_bin, wait_until};

const COPY: &str = r#"{"op": "put", "path": "copy", "source": "conf"}"#;

#[test]
fn neither_a_plan_nor_a_source_is_read_in_its_aborted_state() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path();
    fs::write(root.join("conf"), "good").and_then(|()| fs::write(root.join("plan"), COPY)).unwrap();
    let (daemon, mut client) = Daemon::start(root, &[]);
    client.begin().unwrap();
    client.apply(["conf", "plan"].map(|path| Op::Put { path: path.into(), data: "half".into(), mode: None })).unwrap();
    drop(daemon);
    assert_eq!(run(root, &["apply", "plan"], "").0, 0);
    assert_eq!(fs::read_to_string(root.join("copy")).unwrap(), "good");
}

#[test]
fn a_source_in_the_tree_is_refused_while_undo_is_stuck() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path();
    fs::write(root.join("conf"), "good").unwrap();
    assert_eq!(run(root, &["apply", "--hold", "h", "-"], r#"{"op": "put", "path": "conf", "data": "half"}"#).0, 0);
    jam_undo(root, 1);
    assert_eq!(run(root, &["rollback", "h"], "").0, 3);
    assert!(run(root, &["apply", "-"], COPY).1.contains("may hold aborted changes") && !root.join("copy").exists());
    assert!(run(root, &["apply", "-"], r#"{"op": "mkdir", "path": "d"}"#).1.starts_with("committed"));
}

/// Starts `apply` on a plan whose first operation makes `first`, and waits until that is done.
fn start(root: &Path, rest: &str) -> Daemon {
    fs::write(root.join("plan"), format!(r#"{{"op": "mkdir", "path": "first"}} {rest}"#)).unwrap();
    let child = Daemon(undo_bin(root, &["apply", "plan"]).spawn().unwrap());
    wait_until(|| root.join("first").exists().then_some(()));
    child
}

#[track_caller]
fn assert_rolled_back(root: &Path, mut child: Daemon, cause: &str) {
    let text = std::io::read_to_string(child.0.stderr.take().unwrap()).unwrap();
    assert!(text.contains(cause), "{text}");
    // On a slow machine a signal's deadline can come before the end of the undo.
    let is_pending = text.contains("undo is still pending");
    assert_eq!(child.0.wait().unwrap().code(), Some(if is_pending { 3 } else { 1 }));
    assert!((!is_pending || run(root, &["recover"], "").0 == 0) && !root.join("first").exists());
}

fn locking(root: &Path) -> (Daemon, Client) {
    let (daemon, mut client) = Daemon::start(root, &[]);
    client.begin().and_then(|_| client.apply([Op::Lock { path: "conf".into() }])).unwrap();
    (daemon, client)
}

#[test]
fn a_signal_during_a_wait_rolls_back() {
    let dir = tempfile::tempdir().unwrap();
    let (_daemon, client) = locking(dir.path());
    let child = start(dir.path(), r#"{"op": "create", "path": "conf"}"#);
    child.terminate();
    assert_rolled_back(dir.path(), child, "stopped by a signal");
    drop(client);

    assert!(std::process::Command::new("mkfifo").arg(dir.path().join("conf")).status().unwrap().success());
    let child = start(dir.path(), COPY);
    child.terminate();
    assert_rolled_back(dir.path(), child, "stopped by a signal");
}

#[test]
fn a_plan_that_shrinks_after_its_check_rolls_back() {
    let dir = tempfile::tempdir().unwrap();
    let (_daemon, client) = locking(dir.path());
    // More than one batch, so that the end is unread while the first waits.
    let child = start(dir.path(), &format!("{:<64}", r#"{"op": "lock", "path": "conf"}"#).repeat(3000));
    let plan = fs::File::options().write(true).open(dir.path().join("plan")).unwrap();
    plan.set_len(plan.metadata().unwrap().len() - 64).unwrap();
    drop(client);
    assert_rolled_back(dir.path(), child, "it changed while it was read");
}
