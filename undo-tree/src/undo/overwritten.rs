//! Keeping the bytes that a rollback is about to overwrite or cut off.
//!
//! | the file's bytes are | they are copied to | undo waits until the copy is durable |
//! |---|---|---|
//! | another program's, in part | the [rescued files](super::copy) | yes |
//! | of unknown origin | the [discards](super::discards) | yes, and copies ahead so that many files share a sync |
//! | the transaction's own | the discards if there is room, unless history has them | no |
//!
//! A small file is copied whole. The copy of a large one has the displaced parts at their offsets, and holes elsewhere.
//! No part of a copy is written twice: if the file changes, or a crash comes, the rest goes to a new copy.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::io::Errno;
use undo_disk::{Handle, Id, Obj};
use undo_format::image::{Finding, Image, MAX_HASHED, ObjectImage, State};
use undo_format::key::{Key, Role, Verdict, decode_key};
use undo_state::FileType;
use undo_txn::{ChangeCursor, Xid};

use super::Restorer;
use super::content::range_of;
use super::discards::{Life, NAMED_PATH, PARTS, room_for_copies};
use super::rescue::{fill_free_name, flatten};
use super::seen::Note;
use crate::Result;
use crate::namespace::dirty::{Deferred, Dirty};
use crate::namespace::files::Files;
use crate::namespace::locations::{Lru, lru};
use crate::undo::Discards;
use crate::write::wanted::Wanted;

/// A file up to this size is copied whole. A restore that must wait for a sync copies as much around its range.
const GRAIN: u64 = 64 << 10;
/// So many bytes are copied in one hold of the latch, where each file counts as a block at least.
const STEP: u64 = 4 << 20;
/// Copying ahead ends after so many bursts of records, which may all be locks.
const MAX_BURSTS: usize = 16;
/// At most so many copies are remembered, and so can be added to. One step makes fewer.
const MAX_COPIES: usize = 4096;
/// A copy that has so many separate parts is not added to, which bounds its memory.
const MAX_PARTS: usize = 1 << 16;
/// Undo must finish, so it waits for so many copies of a file that keeps changing, and no more.
const MAX_RESTARTS: u32 = 8;

#[derive(Debug)]
struct Copy {
    life: Life,
    /// The copy's name among the discards. `None` until it has any bytes.
    name: Option<Vec<u8>>,
    is_whole: bool,
    covered: RangeSet<u64>,
    /// The batch that last added to the copy.
    batch: u64,
    restarts: u32,
}

/// The copies of one transaction.
#[derive(Debug)]
struct Copies {
    by_file: Lru<Id, Copy>,
    /// How far copying ahead has got.
    records: ChangeCursor,
    /// What the present batch has changed.
    dirty: Dirty,
    batch: u64,
    /// The batches below this one are durable.
    durable: u64,
}

#[derive(Debug)]
struct Keeper {
    copies: Mutex<Copies>,
    /// Held for a whole sync, so that batches become durable in order.
    syncing: Mutex<()>,
}

#[derive(Debug, Default)]
pub struct Keepers(Mutex<HashMap<Xid, Arc<Keeper>>>);

impl Keepers {
    fn of(&self, xid: Xid) -> Arc<Keeper> {
        let new = || {
            let (records, dirty) = Default::default();
            let copies = Copies { by_file: lru(MAX_COPIES), records, dirty, batch: 0, durable: 0 };
            Arc::new(Keeper { copies: Mutex::new(copies), syncing: Mutex::default() })
        };
        self.0.lock().entry(xid).or_insert_with(new).clone()
    }

    /// Call it when the transaction is purged.
    pub fn forget(&self, xid: Xid) {
        self.0.lock().remove(&xid);
    }
}

/// Makes the copies so far durable.
impl Deferred for Keeper {
    fn run(&self, files: &Files, _: &dyn Fn() -> bool) -> Result<()> {
        let _in_order = self.syncing.lock();
        let mut copies = self.copies.lock();
        copies.batch += 1;
        let (dirty, batch) = (std::mem::take(&mut copies.dirty), copies.batch);
        drop(copies);
        let synced = if dirty.may_be_lost(&files.syncer) { Ok(false) } else { files.sync(dirty).map(|()| true) };
        let mut copies = self.copies.lock();
        match synced {
            Ok(true) => copies.durable = batch,
            // After any failed sync the copies cannot be relied on, so the restores make new ones.
            _ => copies.by_file.clear(),
        }
        synced.map(drop)
    }
}

