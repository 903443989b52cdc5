//! Runs a part of a test as a program of its own, natively or in a transaction.
#![allow(dead_code, reason = "each test file uses a part")]

pub(crate) mod tree;

use std::fmt::{Debug, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::{env, fs};

use tempfile::TempDir;
use tree::Tree;
use undo_fs::Store;

const TRANSCRIPT: &str = "UNDO_TEST_TRANSCRIPT";

const FIXTURE: &str =
    "umask 022; chmod 755 .; mkdir root outside; echo out > outside/o; ln -s ../root outside/in; cd root
    mkdir d d/e empty sticky; chmod 1777 sticky; echo one > f; echo two > g; echo three > d/f; echo four > sticky/f
    chmod 444 g; ln f h; ln -s f l; ln -s d ld; ln -s nowhere dangling; ln -s loop loop; ln -s ../outside out
    touch -h -d 2001-01-01 f g d/f sticky/f l";

/// What a program has seen.
#[derive(Default)]
pub(crate) struct Transcript(String);

impl Transcript {
    pub(crate) fn note(&mut self, what: impl std::fmt::Display, result: impl Debug) {
        writeln!(self.0, "{what}: {result:?}").unwrap();
    }
}

/// In the copy of the test that [`Scene`] starts, runs `program` and exits. In the test itself it does nothing.
pub(crate) fn program(program: impl FnOnce(&mut Transcript, u64)) {
    if let Some(path) = env::var_os(TRANSCRIPT) {
        let (mut transcript, mut file) = (Transcript::default(), fs::File::create(path).unwrap());
        program(&mut transcript, env::var("UNDO_TEST_SEED").unwrap().parse().unwrap());
        std::io::Write::write_all(&mut file, transcript.0.as_bytes()).unwrap();
        process::exit(0);
    }
}

/// A root with a little of everything, and a directory beside it.
pub(crate) struct Scene {
    dir: TempDir,
    pub(crate) root: PathBuf,
    seed: u64,
}

impl Scene {
    pub(crate) fn new(seed: u64) -> Scene {
        let dir = tempfile::tempdir().unwrap();
        assert!(process::Command::new("sh").args(["-ec", FIXTURE]).current_dir(&dir).status().unwrap().success());
        Scene { root: dir.path().join("root"), dir, seed }
    }

    fn command(&self) -> process::Command {
        let mut command = process::Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).stdout(Stdio::null());
        command.env(TRANSCRIPT, self.dir.path().join("transcript")).env("UNDO_TEST_SEED", self.seed.to_string());
        command.current_dir(&self.root);
        command
    }

    fn transcript(&self) -> String {
        fs::read_to_string(self.dir.path().join("transcript")).unwrap()
    }

    pub(crate) fn tree(&self) -> Tree {
        Tree::read(&self.root).unwrap()
    }

    pub(crate) fn run_natively(&self) -> String {
        assert!(self.command().status().unwrap().success());
        self.transcript()
    }

    /// If it rolls back, it checks that the root is exactly as it was.
    pub(crate) fn run(&self, commits: bool) -> String {
        let (before, store) = (self.tree(), Store::open(&self.root).unwrap());
        let mut txn = store.begin();
        // The transcript lies outside the root, so the rollback would give files the present time.
        let command = undo_exec::Command::from(self.command()).keep_mtimes(true);
        assert!(command.status(&mut txn).unwrap().success());
        if commits { txn.commit() } else { txn.rollback().map(drop) }.unwrap();
        store.drain().unwrap();
        assert_eq!(store.rescued().unwrap(), [] as [&Path; 0], "seed {}", self.seed);
        if !commits {
            assert_eq!(before.differences(&self.tree()), "", "seed {}", self.seed);
        }
        self.transcript()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        process::Command::new("chmod").args(["-R", "u+rwx"]).arg(self.dir.path()).status().unwrap();
    }
}

/// The test's program sees and leaves the same in a transaction as natively, and is undone exactly.
pub(crate) fn assert_same_as_native(seed: u64) {
    let [native, committed, undone] = [seed; 3].map(Scene::new);
    let (expected, seen) = (native.run_natively(), committed.run(true));
    assert!(!expected.is_empty());
    for (line, (expected, seen)) in expected.lines().zip(seen.lines()).enumerate() {
        assert_eq!(expected, seen, "seed {seed}, line {line}");
    }
    assert_eq!(native.tree().reproducible().differences(&committed.tree().reproducible()), "", "seed {seed}");
    assert_eq!(undone.run(false), expected, "seed {seed}");
}
