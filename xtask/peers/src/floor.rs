//! The floor of a commit with one flush: the same system calls, made by a program that does nothing else.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags, StatxFlags};

const LOG_SIZE: u64 = 4 << 20;
const CHECKPOINT: u64 = 1 << 20;
/// What the store logs for a file, beside its bytes.
const RECORDS: usize = 400;
/// The store forces its commits after this long, and then deletes what they have replaced.
const FORCE_AFTER: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Log {
    buffer: Vec<u8>,
    written: u64,
    durable: u64,
    has_leader: bool,
}

pub struct Floor {
    root: File,
    stash: File,
    segment: File,
    log: Mutex<Log>,
    flushed: Condvar,
    numbers: AtomicU64,
    checkpoints: AtomicU64,
    /// The paths in the stash, and how to remove each.
    replaced: Mutex<Vec<(String, AtFlags)>>,
}

fn stat(file: &File) -> rustix::io::Result<()> {
    fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::ALL).map(drop)
}

fn look_up(dir: &File, name: &str) -> rustix::io::Result<File> {
    let found = File::from(fs::openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?);
    stat(&found).map(|()| found)
}

impl Floor {
    pub fn new(root: &Path) -> Result<Floor> {
        std::fs::create_dir(root.join("stash"))?;
        let segment = File::create(root.join("log"))?;
        segment.write_all_at(&vec![0; 2 * LOG_SIZE as usize], 0).and_then(|()| segment.sync_all())?;
        let (log, flushed, numbers, checkpoints, replaced) = Default::default();
        Ok(Floor {
            root: File::open(root)?,
            stash: File::open(root.join("stash"))?,
            segment,
            log,
            flushed,
            numbers,
            checkpoints,
            replaced,
        })
    }

    /// Makes `record` durable. Threads that wait at the same time share a flush.
    fn flush(&self, record: &[u8]) -> Result<()> {
        let mut log = self.log.lock().expect("no thread panics");
        log.buffer.extend(record);
        let end = log.written + log.buffer.len() as u64;
        log = self.flushed.wait_while(log, |log| log.has_leader && log.durable < end).expect("no thread panics");
        if log.durable >= end {
            return Ok(());
        }
        let (bytes, at) = (std::mem::take(&mut log.buffer), log.written);
        (log.has_leader, log.written) = (true, at + bytes.len() as u64);
        drop(log);
        let flushed = self.segment.write_all_at(&bytes, at % LOG_SIZE).and_then(|()| self.segment.sync_data());
        // The store notes each flush in the log, after it.
        let flushed = flushed.and_then(|()| self.segment.write_all_at(&[1; 16], at % LOG_SIZE + bytes.len() as u64));
        let mut log = self.log.lock().expect("no thread panics");
        (log.has_leader, log.durable) = (false, log.written);
        self.flushed.notify_all();
        Ok(flushed?)
    }

    pub fn put(&self, names: &[String], data: &[u8], has_company: bool) -> Result<()> {
        let link_to = |fd: &dyn AsRawFd| format!("/proc/self/fd/{}", fd.as_raw_fd());
        let stage = |name: &String| -> Result<File> {
            let new = File::from(fs::openat(&self.root, c".", OFlags::TMPFILE | OFlags::RDWR, 0o644.into())?);
            let old = look_up(&self.root, name)?;
            fs::listxattr(link_to(&old), &mut [0u8; 256])?;
            stat(&new)?;
            new.write_all_at(data, 0)?;
            fs::flistxattr(&new, &mut [0u8; 256])?;
            Ok(new)
        };
        let check_root = || (0..3).try_for_each(|_| stat(&self.root));
        // Beside other threads the store plans a lone put twice: before it has the new file, and after.
        if let ([name], true) = (names, has_company) {
            check_root().and_then(|()| look_up(&self.root, name))?;
        }
        check_root()?;
        let staged = names.iter().map(stage).collect::<Result<Vec<File>>>()?;
        // The store checks that its directory and its log are in place.
        ["stash", "", "log"].into_iter().try_for_each(|name| {
            fs::statx(&self.root, name, AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::SIZE).map(drop)
        })?;
        // The record has the attributes that each file has got.
        staged.iter().try_for_each(|new| stat(new).and_then(|()| fs::flistxattr(new, &mut [0u8; 256]).map(drop)))?;
        self.flush(&vec![1; names.len() * (data.len() + RECORDS)])?;
        // A commit of several files has a directory in the stash.
        let number = self.numbers.fetch_add(1, Ordering::Relaxed).to_string();
        let shelf = (names.len() > 1).then(|| number.clone());
        shelf.iter().try_for_each(|shelf| fs::mkdirat(&self.stash, shelf, 0o700.into()))?;
        let mut replaced = Vec::new();
        for (name, new) in names.iter().zip(staged) {
            let stashed = shelf.as_ref().map_or(number.clone(), |shelf| format!("{shelf}/{name}"));
            stat(&new)?;
            fs::linkat(fs::CWD, link_to(&new), &self.stash, &stashed, AtFlags::SYMLINK_FOLLOW)?;
            fs::renameat_with(&self.stash, &stashed, &self.root, name, RenameFlags::EXCHANGE)?;
            // The store holds the file until it is forced, but not for writing.
            File::open(link_to(&new))?;
            replaced.push((stashed, AtFlags::empty()));
        }
        replaced.extend(shelf.map(|shelf| (shelf, AtFlags::REMOVEDIR)));
        self.replaced.lock().expect("no thread panics").extend(replaced);
        Ok(())
    }

    /// Forces the commits so far, and deletes what they have replaced.
    fn purge(&self) -> Result<()> {
        let replaced = std::mem::take(&mut *self.replaced.lock().expect("no thread panics"));
        fs::syncfs(&self.root)?;
        for (path, flags) in &replaced {
            let _old = look_up(&self.stash, path)?;
            fs::unlinkat(&self.stash, path, *flags)?;
        }
        self.stash.sync_all()?;
        self.checkpoint()
    }

    /// After each so many bytes of log, replaces the two files of a checkpoint.
    fn checkpoint(&self) -> Result<()> {
        let due = self.log.lock().expect("no thread panics").durable / CHECKPOINT;
        if self.checkpoints.swap(due, Ordering::Relaxed) == due {
            return Ok(());
        }
        for name in ["index", "checkpoint"] {
            let flags = OFlags::CREATE | OFlags::WRONLY;
            let file = File::from(fs::openat(&self.stash, "new", flags, 0o600.into())?);
            file.write_all_at(&[1; RECORDS], 0).and_then(|()| file.sync_all())?;
            fs::renameat(&self.stash, "new", &self.stash, name)?;
            self.stash.sync_all()?;
        }
        Ok(())
    }

    /// Runs `work` beside a thread that purges. `work` gets the call that waits for the last purge.
    pub fn with_worker<T>(&self, work: impl FnOnce(Box<dyn FnOnce() -> Result<()> + '_>) -> Result<T>) -> Result<T> {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let worker = scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::thread::park_timeout(FORCE_AFTER);
                    self.purge()?;
                }
                Ok::<_, anyhow::Error>(())
            });
            let outcome = work(Box::new(|| {
                is_over.store(true, Ordering::Relaxed);
                worker.thread().unpark();
                self.purge().and(worker.join().expect("no thread panics"))
            }));
            is_over.store(true, Ordering::Relaxed);
            outcome
        })
    }
}
