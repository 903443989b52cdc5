//! Reads a run: a header, a B-tree written bottom-up, and a filter. Opening one reads only the header.

use std::sync::Arc;

use undo_record::Xid;
use undo_wal::storage::{File, Storage};

use super::block::{self, Block, CHECKSUM, Cache, Extent};
use super::{Entry, filter};
use crate::error::{Error, Result};

pub(super) const SUFFIX: &str = ".run";
/// Ends with the format version. The checkpoint that lists the run is checked for a newer one first.
pub(super) const HEADER: &[u8; 12] = b"UNDO-RUN\x01\0\0\0";

pub(super) fn name(number: u64) -> String {
    format!("{number:010}{SUFFIX}")
}

/// What the checkpoint says of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RunInfo {
    pub(crate) number: u64,
    pub(crate) entries: u64,
    pub(crate) root: Extent,
    pub(crate) height: u64,
    pub(crate) filter_offset: u64,
    pub(crate) filter_lines: u64,
    /// The oldest and the newest owner of the run's entries.
    pub(crate) oldest: Xid,
    pub(crate) newest: Xid,
}

impl RunInfo {
    pub(super) fn size(&self) -> u64 {
        self.filter_offset + self.filter_lines * filter::LINE as u64
    }
}

#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) info: RunInfo,
    pub(super) file: Arc<dyn File>,
}

impl Run {
    pub(super) fn open(storage: &dyn Storage, info: RunInfo) -> Result<Run> {
        let name = name(info.number);
        let file = storage.open(&name).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::NotFound => Error::Damaged(format!("the index, which lacks {name},")),
            kind => std::io::Error::new(kind, format!("index run {name}: {cause}")).into(),
        })?;
        let (run, mut header) = (Run { info, file }, [0; HEADER.len()]);
        let size = run.file.size()?;
        if size < run.info.size() {
            return Err(run.damaged(size));
        }
        run.file.read_at(&mut header, 0)?;
        if header == *HEADER { Ok(run) } else { Err(run.damaged(0)) }
    }

    fn damaged(&self, offset: u64) -> Error {
        Error::Damaged(format!("the index at {}:{offset}", name(self.info.number)))
    }

    fn block(&self, cache: Option<&Cache>, extent: Extent) -> Result<Block> {
        let id = (self.info.number, extent.offset);
        if let Some(block) = cache.and_then(|cache| cache.0.lock().get(&id).cloned()) {
            return Ok(block);
        }
        let mut bytes = vec![0; extent.len as usize];
        self.file.read_at(&mut bytes, extent.offset).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => self.damaged(extent.offset),
            _ => cause.into(),
        })?;
        let whole = bytes.split_last_chunk().filter(|(body, sum)| block::checksum(id.0, id.1, body) == **sum);
        let block = Block(whole.ok_or_else(|| self.damaged(extent.offset))?.0.into());
        if let Some(cache) = cache {
            cache.0.lock().put(id, block.clone());
        }
        Ok(block)
    }

    pub(super) fn get(&self, cache: &Cache, key: &[u8], hash: u64) -> Result<Option<Entry>> {
        let line = filter::line_offset(hash, self.info.filter_lines);
        let page = line / block::SIZE;
        let len = block::SIZE.min(self.info.filter_lines as usize * filter::LINE - page * block::SIZE) + CHECKSUM;
        let offset = self.info.filter_offset + (page * (block::SIZE + CHECKSUM)) as u64;
        let page = self.block(Some(cache), Extent { offset, len: len as u64 })?;
        if !filter::may_hold(&page.0[line % block::SIZE..], hash) {
            return Ok(None);
        }
        Ok(self.seek(Some(cache), key)?.current().filter(|(found, _)| *found == key).map(|(_, entry)| entry))
    }

    /// A cursor at the first key that is not below `key`. Without a cache it leaves the cache alone.
    pub(super) fn seek<'a>(&'a self, cache: Option<&'a Cache>, key: &[u8]) -> Result<Cursor<'a>> {
        let mut cursor = Cursor { run: self, cache, path: Vec::with_capacity(self.info.height as usize) };
        cursor.descend(self.info.root, key)?;
        cursor.check(None).map(|()| cursor)
    }
}

pub(super) struct Cursor<'a> {
    run: &'a Run,
    cache: Option<&'a Cache>,
    /// From the root to a leaf; empty at the end of the run.
    path: Vec<(Block, usize)>,
}

impl Cursor<'_> {
    /// An inner key is the last key beneath its child, so only the root can lack a pair at or above `key`.
    fn descend(&mut self, mut extent: Extent, key: &[u8]) -> Result<()> {
        while (self.path.len() as u64) < self.run.info.height {
            let block = self.run.block(self.cache, extent)?;
            let pair = block.lower_bound(key);
            if pair == block.len() {
                return if self.path.is_empty() { Ok(()) } else { Err(self.run.damaged(extent.offset)) };
            }
            let [offset, len] = block.value(pair);
            extent = Extent { offset, len };
            self.path.push((block, pair));
        }
        Ok(())
    }

    pub(super) fn current(&self) -> Option<(&[u8], Entry)> {
        let (leaf, pair) = self.path.last()?;
        Some((leaf.key(*pair), block::value_to_entry(leaf.value(*pair))?))
    }

    /// Fails unless the cursor is at the end, or at an entry whose key follows `last`. A checksum does not prove that, and
    /// a pair that is no entry would pass for the end of the run.
    fn check(&self, last: Option<&[u8]>) -> Result<()> {
        let is_sound = self.path.is_empty() || self.current().is_some_and(|(key, _)| Some(key) > last);
        if is_sound { Ok(()) } else { Err(self.run.damaged(self.run.info.root.offset)) }
    }

    pub(super) fn advance(&mut self) -> Result<()> {
        let last = self.path.last().cloned();
        self.step()?;
        self.check(last.as_ref().map(|(leaf, pair)| leaf.key(*pair)))
    }

    fn step(&mut self) -> Result<()> {
        while let Some((block, pair)) = self.path.last_mut() {
            *pair += 1;
            if *pair < block.len() {
                let [offset, len] = block.value(*pair);
                return self.descend(Extent { offset, len }, &[]);
            }
            self.path.pop();
        }
        Ok(())
    }
}
