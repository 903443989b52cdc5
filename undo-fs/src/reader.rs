//! The reads that a store, a transaction and a prepared transaction share.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use undo_entry::{Difference, Scope};
use undo_tree::namespace::files::Files;
use undo_tree::namespace::tree::Tree;
use undo_tree::namespace::walk::resolve;
use undo_tree::read::Viewpoint;
use undo_tree::read::committed::Committed;

use crate::transaction::Race;
use crate::{Change, Error, Metadata, Page, Part, Result};

/// Reads the tree: the committed state, and the changes of the transaction that it came from, if any.
///
/// Each call sees what is committed when it runs. None waits for a transaction, and none fails one. Any thread
/// may use it.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub(crate) Viewpoint<'a>, Option<&'a Race>);

impl<'a> Reader<'a> {
    pub(crate) fn new(viewpoint: Viewpoint<'a>) -> Self {
        Reader(viewpoint, None)
    }

    /// Tells `race` of a read that fails.
    pub(crate) fn noting(self, race: &'a Race) -> Self {
        Reader(self.0, Some(race))
    }

    pub(crate) fn files(self) -> &'a Files {
        self.0.files()
    }

    pub(crate) fn look<T>(self, read: impl FnMut(&Tree) -> Result<T>) -> Result<T> {
        self.0.look(read).inspect_err(|error| self.1.into_iter().for_each(|race| race.note(error)))
    }

    fn look_at<T>(self, path: &Path, read: impl Fn(Committed, &Path) -> Result<T>) -> Result<T> {
        self.look(|tree| read(Committed { tree }, path).map_err(|error| error.at(path)))
    }

    /// An object's metadata. A symlink is not followed.
    pub fn stat(self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.look_at(path.as_ref(), |tree, path| tree.stat(path))
    }

    /// A whole file.
    pub fn read(self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.read_at(path, 0, usize::MAX).map(|(data, _)| data)
    }

    /// A whole file, which must be UTF-8.
    pub fn read_to_string(self, path: impl AsRef<Path>) -> Result<String> {
        let not_text = |_| Error::Io(io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8")).at(&path);
        String::from_utf8(self.read(&path)?).map_err(not_text)
    }

    /// Several whole files as of one moment, so that each commit shows in all of them or in none. A file that does not
    /// exist gives `None`. Other readers go on meanwhile, and writers wait.
    pub fn read_all(self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Vec<Option<Vec<u8>>>> {
        self.read_all_within(paths, u64::MAX)
    }

    /// Like [`Reader::read_all`]. It fails with [`crate::ErrorKind::Limit`] before it reads more than `limit` bytes.
    pub fn read_all_within(
        self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        limit: u64,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let paths = Vec::from_iter(paths);
        // A commit waits for the reads in progress, so all files are read from one state.
        self.look(|tree| {
            let (tree, mut left) = (Committed { tree }, limit);
            let mut read = |path: &Path| -> Result<Vec<u8>> {
                let target = resolve(&tree, path)?;
                let (data, is_last) =
                    tree.read_file(target.regular_file()?, 0, left.try_into().unwrap_or(usize::MAX))?;
                left -= data.len() as u64;
                if is_last {
                    Ok(data)
                } else {
                    Err(undo_txn::Error::Limit { what: "the size of the files, in bytes,", limit }.into())
                }
            };
            paths.iter().map(|path| unless_absent(read(path.as_ref())).map_err(|error| error.at(path))).collect()
        })
    }

    /// Whether anything is at `path`. A symlink counts, wherever it points.
    pub fn exists(self, path: impl AsRef<Path>) -> Result<bool> {
        self.look_at(path.as_ref(), |tree, path| {
            Ok(unless_absent(resolve(&tree, path))?.is_some_and(|it| it.existing().is_ok()))
        })
    }

    /// Up to `len` bytes from `offset`, and whether they reach the end of the file.
    pub fn read_at(self, path: impl AsRef<Path>, offset: u64, len: usize) -> Result<(Vec<u8>, bool)> {
        self.look_at(path.as_ref(), |tree, path| tree.read_file(resolve(&tree, path)?.regular_file()?, offset, len))
    }

    /// Like [`Reader::read_at`], for one of several parts. Give each part but the first the [`Part::version`] of the one
    /// before it.
    ///
    /// Fails with [`crate::ErrorKind::Conflict`] if the file has been written to, replaced or removed since. Changes
    /// that this reader does not see do not count. Another program's write is noticed by the size and the mtime.
    pub fn read_part_of(self, path: impl AsRef<Path>, offset: u64, len: usize, version: Option<&str>) -> Result<Part> {
        self.look_at(path.as_ref(), |tree, path| {
            let is_gone = |error: &Error| {
                [Errno::NOENT, Errno::NOTDIR, Errno::ISDIR, Errno::LOOP].into_iter().any(|errno| error.is(errno))
            };
            let file = match resolve(&tree, path).and_then(|target| target.regular_file().cloned()) {
                Err(error) if version.is_some() && is_gone(&error) => return Err(Error::ChangedWhileRead),
                file => file?,
            };
            let (data, is_last) = tree.read_file(&file, offset, len)?;
            let is_whole = offset == 0 && is_last && version.is_none();
            let found = (!is_whole).then(|| tree.version(&file)).transpose()?;
            if version.is_some() && version != found.as_deref() {
                return Err(Error::ChangedWhileRead);
            }
            Ok(Part { data, is_last, version: found })
        })
    }

    /// Streams one version of a file: the one that is there at the first read.
    ///
    /// If that is gone before its end is read, a read fails. The [`io::Error`] then holds an [`Error`] of the kind
    /// [`crate::ErrorKind::Conflict`]. A transaction that has locked the file meets none, nor does a file up to 1 MiB.
    pub fn open(self, path: impl Into<PathBuf>) -> Result<impl io::Read + 'a> {
        let path = path.into();
        self.read_at(&path, 0, 0)?;
        Ok(io::BufReader::with_capacity(1 << 20, Stream { reader: self, path, offset: Some(0), version: None }))
    }

    /// A directory's names, in byte order. The root is `"."`.
    pub fn list(self, path: impl AsRef<Path>) -> Result<Vec<std::ffi::OsString>> {
        self.list_page(path, None, usize::MAX).map(|page| page.items)
    }

    /// The first `limit` names that sort after `after`.
    ///
    /// Paging through a large directory reads it once. So, as with `readdir`, a later page may miss what a program
    /// that bypasses the store has changed since the first.
    pub fn list_page(self, path: impl AsRef<Path>, after: Option<&OsStr>, limit: usize) -> Result<Page> {
        let find = |tree: &Tree| resolve(&Committed { tree }, path.as_ref())?.existing().cloned();
        crate::listing::list(self.0, find, after.unwrap_or_default().as_bytes(), limit).map_err(|error| error.at(path))
    }

    /// The first `limit` of the transaction's changes whose paths sort after `after`. The first page reads all
    /// its records, and the pages that follow cost only what they hold.
    pub fn diff(self, after: Option<&Path>, limit: usize) -> Result<Page<Change>> {
        let Page { items, more } = self.differences(&Scope::default(), after, limit)?;
        Ok(Page { items: items.into_iter().map(|difference| difference.change).collect(), more })
    }

    /// Like [`Reader::diff`], with the versions that each change compares.
    pub fn differences(self, scope: &Scope, after: Option<&Path>, limit: usize) -> Result<Page<Difference>> {
        crate::archive::undecided::page(self, scope, after, limit)
    }
}

fn unless_absent<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if undo_state::ReadError::is_absent(&error) => Ok(None),
        result => result.map(Some),
    }
}

impl undo_state::State for Reader<'_> {
    type Error = Error;

    fn metadata(&self, object: &Path) -> Result<Metadata> {
        self.stat(object)
    }

    fn names(&self, dir: &Path, after: Option<&OsStr>, limit: usize) -> Result<Page> {
        self.list_page(dir, after, limit)
    }

    fn part(&self, file: &Path, offset: u64, len: usize, version: Option<&str>) -> Result<Part> {
        self.read_part_of(file, offset, len, version)
    }
}

struct Stream<'a> {
    reader: Reader<'a>,
    path: PathBuf,
    /// `None` once the last part is read, so that a later change to the file is no conflict.
    offset: Option<u64>,
    version: Option<String>,
}

impl io::Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(offset) = self.offset else { return Ok(0) };
        let Part { data, is_last, version } =
            self.reader.read_part_of(&self.path, offset, buffer.len(), self.version.as_deref())?;
        buffer[..data.len()].copy_from_slice(&data);
        (self.offset, self.version) = ((!is_last).then_some(offset + data.len() as u64), version);
        Ok(data.len())
    }
}
