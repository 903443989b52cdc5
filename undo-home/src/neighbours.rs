//! Other roots and their stores, where they lie beneath this root.
//!
//! No root is made within another, but one can be made above another, or moved into it. The two share no locks, so the
//! outer one leaves the inner one's tree and store alone.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use undo_disk::{Id, Obj, STORE_XATTR};
use undo_state::FileType;

use crate::pointer::{Pointer, TREE};
use crate::site::{find_root, open_dir, store_dir};
use crate::{Error, MARKER, Result, STORE_DIR};

/// The errors which say that a name or an xattr is not there, or not for this user to see.
const NOT_SEEN: [Errno; 8] = [
    Errno::NOENT,
    Errno::NOTDIR,
    Errno::NODATA,
    Errno::OPNOTSUPP,
    Errno::XDEV,
    Errno::ACCESS,
    Errno::LOOP,
    Errno::NAMETOOLONG,
];

fn seen<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if Errno::from_io_error(&error).is_some_and(|errno| NOT_SEEN.contains(&errno)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Refuses `obj`, which lies beneath the root at `top`, if it is another root or another root's store.
pub fn must_not_be_anothers(top: &Path, obj: &Obj) -> Result<()> {
    if !obj.is_dir() || obj.id() == Id::ROOT {
        return Ok(());
    }
    let path = || top.join(obj.trail.path());
    let other = if is_root(obj, path)? { Some(path()) } else { root_served_by(obj, path)? };
    other.map_or(Ok(()), |root| Err(Error::AnotherRoot(root)))
}

/// Whether `dir` is a root, as [`find_root`] judges. The usual cases need no path.
fn is_root(dir: &Obj, path: impl Fn() -> PathBuf) -> io::Result<bool> {
    let pointer = seen(dir.node.xattr(STORE_XATTR.as_bytes()))?.and_then(|value| Pointer::decode(&value));
    if pointer.is_some_and(|pointer| pointer.identity == Id::of(&dir.stat).to_string()) {
        return Ok(true);
    }
    let Some((folder, _)) = seen(dir.node.lookup(STORE_DIR.as_bytes()))? else { return Ok(false) };
    match folder.lookup(MARKER.as_bytes()) {
        // A symlink for a marker belongs to a root that has lost its xattr, or to a mere copy of a tree.
        Ok((_, marker)) if marker.kind == FileType::Symlink => Ok(find_root(&path()) == Some(path())),
        // Another user's store cannot be looked into, and still makes its directory a root.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(true),
        marker => Ok(seen(marker)?.is_some()),
    }
}

/// The root whose store `dir` is. A copy of a store has none.
fn root_served_by(dir: &Obj, path: impl Fn() -> PathBuf) -> io::Result<Option<PathBuf>> {
    // A store is closed to other users, and testing that first spares most directories a lookup.
    let is_closed = dir.stat.mode & 0o077 == 0;
    if !is_closed || seen(dir.node.lookup(TREE.as_bytes()))?.is_none_or(|(_, tree)| tree.kind != FileType::File) {
        return Ok(None);
    }
    let Some(root) = seen(open_dir(&path()).and_then(Pointer::in_store))?.flatten() else { return Ok(None) };
    Ok((seen(store_dir(&root.path))? == Some(path())).then_some(root.path))
}
