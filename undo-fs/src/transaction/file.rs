//! A file of a transaction, for code that takes `std::io` traits.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use rustix::io::Errno;

use super::Transaction;
use crate::{Op, Result};

/// Writes are gathered up to this size, since each one that reaches the store flushes the log.
const BUFFER: usize = 4 << 20;
/// A read fetches at least this much.
const READ_AHEAD: usize = 64 << 10;

/// A file that is open for reading and writing in a transaction, which has locked it.
///
/// Writes are buffered until a seek, a read, a flush or the drop. If one fails then, so does the transaction, and its
/// commit reports that. So no lost write goes unnoticed.
///
/// ```
/// use std::io::{Seek, SeekFrom, Write};
///
/// # let root = tempfile::tempdir()?;
/// let store = undo_fs::Store::open(&root)?;
/// let mut txn = store.begin();
/// let mut file = txn.create_file("report")?;
/// writeln!(file, "rows: ?")?;
/// file.seek(SeekFrom::Start(6))?;
/// write!(file, "7")?;
/// drop(file);
/// txn.commit()?;
/// assert_eq!(store.read_to_string("report")?, "rows: 7\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct File<'a> {
    txn: &'a mut Transaction,
    path: PathBuf,
    position: u64,
    /// The bytes that end at `position`, and have yet to be written.
    unwritten: Vec<u8>,
    /// The bytes from `position` on that a read has fetched ahead.
    ahead: io::Cursor<Vec<u8>>,
}

impl Transaction {
    /// Locks a regular file that exists, and opens it at its start. Writes change it in place.
    pub fn open_file(&mut self, path: impl Into<PathBuf>) -> Result<File<'_>> {
        let path = path.into();
        self.lock(&path)?;
        self.reader().read_at(&path, 0, 0)?;
        Ok(File::new(self, path))
    }

    /// [Puts](Op::Put) an empty file at `path`, and opens it. A file that may not be written to is refused.
    pub fn create_file(&mut self, path: impl Into<PathBuf>) -> Result<File<'_>> {
        let path = path.into();
        // The new file would get the old one's mode, so the first write would fail, after the old bytes have gone.
        match self.write_at(&path, [], 0) {
            Err(error) if error.is(Errno::ACCESS) || self.check().is_err() => return Err(error),
            _ => self.put(&path, [])?,
        }
        Ok(File::new(self, path))
    }
}

impl<'a> File<'a> {
    fn new(txn: &'a mut Transaction, path: PathBuf) -> Self {
        File { txn, path, position: 0, unwritten: Vec::new(), ahead: io::Cursor::default() }
    }

    /// Cuts the file, or extends it with zeros. The position stays.
    pub fn set_len(&mut self, length: u64) -> Result<()> {
        self.write_out()?;
        self.ahead = io::Cursor::default();
        self.txn.truncate(&self.path, length)
    }

    fn write_out(&mut self) -> Result<()> {
        if self.unwritten.is_empty() {
            return self.txn.check();
        }
        let (offset, data) = (Some(self.position - self.unwritten.len() as u64), std::mem::take(&mut self.unwritten));
        // The caller has been told that these bytes are written, so even a plain refusal fails the transaction.
        self.txn.apply(&[Op::Write { path: self.path.clone(), data, offset }]).inspect_err(|error| self.txn.fail(error))
    }
}

impl Write for File<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.txn.check()?;
        if self.unwritten.len() == BUFFER {
            self.write_out()?;
        }
        let taken = &bytes[..bytes.len().min(BUFFER - self.unwritten.len())];
        self.unwritten.extend_from_slice(taken);
        (self.position, self.ahead) = (self.position + taken.len() as u64, io::Cursor::default());
        Ok(taken.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.write_out()?)
    }
}

impl Read for File<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.write_out()?;
        if self.ahead.position() == self.ahead.get_ref().len() as u64 {
            let (data, _) = self.txn.reader().read_at(&self.path, self.position, buffer.len().max(READ_AHEAD))?;
            self.ahead = io::Cursor::new(data);
        }
        self.ahead.read(buffer).inspect(|&len| self.position += len as u64)
    }
}

impl Seek for File<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.write_out()?;
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(distance) => self.txn.reader().stat(&self.path)?.size.checked_add_signed(distance),
        };
        self.position = position.filter(|&position| i64::try_from(position).is_ok()).ok_or(Errno::INVAL)?;
        self.ahead = io::Cursor::default();
        Ok(self.position)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        Ok(self.position)
    }
}

impl Drop for File<'_> {
    fn drop(&mut self) {
        let _fails_the_transaction = self.write_out();
    }
}
