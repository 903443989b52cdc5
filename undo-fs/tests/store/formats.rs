//! Stores that each format version wrote still open, whole. Never rewrite a fixture: add one for a new version, with
//! `UNDO_SAVE_FIXTURE=$PWD/undo-fs/tests/fixtures/vN.tar.gz cargo test -p undo-fs formats`.
//!
//! The tests of `undo-history` open larger stores, which the released programs wrote.

use std::fs;
use std::path::Path;
use std::process::Command;

use undo_fs::Phase;
use undo_testing::transplant::{self, identities};

use crate::support::{on_disk, options};

fn tar(action: &str, archive: &Path, dir: &Path) {
    let flags = ["--posix", "--no-same-owner", "--numeric-owner", "-p", "."];
    assert!(Command::new("tar").arg(action).arg(archive).args(flags).current_dir(dir).status().unwrap().success());
}

/// Packs a store with a committed, an aborted and a prepared transaction, before and after a checkpoint.
fn pack(archive: &Path) {
    let (dir, mut config) = (tempfile::tempdir().unwrap(), undo_txn::Config::default());
    (config.segment_size, config.instant_abort_threshold) = (4096, 0);
    let root = dir.path().join("root");
    let store = options().config(config).open(&root).unwrap();
    let mut txn = store.begin();
    txn.mkdir("dir").unwrap();
    ["committed", "dir/written", "held", "removed"].iter().try_for_each(|name| txn.create(name, "old")).unwrap();
    txn.commit().and_then(|()| store.drain()).unwrap();

    let [mut aborted, mut prepared, mut committed] = [(); 3].map(|()| store.begin());
    aborted.write_at("dir/written", "new and longer", 0).and_then(|()| aborted.chmod("dir/written", 0o600)).unwrap();
    prepared.put("held", "new").and_then(|()| prepared.prepare("gid")).and_then(|()| store.checkpoint()).unwrap();
    aborted.savepoint("s").and_then(|()| aborted.mkdir("brief")).and_then(|()| aborted.rollback_to("s")).unwrap();
    aborted
        .rename("dir", "moved")
        .and_then(|()| aborted.unlink("removed"))
        .and_then(|()| aborted.symlink("x", "link"))
        .unwrap();
    committed.put("committed", "new").and_then(|()| committed.commit()).unwrap();
    fs::write(dir.path().join("identities"), identities(&root)).unwrap();
    tar("czf", archive, dir.path());
}

fn check(archive: &Path) {
    let dir = tempfile::tempdir().unwrap();
    tar("xzf", archive, dir.path());
    let root = dir.path().join("root");
    let store = transplant::open(&options(), &root, &fs::read_to_string(dir.path().join("identities")).unwrap());
    assert!(fs::read_to_string(root.join(".undo/format")).unwrap().starts_with("undo-store 3\n"));
    let phases: Vec<Phase> = store.status().transactions.iter().map(|txn| txn.phase).collect();
    assert_eq!(phases, [Phase::Aborted, Phase::Prepared, Phase::Committed]);
    assert_eq!(
        ["committed", "dir/written", "held", "removed"].map(|path| store.read(path).unwrap()),
        [b"new", b"old", b"old", b"old"]
    );

    store.commit_prepared("gid").and_then(|()| store.drain()).unwrap();
    let describe = |(path, facts): (&std::path::PathBuf, &crate::support::Facts)| {
        format!("{} {:o} {}", path.display(), facts.mode, facts.data.escape_ascii())
    };
    let tree: Vec<String> = on_disk(&root).iter().map(describe).collect();
    assert_eq!(tree, ["committed 644 new", "dir 755 ", "dir/written 644 old", "held 644 new", "removed 644 old"]);
    assert_eq!((store.rescued().unwrap().len(), fs::read_dir(root.join(".undo/stash")).unwrap().count()), (0, 0));
}

#[test]
fn version_1_opens() {
    check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1.tar.gz"));
}

#[test]
fn version_2_opens() {
    check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v2.tar.gz"));
}

#[test]
fn the_present_version_opens() {
    let dir = tempfile::tempdir().unwrap();
    let archive = std::env::var_os("UNDO_SAVE_FIXTURE").map_or(dir.path().join("store.tar.gz"), Into::into);
    pack(&archive);
    check(&archive);
}
