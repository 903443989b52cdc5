//! Copying the version of a file that is being displaced, while both versions can still be read.
//!
//! One version is on the disk, and the other is the disk with the transaction's before-images laid over it. A small
//! file is copied whole. Of a large one only the blocks that differ are, so the cost follows what was written.
//! If a committing transaction has [copied](undo_tree::read::old_copy) a large file's old bytes already, that copy is
//! kept as it is, and only the logged blocks are added to it. The bytes of a tiny file get no file of their own, and
//! go into the manifest.

use std::cell::Cell;
use std::ops::Range;

use twox_hash::XxHash3_128;
use undo_disk::{BLOCK, Handle, Obj};
use undo_entry::observation::PAPERS;
use undo_entry::{Facts, OldBytes, Outcome};
use undo_format::image::{BlockImage, Image, MAX_HASHED};
use undo_format::key::{Key, Role};
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::logged::Span;
use undo_tree::namespace::tree::Tree;
use undo_tree::read::committed::Committed;
use undo_tree::read::old_copy::name_of_copy;
use undo_tree::write::papers;

use super::observe::Purpose;
use crate::Result;

/// The most bytes that one step compares.
const CHUNK: u64 = 256 << 10;
/// The old bytes of a file up to this size go into the manifest.
const MAX_INLINE: u64 = 16 << 10;

/// Where the old bytes go.
enum Sink {
    /// Nowhere. The caller only asks whether the versions differ.
    Nothing,
    Manifest(Vec<u8>),
    /// A file among the papers, once there is something to write.
    File(Option<Handle>),
}

/// A copy that is done, of versions that differ.
pub(super) struct Copied {
    pub(super) old_bytes: OldBytes,
    /// The bytes that the manifest is to hold.
    pub(super) inline: Option<Vec<u8>>,
    /// The file itself and its copy, if there is one. Both are open.
    pub(super) files: Option<[Obj; 2]>,
}

/// A copy that is under way.
pub(super) struct Copying {
    file: Obj,
    outcome: Outcome,
    /// The size of the displaced version.
    size: u64,
    /// Below this offset, the versions can differ only where there are images.
    imaged_to: u64,
    offset: u64,
    sink: Sink,
    /// Whether the entry takes over the copy of old bytes that the transaction has made, in place of making its own.
    adopts: bool,
    is_mixed: bool,
    differs: bool,
    data: Vec<Range<u64>>,
    holes: Vec<Range<u64>>,
    hasher: Box<XxHash3_128>,
}

