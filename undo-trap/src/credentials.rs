//! Who a thread is, as `/proc` tells it, and acting with its access to files.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{Gid, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::path::{Arg, DecInt};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use smallvec::SmallVec;

use crate::stat::Stat;
use crate::sys;

/// What decides a thread's access to files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    gid: u32,
    groups: SmallVec<[u32; 16]>,
    capabilities: CapabilitySet,
}

impl Credentials {
    pub fn owns(&self, stat: &Stat) -> bool {
        self.uid == stat.uid || self.capabilities.contains(CapabilitySet::FOWNER)
    }

    pub fn may_give_to_group(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid) || self.capabilities.contains(CapabilitySet::CHOWN)
    }
}

#[derive(Debug)]
pub struct Status {
    pub process: u32,
    pub umask: u32,
    pub credentials: Credentials,
}

impl Status {
    fn read(file: &OwnedFd, text: &mut Vec<u8>) -> Result<Status> {
        text.clear();
        text.reserve(4096);
        // Each read generates the file's text anew, so the buffer grows until a single read takes all of it.
        while rustix::io::pread(file, rustix::buffer::spare_capacity(text), 0)? == text.capacity() {
            *text = Vec::with_capacity(4 * text.capacity());
        }
        // A thread that is exiting has no umask.
        Status::parse(text).ok_or(Errno::SRCH)
    }

    /// Parses a `status` file in one pass, so the fields must be looked up in the file's order.
    fn parse(text: &[u8]) -> Option<Status> {
        let ends = memchr::memchr_iter(b'\n', text);
        let mut lines = ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end + 1)..end]));
        let mut field = |name: &str| {
            let value = lines.find_map(|line| line.strip_prefix(name.as_bytes()))?;
            Some(str::from_utf8(value).ok()?.split_ascii_whitespace())
        };
        let umask = u32::from_str_radix(field("Umask:")?.next()?, 8).ok()?;
        let process = field("Tgid:")?.next()?.parse().ok()?;
        let (uid, gid) = (field("Uid:")?.nth(3)?.parse().ok()?, field("Gid:")?.nth(3)?.parse().ok()?);
        let groups = field("Groups:")?.map(|group| group.parse().ok()).collect::<Option<_>>()?;
        let capabilities = CapabilitySet::from_bits_retain(u64::from_str_radix(field("CapEff:")?.next()?, 16).ok()?);
        Some(Status { process, umask, credentials: Credentials { uid, gid, groups, capabilities } })
    }
}

/// An entry of a thread's directory in `/proc`. Calls come in runs from one thread, so the last stays open.
struct Kept {
    name: &'static str,
    flags: OFlags,
    last: RefCell<Option<(u32, OwnedFd)>>,
}

impl Kept {
    fn new(name: &'static str, flags: OFlags) -> Kept {
        Kept { name, flags: flags | OFlags::CLOEXEC, last: RefCell::default() }
    }

    fn with<T>(&self, proc: &OwnedFd, thread: u32, read: impl Fn(&OwnedFd) -> Result<T>) -> Result<T> {
        let mut last = self.last.borrow_mut();
        // If the kept entry fails, it is opened anew: the number may have passed to a new thread, or the thread to a
        // new owner.
        if let Some(Ok(value)) = last.as_ref().filter(|last| last.0 == thread).map(|last| read(&last.1)) {
            return Ok(value);
        }
        let entry = rustix::fs::openat(proc, format!("{thread}/{}", self.name), self.flags, Mode::empty())?;
        read(&last.insert((thread, entry)).1)
    }
}

/// `/proc`, and the supervising thread's own standing.
pub struct Proc {
    pub dir: OwnedFd,
    pub own: Status,
    pub own_descriptors: OwnedFd,
    own_capabilities: CapabilitySets,
    status: Kept,
    /// The buffer that a status is read into.
    text: RefCell<Vec<u8>>,
    descriptors: Kept,
    threads: Kept,
    name: Kept,
    is_stuck: Cell<bool>,
}

