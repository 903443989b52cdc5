//! Taking stock of an ended transaction's shelf: where each object is, what it takes, and that each copy can be checked.

use std::io;
use std::ops::Range;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;
use undo_disk::{BLOCK, Id, Obj};
use undo_entry::assemble::Shelf;
use undo_entry::{Object, OldBytes, Outcome};
use undo_format::image::MAX_HASHED;
use undo_table::{Scratch, Table};
use undo_tree::error::unless;
use undo_tree::namespace::tree::Tree;

use crate::archive::hook::HasArchive;
use crate::{Error, FileType, Result, Timestamp};

/// A reflinked copy costs nothing to make, so it gets a checksum only if that takes reading no more than this.
const MAX_READ_OF_REFLINK: u64 = 16 << 20;
const CHUNK: u64 = 1 << 20;

/// One name on a shelf.
#[derive(Serialize, Deserialize)]
struct Stashed {
    size: u64,
    mtime: Timestamp,
    /// The space that a large file takes, which can be far less than its size.
    allocated: Option<u64>,
}

pub(super) struct Stock<'a> {
    tree: &'a Tree<'a>,
    shelf: &'a Obj,
    papers: &'a Obj,
    outcome: Outcome,
    /// The names on the shelf, by identity and path.
    links: Table<(Id, Vec<u8>), Stashed>,
    /// The space that the objects and copies of the entry take.
    pub(super) bytes: u64,
}

impl<'a> Stock<'a> {
    pub(super) fn take(
        scratch: &Scratch,
        tree: &'a Tree,
        [shelf, papers]: [&'a Obj; 2],
        outcome: Outcome,
    ) -> Result<Self> {
        let mut stock = Stock { tree, shelf, papers, outcome, links: Table::new(scratch), bytes: 0 };
        stock.list(shelf, b"").and_then(|()| Ok(stock.links.settle()?)).map(|()| stock)
    }

    /// Adds the names in `bin` to `links`. `prefix` is the path of `bin` on the shelf.
    fn list(&mut self, bin: &Obj, prefix: &[u8]) -> Result<()> {
        let list = |name: &[u8]| {
            let Some(obj) = unless(Errno::XDEV, bin.lookup(name))?.flatten() else { return Ok(true) };
            if prefix.is_empty() && obj.is_dir() && self.tree.files.stash.is_bin(&obj) {
                return self.list(&obj, &[name, b"/"].concat()).map(|()| true);
            }
            // Another program's directory must not expire with the entry. It is left out, so the purge rescues it.
            if self.outcome == Outcome::RolledBack && obj.is_dir() && !self.tree.log.has_made(obj.id())? {
                return Ok(true);
            }
            let allocated = (obj.stat.size > MAX_HASHED).then(|| obj.node.allocated()).transpose()?;
            let stashed = Stashed { size: obj.stat.size, mtime: obj.stat.mtime, allocated };
            Ok(self.links.insert(&(obj.id(), [prefix, name].concat()), &stashed).map(|()| true)?)
        };
        bin.all_names::<Error>(list).map(drop)
    }

    fn open(&self, path: &[u8]) -> Result<Option<Obj>> {
        let Some(file) = self.shelf.lookup_path(path)? else { return Ok(None) };
        Ok(unless(Errno::ACCESS, file.node.open(false))?.map(|node| Obj { node, ..file }))
    }

    /// Returns the space that a kept object takes.
    ///
    /// A file with no other name that was written to on the shelf, through a descriptor that was still open, is kept
    /// as it is now. What is written through another name is an alteration.
    fn weigh(&self, id: Id, object: &mut Object) -> Result<u64> {
        let (facts, link) = (&mut object.after, self.links.scan(&id).next().transpose()?);
        if let Some(((_, path), link)) = link.as_ref().filter(|_| facts.kind == FileType::File && facts.nlink == 1)
            && (link.size, link.mtime) != (facts.size, facts.mtime)
        {
            let file = self.open(path)?.filter(|file| file.stat.size <= MAX_HASHED);
            (facts.size, facts.mtime, facts.digest) =
                (link.size, link.mtime, file.as_ref().map(Obj::hash).transpose()?);
        }
        Ok(link.and_then(|(_, link)| link.allocated).unwrap_or(facts.size.next_multiple_of(BLOCK)))
    }

    /// Gives a digest to the old bytes that have none, or else a seal to their file. Returns the space that they take.
    fn seal_copy(&self, object: &mut Object) -> Result<u64> {
        let Some(old) = object.old_bytes.as_ref().filter(|old| !old.path.is_empty()) else { return Ok(0) };
        let blocks = |old: &OldBytes| old.data.iter().map(|it| (it.end - it.start).next_multiple_of(BLOCK)).sum();
        let is_sealed = old.digest.is_some() && object.whole_bytes.is_none();
        let Some(copy) = (!is_sealed).then(|| self.open(old.path.as_bytes())).transpose()?.flatten() else {
            return Ok(blocks(old));
        };
        let first_block = old.data.first().map_or(0..BLOCK, |first| first.start..first.start + BLOCK);
        let is_reflink = self.papers.node.make_file(0o600)?.reflink(&*copy.node, first_block)?;
        let space = blocks(object.whole_bytes.as_ref().filter(|_| !is_reflink).unwrap_or(old));
        for old in object.old_bytes.iter_mut().chain(&mut object.whole_bytes).filter(|old| old.digest.is_none()) {
            if is_reflink && old.size() > MAX_READ_OF_REFLINK {
                object.copy_seal = Some((copy.stat.size, copy.stat.mtime));
            } else {
                old.digest = Some(digest(&copy, &old.data)?);
            }
        }
        Ok(space)
    }
}

fn digest(file: &Obj, ranges: &[Range<u64>]) -> Result<u128> {
    let (mut hasher, mut buffer) = (XxHash3_128::new(), vec![0; CHUNK as usize]);
    for range in ranges {
        for start in range.clone().step_by(CHUNK as usize) {
            let len = file.node.read_at(&mut buffer[..(range.end - start).min(CHUNK) as usize], start)?;
            hasher.write(&buffer[..len]);
        }
    }
    Ok(hasher.finish_128())
}

impl Stock<'_> {
    fn complete(&mut self, id: Id, object: &mut Object, is_kept: bool) -> Result<()> {
        if self.outcome == Outcome::RolledBack {
            // What rolled-back work wrote to a file and then removed is not worth keeping, unless the file has another name.
            if !object.was_there && object.after.nlink < 2 {
                (object.before, object.old_bytes) = (None, None);
            }
            // The object was observed before its restore, which has moved its ctime.
            if object.after.size > MAX_HASHED {
                object.after.ctime =
                    self.tree.files.archive().ctimes.get(self.tree.files, object.after.identity)?.left.pop();
            }
        }
        object.note_if_whole();
        self.bytes += if is_kept { self.weigh(id, object)? } else { 0 } + self.seal_copy(object)?;
        Ok(())
    }
}

impl Shelf for Stock<'_> {
    fn links(&self, id: Id) -> io::Result<Vec<Vec<u8>>> {
        self.links.scan(&id).map(|row| row.map(|((_, path), _)| path)).collect()
    }

    fn take_stock(&mut self, id: Id, object: &mut Object, is_kept: bool) -> io::Result<()> {
        self.complete(id, object, is_kept).map_err(io::Error::other)
    }
}
