//! History from the command line, with and without a daemon.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Daemon, printed, run, snapshot};

fn alone_and_with_a_daemon(test: impl Fn(&Path)) {
    for is_served in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("sub")).unwrap();
        ["a", "b", "sub/c"].iter().for_each(|name| fs::write(dir.path().join(name), name).unwrap());
        let _daemon = is_served.then(|| Daemon::start(dir.path(), &[]));
        test(dir.path());
    }
}

fn sh(root: &Path, flags: &[&str], script: &str) -> i32 {
    run(root, &[&["run"], flags, &["--", "sh", "-c", script]].concat(), "").0
}

fn kinds(root: &Path) -> Vec<String> {
    let log: Value = serde_json::from_str(&printed(root, "log --json")).unwrap();
    log["entries"].as_array().unwrap().iter().map(|entry| entry["kind"].as_str().unwrap().into()).collect()
}

#[test]
fn repeated_undo_goes_back_and_repeated_redo_forward() {
    alone_and_with_a_daemon(|root| {
        let mut states = vec![snapshot(root)];
        for script in ["rm a", "echo more >> b; chmod 600 b", "mv sub moved; ln -s moved/c link"] {
            assert_eq!(sh(root, &[], script), 0);
            states.push(snapshot(root));
        }
        for (verb, state) in [("undo", 2), ("undo", 1), ("undo", 0), ("redo", 1), ("redo", 2), ("redo", 3)] {
            printed(root, verb);
            assert_eq!(snapshot(root), states[state], "{verb}");
        }
        assert_eq!(run(root, &["redo"], ""), (1, "undo-bin: there is nothing to redo\n".into()));
        printed(root, "undo --since @1");
        assert_eq!(snapshot(root), states[0]);
    });
}

#[test]
fn a_path_starts_at_the_current_directory() {
    alone_and_with_a_daemon(|root| {
        assert_eq!(sh(root, &[], "rm a sub/c"), 0);
        printed(&root.join("sub"), "undo -- c");
        assert_eq!([root.join("a").exists(), root.join("sub/c").exists()], [false, true]);
        assert_eq!(printed(&root.join("sub"), "cat --before @1 ../a"), "a");
        assert_eq!(printed(root, "log a").lines().count(), 1);
    });
}

#[test]
fn a_dry_run_and_a_conflict_change_nothing_and_leave_no_entry() {
    alone_and_with_a_daemon(|root| {
        assert_eq!(sh(root, &[], "echo new > a; rm b"), 0);
        assert!(printed(root, "undo --dry-run").starts_with("modified a\nadded    b\n"));
        fs::write(root.join("a"), "later").unwrap();
        let (before, (code, text)) = (snapshot(root), run(root, &["undo", "--json"], ""));
        let error: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
        assert!(code == 1 && error.to_string().contains(r#""kind":"conflict""#), "{text}");
        assert!(error.to_string().contains(&json!([{ "path": "a", "problem": "changed" }]).to_string()), "{text}");
        assert_eq!((snapshot(root), kinds(root)), (before, vec!["committed".into()]));
    });
}

#[test]
fn only_what_changes_something_and_is_wanted_is_kept() {
    alone_and_with_a_daemon(|root| {
        assert_eq!([sh(root, &[], "cat a; touch t; rm t"), sh(root, &["--no-history"], "rm a")], [0, 0]);
        let unkept = crate::support::undo_bin(root, &["run", "rm", "b"]).env("UNDO_HISTORY", "off").output().unwrap();
        assert!(unkept.status.success() && kinds(root).is_empty());
        assert_eq!([sh(root, &["--dry-run"], "touch d"), sh(root, &["--hold", "h"], "touch h")], [0, 0]);
        printed(root, "commit h");
        assert_eq!(kinds(root), ["committed", "rolled_back"]);
    });
}

#[test]
fn a_label_stays_one_line_of_text() {
    alone_and_with_a_daemon(|root| {
        assert_eq!(sh(root, &["--label", &format!("two\nlines \x1b[2J{}", "é".repeat(2000))], "rm a"), 0);
        for text in [printed(root, "log"), printed(root, "undo")] {
            assert!(text.lines().count() == 1 && !text.contains('\x1b'), "{text}");
        }
    });
}

#[test]
fn limits_are_kept_and_shown_and_forget_leaves_no_trace_of_a_secret() {
    alone_and_with_a_daemon(|root| {
        ["key", "b"].iter().for_each(|name| fs::write(root.join(name), "SECRET").unwrap());
        printed(root, "retention --entries 2 --bytes 1M");
        ["rm a", "echo other > b", "rm key"].iter().for_each(|script| assert_eq!(sh(root, &[], script), 0));
        assert_eq!(kinds(root).len(), 2);
        assert!(printed(root, "status").contains("history   2 of 2 entries"));
        assert_eq!(run(root, &["undo", "@1"], ""), (1, "undo-bin: there is no entry @1\n".into()));
        let store = undo_fs::store_dir(root).unwrap();
        let is_stored = || std::process::Command::new("grep").args(["-rqD", "skip", "SECRET"]).arg(&store).status();
        assert!(is_stored().unwrap().success());
        printed(root, "forget @2 @3");
        assert_eq!(is_stored().unwrap().code(), Some(1));
    });
}
