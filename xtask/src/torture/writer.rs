//! A client that changes files of its own, in directories that it shares, and knows what they must hold.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use undo_rpc::reply::FileType;
use undo_rpc::{Client, Op, RenameFlag};

pub(super) const SHARED_DIRS: [&str; 2] = ["left", "right"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    File { mode: u32, data: Vec<u8> },
    Dir,
    Symlink(PathBuf),
}

pub(super) type Tree = BTreeMap<PathBuf, Entry>;

/// What lies beneath `dir`, through the daemon, under the names there that start with `prefix`.
pub(super) fn through(client: &mut Client, dir: &Path, prefix: &str) -> Result<Tree> {
    let mut tree = Tree::new();
    for name in client.list(dir, None, None)?.names.into_iter().filter(|name| name.0.starts_with(prefix.as_bytes())) {
        let path = dir.join(PathBuf::from(name));
        let stat = client.stat(&path, None)?;
        let entry = match stat.kind {
            FileType::File => Entry::File { mode: stat.mode.0, data: client.read(&path, 0, None)?.data.0 },
            FileType::Dir => through(client, &path, "").map(|below| tree.extend(below)).map(|()| Entry::Dir)?,
            _ => Entry::Symlink(stat.target.unwrap_or_default().into()),
        };
        tree.insert(path, entry);
    }
    Ok(tree)
}

/// The same, as a plain program sees it.
pub(super) fn on_disk(root: &Path, dir: &Path, prefix: &str) -> Result<Tree> {
    let mut tree = Tree::new();
    for found in std::fs::read_dir(root.join(dir))? {
        let found = found?;
        if found.file_name().to_string_lossy().starts_with(prefix) {
            let (path, meta) = (dir.join(found.file_name()), found.metadata()?);
            let entry = match meta.file_type() {
                kind if kind.is_file() => {
                    Entry::File { mode: meta.mode() & 0o7777, data: std::fs::read(found.path())? }
                }
                kind if kind.is_dir() => {
                    on_disk(root, &path, "").map(|below| tree.extend(below)).map(|()| Entry::Dir)?
                }
                _ => Entry::Symlink(found.path().read_link()?),
            };
            tree.insert(path, entry);
        }
    }
    Ok(tree)
}

pub(super) fn compare(want: &Tree, got: &Tree) -> Result<()> {
    match want.keys().chain(got.keys()).find(|&path| want.get(path) != got.get(path)) {
        Some(path) => bail!(
            "{path:?} should be {:.80}, and is {:.80}",
            format!("{:?}", want.get(path)),
            format!("{:?}", got.get(path))
        ),
        None => Ok(()),
    }
}

pub(super) struct Writer {
    name: String,
    rng: Rng,
    works_in_bulk: bool,
    committed: Tree,
    /// What a commit that was under way leads to.
    in_doubt: Option<Tree>,
    /// What the prepared transaction leads to, and whether it must have outlived the crash.
    prepared: Option<(Tree, bool)>,
    pub(super) commits: u64,
    /// The number of its latest transaction.
    xid: u64,
    /// The transactions that it has prepared, and then asked to roll back.
    pub(super) rolled_back_when_held: Vec<u64>,
}

impl Writer {
    pub(super) fn new(number: usize, rng: Rng) -> Writer {
        let (name, works_in_bulk) = (format!("w{number}-"), number == 0);
        let (committed, in_doubt, prepared, commits, xid, rolled_back_when_held) = Default::default();
        Writer { name, rng, works_in_bulk, committed, in_doubt, prepared, commits, xid, rolled_back_when_held }
    }

    /// An operation that is sure to work, with its effect on `tree`.
    fn draw(&mut self, tree: &mut Tree) -> Option<Op> {
        let rng = &mut self.rng;
        let mut path = || {
            let top = Path::new(SHARED_DIRS[rng.usize(..2)]).join(format!("{}{}", self.name, rng.u8(..4)));
            if tree.get(&top) == Some(&Entry::Dir) && rng.u8(..4) > 0 { top.join(rng.u8(..4).to_string()) } else { top }
        };
        let (to, path) = (path(), path());
        let data = vec![rng.u8(b'a'..=b'z'); [1, 100, 4096, 20_000][rng.usize(..4)]];
        let can_move = !to.starts_with(&path) && !path.starts_with(&to) && tree.get(&to) != Some(&Entry::Dir);
        Some(match (rng.u8(..8), tree.get_mut(&path)) {
            (0..2, None) if path.iter().count() == 2 => {
                tree.insert(path.clone(), Entry::Dir);
                Op::Mkdir { path, mode: None, parents: false }
            }
            (2, None) => {
                tree.insert(path.clone(), Entry::Symlink(to.clone()));
                Op::Symlink { path, target: to }
            }
            (_, None) | (0, Some(Entry::File { .. })) => {
                tree.insert(path.clone(), Entry::File { mode: 0o640, data: data.clone() });
                Op::Put { path, data, mode: Some(0o640) }
            }
            (1 | 2, Some(Entry::File { data: old, .. })) => {
                let offset = rng.usize(..10_000);
                old.resize(old.len().max(offset + data.len()), 0);
                old[offset..][..data.len()].copy_from_slice(&data);
                Op::Write { path, data, offset: Some(offset as u64) }
            }
            (3, Some(Entry::File { data, .. })) => {
                data.resize(rng.usize(..20_000), 0);
                Op::Truncate { path, length: data.len() as u64 }
            }
            (4, Some(Entry::File { mode, .. })) => {
                *mode = 0o600 | rng.u32(..0o100);
                Op::Chmod { path, mode: *mode }
            }
            (5 | 6, Some(entry)) if can_move => {
                if *entry == Entry::Dir && (tree.contains_key(&to) || to.iter().count() > 2) {
                    return None;
                }
                let moved: Vec<_> = tree.extract_if(.., |old, _| old.starts_with(&path)).collect();
                tree.extend(
                    moved
                        .into_iter()
                        .map(|(old, entry)| (to.iter().chain(old.iter().skip(path.iter().count())).collect(), entry)),
                );
                Op::Rename { from: path, to, flag: RenameFlag::Replace }
            }
            (7, Some(_)) => {
                tree.retain(|old, _| !old.starts_with(&path));
                Op::RemoveTree { path }
            }
            _ => return None,
        })
    }

