//! Handing over watched descriptors, and answering the calls that use them. [`crate::watched`] has the rule.

use std::os::fd::OwnedFd;

use rustix::fs::{self, OFlags, SeekFrom};
use rustix::io::Errno;
use rustix::process::Resource;
use undo_fs::Op;
use undo_fs::external::{self, Identity, Subject};

use super::{Request, Served, Stop};
use crate::stat::{Object, Stat};
use crate::sys::{self, Reply};
use crate::watched::{Access, Data, NUMBERS};

/// A process with more descriptors might take a watched number just before the supervisor puts a file there.
const MAX_DESCRIPTORS: usize = 512;
/// The most that the supervisor writes for a caller at once.
const MAX_WRITTEN: u64 = 64 << 20;
/// The kernel's limit for the parts of a vector, and for the messages of one call.
const MAX_PARTS: u64 = 1024;
/// More than the kernel takes of control messages, or of asynchronous operations at once.
const MAX_LISTED: u64 = 1 << 20;
/// What `O_DIRECT` asks of a buffer.
const ALIGNMENT: usize = 4096;

impl Request<'_> {
    /// Whether saving `file` can wait for its first write. The store refuses some files, and must do so at their opening.
    pub(super) fn can_watch(&mut self, file: &Object) -> Served<bool> {
        // Opening a file of an overlay can part it from its other names.
        let may_be_parted =
            file.stat.links > 1 && fs::fstatfs(&file.fd)?.f_type == libc::OVERLAYFS_SUPER_MAGIC as fs::FsWord;
        Ok(file.stat.device == self.root.dir.stat.device
            && file.stat.mount == self.root.dir.stat.mount
            && !may_be_parted
            && !self.saved(&file.stat).has_content()
            && self.subject_of(file)?.is_some()
            && self.watchlist.has_room_for(file.stat.identity()))
    }

    /// Waits until other transactions are done with `file`. Call it before a watched file is opened for writing, since
    /// that would keep their undo from restoring it. A caller that `only_writes` takes the lock at once.
    pub(super) fn await_turn(&mut self, file: &Object, only_writes: bool) -> Served<()> {
        if self.watchlist.files.get(&file.stat.identity()).is_some_and(|watched| !watched.saved.is_empty()) {
            return Ok(());
        }
        let Some(Subject::Path(path)) = self.subject_of(file)? else { return Ok(()) };
        self.must_be_writable(file)?;
        let request = if only_writes {
            external::Request::Apply(Op::Lock { path: path.clone() })
        } else {
            external::Request::Await(Subject::Path(path.clone()))
        };
        match self.ask(request) {
            Ok(()) if !self.root.holds(&path, &file.stat) => Err(Stop::Again),
            Err(Stop::Fail(Errno::NOENT)) => Err(Stop::Again),
            awaited => awaited,
        }
    }

    /// A watched number that the caller can be given.
    pub(super) fn watched_number(&mut self) -> Option<i32> {
        let taken = self.caller.descriptors(MAX_DESCRIPTORS).ok()?;
        // A program that has closed a standard stream counts on getting its number.
        let is_fit = taken.starts_with(&[0, 1, 2])
            && taken.len() < MAX_DESCRIPTORS
            && sys::limit_of(self.caller.thread, Resource::Nofile).ok()? >= NUMBERS.end as u64;
        self.watchlist.free_number(&taken).filter(|_| is_fit)
    }

    /// Starts to watch `object`, once it has been opened for writing. Returns its identity, which an overlay has changed.
    pub(super) fn watch_file(&mut self, object: &Object) -> Served<Identity> {
        let file = Object::new(rustix::io::fcntl_dupfd_cloexec(&object.fd, 0)?)?;
        let identity = file.stat.identity();
        self.watchlist.add(file, object.dir());
        Ok(identity)
    }

    /// `file` is `object`, open for writing with `flags`.
    pub(super) fn hand_over_watched(&mut self, object: &Object, file: OwnedFd, number: i32, flags: OFlags) -> Served {
        let identity = self.watch_file(object)?;
        self.attend(&file, object.dir(), 1)?;
        self.watchlist.note_given(number, identity, flags.contains(OFlags::APPEND));
        let reply = self.hand_over(file, Some(number), flags.contains(OFlags::CLOEXEC))?;
        self.watchlist.closes.note_held(identity, self.caller.thread, number);
        Ok(reply)
    }

    /// Saves what a call needs. It is then left to the kernel, unless it writes at a descriptor's position.
    pub(super) fn access(&mut self, access: &Access) -> Served {
        match *access {
            Access::Write { fd, .. }
            | Access::Transfer { fd, .. }
            | Access::Reshape { fd, .. }
            | Access::StopAppending(fd)
            | Access::Duplicate(fd)
            | Access::Unseen(fd) => {
                if let Some((file, flags)) = self.identify(fd)? {
                    return self.access_file(access, file, flags);
                }
            }
            Access::Fetch(fd) => self.save_each(self.watchlist.given_as(fd).collect())?,
            Access::Send { address, count } => self.give_away(self.descriptors_sent(address, count))?,
            Access::Submit { address, count } => self.give_away(self.descriptors_written(address, count))?,
            Access::Unknown => self.give_away(Err(Errno::NOSYS))?,
            Access::Nothing => {}
        }
        Ok(Reply::Continue)
    }

    /// The watched file that `fd` can write, and its flags. If the caller may not be looked at, every file that it can
    /// be is saved instead.
    fn identify(&mut self, fd: i32) -> Served<Option<(Identity, OFlags)>> {
        let look = |stat: Stat| {
            let is_watched =
                stat.device == self.root.dir.stat.device && self.watchlist.files.contains_key(&stat.identity());
            is_watched.then(|| Ok((stat.identity(), self.caller.flags(fd)?))).transpose()
        };
        match if fd < 0 { Err(Errno::BADF) } else { self.caller.stat(fd).and_then(look) } {
            Ok(found) => Ok(found.filter(|(_, flags)| flags.intersects(OFlags::WRONLY | OFlags::RDWR))),
            Err(Errno::BADF) => Ok(None),
            Err(_) => {
                self.watchlist.forget_closed();
                self.save_each(self.watchlist.candidates(fd).collect()).map(|()| None)
            }
        }
    }

    fn save_each(&mut self, files: Vec<Identity>) -> Served<()> {
        files.into_iter().try_for_each(|file| self.save_whole(file))
    }

    /// Saves the files of descriptors that go out of sight. If those are not known, it saves every one that is open.
    fn give_away(&mut self, descriptors: Result<Vec<i32>, Errno>) -> Served<()> {
        let Ok(descriptors) = descriptors else {
            self.watchlist.forget_closed();
            return self.save_each(self.watchlist.files.keys().copied().collect());
        };
        for fd in descriptors {
            if self.watchlist.candidates(fd).next().is_some()
                && let Some((file, _)) = self.identify(fd)?
            {
                self.save_whole(file)?;
            }
        }
        Ok(())
    }

    fn access_file(&mut self, access: &Access, file: Identity, flags: OFlags) -> Served {
        let (appends, to_end) = (flags.contains(OFlags::APPEND), |offset: u64, len| offset..offset.saturating_add(len));
        let range = match *access {
            Access::Write { fd, offset, data } => match (self.parts_of(data), offset) {
                (Ok(parts), _) if total(&parts) == 0 => return Ok(Reply::Continue),
                _ if appends => Some(0..0),
                (Ok(parts), Some(offset)) => Some(to_end(offset, total(&parts))),
                (Ok(parts), None) => match self.write_at_position(fd, file, &parts)? {
                    Some(reply) => return Ok(reply),
                    None => None,
                },
                _ => None,
            },
            // The kernel refuses a transfer to a descriptor that appends, and the program then writes in another way.
            Access::Transfer { .. } if appends => Some(0..0),
            Access::Transfer { offset_at, len, .. } => (offset_at != 0)
                .then(|| self.caller.words(offset_at).ok())
                .flatten()
                .map(|[offset]| to_end(offset, len)),
            Access::Reshape { ref range, .. } => Some(range.clone()),
            Access::StopAppending(_) if !appends => return Ok(Reply::Continue),
            // The copy of an appending descriptor needs no more saved only if it is write-only: a readable one could be
            // mapped.
            Access::Duplicate(_) if appends && flags.contains(OFlags::WRONLY) => {
                self.watchlist.files.entry(file).and_modify(|watched| watched.has_unseen_appends = true);
                Some(0..0)
            }
            _ => None,
        };
        self.save_range(file, range.unwrap_or(0..u64::MAX)).map(|()| Reply::Continue)
    }

    /// Makes a write for the caller. Whoever shares the descriptor could move its position before the kernel did.
    /// `None` if the file must be saved whole instead.
    fn write_at_position(&mut self, fd: i32, file: Identity, parts: &[[u64; 2]]) -> Served<Option<Reply>> {
        let (len, is_large) = (total(parts), self.watchlist.files.get(&file).is_some_and(|file| file.is_large));
        // Where a signal can lose the reply, the call would come again and write its bytes twice.
        let can_stand_in = is_large
            && !self.listener.is_interruptible()
            && len <= MAX_WRITTEN
            && sys::limit_of(self.caller.thread, Resource::Fsize) == Ok(u64::MAX);
        let is_it = |open: &OwnedFd| Stat::of(open).is_ok_and(|stat| stat.identity() == file);
        let Some(open) = can_stand_in.then(|| self.borrow(fd)).flatten().filter(is_it) else { return Ok(None) };
        let position = fs::tell(&open)?;
        self.save_range(file, position..position.saturating_add(len))?;
        if !self.watchlist.files.contains_key(&file) {
            return Ok(Some(Reply::Continue));
        }
        let mut buffer = vec![0; len as usize + ALIGNMENT];
        let (start, mut filled) = (buffer.as_ptr().align_offset(ALIGNMENT), 0);
        let bytes = &mut buffer[start..][..len as usize];
        for &[address, len] in parts {
            if sys::read_memory(self.caller.thread, address, &mut bytes[filled..][..len as usize]).is_err() {
                return Ok(None);
            }
            filled += len as usize;
        }
        self.listener.confirm(self.notification)?;
        let written = self.caller.act(|| rustix::io::pwrite(&open, bytes, position))? as i64;
        fs::seek(&open, SeekFrom::Start(position + written as u64))?;
        Ok(Some(Reply::Return(written)))
    }

    /// Each part's address and length.
    fn parts_of(&self, data: Data) -> Result<Vec<[u64; 2]>, Errno> {
        match data {
            Data::Buffer { address, len } => Ok(vec![[address, len]]),
            Data::Vector { count, .. } if count > MAX_PARTS => Err(Errno::INVAL),
            Data::Vector { address, count } => {
                (0..count).map(|part| self.caller.words(address.wrapping_add(16 * part))).collect()
            }
        }
    }

    /// The descriptors in the `SCM_RIGHTS` of an array of `mmsghdr`, each of which starts with a `msghdr`.
    fn descriptors_sent(&self, address: u64, count: u64) -> Result<Vec<i32>, Errno> {
        const HEADER: usize = size_of::<libc::cmsghdr>();
        let rights = [libc::SOL_SOCKET, libc::SCM_RIGHTS].map(i32::to_ne_bytes);
        let mut descriptors = Vec::new();
        for message in (0..count.min(MAX_PARTS)).map(|n| address.wrapping_add(n * size_of::<libc::mmsghdr>() as u64)) {
            let [.., control, len] = self.caller.words::<6>(message)?;
            let control =
                if len == 0 { Vec::new() } else { self.caller.bytes(control, len.min(MAX_LISTED) as usize)? };
            let mut rest = &control[..];
            while let Some((&len, _)) = rest.split_first_chunk()
                && let Some(data) = rest.get(HEADER..usize::from_ne_bytes(len))
            {
                if rest[8..HEADER] == *rights.as_flattened() {
                    descriptors.extend(data.as_chunks().0.iter().map(|&fd| i32::from_ne_bytes(fd)));
                }
                rest = rest.get((HEADER + data.len()).next_multiple_of(8)..).unwrap_or_default();
            }
        }
        Ok(descriptors)
    }

    /// The descriptors that the operations in an array of pointers to `iocb` write to.
    fn descriptors_written(&self, address: u64, count: u64) -> Result<Vec<i32>, Errno> {
        /// Read, sync, sync data, poll, and read a vector.
        const HARMLESS: [u16; 5] = [0, 2, 3, 5, 7];
        let mut descriptors = Vec::new();
        for index in 0..count.min(MAX_LISTED) {
            let [operation] = self.caller.words(address.wrapping_add(8 * index))?;
            let [_, _, kind_and_descriptor] = self.caller.words(operation)?;
            if !HARMLESS.contains(&(kind_and_descriptor as u16)) {
                descriptors.push((kind_and_descriptor >> 32) as i32);
            }
        }
        Ok(descriptors)
    }
}

fn total(parts: &[[u64; 2]]) -> u64 {
    parts.iter().fold(0, |sum, [_, len]| sum.saturating_add(*len))
}
