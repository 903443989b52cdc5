//! History for a store of files: undo what was committed, and redo what was undone or rolled back.
//!
//! ```
//! use undo_history::{History, Request};
//!
//! # let root = tempfile::tempdir()?;
//! std::fs::write(root.path().join(".env"), "KEY=1")?;
//! let store = undo_fs::Store::open(&root)?;
//! let history = History::new(&store);
//!
//! let mut txn = history.begin("tidy up")?;
//! txn.unlink(".env")?;
//! txn.commit()?;
//!
//! history.undo(&Request::default())?;
//! assert_eq!(store.read(".env")?, b"KEY=1");
//! history.redo(&Request::default())?;
//! assert!(store.read(".env").is_err());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A labelled transaction leaves an *entry* in the store's [`undo_fs::archive`]: what it displaced, and the state that
//! it left. An undo is a new transaction that puts the displaced state back. So it is atomic across any crash, and it
//! leaves an entry of its own. A redo takes back that entry in the same way.
//!
//! An undo goes in three steps:
//!
//! 1. The *ledger* says which entries, and which of their items, are to be taken back (`ledger.rs`).
//! 2. They are taken back in a *draft* of the tree, which finds every conflict (`draft.rs`, `take_back/`).
//! 3. Only then is the difference between the draft and the disk applied (`apply/`).
//!
//! Manifests and drafts are sorted tables that spill to the disk, so a million paths take little more memory than a few.
#![forbid(unsafe_code)]

mod apply;
mod catalog;
mod choose;
mod conflicts;
mod content;
mod diff;
mod draft;
mod error;
mod expiry;
mod flags;
mod git;
mod history;
mod ledger;
mod links;
mod loaded;
mod mtimes;
mod pool;
mod rescues;
mod retention;
mod revert;
mod span;
mod state;
mod tag;
mod take_back;

pub use diff::Diff;
pub use error::{Conflict, Error, Problem, Result};
pub use history::{Entry, History, Kind, MAX_LABEL, Usage};
pub use retention::Retention;
pub use revert::{Report, Request, Target};
pub use state::{PastState, Side};
pub use tag::{Epilogue, recorded_tag};
pub use undo_entry::{Counts, Difference, Facts, Scope, Version};
pub use undo_fs::archive::{Cause, Expiry};
