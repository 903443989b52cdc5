//! The archive: keeping what an ended transaction displaced, in place of purging it. `undo-history` builds on this.
//!
//! A transaction that is told to [`keep`](crate::Transaction::keep) leaves an *entry*: its stash, and a [`Manifest`]
//! that says for each changed name what was there before and what is there after. An entry needs nothing of the log.
//!
//! | step | when | in |
//! |---|---|---|
//! | Observe both states of all that changed, and copy overwritten bytes | Before a commit or prepare is logged | `observe.rs` |
//! | The same, for a rollback | Before each key is restored | `capture.rs` |
//! | Make the manifest, and rename the stash into the archive | In the purge | `gather.rs`, `assemble.rs`, `file_away.rs` |
//!
//! Observations are durable before the step that makes them necessary, and the engine repeats a purge until it is
//! done. So once the store is drained, an entry exists exactly if its transaction ended, whatever crashed. The one
//! exception is a full disk: the transaction then ends without an entry, and a warning says so.
//!
//! # Paths
//!
//! An [`Inspector`] and an [`Edit`] reach both the tree and the entries. A relative path starts at the root, as
//! everywhere. A path that starts with `/` starts at the archive, so `/7/name` lies in entry 7.

mod assemble;
pub(crate) mod capture;
mod changes;
mod copy;
mod delete;
pub(crate) mod directory;
mod edit;
mod facts;
pub(crate) mod file_away;
mod framing;
mod gather;
mod inspect;
mod manifest;
pub(crate) mod observe;
pub(crate) mod tag;

pub use crate::disk::Space;
pub use directory::{Archive, ArchiveLock};
pub use edit::Edit;
pub use facts::{Facts, Hashing};
pub use inspect::{Bearings, Inspector};
pub use manifest::{Counts, Item, Kept, Manifest, Object, OldBytes, Outcome, Spot, Summary};
pub use tag::Keep;
