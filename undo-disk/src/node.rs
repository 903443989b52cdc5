//! The real system calls on one object. A handle is an `O_PATH` descriptor; calls that take none go through
//! `/proc/self/fd`.

use std::any::Any;
use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::ops::{ControlFlow, Range};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::path::DecInt;
use rustix::process::{Gid, Uid};
use undo_state::{FileType, Timestamp};

use crate::overlay::{Overlay, Parent};
use crate::{Flags, Handle, Node, Project, RenameFlag, STORE_XATTR, Stat};

const MAX_KNOWN_DURABLE: usize = 4096;
/// `FS_CASEFOLD_FL`, which `chattr +F` sets.
const CASEFOLD: u32 = 0x4000_0000;
/// The kernel's limit for one value, and for one list of names.
const XATTR_MAX: usize = 65536;

/// How many handles are open. Descriptors are the process's, so all its stores share the count.
pub(super) static OPEN_HANDLES: AtomicU64 = AtomicU64::new(0);

/// The mount and the device. A rename works only where both are the same.
pub type MountId = (u64, u32, u32);
type Identities = HashSet<(u64, Timestamp)>;

#[derive(Debug)]
pub(super) struct Mount {
    pub(super) descriptors: OwnedFd,
    pub(super) place: MountId,
    pub(super) overlay: Option<Overlay>,
    /// Whether single directories can be set to ignore case.
    pub(super) may_fold_case: bool,
    /// On btrfs: the root, and the directories that [`Node::anchor`] has found or made durable.
    pub(super) anchored: Option<(OwnedFd, Mutex<Identities>)>,
}

#[derive(Debug)]
pub(super) struct Object {
    pub(super) file: File,
    pub(super) is_open: bool,
    pub(super) mount: Arc<Mount>,
    /// Set by a lookup.
    is_dir: bool,
    /// Set by a lookup, and passed on by [`Node::open_for_update`].
    flags: Option<Flags>,
    /// The root's [`STORE_XATTR`] is not listed, so no image holds it and no undo changes it.
    is_root: bool,
    /// Set by a lookup on an overlay, for anything but a directory.
    pub(super) parent: Option<Parent>,
}

pub(super) fn statx(fd: impl AsFd) -> io::Result<fs::Statx> {
    Ok(fs::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID)?)
}

/// The attributes and the mount of what `path` leads to.
pub fn stat_path(path: &std::path::Path) -> io::Result<(Stat, MountId)> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    let stat = fs::statx(fs::CWD, path, AtFlags::empty(), wanted)?;
    Ok((convert(&stat), place(&stat)))
}

pub(super) fn place(stat: &fs::Statx) -> MountId {
    (stat.stx_mnt_id, stat.stx_dev_major, stat.stx_dev_minor)
}

pub(super) fn convert(stat: &fs::Statx) -> Stat {
    let time = |time: fs::StatxTimestamp| Timestamp { sec: time.tv_sec, nsec: time.tv_nsec };
    Stat {
        kind: match fs::FileType::from_raw_mode(stat.stx_mode.into()) {
            fs::FileType::RegularFile => FileType::File,
            fs::FileType::Directory => FileType::Dir,
            fs::FileType::Symlink => FileType::Symlink,
            _ => FileType::Other,
        },
        mode: u32::from(stat.stx_mode) & 0o7777,
        uid: stat.stx_uid,
        gid: stat.stx_gid,
        size: stat.stx_size,
        ino: stat.stx_ino,
        nlink: stat.stx_nlink.into(),
        born: time(stat.stx_btime),
        mtime: time(stat.stx_mtime),
        ctime: time(stat.stx_ctime),
    }
}

impl Object {
    pub(super) fn wrap(fd: OwnedFd, is_open: bool, mount: &Arc<Mount>) -> Handle {
        Arc::new(Object::new(fd, is_open, mount))
    }

    pub(super) fn root(fd: OwnedFd, mount: &Arc<Mount>) -> Arc<Object> {
        let mut root = Object::new(fd, true, mount);
        root.is_root = true;
        Arc::new(root)
    }

