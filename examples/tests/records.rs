//! The example resource manager gets constant-time rollback and recovery from the engine.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use undo_examples::records::{Records, get, set};

const COUNT: u32 = 40_000;

fn holds_only(dir: &Path, value: u8) -> bool {
    std::fs::read(dir.join("records")).unwrap().iter().all(|&byte| byte == value)
}

#[test]
fn a_large_rollback_touches_no_record_and_reads_are_right_at_once() {
    let dir = tempfile::tempdir().unwrap();
    let engine = Records::open(dir.path(), COUNT).unwrap();
    let mut txn = engine.begin();
    set(&mut txn, &(0..COUNT).map(|number| (number, [9; 64])).collect::<Vec<_>>()).unwrap();
    assert!(txn.rollback().unwrap().deferred && holds_only(dir.path(), 9));
    assert!((0..COUNT).all(|number| engine.read(|view| get(view, number)).unwrap() == [0; 64]));
    engine.drain().unwrap();
    assert!(holds_only(dir.path(), 0));
}

#[test]
fn a_killed_transaction_is_all_or_nothing_and_recovery_reads_a_bounded_tail() {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (mut committed, mut losers) = (0, 0);
    for _ in 0..6 {
        let mut command = Command::new(env!("CARGO_BIN_EXE_count"));
        let mut child = command.arg(dir.path()).arg(COUNT.to_string()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let before: Vec<String> = lines.by_ref().take(rng.usize(1..20)).collect();
        child.kill().and_then(|()| child.wait()).unwrap();
        committed += before.into_iter().chain(lines).filter(|line| line.starts_with("committed")).count() as u8;

        let engine = Records::open(dir.path(), COUNT).unwrap();
        let (recovery, value) = (engine.status().recovery, engine.read(|view| get(view, 0)).unwrap()[0]);
        assert!(recovery.records_replayed < 25_000 && recovery.applied_before_open == 0, "{recovery:?}");
        assert!(value == committed || value == committed + 1);
        assert!((0..COUNT).all(|number| engine.read(|view| get(view, number)).unwrap() == [value; 64]));
        engine.drain().unwrap();
        assert!(holds_only(dir.path(), value));
        (committed, losers) = (value, losers + recovery.losers);
    }
    assert!(committed > 0 && losers > 0);
}
