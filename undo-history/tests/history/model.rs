//! Random histories, walked back and forth. The model is the list of trees that the kernel has shown.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use undo_fs::{FileType, Op, RenameFlag, State, Transaction};
use undo_history::{Error, Problem, Side, Target};

use crate::support::{Site, Tree, exact, forced, request};

/// Just past the size up to which a file's old bytes are kept whole.
const LARGE: u64 = (4 << 20) + 5000;

fn random_op(rng: &mut Rng) -> Op {
    let mut path = || (0..rng.usize(1..4)).map(|_| ["a", "b", "c"][rng.usize(..3)]).collect::<PathBuf>();
    let (path, to) = (path(), path());
    let data: Vec<u8> = std::iter::repeat_n(rng.u8(..4), rng.usize(..9000)).collect();
    match rng.u8(..20) {
        0..4 => Op::Mkdir { path, mode: None, parents: true },
        4..7 => Op::Put { path, data, mode: None },
        7 => Op::Write { path, data, offset: None },
        8 => Op::Write { path, data, offset: Some(if rng.u8(..8) == 0 { LARGE } else { rng.u64(..20_000) }) },
        9 => Op::Truncate { path, length: rng.u64(..12_000) },
        10 => Op::Chmod { path, mode: [0o500, 0o555, 0o700, 0o755, 0o4755][rng.usize(..5)] },
        11 => Op::SetXattr { path, name: "user.k".into(), data: vec![rng.u8(..)] },
        12 => Op::Symlink { path, target: format!("nowhere/{}", rng.u8(..)).into() },
        13 => Op::Link { from: path, to },
        14..17 => Op::Rename { from: path, to, flag: [RenameFlag::Replace, RenameFlag::Exchange][rng.usize(..2)] },
        17 => Op::RemoveTree { path },
        18 => Op::Unlink { path },
        _ => Op::Rmdir { path },
    }
}

pub(crate) fn work(txn: &mut Transaction, rng: &mut Rng) {
    use undo_fs::external::{External, Request};
    // As for a command, an operation that is refused changes nothing.
    (0..rng.usize(1..40)).for_each(|_| _ = txn.request(&Request::Apply(random_op(rng))));
}

struct Walk {
    site: Site,
    rng: Rng,
    /// The tree before each entry that is in effect, with the entry's number.
    past: Vec<(u64, Tree)>,
    /// What each redo would give, and what it would put back in `past`.
    future: Vec<(Tree, Vec<(u64, Tree)>)>,
    when: String,
}

impl Walk {
    fn newest(&self) -> Option<u64> {
        self.site.ids().first().copied()
    }

    /// Checks the state on one side of an entry, as history shows it.
    fn assert_state(&self, id: u64, side: Side, want: &Tree) {
        let state = self.site.history.state(id, side).unwrap();
        let dirs = want.iter().filter(|(_, facts)| facts.mode & 0o170_000 == 0o040_000).map(|(path, _)| &**path);
        for dir in dirs.chain([Path::new("")]) {
            let names =
                want.keys().filter(|path| path.parent() == Some(dir)).map(|path| path.file_name().unwrap().to_owned());
            assert_eq!(
                state.all_names(dir).unwrap(),
                names.collect::<Vec<_>>(),
                "{}: {dir:?} {side:?} @{id}",
                self.when
            );
        }
        for (path, facts) in want {
            let found = state.metadata(path).unwrap();
            let data = if found.kind == FileType::File {
                state.part(path, 0, usize::MAX, None).unwrap().data
            } else {
                found.target.unwrap_or_default().into_os_string().into_encoded_bytes()
            };
            assert!(
                (found.mode, &data) == (facts.mode & 0o7777, &facts.data),
                "{}: {path:?} {side:?} @{id}",
                self.when
            );
        }
    }

    fn transact(mut self) -> Walk {
        let (before, newest, mut txn) = (self.site.tree(), self.newest(), self.site.history.begin("work").unwrap());
        work(&mut txn, &mut self.rng);
        let (after, is_held, commits) = (self.site.tree(), self.rng.u8(..4) == 0, self.rng.u8(..3) > 0);
        match (is_held, commits) {
            (true, _) => txn.prepare("held").map(|()| drop(txn)).unwrap(),
            (false, true) => txn.commit().unwrap(),
            (false, false) => drop(txn),
        }
        if self.rng.bool() {
            self.site = self.site.reopen();
        }
        match (is_held, commits) {
            (true, true) => self.site.store.commit_prepared("held").unwrap(),
            (true, false) => _ = self.site.store.rollback_prepared("held", false).unwrap(),
            (false, _) => {}
        }
        if !commits && self.rng.bool() {
            // A writer takes some keys before the revert has got to them.
            let mut other = self.site.store.begin();
            (0..4).for_each(|_| {
                _ = other
                    .savepoint("s")
                    .and_then(|()| other.apply(&[random_op(&mut self.rng)]))
                    .or_else(|_| other.rollback_to("s"))
            });
        }
        self.site.assert_holds(if commits { &after } else { &before }, &self.when);
        let Some(id) = self.newest().filter(|&id| Some(id) != newest) else {
            assert!(before == after, "{}: no entry", self.when);
            return self;
        };
        self.assert_state(id, Side::Before, &before);
        self.assert_state(id, Side::After, &after);
        if !commits {
            self.site.redo();
            self.site.assert_holds(&after, &self.when);
        }
        self.past.push((self.newest().unwrap(), before));
        self.future.clear();
        self
    }