    fn batch(&mut self, client: &mut Client, tree: &mut Tree) -> Result<()> {
        let size = [1, 4, 12, 60][self.rng.usize(..4)];
        let mut ops: Vec<_> = (0..size).filter_map(|_| self.draw(tree)).collect();
        if self.works_in_bulk && self.rng.u8(..8) == 0 {
            ops.extend(self.replace_many(tree));
        }
        Ok(client.apply(ops)?)
    }

    /// Enough to take the stash past the size at which it gets bins.
    fn replace_many(&mut self, tree: &mut Tree) -> Vec<Op> {
        let (dir, data) = (Path::new(SHARED_DIRS[0]).join(format!("{}bulk", self.name)), vec![self.rng.u8(..); 10]);
        tree.insert(dir.clone(), Entry::Dir);
        let mut ops = vec![Op::Mkdir { path: dir.clone(), mode: None, parents: true }];
        for path in (0..300).map(|number| dir.join(number.to_string())) {
            tree.insert(path.clone(), Entry::File { mode: 0o640, data: data.clone() });
            ops.push(Op::Put { path, data: data.clone(), mode: Some(0o640) });
        }
        ops
    }

    pub(super) fn transact(&mut self, client: &mut Client) -> Result<()> {
        let mut tree = self.committed.clone();
        self.xid = client.begin_with(self.rng.bool().then_some(0), Some(std::time::Duration::from_secs(600)))?;
        self.batch(client, &mut tree)?;
        match self.rng.u8(..10) {
            0..3 => {
                client.savepoint("s")?;
                self.batch(client, &mut tree.clone())?;
                client.rollback_to("s")?;
                self.batch(client, &mut tree)?;
            }
            3 => client.checkpoint()?,
            _ => {}
        }
        match self.rng.u8(..4) {
            0 => Ok(client.rollback(false).map(drop)?),
            1 => {
                self.prepared = Some((tree.clone(), false));
                client.prepare(&self.name)?;
                self.prepared = Some((tree, true));
                // Time for a crash to find it undecided.
                std::thread::sleep(std::time::Duration::from_millis(2));
                self.decide(client)
            }
            _ => self.commit(tree, || client.commit()),
        }
    }

    fn commit(&mut self, tree: Tree, commit: impl FnOnce() -> undo_rpc::Result<()>) -> Result<()> {
        self.in_doubt = Some(tree.clone());
        commit()?;
        (self.committed, self.in_doubt, self.commits) = (tree, None, self.commits + 1);
        Ok(())
    }

    fn decide(&mut self, client: &mut Client) -> Result<()> {
        let (Some((tree, must_exist)), gid) = (&mut self.prepared, self.name.clone()) else {
            bail!("{} was decided, and is back", self.name)
        };
        *must_exist = false;
        let tree = tree.clone();
        if self.rng.bool() {
            self.commit(tree, || client.commit_prepared(&gid))?
        } else {
            self.rolled_back_when_held.push(self.xid);
            client.rollback_prepared(&gid, false).map(drop)?
        }
        self.prepared = None;
        Ok(())
    }

    fn gather(&self, mut look: impl FnMut(&Path) -> Result<Tree>) -> Result<Tree> {
        Ok(look(SHARED_DIRS[0].as_ref())?.into_iter().chain(look(SHARED_DIRS[1].as_ref())?).collect())
    }

    /// After a crash: checks the tree, and settles what was in doubt.
    pub(super) fn check(&mut self, client: &mut Client) -> Result<()> {
        let found = self.gather(|dir| through(client, dir, &self.name))?;
        match self.in_doubt.take().map(|tree| compare(&tree, &found).map(|()| tree)) {
            Some(Ok(tree)) => self.committed = tree,
            Some(Err(error)) => compare(&self.committed, &found)
                .with_context(|| format!("if its last commit stands, {error}; if not"))?,
            None => compare(&self.committed, &found).context("through the store")?,
        }
        if client.status()?.prepared.iter().any(|txn| txn.gid.as_ref() == Some(&self.name)) {
            self.decide(client)?;
            compare(&self.committed, &self.gather(|dir| through(client, dir, &self.name))?)?;
        }
        ensure!(
            self.prepared.take().is_none_or(|(_, must_exist)| !must_exist),
            "the prepared transaction {} is lost",
            self.name
        );
        Ok(())
    }

    pub(super) fn check_directory(&self, root: &Path) -> Result<()> {
        compare(&self.committed, &self.gather(|dir| on_disk(root, dir, &self.name))?).context("in the directory")
    }
}
