//! The one-shot commands, alone and beside a daemon.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Daemon, jam_undo, run, snapshot, undo_bin, wait_until};

fn lines(ops: impl IntoIterator<Item = Value>) -> String {
    ops.into_iter().map(|op| format!("{op}\n")).collect()
}

/// A tree of 3,000 files, and a plan that changes each.
fn large_plan(root: &Path) -> String {
    lines((0..3000).map(|i| {
        let path = format!("d{}/f{i}", i % 10);
        fs::create_dir_all(root.join(&path).parent().unwrap())
            .and_then(|()| fs::write(root.join(&path), &path))
            .unwrap();
        match i % 4 {
            0 => json!({ "op": "put", "path": path, "data": "new" }),
            1 => json!({ "op": "write", "path": path, "data": "new", "offset": 1 }),
            2 => json!({ "op": "rename", "from": path, "to": format!("moved{i}") }),
            _ => json!({ "op": "unlink", "path": path }),
        }
    }))
}

#[test]
fn a_large_plan_fails_is_stopped_or_is_killed_without_a_trace_and_then_commits() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path();
    let (plan, before) = (large_plan(root), snapshot(root));
    let (code, text) = run(root, &["apply", "-"], &format!("{plan}{}", json!({ "op": "rmdir", "path": "d0" })));
    let cause = "undo-bin: the plan: line 3001: \"d0\": Directory not empty (os error 39)";
    assert_eq!((code, text.lines().next()), (1, Some(cause)));
    assert_eq!(snapshot(root), before);

    let halfway = || {
        let mut child = Daemon(undo_bin(root, &["apply", "-"]).spawn().unwrap());
        child.0.stdin.as_mut().unwrap().write_all(plan.as_bytes()).unwrap();
        wait_until(|| root.join("moved1002").exists().then_some(()));
        child
    };
    let mut stopped = halfway();
    stopped.terminate();
    match stopped.0.wait().unwrap().code() {
        // On a busy machine the deadline for an exit comes before the undo is done.
        Some(3) => assert_eq!(run(root, &["recover"], "").0, 0),
        code => assert_eq!(code, Some(1)),
    }
    assert_eq!(snapshot(root), before);

    drop(halfway());
    let (code, text) = run(root, &["recover"], "");
    assert!(code == 0 && text.starts_with("rolled back 1 transaction"), "{text}");
    assert_eq!(snapshot(root), before);

    assert_eq!(run(root, &["--json", "apply", "-"], &plan), (0, "{\"applied\":3000}\n".into()));
    assert_eq!(fs::read_to_string(root.join("d1/f1")).unwrap(), "dnew1");
    assert_eq!(fs::read_dir(root.join(".undo/stash")).unwrap().count(), 0);
}

#[test]
fn a_held_plan_is_reviewed_and_decided() {
    for has_daemon in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        fs::create_dir(root.join("old")).and_then(|()| fs::write(root.join("old/f"), "gone\n")).unwrap();
        fs::write(root.join("conf"), "a\nb\n").unwrap();
        let (before, _daemon) = (snapshot(root), has_daemon.then(|| Daemon::start(root, &[])));
        let plan = lines([
            json!({ "op": "write", "path": "conf", "data": "c", "offset": 2 }),
            json!({ "op": "remove_tree", "path": "old" }),
            json!({ "op": "create", "path": "odd\u{1b}[2J" }),
        ]);
        assert_eq!(run(root, &["apply", "--hold", "v2", "-"], &plan).0, 0);
        assert_eq!(run(root, &["diff", "v2"], "").1, "modified conf\nadded    \"odd\\u{1b}[2J\"\nremoved  old\n");
        let patch = run(root, &["diff", "--patch", "v2"], "").1;
        assert!(
            patch.contains("--- a/conf\n+++ b/conf\n@@ -1,2 +1,2 @@\n a\n-b\n+c\n")
                && patch.contains("a/old/f\n+++ /dev/null"),
            "{patch}"
        );
        assert!(run(root, &["status"], "").1.contains("held      transaction 1 \"v2\""));
        assert_eq!(run(root, &["rollback", "--keep-mtimes", "v2"], "").0, 0);
        assert_eq!(snapshot(root), before);
        assert_eq!(run(root, &["commit", "v2"], ""), (1, "undo-bin: no transaction is held as \"v2\"\n".into()));
        assert_eq!([run(root, &["apply", "--hold", "v2", "-"], &plan).0, run(root, &["commit", "v2"], "").0], [0, 0]);
        assert_eq!(fs::read_to_string(root.join("conf")).unwrap(), "a\nc\n");
    }
}

