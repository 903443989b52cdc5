//! Making a new object: it is announced, made, and adopted, all before the caller can put anything in it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::{Errno, Result};
use undo_fs::Op;

use super::alter::Saved;
use super::{DONE, Request, Served, Stop};
use crate::call::{At, New};
use crate::credentials::link_to;
use crate::resolve::{Entry, Walk};
use crate::root::Stat;
use crate::sys::Reply;

impl Request<'_> {
    pub(super) fn make(&mut self, at: &At, new: &New) -> Served {
        match self.make_entry(at, new) {
            Err(Stop::Fail(Errno::EXIST)) if matches!(new, New::Socket) => Err(Errno::ADDRINUSE.into()),
            made => made,
        }
    }

    fn make_entry(&mut self, at: &At, new: &New) -> Served {
        match *new {
            New::Symlink { ref target } if target.is_empty() => return Err(Errno::NOENT.into()),
            New::Node { mode, .. } => node_kind(mode).map(drop)?,
            _ => {}
        }
        let entry = Walk::new(self.caller, at).entry()?;
        self.must_be_free(&entry, matches!(new, New::Dir { .. }))?;
        let Some(path) = self.path_of(&entry)? else { return Ok(Reply::Continue) };
        let (dir, name) = (&entry.dir.fd, &entry.name[..]);
        match *new {
            New::Dir { mode } => self.create(&entry, &path, mode, None, |mode| fs::mkdirat(dir, name, mode)),
            New::Node { mode, device } => {
                let kind = node_kind(mode)?;
                self.create(&entry, &path, mode, None, |mode| fs::mknodat(dir, name, kind, mode, device.into()))
            }
            New::Symlink { ref target } => {
                self.create(&entry, &path, 0, Some(target), |_| fs::symlinkat(&target[..], dir, name))
            }
            // Only the caller has the socket. Its file holds no data, so undo knows it by the announcement alone.
            New::Socket => return self.announce(&entry, &path, None).map(|()| Reply::Continue),
        }?;
        Ok(DONE)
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

    /// Call it only for a name that has just been seen to be free.
    fn announce(&mut self, entry: &Entry, path: &Path, target: Option<&[u8]>) -> Served<()> {
        let target = target.map(|text| OsStr::from_bytes(text).into());
        match self.attempt(Op::Announce { path: path.into(), parent: entry.dir.stat.ino, target }) {
            Err(Stop::Fail(Errno::STALE)) => Err(Stop::Again),
            announced => announced,
        }
    }

    /// Has `fill` make something at `entry`, as the caller, with the mode that it is given. `target` is a symlink's.
    pub(super) fn create<T>(
        &mut self,
        entry: &Entry,
        path: &Path,
        mode: u32,
        target: Option<&[u8]>,
        fill: impl FnOnce(Mode) -> Result<T>,
    ) -> Served<T> {
        let (mode, withheld) = self.masked(entry, mode & 0o7777)?;
        self.announce(entry, path, target)?;
        let made = self.caller.act(|| fill(Mode::from_bits_retain(mode)))?;
        // From here on an error would leave an object that the caller does not know of.
        let fatal = |cause: io::Error| Stop::Fatal(io::Error::other(format!("{path:?}: {cause}")));
        let mut settle = || {
            let stat = Stat::at(&entry.dir.fd, &entry.name[..])?.ok_or(Errno::NOENT)?;
            self.txn.attempt(&Op::Adopt {
                path: path.into(),
                parent: entry.dir.stat.ino,
                ino: stat.ino,
                born: stat.born,
                is_dir: stat.is_dir(),
            })?;
            if withheld != 0 {
                let mode = Mode::from_bits_retain(stat.mode | withheld);
                fs::chmodat(&entry.dir.fd, &entry.name[..], mode, AtFlags::empty())?;
            }
            Ok(stat.ino)
        };
        let ino = settle().map_err(fatal)?;
        self.saved.insert(ino, Saved::MADE);
        Ok(made)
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
