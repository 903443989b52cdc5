//! A durable log of opaque entries: checksummed segments and group commit, on io_uring or plain system calls.
//!
//! [`Wal::append`] returns at once with the entry's position, and [`Wal::flush_to`] waits until that position is
//! durable. Threads that wait at the same time share one flush.
//!
//! ```
//! # let scratch = tempfile::tempdir()?;
//! # let dir = scratch.path().join("log");
//! let wal = undo_wal::Wal::open(&dir)?;
//! let position = wal.append(b"hello")?;
//! wal.flush_to(position)?;
//! drop(wal);
//!
//! let wal = undo_wal::Wal::open(&dir)?;
//! for entry in wal.entries(wal.start()) {
//!     assert_eq!(entry?, (position, b"hello".to_vec()));
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Opening drops a torn tail, which a crash leaves, and refuses damage to anything that was flushed. After a
//! failed write or flush every later one fails too: open the log again to learn what reached the disk.

mod erase;
mod error;
mod flush;
mod frame;
mod group;
mod inspect;
mod open;
mod park;
mod position;
mod read;
mod rollover;
mod scan;
mod segment;
pub mod storage;
mod wal;

pub use error::{Error, Result};
pub use frame::MAX_ENTRY;
pub use group::Committer;
pub use inspect::inspect;
pub use open::Options;
pub use position::Position;
pub use read::{Backwards, Entries};
pub use wal::Wal;

/// An empty file that a failed write or flush leaves beside the log. Entries that were [written out](Wal::write_out) may
/// then be lost without a power cut. The log itself ignores the file, and its user may delete it.
pub const FAILED: &str = "failed";
