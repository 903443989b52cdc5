//! Planning the operations that change a file's contents in place.

use std::ops::Range;

use undo_disk::{BLOCK, Handle, Obj};
use undo_format::attributes::Extent;
use undo_format::image::{BlockImage, Image};
use undo_format::key::{self, Key};
use undo_txn::{Owner, Standing};

use super::planner::{Cursor, Planner};
use super::step::Step;
use crate::Result;

/// How much of a file one batch takes on.
pub const CHUNK: u64 = 256 << 10;

/// Memory to read a block into. On some AMD processors the kernel takes twice as long to fill a buffer that starts less
/// than 32 bytes after a page's start, unless it starts with the page.
#[repr(align(32))]
struct Buffer([u8; BLOCK as usize]);

fn blocks(range: Range<u64>) -> impl Iterator<Item = u64> {
    (range.start / BLOCK * BLOCK..if range.is_empty() { 0 } else { range.end }).step_by(BLOCK as usize)
}

/// Tries every claim before it returns the first error, so that an aborted transaction's keys are restored together.
fn all<T>(claims: impl Iterator<Item = Result<T>>) -> Result<()> {
    claims.map(|claim| claim.map(drop)).reduce(Result::and).unwrap_or(Ok(()))
}

impl Planner<'_> {
    pub fn write<'o>(
        &self,
        obj: &Obj,
        data: &'o [u8],
        offset: Option<u64>,
        cursor: &mut Cursor,
    ) -> Result<Option<Step<'o>>> {
        let rest = &data[cursor.done as usize..];
        let part = &rest[..rest.len().min(CHUNK as usize)];
        let start = offset.map_or(obj.stat.size, |offset| offset + cursor.done);
        let range = start..start + part.len() as u64;
        let keys = blocks(range.clone()).map(|block| Key::Block(obj.id(), block));
        all(std::iter::once(Key::Object(obj.id())).chain(keys).map(|key| self.depend_on(key)))?;
        self.access_contents(obj, obj.stat.size.min(start)..range.end)?;
        let for_update = obj.node.open_for_update()?;
        let file = Obj { node: for_update.clone().map_or_else(|| obj.node.open(true), Ok)?, ..obj.clone() };
        if part.is_empty() {
            return Ok(None);
        }
        // The xattrs of an open file are quicker to list.
        if !self.save_metadata(&file, &[Extent::Content])? {
            self.save_blocks(obj, &for_update.map_or_else(|| self.reader(obj), Ok)?, range)?;
        }
        (cursor.has_more, cursor.done) = (part.len() < rest.len(), cursor.done + part.len() as u64);
        Ok(Some(Step::Write(file, part, start)))
    }

    /// Logs only the blocks that hold data, so a sparse file costs what it stores.
    pub fn truncate<'o>(&self, obj: &Obj, length: u64, cursor: &mut Cursor) -> Result<Option<Step<'o>>> {
        self.access(Key::Object(obj.id()))?;
        if cursor.done == 0 {
            self.access_contents(obj, length.min(obj.stat.size)..length.max(obj.stat.size))?;
        }
        let file = Obj { node: obj.node.open(true)?, ..obj.clone() };
        if !self.save_metadata(obj, &[Extent::Content])?
            && length < obj.stat.size
            && !self.save_data(obj, length..u64::MAX, cursor)?
        {
            return Ok(None);
        }
        Ok(Some(Step::SetLen(file, length)))
    }

    pub fn punch_hole<'o>(&self, obj: &Obj, range: Range<u64>, cursor: &mut Cursor) -> Result<Option<Step<'o>>> {
        self.access(Key::Object(obj.id()))?;
        if cursor.done == 0 {
            self.access_contents(obj, range.clone())?;
        }
        let file = Obj { node: obj.node.open(true)?, ..obj.clone() };
        if !self.save_metadata(obj, &[Extent::Content])? && !self.save_data(obj, range.clone(), cursor)? {
            return Ok(None);
        }
        Ok(Some(Step::PunchHole(file, range)))
    }

    /// Logs a batch's worth of the blocks in `range` that hold data. Returns whether that was all of them.
    fn save_data(&self, obj: &Obj, range: Range<u64>, cursor: &mut Cursor) -> Result<bool> {
        let (reader, mut next) = (self.reader(obj)?, cursor.done.max(range.start));
        for _ in 0..CHUNK / BLOCK {
            let Some(data) = reader.next_data(next)?.filter(|&data| data < range.end) else { return Ok(true) };
            self.save_blocks(obj, &reader, data..data + 1)?;
            next = (data / BLOCK + 1) * BLOCK;
        }
        (cursor.has_more, cursor.done) = (true, next);
        Ok(false)
    }

    pub fn reader(&self, obj: &Obj) -> Result<Handle> {
        self.tree.with_permissions_lifted(&[obj], || Ok(obj.node.open(false)?))
    }

    /// Has what an aborted transaction changed in `range` restored, without a look at each block.
    pub fn access_contents(&self, obj: &Obj, range: Range<u64>) -> Result<()> {
        const AT_ONCE: usize = 1024;
        // Spans are restored in one hold of the latch, and each can cover some MiB.
        const SPANS_AT_ONCE: usize = 16;
        let Some(first) = blocks(range.clone()).next() else { return Ok(()) };
        if self.aborted_writers(obj)?.is_empty() {
            return Ok(());
        }
        let is_aborted = |owner: &Owner| owner.standing == Standing::Aborted;
        let (from, end) = (Key::Block(obj.id(), first).encode(), Key::Block(obj.id(), range.end).encode());
        let blocks = self.plan.scan(&key::blocks_of(obj.id()), &from, AT_ONCE, is_aborted)?;
        let blocks = blocks.into_iter().map(|(key, _)| key).filter(|key| key[..] < end[..]);
        let spans = self.tree.log.spans(obj.id(), first..range.end, SPANS_AT_ONCE, is_aborted)?;
        all(blocks.chain(spans.into_iter().map(|span| span.key)).map(|key| self.plan.access(&key)))
    }

    pub fn save_blocks(&self, obj: &Obj, reader: &Handle, range: Range<u64>) -> Result<()> {
        let Buffer(buffer) = &mut Buffer([0; BLOCK as usize]);
        let is_own = |owner: &Owner| owner.xid == self.plan.xid();
        // Only a transaction with a command has spans. A block inside a span gets no first image of its own, since it
        // may already hold the command's bytes.
        let limit = if self.undone.is_some() { usize::MAX } else { 0 };
        let spans = self.tree.log.spans(obj.id(), range.clone(), limit, is_own)?;
        blocks(range).try_for_each(|block| {
            let image = || {
                let len = if block < obj.stat.size { reader.read_at(buffer, block)? } else { 0 };
                let is_zero = buffer[..len].iter().all(|&byte| byte == 0);
                let is_hole = len == 0 || is_zero && reader.is_hole(block..block + BLOCK)?;
                let old = (!is_hole).then_some(&buffer[..len]);
                self.note_bytes(obj, block, old);
                Ok(BlockImage(old).encode())
            };
            let key = Key::Block(obj.id(), block).encode();
            let is_saved = spans.iter().any(|span| span.range.contains(&block));
            if is_saved { self.plan.save_for_savepoint(&key, image) } else { self.plan.save(&key, image) }
        })
    }
}
