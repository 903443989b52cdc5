//! Listing a directory: its names on the disk, with other transactions' changes replaced by their before-images.
//!
//! A page is put together in short holds of the latch. In the last one, every name whose answer may have changed
//! since it was given is asked again, so the page shows one committed state.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::ops::Bound;
use std::os::unix::ffi::OsStringExt;

use rustix::io::Errno;
use undo_disk::Obj;
use undo_format::image::{Image, SlotImage};
use undo_format::key::{self, Key, decode_key};
use undo_state::Page;
use undo_tree::error::{errno, unless};
use undo_tree::namespace::tree::Tree;
use undo_tree::namespace::walk::is_home;
use undo_tree::read::Viewpoint;
use undo_tree::read::committed::{Committed, MAY_READ};
use undo_tree::read::listing::{BURST, Listings, Name, Snapshot};
use undo_txn::{Phase, Standing, Xid};

use crate::{Error, Result};

/// A page while it is put together.
struct Draft<'a> {
    dir: Obj,
    snapshot: Snapshot,
    after: &'a [u8],
    limit: usize,
    /// The names up to here have been asked about.
    reached: Name,
    is_at_end: bool,
    present: BTreeSet<Name>,
    /// Names that an open transaction has changed. Its commit changes their answers.
    undecided: BTreeMap<Xid, Vec<Name>>,
    /// How many of the snapshot's changes the answers take in.
    changes_seen: usize,
}

/// The sorted names of `dir`, unless there are more than `most`.
fn read_names(dir: &Obj, most: usize) -> Result<Option<Vec<Name>>> {
    let mut names = Vec::new();
    let is_whole = dir.all_names::<Error>(|name| {
        names.extend((!is_home(dir, name)).then(|| Name::from(name)));
        Ok(names.len() <= most)
    })?;
    names.sort_unstable();
    names.dedup();
    Ok(is_whole.then_some(names))
}

/// Lists the directory that `find` gives.
pub(crate) fn list(reader: Viewpoint, find: impl Fn(&Tree) -> Result<Obj>, after: &[u8], limit: usize) -> Result<Page> {
    let listings = reader.files().part::<Listings>();
    let (mut draft, is_read, is_finished) = reader.look(|tree| {
        let dir = find(tree)?;
        if !dir.is_dir() {
            return errno(Errno::NOTDIR);
        }
        let (snapshot, is_read) = match listings.kept.take(&(dir.id(), after.into())) {
            Some(snapshot) => (snapshot, true),
            None => {
                // A mode is lifted only under the latch, so a directory that needs lifting is read whole here.
                let whole = || Committed { tree }.as_committed(&dir, MAY_READ, || read_names(&dir, usize::MAX));
                let names = unless(Errno::ACCESS, read_names(&dir, BURST))?.map_or_else(whole, Ok)?;
                let is_read = names.is_some();
                (Snapshot { names: names.unwrap_or_default(), changes: listings.watch(dir.id()) }, is_read)
            }
        };
        let (changes_seen, (present, undecided)) = (snapshot.changes.lock().in_order.len(), Default::default());
        let reached = after.into();
        let mut draft =
            Draft { dir, snapshot, after, limit, reached, is_at_end: false, present, undecided, changes_seen };
        let is_finished = is_read && draft.advance(tree)?;
        Ok((draft, is_read, is_finished))
    })?;
    if !is_read {
        let dir = &draft.dir;
        let lifted =
            || reader.look(|tree| Committed { tree }.as_committed(dir, MAY_READ, || read_names(dir, usize::MAX)));
        let names = unless(Errno::ACCESS, read_names(dir, usize::MAX))?.map_or_else(lifted, Ok)?;
        draft.snapshot.names = names.unwrap_or_default();
    }
    while !is_finished && !reader.look(|tree| draft.advance(tree))? {}

    let Draft { dir, snapshot, present, .. } = draft;
    let (more, names) = (present.len() > limit, present.into_iter().take(limit).collect::<Vec<_>>());
    if let Some(last) = names.last().filter(|_| more && snapshot.names.len() > BURST) {
        let bytes = snapshot.names.len() * 48;
        listings.kept.keep((dir.id(), last.clone()), snapshot, bytes);
    }
    Ok(Page { more, items: names.into_iter().map(|name| OsString::from_vec(name.into())).collect() })
}

