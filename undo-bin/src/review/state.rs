//! What reviewing needs to know of the tree: one state of it, or two that are compared.
//!
//! Every path here starts at the root and has no `.` or `..`. The root itself is the empty path.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use undo_rpc::reply::{self, Change, FileType, Stat};

use crate::output::shown_path;
use crate::paths;

/// The tree at one moment. It is never asked for a path that leads through a symlink.
pub(crate) trait State {
    /// The metadata of what is at `path`, or `None` if nothing is. A symlink is not followed.
    fn stat(&self, path: &Path) -> Result<Option<Stat>>;

    /// The names in a directory, in byte order.
    fn list(&self, dir: &Path) -> Result<Vec<OsString>>;

    /// Some of a regular file's bytes, from `offset`.
    fn read(&self, file: &Path, offset: u64) -> Result<Part>;
}

/// What a read gives.
pub(crate) enum Part {
    /// At least one byte, unless the file ends here. `file` tells it from any other version at the same path.
    Bytes { data: Vec<u8>, is_last: bool, file: Option<String> },
    /// The state knows that the file was there, but not what these bytes were.
    NotKept,
}

/// Two states of the tree. An object that is in both has the same `ino` in both, and no two objects share one.
pub(crate) struct Comparison {
    pub(crate) before: Box<dyn State>,
    pub(crate) after: Box<dyn State>,
}

impl Comparison {
    /// Takes the old and the new version out of a change that has them.
    pub(crate) fn versions(&self, change: &mut Change) -> [Option<Version<'_>>; 2] {
        [(&*self.before, change.before.take()), (&*self.after, change.after.take())].map(|(state, version)| {
            let reply::Version { path, stat, .. } = *version?;
            // The protocol calls the root ".".
            Some(Version { state, path: if path.0 == b"." { PathBuf::new() } else { path.into() }, stat })
        })
    }
}

/// An object at one of its paths, in one state.
#[derive(Clone)]
pub(crate) struct Version<'a> {
    pub(crate) state: &'a dyn State,
    pub(crate) path: PathBuf,
    pub(crate) stat: Stat,
}

/// The error for [`Part::NotKept`].
#[derive(Debug, thiserror::Error)]
#[error("these bytes were not kept")]
pub(crate) struct NotKept;

impl<'a> Version<'a> {
    fn at(state: &'a dyn State, path: PathBuf) -> Result<Option<Version<'a>>> {
        Ok(state.stat(&path)?.map(|stat| Version { state, path, stat }))
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.stat.kind == FileType::Dir
    }

    pub(crate) fn is_same_object(&self, other: &Version) -> bool {
        self.stat.ino == other.stat.ino && self.stat.kind == other.stat.kind
    }

    /// What a directory holds.
    pub(crate) fn children(&self) -> Result<Vec<Version<'a>>> {
        let names = self.state.list(&self.path)?.into_iter();
        names.filter_map(|name| Version::at(self.state, self.path.join(name)).transpose()).collect()
    }

    /// A file's bytes, or a symlink's target, a part at a time. Other objects have none. It may fail with [`NotKept`].
    pub(crate) fn parts(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let mut offset = (self.stat.kind == FileType::File && self.stat.size > 0).then_some(0);
        let target = self.stat.target.iter().map(|target| Ok(target.0.clone()));
        let mut first = None;
        target.chain(std::iter::from_fn(move || {
            let at = offset.take()?;
            Some(self.state.read(&self.path, at).and_then(|part| match part {
                Part::Bytes { data, is_last, file } => {
                    ensure!(
                        *first.get_or_insert_with(|| file.clone()) == file,
                        "it was changed or replaced while it was being read"
                    );
                    offset = (!is_last).then_some(at + data.len() as u64);
                    Ok(data)
                }
                Part::NotKept => Err(NotKept.into()),
            }))
        }))
    }
}

/// Finds objects by path without following any symlink, since what a symlink leads to is not at that path.
pub(crate) struct Finder<'a> {
    state: &'a dyn State,
    /// The paths that are known to be directories.
    dirs: HashSet<PathBuf>,
}

impl<'a> Finder<'a> {
    pub(crate) fn new(state: &'a dyn State) -> Finder<'a> {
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

/// The most symlinks that one path may lead through, as in the kernel.
const MAX_SYMLINKS: usize = 40;

/// What opening `path` would find in `state`. It follows symlinks as long as they stay beneath `root`.
pub(crate) fn follow<'a>(state: &'a dyn State, root: &Path, path: &Path) -> Result<Version<'a>> {
    let find = |path| Version::at(state, path)?.ok_or_else(|| anyhow::Error::new(io::Error::from(Errno::NOENT)));
    let work = || {
        let outside = "a symlink leads out of the root";
        let (mut here, mut rest, mut symlinks) = (find(PathBuf::new())?, path.to_path_buf(), 0);
        while let Some(step) = rest.components().next() {
            let after_step = rest.components().skip(1).collect::<PathBuf>();
            let next = match step {
                _ if !here.is_dir() => return Err(io::Error::from(Errno::NOTDIR).into()),
                Component::Normal(name) => find(here.path.join(name))?,
                Component::ParentDir => find(here.path.parent().context(outside)?.into())?,
                _ => here.clone(),
            };
            let Some(target) = next.stat.target.clone().map(PathBuf::from) else {
                (here, rest) = (next, after_step);
                continue;
            };
            symlinks += 1;
            if symlinks > MAX_SYMLINKS {
                return Err(io::Error::from(Errno::LOOP).into());
            } else if target.is_absolute() {
                rest = paths::beneath(root, &target).context(outside)?.join(after_step);
                here = find(PathBuf::new())?;
            } else {
                rest = target.join(after_step);
            }
        }
        anyhow::Ok(here)
    };
    work().with_context(|| shown_path(path))
}
