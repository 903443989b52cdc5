//! An entry of history: what one transaction changed, by path, and where the displaced versions lie.
//!
//! A [`Manifest`] has an [`Item`] for each changed name, with its object before and after. It is assembled from
//! [observations](observation), which go by identity, and it needs nothing of the log. [`Changes`] lists it by path.
//!
//! ```
//! use undo_disk::{Backend, Disk, Id, Linux, Obj};
//! use undo_entry::manifest_file::Opened;
//!
//! // Prints what each entry of a store's `history` directory says of itself.
//! # let history = tempfile::tempdir()?;
//! let disk = Linux::open(history.path(), Backend::Sync)?;
//! let entries = Obj::top(disk.root(), disk.root().stat()?, Id::ROOT, b"");
//! for name in entries.names()? {
//!     if let Some(Opened { summary, .. }) = Opened::of_entry(&entries, &name)? {
//!         println!("@{}: {:?}, {:?}", name.escape_ascii(), summary.outcome, summary.counts);
//!     }
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The modules that are hidden from this page are for `undo-fs`, which writes entries.

#[doc(hidden)]
pub mod assemble;
#[doc(hidden)]
pub mod changes;
mod facts;
mod format_2;
#[doc(hidden)]
pub mod framing;
#[doc(hidden)]
pub mod gather;
mod item;
mod manifest;
pub mod manifest_file;
#[doc(hidden)]
pub mod observation;
mod pairing;
mod path_order;

pub use changes::{Changes, Difference, Scope, Version};
pub use facts::Facts;
pub use item::{Counts, Item, Kept, Object, OldBytes, Outcome, Spot, Summary, When};
pub use manifest::{Descent, Manifest};
#[doc(hidden)]
pub use path_order::Listing;
pub use path_order::{Names, States};
