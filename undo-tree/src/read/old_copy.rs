//! The copy of a file's old bytes that a transaction keeps on its shelf, for runs too long to be worth logging.
//!
//! The copy has each byte at its own offset, and holes elsewhere. Where the filesystem has reflinks it shares the
//! file's blocks. A range is copied and synced first, with no latch held, and only then do spans in the log refer to
//! it. It is never copied again, so nothing that the log refers to changes. The rest of the copy means nothing.

use std::ops::Range;

use undo_disk::{Handle, Id};
use undo_txn::Xid;

use crate::namespace::files::Files;
use crate::namespace::stash::PAPERS;
use crate::{Error, Result};

/// The name of a file's copy among the transaction's papers.
pub fn name_of_copy(id: Id) -> String {
    format!("old.{id}")
}

/// A copy that is open for reading.
pub struct OldCopy(Handle);

fn cut_short() -> Error {
    undo_txn::Error::Damaged("the copy of its old bytes".into()).into()
}

impl OldCopy {
    /// Opens the copy that transaction `xid` has of file `id`. `None` if another program has removed the copy.
    pub fn find(files: &Files, xid: Xid, id: Id) -> Result<Option<OldCopy>> {
        let papers = files.stash.shelf(xid)?.map_or(Ok(None), |shelf| shelf.0.lookup(PAPERS.as_bytes()))?;
        let copy = papers.map_or(Ok(None), |papers| papers.lookup(name_of_copy(id).as_bytes()))?;
        Ok(copy.map(|copy| copy.node.open(false)).transpose()?.map(OldCopy))
    }

    pub fn open(files: &Files, xid: Xid, id: Id) -> Result<OldCopy> {
        OldCopy::find(files, xid, id)?.ok_or_else(|| Error::Missing("the copy of its old bytes".into()))
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        if self.0.read_at(buffer, offset)? == buffer.len() { Ok(()) } else { Err(cut_short()) }
    }

    /// Whether the copy has all of `range`, and only zeros there, as it does past the old end of a file that had grown.
    pub fn is_zero(&self, range: Range<u64>) -> Result<bool> {
        let mut old = vec![0; (range.end - range.start) as usize];
        Ok(self.0.read_at(&mut old, range.start)? == old.len() && old.iter().all(|&byte| byte == 0))
    }

    pub fn restore(&self, file: &Handle, range: Range<u64>) -> Result<()> {
        if range.is_empty() || self.salvage(file, range.clone())? == range.end { Ok(()) } else { Err(cut_short()) }
    }

    /// Writes to `file` as much of `range` as the copy has. Returns the offset where that part ends.
    pub fn salvage(&self, file: &Handle, range: Range<u64>) -> Result<u64> {
        Ok(file.copy_range(&*self.0, range)?)
    }
}
