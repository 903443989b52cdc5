//! Where a store lives, and who may open it.
//!
//! A *root* is a directory that transactions work in, and its *store* is the directory that holds what undo needs. That
//! is the root's `.undo`, or lies outside the root, which then names it in an xattr. This crate finds a root's store,
//! places a new one, checks its marker and its owner, and sets it aside or clears it away. It acts on nothing that the
//! log says, and only asks whether any work is unfinished.
//!
//! ```
//! # let top = tempfile::tempdir()?;
//! # let root = top.path().canonicalize()?;
//! assert!(!undo_home::has_store(&root)?);
//! assert_eq!(undo_home::store_dir(&root)?, root.join(undo_home::STORE_DIR));
//! assert_eq!(undo_home::find_root(&root.join("src")), None);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The items that are hidden from this page are for `undo-tree` and `undo-fs`, which open stores.

mod access;
mod claim;
mod detach;
mod error;
mod holder;
mod idle;
mod inventory;
mod links;
mod neighbours;
#[doc(hidden)]
pub mod owner;
mod placement;
mod pointer;
mod probe;
mod reach;
mod reserve;
mod site;
mod sweep;
mod unused;
mod watch;
mod work_tree;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use undo_disk::{Disk, Id, Linux, Obj, RenameFlag};
use undo_state::FileType;
use undo_txn::{Phase, TransactionStatus};
use undo_wal::storage::Storage;

use crate::error::unless;
pub use access::explain_denial;
pub use claim::Claim;
pub use detach::{Detached, detach};
pub use error::{Error, Result};
pub use holder::holder;
pub use inventory::{Emptied, StoreInfo};
use links::Outside;
#[doc(hidden)]
pub use neighbours::must_not_be_anothers;
#[doc(hidden)]
pub use placement::Placement;
#[doc(hidden)]
pub use reach::Reach;
pub use reserve::SpaceReserve;
pub use site::{discarded_dir, find_root, has_store, root_of_store_around, store_dir};
#[doc(hidden)]
pub use sweep::sweep_beside;
pub use unused::{hide_links_in_empty_root, remove_unused_store};
#[doc(hidden)]
pub use watch::Watch;
pub use work_tree::work_tree_around;

/// The name in the root of the store's own directory, or of the folder of links to it: see [`store_dir`].
pub const STORE_DIR: &str = ".undo";
const MARKER: &str = "format";
const GITIGNORE: &str = ".gitignore";
const IGNORE_ALL: &str = "*\n";
const LOG: &str = "log";
const STASH: &str = "stash";
const RESCUED: &str = "rescued";
/// The entries of history, which stay with the root's owner when root takes the store over.
const HISTORY: &str = "history";
/// The entries that root has made, which stay root's whoever comes to own the tree.
const ROOTS_HISTORY: &str = "history.root";
/// What rollbacks have displaced, and history does not have. Root has a directory of its own, as it does for history.
const DISCARDED: &str = "discarded";
const ROOTS_DISCARDED: &str = "discarded.root";
/// The files that a daemon has in the store's directory while it runs, and leaves behind if it is killed.
const DAEMONS: [&str; 2] = ["daemon", "socket"];
/// The socket in the store's directory on which a process that has the store open, and is no daemon, may serve reads.
pub const READ_SOCKET: &str = "reads";
/// The temporary name of a file in the store's directory, before a rename gives it its own.
const NEW: &str = "new";
/// The files in the log's directory that hold space for undo: the part that is always kept, and the rest.
#[doc(hidden)]
pub const BALLAST: [&str; 2] = ["ballast", "ballast.more"];
const CHECKPOINT: &str = "checkpoint";
/// A directory that exists while the marker may be visible and not yet durable.
const CLAIMING: &str = "claiming";
const VERSION: u32 = 3;
const WAY_OUT: &str = "to keep the tree as it is now, run `undo-bin detach`";

/// Whether the transaction is aborted or prepared, and so has left changes in the tree that are not committed.
#[doc(hidden)]
pub fn is_unfinished(txn: &TransactionStatus) -> bool {
    matches!(txn.phase, Phase::Aborted | Phase::Prepared)
}

fn unfinished_copy() -> Error {
    Error::Refused(format!(
        "this is a copy of a tree with unfinished transactions, and undo cannot tell the copied files apart; \
         finish them in the original and copy it again, or, {WAY_OUT}"
    ))
}

