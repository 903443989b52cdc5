//! Removing a store that holds nothing, so that its directory is no longer a root.
//!
//! The store first leaves its place by one rename, as in a `detach`. So a crash leaves either a store that works, or a
//! detached one. A process that was waiting to open it finds it gone, and starts again.

use std::fs;
use std::path::Path;

use rustix::io::Errno;
use undo_disk::{Backend, Disk, Linux, Obj};

use crate::detach::rename_aside;
use crate::error::unless;
use crate::placement::lock_folder;
use crate::pointer::{Pointer, TREE};
use crate::site::{RootDir, Site};
use crate::sweep::try_lock;
use crate::{
    Claim, DISCARDED, Error, GITIGNORE, HISTORY, LOG, MARKER, RESCUED, ROOTS_DISCARDED, ROOTS_HISTORY, Result, STASH,
    idle, is_logs_own, links, owner,
};

/// The files that every store has.
const FILES: [&str; 3] = [MARKER, GITIGNORE, TREE];
/// The directories that are empty in an unused store.
const FOLDERS: [&str; 7] = [STASH, RESCUED, HISTORY, ROOTS_HISTORY, DISCARDED, ROOTS_DISCARDED, owner::SHARED];

/// Deletes the store of `root`, with its links and the root's xattr, if it is closed, unclaimed and holds nothing: no unfinished or
/// held work, no history or limits on it, and no rescued file. Returns whether it did.
pub fn remove_unused_store(root: impl AsRef<Path>) -> Result<bool> {
    let root = root.as_ref();
    RootDir::at(root).map_err(Into::into).and_then(|root| remove(&root)).map_err(|error| error.at(root))
}

/// Removes the root's `.undo` if that only has links to a store elsewhere, and the root has nothing else. Programs such as
/// `git clone` refuse a directory that is not empty. The root's xattr still names the store, whose next opening puts the
/// links back.
pub fn hide_links_in_empty_root(root: impl AsRef<Path>) -> Result<()> {
    let hide = |root: RootDir| {
        let names = fs::read_dir(&root.path)?.take(2).map(|entry| Ok(entry?.file_name()));
        if names.collect::<Result<Vec<_>>>()? == [crate::STORE_DIR] && matches!(root.site(None)?, Site::Outside(_)) {
            links::remove(&root.folder())?;
            unless(Errno::NOENT, unless(Errno::NOTEMPTY, fs::remove_dir(root.folder())))?;
        }
        Ok(())
    };
    RootDir::at(root.as_ref()).map_err(Into::into).and_then(hide).map_err(|error: Error| error.at(root.as_ref()))
}

fn remove(root: &RootDir) -> Result<bool> {
    let store = match root.site(None)? {
        Site::InTree => root.folder(),
        Site::Outside(store) => store,
        _ => return Ok(false),
    };
    let Some(_lock) = unless(Errno::NOENT, try_lock(&store.join(LOG)))?.flatten() else { return Ok(false) };
    let Some(_claim) = Claim::of(&root.path)?.map_or(Ok(None), Claim::into_sole)? else { return Ok(false) };
    let disk = Linux::open(&store, Backend::Sync)?;
    let dir = super::top_of(&disk)?;
    // Nothing can be removed from an append-only root.
    if Linux::open(&root.path, Backend::Sync)?.root().flags()?.is_append_only || !is_unused(&dir)? {
        return Ok(false);
    }
    // A process that would make the next store waits until the root is rid of this one.
    let _turn = lock_folder(root, disk.uid())?;
    let is_outside = store != root.folder();
    if is_outside {
        Pointer::remove_from_root(&root.path)?;
        links::remove(&root.folder())?;
    }
    let aside = rename_aside(&store, &store)?;
    if is_outside {
        unless(Errno::NOTEMPTY, fs::remove_dir(root.folder()))?;
    }
    empty(&dir)?;
    Ok(fs::remove_dir(aside).map(|()| true)?)
}

fn is_unused(store: &Obj) -> Result<bool> {
    let holds_nothing = |name: &[u8]| {
        let Some(found) = store.lookup(name)? else { return Ok(true) };
        match str::from_utf8(name).unwrap_or_default() {
            name if !found.is_dir() => Ok(FILES.contains(&name)),
            LOG => found.all_names::<Error>(|name| Ok(str::from_utf8(name).is_ok_and(is_logs_own))),
            name => Ok(FOLDERS.contains(&name) && found.is_empty()?),
        }
    };
    let log = store.own_dir(LOG.as_bytes())?;
    // Root leaves an empty log when it hands a store over.
    Ok(store.all_names::<Error>(holds_nothing)? && (log.is_empty()? || idle::is_idle(&log)?))
}

/// Deletes the store's own files by name, so anything that has come since [`is_unused`] stays, and is reported.
fn empty(store: &Obj) -> Result<()> {
    let log = store.own_dir(LOG.as_bytes())?;
    for name in log.names()?.iter().filter(|name| str::from_utf8(name).is_ok_and(is_logs_own)) {
        log.node.unlink(name)?;
    }
    for name in FOLDERS.iter().chain([&LOG]) {
        unless(Errno::NOENT, store.node.remove_dir(name.as_bytes()))?;
    }
    FILES.iter().try_for_each(|name| unless(Errno::NOENT, store.node.unlink(name.as_bytes())).map(drop))
}
