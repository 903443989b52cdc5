//! Making a new object: it is announced, made, and adopted, all before the caller can put anything in it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::{Errno, Result};
use undo_fs::external::{self, Identity, Name};

use super::saved::Saved;
use super::{DONE, Request, Served, Stop};
use crate::call::{At, New};
use crate::credentials::link_to;
use crate::resolve::{Entry, Walk};
use crate::stat::Stat;

impl Request<'_> {
    pub(super) fn make(&mut self, at: &At, new: &New) -> Served {
        let kind = match *new {
            New::Symlink { ref target } if target.is_empty() => return Err(Errno::NOENT.into()),
            New::Symlink { .. } => FileType::Symlink,
            New::Node { mode, .. } => node_kind(mode)?,
            New::Dir { .. } => FileType::Directory,
        };
        let entry = Walk::new(self.caller, at).entry()?;
        let is_dir = matches!(new, New::Dir { .. });
        self.must_be_free(&entry, is_dir)?;
        let (dir, name, path) = (&entry.dir.fd, &entry.name[..], self.path_to_fill(&entry, is_dir)?);
        let path = path.as_deref();
        let make = |this: &mut Self| {
            match *new {
                New::Dir { mode } => this.create(&entry, path, mode, None, |mode| fs::mkdirat(dir, name, mode)),
                New::Node { mode, device } => {
                    this.create(&entry, path, mode, None, |mode| fs::mknodat(dir, name, kind, mode, device.into()))
                }
                New::Symlink { ref target } => {
                    path.inspect(|path| this.scope.edge.note_symlink(path));
                    this.create(&entry, path, 0, Some(target), |_| fs::symlinkat(&target[..], dir, name))
                }
            }?;
            Ok(DONE)
        };
        match (path, new) {
            (Some(_), _) => self.judge_making(&entry, kind).map_err(Stop::Fail).and_then(|()| make(self)),
            (None, New::Symlink { .. }) => self.pass(&entry.dir, &[name], make),
            (None, _) => self.pass(&entry.dir, &[], make),
        }
    }

    pub(super) fn must_be_free(&self, entry: &Entry, is_for_dir: bool) -> Served<()> {
        match self.occupant(entry)? {
            Some(_) => Err(Errno::EXIST.into()),
            None if entry.must_be_dir && !is_for_dir => Err(Errno::NOENT.into()),
            None => Ok(()),
        }
    }

    pub(super) fn occupant(&self, entry: &Entry) -> Result<Option<Stat>> {
        self.caller.act(|| Stat::at(&entry.dir.fd, &entry.name[..]))
    }

    /// Call it only for a name that has just been seen to be free, and then call [`Request::end_announcement`].
    pub(super) fn announce(&mut self, entry: &Entry, path: &Path, target: Option<&[u8]>) -> Served<()> {
        self.identify_caller()?;
        let (dir, is_shared) = (entry.dir.stat.identity(), target.is_none() && self.saved(&entry.dir.stat).is_made);
        let stands = |(known, at): &(Identity, PathBuf)| *known == dir && Some(&**at) == path.parent();
        self.listener.confirm(self.notification)?;
        let is_announced = is_shared && self.scope.announced.as_ref().is_some_and(stands);
        if is_announced || target.is_none() && self.scope.refills.claim(dir, path) {
            return Ok(());
        }
        let target = target.map(|text| OsStr::from_bytes(text).into());
        let name = Name { path: path.into(), parent: entry.dir.stat.ino };
        match self.ask_confirmed(external::Request::Announce { name, target }) {
            Err(Stop::Fail(Errno::STALE)) => return Err(Stop::Again),
            announced => announced?,
        }
        self.scope.announced = path.parent().filter(|_| is_shared).map(|at| (dir, at.into()));
        Ok(())
    }

    /// Like [`Request::announce`], for a name that is to get an object which exists already.
    pub(super) fn announce_existing(&mut self, entry: &Entry, path: &Path) -> Served<()> {
        self.announce(entry, path, None)?;
        // A rollback takes a new directory away whole, whatever records it has of the names in it.
        if !self.saved(&entry.dir.stat).is_made {
            self.txn.request(&external::Request::Flush).map_err(Stop::fatal(path))?;
        }
        Ok(())
    }

    /// Ends an announcement: the name now holds `made`, or was not filled.
    pub(super) fn end_announcement(&mut self, entry: &Entry, path: &Path, made: Option<Stat>) -> Served<()> {
        let name = Name { path: path.into(), parent: entry.dir.stat.ino };
        let request = match made {
            Some(made) => external::Request::Adopt {
                name,
                made: Identity { ino: made.ino, born: made.born },
                is_dir: made.is_dir(),
            },
            None => external::Request::Retract(name),
        };
        // The store must hear how the announcement ended, even if the caller has been killed meanwhile.
        made.map_or(Ok(()), |made| self.note_if_built(&made)).map_err(Stop::fatal(path))?;
        self.txn.request(&request).map_err(Stop::fatal(path))?;
        if let Some(made) = made {
            *self.saved.get_mut(&made) = Saved::MADE;
            self.root.ancestry.borrow_mut().arrived(&entry.dir.stat, &entry.name, &made);
        }
        Ok(())
    }

    /// Has `fill` make something at `entry`, as the caller, with the mode that it is given. `path` is `None` if the
    /// change passes through, and `target` is a symlink's.
    pub(super) fn create<T>(
        &mut self,
        entry: &Entry,
        path: Option<&Path>,
        mode: u32,
        target: Option<&[u8]>,
        fill: impl FnOnce(Mode) -> Result<T>,
    ) -> Served<T> {
        let (dir, name, (mode, withheld)) = (&entry.dir.fd, &entry.name[..], self.masked(entry, mode & 0o7777)?);
        path.map_or(Ok(()), |path| self.announce(entry, path, target))?;
        let filled = self.caller.act(|| fill(Mode::from_bits_retain(mode)));
        let look = || Stat::at(dir, name)?.ok_or(Errno::NOENT);
        if let Some(path) = path {
            let made = filled.is_ok().then(look).transpose().map_err(Stop::fatal(path))?;
            self.end_announcement(entry, path, made)?;
        }
        let filled = filled?;
        if withheld != 0 {
            let widen = || fs::chmodat(dir, name, Mode::from_bits_retain(look()?.mode | withheld), AtFlags::empty());
            match path {
                Some(path) => widen().map_err(Stop::fatal(path))?,
                None => self.caller.act(widen)?,
            }
        }
        Ok(filled)
    }

    /// `mode` under the caller's umask, and the bits of that which the supervisor's umask will withhold.
    ///
    /// A umask belongs to all of a process's threads, so the supervisor cannot take on the caller's.
    fn masked(&self, entry: &Entry, mode: u32) -> Result<(u32, u32)> {
        let (theirs, ours) = (self.caller.status()?.umask, self.caller.proc.own.umask);
        if mode & theirs == mode & ours {
            return Ok((mode, 0));
        }
        match fs::getxattr(link_to(&entry.dir.fd), c"system.posix_acl_default", &mut [0u8; 0]) {
            // A default ACL takes the place of either umask.
            Ok(_) => Ok((mode, 0)),
            Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok((mode & !theirs, mode & !theirs & ours)),
            Err(errno) => Err(errno),
        }
    }
}

fn node_kind(mode: u32) -> Result<FileType> {
    match FileType::from_raw_mode(mode) {
        _ if mode & libc::S_IFMT == 0 => Ok(FileType::RegularFile),
        FileType::Directory => Err(Errno::PERM),
        FileType::Symlink | FileType::Unknown => Err(Errno::INVAL),
        kind => Ok(kind),
    }
}
