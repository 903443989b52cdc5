//! Random operations on a small tree, so that transactions keep meeting one another's work.

use std::path::PathBuf;

use fastrand::Rng;
use undo_fs::{FileType, Op, RenameFlag, Timestamp};

use crate::model::Editor;
use crate::object::{BLOCK, Object, Snapshot, join};

const KINDS: usize = 20;
const MAX_DEPTH: usize = 4;

pub(crate) fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// The kinds of operation that a seed uses. Leaving some out lets the others go deeper.
#[derive(Debug)]
pub(crate) struct Mix(Vec<usize>);

impl Mix {
    pub(crate) fn new(rng: &mut Rng) -> Mix {
        let share = one_of(rng, &[0.3, 0.6, 1.0]);
        Mix([0, 1].into_iter().chain((2..KINDS).filter(|_| rng.f32() < share)).collect())
    }

    /// Only what makes something.
    pub(crate) fn building() -> Mix {
        Mix(vec![0, 0, 0, 1, 1, 2, 3, 4])
    }

    /// Mostly what can commit with one flush.
    pub(crate) fn redoable() -> Mix {
        Mix(vec![0, 0, 7, 7, 7, 7, 7, 16, 16, 8])
    }

    /// Only what destroys nothing: it makes, moves and links, and changes attributes.
    pub(crate) fn harmless() -> Mix {
        Mix(vec![0, 1, 3, 8, 10, 14, 15, 15])
    }

    /// One operation that `tree` may allow.
    pub(crate) fn guess(&self, rng: &mut Rng, tree: Snapshot, uid: u32) -> Op {
        let kind = one_of(rng, &self.0);
        Dice { tree, uid, rng }.op(kind)
    }

    /// Up to `len` operations, applied to `editor`. If `may_fail`, the last may be one that must fail: then it
    /// returns false.
    pub(crate) fn batch(&self, rng: &mut Rng, editor: &mut Editor, len: usize, may_fail: bool) -> (Vec<Op>, bool) {
        let mut ops = Vec::new();
        for _ in 0..len {
            let mut dice = Dice { tree: editor.view.snapshot(), uid: editor.uid, rng };
            for _ in 0..8 {
                let kind = one_of(dice.rng, &self.0);
                let op = dice.op(kind);
                let is_valid = editor.apply(&op).is_some();
                if is_valid || may_fail && !dice.passes_a_symlink(&op) {
                    ops.push(op);
                    if is_valid {
                        break;
                    }
                    return (ops, false);
                }
            }
        }
        (ops, true)
    }
}

struct Dice<'a> {
    rng: &'a mut Rng,
    tree: Snapshot,
    uid: u32,
}

