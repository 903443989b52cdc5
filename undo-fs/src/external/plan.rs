//! Logging what undo needs of a change that another process is about to make.

use rustix::io::Errno;

use super::{Extent, Request, Subject};
use crate::disk::Handle;
use crate::error::errno;
use crate::format::image::{HoleImage, Image};
use crate::format::key::{self, BLOCK, Id, Key, Role};
use crate::namespace::object::{Obj, bytes_of};
use crate::namespace::walk::{Parent, Split};
use crate::write::Plannable;
use crate::write::content::CHUNK;
use crate::write::names::free;
use crate::write::planner::{Cursor, Planned, Planner};
use crate::write::step::Step;
use crate::{Error, FileType, Result};
use undo_txn::Owner;

/// Where the hole ends that follows every file. The transaction may have cut off a part in which it is yet to write.
const END: u64 = i64::MAX as u64 / BLOCK * BLOCK;

impl Plannable for Request {
    const IS_EXTERNAL: bool = true;

    fn plan<'o>(&'o self, planner: &Planner, cursor: &mut Cursor) -> Planned<'o> {
        match self {
            Request::Apply(op) => planner.plan(op, cursor),
            Request::Announce { name, target } => {
                planner.announce(Split::new(&name.path)?, name.parent, target.as_deref().map(bytes_of))
            }
            Request::Adopt { name, made, is_dir } => {
                planner.adopt(Split::new(&name.path)?, name.parent, Id::new(made.ino, made.born), *is_dir)
            }
            Request::Retract(name) => planner.retract(Split::new(&name.path)?, name.parent).map(|()| None),
            Request::Expose(Subject::Path(path), extent) => {
                planner.expose(planner.resolve(path)?.existing()?, extent, cursor)
            }
            Request::Expose(Subject::Removed(object), extent) => {
                planner.expose(&planner.removed(Id::new(object.ino, object.born))?, extent, cursor)
            }
        }
    }

    fn blame(&self, index: usize, cause: Error) -> Error {
        match self {
            Request::Apply(op) => op.blame(index, cause),
            Request::Announce { name, .. } | Request::Adopt { name, .. } | Request::Retract(name) => {
                cause.at(&name.path)
            }
            Request::Expose(Subject::Path(path), _) => cause.at(path),
            Request::Expose(Subject::Removed(_), _) => cause,
        }
    }
}

