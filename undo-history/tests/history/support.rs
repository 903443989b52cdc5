//! A store with history in a temporary directory, and its tree as the kernel shows it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use undo_fs::{Options, Store, Transaction};
use undo_history::{Error, History, Problem, Request, Target};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Facts {
    /// With the type.
    pub(crate) mode: u32,
    pub(crate) owner: (u32, u32),
    /// The first path of the same object.
    pub(crate) first_name: PathBuf,
    /// Only of a regular file.
    pub(crate) mtime: (i64, i64),
    pub(crate) xattr: Vec<u8>,
    pub(crate) data: Vec<u8>,
    /// Where a regular file's first hole is.
    pub(crate) hole: u64,
}

pub(crate) type Tree = BTreeMap<PathBuf, Facts>;

pub(crate) struct Site {
    pub(crate) history: History,
    pub(crate) store: Store,
    pub(crate) dir: TempDir,
}

impl Site {
    /// A name that ends in a slash is a directory. A file holds its own path.
    pub(crate) fn new(paths: &[&str]) -> Site {
        let dir = tempfile::tempdir().unwrap();
        for path in paths {
            let full = dir.path().join(path);
            fs::create_dir_all(if path.ends_with('/') { &full } else { full.parent().unwrap() }).unwrap();
            if !path.ends_with('/') {
                fs::write(full, path).unwrap();
            }
        }
        Site::open(dir)
    }

    /// No worker runs and every rollback is deferred, so a test decides when anything is reverted.
    fn open(dir: TempDir) -> Site {
        Site::open_with(dir, Options::default())
    }

    pub(crate) fn open_with(dir: TempDir, options: Options) -> Site {
        let store = options.workers(0).instant_abort_threshold(0).open(&dir).unwrap();
        Site { history: History::new(&store), store, dir }
    }

    pub(crate) fn reopen(self) -> Site {
        drop((self.history, self.store));
        Site::open(self.dir)
    }

    pub(crate) fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(path)
    }

    /// The directory that holds the entries.
    pub(crate) fn archive(&self) -> PathBuf {
        self.path(if self.store.archive().user() == 0 { ".undo/history.root" } else { ".undo/history" })
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    /// Returns the entry's number.
    pub(crate) fn commit(&self, work: impl FnOnce(&mut Transaction) -> undo_fs::Result<()>) -> u64 {
        let mut txn = self.history.begin("work").unwrap();
        work(&mut txn).and_then(|()| txn.commit()).unwrap();
        self.ids()[0]
    }

    /// Newest first.
    pub(crate) fn ids(&self) -> Vec<u64> {
        self.history.entries(&[]).unwrap().iter().map(|entry| entry.id).collect()
    }

    pub(crate) fn undo(&self) {
        self.history.undo(&exact()).unwrap();
    }

    pub(crate) fn redo(&self) {
        self.history.redo(&exact()).unwrap();
    }

    /// The conflicts that stop `request`, which must have changed nothing.
    #[track_caller]
    pub(crate) fn conflicts(&self, request: &Request) -> Vec<(String, Problem)> {
        let (tree, ids) = (self.tree(), self.ids());
        let Err(Error::Conflicts(conflicts)) = self.history.undo(request) else { panic!("there is no conflict") };
        assert_eq!((tree, ids), (self.tree(), self.ids()));
        conflicts.into_iter().map(|conflict| (conflict.path.display().to_string(), conflict.problem)).collect()
    }

    pub(crate) fn tree(&self) -> Tree {
        let (mut tree, mut dirs, mut inodes) = (Tree::new(), vec![PathBuf::new()], BTreeMap::new());
        while let Some(dir) = dirs.pop() {
            for entry in
                fs::read_dir(self.path(&dir)).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != ".undo")
            {
                let (path, full, meta) = (dir.join(entry.file_name()), entry.path(), entry.metadata().unwrap());
                let (mut data, mut mtime, mut hole, mut value) = (Vec::new(), (0, 0), 0, [0; 64]);
                if meta.is_file() {
                    (data, mtime) = (fs::read(&full).unwrap(), (meta.mtime(), meta.mtime_nsec()));
                    hole = rustix::fs::seek(fs::File::open(&full).unwrap(), rustix::fs::SeekFrom::Hole(0)).unwrap_or(0);
                } else if meta.is_dir() {
                    dirs.push(path.clone());
                } else {
                    data = full.read_link().unwrap().into_os_string().into_encoded_bytes();
                }
                let len = rustix::fs::lgetxattr(&full, "user.k", &mut value).unwrap_or(0);
                let (mode, owner, xattr) = (meta.mode(), (meta.uid(), meta.gid()), value[..len].into());
                inodes.insert(path.clone(), meta.ino());
                tree.insert(path, Facts { mode, owner, first_name: PathBuf::new(), mtime, xattr, data, hole });
            }
        }
        let mut first_names = BTreeMap::new();
        for (path, facts) in &mut tree {
            facts.first_name.clone_from(first_names.entry(inodes[path]).or_insert(path.clone()));
        }
        tree
    }

    #[track_caller]
    pub(crate) fn assert_holds(&self, want: &Tree, when: &str) {
        self.store.drain().unwrap();
        let got = self.tree();
        if let Some(path) = want.keys().chain(got.keys()).find(|&path| want.get(path) != got.get(path)) {
            let show = |facts: Option<&Facts>| {
                facts.map(|it| (it.data.len(), Facts { data: it.data.iter().take(8).copied().collect(), ..it.clone() }))
            };
            panic!("{when}: {path:?} should be {:?}, and is {:?}", show(want.get(path)), show(got.get(path)));
        }
        assert_eq!(self.store.rescued().unwrap(), [] as [PathBuf; 0], "{when}");
    }
}

/// For the newest entry, with every old mtime.
pub(crate) fn exact() -> Request {
    let mut request = Request::default();
    request.keep_mtimes = true;
    request
}

pub(crate) fn request(target: Target, paths: &[&str]) -> Request {
    let mut request = exact();
    (request.target, request.paths) = (target, paths.iter().map(Into::into).collect());
    request
}

pub(crate) fn forced() -> Request {
    let mut request = exact();
    request.force = true;
    request
}
