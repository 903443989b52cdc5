//! A handle together with the way that led to it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use crate::disk::{Handle, Stat};
use crate::error::unless;
use crate::format::key::{Id, Place};
use crate::{FileType, Result};

#[derive(Clone, Debug)]
pub(crate) struct Obj {
    pub(crate) node: Handle,
    /// As of the lookup.
    pub(crate) stat: Stat,
    pub(crate) trail: Arc<Trail>,
}

/// An object and its ancestors, up to the root or to a directory of the store's own.
pub(crate) struct Trail {
    pub(crate) id: Id,
    pub(crate) name: Box<[u8]>,
    pub(crate) parent: Option<Arc<Trail>>,
    /// How many ancestors it has.
    pub(crate) depth: usize,
}

/// A loop, since a tree can be deeper than the stack.
impl Drop for Trail {
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut parent) = next.and_then(Arc::into_inner) {
            next = parent.parent.take();
        }
    }
}

impl std::fmt::Debug for Trail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} at {:?}", self.id, self.path())
    }
}

pub(crate) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn into_path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

/// `path` with no `.` in it, so that the root's is empty.
pub(crate) fn components_path(path: &Path) -> PathBuf {
    super::walk::components(bytes_of(path)).map(path_of).collect()
}

pub(crate) fn bytes_of(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

impl Trail {
    /// For an object of which only the last place is known.
    pub(crate) fn of_place(id: Id, place: Place) -> Arc<Trail> {
        let parent = Arc::new(Trail { id: place.dir, name: Box::default(), parent: None, depth: 0 });
        Arc::new(Trail { id, name: place.name.into(), parent: Some(parent), depth: 1 })
    }

    /// Itself first.
    pub(crate) fn ancestry(&self) -> impl Iterator<Item = &Trail> {
        std::iter::successors(Some(self), |trail| trail.parent.as_deref())
    }

    pub(crate) fn place(&self) -> Place<'_> {
        Place { dir: self.parent.as_ref().map_or(Id::ROOT, |parent| parent.id), name: &self.name }
    }

    /// Whether `other` is this object or one of its ancestors.
    pub(crate) fn lies_in(&self, other: &Trail) -> bool {
        self.depth
            .checked_sub(other.depth)
            .and_then(|up| self.ancestry().nth(up))
            .is_some_and(|step| step.id == other.id)
    }

    pub(crate) fn is_in_tree(&self) -> bool {
        self.ancestry().last().is_some_and(|top| top.id == Id::ROOT)
    }

    /// Empty for the root.
    pub(crate) fn path(&self) -> PathBuf {
        let names: Vec<&Path> = self.ancestry().map(|trail| path_of(&trail.name)).collect();
        names.into_iter().rev().collect()
    }
}

impl Obj {
    pub(crate) fn top(node: Handle, stat: Stat, id: Id, name: &[u8]) -> Obj {
        Obj { node, stat, trail: Arc::new(Trail { id, name: name.into(), parent: None, depth: 0 }) }
    }

    pub(crate) fn id(&self) -> Id {
        self.trail.id
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.stat.kind == FileType::Dir
    }

    pub(crate) fn slot<'a>(&self, name: &'a [u8]) -> Place<'a> {
        Place { dir: self.id(), name }
    }

    /// `node`, as this directory's entry `name`.
    pub(crate) fn entry(&self, name: &[u8], node: Handle, stat: Stat) -> Obj {
        Obj {
            node,
            stat,
            trail: Arc::new(Trail {
                id: Id::of(&stat),
                name: name.into(),
                parent: Some(self.trail.clone()),
                depth: self.trail.depth + 1,
            }),
        }
    }

    /// What the disk has under `name`.
    pub(crate) fn lookup(&self, name: &[u8]) -> Result<Option<Obj>> {
        Ok(unless(Errno::NOENT, self.node.lookup(name))?.map(|(node, stat)| self.entry(name, node, stat)))
    }

    /// [`Obj::lookup`], for names with slashes between them.
    pub(crate) fn lookup_path(&self, path: &[u8]) -> Result<Option<Obj>> {
        let child = |dir: Option<Obj>, name| dir.map_or(Ok(None), |dir| dir.lookup(name));
        super::walk::components(path).try_fold(Some(self.clone()), child)
    }

    /// The directory above this one, if that is still the one on its trail and can be had through `..`.
    pub(crate) fn climb(&self) -> Result<Option<Obj>> {
        let Some(trail) = self.trail.parent.clone().filter(|parent| parent.depth > 0) else { return Ok(None) };
        let found = unless(Errno::ACCESS, unless(Errno::XDEV, unless(Errno::NOENT, self.node.lookup(b".."))))?;
        Ok(found.flatten().flatten().filter(|(_, stat)| Id::of(stat) == trail.id).map(|(node, stat)| Obj {
            node,
            stat,
            trail,
        }))
    }

    /// The store's own directory `name`, made if need be.
    pub(crate) fn own_dir(&self, name: &[u8]) -> Result<Obj> {
        let (node, stat) = match unless(Errno::NOENT, self.node.lookup(name))? {
            Some(found) => found,
            None => {
                unless(Errno::EXIST, self.node.make_dir(name, 0o700))?;
                self.node.lookup(name)?
            }
        };
        if stat.kind != FileType::Dir {
            return Err(crate::Error::Io(Errno::NOTDIR.into()).at(self.trail.path().join(path_of(name))));
        }
        Ok(self.entry(name, node, stat))
    }

    /// Of the contents of a small file, which is open for reading.
    pub(crate) fn hash(&self) -> Result<u128> {
        let mut bytes = vec![0; self.stat.size as usize];
        let len = self.node.read_at(&mut bytes, 0)?;
        Ok(twox_hash::XxHash3_128::oneshot(&bytes[..len]))
    }

    pub(crate) fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        self.node.names(&mut |name| {
            names.push(name.into());
            std::ops::ControlFlow::Continue(())
        })?;
        names.sort();
        Ok(names)
    }

    /// Shows `visit` each name for as long as it returns true. Returns whether it always did.
    pub(crate) fn all_names(&self, mut visit: impl FnMut(&[u8]) -> Result<bool>) -> Result<bool> {
        let mut outcome = Ok(true);
        self.node.names(&mut |name| {
            outcome = visit(name);
            if matches!(outcome, Ok(true)) {
                std::ops::ControlFlow::Continue(())
            } else {
                std::ops::ControlFlow::Break(())
            }
        })?;
        outcome
    }
}
