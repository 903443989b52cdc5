//! One file of the log: its name and its header.

use std::io;
use std::sync::Arc;

use crate::error::{Error, Result, during};
use crate::frame::word;
use crate::storage::{File, Storage};
use crate::{Position, frame};

pub(crate) const HEADER: u32 = 32;
const MAGIC: &[u8; 8] = b"UNDO-WAL";
const VERSION: u32 = 1;
/// A segment has this name until its header is durable.
const UNFINISHED: &str = "next.tmp";

pub(crate) fn name(number: u32) -> String {
    format!("{number:010}.seg")
}

/// The numbers of the segments in `storage`, in order.
pub(crate) fn numbers(storage: &dyn Storage) -> Result<Vec<u32>> {
    let names = storage.list().map_err(during("list the log"))?;
    let mut numbers: Vec<u32> = names.iter().filter_map(|name| name.strip_suffix(".seg")?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) number: u32,
    pub(crate) salt: u64,
    pub(crate) len: u32,
    pub(crate) file: Arc<dyn File>,
}

impl Segment {
    /// Makes a durable, empty segment.
    pub(crate) fn create(storage: &dyn Storage, number: u32, len: u32) -> Result<Segment> {
        let salt = storage.salt();
        let mut header = [MAGIC, &VERSION.to_le_bytes()[..], &number.to_le_bytes(), &salt.to_le_bytes()].concat();
        header.extend(len.to_le_bytes());
        header.extend(crc32fast::hash(&header).to_le_bytes());
        let make = || {
            let file = storage.create(UNFINISHED, len.into())?;
            file.write_and_sync(&header, 0)?;
            storage.rename(UNFINISHED, &name(number))?;
            storage.sync()?;
            Ok(Segment { number, salt, len, file })
        };
        make().map_err(during("make a log segment"))
    }

    /// Opens a segment. A `sealed` one is never appended to, and this handle cannot write.
    pub(crate) fn open(storage: &dyn Storage, number: u32, sealed: bool) -> Result<Segment> {
        let opened = if sealed { storage.open_sealed(&name(number)) } else { storage.open(&name(number)) };
        let file = opened.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::Missing(number),
            _ => Error::Io { action: "open a log segment", cause },
        })?;
        let size = file.size().map_err(during("read the log"))?;
        let damaged = |offset| Error::Damaged(Position::new(number, offset));
        if size < u64::from(HEADER) {
            return Err(damaged(0));
        }
        let mut header = [0; HEADER as usize];
        file.read_at(&mut header, 0).map_err(during("read the log"))?;
        if !header.starts_with(MAGIC) || crc32fast::hash(&header[..28]) != word(&header, 28) {
            return Err(damaged(0));
        }
        if word(&header, 8) != VERSION {
            return Err(Error::Version(word(&header, 8)));
        }
        let len = word(&header, 24);
        if word(&header, 12) != number || len < HEADER + frame::HEADER as u32 {
            return Err(damaged(0));
        }
        if size < u64::from(len) {
            return Err(damaged(size as u32));
        }
        let salt = u64::from(word(&header, 16)) | u64::from(word(&header, 20)) << 32;
        Ok(Segment { number, salt, len, file })
    }

    pub(crate) fn at(&self, offset: u32) -> Position {
        Position::new(self.number, offset)
    }

    /// Up to `len` bytes from `offset`: fewer where the segment ends.
    pub(crate) fn read(&self, offset: u32, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.len.saturating_sub(offset) as usize)];
        if !bytes.is_empty() {
            self.file.read_at(&mut bytes, offset.into()).map_err(during("read the log"))?;
        }
        Ok(bytes)
    }
}
