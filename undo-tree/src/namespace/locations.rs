//! What the process remembers of where objects are, so that finding one again takes one lookup for each ancestor.
//!
//! All of it is a hint: a place is checked by identity before it is used, and a miss only costs a search.

use std::num::NonZeroUsize;

use foldhash::fast::FixedState;
use lru::LruCache;
use parking_lot::Mutex;
use undo_disk::{Id, Obj, PlaceBuf};
use undo_txn::Xid;

/// About 12 MiB when full.
const MAX_DIRS: usize = 128 << 10;
/// Few files are remembered: a file is wanted a few times in a row, and then not again.
const MAX_FILES: usize = 4 << 10;
const MAX_HANDLES: usize = 64;

pub type Lru<K, V> = LruCache<K, V, FixedState>;

/// A cache of at most `capacity` entries, which allocates only as it fills.
pub fn lru<K: std::hash::Hash + Eq, V>(capacity: usize) -> Lru<K, V> {
    let mut cache = LruCache::unbounded_with_hasher(FixedState::default());
    cache.resize(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN));
    cache
}

/// Where an object is, or may be.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    At(PlaceBuf),
    /// In this transaction's stash.
    Stashed(Xid),
}

/// The last known location of each object that has been moved or looked for.
#[derive(Debug)]
pub struct Locations {
    dirs: Mutex<Lru<Id, Location>>,
    files: Mutex<Lru<Id, Location>>,
}

impl Default for Locations {
    fn default() -> Self {
        Locations { dirs: Mutex::new(lru(MAX_DIRS)), files: Mutex::new(lru(MAX_FILES)) }
    }
}

impl Locations {
    pub fn get(&self, id: Id) -> Option<Location> {
        [&self.dirs, &self.files].into_iter().find_map(|known| known.lock().get(&id).cloned())
    }

    pub fn set(&self, obj: &Obj, location: Location) {
        if obj.is_dir() { &self.dirs } else { &self.files }.lock().put(obj.id(), location);
    }
}

/// Open directories, by identity. A handle follows its directory through any move, but its trail does not.
#[derive(Debug)]
pub struct Handles(Mutex<Lru<Id, Obj>>);

impl Handles {
    /// `budget` is the whole store's budget of descriptors, of which the cache takes a part.
    pub fn new(budget: usize) -> Handles {
        let handles = Handles(Mutex::new(lru(1)));
        handles.set_budget(budget);
        handles
    }

    pub fn set_budget(&self, budget: usize) {
        self.0.lock().resize(NonZeroUsize::new((budget / 4).clamp(2, MAX_HANDLES)).unwrap_or(NonZeroUsize::MIN));
    }

    pub fn get(&self, id: Id) -> Option<Obj> {
        self.0.lock().get(&id).cloned()
    }

    /// The directory used last among those that were found in `parent`.
    pub fn child_of(&self, parent: Id) -> Option<Obj> {
        self.0.lock().iter().map(|(_, dir)| dir).find(|dir| dir.trail.place().dir == parent).cloned()
    }

    pub fn put(&self, obj: &Obj) {
        // A file's handle could keep a great deal of deleted data on the disk.
        if obj.is_dir() {
            self.0.lock().put(obj.id(), obj.clone());
        }
    }

    /// Closes all the handles. Returns whether there were any.
    pub fn clear(&self) -> bool {
        let mut handles = self.0.lock();
        let had_any = !handles.is_empty();
        handles.clear();
        had_any
    }
}
