//! Relying on a store without having it open, as a recording does.
//!
//! A claim is a shared lock on the store's marker. Whoever would remove the store as unused needs that lock for itself.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, retry_on_intr};
use undo_disk::unless;

use crate::MARKER;
use crate::site::{RootDir, Site};

/// While it lives, its store is not [removed as unused](crate::remove_unused_store).
#[derive(Debug)]
pub struct Claim(File);

impl Claim {
    /// `None` if `root` has no store that is ready: it has none, is a copy, or is only being given one. Opening the store
    /// mends that, or says what is wrong.
    pub fn of(root: &Path) -> io::Result<Option<Claim>> {
        let root = RootDir::at(root)?;
        let marker = match root.site(None)? {
            Site::InTree => root.folder().join(MARKER),
            Site::Outside(store) => store.join(MARKER),
            _ => return Ok(None),
        };
        let Some(file) = unless(Errno::ACCESS, unless(Errno::NOENT, File::open(&marker)))?.flatten() else {
            return Ok(None);
        };
        retry_on_intr(|| flock(&file, FlockOperation::LockShared))?;
        // The store may have been removed before the lock was taken.
        let (locked, present) = (file.metadata()?, unless(Errno::NOENT, marker.symlink_metadata())?);
        Ok(present.is_some_and(|it| it.ino() == locked.ino()).then_some(Claim(file)))
    }

    /// `None` if there is another claim on the store. Otherwise new ones wait while this one lives.
    pub fn into_sole(self) -> io::Result<Option<Claim>> {
        let locked = flock(&self.0, FlockOperation::NonBlockingLockExclusive).map_err(io::Error::from);
        Ok(unless(Errno::WOULDBLOCK, locked)?.map(|()| self))
    }
}
