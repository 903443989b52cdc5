//! Transactions with an undo log and constant-time rollback, over any [`ResourceManager`].
//!
//! A transaction changes data in place. Before it changes a *key* it logs the key's before-image, and the version
//! index then maps the key to that record. What an index entry means depends on the state of its owner:
//!
//! | owner                      | a reader gets    | a writer                      |
//! |----------------------------|------------------|-------------------------------|
//! | none, ended, or the caller | the live data    | goes on                       |
//! | active or prepared         | the before-image | waits                         |
//! | aborted, not yet restored  | the before-image | restores the key, and goes on |
//!
//! So rollback is one change of state. `undo-worker` restores the keys afterwards, and `undo-recovery` opens an
//! [`Engine`]. This crate starts no threads.
//!
//! | to                                | read                                                     |
//! |-----------------------------------|----------------------------------------------------------|
//! | write a resource manager          | the [`guide`], then [`ResourceManager`], [`Plan`], [`View`] |
//! | run transactions                  | [`Engine`], [`Transaction`]                              |
//! | schedule reverts and purges       | [`backlog`]                                              |
//! | see how an engine is recovered    | [`restart`]                                              |
//!
//! ```
//! use std::{collections::HashMap, sync::Mutex};
//! use undo_txn::{Error, ResourceManager, Undo, View};
//!
//! #[derive(Default)]
//! struct Cells(Mutex<HashMap<Vec<u8>, Vec<u8>>>);
//!
//! impl ResourceManager for Cells {
//!     type Error = Error;
//!     type Dirty = ();
//!     fn restore(&self, _: &View<Self>, undo: &Undo, _: &mut ()) -> Result<(), Error> {
//!         self.0.lock().unwrap().insert(undo.key.to_vec(), undo.image.to_vec());
//!         Ok(())
//!     }
//!     fn sync(&self, _: ()) -> Result<(), Error> {
//!         Ok(()) // A real resource makes its changes durable here.
//!     }
//! }
//!
//! # let dir = tempfile::tempdir()?;
//! let engine = undo_recovery::open(&dir, Cells::default())?;
//! let cells = &engine.resource().0;
//! let mut txn = engine.begin();
//! txn.set_instant_abort_threshold(0);
//! txn.plan(|plan| plan.save(b"a", || Ok(b"old".to_vec())))?;
//! txn.apply(|_, _| Ok(cells.lock().unwrap().insert(b"a".into(), b"new".into())))?;
//! assert!(txn.rollback()?.deferred);
//! assert_eq!(engine.read(|view| view.before_image(b"a"))?.unwrap(), "old");
//! engine.drain()?;
//! assert_eq!(cells.lock().unwrap()[&b"a"[..]], b"old");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Invariants
//!
//! 1. **Log first.** A before-image is durable before the change that it undoes is made, or recovery can
//!    work it out from what was [logged ahead](Plan::log_ahead).
//! 2. **Force, then commit.** Changes are durable before the commit or prepare record is, so there is no redo.
//!    The one exception is a [promise](Transaction::promise), whose own record says how to redo its changes.
//! 3. **Presumed abort.** A transaction with neither record is aborted. Whoever waits for a revert returns only
//!    when the restores, and then the record of their end, are durable.
//! 4. **Restore to a state.** A restore is right whichever changes reached the disk, and right when repeated. It
//!    syncs even if it changed nothing.
//! 5. **A key changes hands only after its restore is durable** and logged.
//! 6. **Nothing that undo may need is freed.**
//! 7. **An error is never success.** A failed revert stays pending, visible, and is retried.
//!
//! The index and the transaction table have invariants of their own, X1 to X4 and B1 to B4. They are assertions, which
//! stay on in release builds.
#![forbid(unsafe_code)]

mod ahead;
pub mod backlog;
mod checkpoint;
mod config;
mod decide;
mod drain;
mod engine;
mod erase;
mod error;
pub mod guide;
mod index;
mod journal;
mod lanes;
mod lease;
mod locks;
mod manifest;
mod owner;
mod plan;
mod promise;
mod purge;
mod reader;
mod rebuild;
mod resource;
pub mod restart;
mod restore;
mod revert;
mod savepoint;
mod status;
mod table;
mod transaction;
mod view;

pub use bytes::Bytes;
pub use config::Config;
pub use decide::Rollback;
pub use engine::Engine;
pub use error::Error;
pub use owner::{Owner, Standing, TransactionInfo};
pub use plan::Plan;
pub use reader::Reader;
pub use resource::{Cause, ResourceManager, Undo};
pub use status::{Phase, Recovery, Status, TransactionStatus};
pub use transaction::Transaction;
pub use undo_record::{Error as RecordError, MAX_IMAGE, MAX_KEY, Xid};
pub use undo_wal::Error as LogError;
pub use view::{ChangeCursor, View};
