//! A tree as a value, to compare with another.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

/// One object. Directories have no mtime here, since undo does not promise theirs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub(crate) mode: u32,
    pub(crate) owner: (u32, u32),
    pub(crate) links: u64,
    /// A hash of a file's bytes, or of a symlink's target.
    pub(crate) content: u64,
    pub(crate) xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(crate) ino: u64,
    pub(crate) mtime: (i64, i64),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tree(pub(crate) BTreeMap<PathBuf, Node>);

impl Tree {
    /// All of `root` but the store.
    pub(crate) fn read(root: &Path) -> io::Result<Tree> {
        let mut tree = Tree::default();
        tree.add(root, Path::new("."))?;
        if let Some(top) = tree.0.get_mut(Path::new(".")) {
            top.links = 0;
            top.xattrs.remove(&b"user.undo.store"[..]);
        }
        Ok(tree)
    }

    fn add(&mut self, root: &Path, name: &Path) -> io::Result<()> {
        let path = root.join(name);
        let meta = fs::symlink_metadata(&path)?;
        let needed = if meta.is_dir() { 0o500 } else { 0o400 };
        let is_shut = meta.mode() & needed != needed;
        if is_shut {
            fs::set_permissions(&path, fs::Permissions::from_mode(meta.mode() | needed))?;
        }
        let mut hasher = DefaultHasher::new();
        if meta.is_file() {
            fs::read(&path)?.hash(&mut hasher);
        } else if meta.is_symlink() {
            fs::read_link(&path)?.as_os_str().hash(&mut hasher);
        } else if meta.is_dir() {
            for entry in fs::read_dir(&path)? {
                let name = name.join(entry?.file_name());
                if name != Path::new("./.undo") {
                    self.add(root, &name)?;
                }
            }
        }
        let node = Node {
            mode: meta.mode(),
            owner: (meta.uid(), meta.gid()),
            links: meta.nlink(),
            content: hasher.finish(),
            xattrs: xattrs(&path)?,
            ino: meta.ino(),
            mtime: if meta.is_dir() { (0, 0) } else { (meta.mtime(), meta.mtime_nsec()) },
        };
        self.0.insert(name.into(), node);
        if is_shut { fs::set_permissions(&path, meta.permissions()) } else { Ok(()) }
    }

    /// Without what differs between two runs of the same command: inode numbers, and mtimes after 2020.
    pub(crate) fn reproducible(mut self) -> Tree {
        for node in self.0.values_mut() {
            (node.ino, node.mtime) = (0, node.mtime.min((1_600_000_000, 0)));
        }
        self
    }

    /// The first few differences, one a line. It is empty if there are none.
    pub(crate) fn differences(&self, other: &Tree) -> String {
        let paths = self.0.keys().chain(other.0.keys().filter(|path| !self.0.contains_key(*path)));
        let pairs = paths.map(|path| (path, self.0.get(path), other.0.get(path))).filter(|(_, a, b)| a != b);
        pairs.take(10).map(|(path, a, b)| format!("{path:?}: {a:?} against {b:?}\n")).collect()
    }
}

fn xattrs(path: &Path) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let len = rustix::fs::llistxattr(path, &mut names[..])?;
    let read = |name: &[u8]| {
        let len = rustix::fs::lgetxattr(path, name, &mut value[..])?;
        Ok((name.to_vec(), value[..len].to_vec()))
    };
    names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}
