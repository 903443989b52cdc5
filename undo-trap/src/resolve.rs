//! Resolving a path as the calling thread would: from its directories, with its access, and through its `/proc/self`.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use crate::call::At;
use crate::caller::Caller;
use crate::stat::{Object, Stat};

const MAX_SYMLINKS: u32 = 40;
const PROC_ROOT_INO: u64 = 1;
pub const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
pub const STICKY: u32 = 0o1000;

/// A name in a directory, taken or free.
#[derive(Debug)]
pub struct Entry {
    pub dir: Object,
    pub name: Vec<u8>,
    /// The path ends in a slash.
    pub must_be_dir: bool,
}

impl Entry {
    /// Whether the name is `.` or `..`, which no call can create or remove.
    pub fn is_dots(&self) -> bool {
        matches!(&self.name[..], b"." | b"..")
    }
}

#[derive(Debug)]
pub enum Found {
    Object(Object),
    Nothing(Entry),
}

impl Found {
    pub fn existing(self) -> Result<Object> {
        match self {
            Found::Object(object) => Ok(object),
            Found::Nothing(_) => Err(Errno::NOENT),
        }
    }
}

/// How the last component is taken.
#[derive(Clone, Copy, Debug)]
pub struct Last {
    pub follows: bool,
    /// `O_CREAT`, which refuses a trailing slash before it looks.
    pub creates: bool,
}

/// The resolution of one path.
pub struct Walk<'a> {
    caller: &'a Caller<'a>,
    at: &'a At,
    /// `RESOLVE_IN_ROOT`: the starting directory stands for `/`.
    is_confined: bool,
    symlinks: u32,
}

impl<'a> Walk<'a> {
    pub fn new(caller: &'a Caller<'a>, at: &'a At) -> Self {
        Walk { caller, at, is_confined: false, symlinks: 0 }
    }

    /// Takes on the restrictions of `openat2`. The kernel says whether the path keeps to them.
    pub fn restricted(mut self, flags: ResolveFlags, follows: bool) -> Result<Self> {
        self.is_confined = flags.contains(ResolveFlags::IN_ROOT);
        if !flags.is_empty() {
            let start = if self.at.path.starts_with(b"/") { self.top() } else { self.caller.descriptor(self.at.dir) }?;
            let how = if follows { HANDLE } else { HANDLE | OFlags::NOFOLLOW };
            if let Err(errno @ (Errno::XDEV | Errno::LOOP | Errno::AGAIN)) =
                rustix::fs::openat2(start, &self.at.path[..], how, Mode::empty(), flags)
            {
                return Err(errno);
            }
        }
        Ok(self)
    }

    /// Resolves all but the last component.
    pub fn entry(mut self) -> Result<Entry> {
        self.entry_from(None, &self.at.path)
    }

    /// Resolves the whole path. A dangling symlink gives the free name that it points to.
    pub fn find(mut self, last: Last) -> Result<Found> {
        let entry = self.entry_from(None, &self.at.path)?;
        self.enter(entry, last)
    }

    fn top(&self) -> Result<OwnedFd> {
        if self.is_confined { self.caller.descriptor(self.at.dir) } else { self.caller.root() }
    }

