//! Telling afterwards whether a call that was left to the kernel has changed a path.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// How a path looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stamp {
    Absent,
    Present {
        ino: u64,
        size: u64,
        mode: u32,
        mtime: (i64, i64),
        ctime: (i64, i64),
    },
    /// The path cannot be examined, or a change to it would not show.
    Unknown,
}

impl Stamp {
    pub fn of(path: &Path) -> Stamp {
        match path.symlink_metadata() {
            Ok(it) => Stamp::Present {
                ino: it.ino(),
                size: it.size(),
                mode: it.mode(),
                mtime: (it.mtime(), it.mtime_nsec()),
                ctime: (it.ctime(), it.ctime_nsec()),
            },
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Stamp::Absent
            }
            Err(_) => Stamp::Unknown,
        }
    }

    /// The inode number, if it is of a regular file.
    pub fn inode_of_file(self) -> Option<u64> {
        match self {
            Stamp::Present { ino, mode, .. } if mode & libc::S_IFMT == libc::S_IFREG => Some(ino),
            _ => None,
        }
    }

    /// Whether `path`, which had this stamp, may have changed since.
    pub fn is_outdated(self, path: &Path) -> bool {
        self == Stamp::Unknown || self != Stamp::of(path)
    }
}
