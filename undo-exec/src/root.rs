//! Telling where an object lies: beneath the root, in the store's own directory, or outside.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::{Errno, Result};
use undo_fs::{STORE_DIR, Timestamp};

use crate::credentials::Proc;

/// Whether this process runs under a [`crate::Command`] whose transaction is on `root`.
///
/// Such a process must not wait for that store, since the transaction is waiting for the process.
pub fn is_supervised(root: &Path) -> bool {
    // The kernel would say that no such name exists. A supervisor refuses every change in there first.
    rustix::fs::rmdir(root.join(STORE_DIR).join("is-supervised")) == Err(Errno::PERM)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stat {
    pub(crate) device: (u32, u32),
    pub(crate) mount: u64,
    pub(crate) ino: u64,
    pub(crate) born: Timestamp,
    pub(crate) kind: FileType,
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) links: u32,
}

impl Stat {
    fn new(dir: impl AsFd, path: impl rustix::path::Arg, flags: AtFlags) -> Result<Stat> {
        // Not the other times: asking for them makes the kernel's next update of them dearer.
        let ids = StatxFlags::INO | StatxFlags::BTIME | StatxFlags::MNT_ID | StatxFlags::UID | StatxFlags::GID;
        let raw = rustix::fs::statx(dir, path, flags, ids | StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::NLINK)?;
        Ok(Stat {
            device: (raw.stx_dev_major, raw.stx_dev_minor),
            mount: raw.stx_mnt_id,
            ino: raw.stx_ino,
            born: Timestamp { sec: raw.stx_btime.tv_sec, nsec: raw.stx_btime.tv_nsec },
            kind: FileType::from_raw_mode(raw.stx_mode.into()),
            mode: u32::from(raw.stx_mode) & 0o7777,
            uid: raw.stx_uid,
            gid: raw.stx_gid,
            links: raw.stx_nlink,
        })
    }

    pub(crate) fn of(fd: impl AsFd) -> Result<Stat> {
        Stat::new(fd, c"", AtFlags::EMPTY_PATH)
    }

    pub(crate) fn following(dir: impl AsFd, path: impl rustix::path::Arg) -> Result<Stat> {
        Stat::new(dir, path, AtFlags::empty())
    }

    /// What a name holds, if anything.
    pub(crate) fn at(dir: impl AsFd, path: impl rustix::path::Arg) -> Result<Option<Stat>> {
        match Stat::new(dir, path, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => stat.map(Some),
        }
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub(crate) fn is(&self, other: &Stat) -> bool {
        (self.device, self.ino) == (other.device, other.ino)
    }
}

/// Anything in a filesystem, by an `O_PATH` descriptor.
#[derive(Debug)]
pub(crate) struct Object {
    pub(crate) fd: OwnedFd,
    pub(crate) stat: Stat,
}

impl Object {
    pub(crate) fn new(fd: OwnedFd) -> Result<Object> {
        Ok(Object { stat: Stat::of(&fd)?, fd })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Outside,
    /// Relative to the root, which is itself `.`.
    Inside(PathBuf),
    /// In the stash: to the command, it has been removed.
    Removed,
    /// The rest of the store's own directory.
    Home,
}

impl Place {
    fn beneath(path: &[u8]) -> Place {
        let mut names = path.split(|&byte| byte == b'/');
        if names.next() != Some(STORE_DIR.as_bytes()) {
            Place::Inside(OsStr::from_bytes(if path.is_empty() { b"." } else { path }).into())
        } else if names.next() == Some(b"stash") && names.count() >= 2 {
            Place::Removed
        } else {
            Place::Home
        }
    }

    /// The place of an entry of this directory.
    pub(crate) fn join(self, name: &[u8]) -> Place {
        match self {
            Place::Inside(dir) if dir.as_os_str() == "." => Place::beneath(name),
            Place::Inside(dir) => Place::Inside(dir.join(OsStr::from_bytes(name))),
            place => place,
        }
    }
}

/// The rest of `path`, if it is `dir` or lies beneath it.
fn strip<'a>(path: &'a [u8], dir: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(dir.strip_suffix(b"/").unwrap_or(dir))?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
}

pub(crate) struct Root {
    pub(crate) dir: Object,
    path: Vec<u8>,
}

impl Root {
    pub(crate) fn open(proc: &Proc, path: &Path) -> io::Result<Root> {
        let dir = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Root { path: proc.path_of(&dir)?, dir: Object::new(dir)? })
    }

    /// This process's descriptors for the store's directory and its entries. One of them bears its lock.
    pub(crate) fn locks(&self) -> io::Result<Vec<RawFd>> {
        let (home, mut locks) = (Path::new(OsStr::from_bytes(&self.path)).join(STORE_DIR), Vec::new());
        for entry in std::fs::read_dir("/proc/self/fd")? {
            let entry = entry?;
            match std::fs::read_link(entry.path()) {
                Ok(path) if path.ancestors().take(2).any(|dir| dir == home) => {
                    locks.extend(entry.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()));
                }
                // Another thread may have closed it, and no path in the store's directory is too long.
                Err(error) if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENAMETOOLONG)) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(locks)
    }

    pub(crate) fn place_of(&self, proc: &Proc, object: &Object) -> Result<Place> {
        let (own, path) = (&self.dir.stat, proc.path_of(&object.fd)?);
        if object.stat.mount == own.mount {
            // Another program may move the root.
            let rest = strip(&path, &self.path);
            let rest = if rest.is_some() { rest } else { strip(&path, &proc.path_of(&self.dir.fd)?) };
            return Ok(rest.map_or(Place::Outside, Place::beneath));
        }
        // A bind mount, or another namespace's, shows the same objects with another start to their paths.
        if object.stat.device == own.device {
            let starts = (0..path.len()).filter(|&index| path[index] == b'/').map(|index| index + 1);
            for rest in starts.map(|start| &path[start..]).chain([&b"."[..]]) {
                if self.holds(Path::new(OsStr::from_bytes(rest)), &object.stat) {
                    return Ok(Place::beneath(rest));
                }
            }
        }
        // The store refuses what is mounted beneath the root.
        Ok(strip(&path, &self.path).map_or(Place::Outside, Place::beneath))
    }

    /// Whether `path` is seen to lead to that object.
    pub(crate) fn holds(&self, path: &Path, object: &Stat) -> bool {
        matches!(Stat::at(&self.dir.fd, path), Ok(Some(found)) if found.is(object))
    }

    /// Whether `dir` is the root, or a directory above it.
    pub(crate) fn lies_in(&self, dir: &Stat) -> bool {
        let is_dir = |path| matches!(Stat::at(rustix::fs::CWD, path), Ok(Some(found)) if found.is(dir));
        dir.is_dir() && Path::new(OsStr::from_bytes(&self.path)).ancestors().any(is_dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_make_a_prefix() {
        assert_eq!(strip(b"/srv/app/x", b"/srv/app"), Some(&b"x"[..]));
        assert_eq!(strip(b"/srv/app", b"/srv/app"), Some(&b""[..]));
        assert_eq!(strip(b"/srv/apple", b"/srv/app"), None);
        assert_eq!(strip(b"/srv", b"/"), Some(&b"srv"[..]));
    }

    #[test]
    fn the_stores_directory_is_only_the_one_at_the_top() {
        assert_eq!(Place::beneath(b"").join(b".undo"), Place::Home);
        assert_eq!(Place::beneath(b"a").join(b".undo"), Place::Inside("a/.undo".into()));
        assert_eq!(Place::beneath(b".undo/stash/7"), Place::Home);
        assert_eq!(Place::beneath(b".undo/stash/7/12"), Place::Removed);
    }
}
