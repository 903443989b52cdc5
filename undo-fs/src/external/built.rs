//! The marks on files that a build has made or written.
//!
//! An output's mtime says which sources it has seen. With the present time, an old output would look up to date. So
//! neither a rollback nor history gives that to a marked file, or to one that takes its place.

use super::Identity;
use crate::format::key::{self, Key};
use crate::namespace::tree::Tree;
use crate::write::planner::Planner;
use crate::{Result, Transaction};

impl Transaction {
    /// Marks a file that the transaction changes or displaces as the output of a build, as
    /// [`Request::Built`](super::Request::Built) does for another process.
    pub fn mark_built(&mut self, file: Identity) -> Result<()> {
        self.with_planner(|planner| planner.mark_built(file))
    }
}

impl Planner<'_> {
    /// The mark needs no flush of its own: the record that allows the write comes after it.
    pub(super) fn mark_built(&self, file: Identity) -> Result<()> {
        self.plan.lock(&Key::Built(self.plan.xid(), file).encode()).map(drop)
    }
}

/// Whether the view's transaction has marked `file`.
pub(crate) fn is_built(tree: &Tree, file: Identity) -> Result<bool> {
    Ok(tree.view.owner(&Key::Built(tree.view.xid(), file).encode())?.is_some())
}

/// Visits each file that the view's transaction has marked.
pub(crate) fn for_each(tree: &Tree, mut visit: impl FnMut(Identity) -> Result<()>) -> Result<()> {
    let prefix = key::built_by(tree.view.xid());
    let visit = |key: Key, _: &_| match key {
        Key::Built(_, file) => visit(file).map(|()| None::<()>),
        _ => Ok(None),
    };
    tree.log.find_key(&prefix, &prefix, |_| true, visit).map(drop)
}
