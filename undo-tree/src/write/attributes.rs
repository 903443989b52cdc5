//! Planning a change to an object's attributes.

use rustix::io::Errno;
use undo_disk::{Id, Obj, STORE_XATTR};
use undo_format::attributes::{Attributes, Extent, Touched};
use undo_format::image::{Image, ObjectImage, State};
use undo_format::key::{Key, Role};
use undo_state::{FileType, Xattrs};
use undo_txn::{Phase, Xid};

use super::planner::Planner;
use super::step::{Change, Step};
use crate::Result;
use crate::error::errno;
use crate::namespace::walk::{Guide, Target};
use crate::read::versions::Versions;

impl Planner<'_> {
    pub fn alter<'o>(&self, target: Target, change: Change<'o>) -> Result<Option<Step<'o>>> {
        let obj = target.existing()?;
        let extents = match change {
            // Whoever may write to the root's own directory can take the store away.
            Change::Mode(_) | Change::Owner(..) | Change::Xattr(..) if self.is_restricted && obj.id() == Id::ROOT => {
                return errno(Errno::PERM);
            }
            Change::Mode(_) if obj.stat.kind == FileType::Symlink => return errno(Errno::LOOP),
            Change::Owner(_, Some(gid)) if gid != obj.stat.gid && !self.files().disk.may_use_group(obj.stat.gid) => {
                self.access(Key::Object(obj.id()))?;
                // This user is not in the object's present group, so undo could not give the object back to that group.
                return errno(Errno::PERM);
            }
            Change::Xattr(name, _) if obj.id() == Id::ROOT && name == STORE_XATTR.as_bytes() => {
                return errno(Errno::PERM);
            }
            Change::Mode(_) => &[Extent::Mode][..],
            Change::Owner(Some(_), Some(_)) => &[Extent::User, Extent::Group],
            Change::Owner(Some(_), None) => &[Extent::User],
            Change::Owner(None, _) => &[Extent::Group],
            Change::Mtime(_) => &[Extent::Time],
            Change::Xattr(name, _) => &[Extent::Xattr(name.into())],
        };
        self.save_metadata(obj, extents)?;
        Ok(Some(Step::Alter(obj.clone(), change)))
    }

    /// Readies `obj` for a change of `extents`. Returns whether it is fresh, so that its contents need no images.
    pub fn save_metadata(&self, obj: &Obj, extents: &[Extent]) -> Result<bool> {
        let (is_written, is_dated) = (extents == [Extent::Content], extents == [Extent::Time]);
        if obj.is_dir() && !is_dated {
            self.outwait_users(obj)?;
        }
        let own = self.access_to_change(Key::Object(obj.id()))?.filter(|own| own.has_image());
        let first = own.map(|own| self.plan.image(&own)).transpose()?;
        let first = first.as_deref().map(ObjectImage::decode).transpose()?.map(|first| first.state);
        let is_made = matches!(first, Some(State::Made { .. }));
        self.must_be_alterable(obj, extents)?;
        self.withdraw_others_covers(obj.id())?;
        if !is_made && !is_dated && self.loses_a_bit(obj) {
            return errno(Errno::PERM);
        }
        // The file is larger than this process may write, so undo could not put the old bytes back.
        if is_written && !is_made && exceeds_file_size_limit(obj) {
            return errno(Errno::FBIG);
        }
        if is_dated {
            // An aborted writer's undo knows another program's edit by the mtime. Setting the mtime would hide such an
            // edit, so that writer's blocks are restored first.
            self.access_contents(obj, 0..u64::MAX)?;
        }
        let is_fresh = is_made && own.is_some_and(|own| self.plan.is_since_savepoint(&own));
        // The intention lock comes first: a crash must not leave an image of the size without it.
        if is_written && !is_fresh {
            self.lock_intention(obj.id(), Role::Written, obj.trail.place())?;
        }
        if is_written {
            self.files().part::<Versions>().note_write(obj.id(), self.plan.xid());
        }
        if !is_fresh {
            self.save_attributes(obj, first, extents, || self.attributes_for(obj, Touched::by(extents, &obj.stat)))?;
        }
        if obj.is_dir() {
            self.parents.borrow_mut().forget(obj);
        }
        self.pending.borrow_mut().insert(Key::Object(obj.id()).encode());
        Ok(is_fresh)
    }

    /// Whether a change would clear a setuid or setgid bit that this user cannot set again.
    fn loses_a_bit(&self, obj: &Obj) -> bool {
        let disk = &self.files().disk;
        obj.stat.mode & 0o6000 != 0 && ![0, obj.stat.uid].contains(&disk.uid())
            || obj.stat.mode & 0o2000 != 0 && !disk.may_use_group(obj.stat.gid)
    }

    /// Undo reads only the attributes that an image touches, so the other xattrs are left out.
    fn attributes_for(&self, obj: &Obj, touched: Touched) -> Result<Attributes> {
        if touched.xattr.is_empty() {
            return Ok(Attributes::new(&obj.stat, Xattrs::new()));
        }
        let mut attributes = self.tree.attributes(obj)?;
        attributes.xattrs.retain(|name, _| name == touched.xattr);
        Ok(attributes)
    }

    /// Logs the `old` values of what `extents` touch. `first` is the transaction's first image of the object, if it has one.
    pub fn save_attributes(
        &self,
        obj: &Obj,
        first: Option<State>,
        extents: &[Extent],
        old: impl Fn() -> Result<Attributes>,
    ) -> Result<()> {
        let (key, touched) = (Key::Object(obj.id()).encode(), Touched::by(extents, &obj.stat));
        let noted = || old().inspect(|old| self.note_attributes(obj, extents, old));
        let image = |attributes: Attributes| {
            ObjectImage { place: obj.trail.place(), state: State::Was(attributes, Some(touched)) }.encode()
        };
        match first {
            None => return self.plan.save_step(&key, image(noted()?)),
            Some(State::Was(_, Some(first))) if !first.covers(touched) => {
                let later = Key::Attributes { id: obj.id(), xid: self.plan.xid(), touched }.encode();
                if self.plan.owner(&later)?.is_none() {
                    self.plan.lock(&Key::HasAttributes(self.plan.xid()).encode())?;
                    self.plan.save_step(&later, noted()?.encode())?;
                }
            }
            Some(_) => {}
        }
        self.plan.save_for_savepoint(&key, || old().map(image))
    }

    /// The aborted transactions that have written to a file, and may have blocks of it still to restore.
    pub fn aborted_writers(&self, obj: &Obj) -> Result<Vec<Xid>> {
        let mut writers = Vec::new();
        for locker in if self.plan.has_aborted() { self.tree.log.lockers(obj.id())? } else { Vec::new() } {
            let is_aborted = self.plan.transaction(locker.xid).is_some_and(|txn| txn.phase == Phase::Aborted);
            writers.extend(
                (is_aborted && self.tree.log.has_role(obj.id(), locker.xid, Role::Written)?).then_some(locker.xid),
            );
        }
        Ok(writers)
    }
}

fn exceeds_file_size_limit(file: &Obj) -> bool {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|limit| file.stat.size > limit)
}
