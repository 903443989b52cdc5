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
const VERSION: u32 = 2;
const HEADER: usize = 12;
/// A length (u64) and a CRC-32.
const FRAME: usize = 12;
const UNFINISHED: &[u8] = b"unfinished";

pub(super) fn encode(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    Ok(postcard::to_stdvec(value).map_err(std::io::Error::other)?)
}

/// A file's bytes, while they are put together.
pub(super) struct Writer(Vec<u8>);

impl Writer {
    pub(super) fn new() -> Writer {
        Writer([MAGIC, &VERSION.to_le_bytes()[..]].concat())
    }

    pub(super) fn value(mut self, value: &(impl Serialize + ?Sized)) -> Result<Writer> {
        self.push(value).map(|()| self)
    }

    pub(super) fn push(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.push_encoded(&[&encode(value)?]);
        Ok(())
    }

    /// Adds one value, whose encoding is given in parts.
    pub(super) fn push_encoded(&mut self, parts: &[&[u8]]) {
        let mut checksum = crc32fast::Hasher::new();
        parts.iter().for_each(|part| checksum.update(part));
        self.0.extend(parts.iter().map(|part| part.len() as u64).sum::<u64>().to_le_bytes());
        self.0.extend(checksum.finalize().to_le_bytes());
        parts.iter().for_each(|part| self.0.extend_from_slice(part));
    }

    /// Fills a file that has no name yet.
    fn fill(&self, files: &Files, dir: &Obj, name: &[u8], dirty: &mut Dirty) -> Result<Obj> {
        let node = dir.node.make_file(0o600)?;
        let file = dir.entry(name, node.clone(), node.stat()?);
        files.touch_written(dirty, &file);
        node.write_at(&self.0, 0)?;
        Ok(file)
    }

    /// Writes the file in place of any other of that name. A crash before `dirty` is synced may leave it torn.
    pub(super) fn write(&self, files: &Files, dir: &Obj, name: &[u8], dirty: &mut Dirty) -> Result<()> {
        let file = self.fill(files, dir, name, dirty)?;
        files.touch(dirty, [dir]);
        unless(Errno::NOENT, dir.node.unlink(name))?;
        Ok(dir.node.link(name, &*file.node)?)
    }

    /// Replaces the file in one step, durably. One caller at a time may do so in a directory.
    pub(super) fn replace(self, files: &Files, dir: &Obj, name: &[u8]) -> Result<()> {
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
    offset: u64,
}

impl Reader {
    /// `None` if there is no such file.
    pub(super) fn open(dir: &Obj, name: &[u8]) -> Result<Option<Reader>> {
        let Some(file) = dir.lookup(name)?.filter(|file| file.stat.kind == FileType::File) else { return Ok(None) };
        Ok(Some(Reader { file: Obj { node: file.node.open(false)?, ..file }, offset: 0 }))
    }

    fn take(&mut self, len: u64) -> Result<Option<Vec<u8>>> {
        if len > self.file.stat.size - self.offset {
            return Ok(None);
        }
        let mut bytes = vec![0; len as usize];
        self.file.node.read_at(&mut bytes, self.offset)?;
        self.offset += len;
        Ok(Some(bytes))
    }

    /// `None` if it is torn or damaged.
    pub(super) fn value<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        Ok(self.encoded()?.and_then(|body| postcard::from_bytes(&body).ok()))
    }

    /// The next value, checked and not decoded.
    pub(super) fn encoded(&mut self) -> Result<Option<Vec<u8>>> {
        if self.offset == 0 && self.take(HEADER as u64)? != Some(Writer::new().0) {
            return Ok(None);
        }
        let Some(frame) = self.take(FRAME as u64)? else { return Ok(None) };
        let Some((len, checksum)) = frame.split_first_chunk() else { return Ok(None) };
        Ok(self.take(u64::from_le_bytes(*len))?.filter(|body| crc32fast::hash(body).to_le_bytes() == checksum))
    }
}

/// The first value of a file, unless that is missing, torn or damaged.
pub(super) fn read<T: DeserializeOwned>(dir: &Obj, name: &[u8]) -> Result<Option<T>> {
    Reader::open(dir, name)?.map_or(Ok(None), |mut reader| reader.value())
}
