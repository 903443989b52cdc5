//! A store in a temporary directory, and two ways to look at its tree.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use undo_fs::{FileType, Options, Reader, Store, Transaction, Xattrs};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Facts {
    pub(crate) kind: FileType,
    pub(crate) mode: u32,
    pub(crate) owner: (u32, u32),
    pub(crate) ino: u64,
    /// Zero for a directory.
    pub(crate) mtime: (i64, u32),
    pub(crate) xattrs: Xattrs,
    pub(crate) data: Vec<u8>,
}

pub(crate) type Tree = BTreeMap<PathBuf, Facts>;

pub(crate) fn xattrs(path: &Path) -> Xattrs {
    let mut list = [0; 4096];
    let len = rustix::fs::llistxattr(path, &mut list).unwrap();
    let value = |name: &[u8]| {
        let mut value = [0; 4096];
        let len = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.to_vec(), value[..len].to_vec())
    };
    list[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(value).collect()
}

/// As a plain program sees it.
pub(crate) fn on_disk(root: &Path) -> Tree {
    let (mut tree, mut dirs) = (Tree::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop() {
        for entry in
            fs::read_dir(root.join(&dir)).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != ".undo")
        {
            let (path, full, meta) = (dir.join(entry.file_name()), entry.path(), entry.metadata().unwrap());
            let (kind, data) = match meta.file_type() {
                kind if kind.is_dir() => (FileType::Dir, Vec::new()),
                kind if kind.is_file() => (FileType::File, fs::read(&full).unwrap()),
                _ => (FileType::Symlink, full.read_link().unwrap().into_os_string().into_encoded_bytes()),
            };
            dirs.extend(meta.is_dir().then(|| path.clone()));
            let mtime = if meta.is_dir() { (0, 0) } else { (meta.mtime(), meta.mtime_nsec() as u32) };
            let (mode, owner) = (meta.mode() & 0o7777, (meta.uid(), meta.gid()));
            tree.insert(path, Facts { kind, mode, owner, ino: meta.ino(), mtime, xattrs: xattrs(&full), data });
        }
    }
    tree
}

/// As the store shows it.
pub(crate) fn through(reader: Reader) -> Tree {
    let (mut tree, mut dirs) = (Tree::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop() {
        for path in reader.list(Path::new(".").join(&dir)).unwrap().iter().map(|name| dir.join(name)) {
            let meta = reader.stat(&path).unwrap();
            let (mut mtime, mut data) = ((meta.mtime.sec, meta.mtime.nsec), Vec::new());
            match meta.kind {
                FileType::Dir => {
                    dirs.push(path.clone());
                    mtime = (0, 0);
                }
                FileType::File => data = reader.read(&path).unwrap(),
                _ => data = meta.target.unwrap().into_os_string().into_encoded_bytes(),
            }
            let owner = (meta.uid, meta.gid);
            tree.insert(
                path,
                Facts { kind: meta.kind, mode: meta.mode, owner, ino: meta.ino, mtime, xattrs: meta.xattrs, data },
            );
        }
    }
    tree
}

#[track_caller]
pub(crate) fn assert_same(want: &Tree, got: &Tree, when: &str) {
    if let Some(path) = want.keys().chain(got.keys()).find(|&path| want.get(path) != got.get(path)) {
        panic!(
            "{when}: {path:?} should be {:.600}, and is {:.600}",
            format!("{:?}", want.get(path)),
            format!("{:?}", got.get(path))
        );
    }
}

/// No worker runs and every rollback is deferred, so a test decides when anything is reverted.
pub(crate) fn options() -> Options {
    Options::default()
        .workers(0)
        .drain_on_close(false)
        .instant_abort_threshold(0)
        .lock_timeout(std::time::Duration::ZERO)
}

pub(crate) struct Fixture {
    pub(crate) store: Store,
    pub(crate) dir: TempDir,
}

impl Fixture {
    /// A name that ends in a slash is a directory. A file holds its own path.
    pub(crate) fn new(paths: &[&str]) -> Fixture {
        let dir = tempfile::tempdir().unwrap();
        for path in paths {
            let full = dir.path().join(path);
            fs::create_dir_all(if path.ends_with('/') { &full } else { full.parent().unwrap() }).unwrap();
            if !path.ends_with('/') {
                fs::write(full, path).unwrap();
            }
        }
        Fixture { store: options().open(&dir).unwrap(), dir }
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    pub(crate) fn on_disk(&self) -> Tree {
        on_disk(self.dir.path())
    }

    /// A deferred rollback writes nothing, so this leaves what a killed process does.
    pub(crate) fn crash(self, open: Transaction) -> Fixture {
        drop(open);
        self.reopen()
    }

    pub(crate) fn reopen(self) -> Fixture {
        drop(self.store);
        Fixture { store: options().open(&self.dir).unwrap(), dir: self.dir }
    }

    pub(crate) fn commit(&self, work: impl FnOnce(&mut Transaction) -> undo_fs::Result<()>) {
        let mut txn = self.store.begin();
        work(&mut txn).unwrap();
        txn.commit().unwrap();
    }

    /// The store shows `want` at once, and the directory does after a drain, with nothing left over.
    #[track_caller]
    pub(crate) fn assert_settles_to(&self, want: &Tree) {
        assert_same(want, &through(self.store.reader()), "through the store");
        self.store.drain().unwrap();
        assert_same(want, &self.on_disk(), "after a drain");
        assert_eq!(fs::read_dir(self.path(".undo/stash")).unwrap().count(), 0);
        assert_eq!(self.store.rescued().unwrap(), [] as [PathBuf; 0]);
    }

    /// What the rescued files hold.
    pub(crate) fn rescued(&self) -> Vec<String> {
        self.store
            .rescued()
            .unwrap()
            .iter()
            .map(|path| fs::read_to_string(self.dir.path().join(path)).unwrap())
            .collect()
    }
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub(crate) use undo_testing::as_ordinary_user;

#[track_caller]
pub(crate) fn assert_errno<T: std::fmt::Debug>(result: undo_fs::Result<T>, errno: rustix::io::Errno) {
    let error = result.unwrap_err();
    assert_eq!(error.raw_os_error(), Some(errno.raw_os_error()), "{error}");
}