    fn new(fd: OwnedFd, is_open: bool, mount: &Arc<Mount>) -> Object {
        OPEN_HANDLES.fetch_add(1, Ordering::Relaxed);
        Object {
            file: fd.into(),
            is_open,
            mount: mount.clone(),
            is_dir: false,
            flags: None,
            is_root: false,
            parent: None,
        }
    }

    /// Whether this directory ignores case. One that cannot be read is taken to tell case apart.
    fn folds_case(&self) -> io::Result<bool> {
        match self.reopen(OFlags::RDONLY) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
            dir => Ok(fs::ioctl_getflags(dir?)?.bits() & CASEFOLD != 0),
        }
    }

    pub(super) fn of(node: &dyn Node) -> io::Result<&Object> {
        (node as &dyn Any).downcast_ref().ok_or(Errno::XDEV.into())
    }

    pub(super) fn reopen(&self, flags: OFlags) -> io::Result<OwnedFd> {
        Ok(fs::openat(&self.mount.descriptors, DecInt::from_fd(&self.file), flags | OFlags::CLOEXEC, Mode::empty())?)
    }

    pub(super) fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    pub(super) fn set_times(
        &self,
        last_access: fs::Timespec,
        last_modification: fs::Timespec,
    ) -> rustix::io::Result<()> {
        fs::utimensat(&self.file, c"", &fs::Timestamps { last_access, last_modification }, AtFlags::EMPTY_PATH)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        OPEN_HANDLES.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) const UNCHANGED: fs::Timespec = fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };

/// Tries a small buffer first, as the kernel allocates one of the same size.
fn sized(mut read: impl FnMut(&mut Vec<u8>) -> rustix::io::Result<usize>) -> rustix::io::Result<Vec<u8>> {
    let mut attempt = |capacity| {
        let mut buffer = Vec::with_capacity(capacity);
        read(&mut buffer).map(|_| buffer)
    };
    attempt(256).or_else(|error| if error == Errno::RANGE { attempt(XATTR_MAX) } else { Err(error) })
}

impl Node for Object {
    fn stat(&self) -> io::Result<Stat> {
        statx(&self.file).map(|stat| convert(&stat))
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(statx(&self.file)?.stx_blocks * 512)
    }

    fn flags(&self) -> io::Result<Flags> {
        self.flags.map_or_else(|| statx(&self.file).map(|stat| Flags::of(&stat)), Ok)
    }

