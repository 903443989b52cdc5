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
            printed(root, &format!("{verb} --keep-mtimes"));
            assert_eq!(snapshot(root), states[state], "{verb}");
        }
        assert_eq!(run(root, &["redo"], ""), (1, "undo-bin: there is nothing to redo\n".into()));
        printed(root, "undo --keep-mtimes --since @1");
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
        assert_eq!(run(root, &["undo", "@1"], ""), (1, "undo-bin: there is no entry @1; it may have expired\n".into()));
        let store = undo_home::store_dir(root).unwrap();
        let is_stored = || std::process::Command::new("grep").args(["-rqD", "skip", "SECRET"]).arg(&store).status();
        assert!(is_stored().unwrap().success());
        printed(root, "forget @2 @3");
        assert_eq!(is_stored().unwrap().code(), Some(1));
    });
}

#[test]
fn a_file_that_is_written_to_in_its_entry_comes_back_by_force() {
    alone_and_with_a_daemon(|root| {
        let mut service = fs::File::options().append(true).open(root.join("a")).unwrap();
        service.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(sh(root, &[], "rm -r a sub"), 0);
        printed(root, "log");
        std::io::Write::write_all(&mut service, b"!").unwrap();
        let (code, text) = run(root, &["undo"], "");
        assert!(code == 1 && text.contains("@1") && text.contains("--force"), "{text}");
        assert_eq!(printed(root, "cat --before @1 sub/c"), "sub/c");
        printed(root, "undo --force");
        assert_eq!([fs::read(root.join("a")).unwrap(), fs::read(root.join("sub/c")).unwrap()], [&b"a!"[..], b"sub/c"]);
    });
}

#[test]
fn work_in_an_undone_directory_comes_back_with_it_or_is_rescued() {
    for (then, place) in [("redo", "new/notes"), ("forget --all", ".undo/rescued/history/notes")] {
        alone_and_with_a_daemon(|root| {
            assert_eq!(sh(root, &[], "mkdir new; echo 1 > new/f"), 0);
            let script = format!("cd new; $0 undo 2>&1; sleep 0.05; echo mine > notes; $0 {then}");
            let mut shell = std::process::Command::new("sh");
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_undo-bin")]).current_dir(root);
            let said = String::from_utf8(shell.output().unwrap().stdout).unwrap();
            assert!(said.contains("the current directory is now in @2"), "{said}");
            assert_eq!(fs::read_to_string(root.join(place)).unwrap(), "mine\n");
        });
    }
}

#[test]
fn what_would_be_left_out_is_named() {
    alone_and_with_a_daemon(|root| {
        ["rm a", "rm b", "rm sub/c"].iter().for_each(|script| assert_eq!(sh(root, &[], script), 0));
        assert!(printed(root, "undo -- sub typo").contains("nothing of that entry lies at ./typo"));
        printed(root, "forget @2 @4");
        assert!(printed(root, "log").contains("committed, then undone"), "forgetting an undo does not redo it");
        let (code, text) = run(root, &["undo", "--since", "@1"], "");
        assert!(code == 1 && text.contains("entry @2 has been forgotten"), "{text}");
        printed(root, "undo --since @1 --force");
        assert_eq!(["a", "b", "sub/c"].map(|name| root.join(name).exists()), [true, false, true]);
    });
}

#[test]
fn a_forced_undo_that_can_restore_nothing_changes_nothing() {
    alone_and_with_a_daemon(|root| {
        ["chmod 700 sub/c", "mv sub moved"].iter().for_each(|script| assert_eq!(sh(root, &[], script), 0));
        let before = (snapshot(root), kinds(root));
        assert_eq!(run(root, &["undo", "@1", "--force"], "").0, 1);
        assert_eq!((snapshot(root), kinds(root)), before);
    });
}

#[test]
fn a_large_file_that_was_overwritten_whole_needs_nothing_of_the_new_one() {
    alone_and_with_a_daemon(|root| {
        fs::write(root.join("big"), vec![7; 6 << 20]).unwrap();
        assert_eq!(sh(root, &[], "echo oops > big"), 0);
        fs::remove_file(root.join("big")).unwrap();
        printed(root, "undo --force");
        assert!(fs::read(root.join("big")).unwrap() == vec![7; 6 << 20]);
    });
}

#[test]
fn the_links_of_one_file_do_not_change_places() {
    alone_and_with_a_daemon(|root| {
        fs::hard_link(root.join("a"), root.join("sub/link")).unwrap();
        assert_eq!(sh(root, &[], "rm -r a sub"), 0);
        printed(root, "undo");
        assert!(printed(root, "undo --since @1 --dry-run").ends_with("no changes\n"));
    });
}
