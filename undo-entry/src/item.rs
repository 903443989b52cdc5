//! What an entry says. The order and types of these fields are part of the format.

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use undo_disk::BLOCK;
use undo_state::{FileType, Timestamp};

use crate::Facts;

/// How a kept transaction ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The entry holds what the transaction displaced.
    Committed,
    /// The entry holds what the rollback displaced, which is the transaction's work.
    RolledBack,
}

/// How many paths a transaction changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are those of ChangeKind")]
pub struct Counts {
    pub added: u64,
    pub modified: u64,
    pub renamed: u64,
    pub removed: u64,
}

/// What can be known of an entry without reading its items.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// When its transaction ended.
    pub time: Timestamp,
    /// How its transaction ended.
    pub outcome: Outcome,
    /// What was given to `undo_fs::Transaction::keep`.
    pub tag: Vec<u8>,
    /// What was given to `undo_fs::Transaction::set_epilogue`, or nothing.
    pub epilogue: Vec<u8>,
    /// What the transaction did, also if it was rolled back.
    pub counts: Counts,
    /// Each item's number is below this.
    pub items: u32,
    /// The disk space that the entry takes.
    pub bytes: u64,
    /// Whether any of its objects [is built](Object::is_built).
    pub has_built: bool,
    /// Whether it is a recording's, and a power cut may have taken the notes of its last changes.
    pub is_incomplete: bool,
}

/// One of the two states of the tree that a manifest compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// The state that was displaced. For a rollback, that is the transaction's work.
    Before,
    /// The state that was left.
    After,
}

impl When {
    /// The other state.
    pub fn other(self) -> When {
        if self == When::Before { When::After } else { When::Before }
    }
}

impl Outcome {
    /// The state that the transaction found, and the one that it made.
    pub fn found_and_made(self) -> [When; 2] {
        if self == Outcome::Committed { [When::Before, When::After] } else { [When::After, When::Before] }
    }
}

/// One name of one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    /// Where it was, unless it is new.
    pub before: Option<Spot>,
    /// Where it is, unless it is gone.
    pub after: Option<Spot>,
    /// Where the entry holds it, if it is gone.
    pub kept: Option<Kept>,
    /// What it names. The items of a file's hard links each have the same.
    pub object: Object,
}

/// A name in a directory. The root's is empty, and the root is its own directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spot {
    /// The directory's item.
    pub parent: u32,
    /// The name.
    pub name: Vec<u8>,
}

/// Where an entry holds a removed object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kept {
    /// At this path within the entry.
    At(Vec<u8>),
    /// In another item's directory, which was removed with all that it held.
    In(Spot),
}

/// A file, directory or other object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// The state that the object was left in: its seal.
    pub after: Facts,
    /// The object's earlier state, if it was changed in place.
    pub before: Option<Facts>,
    /// The file's old bytes, if they were overwritten.
    pub old_bytes: Option<OldBytes>,
    /// All the file's old bytes, in the same copy as `old_bytes`, if those are only a part and the rest was cheap to
    /// keep.
    pub whole_bytes: Option<OldBytes>,
    /// The size and mtime of the copy that holds the old bytes, if some of them have no digest.
    pub copy_seal: Option<(u64, Timestamp)>,
    /// Whether this is a directory whose contents need not have items: it came into the tree whole, or was not walked.
    pub is_unlisted: bool,
    /// Whether the object had a name in the tree before.
    pub was_there: bool,
    /// Whether the object is older than the transaction, whose command brought it in from outside the root.
    pub is_from_outside: bool,
    /// Whether the object is the output of a build: see `undo_tree::external::Request::Built`.
    pub is_built: bool,
}

