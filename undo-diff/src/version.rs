//! An object as it is in one state.
//!
//! Every path here starts at the root, has no `.` or `..`, and leads through no symlink. The root's own is empty.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use undo_state::{FileType, Metadata, Part, ReadError, State};

use crate::{Error, Result};

/// A file is read in parts of this size.
const PART: usize = 16 << 20;

/// A [`State`] of any type, with this crate's errors and paths.
pub(crate) trait AnyState {
    /// `None` if nothing is at `path`.
    fn stat(&self, path: &Path) -> Result<Option<Metadata>>;
    fn list(&self, dir: &Path) -> Result<Vec<OsString>>;
    fn read(&self, file: &Path, offset: u64, version: Option<&str>) -> Result<Part>;
}

fn dot_for_root(path: &Path) -> &Path {
    if path == "" { Path::new(".") } else { path }
}

impl<S: State> AnyState for S {
    fn stat(&self, path: &Path) -> Result<Option<Metadata>> {
        match self.metadata(dot_for_root(path)) {
            Err(error) if error.is_absent() => Ok(None),
            found => found.map(Some).map_err(Error::of_state),
        }
    }

    fn list(&self, dir: &Path) -> Result<Vec<OsString>> {
        self.all_names(dot_for_root(dir)).map_err(Error::of_state)
    }

    fn read(&self, file: &Path, offset: u64, version: Option<&str>) -> Result<Part> {
        self.part(file, offset, PART, version).map_err(Error::of_state)
    }
}

/// An object at one of its paths, in one state.
#[derive(Clone)]
pub struct Version<'a> {
    pub(crate) state: &'a dyn AnyState,
    /// Its path from the root. The root's own is empty.
    pub path: PathBuf,
    /// Its metadata.
    pub stat: Metadata,
}

impl<'a> Version<'a> {
    pub(crate) fn at(state: &'a dyn AnyState, path: PathBuf) -> Result<Option<Version<'a>>> {
        Ok(state.stat(&path)?.map(|stat| Version { state, path, stat }))
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.stat.kind == FileType::Dir
    }

    pub(crate) fn is_same_object(&self, other: &Version) -> bool {
        self.stat.ino == other.stat.ino && self.stat.kind == other.stat.kind
    }

    /// What a directory holds.
    pub fn children(&self) -> Result<Vec<Version<'a>>> {
        let names = self.state.list(&self.path)?.into_iter();
        names.filter_map(|name| Version::at(self.state, self.path.join(name)).transpose()).collect()
    }

    /// A file's bytes, or a symlink's target, a part at a time. Other objects have none. All parts are of one version.
    pub fn parts(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let mut offset = (self.stat.kind == FileType::File && self.stat.size > 0).then_some(0);
        let target = self.stat.target.iter().map(|target| Ok(target.as_os_str().as_encoded_bytes().into()));
        let mut version = None;
        target.chain(std::iter::from_fn(move || {
            let at = offset.take()?;
            Some(self.state.read(&self.path, at, version.as_deref()).map(|part| {
                (offset, version) = ((!part.is_last).then_some(at + part.data.len() as u64), part.version);
                part.data
            }))
        }))
    }
}

/// Finds objects by path without following any symlink, since what a symlink leads to is not at that path.
pub(crate) struct Finder<'a> {
    state: &'a dyn AnyState,
    /// The paths that are known to be directories.
    dirs: HashSet<PathBuf>,
}

impl<'a> Finder<'a> {
    pub(crate) fn new(state: &'a dyn AnyState) -> Finder<'a> {
        Finder { state, dirs: [PathBuf::new()].into() }
    }

    pub(crate) fn find(&mut self, path: &Path) -> Result<Option<Version<'a>>> {
        let unknown: Vec<_> = path.ancestors().skip(1).take_while(|dir| !self.dirs.contains(*dir)).collect();
        for dir in unknown.into_iter().rev() {
            match Version::at(self.state, dir.into())? {
                Some(dir) if dir.is_dir() => _ = self.dirs.insert(dir.path),
                _ => return Ok(None),
            }
        }
        Version::at(self.state, path.into())
    }
}
