//! Filling a cover: from one name onward through its directory, down into subdirectories, and then up to the neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;

use rustix::io::Errno;
use undo_disk::{BLOCK, Id, Obj, bytes_of, unless};
use undo_state::FileType;

use crate::cover::{Cover, Dir, Entry, hash};
use crate::{Budget, Order};

/// Listing so many names costs about as much as looking one up.
const NAMES_PER_ENTRY: usize = 16;
const MAX_FILE: u64 = 32 << 10;
/// A cover takes up to about this much of the log, and no more than [`SIZE_PER_ENTRY`] for each entry of its budget.
const MAX_SIZE: usize = 640 << 10;
const SIZE_PER_ENTRY: usize = 4 << 10;
/// What an entry and a hash take in the log, at most, beside the entry's name and bytes.
const ENTRY_SIZE: usize = 72;
const HASH_SIZE: usize = 10;
/// Each level of descent keeps a descriptor open.
const MAX_DESCENT: usize = 12;
/// Another program may write to such a file at any moment, and its old bytes would not fit its journal.
const DATABASE: &[u8] = b"SQLite format 3\0";

/// How much of an object a cover may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only the hash of its name.
    Nothing,
    /// Its identity and attributes.
    Attributes,
    /// Its bytes too.
    Bytes,
}

/// What a survey must ask its caller.
pub trait Guard {
    /// The caller's error.
    type Error: From<io::Error>;

    /// Whether the cover may list `dir`.
    fn admits(&self, dir: &Obj) -> Result<bool, Self::Error>;

    /// How much of `obj` the cover may hold, if it wants that much.
    fn access(&self, obj: &Obj, wanted: Access) -> Result<Access, Self::Error>;

    /// The directory above `dir`, if the survey may go on there.
    fn parent(&self, dir: &Obj) -> Result<Option<Obj>, Self::Error>;

    /// Whether someone waits for the survey to end.
    fn is_awaited(&self) -> bool {
        false
    }
}

/// A guard that keeps nothing from a survey that starts at the root.
#[derive(Debug)]
pub struct Unguarded;

impl Guard for Unguarded {
    type Error = io::Error;

    fn admits(&self, _: &Obj) -> io::Result<bool> {
        Ok(true)
    }

    fn access(&self, _: &Obj, wanted: Access) -> io::Result<Access> {
        Ok(wanted)
    }

    fn parent(&self, dir: &Obj) -> io::Result<Option<Obj>> {
        dir.climb()
    }
}

struct Survey<'a, G> {
    cover: &'a mut Cover,
    guard: &'a G,
    budget: Budget,
    lookups: usize,
    names_left: usize,
    size_left: usize,
}

impl Cover {
    /// Adds `dir` from `name` on, and then as many of its neighbours as the `budget` allows.
    pub fn survey<G: Guard>(&mut self, dir: &Obj, name: &[u8], budget: Budget, guard: &G) -> Result<(), G::Error> {
        let patterns: usize = self.excluded.lines().iter().map(|line| line.len() + 4).sum();
        let size_left = MAX_SIZE.min(budget.entries * SIZE_PER_ENTRY).saturating_sub(patterns);
        let is_excluded = || dir.trail.path().ancestors().any(|path| path.parent().is_some() && self.excludes(path));
        if !self.excluded.is_empty() && is_excluded() {
            return Ok(());
        }
        let names_left = budget.entries * NAMES_PER_ENTRY;
        let mut survey = Survey { cover: self, guard, budget, lookups: 0, names_left, size_left };
        let (mut dir, mut name) = (dir.clone(), name.to_vec());
        while survey.visit(&dir, Some(&name), 0)? && budget.roams && !survey.is_spent() && dir.id() != Id::ROOT {
            let Some(parent) = guard.parent(&dir)? else { break };
            (name, dir) = (dir.trail.name.to_vec(), parent);
        }
        Ok(())
    }
}

/// `None` for what this user may not see, or what lies on another filesystem.
fn if_visible<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    Ok(unless(Errno::ACCESS, unless(Errno::XDEV, result))?.flatten())
}

