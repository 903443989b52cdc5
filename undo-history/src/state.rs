//! Reading the tree as it was before or after an entry.
//!
//! That state is a draft in which all later entries are taken back by force. So what has changed outside history
//! shows as it is now, unless an entry holds the old version.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use undo_fs::FileType;
use undo_fs::archive::{Bearings, Facts, Hashing, Inspector, Outcome};

use crate::apply::{read_patch, verify};
use crate::draft::{Draft, NodeId, ROOT};
use crate::pool::Pool;
use crate::revert::{since, take_back};
use crate::take_back::Workbench;
use crate::{Error, History, Result};

const ENOENT: i32 = 2;
const ENOTDIR: i32 = 20;
const EISDIR: i32 = 21;
const EINVAL: i32 = 22;

/// Which of an entry's two states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The one that its transaction found.
    Before,
    /// The one that its transaction made, also if that was rolled back.
    After,
}

/// The tree at one point of history. No symlink is followed. It is right until the next commit, undo or expiry.
#[derive(Debug)]
pub struct State {
    history: History,
    draft: Draft,
    bearings: Bearings,
    /// The file whose old bytes were last found to be intact.
    verified: Option<NodeId>,
}

impl History {
    /// The tree on one side of entry `id`. It costs as much as that entry and all later ones changed.
    pub fn state(&self, id: u64, side: Side) -> Result<State> {
        let (archive, mut ledger) = (self.store.archive(), self.ledger()?);
        let is_committed = ledger.row(id)?.summary.outcome == Outcome::Committed;
        let mut bench = Workbench::new(archive.inspector(), Pool::new(archive, &ledger, true))?;
        let later = since(&ledger, id.saturating_add(1))?;
        take_back(&mut bench, &mut ledger, &later, &[])?;
        bench.step(id, ledger.row(id)?)?.show_as_sealed()?;
        if is_committed == (side == Side::Before) {
            take_back(&mut bench, &mut ledger, &[id], &[])?;
        }
        Ok(State { history: self.clone(), draft: bench.draft, bearings: Bearings::default(), verified: None })
    }
}

fn refuse<T>(path: &Path, errno: i32) -> Result<T> {
    Err(undo_fs::Error::from(io::Error::from_raw_os_error(errno)).at(path).into())
}

impl State {
    fn on_disk<T>(&mut self, look: impl FnOnce(&mut Draft, &mut Inspector) -> Result<T>) -> Result<T> {
        let mut disk = self.history.store.archive().inspector();
        disk.swap_bearings(&mut self.bearings);
        let found = look(&mut self.draft, &mut disk);
        disk.swap_bearings(&mut self.bearings);
        found
    }

    fn find(&mut self, path: &Path) -> Result<NodeId> {
        let mut node = ROOT;
        for component in path.components().filter(|component| *component != Component::CurDir) {
            let Component::Normal(name) = component else {
                return Err(undo_fs::Error::OutsideRoot("a path must be relative to the root, and cannot hold \"..\"")
                    .at(path)
                    .into());
            };
            if !self.draft.is_dir(node) {
                return refuse(path, ENOTDIR);
            }
            let Some(child) = self.on_disk(|draft, disk| draft.child(disk, node, name.as_bytes(), Hashing::Skip))?
            else {
                return refuse(path, ENOENT);
            };
            node = child;
        }
        Ok(node)
    }

    /// An object's metadata.
    pub fn stat(&mut self, path: impl AsRef<Path>) -> Result<Facts> {
        self.find(path.as_ref()).map(|node| self.draft.facts(node).clone())
    }

    /// A directory's names, in byte order.
    pub fn list(&mut self, path: impl AsRef<Path>) -> Result<Vec<Vec<u8>>> {
        let dir = self.find(path.as_ref())?;
        if !self.draft.is_dir(dir) {
            return refuse(path.as_ref(), ENOTDIR);
        }
        let children = self.on_disk(|draft, disk| draft.children(disk, dir, Hashing::Skip))?;
        Ok(children.into_iter().filter_map(|node| Some(self.draft.nodes[node].place.as_ref()?.1.clone())).collect())
    }

    /// Up to `len` bytes from `offset`, and whether they reach the end. Fails with [`Error::NotKept`] if history does
    /// not have them.
    pub fn read_at(&mut self, path: impl AsRef<Path>, offset: u64, len: usize) -> Result<(Vec<u8>, bool)> {
        let (path, node) = (path.as_ref(), self.find(path.as_ref())?);
        let (object, disk) =
            (&self.draft.objects[self.draft.nodes[node].object], self.history.store.archive().inspector());
        let size = object.facts.size;
        match object.facts.kind {
            FileType::File if object.is_lost && size > 0 => return Err(Error::NotKept(path.into())),
            FileType::File => {}
            kind => return refuse(path, if kind == FileType::Dir { EISDIR } else { EINVAL }),
        }
        if self.verified != Some(node) {
            verify(&self.draft, &disk, node)?;
            self.verified = Some(node);
        }
        let (start, end) = (offset.min(size), offset.saturating_add(len as u64).min(size));
        let mut bytes = match &object.on_disk {
            Some((found, _)) if object.patches.first().is_none_or(|patch| !patch.bytes.is_whole) => {
                disk.read(&self.draft.disk_path(*found), start, (end - start) as usize)?
            }
            _ => Vec::new(),
        };
        let within = |range: &std::ops::Range<u64>| range.start.clamp(start, end)..range.end.clamp(start, end);
        let local = |range: &std::ops::Range<u64>| (range.start - start) as usize..(range.end - start) as usize;
        bytes.resize((end - start) as usize, 0);
        for patch in &object.patches {
            patch
                .bytes
                .holes
                .iter()
                .chain([&(patch.size..u64::MAX)])
                .for_each(|hole| bytes[local(&within(hole))].fill(0));
            for range in patch.bytes.data.iter().map(within).filter(|range| !range.is_empty()) {
                bytes[local(&range)].copy_from_slice(&read_patch(&disk, patch, range.clone())?);
            }
        }
        Ok((bytes, end == size))
    }
}
