//! The stash: where a transaction keeps what it has removed or replaced, until its purge.
//!
//! Each transaction has a directory, its *shelf*. An object's links are named by its identity, and then `.1`, `.2`, ….
//! The first few lie on the shelf itself, and the rest in subdirectories by inode number. In one large hashed
//! directory each move would dirty another block, and the first write after an abort would wait for all of them.
//!
//! Making and removing a directory costs as much as the rest of a small commit. So a first file that is replaced lies
//! beside the shelves, as the transaction's *single*, and many transactions need no shelf at all.

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::io::Errno;
use undo_disk::{Id, Obj, Trail};
use undo_txn::Xid;

use crate::error::unless;
use crate::{Error, Result};

/// The directory on a shelf for the files that the store itself writes there.
pub const PAPERS: &str = "papers";
const MAX_LOOSE: usize = 256;

#[derive(Debug)]
pub struct Stash {
    pub top: Obj,
    /// How many of a transaction's links go on its shelf itself, counted since the store was opened.
    max_loose: usize,
    loose: Mutex<HashMap<Xid, usize>>,
    /// The shelf, and the subdirectory of one, that were used last.
    last_used: Mutex<[Option<Obj>; 2]>,
}

/// A shelf or one of its subdirectories.
#[derive(Clone, Debug)]
pub struct Bin(pub Obj);

/// The name of an object's bin, which is part of the format. Files that were made together have close inode numbers and
/// are likely to be removed together, so they share a bin.
fn bin_name(id: Id) -> String {
    (id.inode() / 1024 % 1024).to_string()
}

fn single_name(xid: Xid) -> Vec<u8> {
    format!("{xid}.file").into_bytes()
}

impl Stash {
    /// `slice` is how many records a revert undoes between two syncs.
    pub fn new(top: Obj, slice: usize) -> Stash {
        Stash { top, max_loose: slice.min(MAX_LOOSE), loose: Mutex::default(), last_used: Mutex::default() }
    }

    fn open(&self, parent: &Obj, name: &str) -> Result<Option<Bin>> {
        let last = &mut self.last_used.lock()[usize::from(parent.id() != self.top.id())];
        if last.as_ref().is_none_or(|last| last.trail.place() != parent.slot(name.as_bytes())) {
            let Some(dir) = parent.lookup(name.as_bytes())? else { return Ok(None) };
            *last = Some(dir);
        }
        Ok(last.clone().map(Bin))
    }

    fn make(&self, parent: &Obj, name: &str) -> Result<Bin> {
        Ok(self.open(parent, name)?.map_or_else(|| parent.own_dir(name.as_bytes()).map(Bin), Ok)?)
    }

    pub fn shelf(&self, xid: Xid) -> Result<Option<Bin>> {
        self.open(&self.top, &xid.to_string())
    }

    pub fn make_shelf(&self, xid: Xid) -> Result<Bin> {
        self.make(&self.top, &xid.to_string())
    }

    /// The transaction's shelf, and the bin that its next link to `id` goes in.
    pub fn make_bin(&self, xid: Xid, id: Id) -> Result<(Bin, Bin)> {
        let shelf = self.make_shelf(xid)?;
        let count = *self.loose.lock().entry(xid).and_modify(|count| *count += 1).or_default();
        // If there is no room for a bin, the shelf serves: undo stashes too, and must get by on the one inode that the
        // reserve frees.
        let make = || unless(Errno::DQUOT, unless(Errno::NOSPC, self.make(&shelf.0, &bin_name(id))));
        let bin = if count < self.max_loose { None } else { make()?.flatten() };
        Ok((shelf.clone(), bin.unwrap_or(shelf)))
    }

    /// The name in [`Stash::top`] for the transaction's single, if it has stashed nothing yet.
    pub fn claim_single(&self, xid: Xid) -> Option<Vec<u8>> {
        let mut loose = self.loose.lock();
        (!loose.contains_key(&xid)).then(|| (loose.insert(xid, 0), single_name(xid)).1)
    }

    /// The transaction's single. Replacing a file exchanges the old and the new one, so the single may be either. Only
    /// a race with another program makes it anything else.
    pub fn single(&self, xid: Xid) -> Result<Option<Obj>> {
        Ok(self.top.lookup(&single_name(xid))?)
    }

    /// Whether `bin` holds nothing but empty bins.
    pub fn is_empty(&self, bin: &Obj) -> Result<bool> {
        bin.all_names::<Error>(|name| match bin.lookup(name)? {
            Some(entry) => Ok(entry.is_dir() && self.is_bin(&entry) && self.is_empty(&entry)?),
            None => Ok(true),
        })
    }

