//! What tells one object from another, and one name from another, whatever their paths.

use std::fmt;

use undo_state::Timestamp;

use crate::{Stat, path_of};

/// What tells an object from every other on its filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Identity {
    /// Its inode number, which is soon reused.
    pub ino: u64,
    /// Its birth time.
    pub born: Timestamp,
}

impl Identity {
    /// That of the object that `stat` describes.
    pub fn of(stat: &Stat) -> Identity {
        Identity { ino: stat.ino, born: stat.born }
    }
}

/// An [`Identity`] in 16 bytes, which sort by inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Id(pub [u8; 16]);

impl Id {
    /// Stands for the top directory, so that it stays the same in a copy of the tree.
    pub const ROOT: Id = Id([0; 16]);

    /// The id of the object that `stat` describes.
    pub fn of(stat: &Stat) -> Id {
        Id::new(stat.ino, stat.born)
    }

    /// The id of the object with this inode number and birth time.
    pub fn new(ino: u64, born: Timestamp) -> Id {
        let born = (born.sec as u64).wrapping_mul(1_000_000_000).wrapping_add(born.nsec.into());
        Id((u128::from(ino) << 64 | u128::from(born)).to_be_bytes())
    }

    /// Its inode number.
    pub fn inode(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// Stands for an object that is not yet made: a symlink to `target`, or something empty.
    pub fn announced(target: Option<&[u8]>) -> Id {
        let digest = target.map_or(0, |target| (target.len() as u64) << 32 | u64::from(crc32fast::hash(target)));
        Id((u128::from(u64::MAX) << 64 | u128::from(digest)).to_be_bytes())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.inode(), u128::from_be_bytes(self.0) as u64)
    }
}

/// A name in a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place<'a> {
    /// The directory.
    pub dir: Id,
    /// The name.
    pub name: &'a [u8],
}

/// A [`Place`] that owns its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct PlaceBuf {
    /// The directory.
    pub dir: Id,
    /// The name.
    pub name: Box<[u8]>,
}

impl PlaceBuf {
    /// The same place, with its name borrowed.
    pub fn as_place(&self) -> Place<'_> {
        Place { dir: self.dir, name: &self.name }
    }
}

impl From<Place<'_>> for PlaceBuf {
    fn from(place: Place) -> Self {
        PlaceBuf { dir: place.dir, name: place.name.into() }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {}", path_of(self.name), self.dir)
    }
}
