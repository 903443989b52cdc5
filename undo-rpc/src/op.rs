//! Operations as JSON.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use undo_fs::{Op, RenameFlag, Timestamp};

use crate::reply::Time;
use crate::{Bytes, Error, ErrorKind, Mode, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Name {
    Create,
    Put,
    Write,
    Truncate,
    Chmod,
    Chown,
    SetMtime,
    Setxattr,
    Removexattr,
    Mkdir,
    Symlink,
    Link,
    Rename,
    Unlink,
    Rmdir,
    RemoveTree,
    #[default]
    Lock,
    Expect,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Flag {
    NoReplace,
    Exchange,
}

macro_rules! fields {
    ($($field:ident: $type:ty,)*) => {
        /// Every field that any operation has, so that nothing is buffered before its type is known.
        #[derive(Debug, Default, Serialize, Deserialize)]
        #[serde(deny_unknown_fields, expecting = "an operation, such as {\"op\": \"unlink\", \"path\": \"old\"}")]
        pub(crate) struct Fields {
            op: Name,
            $(#[serde(skip_serializing_if = "Option::is_none")] $field: Option<$type>,)*
        }

        impl Fields {
            fn first_present(&self) -> Option<&'static str> {
                [$((self.$field.is_some(), stringify!($field))),*].into_iter().find_map(|(is, name)| is.then_some(name))
            }
        }
    };
}

fields! {
    path: Bytes, from: Bytes, to: Bytes, data: Bytes, source: Bytes, mode: Mode, offset: u64, length: u64, uid: u32,
    gid: u32, mtime: Time, name: Bytes, parents: bool, target: Bytes, flag: Flag, absent: bool,
}

fn invalid<T>(message: impl std::fmt::Display) -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, message))
}

impl Fields {
    pub(crate) fn into_op(self) -> Result<Op> {
        match self.into_op_and_source()? {
            (op, None) => Ok(op),
            (_, Some(_)) => invalid("`source` is for plan files; a request needs `data`"),
        }
    }

    /// With a source, the operation's data is empty.
    pub(crate) fn into_op_and_source(mut self) -> Result<(Op, Option<PathBuf>)> {
        let takes_data = matches!(self.op, Name::Create | Name::Put | Name::Write | Name::Setxattr | Name::Expect);
        let source = self.source.take_if(|_| takes_data);
        if source.is_some() && self.data.replace(Bytes::default()).is_some() {
            return invalid("expected `data` or `source`, not both");
        }
        let op_name = |name: Name| serde_json::json!(name).to_string();
        macro_rules! need {
            ($field:ident) => {
                match self.$field.take() {
                    Some(value) => value,
                    None => return invalid(format!("{} needs the field `{}`", op_name(self.op), stringify!($field))),
                }
            };
        }
        let mut mode = || self.mode.take().map(|mode| mode.0);
        let op = match self.op {
            Name::Create => {
                Op::Create { mode: mode(), path: need!(path).into(), data: self.data.take().unwrap_or_default().0 }
            }
            Name::Put => Op::Put { mode: mode(), path: need!(path).into(), data: need!(data).0 },
            Name::Write => Op::Write { path: need!(path).into(), data: need!(data).0, offset: self.offset.take() },
            Name::Truncate => Op::Truncate { path: need!(path).into(), length: need!(length) },
            Name::Chmod => Op::Chmod { path: need!(path).into(), mode: need!(mode).0 },
            Name::Chown => Op::Chown { path: need!(path).into(), uid: self.uid.take(), gid: self.gid.take() },
            Name::SetMtime => {
                let Time { sec, nsec } = need!(mtime);
                Op::SetMtime { path: need!(path).into(), mtime: Timestamp { sec, nsec } }
            }
            Name::Setxattr => Op::SetXattr { path: need!(path).into(), name: need!(name).0, data: need!(data).0 },
            Name::Removexattr => Op::RemoveXattr { path: need!(path).into(), name: need!(name).0 },
            Name::Mkdir => {
                Op::Mkdir { mode: mode(), path: need!(path).into(), parents: self.parents.take().unwrap_or(false) }
            }
            Name::Symlink => Op::Symlink { path: need!(path).into(), target: need!(target).into() },
            Name::Link => Op::Link { from: need!(from).into(), to: need!(to).into() },
            Name::Rename => {
                let flag = match self.flag.take() {
                    None => RenameFlag::Replace,
                    Some(Flag::NoReplace) => RenameFlag::NoReplace,
                    Some(Flag::Exchange) => RenameFlag::Exchange,
                };
                Op::Rename { from: need!(from).into(), to: need!(to).into(), flag }
            }
            Name::Unlink => Op::Unlink { path: need!(path).into() },
            Name::Rmdir => Op::Rmdir { path: need!(path).into() },
            Name::RemoveTree => Op::RemoveTree { path: need!(path).into() },
            Name::Lock => Op::Lock { path: need!(path).into() },
            Name::Expect if self.data.is_some() == (self.absent.take() == Some(true)) => {
                return invalid("\"expect\" needs either `data` or `\"absent\": true`");
            }
            Name::Expect => Op::Expect { path: need!(path).into(), data: self.data.take().map(|data| data.0) },
        };
        match self.first_present() {
            Some(extra) => invalid(format!("{} has no field `{extra}`", op_name(self.op))),
            None => Ok((op, source.map(Into::into))),
        }
    }

