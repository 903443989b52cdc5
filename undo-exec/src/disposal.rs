//! What it takes to remove the command's own files and links for good, so that link counts stay true.
//!
//! ext4 gives a freed inode's number to the next new file, and within one tick of the clock the same birth time too.
//! The store would take the two for one object. So a young file is held open until the clock has moved on.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use rustix::io::Result;
use rustix::time::{ClockId, clock_gettime};
use undo_fs::external::Identity;

use crate::resolve::Entry;
use crate::stat::{Object, Stat};

/// Each held file takes one of the supervisor's descriptors.
const MAX_HELD: usize = 64;
/// The clock ticks within so many milliseconds. A wait that is longer shows that it has been set back.
const MAX_TICK: u32 = 20;

#[derive(Default)]
pub(crate) struct Disposal {
    held: Vec<Object>,
    /// The further links that the command has given to older files, by their directories' inode numbers and their names.
    links: HashMap<(u64, Vec<u8>), Identity>,
    /// The files that live on after one of their links has been deleted.
    survivors: HashSet<Identity>,
}

fn name_of(entry: &Entry) -> (u64, Vec<u8>) {
    (entry.dir.stat.ino, entry.name.clone())
}

/// Whether a file that is made now could get the birth time of `file`.
fn is_young(file: &Stat) -> bool {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    (now.tv_sec, now.tv_nsec) <= (file.born.sec, file.born.nsec.into())
}

impl Disposal {
    /// Holds `file` open if it is young. Call it before a file that the command has made loses a name. Returns whether
    /// the file may be deleted for good.
    pub(crate) fn hold_if_young(&mut self, file: &Stat, open: impl FnOnce() -> Result<Object>) -> Result<bool> {
        let has_room = self.await_fewer_than(MAX_HELD);
        if !is_young(file) {
            return Ok(true);
        } else if has_room {
            self.held.push(open()?);
        }
        Ok(has_room)
    }

    pub(crate) fn let_go(&mut self) {
        self.held.retain(|file| is_young(&file.stat));
    }

    /// Returns false if a tick of the clock does not bring the held files below `count`.
    fn await_fewer_than(&mut self, count: usize) -> bool {
        for _ in 0..MAX_TICK {
            self.let_go();
            if self.held.len() < count {
                return true;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    }

    pub(crate) fn note_link(&mut self, entry: &Entry, file: &Stat) {
        self.links.insert(name_of(entry), file.identity());
    }

    pub(crate) fn is_further_link(&self, entry: &Entry, file: &Stat) -> bool {
        file.links > 1 && self.links.get(&name_of(entry)) == Some(&file.identity())
    }

    pub(crate) fn note_removal(&mut self, entry: &Entry) {
        self.links.remove(&name_of(entry));
    }

    /// Call it when a link to `file` has gone for good.
    pub(crate) fn note_deletion(&mut self, file: &Stat) {
        self.survivors.extend((file.links > 1).then(|| file.identity()));
    }

    /// Whether a descriptor of `file` may have been opened by a link that has gone for good.
    pub(crate) fn has_lost_a_link(&self, file: &Stat) -> bool {
        self.survivors.contains(&file.identity())
    }

    pub(crate) fn note_rename(&mut self, from: &Entry, to: &Entry, swaps: bool) {
        let (moved, replaced) = (self.links.remove(&name_of(from)), self.links.remove(&name_of(to)));
        self.links.extend(moved.map(|file| (name_of(to), file)));
        self.links.extend(replaced.filter(|_| swaps).map(|file| (name_of(from), file)));
    }
}

/// Waits until the held files are no longer young, since the transaction outlives the command and may make more files.
impl Drop for Disposal {
    fn drop(&mut self) {
        self.await_fewer_than(1);
    }
}
