//! The state of one object, in enough detail to tell later whether it has changed.

use serde::{Deserialize, Serialize};
use undo_disk::Identity;
use undo_state::{FileType, Timestamp, Xattrs};

/// The state of an object. The order and types of its fields are part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the rest are those of Metadata")]
pub struct Facts {
    pub kind: FileType,
    pub identity: Identity,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub nlink: u64,
    pub mtime: Timestamp,
    /// The ctime, if any later change is sure to leave another. A file too large for a digest always has it.
    pub ctime: Option<Timestamp>,
    pub xattrs: Xattrs,
    /// Where it points, if it is a symlink.
    pub target: Vec<u8>,
    /// The XXH3-128 of a file's bytes, if there are at most 4 MiB and they could be read.
    pub digest: Option<u128>,
}

impl Facts {
    /// Whether the mode, the owner and the xattrs are the same.
    pub fn has_attributes_of(&self, other: &Facts) -> bool {
        (self.mode, self.uid, self.gid, &self.xattrs) == (other.mode, other.uid, other.gid, &other.xattrs)
    }
}

impl From<Facts> for undo_state::Metadata {
    fn from(Facts { kind, identity, mode, uid, gid, size, nlink, mtime, xattrs, target, .. }: Facts) -> Self {
        let target = (kind == FileType::Symlink).then(|| undo_disk::into_path(target));
        undo_state::Metadata { kind, mode, uid, gid, size, ino: identity.ino, nlink, mtime, target, xattrs }
    }
}