impl Dice<'_> {
    fn op(&mut self, kind: usize) -> Op {
        let is_file = |it: &Object| it.kind == FileType::File;
        let (old, file, name) = (self.existing(|_| true), self.existing(is_file), self.name());
        let old = if (9..=11).contains(&kind) && self.rng.u8(..12) == 0 { ".".into() } else { old };
        match kind {
            // No store can be opened in a root that its user may not read.
            8 if self.rng.u8(..12) == 0 => Op::Chmod { path: ".".into(), mode: self.mode(true) | 0o500 },
            0 => Op::Create { path: name, data: self.data(), mode: self.rng.bool().then(|| self.mode(false)) },
            1 if self.rng.u8(..5) == 0 => Op::Mkdir { path: name.join("a"), mode: None, parents: true },
            1 => Op::Mkdir { path: name, mode: self.rng.bool().then(|| self.mode(true)), parents: false },
            2 => Op::Symlink { path: name, target: one_of(self.rng, &["x", "y/z"]).into() },
            3 => Op::Link { from: old, to: name },
            4 | 5 => Op::Write { path: file, data: self.data(), offset: (self.rng.u8(..4) > 0).then(|| self.offset()) },
            6 => Op::Truncate { path: file, length: self.offset() },
            7 => Op::Put { path: if self.rng.bool() { file } else { name }, data: self.data(), mode: None },
            8 => {
                let is_dir = old.to_str().and_then(|path| self.tree.0.get(path)).is_some_and(|it| it.is_dir());
                Op::Chmod { path: old, mode: self.mode(is_dir) }
            }
            9 => {
                let uid = (self.uid == 0 && self.rng.bool()).then(|| self.rng.u32(..3));
                Op::Chown { path: old, uid, gid: Some(self.rng.u32(..3)) }
            }
            10 => Op::SetMtime { path: old, mtime: Timestamp { sec: self.rng.i64(0..1000), nsec: self.rng.u32(..99) } },
            11 if self.rng.u8(..3) == 0 => Op::RemoveXattr { path: old, name: self.xattr() },
            11 => Op::SetXattr { path: old, name: self.xattr(), data: vec![self.rng.u8(..); self.rng.usize(..4)] },
            12 => Op::Rename { from: old, to: name, flag: RenameFlag::Replace },
            13 => Op::Rename { from: old, to: self.existing(|_| true), flag: RenameFlag::Replace },
            14 => Op::Rename { from: old, to: self.existing(|_| true), flag: RenameFlag::Exchange },
            15 => Op::Rename { from: self.existing(Object::is_dir), to: name, flag: RenameFlag::NoReplace },
            16 => Op::Unlink { path: old },
            17 => Op::Rmdir { path: self.existing(Object::is_dir) },
            18 => Op::RemoveTree { path: old },
            _ if self.rng.bool() => Op::Lock { path: name },
            _ => {
                let data = file.to_str().and_then(|path| self.tree.0.get(path)).map(|it| it.content.bytes());
                Op::Expect { path: file, data }
            }
        }
    }

    /// The model does not follow symlinks, so it cannot say how such an operation ends.
    fn passes_a_symlink(&self, op: &Op) -> bool {
        let Op::Mkdir { path, .. } = op else { return false };
        path.parent().and_then(|dir| self.tree.0.get(dir.to_str()?)).is_some_and(|it| it.kind == FileType::Symlink)
    }

    /// Never the root.
    fn existing(&mut self, is_fit: impl Fn(&Object) -> bool) -> PathBuf {
        let paths: Vec<&String> =
            self.tree.0.iter().filter(|(path, it)| *path != "." && is_fit(it)).map(|it| it.0).collect();
        self.rng.choice(paths).map_or("a".into(), Into::into)
    }

    /// A name in some directory, free or not.
    fn name(&mut self) -> PathBuf {
        let dirs = self.tree.0.iter().filter(|(path, it)| it.is_dir() && path.len() < 2 * MAX_DEPTH - 1);
        let dir = self.rng.choice(dirs.map(|(path, _)| &path[..]).collect::<Vec<_>>()).unwrap_or(".");
        join(dir, one_of(self.rng, &["a", "b", "c", "d"])).into()
    }

    fn data(&mut self) -> Vec<u8> {
        let most = one_of(self.rng, &[9, 9, 99, 700, 700, 2 * BLOCK as usize]);
        vec![if self.rng.u8(..9) == 0 { 0 } else { self.rng.u8(1..) }; self.rng.usize(1..=most)]
    }

    fn offset(&mut self) -> u64 {
        one_of(self.rng, &[0, 0, 0, 1, 2, 3]) * BLOCK + one_of(self.rng, &[0, 0, 3, 50, 600, BLOCK - 5])
    }

    fn mode(&mut self, is_dir: bool) -> u32 {
        let dirs = [0o755, 0o700, 0o777, 0o1777, 0o750, 0o555, 0o300, 0];
        one_of(self.rng, &if is_dir { dirs } else { [0o644, 0o600, 0o666, 0o4755, 0o6755, 0o400, 0o200, 0] })
    }

    fn xattr(&mut self) -> Vec<u8> {
        one_of(self.rng, &["user.a", "user.b"]).into()
    }
}
