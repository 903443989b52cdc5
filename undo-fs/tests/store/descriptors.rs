//! Undo in a process that has no descriptor free.

use std::fs::File;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::Fixture;

/// Runs the calling test's `body` in a process of its own, which may have 128 descriptors.
fn with_few_descriptors(body: impl FnOnce()) {
    const IS_CHILD: &str = "UNDO_TEST_FEW_DESCRIPTORS";
    if std::env::var_os(IS_CHILD).is_some() {
        setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
        return body();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let output = Command::new("/proc/self/exe").args([&name, "--exact"]).env(IS_CHILD, "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

fn undo_with_none_free(crashes: bool) {
    let dirs: Vec<String> = (0..40).map(|number| format!("d{number}{}", "/sub".repeat(number))).collect();
    let files: Vec<String> = dirs.iter().flat_map(|dir| [format!("{dir}/written"), format!("{dir}/removed")]).collect();
    let mut fixture = Fixture::new(&files.iter().map(String::as_str).collect::<Vec<_>>());
    let (before, mut txn) = (fixture.on_disk(), fixture.store.begin());
    for dir in &dirs {
        txn.append(format!("{dir}/written"), "!").unwrap();
        txn.unlink(format!("{dir}/removed")).unwrap();
        txn.mkdir_all(format!("{dir}/new/a/b/c/d/e/f/g/h/i/j")).unwrap();
    }
    if crashes {
        fixture = fixture.crash(txn);
    } else {
        txn.rollback().unwrap();
    }
    let all_the_rest: Vec<File> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    let drained = fixture.store.drain();
    drop(all_the_rest);
    drained.unwrap();
    fixture.assert_settles_to(&before);
}

#[test]
fn a_rollback_finishes_on_the_reserve() {
    with_few_descriptors(|| undo_with_none_free(false));
}

#[test]
fn a_recovery_finishes_on_the_reserve() {
    with_few_descriptors(|| undo_with_none_free(true));
}
