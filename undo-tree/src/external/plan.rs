//! Logging what undo needs of a change that another process is about to make.

use rustix::io::Errno;
use undo_disk::{Id, Obj, bytes_of};
use undo_format::attributes::Extent;
use undo_format::image::Image;
use undo_format::key::{self, Key, Mtimes, Role};
use undo_state::FileType;

use super::contents::Leave;
use super::{Request, Subject};
use crate::error::errno;
use crate::namespace::walk::{Parent, Split, Target};
use crate::write::Plannable;
use crate::write::names::free;
use crate::write::planner::{Cursor, Planned, Planner};
use crate::write::step::Step;
use crate::{Error, Result};

impl Plannable for Request {
    const IS_EXTERNAL: bool = true;

    fn plan<'o>(&'o self, planner: &Planner, cursor: &mut Cursor) -> Planned<'o> {
        match self {
            Request::Apply(op) => planner.plan(op, cursor),
            Request::Discard(op, file) => {
                planner.plan(op, cursor)?.map(|step| planner.discarding(step, Id::new(file.ino, file.born))).transpose()
            }
            Request::Announce { name, target } => {
                planner.announce(Split::new(&name.path)?, name.parent, target.as_deref().map(bytes_of))
            }
            Request::Vacate(path) => planner.vacate(planner.resolve(path)?),
            Request::Adopt { name, made, is_dir } => {
                planner.note_birth(made.born);
                planner.adopt(Split::new(&name.path)?, name.parent, Id::new(made.ino, made.born), *is_dir)
            }
            Request::Retract(name) => planner.retract(Split::new(&name.path)?, name.parent).map(|()| None),
            Request::Await(subject) => planner.await_file(&planner.subject(subject)?).map(|()| None),
            Request::Expose(subject, extent) => planner.expose(&planner.subject(subject)?, extent, cursor),
            Request::Share(file) => planner.share(Id::new(file.ino, file.born)),
            Request::Contest(_) | Request::Vouch(..) | Request::Resume(..) | Request::LogAhead { .. } => Ok(None),
            Request::Flush => planner.only_flush(),
            Request::KeepMtimes(keeps) => planner.choose_mtimes(Mtimes::keeping_old(*keeps)),
            Request::Built(file) => planner.mark_built(*file).map(|()| None),
        }
    }

    fn blame(&self, index: usize, cause: Error) -> Error {
        match self {
            Request::Apply(op) | Request::Discard(op, _) => op.blame(index, cause),
            Request::Announce { name, .. } | Request::Adopt { name, .. } | Request::Retract(name) => {
                cause.at(&name.path)
            }
            Request::Vacate(path) | Request::Await(Subject::Path(path)) | Request::Expose(Subject::Path(path), _) => {
                cause.at(path)
            }
            Request::Await(_)
            | Request::Expose(..)
            | Request::Share(_)
            | Request::Contest(_)
            | Request::Vouch(..)
            | Request::Resume(..)
            | Request::KeepMtimes(_)
            | Request::LogAhead { .. }
            | Request::Flush
            | Request::Built(_) => cause,
        }
    }
}

