//! Sorted tables that need not fit in memory.
//!
//! A [`Table`] keeps its newest rows in
//! memory. When they fill its budget it writes them to a nameless file as a *run*: an immutable B-tree of checksummed
//! blocks. A lookup asks each run, a scan merges them, and runs of like size are merged so that there are few.
//! A small table never touches the disk. A finished table can be stored as one run in a file of its own.
//!
//! ```
//! use undo_disk::{Backend, Disk, Linux};
//! use undo_table::{Scratch, Table};
//!
//! # let dir = tempfile::tempdir()?;
//! let scratch = Scratch::new(Linux::open(dir.path(), Backend::Sync)?.root(), 4096);
//! let mut squares = Table::<u64, u64>::new(&scratch);
//! (0..10_000).try_for_each(|number| squares.insert(&number, &(number * number)))?;
//! assert_eq!(squares.get(&12)?, Some(144));
//! # Ok::<(), std::io::Error>(())
//! ```

mod key;
mod run;
mod scratch;
mod table;
#[cfg(test)]
mod tests;

pub use key::Key;
#[doc(hidden)]
pub use run::{Root, Run, Source};
pub use scratch::Scratch;
pub use table::{Cursor, Table};

/// The error for stored bytes that are not as they were written.
pub fn damaged() -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, "a block fails its checksum, or cannot be decoded")
}
