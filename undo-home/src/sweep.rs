//! Clearing `$XDG_STATE_HOME/undo/` of the stores whose trees are gone.
//!
//! An *orphan* is a store whose root is not where it was last opened. The root may only have moved, so all that is
//! deleted is history that has expired, and then the store if it holds nothing else.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use undo_disk::{Backend, Disk, Id, Linux, Obj, RenameFlag, path_of};
use undo_state::Timestamp;

use crate::error::unless;
use crate::pointer::{Pointer, TREE};
use crate::site::{RootDir, is_absent, open_dir, state_dir};
use crate::{
    CLAIMING, DAEMONS, DISCARDED, Error, GITIGNORE, HISTORY, LOG, MARKER, NEW, RESCUED, ROOTS_DISCARDED, ROOTS_HISTORY,
    Result, STASH, idle,
};

/// An empty file, whose mtime is that of the last sweep.
const SWEPT: &str = "swept";
/// What is to be deleted moves here first, so that a sweep which stops leaves no half of anything in a store.
pub(super) const TRASH: &[u8] = b"trash";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const KEPT_FOR: Duration = Duration::from_secs(14 * DAY.as_secs());
/// How long one command spends on deleting. The next command's sweep deletes more.
const PATIENCE: Duration = Duration::from_millis(200);

/// For a store that is closing: sweeps the directory that it lies in, if that is the state directory, once a day.
pub fn sweep_beside(store: &Path) {
    let Some(state) = store.parent() else { return };
    let swept = state.join(SWEPT).metadata().and_then(|stamp| stamp.modified());
    if swept.is_ok_and(|swept| swept.elapsed().is_ok_and(|age| age < DAY))
        || !state_dir().is_some_and(|dir| dir.canonicalize().is_ok_and(|dir| dir == state))
    {
        return;
    }
    if let Err(error) = sweep(state) {
        tracing::warn!(%error, ?state, "the stores of trees that are gone cannot be cleared away");
    }
}

fn sweep(state: &Path) -> Result<()> {
    let Some(_alone) = try_lock(state)? else { return Ok(()) };
    let disk = Linux::open(state, Backend::Sync)?;
    let top = super::top_of(&disk)?;
    let trash = top.own_dir(TRASH)?;
    let has_entries = !trash.is_empty()?;
    // Anything in the trash means that the last sweep went through the stores and then ran out of time, so this sweep
    // only deletes.
    for name in if has_entries { Vec::new() } else { top.names()? } {
        let store = state.join(path_of(&name));
        if let Err(error) = expire(&top, &name, &store, &trash, disk.uid()) {
            tracing::warn!(%error, ?store, "the store of a tree that is gone is left as it is");
        }
    }
    let started = Instant::now();
    let emptied = empty(&trash, &|| started.elapsed() < PATIENCE);
    if !matches!(emptied, Ok(false)) {
        File::create(state.join(SWEPT))?.set_modified(SystemTime::now())?;
    }
    if emptied.is_err() {
        // Trash that cannot be deleted is renamed aside. Otherwise every later sweep would skip the stores.
        top.node.rename(TRASH, &*top.node, format!("trash.{}", trash.id()).as_bytes(), RenameFlag::NoReplace)?;
    }
    emptied.map(drop)
}

pub(super) fn try_lock(dir: &Path) -> io::Result<Option<File>> {
    let dir = open_dir(dir)?;
    match rustix::fs::flock(&dir, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Ok(None),
        locked => Ok(locked.map(|()| Some(dir))?),
    }
}

/// Moves what has expired of the entry `name` of the state directory to the trash, if it is an orphan.
fn expire(top: &Obj, name: &[u8], path: &Path, trash: &Obj, user: u32) -> Result<()> {
    let Some(store) = top.lookup(name)?.filter(|store| store.is_dir() && store.stat.uid == user) else { return Ok(()) };
    // A detached store is never swept. Its name is longer than its root's identity.
    let tree = Pointer::in_store(open_dir(path)?)?.filter(|tree| tree.identity.as_bytes() == name);
    let is_orphan = tree.is_some_and(|tree| {
        RootDir::at(&tree.path).map_or_else(|error| is_absent(&error), |root| root.identity != tree.identity)
    });
    let lock = is_orphan.then(|| unless(Errno::NOENT, try_lock(&path.join(LOG)))).transpose()?;
    let Some(_lock) = lock.flatten().flatten() else { return Ok(()) };

    let mut has_history = false;
    for (name, life) in [(HISTORY, KEPT_FOR), (ROOTS_HISTORY, KEPT_FOR), (DISCARDED, DAY), (ROOTS_DISCARDED, DAY)] {
        let oldest = Timestamp::from(SystemTime::now() - life);
        let Some(history) = store.lookup(name.as_bytes())? else { continue };
        // An entry's name is its number. The files beside the entries mean nothing without them.
        for name in history.names()?.iter().filter(|name| name.first().is_some_and(u8::is_ascii_digit)) {
            match history.lookup(name)? {
                Some(entry) if entry.stat.mtime < oldest => discard(&history, &entry, trash)?,
                _ => has_history = true,
            }
        }
    }
    let holds_nothing = |name: &[u8]| match str::from_utf8(name).unwrap_or_default() {
        STASH | RESCUED => holds_no_files(&store, name),
        MARKER | TREE | GITIGNORE | LOG | CLAIMING | NEW => Ok(true),
        HISTORY | ROOTS_HISTORY | DISCARDED | ROOTS_DISCARDED => Ok(true),
        name => Ok(DAEMONS.contains(&name) || name == super::READ_SOCKET),
    };
    if !has_history && store.all_names::<Error>(holds_nothing)? && idle::is_idle(&store.own_dir(LOG.as_bytes())?)? {
        discard(top, &store, trash)?;
    }
    Ok(())
}

/// Whether the directory `name` is missing, or holds at most empty directories.
pub(super) fn holds_no_files(store: &Obj, name: &[u8]) -> Result<bool> {
    let Some(dir) = store.lookup(name)? else { return Ok(true) };
    dir.all_names::<Error>(|name| dir.lookup(name)?.filter(Obj::is_dir).map_or(Ok(false), |sub| Ok(sub.is_empty()?)))
}

/// Takes `obj` out of `dir`: a directory goes to the trash, and anything else is deleted.
pub(super) fn discard(dir: &Obj, obj: &Obj, trash: &Obj) -> Result<()> {
    if !obj.is_dir() {
        return Ok(dir.node.unlink(&obj.trail.name)?);
    }
    if obj.stat.mode & 0o700 != 0o700 {
        obj.node.chmod(0o700)?;
    }
    let name = Id::of(&obj.stat).to_string();
    Ok(dir.node.rename(&obj.trail.name, &*trash.node, name.as_bytes(), RenameFlag::NoReplace)?)
}

/// Empties the trash while `go_on` allows, and returns whether it finished. Each subdirectory moves up into the trash,
/// so depth costs no stack or descriptors.
pub(super) fn empty(trash: &Obj, go_on: &dyn Fn() -> bool) -> Result<bool> {
    loop {
        let names = trash.names()?;
        if names.is_empty() {
            return Ok(true);
        }
        for name in names {
            let dir = trash.own_dir(&name)?;
            let take = |name: &[u8]| dir.lookup(name)?.map_or(Ok(()), |obj| discard(&dir, &obj, trash));
            if !dir.all_names::<Error>(|name| take(name).map(|()| go_on()))? {
                return Ok(false);
            }
            trash.node.remove_dir(&name)?;
        }
    }
}
