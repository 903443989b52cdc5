//! What an inode has besides its owner and mode, and that decides which changes to it the kernel allows.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self, Mode, OFlags, Statx, StatxAttributes};

/// The inode flags that `statx` reports: see ioctl_iflags(2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// `chattr +a`.
    pub is_append_only: bool,
    /// `chattr +i`.
    pub is_immutable: bool,
    /// Whether it has an fscrypt policy.
    pub is_encrypted: bool,
}

impl Flags {
    pub(super) fn of(stat: &Statx) -> Flags {
        Flags {
            is_append_only: stat.stx_attributes.contains(StatxAttributes::APPEND),
            is_immutable: stat.stx_attributes.contains(StatxAttributes::IMMUTABLE),
            is_encrypted: stat.stx_attributes.contains(StatxAttributes::ENCRYPTED),
        }
    }
}

/// An object's quota project. Project 0 is that of every object which was given none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Project {
    /// The number that `chattr -p` sets.
    pub id: u32,
    /// Whether a directory gives its project to what is made in it. Nothing of another project can then be renamed or
    /// linked into it.
    pub is_inherited: bool,
}

impl Project {
    pub(super) fn of(file: BorrowedFd) -> io::Result<Project> {
        const PROJINHERIT: u32 = 0x200;
        let (flags, id) = super::raw::xflags_and_project(file)?.unwrap_or_default();
        Ok(Project { id, is_inherited: flags & PROJINHERIT != 0 })
    }

    /// The project of what is made in a directory.
    pub fn of_new_entries(self) -> u32 {
        if self.is_inherited { self.id } else { 0 }
    }
}

/// What a directory passes on to all that is made in it. Files move freely only between directories of one realm.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Realm {
    /// The fscrypt policy, if the directory is encrypted. An overlay does not report policies, so there it is empty.
    pub policy: Option<Vec<u8>>,
    /// The quota project of what is made in it.
    pub project: u32,
}

impl Realm {
    /// The realm of the directory `dir`.
    pub fn at(dir: &Path) -> io::Result<Realm> {
        let dir = fs::open(dir, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let is_encrypted = Flags::of(&super::node::statx(&dir)?).is_encrypted;
        let policy = is_encrypted.then(|| super::raw::encryption_policy(dir.as_fd())).transpose()?;
        Ok(Realm { policy, project: Project::of(dir.as_fd())?.of_new_entries() })
    }
}
