//! Making the [copy](crate::read::old_copy) of a file's old bytes. A long range is copied on a thread of its own.

use std::io;
use std::ops::Range;
use std::thread::JoinHandle;

use foldhash::HashMap;
use rangemap::RangeSet;
use undo_disk::{BLOCK, Handle, Id, Obj};
use undo_txn::Transaction;

use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::history::Need;
use crate::read::old_copy::name_of_copy;
use crate::write::papers;
use crate::{Error, Result};

/// Whether a caller waits for long work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Wait,
    /// The caller has other things to do, and asks again later.
    Yield,
}

/// Makes one transaction's copies.
#[derive(Debug, Default)]
pub struct Copier {
    /// What is durably copied.
    copied: HashMap<Id, RangeSet<u64>>,
    /// The threads that are copying, at most one for each file.
    running: HashMap<Id, JoinHandle<io::Result<Range<u64>>>>,
}

impl Copier {
    /// The first copied range of a file that ends after `offset`.
    pub fn next_copied(&self, id: Id, offset: u64) -> Option<Range<u64>> {
        self.copied.get(&id)?.overlapping(offset..u64::MAX).next().cloned()
    }

    /// Copies `range`, of which no part is copied yet, or finishes a copy of the file that is under way. Returns false
    /// while a thread is still copying.
    pub fn copy(&mut self, txn: &mut Transaction<Files>, file: &Obj, range: Range<u64>, pace: Pace) -> Result<bool> {
        let id = file.id();
        if pace == Pace::Yield && self.running.get(&id).is_some_and(|thread| !thread.is_finished()) {
            return Ok(false);
        }
        let copied = match self.running.remove(&id) {
            Some(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => {
                let (copy, disk, from) = (self.make(txn, id)?, txn.resource().disk.clone(), file.node.clone());
                let work = move || {
                    // The copy stops short if another program has cut the file.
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
            Err(error) if files.is_out_of_space(&error) && files.history.give_way(files, Need::Room) => {}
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
    pub fn stop(&mut self) {
        self.running.drain().for_each(|(_, thread)| drop(thread.join()));
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.stop();
    }
}
