//! Restoring an object's attributes and a file's contents.
//!
//! Attributes and blocks are separate keys, restored in any order. So writing a block back leaves the attributes as it
//! found them, and only the object's own key sets the size and the old mtime.

use std::ops::Range;

use undo_disk::{BLOCK, Id, Obj, Place};
use undo_format::attributes::{Attributes, Touched};
use undo_format::image::{BlockImage, Finding, Image, ObjectImage, SpanImage, State, SystemActionImage};
use undo_format::key::{Key, Role, decode_key};
use undo_state::{FileType, Xattrs};
use undo_txn::{Cause, Undo};

use super::Restorer;
use super::discards::Life;
use crate::namespace::dirty::Dirty;
use crate::namespace::stash::Bin;
use crate::namespace::tree::Permissions;
use crate::read::old_copy::OldCopy;
use crate::undo::{Discards, Seen};
use crate::{Error, Result};

/// What a range of a file held.
#[derive(Clone, Copy)]
pub(super) enum Old<'a> {
    Hole,
    /// These bytes, and then the end of the file.
    Logged(&'a [u8]),
    /// What the transaction's [`OldCopy`] has there.
    Copied,
}

/// The range and the old contents of a block or a span.
pub(super) fn old_range(undo: &Undo) -> Result<Option<(Range<u64>, Old<'_>)>> {
    range_of(decode_key(&undo.key)?, &undo.image)
}

pub(super) fn range_of<'a>(key: Key, image: &'a [u8]) -> Result<Option<(Range<u64>, Old<'a>)>> {
    Ok(match key {
        Key::Block(_, offset) => {
            Some((offset..offset + BLOCK, BlockImage::decode(image)?.0.map_or(Old::Hole, Old::Logged)))
        }
        Key::Span(_, end) => {
            let SpanImage { start, is_copied } = Image::decode(image)?;
            Some((start..end, if is_copied { Old::Copied } else { Old::Hole }))
        }
        _ => None,
    })
}

