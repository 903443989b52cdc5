//! The states that a store serves: the committed one, and that of a held transaction.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::Result;
use undo_rpc::reply::Stat;
use undo_rpc::{Bytes, Client};

use super::state::{Part, State};
use crate::root::Root;

/// The committed state, with the changes of one held transaction or of none.
pub(crate) struct StoreState {
    client: RefCell<Client>,
    held: Option<String>,
}

impl StoreState {
    pub(crate) fn new(root: &Root, held: Option<&str>) -> Result<StoreState> {
        Ok(StoreState { client: RefCell::new(root.client()?), held: held.map(Into::into) })
    }
}

/// The protocol calls the root ".".
pub(super) fn on_the_wire(path: &Path) -> &Path {
    if path == "" { Path::new(".") } else { path }
}

pub(super) fn unless_absent(stat: undo_rpc::Result<Stat>) -> Result<Option<Stat>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    let is_absent = |errno| matches!(io::Error::from_raw_os_error(errno).kind(), NotFound | NotADirectory);
    match stat {
        Err(error) if error.errno.is_some_and(is_absent) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

impl State for StoreState {
    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        unless_absent(self.client.borrow_mut().stat(on_the_wire(path), self.held.as_deref()))
    }

    fn list(&self, dir: &Path) -> Result<Vec<OsString>> {
        let mut names: Vec<Bytes> = Vec::new();
        loop {
            let page = self.client.borrow_mut().list(on_the_wire(dir), names.last().cloned(), self.held.as_deref())?;
            names.extend(page.names);
            if !page.more {
                return Ok(names.into_iter().map(|name| OsString::from_vec(name.0)).collect());
            }
        }
    }

    fn read(&self, file: &Path, offset: u64) -> Result<Part> {
        let read = self.client.borrow_mut().read(file, offset, self.held.as_deref())?;
        Ok(Part::Bytes { data: read.data.0, is_last: read.eof, file: read.file })
    }
}
