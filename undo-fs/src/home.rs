//! The directory `.undo/`, and the marker that says which format and which tree it belongs to.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::disk::Disk;
use crate::error::unless;
use crate::key::Id;
use crate::object::Obj;
use crate::{Error, RenameFlag, Result};

/// The name of the store's own directory in the root.
pub const STORE_DIR: &str = ".undo";
const MARKER: &str = "format";
/// It stands while the marker may be visible and not yet durable.
const CLAIMING: &[u8] = b"claiming";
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

/// What the marker says of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    Current,
    /// It is this tree's, in an earlier format.
    Outdated,
    /// It is missing, or came with a copy of another tree.
    Foreign,
}

#[derive(Debug)]
pub(crate) struct Home {
    pub(crate) root: Obj,
    pub(crate) dir: Obj,
}

impl Home {
    pub(crate) fn open(disk: &dyn Disk) -> Result<Home> {
        let node = disk.root();
        node.settle()?;
        let root = Obj::top(node.clone(), node.stat()?, Id::ROOT, b"");
        let Obj { node, stat, .. } = root.own_dir(STORE_DIR.as_bytes())?;
        Ok(Home { root, dir: Obj::top(node, stat, Id::of(&stat), STORE_DIR.as_bytes()) })
    }

    /// A log that has been deleted still takes writes, and no recovery would find them.
    pub(crate) fn must_exist(&self) -> Result<()> {
        if self.dir.node.stat()?.nlink == 0 { Err(Error::Missing(STORE_DIR.into())) } else { Ok(()) }
    }

    pub(crate) fn stash(&self) -> Result<Obj> {
        self.dir.own_dir(b"stash")
    }

    /// What the marker of this very tree says.
    fn own_marker(&self, version: u32) -> String {
        format!("undo-store {version}\nroot {}\n", Id::of(&self.root.stat))
    }

    /// Checks what can be checked before the log is opened.
    pub(crate) fn check(&self, has_log: bool) -> Result<Marker> {
        let mut text = vec![0; 256];
        let marker = self.dir.lookup(MARKER.as_bytes())?;
        let len = marker.as_ref().map_or(Ok(0), |marker| marker.node.open(false)?.read_at(&mut text, 0))?;
        let text = String::from_utf8_lossy(&text[..len]);
        let version = text.lines().next().and_then(|line| line.strip_prefix("undo-store ")?.parse::<u32>().ok());
        if let Some(version) = version.filter(|&version| version > VERSION) {
            return Err(undo_txn::Error::Version { file: format!("{STORE_DIR}/{MARKER}"), version }.into());
        }
        let has_stash =
            || self.dir.lookup(b"stash")?.map_or(Ok(false), |stash| stash.all_names(|_| Ok(false)).map(|empty| !empty));
        if !has_log && (marker.is_some() || has_stash()?) {
            return Err(Error::Refused(format!(
                "the log in {STORE_DIR}/log is missing, so unfinished work cannot be undone; {WAY_OUT}"
            )));
        }
        Ok(match (1..=VERSION).find(|&version| text == self.own_marker(version)) {
            Some(VERSION) => Marker::Current,
            Some(_) => Marker::Outdated,
            None => Marker::Foreign,
        })
    }

    /// Makes the store this tree's, in the present format, if it is new, a copy or outdated.
    pub(crate) fn claim(&self, disk: &dyn Disk, is_unfinished_copy: bool) -> Result<()> {
        if is_unfinished_copy {
            return Err(Error::Refused(format!(
                "this is a copy of a tree with unfinished transactions, and undo cannot tell the copied files apart; \
                 finish them in the original and copy it again, or, {WAY_OUT}"
            )));
        }
        self.dir.own_dir(CLAIMING)?;
        // The marker promises a log, so the log's directory is durable first.
        sync(disk, &self.root)?;
        sync(disk, &self.dir)?;
        for (name, text) in [(".gitignore", "*\n".into()), (MARKER, self.own_marker(VERSION))] {
            let (dir, file) = (&*self.dir.node, self.dir.node.make_file(0o600)?);
            file.write_at(text.as_bytes(), 0)?;
            disk.sync(std::slice::from_ref(&file))?;
            unless(Errno::NOENT, dir.unlink(b"new"))?;
            dir.link(b"new", &*file)?;
            dir.rename(b"new", dir, name.as_bytes(), RenameFlag::Replace)?;
        }
        self.finish_claim(disk)
    }

    /// Makes the marker durable, if a claim has not got that far. Work must not be logged in a tree that can lose it.
    pub(crate) fn finish_claim(&self, disk: &dyn Disk) -> Result<()> {
        if self.dir.lookup(CLAIMING)?.is_some() {
            sync(disk, &self.dir)?;
            self.dir.node.remove_dir(CLAIMING)?;
        }
        Ok(())
    }
}

fn sync(disk: &dyn Disk, obj: &Obj) -> std::io::Result<()> {
    if disk.sync(std::slice::from_ref(&obj.node))? { Ok(()) } else { disk.sync_everything() }
}
