//! Getting from the kernel's number for an object to an open handle of it.
//!
//! The kernel may know millions of objects, far more than a process can keep open. So only those used last have a
//! handle, and any other is found again by a name that held it, and checked by its identity. When a commit takes away
//! the last such name of an object that is still in use, its handle is *pinned* until the kernel forgets the object.
//! That is why an open file stays the file that was opened.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use fuser::Errno;
use lru::LruCache;
use rustix::process::{Resource, getrlimit};
use undo_fs::nodes::Node;

use crate::Shared;
use crate::serve::errno;
use crate::table::{Number, Place, ROOT};

const MAX_RECENT: usize = 1024;
/// Of a file's hard links, so many are tried.
const MAX_PLACES: usize = 8;

/// The pinned handles of all the mounts of this process, which share its descriptors.
static PINNED: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
pub(crate) struct Handles {
    root: Node,
    recent: LruCache<Number, Node, FixedState>,
    pinned: HashMap<Number, Node>,
    /// The bound on [`PINNED`]. It leaves the other half of the process's descriptors to the store.
    max_pinned: usize,
}

impl Handles {
    pub(crate) fn new(root: Node) -> Handles {
        let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        let max_recent = NonZeroUsize::new((limit / 16).min(MAX_RECENT)).unwrap_or(NonZeroUsize::MIN);
        let recent = LruCache::with_hasher(max_recent, FixedState::default());
        Handles { root, recent, pinned: HashMap::default(), max_pinned: limit / 2 }
    }

    pub(crate) fn get(&mut self, number: Number) -> Option<Node> {
        let root = (number == ROOT).then_some(&self.root);
        root.or_else(|| self.pinned.get(&number)).or_else(|| self.recent.get(&number)).cloned()
    }

    /// Keeps a handle, and returns the one that it displaces. Closing a deleted file can be slow, so the caller does
    /// that.
    pub(crate) fn put(&mut self, number: Number, node: Node, is_pinned: bool) -> Option<Node> {
        let old = self.remove(number);
        let one_more = |count| (count < self.max_pinned).then_some(count + 1);
        if is_pinned && PINNED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok() {
            self.pinned.insert(number, node);
            return old;
        } else if is_pinned {
            tracing::warn!("too many removed files are open in the mount, so one may go stale; raise RLIMIT_NOFILE");
        }
        self.recent.push(number, node).map(|(_, oldest)| oldest).or(old)
    }

    pub(crate) fn remove(&mut self, number: Number) -> Option<Node> {
        let pinned = self.pinned.remove(&number).inspect(|_| _ = PINNED.fetch_sub(1, Ordering::Relaxed));
        pinned.or_else(|| self.recent.pop(&number))
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.pinned.len(), Ordering::Relaxed);
    }
}

impl Shared {
    /// Fails with `ESTALE` if the object is gone. The kernel then looks its path up again, if it has one.
    pub(crate) fn open(&self, number: Number) -> Result<Node, Errno> {
        // `way` gets the object and its ancestors, up to the nearest that has a handle.
        let (mut way, mut seen) = (Vec::new(), HashSet::default());
        let mut found = {
            let (mut table, mut next) = (self.table.lock(), Some(number));
            loop {
                let Some(number) = next else { break None };
                if let Some(node) = table.handles.get(number) {
                    break Some(node);
                }
                // Names that were recorded at different times can form a ring.
                let Some(known) = table.known.get(&number).filter(|_| seen.insert(number)) else { break None };
                if known.is_lost && !way.is_empty() {
                    break None;
                }
                let place = known.places.iter().next().cloned();
                next = place.as_ref().map(|&(dir, _)| dir);
                way.push((number, place));
            }
        };
        for (step, place) in way.into_iter().rev() {
            found = self.reopen(step, found.zip(place).map(|(dir, (_, name))| (dir, name)))?;
        }
        found.ok_or(Errno::ESTALE)
    }

    /// Tries `likely` first, which is a directory and a name.
    fn reopen(&self, number: Number, likely: Option<(Node, crate::table::Name)>) -> Result<Option<Node>, Errno> {
        let table = self.table.lock();
        let Some(known) = table.known.get(&number) else { return Ok(None) };
        let links = |is_trusted| {
            let table = &table;
            known.places.iter().filter(move |it| !known.is_dir && table.is_trusted(it) == is_trusted).take(MAX_PLACES)
        };
        let (identity, other_links): (_, Vec<Place>) =
            (known.identity, links(true).chain(links(false)).cloned().collect());
        drop(table);
        let other_links = other_links.into_iter().filter_map(|(dir, name)| Some((self.open(dir).ok()?, name)));
        let mut found = None;
        for (dir, name) in likely.into_iter().chain(other_links) {
            found = self.nodes.lookup(&dir, &name).map_err(errno)?.filter(|node| node.identity() == identity);
            if found.is_some() {
                break;
            }
        }
        if found.is_none() {
            found = self.nodes.find(identity).map_err(errno)?;
        }
        let mut table = self.table.lock();
        table.known.entry(number).and_modify(|known| known.is_lost = found.is_none());
        // An object that is not found may still have a handle: a commit may have pinned it meanwhile, and let it be
        // deleted.
        let Some(node) = found else { return Ok(table.handles.get(number)) };
        let is_adrift = table.known.get(&number).filter(|known| known.identity == identity).map(|it| it.is_adrift);
        let displaced = is_adrift.and_then(|is_adrift| table.handles.put(number, node.clone(), is_adrift));
        drop((table, displaced));
        Ok(Some(node))
    }
}
