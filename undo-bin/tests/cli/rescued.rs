//! `rescued`: list, restore and clear.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{holding, printed, run};

fn sh(dir: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The name of what was rescued from `path`.
fn name_of(root: &Path, path: &str) -> Option<String> {
    let all: Value = serde_json::from_str(&printed(root, "rescued --json")).unwrap();
    all["rescued"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["from"] == path)
        .map(|it| it["name"].as_str().unwrap().into())
}

#[test]
fn an_edit_and_a_directory_are_restored_and_then_cleared() {
    let dir = holding("mkdir etc; echo old > etc/conf", "echo held > etc/conf; mkdir new");
    let root = dir.path();
    sh(
        root,
        "echo edit > etc/conf; mkdir -p new/mine/sub; cd new/mine; echo a > sub/a; ln sub/a b; ln -s b c; chmod 640 b; chmod 500 sub",
    );
    let describe = r"find new/mine -printf '%p %y %m %n %l %T@\n' | sort; cat new/mine/c";
    let mine = sh(root, describe);
    assert_eq!(run(root, &["rollback", "h"], "").0, 3);
    let [edit, tree] = ["etc/conf", "new/mine"].map(|path| name_of(root, path).unwrap());
    assert!(printed(root, "rescued").contains(&format!("{edit}  (5 B, from etc/conf)\n")));

    let (code, text) = run(root, &["rescued", "restore", &edit], "");
    assert!(code == 1 && text.contains("etc/conf exists"), "{text}");
    let (code, text) = run(root, &["rescued", "restore", &edit, "--to", "etc", "--force"], "");
    assert!(code == 1 && text.contains("etc is a directory"), "{text}");
    printed(root, &format!("rescued restore {edit} --to etc/conf.mine"));
    printed(root, &format!("rescued restore .undo/rescued/{edit} --force"));
    assert_eq!(sh(root, "cat etc/conf etc/conf.mine; stat -c %a etc/conf"), "edit\nedit\n644\n");
    printed(root, "undo");
    assert_eq!(sh(root, "cat etc/conf"), "old\n");
    printed(root, &format!("rescued restore {tree}"));
    assert_eq!(sh(root, describe), mine);

    for (names, code) in [([&*edit, "../log"], 2), ([&*edit, "99/nothing"], 1)] {
        assert_eq!(run(root, &[&["rescued", "clear"], &names[..]].concat(), "").0, code);
    }
    assert_eq!(printed(root, &format!("rescued clear {edit}")), "deleted 1 rescued file\n");
    assert_eq!([name_of(root, "etc/conf"), name_of(root, "new/mine")], [None, Some(tree)]);
    printed(root, "rescued clear --all");
    assert_eq!(printed(root, "rescued list"), "");
    assert!(!printed(root, "status").contains("rescued"));
    sh(root, "chmod 700 new/mine/sub");
}

#[test]
fn odd_names_and_holes_come_back() {
    let dir = holding(":", "mkdir 5%off");
    let root = dir.path();
    sh(
        root,
        "cd 5%off; echo a > w.~1-2; for at in 5 20; do echo $at | dd of=a%20b bs=1M seek=$at; done; truncate -s 30M a%20b",
    );
    let describe = "cksum 5%off/*; test $(stat -c %b 5%off/a%20b) -lt 1000";
    let mine = sh(root, describe);
    assert_eq!(run(root, &["rollback", "h"], "").0, 3);
    for path in ["5%off/a%20b", "5%off/w.~1-2"] {
        printed(root, &format!("rescued restore {}", name_of(root, path).unwrap()));
    }
    assert_eq!(sh(root, describe), mine);
}

#[test]
fn what_came_out_of_history_is_restored_and_cleared_by_its_name() {
    let dir = holding(":", "touch f");
    let root = dir.path();
    let rescued = undo_home::store_dir(root).unwrap().join("rescued/history");
    std::fs::create_dir_all(&rescued).and_then(|()| std::fs::write(rescued.join("late"), "mine")).unwrap();
    assert_eq!(printed(root, "rescued"), "history/late  (4 B)\n");
    printed(root, "rescued restore history/late --to back");
    assert_eq!(sh(root, "cat back"), "mine");
    assert_eq!(printed(root, "rescued clear history/late"), "deleted 1 rescued file\n");
}

#[test]
fn only_the_name_of_a_whole_object_gives_its_path() {
    let from = |name: &str| undo_fs::rescued::origin(name.as_ref());
    for (name, path) in
        [("a%b", "a/b"), ("a%%b", "a%b"), ("a%b.~12-345", "a/b"), ("a.~12-345.2", "a"), ("a.~1~", "a.~1~")]
    {
        assert_eq!(from(name), Some(path.into()));
    }
    for name in [
        "stash",
        "%",
        "a%..%b",
        "a%%%b",
        "a.later-metadata.~1-2",
        "a.~1-2.old-blocks",
        "a.~1-2.in-use.old-content",
        &"a".repeat(180),
    ] {
        assert_eq!(from(name), None, "{name}");
    }
}