fn extend(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

impl Copying {
    pub(super) fn new(tree: &Tree, obj: &Obj, [logged, live]: [&Facts; 2], purpose: Purpose) -> Result<Copying> {
        let has = |role| tree.log.has_role(obj.id(), tree.view.xid(), role);
        // With its old size and mtime, the file may well have its old bytes, and only a comparison can tell.
        let looks_changed = (logged.size, logged.mtime) != (live.size, live.mtime);
        let adopts = purpose == Purpose::Commit && logged.size > MAX_HASHED && looks_changed && has(Role::Copied)?;
        let (outcome, size) = (purpose.outcome(), if purpose == Purpose::Rollback { live.size } else { logged.size });
        Ok(Copying {
            file: Obj { node: tree.with_permissions_lifted(&[obj], || Ok(obj.node.open(false)?))?, ..obj.clone() },
            outcome,
            size,
            imaged_to: logged.size / BLOCK * BLOCK,
            offset: 0,
            sink: match purpose {
                Purpose::Diff => Sink::Nothing,
                _ if size <= MAX_INLINE => Sink::Manifest(Vec::new()),
                _ => Sink::File(None),
            },
            adopts,
            is_mixed: has(Role::Shared)?,
            differs: logged.size != live.size || purpose == Purpose::Diff && looks_changed,
            data: Vec::new(),
            holes: Vec::new(),
            hasher: Box::default(),
        })
    }

    fn is_whole(&self) -> bool {
        self.size <= MAX_HASHED
    }

    /// The next block that may have to be copied.
    fn next_block(&self, tree: &Tree) -> Result<u64> {
        if self.is_whole() {
            return Ok(self.offset);
        }
        let id = self.file.id();
        let data_from =
            |offset| self.file.node.next_data(offset).map(|data| data.map_or(u64::MAX, |at| at / BLOCK * BLOCK));
        let next = tree.log.next_own_block(id, self.offset)?.min(data_from(self.offset.max(self.imaged_to))?);
        let mut offset = self.offset;
        while offset < next
            && let Some(Span { range, copied_by, .. }) = tree.log.own_span(id, offset..next)?
        {
            let start = range.start.max(offset);
            offset = if copied_by.is_some() { start } else { data_from(start)? };
            if offset < range.end {
                return Ok(offset.min(next));
            }
            offset = range.end;
        }
        Ok(next)
    }

    /// The first range within `range` that an adopted copy has already.
    fn adopted(&self, tree: &Tree, range: Range<u64>) -> Result<Option<Range<u64>>> {
        let limit = if self.adopts { usize::MAX } else { 0 };
        let spans = tree.log.spans(self.file.id(), range, limit, |owner| owner.xid == tree.view.xid())?;
        Ok(spans.into_iter().find(|span| span.copied_by.is_some()).map(|span| span.range))
    }

    /// Notes the start of `range`, as far as it is all data or all a hole. A reflink can leave a hole within a span.
    fn adopt(&mut self, copy: &Handle, Range { start, end }: Range<u64>) -> Result<()> {
        let data = copy.next_data(start)?.map_or(end, |data| data.min(end));
        let (list, end) =
            if data > start { (&mut self.holes, data) } else { (&mut self.data, copy.next_hole(start)?.min(end)) };
        extend(list, start..end);
        (self.offset, self.differs) = (end, true);
        Ok(())
    }

    /// The adopted copy, or a nameless file.
    fn open_copy(&mut self, tree: &Tree, dirty: &mut Dirty) -> Result<Handle> {
        if let Sink::File(Some(copy)) = &self.sink {
            return Ok(copy.clone());
        }
        let dir = papers(tree.files, tree.view.xid(), dirty)?;
        let copy = match self.adopts {
            true => dir.node.lookup(name_of_copy(self.file.id()).as_bytes())?.0.open(true),
            false => dir.node.make_file(0o600),
        }?;
        self.sink = Sink::File(Some(copy.clone()));
        Ok(copy)
    }

    /// Whether a block of zeros is a hole, for a reader of `tree`. Blocks are asked for in order, so `hole_end` can
    /// remember how far the last hole on the disk goes.
    fn is_hole(&self, tree: &Tree, block: u64, hole_end: &Cell<u64>) -> Result<bool> {
        let id = self.file.id();
        if let Some(image) = tree.log.before_image(Key::Block(id, block))? {
            return Ok(BlockImage::decode(&image)?.0.is_none());
        }
        match tree.log.spans(id, block..block + 1, 1, |owner| tree.log.is_anothers_change(owner))?.pop() {
            Some(span) => Ok(span.copied_by.is_none()),
            None => {
                if block >= hole_end.get() {
                    hole_end.set(self.file.node.next_data(block)?.unwrap_or(u64::MAX));
                }
                Ok(block + BLOCK <= hole_end.get())
            }
        }
    }

    /// Copies one chunk. Returns whether there is nothing left to copy.
    pub(super) fn advance(&mut self, tree: &Tree, dirty: &mut Dirty) -> Result<bool> {
        let start = self.next_block(tree)?;
        if start >= self.size || self.differs && matches!(self.sink, Sink::Nothing) {
            return Ok(true);
        }
        let end = match self.adopted(tree, start..start + CHUNK)? {
            Some(adopted) if adopted.start <= start => {
                let copy = self.open_copy(tree, dirty)?;
                self.adopt(&copy, start..adopted.end.min(self.size))?;
                return Ok(self.offset >= self.size);
            }
            adopted => adopted.map_or(start + CHUNK, |adopted| adopted.start),
        };
        let original = tree.without_own_changes();
        let versions = if self.outcome == Outcome::Committed { [&original, tree] } else { [tree, &original] };
        let read = |tree: &Tree| {
            let read = || Committed { tree }.read_file(&self.file, start, (end - start) as usize);
            tree.with_permissions_lifted(&[&self.file], read).map(|(bytes, _)| bytes)
        };
        let (displaced, other) = (read(versions[0])?, read(versions[1])?);
        let hole_end = Cell::new(0);
        // The ranges are recorded in `self` only after every write has succeeded, so that a failed step can be tried
        // again.
        let (mut data, mut holes, mut differs, mut others) =
            (Vec::new(), Vec::new(), false, other.chunks(BLOCK as usize));
        for (block, bytes) in (start..).step_by(BLOCK as usize).zip(displaced.chunks(BLOCK as usize)) {
            let (other, range) = (others.next().unwrap_or_default(), block..block + bytes.len() as u64);
            let is_hole = |tree, bytes: &[u8]| {
                Ok::<_, crate::Error>(bytes.iter().all(|&byte| byte == 0) && self.is_hole(tree, block, &hole_end)?)
            };
            let (is_hole, was_hole) = (is_hole(versions[0], bytes)?, other.is_empty() || is_hole(versions[1], other)?);
            let is_same = is_hole == was_hole && (is_hole || bytes == other);
            differs |= !is_same;
            if !is_hole && (self.is_whole() || !is_same) {
                extend(&mut data, range);
            } else if !is_same && !self.is_whole() {
                extend(&mut holes, range);
            }
        }
        let part = |range: &Range<u64>| &displaced[(range.start - start) as usize..(range.end - start) as usize];
        if let Sink::Manifest(bytes) = &mut self.sink {
            data.iter().for_each(|range| bytes.extend_from_slice(part(range)));
        } else if matches!(self.sink, Sink::File(_)) && !data.is_empty() {
            let copy = self.open_copy(tree, dirty)?;
            dirty.began_at(tree.files.syncer.failures());
            data.iter().try_for_each(|range| copy.write_at(part(range), range.start))?;
        }
        data.iter().for_each(|range| self.hasher.write(part(range)));
        data.into_iter().for_each(|range| extend(&mut self.data, range));
        holes.into_iter().for_each(|range| extend(&mut self.holes, range));
        (self.offset, self.differs) = (end, self.differs || differs);
        Ok(self.offset >= self.size)
    }

    /// Gives the copy its name. `None` if the two versions are the same.
    pub(super) fn finish(&self, tree: &Tree, dirty: &mut Dirty) -> Result<Option<Copied>> {
        if !self.differs {
            return Ok(None);
        }
        let (mut path, mut files) = (String::new(), None);
        if let Sink::File(Some(copy)) = &self.sink {
            let dir = papers(tree.files, tree.view.xid(), dirty)?;
            let copy = dir.entry(b"", copy.clone(), copy.stat()?);
            let name = if self.adopts { name_of_copy(self.file.id()) } else { format!("bytes.{}", copy.id()) };
            tree.files.touch_written(dirty, &copy);
            if !self.adopts {
                dir.node.link(name.as_bytes(), &*copy.node)?;
            }
            (path, files) = (format!("{PAPERS}/{name}"), Some([self.file.clone(), copy]));
        }
        let old_bytes = OldBytes {
            path,
            is_whole: self.is_whole(),
            data: self.data.clone(),
            holes: self.holes.clone(),
            digest: (!self.adopts).then(|| self.hasher.finish_128()),
            is_mixed: self.is_mixed,
        };
        let inline = if let Sink::Manifest(bytes) = &self.sink { Some(bytes.clone()) } else { None };
        Ok(Some(Copied { old_bytes, inline: inline.filter(|bytes| !bytes.is_empty()), files }))
    }
}
