//! Opening a file to write it, or to make it.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use undo_fs::Op;
use undo_fs::external::Extent;

use super::{Request, Served, Stop};
use crate::call::Open;
use crate::credentials::link_to;
use crate::resolve::{Entry, Found, Last, STICKY, Walk};
use crate::root::Place;
use crate::stat::Object;
use crate::sys::Reply;

/// The major number of `/dev/null`, `/dev/zero` and their like, which are the same to whoever opens them.
const MEMORY_DEVICES: u32 = 1;

impl Request<'_> {
    pub(super) fn open(&mut self, open: &Open) -> Served {
        let (creates, must_be_new) =
            (open.flags.contains(OFlags::CREATE), open.flags.contains(OFlags::CREATE | OFlags::EXCL));
        let follows = !must_be_new && !open.flags.contains(OFlags::NOFOLLOW);
        match Walk::new(self.caller, &open.at).restricted(open.resolve, follows)?.find(Last { follows, creates })? {
            Found::Object(_) if must_be_new => Err(Errno::EXIST.into()),
            Found::Object(object) => self.open_existing(&object, open.flags),
            Found::Nothing(entry) if creates => self.open_new(&entry, open),
            Found::Nothing(_) => Err(Errno::NOENT.into()),
        }
    }

    fn open_existing(&mut self, object: &Object, flags: OFlags) -> Served {
        if flags.contains(OFlags::TMPFILE) && matches!(self.place_of(object)?, Place::Home | Place::Removed) {
            return Err(Errno::PERM.into());
        } else if flags.contains(OFlags::DIRECTORY) {
            // Wherever its path leads, it opens no file that has a name. An `O_TMPFILE` is no change until it is linked.
            return Ok(Reply::Continue);
        }
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        let is_ours = match object.stat.kind {
            FileType::RegularFile if writes || flags.contains(OFlags::TRUNC) => self.expose(object, Extent::Content)?,
            FileType::RegularFile => self.place_of(object)? != Place::Outside,
            FileType::Fifo if writes => false,
            FileType::CharacterDevice if object.stat.driver == MEMORY_DEVICES => false,
            // Such an open may wait for long, or depend on who makes it, as that of `/dev/tty` does.
            FileType::Fifo | FileType::CharacterDevice | FileType::BlockDevice => return self.let_continue(&[]),
            FileType::Directory => return Err(Errno::ISDIR.into()),
            FileType::Symlink => return Err(Errno::LOOP.into()),
            FileType::Socket | FileType::Unknown => false,
        };
        // Only the kernel knows whether `fs.protected_regular` and `fs.protected_fifos` refuse it.
        let is_in_sticky_dir = object.found_at.as_ref().is_some_and(|entry| entry.dir.stat.mode & STICKY != 0);
        if is_ours {
            self.reopen(object, flags)
        } else if flags.contains(OFlags::CREATE)
            && is_in_sticky_dir
            && self.caller.credentials()?.uid != object.stat.uid
        {
            self.let_continue(&[])
        } else {
            self.pass(object, &[], |this| this.reopen(object, flags))
        }
    }

    fn reopen(&mut self, object: &Object, flags: OFlags) -> Served {
        let own_flags = flags.difference(OFlags::EXCL | OFlags::NOFOLLOW | OFlags::CREATE) | OFlags::CLOEXEC;
        match self.caller.act(|| fs::open(link_to(&object.fd), own_flags | OFlags::NONBLOCK, Mode::empty())) {
            // The supervisor cannot wait for a lease's holder or a FIFO's reader, since it may have to serve them first.
            Err(Errno::AGAIN) => self.let_continue(&[]),
            Err(Errno::NXIO) if object.stat.kind == FileType::Fifo => self.let_continue(&[]),
            opened => {
                let file = opened?;
                fs::fcntl_setfl(&file, flags)?;
                self.hand_over(file, flags)
            }
        }
    }

    fn open_new(&mut self, entry: &Entry, open: &Open) -> Served {
        match self.path_of(entry)? {
            Some(path) => self.create_file(entry, Some(&path), open),
            None => self.pass(&entry.dir, &[], |this| this.create_file(entry, None, open)),
        }
    }

    /// `path` is `None` outside the root.
    fn create_file(&mut self, entry: &Entry, path: Option<&Path>, open: &Open) -> Served {
        let (dir, name, flags) = (&entry.dir.fd, &entry.name[..], open.flags | OFlags::EXCL | OFlags::CLOEXEC);
        let file = match self.create(entry, path, open.mode, None, |mode| fs::openat(dir, name, flags, mode)) {
            Err(Stop::Fail(Errno::EXIST)) => return Err(Stop::Again),
            created => created?,
        };
        let handed = self.hand_over(file, open.flags);
        // The kernel would have found that out before it made the file.
        if let Err(Stop::Fail(Errno::MFILE)) = handed {
            match path {
                Some(path) => self.apply(Op::Unlink { path: path.into() })?,
                None => self.caller.act(|| fs::unlinkat(dir, name, AtFlags::empty()))?,
            }
        }
        handed
    }

    fn hand_over(&mut self, file: OwnedFd, flags: OFlags) -> Served {
        let give = || self.listener.give(self.notification, file, flags.contains(OFlags::CLOEXEC));
        Ok(Reply::Return(if self.caller.is_alone { self.affinity.together(give) } else { give() }?))
    }
}