impl<G: Guard> Survey<'_, G> {
    fn is_spent(&self) -> bool {
        let gives_way = self.lookups >= Budget::default().entries && self.guard.is_awaited();
        self.lookups >= self.budget.entries || self.size_left == 0 || gives_way
    }

    /// Takes `size` bytes from what the cover may still hold. After the first refusal the survey is spent.
    fn reserve(&mut self, size: usize) -> bool {
        let left = self.size_left.checked_sub(size);
        self.size_left = left.unwrap_or(0);
        left.is_some()
    }

    /// The names of `dir`, unless they are too many, starting at `first` and going round.
    fn list(&mut self, dir: &Obj, first: Option<&[u8]>) -> io::Result<Option<Vec<Vec<u8>>>> {
        let mut names = Vec::new();
        let listed = dir.node.names(&mut |name| {
            names.push(name.to_vec());
            if names.len() > self.names_left { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let left = self.names_left.checked_sub(names.len());
        self.names_left = left.unwrap_or(0);
        if if_visible(listed)?.and(left).is_none() {
            return Ok(None);
        }
        let order = self.budget.order;
        let length = |name: &[u8]| if order == Order::Counted { name.len() } else { 0 };
        let start = if order == Order::Listed {
            names.iter().position(|name| Some(&name[..]) == first)
        } else {
            names.sort_unstable_by(|a, b| (length(a), a).cmp(&(length(b), b)));
            first.map(|first| names.partition_point(|name| (length(name), &name[..]) < (length(first), first)))
        };
        names.rotate_left(start.unwrap_or(0));
        Ok(Some(names))
    }

    /// Adds `dir`, and what lies beneath it, while the budget lasts. Returns whether `dir` could be added.
    fn visit(&mut self, dir: &Obj, first: Option<&[u8]>, descent: usize) -> Result<bool, G::Error> {
        let names = if self.guard.admits(dir)? { self.list(dir, first)? } else { None };
        let Some(names) = names else { return Ok(false) };
        let path = if self.cover.excluded.is_empty() { Vec::new() } else { bytes_of(&dir.trail.path()).into() };
        if !self.reserve(ENTRY_SIZE + dir.trail.name.len() + path.len() + names.len() * HASH_SIZE) {
            return Ok(false);
        }
        // Most filesystems give a directory with no subdirectory two links.
        let is_worth_lookups = self.budget.takes_entries || dir.stat.nlink != 2;
        let (mut entries, mut others) = (BTreeMap::new(), BTreeSet::new());
        self.lookups += 1;
        for name in names {
            let is_wanted = is_worth_lookups && !self.is_spent() && !self.cover.leaves_out(&path, &name);
            match if is_wanted { self.examine(dir, &name, descent)? } else { None } {
                Some(entry) => _ = entries.insert(name, entry),
                None => _ = others.insert(hash(&name)),
            }
        }
        let (place, depth) = (dir.trail.place().into(), dir.trail.depth);
        self.cover.dirs.insert(dir.id(), Dir { place, depth, path, entries, others });
        Ok(true)
    }

    fn examine(&mut self, dir: &Obj, name: &[u8], descent: usize) -> Result<Option<Entry>, G::Error> {
        self.lookups += 1;
        let Some(obj) = if_visible(dir.lookup(name))?.flatten() else { return Ok(None) };
        let stat = obj.stat;
        let wants_bytes = self.budget.takes_bytes && stat.kind == FileType::File && stat.size <= MAX_FILE;
        let bytes = match self.guard.access(&obj, if wants_bytes { Access::Bytes } else { Access::Attributes })? {
            Access::Nothing => return Ok(None),
            Access::Attributes => None,
            Access::Bytes => bytes_to_cover(&obj)?,
        };
        if !self.reserve(ENTRY_SIZE + name.len() + bytes.as_ref().map_or(0, Vec::len)) {
            return Ok(None);
        }
        if obj.is_dir() && self.budget.roams && descent < MAX_DESCENT && !self.cover.dirs.contains_key(&obj.id()) {
            self.visit(&obj, None, descent + 1)?;
        }
        let (mode, uid, gid, size, mtime) = (stat.mode, stat.uid, stat.gid, stat.size, stat.mtime);
        Ok(Some(Entry { id: obj.id(), mode, uid, gid, size, mtime, bytes }))
    }
}

/// The bytes of a small file, unless it may have holes, or another program may be at work on it.
fn bytes_to_cover(file: &Obj) -> io::Result<Option<Vec<u8>>> {
    let Some(open) = if_visible(file.node.open_at_once())?.flatten() else { return Ok(None) };
    let mut bytes = vec![0; file.stat.size as usize];
    let is_whole = open.has_writer()? == Some(false) && open.read_at(&mut bytes, 0)? == bytes.len();
    let may_have_holes = bytes.chunks(BLOCK as usize).any(|block| block.iter().all(|&byte| byte == 0));
    Ok((is_whole && !may_have_holes && !bytes.starts_with(DATABASE)).then_some(bytes))
}
