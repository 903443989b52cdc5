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
#[doc(hidden)]
#[allow(missing_docs, reason = "most methods are the system call of their name")]
pub mod disk;
mod error;
pub mod external;
mod files;
mod format;
mod home;
mod metadata;
mod namespace;
pub mod nodes;
mod op;
mod options;
mod origin;
mod read;
mod sorted;
mod store;
mod transaction;
mod undo;
mod write;

pub use error::{Error, ErrorKind, Result};
pub use format::describe::describe;
pub use home::{
    Detached, Emptied, READ_SOCKET, STORE_DIR, STORE_XATTR, StoreInfo, detach, discarded_dir, explain_denial,
    find_root, has_store, remove_unused_store, root_of_store_around, store_dir,
};
pub use metadata::{Change, ChangeKind, FileType, Metadata, Page, Timestamp, Xattrs};
pub use op::{Op, RenameFlag};
pub use options::Options;
pub use origin::Origin;
pub use read::{Part, Reader};
pub use store::Store;
pub use transaction::Transaction;
pub use undo::rescued_from;
pub use undo_recovery::Mode as RecoveryMode;
pub use undo_txn::{Error as EngineError, Phase, Recovery, Rollback, Status, TransactionStatus, Xid};
pub use undo_wal::storage::Backend;