#[test]
fn exit_statuses_tell_usage_rescues_and_pending_undo_apart() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path();
    assert_eq!([run(root, &["status"], "").0, run(root, &["apply", "--root", "typo", "-"], "").0], [1, 1]);
    assert_eq!(fs::read_dir(root).unwrap().count(), 0);

    assert_eq!(run(root, &["apply", "--hold", "h", "-"], r#"{"op": "mkdir", "path": "sub"}"#).0, 0);
    assert_eq!(run(&root.join("sub"), &["apply", "-"], "").0, 2);
    assert_eq!(run(root, &["recover", "--root", "sub"], "").0, 1);
    fs::write(root.join("sub/theirs"), "").unwrap();
    let (code, text) = run(root, &["rollback", "h"], "");
    assert!(code == 3 && text.contains("rescued .undo/rescued/1/sub%theirs"), "{text}");

    fs::write(root.join("f"), "").unwrap();
    assert_eq!(run(root, &["apply", "--hold", "h", "-"], r#"{"op": "unlink", "path": "f"}"#).0, 0);
    let obstacle = jam_undo(root, 2);
    assert_eq!([["rollback", "h"], ["recover", "--json"]].map(|args| run(root, &args, "").0), [3, 3]);
    fs::remove_file(obstacle).unwrap();
    assert_eq!([["abandon", "2"], ["recover", "--json"]].map(|args| run(root, &args, "").0), [3, 0]);
}

#[test]
fn dump_reads_past_damage_and_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(dir.path(), &["apply", "-"], r#"{"op": "mkdir", "path": "d"}"#).0, 0);
    let segment = dir.path().join(".undo/log/0000000001.seg");
    let mut bytes = fs::read(&segment).unwrap();
    bytes[55] ^= 1;
    fs::write(&segment, &bytes).unwrap();
    let (code, text) = run(dir.path(), &["dump"], "");
    assert!(
        code == 1
            && text.contains("0000000001.seg:32")
            && text.contains("\"d\" in 0-0 was free")
            && text.contains("commit"),
        "{text}"
    );
    assert!(fs::read(&segment).unwrap() == bytes);
}

#[test]
fn a_second_daemon_refuses_and_one_shot_commands_take_turns() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("log"), "").unwrap();
    let start = |_| undo_bin(dir.path(), &["apply", "-"]).spawn().unwrap();
    let mut appenders: Vec<_> = (0..4).map(start).collect();
    for appender in &mut appenders {
        appender.stdin.take().unwrap().write_all(br#"{"op": "write", "path": "log", "data": "x"}"#).unwrap();
    }
    assert!(appenders.iter_mut().all(|appender| appender.wait().unwrap().success()));
    let (_daemon, mut client) = Daemon::start(dir.path(), &[]);
    let (code, text) = run(dir.path(), &["daemon", "--metrics", "off"], "");
    assert!(code == 1 && text.contains("already serves"), "{text}");
    assert_eq!(client.read("log", 0, None).unwrap().data.0, b"xxxx");
    assert!(run(dir.path(), &["status"], "").1.contains("served by a daemon"));
}

#[test]
fn an_ordinary_user_is_refused_what_it_could_not_undo_and_root_its_store() {
    use std::os::unix::process::CommandExt;
    if !rustix::process::geteuid().is_root() {
        return undo_testing::skip("it needs root");
    }
    let dir = tempfile::tempdir().unwrap();
    let set_up = format!(
        "cp {} bin; chown 65534 .; mkdir -m 1777 sticky; touch theirs setuid setgid; chown 65534:0 setgid
         chmod 666 theirs; chmod 4777 setuid; chmod 2775 setgid",
        env!("CARGO_BIN_EXE_undo-bin")
    );
    assert!(std::process::Command::new("sh").args(["-ec", &set_up]).current_dir(&dir).status().unwrap().success());
    for op in [
        json!({ "op": "link", "from": "theirs", "to": "sticky/link" }),
        json!({ "op": "write", "path": "setuid", "data": "x" }),
        json!({ "op": "chmod", "path": "setgid", "mode": "0700" }),
    ] {
        fs::write(dir.path().join("plan"), op.to_string()).unwrap();
        let mut command = std::process::Command::new(dir.path().join("bin"));
        let output = command.args(["apply", "plan"]).current_dir(&dir).uid(65534).gid(65534).output().unwrap();
        assert!(output.status.code() == Some(1) && output.stderr.ends_with(b"(os error 1)\n"), "{output:?}");
    }
    assert!(run(dir.path(), &["status"], "").1.contains("belongs to user 65534"));
}
