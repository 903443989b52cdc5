//! What the kernel has been told, and so may have cached: each object that it knows, and each name.
//!
//! The kernel knows an object by a number, from a lookup until it says that it has forgotten it. That number is the
//! object's own inode number, unless an object that is gone still has it. A name is recorded before its answer is sent,
//! and its record stays until the kernel has dropped it. So whoever changes a name finds it here, or else the lookup
//! sees that the directory's `version` has moved, and lets nothing be cached.
//!
//! An open file does not keep the kernel from forgetting a directory that it was moved or linked into. The record of such
//! a directory stays, since the file is found through it.

use std::ffi::OsStr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use undo_fs::FileType;
use undo_fs::external::Identity;
use undo_fs::nodes::Node;

use crate::handles::Handles;
use crate::listings::Listings;
use crate::watch::{Inotify, Watch};

pub(crate) type Number = u64;
pub(crate) type Name = Arc<OsStr>;
/// A directory, and a name in it.
pub(crate) type Place = (Number, Name);

pub(crate) const ROOT: Number = 1;
/// How long the kernel may keep an answer. It matters only for a direct change that inotify does not report.
const LONG: Duration = Duration::from_secs(60);
/// How long the kernel may keep an answer in a directory that cannot be watched.
const SHORT: Duration = Duration::from_secs(1);
/// The kernel never says that it has forgotten a missing name, so only this many are cached.
const MAX_MISSING: usize = 1 << 16;

/// What the kernel was told that a name holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Answer {
    pub(crate) holds: Option<Number>,
    /// Whether the kernel has had different answers for the name, and may have kept either.
    pub(crate) is_mixed: bool,
    /// Whether the answer is no longer true, and some thread is taking it back.
    pub(crate) is_stale: bool,
    /// The table's clock when the latest answer was given.
    pub(crate) given: u64,
}

/// An object that the kernel knows.
#[derive(Debug)]
pub(crate) struct Known {
    pub(crate) identity: Identity,
    pub(crate) is_dir: bool,
    lookups: u64,
    /// The recorded names that hold it.
    pub(crate) places: HashSet<Place>,
    /// Whether the object may have left the tree, so that no name can be trusted to lead to it.
    pub(crate) is_adrift: bool,
    /// The last search for it failed, so the searches for what lies beneath it need not try again.
    pub(crate) is_lost: bool,
    /// The table's clock when the kernel came to know it, which is after its directory.
    pub(crate) since: u64,
    /// The table's clock at the last change to one of its entries.
    pub(crate) version: u64,
    pub(crate) entries: HashMap<Name, Answer>,
    /// How many of `entries` hold an object.
    holding: usize,
    watch: Option<Watch>,
}

#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) known: HashMap<Number, Known>,
    /// The objects whose number is not their inode number.
    renumbered: HashMap<u64, Vec<Number>>,
    pub(crate) watched: HashMap<Watch, Number>,
    /// The records of missing names, oldest first, each with its time.
    missing: lru::LruCache<Place, Instant, foldhash::fast::FixedState>,
    clock: u64,
    /// The kernel has dropped all the answers that were given up to this reading of the clock.
    pub(crate) dropped_until: u64,
    /// The objects whose records may no longer be needed.
    unused: Vec<Number>,
    /// One for each thread that has set objects adrift, and has yet to pin them.
    pub(crate) pinning: Vec<Weak<()>>,
    pub(crate) handles: Handles,
    pub(crate) listings: Listings,
    inotify: Arc<Inotify>,
}

impl Table {
    pub(crate) fn new(root: Node, inotify: Arc<Inotify>) -> Table {
        let (known, renumbered, watched, unused, pinning, listings) = Default::default();
        let (handles, missing) = (Handles::new(root.clone()), lru::LruCache::unbounded_with_hasher(Default::default()));
        let mut table = Table {
            known,
            renumbered,
            watched,
            missing,
            clock: 0,
            dropped_until: 0,
            unused,
            pinning,
            handles,
            listings,
            inotify,
        };
        table.add(ROOT, &root);
        table
    }

