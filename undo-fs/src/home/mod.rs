//! The directory `.undo/`, and the marker that says which format and which tree it belongs to.

mod access;
mod idle;
pub(crate) mod owner;
mod probe;
mod watch;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use undo_wal::storage::Storage;

use crate::disk::Disk;
use crate::error::unless;
use crate::format::key::Id;
use crate::namespace::object::Obj;
use crate::{Error, FileType, RenameFlag, Result};
pub use access::explain_denial;
pub(crate) use watch::Watch;

/// The name of the store's own directory in the root.
pub const STORE_DIR: &str = ".undo";
const MARKER: &str = "format";
const GITIGNORE: &str = ".gitignore";
const LOG: &str = "log";
const STASH: &str = "stash";
const CHECKPOINT: &str = "checkpoint";
/// It stands while the marker may be visible and not yet durable.
const CLAIMING: &str = "claiming";
const VERSION: u32 = 2;
const WAY_OUT: &str = "to keep the tree as it is now, move .undo out of it; .undo/stash holds what was removed";

/// The nearest directory from `dir` upward that has a store. `dir` should be absolute and free of symlinks.
pub fn find_root(dir: &Path) -> Option<PathBuf> {
    // Another user's store cannot be looked into, and still counts.
    let has_store =
        |dir: &&Path| dir.join(STORE_DIR).is_dir() && dir.join(STORE_DIR).join(MARKER).try_exists().unwrap_or(true);
    dir.ancestors().find(has_store).map(Into::into)
}

/// Whether `dir` has a store. What keeps this from finding out stops the caller's next call too.
pub(crate) fn is_root(dir: &Obj) -> bool {
    dir.node.lookup(STORE_DIR.as_bytes()).is_ok_and(|(home, _)| home.lookup(MARKER.as_bytes()).is_ok())
}

fn is_segment(name: &str) -> bool {
    name.ends_with(".seg")
}

/// Whether the store gives files in the log's directory such a name.
fn is_logs_own(name: &str) -> bool {
    is_segment(name) || name.ends_with(".run") || name.ends_with(".tmp") || [CHECKPOINT, "ballast"].contains(&name)
}

fn vacant_marker() -> String {
    format!("undo-store {VERSION}\nvacant\n")
}

/// What the marker says of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    Current,
    /// It is this tree's, in an earlier format.
    Outdated,
    /// It is missing, or came with a copy of another tree.
    Foreign,
    /// The store was idle and has changed owners. What is left of its log counts for nothing.
    Vacant,
}

#[derive(Debug)]
pub(crate) struct Home {
    pub(crate) root: Obj,
    pub(crate) dir: Obj,
    /// A simulated disk has none.
    pub(crate) watch: Option<Arc<Watch>>,
}

impl Home {
    pub(crate) fn open(disk: &dyn Disk) -> Result<Home> {
        let node = disk.root();
        node.pin_identity()?;
        let root = Obj::top(node.clone(), node.stat()?, Id::ROOT, b"");
        let Obj { node, stat, .. } = root.own_dir(STORE_DIR.as_bytes())?;
        Ok(Home { root, dir: Obj::top(node, stat, Id::of(&stat), STORE_DIR.as_bytes()), watch: None })
    }

    /// Fails if recovery would not find the log or the stash. Call it before a change or an acknowledgement.
    pub(crate) fn must_exist(&self) -> Result<()> {
        match &self.watch {
            Some(watch) => watch.check(),
            None if self.dir.node.stat()?.nlink == 0 => Err(Error::Missing(STORE_DIR.into())),
            None => Ok(()),
        }
    }

    fn has_stash(&self) -> Result<bool> {
        let stash = self.dir.lookup(STASH.as_bytes())?;
        stash.map_or(Ok(false), |stash| stash.all_names(|_| Ok(false)).map(|is_empty| !is_empty))
    }

    pub(crate) fn stash(&self) -> Result<Obj> {
        self.dir.own_dir(STASH.as_bytes())
    }

    /// What the marker of this very tree says.
    fn own_marker(&self, version: u32) -> String {
        format!("undo-store {version}\nroot {}\n", Id::of(&self.root.stat))
    }

