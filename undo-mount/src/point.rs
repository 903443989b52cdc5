//! The mount point: whether it is fit, what is mounted there, and unmounting.
//!
//! Only a mount of this crate's is ever unmounted, and then only if it is the caller's own or its server is gone.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use undo_fs::Store;

use crate::{Error, Result};

/// What the table of mounts shows as the device.
pub(crate) const SOURCE: &str = "undo";

/// The minor device number of a FUSE mount, which is also the number of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Device(pub(crate) u32);

/// Checks that `dir` can take a mount of `store`, and returns its canonical path.
pub(crate) fn prepare(dir: &Path, store: &Store) -> Result<PathBuf> {
    let failed = |cause| Error::Failed { dir: dir.into(), cause };
    let refused = |reason| Err(Error::Refused { dir: dir.into(), reason });
    // A trailing slash would have the mount asked whether it is a directory, which a dead one cannot answer.
    let dir = dir.components().collect::<PathBuf>().canonicalize().map_err(failed)?;
    if dir.starts_with(store.root()) || dir.starts_with(store.dir()) {
        return refused("it lies within the root or its store; choose a directory outside them");
    } else if store.root().starts_with(&dir) || store.dir().starts_with(&dir) {
        return refused("it would hide the root or its store; choose a directory beside them");
    }
    std::fs::File::options().read(true).write(true).open("/dev/fuse").map_err(Error::NoFuse)?;
    clear_dead(&dir).map_err(failed)?;
    if ours_at(&dir).map_err(failed)?.is_some() {
        return refused("another process serves a mount there");
    } else if !dir.metadata().map_err(failed)?.is_dir() {
        return refused("it is not a directory");
    }
    Ok(dir)
}

/// Whether `dir` is a mount of this crate's, live or dead.
pub fn is_mounted(dir: &Path) -> io::Result<bool> {
    Ok(ours_at(dir)?.is_some())
}

/// Unmounts `dir`, if it is a mount of this crate's whose process has died.
pub fn clear_dead(dir: &Path) -> io::Result<()> {
    // The kernel answers a `stat` from its cache, but never a `statfs`.
    let is_dead = || matches!(rustix::fs::statfs(dir), Err(Errno::NOTCONN | Errno::CONNABORTED));
    ours_at(dir)?.filter(|_| is_dead()).map_or(Ok(()), |device| unmount(dir, device))
}

/// The status of `dir`, read without a request to the filesystem, whose server may be dead.
fn stat(dir: &Path) -> io::Result<rustix::fs::Statx> {
    Ok(rustix::fs::statx(CWD, dir, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)?)
}

pub(crate) fn device_of(dir: &Path) -> io::Result<Device> {
    stat(dir).map(|stat| Device(stat.stx_dev_minor))
}

/// The mount of this crate's whose top is `dir`, if there is one.
fn ours_at(dir: &Path) -> io::Result<Option<Device>> {
    let stat = stat(dir)?;
    // A FUSE mount has no disk, and so no major number.
    if stat.stx_dev_major != 0 || !stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(None);
    }
    // A line starts with the mount's number, and has its type and source after a dash: see proc_pid_mountinfo(5).
    let (start, kind) = (format!("{} ", stat.stx_mnt_id), format!(" - fuse {SOURCE} "));
    let table = std::fs::read("/proc/self/mountinfo")?;
    let is_ours = String::from_utf8_lossy(&table).lines().any(|line| line.starts_with(&start) && line.contains(&kind));
    Ok(is_ours.then_some(Device(stat.stx_dev_minor)))
}

/// Takes the mount of `device` off `dir` at once, even if it is in use. It does nothing if that is no longer there.
pub(crate) fn unmount(dir: &Path, device: Device) -> io::Result<()> {
    match ours_at(dir) {
        Ok(found) if found == Some(device) => {}
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => return Ok(()),
    }
    match rustix::mount::unmount(dir, UnmountFlags::DETACH) {
        Err(Errno::PERM) => {}
        unmounted => return Ok(unmounted?),
    }
    let output = Command::new("fusermount3").args(["-u", "-z", "--"]).arg(dir).output()?;
    let complaint = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim_end().to_owned());
    output.status.success().then_some(()).ok_or_else(complaint)
}