    pub(crate) fn of(op: Op) -> Result<Fields> {
        let bytes = |path: PathBuf| Some(Bytes::from(&*path));
        let at = |op, path| Fields { op, path: bytes(path), ..Fields::default() };
        let between = |op, from, to| Fields { op, from: bytes(from), to: bytes(to), ..Fields::default() };
        let some = |data| Some(Bytes(data));
        Ok(match op {
            Op::Create { path, data, mode } => {
                Fields { data: some(data), mode: mode.map(Mode), ..at(Name::Create, path) }
            }
            Op::Put { path, data, mode } => Fields { data: some(data), mode: mode.map(Mode), ..at(Name::Put, path) },
            Op::Write { path, data, offset } => Fields { data: some(data), offset, ..at(Name::Write, path) },
            Op::Truncate { path, length } => Fields { length: Some(length), ..at(Name::Truncate, path) },
            Op::Chmod { path, mode } => Fields { mode: Some(Mode(mode)), ..at(Name::Chmod, path) },
            Op::Chown { path, uid, gid } => Fields { uid, gid, ..at(Name::Chown, path) },
            Op::SetMtime { path, mtime } => Fields { mtime: Some(mtime.into()), ..at(Name::SetMtime, path) },
            Op::SetXattr { path, name, data } => {
                Fields { name: some(name), data: some(data), ..at(Name::Setxattr, path) }
            }
            Op::RemoveXattr { path, name } => Fields { name: some(name), ..at(Name::Removexattr, path) },
            Op::Mkdir { path, mode, parents } => {
                Fields { mode: mode.map(Mode), parents: Some(parents), ..at(Name::Mkdir, path) }
            }
            Op::Symlink { path, target } => Fields { target: bytes(target), ..at(Name::Symlink, path) },
            Op::Link { from, to } => between(Name::Link, from, to),
            Op::Rename { from, to, flag: RenameFlag::Replace } => between(Name::Rename, from, to),
            Op::Rename { from, to, flag: RenameFlag::NoReplace } => {
                Fields { flag: Some(Flag::NoReplace), ..between(Name::Rename, from, to) }
            }
            Op::Rename { from, to, flag: RenameFlag::Exchange } => {
                Fields { flag: Some(Flag::Exchange), ..between(Name::Rename, from, to) }
            }
            Op::Unlink { path } => at(Name::Unlink, path),
            Op::Rmdir { path } => at(Name::Rmdir, path),
            Op::RemoveTree { path } => at(Name::RemoveTree, path),
            Op::Lock { path } => at(Name::Lock, path),
            Op::Expect { path, data } => {
                Fields { absent: data.is_none().then_some(true), data: data.map(Bytes), ..at(Name::Expect, path) }
            }
            _ => return invalid("the protocol has no such operation"),
        })
    }
}
