use bytes::Bytes;

use crate::{Lsn, Xid};

/// One entry of an undo log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Whose it is, or [`Xid::NONE`].
    pub xid: Xid,
    /// What it says.
    pub body: Body,
}

impl Record {
    /// A record of transaction `xid`.
    pub fn new(xid: Xid, body: Body) -> Self {
        Record { xid, body }
    }
}

/// The before-image of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The previous record of the chain.
    pub prev: Option<Lsn>,
    /// What is about to change.
    pub key: Bytes,
    /// What it holds before the change.
    pub image: Bytes,
    /// This is the transaction's oldest image of the key, which is the committed one.
    pub first: bool,
    /// The key is only locked: it will not change, and the image is empty.
    pub bare: bool,
    /// The transaction leaves something to clean up when it ends.
    pub litters: bool,
    /// Its clean-up must wait for the transactions that were aborted before it ended.
    pub lingers: bool,
}

impl Change {
    /// A first image with no clean-up.
    pub fn new(prev: Option<Lsn>, key: Bytes, image: Bytes) -> Self {
        Change { prev, key, image, first: true, bare: false, litters: false, lingers: false }
    }
}

/// The kinds of record. Times are nanoseconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Body {
    /// A before-image. Part of the chain.
    Change(Change),
    /// The transaction went back to a savepoint. Part of the chain.
    Rewound {
        /// The previous record of the chain.
        prev: Option<Lsn>,
        /// The head of the chain at the savepoint.
        to: Option<Lsn>,
    },
    /// The transaction was still at work at this time.
    Clock(u64),
    /// The transaction's changes are durable, and it awaits a decision under this name.
    Prepare(Bytes),
    /// The transaction stands.
    Commit,
    /// A prepared transaction does not stand. Others need no record to be aborted.
    Abort,
    /// Undo had not touched the transaction's keys before this time.
    UndoBegan(u64),
    /// The chain is durably reverted down to, but not including, `next`.
    Progress {
        /// The newest record still to revert, or `None` when the revert is complete.
        next: Option<Lsn>,
        /// How many changes have been reverted in all.
        applied: u64,
    },
    /// The transaction gives up this key: a lock that it needs no more, or a key durably restored ahead of the rest.
    Release(Bytes),
    /// The transaction is cleaned up, and nothing refers to it any more.
    Forget,
    /// A temporary change is about to be made, and this image takes it back. These form a stack.
    Protect(Bytes),
    /// All but this many of the oldest temporary changes are durably taken back.
    Mended(u32),
    /// Undo enters this key in the index under the transaction's name, to remember something. Not part of the chain.
    Mark(Bytes),
    /// The transaction is not to be cleaned up before this other one is.
    After(Xid),
}
