//! Finding a root's store, without opening it or changing anything.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::OFlags;
use undo_disk::{Id, MountId, stat_path};

use crate::pointer::Pointer;
use crate::{LOG, MARKER, RESCUED, STASH, STORE_DIR};

/// The directory that holds the store of `root`. That is `root/.undo`, unless the root has a store outside it.
pub fn store_dir(root: &Path) -> io::Result<PathBuf> {
    match RootDir::at(root).and_then(|dir| dir.site(None)) {
        Ok(Site::Outside(store) | Site::Closed(store) | Site::Unreachable(store)) => Ok(store),
        Err(error) if !is_absent(&error) => Err(error),
        _ => Ok(root.join(STORE_DIR)),
    }
}

/// The directory in which the store of `root` keeps what this user's rollbacks have displaced. It may not exist.
///
/// It has a directory for each transaction. `undo_tree::rescued_from` tells the path that each file there came from.
pub fn discarded_dir(root: &Path) -> io::Result<PathBuf> {
    Ok(store_dir(root)?.join(super::discarded_of(rustix::process::geteuid().as_raw())))
}

/// Whether `root` has a store, or is a copy of a tree that has one.
pub fn has_store(root: &Path) -> io::Result<bool> {
    match RootDir::at(root).and_then(|dir| dir.site(None)) {
        Ok(Site::Nowhere) => root.join(STORE_DIR).try_exists(),
        Err(error) if is_absent(&error) => Ok(false),
        site => site.map(|_| true),
    }
}

/// The nearest directory from `dir` upward that has a store. `dir` should be absolute and free of symlinks.
pub fn find_root(dir: &Path) -> Option<PathBuf> {
    let mut copy = None;
    for dir in dir.ancestors() {
        let names_a_store = |pointer: Pointer| RootDir::at(dir).is_ok_and(|root| root.identity == pointer.identity);
        if Pointer::on_root(dir).ok().flatten().is_some_and(names_a_store) {
            return Some(dir.into());
        }
        match dir.join(STORE_DIR).join(MARKER).symlink_metadata() {
            Ok(marker) if !marker.is_symlink() => return Some(dir.into()),
            Ok(_) if matches!(RootDir::at(dir).and_then(|root| root.site(None)), Ok(Site::Outside(_))) => {
                return Some(dir.into());
            }
            // Within another root, a copy of a tree is a directory like any other.
            Ok(_) => copy = copy.or(Some(dir)),
            // Another user's store cannot be looked into, and still makes its directory a root.
            Err(error) if !is_absent(&error) && dir.join(STORE_DIR).is_dir() => return Some(dir.into()),
            Err(_) => {}
        }
    }
    copy.map(Into::into)
}

/// The root of the store that `dir` lies in, if that store is outside its tree. A shell finds itself there when its
/// directory is removed or undone.
pub fn root_of_store_around(dir: &Path) -> Option<PathBuf> {
    let mut stores = dir.ancestors().filter(|dir| dir.join(MARKER).is_file());
    stores.find_map(|store| {
        let root = Pointer::in_store(open_dir(store).ok()?).ok()??.path;
        store_dir(&root).is_ok_and(|named| named == store).then_some(root)
    })
}

pub(super) fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Opens a directory, and nothing that a symlink at its name leads to.
pub(super) fn open_dir(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags((OFlags::DIRECTORY | OFlags::NOFOLLOW).bits() as i32).open(path)
}

/// `$XDG_STATE_HOME/undo`, which may not exist yet. As the XDG specification says, a relative path counts as none.
pub(super) fn state_dir() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let in_home = || variable("HOME").filter(|home| home.is_dir()).map(|home| home.join(".local/state"));
    variable("XDG_STATE_HOME").or_else(in_home).map(|state| state.join("undo"))
}

/// Where a root's store is.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Site {
    InTree,
    Outside(PathBuf),
    /// The root names a store that this user may not look into.
    Closed(PathBuf),
    /// The root names a store that cannot be had through the root's mount, as in a container that has only the tree.
    Unreachable(PathBuf),
    /// The root names a store that has been deleted.
    Gone(PathBuf),
    /// The root is a copy of the tree whose store this is.
    Copied(PathBuf),
    Nowhere,
}

