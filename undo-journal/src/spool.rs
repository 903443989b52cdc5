//! The directory in which stretches wait to become entries, and recordings have their sockets.
//!
//! | name | is |
//! |---|---|
//! | `TOKEN.socket` | Where a recording [listens](crate::control). While it lives, it locks byte `TOKEN` of the directory |
//! | `TOKEN.N.open/` | Its Nth stretch, which has not ended, and may not have begun |
//! | `durable` | There once the directories above the spool have been synced |
//! | `TOKEN.TIME.ended/` | A stretch that ended so many nanoseconds after 1970 |

use std::io::{Error, ErrorKind, Result};
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;
use undo_disk::{Backend, Disk, Id, Linux, Obj, Syncer, Unsynced, unless};
use undo_state::Timestamp;

use crate::journal::JOURNAL;

/// Its name among the entries of history.
const NAME: &[u8] = b"recorded";
const DURABLE: &[u8] = b"durable";

/// One user's stretches and recordings on one root.
#[derive(Clone, Debug)]
pub struct Spool {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) root: Obj,
    pub(crate) dir: Obj,
    /// The store's directory and that of history, unless they are known to hold the spool durably.
    pub(crate) made_in: Vec<Obj>,
}

pub(crate) fn nanoseconds(time: Timestamp) -> u64 {
    (time.sec.max(0) as u64).saturating_mul(1_000_000_000).saturating_add(time.nsec.into())
}

/// The token of the recording that a name of the spool belongs to, and the rest of the name.
pub(crate) fn parse(name: &[u8]) -> Option<(u64, &str)> {
    let (token, rest) = str::from_utf8(name).ok()?.split_once('.')?;
    Some((token.parse().ok()?, rest))
}

/// The root's disk, and its store's directory.
fn reach(root: &Path) -> Result<(Arc<dyn Disk>, Obj)> {
    let disk = Linux::open(root, Backend::Sync)?;
    let (node, stat) = disk.open_dir(&undo_home::store_dir(disk.path())?)?;
    Ok((Arc::new(disk), Obj::top(node, stat, Id::of(&stat), undo_home::STORE_DIR.as_bytes())))
}

impl Spool {
    /// The spool in `archive`, the directory of entries, if it has one.
    pub fn within(disk: &Arc<dyn Disk>, archive: &Obj) -> Result<Option<Spool>> {
        let Some(dir) = archive.lookup(NAME)?.filter(|dir| dir.is_dir() && dir.stat.uid == disk.uid()) else {
            return Ok(None);
        };
        let root = Obj::top(disk.root(), disk.root().stat()?, Id::ROOT, b"");
        Ok(Some(Spool { disk: disk.clone(), root, dir, made_in: Vec::new() }))
    }

    /// The spool of `root`, if anything has been recorded there. The store need not be open.
    pub fn find(root: &Path) -> Result<Option<Spool>> {
        let history = undo_home::history_of(rustix::process::geteuid().as_raw());
        if !undo_home::store_dir(root)?.join(history).join(undo_disk::path_of(NAME)).try_exists()? {
            return Ok(None);
        }
        let (disk, store) = reach(root)?;
        store.lookup(history.as_bytes())?.map_or(Ok(None), |archive| Spool::within(&disk, &archive))
    }

    /// The spool of `root`, made if need be. The root must have a store, which need not be open.
    pub fn make(root: &Path) -> Result<Spool> {
        let (disk, store) = reach(root)?;
        let archive = store.own_dir(undo_home::history_of(disk.uid()).as_bytes())?;
        let anothers = || Error::new(ErrorKind::PermissionDenied, "its history belongs to another user");
        if archive.stat.uid != disk.uid() {
            return Err(anothers());
        }
        unless(Errno::EXIST, archive.node.make_dir(NAME, 0o700))?;
        let spool = Spool::within(&disk, &archive)?.ok_or_else(anothers)?;
        let is_new = spool.dir.lookup(DURABLE)?.is_none();
        Ok(Spool { made_in: if is_new { vec![store, archive] } else { Vec::new() }, ..spool })
    }

    /// Whether nothing has been recorded on this root before.
    pub fn is_new(&self) -> bool {
        !self.made_in.is_empty()
    }

    /// Call it after a sync that has taken in what [`Spool::touch`] noted.
    pub(crate) fn note_synced(&self) -> Result<()> {
        let mark = || unless(Errno::EXIST, self.dir.node.make_symlink(DURABLE, b"."));
        self.is_new().then(mark).transpose().map(drop)
    }

    /// Removes the spool if it has neither stretches nor recordings.
    pub fn remove_if_empty(self) -> Result<()> {
        if self.dir.names()? == [DURABLE] {
            unless(Errno::NOENT, self.dir.node.unlink(DURABLE))?;
        }
        unless(Errno::NOTEMPTY, self.dir.node.lookup(b"..")?.0.remove_dir(NAME)).map(drop)
    }

    /// The root's absolute path.
    pub fn root(&self) -> &Path {
        self.disk.path()
    }

    pub(crate) fn touch(&self, syncer: &Syncer, unsynced: &mut Unsynced) {
        self.made_in.iter().chain([&self.dir]).for_each(|dir| syncer.touch(unsynced, dir));
    }

    pub(crate) fn is_alive(&self, token: u64) -> Result<bool> {
        self.dir.node.has_byte_lock(token)
    }

    /// The stretches that have ended, or whose recordings have died: the times of their last changes, in nanoseconds, and
    /// their names. The oldest is first.
    pub fn ended(&self) -> Result<Vec<(u64, Vec<u8>)>> {
        let mut ended = Vec::new();
        for name in self.dir.names()? {
            let Some((token, rest)) = parse(&name) else { continue };
            if let Some(time) = rest.strip_suffix(".ended").and_then(|time| time.parse().ok()) {
                ended.push((time, name));
            } else if rest.ends_with(".open") && !self.is_alive(token)? {
                // Its recording may have ended it, and exited, since the listing.
                let Some(dir) = self.dir.lookup(&name)? else { return self.ended() };
                ended.push((nanoseconds(dir.lookup(JOURNAL)?.unwrap_or(dir).stat.mtime), name));
            }
        }
        ended.sort_unstable();
        Ok(ended)
    }
}
