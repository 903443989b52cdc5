//! The SQL functions that change files.

use pgrx::{Internal, PgSqlErrorCode as Code, pg_extern};
use undo_rpc::{Op, RenameFlag};

use crate::backend::{self, Recode, recode};
use crate::error::{Error, Result};
use crate::session;
use crate::values::{self, Given, needed, number, text};

const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;

/// A program with such a bit would run as the server's user, who can read and write all of the cluster.
fn lends_the_servers_rights(op: &Op) -> bool {
    match *op {
        Op::Put { mode: Some(mode), .. } | Op::Create { mode: Some(mode), .. } | Op::Chmod { mode, .. } => {
            mode & (SETUID | SETGID) != 0
        }
        _ => false,
    }
}

fn change_all(ops: impl FnOnce() -> Result<Vec<Op>>) {
    backend::must_be_writable();
    let ops = ops().unwrap_or_else(|error| error.raise());
    if ops.iter().any(lends_the_servers_rights) && !backend::is_superuser() {
        Error::new(Code::ERRCODE_INSUFFICIENT_PRIVILEGE, "only a superuser may set the setuid or setgid bit").raise();
    }
    session::call(|session| session.change(ops));
}

fn change(op: impl FnOnce() -> Result<Op>) {
    change_all(|| op().map(|op| vec![op]));
}

fn utf8(data: Given) -> Option<Vec<u8>> {
    data.map(|text| recode(text, Recode::ToUtf8))
}

fn rename_flag(flag: Given) -> Result<RenameFlag> {
    match flag {
        None => Ok(RenameFlag::Replace),
        Some(b"noreplace") => Ok(RenameFlag::NoReplace),
        Some(b"exchange") => Ok(RenameFlag::Exchange),
        Some(other) => Err(Error::invalid(format!(
            "expected the flag noreplace or exchange, not {:?}",
            String::from_utf8_lossy(other)
        ))),
    }
}

#[pg_extern]
fn undo_put(path: Option<&[u8]>, data: Option<&[u8]>, mode: Option<&[u8]>) {
    change(|| {
        Ok(Op::Put { path: values::path("path", path)?, data: needed("data", data)?.into(), mode: values::mode(mode)? })
    });
}

#[pg_extern]
fn undo_put_text(path: Option<&[u8]>, data: Option<&[u8]>, mode: Option<&[u8]>) {
    undo_put(path, utf8(data).as_deref(), mode);
}

#[pg_extern]
fn undo_create(path: Option<&[u8]>, data: Option<&[u8]>, mode: Option<&[u8]>) {
    change(|| {
        Ok(Op::Create {
            path: values::path("path", path)?,
            data: needed("data", data)?.into(),
            mode: values::mode(mode)?,
        })
    });
}

#[pg_extern]
fn undo_create_text(path: Option<&[u8]>, data: Option<&[u8]>, mode: Option<&[u8]>) {
    undo_create(path, utf8(data).as_deref(), mode);
}

#[pg_extern]
fn undo_write(path: Option<&[u8]>, data: Option<&[u8]>, offset: Option<i64>) {
    change(|| {
        Ok(Op::Write {
            path: values::path("path", path)?,
            data: needed("data", data)?.into(),
            offset: number("offset", offset)?,
        })
    });
}

#[pg_extern]
fn undo_write_text(path: Option<&[u8]>, data: Option<&[u8]>, offset: Option<i64>) {
    undo_write(path, utf8(data).as_deref(), offset);
}

#[pg_extern]
fn undo_truncate(path: Option<&[u8]>, length: Option<i64>) {
    change(|| {
        Ok(Op::Truncate { path: values::path("path", path)?, length: needed("length", number("length", length)?)? })
    });
}

#[pg_extern]
fn undo_chmod(path: Option<&[u8]>, mode: Option<&[u8]>) {
    change(|| Ok(Op::Chmod { path: values::path("path", path)?, mode: needed("mode", values::mode(mode)?)? }));
}

#[pg_extern]
fn undo_chown(path: Option<&[u8]>, uid: Option<i64>, gid: Option<i64>) {
    change(|| Ok(Op::Chown { path: values::path("path", path)?, uid: number("uid", uid)?, gid: number("gid", gid)? }));
}

#[pg_extern]
fn undo_set_mtime(path: Option<&[u8]>, mtime: Option<i64>) {
    change(|| Ok(Op::SetMtime { path: values::path("path", path)?, mtime: values::time(needed("mtime", mtime)?)? }));
}

#[pg_extern]
fn undo_setxattr(path: Option<&[u8]>, name: Option<&[u8]>, data: Option<&[u8]>) {
    change(|| {
        Ok(Op::SetXattr {
            path: values::path("path", path)?,
            name: text("name", name)?,
            data: needed("data", data)?.into(),
        })
    });
}

#[pg_extern]
fn undo_setxattr_text(path: Option<&[u8]>, name: Option<&[u8]>, data: Option<&[u8]>) {
    undo_setxattr(path, name, utf8(data).as_deref());
}

#[pg_extern]
fn undo_removexattr(path: Option<&[u8]>, name: Option<&[u8]>) {
    change(|| Ok(Op::RemoveXattr { path: values::path("path", path)?, name: text("name", name)? }));
}

#[pg_extern]
fn undo_mkdir(path: Option<&[u8]>, mode: Option<&[u8]>, parents: Option<bool>) {
    change(|| {
        Ok(Op::Mkdir { path: values::path("path", path)?, mode: values::mode(mode)?, parents: parents == Some(true) })
    });
}

#[pg_extern]
fn undo_symlink(path: Option<&[u8]>, target: Option<&[u8]>) {
    change(|| Ok(Op::Symlink { path: values::path("path", path)?, target: values::path("target", target)? }));
}

#[pg_extern]
fn undo_link(from: Option<&[u8]>, to: Option<&[u8]>) {
    change(|| Ok(Op::Link { from: values::path("from", from)?, to: values::path("to", to)? }));
}

#[pg_extern]
fn undo_rename(from: Option<&[u8]>, to: Option<&[u8]>, flag: Option<&[u8]>) {
    change(|| {
        Ok(Op::Rename { from: values::path("from", from)?, to: values::path("to", to)?, flag: rename_flag(flag)? })
    });
}

#[pg_extern]
fn undo_unlink(path: Option<&[u8]>) {
    change(|| Ok(Op::Unlink { path: values::path("path", path)? }));
}

#[pg_extern]
fn undo_rmdir(path: Option<&[u8]>) {
    change(|| Ok(Op::Rmdir { path: values::path("path", path)? }));
}

#[pg_extern]
fn undo_remove_tree(path: Option<&[u8]>) {
    change(|| Ok(Op::RemoveTree { path: values::path("path", path)? }));
}

#[pg_extern]
fn undo_lock(path: Option<&[u8]>) {
    change(|| Ok(Op::Lock { path: values::path("path", path)? }));
}

#[pg_extern]
fn undo_apply(ops: Internal) {
    change_all(|| Ok(undo_rpc::parse_ops(&text("ops", backend::jsonb_text(ops).as_deref())?)?));
}

#[pg_extern]
fn undo_drain() {
    session::call(|session| session.aside(|spare, _| Ok(spare.drain()?)));
}
