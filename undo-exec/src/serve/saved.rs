//! What the store has saved of each object that the command has made or altered.

use foldhash::HashMap;
use undo_fs::external::{Extent, Identity};

use crate::stat::Stat;

/// How much of an object undo can already restore.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Saved {
    pub(super) is_made: bool,
    /// Whether it is known which process was the first to write the older file.
    pub(super) has_writer: bool,
    /// Whether the store expects no further write.
    pub(super) is_vouched: bool,
    content: bool,
    time: bool,
    mode: bool,
    user: bool,
    group: bool,
}

impl Saved {
    pub(super) const MADE: Saved = Saved {
        is_made: true,
        has_writer: false,
        is_vouched: false,
        content: true,
        time: true,
        mode: true,
        user: true,
        group: true,
    };

    pub(super) fn has_content(self) -> bool {
        self.content
    }

    /// The flag that says whether `extent` is saved. Xattrs have none: the store is asked each time.
    pub(super) fn flag(&mut self, extent: &Extent) -> Option<&mut bool> {
        match extent {
            Extent::Content => Some(&mut self.content),
            Extent::Time => Some(&mut self.time),
            Extent::Mode => Some(&mut self.mode),
            Extent::User => Some(&mut self.user),
            Extent::Group => Some(&mut self.group),
            _ => None,
        }
    }

    pub(super) fn covers(mut self, extent: &Extent) -> bool {
        self.is_made || self.content && *extent == Extent::Time || self.flag(extent).is_some_and(|flag| *flag)
    }
}

/// What is saved of each object. There can be millions, so the key has no padding. A hash table is one allocation,
/// which goes back to the system before the commit needs its own memory.
#[derive(Debug, Default)]
pub(super) struct SavedObjects(HashMap<[[u8; 8]; 2], Saved>);

/// The key of `object`. It includes the birth time, since the layers of an overlay may repeat an inode number.
fn key(object: Identity) -> [[u8; 8]; 2] {
    let born = object.born.sec.wrapping_mul(1_000_000_000).wrapping_add(object.born.nsec.into());
    [object.ino.to_ne_bytes(), born.to_ne_bytes()]
}

impl SavedObjects {
    pub(super) fn get(&self, object: &Stat) -> Saved {
        self.0.get(&key(object.identity())).copied().unwrap_or_default()
    }

    pub(super) fn get_mut(&mut self, object: &Stat) -> &mut Saved {
        self.0.entry(key(object.identity())).or_default()
    }

    pub(super) fn note_vouched(&mut self, file: Identity) {
        self.0.entry(key(file)).or_default().is_vouched = true;
    }

    pub(super) fn remove(&mut self, object: &Stat) {
        self.0.remove(&key(object.identity()));
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
