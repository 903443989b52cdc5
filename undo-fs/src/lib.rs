//! Crash-safe transactions over ordinary files, changed in place, with constant-time rollback and recovery.
//!
//! ```
//! # let root = tempfile::tempdir()?;
//! let store = undo_fs::Store::open(&root)?;
//!
//! let mut txn = store.begin();
//! txn.mkdir("etc")?;
//! txn.put("etc/app.conf", "port = 80\n")?;
//! txn.commit()?;
//!
//! let mut txn = store.begin();
//! txn.remove_tree("etc")?;
//! txn.rollback()?; // Or crash.
//! assert_eq!(store.read("etc/app.conf")?, b"port = 80\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Calls through the store see only committed data and their own changes. Programs that read the directory directly
//! see uncommitted changes too, and see a large rollback only when it is reverted: [`Store::drain`] waits for that,
//! and so does closing the store.

pub mod archive;
mod listing;
pub mod nodes;
mod options;
mod origin;
mod reader;
mod reconcile;
pub mod rescued;
mod store;
mod transaction;

pub use options::Options;
pub use reader::Reader;
pub use store::Store;
pub use transaction::{File, Transaction};
pub use undo_disk::{Backend, RenameFlag};
pub use undo_format::origin::Origin;
pub use undo_recovery::Mode as RecoveryMode;
pub use undo_state::{Change, ChangeKind, FileType, Metadata, Page, Part, State, Timestamp, Xattrs};
pub use undo_tree::{Error, ErrorKind, Op, Result, external};
pub use undo_txn::{Error as EngineError, Phase, Recovery, Rollback, Status, TransactionStatus, Xid};
