//! Changes to an object that exists: its length, mode, owner, times and xattrs.

use std::path::Path;

use rustix::fs::{self, Access, AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;
use undo_fs::external::{self, Extent, Identity};

use super::{DONE, Request, Served, Stop};
use crate::call::{Change, Subject};
use crate::credentials::link_to;
use crate::root::Place;
use crate::stat::{Object, Stat};
use crate::sys::Reply;

/// How much of an object undo can already restore.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Saved {
    pub(super) is_made: bool,
    content: bool,
    time: bool,
    mode: bool,
    user: bool,
    group: bool,
}

impl Saved {
    pub(super) const MADE: Saved =
        Saved { is_made: true, content: true, time: true, mode: true, user: true, group: true };

    /// Xattrs have none: the store is asked each time.
    fn flag(&mut self, extent: &Extent) -> Option<&mut bool> {
        match extent {
            Extent::Content => Some(&mut self.content),
            Extent::Time => Some(&mut self.time),
            Extent::Mode => Some(&mut self.mode),
            Extent::User => Some(&mut self.user),
            Extent::Group => Some(&mut self.group),
            _ => None,
        }
    }

    fn covers(mut self, extent: &Extent) -> bool {
        self.is_made || self.content && *extent == Extent::Time || self.flag(extent).is_some_and(|flag| *flag)
    }
}

impl Request<'_> {
    pub(super) fn saved(&self, stat: &Stat) -> Saved {
        let saved = self.saved.get(&(stat.ino, stat.born)).filter(|_| stat.device == self.root.dir.stat.device);
        saved.copied().unwrap_or_default()
    }

    /// Readies `object` for a change. Returns false if it is none of the transaction's business.
    pub(super) fn expose(&mut self, object: &Object, extent: Extent) -> Served<bool> {
        if self.saved(&object.stat).covers(&extent) {
            return Ok(true);
        } else if object.stat.links == 0 {
            return Ok(false);
        }
        let path = match self.place_to_change(object)? {
            Place::Outside => return Ok(false),
            Place::Inside(path) => path,
            Place::Removed => {
                let removed = external::Subject::Removed(Identity { ino: object.stat.ino, born: object.stat.born });
                return self.ask(external::Request::Expose(removed, extent)).map(|()| true);
            }
            Place::Home => return Err(Errno::PERM.into()),
        };
        if extent == Extent::Content {
            // A file is not worth saving whole for a call that is going to fail.
            self.caller.act(|| fs::accessat(CWD, link_to(&object.fd), Access::WRITE_OK, AtFlags::EACCESS))?;
        }
        self.save(&path, &object.stat, extent).map(|()| true)
    }

    fn save(&mut self, path: &Path, object: &Stat, extent: Extent) -> Served<()> {
        // An overlay has now copied it up, which gives it a new birth time.
        let saved = match self.ask(external::Request::Expose(external::Subject::Path(path.into()), extent.clone())) {
            Ok(()) => self.root.find(path, object).ok_or(Stop::Again)?,
            Err(Stop::Fail(Errno::NOENT)) => return Err(Stop::Again),
            Err(stop) => return Err(stop),
        };
        if let Some(flag) = self.saved.entry((saved.ino, saved.born)).or_default().flag(&extent) {
            *flag = true;
        }
        Ok(())
    }

    pub(super) fn alter(&mut self, subject: &Subject, change: &Change) -> Served {
        let object = self.find(subject)?;
        let extent = match *change {
            Change::Irreversible => return self.refuse_inside(&object),
            Change::Length(_) if object.stat.is_dir() => return Err(Errno::ISDIR.into()),
            Change::Length(_) if object.stat.kind != FileType::RegularFile => return Err(Errno::INVAL.into()),
            Change::Length(_) => Extent::Content,
            Change::Times { .. } => Extent::Time,
            Change::Owner(_, gid)
                if self.is_one_way(&object.stat, gid) && self.place_to_change(&object)? != Place::Outside =>
            {
                return Err(Errno::PERM.into());
            }
            Change::Owner(u32::MAX, _) => Extent::Group,
            Change::Owner(_, u32::MAX) => Extent::User,
            Change::Owner(..) => self.expose(&object, Extent::Group).map(|_| Extent::User)?,
            Change::Mode(_) => Extent::Mode,
            // Programs that copy a directory's xattrs, such as `rsync -X`, must neither fail nor cut the store loose.
            Change::SetXattr { ref name, .. } | Change::RemoveXattr { ref name }
                if name == undo_fs::STORE_XATTR.as_bytes() && object.stat.is(&self.root.dir.stat) =>
            {
                return Ok(DONE);
            }
            Change::SetXattr { ref name, .. } | Change::RemoveXattr { ref name } => Extent::Xattr(name.clone()),
        };
        let is_ours = self.expose(&object, extent)?;
        let make = |this: &mut Self| match *subject {
            Subject::File(fd) if this.caller.is_mere_handle(fd)? => Err(Errno::BADF.into()),
            _ => Ok(this.caller.act(|| apply(&object, change)).map(|()| DONE)?),
        };
        match subject {
            Subject::File(_) | Subject::Descriptor(_) if self.caller.is_alone => Ok(Reply::Continue),
            _ if is_ours => self.confirm_if_interruptible().map_err(Stop::Fail).and_then(|()| make(self)),
            _ => self.pass(&object, &[], make),
        }
    }

    /// Whether undo could not give the object back to its group.
    fn is_one_way(&self, stat: &Stat, new_gid: u32) -> bool {
        ![u32::MAX, stat.gid].contains(&new_gid)
            && !self.caller.proc.own.credentials.may_give_to_group(stat.gid)
            && !self.saved(stat).is_made
    }

    fn refuse_inside(&mut self, object: &Object) -> Served {
        match self.place_to_change(object)? {
            Place::Outside => self.let_continue(&[]),
            Place::Home => Err(Errno::PERM.into()),
            Place::Inside(_) | Place::Removed => Err(Errno::OPNOTSUPP.into()),
        }
    }
}

fn apply(object: &Object, change: &Change) -> rustix::io::Result<()> {
    let link = link_to(&object.fd);
    match change {
        Change::Length(length) => {
            fs::ftruncate(fs::open(link, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, *length as u64)
        }
        Change::Mode(_) if object.stat.kind == FileType::Symlink => Err(Errno::OPNOTSUPP),
        Change::Mode(mode) => fs::chmod(link, Mode::from_bits_retain(mode & 0o7777)),
        &Change::Owner(uid, gid) => {
            let (uid, gid) =
                ((uid != u32::MAX).then(|| Uid::from_raw(uid)), (gid != u32::MAX).then(|| Gid::from_raw(gid)));
            fs::chownat(&object.fd, c"", uid, gid, AtFlags::EMPTY_PATH)
        }
        &Change::Times { access: last_access, modification: last_modification } => {
            fs::utimensat(CWD, link, &fs::Timestamps { last_access, last_modification }, AtFlags::empty())
        }
        Change::SetXattr { name, value, flags } => {
            fs::setxattr(link, &name[..], value, XattrFlags::from_bits_retain(*flags))
        }
        Change::RemoveXattr { name } => fs::removexattr(link, &name[..]),
        Change::Irreversible => Err(Errno::OPNOTSUPP),
    }
}
