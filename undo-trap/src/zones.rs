//! What kind of place a path outside the root is.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Where common tools keep their caches, from the home directory.
const CACHES_AT_HOME: [&str; 9] = [
    ".cache",
    ".npm",
    ".cargo/registry",
    ".cargo/git",
    ".cargo/.global-cache",
    ".cargo/.package-cache",
    ".gradle/caches",
    ".m2/repository",
    "go/pkg/mod",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    /// `/dev`, and the processes in `/proc`.
    Device,
    /// The kernel's settings.
    Kernel,
    /// The root's `.undo`, where that only holds links to the store.
    StoreLinks,
    /// The `.git` of the work tree.
    Repository,
    /// The rest of the git work tree around the root.
    WorkTree,
    Temporary {
        is_in_work_tree: bool,
    },
    Cache,
    Other,
}

/// The directories that the command's environment names.
#[derive(Debug)]
pub struct Surroundings {
    temporary: PathBuf,
    home: Option<PathBuf>,
    caches: Vec<PathBuf>,
}

impl Surroundings {
    pub fn of(command: &Command) -> Surroundings {
        let variable = |name: &str| {
            let set = command.get_envs().find(|(key, _)| *key == name).map(|(_, value)| value.map(OsString::from));
            set.unwrap_or_else(|| std::env::var_os(name)).filter(|value| !value.is_empty()).map(PathBuf::from)
        };
        Surroundings {
            temporary: variable("TMPDIR").unwrap_or_else(|| "/tmp".into()),
            home: variable("HOME"),
            caches: ["XDG_CACHE_HOME", "XDG_RUNTIME_DIR"].into_iter().filter_map(variable).collect(),
        }
    }
}

/// [`Surroundings`] and the repository, without symlinks.
#[derive(Debug)]
struct Map {
    temporary: PathBuf,
    caches: Vec<PathBuf>,
    work_tree: Option<PathBuf>,
    repository: Vec<PathBuf>,
}

pub struct Zones {
    root: PathBuf,
    surroundings: Surroundings,
    /// Built on first use, since most commands change nothing outside the root.
    map: OnceCell<Map>,
}

/// `path` without symlinks, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.into())
}

/// The directories of the repository of `work_tree`: see gitrepository-layout(5). In a submodule or a linked work tree,
/// `.git` is a file that names one, which may name another.
fn repository_of(work_tree: &Path) -> Vec<PathBuf> {
    let named_in = |file: &Path, prefix: &[u8]| {
        let text = file.is_file().then(|| std::fs::read(file).ok())??;
        Some(resolved(&file.parent()?.join(OsStr::from_bytes(text.strip_prefix(prefix)?.trim_ascii_end()))))
    };
    let entry = work_tree.join(".git");
    let own = named_in(&entry, b"gitdir: ").unwrap_or_else(|| resolved(&entry));
    named_in(&own.join("commondir"), b"").into_iter().chain([own, entry]).collect()
}

impl Zones {
    pub fn new(root: &Path, surroundings: Surroundings) -> Zones {
        Zones { root: root.into(), surroundings, map: OnceCell::new() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn draw_map(&self) -> Map {
        let Surroundings { temporary, home, caches } = &self.surroundings;
        let at_home = home.iter().flat_map(|home| CACHES_AT_HOME.map(|cache| home.join(cache)));
        let caches = at_home.chain(caches.iter().cloned()).chain(["/var/cache".into()]);
        let work_tree = self.root.ancestors().find(|dir| dir.join(".git").symlink_metadata().is_ok());
        Map {
            temporary: resolved(temporary),
            caches: caches.map(|cache| resolved(&cache)).collect(),
            repository: work_tree.map(repository_of).unwrap_or_default(),
            work_tree: work_tree.map(Into::into),
        }
    }

    pub fn of(&self, path: &Path) -> Zone {
        let map = self.map.get_or_init(|| self.draw_map());
        let lies_in = |dir: &PathBuf| path.starts_with(dir);
        let work_tree = map.work_tree.as_ref().filter(|dir| lies_in(dir));
        if lies_in(&self.root.join(undo_home::STORE_DIR)) {
            Zone::StoreLinks
        } else if map.repository.iter().any(lies_in) {
            Zone::Repository
        } else if lies_in(&map.temporary) && work_tree.is_none_or(|dir| !dir.starts_with(&map.temporary)) {
            Zone::Temporary { is_in_work_tree: work_tree.is_some() }
        } else if work_tree.is_some() {
            Zone::WorkTree
        } else if path.starts_with("/sys") || path.starts_with("/proc/sys") {
            Zone::Kernel
        } else if path.starts_with("/dev/shm") {
            Zone::Temporary { is_in_work_tree: false }
        } else if path.starts_with("/dev") || path.starts_with("/proc") {
            Zone::Device
        } else if self.is_cache(path) {
            Zone::Cache
        } else {
            Zone::Other
        }
    }

    /// Whether `path` is in a cache. A cache may lie in another zone, such as the temporary directory.
    pub fn is_cache(&self, path: &Path) -> bool {
        let caches = &self.map.get_or_init(|| self.draw_map()).caches;
        caches.iter().any(|cache| path.starts_with(cache)) || path.iter().any(|name| name == "__pycache__")
    }

    /// The first of `symlinks` that lies beneath the root, from there. One whose path is too long to tell may do so.
    pub fn first_beneath_root(&self, symlinks: &[Option<PathBuf>]) -> Option<PathBuf> {
        symlinks.iter().find_map(|link| match link {
            Some(link) => link.strip_prefix(&self.root).ok().map(Into::into),
            None => Some("…".into()),
        })
    }
}
