//! The handle for another process's changes, over the protocol: see [`undo_fs::external`].
//!
//! Its methods, `attend`, `attempt`, `save_ahead`, `keep_alive`, `limit_undo` and `restrict`, are private to this crate, and both ends must be of
//! one version.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use undo_fs::external::{self, Extent, External, Failure, Identity, Name, Subject};
use undo_fs::{Timestamp, Xid};

use crate::op::Fields;
use crate::reply::Time;
use crate::request::Request;
use crate::rights::Rights;
use crate::{Bytes, Client, Error, ErrorKind, Result};

/// A client's open transaction, in which another process is to make changes.
#[derive(Debug)]
pub struct Supervised {
    root: PathBuf,
    xid: u64,
    client: Client,
    _attendance: Client,
}

impl Supervised {
    /// Takes over `client`, whose open transaction is `xid` on `root`. It fails if the daemon lacks a right that this
    /// process has, and so could not undo all that its children do.
    ///
    /// `attendance` is a second connection, which no child may inherit. Its closing tells the daemon that this process
    /// has died, and a `drain` then waits for the transaction to end.
    pub fn new(root: impl Into<PathBuf>, xid: u64, client: Client, mut attendance: Client) -> Result<Supervised> {
        if !attendance.is_local() {
            attendance.tell(Request::Attend { xid, rights: Rights::own()? })?;
        }
        Ok(Supervised { root: root.into(), xid, client, _attendance: attendance })
    }

    /// See [`undo_fs::Transaction::limit_undo_bytes`].
    pub fn limit_undo_bytes(&mut self, bytes: u64) -> Result<()> {
        self.client.tell(Request::LimitUndo { bytes })
    }

    /// The client, with which to decide the transaction once the process has ended.
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }
}

fn as_io(error: Error) -> io::Error {
    let kind = if error.kind == ErrorKind::Cancelled { io::ErrorKind::Interrupted } else { io::ErrorKind::Other };
    io::Error::new(kind, error)
}

fn as_failure(error: Error) -> Failure {
    match error.errno {
        Some(errno) => Failure::Refused(errno),
        None if error.kind == ErrorKind::LockTimeout => Failure::TimedOut(as_io(error)),
        None => Failure::Fatal(as_io(error)),
    }
}

impl External for Supervised {
    fn root(&self) -> &Path {
        &self.root
    }

    fn xid(&self) -> Xid {
        Xid::new(self.xid)
    }

    fn request(&mut self, request: &external::Request) -> Result<(), Failure> {
        let sent = Attempt::of(request).and_then(|what| self.client.tell(Request::Attempt { what }));
        sent.map_err(as_failure)
    }

    fn save_ahead(&mut self, file: &Subject, range: Range<u64>) -> Result<u64, Failure> {
        let saved: Saved = self.client.call(Request::SaveAhead { file: file.into(), range }).map_err(as_failure)?;
        Ok(saved.offset)
    }

    fn heartbeat(&mut self) -> io::Result<()> {
        self.client.tell(Request::KeepAlive {}).map_err(as_io)
    }

    fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.client.connection()
    }
}

/// The store's own error, which a handle wraps.
pub(crate) fn unwrapped(error: impl Into<io::Error>) -> Error {
    error.into().downcast::<undo_fs::Error>().map_or_else(Error::from, Error::from)
}

/// [`external::Request`] on the wire.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Attempt {
    Op(Box<Fields>),
    Discard(Box<Fields>, WireIdentity),
    Announce { path: Bytes, parent: u64, target: Option<Bytes> },
    Adopt { path: Bytes, parent: u64, made: WireIdentity, is_dir: bool },
    Retract { path: Bytes, parent: u64 },
    Vacate(Bytes),
    Await(WireSubject),
    Expose(WireSubject, WireExtent),
    Share(WireIdentity),
    Contest(WireIdentity),
    Vouch(Vec<WireIdentity>, Time),
    Resume(WireIdentity, Time),
    KeepMtimes(bool),
    Built(WireIdentity),
    LogAhead { excluded: Vec<Bytes> },
    Flush {},
}

/// The reply to `save_ahead`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub(crate) offset: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WireSubject {
    Path(Bytes),
    Removed(WireIdentity),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WireIdentity(u64, Time);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WireExtent {
    Mode,
    User,
    Group,
    Xattr(Bytes),
    Time,
    Content,
    Bytes(Range<u64>),
}

fn unknown<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, "the protocol has no such request"))
}

