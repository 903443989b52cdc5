//! The archive's own files: a header, and one or more values, each with its length and checksum.

use std::io::Result;

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use undo_disk::{Obj, RenameFlag, Syncer, Unsynced, unless};
use undo_state::FileType;

const MAGIC: &[u8; 8] = b"UNDO-HIS";
const VERSION: u32 = 3;
const OLDEST_VERSION: u32 = 2;
const HEADER: u64 = 12;
/// A length (u64) and a CRC-32.
const FRAME: u64 = 12;
const UNFINISHED: &[u8] = b"unfinished";

/// A new file in `dir`, which the caller is about to fill.
pub fn nameless_file(syncer: &Syncer, dir: &Obj, unsynced: &mut Unsynced) -> Result<Obj> {
    let node = dir.node.make_file(0o600)?;
    let file = dir.entry(b"", node.clone(), node.stat()?);
    syncer.touch_written(unsynced, &file);
    Ok(file)
}

/// Gives a nameless file its name, in place of any other file of that name.
pub fn name(syncer: &Syncer, dir: &Obj, name: &[u8], file: &Obj, unsynced: &mut Unsynced) -> Result<()> {
    syncer.touch(unsynced, dir);
    unless(Errno::NOENT, dir.node.unlink(name))?;
    dir.node.link(name, &*file.node)
}

/// A file's bytes, while they are put together.
pub struct Writer {
    unwritten: Vec<u8>,
    /// The nameless file that has the bytes before `unwritten`, and its length.
    written: Option<(Obj, u64)>,
}

impl Default for Writer {
    fn default() -> Self {
        Self::new()
    }
}

impl Writer {
    pub fn new() -> Writer {
        Writer { unwritten: [MAGIC, &VERSION.to_le_bytes()[..]].concat(), written: None }
    }

    /// A writer with no header, for values that go further on in a file.
    pub fn headless() -> Writer {
        Writer { unwritten: Vec::new(), written: None }
    }

    pub fn value(mut self, value: &(impl Serialize + ?Sized)) -> Result<Writer> {
        self.push(value).map(|()| self)
    }

    pub fn push(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        let body = postcard::to_stdvec(value).map_err(std::io::Error::other)?;
        self.unwritten.extend((body.len() as u64).to_le_bytes());
        self.unwritten.extend(crc32fast::hash(&body).to_le_bytes());
        self.unwritten.extend(body);
        Ok(())
    }

    /// Where the next value goes in the file.
    pub fn offset(&self) -> u64 {
        self.written.as_ref().map_or(0, |(_, len)| *len) + self.in_memory()
    }

    pub fn in_memory(&self) -> u64 {
        self.unwritten.len() as u64
    }

    pub fn write_at(&self, file: &Obj, offset: u64) -> Result<()> {
        file.node.write_at(&self.unwritten, offset)
    }

    /// Writes what there is so far to a nameless file in `dir`. After an error it can be called again.
    pub fn spill(&mut self, syncer: &Syncer, dir: &Obj, unsynced: &mut Unsynced) -> Result<&Obj> {
        let written =
            self.written.take().map_or_else(|| nameless_file(syncer, dir, unsynced).map(|file| (file, 0)), Ok)?;
        let (file, len) = self.written.insert(written);
        syncer.touch_written(unsynced, file);
        file.node.write_at(&self.unwritten, *len)?;
        *len += std::mem::take(&mut self.unwritten).len() as u64;
        Ok(file)
    }

    /// Writes the file in place of any other of that name. A crash before `unsynced` is synced may leave it torn.
    pub fn write(&mut self, syncer: &Syncer, dir: &Obj, name: &[u8], unsynced: &mut Unsynced) -> Result<()> {
        self::name(syncer, dir, name, self.spill(syncer, dir, unsynced)?, unsynced)
    }

    /// Replaces the file in one step, durably. One caller at a time may do so in a directory.
    pub fn replace(mut self, syncer: &Syncer, dir: &Obj, name: &[u8]) -> Result<()> {
        let mut unsynced = Unsynced::default();
        self.write(syncer, dir, UNFINISHED, &mut unsynced)?;
        syncer.sync(unsynced)?;
        dir.node.rename(UNFINISHED, &*dir.node, name, RenameFlag::Replace)?;
        let mut unsynced = Unsynced::default();
        syncer.touch(&mut unsynced, dir);
        syncer.sync(unsynced)
    }
}

/// Reads a file's values in order.
pub struct Reader {
    pub file: Obj,
    pub version: u32,
    offset: u64,
}

impl Reader {
    /// Opens the file `name`. `None` if there is no such file, or it has no header of a version that can be read.
    pub fn open(dir: &Obj, name: &[u8]) -> Result<Option<Reader>> {
        let Some(file) = dir.lookup(name)?.filter(|file| file.stat.kind == FileType::File) else { return Ok(None) };
        let mut reader = Reader { file: Obj { node: file.node.open(false)?, ..file }, version: 0, offset: 0 };
        let version = |header: Vec<u8>| Some(u32::from_le_bytes(header.strip_prefix(MAGIC)?.try_into().ok()?));
        let version = reader.take(HEADER)?.and_then(version).filter(|it| (OLDEST_VERSION..=VERSION).contains(it));
        Ok(version.map(|version| Reader { version, ..reader }))
    }

    pub fn seek(&mut self, offset: u64) {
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

    /// The next value. `None` if it is torn or damaged.
    pub fn value<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some(frame) = self.take(FRAME)? else { return Ok(None) };
        let Some((len, checksum)) = frame.split_first_chunk() else { return Ok(None) };
        let body = self.take(u64::from_le_bytes(*len))?.filter(|body| crc32fast::hash(body).to_le_bytes() == checksum);
        Ok(body.and_then(|body| postcard::from_bytes(&body).ok()))
    }
}

/// The first value of a file, unless that is missing, torn or damaged.
pub fn read<T: DeserializeOwned>(dir: &Obj, name: &[u8]) -> Result<Option<T>> {
    Reader::open(dir, name)?.map_or(Ok(None), |mut reader| reader.value())
}

/// Like [`read`], for a file that is only ever [replaced](Writer::replace) whole. Damage is then an error.
pub fn read_intact<T: DeserializeOwned>(dir: &Obj, name: &[u8]) -> Result<Option<T>> {
    if dir.lookup(name)?.is_none() {
        return Ok(None);
    }
    let damaged = || {
        let path = dir.trail.path().join(undo_disk::path_of(name));
        std::io::Error::new(std::io::ErrorKind::InvalidData, format!("{path:?}: {}", undo_table::damaged()))
    };
    read(dir, name)?.map(Some).ok_or_else(damaged)
}