/// A directory that is a root, or may become one.
#[derive(Debug)]
pub(super) struct RootDir {
    /// Absolute, and free of symlinks.
    pub(super) path: PathBuf,
    pub(super) identity: String,
    pub(super) owner: u32,
    mount: MountId,
}

impl RootDir {
    pub(super) fn at(path: &Path) -> io::Result<RootDir> {
        let path = path.canonicalize()?;
        let (stat, mount) = stat_path(&path)?;
        Ok(RootDir { path, identity: Id::of(&stat).to_string(), owner: stat.uid, mount })
    }

    /// `.undo`: the store, or the links to it.
    pub(super) fn folder(&self) -> PathBuf {
        self.path.join(STORE_DIR)
    }

    /// Where its store goes under `$XDG_STATE_HOME`. The name survives a move of the root.
    pub(super) fn in_state_dir(&self) -> Option<PathBuf> {
        state_dir().map(|state| state.join(&self.identity))
    }

    /// Whether a file can be renamed from the root to `path`, or to where that would be made.
    pub(super) fn shares_mount_with(&self, path: &Path) -> bool {
        path.ancestors().find_map(|dir| stat_path(dir).ok()).is_some_and(|(_, mount)| mount == self.mount)
    }

    /// Finds this root's store. `chosen` is one more place to look.
    pub(super) fn site(&self, chosen: Option<&Path>) -> io::Result<Site> {
        let (named, copied) = match Pointer::on_root(&self.path)? {
            Some(pointer) if pointer.identity == self.identity => (Some(pointer.path), None),
            pointer => (None, pointer.map(|pointer| pointer.path)),
        };
        if let Some(named) = &named {
            match self.own_store_at(named) {
                Ok(Some(store)) => return Ok(Site::Outside(store)),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    return Ok(Site::Closed(named.clone()));
                }
                Err(error) if !is_absent(&error) => return Err(error),
                _ => {}
            }
        }
        if self.has_store_in_tree() {
            return Ok(Site::InTree);
        }
        // The xattr is lost or out of date. Any store that says it is this root's will do.
        let linked = self.folder().join(LOG).read_link().ok().and_then(|log| log.parent().map(PathBuf::from));
        let linked = linked.filter(|store| store.is_absolute());
        let moved = named.iter().flat_map(|named| self.places_after_a_move(named));
        let candidates = moved.chain(linked.clone()).chain(chosen.map(PathBuf::from)).chain(self.in_state_dir());
        if let Some(store) = candidates.into_iter().find_map(|store| self.own_store_at(&store).ok().flatten()) {
            return Ok(Site::Outside(store));
        }
        Ok(match named {
            Some(named) if self.shares_mount_with(&named) && is_missing_or_empty(&named) => Site::Gone(named),
            Some(named) => Site::Unreachable(named),
            None => copied.or(linked).map_or(Site::Nowhere, Site::Copied),
        })
    }

    fn has_store_in_tree(&self) -> bool {
        [MARKER, LOG, STASH, RESCUED].iter().any(|name| match self.folder().join(name).symlink_metadata() {
            Ok(found) => !found.is_symlink(),
            // A name that cannot be examined counts as a store, so that opening the store reports the error.
            Err(error) => !is_absent(&error),
        })
    }

    /// The real path of `store`, if it is this root's store.
    ///
    /// A snapshot of the filesystem has the same identities as the original, and only the mount tells them apart.
    fn own_store_at(&self, store: &Path) -> io::Result<Option<PathBuf>> {
        let store = store.canonicalize()?;
        let is_own = self.shares_mount_with(&store)
            && !store.starts_with(&self.path)
            && Pointer::in_store(open_dir(&store)?)?.is_some_and(|tree| tree.identity == self.identity);
        Ok(is_own.then_some(store))
    }

    /// Where `store` may be if a directory above both it and the root has been renamed, or mounted somewhere else.
    fn places_after_a_move<'a>(&'a self, store: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
        let names: Vec<Component> = store.components().collect();
        let endings = (1..names.len()).map(move |start| names[start..].iter().collect::<PathBuf>());
        endings.flat_map(|ending| self.path.ancestors().skip(1).map(move |above| above.join(&ending)))
    }
}

pub(super) fn is_missing_or_empty(dir: &Path) -> bool {
    dir.read_dir().map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |mut names| names.next().is_none())
}
