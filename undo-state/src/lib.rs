//! One trait for reading a directory tree as it is in one state: committed, held for review, or past.
//!
//! Code that is written against [`State`] reads them all. This one adds up the sizes of the files beneath a directory:
//!
//! ```
//! use std::path::Path;
//!
//! use undo_state::{FileType, State};
//!
//! fn size<S: State>(state: &S, path: &Path) -> Result<u64, S::Error> {
//!     let metadata = state.metadata(path)?;
//!     if metadata.kind != FileType::Dir {
//!         return Ok(metadata.size);
//!     }
//!     state.all_names(path)?.iter().map(|name| size(state, &path.join(name))).sum()
//! }
//! ```
//!
//! | implementor | reads |
//! |---|---|
//! | `undo_fs::Reader` | The committed state, alone or with the changes of one open or held transaction |
//! | `undo_fs::nodes::Nodes` | The same by open node and not by path, for the mount |
//! | `undo_history::PastState` | The state before or after an entry of history |
//! | `undo_rpc::RemoteState` | Any of those, through a daemon |
#![forbid(unsafe_code)]

mod bytes;
mod metadata;
mod state;

pub use bytes::Bytes;
pub use metadata::{Change, ChangeKind, FileType, Metadata, Page, Part, Timestamp, Xattrs};
pub use state::{ReadError, State};
