//! Planning the operations that change a file's contents in place.

use std::ops::Range;

use undo_txn::{Holder, Standing};

use super::planner::{Cursor, Planner};
use super::step::Step;
use crate::disk::Handle;
use crate::image::{BlockImage, Image};
use crate::key::{self, BLOCK, Key, Role};
use crate::object::Obj;
use crate::op::Extent;
use crate::{FileType, Result};

/// How much of a file one batch takes on.
const CHUNK: u64 = 256 << 10;

fn blocks(range: Range<u64>) -> impl Iterator<Item = u64> {
    (range.start / BLOCK * BLOCK..if range.is_empty() { 0 } else { range.end }).step_by(BLOCK as usize)
}

/// The first error, after all have been tried: an aborted transaction's keys are then restored together.
fn all(claims: impl Iterator<Item = Result<Option<Holder>>>) -> Result<()> {
    claims.map(|claim| claim.map(drop)).reduce(Result::and).unwrap_or(Ok(()))
}

impl Planner<'_> {
    pub(super) fn write<'o>(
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
        all(std::iter::once(Key::Object(obj.id())).chain(keys).map(|key| self.claim(key)))?;
        self.claim_blocks(obj, obj.stat.size..start)?;
        let file = Obj { node: obj.node.open(true)?, ..obj.clone() };
        if part.is_empty() {
            return Ok(None);
        }
        if !self.save_metadata(obj, Extent::Content)? {
            self.save_blocks(obj, &self.reader(obj)?, range)?;
        }
        (cursor.has_more, cursor.done) = (part.len() < rest.len(), cursor.done + part.len() as u64);
        Ok(Some(Step::Write(file, part, start)))
    }

    /// Logs only the blocks that hold data, so a sparse file costs what it stores.
    pub(super) fn truncate<'o>(&self, obj: &Obj, length: u64, cursor: &mut Cursor) -> Result<Option<Step<'o>>> {
        self.claim(Key::Object(obj.id()))?;
        if cursor.done == 0 {
            self.claim_blocks(obj, length.min(obj.stat.size)..length.max(obj.stat.size))?;
        }
        let file = Obj { node: obj.node.open(true)?, ..obj.clone() };
        if !self.save_metadata(obj, Extent::Content)? && length < obj.stat.size {
            let (reader, mut next) = (self.reader(obj)?, cursor.done.max(length));
            for _ in 0..CHUNK / BLOCK {
                let Some(data) = reader.next_data(next)? else { return Ok(Some(Step::SetLen(file, length))) };
                self.save_blocks(obj, &reader, data..data + 1)?;
                next = (data / BLOCK + 1) * BLOCK;
            }
            (cursor.has_more, cursor.done) = (true, next);
            return Ok(None);
        }
        Ok(Some(Step::SetLen(file, length)))
    }

    pub(super) fn expose<'o>(&self, obj: &Obj, extent: Extent, cursor: &mut Cursor) -> Result<Option<Step<'o>>> {
        let extent = if extent == Extent::Content && obj.stat.kind != FileType::File { Extent::Time } else { extent };
        if extent == Extent::Content && cursor.done == 0 {
            self.claim(Key::Object(obj.id()))?;
            self.claim_blocks(obj, 0..u64::MAX)?;
        }
        let is_fresh = self.save_metadata(obj, extent.clone())?;
        let note = Key::Note { id: obj.id(), xid: self.plan.xid(), role: Role::Exposed, place: obj.trail.place() };
        if extent == Extent::Content
            && !is_fresh
            && !self.claim(note)?.is_some_and(|own| self.plan.is_since_savepoint(&own))
        {
            let end = obj.stat.size.min(cursor.done + CHUNK);
            self.save_blocks(obj, &self.reader(obj)?, cursor.done..end)?;
            if end < obj.stat.size {
                (cursor.has_more, cursor.done) = (true, end);
                return Ok(None);
            }
            self.plan.lock(&note.encode())?;
        }
        Ok(Some(Step::Allow { obj: obj.clone(), needs_flush: !is_fresh }))
    }

    fn reader(&self, obj: &Obj) -> Result<Handle> {
        self.tree.insist(&[obj], || Ok(obj.node.open(false)?))
    }

    /// Has the blocks in `range` restored that an aborted transaction changed, without a look at each.
    fn claim_blocks(&self, obj: &Obj, range: Range<u64>) -> Result<()> {
        let Some(first) = blocks(range.clone()).next() else { return Ok(()) };
        let (from, end) = (Key::Block(obj.id(), first).encode(), Key::Block(obj.id(), range.end).encode());
        let found =
            self.plan.scan(&key::blocks_of(obj.id()), &from, 1024, |holder| holder.standing == Standing::Aborted)?;
        all(found.iter().filter(|(key, _)| key[..] < end[..]).map(|(key, _)| self.plan.claim(key)))
    }

    fn save_blocks(&self, obj: &Obj, reader: &Handle, range: Range<u64>) -> Result<()> {
        let mut buffer = [0; BLOCK as usize];
        blocks(range).try_for_each(|block| {
            self.plan.save(&Key::Block(obj.id(), block).encode(), || {
                let len = if block < obj.stat.size { reader.read_at(&mut buffer, block)? } else { 0 };
                let is_zero = buffer[..len].iter().all(|&byte| byte == 0);
                let is_hole = len == 0 || is_zero && reader.next_data(block)?.is_none_or(|data| data >= block + BLOCK);
                Ok(BlockImage((!is_hole).then_some(&buffer[..len])).encode())
            })
        })
    }
}
