//! What a file, directory or symlink holds, apart from its names.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use undo_fs::{FileType, Timestamp, Xattrs};

pub(crate) const BLOCK: u64 = 4096;
/// The bits that a write or a chown clears.
pub(crate) const SET_ID: u32 = 0o6000;

/// Every object of a tree, by path. The root is `"."`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot(pub(crate) BTreeMap<String, Arc<Object>>);

impl Snapshot {
    /// Each path, with what it is.
    pub fn paths(&self) -> Vec<(&str, FileType)> {
        self.0.iter().map(|(path, object)| (path.as_str(), object.kind)).collect()
    }
}

/// In a model, the inode number of a file that redo may make again.
pub(crate) const ANY_INO: u64 = u64::MAX - 1;

pub(crate) fn join(dir: &str, name: &str) -> String {
    if dir == "." { name.into() } else { [dir, "/", name].concat() }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub(crate) kind: FileType,
    pub(crate) ino: u64,
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// A directory's counts for nothing, as undo does not promise it.
    pub(crate) mtime: Timestamp,
    pub(crate) xattrs: Xattrs,
    pub(crate) target: Vec<u8>,
    pub(crate) content: Content,
}

impl Object {
    pub(crate) fn new(kind: FileType, mode: u32, owner: u32, mtime: Timestamp) -> Object {
        let (xattrs, target, content) = Default::default();
        Object { kind, ino: 0, mode, uid: owner, gid: owner, mtime, xattrs, target, content }
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.kind == FileType::Dir
    }
}

/// A sparse file. Clones share their blocks.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Content {
    pub(crate) size: u64,
    blocks: BTreeMap<u64, Arc<[u8; BLOCK as usize]>>,
}

/// `range`, cut at each multiple of `unit`.
pub(crate) fn pieces(range: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> {
    let all = (range.start / unit..range.end.div_ceil(unit)).map(move |n| n * unit);
    all.map(move |start| start.max(range.start)..(start + unit).min(range.end)).filter(|piece| !piece.is_empty())
}

fn within(piece: &Range<u64>, base: u64) -> Range<usize> {
    (piece.start - base) as usize..(piece.end - base) as usize
}

impl Content {
    /// Leaves the size alone: on a disk the two get there separately.
    pub(crate) fn store(&mut self, bytes: &[u8], offset: u64) {
        for piece in pieces(offset..offset + bytes.len() as u64, BLOCK) {
            let base = piece.start / BLOCK * BLOCK;
            let block = self.blocks.entry(base).or_insert_with(|| Arc::new([0; BLOCK as usize]));
            Arc::make_mut(block)[within(&piece, base)].copy_from_slice(&bytes[within(&piece, offset)]);
        }
    }

    pub(crate) fn write(&mut self, bytes: &[u8], offset: u64) {
        self.store(bytes, offset);
        self.size = self.size.max(offset + bytes.len() as u64);
    }

    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> usize {
        let len = self.size.saturating_sub(offset).min(buffer.len() as u64);
        for piece in pieces(offset..offset + len, BLOCK) {
            let (base, part) = (piece.start / BLOCK * BLOCK, &mut buffer[within(&piece, offset)]);
            match self.blocks.get(&base) {
                Some(block) => part.copy_from_slice(&block[within(&piece, base)]),
                None => part.fill(0),
            }
        }
        len as usize
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.size as usize];
        self.read(&mut bytes, 0);
        bytes
    }

    pub(crate) fn set_len(&mut self, len: u64) {
        self.blocks.retain(|&base, _| base < len);
        self.punch(len..len.next_multiple_of(BLOCK));
        self.size = len;
    }

    /// Frees the whole blocks in `range`, and zeroes the rest of it.
    pub(crate) fn punch(&mut self, range: Range<u64>) {
        for piece in pieces(range, BLOCK) {
            let base = piece.start / BLOCK * BLOCK;
            if piece.end - piece.start == BLOCK {
                self.blocks.remove(&base);
            } else if let Some(block) = self.blocks.get_mut(&base) {
                Arc::make_mut(block)[within(&piece, base)].fill(0);
            }
        }
    }

    /// Whether blocks hold anything past the size.
    pub(crate) fn overhangs(&self) -> bool {
        const ZEROS: &[u8] = &[0; BLOCK as usize];
        self.blocks.last_key_value().is_some_and(|(&base, block)| {
            let used = self.size.saturating_sub(base).min(BLOCK) as usize;
            used == 0 || block[used..] != ZEROS[used..]
        })
    }

    pub(crate) fn blocks(&self) -> usize {
        self.blocks.len()
    }

    pub(crate) fn next_data(&self, offset: u64) -> Option<u64> {
        let first = self.blocks.range(offset / BLOCK * BLOCK..).next();
        first.map(|(&base, _)| base.max(offset)).filter(|&data| data < self.size)
    }

    pub(crate) fn next_hole(&self, offset: u64) -> u64 {
        let mut bases = (offset / BLOCK * BLOCK..self.size).step_by(BLOCK as usize);
        bases.find(|base| !self.blocks.contains_key(base)).unwrap_or(self.size).max(offset)
    }

    pub(crate) fn data_end(&self) -> u64 {
        self.blocks.last_key_value().map_or(0, |(&base, _)| (base + BLOCK).min(self.size))
    }
}

/// Each block as runs of equal bytes.
impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.size)?;
        for (base, block) in &self.blocks {
            write!(f, " @{base}:")?;
            block.chunk_by(u8::eq).take(12).try_for_each(|run| write!(f, " {}x{}", run.len(), run[0]))?;
        }
        Ok(())
    }
}
