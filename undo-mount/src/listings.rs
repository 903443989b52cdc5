//! Listing directories.
//!
//! An open directory reads from a list of the names that it had when it was opened, so no commit makes it repeat or skip
//! one that stays. The list is made at `opendir`, where the kernel holds no lock that a commit could wait for. It is
//! shared with later openers until the directory changes.

use std::ffi::OsString;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use foldhash::fast::FixedState;
use fuser::{Errno, FileType, INodeNo, ReplyDirectory};
use lru::LruCache;
use undo_fs::State;

use crate::Shared;
use crate::serve::{errno, file_type};
use crate::table::Number;

/// The names in all kept lists together. The newest list is kept whatever its size.
const MAX_NAMES: usize = 1 << 20;

/// Each name, and once it has been read, the inode number and type of what it holds.
pub(crate) type Listing = Arc<[(OsString, OnceLock<Option<(u64, FileType)>>)]>;

#[derive(Debug)]
pub(crate) struct Listings {
    kept: LruCache<Number, (Listing, Instant), FixedState>,
    names: usize,
}

impl Default for Listings {
    fn default() -> Self {
        Listings { kept: LruCache::unbounded_with_hasher(FixedState::default()), names: 0 }
    }
}

impl Listings {
    pub(crate) fn remove(&mut self, dir: Number) {
        self.names -= self.kept.pop(&dir).map_or(0, |(listing, _)| listing.len());
    }

    fn keep(&mut self, dir: Number, listing: Listing, until: Instant) {
        self.remove(dir);
        while let Some((&oldest, _)) = self.kept.peek_lru().filter(|_| self.names + listing.len() > MAX_NAMES) {
            self.remove(oldest);
        }
        self.names += listing.len();
        self.kept.put(dir, (listing, until));
    }
}

impl Shared {
    pub(crate) fn kept_listing(&self, dir: Number) -> Option<Listing> {
        let mut table = self.table.lock();
        table.listings.kept.get(&dir).filter(|(_, until)| Instant::now() < *until).map(|(listing, _)| listing.clone())
    }

    pub(crate) fn listing(&self, dir: Number) -> Result<Listing, Errno> {
        if let Some(listing) = self.kept_listing(dir) {
            return Ok(listing);
        }
        let version = self.table.lock().version(dir);
        let node = self.open(dir)?;
        let names = self.nodes.all_names(&node);
        self.must_be_in_tree(dir, &node)?;
        let listing: Listing = names.map_err(errno)?.into_iter().map(|name| (name, OnceLock::new())).collect();
        let mut table = self.table.lock();
        if table.version(dir) == version {
            let until = Instant::now() + table.lifetime(dir);
            table.listings.keep(dir, listing.clone(), until);
        }
        Ok(listing)
    }

    /// Adds the entries from `offset` on to `reply`, as far as they fit. The first two are `.` and `..`.
    pub(crate) fn fill(
        &self,
        dir: Number,
        listing: &Listing,
        offset: u64,
        reply: &mut ReplyDirectory,
    ) -> Result<(), Errno> {
        let parent = self.table.lock().known.get(&dir).and_then(|known| known.places.iter().next().map(|it| it.0));
        for (next, (name, number)) in (1..).zip([(".", dir), ("..", parent.unwrap_or(dir))]) {
            if next > offset && reply.add(INodeNo(number), next, FileType::Directory, name) {
                return Ok(());
            }
        }
        let (node, first) = (self.open(dir)?, offset.saturating_sub(2).min(listing.len() as u64));
        for (next, (name, holds)) in (first + 3..).zip(&listing[first as usize..]) {
            let holds = match holds.get() {
                Some(holds) => *holds,
                None => {
                    let found = self.nodes.lookup(&node, name).map_err(errno)?;
                    let found = found.map(|found| file_type(&found).map(|(kind, _)| (found.identity().ino, kind)));
                    let found = found.transpose()?;
                    *holds.get_or_init(|| found)
                }
            };
            if holds.is_some_and(|(ino, kind)| reply.add(INodeNo(ino), next, kind, name)) {
                break;
            }
        }
        Ok(())
    }
}
