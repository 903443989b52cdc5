//! The keys of aborted transactions that writers are waiting for.
//!
//! Undo that must copy before it restores does so for these together, and copies nothing else meanwhile.

use parking_lot::Mutex;

const MAX_KEYS: usize = 4096;

#[derive(Debug, Default)]
pub struct Wanted(Mutex<Vec<Vec<u8>>>);

impl Wanted {
    pub fn add(&self, key: &[u8]) {
        let mut keys = self.0.lock();
        if keys.len() == MAX_KEYS {
            keys.clear();
        }
        keys.push(key.into());
    }

    /// Removes and returns the keys that were added since the last call.
    pub fn take(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.0.lock())
    }
}
