//! One run: rows in the order of their keys, written once.
//!
//! A block is a series of rows and a CRC-32. A row is a key and a value, each with its length in front, as postcard
//! encodes byte strings. Above the blocks of rows stand index blocks, whose rows give the last key and the place of a
//! block on the level below.

use std::fmt::Debug;
use std::io::Result;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use undo_disk::Handle;

use crate::{Scratch, damaged};

/// A block is closed when it has reached this size.
const BLOCK_SIZE: usize = 4000;
/// Closed blocks are written once they take this many bytes.
const WRITE_SIZE: usize = 128 << 10;
/// No row is near this size, so a longer block is damage.
const MAX_BLOCK: u32 = 256 << 20;

/// The file that a run lies in.
pub trait Source: Debug + Send + Sync {
    /// Reads into `buffer`, and stops short only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize>;
}

impl Source for Handle {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        undo_disk::Node::read_at(&**self, buffer, offset)
    }
}

/// The offset and the length of a block.
type Extent = (u64, u32);

/// Where a run is in its file. The order and types of these fields are part of the format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Root {
    top: Extent,
    /// How many levels of index blocks there are.
    height: u8,
    first_key: Vec<u8>,
    last_key: Vec<u8>,
    /// The bytes of the file that the run's blocks take.
    pub span: Range<u64>,
}

#[derive(Debug)]
pub(super) struct Block {
    bytes: Vec<u8>,
    /// Where each row's key starts and ends, and where its value does.
    rows: Vec<[u32; 4]>,
}

impl Block {
    fn parse(bytes: Vec<u8>) -> Option<Block> {
        let (body, checksum) = bytes.split_last_chunk().filter(|(body, _)| !body.is_empty())?;
        let (mut rest, mut rows) =
            (Some(body).filter(|_| crc32fast::hash(body).to_le_bytes() == *checksum)?, Vec::new());
        let field = |rest: &mut &[u8]| {
            let (field, after) = postcard::take_from_bytes::<&[u8]>(&body[body.len() - rest.len()..]).ok()?;
            let end = (body.len() - after.len()) as u32;
            rest.split_off(..rest.len() - after.len()).map(|_| [end - field.len() as u32, end])
        };
        while !rest.is_empty() {
            let ([key_start, key_end], [start, end]) = (field(&mut rest)?, field(&mut rest)?);
            rows.push([key_start, key_end, start, end]);
        }
        Some(Block { bytes, rows })
    }

    pub(super) fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.rows[..])
    }

    fn row(&self, index: usize) -> Option<(&[u8], &[u8])> {
        let [key_start, key_end, start, end] = self.rows.get(index)?.map(|at| at as usize);
        Some((&self.bytes[key_start..key_end], &self.bytes[start..end]))
    }

    /// Whether `key` lies between its first row and its last.
    fn spans(&self, key: &[u8]) -> bool {
        self.row(0)
            .zip(self.row(self.rows.len() - 1))
            .is_some_and(|((first, _), (last, _))| first <= key && key <= last)
    }

    /// The index of the first row whose key is not before `key`.
    fn position(&self, key: &[u8]) -> usize {
        self.rows.partition_point(|&[start, end, ..]| self.bytes[start as usize..end as usize] < *key)
    }
}

/// Sorted rows in a file, which never change. Their blocks are read on demand.
#[derive(Debug)]
pub struct Run {
    source: Arc<dyn Source>,
    /// Tells its blocks from those of other runs in the cache.
    id: u64,
    /// The block of rows that was sought last. It is tried first, since most lookups go through a table in order.
    last_leaf: Mutex<Weak<Block>>,
    pub(super) root: Root,
}

/// A place in a run. Past the last row it has no block.
pub(super) struct Position<'a> {
    run: &'a Run,
    scratch: &'a Scratch,
    at: Option<(Arc<Block>, usize)>,
}

impl Run {
    /// The run that has its `root` block in `source`. Nothing is read yet.
    pub fn new(scratch: &Scratch, source: Arc<dyn Source>, root: Root) -> Run {
        Run { source, id: scratch.next_id(), last_leaf: Mutex::default(), root }
    }

    pub(super) fn size(&self) -> u64 {
        self.root.span.end - self.root.span.start
    }

    /// Whether it may have a key from `from` on that starts with `prefix`.
    pub(super) fn overlaps(&self, prefix: &[u8], from: &[u8]) -> bool {
        let first = &self.root.first_key[..];
        from <= &self.root.last_key[..] && (first <= prefix || first.starts_with(prefix))
    }

    fn block(&self, scratch: &Scratch, (offset, len): Extent) -> Result<Arc<Block>> {
        scratch.cached((self.id, offset), || {
            let mut bytes = vec![0; Some(len).filter(|&len| len <= MAX_BLOCK).ok_or_else(damaged)? as usize];
            let len = self.source.read_at(&mut bytes, offset)?;
            bytes.truncate(len);
            Block::parse(bytes).ok_or_else(damaged)
        })
    }

