//! The archive: keeping what an ended transaction displaced, in place of purging it. `undo-history` builds on this.
//!
//! A transaction that is told to [`keep`](crate::Transaction::keep) leaves an *entry*: its stash, and a [`Manifest`]
//! that says for each changed name what was there before and what is there after. An entry needs nothing of the log.
//!
//! | step | when | in |
//! |---|---|---|
//! | Observe both states of all that changed, and copy overwritten bytes | Before a commit or prepare is logged | `sealing.rs`, `observe.rs` |
//! | The same, for a rollback | Before each key is restored | `capture.rs` |
//! | Make the manifest, and rename the stash into the archive | In the purge | `gather.rs`, `assemble.rs`, `file_away.rs` |
//! | List a manifest's changes by path | For a diff | `changes.rs` |
//!
//! The diff of an open or held transaction goes the same way, from observations to a manifest (`undecided.rs`).
//!
//! Observations are durable before the step that makes them necessary, and the engine repeats a purge until it is
//! done. So once the store is drained, an entry exists exactly if its transaction ended, whatever crashed. The one
//! exception is a full disk: [`Keep`] says what happens then.
//!
//! # Paths
//!
//! An [`Inspector`] and an [`Edit`] reach both the tree and the entries. A relative path starts at the root, as
//! everywhere. A path that starts with `/` starts at the archive, so `/7/name` lies in entry 7.

mod assemble;
pub(crate) mod capture;
mod changes;
mod complete;
mod copy;
mod ctimes;
mod delete;
pub(crate) mod directory;
mod edit;
pub(crate) mod expiry;
mod facts;
pub(crate) mod file_away;
mod format_2;
mod framing;
mod gather;
mod handle;
mod inspect;
mod item;
mod manifest;
mod manifest_file;
pub(crate) mod observe;
mod pairing;
mod path_order;
pub(crate) mod sealing;
mod stock;
pub(crate) mod tag;
pub(crate) mod undecided;
mod written;

pub use crate::disk::Space;
pub use crate::sorted::{Cursor, Key, Scratch, Table};
pub use changes::{Changes, Difference, Scope, Version};
pub use ctimes::NotedCtimes;
pub use edit::Edit;
pub use expiry::{Cause, Expiry, FIRST_DAY, Pins};
pub use facts::{Facts, Hashing};
pub use handle::{Archive, ArchiveLock};
pub use inspect::{Bearings, Inspector, Names};
pub use item::{Counts, Item, Kept, Object, OldBytes, Outcome, Spot, Summary, When};
pub use manifest::{Descent, Manifest};
pub use path_order::States;
pub use tag::Keep;
