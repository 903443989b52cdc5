//! Stores that released programs wrote open whole. `tests/fixtures/record.py` makes them, and says what each holds.

mod entries;
mod listing;
mod unfinished;

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use undo_fs::{Options, Store};
use undo_history::{History, Side, Target};

use crate::support::request;

/// One case of an archive, unpacked and open.
struct Case {
    history: History,
    store: Store,
    name: &'static str,
    dir: TempDir,
}

impl Case {
    /// No worker runs, so unfinished work stays as the release left it until the test drains the store.
    fn open(format: u32, name: &'static str) -> Case {
        let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}.tar.xz"));
        let dir = tempfile::tempdir().unwrap();
        let flags = ["--no-same-owner", "-p", "--xattrs", "--strip-components=1", name];
        assert!(Command::new("tar").arg("xJf").arg(archive).args(flags).current_dir(&dir).status().unwrap().success());
        let (root, identities) = (dir.path().join("root"), fs::read_to_string(dir.path().join("identities")).unwrap());
        assert!(fs::read_to_string(root.join(".undo/format")).unwrap().starts_with(&format!("undo-store {format}\n")));
        let store = undo_testing::transplant::open(&Options::default().workers(0), &root, &identities);
        Case { history: History::new(&store), store, name, dir }
    }

    /// A file that was recorded beside the root.
    fn recorded(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    /// Checks a listing against the tree that transaction `id` found or made.
    #[track_caller]
    fn assert_lists(&self, listing: &str, id: u64, side: Side) {
        let file = format!("{id}.{}", if side == Side::Before { "before" } else { "after" });
        let recorded = self.recorded(&file);
        // The entry that made this file is forgotten, so the file stays whatever is undone.
        let is_compared = |line: &&str| !line.starts_with("forgotten ");
        let only_in = |one: &str, other: &str| -> Vec<String> {
            let is_in_other = |line: &&str| other.lines().any(|it| it == *line);
            one.lines().filter(is_compared).filter(|line| !is_in_other(line)).map(String::from).collect()
        };
        let (missing, extra) = (only_in(&recorded, listing), only_in(listing, &recorded));
        assert!(missing.is_empty() && extra.is_empty(), "{}/{file}: missing {missing:#?}, extra {extra:#?}", self.name);
    }

    /// Finishes pending work, and checks the tree on disk.
    #[track_caller]
    fn assert_tree(&self, id: u64, side: Side) {
        self.store.drain().unwrap();
        self.assert_lists(&listing::of_disk(self.store.root()), id, side);
        assert_eq!(self.store.rescued().unwrap(), [] as [&Path; 0], "{}", self.name);
    }

    /// Checks what history shows on both sides of an entry.
    #[track_caller]
    fn assert_states(&self, id: u64) {
        for side in [Side::Before, Side::After] {
            self.assert_lists(&listing::of_state(self.history.state(id, side).unwrap()), id, side);
        }
    }

    #[track_caller]
    fn undo(&self, target: Target) {
        self.history.undo(&request(target, &[])).unwrap_or_else(|error| panic!("undo of {target:?}: {error}"));
    }

    #[track_caller]
    fn redo(&self, target: Target) {
        self.history.redo(&request(target, &[])).unwrap_or_else(|error| panic!("redo of {target:?}: {error}"));
    }
}
