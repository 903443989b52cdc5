//! Looking at the tree and into entries, whatever the modes on the way.

use std::cell::RefCell;
use std::path::Path;

use rustix::io::Errno;
use undo_disk::Obj;
use undo_entry::{Facts, Names};
use undo_format::key::{self, Key};
use undo_table::{Scratch, Table};
use undo_tree::error::unless;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::tree::{Permissions, Tree};
use undo_tree::namespace::walk::{Guide, Parent, Split, Target, in_archive, is_home};
use undo_tree::read::committed::Committed;
use undo_tree::write::Parents;
use undo_tree::write::planner::Planner;

use super::Hashing;
use super::examine::facts_of;
use crate::{Error, Reader, Result, Transaction};

/// Looks at objects by [path](super#paths). It gets past any mode that the store's user could lift.
#[derive(Debug)]
pub struct Inspector<'a>(Access<'a>, RefCell<Bearings>);

/// The directories that an [`Inspector`] has looked in last, in the tree and in the archive. With them a walk through
/// a deep tree does not start from the top at each step. They are right until something is moved.
#[derive(Debug, Default)]
pub struct Bearings([Parents; 2]);

#[derive(Debug)]
enum Access<'a> {
    Reading(Reader<'a>),
    /// Like `Reading`, without the changes of the reader's own transaction.
    ReadingCommitted(Reader<'a>),
    Locking(&'a mut Transaction),
}

/// What a reader finds under `name`. A mount there counts as nothing.
pub(super) fn child(tree: &Tree, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
    let found = match tree.with_permissions_lifted(&[dir], || Committed { tree }.child(dir, name)) {
        // Another program has removed what a pending undo would put back here, so the name will stay empty.
        Err(crate::Error::Missing(_)) => Ok(None),
        found => found,
    };
    unless(Errno::XDEV, found).map(Option::flatten)
}

/// The names that a reader may find in `dir`: those on the disk, and those that a transaction has emptied.
pub(super) fn candidate_names(tree: &Tree, scratch: &Scratch, dir: &Obj) -> Result<Names> {
    let (mut names, slots) = (Table::new(scratch), key::slots_of(dir.id()));
    let mut add = |name: &[u8]| if is_home(dir, name) { Ok(()) } else { names.insert(&name.into(), &()) };
    tree.with_permissions_lifted(&[dir], || dir.all_names::<Error>(|name| Ok(add(name).map(|()| true)?)))?;
    tree.log.find_key(
        &slots,
        &slots,
        |owner| tree.log.is_anothers_change(owner),
        |key, _| if let Key::Slot(place) = key { Ok(add(place.name).map(|()| None::<()>)?) } else { Ok(None) },
    )?;
    Ok(names)
}

struct Lifting<'a>(&'a Tree<'a>);

impl Guide for Lifting<'_> {
    fn files(&self) -> &Files {
        self.0.files
    }

    fn top(&self) -> Result<Obj> {
        self.0.root()
    }

    fn child(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        self.0.with_permissions_lifted(&[dir], || Committed { tree: self.0 }.child(dir, name))
    }
}

impl Bearings {
    fn resolve(&mut self, tree: &Tree, path: &Path) -> Result<Target> {
        let (path, top) = in_archive(tree.files, path)?.map_or((path, None), |(rest, archive)| (rest, Some(archive)));
        let (split, guide, known) = (Split::new(path)?, Lifting(tree), &mut self.0[usize::from(top.is_some())]);
        let parent = split.find_parent(&guide, known.nearest(split.parent)?.or(top))?;
        if let Parent::Found(dir) = &parent {
            known.shrink();
            known.insert(split.parent, dir);
        }
        split.finish(&guide, parent)
    }
}

impl<'a> Inspector<'a> {
    pub(super) fn of_reader(reader: Reader<'a>) -> Inspector<'a> {
        Inspector(Access::Reading(reader), RefCell::default())
    }

    pub(super) fn without_own_changes(reader: Reader<'a>) -> Inspector<'a> {
        Inspector(Access::ReadingCommitted(reader), RefCell::default())
    }

    /// Looks at what `txn` sees. [`Inspector::facts`] locks the name and its object, so they stay as they are found.
    pub fn locking(txn: &'a mut Transaction) -> Inspector<'a> {
        Inspector(Access::Locking(txn), RefCell::default())
    }

    /// Exchanges its bearings for `other`, so that they can pass from one inspector to the next.
    pub fn swap_bearings(&mut self, other: &mut Bearings) {
        std::mem::swap(self.1.get_mut(), other);
    }

    /// The transaction of a locking inspector. The bearings are dropped, since the caller may move directories.
    pub fn transaction(&mut self) -> Option<&mut Transaction> {
        self.1.take();
        if let Access::Locking(txn) = &mut self.0 { Some(txn) } else { None }
    }

    fn reader(&self) -> Reader<'_> {
        match &self.0 {
            Access::Reading(reader) | Access::ReadingCommitted(reader) => *reader,
            Access::Locking(txn) => txn.reader(),
        }
    }

    fn look<T>(&self, path: &Path, read: impl Fn(&Tree, Target) -> Result<T>) -> Result<T> {
        let read = |tree: &Tree| read(tree, self.1.borrow_mut().resolve(tree, path)?);
        let look = |tree: &Tree| match self.0 {
            Access::ReadingCommitted(_) => read(&tree.without_own_changes()),
            _ => read(tree),
        };
        self.reader().look(look).map_err(|error| error.at(path))
    }

    /// What is at `path`, if anything.
    pub fn facts(&mut self, path: &Path, hashing: Hashing) -> Result<Option<Facts>> {
        let facts = |tree: &Tree, target: Target| target.found.map(|obj| facts_of(tree, &obj, hashing)).transpose();
        match &mut self.0 {
            Access::Locking(txn) if path.is_relative() => {
                let lock = |planner: &Planner| {
                    planner.permissions.set(Permissions::Lifted);
                    let target = planner.resolve(path)?;
                    // A directory is not locked, since that would keep out every transaction that works beneath it.
                    if target.found.as_ref().is_none_or(|obj| !obj.is_dir()) {
                        planner.lock(&target)?;
                    }
                    facts(&planner.tree, target)
                };
                txn.with_planner(lock).map_err(|error| error.at(path))
            }
            _ => self.glance(path, hashing),
        }
    }

    /// Like [`Inspector::facts`], and takes no lock.
    pub fn glance(&self, path: &Path, hashing: Hashing) -> Result<Option<Facts>> {
        self.look(path, |tree, target| target.found.map(|obj| facts_of(tree, &obj, hashing)).transpose())
    }

    /// Keeps the object at `path` for good, under the name `as_path`: it gets a link among the rescued files. For a
    /// directory, all that it holds does. It is durable on return, and no rollback takes it back.
    pub fn rescue(&self, path: &Path, as_path: &Path, why: &str) -> Result<()> {
        let (obj, files) = (self.look(path, |_, target| target.existing().cloned())?, self.reader().files());
        files.rescue_by_links(&obj, as_path, why).map_err(|error| error.at(as_path))
    }

    /// Like [`Inspector::rescue`], for a new file that is made of `parts`.
    pub fn rescue_bytes<E: From<Error>>(
        &self,
        parts: impl Iterator<Item = std::result::Result<Vec<u8>, E>>,
        as_path: &Path,
        why: &str,
    ) -> std::result::Result<(), E> {
        let (files, failed) = (self.reader().files(), |error| Error::from(error).at(as_path));
        let (file, mut size) = (files.home.dir.node.make_file(0o600).map_err(failed)?, 0);
        for part in parts {
            let part = part?;
            // Zeros stay holes.
            part.iter().any(|&byte| byte != 0).then(|| file.write_at(&part, size)).transpose().map_err(failed)?;
            size += part.len() as u64;
        }
        let stat = file.set_len(size).and_then(|()| file.stat()).map_err(failed)?;
        let copy = files.home.dir.entry(b"", file, stat);
        Ok(files
            .sync_now([&copy])
            .and_then(|()| files.rescue_by_links(&copy, as_path, why))
            .map_err(|it| it.at(as_path))?)
    }

    /// Whether a program is known to have the file at `path` open for writing.
    pub fn is_in_use(&self, path: &Path) -> Result<bool> {
        self.look(path, |tree, target| Ok(tree.has_writer(target.regular_file()?)? == Some(true)))
    }

    /// A directory's names.
    pub fn names(&self, scratch: &Scratch, path: &Path) -> Result<Names> {
        self.look(path, |tree, target| candidate_names(tree, scratch, target.existing()?))
    }

    /// Up to `len` bytes of a file, from `offset`.
    pub fn read(&self, path: &Path, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.look(path, |tree, target| {
            let file = target.regular_file()?;
            Ok(tree.with_permissions_lifted(&[file], || Committed { tree }.read_file(file, offset, len))?.0)
        })
    }
}
