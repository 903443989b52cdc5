//! A handle together with the way that led to it.

use std::ffi::{OsStr, OsString};
use std::io::{self, Result};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use undo_state::FileType;

use crate::{Handle, Id, Place, Stat, unless};

/// An open object, with its attributes and the way that led to it.
#[derive(Clone, Debug)]
pub struct Obj {
    /// The handle.
    pub node: Handle,
    /// The attributes as of the lookup.
    pub stat: Stat,
    /// Its name, and those of its ancestors.
    pub trail: Arc<Trail>,
}

/// An object and its ancestors, up to the directory that the way started from.
pub struct Trail {
    /// Its identity.
    pub id: Id,
    /// Its name.
    pub name: Box<[u8]>,
    /// `None` at the top.
    pub parent: Option<Arc<Trail>>,
    /// How many ancestors it has.
    pub depth: usize,
}

/// Drops the ancestors in a loop, since recursion could overflow the stack in a deep tree.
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

/// Bytes as a path.
pub fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// [`path_of`], for bytes that are owned.
pub fn into_path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

/// `path` with no `.` in it, so that the root's is empty.
pub fn components_path(path: &Path) -> PathBuf {
    components(bytes_of(path)).map(path_of).collect()
}

/// The names in a path, without the empty ones and `.`.
pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// A path as bytes.
pub fn bytes_of(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

impl Trail {
    /// The trail of an object of which only the last place is known.
    pub fn of_place(id: Id, place: Place) -> Arc<Trail> {
        let parent = Arc::new(Trail { id: place.dir, name: Box::default(), parent: None, depth: 0 });
        Arc::new(Trail { id, name: place.name.into(), parent: Some(parent), depth: 1 })
    }

    /// The object itself, and then its ancestors.
    pub fn ancestry(&self) -> impl Iterator<Item = &Trail> {
        std::iter::successors(Some(self), |trail| trail.parent.as_deref())
    }

    /// Its directory and its name there.
    pub fn place(&self) -> Place<'_> {
        Place { dir: self.parent.as_ref().map_or(Id::ROOT, |parent| parent.id), name: &self.name }
    }

    /// Whether `other` is this object or one of its ancestors.
    pub fn lies_in(&self, other: &Trail) -> bool {
        self.depth
            .checked_sub(other.depth)
            .and_then(|up| self.ancestry().nth(up))
            .is_some_and(|step| step.id == other.id)
    }

    /// Whether the trail starts at the root.
    pub fn is_in_tree(&self) -> bool {
        self.ancestry().last().is_some_and(|top| top.id == Id::ROOT)
    }

    /// The path along the trail. It is empty for the root.
    pub fn path(&self) -> PathBuf {
        let names: Vec<&Path> = self.ancestry().map(|trail| path_of(&trail.name)).collect();
        names.into_iter().rev().collect()
    }
}

impl Obj {
    /// An object that trails start from.
    pub fn top(node: Handle, stat: Stat, id: Id, name: &[u8]) -> Obj {
        Obj { node, stat, trail: Arc::new(Trail { id, name: name.into(), parent: None, depth: 0 }) }
    }

    /// Its identity.
    pub fn id(&self) -> Id {
        self.trail.id
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.stat.kind == FileType::Dir
    }

    /// The place of `name` in this directory.
    pub fn slot<'a>(&self, name: &'a [u8]) -> Place<'a> {
        Place { dir: self.id(), name }
    }

    /// `node`, as this directory's entry `name`.
    pub fn entry(&self, name: &[u8], node: Handle, stat: Stat) -> Obj {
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
    pub fn lookup(&self, name: &[u8]) -> Result<Option<Obj>> {
        Ok(unless(Errno::NOENT, self.node.lookup(name))?.map(|(node, stat)| self.entry(name, node, stat)))
    }

    /// [`Obj::lookup`], for names with slashes between them.
    pub fn lookup_path(&self, path: &[u8]) -> Result<Option<Obj>> {
        let child = |dir: Option<Obj>, name| dir.map_or(Ok(None), |dir| dir.lookup(name));
        components(path).try_fold(Some(self.clone()), child)
    }

    /// The directory above this one, if that is still the one on its trail and can be had through `..`.
    pub fn climb(&self) -> Result<Option<Obj>> {
        let Some(trail) = self.trail.parent.clone().filter(|parent| parent.depth > 0) else { return Ok(None) };
        let found = unless(Errno::ACCESS, unless(Errno::XDEV, unless(Errno::NOENT, self.node.lookup(b".."))))?;
        Ok(found.flatten().flatten().filter(|(_, stat)| Id::of(stat) == trail.id).map(|(node, stat)| Obj {
            node,
            stat,
            trail,
        }))
    }

    /// The private directory `name`, made if need be.
    pub fn own_dir(&self, name: &[u8]) -> Result<Obj> {
        let (node, stat) = match unless(Errno::NOENT, self.node.lookup(name))? {
            Some(found) => found,
            None => {
                unless(Errno::EXIST, self.node.make_dir(name, 0o700))?;
                self.node.lookup(name)?
            }
        };
        if stat.kind != FileType::Dir {
            let path = self.trail.path().join(path_of(name));
            return Err(io::Error::new(
                io::ErrorKind::NotADirectory,
                format!("{path:?}: {}", io::Error::from(Errno::NOTDIR)),
            ));
        }
        Ok(self.entry(name, node, stat))
    }

    /// The XXH3-128 of a small file's contents. The file must be open for reading.
    pub fn hash(&self) -> Result<u128> {
        let mut bytes = vec![0; self.stat.size as usize];
        let len = self.node.read_at(&mut bytes, 0)?;
        Ok(twox_hash::XxHash3_128::oneshot(&bytes[..len]))
    }

    /// A directory's names, in byte order.
    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        self.node.names(&mut |name| {
            names.push(name.into());
            std::ops::ControlFlow::Continue(())
        })?;
        names.sort();
        Ok(names)
    }

    /// Whether a directory has no entry.
    pub fn is_empty(&self) -> Result<bool> {
        self.all_names(|_| Ok(false))
    }

    /// Shows `visit` each name for as long as it returns true. Returns whether it always did.
    pub fn all_names<E: From<io::Error>>(
        &self,
        mut visit: impl FnMut(&[u8]) -> std::result::Result<bool, E>,
    ) -> std::result::Result<bool, E> {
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
