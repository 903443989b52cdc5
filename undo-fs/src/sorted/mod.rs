//! Sorted tables that need not fit in memory.
//!
//! A transaction can change millions of paths, and history works on all of them. A [`Table`] keeps its newest rows in
//! memory. When they fill its budget it writes them to a nameless file as a *run*: an immutable B-tree of checksummed
//! blocks. A lookup asks each run, a scan merges them, and runs of like size are merged so that there are few.
//! A small table never touches the disk. The manifest of an entry is such runs too, in a file of its own.

mod key;
mod run;
mod scratch;
mod table;
#[cfg(test)]
mod tests;

pub use key::Key;
pub(crate) use run::{Root, Run, Source};
pub use scratch::Scratch;
pub use table::{Cursor, Table};

/// The error for stored bytes that are not as they were written.
pub(crate) fn damaged() -> crate::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, "a block fails its checksum, or cannot be decoded").into()
}