    /// Checks what can be checked before the log is opened.
    pub(crate) fn check(&self, log: &dyn Storage) -> Result<Marker> {
        let has_log = log.list()?.iter().any(|name| is_segment(name));
        let mut text = vec![0; 256];
        let marker = self.dir.lookup(MARKER.as_bytes())?.filter(|marker| marker.stat.kind == FileType::File);
        let len = marker.as_ref().map_or(Ok(0), |marker| marker.node.open(false)?.read_at(&mut text, 0))?;
        let text = String::from_utf8_lossy(&text[..len]);
        let version = text.lines().next().and_then(|line| line.strip_prefix("undo-store ")?.parse::<u32>().ok());
        if let Some(version) = version.filter(|&version| version > VERSION) {
            return Err(undo_txn::Error::Version { file: format!("{STORE_DIR}/{MARKER}"), version }.into());
        }
        let is_vacant = text == vacant_marker();
        if (!has_log || is_vacant) && (marker.is_some() && !is_vacant || self.has_stash()?) {
            return Err(Error::Refused(format!(
                "the log in {STORE_DIR}/log is missing, so unfinished work cannot be undone; {WAY_OUT}"
            )));
        }
        Ok(match (1..=VERSION).find(|&version| text == self.own_marker(version)) {
            Some(VERSION) => Marker::Current,
            Some(_) => Marker::Outdated,
            None if is_vacant => Marker::Vacant,
            None => Marker::Foreign,
        })
    }

    /// Makes the store this tree's, in the present format, if it is new, a copy or outdated.
    pub(crate) fn take_tree(&self, disk: &dyn Disk, is_unfinished_copy: bool) -> Result<()> {
        if is_unfinished_copy {
            return Err(Error::Refused(format!(
                "this is a copy of a tree with unfinished transactions, and undo cannot tell the copied files apart; \
                 finish them in the original and copy it again, or, {WAY_OUT}"
            )));
        }
        self.dir.own_dir(CLAIMING.as_bytes())?;
        // The marker promises a log, so the log's directory is durable first.
        sync(disk, &self.root)?;
        sync(disk, &self.dir)?;
        self.write_marker(disk, &self.own_marker(VERSION), None)?;
        self.finish_marker(disk)
    }

    /// Replaces the marker in one step. It is durable once the store's directory is synced.
    fn write_marker(&self, disk: &dyn Disk, marker: &str, owner: Option<u32>) -> Result<()> {
        for (name, text) in [(GITIGNORE, "*\n"), (MARKER, marker)] {
            let (dir, file) = (&*self.dir.node, self.dir.node.make_file(0o600)?);
            file.write_at(text.as_bytes(), 0)?;
            unless(Errno::NOENT, dir.unlink(b"new"))?;
            owner.map_or(Ok(()), |owner| file.chown(Some(owner), None))?;
            disk.sync(std::slice::from_ref(&file))?;
            dir.link(b"new", &*file)?;
            dir.rename(b"new", dir, name.as_bytes(), RenameFlag::Replace)?;
        }
        Ok(())
    }

    /// Deletes the log of a vacant store.
    pub(crate) fn discard_log(&self, disk: &dyn Disk, log: &dyn Storage) -> Result<()> {
        let names: Vec<String> = log.list()?.into_iter().filter(|name| is_logs_own(name)).collect();
        if !names.is_empty() {
            // The marker that promised a log must not come back without it.
            sync(disk, &self.dir)?;
        }
        Ok(names.iter().try_for_each(|name| log.remove(name))?)
    }

    /// Refuses a filesystem on which undo could not work. A store that was only just begun is then removed.
    pub(crate) fn probe(&self, log: &dyn Storage) -> Result<()> {
        let probed = probe::probe(&self.dir);
        if probed.is_err() && self.dir.names()? == [LOG.as_bytes()] && log.list()?.is_empty() {
            self.dir.node.remove_dir(LOG.as_bytes())?;
            self.root.node.remove_dir(STORE_DIR.as_bytes())?;
        }
        probed
    }

    /// Makes the marker durable, if its writer has not got that far. Work must not be logged in a tree that can lose it.
    pub(crate) fn finish_marker(&self, disk: &dyn Disk) -> Result<()> {
        if self.dir.lookup(CLAIMING.as_bytes())?.is_some() {
            sync(disk, &self.dir)?;
            self.dir.node.remove_dir(CLAIMING.as_bytes())?;
        }
        Ok(())
    }
}

fn sync(disk: &dyn Disk, obj: &Obj) -> std::io::Result<()> {
    if disk.sync(std::slice::from_ref(&obj.node))? { Ok(()) } else { disk.sync_everything() }
}
