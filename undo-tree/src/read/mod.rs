//! The committed state: the disk, with other transactions' before-images laid over it.
//!
//! [`committed`] answers `stat` and `read`, and [`listing`] keeps track of a directory between its pages.
//! [`versions`] keeps a read in parts whole.

pub mod committed;
mod continuations;
pub mod listing;
pub mod observers;
pub mod old_copy;
pub mod versions;

use undo_txn::{Engine, View, Xid};

use crate::Result;
use crate::namespace::files::Files;
use crate::namespace::tree::Tree;

/// Whose changes a read sees, besides the committed ones.
#[derive(Clone, Copy, Debug)]
pub enum Viewpoint<'a> {
    Committed(&'a Engine<Files>),
    Open(undo_txn::Reader<'a, Files>),
    /// An open transaction, while one of its changes reads its data from the tree.
    Within(&'a Engine<Files>, Xid),
    Prepared(&'a Engine<Files>, &'a str),
}

impl<'a> Viewpoint<'a> {
    pub fn files(self) -> &'a Files {
        match self {
            Viewpoint::Committed(engine) | Viewpoint::Within(engine, _) | Viewpoint::Prepared(engine, _) => {
                engine.resource()
            }
            Viewpoint::Open(txn) => txn.resource(),
        }
    }

    /// Runs `read` under the latch. It may be run twice.
    pub fn look<T>(self, mut read: impl FnMut(&Tree) -> Result<T>) -> Result<T> {
        let read = |view: &View<Files>| read(&Tree::new(view));
        match self {
            Viewpoint::Committed(engine) => engine.read(read),
            Viewpoint::Open(txn) => txn.read(read),
            Viewpoint::Within(engine, xid) => engine.read_within(xid, read),
            Viewpoint::Prepared(engine, gid) => engine.read_prepared(gid, read),
        }
    }
}
