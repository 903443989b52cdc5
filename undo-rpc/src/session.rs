//! What each method does, and the state of one connection.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use undo_fs::{Op, Reader, Store, Transaction, Xid};

use crate::reply::{Changes, Data, Names, RolledBack, Root, Stat, Status};
use crate::request::{Class, Request};
use crate::{Bytes, Error, ErrorKind, Result};

const MAX_READ: u64 = 16 << 20;
const DEFAULT_PAGE: usize = 10_000;
const MAX_PAGE: usize = 100_000;

/// Dropping it rolls its transaction back.
#[derive(Debug)]
pub(crate) struct Session {
    txn: Option<Transaction>,
    /// Why `begin` failed. What follows it in a pipeline must not run as transactions of their own.
    failed_begin: Option<String>,
    /// An error here is why a part is missing. The rest must not pass for the whole.
    upload: Option<Result<File>>,
    store: Store,
}

fn no_transaction() -> Error {
    Error::new(ErrorKind::NoTransaction, "no transaction is open")
}

fn page(limit: Option<usize>) -> usize {
    limit.unwrap_or(DEFAULT_PAGE).min(MAX_PAGE)
}

impl Session {
    pub(crate) fn new(store: Store) -> Session {
        Session { txn: None, failed_begin: None, upload: None, store }
    }

    pub(crate) fn handle(&mut self, class: Class, request: Result<Request>) -> Result<Value> {
        request.and_then(|request| self.dispatch(request)).inspect_err(|error| self.note_failure(class, error))
    }

    pub(crate) fn apply_from(&mut self, op: Op, source: &mut dyn Read) -> Result<()> {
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
        let mut txn = self.store.begin();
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
            request => return health.and_then(|()| self.dispatch_while_healthy(request)),
        }
        Ok(json!({}))
    }

    fn dispatch_while_healthy(&mut self, request: Request) -> Result<Value> {
        match request {
            Request::Begin { .. } if self.txn.is_some() => {
                return Err(Error::new(ErrorKind::Invalid, "a transaction is already open"));
            }
            Request::Begin { instant_abort_threshold, lock_timeout_ms } => {
                let txn = self.txn.insert(self.store.begin());
                instant_abort_threshold.inspect(|&bytes| txn.set_instant_abort_threshold(bytes));
                lock_timeout_ms.inspect(|&millis| txn.set_lock_timeout(Duration::from_millis(millis)));
                return Ok(json!({ "xid": txn.xid().get() }));
            }
            Request::Apply { ops } => {
                return self.change(|txn| txn.apply(&ops)).map(|()| json!({ "applied": ops.len() }));
            }
            Request::Savepoint { name } => self.txn()?.savepoint(&name)?,
            Request::Release { name } => self.txn()?.release(&name)?,
            Request::Prepare { gid } => {
                self.txn()?.prepare(&gid)?;
                self.txn = None;
            }
            Request::CommitPrepared { gid } => self.store.commit_prepared(&gid)?,
            Request::RollbackPrepared { gid, wait } => {
                return Ok(json!(RolledBack::from(self.store.rollback_prepared(&gid, wait == Some(true))?)));
            }
            Request::Checkpoint {} => self.store.checkpoint()?,
            Request::Drain {} => self.store.drain()?,
            Request::Abandon { xid } => self.store.abandon(Xid::new(xid))?,
            Request::Upload { data } => {
                let start = || Ok(tempfile::tempfile_in(self.store.root().join(undo_fs::STORE_DIR))?);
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
            Request::Attempt { what } => self.txn()?.attempt(&what.into_op()?)?,
            Request::KeepAlive {} => self.txn()?.keep_alive()?,
            request => return self.read(request),
        }
        Ok(json!({}))
    }

    fn read(&self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Stat { path, gid } => json!(Stat::from(self.reader(&gid).stat(PathBuf::from(path))?)),
            Request::Read { path, offset, length, gid } => {
                let length = length.unwrap_or(MAX_READ).min(MAX_READ) as usize;
                let (data, eof) = self.reader(&gid).read_at(PathBuf::from(path), offset.unwrap_or(0), length)?;
                json!(Data { data: Bytes(data), eof })
            }
            Request::List { path, after, limit, gid } => {
                let after = after.map(|name| PathBuf::from(name).into_os_string());
                let page = self.reader(&gid).list_page(PathBuf::from(path), after.as_deref(), page(limit))?;
                json!(Names {
                    names: page.items.into_iter().map(|name| Bytes(name.into_encoded_bytes())).collect(),
                    more: page.more
                })
            }
            Request::Diff { gid, after, limit } if gid.is_some() || self.txn.is_some() => {
                let page = self.reader(&gid).diff(after.map(PathBuf::from).as_deref(), page(limit))?;
                json!(Changes { changes: page.items.into_iter().map(Into::into).collect(), more: page.more })
            }
            Request::Status {} => json!(Status::of(&self.store)?),
            Request::Root {} => {
                let (path, meta) = (self.store.root().into(), self.store.root().metadata()?);
                json!(Root { path, dev: meta.dev().to_string(), ino: meta.ino().to_string() })
            }
            _ => return Err(no_transaction()),
        })
    }
}
