//! What each method does, and the state of one connection.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde_json::{Value, json};
use undo_fs::external::External;
use undo_fs::{Op, Phase, Reader, State, Store, Transaction, Xid};

use crate::browser::Browser;
use crate::cancel::Cancel;
use crate::connections::{Connections, has_hung_up};
use crate::diff::Query;
use crate::external::{Attempt, Saved, unwrapped};
use crate::history::{Limits, to_cwd};
use crate::mount::{MountRequest, Mounts};
use crate::peer::Peer;
use crate::reply::{Data, Files, Names, Prepared, Reverted, RolledBack, Root, Stat, Status};
use crate::request::{Class, Request};
use crate::rights::Rights;
use crate::{Bytes, Error, ErrorKind, Result, version};

const MAX_READ: u64 = 16 << 20;
const DEFAULT_PAGE: usize = 10_000;
const MAX_PAGE: usize = 100_000;

/// The state of one connection. Dropping it rolls its transaction back.
#[derive(Debug)]
pub(crate) struct Session {
    txn: Option<Transaction>,
    /// Why `begin` failed. What follows it in a pipeline must not run as transactions of their own.
    failed_begin: Option<String>,
    /// The upload so far, or the error that lost a part, so that the other parts cannot pass for the whole.
    upload: Option<Result<File>>,
    pub(crate) store: Store,
    pub(crate) browser: Browser,
    cancel: Option<Cancel>,
    /// Its own connection and all of its server's, if it has one.
    connection: Option<(Arc<UnixStream>, Arc<Connections>)>,
    /// The last transaction that it has begun.
    begun: Option<u64>,
    /// The transaction of a command whose supervisor is this session's client.
    attended: Option<Xid>,
    /// The client's process, looked up at the session's first transaction.
    peer: OnceLock<Option<Peer>>,
    is_read_only: bool,
    pub(crate) mounts: Mounts,
}