fn top_of(disk: &dyn Disk) -> Result<Obj> {
    let node = disk.root();
    node.pin_identity()?;
    Ok(Obj::top(node.clone(), node.stat()?, Id::ROOT, b""))
}

/// A store's directory outside the root. Paths within it are still told as `.undo/…`, which leads there.
fn open_outside(disk: &Linux, store: &Path) -> Result<Obj> {
    let (node, stat) = disk.open_dir(store)?;
    Ok(Obj::top(node, stat, Id::of(&stat), STORE_DIR.as_bytes()))
}

fn is_segment(name: &str) -> bool {
    name.ends_with(".seg")
}

/// Whether the store gives files in the log's directory such a name.
fn is_logs_own(name: &str) -> bool {
    is_segment(name)
        || name.ends_with(".run")
        || name.ends_with(".tmp")
        || name.strip_suffix(".soft").unwrap_or(name) == CHECKPOINT
        || BALLAST.contains(&name)
}

fn vacant_marker(version: u32) -> String {
    format!("undo-store {version}\nvacant\n")
}

/// What the marker says of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Marker {
    Current,
    /// The marker is this tree's, in an earlier format.
    Outdated,
    /// The marker is missing, or came with a copy of another tree.
    Foreign,
    /// The store was idle and has changed owners. What is left of its log counts for nothing.
    Vacant,
}

#[derive(Debug)]
#[doc(hidden)]
pub struct Home {
    pub root: Obj,
    pub dir: Obj,
    /// `None` on a simulated disk.
    pub watch: Option<Arc<Watch>>,
    /// `None` if the store is in the tree.
    pub outside: Option<Outside>,
    pub reach: Reach,
}

impl Home {
    /// The store in the tree, whose directory is made if need be.
    pub fn open(disk: &dyn Disk) -> Result<Home> {
        let root = top_of(disk)?;
        Ok(root.own_dir(STORE_DIR.as_bytes()).map(|dir| Home::in_tree(root, dir))?)
    }

    fn in_tree(root: Obj, Obj { node, stat, .. }: Obj) -> Home {
        let dir = Obj::top(node, stat, Id::of(&stat), STORE_DIR.as_bytes());
        Home { root, dir, watch: None, outside: None, reach: Reach::default() }
    }

    /// The root's store wherever it lies. A new one goes where `placement` says.
    pub fn find(disk: &Linux, placement: &Placement) -> Result<Home> {
        let (outside, root) = (placement.settle(disk)?, top_of(disk)?);
        let Some(path) = outside else {
            return match root.lookup(STORE_DIR.as_bytes())? {
                Some(dir) if dir.is_dir() => Ok(Home::in_tree(root, dir)),
                Some(_) => Err(Error::Io(Errno::NOTDIR.into()).at(STORE_DIR)),
                None => Err(Error::Missing(STORE_DIR.into())),
            };
        };
        let dir = open_outside(disk, &path)?;
        let outside = Outside::open(disk.path(), &root, path, &dir)?;
        Ok(Home { root, dir, watch: None, outside: Some(outside), reach: Reach::default() })
    }

    /// The store's directory, for a root that is at `root`.
    pub fn path(&self, root: &Path) -> PathBuf {
        self.outside.as_ref().map_or_else(|| root.join(STORE_DIR), |outside| outside.path().into())
    }

    /// For a store that has just been opened: if it lies outside, readies its directory and records the root's path.
    pub fn note_root(&self, root: &Path) {
        let Some(outside) = &self.outside else { return };
        // A failure is only logged: undo needs neither `rescued` nor the root's path, and may have to run on a full
        // disk.
        if let Err(error) = self.dir.own_dir(RESCUED.as_bytes()).and_then(|_| outside.note_root(root)) {
            tracing::warn!(%error, store = ?outside.path(), "the store's directory cannot be brought up to date");
        }
    }

    /// Fails if recovery would not find the log or the stash. Call it before a change or an acknowledgement.
    pub fn must_exist(&self) -> Result<()> {
        self.must_have_existed(std::time::Duration::ZERO)
    }

