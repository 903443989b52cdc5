//! Saving the bytes of a file that another process is about to write.
//!
//! Each byte gets one first image, the first time that it is asked for: a hole gets one record whatever its length, a
//! short run of data goes in the log block by block, and a long one is [copied](crate::read::old_copy) and gets a record for
//! each few MiB. No first image covers another, so they can be restored in any order.

use std::ops::Range;

use undo_disk::{BLOCK, Id, Obj};
use undo_format::attributes::Extent;
use undo_format::image::{Image, SpanImage};
use undo_format::key::{self, Key, Role};

use super::Subject;
use crate::write::Plannable;
use crate::write::content::CHUNK;
use crate::write::planner::{Cursor, Planned, Planner};
use crate::write::step::Step;
use crate::{Error, Result};

/// The largest block-aligned offset. The hole that follows every file's last byte ends here.
const END: u64 = i64::MAX as u64 / BLOCK * BLOCK;
/// The holes within so short a range are logged block by block.
const SHORT: u64 = 64 << 10;
/// From this length a run of data is copied. That takes more syncs than the log does, and less work for each byte.
const MIN_COPIED: u64 = 512 << 10;
/// So much is copied between two syncs.
const MAX_COPIED: u64 = 32 << 20;
/// A span is restored in one hold of the latch, and whole for a writer that needs one byte of it.
const MAX_SPAN: u64 = 4 << 20;

/// What the process may write once a range is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leave {
    Nothing,
    Part,
    Whole,
}

/// [`super::External::save_ahead`].
pub struct SaveAhead<'a>(pub &'a Subject, pub Range<u64>);

impl Plannable for SaveAhead<'_> {
    const IS_EXTERNAL: bool = true;

    fn plan<'o>(&'o self, planner: &Planner, cursor: &mut Cursor) -> Planned<'o> {
        let file = Some(planner.subject(self.0)?).filter(|obj| obj.stat.kind == undo_state::FileType::File);
        file.map_or(Ok(None), |file| planner.save_contents(&file, self.1.clone(), Leave::Nothing, cursor))
    }

    fn blame(&self, _: usize, cause: Error) -> Error {
        if let Subject::Path(path) = self.0 { cause.at(path) } else { cause }
    }
}

/// What comes after one piece of a file.
enum Next {
    From(u64),
    Copy(Range<u64>),
}

