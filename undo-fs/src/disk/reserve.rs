//! Descriptors that are held open only to be closed when undo finds none free.

use std::os::fd::{BorrowedFd, OwnedFd};

use parking_lot::Mutex;

/// More than one restore has open at once, with the log's files.
const SIZE: usize = 12;

#[derive(Debug, Default)]
pub(super) struct Reserve(Mutex<Vec<OwnedFd>>);

impl Reserve {
    /// Takes as many copies of `any` as are missing and can be had.
    pub(super) fn hold(&self, any: BorrowedFd) {
        let mut held = self.0.lock();
        let missing = SIZE - held.len();
        held.extend(std::iter::repeat_with(|| any.try_clone_to_owned()).take(missing).map_while(Result::ok));
    }

    /// Returns whether there were any.
    pub(super) fn release(&self) -> bool {
        !std::mem::take(&mut *self.0.lock()).is_empty()
    }
}
