//! Disk space that is set aside, so that undo can run on a full disk.

use std::sync::Arc;

use parking_lot::Mutex;
use undo_wal::storage::Storage;

const NAME: &str = "ballast";

#[derive(Debug)]
pub(crate) struct SpaceReserve {
    storage: Arc<dyn Storage>,
    size: u64,
    space: Mutex<Space>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Space {
    Held,
    Released,
}

impl SpaceReserve {
    pub(crate) fn new(storage: Arc<dyn Storage>, size: u64) -> SpaceReserve {
        let is_held = storage.open(NAME).and_then(|file| file.size()).is_ok_and(|held| held >= size);
        SpaceReserve { storage, size, space: Mutex::new(if is_held { Space::Held } else { Space::Released }) }
    }

    /// Sets the space aside, unless `undo_is_pending`. On a full disk a later call tries again.
    pub(crate) fn replenish(&self, undo_is_pending: impl FnOnce() -> bool) {
        let mut space = self.space.lock();
        if *space == Space::Released && !undo_is_pending() {
            match self.storage.create(NAME, self.size) {
                Ok(_) => *space = Space::Held,
                Err(error) => tracing::debug!(%error, "no space can be set aside for undo"),
            }
        }
    }

    /// Returns whether it freed any.
    pub(crate) fn release(&self) -> bool {
        let mut space = self.space.lock();
        if std::mem::replace(&mut *space, Space::Released) == Space::Released {
            return false;
        }
        tracing::warn!("the disk is full: using the space that was set aside for undo");
        // Freed blocks can be used again only once their freeing is durable.
        let freed = self.storage.remove(NAME).and_then(|()| self.storage.sync());
        freed.inspect_err(|error| tracing::error!(%error, "that space cannot be freed")).is_ok()
    }
}