    fn entry_from(&mut self, dir: Option<OwnedFd>, path: &[u8]) -> Result<Entry> {
        let start = match (path, dir) {
            ([], _) => return Err(Errno::NOENT),
            ([b'/', ..], _) => self.top()?,
            (_, Some(dir)) => dir,
            (_, None) => {
                self.caller.has_relative_path.set(true);
                self.caller.descriptor(self.at.dir)?
            }
        };
        let mut names: Vec<&[u8]> = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).collect();
        self.caller.names.borrow_mut().add(names.iter().copied());
        let name = names.pop().unwrap_or(b".").to_vec();
        let dir = self.descend(start, &names)?;
        if !dir.stat.is_dir() {
            return Err(Errno::NOTDIR);
        }
        Ok(Entry { dir, name, must_be_dir: path.ends_with(b"/") })
    }

    fn descend(&mut self, start: OwnedFd, names: &[&[u8]]) -> Result<Object> {
        // Without symlinks and `..`, a path means the same to every process, and the kernel can take it whole.
        if !names.is_empty() && !names.contains(&&b".."[..]) {
            let (path, how) = (names.join(&b'/'), HANDLE | OFlags::DIRECTORY);
            match self.caller.act(|| rustix::fs::openat2(&start, path, how, Mode::empty(), ResolveFlags::NO_SYMLINKS)) {
                Err(Errno::LOOP | Errno::ACCESS | Errno::NOSYS | Errno::PERM) => {}
                dir => return Object::new(dir?),
            }
        }
        names.iter().try_fold(Object::new(start)?, |dir, name| {
            self.enter(Entry { dir, name: name.to_vec(), must_be_dir: true }, Last { follows: true, creates: false })?
                .existing()
        })
    }

    fn enter(&mut self, entry: Entry, last: Last) -> Result<Found> {
        let Entry { dir, name, must_be_dir } = &entry;
        if last.creates && *must_be_dir {
            return self.caller.act(|| Stat::at(&dir.fd, c".")).and(Err(Errno::ISDIR));
        }
        if name == b".." && Stat::of(self.top()?).map(|top| top.is(&dir.stat) && top.mount == dir.stat.mount)? {
            return Ok(Found::Object(entry.dir));
        }
        let open = || rustix::fs::openat(&dir.fd, &name[..], HANDLE | OFlags::NOFOLLOW, Mode::empty());
        let opened = match self.caller.act(open) {
            // A process may look at itself where another with its credentials may not.
            Err(Errno::ACCESS) if is_proc(dir)? => open(),
            opened => opened,
        };
        let object = match opened {
            Err(Errno::NOENT) => return Ok(Found::Nothing(entry)),
            opened => Object::new(opened?)?,
        };
        let must_be_dir = *must_be_dir;
        let found = match object.stat.kind {
            FileType::Symlink if last.follows || must_be_dir => self.follow(entry, &object, last)?,
            _ => Found::Object(object.found_at(entry)),
        };
        match found {
            Found::Object(object) if must_be_dir && !object.stat.is_dir() => Err(Errno::NOTDIR),
            found => Ok(found),
        }
    }

    fn follow(&mut self, Entry { dir, name, .. }: Entry, link: &Object, last: Last) -> Result<Found> {
        self.symlinks += 1;
        if self.symlinks > MAX_SYMLINKS {
            return Err(Errno::LOOP);
        }
        if is_proc(&dir)? {
            if dir.stat.ino != PROC_ROOT_INO {
                // A link below the top of `/proc` leads to an open object whatever its text says, so the kernel follows
                // it.
                self.caller.has_followed_proc.set(true);
                return Object::new(rustix::fs::openat(&dir.fd, name, HANDLE, Mode::empty())?).map(Found::Object);
            } else if name == b"self" || name == b"thread-self" {
                return self.caller.own_directory(name != b"self").map(Found::Object);
            }
        } else if dir.stat.mode & STICKY != 0 {
            // With `fs.protected_symlinks` the kernel does not follow a stranger's link here. No capability gets past
            // that, so only the caller's own credentials show it.
            let followed = self
                .caller
                .proc
                .act_as(self.caller.credentials()?, || rustix::fs::statat(&dir.fd, name, AtFlags::empty()));
            if matches!(followed, Err(Errno::ACCESS)) {
                return Err(Errno::ACCESS);
            }
        }
        let own_path = self.caller.proc.path_of(&link.fd).ok();
        self.caller.symlinks.borrow_mut().push(own_path.map(|path| OsString::from_vec(path).into()));
        let target = rustix::fs::readlinkat(&link.fd, c"", Vec::new())?;
        let entry = self.entry_from(Some(dir.fd), target.as_bytes())?;
        self.enter(entry, Last { follows: true, ..last })
    }
}

fn is_proc(dir: &Object) -> Result<bool> {
    Ok(rustix::fs::fstatfs(&dir.fd)?.f_type == rustix::fs::PROC_SUPER_MAGIC)
}