impl Attempt {
    fn of(request: &external::Request) -> Result<Attempt> {
        let bytes = |path: &PathBuf| Bytes::from(&**path);
        Ok(match request {
            external::Request::Apply(op) => Attempt::Op(Box::new(Fields::of(op.clone())?)),
            external::Request::Discard(op, file) => Attempt::Discard(Box::new(Fields::of(op.clone())?), file.into()),
            external::Request::Announce { name, target } => {
                Attempt::Announce { path: bytes(&name.path), parent: name.parent, target: target.as_ref().map(bytes) }
            }
            &external::Request::Adopt { ref name, ref made, is_dir } => {
                Attempt::Adopt { path: bytes(&name.path), parent: name.parent, made: made.into(), is_dir }
            }
            external::Request::Retract(name) => Attempt::Retract { path: bytes(&name.path), parent: name.parent },
            external::Request::Vacate(path) => Attempt::Vacate(bytes(path)),
            external::Request::Await(subject) => Attempt::Await(subject.into()),
            external::Request::Expose(subject, extent) => Attempt::Expose(subject.into(), WireExtent::of(extent)?),
            external::Request::Share(file) => Attempt::Share(file.into()),
            external::Request::Contest(file) => Attempt::Contest(file.into()),
            external::Request::Vouch(files, time) => {
                Attempt::Vouch(files.iter().map(Into::into).collect(), (*time).into())
            }
            external::Request::Resume(file, mtime) => Attempt::Resume(file.into(), (*mtime).into()),
            external::Request::KeepMtimes(keeps) => Attempt::KeepMtimes(*keeps),
            external::Request::Built(file) => Attempt::Built(file.into()),
            external::Request::LogAhead { excluded } => {
                Attempt::LogAhead { excluded: excluded.iter().cloned().map(Bytes).collect() }
            }
            external::Request::Flush => Attempt::Flush {},
            _ => return unknown(),
        })
    }

    pub(crate) fn into_request(self) -> Result<external::Request> {
        let name = |path: Bytes, parent| Name { path: path.into(), parent };
        Ok(match self {
            Attempt::Op(fields) => external::Request::Apply(fields.into_op()?),
            Attempt::Discard(fields, file) => external::Request::Discard(fields.into_op()?, file.into()),
            Attempt::Announce { path, parent, target } => {
                external::Request::Announce { name: name(path, parent), target: target.map(Into::into) }
            }
            Attempt::Adopt { path, parent, made, is_dir } => {
                external::Request::Adopt { name: name(path, parent), made: made.into(), is_dir }
            }
            Attempt::Retract { path, parent } => external::Request::Retract(name(path, parent)),
            Attempt::Vacate(path) => external::Request::Vacate(path.into()),
            Attempt::Await(subject) => external::Request::Await(subject.into()),
            Attempt::Expose(subject, extent) => external::Request::Expose(subject.into(), extent.into()),
            Attempt::Share(file) => external::Request::Share(file.into()),
            Attempt::Contest(file) => external::Request::Contest(file.into()),
            Attempt::Vouch(files, Time { sec, nsec }) => {
                external::Request::Vouch(files.into_iter().map(Into::into).collect(), Timestamp { sec, nsec })
            }
            Attempt::Resume(file, Time { sec, nsec }) => {
                external::Request::Resume(file.into(), Timestamp { sec, nsec })
            }
            Attempt::KeepMtimes(keeps) => external::Request::KeepMtimes(keeps),
            Attempt::Built(file) => external::Request::Built(file.into()),
            Attempt::LogAhead { excluded } => {
                external::Request::LogAhead { excluded: excluded.into_iter().map(|line| line.0).collect() }
            }
            Attempt::Flush {} => external::Request::Flush,
        })
    }
}

impl From<&Identity> for WireIdentity {
    fn from(&Identity { ino, born }: &Identity) -> WireIdentity {
        WireIdentity(ino, born.into())
    }
}

impl From<WireIdentity> for Identity {
    fn from(WireIdentity(ino, Time { sec, nsec }): WireIdentity) -> Identity {
        Identity { ino, born: Timestamp { sec, nsec } }
    }
}

impl From<&Subject> for WireSubject {
    fn from(subject: &Subject) -> WireSubject {
        match subject {
            Subject::Path(path) => WireSubject::Path(Bytes::from(&**path)),
            Subject::Removed(object) => WireSubject::Removed(object.into()),
        }
    }
}

impl From<WireSubject> for Subject {
    fn from(subject: WireSubject) -> Subject {
        match subject {
            WireSubject::Path(path) => Subject::Path(path.into()),
            WireSubject::Removed(object) => Subject::Removed(object.into()),
        }
    }
}

impl WireExtent {
    fn of(extent: &Extent) -> Result<WireExtent> {
        Ok(match extent {
            Extent::Mode => WireExtent::Mode,
            Extent::User => WireExtent::User,
            Extent::Group => WireExtent::Group,
            Extent::Xattr(name) => WireExtent::Xattr(Bytes(name.clone())),
            Extent::Time => WireExtent::Time,
            Extent::Content => WireExtent::Content,
            Extent::Bytes(range) => WireExtent::Bytes(range.clone()),
            _ => return unknown(),
        })
    }
}

impl From<WireExtent> for Extent {
    fn from(extent: WireExtent) -> Extent {
        match extent {
            WireExtent::Mode => Extent::Mode,
            WireExtent::User => Extent::User,
            WireExtent::Group => Extent::Group,
            WireExtent::Xattr(name) => Extent::Xattr(name.0),
            WireExtent::Time => Extent::Time,
            WireExtent::Content => Extent::Content,
            WireExtent::Bytes(range) => Extent::Bytes(range),
        }
    }
}
