//! Listing a user's stores, and emptying one whose root is gone. Neither opens a store, so neither needs its root.

use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use undo_disk::{Backend, Disk, Linux, Obj, path_of};

use crate::error::unless;
use crate::pointer::{Pointer, TREE};
use crate::site::{RootDir, is_absent, open_dir, state_dir, store_dir};
use crate::sweep::{TRASH, discard, empty, holds_no_files, try_lock};
use crate::{
    CLAIMING, DAEMONS, DISCARDED, Error, GITIGNORE, HISTORY, LOG, MARKER, NEW, READ_SOCKET, RESCUED, ROOTS_DISCARDED,
    ROOTS_HISTORY, Result, STASH, idle,
};

/// A store, as it looks from outside.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreInfo {
    /// Its directory.
    pub dir: PathBuf,
    /// Where its root was when it was last opened. A store that was detached from within its tree does not say.
    pub root: Option<PathBuf>,
    /// Whether the root is no longer there. It may only have moved.
    pub is_root_gone: bool,
    /// Whether the root is there, and uses this store. It does not after [`crate::detach`].
    pub is_attached: bool,
}

/// What [`StoreInfo::forget_unattached`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Emptied {
    /// The numbers of the entries of history that it deleted.
    pub entries: Vec<u64>,
    /// What it left in the store, such as rescued files. If there is nothing, the store's directory is gone too.
    pub kept: Vec<PathBuf>,
}

fn has_marker(dir: &Path) -> Result<bool> {
    const START: &[u8] = b"undo-store ";
    let (path, mut start) = (dir.join(MARKER), Vec::new());
    if unless(Errno::NOENT, path.symlink_metadata())?.is_some_and(|marker| marker.is_file()) {
        std::fs::File::open(path)?.take(START.len() as u64).read_to_end(&mut start)?;
    }
    Ok(start == START)
}

fn describe(dir: &Path) -> Result<Option<StoreInfo>> {
    let dir = dir.canonicalize()?;
    let Some(tree) = Pointer::in_store(open_dir(&dir)?)? else {
        let root = dir.parent().filter(|_| dir.ends_with(super::STORE_DIR)).map(PathBuf::from);
        let is_store = root.is_some() || has_marker(&dir)?;
        return Ok(is_store.then_some(StoreInfo { dir, is_attached: root.is_some(), root, is_root_gone: false }));
    };
    let is_root_gone = match RootDir::at(&tree.path) {
        Err(error) if is_absent(&error) => true,
        root => root?.identity != tree.identity,
    };
    let is_attached = !is_root_gone && store_dir(&tree.path)? == dir;
    Ok(Some(StoreInfo { dir, root: Some(tree.path), is_root_gone, is_attached }))
}

impl StoreInfo {
    /// The directories under `$XDG_STATE_HOME/undo/`, each with what is known of the store in it, in the order of their
    /// names. One that cannot be examined gives an error in its place.
    pub fn in_state_home() -> Result<Vec<Result<StoreInfo>>> {
        let Some(state) = state_dir() else { return Ok(Vec::new()) };
        let mut dirs = Vec::new();
        for entry in unless(Errno::NOENT, state.read_dir()).map_err(|error| error.at(&state))?.into_iter().flatten() {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                dirs.push(entry.path());
            }
        }
        dirs.sort_unstable();
        Ok(dirs.iter().filter_map(|dir| describe(dir).map_err(|error| error.at(dir)).transpose()).collect())
    }

    /// What is known of the store in `dir`. It fails if that is no store.
    pub fn of(dir: impl AsRef<Path>) -> Result<StoreInfo> {
        let described = describe(dir.as_ref()).and_then(|info| info.ok_or(Error::Refused("it is not a store".into())));
        described.map_err(|error| error.at(dir.as_ref()))
    }

    /// Deletes the history and the log of the store in `dir`, which must not be [attached](StoreInfo::is_attached), and
    /// then the store if it holds nothing else. Rescued files stay.
    ///
    /// It deletes nothing if the store is open, has unfinished work, or is another user's.
    pub fn forget_unattached(dir: impl AsRef<Path>) -> Result<Emptied> {
        let info = StoreInfo::of(dir)?;
        forget(&info).map_err(|error| error.at(&info.dir))
    }
}

fn forget(StoreInfo { dir, is_attached, .. }: &StoreInfo) -> Result<Emptied> {
    let disk = Linux::open(dir, Backend::Sync)?;
    let store = super::top_of(&disk)?;
    if *is_attached {
        return Err(Error::Refused("its root uses it, so its history is to be forgotten there".into()));
    } else if store.stat.uid != disk.uid() {
        return Err(Error::Refused("it is another user's store".into()));
    }
    let lock = unless(Errno::NOENT, try_lock(&dir.join(LOG)))?.map(|lock| lock.ok_or(Error::Busy)).transpose()?;
    let has_log = lock.is_some() && has_marker(dir)?;
    if has_log && !idle::is_idle(&store.own_dir(LOG.as_bytes())?)? || !holds_no_files(&store, STASH.as_bytes())? {
        return Err(Error::Refused(
            "it has held or unfinished work, so nothing is deleted; if its root has moved, finish that work there, and \
             otherwise delete the directory yourself"
                .into(),
        ));
    }
    let mut emptied = Emptied::default();
    for history in [HISTORY, ROOTS_HISTORY] {
        let names = store.lookup(history.as_bytes())?.map_or(Ok(Vec::new()), |history| history.names())?;
        emptied.entries.extend(names.iter().filter_map(|name| str::from_utf8(name).ok()?.parse::<u64>().ok()));
    }
    emptied.entries.sort_unstable();
    delete(&store, &[HISTORY, ROOTS_HISTORY, DISCARDED, ROOTS_DISCARDED])?;
    // The marker promises a log, so it is durably deleted before the log is: a root that has only moved may open what
    // is left.
    delete(&store, &[MARKER])?;
    super::sync(&disk, &store)?;
    delete(&store, &[&[LOG, STASH, GITIGNORE, CLAIMING, NEW, READ_SOCKET][..], &DAEMONS].concat())?;
    if holds_no_files(&store, RESCUED.as_bytes())? {
        delete(&store, &[RESCUED])?;
    }
    let others = store.names()?.into_iter().filter(|name| name != TREE.as_bytes());
    emptied.kept = others.map(|name| dir.join(path_of(&name))).collect();
    if emptied.kept.is_empty() {
        delete(&store, &[TREE])?;
        std::fs::remove_dir(dir)?;
    }
    Ok(emptied)
}

/// Deletes those of `names` that `store` has, with all beneath them.
fn delete(store: &Obj, names: &[&str]) -> Result<()> {
    let trash = store.own_dir(TRASH)?;
    for name in names {
        store.lookup(name.as_bytes())?.map_or(Ok(()), |found| discard(store, &found, &trash))?;
    }
    empty(&trash, &|| true)?;
    Ok(store.node.remove_dir(TRASH)?)
}