/// When a supervisor dies, the command's keeper holds the transaction open until all its processes are dead too. This
/// session lasts as long, so that a `drain` waits for a dying run and not for a live one.
impl Drop for Session {
    fn drop(&mut self) {
        self.txn = None;
        self.note_begun(None);
        let is_active =
            |xid| self.store.status().transactions.iter().any(|txn| (txn.xid, txn.phase) == (xid, Phase::Active));
        while self.attended.is_some_and(is_active) {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn no_transaction() -> Error {
    Error::new(ErrorKind::NoTransaction, "no transaction is open")
}

fn page(limit: Option<usize>) -> usize {
    limit.unwrap_or(DEFAULT_PAGE).min(MAX_PAGE)
}

/// Answers `stat`, `read` or `list` from `state`.
fn look<S: State<Error: Into<Error>>>(state: &S, request: &Request) -> Result<Value> {
    let path_of = |bytes: &Bytes| PathBuf::from(bytes.clone());
    let answer = match request {
        Request::Stat { path, .. } => state.metadata(&path_of(path)).map(|metadata| json!(Stat::from(metadata))),
        Request::Read { path, offset, length, file, .. } => {
            let length = length.unwrap_or(MAX_READ).min(MAX_READ) as usize;
            let part = state.part(&path_of(path), offset.unwrap_or(0), length, file.as_deref());
            part.map(|part| json!(Data { data: Bytes(part.data), eof: part.is_last, file: part.version }))
        }
        Request::List { path, after, limit, .. } => {
            let after = after.as_ref().map(path_of);
            state.names(&path_of(path), after.as_deref().map(AsRef::as_ref), page(*limit)).map(|page| {
                let names = page.items.into_iter().map(|name| Bytes(name.into_encoded_bytes())).collect();
                json!(Names { names, more: page.more })
            })
        }
        _ => return Err(Error::new(ErrorKind::Invalid, "expected `stat`, `read` or `list`")),
    };
    answer.map_err(Into::into)
}

impl Session {
    pub(crate) fn new(store: Store) -> Session {
        Session {
            txn: None,
            failed_begin: None,
            upload: None,
            browser: Browser::new(&store),
            store,
            cancel: None,
            connection: None,
            begun: None,
            attended: None,
            peer: OnceLock::new(),
            is_read_only: false,
            mounts: Mounts::default(),
        }
    }

    pub(crate) fn read_only(mut self, is_read_only: bool) -> Session {
        self.is_read_only = is_read_only;
        self
    }

    pub(crate) fn on_connection(mut self, own: Arc<UnixStream>, all: Arc<Connections>) -> Session {
        self.connection = Some((own.clone(), all));
        // If polling the socket fails, the client counts as present. A wait still ends by its timeout.
        self.cancel_when(Cancel::new(move || has_hung_up(&own).unwrap_or(false)));
        self
    }

    /// Sets how to cancel the transactions that begin from now on.
    pub(crate) fn cancel_when(&mut self, cancel: Cancel) {
        self.cancel = Some(cancel);
    }

    /// Lets other connections cancel the calls of transaction `xid`, in place of the last one's.
    fn note_begun(&mut self, xid: Option<u64>) {
        let Some((_, all)) = &self.connection else { return };
        let mut cancels = all.cancels.lock();
        std::mem::replace(&mut self.begun, xid).inspect(|last| _ = cancels.remove(last));
        cancels.extend(xid.zip(self.cancel.clone()));
    }

    fn configure(&mut self, instant_abort_threshold: Option<u64>, lock_timeout_ms: Option<u64>) -> Result<()> {
        let txn = self.txn()?;
        instant_abort_threshold.inspect(|&bytes| txn.set_instant_abort_threshold(bytes));
        lock_timeout_ms.inspect(|&millis| txn.set_lock_timeout(Duration::from_millis(millis)));
        Ok(())
    }

    fn begin(&self) -> Transaction {
        self.own(self.store.begin())
    }

    /// Makes `txn` this session's: it is named after the client, and cancelled with it.
    fn own(&self, mut txn: Transaction) -> Transaction {
        if let Some(peer) = self.peer.get_or_init(|| Peer::of(self.connection.as_ref().map(|(own, _)| &**own))) {
            txn.set_origin(peer.pid, &peer.command);
        }
        if let Some(cancel) = self.cancel.clone() {
            txn.cancel_when(move || cancel.is_due());
        }
        txn
    }

    pub(crate) fn handle(&mut self, class: Class, request: Result<Request>) -> Result<Value> {
        let shows_limits = matches!(&request, Ok(Request::Retention(limits)) if *limits == Limits::default());
        if self.is_read_only && class != Class::Harmless && !shows_limits {
            return Err(Error::new(ErrorKind::Invalid, "this socket serves only reads"));
        }
        self.cancel.iter().for_each(Cancel::begin_call);
        request.and_then(|request| self.dispatch(request)).inspect_err(|error| self.note_failure(class, error))
    }

    pub(crate) fn apply_from(&mut self, op: Op, source: &mut dyn Read) -> Result<()> {
        self.cancel.iter().for_each(Cancel::begin_call);
        let applied = self.check().and_then(|()| self.change(|txn| txn.apply_from(op, source)));
        applied.inspect_err(|error| self.note_failure(Class::Other, error))
    }

    fn note_failure(&mut self, class: Class, error: &Error) {
        if class == Class::Upload || class != Class::Harmless && self.upload.is_some() {
            self.upload = Some(Err(error.clone().within("the upload is incomplete")));
        }
        match (&mut self.txn, class) {
            (_, Class::Harmless) => {}
            (Some(txn), _) => txn.fail(error),
            (None, Class::Begin) => _ = self.failed_begin.get_or_insert_with(|| error.to_string()),
            (None, _) => {}
        }
    }

    fn check(&self) -> Result<()> {
        match (&self.failed_begin, &self.txn) {
            (Some(cause), _) => Err(Error::new(
                ErrorKind::TransactionFailed,
                format!("begin has failed, and needs a rollback: {cause}"),
            )),
            (None, Some(txn)) => Ok(txn.check()?),
            (None, None) => Ok(()),
        }
    }

    fn txn(&mut self) -> Result<&mut Transaction> {
        self.txn.as_mut().ok_or_else(no_transaction)
    }

    /// Makes a change in the open transaction, or in one of its own.
    fn change(&mut self, change: impl FnOnce(&mut Transaction) -> undo_fs::Result<()>) -> Result<()> {
        if let Some(txn) = &mut self.txn {
            return Ok(change(txn)?);
        }
        let mut txn = self.begin();
        change(&mut txn)?;
        Ok(txn.commit()?)
    }

    fn reader<'a>(&'a self, gid: &'a Option<String>) -> Reader<'a> {
        match (gid, &self.txn) {
            (Some(gid), _) => self.store.prepared_reader(gid),
            (None, Some(txn)) => txn.reader(),
            (None, None) => self.store.reader(),
        }
    }

    fn dispatch(&mut self, request: Request) -> Result<Value> {
        let health = self.check();
        if let Request::Rollback { .. } | Request::RollbackTo { .. } = request {
            self.upload = None;
        }
        match request {
            Request::Rollback { wait } => {
                let rollback = match (self.txn.take(), self.failed_begin.take()) {
                    (Some(txn), _) if wait == Some(true) => txn.rollback_and_wait()?,
                    (Some(txn), _) => txn.rollback()?,
                    (None, Some(_)) => undo_fs::Rollback::default(),
                    (None, None) => return Err(no_transaction()),
                };
                return Ok(json!(RolledBack::from(rollback)));
            }
            Request::RollbackTo { name } if self.failed_begin.is_none() => self.txn()?.rollback_to(&name)?,
            Request::Commit {} => {
                let txn = (self.failed_begin.take(), self.txn.take()).1;
                health?;
                txn.ok_or_else(no_transaction)?.commit()?;
            }
            // `Contest` and `Vouch` decide what a rollback keeps, so even a failed transaction accepts them.
            request @ Request::Attempt { what: Attempt::Contest(_) | Attempt::Vouch(..) } => {
                return self.dispatch_while_healthy(request);
            }
            request => return health.and_then(|()| self.dispatch_while_healthy(request)),
        }
        Ok(json!({}))
    }

    fn dispatch_while_healthy(&mut self, request: Request) -> Result<Value> {
        match request {
            Request::Begin { .. } if self.txn.is_some() => {
                return Err(Error::new(ErrorKind::Invalid, "a transaction is already open"));
            }
            Request::Begin { label: Some(_), keep_nothing: Some(true), .. } => {
                return Err(Error::new(ErrorKind::Invalid, "`keep_nothing` cannot go with a `label`"));
            }
            Request::Begin { instant_abort_threshold, lock_timeout_ms, label, cwd, keep_nothing } => {
                let cwd = to_cwd(cwd)?;
                let txn = label.map_or_else(
                    || Ok(self.store.begin()),
                    |label| self.browser.history.begin_in(&label, cwd.as_deref()),
                )?;
                let txn = self.txn.insert(self.own(txn));
                if keep_nothing == Some(true) {
                    txn.keep_nothing();
                }
                let xid = txn.xid().get();
                self.note_begun(Some(xid));
                return self.configure(instant_abort_threshold, lock_timeout_ms).map(|()| json!({ "xid": xid }));
            }
            Request::Configure { instant_abort_threshold, lock_timeout_ms } => {
                self.configure(instant_abort_threshold, lock_timeout_ms)?;
            }
            Request::Cancel { xid } => {
                self.connection.as_ref().and_then(|(_, all)| all.cancels.lock().get(&xid).map(Cancel::now));
            }
            Request::Apply { ops } => {
                match &mut self.txn {
                    Some(txn) => txn.apply(&ops),
                    None => self.begin().commit_with(&ops),
                }?;
                return Ok(json!({ "applied": ops.len() }));
            }
            Request::Savepoint { name } => self.txn()?.savepoint(&name)?,
            Request::Release { name } => self.txn()?.release(&name)?,
            Request::Prepare { gid } => {
                self.txn()?.prepare(&gid)?;
                self.txn = None;
            }
            Request::CommitPrepared { gid } => self.store.commit_prepared(&gid)?,
            Request::RollbackPrepared { gid, wait, keep_mtimes } => {
                let rollback = match keep_mtimes {
                    Some(keeps) => self.store.rollback_prepared_with_mtimes(&gid, wait == Some(true), keeps),
                    None => self.store.rollback_prepared(&gid, wait == Some(true)),
                };
                return Ok(json!(RolledBack::from(rollback?)));
            }
            Request::Undo(_) | Request::Redo(_) if self.txn.is_some() => {
                return Err(Error::new(ErrorKind::Invalid, "it is a transaction of its own, and one is already open"));
            }
            Request::Undo(what) => {
                return Ok(json!(Reverted::from(self.browser.history.undo_in(self.begin(), &what.into_request()?)?)));
            }
            Request::Redo(what) => {
                return Ok(json!(Reverted::from(self.browser.history.redo_in(self.begin(), &what.into_request()?)?)));
            }
            Request::Epilogue(epilogue) => undo_history::Epilogue::from(epilogue).attach(self.txn()?)?,
            Request::Pin { ids } => self.browser.history.pin(&ids)?,
            Request::Unpin { ids } => self.browser.history.unpin(&ids)?,
            Request::Forget { ids, all } => return self.browser.forget(ids, all),
            Request::Retention(limits) => return self.browser.retention(limits),
            Request::Mount { dir, gid, allow_other } => {
                self.mounts.add(&MountRequest { dir: dir.into(), gid, allow_other })?;
            }
            Request::Unmount {} => self.mounts.clear(),
            Request::Checkpoint {} => self.store.checkpoint()?,
            Request::Drain {} => {
                self.connection.as_ref().map_or(Ok(()), |(own, all)| all.await_departed(own))?;
                self.store.drain()?;
            }
            Request::Abandon { xid } => self.store.abandon(Xid::new(xid))?,
            Request::Upload { data } => {
                let start = || Ok(tempfile::tempfile_in(self.store.dir())?);
                let mut file = self.upload.take().unwrap_or_else(start)?;
                file.write_all(&data.0)?;
                self.upload = Some(Ok(file));
            }
            Request::ApplyUpload { op } => {
                let mut file =
                    self.upload.take().ok_or_else(|| Error::new(ErrorKind::Invalid, "nothing has been uploaded"))??;
                let mut op = op.into_op()?;
                if crate::plan::data_of(&mut op).is_some_and(|data| !data.is_empty()) {
                    return Err(Error::new(
                        ErrorKind::Invalid,
                        "`data` must be empty, since the upload takes its place",
                    ));
                }
                file.rewind()?;
                self.change(|txn| txn.apply_from(op, file))?;
            }
            Request::Attempt { what } => self.txn()?.request(&what.into_request()?).map_err(unwrapped)?,
            Request::SaveAhead { file, range } => {
                return Ok(json!(Saved { offset: self.txn()?.save_ahead(&file.into(), range).map_err(unwrapped)? }));
            }
            Request::Restrict { is_restricted } => self.txn()?.restrict(is_restricted),
            Request::LimitUndo { bytes } => self.txn()?.limit_undo_bytes(bytes),
            Request::KeepAlive {} => self.txn()?.heartbeat().map_err(unwrapped)?,
            Request::Attend { xid, rights } => {
                if let Some(reason) = rights.beyond(&Rights::own()?) {
                    return Err(Error::new(
                        ErrorKind::Invalid,
                        format!("the daemon could not undo its changes: {reason}"),
                    ));
                }
                self.attended = Some(Xid::new(xid));
            }
            request => return self.read(request),
        }
        Ok(json!({}))
    }

    fn read(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Stat { entry: Some(_), gid: Some(_), .. }
            | Request::Read { entry: Some(_), gid: Some(_), .. }
            | Request::List { entry: Some(_), gid: Some(_), .. }
            | Request::Diff { entry: Some(_), gid: Some(_), .. } => {
                return Err(Error::new(ErrorKind::Invalid, "expected `gid` or `entry`, not both"));
            }
            Request::Stat { entry: None, side: Some(_), .. }
            | Request::Read { entry: None, side: Some(_), .. }
            | Request::List { entry: None, side: Some(_), .. } => {
                return Err(Error::new(ErrorKind::Invalid, "`side` needs `entry`"));
            }
            Request::Read { entry: Some(_), file: Some(_), .. } => {
                return Err(Error::new(ErrorKind::Invalid, "expected `file` or `entry`, not both"));
            }
            Request::History { paths, limit } => json!(self.browser.entries(paths, limit)?),
            Request::Diff { entry: None, since: Some(_), .. } => {
                return Err(Error::new(ErrorKind::Invalid, "`since` needs `entry`, the last one to compare"));
            }
            Request::Diff { entry: Some(id), since, after, limit, detail, paths, .. } => {
                self.browser.diff(since, id, &Query { detail, paths, after, limit: page(limit) })?
            }
            Request::Stat { entry: Some(id), side, .. }
            | Request::Read { entry: Some(id), side, .. }
            | Request::List { entry: Some(id), side, .. } => {
                look(self.browser.state(id, side.unwrap_or_default())?, &request)?
            }
            Request::Stat { ref gid, .. } | Request::Read { ref gid, .. } | Request::List { ref gid, .. } => {
                look(&self.reader(gid), &request)?
            }
            Request::Diff { gid, after, limit, detail, paths, .. } if gid.is_some() || self.txn.is_some() => {
                let query = Query { detail, paths, after, limit: page(limit) };
                query.answer(|scope, after, limit| self.reader(&gid).differences(scope, after, limit))?
            }
            Request::ReadAll { paths, .. } if paths.len() > DEFAULT_PAGE => {
                return Err(Error::new(
                    ErrorKind::Limit,
                    format!("the number of paths is over the limit of {DEFAULT_PAGE}"),
                ));
            }
            Request::ReadAll { paths, gid } => {
                let files = self.reader(&gid).read_all_within(paths.into_iter().map(PathBuf::from), MAX_READ)?;
                json!(Files { files: files.into_iter().map(|file| file.map(Bytes)).collect() })
            }
            Request::Status {} => json!(Status::of(&self.store)?),
            Request::Prepared {} => {
                let held = self.store.status().transactions.into_iter().filter(|txn| txn.phase == Phase::Prepared);
                json!(Prepared { gids: held.map(|txn| txn.gid.unwrap_or_default()).collect() })
            }
            Request::Root {} => {
                let (path, meta) = (self.store.root().into(), self.store.root().metadata()?);
                let (version, protocol) = (Some(version::RELEASE.into()), Some(version::PROTOCOL));
                json!(Root { path, dev: meta.dev().to_string(), ino: meta.ino().to_string(), version, protocol })
            }
            _ => return Err(no_transaction()),
        })
    }
}