impl Planner<'_> {
    /// The directory of a name that the caller fills itself. It must be the very one that the caller has open.
    fn callers_directory(&self, split: Split, ino: u64) -> Result<Obj> {
        // Locks bind only transactions. Another program may have replaced the directory since it was last resolved.
        // The inode number shows that, so any shortcut is safe.
        match self.find_parent_sharing(split, 1) {
            Ok(Parent::Found(dir)) if dir.stat.ino == ino => return Ok(dir),
            Err(error @ Error::Engine(_)) => return Err(error),
            _ => {}
        }
        self.parents.borrow_mut().clear();
        match self.find_parent(split)? {
            Parent::Found(dir) if dir.stat.ino == ino => Ok(dir),
            _ => errno(Errno::STALE),
        }
    }

    /// [`Planner::is_fresh`], remembered from one request to the next.
    fn is_fresh_directory(&self, dir: &Obj) -> Result<bool> {
        let is_fresh = self.parents.borrow().fresh == Some(dir.id()) || self.is_fresh(dir.id())?;
        self.parents.borrow_mut().fresh = is_fresh.then(|| dir.id());
        Ok(is_fresh)
    }

    fn announce<'o>(&self, split: Split, parent: u64, text: Option<&[u8]>) -> Planned<'o> {
        let dir = self.callers_directory(split, parent)?;
        let is_fresh = self.is_fresh_directory(&dir)?;
        // No other transaction can enter a fresh directory, so the name is still as the caller has seen it.
        if !is_fresh || split.name.is_empty() {
            free(split.finish(self, Parent::Found(dir.clone()))?, true)?;
        }
        if !is_fresh {
            self.plan.lock(&Key::Command(self.plan.xid()).encode())?;
        }
        match text {
            None if is_fresh => self.plan.lock(&key::blanket_announcement(self.plan.xid()))?,
            _ => self.log_announcement(&dir, split.name, text)?,
        }
        Ok(Some(Step::Allow { obj: dir, name: Some(split.name.into()) }))
    }

    /// The name's image is that of the removal. Undo empties the name before it puts the older object back.
    fn vacate<'o>(&self, target: Target) -> Planned<'o> {
        let (dir, name) = (target.dir.clone(), target.name.clone());
        let step = self.unlink(target)?;
        self.plan.lock(&Key::Command(self.plan.xid()).encode())?;
        self.note_filling(&dir, &name)?;
        self.plan.annotate(&self.announcement(dir.slot(&name)), Id::announced(None).encode()).map(|()| step)
    }

    fn adopt<'o>(&self, split: Split, parent: u64, id: Id, is_dir: bool) -> Planned<'o> {
        let dir = self.callers_directory(split, parent)?;
        // The identity comes first. Without it, undo would take the occupant of a logged name for another program's.
        if !self.end_announcement(&dir, split.name, || self.log_made_at(dir.slot(split.name), id, is_dir))? {
            // An object that was not announced may be an older one, whose past undo must keep.
            return Err(crate::Error::Invalid("it was not announced"));
        } else if !is_dir {
            self.tree.note_made_by_command(id);
        }
        Ok(Some(Step::Adopt(dir, split.name.into())))
    }

    fn retract(&self, split: Split, parent: u64) -> Result<()> {
        self.end_announcement(&self.callers_directory(split, parent)?, split.name, || Ok(())).map(drop)
    }

    /// Returns whether `name` was announced. If so it calls `first`, and leaves the name logged as one that was free.
    fn end_announcement(&self, dir: &Obj, name: &[u8], first: impl FnOnce() -> Result<()>) -> Result<bool> {
        let place = dir.slot(name);
        if self.plan.owner(&self.announcement(place))?.is_some() {
            first().and_then(|()| self.withdraw_announcement(place)).map(|()| true)
        } else if !name.is_empty() && self.is_fresh_directory(dir)? {
            first().and_then(|()| self.save_slot(place, None, None, None)).map(|()| true)
        } else {
            Ok(false)
        }
    }

    /// An object that this transaction has stashed, under the name that it was removed from.
    fn removed(&self, id: Id) -> Result<Obj> {
        let place = self.tree.log.first_location(&key::intentions_by(id, self.plan.xid(), Role::Moved))?;
        let (Some(place), Some(obj)) = (place, self.tree.locate(id)?) else { return errno(Errno::PERM) };
        Ok(Obj { trail: undo_disk::Trail::of_place(id, place.as_place()), ..obj })
    }

    pub(super) fn subject(&self, subject: &Subject) -> Result<Obj> {
        match subject {
            Subject::Path(path) => self.resolve(path)?.existing().cloned(),
            Subject::Removed(object) => self.removed(Id::new(object.ino, object.born)),
        }
    }

    /// The choice is durable before the process goes on, since the rollback may be that of a recovery.
    fn choose_mtimes<'o>(&self, mtimes: Mtimes) -> Planned<'o> {
        for other in Mtimes::ALL.into_iter().filter(|&other| other != mtimes) {
            self.plan.unlock(&Key::Mtimes(self.plan.xid(), other).encode())?;
        }
        self.plan.lock(&Key::Mtimes(self.plan.xid(), mtimes).encode())?;
        self.only_flush()
    }

    /// A step that changes nothing, and waits until the records so far are durable.
    pub(super) fn only_flush<'o>(&self) -> Planned<'o> {
        self.owe_flush();
        Ok(Some(Step::Allow { obj: self.tree.root()?, name: None }))
    }

    fn await_file(&self, file: &Obj) -> Result<()> {
        self.access(Key::Object(file.id()))?;
        self.access_contents(file, 0..u64::MAX)
    }

    fn expose<'o>(&self, obj: &Obj, extent: &Extent, cursor: &mut Cursor) -> Planned<'o> {
        let extent = match (extent, obj.stat.kind) {
            (Extent::Content, FileType::File) => return self.save_contents(obj, 0..u64::MAX, Leave::Whole, cursor),
            (Extent::Bytes(range), FileType::File) => {
                return self.save_contents(obj, range.clone(), Leave::Part, cursor);
            }
            (Extent::Content | Extent::Bytes(_), _) => &Extent::Time,
            _ => extent,
        };
        self.save_metadata(obj, std::slice::from_ref(extent))?;
        if *extent == Extent::Time {
            self.tree.lend_mtime(obj);
        }
        Ok(Some(Step::Allow { obj: obj.clone(), name: None }))
    }
}
