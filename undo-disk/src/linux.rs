//! The real filesystem under a root.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags, StatxFlags};
use rustix::process::{self, Gid, Resource};
use undo_wal::storage::{Backend, Ring};

use crate::node::{Mount, OPEN_HANDLES, Object, place, statx};
use crate::overlay::Overlay;
use crate::reserve::Reserve;
use crate::{Disk, Handle, Node, Stat};

const BTRFS: u32 = 0x9123_683E;
const OVERLAYFS: u32 = 0x794C_7630;
/// The filesystems in which single directories can ignore case, if the kernel is built for it.
const FOLDING: [(u32, &str); 3] = [(0xEF53, "ext4"), (0xF2F5_2010, "f2fs"), (0x0102_1994, "tmpfs")];
/// From this many up, syncs are faster side by side on io_uring than one after another.
const SIDE_BY_SIDE: usize = 3;

/// The filesystem under a real directory.
#[derive(Debug)]
pub struct Linux {
    path: PathBuf,
    root: Arc<Object>,
    /// A descriptor of the root. `syncfs` reports the write errors since its descriptor was opened.
    for_syncfs: OwnedFd,
    handle_budget: u64,
    reserve: Reserve,
    syncfs_reports_errors: bool,
    uid: u32,
    ring: LazyLock<Option<Ring>>,
}

/// `syncfs` reports failed writeback from Linux 5.8, and a failure of the filesystem's own sync from 5.17. It looks
/// for failed writeback on the filesystem that it is given, so on an overlay it misses the upper layer's.
fn syncfs_reports_errors(filesystem: u32, release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse::<u32>().ok());
    filesystem != OVERLAYFS && numbers.next().flatten().zip(numbers.next().flatten()) >= Some((5, 17))
}

impl Linux {
    /// Opens the tree at `root`, which must exist.
    pub fn open(root: &Path, backend: Backend) -> io::Result<Linux> {
        let path = root.canonicalize()?;
        let open_dir = |path: &Path, flags| fs::open(path, flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let for_syncfs = open_dir(&path, OFlags::RDONLY)?;
        let stat = statx(&for_syncfs)?;
        let descriptors = open_dir("/proc/self/fd".as_ref(), OFlags::PATH)
            .map_err(|cause| io::Error::other(format!("/proc must be mounted: {cause}")))?;
        let kind = fs::fstatfs(&for_syncfs)?.f_type as u32;
        let anchored =
            (kind == BTRFS).then(|| for_syncfs.try_clone()).transpose()?.map(|root| (root, Mutex::default()));
        let overlay = (kind == OVERLAYFS).then(|| Overlay::of_mount(stat.stx_mnt_id)).transpose()?;
        let may_fold_case = FOLDING
            .iter()
            .any(|&(magic, name)| magic == kind && Path::new(&format!("/sys/fs/{name}/features/casefold")).exists());
        let mount = Arc::new(Mount { descriptors, place: place(&stat), overlay, may_fold_case, anchored });
        let root = Object::root(for_syncfs.try_clone()?, &mount);
        // On an overlay it is the upper layer that must record birth times.
        root.pin_identity()?;
        if statx(&for_syncfs)?.stx_mask & StatxFlags::BTIME.bits() == 0 {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "its filesystem records no birth times"));
        }
        let handle_budget = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        Ok(Linux {
            root,
            handle_budget,
            reserve: Reserve::new(handle_budget, mount.descriptors.try_clone()?),
            syncfs_reports_errors: std::fs::read_to_string("/proc/sys/kernel/osrelease")
                .is_ok_and(|release| syncfs_reports_errors(kind, &release)),
            uid: process::geteuid().as_raw(),
            // A refusal of io_uring is ignored here, since the undo log's storage reports it.
            ring: LazyLock::new(if backend == Backend::Sync { || None } else { || Ring::new().ok() }),
            for_syncfs,
            path,
        })
    }

    /// The directory at the absolute `path`, which may lie outside the root. Fails with `EXDEV` on another mount.
    pub fn open_dir(&self, path: &Path) -> io::Result<(Handle, Stat)> {
        match self.root.lookup(path.as_os_str().as_encoded_bytes())? {
            (_, stat) if stat.kind != undo_state::FileType::Dir => Err(rustix::io::Errno::NOTDIR.into()),
            dir => Ok(dir),
        }
    }
}

