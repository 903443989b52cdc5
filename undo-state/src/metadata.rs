//! What reads return.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::SystemTime;

/// Extended attributes by name. ACLs and file capabilities are among them.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// What kind of object a name holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum FileType {
    /// A regular file.
    File,
    /// A directory.
    Dir,
    /// A symbolic link.
    Symlink,
    /// A pipe, socket or device.
    Other,
}

/// A file time, as the kernel keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Timestamp {
    /// Whole seconds since 1970, rounded down.
    pub sec: i64,
    /// Nanoseconds since that second, below 1,000,000,000.
    pub nsec: u32,
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let nanos = match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Timestamp { sec: nanos.div_euclid(1_000_000_000) as i64, nsec: nanos.rem_euclid(1_000_000_000) as u32 }
    }
}

/// What `stat` says of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metadata {
    /// Its kind.
    pub kind: FileType,
    /// Its permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its length in bytes.
    pub size: u64,
    /// Its inode number.
    pub ino: u64,
    /// Its links on the disk, which include those of unfinished transactions.
    pub nlink: u64,
    /// When its contents last changed.
    pub mtime: Timestamp,
    /// Where it points, if it is a symlink.
    pub target: Option<PathBuf>,
    /// The extended attributes that the process may read.
    pub xattrs: Xattrs,
}

/// Part of a sorted sequence. To get the next part, pass the last item's name or path as `after`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page<T = OsString> {
    /// The items, in byte order.
    pub items: Vec<T>,
    /// Whether others follow.
    pub more: bool,
}

/// One path that a transaction has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The path: as it was if it is removed, else as it is.
    pub path: PathBuf,
    /// What became of it.
    pub kind: ChangeKind,
}

impl Change {
    /// A change of this kind to `path`.
    pub fn new(path: PathBuf, kind: ChangeKind) -> Change {
        Change { path, kind }
    }
}

/// What became of a path. A directory that is removed or renamed stands for all that it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// It is new.
    Added,
    /// It is gone.
    Removed,
    /// Its contents or metadata changed, or something new took its place.
    Modified,
    /// It came from this path, and may be modified too.
    Renamed(PathBuf),
}

/// Some bytes of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// The bytes.
    pub data: Vec<u8>,
    /// Whether they reach the end of the file.
    pub is_last: bool,
    /// An opaque name of the version that they come from. A whole file needs none, and has none.
    pub version: Option<String>,
}