impl Restorer<'_> {
    pub(super) fn restore_object(&self, id: Id, image: ObjectImage, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let is_to_savepoint = undo.cause() == Cause::Savepoint;
        let State::Was(was, touched) = &image.state else {
            // The purge of an aborted transaction rescues what others have put in its files and directories.
            let made = if is_to_savepoint { self.tree.locate_along(id, &[image.place])? } else { None };
            return made.map_or(Ok(()), |made| self.let_go(&made, image.place, dirty));
        };
        let Some(obj) = self.tree.locate_along(id, &[image.place])? else { return self.salvage(undo, dirty) };
        // Listing the xattrs costs more than a chmod, so it is done only if an image or a seal may be about one.
        let needs_xattrs = touched.is_none_or(|touched| !touched.xattr.is_empty())
            || self.tree.log.has_later_attributes(undo.xid)?
            || self.tree.view.transaction(undo.xid).is_some_and(|txn| txn.was_prepared);
        let present =
            if needs_xattrs { self.tree.attributes(&obj)? } else { Attributes::new(&obj.stat, Xattrs::new()) };
        let mut target = match touched {
            // A rollback to a savepoint has an image for each step, so only this step's attributes go back.
            Some(touched) if is_to_savepoint => {
                let mut target = present.clone();
                target.take_from(was, *touched);
                target
            }
            _ => self.tree.log.undone(undo.xid, id, was, *touched, present.clone())?,
        };
        let may_be_written =
            touched.is_none_or(Touched::has_contents) || self.tree.log.has_later_attributes(undo.xid)?;
        let is_file = obj.stat.kind == FileType::File;
        let is_written = || self.tree.log.has_role(id, undo.xid, Role::Written);
        if is_file && may_be_written && is_written()? {
            self.keep_bytes(&obj, target.size..u64::MAX, dirty)?;
        }
        if !is_to_savepoint {
            target.mtime = self.new_mtime(&obj, target.mtime, dirty)?.unwrap_or(target.mtime);
            self.edits().keep_attributes(&obj, &present, &target, dirty)?;
        }
        let restored = self.set_attributes(&obj, &present, &target, dirty);
        restored.and(self.tree.note_undone(&obj))
    }

    /// Keeps the bytes or the entries of `made`, which a rollback to a savepoint takes away from `place`. If they stayed
    /// in the stash, the purge of a commit would delete them.
    pub(super) fn let_go(&self, made: &Obj, place: Place, dirty: &mut Dirty) -> Result<()> {
        let (id, xid) = (made.id(), self.tree.view.xid());
        if !made.is_dir() {
            return self.discard_made(id, place, dirty);
        }
        self.rescue_entries(made, dirty)?;
        self.tree.view.mark(&Key::Intention { id, xid, role: Role::Emptied, place }.encode())
    }

    fn discard_made(&self, id: Id, place: Place, dirty: &mut Dirty) -> Result<()> {
        let (tree, files) = (self.tree, self.tree.files);
        // A command's new file is logged after its slot, so undo gets here while the file still has its name.
        if let Some((dir, made)) = tree.held_at(id, place)? {
            tree.stash(tree.view.xid(), &dir, &made, Permissions::Lifted, dirty)?;
        }
        let Some((bin, made)) = files.stash.fetch(tree.view.xid(), id, Bin::find)? else { return Ok(()) };
        let life = match self.edits().examine_made(&made)? {
            Finding::Edited if self.rescue_edit(&made, dirty)? => return Ok(()),
            finding => Life::of(finding),
        };
        files.touch(dirty, [&bin]);
        files.part::<Discards>().take(tree, [&bin, &made], life, dirty).map(drop)
    }

    fn set_attributes(&self, obj: &Obj, present: &Attributes, target: &Attributes, dirty: &mut Dirty) -> Result<()> {
        self.tree.files.touch(dirty, [obj]);
        if obj.stat.kind == FileType::File && present.size != target.size {
            let file = self.open_to_write(obj)?;
            self.tree.files.touch_written(dirty, &file);
            file.node.set_len(target.size)?;
            return self.tree.put_back(obj, obj.node.stat()?, target, false);
        }
        // `obj.stat` still holds: if reading the xattrs has lifted the mode, it has also put the mode back.
        self.tree.put_back(obj, obj.stat, target, target.xattrs == present.xattrs)
    }

    /// Rescues every entry of `dir`. A rollback to a savepoint has taken back all that the transaction put there, so
    /// what remains is another program's.
    fn rescue_entries(&self, dir: &Obj, dirty: &mut Dirty) -> Result<()> {
        for name in self.tree.with_permissions_lifted(&[dir], || Ok(dir.names()?))? {
            self.tree.lookup_own(dir, &name)?.map_or(Ok(()), |stranger| self.rescue_entry(dir, &stranger, dirty))?;
        }
        Ok(())
    }

    fn open_to_write(&self, obj: &Obj) -> Result<Obj> {
        Ok(Obj { node: self.tree.with_permissions_lifted(&[obj], || Ok(obj.node.open(true)?))?, ..obj.clone() })
    }

    /// Restores a block or a span.
    pub(super) fn restore_range(&self, id: Id, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let Some((range, old)) = old_range(undo)? else { return Ok(()) };
        let own = self.tree.log.own_image(Key::Object(id))?.filter(|_| undo.cause() == Cause::Abort);
        let own = own.as_deref().map(ObjectImage::decode).transpose()?;
        if let Some(ObjectImage { state: State::Made { .. }, .. }) = own {
            return Ok(());
        }
        let last = dirty.last_written.take().filter(|last| last.id() == id);
        let obj = match &last {
            Some(last) => Some(Obj { stat: last.node.stat()?, ..last.clone() }),
            None => self.tree.locate_along(id, own.as_ref().map(|own| own.place).as_slice())?,
        };
        let Some(obj) = obj.filter(|obj| obj.stat.nlink > 0) else { return self.salvage(undo, dirty) };
        self.keep_bytes(&obj, range.clone(), dirty)?;
        let file = if last.is_some() { obj } else { self.open_to_write(&obj)? };
        // Writing changes the mtime, and clears setuid bits and capabilities, so these are put back afterwards.
        let mut present = self.tree.attributes(&file)?;
        let size_limit = match own.map(|own| own.state) {
            Some(State::Was(was, touched)) => {
                let old = self.tree.log.undone(undo.xid, id, &was, touched, present.clone())?;
                present.mtime = self.new_mtime(&file, old.mtime, dirty)?.unwrap_or(present.mtime);
                old.size.max(present.size)
            }
            _ if undo.cause() == Cause::Savepoint => u64::MAX,
            // The object's own key is already restored, perhaps for a later transaction. No image would then repair the
            // attributes after a crash, so a system action guards them.
            _ => {
                // The file is too short if another program has cut it, or had moved it when its size was due back.
                let kept = present.size.saturating_sub(range.start) as usize;
                let is_cut_off = match old {
                    Old::Hole => false,
                    Old::Logged(old) => old.iter().skip(kept).any(|&byte| byte != 0),
                    Old::Copied => {
                        let beyond = present.size.max(range.start)..range.end;
                        let reaches_past_the_end = !beyond.is_empty();
                        let was_zero_there = || OldCopy::open(self.tree.files, undo.xid, id)?.is_zero(beyond);
                        reaches_past_the_end && !was_zero_there()?
                    }
                };
                if is_cut_off {
                    self.salvage(undo, dirty)?;
                }
                self.guard_attributes(&file, &present).map(|()| present.size)?
            }
        };
        self.tree.files.touch_written(dirty, &file);
        let written = match old {
            Old::Hole if range.start >= present.size => Ok(()),
            Old::Hole => {
                let end = range.end.min(present.size.next_multiple_of(BLOCK));
                file.node.punch_hole(range.start..end).map_err(Error::from)
            }
            Old::Logged(old) => {
                let end = (range.start + old.len() as u64).max(present.size).min(range.end).min(size_limit);
                let mut bytes = old.to_vec();
                bytes.resize(end.saturating_sub(range.start) as usize, 0);
                file.node.write_at(&bytes, range.start).map_err(Error::from)
            }
            Old::Copied => OldCopy::open(self.tree.files, undo.xid, id)
                .and_then(|copy| copy.restore(&file.node, range.start..range.end.min(size_limit))),
        };
        let put_back =
            file.node.stat().map_err(Error::from).and_then(|stat| self.tree.put_back(&file, stat, &present, false));
        // After a failure the system action may yet put the mtime back, unseen.
        put_back.inspect_err(|_| self.tree.files.part::<Seen>().lose_track(id))?;
        self.tree.note_undone(&file)?;
        dirty.last_written = Some(file);
        written
    }

    /// Has a system action hold the `present` attributes of `file`, unless the newest one does. A lift of its mode that a
    /// failure has left in force holds only the mode.
    fn guard_attributes(&self, file: &Obj, present: &Attributes) -> Result<()> {
        let newest = self.tree.view.system_action();
        let newest = newest.as_deref().map(SystemActionImage::decode).transpose()?;
        if !newest.is_some_and(|action| action.id == file.id() && action.rest.is_some()) {
            self.tree.begin_system_action(file, present.mode, Some(present.clone()))?;
        }
        Ok(())
    }

    /// Frees the space that the transaction's own output takes: in new files, past old ends, and in old holes.
    /// A file that another program has edited is left for its turn, since keeping the edit takes space.
    pub fn reclaim(&self, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let key = decode_key(&undo.key)?;
        let (Key::Object(id) | Key::Span(id, _)) = key else { return Ok(()) };
        let frees_nothing = matches!(old_range(undo)?, Some((_, Old::Copied)));
        if frees_nothing || self.edits().decide_to_leave(id)? {
            return Ok(());
        }
        let Some(first) = self.tree.log.logged_image(Key::Object(id))? else { return Ok(()) };
        let ObjectImage { place, state } = Image::decode(&first)?;
        let is_made = state == State::Made { is_dir: false };
        let is_yet_to_restore = || self.tree.log.own_change(key).map(|own| own.is_some());
        let is_written = || self.tree.log.has_role(id, undo.xid, Role::Written);
        let holds_own_output = is_made || (is_yet_to_restore()? && is_written()?);
        if !holds_own_output {
            return Ok(());
        }
        let Some(obj) = self.tree.locate_along(id, &[place])?.filter(|obj| obj.stat.kind == FileType::File) else {
            return Ok(());
        };
        let edits = self.edits();
        if edits.decide_to_leave_as_sibling(obj.trail.place())? || edits.mark_if_new_and_in_use(&obj)? {
            return Ok(());
        }
        let finding = if is_made { edits.examine_made(&obj)? } else { edits.examine(&obj)? };
        let must_give_up = || self.tree.files.part::<Discards>().must_forgo(self.tree, 0);
        let must_keep_bytes = match finding {
            Finding::Own => false,
            Finding::Unknown => !must_give_up()?,
            Finding::Edited => true,
        };
        if must_keep_bytes {
            return Ok(());
        }
        let has_foreign_link = || self.own_links(id).map(|own| obj.stat.nlink > 1 + own);
        match key {
            Key::Span(..) => self.restore_range(id, undo, dirty),
            // A link that the transaction did not make is another program's, and keeps the contents.
            _ if is_made && has_foreign_link()? => Ok(()),
            _ if is_made => {
                if finding == Finding::Unknown {
                    self.forgo(&obj)?;
                }
                let file = self.open_to_write(&obj)?;
                self.tree.files.touch_written(dirty, &file);
                Ok(file.node.set_len(0)?)
            }
            _ => self.restore_object(id, Image::decode(&first)?, undo, dirty),
        }
    }

    /// How many of the transaction's moves of a file gave it a further link.
    fn own_links(&self, id: Id) -> Result<u64> {
        let mut places = foldhash::HashSet::default();
        self.tree.log.find_location(&undo_format::key::intentions_from(id, self.tree.view.xid()), |place, _| {
            if self.tree.held_at(id, place)?.is_some() {
                places.insert(undo_disk::PlaceBuf::from(place));
            }
            Ok(None::<()>)
        })?;
        Ok((places.len() as u64).saturating_sub(1))
    }
}
