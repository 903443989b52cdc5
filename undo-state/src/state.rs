//! The trait, and what it asks of an implementor's errors.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use crate::{Metadata, Page, Part};

/// A directory tree in one state. `At` names an object: by default a path from the root, which is `"."`.
pub trait State<At: ?Sized = Path> {
    /// Why a read failed.
    type Error: ReadError;

    /// An object's metadata. A symlink is not followed.
    fn metadata(&self, object: &At) -> Result<Metadata, Self::Error>;

    /// At most `limit` of a directory's names that sort after `after`, in byte order.
    fn names(&self, dir: &At, after: Option<&OsStr>, limit: usize) -> Result<Page, Self::Error>;

    /// At most `len` bytes of a regular file, from `offset`. It gives at least one, unless the file ends there.
    ///
    /// Give each part but the first the [`Part::version`] of the one before it. The read then fails if the file is no
    /// longer that version.
    fn part(&self, file: &At, offset: u64, len: usize, version: Option<&str>) -> Result<Part, Self::Error>;

    /// All of a directory's names, in byte order.
    fn all_names(&self, dir: &At) -> Result<Vec<OsString>, Self::Error> {
        let mut names: Vec<OsString> = Vec::new();
        loop {
            let page = self.names(dir, names.last().map(OsString::as_os_str), usize::MAX)?;
            names.extend(page.items);
            if !page.more {
                return Ok(names);
            }
        }
    }
}

/// The failures that a reader of any [`State`] can tell apart.
pub trait ReadError: std::error::Error + Send + Sync + 'static {
    /// The `errno` behind it, if there is one.
    fn errno(&self) -> Option<i32>;

    /// Whether the state knows that the file was there, but not what these bytes were.
    fn is_not_kept(&self) -> bool {
        false
    }

    /// Whether nothing is at the path: its last name is missing, or an earlier one is no directory.
    fn is_absent(&self) -> bool {
        let kind = self.errno().map(|errno| io::Error::from_raw_os_error(errno).kind());
        matches!(kind, Some(io::ErrorKind::NotFound | io::ErrorKind::NotADirectory))
    }
}

impl ReadError for io::Error {
    fn errno(&self) -> Option<i32> {
        self.raw_os_error()
    }
}
