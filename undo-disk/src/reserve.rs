//! Descriptors that are held open only to be closed when undo finds none free.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

#[derive(Debug)]
pub(super) struct Reserve {
    size: usize,
    /// The descriptor that the held ones are copies of.
    original: OwnedFd,
    held: Mutex<Vec<OwnedFd>>,
    is_spent: AtomicBool,
}

impl Reserve {
    /// `budget` is how many handles the store may keep open. The least size covers one restore and the log's files.
    pub(super) fn new(budget: u64, original: OwnedFd) -> Reserve {
        let size = (budget / 2).clamp(12, 32) as usize;
        Reserve { size, original, held: Mutex::default(), is_spent: AtomicBool::new(false) }
    }

    /// Takes as many copies as are missing and can be had.
    pub(super) fn hold(&self) {
        let mut held = self.held.lock();
        let missing = self.size - held.len();
        held.extend(std::iter::repeat_with(|| self.original.try_clone()).take(missing).map_while(Result::ok));
        self.is_spent.store(held.len() < self.size, Ordering::Relaxed);
    }

    /// Closes the held descriptors. Returns whether there were any.
    pub(super) fn release(&self) -> bool {
        let mut held = self.held.lock();
        self.is_spent.store(true, Ordering::Relaxed);
        !std::mem::take(&mut *held).is_empty()
    }

    /// Whether the process has run out of descriptors, and the reserve has not been filled since.
    pub(super) fn is_spent(&self) -> bool {
        self.is_spent.load(Ordering::Relaxed)
    }
}
