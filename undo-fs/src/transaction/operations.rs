//! A method for each operation.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::Transaction;
use crate::{Op, RenameFlag, Result, Timestamp};

impl Transaction {
    /// See [`Op::Create`].
    pub fn create(&mut self, path: impl Into<PathBuf>, data: impl Into<Vec<u8>>) -> Result<()> {
        self.apply(&[Op::Create { path: path.into(), data: data.into(), mode: None }])
    }

    /// See [`Op::Put`].
    pub fn put(&mut self, path: impl Into<PathBuf>, data: impl Into<Vec<u8>>) -> Result<()> {
        self.apply(&[Op::Put { path: path.into(), data: data.into(), mode: None }])
    }

    /// Like [`Transaction::put`], with data of any size.
    pub fn put_from(&mut self, path: impl Into<PathBuf>, source: impl Read) -> Result<()> {
        self.apply_from(Op::Put { path: path.into(), data: Vec::new(), mode: None }, source)
    }

    /// Puts a copy of the regular file `from` at `to`, with its permission bits, as `put` would. Returns its length.
    pub fn copy(&mut self, from: impl AsRef<Path>, to: impl Into<PathBuf>) -> Result<u64> {
        let (mode, store) = (self.reader().stat(&from)?.mode & 0o777, self.store.clone());
        let mut source = store.reader_within(self.xid()).open(from.as_ref())?.take(u64::MAX);
        self.apply_from(Op::Put { path: to.into(), data: Vec::new(), mode: Some(mode) }, &mut source)?;
        Ok(u64::MAX - source.limit())
    }

    /// Writes in place at `offset`.
    pub fn write_at(&mut self, path: impl Into<PathBuf>, data: impl Into<Vec<u8>>, offset: u64) -> Result<()> {
        self.apply(&[Op::Write { path: path.into(), data: data.into(), offset: Some(offset) }])
    }

    /// Writes at the end of a file.
    pub fn append(&mut self, path: impl Into<PathBuf>, data: impl Into<Vec<u8>>) -> Result<()> {
        self.apply(&[Op::Write { path: path.into(), data: data.into(), offset: None }])
    }

    /// See [`Op::Truncate`].
    pub fn truncate(&mut self, path: impl Into<PathBuf>, length: u64) -> Result<()> {
        self.apply(&[Op::Truncate { path: path.into(), length }])
    }

    /// See [`Op::Chmod`].
    pub fn chmod(&mut self, path: impl Into<PathBuf>, mode: u32) -> Result<()> {
        self.apply(&[Op::Chmod { path: path.into(), mode }])
    }

    /// See [`Op::Chown`].
    pub fn chown(&mut self, path: impl Into<PathBuf>, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        self.apply(&[Op::Chown { path: path.into(), uid, gid }])
    }

    /// See [`Op::SetMtime`].
    pub fn set_mtime(&mut self, path: impl Into<PathBuf>, mtime: impl Into<Timestamp>) -> Result<()> {
        self.apply(&[Op::SetMtime { path: path.into(), mtime: mtime.into() }])
    }

    /// See [`Op::SetXattr`].
    pub fn set_xattr(
        &mut self,
        path: impl Into<PathBuf>,
        name: impl Into<Vec<u8>>,
        data: impl Into<Vec<u8>>,
    ) -> Result<()> {
        self.apply(&[Op::SetXattr { path: path.into(), name: name.into(), data: data.into() }])
    }

    /// See [`Op::RemoveXattr`].
    pub fn remove_xattr(&mut self, path: impl Into<PathBuf>, name: impl Into<Vec<u8>>) -> Result<()> {
        self.apply(&[Op::RemoveXattr { path: path.into(), name: name.into() }])
    }

    /// See [`Op::Mkdir`].
    pub fn mkdir(&mut self, path: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Mkdir { path: path.into(), mode: None, parents: false }])
    }

    /// Makes a directory and those on the way to it, where they are missing.
    pub fn mkdir_all(&mut self, path: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Mkdir { path: path.into(), mode: None, parents: true }])
    }

    /// Makes `path` a symlink to `target`. The order is that of `std::os::unix::fs::symlink`.
    pub fn symlink(&mut self, target: impl Into<PathBuf>, path: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Symlink { path: path.into(), target: target.into() }])
    }

    /// See [`Op::Link`].
    pub fn link(&mut self, from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Link { from: from.into(), to: to.into() }])
    }

    /// Renames, replacing what `to` holds. [`Op::Rename`] has other ways.
    pub fn rename(&mut self, from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Rename { from: from.into(), to: to.into(), flag: RenameFlag::Replace }])
    }

    /// See [`Op::Unlink`].
    pub fn unlink(&mut self, path: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Unlink { path: path.into() }])
    }

    /// See [`Op::Rmdir`].
    pub fn rmdir(&mut self, path: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Rmdir { path: path.into() }])
    }

    /// See [`Op::RemoveTree`].
    pub fn remove_tree(&mut self, path: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::RemoveTree { path: path.into() }])
    }

    /// See [`Op::Lock`].
    pub fn lock(&mut self, path: impl Into<PathBuf>) -> Result<()> {
        self.apply(&[Op::Lock { path: path.into() }])
    }

    /// See [`Op::Expect`].
    pub fn expect(&mut self, path: impl Into<PathBuf>, data: Option<&[u8]>) -> Result<()> {
        self.apply(&[Op::Expect { path: path.into(), data: data.map(Into::into) }])
    }
}
