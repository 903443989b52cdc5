//! An object that the supervisor has open, and what it needs to know of it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, StatxFlags};
use rustix::io::{Errno, Result};
use undo_disk::Identity;
use undo_state::Timestamp;

use crate::caller::PATH_MAX;
use crate::resolve::{Entry, HANDLE};

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub device: (u32, u32),
    pub mount: u64,
    pub ino: u64,
    pub born: Timestamp,
    pub kind: FileType,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    /// The major number of a device file.
    pub driver: u32,
}

impl Stat {
    fn new(dir: impl AsFd, path: impl rustix::path::Arg, flags: AtFlags) -> Result<Stat> {
        // The other times are left out, since asking for them makes the kernel's next update of them slower.
        let ids = StatxFlags::INO | StatxFlags::BTIME | StatxFlags::MNT_ID | StatxFlags::UID | StatxFlags::GID;
        let rest = StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::NLINK | StatxFlags::SIZE;
        let raw = rustix::fs::statx(dir, path, flags, ids | rest)?;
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
            size: raw.stx_size,
            driver: raw.stx_rdev_major,
        })
    }

    pub fn of(fd: impl AsFd) -> Result<Stat> {
        Stat::new(fd, c"", AtFlags::EMPTY_PATH)
    }

    pub fn following(dir: impl AsFd, path: impl rustix::path::Arg) -> Result<Stat> {
        Stat::new(dir, path, AtFlags::empty())
    }

    /// What a name holds, if anything.
    pub fn at(dir: impl AsFd, path: impl rustix::path::Arg) -> Result<Option<Stat>> {
        match Stat::new(dir, path, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => stat.map(Some),
        }
    }

    /// Like [`Stat::at`], for a path of any length. The kernel gets it in the longest parts that it takes.
    pub fn at_any_depth(dir: BorrowedFd, mut path: &[u8]) -> Result<Option<Stat>> {
        let mut reached = None::<OwnedFd>;
        while path.len() >= PATH_MAX {
            let end = path[..PATH_MAX].iter().rposition(|&byte| byte == b'/').ok_or(Errno::NAMETOOLONG)?;
            let from = reached.as_ref().map_or(dir, AsFd::as_fd);
            (reached, path) = (Some(rustix::fs::openat(from, &path[..end], HANDLE, Mode::empty())?), &path[end + 1..]);
        }
        Stat::at(reached.as_ref().map_or(dir, AsFd::as_fd), path)
    }

    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    /// The object's identity. It includes the birth time, since the layers of an overlay may repeat an inode number.
    pub fn identity(&self) -> Identity {
        Identity { ino: self.ino, born: self.born }
    }

    pub fn is(&self, other: &Stat) -> bool {
        (self.device, self.ino) == (other.device, other.ino)
    }
}

/// Anything in a filesystem, by an `O_PATH` descriptor.
#[derive(Debug)]
pub struct Object {
    pub fd: OwnedFd,
    pub stat: Stat,
    /// The name that led to it, if one did.
    pub found_at: Option<Box<Entry>>,
}

impl Object {
    /// The directory that it was found in, if it was found by a name.
    pub fn dir(&self) -> Option<&Object> {
        self.found_at.as_ref().map(|entry| &entry.dir)
    }

    pub fn new(fd: OwnedFd) -> Result<Object> {
        Ok(Object { stat: Stat::of(&fd)?, fd, found_at: None })
    }

    pub fn found_at(self, mut entry: Entry) -> Object {
        // Only the last entry is kept, since a chain of entries would hold a descriptor for each component of a path.
        entry.dir.found_at = None;
        Object { found_at: Some(Box::new(entry)), ..self }
    }
}
