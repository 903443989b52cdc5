//! What file operations put in the undo log: their keys, and each key's before-image. docs/format.md gives the bytes.
//!
//! ```
//! use undo_disk::{Id, Place};
//! use undo_format::image::{Image, SlotImage};
//! use undo_format::key::Key;
//!
//! let key = Key::Slot(Place { dir: Id::ROOT, name: b"app.conf" });
//! let image = SlotImage { occupant: None, moves_to: None, receives: None };
//! assert_eq!(Key::decode(&key.encode()), Some(key));
//! assert_eq!(undo_format::describe(&key.encode(), &image.encode()), r#"name "app.conf" in 0-0 was free"#);
//! ```
#![allow(missing_docs, reason = "docs/format.md explains each field")]

pub mod attributes;
mod describe;
pub mod image;
pub mod key;
pub mod origin;
pub mod redo;

pub use describe::describe;

/// Decoding fails only with [`undo_txn::Error::Damaged`].
pub type Result<T, E = undo_txn::Error> = std::result::Result<T, E>;