/// The first run of data in `range`.
fn first_data(file: &Handle, range: Range<u64>) -> Result<Option<Range<u64>>> {
    let Some(start) = file.next_data(range.start)?.filter(|&start| start < range.end) else { return Ok(None) };
    // The search for a hole can take as long as the file has extents, so a short range is spared it.
    let end = if range.end - start <= GRAIN { range.end } else { file.next_hole(start)?.clamp(start + 1, range.end) };
    Ok(Some(start..end))
}

impl Restorer<'_> {
    /// Keeps `range` of a file that the transaction has written, before undo overwrites it. It defers the restore for
    /// as long as the restore must wait for a copy.
    pub(super) fn keep_bytes(&self, file: &Obj, range: Range<u64>, dirty: &mut Dirty) -> Result<()> {
        let (files, xid) = (self.tree.files, self.tree.view.xid());
        let keeper = files.part::<Keepers>().of(xid);
        self.tree.view.needs_clean_up_after_undo();
        let copies = &mut *keeper.copies.lock();
        let finding = self.assess(file, copies)?;
        let range = range.start..range.end.min(file.stat.size).max(range.start);
        let must_wait = match finding {
            Finding::Own => self.keep_own(file, range, copies)?,
            Finding::Unknown => self.keep_unknown(file, range, copies)?,
            Finding::Edited if self.rescue_edit(file, dirty)? => false,
            // Another program keeps writing to the file, so no copy would still be current after its sync. Undo copies
            // the range to the discards, and does not wait.
            Finding::Edited => self.copy(file, range, Life::Day, copies).map(|_| false)?,
        };
        if must_wait {
            dirty.deferred = Some(keeper.clone());
            return Err(self.tree.view.defer());
        }
        Ok(())
    }

    /// Returns whether there is more to copy first.
    fn keep_own(&self, file: &Obj, range: Range<u64>, copies: &mut Copies) -> Result<bool> {
        let (files, life) = (self.tree.files, Life::WhileThereIsRoom);
        let is_in_history = !copies.by_file.contains(&file.id()) && files.history.is_keeping(self.tree.view.xid());
        let is_long = || range.end - range.start > STEP;
        let take_waiting_writers = || !files.part::<Wanted>().take().is_empty();
        // A writer that waits for the file must not pay for a long copy.
        if is_in_history || (is_long() && take_waiting_writers()) {
            return Ok(false);
        }
        match self.copy(file, range, life, copies) {
            Err(error) if files.is_out_of_space(&error) => Ok(false),
            copied => Ok(copied? >= STEP),
        }
    }

    /// Returns whether a copy must be made durable first.
    fn keep_unknown(&self, file: &Obj, range: Range<u64>, copies: &mut Copies) -> Result<bool> {
        let is_durable = |copy: &Copy| copy.batch < copies.durable;
        let covers_range = |copy: &Copy| copy.covered.gaps(&range).next().is_none();
        let is_safe = |copy: &Copy| is_durable(copy) && covers_range(copy);
        let (copy, discards) = (copies.by_file.peek(&file.id()), self.tree.files.part::<Discards>());
        if range.is_empty() || copy.is_some_and(is_safe) {
            return Ok(false);
        }
        let keeps_changing = copy.is_some_and(|copy| copy.restarts > MAX_RESTARTS);
        if discards.must_forgo(self.tree, range.end - range.start)? {
            return self.forgo(file).map(|()| false);
        }
        let room = room_for_copies(self.tree.files)?;
        if room < STEP.min(range.end - range.start) {
            return crate::error::errno(Errno::NOSPC);
        }
        let copied =
            self.copy(file, range.start / GRAIN * GRAIN..range.end.next_multiple_of(GRAIN), Life::Day, copies)?;
        self.copy_ahead(STEP.min(room).saturating_sub(copied), copies)?;
        Ok(!keeps_changing)
    }

    /// Whose bytes `file` holds. If it has changed since it was copied, the rest will go to a new copy.
    fn assess(&self, file: &Obj, copies: &mut Copies) -> Result<Finding> {
        let edits = self.edits();
        let is_stale = edits.note(file).is_some_and(|note| note.is_stale(&file.stat));
        let is_first_look = !edits.note(file).is_some_and(Note::is_undos);
        let finding = match edits.remember(file)? {
            Finding::Own if edits.reach_verdict_if_aborted(file.id())? == Verdict::Unsure => Finding::Unknown,
            finding => finding,
        };
        let life = Life::of(finding);
        let old = copies.by_file.peek(&file.id());
        let has_other_life = old.is_some_and(|old| old.life != life);
        let has_too_many_parts = old.is_some_and(|old| old.covered.len() > MAX_PARTS);
        let is_unverified = old.is_some() && is_first_look;
        if is_stale || is_unverified || has_other_life || has_too_many_parts {
            let restarts = old.filter(|_| !is_first_look).map_or(0, |old| old.restarts + u32::from(is_stale));
            copies.by_file.put(file.id(), self.new_copy(file, life, restarts)?);
        }
        Ok(finding)
    }

    fn new_copy(&self, file: &Obj, life: Life, restarts: u32) -> Result<Copy> {
        let is_all_saved = || self.tree.log.has_role(file.id(), self.tree.view.xid(), Role::Exposed);
        let (is_small, is_moderate) = (file.stat.size <= GRAIN, file.stat.size <= MAX_HASHED);
        let is_whole = is_small || (is_moderate && is_all_saved()?);
        Ok(Copy { life, name: None, is_whole, covered: RangeSet::new(), batch: 0, restarts })
    }

    /// See [`super::Edits::rescue_copy`]. Once the copy is kept for good, that version of the file is no edit any more.
    pub(super) fn rescue_edit(&self, file: &Obj, dirty: &mut Dirty) -> Result<bool> {
        let is_kept = self.edits().rescue_copy(file, dirty)?;
        if is_kept {
            self.tree.put_note(file.id(), Note::of_undo(&file.stat, Finding::Own));
        }
        Ok(is_kept)
    }

    /// Call it when a full disk leaves no way to finish undo but to drop bytes of unknown origin.
    pub(super) fn forgo(&self, file: &Obj) -> Result<()> {
        let path = self.tree.log.logged_path(file.id())?;
        tracing::warn!(?path, "the disk is full, so no copy is kept of what undo takes out of this file");
        self.tree.put_note(file.id(), Note::of_undo(&file.stat, Finding::Own));
        Ok(())
    }

    /// Copies up to a [`STEP`] of what is not yet copied of `range`. Returns the bytes that count against the step,
    /// where a file counts as a block at least.
    fn copy(&self, file: &Obj, range: Range<u64>, life: Life, copies: &mut Copies) -> Result<u64> {
        let (tree, Copies { by_file, dirty, batch, .. }) = (self.tree, copies);
        let copy = by_file.try_get_or_insert_mut(file.id(), || self.new_copy(file, life, 0))?;
        let range = if copy.is_whole { 0..u64::MAX } else { range };
        let gaps: Vec<_> = copy.covered.gaps(&range).collect();
        if gaps.is_empty() || !tree.files.part::<Discards>().admit_more(tree, life)? {
            return Ok(0);
        }
        // Copies that may go at any time are not synced.
        let dirty = if life == Life::Day { dirty } else { &mut Dirty::default() };
        let source = tree.with_permissions_lifted(&[file], || Ok(file.node.open(false)?))?;
        // Opening may have lifted the mode, which moves the ctime. That must not pass for another program's change.
        tree.note_undone(file)?;
        let (mut target, mut copied) = (None, 0);
        copy.batch = *batch;
        for mut gap in gaps {
            while copied < STEP && !gap.is_empty() {
                let data = first_data(&source, gap.start..gap.end.min(file.stat.size))?;
                let data = data.map(|data| data.start..data.end.min(data.start + STEP - copied));
                if let Some(data) = data.clone() {
                    let to = target.take().map_or_else(|| self.open_copy(file, copy, dirty), Ok)?;
                    tree.files.part::<Discards>().charge(tree.view.xid(), life, data.end - data.start);
                    to.copy_range(&*source, data.clone())?;
                    (target, copied) = (Some(to), copied + data.end - data.start);
                }
                let end = data.map_or(gap.end, |data| data.end);
                copy.covered.insert(gap.start..end);
                gap.start = end;
            }
        }
        Ok(copied.max(undo_disk::BLOCK))
    }

    fn open_copy(&self, file: &Obj, copy: &mut Copy, dirty: &mut Dirty) -> Result<Handle> {
        let (tree, files) = (self.tree, self.tree.files);
        let dir = files.part::<Discards>().dir_for(tree, copy.life, dirty)?;
        // Only a user's deletion takes a copy away.
        if let Some(found) = copy.name.as_ref().map_or(Ok(None), |name| dir.lookup(name))? {
            let open = Obj { node: found.node.open(true)?, ..found };
            files.touch_written(dirty, &open);
            return Ok(open.node);
        }
        let node = dir.node.make_file(0o600)?;
        files.touch_written(dirty, &dir.entry(b"", node.clone(), node.stat()?));
        node.set_len(file.stat.size)?;
        let path = tree.log.logged_path_within(file.id(), NAMED_PATH)?;
        let name = [&flatten(&path)[..], if copy.is_whole { b"" } else { PARTS }].concat();
        copy.name = Some(fill_free_name(&name, Id::of(&node.stat()?), |name| Ok(dir.node.link(name, &*node)?))?);
        files.part::<Discards>().charge(tree.view.xid(), copy.life, 0);
        Ok(node)
    }

    /// Copies what the next restores of a revert will have to wait for, up to `budget` bytes.
    fn copy_ahead(&self, mut budget: u64, copies: &mut Copies) -> Result<()> {
        let view = self.tree.view;
        let is_aborted = view.transaction(view.xid()).is_some_and(|txn| txn.phase == undo_txn::Phase::Aborted);
        // A writer that waits for a key must not pay for others.
        let bursts = if is_aborted && self.tree.files.part::<Wanted>().take().is_empty() { MAX_BURSTS } else { 0 };
        let mut records = copies.records;
        for _ in 0..bursts {
            let mut is_done = false;
            let walked = view.next_changes(&mut records, |key, image| {
                is_done = budget == 0 || copies.dirty.is_crowded(&*self.tree.files.disk);
                if is_done {
                    return Err(undo_txn::Error::Again.into());
                }
                if let Some((file, range)) = self.displaced_by(decode_key(key)?, &image)?
                    && self.assess(&file, copies)? == Finding::Unknown
                {
                    budget = budget.saturating_sub(self.copy(&file, range, Life::Day, copies)?);
                }
                Ok(())
            });
            copies.records = records;
            if is_done || walked.map(|()| records.is_finished() || view.is_contended())? {
                break;
            }
        }
        Ok(())
    }

    /// The file and the range that the restore of a key will overwrite, if it is yet to come.
    fn displaced_by(&self, key: Key, image: &[u8]) -> Result<Option<(Obj, Range<u64>)>> {
        let (log, xid) = (&self.tree.log, self.tree.view.xid());
        let (Key::Object(id) | Key::Block(id, _) | Key::Span(id, _)) = key else { return Ok(None) };
        let is_written = log.has_role(id, xid, Role::Written)?;
        let is_yet_to_restore = || log.own_change(key).map(|own| own.is_some());
        let will_be_overwritten =
            is_written && is_yet_to_restore()? && !log.has_made(id)? && !self.edits().decide_to_leave(id)?;
        if !will_be_overwritten {
            return Ok(None);
        }
        let first = log.logged_image(Key::Object(id))?;
        let first = first.as_deref().map(ObjectImage::decode).transpose()?;
        let file = self.tree.locate_along(id, first.as_ref().map(|first| first.place).as_slice())?;
        let range = match (range_of(key, image)?, first.map(|first| first.state)) {
            (Some((range, _)), _) => Some(range),
            (None, Some(State::Was(was, _))) => Some(was.size..u64::MAX),
            (None, _) => None,
        };
        Ok(file.filter(|file| file.stat.kind == FileType::File).zip(range))
    }
}
