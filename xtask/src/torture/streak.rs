//! A client whose work waits for few flushes: long runs of single changes, and small batches that commit at once.
//!
//! Another program makes files among those changes, each of which must end in the tree or among the rescued files.

use std::fs::{File, Permissions, set_permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fastrand::Rng;
use undo_rpc::{Client, Op};

use super::writer::{Entry, Tree, compare, on_disk, through};
use crate::shell::cmd;

pub(super) const DIR: &str = "streak";
const BATCHES: &str = "batches";
const SUBDIRS: [&str; 3] = ["a", "b", "c"];
const FILES: usize = 8;
const OUTSIDERS: &str = "outsider-";
/// Its arguments are the old version, the new one, the new mode, and its exit status.
const UPGRADE: &str = r#"umask 022; cd streak
    for d in a b c; do sed -i "s/$1/$2/" $d/put*; for f in $d/write*; do echo $2 > $f; done; chmod $3 $d/mode*
    rm $d/v$1; echo $2 > $d/v$2; done; exit $4"#;

pub(super) struct Streak {
    rng: Rng,
    pub(super) version: u64,
    is_in_doubt: bool,
    /// What the small batches have committed, and what the one under way leads to.
    batches: (Tree, Option<Tree>),
    pub(super) batch_commits: u64,
    /// The other program's durable files that have yet to be looked for, and how many it has begun.
    outsiders: (Vec<String>, u64),
}

fn mode(version: u64) -> u32 {
    0o600 | (version % 0o100) as u32
}

fn file(mode: u32, version: u64) -> Entry {
    Entry::File { mode, data: format!("{version}\n").into() }
}

fn tree(version: u64) -> Tree {
    let mut tree = Tree::new();
    for dir in SUBDIRS.map(|dir| Path::new(DIR).join(dir)) {
        for number in 0..FILES {
            tree.extend(["put", "write"].map(|kind| (dir.join(format!("{kind}{number}")), file(0o644, version))));
            tree.insert(dir.join(format!("mode{number}")), file(mode(version), 0));
        }
        tree.extend([(dir.join(format!("v{version}")), file(0o644, version)), (dir, Entry::Dir)]);
    }
    tree
}

fn own(mut tree: Tree) -> Tree {
    tree.retain(|path, _| !path.to_string_lossy().contains(OUTSIDERS));
    tree
}

impl Streak {
    pub(super) fn new(root: &Path, rng: Rng) -> Result<Streak> {
        std::fs::create_dir(root.join(BATCHES))?;
        for (path, entry) in tree(0).into_iter().map(|(path, entry)| (root.join(path), entry)) {
            match entry {
                Entry::File { mode, data } => {
                    std::fs::write(&path, data).and_then(|()| set_permissions(&path, Permissions::from_mode(mode)))
                }
                _ => std::fs::create_dir_all(path),
            }?;
        }
        let (is_in_doubt, batches, outsiders) = Default::default();
        Ok(Streak { rng, version: 0, is_in_doubt, batches, batch_commits: 0, outsiders })
    }

    pub(super) fn step(&mut self, program: &Path, root: &Path, client: &mut Client) -> Result<()> {
        let commits = self.rng.bool();
        match self.rng.u8(..3) {
            0 => return (0..20).try_for_each(|_| self.batch(client)),
            1 => self.call_by_call(root, client, commits)?,
            _ => {
                self.is_in_doubt = commits;
                let status = if commits { 0 } else { 7 };
                let args = [self.version, self.version + 1].map(|version| version.to_string());
                let output = cmd!(program, "run", "--root", root, "--no-history", "--", "sh", "-ec", UPGRADE, "sh")
                    .args(args)
                    .args([format!("{:o}", mode(self.version + 1)), status.to_string()])
                    .current_dir(root)
                    .output()?;
                super::runner::expect_status(&output, status)?;
            }
        }
        self.version += u64::from(std::mem::take(&mut self.is_in_doubt));
        Ok(())
    }

    fn call_by_call(&mut self, root: &Path, client: &mut Client, commits: bool) -> Result<()> {
        client.begin_with(None, Some(std::time::Duration::from_secs(600)))?;
        for (path, entry) in tree(self.version + 1) {
            let Entry::File { mode, data } = entry else { continue };
            let op = match path.file_name().unwrap_or_default().as_encoded_bytes()[0] {
                b'w' => Op::Write { path, data, offset: Some(0) },
                b'm' => Op::Chmod { path, mode },
                b'p' => Op::Put { path, data, mode: None },
                _ => {
                    client.apply(vec![Op::Unlink { path: path.with_file_name(format!("v{}", self.version)) }])?;
                    Op::Create { path, data, mode: None }
                }
            };
            client.apply(vec![op])?;
            if self.rng.u8(..40) == 0 {
                let dir = SUBDIRS[self.rng.usize(..SUBDIRS.len())];
                self.meddle(&root.join(DIR).join(dir))?;
            }
        }
        self.is_in_doubt = commits;
        Ok(if commits { client.commit() } else { client.rollback(false).map(drop) }?)
    }

    fn meddle(&mut self, dir: &Path) -> Result<()> {
        self.outsiders.1 += 1;
        let name = format!("{OUTSIDERS}{}", self.outsiders.1);
        let mut file = File::create(dir.join(&name))?;
        file.write_all(name.as_bytes()).and_then(|()| file.sync_all()).and_then(|()| File::open(dir)?.sync_all())?;
        self.outsiders.0.push(name);
        Ok(())
    }

    fn batch(&mut self, client: &mut Client) -> Result<()> {
        let (mut next, first, mut ops) = (self.batches.0.clone(), self.rng.usize(..200), Vec::new());
        for path in (first..first + self.rng.usize(1..4)).map(|number| Path::new(BATCHES).join(number.to_string())) {
            if self.rng.u8(..4) == 0 && next.remove(&path).is_some() {
                ops.push(Op::Unlink { path });
            } else {
                next.insert(path.clone(), file(0o640, self.batch_commits));
                ops.push(Op::Put { path, data: format!("{}\n", self.batch_commits).into(), mode: Some(0o640) });
            }
        }
        self.batches.1 = Some(next.clone());
        client.apply(ops)?;
        (self.batches, self.batch_commits) = ((next, None), self.batch_commits + 1);
        Ok(())
    }

    pub(super) fn check(&mut self, client: &mut Client) -> Result<()> {
        let found = own(through(client, DIR.as_ref(), "")?);
        self.version += u64::from(std::mem::take(&mut self.is_in_doubt) && found == tree(self.version + 1));
        compare(&tree(self.version), &found)?;
        let found = through(client, BATCHES.as_ref(), "")?;
        if let Some(next) = self.batches.1.take().filter(|next| *next == found) {
            self.batches.0 = next;
        }
        compare(&self.batches.0, &found)
    }

    /// Checks a drained store, and then deletes the other program's files, and what was rescued of this client's.
    pub(super) fn check_directory(&mut self, root: &Path, rescued: &[PathBuf]) -> Result<()> {
        let found = on_disk(root, DIR.as_ref(), "")?;
        compare(&tree(self.version), &own(found.clone()))?;
        compare(&self.batches.0, &on_disk(root, BATCHES.as_ref(), "")?)?;
        let rescued = rescued.iter().filter(|path| path.to_string_lossy().contains(DIR));
        let others = found.keys().filter(|path| path.to_string_lossy().contains(OUTSIDERS));
        for path in rescued.chain(others).map(|path| root.join(path)) {
            let bytes = std::fs::read(&path)?;
            self.outsiders.0.retain(|name| name.as_bytes() != bytes);
            std::fs::remove_file(path)?;
        }
        ensure!(self.outsiders.0.is_empty(), "another program's {:?} are lost", self.outsiders.0);
        Ok(())
    }
}