    pub(crate) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// The known objects that have this inode number.
    pub(crate) fn numbers_of(&self, ino: u64) -> impl Iterator<Item = Number> + use<'_> {
        let own = self.known.get(&ino).filter(|known| known.identity.ino == ino).map(|_| ino);
        own.into_iter().chain(self.renumbered.get(&ino).into_iter().flatten().copied().filter(move |&it| it != ino))
    }

    pub(crate) fn number_of(&self, identity: Identity) -> Option<Number> {
        self.numbers_of(identity.ino).find(|number| self.known[number].identity == identity)
    }

    fn add(&mut self, number: Number, node: &Node) {
        let (identity, is_dir) = (node.identity(), node.kind() == FileType::Dir);
        if number != identity.ino {
            self.renumbered.entry(identity.ino).or_default().push(number);
        }
        let (version, (places, entries)) = (self.tick(), Default::default());
        let known = Known {
            identity,
            is_dir,
            lookups: 0,
            places,
            is_adrift: false,
            is_lost: false,
            since: version,
            version,
            entries,
            holding: 0,
            watch: None,
        };
        self.known.insert(number, known);
        self.watch(number, node);
    }

    /// A file is watched through its directory, unless it can be changed by way of another.
    pub(crate) fn watch(&mut self, number: Number, node: &Node) {
        if let Some(known) = self.known.get_mut(&number).filter(|known| known.watch.is_none())
            && (known.is_dir || node.is_shared())
            && let Some(watch) = self.inotify.add(node, self.watched.len())
        {
            known.watch = Some(watch);
            self.watched.insert(watch, number);
        }
    }

    /// Counts one lookup of `node`, and returns its number.
    pub(crate) fn introduce(&mut self, node: &Node) -> Number {
        let number = self.number_of(node.identity()).unwrap_or_else(|| {
            let mut number = node.identity().ino;
            while number == 0 || self.known.contains_key(&number) {
                number = Number::MAX - self.tick();
            }
            self.add(number, node);
            number
        });
        self.known.entry(number).and_modify(|known| (known.lookups, known.is_lost) = (known.lookups + 1, false));
        number
    }

    /// Counts lookups that the kernel has forgotten. Returns the handles to close.
    pub(crate) fn forget(&mut self, number: Number, lookups: u64) -> Vec<Node> {
        self.known.entry(number).and_modify(|known| known.lookups = known.lookups.saturating_sub(lookups));
        self.unused.push(number);
        let mut handles = Vec::new();
        while let Some(number) = self.unused.pop() {
            handles.extend(self.remove_if_unused(number));
        }
        handles
    }

    fn remove_if_unused(&mut self, number: Number) -> Option<Node> {
        let known = self.known.get(&number).filter(|known| number != ROOT && known.lookups == 0)?;
        if known.holding > 0 && !known.is_adrift {
            return None;
        }
        let inside = known.entries.keys().map(|name| (number, name.clone()));
        let (outside, inside): (Vec<_>, Vec<_>) = (known.places.iter().cloned().collect(), inside.collect());
        inside.iter().for_each(|place| self.erase(place));
        for place in outside {
            match self.answer(&place) {
                Some(answer) if answer.is_mixed => self.set(place, Answer { holds: None, ..answer }),
                _ => self.erase(&place),
            }
        }
        let known = self.known.remove(&number)?;
        if let Some(numbers) = self.renumbered.get_mut(&known.identity.ino) {
            numbers.retain(|&other| other != number);
            numbers.is_empty().then(|| self.renumbered.remove(&known.identity.ino));
        }
        if let Some(watch) = known.watch.filter(|watch| self.watched.get(watch) == Some(&number)) {
            self.watched.remove(&watch);
            self.inotify.remove(watch);
        }
        self.listings.remove(number);
        self.handles.remove(number)
    }

    pub(crate) fn answer(&self, (dir, name): &Place) -> Option<Answer> {
        self.known.get(dir)?.entries.get(name).copied()
    }

    /// Whether a recorded name can be relied on to lead to what it holds.
    pub(crate) fn is_trusted(&self, (dir, name): &Place) -> bool {
        let dir = self.known.get(dir).filter(|dir| !dir.is_adrift);
        dir.and_then(|dir| dir.entries.get(name)).is_some_and(|answer| !answer.is_stale)
    }

    /// Records what the kernel is about to be told. Returns how long it may keep that.
    pub(crate) fn record(&mut self, place: Place, holds: Option<Number>) -> Duration {
        // A record is kept for twice its lifetime, since the kernel counts from when the reader gets the answer.
        while let Some((old, _)) = self.missing.peek_lru().filter(|(_, since)| since.elapsed() > 2 * LONG) {
            let old = old.clone();
            self.missing.pop(&old);
            self.erase(&old);
        }
        let (earlier, lifetime) = (self.answer(&place), self.lifetime(place.0));
        if earlier.is_none() && holds.is_none() && self.missing.len() >= MAX_MISSING {
            return Duration::ZERO;
        }
        let is_mixed = earlier.is_some_and(|earlier| earlier.is_mixed || earlier.holds != holds);
        let given = self.tick();
        self.set(place, Answer { holds, is_mixed, is_stale: false, given });
        lifetime
    }

    fn set(&mut self, place: Place, answer: Answer) {
        self.erase(&place);
        let Some(dir) = self.known.get_mut(&place.0) else { return };
        dir.entries.insert(place.1.clone(), answer);
        dir.holding += usize::from(answer.holds.is_some());
        match answer.holds.and_then(|number| self.known.get_mut(&number)) {
            Some(known) => _ = known.places.insert(place),
            None => _ = self.missing.put(place, Instant::now()),
        }
    }

    pub(crate) fn erase(&mut self, place: &Place) {
        let Some(dir) = self.known.get_mut(&place.0) else { return };
        match dir.entries.remove(&place.1).map(|answer| answer.holds) {
            Some(Some(number)) => {
                dir.holding -= 1;
                self.unused.extend((dir.holding == 0 && dir.lookups == 0 && place.0 != ROOT).then_some(place.0));
                self.known.entry(number).and_modify(|known| _ = known.places.remove(place));
            }
            Some(None) => _ = self.missing.pop(place),
            None => {}
        }
    }

    /// Notes that an entry of `dir` may have changed.
    pub(crate) fn touch(&mut self, dir: Number) {
        let version = self.tick();
        self.known.entry(dir).and_modify(|known| known.version = version);
        self.listings.remove(dir);
    }

    pub(crate) fn version(&self, dir: Number) -> Option<u64> {
        self.known.get(&dir).map(|known| known.version)
    }

    /// How long the kernel may keep an object's attributes, or a directory's entries.
    pub(crate) fn lifetime(&self, number: Number) -> Duration {
        let is_watched = |number: &Number| self.known.get(number).is_some_and(|known| known.watch.is_some());
        let is_in_watched = |known: &Known| !known.is_dir && known.places.iter().any(|(dir, _)| is_watched(dir));
        if is_watched(&number) || self.known.get(&number).is_some_and(is_in_watched) { LONG } else { SHORT }
    }
}
