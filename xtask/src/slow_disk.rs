//! A disk whose cache takes a while to flush, as a laptop's does.
//!
//! It is a loop device over a file in FUSE. The kernel passes reads and writes straight to a real file, and sends only
//! each flush here, as an `fsync`.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use fuser::{
    BackgroundSession, BackingId, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, OpenFlags, ReplyAttr, ReplyEmpty, ReplyEntry, ReplyOpen, Request,
};

use crate::image::Image;

const SIZE: u64 = 16 << 30;
const FOR_GOOD: Duration = Duration::from_secs(1 << 30);

/// An ext4 on such a disk. The fields are dropped in their order.
pub(crate) struct SlowDisk {
    image: Image,
    _session: BackgroundSession,
    _dir: tempfile::TempDir,
}

impl SlowDisk {
    /// The disk's bytes go in a nameless file beneath `dir`.
    pub(crate) fn new(dir: &Path, delay: Duration) -> Result<SlowDisk> {
        ensure!(crate::shell::is_root(), "a slow disk is a loop device, which needs root");
        let (file, dir) = (tempfile::tempfile_in(dir)?, tempfile::tempdir()?);
        file.set_len(SIZE)?;
        let session = fuser::spawn_mount(Slow { file, delay, backing: OnceLock::new() }, &dir, &Default::default())
            .context("a slow disk needs FUSE with passthrough, from Linux 6.9")?;
        Ok(SlowDisk { image: Image::ext4_in(dir.path().join("disk"))?, _session: session, _dir: dir })
    }

    pub(crate) fn mount_point(&self) -> PathBuf {
        self.image.mount_point()
    }
}

/// A directory in which every name is the one file.
struct Slow {
    file: File,
    delay: Duration,
    backing: OnceLock<BackingId>,
}

fn attributes(ino: INodeNo) -> FileAttr {
    let (kind, size) = if ino == INodeNo::ROOT { (FileType::Directory, 0) } else { (FileType::RegularFile, SIZE) };
    let [atime, mtime, ctime, crtime] = [SystemTime::UNIX_EPOCH; 4];
    let (blocks, uid, gid, rdev, flags) = Default::default();
    FileAttr {
        ino,
        size,
        blocks,
        atime,
        mtime,
        ctime,
        crtime,
        kind,
        perm: 0o700,
        nlink: 1,
        uid,
        gid,
        rdev,
        blksize: 4096,
        flags,
    }
}

impl Filesystem for Slow {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let is_set =
            config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok() && config.set_max_stack_depth(2).is_ok();
        if is_set { Ok(()) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&FOR_GOOD, &attributes(INodeNo(2)), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&FOR_GOOD, &attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let backing = match self.backing.get() {
            Some(backing) => Ok(backing),
            None => reply.open_backing(&self.file).map(|backing| self.backing.get_or_init(|| backing)),
        };
        match backing {
            Ok(backing) => reply.opened_passthrough(FileHandle(0), FopenFlags::empty(), backing),
            Err(error) => reply.error(Errno::from(error)),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        match self.file.sync_data().map(|()| std::thread::sleep(self.delay)) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(Errno::from(error)),
        }
    }
}
