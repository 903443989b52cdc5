use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FallocateFlags, FlockOperation, IFlags, Mode, OFlags, SeekFrom};
use rustix::io::Errno;

use super::mapped::Mapped;
use super::uring::Ring;
use super::{File, Storage};

const BTRFS: u32 = 0x9123_683E;
/// How long to wait for the lock, which outlives its closer while a forked child has not yet called `exec`.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

/// io_uring hands a sync to another thread. Below this size that is a large part of a flush's cost.
const LARGE_FLUSH: usize = 64 << 10;

/// How a [`Directory`] makes writes durable. The files are the same either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// `Uring` for large flushes, where the kernel allows it, and `Sync` for small ones, for which it is faster.
    #[default]
    Auto,
    /// A write and a sync, linked in one io_uring submission.
    Uring,
    /// `pwrite` and `fdatasync`.
    Sync,
}

/// A [`Storage`] in a directory.
#[derive(Debug)]
pub struct Directory {
    fd: OwnedFd,
    access: OFlags,
    /// The ring, and the size from which a flush uses it.
    ring: Option<(Arc<Ring>, usize)>,
}

impl Directory {
    /// Opens and locks `path`, making it if need be. Its parent must exist.
    ///
    /// Fails with [`io::ErrorKind::WouldBlock`] while it is open elsewhere.
    pub fn open(path: impl AsRef<Path>, backend: Backend) -> io::Result<Directory> {
        let ring = match backend {
            Backend::Sync => None,
            Backend::Uring => Some(Ring::new().map_err(|e| io::Error::new(e.kind(), format!("io_uring: {e}")))?),
            Backend::Auto => Ring::new()
                .inspect_err(|cause| tracing::info!(%cause, "io_uring is refused; using pwrite and fdatasync"))
                .ok(),
        };
        match fs::DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let ring = ring.map(|ring| (Arc::new(ring), if backend == Backend::Auto { LARGE_FLUSH } else { 0 }));
        let this = Directory { access: OFlags::RDWR, ring, ..Directory::read_only(path)? };
        this.lock()?;
        if this.list()?.is_empty() {
            if rustix::fs::fstatfs(&this.fd)?.f_type as u32 == BTRFS {
                // Copy-on-write would need new space for every overwrite. New files inherit the flag.
                rustix::fs::ioctl_setflags(&this.fd, rustix::fs::ioctl_getflags(&this.fd)? | IFlags::NOCOW)?;
            }
            this.file("..", OFlags::RDONLY)?.sync_all()?;
        }
        Ok(this)
    }

    /// Opens `path` for reading, with no lock.
    pub fn read_only(path: impl AsRef<Path>) -> io::Result<Directory> {
        let fd = rustix::fs::open(path.as_ref(), OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Directory { fd, access: OFlags::RDONLY, ring: None })
    }

    fn lock(&self) -> io::Result<()> {
        let started = Instant::now();
        loop {
            match rustix::fs::flock(&self.fd, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) if started.elapsed() < LOCK_PATIENCE => std::thread::sleep(LOCK_PATIENCE / 200),
                Err(Errno::WOULDBLOCK) => {
                    return Err(io::Error::new(io::ErrorKind::WouldBlock, "it is open elsewhere"));
                }
                locked => return Ok(locked?),
            }
        }
    }

    fn file(&self, name: &str, flags: OFlags) -> io::Result<fs::File> {
        Ok(rustix::fs::openat(&self.fd, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
    }

    fn wrap(&self, file: fs::File) -> io::Result<Arc<dyn File>> {
        // Read-ahead would fill the page cache with a segment's unused zeros, and they would then count as data.
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
        Ok(Arc::new(Plain { file, ring: self.ring.clone() }))
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Storage for Directory {
    fn list(&self) -> io::Result<Vec<String>> {
        let names = rustix::fs::Dir::read_from(&self.fd)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
        names.filter(|name: &io::Result<String>| !matches!(name.as_deref(), Ok("." | ".."))).collect()
    }

    fn create(&self, name: &str, reserve: u64) -> io::Result<Arc<dyn File>> {
        let file = self.file(name, self.access | OFlags::CREATE | OFlags::TRUNC)?;
        if reserve > 0
            && let Err(error) = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, reserve)
        {
            // A failed `fallocate` keeps the blocks that it did get, which on a full disk are the last free space.
            file.set_len(0)?;
            if error != Errno::OPNOTSUPP {
                return Err(error.into());
            }
            file.set_len(reserve)?;
        }
        self.wrap(file)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.wrap(self.file(name, self.access)?)
    }

    fn open_sealed(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(Mapped::new(self.file(name, OFlags::RDONLY)?)?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.fd, from, &self.fd, to)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.fd, name, AtFlags::empty())?)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::fsync(&self.fd)?)
    }

    fn backend(&self) -> &'static str {
        if self.ring.is_some() { "uring" } else { "sync" }
    }
}

/// Writes are buffered on both back ends. io_uring runs them on threads of this process, so none of them can land
/// after the process is gone and its lock is free.
#[derive(Debug)]
struct Plain {
    file: fs::File,
    ring: Option<(Arc<Ring>, usize)>,
}

impl File for Plain {
    fn size(&self) -> io::Result<u64> {
        Ok(rustix::fs::seek(&self.file, SeekFrom::End(0))?)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn write_and_sync(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let done = match &self.ring {
            Some((ring, least)) if bytes.len() >= *least => match ring.write_and_sync(&self.file, bytes, offset)? {
                None => return Ok(()),
                Some(written) => written,
            },
            _ => 0,
        };
        self.write_at(&bytes[done..], offset + done as u64)?;
        self.file.sync_data()
    }

    #[allow(unsafe_code)]
    fn start_writeback(&self, offset: u64, len: u64) -> io::Result<()> {
        let fd = self.file.as_raw_fd();
        // SAFETY: it takes no pointer. Since it does not wait, it leaves the report of a lost write to the next sync.
        let result = unsafe { libc::sync_file_range(fd, offset as _, len as _, libc::SYNC_FILE_RANGE_WRITE) };
        // A sandbox may refuse the call, and the log does not depend on it.
        let is_refusal = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM));
        (result != 0).then(io::Error::last_os_error).filter(|error| !is_refusal(error)).map_or(Ok(()), Err)
    }

    fn data_end(&self) -> io::Result<u64> {
        let mut end = 0;
        loop {
            match rustix::fs::seek(&self.file, SeekFrom::Data(end)) {
                Ok(data) => end = rustix::fs::seek(&self.file, SeekFrom::Hole(data))?,
                Err(Errno::NXIO) => return Ok(end),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
