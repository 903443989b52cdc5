use bytes::Bytes;

use crate::{Lsn, Xid};

/// One entry of an undo log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The transaction that the record belongs to, or [`Xid::NONE`].
    pub xid: Xid,
    /// The record's kind and fields.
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
    /// What the key holds before the change.
    pub image: Bytes,
    /// This is the transaction's oldest image of the key, which is the committed one.
    pub first: bool,
    /// The record is lock-only: the key will not change, and the image is empty.
    pub bare: bool,
    /// The transaction needs a purge when it ends.
    pub litters: bool,
    /// Its purge is deferred until the transactions that were aborted before it ended are reverted. Only format 1 sets
    /// this; [`Body::After`] replaces it.
    pub lingers: bool,
    /// The record is logged ahead of any change, and does not count toward the transaction's size.
    pub ahead: bool,
}

impl Change {
    /// A first image with no purge.
    pub fn new(prev: Option<Lsn>, key: Bytes, image: Bytes) -> Self {
        Change { prev, key, image, first: true, bare: false, litters: false, lingers: false, ahead: false }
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
    /// A heartbeat: the transaction was still at work at this time.
    Clock(u64),
    /// The transaction's changes are durable, and it awaits a decision under this name.
    Prepare(Bytes),
    /// The transaction is committed.
    Commit,
    /// The transaction is committed, though its changes are not yet durable, nor perhaps made. Recovery redoes them,
    /// unless a commit or an abort follows.
    Promise,
    /// A prepared or promised transaction is rolled back. Others need no record to be aborted.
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
    /// The transaction is purged, and nothing refers to it any more.
    Forget,
    /// A system action begins: a temporary change is about to be made, and this image takes it back. They nest.
    Protect(Bytes),
    /// All but this many of the oldest system actions are durably undone.
    Mended(u32),
    /// Undo enters this key in the index under the transaction's name, to remember something. Not part of the chain.
    Mark(Bytes),
    /// The transaction is not to be purged before this other one is.
    After(Xid),
    /// The resource keeps so many further bytes of the transaction's undo outside the log.
    Kept(u64),
    /// The images that the last checkpoint lists for erasure are durably overwritten.
    Erased,
    /// Like [`Body::Forget`], and the transaction's images need no erasure of their own.
    ForgetSparing,
}
