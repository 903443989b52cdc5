//! Disk space that is set aside, so that undo can run on a full disk.

use std::sync::Arc;

use parking_lot::Mutex;
use undo_wal::storage::Storage;

const NAME: &str = "ballast";

#[derive(Debug)]
pub(crate) struct Ballast {
    storage: Arc<dyn Storage>,
    size: u64,
    is_held: Mutex<bool>,
}

impl Ballast {
    pub(crate) fn new(storage: Arc<dyn Storage>, size: u64) -> Ballast {
        let is_held = storage.open(NAME).and_then(|file| file.size()).is_ok_and(|held| held >= size);
        Ballast { storage, size, is_held: Mutex::new(is_held) }
    }

    /// Sets the space aside, unless `undo_is_pending`. On a full disk a later call tries again.
    pub(crate) fn replenish(&self, undo_is_pending: impl FnOnce() -> bool) {
        let mut is_held = self.is_held.lock();
        if !*is_held && !undo_is_pending() {
            let made = self.storage.create(NAME, self.size);
            *is_held = made.inspect_err(|error| tracing::debug!(%error, "no space can be set aside for undo")).is_ok();
        }
    }

    /// Returns whether it freed any.
    pub(crate) fn release(&self) -> bool {
        let mut is_held = self.is_held.lock();
        if !std::mem::take(&mut *is_held) {
            return false;
        }
        tracing::warn!("the disk is full: using the space that was set aside for undo");
        // Freed blocks can be used again only once their freeing is durable.
        let freed = self.storage.remove(NAME).and_then(|()| self.storage.sync());
        freed.inspect_err(|error| tracing::error!(%error, "that space cannot be freed")).is_ok()
    }
}
