//! Resolving a path, one component at a time, without ever leaving the root.

use std::collections::VecDeque;
use std::path::Path;

use rustix::io::Errno;
use undo_disk::{Id, Obj, Place, bytes_of, components, path_of};
use undo_home::STORE_DIR;
use undo_state::FileType;

use crate::error::errno;
use crate::namespace::files::Files;
use crate::{Error, Result};

const MAX_DEPTH: usize = 256;
const MAX_PATH: usize = 4095;
const KEPT_ANCESTORS: usize = 2;
const MAX_SYMLINKS: usize = 40;
const IS_HOME: Error = Error::OutsideRoot("the store's own directory cannot be reached");

/// Says what a name holds: for a reader, or for a writer.
pub trait Guide {
    fn files(&self) -> &Files;

    fn top(&self) -> Result<Obj>;

    fn child(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>>;

    /// Called for each directory and symlink that the path goes through.
    fn pass(&self, _: &Obj) -> Result<()> {
        Ok(())
    }
}

/// Where a path leads.
#[derive(Debug)]
pub struct Target {
    pub dir: Obj,
    /// Empty for the root.
    pub name: Vec<u8>,
    pub found: Option<Obj>,
    /// False if `name` is a directory on the way, and missing.
    pub is_last: bool,
    /// The path ends in a slash.
    pub must_be_dir: bool,
}

impl Target {
    pub fn place(&self) -> Place<'_> {
        self.dir.slot(&self.name)
    }

    pub fn reached(self) -> Result<Target> {
        if self.is_last { Ok(self) } else { errno(Errno::NOENT) }
    }

    pub fn existing(&self) -> Result<&Obj> {
        match &self.found {
            None => errno(Errno::NOENT),
            Some(obj) if self.must_be_dir && !obj.is_dir() => errno(Errno::NOTDIR),
            Some(obj) => Ok(obj),
        }
    }

    pub fn regular_file(&self) -> Result<&Obj> {
        let obj = self.existing()?;
        match obj.stat.kind {
            FileType::File => Ok(obj),
            FileType::Dir => errno(Errno::ISDIR),
            FileType::Symlink => errno(Errno::LOOP),
            FileType::Other => errno(Errno::INVAL),
        }
    }
}

/// How far the directories of a path lead.
#[derive(Debug)]
pub enum Parent {
    /// To the directory that holds the last component.
    Found(Obj),
    /// To the first one that is missing.
    Missing(Box<Target>),
}

/// A path that is fit to resolve.
#[derive(Clone, Copy, Debug)]
pub struct Split<'a> {
    pub parent: &'a [u8],
    pub name: &'a [u8],
    must_be_dir: bool,
}

/// Refuses a path that is past the limits for an operation of the API.
pub fn check_length(path: &Path) -> Result<()> {
    match bytes_of(path) {
        path if path.len() > 2 * MAX_DEPTH && components(path).count() > MAX_DEPTH => {
            Err(undo_txn::Error::Limit { what: "the path's depth", limit: MAX_DEPTH as u64 }.into())
        }
        path if path.len() > MAX_PATH => errno(Errno::NAMETOOLONG),
        _ => Ok(()),
    }
}

