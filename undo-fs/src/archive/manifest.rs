//! What an entry says. The order and types of these fields are part of the format.

use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Facts;
use crate::Timestamp;
use crate::namespace::object::path_of;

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

/// What can be known of an entry without reading its manifest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// When its transaction ended.
    pub time: Timestamp,
    /// How.
    pub outcome: Outcome,
    /// What was given to [`crate::Transaction::keep`].
    pub tag: Vec<u8>,
    /// What the transaction did, also if it was rolled back.
    pub counts: Counts,
    /// How many items the manifest has.
    pub items: u32,
    /// The disk space that the entry takes.
    pub bytes: u64,
}

/// The difference between two states of the tree. *Before* is the one that was displaced: for a rollback, that is the
/// transaction's work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// Each changed name, and each directory on the way to one. The first is the root.
    pub items: Vec<Item>,
    /// What the items name. Hard links share one.
    pub objects: Vec<Object>,
}

/// One name of one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Item {
    /// Which of [`Manifest::objects`] it names.
    pub object: u32,
    /// Where it was, unless it is new.
    pub before: Option<Spot>,
    /// Where it is, unless it is gone.
    pub after: Option<Spot>,
    /// Where the entry holds it, if it is gone.
    pub kept: Option<Kept>,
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
#[non_exhaustive]
pub struct Object {
    /// How it was left: the seal.
    pub after: Facts,
    /// How it was, if it was changed in place.
    pub before: Option<Facts>,
    /// What it held, if that was overwritten.
    pub old_bytes: Option<OldBytes>,
    /// It is a directory that a rollback brought back whole, and most of what it holds has no item.
    pub is_unlisted: bool,
}

/// The overwritten bytes of a file, at their offsets in a file of the entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OldBytes {
    /// That file's path within the entry.
    pub path: String,
    /// Whether this is all that the file held. If not, it takes in all where the two versions differ.
    pub is_whole: bool,
    /// Where the old version had data.
    pub data: Vec<Range<u64>>,
    /// Where it had a hole and the new one has data. Empty if `is_whole`.
    pub holes: Vec<Range<u64>>,
    /// The XXH3-128 of the bytes in `data`, one range after the other. A copy that was made while the transaction ran
    /// is not read again, and has none.
    pub digest: Option<u128>,
    /// Another program may have written to the file too, so these bytes and its other ones make up no version of it.
    pub is_mixed: bool,
}

impl Object {
    /// How it was.
    pub fn before(&self) -> &Facts {
        self.before.as_ref().unwrap_or(&self.after)
    }
}

impl Manifest {
    /// What `item` names.
    pub fn object(&self, item: &Item) -> &Object {
        &self.objects[item.object as usize]
    }

    /// Whether `item` is more than a directory on the way.
    pub fn is_changed(&self, item: &Item) -> bool {
        item.before != item.after || self.object(item).before.is_some()
    }

    /// The path of `item` on one `side`, which is [`Item::before`] or [`Item::after`]. The root's is empty.
    pub fn path(&self, item: usize, side: impl Fn(&Item) -> &Option<Spot>) -> Option<PathBuf> {
        let (mut names, mut index) = (Vec::new(), item);
        while index != 0 {
            let spot = side(&self.items[index]).as_ref()?;
            names.push(path_of(&spot.name));
            index = spot.parent as usize;
        }
        Some(names.into_iter().rev().collect())
    }

    /// The items that exist on one `side`, each after its directory.
    pub fn top_down(&self, side: impl Fn(&Item) -> &Option<Spot>) -> Vec<usize> {
        top_down(&self.items, side)
    }

    /// Whether every index is in range, every name is one component, and each side is a tree.
    pub(super) fn is_sound(&self) -> bool {
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0);
        let is_spot = |spot: &Spot| (spot.parent as usize) < self.items.len() && is_name(&spot.name);
        let is_path = |path: &[u8]| path.split(|&byte| byte == b'/').all(is_name);
        let is_item = |(index, item): (usize, &Item)| {
            (item.object as usize) < self.objects.len()
                && (index == 0 || item.before.iter().chain(&item.after).all(is_spot))
                && match &item.kept {
                    Some(Kept::At(path)) => is_path(path),
                    Some(Kept::In(spot)) => is_spot(spot),
                    None => true,
                }
        };
        let is_tree = |side: fn(&Item) -> &Option<Spot>| {
            self.top_down(side).len() == self.items.iter().filter(|item| side(item).is_some()).count()
        };
        !self.items.is_empty()
            && self.items.iter().enumerate().all(is_item)
            && self.objects.iter().flat_map(|object| &object.old_bytes).all(|old| is_path(old.path.as_bytes()))
            && is_tree(|item| &item.before)
            && is_tree(|item| &item.after)
    }
}

/// See [`Manifest::top_down`].
pub(super) fn top_down(items: &[Item], side: impl Fn(&Item) -> &Option<Spot>) -> Vec<usize> {
    let mut children = vec![Vec::new(); items.len()];
    for (index, item) in items.iter().enumerate().skip(1) {
        side(item).iter().for_each(|spot| children[spot.parent as usize].push(index));
    }
    let (mut order, mut next) = (vec![0], 0);
    while let Some(&dir) = order.get(next) {
        order.append(&mut children[dir]);
        next += 1;
    }
    order
}