impl Planner<'_> {
    /// The directory of a name that the caller fills itself. It must be the very one that the caller has open.
    fn callers_directory(&self, split: Split, ino: u64) -> Result<Obj> {
        // Locks bind only transactions. Another program may have replaced the directory since it was last resolved.
        if let Parent::Found(dir) = self.find_parent(split)?
            && dir.stat.ino == ino
        {
            return Ok(dir);
        }
        self.parents.borrow_mut().clear();
        match self.find_parent(split)? {
            Parent::Found(dir) if dir.stat.ino == ino => Ok(dir),
            _ => errno(Errno::STALE),
        }
    }

    fn announce<'o>(&self, split: Split, parent: u64, text: Option<&[u8]>) -> Planned<'o> {
        let dir = self.callers_directory(split, parent)?;
        let is_fresh = self.parents.borrow().fresh == Some(dir.id()) || self.is_fresh(dir.id())?;
        self.parents.borrow_mut().fresh = is_fresh.then(|| dir.id());
        // No other transaction can enter a fresh directory, so the name is still as the caller has seen it.
        if !is_fresh || split.name.is_empty() {
            free(split.finish(self, Parent::Found(dir.clone()))?, true)?;
        }
        self.log_announcement(dir.slot(split.name), text)?;
        Ok(Some(Step::Allow { needs_flush: !is_fresh, obj: dir, name: Some(split.name.into()) }))
    }

    fn adopt<'o>(&self, split: Split, parent: u64, id: Id, is_dir: bool) -> Planned<'o> {
        let dir = self.callers_directory(split, parent)?;
        let place = dir.slot(split.name);
        // Anything else has a past that undo must keep.
        if self.plan.owner(&self.announcement(place))?.is_none() {
            return Err(crate::Error::Invalid("it was not announced"));
        }
        self.log_made_at(place, id, is_dir)?;
        self.withdraw_announcement(place)?;
        Ok(Some(Step::Adopt(dir, split.name.into())))
    }

    fn retract(&self, split: Split, parent: u64) -> Result<()> {
        self.withdraw_announcement(self.callers_directory(split, parent)?.slot(split.name))
    }

    /// An object that this transaction has stashed, under the name that it was removed from.
    fn removed(&self, id: Id) -> Result<Obj> {
        let place = self.tree.log.first_location(&key::intentions_by(id, self.plan.xid(), Role::Moved))?;
        let (Some(place), Some(obj)) = (place, self.tree.locate(id)?) else { return errno(Errno::PERM) };
        Ok(Obj { trail: crate::namespace::object::Trail::of_place(id, place.as_place()), ..obj })
    }

    fn expose<'o>(&self, obj: &Obj, extent: &Extent, cursor: &mut Cursor) -> Result<Option<Step<'o>>> {
        let is_content = *extent == Extent::Content && obj.stat.kind == FileType::File;
        let extent = if *extent == Extent::Content && !is_content { &Extent::Time } else { extent };
        if is_content && cursor.done == 0 {
            self.access(Key::Object(obj.id()))?;
            self.access_contents(obj, 0..u64::MAX)?;
        }
        let is_fresh = self.save_metadata(obj, std::slice::from_ref(extent))?;
        if !is_content || is_fresh {
            return Ok(Some(Step::Allow { obj: obj.clone(), name: None, needs_flush: !is_fresh }));
        }
        let reader = self.reader(obj)?;
        let note = Key::Intention { id: obj.id(), xid: self.plan.xid(), role: Role::Exposed, place: obj.trail.place() };
        let own = self.access(note)?;
        if !own.is_some_and(|own| self.plan.is_since_savepoint(&own)) {
            let is_exposed = self.is_exposed(obj)?;
            // After the first time, only a savepoint needs the contents again.
            if !is_exposed || self.plan.has_savepoint() {
                cursor.done = self.save_part(obj, &reader, cursor.done, is_exposed)?;
                cursor.has_more = cursor.done < END;
            }
            if cursor.has_more {
                return Ok(None);
            }
            self.plan.lock(&note.encode())?;
        }
        Ok(Some(Step::Allow { obj: Obj { node: reader, ..obj.clone() }, name: None, needs_flush: true }))
    }

    /// Logs a batch's worth of the file from `offset`: each block of data, and each hole as one. Returns where it ends.
    ///
    /// No first image of a hole covers one of a block that has other contents, so they can be restored in any order.
    fn save_part(&self, obj: &Obj, reader: &Handle, mut offset: u64, is_exposed: bool) -> Result<u64> {
        let (id, is_own) = (obj.id(), |owner: &Owner| owner.xid == self.plan.xid());
        let start = self.plan.logged_bytes();
        for _ in 0..CHUNK / BLOCK {
            if offset >= END || self.plan.logged_bytes() - start >= CHUNK {
                break;
            }
            let data = reader.next_data(offset)?.map_or(END, |data| data / BLOCK * BLOCK);
            if data == offset {
                let end = reader.next_hole(offset)?.max(offset + 1).next_multiple_of(BLOCK).min(offset + CHUNK);
                self.save_blocks(obj, reader, offset..end, is_exposed)?;
                offset = end;
                continue;
            }
            let hole = Key::Hole(id, data).encode();
            self.plan.save_for_savepoint(&hole, || Ok(HoleImage(offset).encode()))?;
            let mut end = data;
            if let Some((logged, _)) = self.tree.log.holes(id, offset..offset + 1, 1, is_own)?.pop() {
                end = end.min(logged.end);
            } else if !is_exposed {
                let next = self.plan.scan(&key::blocks_of(id), &Key::Block(id, offset).encode(), 1, is_own)?.pop();
                if let Some(Key::Block(_, block)) = next.as_ref().and_then(|(key, _)| Key::decode(key)) {
                    end = end.min(block);
                }
                if end > offset {
                    self.plan.save_step(&Key::Hole(id, end).encode(), HoleImage(offset).encode())?;
                }
            }
            offset = end.max(offset + BLOCK);
        }
        Ok(offset)
    }
}
