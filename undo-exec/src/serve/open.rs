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
use crate::repeats::Answer;
use crate::resolve::{Entry, Found, Last, STICKY, Walk};
use crate::root::Place;
use crate::stat::{Object, Stat};
use crate::sys::Reply;

/// The major number of `/dev/null`, `/dev/zero` and their like, which are the same to whoever opens them.
const MEMORY_DEVICES: u32 = 1;

/// Emptying a large file takes long, so it goes in steps of about this much, with other calls in between.
const CUT_AT_ONCE: u64 = 32 << 20;

impl Request<'_> {
    fn find_to_open(&self, open: &Open) -> Served<Found> {
        let (creates, must_be_new) =
            (open.flags.contains(OFlags::CREATE), open.flags.contains(OFlags::CREATE | OFlags::EXCL));
        let follows = !must_be_new && !open.flags.contains(OFlags::NOFOLLOW);
        match Walk::new(self.caller, &open.at).restricted(open.resolve, follows)?.find(Last { follows, creates })? {
            Found::Object(_) if must_be_new => Err(Errno::EXIST.into()),
            Found::Nothing(_) if !creates => Err(Errno::NOENT.into()),
            found => Ok(found),
        }
    }

    pub(super) fn open(&mut self, open: &Open) -> Served {
        match self.find_to_open(open)? {
            Found::Object(object) => self.open_existing(&object, open.flags),
            Found::Nothing(entry) => self.open_new(&entry, open),
        }
    }

    /// Answers an `openat2` with unknown flags or fields. Only the kernel knows what those do, so the transaction
    /// cannot cover the call.
    pub(super) fn open_unknown(&mut self, open: &Open, refusal: Errno) -> Served {
        let passes = match self.find_to_open(open)? {
            Found::Object(file) if file.stat.kind == FileType::RegularFile => {
                self.place_to_change(&file)? == Place::Outside
            }
            Found::Object(object) => self.place_of(&object)? == Place::Outside,
            Found::Nothing(entry) => self.path_to_fill(&entry, false)?.is_none(),
        };
        if passes { self.let_continue(&[]) } else { Err(refusal.into()) }
    }

    fn open_existing(&mut self, object: &Object, flags: OFlags) -> Served {
        if flags.contains(OFlags::TMPFILE) && matches!(self.place_of(object)?, Place::Home | Place::Removed) {
            return Err(Errno::PERM.into());
        } else if flags.contains(OFlags::DIRECTORY) {
            // With `O_DIRECTORY` the call opens no named file, wherever its path leads. An `O_TMPFILE` is no change
            // until it is linked.
            return Ok(Reply::Continue);
        }
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        if object.stat.kind == FileType::RegularFile {
            self.judge_open(object, flags)?;
            if writes || flags.contains(OFlags::TRUNC) {
                self.resume(object)?;
            }
        }
        if object.stat.kind == FileType::RegularFile
            && writes
            && !flags.contains(OFlags::TRUNC)
            && self.can_watch(object)?
        {
            // The number is chosen after the wait, in which another thread may take one.
            self.await_turn(object, flags.contains(OFlags::WRONLY))?;
            match self.watched_number().map(|number| (number, self.open_again(object, flags))) {
                // With no watched number free, or with a lease on the file, the file is saved whole and opened
                // unwatched.
                None | Some((_, Err(Errno::AGAIN))) => {}
                Some((number, file)) => return self.hand_over_watched(object, file?, number, flags),
            }
        }
        let is_ours = match object.stat.kind {
            FileType::RegularFile if writes || flags.contains(OFlags::TRUNC) => self.expose(object, Extent::Content)?,
            FileType::RegularFile => self.place_of(object)? != Place::Outside,
            FileType::Fifo if writes => false,
            FileType::CharacterDevice if object.stat.driver == MEMORY_DEVICES => false,
            // The kernel opens these, since the open may wait for long, or depend on who makes it, as with `/dev/tty`.
            FileType::Fifo | FileType::CharacterDevice | FileType::BlockDevice => return self.let_continue(&[]),
            FileType::Directory => return Err(Errno::ISDIR.into()),
            FileType::Symlink => return Err(Errno::LOOP.into()),
            FileType::Socket | FileType::Unknown => false,
        };
        // Only the kernel knows whether `fs.protected_regular` or `fs.protected_fifos` refuses an open in a sticky
        // directory.
        let is_in_sticky_dir = object.found_at.as_ref().is_some_and(|entry| entry.dir.stat.mode & STICKY != 0);
        if is_ours && flags.contains(OFlags::TRUNC) && object.stat.size > CUT_AT_ONCE {
            self.cut_further(object, flags)
        } else if is_ours {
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

    fn open_again(&self, object: &Object, flags: OFlags) -> Result<OwnedFd, Errno> {
        self.confirm_if_interruptible()?;
        let own_flags = flags.difference(OFlags::EXCL | OFlags::NOFOLLOW | OFlags::CREATE) | OFlags::CLOEXEC;
        let file = self.caller.act(|| fs::open(link_to(&object.fd), own_flags | OFlags::NONBLOCK, Mode::empty()))?;
        fs::fcntl_setfl(&file, flags).map(|()| file)
    }

    /// One step toward an `O_TRUNC`.
    fn cut_further(&mut self, object: &Object, flags: OFlags) -> Served {
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        let Some(Ok(file)) = writes.then(|| self.open_again(object, flags - OFlags::TRUNC)) else {
            return self.reopen(object, flags);
        };
        self.attend(&file, object.dir(), 1)?;
        // A huge file is likely to be sparse, and so quick to cut. The step therefore grows with the size.
        let length = object.stat.size - CUT_AT_ONCE.max(object.stat.size / 32);
        self.caller.act(|| fs::ftruncate(&file, length))?;
        Err(Stop::Later)
    }

    fn reopen(&mut self, object: &Object, flags: OFlags) -> Served {
        let opened = self.open_again(object, flags);
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        if matches!(opened, Ok(_) | Err(Errno::AGAIN))
            && object.stat.kind == FileType::RegularFile
            && (writes || flags.contains(OFlags::TRUNC))
            && self.saved(&object.stat).has_content()
        {
            self.attend(&object.fd, object.dir(), writes.into())?;
        }
        match opened {
            // The supervisor cannot wait for a lease's holder or a FIFO's reader, since it may have to serve them first.
            Err(Errno::AGAIN) => self.let_continue(&[]),
            Err(Errno::NXIO) if object.stat.kind == FileType::Fifo => self.let_continue(&[]),
            opened => self.hand_over(opened?, None, flags.contains(OFlags::CLOEXEC)),
        }
    }

    fn open_new(&mut self, entry: &Entry, open: &Open) -> Served {
        match self.path_to_fill(entry, false)? {
            Some(path) => self.create_file(entry, Some(&path), open),
            None => self.pass(&entry.dir, &[], |this| this.create_file(entry, None, open)),
        }
    }

    /// `path` is `None` if the change passes through.
    fn create_file(&mut self, entry: &Entry, path: Option<&Path>, open: &Open) -> Served {
        let (dir, name, flags) = (&entry.dir.fd, &entry.name[..], open.flags | OFlags::EXCL | OFlags::CLOEXEC);
        self.judge_making(entry, FileType::RegularFile)?;
        let file = match self.create(entry, path, open.mode, None, |mode| fs::openat(dir, name, flags, mode)) {
            Err(Stop::Fail(Errno::EXIST)) => return Err(Stop::Again),
            created => created?,
        };
        if path.is_some() {
            self.attend(&file, Some(&entry.dir), flags.intersects(OFlags::WRONLY | OFlags::RDWR).into())?;
        }
        self.judge_open_of_new(entry, open.flags)?;
        let handed = self.hand_over(file, None, open.flags.contains(OFlags::CLOEXEC));
        // The kernel would have failed with `EMFILE` before it made the file, so the file is removed again.
        if let Err(Stop::Fail(Errno::MFILE)) = handed {
            match path {
                Some(path) => self.apply(Op::Unlink { path: path.into() })?,
                None => self.caller.act(|| fs::unlinkat(dir, name, AtFlags::empty()))?,
            }
        }
        handed
    }

    pub(super) fn hand_over(&mut self, file: OwnedFd, number: Option<i32>, closes_on_exec: bool) -> Served {
        let give = || self.listener.give(self.notification, &file, number, closes_on_exec);
        let given = if self.caller.is_alone { self.affinity.together(give) } else { give() };
        if self.listener.is_interruptible() {
            let stat = Stat::of(&file)?;
            self.opened = match given {
                Ok(fd) => Some(Answer::Given { fd: fd as i32, file: stat }),
                // Only an unwatched regular file is kept for a repeat. An open FIFO would keep its reader waiting, and
                // a watched file needs a number that is free at the repeat. Opening either twice does no harm.
                Err(Errno::NOENT | Errno::SRCH) if stat.kind == FileType::RegularFile && number.is_none() => {
                    Some(Answer::Opened { file, closes_on_exec })
                }
                Err(_) => None,
            };
        }
        Ok(Reply::Return(given?))
    }
}
