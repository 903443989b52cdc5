//! The copy of a file's old bytes that a transaction keeps on its shelf, for runs too long to be worth logging.
//!
//! The copy has each byte at its own offset, and holes elsewhere. Where the filesystem has reflinks it shares the
//! file's blocks. A range is copied and synced first, with no latch held, and only then do spans in the log refer to
//! it. It is never copied again, so nothing that the log refers to changes. The rest of the copy means nothing.

use std::io;
use std::ops::Range;
use std::thread::JoinHandle;

use foldhash::HashMap;
use rangemap::RangeSet;
use undo_txn::{ResourceManager, Transaction, Xid};

use crate::archive::expiry::Need;
use crate::archive::observe::{PAPERS, papers};
use crate::disk::Handle;
use crate::files::Files;
use crate::format::key::{BLOCK, Id};
use crate::namespace::object::Obj;
use crate::write::dirty::Dirty;
use crate::{Error, Result};

/// Its name among the transaction's papers.
pub(crate) fn name_of_copy(id: Id) -> String {
    format!("old.{id}")
}

/// A copy that is open for reading.
pub(crate) struct OldCopy(Handle);

fn cut_short() -> Error {
    undo_txn::Error::Damaged("the copy of its old bytes".into()).into()
}

impl OldCopy {
    /// `None` if another program has removed it.
    pub(crate) fn find(files: &Files, xid: Xid, id: Id) -> Result<Option<OldCopy>> {
        let papers = files.stash.shelf(xid)?.map_or(Ok(None), |shelf| shelf.0.lookup(PAPERS.as_bytes()))?;
        let copy = papers.map_or(Ok(None), |papers| papers.lookup(name_of_copy(id).as_bytes()))?;
        Ok(copy.map(|copy| copy.node.open(false)).transpose()?.map(OldCopy))
    }

    pub(crate) fn open(files: &Files, xid: Xid, id: Id) -> Result<OldCopy> {
        OldCopy::find(files, xid, id)?.ok_or_else(|| Error::Missing("the copy of its old bytes".into()))
    }

    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        if self.0.read_at(buffer, offset)? == buffer.len() { Ok(()) } else { Err(cut_short()) }
    }

    /// Whether it has all of `range`, and only zeros there. So it is past the old end of a file that had grown.
    pub(crate) fn is_zero(&self, range: Range<u64>) -> Result<bool> {
        let mut old = vec![0; (range.end - range.start) as usize];
        Ok(self.0.read_at(&mut old, range.start)? == old.len() && old.iter().all(|&byte| byte == 0))
    }

    pub(crate) fn restore(&self, file: &Handle, range: Range<u64>) -> Result<()> {
        if range.is_empty() || self.salvage(file, range.clone())? == range.end { Ok(()) } else { Err(cut_short()) }
    }

    /// Gives `file` what there is of `range`. Returns where that ends.
    pub(crate) fn salvage(&self, file: &Handle, range: Range<u64>) -> Result<u64> {
        Ok(file.copy_range(&*self.0, range)?)
    }
}

/// Whether a caller waits for long work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    Wait,
    /// It has other things to do, and asks again.
    Yield,
}

/// Makes one transaction's copies.
#[derive(Debug, Default)]
pub(crate) struct Copier {
    /// What is durably copied.
    copied: HashMap<Id, RangeSet<u64>>,
    /// At most one for each file.
    running: HashMap<Id, JoinHandle<io::Result<Range<u64>>>>,
}

impl Copier {
    /// The first copied range of a file that ends after `offset`.
    pub(crate) fn next_copied(&self, id: Id, offset: u64) -> Option<Range<u64>> {
        self.copied.get(&id)?.overlapping(offset..u64::MAX).next().cloned()
    }

    /// Copies `range`, of which no part is copied yet, or finishes a copy of the file that is under way. Returns false
    /// if that is still so.
    pub(crate) fn copy(
        &mut self,
        txn: &mut Transaction<Files>,
        file: &Obj,
        range: Range<u64>,
        pace: Pace,
    ) -> Result<bool> {
        let id = file.id();
        if pace == Pace::Yield && self.running.get(&id).is_some_and(|thread| !thread.is_finished()) {
            return Ok(false);
        }
        let copied = match self.running.remove(&id) {
            Some(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => {
                let (copy, disk, from) = (self.make(txn, id)?, txn.resource().disk.clone(), file.node.clone());
                let work = move || {
                    // It stops short if another program has cut the file.
                    let end = copy.copy_range(&*from, range.clone())? / BLOCK * BLOCK;
                    disk.sync(std::slice::from_ref(&copy)).map(|_| range.start..end)
                };
                let thread = std::thread::Builder::new().name("undo-copy".into());
                match (pace == Pace::Yield).then(|| thread.spawn(work.clone())) {
                    Some(Ok(thread)) => {
                        self.running.insert(id, thread);
                        return Ok(false);
                    }
                    // The command may have used up the user's threads.
                    Some(Err(_)) | None => work(),
                }
            }
        };
        let files = txn.resource();
        match copied.map_err(Error::from) {
            Ok(range) if range.is_empty() => {}
            Ok(range) => self.copied.entry(id).or_default().insert(range),
            Err(error) if files.is_out_of_space(&error) && files.archive.give_way(files, Need::Room) => {}
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// The copy of a file, open for writing, and with a durable name.
    fn make(&mut self, txn: &mut Transaction<Files>, id: Id) -> Result<Handle> {
        let (is_new, name) = (!self.copied.contains_key(&id), name_of_copy(id));
        if is_new {
            // The request for a purge must be durable before there is anything to purge.
            txn.apply(|_, _| Ok(()))?;
        }
        let (files, mut dirty) = (txn.resource(), Dirty::default());
        let papers = papers(files, txn.xid(), &mut dirty)?;
        let copy = match papers.lookup(name.as_bytes())? {
            Some(copy) => Obj { node: copy.node.open(true)?, ..copy },
            None => {
                let node = papers.node.make_file(0o600)?;
                papers.node.link(name.as_bytes(), &*node)?;
                papers.entry(name.as_bytes(), node.clone(), node.stat()?)
            }
        };
        if is_new {
            files.touch_written(&mut dirty, &copy);
            files.sync(dirty)?;
            self.copied.insert(id, RangeSet::new());
        }
        Ok(copy.node)
    }

    /// Waits for the copies that are under way. No record refers to them, so it does not matter how they end.
    pub(crate) fn stop(&mut self) {
        self.running.drain().for_each(|(_, thread)| drop(thread.join()));
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.stop();
    }
}
