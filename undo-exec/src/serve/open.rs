//! Opening a file to write it, or to make it.

use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use undo_fs::{Extent, Op};

use super::{Request, Served, Stop};
use crate::call::Open;
use crate::credentials::link_to;
use crate::resolve::{Entry, Found, Last, Walk};
use crate::root::{Object, Place};
use crate::sys::Reply;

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
        if flags.contains(OFlags::TMPFILE) {
            // Such a file is no change until it is linked.
            return match self.place_of(object)? {
                Place::Home | Place::Removed => Err(Errno::PERM.into()),
                Place::Outside | Place::Inside(_) => Ok(Reply::Continue),
            };
        } else if object.stat.kind != FileType::RegularFile || flags.contains(OFlags::DIRECTORY) {
            return Ok(Reply::Continue);
        }
        let is_ours = match flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
            true => self.expose(object, Extent::Content)?,
            false => self.place_of(object)? != Place::Outside,
        };
        if !is_ours {
            return Ok(Reply::Continue);
        }
        // The supervisor cannot wait for a lease to be broken, since it may have to serve the holder first.
        let own_flags = flags.difference(OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW) | OFlags::CLOEXEC;
        match self.caller.act(|| fs::open(link_to(&object.fd), own_flags | OFlags::NONBLOCK, Mode::empty())) {
            Err(Errno::AGAIN) => Ok(Reply::Continue),
            opened => {
                let file = opened?;
                fs::fcntl_setfl(&file, flags)?;
                self.hand_over(file, flags)
            }
        }
    }

    fn open_new(&mut self, entry: &Entry, open: &Open) -> Served {
        let Some(path) = self.path_of(entry)? else { return Ok(Reply::Continue) };
        let flags = open.flags | OFlags::EXCL | OFlags::CLOEXEC;
        let create = |mode| fs::openat(&entry.dir.fd, &entry.name[..], flags, mode);
        let file = match self.create(entry, &path, open.mode, None, create) {
            Err(Stop::Fail(Errno::EXIST)) => return Err(Stop::Again),
            created => created?,
        };
        match self.hand_over(file, open.flags) {
            // The kernel would have found that out before it made the file.
            Err(Stop::Fail(Errno::MFILE)) => self.attempt(Op::Unlink { path }).and(Err(Errno::MFILE.into())),
            handed => handed,
        }
    }

    fn hand_over(&mut self, file: OwnedFd, flags: OFlags) -> Served {
        let give = || self.listener.give(self.notification, file, flags.contains(OFlags::CLOEXEC));
        Ok(Reply::Return(if self.caller.is_known_alone() { self.affinity.together(give) } else { give() }?))
    }
}