    fn undo(&mut self, count: usize) {
        let (present, undone) = (self.site.tree(), self.past.split_off(self.past.len() - count));
        let (newest, target) = (self.newest(), if count == 1 { Target::Newest } else { Target::Since(undone[0].0) });
        self.site.history.undo(&request(target, &[])).unwrap_or_else(|error| panic!("{}: {error}", self.when));
        self.site.assert_holds(&undone[0].1, &self.when);
        if self.newest() == newest {
            // The entries came to nothing together, so there is nothing to redo, and they are still in effect.
            return self.start_afresh();
        }
        self.future.push((present, undone));
    }

    fn redo(&mut self) {
        let (tree, redone) = self.future.pop().unwrap();
        self.site.history.redo(&exact()).unwrap_or_else(|error| panic!("{}: {error}", self.when));
        self.site.assert_holds(&tree, &self.when);
        self.past.extend(redone);
    }

    fn start_afresh(&mut self) {
        self.site.history.forget_all().unwrap();
        (self.past, self.future) = Default::default();
    }

    /// A small file with one name, that the user may write to and replace.
    fn plain_file(&mut self, is_wanted: impl Fn(&Path) -> bool) -> Option<PathBuf> {
        let is_writable = |path: &Path| self.site.path(path).metadata().unwrap().mode() & 0o4200 == 0o200;
        let is_plain = |path: &PathBuf| {
            let meta = self.site.path(path).symlink_metadata().unwrap();
            meta.is_file()
                && meta.nlink() == 1
                && meta.len() < 4 << 20
                && is_writable(path)
                && is_writable(path.parent().unwrap())
        };
        let files: Vec<PathBuf> =
            self.site.tree().into_keys().filter(|path| is_plain(path) && is_wanted(path)).collect();
        self.rng.choice(files)
    }

    /// As an editor does. That is no conflict.
    fn save_again(&mut self) {
        // `cp` would move the holes of a sparse file.
        let tree = self.site.tree();
        let Some(path) =
            self.plain_file(|path| tree[path].hole == tree[path].data.len() as u64).map(|path| self.site.path(path))
        else {
            return;
        };
        let copy = self.site.path("copy");
        assert!(std::process::Command::new("cp").arg("-a").args([&path, &copy]).status().unwrap().success());
        fs::rename(copy, path).unwrap();
    }

    fn edit_and_force(&mut self) {
        let (before, present) = (self.past.last().unwrap().1.clone(), self.site.tree());
        let is_new = |path: &Path| before.values().all(|old| old.data != present[path].data);
        let Some(path) = self.plain_file(is_new) else { return };
        fs::write(self.site.path(&path), "an edit from outside").unwrap();
        let edited = self.site.tree();
        assert_eq!(self.site.conflicts(&exact()), [(path.display().to_string(), Problem::Changed)], "{}", self.when);
        let left = self.site.history.undo(&forced()).unwrap().conflicts;
        if left.iter().all(|conflict| conflict.problem != Problem::NotRestorable) {
            self.site.assert_holds(&before, &self.when);
        }
        match self.site.history.redo(&exact()) {
            Ok(_) | Err(Error::NothingToDo(_)) => self.site.assert_holds(&edited, &self.when),
            Err(error) => panic!("{}: {error}", self.when),
        }
        self.start_afresh();
    }
}

/// `UNDO_SEEDS` asks for more, and `UNDO_FIRST_SEED` for others.
fn walk(first: u64) {
    let setting = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let first = setting("UNDO_FIRST_SEED", first);
    for seed in first..first + setting("UNDO_SEEDS", 12) {
        let (site, rng) = (Site::new(&["a/a/a", "a/b", "b/c/", "c"]), Rng::with_seed(seed));
        let mut walk = Walk { site, rng, past: Vec::new(), future: Vec::new(), when: String::new() };
        for step in 0..30 {
            let action = walk.rng.u8(..20);
            walk.when = format!("seed {seed}, step {step}, action {action}");
            match (action, walk.past.len()) {
                (0..5, 1..) => walk.undo(1),
                (5, count @ 2..) => {
                    let count = walk.rng.usize(2..=count);
                    walk.undo(count);
                }
                (6..11, _) if !walk.future.is_empty() => walk.redo(),
                (11, _) => walk.save_again(),
                (12, 1..) if step > 20 => walk.edit_and_force(),
                (13, count @ 1..) => {
                    let (id, tree) = &walk.past[walk.rng.usize(..count)];
                    walk.assert_state(*id, Side::Before, tree);
                }
                _ => walk = walk.transact(),
            }
        }
        walk.start_afresh();
        // Without root, the directory could not be deleted as it is.
        std::process::Command::new("chmod").args(["-R", "u+w"]).arg(walk.site.dir.path()).status().unwrap();
    }
}

#[test]
fn random_histories_are_walked_back_and_forth() {
    walk(0);
}

#[test]
fn they_are_without_root_too() {
    undo_testing::as_ordinary_user(|| walk(100_000));
}
