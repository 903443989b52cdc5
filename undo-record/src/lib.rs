//! The records of an undo log, and their encoding. This crate does no I/O.
//!
//! A transaction's [`Body::Change`] records form a chain from its newest back to its oldest. Each holds a key
//! and that key's before-image; what either means is up to the resource that wrote them.
//!
//! ```
//! use undo_record::{Body, Change, Record, Xid};
//!
//! let change = Change::new(None, "balance/7".into(), "100".into());
//! let record = Record::new(Xid::new(1), Body::Change(change));
//! let mut bytes = Vec::new();
//! record.encode(&mut bytes)?;
//! assert_eq!(Record::decode(bytes.into())?, record);
//! # Ok::<(), undo_record::Error>(())
//! ```
#![forbid(unsafe_code)]

mod codec;
mod ids;
mod record;

pub use bytes::Bytes;
pub use codec::{Error, MAX_IMAGE, MAX_KEY};
pub use ids::{Lsn, Xid};
pub use record::{Body, Change, Record};