impl Proc {
    pub fn new() -> io::Result<Proc> {
        if std::fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
            return Err(io::Error::other("/proc is not mounted, or is that of another PID namespace"));
        }
        let open = |path: &str, flags| rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
        Ok(Proc {
            dir: open("/proc", OFlags::PATH)?,
            own: Status::read(&open("/proc/thread-self/status", OFlags::RDONLY)?, &mut Vec::new())?,
            own_descriptors: open("/proc/thread-self/fd", OFlags::PATH)?,
            own_capabilities: thread::capabilities(None)?,
            status: Kept::new("status", OFlags::RDONLY),
            text: RefCell::default(),
            descriptors: Kept::new("fd", OFlags::PATH),
            threads: Kept::new("task", OFlags::PATH),
            name: Kept::new("comm", OFlags::RDONLY),
            is_stuck: Cell::new(false),
        })
    }

    pub fn open(&self, link: &str) -> Result<OwnedFd> {
        rustix::fs::openat(&self.dir, link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn read(&self, path: &str) -> Result<Vec<u8>> {
        let (file, mut text) = (rustix::fs::openat(&self.dir, path, OFlags::CLOEXEC, Mode::empty())?, Vec::new());
        let read = std::fs::File::from(file).read_to_end(&mut text);
        read.map(|_| text).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }

    /// One of a thread's own files. `None` if the thread has gone, or has become one that may not be looked at.
    pub fn read_of_thread(&self, thread: u32, name: &str) -> Result<Option<String>> {
        match self.read(&format!("{thread}/task/{thread}/{name}")) {
            Err(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(None),
            text => Ok(Some(String::from_utf8_lossy(&text?).into())),
        }
    }

    /// How many other threads the process of `thread` has. This is far cheaper than reading its status.
    pub fn threads_beside(&self, thread: u32) -> Result<u32> {
        // The `task` directory has one link for each thread, the caller included, and two of its own.
        self.threads.with(&self.dir, thread, |dir| Stat::of(dir)?.links.checked_sub(3).ok_or(Errno::SRCH))
    }

    /// The kernel's short name for `thread`, with a newline, and padded with zeros.
    pub fn name(&self, thread: u32) -> Result<[u8; 16]> {
        self.name.with(&self.dir, thread, |file| {
            let mut name = [0; 16];
            rustix::io::pread(file, &mut name, 0).map(|_| name)
        })
    }

    pub fn shares_user_namespace(&self, thread: u32) -> bool {
        let namespace = |of: &str| Stat::following(&self.dir, format!("{of}/ns/user")).map(|stat| stat.ino);
        namespace(&thread.to_string()) == namespace("self")
    }

    /// Where one of this process's descriptors is now.
    pub fn path_of(&self, fd: impl AsFd) -> Result<Vec<u8>> {
        let name = DecInt::from_fd(fd);
        Ok(rustix::fs::readlinkat(&self.own_descriptors, name, Vec::new())?.into_bytes())
    }

    /// Gives `follow` a directory, and its link to what `thread`'s descriptor `fd` refers to.
    pub fn follow<T>(&self, thread: u32, fd: i32, follow: impl Fn(&OwnedFd, &CStr) -> Result<T>) -> Result<T> {
        if fd == libc::AT_FDCWD {
            return format!("{thread}/cwd").into_with_c_str(|link| follow(&self.dir, link));
        }
        let followed = self.descriptors.with(&self.dir, thread, |dir| follow(dir, DecInt::new(fd).as_c_str()));
        followed.map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { errno })
    }

    pub fn status(&self, thread: u32) -> Result<Status> {
        let mut status = self.status.with(&self.dir, thread, |file| Status::read(file, &mut self.text.borrow_mut()))?;
        // Capabilities in another user namespace do not count in this one.
        let is_capable = status.credentials != self.own.credentials && !status.credentials.capabilities.is_empty();
        if is_capable && !self.shares_user_namespace(thread) {
            status.credentials.capabilities = CapabilitySet::empty();
        }
        Ok(status)
    }

    pub fn is_privileged(&self) -> bool {
        !self.own_capabilities.permitted.is_empty()
    }

    /// Whether no directory's mode stops this thread.
    pub fn may_search_all(&self) -> bool {
        self.own_capabilities.effective.intersects(CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH)
    }

    /// Whether the thread has failed to get its own credentials back, and so cannot go on.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck.get()
    }

    pub fn act_as<T>(&self, who: &Credentials, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if *who == self.own.credentials {
            return call();
        }
        let changes_groups = who.groups != self.own.credentials.groups;
        let result = self.assume(who, changes_groups).and_then(|()| call());
        let back = thread::set_capabilities(None, self.own_capabilities);
        back.and_then(|()| self.assume(&self.own.credentials, changes_groups))
            .inspect_err(|_| self.is_stuck.set(true))?;
        result
    }

    fn assume(&self, who: &Credentials, changes_groups: bool) -> Result<()> {
        if changes_groups {
            thread::set_thread_groups(&who.groups.iter().map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>())?;
        }
        sys::set_fs_ids(who.uid, who.gid)?;
        let effective = who.capabilities & self.own_capabilities.permitted;
        thread::set_capabilities(None, CapabilitySets { effective, ..self.own_capabilities })
    }
}

/// A path that leads to what `fd` refers to, even to a symlink, for the calls that refuse an `O_PATH` descriptor.
pub fn link_to(fd: impl AsFd) -> String {
    format!("/proc/thread-self/fd/{}", fd.as_fd().as_raw_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_gives_the_ids_that_count_for_files() {
        let text = b"Name:\t\xffUid: 9\nUmask:\t0027\nTgid:\t41\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\n\
                     Groups:\t10 11 \nThreads:\t3\nCapEff:\t0000000000000009\n";
        let Status { process, umask, credentials } = Status::parse(text).unwrap();
        assert_eq!((process, umask), (41, 0o27));
        let capabilities = CapabilitySet::CHOWN | CapabilitySet::FOWNER;
        assert_eq!(credentials, Credentials { uid: 4, gid: 8, groups: [10, 11][..].into(), capabilities });
        assert!(Status::parse(&text[..40]).is_none());
    }
}