    /// [`Home::must_exist`], unless that has passed within `grace`.
    pub fn must_have_existed(&self, grace: std::time::Duration) -> Result<()> {
        match &self.watch {
            Some(watch) => watch.check(grace),
            None if self.dir.node.stat()?.nlink == 0 => Err(Error::Missing(STORE_DIR.into())),
            None => Ok(()),
        }
    }

    fn has_stash(&self) -> Result<bool> {
        let stash = self.dir.lookup(STASH.as_bytes())?;
        stash.map_or(Ok(false), |stash| Ok(stash.is_empty().map(|is_empty| !is_empty)?))
    }

    pub fn stash(&self) -> Result<Obj> {
        Ok(self.dir.own_dir(STASH.as_bytes())?)
    }

    /// What the marker of this very tree says.
    fn own_marker(&self, version: u32) -> String {
        format!("undo-store {version}\nroot {}\n", Id::of(&self.root.stat))
    }

    /// Checks what can be checked before the log is opened.
    pub fn check(&self, log: &dyn Storage) -> Result<Marker> {
        let has_log = log.list()?.iter().any(|name| is_segment(name));
        let mut text = vec![0; 256];
        let marker = self.dir.lookup(MARKER.as_bytes())?.filter(|marker| marker.stat.kind == FileType::File);
        let len = marker.as_ref().map_or(Ok(0), |marker| marker.node.open(false)?.read_at(&mut text, 0))?;
        let text = String::from_utf8_lossy(&text[..len]);
        let version = text.lines().next().and_then(|line| line.strip_prefix("undo-store ")?.parse::<u32>().ok());
        if let Some(version) = version.filter(|&version| version > VERSION) {
            return Err(undo_txn::Error::Version { file: format!("{STORE_DIR}/{MARKER}"), version }.into());
        }
        let is_vacant = (1..=VERSION).any(|version| text == vacant_marker(version));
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
    pub fn take_tree(&self, disk: &dyn Disk, is_unfinished_copy: bool) -> Result<()> {
        if is_unfinished_copy {
            return Err(unfinished_copy());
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
        for (name, text) in [(GITIGNORE, IGNORE_ALL), (MARKER, marker)] {
            let (dir, file) = (&*self.dir.node, self.dir.node.make_file(0o600)?);
            file.write_at(text.as_bytes(), 0)?;
            unless(Errno::NOENT, dir.unlink(NEW.as_bytes()))?;
            owner.map_or(Ok(()), |owner| file.chown(Some(owner), None))?;
            disk.sync(std::slice::from_ref(&file))?;
            dir.link(NEW.as_bytes(), &*file)?;
            dir.rename(NEW.as_bytes(), dir, name.as_bytes(), RenameFlag::Replace)?;
        }
        Ok(())
    }

    /// Deletes the log of a vacant store.
    pub fn discard_log(&self, disk: &dyn Disk, log: &dyn Storage) -> Result<()> {
        let names: Vec<String> = log.list()?.into_iter().filter(|name| is_logs_own(name)).collect();
        if !names.is_empty() {
            // The vacant marker is made durable first. Otherwise a crash could bring back the old one, which promises a
            // log.
            sync(disk, &self.dir)?;
        }
        Ok(names.iter().try_for_each(|name| log.remove(name))?)
    }

    /// Refuses a filesystem on which undo could not work. A store that was only just begun is then removed.
    pub fn probe(&self, log: &dyn Storage) -> Result<()> {
        let probed = probe::probe(&self.dir);
        if probed.is_err() && self.outside.is_none() && self.dir.names()? == [LOG.as_bytes()] && log.list()?.is_empty()
        {
            self.dir.node.remove_dir(LOG.as_bytes())?;
            self.root.node.remove_dir(STORE_DIR.as_bytes())?;
        }
        probed
    }

    /// Makes the marker durable, if its writer has not got that far. Work must not be logged in a tree that can lose it.
    pub fn finish_marker(&self, disk: &dyn Disk) -> Result<()> {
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

/// The name of the directory that holds the entries of `user`.
#[doc(hidden)]
pub fn history_of(user: u32) -> &'static str {
    if user == 0 { ROOTS_HISTORY } else { HISTORY }
}

#[doc(hidden)]
pub fn discarded_of(user: u32) -> &'static str {
    if user == 0 { ROOTS_DISCARDED } else { DISCARDED }
}
