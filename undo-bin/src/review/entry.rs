//! The states on the two sides of an entry of history.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::Result;
use undo_rpc::reply::Stat;
use undo_rpc::{Bytes, Client, ErrorKind, Side};

use super::held::{StoreState, on_the_wire, unless_absent};
use super::state::{Part, State};
use crate::args::WhichState;
use crate::root::Root;

/// Each has a connection of its own, since a connection remembers one state.
pub(crate) struct EntryState {
    client: RefCell<Client>,
    id: u64,
    side: Side,
}

impl EntryState {
    pub(crate) fn new(root: &Root, id: u64, side: Side) -> Result<EntryState> {
        Ok(EntryState { client: RefCell::new(root.client()?), id, side })
    }
}

/// The state that the flags of `cat` and `ls` ask for.
pub(crate) fn chosen(root: &Root, which: &WhichState) -> Result<Box<dyn State>> {
    Ok(match which.before {
        Some(id) => Box::new(EntryState::new(root, id, Side::Before)?),
        None => Box::new(StoreState::new(root, which.held.as_deref())?),
    })
}

impl State for EntryState {
    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        unless_absent(self.client.borrow_mut().stat_in(self.id, self.side, on_the_wire(path)))
    }

    fn list(&self, dir: &Path) -> Result<Vec<OsString>> {
        let mut names: Vec<Bytes> = Vec::new();
        loop {
            let page = self.client.borrow_mut().list_in(self.id, self.side, on_the_wire(dir), names.last().cloned())?;
            names.extend(page.names);
            if !page.more {
                return Ok(names.into_iter().map(|name| OsString::from_vec(name.0)).collect());
            }
        }
    }

    fn read(&self, file: &Path, offset: u64) -> Result<Part> {
        match self.client.borrow_mut().read_in(self.id, self.side, file, offset) {
            Err(error) if error.kind == ErrorKind::NotKept => Ok(Part::NotKept),
            read => Ok(read.map(|read| Part::Bytes { data: read.data.0, is_last: read.eof, file: read.file })?),
        }
    }
}
