//! The archive: keeping what an ended transaction displaced, in place of purging it. `undo-history` builds on this.
//!
//! A transaction that is told to [`keep`](crate::Transaction::keep) leaves an *entry*: its stash, and a [`Manifest`](undo_entry::Manifest)
//! that says for each changed name what was there before and what is there after. An entry needs nothing of the log.
//!
//! | step | when | in |
//! |---|---|---|
//! | Observe both states of all that changed, and copy overwritten bytes | Before a commit or prepare is logged | `sealing.rs`, `observe.rs` |
//! | The same, for a rollback | Before each key is restored | `capture.rs` |
//! | Make the manifest, and rename the stash into the archive | In the purge | `file_away.rs` |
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

mod capture;
mod complete;
mod copy;
mod ctimes;
mod delete;
pub(crate) mod directory;
mod edit;
mod examine;
mod expiry;
mod file_away;
mod handle;
pub(crate) mod hook;
mod in_parallel;
mod inspect;
mod observe;
pub(crate) mod recorded;
pub(crate) mod sealing;
mod stock;
pub(crate) mod tag;
pub(crate) mod undecided;
mod written;

pub use ctimes::NotedCtimes;
pub use edit::Edit;
pub use examine::Hashing;
pub use expiry::{Cause, Expiry, FIRST_DAY, Pins};
pub use handle::{Archive, ArchiveLock};
pub use inspect::{Bearings, Inspector};
pub use tag::Keep;