    /// The block of rows that has the first key from `key` on.
    fn descend(&self, scratch: &Scratch, key: &[u8]) -> Result<Arc<Block>> {
        let mut block = self.block(scratch, self.root.top)?;
        for _ in 0..self.root.height {
            let (_, extent) = block.row(block.position(key)).ok_or_else(damaged)?;
            block = self.block(scratch, postcard::from_bytes(extent).map_err(|_| damaged())?)?;
        }
        *self.last_leaf.lock() = Arc::downgrade(&block);
        Ok(block)
    }

    /// The first row whose key is not before `key`.
    pub(super) fn seek<'a>(&'a self, scratch: &'a Scratch, key: &[u8]) -> Result<Position<'a>> {
        let mut position = Position { run: self, scratch, at: None };
        if key <= &self.root.last_key[..] {
            let near = self.last_leaf.lock().upgrade().filter(|leaf| leaf.spans(key));
            let block = near.map_or_else(|| self.descend(scratch, key), Ok)?;
            let index = block.position(key);
            block.row(index).ok_or_else(damaged)?;
            position.at = Some((block, index));
        }
        Ok(position)
    }
}

impl Position<'_> {
    pub(super) fn row(&self) -> Option<(&[u8], &[u8])> {
        self.at.as_ref().and_then(|(block, index)| block.row(*index))
    }

    pub(super) fn advance(&mut self) -> Result<()> {
        let Some((block, index)) = &mut self.at else { return Ok(()) };
        match block.row(*index) {
            Some((last, _)) if *index + 1 == block.rows.len() => {
                *self = self.run.seek(self.scratch, &[last, &[0][..]].concat())?;
            }
            _ => *index += 1,
        }
        Ok(())
    }
}

/// Writes a run to a file, from some offset on.
pub(super) struct Writer<'a> {
    file: &'a Handle,
    start: u64,
    /// Where `unwritten` goes.
    offset: u64,
    unwritten: Vec<u8>,
    /// The open block of each level, from the rows up.
    levels: Vec<Level>,
    first_key: Option<Vec<u8>>,
}

#[derive(Default)]
struct Level {
    bytes: Vec<u8>,
    rows: usize,
    last_key: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(file: &'a Handle, start: u64) -> Writer<'a> {
        Writer { file, start, offset: start, unwritten: Vec::new(), levels: Vec::new(), first_key: None }
    }

    /// The end of all that it may have written.
    pub(super) fn end(&self) -> u64 {
        self.offset + self.unwritten.len() as u64
    }

    /// Adds a row. Keys must come in ascending order.
    pub(super) fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let is_in_order = self.levels.first().is_none_or(|rows| rows.last_key[..] < *key);
        assert!(is_in_order, "the keys of a run ascend");
        self.first_key.get_or_insert_with(|| key.into());
        self.add(0, key, value)
    }

    fn add(&mut self, height: usize, key: &[u8], value: &[u8]) -> Result<()> {
        self.levels.resize_with(self.levels.len().max(height + 1), Level::default);
        // A block takes two rows however long they are, so each level has fewer blocks than the one below.
        if self.levels[height].bytes.len() >= BLOCK_SIZE && self.levels[height].rows >= 2 {
            self.close_into_index(height)?;
        }
        let level = &mut self.levels[height];
        for field in [key, value] {
            level.bytes.extend_from_slice(postcard::to_slice(&field.len(), &mut [0; 10]).map_err(|_| damaged())?);
            level.bytes.extend_from_slice(field);
        }
        level.rows += 1;
        key.clone_into(&mut level.last_key);
        Ok(())
    }

    fn close(&mut self, height: usize) -> Result<Extent> {
        let (offset, level) = (self.end(), &mut self.levels[height]);
        let checksum = crc32fast::hash(&level.bytes).to_le_bytes();
        self.unwritten.append(&mut level.bytes);
        self.unwritten.extend(checksum);
        level.rows = 0;
        let extent = (offset, (self.end() - offset) as u32);
        if self.unwritten.len() >= WRITE_SIZE {
            self.write()?;
        }
        Ok(extent)
    }

    fn close_into_index(&mut self, height: usize) -> Result<()> {
        let (extent, last_key) = (self.close(height)?, self.levels[height].last_key.clone());
        self.add(height + 1, &last_key, postcard::to_slice(&extent, &mut [0; 16]).map_err(|_| damaged())?)
    }

    fn write(&mut self) -> Result<()> {
        self.file.write_at(&self.unwritten, self.offset)?;
        self.offset = self.end();
        self.unwritten.clear();
        Ok(())
    }

    /// Writes the remaining blocks, and returns the run's root. `None` if there are no rows.
    pub(super) fn finish(&mut self) -> Result<Option<Root>> {
        let Some(first_key) = self.first_key.take() else { return Ok(None) };
        let mut height = 0;
        while height + 1 < self.levels.len() {
            self.close_into_index(height)?;
            height += 1;
        }
        let (top, last_key) = (self.close(height)?, self.levels[height].last_key.clone());
        self.write()?;
        Ok(Some(Root { top, height: height as u8, first_key, last_key, span: self.start..self.offset }))
    }
}