    fn project(&self) -> io::Result<Option<Project>> {
        if self.is_open {
            return Project::of(self.file.as_fd()).map(Some);
        }
        // Without `O_NONBLOCK`, another program's lease on the file would hold up the latch.
        match self.reopen(OFlags::RDONLY | OFlags::NONBLOCK) {
            Err(error) if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::WouldBlock) => {
                Ok(None)
            }
            file => Project::of(file?.as_fd()).map(Some),
        }
    }

    fn descriptor(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }

    fn is_open(&self) -> bool {
        self.is_open
    }

    fn lookup(&self, name: &[u8]) -> io::Result<(Handle, Stat)> {
        let fd = fs::openat(&self.file, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let stat = statx(&fd)?;
        // The files of one overlay may show the devices of its layers.
        if stat.stx_mnt_id != self.mount.place.0 || place(&stat) != self.mount.place && self.mount.overlay.is_none() {
            return Err(Errno::XDEV.into());
        }
        let mut found = Object::new(fd, false, &self.mount);
        found.flags = Some(Flags::of(&stat));
        let stat = convert(&stat);
        found.is_dir = stat.kind == FileType::Dir;
        if self.mount.overlay.is_some() && !found.is_dir {
            found.parent = Some(Parent::new(&self.stat()?));
        }
        Ok((Arc::new(found), stat))
    }

    fn pin_identity(&self) -> io::Result<bool> {
        if self.is_dir && self.mount.may_fold_case && self.folds_case()? {
            let reason = "a directory on the way ignores case, so undo could not tell its names apart";
            return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
        }
        self.mount.overlay.as_ref().map_or(Ok(false), |overlay| overlay.pin_identity(self).map(|()| true))
    }

    fn has_byte_lock(&self, xid: u64) -> io::Result<bool> {
        super::byte_lock::is_held(self.reopen(OFlags::RDONLY)?, xid)
    }

    fn holds_a_mount(&self) -> io::Result<bool> {
        match fs::readlinkat(&self.mount.descriptors, DecInt::from_fd(&self.file), Vec::new()) {
            // The directory's path is too long for the kernel to give, so no mount is reported. The purge copes with a
            // missed one.
            Err(Errno::NAMETOOLONG) => Ok(false),
            path => super::mounts::any_beneath(path?.as_bytes()),
        }
    }

    fn names(&self, visit: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<()> {
        for entry in fs::Dir::new(self.reopen(OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." && visit(name).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn target(&self) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.file, c"", Vec::new())?.into_bytes())
    }

    fn xattr_names(&self) -> io::Result<Vec<Vec<u8>>> {
        let list = sized(|buffer| match self.is_open {
            true => fs::flistxattr(&self.file, spare_capacity(buffer)),
            false => fs::listxattr(self.path(), spare_capacity(buffer)),
        });
        let list = list.or_else(|error| if error == Errno::OPNOTSUPP { Ok(Vec::new()) } else { Err(error) })?;
        let is_hidden = |name: &[u8]| name.is_empty() || self.is_root && name == STORE_XATTR.as_bytes();
        Ok(list.split(|&byte| byte == 0).filter(|name| !is_hidden(name)).map(Vec::from).collect())
    }

    fn xattr(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        Ok(sized(|buffer| fs::getxattr(self.path(), name, spare_capacity(buffer)))?)
    }

    fn set_xattr(&self, name: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        Ok(match value {
            Some(value) => fs::setxattr(self.path(), name, value, fs::XattrFlags::empty()),
            None => fs::removexattr(self.path(), name),
        }?)
    }

    fn chmod(&self, mode: u32) -> io::Result<()> {
        match super::raw::chmod(self.file.as_fd(), mode) {
            // An older kernel lacks `fchmodat2`, and an older container's filter refuses it. The fallback through
            // `/proc` takes twice as long.
            Err(nix::errno::Errno::ENOSYS | nix::errno::Errno::EPERM) => {}
            changed => return Ok(changed?),
        }
        let (name, mode) = (DecInt::from_fd(&self.file), Mode::from_raw_mode(mode));
        Ok(fs::chmodat(&self.mount.descriptors, name, mode, AtFlags::empty())?)
    }

    fn chown(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let (uid, gid) = (uid.filter(|&uid| uid != u32::MAX), gid.filter(|&gid| gid != u32::MAX));
        Ok(fs::chownat(&self.file, c"", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?)
    }

    fn set_mtime(&self, mtime: Timestamp) -> io::Result<()> {
        Ok(self.set_times(UNCHANGED, fs::Timespec { tv_sec: mtime.sec, tv_nsec: mtime.nsec.into() })?)
    }

    fn make_file(&self, mode: u32) -> io::Result<Handle> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        Ok(Object::wrap(fs::openat(&self.file, c".", flags, Mode::from_raw_mode(mode))?, true, &self.mount))
    }

    fn make_dir(&self, name: &[u8], mode: u32) -> io::Result<()> {
        Ok(fs::mkdirat(&self.file, name, Mode::from_raw_mode(mode))?)
    }

    fn make_symlink(&self, name: &[u8], target: &[u8]) -> io::Result<()> {
        Ok(fs::symlinkat(target, &self.file, name)?)
    }

    fn link(&self, name: &[u8], node: &dyn Node) -> io::Result<()> {
        let source = DecInt::from_fd(&Object::of(node)?.file);
        Ok(fs::linkat(&self.mount.descriptors, source, &self.file, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn rename(&self, name: &[u8], to: &dyn Node, to_name: &[u8], flag: RenameFlag) -> io::Result<()> {
        let flags = match flag {
            RenameFlag::Replace => fs::RenameFlags::empty(),
            RenameFlag::NoReplace => fs::RenameFlags::NOREPLACE,
            RenameFlag::Exchange => fs::RenameFlags::EXCHANGE,
        };
        let to = Object::of(to)?;
        if !std::ptr::eq(self, to) {
            to.anchor()?;
            (flag == RenameFlag::Exchange).then(|| self.anchor()).transpose()?;
        }
        Ok(fs::renameat_with(&self.file, name, &to.file, to_name, flags)?)
    }

    fn unlink(&self, name: &[u8]) -> io::Result<()> {
        Ok(fs::unlinkat(&self.file, name, AtFlags::empty())?)
    }

    fn remove_dir(&self, name: &[u8]) -> io::Result<()> {
        Ok(fs::unlinkat(&self.file, name, AtFlags::REMOVEDIR)?)
    }

    fn open(&self, write: bool) -> io::Result<Handle> {
        Ok(Object::wrap(self.reopen(if write { OFlags::WRONLY } else { OFlags::RDONLY })?, true, &self.mount))
    }

    fn open_at_once(&self) -> io::Result<Option<Handle>> {
        let file = crate::unless(Errno::WOULDBLOCK, self.reopen(OFlags::RDONLY | OFlags::NONBLOCK))?;
        Ok(file.map(|file| Object::wrap(file, true, &self.mount)))
    }

    fn open_for_update(&self) -> io::Result<Option<Handle>> {
        match self.reopen(OFlags::RDWR) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            file => {
                let mut opened = Object::new(file?, true, &self.mount);
                opened.flags = self.flags;
                Ok(Some(Arc::new(opened)))
            }
        }
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match rustix::io::retry_on_intr(|| {
                rustix::io::pread(&self.file, &mut buffer[filled..], offset + filled as u64)
            })? {
                0 => break,
                read => filled += read,
            }
        }
        Ok(filled)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn copy_range(&self, from: &dyn Node, Range { mut start, end }: Range<u64>) -> io::Result<u64> {
        let from = &Object::of(from)?.file;
        while start < end {
            let (mut to, len) = (start, (end - start) as usize);
            let copy = || fs::copy_file_range(from, Some(&mut start), &self.file, Some(&mut to), len);
            if rustix::io::retry_on_intr(copy)? == 0 {
                break;
            }
        }
        Ok(start)
    }

    fn reflink(&self, from: &dyn Node, range: Range<u64>) -> io::Result<bool> {
        super::raw::reflink(Object::of(from)?.file.as_fd(), self.file.as_fd(), range)
    }

    fn anchor(&self) -> io::Result<()> {
        let Some((root, anchored)) = &self.mount.anchored else { return Ok(()) };
        let (stat, mut anchored) = (self.stat()?, anchored.lock());
        if !anchored.contains(&(stat.ino, stat.born)) {
            match self.reopen(OFlags::RDONLY) {
                Ok(dir) if super::raw::is_committed_on_btrfs(dir.as_fd())? => {}
                Ok(dir) => fs::fsync(dir)?,
                Err(_) => fs::syncfs(root)?,
            }
            if anchored.len() == MAX_KNOWN_DURABLE {
                anchored.clear();
            }
            anchored.insert((stat.ino, stat.born));
        }
        Ok(())
    }

    fn drop_cache(&self) -> io::Result<()> {
        Ok(fs::fadvise(&self.file, 0, None, fs::Advice::DontNeed)?)
    }

    fn has_writer(&self) -> io::Result<Option<bool>> {
        super::has_writer(self.file.as_fd())
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        Ok(fs::ftruncate(&self.file, len)?)
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        let flags = fs::FallocateFlags::PUNCH_HOLE | fs::FallocateFlags::KEEP_SIZE;
        Ok(fs::fallocate(&self.file, flags, range.start, range.end - range.start)?)
    }

    fn is_hole(&self, range: Range<u64>) -> io::Result<bool> {
        // XFS sets space aside around a write to a shared block. A hole there passes for data while it is in the cache,
        // so the extents are checked too.
        Ok(self.next_data(range.start)?.is_none_or(|data| data >= range.end)
            || !super::raw::has_extents(self.file.as_fd(), range)?)
    }

    fn next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        match fs::seek(&self.file, fs::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        match fs::seek(&self.file, fs::SeekFrom::Hole(offset)) {
            Err(Errno::NXIO) => Ok(offset),
            found => Ok(found?),
        }
    }
}
