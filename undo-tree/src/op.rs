//! The operations, as data.

use std::path::{Path, PathBuf};

use undo_disk::RenameFlag;
use undo_state::Timestamp;

use crate::Error;

/// One operation, for [`crate::Writer::apply`]. Each succeeds or fails as its system call would.
///
/// Paths are relative to the root. A symlink as the last component is never followed. The umask does not apply.
/// No variant will gain a field: a new option comes as a new variant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Op {
    /// Makes a file, and fails if the name exists. The default mode is 0644.
    Create { path: PathBuf, data: Vec<u8>, mode: Option<u32> },
    /// Makes a file, or swaps in a new one so that no reader sees half of it. A regular file that is replaced
    /// passes on its owner, its xattrs and, by default, its mode.
    Put { path: PathBuf, data: Vec<u8>, mode: Option<u32> },
    /// Writes in place, or appends if there is no offset.
    Write { path: PathBuf, data: Vec<u8>, offset: Option<u64> },
    /// Sets a file's length.
    Truncate { path: PathBuf, length: u64 },
    /// Sets the permission bits.
    Chmod { path: PathBuf, mode: u32 },
    /// Sets the owner, the group, or both.
    Chown { path: PathBuf, uid: Option<u32>, gid: Option<u32> },
    /// Sets the time of last modification.
    SetMtime { path: PathBuf, mtime: Timestamp },
    /// Sets an extended attribute.
    SetXattr { path: PathBuf, name: Vec<u8>, data: Vec<u8> },
    /// Removes an extended attribute.
    RemoveXattr { path: PathBuf, name: Vec<u8> },
    /// Makes a directory, by default with mode 0755. With `parents` it works as `mkdir -p` does.
    Mkdir { path: PathBuf, mode: Option<u32>, parents: bool },
    /// Makes a symlink at `path`.
    Symlink { path: PathBuf, target: PathBuf },
    /// Makes a hard link.
    Link { from: PathBuf, to: PathBuf },
    /// Renames.
    Rename { from: PathBuf, to: PathBuf, flag: RenameFlag },
    /// Removes anything but a directory.
    Unlink { path: PathBuf },
    /// Removes an empty directory.
    Rmdir { path: PathBuf },
    /// Removes anything, with all that it holds.
    RemoveTree { path: PathBuf },
    /// Holds the name, and what is there, against other writers. The lock on a directory covers all beneath it, so it
    /// first waits for the transactions that work there.
    Lock { path: PathBuf },
    /// Locks, and fails unless the file holds `data`, or, for `None`, unless the name is free.
    Expect { path: PathBuf, data: Option<Vec<u8>> },
}

impl Op {
    /// The operation's path, and its destination if it has one.
    pub fn paths(&self) -> (&Path, Option<&Path>) {
        match self {
            Op::Link { from, to } | Op::Rename { from, to, .. } => (from, Some(to)),
            Op::Create { path, .. }
            | Op::Put { path, .. }
            | Op::Write { path, .. }
            | Op::Truncate { path, .. }
            | Op::Chmod { path, .. }
            | Op::Chown { path, .. }
            | Op::SetMtime { path, .. }
            | Op::SetXattr { path, .. }
            | Op::RemoveXattr { path, .. }
            | Op::Mkdir { path, .. }
            | Op::Symlink { path, .. }
            | Op::Unlink { path }
            | Op::Rmdir { path }
            | Op::RemoveTree { path }
            | Op::Lock { path }
            | Op::Expect { path, .. } => (path, None),
        }
    }

    /// Refuses paths past the stated limits. A command's own calls are not held to those limits.
    pub fn check_paths(&self) -> Result<(), Error> {
        let (path, to) = self.paths();
        [path].into_iter().chain(to).try_for_each(crate::namespace::walk::check_length)
    }

    /// Refuses numbers that the system call would ignore or take for something else.
    pub fn check(&self) -> Result<(), Error> {
        const MAX_OFFSET: u64 = i64::MAX as u64;
        match *self {
            Op::Create { mode: Some(mode), .. }
            | Op::Put { mode: Some(mode), .. }
            | Op::Mkdir { mode: Some(mode), .. }
            | Op::Chmod { mode, .. }
                if mode > 0o7777 =>
            {
                Err(Error::Invalid("a mode is at most 07777"))
            }
            Op::SetMtime { mtime, .. } if mtime.nsec >= 1_000_000_000 => {
                Err(Error::Invalid("nsec is at most 999999999"))
            }
            Op::Write { offset: Some(offset), ref data, .. } if offset > MAX_OFFSET - data.len() as u64 => {
                crate::error::errno(rustix::io::Errno::INVAL)
            }
            Op::Truncate { length, .. } if length > MAX_OFFSET => crate::error::errno(rustix::io::Errno::INVAL),
            _ => Ok(()),
        }
    }

    /// Adds to `cause` the paths of this operation, and its `index` in the batch.
    pub fn blame(&self, index: usize, cause: Error) -> Error {
        let (path, to) = self.paths();
        Error::At { path: path.into(), to: to.map(Into::into), index: Some(index), cause: Box::new(cause) }
    }
}
