//! The archive's own files: a header, and one or more values, each with its length and checksum.

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::unless;
use crate::files::Files;
use crate::namespace::object::Obj;
use crate::write::dirty::Dirty;
use crate::{FileType, RenameFlag, Result};

const MAGIC: &[u8; 8] = b"UNDO-HIS";
const VERSION: u32 = 3;
const OLDEST_VERSION: u32 = 2;
const HEADER: u64 = 12;
/// A length (u64) and a CRC-32.
const FRAME: u64 = 12;
const UNFINISHED: &[u8] = b"unfinished";

/// A new file in `dir`, which the caller is about to fill.
pub(super) fn nameless_file(files: &Files, dir: &Obj, dirty: &mut Dirty) -> Result<Obj> {
    let node = dir.node.make_file(0o600)?;
    let file = dir.entry(b"", node.clone(), node.stat()?);
    files.touch_written(dirty, &file);
    Ok(file)
}

/// Gives such a file its name, in place of any other.
pub(super) fn name(files: &Files, dir: &Obj, name: &[u8], file: &Obj, dirty: &mut Dirty) -> Result<()> {
    files.touch(dirty, [dir]);
    unless(Errno::NOENT, dir.node.unlink(name))?;
    Ok(dir.node.link(name, &*file.node)?)
}

/// A file's bytes, while they are put together.
pub(super) struct Writer {
    unwritten: Vec<u8>,
    /// The nameless file that has the bytes before those, and how many it has.
    written: Option<(Obj, u64)>,
}

impl Writer {
    pub(super) fn new() -> Writer {
        Writer { unwritten: [MAGIC, &VERSION.to_le_bytes()[..]].concat(), written: None }
    }

    /// For values that go further on in a file.
    pub(super) fn headless() -> Writer {
        Writer { unwritten: Vec::new(), written: None }
    }

    pub(super) fn value(mut self, value: &(impl Serialize + ?Sized)) -> Result<Writer> {
        self.push(value).map(|()| self)
    }

    pub(super) fn push(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        let body = postcard::to_stdvec(value).map_err(std::io::Error::other)?;
        self.unwritten.extend((body.len() as u64).to_le_bytes());
        self.unwritten.extend(crc32fast::hash(&body).to_le_bytes());
        self.unwritten.extend(body);
        Ok(())
    }

    pub(super) fn len(&self) -> u64 {
        self.written.as_ref().map_or(0, |(_, len)| *len) + self.in_memory()
    }

    pub(super) fn in_memory(&self) -> u64 {
        self.unwritten.len() as u64
    }

    pub(super) fn write_at(self, file: &Obj, offset: u64) -> Result<()> {
        Ok(file.node.write_at(&self.unwritten, offset)?)
    }

    /// Writes what there is so far to a nameless file in `dir`. After an error it can be called again.
    pub(super) fn spill(&mut self, files: &Files, dir: &Obj, dirty: &mut Dirty) -> Result<&Obj> {
        let written = self.written.take().map_or_else(|| nameless_file(files, dir, dirty).map(|file| (file, 0)), Ok)?;
        let (file, len) = self.written.insert(written);
        files.touch_written(dirty, file);
        file.node.write_at(&self.unwritten, *len)?;
        *len += std::mem::take(&mut self.unwritten).len() as u64;
        Ok(file)
    }

    /// Writes the file in place of any other of that name. A crash before `dirty` is synced may leave it torn.
    pub(super) fn write(&mut self, files: &Files, dir: &Obj, name: &[u8], dirty: &mut Dirty) -> Result<()> {
        self::name(files, dir, name, self.spill(files, dir, dirty)?, dirty)
    }

    /// Replaces the file in one step, durably. One caller at a time may do so in a directory.
    pub(super) fn replace(mut self, files: &Files, dir: &Obj, name: &[u8]) -> Result<()> {
        let mut dirty = Dirty::default();
        self.write(files, dir, UNFINISHED, &mut dirty)?;
        undo_txn::ResourceManager::sync(files, dirty)?;
        dir.node.rename(UNFINISHED, &*dir.node, name, RenameFlag::Replace)?;
        files.sync_now([dir])
    }
}

/// Reads a file's values in order.
pub(super) struct Reader {
    pub(super) file: Obj,
    pub(super) version: u32,
    offset: u64,
}

impl Reader {
    /// `None` if there is no such file, or it has no header of a version that can be read.
    pub(super) fn open(dir: &Obj, name: &[u8]) -> Result<Option<Reader>> {
        let Some(file) = dir.lookup(name)?.filter(|file| file.stat.kind == FileType::File) else { return Ok(None) };
        let mut reader = Reader { file: Obj { node: file.node.open(false)?, ..file }, version: 0, offset: 0 };
        let version = |header: Vec<u8>| Some(u32::from_le_bytes(header.strip_prefix(MAGIC)?.try_into().ok()?));
        let version = reader.take(HEADER)?.and_then(version).filter(|it| (OLDEST_VERSION..=VERSION).contains(it));
        Ok(version.map(|version| Reader { version, ..reader }))
    }

    pub(super) fn seek(&mut self, offset: u64) {
        self.offset = offset;
    }

    fn take(&mut self, len: u64) -> Result<Option<Vec<u8>>> {
        if len > self.file.stat.size.saturating_sub(self.offset) {
            return Ok(None);
        }
        let mut bytes = vec![0; len as usize];
        self.file.node.read_at(&mut bytes, self.offset)?;
        self.offset += len;
        Ok(Some(bytes))
    }

    /// `None` if it is torn or damaged.
    pub(super) fn value<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some(frame) = self.take(FRAME)? else { return Ok(None) };
        let Some((len, checksum)) = frame.split_first_chunk() else { return Ok(None) };
        let body = self.take(u64::from_le_bytes(*len))?.filter(|body| crc32fast::hash(body).to_le_bytes() == checksum);
        Ok(body.and_then(|body| postcard::from_bytes(&body).ok()))
    }
}

/// The first value of a file, unless that is missing, torn or damaged.
pub(super) fn read<T: DeserializeOwned>(dir: &Obj, name: &[u8]) -> Result<Option<T>> {
    Reader::open(dir, name)?.map_or(Ok(None), |mut reader| reader.value())
}

/// Like [`read`], for a file that is only ever [replaced](Writer::replace) whole. Damage is then an error.
pub(super) fn read_intact<T: DeserializeOwned>(dir: &Obj, name: &[u8]) -> Result<Option<T>> {
    if dir.lookup(name)?.is_none() {
        return Ok(None);
    }
    let damaged = || crate::sorted::damaged().at(dir.trail.path().join(crate::namespace::object::path_of(name)));
    read(dir, name)?.map(Some).ok_or_else(damaged)
}
