//! A directory tree as a resource manager: changing it in place, reading its committed state, and undoing.
//!
//! Most programs want `undo-fs`, which adds the store's upkeep, history, and handles that read like `std::fs`.
//!
//! ```
//! use undo_tree::{Op, Writer};
//!
//! # let root = tempfile::tempdir()?;
//! let engine = undo_tree::open(root.path())?;
//! let mut txn = engine.begin();
//! Writer::new(&txn).apply(&mut txn, &[Op::Mkdir { path: "etc".into(), mode: None, parents: false }])?;
//! assert!(root.path().join("etc").exists());
//! txn.rollback_and_wait()?;
//! assert!(!root.path().join("etc").exists());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The modules are layers, and each uses only those before it: `namespace`; `read`; `write` and `undo`; [`external`];
//! and `manager`, which the engine calls. Those that are hidden from this page are for `undo-fs`.

#[doc(hidden)]
pub mod error;
pub mod external;
mod manager;
#[doc(hidden)]
pub mod namespace;
mod op;
#[doc(hidden)]
pub mod read;
#[doc(hidden)]
pub mod undo;
#[doc(hidden)]
pub mod write;

pub use error::{Error, ErrorKind, Result};
pub use manager::open;
pub use namespace::files::Files;
pub use namespace::history::{History, Need};
pub use op::Op;
pub use undo::rescued_from;
pub use write::Writer;
