//! The client.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use undo_fs::{Op, Store};

use crate::cancel::{self, Cancel};
use crate::error::WireError;
use crate::op::Fields;
use crate::reply::{Changes, Data, Names, RolledBack, Root, Stat, Status};
use crate::request::Request;
use crate::session::Session;
use crate::{Bytes, Compared, Detail, Error, ErrorKind, Peer, Result, socket, version};

const UPLOAD_PART: u64 = 4 << 20;

/// One connection to a daemon, or the same methods on a store of this process. Dropping it rolls back its transaction.
///
/// The methods are those of the protocol. A read with a `gid` sees the changes of that prepared transaction.
#[derive(Debug)]
pub struct Client(Link);

#[derive(Debug)]
enum Link {
    Local(Box<Session>),
    Remote {
        stream: BufReader<UnixStream>,
        socket: PathBuf,
        has_transaction: bool,
        cancel: Option<Cancel>,
        /// Whether `cancel` also ends calls outside a transaction, and those that decide one.
        cancels_any_call: bool,
        is_cancelled: bool,
        is_lost: bool,
    },
    /// To a server of reads, which goes away when its own job is done.
    Reader {
        stream: BufReader<UnixStream>,
        successor: Successor,
    },
}

struct Successor(AssertUnwindSafe<Box<dyn Fn() -> io::Result<Client> + Send + Sync>>);

impl std::fmt::Debug for Successor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Successor").finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
struct Answer<T> {
    result: Option<T>,
    error: Option<WireError>,
}

impl<T> Answer<T> {
    fn into_result(self) -> Result<T> {
        match self {
            Answer { error: Some(error), .. } => Err(error.into()),
            Answer { result, .. } => {
                result.ok_or_else(|| Error::new(ErrorKind::Io, "the daemon's answer has no result"))
            }
        }
    }
}

