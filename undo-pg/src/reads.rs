//! The SQL functions that read. They see the committed files, with the transaction's own changes.

use std::path::{Path, PathBuf};

use nix::errno::Errno;
use pgrx::iter::{SetOfIterator, TableIterator};
use pgrx::{PgSqlErrorCode as Code, name, pg_extern};
use serde_json::json;
use undo_rpc::reply::Stat;
use undo_rpc::{Client, ErrorKind};

use crate::error::{Error, Result};
use crate::settle::{self, Fate};
use crate::values::{self, number, sql_text};
use crate::{backend, session};

/// The most that a `bytea` holds.
const MAX_VALUE: u64 = (1 << 30) - 5;
/// How often a read starts again because its file was replaced between two of its parts.
const RESTARTS: usize = 3;

fn at_path<T>(path: &[u8], read: impl Fn(&mut Client, &Path) -> Result<T>) -> T {
    let path: PathBuf = values::path("path", Some(path)).unwrap_or_else(|error| error.raise());
    session::call(|session| session.read(|client| read(client, &path)))
}

/// `None` if the file has changed meanwhile.
fn read_version(client: &mut Client, path: &Path, offset: u64, length: Option<u64>) -> Result<Option<Vec<u8>>> {
    let mut part = client.read_up_to(path, offset, length, None, None)?;
    let mut bytes = std::mem::take(&mut part.data.0);
    let may_be_too_long = !part.eof && length.is_none_or(|length| length > MAX_VALUE);
    if may_be_too_long && !client.read_up_to(path, offset + MAX_VALUE, Some(1), None, None)?.data.0.is_empty() {
        let reason = format!("{path:?}: a value holds less than 1 GiB");
        return Err(Error::new(Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED, reason).hint("Give an offset and a length."));
    }
    let length = length.unwrap_or(MAX_VALUE).min(MAX_VALUE);
    while !part.eof && (bytes.len() as u64) < length {
        if backend::is_interrupted() {
            return Err(Error::new(Code::ERRCODE_QUERY_CANCELED, "the read was cancelled"));
        }
        let done = bytes.len() as u64;
        part = match client.read_up_to(path, offset + done, Some(length - done), None, part.file.as_deref()) {
            Err(error) if error.kind == ErrorKind::Conflict => return Ok(None),
            part => part?,
        };
        bytes.append(&mut part.data.0);
    }
    Ok(Some(bytes))
}

#[pg_extern]
fn undo_read(path: Option<&[u8]>, offset: Option<i64>, length: Option<i64>) -> Option<Vec<u8>> {
    Some(at_path(path?, |client, path| {
        let (offset, length) = (number("offset", offset)?.unwrap_or(0), number("length", length)?);
        let bytes = (0..=RESTARTS).find_map(|_| read_version(client, path, offset, length).transpose());
        let reason = || format!("{path:?}: it keeps changing while it is read");
        bytes.unwrap_or_else(|| Err(Error::new(Code::ERRCODE_T_R_SERIALIZATION_FAILURE, reason())))
    }))
}

fn stat(path: &[u8]) -> Stat {
    at_path(path, |client, path| Ok(client.stat(path, None)?))
}

#[pg_extern]
fn undo_getxattr(path: &[u8], name: &[u8]) -> Option<Vec<u8>> {
    let name = backend::recode(name, backend::Recode::ToUtf8);
    stat(path).xattrs.into_iter().find(|xattr| xattr.name.0 == name).map(|xattr| xattr.data.0)
}

#[pg_extern]
fn undo_exists(path: &[u8]) -> bool {
    at_path(path, |client, path| match client.stat(path, None) {
        Err(error) if matches!(error.errno.map(Errno::from_raw), Some(Errno::ENOENT | Errno::ENOTDIR)) => Ok(false),
        found => Ok(found.map(|_| true)?),
    })
}

/// `sql/` gives the columns their types.
#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx needs the row spelt out")]
fn undo_stat(
    path: &[u8],
) -> TableIterator<
    'static,
    (
        name!(kind, Vec<u8>),
        name!(mode, Vec<u8>),
        name!(uid, i64),
        name!(gid, i64),
        name!(size, i64),
        name!(ino, Vec<u8>),
        name!(nlink, i64),
        name!(mtime, Option<i64>),
        name!(target, Option<Vec<u8>>),
        name!(xattrs, Vec<u8>),
    ),
> {
    let stat = stat(path);
    let word = |value: serde_json::Value| sql_text(value.as_str().unwrap_or_default());
    TableIterator::once((
        word(json!(stat.kind)),
        word(json!(stat.mode)),
        stat.uid.into(),
        stat.gid.into(),
        stat.size.cast_signed(),
        stat.ino.into(),
        stat.nlink.cast_signed(),
        values::timestamptz(stat.mtime.sec, stat.mtime.nsec),
        stat.target.map(|target| sql_text(target.0)),
        sql_text(json!(stat.xattrs).to_string()),
    ))
}

#[pg_extern]
fn undo_list(path: &[u8]) -> SetOfIterator<'static, Vec<u8>> {
    let names = at_path(path, |client, path| {
        let mut all = client.list(path, None, None)?;
        while all.more && !backend::is_interrupted() {
            let page = client.list(path, all.names.last().cloned(), None)?;
            all.names.extend(page.names);
            all.more = page.more;
        }
        if all.more {
            Err(Error::new(Code::ERRCODE_QUERY_CANCELED, "the listing was cancelled"))
        } else {
            Ok(all.names)
        }
    });
    SetOfIterator::new(names.into_iter().map(|name| sql_text(name.0)))
}

/// The rows of the view `transactions`.
#[pg_extern]
fn undo_transactions_as_json() -> Vec<u8> {
    let rows = session::call(|session| {
        session.aside(|spare, starts| {
            let (status, mut rows) = (spare.status()?, Vec::new());
            let lists = [status.active, status.prepared, status.reverting, status.cleaning];
            for (state, list) in ["active", "prepared", "reverting", "cleaning"].into_iter().zip(lists) {
                for txn in list {
                    let mut row = json!(txn);
                    row["state"] = state.into();
                    let gid = txn.gid.filter(|_| state == "prepared");
                    if let Some(Fate::InDoubt(reason)) = gid.and_then(|gid| settle::fate(&gid, starts)) {
                        row["error"] = format!("in doubt: {reason}").into();
                    }
                    rows.push(row);
                }
            }
            Ok(rows)
        })
    });
    sql_text(json!(rows).to_string())
}
