//! Changes to an object that exists: its length, mode, owner, times and xattrs.

use std::os::fd::OwnedFd;

use rustix::fs::{self, Access, AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;
use undo_fs::external::{self, Extent};

use super::saved::Saved;
use super::{DONE, Request, Served, Stop};
use crate::call::{Change, Subject};
use crate::credentials::link_to;
use crate::root::Place;
use crate::stat::{Object, Stat};
use crate::sys::Reply;

impl Request<'_> {
    pub(super) fn saved(&self, stat: &Stat) -> Saved {
        if stat.device == self.root.dir.stat.device { self.saved.get(stat) } else { Saved::default() }
    }

    fn is_written(&self, file: &Stat) -> bool {
        let saved = self.saved(file);
        saved.has_content() || saved.has_writer
    }

    /// Readies `object` for a change. Returns false if it is none of the transaction's business.
    pub(super) fn expose(&mut self, object: &Object, extent: Extent) -> Served<bool> {
        if self.saved(&object.stat).covers(&extent) {
            return Ok(true);
        }
        let Some(subject) = self.subject_of(object)? else { return Ok(false) };
        if extent == Extent::Content {
            self.must_be_writable(object)?;
        }
        self.save_and_note(&subject, &object.stat, extent).map(|()| true)
    }

    /// Fails unless the caller may write `file`, so that no file is saved for a call that is going to fail.
    pub(super) fn must_be_writable(&self, file: &Object) -> Served<()> {
        Ok(self.caller.act(|| fs::accessat(CWD, link_to(&file.fd), Access::WRITE_OK, AtFlags::EACCESS))?)
    }

    pub(super) fn save_and_note(&mut self, subject: &external::Subject, object: &Stat, extent: Extent) -> Served<()> {
        let saved = self.save(subject, object, extent.clone())?;
        if extent == Extent::Content {
            self.watchlist.forget(saved.identity());
        }
        if let Some(flag) = self.saved.get_mut(&saved).flag(&extent) {
            *flag = true;
        }
        Ok(())
    }

    pub(super) fn alter(&mut self, subject: &Subject, change: &Change) -> Served {
        let object = self.find(subject)?;
        if matches!(change, Change::Length(_)) && object.stat.kind == FileType::RegularFile {
            self.judge_truncation(&object)?;
        }
        if matches!(change, Change::Length(_) | Change::Times { .. }) {
            self.resume(&object)?;
        }
        let extent = match *change {
            Change::Irreversible => return self.refuse_inside(&object),
            Change::Length(_) if object.stat.is_dir() => return Err(Errno::ISDIR.into()),
            Change::Length(_) if object.stat.kind != FileType::RegularFile => return Err(Errno::INVAL.into()),
            Change::Length(length) if length > 0 && self.can_watch(&object)? => {
                self.await_turn(&object, true)?;
                let file = self.caller.act(|| open_to_write(&object))?;
                let identity = self.watch_file(&object)?;
                self.attend(&file, object.dir(), 1)?;
                self.save_range(identity, length as u64..u64::MAX)?;
                self.confirm_if_interruptible()?;
                return Ok(self.caller.act(|| fs::ftruncate(&file, length as u64)).map(|()| DONE)?);
            }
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
                if name == undo_disk::STORE_XATTR.as_bytes() && object.stat.is(&self.root.dir.stat) =>
            {
                return Ok(DONE);
            }
            Change::SetXattr { ref name, .. } | Change::RemoveXattr { ref name } => Extent::Xattr(name.clone()),
        };
        let is_ours = self.expose(&object, extent)?;
        let is_left_to_kernel = matches!(subject, Subject::File(_) | Subject::Descriptor(_)) && self.caller.is_alone;
        let is_file = is_ours && object.stat.kind == FileType::RegularFile;
        match change {
            Change::Length(_) if is_file => self.attend(&object.fd, object.dir(), (!is_left_to_kernel).into())?,
            Change::Times { .. } if is_file && self.is_written(&object.stat) => {
                self.attend(&object.fd, object.dir(), 0)?
            }
            _ => {}
        }
        let make = |this: &mut Self| match *subject {
            Subject::File(fd) if this.caller.is_mere_handle(fd)? => Err(Errno::BADF.into()),
            _ => Ok(this.caller.act(|| apply(&object, change)).map(|()| DONE)?),
        };
        match subject {
            _ if is_left_to_kernel => Ok(Reply::Continue),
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

fn open_to_write(file: &Object) -> rustix::io::Result<OwnedFd> {
    fs::open(link_to(&file.fd), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
}

fn apply(object: &Object, change: &Change) -> rustix::io::Result<()> {
    let link = link_to(&object.fd);
    match change {
        Change::Length(length) => fs::ftruncate(open_to_write(object)?, *length as u64),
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
