//! Setting a store aside. Nothing in it is read but the record of whose it is, so it may be damaged.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;
use undo_wal::storage::{Backend, Directory};

use crate::error::unless;
use crate::placement::{make_dirs, usable_state_dir};
use crate::pointer::Pointer;
use crate::site::{RootDir, Site};
use crate::{Error, LOG, Result, explain_denial, links};

/// What [`detach`] did. The tree stays as it is, and nothing in the store is deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detached {
    /// The store is now in this directory.
    MovedTo(PathBuf),
    /// The root no longer names the store in this directory, which is another tree's, another user's, or out of reach.
    LeftAt(PathBuf),
}

impl Detached {
    /// The store's directory.
    pub fn store(&self) -> &Path {
        let (Detached::MovedTo(store) | Detached::LeftAt(store)) = self;
        store
    }
}

/// Takes the store away from `root`, which gets a new one when it is next opened. Unfinished work is not undone.
///
/// Fails with `Error::Busy` while the store is open.
pub fn detach(root: impl AsRef<Path>) -> Result<Detached> {
    let root = root.as_ref();
    let explain = |error: Error| error.is(Errno::ACCESS).then(|| explain_denial(root)).flatten().unwrap_or(error);
    RootDir::at(root).map_err(Error::from).and_then(|root| take_away(&root)).map_err(|error| explain(error).at(root))
}

fn take_away(root: &RootDir) -> Result<Detached> {
    let user = rustix::process::geteuid().as_raw();
    let detached = match root.site(None)? {
        // The store is another user's, so it stays in place: root must not move what a user's xattr points at.
        Site::Outside(store) if store.metadata()?.uid() != user => lock(&store).map(|_| Detached::LeftAt(store))?,
        Site::Outside(store) => Detached::MovedTo(set_aside(&store, &store)?),
        Site::Closed(store) | Site::Unreachable(store) | Site::Gone(store) | Site::Copied(store) => {
            Detached::LeftAt(store)
        }
        Site::Nowhere if !root.folder().try_exists()? => return Err(Error::Refused("it has no store".into())),
        Site::InTree | Site::Nowhere => {
            let state = usable_state_dir(root, user).filter(|state| root.owner == user && make_dirs(state).is_ok());
            let beside = state.map_or_else(|| root.folder(), |state| state.join(&root.identity));
            Detached::MovedTo(set_aside(&root.folder(), &beside)?)
        }
    };
    Pointer::remove_from_root(&root.path)?;
    if root.folder().symlink_metadata().is_ok_and(|folder| folder.is_dir()) {
        links::remove(&root.folder())?;
        unless(Errno::NOTEMPTY, std::fs::remove_dir(root.folder()))?;
    }
    File::open(&root.path)?.sync_all()?;
    Ok(detached)
}

/// Takes the store's lock. `None` if the store has no log, and so no lock.
fn lock(store: &Path) -> Result<Option<Directory>> {
    match store.join(LOG).is_dir().then(|| Directory::open(store.join(LOG), Backend::Sync)).transpose() {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(Error::Busy),
        locked => Ok(locked?),
    }
}

fn set_aside(store: &Path, beside: &Path) -> Result<PathBuf> {
    let _lock = lock(store)?;
    rename_aside(store, beside)
}

/// Durably renames `store`, whose log must be locked, to `beside` with the first free suffix.
pub(super) fn rename_aside(store: &Path, beside: &Path) -> Result<PathBuf> {
    let mut number = 0u64;
    loop {
        number += 1;
        let mut aside = beside.to_owned();
        aside.as_mut_os_string().push(format!(".detached-{number}"));
        let renamed = rustix::fs::renameat_with(CWD, store, CWD, &aside, RenameFlags::NOREPLACE);
        if unless(Errno::EXIST, renamed.map_err(io::Error::from))?.is_some() {
            File::open(aside.parent().unwrap_or(&aside))?.sync_all()?;
            return Ok(aside);
        }
    }
}