    /// The directory and the link that `look`, which is one of [`Bin`]'s methods, finds for `id`.
    pub fn fetch(&self, xid: Xid, id: Id, look: Look) -> Result<Option<(Obj, Obj)>> {
        for bin in self.bins_for(xid, id)? {
            if let Some(link) = look(&bin, id)? {
                return Ok(Some((bin.0, link)));
            }
        }
        Ok(self.single(xid)?.filter(|single| single.id() == id).map(|single| (self.top.clone(), single)))
    }

    /// Those of the transaction's bins that may hold `id`.
    fn bins_for(&self, xid: Xid, id: Id) -> Result<impl Iterator<Item = Bin>> {
        let shelf = self.shelf(xid)?;
        let inner = shelf.as_ref().map_or(Ok(None), |shelf| self.open(&shelf.0, &bin_name(id)))?;
        Ok(inner.into_iter().chain(shelf))
    }

    /// How many links to `id` a transaction has here.
    pub fn count(&self, xid: Xid, id: Id) -> Result<u64> {
        let mut count = u64::from(self.single(xid)?.is_some_and(|single| single.id() == id));
        for bin in self.bins_for(xid, id)? {
            for number in 0..bin.height(id)? {
                count += u64::from(bin.0.lookup(&name(id, number))?.is_some_and(|link| link.id() == id));
            }
        }
        Ok(count)
    }

    /// Whether `dir` is a bin, as against a directory of the tree, stashed or not.
    pub fn is_bin(&self, dir: &Obj) -> bool {
        let is_number = |step: &&Trail| step.name.iter().all(u8::is_ascii_digit);
        dir.trail.ancestry().find(|step| !is_number(step)).is_some_and(|step| step.id == self.top.id())
    }

    /// Drops the cached handles of the last shelf and bin. Call it when a shelf is deleted or moved.
    pub fn forget_shelves(&self) {
        *self.last_used.lock() = [None, None];
    }

    /// The shelf of a transaction that will stash nothing more.
    pub fn take_shelf(&self, xid: Xid) -> Result<Option<Bin>> {
        self.loose.lock().remove(&xid);
        self.shelf(xid)
    }
}

type Look = fn(&Bin, Id) -> Result<Option<Obj>>;

fn name(id: Id, number: u64) -> Vec<u8> {
    if number == 0 { id.to_string() } else { format!("{id}.{number}") }.into_bytes()
}

impl Bin {
    /// A number that is free, and is 0 or follows one that is taken.
    fn height(&self, id: Id) -> Result<u64> {
        let is_taken = |number| self.0.lookup(&name(id, number)).map(|found| found.is_some());
        let (mut low, mut high) = (0, 0);
        while is_taken(high)? {
            (low, high) = (high + 1, 2 * high + 1);
        }
        while low < high {
            let middle = low.midpoint(high);
            if is_taken(middle)? { low = middle + 1 } else { high = middle }
        }
        Ok(high)
    }

    /// Has `fill`, which must not replace anything, fill a free name of `id`'s. Returns the name.
    pub fn add(&self, id: Id, fill: impl Fn(&[u8]) -> Result<()>) -> Result<Vec<u8>> {
        let first = name(id, 0);
        if unless(Errno::EXIST, fill(&first))?.is_some() {
            return Ok(first);
        }
        let free = name(id, self.height(id)?);
        fill(&free).map(|()| free)
    }

    /// The newest link to `id`. A name may hold another object, since replacing a file swaps the two.
    pub fn find(&self, id: Id) -> Result<Option<Obj>> {
        let Some(first) = self.0.lookup(&name(id, 0))? else { return Ok(None) };
        if first.id() == id && (first.is_dir() || first.stat.nlink == 1) {
            return Ok(Some(first));
        }
        let mut links = (0..self.height(id)?).rev().map(|number| self.0.lookup(&name(id, number)).transpose());
        Ok(links.by_ref().flatten().find(|link| link.as_ref().map_or(true, |link| link.id() == id)).transpose()?)
    }

    /// The object under the newest of `id`'s names, unless that object is `id` itself.
    pub fn find_replacement(&self, id: Id) -> Result<Option<Obj>> {
        let Some(newest) = self.height(id)?.checked_sub(1) else { return Ok(None) };
        Ok(self.0.lookup(&name(id, newest))?.filter(|link| link.id() != id))
    }

    /// Like [`Bin::find`], also where a power cut has left gaps in the numbers. It reads the whole bin.
    pub fn search(&self, id: Id) -> Result<Option<Obj>> {
        let (prefix, mut found) = (name(id, 0), None);
        self.0.all_names::<Error>(|name| {
            if name.starts_with(&prefix) {
                found = self.0.lookup(name)?.filter(|link| link.id() == id);
            }
            Ok(found.is_none())
        })?;
        Ok(found)
    }
}
