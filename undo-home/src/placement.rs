//! Deciding where a new store goes, and making its directory there.

use std::fs::{DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use undo_disk::{Disk, Linux, Realm};

use crate::error::unless;
use crate::pointer::{Pointer, TREE};
use crate::site::{RootDir, Site, find_root, is_absent, open_dir};
use crate::{Error, LOG, NEW, Result, STORE_DIR, idle, links, probe, reach, unfinished_copy};

/// Where a new store goes.
#[derive(Clone, Debug, Default)]
pub enum Placement {
    /// In the root's `.undo`.
    #[default]
    InTree,
    /// Under `$XDG_STATE_HOME/undo/` if it can, else in the tree.
    StateHome,
    /// In this directory.
    At(PathBuf),
}

impl Placement {
    /// Finds the store of the disk's root, or makes a place for one. Returns its directory, if that is outside the tree.
    pub fn settle(&self, disk: &Linux) -> Result<Option<PathBuf>> {
        let root = RootDir::at(disk.path())?;
        let chosen = if let Placement::At(dir) = self { Some(resolved(dir)?) } else { None };
        // Two processes that would put a new store in different places take turns, and the second looks again.
        let mut turn = None;
        let site = loop {
            match root.site(chosen.as_deref())? {
                Site::InTree => return Ok(None),
                Site::Outside(store) => return Ok(Some(store)),
                Site::Closed(_) => return Err(Error::Io(Errno::ACCESS.into())),
                Site::Unreachable(store) => return Err(unreachable(&store)),
                site if turn.is_some() => break site,
                _ => turn = lock_folder(&root, disk.uid())?,
            }
            if turn.is_none() {
                // `.undo` is not a directory of the user's. Opening it as a store reports what is wrong with it.
                return Ok(None);
            }
        };
        self.make(disk, &root, chosen, site).inspect_err(|_| {
            // `remove_dir` takes `.undo` only if it is empty, so nothing is lost.
            let _kept = std::fs::remove_dir(root.folder());
        })
    }

    fn make(&self, disk: &Linux, root: &RootDir, chosen: Option<PathBuf>, site: Site) -> Result<Option<PathBuf>> {
        match site {
            Site::Copied(original) if is_unfinished_copy(root, &original) => return Err(unfinished_copy()),
            Site::Gone(store) => tracing::warn!(?store, "the root's store has been deleted, so it gets a new one"),
            _ => {}
        }
        if let Some(store) = chosen.filter(|store| *store != root.folder()) {
            return make_outside(disk, root, &store).map_err(|error| error.at(&store)).map(|()| Some(store));
        }
        if matches!(self, Placement::StateHome)
            && root.owner == disk.uid()
            && let Some(store) = usable_state_dir(root, disk.uid()).map(|state| state.join(&root.identity))
        {
            match make_outside(disk, root, &store) {
                Ok(()) => return Ok(Some(store)),
                Err(error) => tracing::debug!(%error, ?store, "the store stays in the tree"),
            }
        }
        make_in_tree(root).map(|()| None)
    }
}

fn unreachable(store: &Path) -> Error {
    Error::Refused(format!(
        "its store is {store:?}, which is not on the root's mount here, or has lost its file `{TREE}`; work where the \
         tree and its store are on one mount, or run `undo-bin detach` to go on without that store"
    ))
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|dir| dir.exists()).unwrap_or(path)
}

/// `path`, absolute and free of symlinks. Its last names need not exist.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let existing = nearest_existing(&path);
    let missing = path.components().skip(existing.components().count());
    if missing.clone().any(|name| name == std::path::Component::ParentDir) {
        return Err(Errno::NOENT.into());
    }
    Ok(existing.canonicalize()?.components().chain(missing).collect())
}

/// `$XDG_STATE_HOME/undo`, if stores of this root and user may go there. Under `sudo` it may be another user's.
pub(super) fn usable_state_dir(root: &RootDir, user: u32) -> Option<PathBuf> {
    let state = resolved(&super::site::state_dir()?).ok()?;
    let owner = state.ancestors().find_map(|dir| dir.metadata().ok())?.uid();
    ([user, 0].contains(&owner) && check_place(root, &state).is_ok()).then_some(state)
}

fn check_place(root: &RootDir, store: &Path) -> Result<()> {
    let refusal = if store.starts_with(&root.path) {
        format!("a store cannot lie beneath its root, except as {STORE_DIR}")
    } else if store.ends_with(STORE_DIR) {
        format!("a store named {STORE_DIR} would be taken for that of the directory which it lies in")
    } else if !root.shares_mount_with(store) {
        "a store must be on its root's mount, since files move there by rename".into()
    } else if let Some(other) = find_root(store) {
        format!("a store cannot lie beneath the root {other:?}, whose transactions could change it")
    } else if let Some(reason) = reach::mismatch(&Realm::at(&root.path)?, &Realm::at(nearest_existing(store))?) {
        reason.into()
    } else {
        return Ok(());
    };
    Err(Error::Refused(refusal))
}

