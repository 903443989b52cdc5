//! Reading one state of the tree through a connection.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use undo_state::{Metadata, Page, Part, State};

use crate::reply::{Data, Names, Stat};
use crate::request::Request;
use crate::{Client, Error, Result, Side};

/// One of the states that a store serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Which {
    /// The committed state, with the changes of the connection's open transaction if it has one.
    Committed,
    /// The committed state, with the changes of the transaction that is held under this name.
    Held(String),
    /// One side of this entry of history.
    Entry(u64, Side),
}

/// A [`State`] that a connection serves. Give each its own connection, since the server keeps its place in only one.
#[derive(Debug)]
pub struct RemoteState {
    client: RefCell<Client>,
    gid: Option<String>,
    entry: Option<u64>,
    side: Option<Side>,
}

impl Client {
    /// Uses the connection to read one state.
    pub fn into_state(self, which: Which) -> RemoteState {
        let (gid, entry, side) = match which {
            Which::Committed => (None, None, None),
            Which::Held(gid) => (Some(gid), None, None),
            Which::Entry(id, side) => (None, Some(id), Some(side)),
        };
        RemoteState { client: self.into(), gid, entry, side }
    }
}

impl State for RemoteState {
    type Error = Error;

    fn metadata(&self, object: &Path) -> Result<Metadata> {
        let request = Request::Stat { path: object.into(), gid: self.gid.clone(), entry: self.entry, side: self.side };
        self.client.borrow_mut().call::<Stat>(request)?.try_into()
    }

    fn names(&self, dir: &Path, after: Option<&OsStr>, limit: usize) -> Result<Page> {
        let Names { names, more } = self.client.borrow_mut().call(Request::List {
            path: dir.into(),
            after: after.map(|name| Path::new(name).into()),
            limit: Some(limit),
            gid: self.gid.clone(),
            entry: self.entry,
            side: self.side,
        })?;
        Ok(Page { items: names.into_iter().map(|name| PathBuf::from(name).into()).collect(), more })
    }

    fn part(&self, file: &Path, offset: u64, len: usize, version: Option<&str>) -> Result<Part> {
        let Data { data, eof, file } = self.client.borrow_mut().call(Request::Read {
            path: file.into(),
            offset: Some(offset),
            length: Some(len as u64),
            file: version.map(Into::into),
            gid: self.gid.clone(),
            entry: self.entry,
            side: self.side,
        })?;
        Ok(Part { data: data.0, is_last: eof, version: file })
    }
}
