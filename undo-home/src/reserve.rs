//! Disk space that is set aside, so that undo can run on a full disk.
//!
//! A store that must be small when idle keeps only a part of it all the time. It sets the rest aside just before its
//! first change, and frees that when it closes with nothing left to undo.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use undo_wal::storage::Storage;

use crate::BALLAST;

/// The files of zeros that a store keeps beside its log, and frees when undo meets a full disk.
#[derive(Debug)]
pub struct SpaceReserve {
    storage: Arc<dyn Storage>,
    parts: Mutex<[Part; 2]>,
}

#[derive(Debug)]
struct Part {
    name: &'static str,
    size: u64,
    space: Space,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Space {
    Held,
    /// The space is to be set aside before the next change.
    Due,
    Released,
}

impl SpaceReserve {
    /// A reserve of `size` bytes, of which `idle_size` are always kept.
    pub fn new(storage: Arc<dyn Storage>, size: u64, idle_size: u64) -> SpaceReserve {
        let part = |name, size| {
            let is_held = size > 0 && storage.open(name).and_then(|file| file.size()).is_ok_and(|held| held >= size);
            Part { name, size, space: if is_held { Space::Held } else { Space::Released } }
        };
        let parts = Mutex::new([part(BALLAST[0], idle_size), part(BALLAST[1], size.saturating_sub(idle_size))]);
        SpaceReserve { storage, parts }
    }

    /// Sets the space aside, unless `undo_is_pending`. On a full disk a later call tries again.
    pub fn replenish(&self, undo_is_pending: impl FnOnce() -> bool) {
        let mut parts = self.parts.lock();
        let is_short = |part: &Part| part.space == Space::Released && part.size > 0;
        if parts.iter().any(is_short) && !undo_is_pending() {
            parts.iter_mut().filter(|part| is_short(part)).for_each(|part| part.space = Space::Due);
            self.set_aside(&mut parts[0]);
        }
    }

    /// Sets aside the part that an idle store does not keep, if it is due. Call it before a change.
    pub fn complete(&self) {
        self.set_aside(&mut self.parts.lock()[1]);
    }

    fn set_aside(&self, part: &mut Part) {
        if part.space == Space::Due {
            let made = self.storage.create(part.name, part.size);
            let made = made.inspect_err(|error| tracing::debug!(%error, "no space can be set aside for undo"));
            part.space = if made.is_ok() { Space::Held } else { Space::Released };
        }
    }

    /// For a store that is closing with nothing left to undo: frees what an idle one does not keep.
    pub fn trim(&self) -> io::Result<()> {
        let [_, rest] = &mut *self.parts.lock();
        match std::mem::replace(&mut rest.space, Space::Released) {
            Space::Held => self.storage.remove(rest.name),
            Space::Due | Space::Released => Ok(()),
        }
    }

    /// Frees the reserve, for an undo that has met a full disk. Returns whether any space was freed.
    pub fn release(&self) -> bool {
        let mut parts = self.parts.lock();
        let release =
            |part: &mut Part| (std::mem::replace(&mut part.space, Space::Released) == Space::Held).then_some(part.name);
        let held: Vec<&str> = parts.iter_mut().filter_map(release).collect();
        if held.is_empty() {
            return false;
        }
        tracing::warn!("the disk is full: using the space that was set aside for undo");
        // Freed blocks can be used again only once their freeing is durable.
        let freed = held.iter().try_for_each(|name| self.storage.remove(name)).and_then(|()| self.storage.sync());
        freed.inspect_err(|error| tracing::error!(%error, "that space cannot be freed")).is_ok()
    }
}
