//! The two records that tie a root to a store outside it.
//!
//! The root's xattr names the store, and the store's file `tree` names the root. Copying a tree can copy the xattr,
//! and anyone who may write to the root can set it. So each record also holds the root's identity, which a copy does
//! not share, and a store counts as a root's only if its own record says so.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use undo_disk::{STORE_XATTR, bytes_of, path_of};

pub(super) const TREE: &str = "tree";
/// More than an identity and the longest path.
const MAX_LEN: usize = 4200;

/// The identity of a root, and a path: the store's in the xattr, and the root's in `tree`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pointer {
    pub(super) identity: String,
    pub(super) path: PathBuf,
}

impl Pointer {
    pub(super) fn decode(bytes: &[u8]) -> Option<Pointer> {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let (identity, path) = (str::from_utf8(&bytes[..space]).ok()?, &bytes[space + 1..]);
        (path.starts_with(b"/") && !path.contains(&0))
            .then(|| Pointer { identity: identity.into(), path: path_of(path).into() })
    }

    fn encode(&self) -> Vec<u8> {
        [self.identity.as_bytes(), b" ", bytes_of(&self.path)].concat()
    }

    fn from_xattr(get: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>) -> io::Result<Option<Pointer>> {
        let mut value = [0; MAX_LEN];
        match get(&mut value) {
            Err(Errno::NODATA | Errno::OPNOTSUPP | Errno::RANGE) => Ok(None),
            len => Ok(Pointer::decode(&value[..len?])),
        }
    }

    /// What the xattr of the directory `root` says.
    pub(super) fn on_root(root: &Path) -> io::Result<Option<Pointer>> {
        match Pointer::from_xattr(|value| fs::getxattr(root, STORE_XATTR, value)) {
            // A root that cannot be read counts as having no xattr. No store opens on it, but a daemon that already has
            // it open can still be found.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            pointer => pointer,
        }
    }

    /// Makes this the xattr of `root`, durably, unless it already is.
    pub(super) fn set_on_root(&self, root: &File) -> io::Result<()> {
        if Pointer::from_xattr(|value| fs::fgetxattr(root, STORE_XATTR, value))?.as_ref() != Some(self) {
            fs::fsetxattr(root, STORE_XATTR, &self.encode(), XattrFlags::empty())?;
            root.sync_all()?;
        }
        Ok(())
    }

    /// Durably removes the xattr, if there is one.
    pub(super) fn remove_from_root(root: &Path) -> io::Result<()> {
        if Pointer::on_root(root)?.is_some() {
            fs::removexattr(root, STORE_XATTR)?;
            File::open(root)?.sync_all()?;
        }
        Ok(())
    }

    /// What the file `tree` in the directory `store` says.
    pub(super) fn in_store(store: impl AsFd) -> io::Result<Option<Pointer>> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match fs::openat(store, TREE, flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::LOOP) => return Ok(None),
            file => File::from(file?),
        };
        let mut bytes = Vec::with_capacity(MAX_LEN);
        file.take(MAX_LEN as u64).read_to_end(&mut bytes)?;
        Ok(bytes.strip_suffix(b"\n").and_then(Pointer::decode))
    }

    /// Durably replaces the file `tree` in the directory `store`.
    pub(super) fn write_in_store(&self, store: &File) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        match fs::unlinkat(store, super::NEW, fs::AtFlags::empty()) {
            Err(Errno::NOENT) => {}
            removed => removed?,
        }
        let mut file = File::from(fs::openat(store, super::NEW, flags, Mode::RUSR | Mode::WUSR)?);
        file.write_all(&[&self.encode()[..], b"\n"].concat())?;
        file.sync_all()?;
        fs::renameat(store, super::NEW, store, TREE)?;
        store.sync_all()
    }
}