impl Planner<'_> {
    /// Saves a batch's worth of `range`. The cursor counts in offsets.
    pub(super) fn save_contents<'o>(
        &self,
        obj: &Obj,
        range: Range<u64>,
        leave: Leave,
        cursor: &mut Cursor,
    ) -> Planned<'o> {
        // A rollback to a savepoint needs images of its own, and they are logged for the whole file at once.
        let (range, leave) = match leave {
            Leave::Nothing if self.plan.has_savepoint() => return Ok(None),
            _ if self.plan.has_savepoint() => (0..END, Leave::Whole),
            _ => (range.start.min(END) / BLOCK * BLOCK..range.end.min(END).next_multiple_of(BLOCK), leave),
        };
        if cursor.done == 0 {
            self.access(Key::Object(obj.id()))?;
            self.access_contents(obj, 0..u64::MAX)?;
        }
        let is_fresh = self.save_metadata(obj, &[Extent::Content])?;
        self.tree.lend(obj);
        if is_fresh {
            return Ok(Some(Step::Allow { obj: obj.clone(), name: None }));
        }
        let (file, id, xid) = (Obj { node: self.reader(obj)?, ..obj.clone() }, obj.id(), self.plan.xid());
        let place = obj.trail.place();
        if !self.tree.log.has_role(id, xid, Role::Watched)? {
            self.plan.lock(&Key::Command(xid).encode())?;
            self.plan.annotate(&Key::WatchedName(xid, place).encode(), id.encode())?;
            self.lock_intention(id, Role::Watched, place)?;
        }
        let exposed = self.access(Key::Intention { id, xid, role: Role::Exposed, place })?;
        if !exposed.is_some_and(|own| self.plan.is_since_savepoint(&own)) {
            let copy = self.save_batch(&file, cursor.done.max(range.start)..range.end, cursor)?;
            if cursor.has_more {
                return Ok(copy.map(|range| Step::Copy(file, range)));
            }
            match leave {
                Leave::Nothing => {}
                Leave::Part => self.lock_intention(id, Role::Partial, place).map(|()| self.owe_flush())?,
                Leave::Whole => self.lock_intention(id, Role::Exposed, place)?,
            }
        }
        Ok((leave != Leave::Nothing).then_some(Step::Allow { obj: file, name: None }))
    }

    /// Saves a batch's worth of `rest`. Returns a range that must be copied before saving can go on, if it meets one.
    fn save_batch(&self, file: &Obj, mut rest: Range<u64>, cursor: &mut Cursor) -> Result<Option<Range<u64>>> {
        let (logged, mut copy) = (self.plan.logged_bytes(), None);
        for _ in 0..CHUNK / BLOCK {
            if rest.is_empty() || copy.is_some() || self.plan.logged_bytes() - logged >= CHUNK {
                break;
            }
            match self.save_piece(file, rest.clone())? {
                Next::From(offset) => rest.start = offset,
                Next::Copy(range) => copy = Some(range),
            }
        }
        (cursor.done, cursor.has_more) = (rest.start, !rest.is_empty());
        Ok(copy)
    }

    /// Saves the start of `range`, as far as one kind of image goes.
    fn save_piece(&self, file: &Obj, Range { start, end }: Range<u64>) -> Result<Next> {
        let (id, has_savepoint) = (file.id(), self.plan.has_savepoint());
        let block = self.tree.log.next_own_block(id, start)?;
        let (is_saved, end) = match self.tree.log.own_span(id, start..end)? {
            Some(span) if span.range.start <= start => (true, span.range.end.min(end)),
            _ if block == start => (true, start + BLOCK),
            span => (false, span.map_or(end, |span| span.range.start).min(block)),
        };
        if is_saved && !has_savepoint {
            return Ok(Next::From(end));
        }
        let data = file.node.next_data(start)?.map_or(END, |data| data / BLOCK * BLOCK).min(end);
        if data > start {
            self.note_bytes(file, start, None);
            let (key, image) = (Key::Span(id, data).encode(), SpanImage { start, is_copied: false }.encode());
            if is_saved { self.plan.save_for_savepoint(&key, || Ok(image)) } else { self.plan.save_step(&key, image) }?;
            return Ok(Next::From(data));
        }
        let end = match self.copier.filter(|_| !has_savepoint).and_then(|copier| copier.next_copied(id, start)) {
            Some(copied) if copied.start <= start => {
                let end = end.min(copied.end).min(start + MAX_SPAN);
                self.owe_flush();
                self.plan.count_kept(end - start)?;
                self.plan.save_step(&Key::Span(id, end).encode(), SpanImage { start, is_copied: true }.encode())?;
                return Ok(Next::From(end));
            }
            copied => copied.map_or(end, |copied| copied.start.min(end)).min(start + MAX_COPIED),
        };
        // The search for a hole can take as long as the file has extents, so a short range is spared it.
        let data_end = if end - start <= SHORT { file.stat.size } else { file.node.next_hole(start)? }.min(end);
        if data_end >= start + MIN_COPIED && !has_savepoint {
            self.plan.needs_clean_up();
            self.lock_intention(id, Role::Copied, file.trail.place())?;
            return Ok(Next::Copy(start..data_end / BLOCK * BLOCK));
        }
        let end = data_end.next_multiple_of(BLOCK).clamp(start + BLOCK, start + CHUNK);
        self.save_blocks(file, &file.node, start..end).map(|()| Next::From(end))
    }

    /// [`super::Request::Share`].
    pub(super) fn share<'o>(&self, id: Id) -> Planned<'o> {
        let Some(place) = self.tree.log.first_location(&key::intentions_by(id, self.plan.xid(), Role::Partial))? else {
            return Ok(None);
        };
        self.lock_intention(id, Role::Shared, place.as_place())?;
        self.only_flush()
    }
}
