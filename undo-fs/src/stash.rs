//! The stash: where a transaction keeps what it has removed or replaced, until it is cleaned up.
//!
//! Each transaction has a directory. An object's links there are named by its identity, and then `.1`, `.2`, ….

use parking_lot::Mutex;
use rustix::io::Errno;
use undo_txn::Xid;

use crate::error::unless;
use crate::key::Id;
use crate::object::Obj;
use crate::{RenameFlag, Result};

/// Clean-up moves a directory that lies deeper than this to the top, so it needs few descriptors.
const MAX_DEPTH: usize = 32;

#[derive(Debug)]
pub(crate) struct Stash {
    pub(crate) top: Obj,
    last_used: Mutex<Option<(Xid, Obj)>>,
}

/// One transaction's directory.
#[derive(Debug)]
pub(crate) struct Shelf(pub(crate) Obj);

impl Stash {
    pub(crate) fn new(top: Obj) -> Stash {
        Stash { top, last_used: Mutex::default() }
    }

    pub(crate) fn shelf(&self, xid: Xid) -> Result<Option<Shelf>> {
        let mut last_used = self.last_used.lock();
        if last_used.as_ref().is_none_or(|(last, _)| *last != xid) {
            let Some(dir) = self.top.lookup(xid.to_string().as_bytes())? else { return Ok(None) };
            *last_used = Some((xid, dir));
        }
        Ok(last_used.as_ref().map(|(_, dir)| Shelf(dir.clone())))
    }

    pub(crate) fn make_shelf(&self, xid: Xid) -> Result<Shelf> {
        self.shelf(xid)?.map_or_else(|| self.top.own_dir(xid.to_string().as_bytes()).map(Shelf), Ok)
    }

    /// Call it when a shelf has gone.
    pub(crate) fn forget_shelves(&self) {
        *self.last_used.lock() = None;
    }

    /// Deletes a shelf with all that it holds. Returns whether it finished.
    pub(crate) fn delete(&self, shelf: &Shelf, go_on: &dyn Fn() -> bool) -> Result<bool> {
        let deleted = delete_dir(&self.top, &shelf.0, shelf, 0, go_on);
        self.forget_shelves();
        deleted
    }
}

fn delete_dir(parent: &Obj, dir: &Obj, shelf: &Shelf, depth: usize, go_on: &dyn Fn() -> bool) -> Result<bool> {
    if dir.stat.mode & 0o700 != 0o700 {
        // If it is not ours to change, it may still be ours to empty.
        unless(Errno::PERM, dir.node.chmod(dir.stat.mode | 0o700))?;
    }
    if depth > MAX_DEPTH {
        let hoist =
            |name: &[u8]| Ok(parent.node.rename(&dir.trail.name, &*shelf.0.node, name, RenameFlag::NoReplace)?);
        return shelf.add(dir.id(), hoist).map(|_| true);
    }
    loop {
        let mut found_any = false;
        let finished = dir.all_names(|name| {
            found_any = true;
            let is_dir =
                unless(Errno::NOENT, unless(Errno::ISDIR, dir.node.unlink(name)))?.is_some_and(|done| done.is_none());
            let child = if is_dir { dir.lookup(name)? } else { None };
            Ok(child.map_or(Ok(true), |child| delete_dir(dir, &child, shelf, depth + 1, go_on))? && go_on())
        });
        if !finished? {
            return Ok(false);
        }
        match parent.node.remove_dir(&dir.trail.name) {
            Err(error) if found_any && Errno::from_io_error(&error) == Some(Errno::NOTEMPTY) => {}
            removed => return unless(Errno::NOENT, removed).map(|_| true),
        }
    }
}

fn name(id: Id, number: u64) -> Vec<u8> {
    if number == 0 { id.to_string() } else { format!("{id}.{number}") }.into_bytes()
}

impl Shelf {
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
    pub(crate) fn add(&self, id: Id, fill: impl Fn(&[u8]) -> Result<()>) -> Result<Vec<u8>> {
        let first = name(id, 0);
        if unless(Errno::EXIST, fill(&first))?.is_some() {
            return Ok(first);
        }
        let free = name(id, self.height(id)?);
        fill(&free).map(|()| free)
    }

    /// The newest link to `id`. A name may hold another object, since replacing a file swaps the two.
    pub(crate) fn find(&self, id: Id) -> Result<Option<Obj>> {
        let Some(first) = self.0.lookup(&name(id, 0))? else { return Ok(None) };
        if first.id() == id && (first.is_dir() || first.stat.nlink == 1) {
            return Ok(Some(first));
        }
        let mut links = (0..self.height(id)?).rev().map(|number| self.0.lookup(&name(id, number)).transpose());
        links.by_ref().flatten().find(|link| link.as_ref().map_or(true, |link| link.id() == id)).transpose()
    }

    /// Like [`Shelf::find`], also where a power cut has left gaps in the numbers. It reads the whole shelf.
    pub(crate) fn search(&self, id: Id) -> Result<Option<Obj>> {
        let (prefix, mut found) = (name(id, 0), None);
        self.0.all_names(|name| {
            if name.starts_with(&prefix) {
                found = self.0.lookup(name)?.filter(|link| link.id() == id);
            }
            Ok(found.is_none())
        })?;
        Ok(found)
    }
}