impl Draft<'_> {
    /// Does one burst of work, and returns whether the page is finished. After an error it can be called again.
    fn advance(&mut self, tree: &Tree) -> Result<bool> {
        if !self.ask_again(tree)? {
            return Ok(false);
        } else if !self.is_full() {
            self.ask_next(tree)?;
        }
        Ok(self.is_full())
    }

    /// One name more than the page takes shows that another page follows.
    fn is_full(&self) -> bool {
        self.is_at_end || self.present.len() > self.limit
    }

    /// Asks again about the names whose answers may have changed. Returns whether that was all of them.
    fn ask_again(&mut self, tree: &Tree) -> Result<bool> {
        let has_committed = |xid: &&Xid| tree.view.transaction(**xid).is_none_or(|txn| txn.phase == Phase::Committed);
        for _ in 0..BURST {
            let changed = self.snapshot.changes.lock().in_order.get(self.changes_seen).cloned();
            if let Some(name) = changed {
                if *name > *self.after && (self.is_at_end || name <= self.reached) {
                    self.ask(tree, name)?;
                }
                self.changes_seen += 1;
                continue;
            }
            let Some(&xid) = self.undecided.keys().find(has_committed) else { return Ok(true) };
            match self.undecided[&xid].last().cloned() {
                Some(name) => self.ask(tree, name).map(|()| _ = self.undecided.get_mut(&xid).map(Vec::pop))?,
                None => _ = self.undecided.remove(&xid),
            }
        }
        Ok(false)
    }

    fn ask_next(&mut self, tree: &Tree) -> Result<()> {
        let count = (self.limit - self.present.len()).saturating_add(1).clamp(16, BURST);
        let (Snapshot { names, changes }, reached) = (&self.snapshot, &*self.reached);
        let mut next: BTreeSet<Name> =
            names[names.partition_point(|name| **name <= *reached)..].iter().take(count).cloned().collect();
        next.extend(
            changes.lock().names.range::<[u8], _>((Bound::Excluded(reached), Bound::Unbounded)).take(count).cloned(),
        );
        let from = key::after(&Key::Slot(self.dir.slot(reached)).encode());
        for (key, _) in tree.view.scan_all(&key::slots_of(self.dir.id()), &from, count)? {
            if let Key::Slot(place) = decode_key(&key)? {
                next.insert(place.name.into());
            }
        }
        let is_at_end = next.len() < count;
        for name in next.into_iter().take(count) {
            self.ask(tree, name.clone())?;
            self.reached = name;
        }
        self.is_at_end = is_at_end;
        Ok(())
    }

    fn ask(&mut self, tree: &Tree, name: Name) -> Result<()> {
        let owner = tree.view.owner(&Key::Slot(self.dir.slot(&name)).encode())?;
        let is_present = match owner.filter(|owner| tree.log.is_anothers_change(owner)) {
            Some(owner) => {
                if owner.standing == Standing::Open {
                    self.undecided.entry(owner.xid).or_default().push(name.clone());
                }
                SlotImage::decode(&tree.view.image(&owner)?)?.occupant.is_some()
            }
            // The name has changed since the snapshot, so it is looked up afresh. One with a mount on it counts as
            // present.
            None if self.snapshot.changes.lock().names.contains(&name) => {
                unless(Errno::XDEV, tree.lookup(&self.dir, &name))?.is_none_or(|found| found.is_some())
            }
            None => self.snapshot.names.binary_search(&name).is_ok(),
        };
        _ = if is_present { self.present.insert(name) } else { self.present.remove(&name) };
        Ok(())
    }
}
