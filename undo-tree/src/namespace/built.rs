//! The marks on files that a build has made or written.
//!
//! An output's mtime says which sources it has seen. With the present time, an old output would look up to date. So
//! neither a rollback nor history gives that to a marked file, or to one that takes its place.

use undo_disk::Identity;
use undo_format::key::{self, Key};

use crate::Result;
use crate::namespace::tree::Tree;

/// Whether the view's transaction has marked `file`.
pub fn is_built(tree: &Tree, file: Identity) -> Result<bool> {
    Ok(tree.view.owner(&Key::Built(tree.view.xid(), file).encode())?.is_some())
}

/// Visits each file that the view's transaction has marked.
pub fn for_each(tree: &Tree, mut visit: impl FnMut(Identity) -> Result<()>) -> Result<()> {
    let prefix = key::built_by(tree.view.xid());
    let visit = |key: Key, _: &_| match key {
        Key::Built(_, file) => visit(file).map(|()| None::<()>),
        _ => Ok(None),
    };
    tree.log.find_key(&prefix, &prefix, |_| true, visit).map(drop)
}
