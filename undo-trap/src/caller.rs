//! The thread that made a call: its memory, its directories and descriptors, and who it is.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::credentials::{Credentials, Proc, Status};
use crate::in_flight::Names;
use crate::resolve::HANDLE;
use crate::stat::{Object, Stat};
use crate::sys;

pub const PATH_MAX: usize = 4096;

pub struct Caller<'a> {
    pub proc: &'a Proc,
    pub thread: u32,
    /// Whether its process has no other thread. That is known before anything else is looked at, and stays true while
    /// the caller waits for its reply.
    pub is_alone: bool,
    /// The names that the call's paths have gone through.
    pub names: RefCell<Names>,
    /// Whether the call's paths have followed a link in `/proc` to a descriptor or a working directory.
    pub has_followed_proc: Cell<bool>,
    /// Whether one of the call's paths starts at a directory that the caller reached earlier, and not at `/`.
    pub has_relative_path: Cell<bool>,
    /// The symlinks outside `/proc` that the call's paths have followed. `None` for one whose path is too long to tell.
    pub symlinks: RefCell<Vec<Option<PathBuf>>>,
    status: OnceCell<Status>,
    /// Whether its paths are followed with this thread's access, and not with its own.
    uses_own_access: bool,
}

impl<'a> Caller<'a> {
    pub fn new(proc: &'a Proc, thread: u32) -> Self {
        let is_alone = proc.threads_beside(thread) == Ok(0);
        Caller { is_alone, uses_own_access: false, ..Caller::watched(proc, thread) }
    }

    /// For a supervisor that changes nothing itself, and leaves each call for the kernel to judge. It need not know who
    /// the caller is if it can follow any path, and does not find out whether the caller is alone.
    pub fn watched(proc: &'a Proc, thread: u32) -> Self {
        Caller {
            proc,
            thread,
            is_alone: false,
            uses_own_access: proc.may_search_all(),
            names: RefCell::default(),
            has_followed_proc: Cell::new(false),
            has_relative_path: Cell::new(false),
            symlinks: RefCell::default(),
            status: OnceCell::new(),
        }
    }

    pub fn bytes(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        sys::read_memory(self.thread, address, &mut bytes).map(|()| bytes)
    }

    pub fn words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        sys::read_memory(self.thread, address, words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    /// A C string that must fit in `size` bytes with its NUL.
    pub fn string(&self, address: u64, size: usize, too_long: Errno) -> Result<Vec<u8>> {
        // `PART` divides the page size, so no read touches a page beyond the string's end, which may be unmapped.
        const PART: u64 = 512;
        let mut text = Vec::new();
        while text.len() < size {
            let (start, from) = (text.len(), address.wrapping_add(text.len() as u64));
            text.resize(size.min(start + (PART - from % PART) as usize), 0);
            sys::read_memory(self.thread, from, &mut text[start..])?;
            if let Some(len) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + len);
                return Ok(text);
            }
        }
        Err(too_long)
    }

    pub fn path(&self, address: u64) -> Result<Vec<u8>> {
        self.string(address, PATH_MAX, Errno::NAMETOOLONG)
    }

    /// What its descriptor `fd` refers to, or its working directory for `AT_FDCWD`.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd> {
        self.proc.follow(self.thread, fd, |dir, link| rustix::fs::openat(dir, link, HANDLE, Mode::empty()))
    }

    pub fn stat(&self, fd: i32) -> Result<Stat> {
        self.proc.follow(self.thread, fd, |dir, link| Stat::following(dir, link))
    }

    /// Whether `fd` was opened with `O_PATH`. Its link in `/proc` then gives leave neither to read nor to write.
    pub fn is_mere_handle(&self, fd: i32) -> Result<bool> {
        let link = self.proc.follow(self.thread, fd, |dir, link| Stat::at(dir, link)?.ok_or(Errno::NOENT))?;
        Ok(link.mode & 0o600 == 0)
    }

    /// The flags of the open file that `fd` refers to.
    pub fn flags(&self, fd: i32) -> Result<OFlags> {
        let info = self.proc.read(&format!("{}/fdinfo/{fd}", self.thread))?;
        let flags = info.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"flags:"));
        let flags = flags.and_then(|flags| u32::from_str_radix(str::from_utf8(flags).ok()?.trim(), 8).ok());
        flags.map(OFlags::from_bits_retain).ok_or(Errno::IO)
    }

    /// The lowest `limit` numbers of its descriptors.
    pub fn descriptors(&self, limit: usize) -> Result<Vec<i32>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::openat(&self.proc.dir, format!("{}/fd", self.thread), flags, Mode::empty())?;
        let number = |entry: rustix::fs::DirEntry| entry.file_name().to_str().ok()?.parse().ok();
        rustix::fs::Dir::new(dir)?.filter_map(|entry| entry.map(number).transpose()).take(limit).collect()
    }

    pub fn root(&self) -> Result<OwnedFd> {
        self.proc.open(&format!("{}/root", self.thread))
    }

    /// The directory that `/proc/self` or `/proc/thread-self` leads to for the caller.
    pub fn own_directory(&self, of_thread: bool) -> Result<Object> {
        let process = self.status()?.process;
        let path = if of_thread { format!("{process}/task/{}", self.thread) } else { process.to_string() };
        Object::new(self.proc.open(&path)?)
    }

    pub fn status(&self) -> Result<&Status> {
        match self.status.get() {
            Some(status) => Ok(status),
            None => self.proc.status(self.thread).map(|status| self.status.get_or_init(|| status)),
        }
    }

    /// Whether only a change of a name can change what its call refers to.
    pub fn is_steady(&self) -> bool {
        self.is_alone && !self.has_followed_proc.get()
    }

    pub fn credentials(&self) -> Result<&Credentials> {
        // Under a filter, a process with no capability cannot become anyone else.
        Ok(if self.proc.is_privileged() { &self.status()?.credentials } else { &self.proc.own.credentials })
    }

    /// Runs `call` with the caller's access to files.
    pub fn act<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.uses_own_access { call() } else { self.proc.act_as(self.credentials()?, call) }
    }
}
