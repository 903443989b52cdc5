//! Choosing the files of which an entry also keeps the version that was left in the tree.
//!
//! An entry holds what was displaced. The other version is in the tree, until the next edit. With a copy of it a diff
//! outlives that edit, and history can tell what has changed since.

use std::collections::BTreeMap;

use undo_disk::{Id, PlaceBuf};

use crate::FileType;

const MAX_SIZE: u64 = 1 << 20;
const MAX_FILES: usize = 1000;
const MAX_BYTES: u64 = 16 << 20;
/// The largest git index that is copied: that of a repository of about half a million files.
pub(super) const MAX_GIT_INDEX: u64 = 64 << 20;
const MAX_GIT_INDEXES: usize = 64;

/// Why a file is worth a copy, from the strongest reason to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    /// `git status` rewrites the index, and only the old one can show that nothing else is staged.
    GitIndex,
    Modified,
    Added,
}

/// The copies of one entry.
#[derive(Debug, Default)]
pub(super) struct Written {
    /// The offers, by [`Reason`]. No map grows past `MAX_FILES`, since no more could be admitted.
    offered: [BTreeMap<Id, (PlaceBuf, u64)>; 3],
    indexes: usize,
    files: usize,
    bytes: u64,
}

impl Written {
    /// Offers a file of `size` bytes. `looks_like_an_index` is called only for a file that is named `index`.
    pub(super) fn offer<E>(
        &mut self,
        (id, place, kind, size): (Id, PlaceBuf, FileType, u64),
        mut reason: Reason,
        looks_like_an_index: impl FnOnce() -> Result<bool, E>,
    ) -> Result<(), E> {
        if kind != FileType::File || size == 0 {
            return Ok(());
        } else if *place.name == *b"index" && size <= MAX_GIT_INDEX && looks_like_an_index()? {
            reason = Reason::GitIndex;
        }
        let offered = &mut self.offered[reason as usize];
        if offered.len() < MAX_FILES && (size <= MAX_SIZE || reason == Reason::GitIndex) {
            offered.insert(id, (place, size));
        }
        Ok(())
    }

    /// The files offered since the last call that are within the limits, and their places.
    pub(super) fn admit(&mut self) -> Vec<(Id, PlaceBuf)> {
        let ([indexes, modified, mut added], mut admitted) = (std::mem::take(&mut self.offered), Vec::new());
        for (id, (place, _)) in indexes.into_iter().take(MAX_GIT_INDEXES - self.indexes) {
            self.indexes += 1;
            admitted.push((id, place));
        }
        added.retain(|id, _| !modified.contains_key(id));
        for (id, (place, size)) in modified.into_iter().chain(added) {
            if self.files < MAX_FILES && self.bytes + size <= MAX_BYTES {
                (self.files, self.bytes) = (self.files + 1, self.bytes + size);
                admitted.push((id, place));
            }
        }
        admitted
    }

    /// Whether an offer can no longer be admitted, unless it is of an index.
    pub(super) fn is_full(&self) -> bool {
        self.files == MAX_FILES
    }
}