impl Disk for Linux {
    fn root(&self) -> Handle {
        self.root.clone()
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn uid(&self) -> u32 {
        self.uid
    }

    fn may_use_group(&self, gid: u32) -> bool {
        let is_it = |group: &Gid| group.as_raw() == gid;
        self.uid == 0 || is_it(&process::getegid()) || process::getgroups().is_ok_and(|all| all.iter().any(is_it))
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn boot(&self) -> Option<u128> {
        /// `STATX_MNT_ID_UNIQUE`, from Linux 6.8. The plain id of a mount is used again.
        const UNIQUE_MOUNT: StatxFlags = StatxFlags::from_bits_retain(0x4000);
        let stat = fs::statx(&self.for_syncfs, c"", fs::AtFlags::EMPTY_PATH, UNIQUE_MOUNT).ok()?;
        let mount = (stat.stx_mask & UNIQUE_MOUNT.bits() != 0).then_some(stat.stx_mnt_id)?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
        Some(twox_hash::XxHash3_128::oneshot_with_seed(mount, &boot))
    }

    fn space(&self) -> io::Result<Option<super::Space>> {
        let stat = fs::fstatvfs(&self.for_syncfs)?;
        Ok((stat.f_blocks > 0)
            .then(|| super::Space { free: stat.f_bavail * stat.f_frsize, total: stat.f_blocks * stat.f_frsize }))
    }

    fn pause(&self, time: Duration) {
        std::thread::sleep(time);
    }

    fn has_second_core(&self) -> bool {
        static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
        *CORES > 1
    }

    fn side_by_side(&self, own: &mut dyn FnMut(), other: &mut (dyn FnMut() + Send)) {
        let has_run = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("undo-lane".into()).spawn_scoped(scope, &mut *other);
            own();
            thread.is_ok()
        });
        if !has_run {
            other();
        }
    }

    fn is_short_of_handles(&self) -> bool {
        self.reserve.is_spent() || OPEN_HANDLES.load(Ordering::Relaxed) > self.handle_budget
    }

    fn handle_budget(&self) -> usize {
        // Once the reserve is spent no handle is kept, or undo would use up the descriptors that were released for it.
        if self.reserve.is_spent() { 0 } else { self.handle_budget.try_into().unwrap_or(usize::MAX) }
    }

    fn hold_descriptors(&self) {
        self.reserve.hold();
    }

    fn release_descriptors(&self) -> bool {
        self.reserve.release()
    }

    fn sync(&self, nodes: &[Handle]) -> io::Result<bool> {
        let mut opened = Vec::new();
        for node in nodes {
            let object = Object::of(&**node)?;
            match (!object.is_open).then(|| object.reopen(OFlags::RDONLY | OFlags::NONBLOCK)).transpose() {
                Ok(reopened) => opened.push((object, reopened)),
                Err(_) => return Ok(false),
            }
        }
        let files = opened.iter().map(|(object, reopened)| reopened.as_ref().map_or(object.file.as_fd(), AsFd::as_fd));
        match (nodes.len() >= SIDE_BY_SIDE).then(|| self.ring.as_ref()).flatten() {
            Some(ring) => ring.sync_all(&files.collect::<Vec<_>>())?,
            None => files.into_iter().try_for_each(fs::fsync)?,
        }
        Ok(true)
    }

    fn sync_everything(&self) -> io::Result<()> {
        Ok(fs::syncfs(&self.for_syncfs)?)
    }

    /// On btrfs each sync writes a log tree and the superblock, with two flushes, and `syncfs` takes no more.
    fn several(&self) -> usize {
        if self.root.mount.anchored.is_some() { SIDE_BY_SIDE } else { crate::SEVERAL }
    }

    fn unsynced_bytes(&self) -> Option<u64> {
        unsynced_bytes()
    }

    fn syncfs_reports_errors(&self) -> bool {
        self.syncfs_reports_errors
    }
}

/// The count is for all filesystems together, since the kernel gives no other.
pub(crate) fn unsynced_bytes() -> Option<u64> {
    // `/proc/meminfo` reports no size, so without a buffer of this size it would be read a few bytes at a time.
    let mut info = String::with_capacity(4096);
    std::fs::File::open("/proc/meminfo").ok()?.read_to_string(&mut info).ok()?;
    let kib = |name| info.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse().ok());
    Some(kib("Dirty:").zip(kib("Writeback:")).map(|(dirty, writeback): (u64, u64)| dirty + writeback)? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syncfs_is_trusted_only_on_a_recent_kernel_and_off_overlayfs() {
        let releases = ["4.18.0-553.el8", "5.8.1", "5.16.20", "5.17-rc1", "6.1.0-13-amd64", "10.0", "odd"];
        let trusted = releases.map(|release| syncfs_reports_errors(BTRFS, release));
        assert_eq!(trusted, [false, false, false, true, true, true, false]);
        assert!(!syncfs_reports_errors(OVERLAYFS, "6.12.0"));
    }
}
