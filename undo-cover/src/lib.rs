//! Covers: what a few directories hold, logged ahead of the changes to them.
//!
//! An undo record must be durable before its change is made, and a flush for each change is slow. A [`Cover`] lists the
//! names, identities and attributes in the directories that a transaction is likely to change next, and the bytes of
//! small files. Once it is durable, changes that it accounts for need no flush of their own: if a power cut loses their
//! records, recovery finds them by comparing the cover with the disk.
//!
//! This crate makes covers and stores them. It knows nothing of logs or transactions.
//!
//! ```
//! use undo_cover::{Budget, Cover, Unguarded};
//! use undo_disk::{Backend, Disk, Id, Linux, Obj};
//!
//! # let dir = tempfile::tempdir()?;
//! std::fs::write(dir.path().join("notes"), "old")?;
//! let disk = Linux::open(dir.path(), Backend::Auto)?;
//! let root = Obj::top(disk.root(), disk.root().stat()?, Id::ROOT, b"");
//!
//! let mut cover = Cover::new(disk.now(), disk.boot(), Default::default());
//! cover.survey(&root, b"notes", Budget { takes_bytes: true, ..Budget::default() }, &Unguarded)?;
//! let cover = Cover::decode(&cover.encode().unwrap()).unwrap();
//! assert_eq!(cover.entry(root.slot(b"notes")).unwrap().bytes.as_deref(), Some(&b"old"[..]));
//! assert!(cover.takes_for_new(root.slot(b"draft")));
//! # Ok::<(), std::io::Error>(())
//! ```

#![forbid(unsafe_code)]

mod cover;
mod pace;
mod survey;

pub use cover::{Cover, Dir, Entry, LIFE};
pub use pace::{Budget, Order, Pace};
pub use survey::{Access, Guard, Unguarded};
