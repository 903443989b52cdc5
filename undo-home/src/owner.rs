//! Passing an idle store between root and the owner of its directory.
//!
//! A log never changes hands. Root must not act on records that a user could have written, and a user must not read
//! the old contents of root's files. So the store is *vacated*: its marker is made to say that the log counts for
//! nothing, and whoever opens it next starts a new one.
//!
//! Only a store in the tree changes hands. Its history does not: each of the two has a directory of its own for that.
//!
//! Root trusts a store only if both `.undo` and `.undo/log` are its own, and closed to others' writes. It takes
//! `.undo` first and `log` last, so a crash between the two leaves a store that it still does not trust.

use rustix::io::Errno;
use undo_disk::{Disk, Obj};
use undo_wal::storage::Storage;

use crate::error::unless;
use crate::idle::is_idle;
use crate::watch::Watch;
use crate::{
    CLAIMING, DAEMONS, DISCARDED, Error, GITIGNORE, HISTORY, Home, LOG, MARKER, Marker, RESCUED, ROOTS_DISCARDED,
    ROOTS_HISTORY, Result, STASH, STORE_DIR, is_segment,
};

/// An empty directory, which says that root has handed the store over before, and may take it back.
pub(super) const SHARED: &str = "shared";

/// Refuses a process that may neither use the store nor take it over.
pub fn admit(home: &Home, user: u32) -> Result<()> {
    let (owner, roots_owner) = (home.dir.stat.uid, home.root.stat.uid);
    let may_take_over = user == 0 && owner == roots_owner && home.outside.is_none();
    if owner == user || may_take_over && home.dir.lookup(SHARED.as_bytes())?.is_some() {
        return Ok(());
    }
    Err(Error::Refused(super::access::belongs_to(owner, roots_owner, user, home.outside.is_none())))
}

/// For root, with the log locked: makes the store its own, unless it already is. Refuses one that is not idle.
pub fn take_over(home: &Home, disk: &dyn Disk, watch: &Watch) -> Result<()> {
    let (dir, locked) = (home.dir.node.stat()?, watch.log_stat()?);
    let is_roots_alone = |uid, mode: u32| uid == 0 && mode & 0o022 == 0;
    if is_roots_alone(dir.uid, dir.mode) && is_roots_alone(locked.st_uid, locked.st_mode) {
        return Ok(());
    }
    let locked_log = || match home.dir.lookup(LOG.as_bytes())? {
        Some(log) if log.is_dir() && log.stat.ino == locked.st_ino => Ok(log),
        _ => Err(Error::Refused(format!("{STORE_DIR}/{LOG} is not a directory of the store's own"))),
    };
    let has_records = home.check(watch)? != Marker::Vacant && watch.list()?.iter().any(|name| is_segment(name));
    if home.has_stash()? || has_records && !is_idle(&locked_log()?)? {
        return Err(Error::Refused(match dir.uid.max(locked.st_uid) {
            0 => format!(
                "its store has unfinished or held work, and other users may write to it, so root does not act on it; \
                 if you trust them, run `chmod -R go-w {}`",
                home.outside.as_ref().map_or(STORE_DIR.as_ref(), |outside| outside.path()).display()
            ),
            owner => format!(
                "its store belongs to user {owner}, who has unfinished or held work in it, and root does not act on \
                 a user's undo records; as that user, run `undo-bin status`, and commit or roll back what it lists"
            ),
        }));
    }
    give(&home.dir, 0)?;
    // The store's directory is now root's, so no user can swap the log's directory after this lookup.
    let log = locked_log()?;
    vacate(home, disk, 0)?;
    home.stash().and_then(|stash| give(&stash, 0))?;
    home.dir.lookup(RESCUED.as_bytes())?.filter(Obj::is_dir).map_or(Ok(()), |rescued| give(&rescued, 0))?;
    give(&log, 0)
}

/// For a store that is closing: if root has it in another user's directory, and it is idle, gives it to that user.
/// `finish` does what clean-up it can, and says whether nothing is left.
pub fn hand_over(home: &Home, disk: &dyn Disk, finish: impl FnOnce() -> bool) -> Result<()> {
    let Some(watch) = home.watch.as_ref().filter(|_| disk.uid() == 0 && home.outside.is_none()) else { return Ok(()) };
    let owner = home.root.node.stat()?.uid;
    if owner == 0 || !finish() || home.has_stash()? {
        return Ok(());
    }
    home.must_exist()?;
    // The user can rename any directory of root's to `.undo`, so one that holds anything but a store's files is
    // refused.
    let log = home.dir.own_dir(LOG.as_bytes())?;
    let known = [
        MARKER,
        GITIGNORE,
        LOG,
        STASH,
        RESCUED,
        HISTORY,
        ROOTS_HISTORY,
        DISCARDED,
        ROOTS_DISCARDED,
        SHARED,
        CLAIMING,
        super::NEW,
        DAEMONS[0],
        DAEMONS[1],
    ];
    let is_known = |name: &[u8]| Ok(known.iter().chain([&super::READ_SOCKET]).any(|known| known.as_bytes() == name));
    if !home.dir.all_names::<Error>(is_known)? || !watch.list()?.iter().all(|name| super::is_logs_own(name)) {
        return Err(Error::Refused(format!("{STORE_DIR} holds files that are not the store's")));
    }
    give(&home.dir.own_dir(SHARED.as_bytes())?, owner)?;
    vacate(home, disk, owner)?;
    home.discard_log(disk, &**watch)?;
    if let Some(rescued) = home.dir.lookup(RESCUED.as_bytes())?.filter(Obj::is_dir) {
        for name in rescued.names()? {
            rescued.lookup(&name)?.filter(Obj::is_dir).map_or(Ok(()), |dir| give(&dir, owner))?;
        }
        give(&rescued, owner)?;
    }
    [&log, &home.stash()?, &home.dir].into_iter().try_for_each(|dir| give(dir, owner))
}

fn vacate(home: &Home, disk: &dyn Disk, owner: u32) -> Result<()> {
    let mut sockets = DAEMONS.iter().chain([&super::READ_SOCKET]);
    sockets.try_for_each(|name| unless(Errno::NOENT, home.dir.node.unlink(name.as_bytes())).map(drop))?;
    home.write_marker(disk, &super::vacant_marker(super::VERSION), Some(owner))?;
    Ok(super::sync(disk, &home.dir)?)
}

fn give(dir: &Obj, owner: u32) -> Result<()> {
    dir.node.chown(Some(owner), None)?;
    Ok(dir.node.chmod(0o700)?)
}