impl<'a> Split<'a> {
    pub fn new(path: &'a Path) -> Result<Split<'a>> {
        let path = bytes_of(path);
        match path {
            [] => return errno(Errno::NOENT),
            [b'/', ..] => return Err(Error::OutsideRoot("a path must be relative to the root")),
            _ if path.contains(&0) => return Err(Error::Invalid("a path cannot hold a NUL byte")),
            _ if components(path).any(|name| name == b"..") => {
                return Err(Error::OutsideRoot("a path cannot hold \"..\""));
            }
            _ => {}
        }
        let Some(name) = components(path).next_back() else {
            return Ok(Split { parent: b"", name: b"", must_be_dir: true });
        };
        let start = name.as_ptr().addr() - path.as_ptr().addr();
        Ok(Split { parent: &path[..start], name, must_be_dir: start + name.len() < path.len() })
    }

    /// Follows all components but the last.
    ///
    /// `start` is a directory that the path's first components are known to name, one for each of its ancestors.
    pub fn find_parent(&self, guide: &impl Guide, start: Option<Obj>) -> Result<Parent> {
        let mut dir = start.map_or_else(|| guide.top().and_then(|top| guide.pass(&top).map(|()| top)), Ok)?;
        let (mut above, mut symlinks) = (VecDeque::new(), 0);
        let mut rest: Vec<Vec<u8>> = components(self.parent).skip(dir.trail.depth).map(Vec::from).collect();
        rest.reverse();
        while let Some(name) = rest.pop() {
            const LEAVES: Error = Error::OutsideRoot("a symlink on the way leaves the root");
            if name == b".." {
                let mut parent = dir.trail.parent.clone().ok_or(LEAVES)?;
                if let Some(open) = above.pop_back() {
                    dir = open;
                    continue;
                }
                // Only a few ancestors are kept open, so this one is reached from the root again.
                while rest.pop_if(|name| name == b"..").is_some() {
                    parent = parent.parent.clone().ok_or(LEAVES)?;
                }
                rest.extend(parent.ancestry().take(parent.depth).map(|step| step.name.to_vec()));
                dir = guide.top()?;
                continue;
            }
            let Some(child) = child(guide, &dir, &name)? else {
                return Ok(Parent::Missing(Box::new(Target {
                    dir,
                    name,
                    found: None,
                    is_last: false,
                    must_be_dir: true,
                })));
            };
            match child.stat.kind {
                FileType::Dir => {
                    guide.pass(&child)?;
                    if above.len() == KEPT_ANCESTORS {
                        above.pop_front();
                    }
                    above.push_back(std::mem::replace(&mut dir, child));
                }
                FileType::Symlink if symlinks == MAX_SYMLINKS => return errno(Errno::LOOP),
                FileType::Symlink => {
                    guide.pass(&child)?;
                    symlinks += 1;
                    let target = child.node.target()?;
                    let mut target = path_of(&target);
                    if target.is_absolute() {
                        target = target.strip_prefix(guide.files().disk.path()).map_err(|_| LEAVES)?;
                        (dir, above) = (guide.top()?, VecDeque::new());
                    }
                    rest.extend(components(bytes_of(target)).rev().map(Vec::from));
                }
                FileType::File | FileType::Other => return errno(Errno::NOTDIR),
            }
        }
        Ok(Parent::Found(dir))
    }

    /// Looks up the last component.
    pub fn finish(&self, guide: &impl Guide, parent: Parent) -> Result<Target> {
        let dir = match parent {
            Parent::Found(dir) => dir,
            Parent::Missing(target) => return Ok(*target),
        };
        let found = if self.name.is_empty() { Some(guide.top()?) } else { child(guide, &dir, self.name)? };
        Ok(Target { dir, name: self.name.into(), found, is_last: true, must_be_dir: self.must_be_dir })
    }
}

pub fn child(guide: &impl Guide, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
    if is_home(dir, name) {
        return Err(IS_HOME);
    }
    match guide.child(dir, name)? {
        // In a directory that ignores case, the store's directory answers to other names too.
        Some(obj) if obj.id() == guide.files().home.dir.id() => Err(IS_HOME),
        child => Ok(child),
    }
}

pub fn is_home(dir: &Obj, name: &[u8]) -> bool {
    dir.id() == Id::ROOT && name == STORE_DIR.as_bytes()
}

pub fn resolve(guide: &impl Guide, path: &Path) -> Result<Target> {
    let split = Split::new(path)?;
    split.finish(guide, split.find_parent(guide, None)?)
}

/// The rest of a path that starts at the archive, and the archive's directory.
pub fn in_archive<'p>(files: &Files, path: &'p Path) -> Result<Option<(&'p Path, Obj)>> {
    match (path.strip_prefix("/"), files.history.dir()) {
        (Err(_), _) => Ok(None),
        (Ok(rest), Some(archive)) => Ok(Some((rest, archive.clone()))),
        (Ok(_), None) => errno(Errno::NOENT),
    }
}
