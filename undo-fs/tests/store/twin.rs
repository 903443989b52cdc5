//! The oracle of the model test: the same operations as plain system calls.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{self as sys, AtFlags, CWD, RenameFlags, XattrFlags};
use rustix::io::Errno;
use undo_fs::{Op, RenameFlag};

use crate::support::xattrs;

fn chmod(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

/// Takes the umask's effect away, unless a default ACL stood in for the umask.
fn unmask(path: &Path, mode: u32) -> io::Result<()> {
    let has_default_acl =
        xattrs(&path.parent().unwrap().canonicalize()?).contains_key(&b"system.posix_acl_default"[..]);
    if has_default_acl { Ok(()) } else { chmod(path, mode | path.metadata()?.mode() & 0o2000) }
}

fn create(path: &Path, data: &[u8]) -> io::Result<()> {
    OpenOptions::new().write(true).create_new(true).mode(0o644).open(path)?.write_all_at(data, 0)?;
    unmask(path, 0o644)
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).custom_flags(sys::OFlags::NOFOLLOW.bits() as i32).open(path)
}

fn put(path: &Path, data: &[u8]) -> io::Result<()> {
    let (old, new) = (path.symlink_metadata().ok(), path.with_extension("new"));
    if old.as_ref().is_some_and(|old| old.is_dir()) {
        return Err(Errno::ISDIR.into());
    }
    create(&new, data)?;
    if let Some(old) = old.filter(|old| old.is_file()) {
        std::os::unix::fs::chown(&new, Some(old.uid()), Some(old.gid()))?;
        xattrs(&new).keys().try_for_each(|name| sys::removexattr(&new, name.as_slice()))?;
        xattrs(path)
            .iter()
            .try_for_each(|(name, value)| sys::setxattr(&new, name.as_slice(), value, XattrFlags::empty()))?;
        chmod(&new, old.mode())?;
    }
    // The path may lead through the very symlink that it replaces.
    fs::rename(new, path)
}

/// Returns whether it changed anything.
pub(crate) fn perform(root: &Path, op: &Op) -> io::Result<bool> {
    let at = |path: &Path| root.join(path);
    match op {
        Op::Create { path, data, .. } => create(&at(path), data)?,
        Op::Put { path, data, .. } => put(&at(path), data)?,
        Op::Write { path, data, offset } => {
            let file = open(&at(path))?;
            file.write_all_at(data, offset.unwrap_or(file.metadata()?.len()))?;
        }
        Op::Truncate { path, length } => open(&at(path))?.set_len(*length)?,
        Op::Chmod { path, .. } if at(path).symlink_metadata()?.is_symlink() => return Err(Errno::LOOP.into()),
        Op::Chmod { path, mode } => chmod(&at(path), *mode)?,
        Op::Chown { path, uid, gid } => std::os::unix::fs::lchown(at(path), *uid, *gid)?,
        Op::SetMtime { path, mtime } => {
            let time = sys::Timespec { tv_sec: mtime.sec, tv_nsec: mtime.nsec.into() };
            sys::utimensat(
                CWD,
                at(path),
                &sys::Timestamps { last_access: time, last_modification: time },
                AtFlags::SYMLINK_NOFOLLOW,
            )?;
        }
        Op::SetXattr { path, name, data } => sys::lsetxattr(at(path), name.as_slice(), data, XattrFlags::empty())?,
        Op::RemoveXattr { path, name } => sys::lremovexattr(at(path), name.as_slice())?,
        Op::Mkdir { path, .. } => {
            sys::mkdir(at(path), sys::Mode::from_raw_mode(0o755))?;
            unmask(&at(path), 0o755)?;
        }
        Op::Symlink { path, target } => std::os::unix::fs::symlink(target, at(path))?,
        Op::Link { from, to } => fs::hard_link(at(from), at(to))?,
        Op::Rename { from, to, flag } => {
            let [a, b] = [from, to].map(|path| at(path).symlink_metadata().map(|meta| meta.ino()).ok());
            let flags = match flag {
                RenameFlag::NoReplace => RenameFlags::NOREPLACE,
                RenameFlag::Exchange => RenameFlags::EXCHANGE,
                _ => RenameFlags::empty(),
            };
            sys::renameat_with(CWD, at(from), CWD, at(to), flags)?;
            return Ok(a != b);
        }
        Op::RemoveTree { path } if at(path).symlink_metadata()?.is_dir() => {
            fs::remove_dir_all(at(path).canonicalize()?)?
        }
        Op::Unlink { path } | Op::RemoveTree { path } => fs::remove_file(at(path))?,
        Op::Rmdir { path } => fs::remove_dir(at(path))?,
        other => panic!("the twin has no {other:?}"),
    }
    Ok(true)
}