/// The overwritten bytes of a file, at their offsets in a file of the entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OldBytes {
    /// The copy's path within the entry. It is empty for a small file, whose `data` is in
    /// [`Manifest::bytes`](super::Manifest::bytes), one range after the other.
    pub path: String,
    /// Whether these are all the bytes that the file held. If not, they cover every range where the two versions
    /// differ.
    pub is_whole: bool,
    /// Where the old version had data.
    pub data: Vec<Range<u64>>,
    /// Where the old version had a hole and the new one has data. Empty if `is_whole`.
    pub holes: Vec<Range<u64>>,
    /// The XXH3-128 of the bytes in `data`, one range after the other. A large copy that shares its blocks with
    /// the file is not read, and has an [`Object::copy_seal`] instead.
    pub digest: Option<u128>,
    /// Whether another program may have written to the file too. These bytes and the rest of the file then make up no
    /// one version.
    pub is_mixed: bool,
}

impl Object {
    /// An object that was not changed in place.
    pub fn unchanged(after: Facts) -> Object {
        let (before, old_bytes, whole_bytes, copy_seal, is_unlisted, was_there, is_from_outside, is_built) =
            Default::default();
        Object { after, before, old_bytes, whole_bytes, copy_seal, is_unlisted, was_there, is_from_outside, is_built }
    }

    /// The object's state before, which is its state after unless it was changed in place.
    pub fn before(&self) -> &Facts {
        self.before.as_ref().unwrap_or(&self.after)
    }

    /// How it is in one state.
    pub fn facts(&self, when: When) -> &Facts {
        if when == When::Before { self.before() } else { &self.after }
    }

    /// Marks the old bytes as whole if they cover the old version. Of a large file only the blocks that differ are
    /// kept, and those may be all that it had.
    pub fn note_if_whole(&mut self) {
        if let (Some(old), Some(bytes)) = (&self.before, &mut self.old_bytes)
            && !bytes.is_mixed
            && bytes.gaps(old.size, self.after.size).is_empty()
        {
            (bytes.is_whole, bytes.holes) = (true, Vec::new());
        }
    }
}

impl OldBytes {
    /// Describes all `size` bytes of a file with no holes. The caller holds the bytes itself.
    pub fn dense(size: u64) -> OldBytes {
        let data = std::iter::once(0..size).collect();
        OldBytes { path: String::new(), is_whole: true, data, holes: Vec::new(), digest: None, is_mixed: false }
    }

    /// How many bytes of data there are.
    pub fn size(&self) -> u64 {
        self.data.iter().map(|range| range.end - range.start).sum()
    }

    /// The ranges of the old version that are neither in `data` nor in `holes`, given the sizes of the two versions.
    pub fn gaps(&self, old_size: u64, new_size: u64) -> Vec<Range<u64>> {
        let known: RangeSet<u64> = self.data.iter().chain(&self.holes).filter(|it| !it.is_empty()).cloned().collect();
        // Past the end of the new version, all that was not a hole differs, and so is kept.
        known.gaps(&(0..old_size.min(new_size.next_multiple_of(BLOCK)))).collect()
    }
}

impl Item {
    /// Where it is in one state.
    pub fn spot(&self, when: When) -> Option<&Spot> {
        if when == When::Before { self.before.as_ref() } else { self.after.as_ref() }
    }

    /// Whether it is more than a directory on the way to a change.
    pub fn is_changed(&self) -> bool {
        self.before != self.after || self.object.before.is_some()
    }

    /// Whether it names a directory.
    pub fn is_dir(&self) -> bool {
        self.object.after.kind == FileType::Dir
    }

    /// Whether each of its names is one component, and each path stays within the entry.
    pub fn is_sound(&self) -> bool {
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0);
        let is_path = |path: &[u8]| path.split(|&byte| byte == b'/').all(is_name);
        let mut copies = self.object.old_bytes.iter().chain(&self.object.whole_bytes);
        self.before.iter().chain(&self.after).all(|spot| is_name(&spot.name))
            && copies.all(|copy| copy.path.is_empty() || is_path(copy.path.as_bytes()))
            && match &self.kept {
                Some(Kept::At(path)) => is_path(path),
                Some(Kept::In(spot)) => is_name(&spot.name),
                None => true,
            }
    }
}
