//! Writes a run from keys in order.

use std::io;
use std::sync::Arc;

use undo_record::Xid;
use undo_wal::storage::{File, Storage};

use super::block::{self, Builder, Extent};
use super::run::{self, Run, RunInfo};
use super::{Entry, filter};

const WRITE_SIZE: usize = 256 << 10;

pub(super) struct Writer<'a> {
    storage: &'a dyn Storage,
    number: u64,
    /// Made on the first write: most checkpoints find nothing alive.
    file: Option<Arc<dyn File>>,
    written: u64,
    buffer: Vec<u8>,
    /// The unfinished block of each level, leaves first.
    levels: Vec<Builder>,
    filter: Vec<u8>,
    entries: u64,
    owners: Option<(Xid, Xid)>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(storage: &'a dyn Storage, number: u64, at_most: u64) -> Self {
        let filter = vec![0; filter::lines_for(at_most) as usize * filter::LINE];
        let buffer = run::HEADER.to_vec();
        Writer { storage, number, file: None, written: 0, buffer, levels: Vec::new(), filter, entries: 0, owners: None }
    }

    pub(super) fn push(&mut self, key: &[u8], entry: Entry) -> io::Result<()> {
        // A leaf is closed only for a key that follows, so the open one always has the last key.
        assert!(self.levels.first().is_none_or(|leaf| *leaf.last_key < *key), "X2: a key is out of order");
        let hash = filter::hash(key);
        let line = filter::line_offset(hash, (self.filter.len() / filter::LINE) as u64);
        filter::add(&mut self.filter[line..], hash);
        self.entries += 1;
        if entry.xid != Xid::NONE {
            let (oldest, newest) = self.owners.unwrap_or((entry.xid, entry.xid));
            self.owners = Some((oldest.min(entry.xid), newest.max(entry.xid)));
        }
        self.push_at(0, key, block::entry_to_value(entry))
    }

    fn push_at(&mut self, level: usize, key: &[u8], value: [u64; 2]) -> io::Result<()> {
        if level == self.levels.len() {
            self.levels.push(Builder::default());
        }
        if self.levels[level].is_full() {
            self.close(level)?;
        }
        self.levels[level].push(key, value);
        Ok(())
    }

    fn close(&mut self, level: usize) -> io::Result<()> {
        let (body, last_key) = (self.levels[level].take(), std::mem::take(&mut self.levels[level].last_key));
        let extent = self.emit(&body)?;
        self.push_at(level + 1, &last_key, [extent.offset, extent.len])
    }

    fn emit(&mut self, body: &[u8]) -> io::Result<Extent> {
        if self.buffer.len() >= WRITE_SIZE {
            self.file()?.write_at(&self.buffer, self.written)?;
            self.written += self.buffer.len() as u64;
            self.buffer.clear();
        }
        let offset = self.written + self.buffer.len() as u64;
        self.buffer.extend_from_slice(body);
        self.buffer.extend(block::checksum(self.number, offset, body));
        Ok(Extent { offset, len: (body.len() + block::CHECKSUM) as u64 })
    }

    fn file(&mut self) -> io::Result<Arc<dyn File>> {
        let file = self.file.take().map_or_else(|| self.storage.create(&run::name(self.number), 0), Ok)?;
        Ok(self.file.insert(file).clone())
    }

    /// The run, unless it would be empty.
    pub(super) fn finish(mut self, syncs: bool) -> io::Result<Option<Run>> {
        if self.levels.first().is_none_or(Builder::is_empty) {
            return Ok(None);
        }
        let mut top = 0;
        while top + 1 < self.levels.len() {
            self.close(top)?;
            top += 1;
        }
        let body = self.levels[top].take();
        let root = self.emit(&body)?;
        let filter = std::mem::take(&mut self.filter);
        for page in filter.chunks(block::SIZE) {
            self.emit(page)?;
        }
        let file = self.file()?;
        if syncs {
            file.write_and_sync(&self.buffer, self.written)
        } else {
            file.write_at(&self.buffer, self.written)
        }?;
        let (oldest, newest) = self.owners.unwrap_or((Xid::NONE, Xid::NONE));
        let info = RunInfo {
            number: self.number,
            entries: self.entries,
            root,
            height: top as u64 + 1,
            filter_offset: root.offset + root.len,
            filter_lines: (filter.len() / filter::LINE) as u64,
            oldest,
            newest,
        };
        Ok(Some(Run { info, file }))
    }
}

impl Drop for Writer<'_> {
    /// Removes an unfinished run, since it holds space and a full disk is the likeliest reason why it is unfinished.
    fn drop(&mut self) {
        if self.file.take().is_some_and(|file| Arc::strong_count(&file) == 1)
            && let Err(error) = self.storage.remove(&run::name(self.number))
        {
            tracing::warn!(%error, "an unfinished index run stays until the next checkpoint");
        }
    }
}
