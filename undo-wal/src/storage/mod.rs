//! Where a log keeps its files: a real [`Directory`], or anything else that implements [`Storage`].

mod directory;
mod mapped;
mod uring;

use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;

pub use directory::{Backend, Directory};
pub use uring::Ring;

/// A flat set of named files. A new, changed or removed name is durable only after [`Storage::sync`].
pub trait Storage: Debug + Send + Sync {
    /// Every name.
    fn list(&self) -> io::Result<Vec<String>>;

    /// Makes a file of `reserve` zeros that can be overwritten on a full disk. It replaces any file of that name.
    fn create(&self, name: &str, reserve: u64) -> io::Result<Arc<dyn File>>;

    /// Opens a file.
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;

    /// Opens a file whose length is final, for reading. Only bytes that nobody needs any more are still overwritten.
    fn open_sealed(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.open(name)
    }

    /// Renames a file in one step, replacing any file named `to`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// Removes a name. Open files stay readable.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Makes the names durable.
    fn sync(&self) -> io::Result<()>;

    /// A number that nobody can foresee, for the checksums of a new segment. A simulator replays its own.
    fn salt(&self) -> u64 {
        RandomState::new().hash_one(())
    }

    /// A word for how files are written, for status reports.
    fn backend(&self) -> &'static str {
        "sync"
    }
}

/// A file of a [`Storage`].
pub trait File: Debug + Send + Sync {
    /// The length in bytes.
    fn size(&self) -> io::Result<u64>;

    /// Fills `buffer` from `offset`, or fails.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Writes all of `bytes` at `offset`.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Writes all of `bytes` at `offset`, then makes the whole file's contents durable.
    fn write_and_sync(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Sends a written range on its way to the disk, so that a later sync has less to wait for. It makes nothing durable.
    fn start_writeback(&self, _offset: u64, _len: u64) -> io::Result<()> {
        Ok(())
    }

    /// An offset from which the file holds only zeros.
    fn data_end(&self) -> io::Result<u64> {
        self.size()
    }
}