/// `None` if the call was cancelled.
fn exchange<T: DeserializeOwned>(
    stream: &mut BufReader<UnixStream>,
    line: &str,
    cancel: Option<&Cancel>,
) -> io::Result<Option<Answer<T>>> {
    cancel.inspect(|cancel| cancel.begin_call());
    let give_up = |stream: &BufReader<UnixStream>| stream.get_ref().shutdown(Shutdown::Both).map(|()| None);
    let (mut rest, mut sent, mut answer) = (line.as_bytes(), Ok(()), Vec::new());
    while !rest.is_empty() && sent.is_ok() {
        match stream.get_mut().write(rest) {
            Ok(len) => rest = &rest[len..],
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            // A daemon that refuses a line says why, and hangs up without reading it all.
            Err(error) => sent = Err(error),
        }
        if !rest.is_empty() && cancel.is_some_and(Cancel::is_due) {
            return give_up(stream);
        }
    }
    loop {
        match stream.read_until(b'\n', &mut answer) {
            // A client that can be cancelled has a read timeout, so that it gets to check for cancellation.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
            Ok(_) if answer.is_empty() => {
                return sent.and(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")));
            }
            Ok(_) => return Ok(serde_json::from_slice(&answer).map(Some)?),
        }
        if cancel.is_some_and(Cancel::is_due) {
            return give_up(stream);
        }
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Client {
    /// Connects to a daemon's socket.
    pub fn connect(socket: impl AsRef<Path>) -> io::Result<Client> {
        let stream = BufReader::new(socket::connect(socket.as_ref())?);
        Ok(Client(Link::Remote {
            stream,
            socket: socket.as_ref().into(),
            has_transaction: false,
            cancel: None,
            cancels_any_call: false,
            is_cancelled: false,
            is_lost: false,
        }))
    }

    /// Where the daemon of `root` last said that it listens.
    pub fn socket_of(root: impl AsRef<Path>) -> io::Result<PathBuf> {
        socket::pointer(&undo_home::store_dir(root.as_ref())?).read_link()
    }

    /// Connects to the daemon of `root`, if one is running.
    pub fn find(root: impl AsRef<Path>) -> Result<Option<Client>> {
        Client::find_with(root.as_ref(), |_| Ok(()))
    }

    /// Like [`Client::find`]. Any call of the client, and this one, is given up as [`Client::cancel_when`] describes, once
    /// `gives_up` says so. That is asked every 50 ms. A call that decides a transaction then has an unknown outcome.
    pub fn find_unless(
        root: impl AsRef<Path>,
        gives_up: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Option<Client>> {
        Client::find_with(root.as_ref(), |client| {
            if let Link::Remote { cancels_any_call, .. } = &mut client.0 {
                *cancels_any_call = true;
            }
            client.cancel_when(gives_up)
        })
    }

    fn find_with(root: &Path, set_up: impl FnOnce(&mut Client) -> Result<()>) -> Result<Option<Client>> {
        use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
        let mut client = match Client::socket_of(root).and_then(Client::connect) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | ConnectionRefused) => return Ok(None),
            connected => connected?,
        };
        set_up(&mut client)?;
        // The daemon's root is checked, since the pointer may be stale, or have been copied with the tree.
        let (served, meta) = match client.call::<Root>(Request::Root {}) {
            Err(error) if error.kind == ErrorKind::Io => return Ok(None),
            served => (served?, root.metadata()?),
        };
        Ok(((served.dev, served.ino) == (meta.dev().to_string(), meta.ino().to_string())).then_some(client))
    }

    /// Connects to a [`crate::Server::start_read_only`] in the store of `root`, if there is one.
    ///
    /// That server may stop at any time. The client then goes on as the one that `successor` returns, and repeats the
    /// call that was under way.
    pub fn find_reader(
        root: impl AsRef<Path>,
        successor: impl Fn() -> io::Result<Client> + Send + Sync + 'static,
    ) -> Option<Client> {
        let stream = socket::connect(&undo_home::store_dir(root.as_ref()).ok()?.join(undo_home::READ_SOCKET)).ok()?;
        let successor = Successor(AssertUnwindSafe(Box::new(successor)));
        Some(Client(Link::Reader { stream: BufReader::new(stream), successor }))
    }

    /// A client that calls `store` directly.
    pub fn local(store: &Store) -> Client {
        Client(Link::Local(Box::new(Session::new(store.clone()))))
    }

    /// Makes a change that has taken a tenth of a second fail with [`ErrorKind::Cancelled`], once `is_cancelled` says
    /// so. Call it before [`Client::begin`].
    ///
    /// A client of a daemon cancels by closing its connection, which rolls the transaction back, and all its later calls
    /// fail in the same way. It does so only within a transaction, and never while that is being decided.
    pub fn cancel_when(&mut self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Result<()> {
        match &mut self.0 {
            Link::Local(session) => session.cancel_when(Cancel::new(is_cancelled)),
            Link::Remote { stream, cancel, .. } => {
                stream.get_ref().set_read_timeout(Some(cancel::GRACE / 2))?;
                stream.get_ref().set_write_timeout(Some(cancel::GRACE / 2))?;
                *cancel = Some(Cancel::new(is_cancelled));
            }
            Link::Reader { .. } => {}
        }
        Ok(())
    }

    /// Whether the connection to the daemon has broken, or was closed to give up a call.
    pub fn is_lost(&self) -> bool {
        matches!(self.0, Link::Remote { is_lost: true, .. } | Link::Remote { is_cancelled: true, .. })
    }

    pub(crate) fn local_session(&self) -> Option<&Session> {
        if let Link::Local(session) = &self.0 { Some(session) } else { None }
    }

    pub(crate) fn call<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        let cancelled = || Error::new(ErrorKind::Cancelled, "it was cancelled");
        let (stream, has_transaction, cancel, cancels_any_call, is_cancelled, is_lost) = match &mut self.0 {
            Link::Remote { is_cancelled: true, .. } => return Err(cancelled()),
            Link::Remote { stream, has_transaction, cancel, cancels_any_call, is_cancelled, is_lost, .. } => {
                (stream, has_transaction, cancel, *cancels_any_call, is_cancelled, is_lost)
            }
            Link::Reader { stream, successor } => match exchange(stream, &request.encode()?, None) {
                Ok(answer) => return answer.ok_or_else(cancelled)?.into_result(),
                Err(_hung_up) => {
                    *self = (successor.0.0)()?;
                    return self.call(request);
                }
            },
            Link::Local(session) => {
                let value = session.handle(request.class(), Ok(request))?;
                return serde_json::from_value(value).map_err(|error| Error::unparsed(&error));
            }
        };
        let decides = match request {
            Request::Apply { .. } | Request::ApplyUpload { .. } => !*has_transaction,
            Request::Commit {} | Request::Prepare { .. } => true,
            Request::Undo(ref what) | Request::Redo(ref what) => !what.dry_run,
            Request::CommitPrepared { .. } | Request::RollbackPrepared { .. } => true,
            _ => false,
        };
        let is_change = *has_transaction && !decides && !matches!(request, Request::KeepAlive {});
        let cancel = cancel.as_ref().filter(|_| cancels_any_call || is_change);
        let answer = exchange(stream, &request.encode()?, cancel).map_err(|error| {
            *is_lost = true;
            Error::new(
                if decides { ErrorKind::OutcomeUnknown } else { ErrorKind::Io },
                format!("lost the daemon: {error}"),
            )
        })?;
        *is_cancelled = answer.is_none();
        let unknown = || Error::new(ErrorKind::OutcomeUnknown, "the wait for the decision was given up");
        let answer = answer.ok_or_else(|| if decides { unknown() } else { cancelled() })?;
        match (request, &answer.error) {
            (Request::Begin { .. }, None) => *has_transaction = true,
            (Request::Commit {} | Request::Rollback { .. }, _) | (Request::Prepare { .. }, None) => {
                *has_transaction = false
            }
            _ => {}
        }
        answer
            .into_result()
            .map_err(|error| if version::is_unknown(&error) { self.name_mismatch(error) } else { error })
    }

    /// Explains `refusal` as a mismatch of versions. It asks the daemon on a new connection, since the refusal may have
    /// failed this one's transaction.
    fn name_mismatch(&self, refusal: Error) -> Error {
        let Link::Remote { socket, .. } = &self.0 else { return refusal };
        let ask = || {
            let mut stream = BufReader::new(socket::connect(socket).ok()?);
            exchange::<Root>(&mut stream, &Request::Root {}.encode().ok()?, None).ok()??.result
        };
        version::explain(refusal, ask())
    }

    pub(crate) fn tell(&mut self, request: Request) -> Result<()> {
        self.call::<IgnoredAny>(request).map(drop)
    }

    /// Starts a transaction, and returns its number.
    pub fn begin(&mut self) -> Result<u64> {
        self.begin_with(None, None)
    }

    /// Starts a transaction with settings of its own.
    pub fn begin_with(&mut self, instant_abort_threshold: Option<u64>, lock_timeout: Option<Duration>) -> Result<u64> {
        self.begin_labelled(None, instant_abort_threshold, lock_timeout)
    }

    /// Like [`Client::begin_with`]. With a `label`, the transaction is kept in history.
    pub fn begin_labelled(
        &mut self,
        label: Option<&str>,
        instant_abort_threshold: Option<u64>,
        lock_timeout: Option<Duration>,
    ) -> Result<u64> {
        self.begin_in(label, None, instant_abort_threshold, lock_timeout)
    }

    /// Like [`Client::begin_labelled`], for work that is done from the working directory `cwd`, which is absolute.
    pub fn begin_in(
        &mut self,
        label: Option<&str>,
        cwd: Option<&Path>,
        instant_abort_threshold: Option<u64>,
        lock_timeout: Option<Duration>,
    ) -> Result<u64> {
        let (label, cwd) = (label.map(Into::into), cwd.filter(|_| label.is_some()).map(Into::into));
        let lock_timeout_ms = lock_timeout.map(millis);
        self.start(Request::Begin { label, cwd, instant_abort_threshold, lock_timeout_ms, keep_nothing: None })
    }

    /// Like [`Client::begin_with`], for a transaction that [keeps nothing](undo_fs::Transaction::keep_nothing).
    pub fn begin_keeping_nothing(
        &mut self,
        instant_abort_threshold: Option<u64>,
        lock_timeout: Option<Duration>,
    ) -> Result<u64> {
        let (lock_timeout_ms, keep_nothing) = (lock_timeout.map(millis), Some(true));
        self.start(Request::Begin { label: None, cwd: None, instant_abort_threshold, lock_timeout_ms, keep_nothing })
    }

    fn start(&mut self, begin: Request) -> Result<u64> {
        #[derive(Deserialize)]
        struct Begun {
            xid: u64,
        }
        self.call(begin).map(|begun: Begun| begun.xid)
    }

    /// Changes the settings of the open transaction.
    pub fn configure(&mut self, instant_abort_threshold: Option<u64>, lock_timeout: Option<Duration>) -> Result<()> {
        self.tell(Request::Configure { instant_abort_threshold, lock_timeout_ms: lock_timeout.map(millis) })
    }

    /// Makes the change that another connection has under way in transaction `xid` fail with [`ErrorKind::Cancelled`].
    /// That transaction can then go back to a savepoint.
    pub fn cancel(&mut self, xid: u64) -> Result<()> {
        self.tell(Request::Cancel { xid })
    }

    /// The names of the prepared transactions. It costs less than [`Client::status`].
    pub fn prepared(&mut self) -> Result<Vec<String>> {
        Ok(self.call::<crate::reply::Prepared>(Request::Prepared {})?.gids)
    }

    /// Applies operations. Outside a transaction they are one by themselves.
    pub fn apply(&mut self, ops: impl Into<Vec<Op>>) -> Result<()> {
        self.tell(Request::Apply { ops: ops.into() })
    }

    /// Applies a `Create`, `Put` or `Write` with data of any size from `source`. After an error, roll back.
    pub fn apply_from(&mut self, mut op: Op, mut source: impl Read) -> Result<()> {
        if let Link::Local(session) = &mut self.0 {
            return session.apply_from(op, &mut source);
        }
        crate::plan::data_of(&mut op).map(std::mem::take);
        let op = Box::new(Fields::of(op)?);
        loop {
            let mut data = Vec::new();
            let len = source.by_ref().take(UPLOAD_PART).read_to_end(&mut data).inspect_err(|_| {
                // A refused request discards the upload, and fails the transaction as any failed change does.
                let _refused = self.tell(Request::ApplyUpload { op: Box::default() });
            })?;
            self.tell(Request::Upload { data: Bytes(data) })?;
            if (len as u64) < UPLOAD_PART {
                return self.tell(Request::ApplyUpload { op });
            }
        }
    }

    /// The process that serves this client, if that is another and can be seen. It need not answer to be named.
    pub fn server(&self) -> Option<Peer> {
        match &self.0 {
            Link::Remote { stream, .. } | Link::Reader { stream, .. } => Peer::of(Some(stream.get_ref())),
            Link::Local(_) => None,
        }
    }

    /// Whether the store is open in this process.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.0, Link::Local(_))
    }

    /// The connection to the daemon, or the lock of a store in this process.
    pub(crate) fn connection(&self) -> Option<BorrowedFd<'_>> {
        match &self.0 {
            Link::Local(session) => session.store.lock_descriptor(),
            Link::Remote { stream, .. } | Link::Reader { stream, .. } => Some(stream.get_ref().as_fd()),
        }
    }

    /// See [`undo_fs::Transaction::restrict`].
    pub fn restrict(&mut self, is_restricted: bool) -> Result<()> {
        self.tell(Request::Restrict { is_restricted })
    }

    /// Commits.
    pub fn commit(&mut self) -> Result<()> {
        self.tell(Request::Commit {})
    }

    /// Rolls back. With `wait`, the directory itself is restored on return.
    pub fn rollback(&mut self, wait: bool) -> Result<RolledBack> {
        self.call(Request::Rollback { wait: Some(wait) })
    }

    /// Sets a savepoint.
    pub fn savepoint(&mut self, name: &str) -> Result<()> {
        self.tell(Request::Savepoint { name: name.into() })
    }

    /// Goes back to a savepoint.
    pub fn rollback_to(&mut self, name: &str) -> Result<()> {
        self.tell(Request::RollbackTo { name: name.into() })
    }

    /// Forgets a savepoint.
    pub fn release(&mut self, name: &str) -> Result<()> {
        self.tell(Request::Release { name: name.into() })
    }

    /// Prepares the transaction, which then outlives this connection.
    pub fn prepare(&mut self, gid: &str) -> Result<()> {
        self.tell(Request::Prepare { gid: gid.into() })
    }

    /// Commits a prepared transaction.
    pub fn commit_prepared(&mut self, gid: &str) -> Result<()> {
        self.tell(Request::CommitPrepared { gid: gid.into() })
    }

    /// Rolls back a prepared transaction.
    pub fn rollback_prepared(&mut self, gid: &str, wait: bool) -> Result<RolledBack> {
        self.call(Request::RollbackPrepared { gid: gid.into(), wait: Some(wait), keep_mtimes: None })
    }

    /// See [`undo_fs::Store::rollback_prepared_with_mtimes`].
    pub fn rollback_prepared_with_mtimes(&mut self, gid: &str, wait: bool, keep_mtimes: bool) -> Result<RolledBack> {
        self.call(Request::RollbackPrepared { gid: gid.into(), wait: Some(wait), keep_mtimes: Some(keep_mtimes) })
    }

    /// An object's metadata.
    pub fn stat(&mut self, path: impl AsRef<Path>, gid: Option<&str>) -> Result<Stat> {
        self.call(Request::Stat { entry: None, side: None, path: path.as_ref().into(), gid: gid.map(Into::into) })
    }

    /// Up to 16 MiB of a file, from `offset`.
    pub fn read(&mut self, path: impl AsRef<Path>, offset: u64, gid: Option<&str>) -> Result<Data> {
        self.read_part_of(path, offset, gid, None)
    }

    /// Like [`Client::read`]. Given the [`Data::file`] of an earlier part, it fails with [`ErrorKind::Conflict`] unless
    /// the file is still that version.
    pub fn read_part_of(
        &mut self,
        path: impl AsRef<Path>,
        offset: u64,
        gid: Option<&str>,
        file: Option<&str>,
    ) -> Result<Data> {
        self.read_up_to(path, offset, None, gid, file)
    }

    /// Like [`Client::read_part_of`], for no more than `length` bytes.
    pub fn read_up_to(
        &mut self,
        path: impl AsRef<Path>,
        offset: u64,
        length: Option<u64>,
        gid: Option<&str>,
        file: Option<&str>,
    ) -> Result<Data> {
        self.call(Request::Read {
            entry: None,
            side: None,
            path: path.as_ref().into(),
            offset: Some(offset),
            length,
            file: file.map(Into::into),
            gid: gid.map(Into::into),
        })
    }

    /// Several whole files as of one moment, of up to 16 MiB in all. One that does not exist gives `None`.
    pub fn read_all(
        &mut self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        gid: Option<&str>,
    ) -> Result<Vec<Option<Bytes>>> {
        let paths = paths.into_iter().map(|path| path.as_ref().into()).collect();
        Ok(self.call::<crate::reply::Files>(Request::ReadAll { paths, gid: gid.map(Into::into) })?.files)
    }

    /// A page of a directory's names.
    pub fn list(&mut self, path: impl AsRef<Path>, after: Option<Bytes>, gid: Option<&str>) -> Result<Names> {
        self.call(Request::List {
            entry: None,
            side: None,
            path: path.as_ref().into(),
            after,
            limit: None,
            gid: gid.map(Into::into),
        })
    }

    /// A page of the changes of the open transaction, or of a prepared one.
    pub fn diff(&mut self, after: Option<Bytes>, gid: Option<&str>) -> Result<Changes> {
        self.diff_page(&gid.map_or(Compared::Open, |gid| Compared::Held(gid.into())), Detail::Plain, &[], after)
    }

    /// Takes a checkpoint.
    pub fn checkpoint(&mut self) -> Result<()> {
        self.tell(Request::Checkpoint {})
    }

    /// Waits until nothing is left to revert or clean up.
    pub fn drain(&mut self) -> Result<()> {
        self.tell(Request::Drain {})
    }

    /// Gives up on a revert that keeps failing.
    pub fn abandon(&mut self, xid: u64) -> Result<()> {
        self.tell(Request::Abandon { xid })
    }

    /// What the store is doing and holding.
    pub fn status(&mut self) -> Result<Status> {
        self.call(Request::Status {})
    }
}
