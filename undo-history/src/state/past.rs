//! A past state, as other crates read it.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use undo_state::{Metadata, Page, Part};

use super::{Side, State};
use crate::loaded::Library;
use crate::{Error, History, Result};

/// The tree at one point of history. Read it through [`undo_state::State`]. No symlink is followed, and a read of bytes
/// that history does not have fails with [`Error::NotKept`].
///
/// Once [`History::generation`] has changed, call [`PastState::catch_up`] before the next read.
#[derive(Debug)]
pub struct PastState(RefCell<State>);

impl History {
    /// The tree on one side of entry `id`.
    pub fn state(&self, id: u64, side: Side) -> Result<PastState> {
        self.try_to_catch_up_with_recordings();
        let ledger = self.ledger()?;
        let when = ledger.row(id)?.summary.outcome.found_and_made()[usize::from(side == Side::After)];
        Ok(PastState(State::new(&Library::new(&self.store), &ledger, id, when).into()))
    }
}

impl PastState {
    /// Takes in the entries that have come or gone since it was made. A listing or a read goes on where it was.
    pub fn catch_up(&mut self) -> Result<()> {
        let state = self.0.get_mut();
        state.follow(&History::new(&state.library.store).ledger()?)
    }
}

impl undo_state::State for PastState {
    type Error = Error;

    fn metadata(&self, object: &Path) -> Result<Metadata> {
        self.0.borrow_mut().stat(object).map(Into::into)
    }

    fn names(&self, dir: &Path, after: Option<&OsStr>, limit: usize) -> Result<Page> {
        let (names, more) = self.0.borrow_mut().list_page(dir, after.map(OsStr::as_bytes), limit)?;
        Ok(Page { items: names.into_iter().map(OsString::from_vec).collect(), more })
    }

    fn part(&self, file: &Path, offset: u64, len: usize, _: Option<&str>) -> Result<Part> {
        let (data, is_last) = self.0.borrow_mut().read_at(file, offset, len)?;
        Ok(Part { data, is_last, version: None })
    }
}