/// Makes `.undo` if need be, and waits for a lock on it. `None` if it is not a directory of the user's.
///
/// Fails with `ENOENT` if it is removed meanwhile, along with an unused store.
pub(super) fn lock_folder(root: &RootDir, user: u32) -> Result<Option<File>> {
    unless(Errno::EXIST, DirBuilder::new().mode(0o700).create(root.folder()))?;
    let found = root.folder().symlink_metadata()?;
    if !found.is_dir() || found.uid() != user {
        return Ok(None);
    }
    let folder = open_dir(&root.folder())?;
    rustix::io::retry_on_intr(|| rustix::fs::flock(&folder, FlockOperation::LockExclusive)).map_err(io::Error::from)?;
    if root.folder().symlink_metadata()?.ino() != folder.metadata()?.ino() {
        return Err(Error::Io(Errno::NOENT.into()));
    }
    Ok(Some(folder))
}

/// Whether `copy` was made while the tree whose store is `store` had unfinished work, as far as that can be told.
fn is_unfinished_copy(copy: &RootDir, store: &Path) -> bool {
    if links::say_unfinished(&copy.path) {
        return true;
    }
    // If the original's links show unfinished work and the copy's links do not, the copy is older than that work.
    let original = open_dir(store).and_then(Pointer::in_store).ok().flatten();
    if copy.folder().join(LOG).is_symlink() && original.is_some_and(|original| links::say_unfinished(&original.path)) {
        return false;
    }
    // The links do not show work that is under way, or that a crash has caught, so the original's log is read.
    let log = store.join(LOG);
    // A log that is damaged, or changes as it is read, is taken to have unfinished work.
    log.read_dir().is_ok_and(|mut names| names.next().is_some()) && idle::has_unfinished_work(&log).unwrap_or(true)
}

fn make_in_tree(root: &RootDir) -> Result<()> {
    // A copy of a tree comes with the links and the xattr of the original.
    links::remove(&root.folder())?;
    unless(Errno::ACCESS, unless(Errno::PERM, Pointer::remove_from_root(&root.path)))?;
    if root.folder().metadata()?.mode() & 0o077 != 0 {
        std::fs::set_permissions(root.folder(), Permissions::from_mode(0o700))?;
    }
    unless(Errno::EXIST, DirBuilder::new().mode(0o700).create(root.folder().join(LOG))).map(drop)
}

/// Makes a store outside the tree. The store is durable, and says whose it is, before the root names it.
fn make_outside(disk: &Linux, root: &RootDir, store: &Path) -> Result<()> {
    check_place(root, store)?;
    let made = make_dirs(store)?;
    let dir = super::open_outside(disk, store)?;
    if dir.stat.uid != disk.uid()
        || !dir.all_names::<Error>(|name| Ok([NEW.as_bytes(), probe::SCRATCH].contains(&name)))?
    {
        return Err(Error::Refused("a new store needs a directory that is empty, and the user's own".into()));
    }
    let bind = || {
        dir.node.chmod(0o700)?;
        probe::probe(&dir)?;
        Pointer { identity: root.identity.clone(), path: root.path.clone() }.write_in_store(&open_dir(store)?)?;
        let named = Pointer { identity: root.identity.clone(), path: store.into() }.set_on_root(&open_dir(&root.path)?);
        named.map_err(|cause| {
            Error::Refused(format!("the root cannot be given the xattr that names its store: {cause}"))
        })
    };
    bind().inspect_err(|_| {
        let unmake = || {
            unless(Errno::NOENT, dir.node.unlink(TREE.as_bytes()))?;
            unless(Errno::NOENT, dir.node.unlink(NEW.as_bytes()))?;
            Ok::<_, Error>(store.ancestors().take(made.min(1)).try_for_each(std::fs::remove_dir)?)
        };
        if let Err(error) = unmake() {
            tracing::warn!(%error, ?store, "an unused store is left behind");
        }
    })
}

/// Durably makes `dir` and what is missing above it, for the user alone. Counts the directories made.
pub(super) fn make_dirs(dir: &Path) -> io::Result<usize> {
    let missing = dir.ancestors().take_while(|dir| dir.metadata().is_err_and(|error| is_absent(&error))).count();
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|dir| File::open(dir)?.sync_all())?;
    Ok(missing)
}
