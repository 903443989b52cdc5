//! The floor of a command under `run`: a supervisor that makes the same system calls for each file, and does nothing else.
//!
//! It knows only the calls of tar, rm and `git checkout`. It leaves out most of what `run` does once for each directory, so
//! it errs on the fast side.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, inotify};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::supervisor::{self, Call, Reply};

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// The size of a record in the log, and of an item in a manifest.
const RECORD: [u8; 160] = [1; 160];
/// An idle store's log is one small segment. The next ones have the second size.
const SEGMENTS: [u64; 2] = [256 << 10, 4 << 20];
/// A change flushes the log if the last flush is so long ago. A sync in the background can start as often.
const PATIENCE: Duration = Duration::from_millis(250);
/// The filesystem is synced in the background after the first number of new files, and then after as many more as there
/// are, up to the second.
const WRITE_BEHIND: [usize; 2] = [512, 2048];

/// The index is written out after so many records, and every few times it is synced.
const CHECKPOINT: u64 = 1024;
const SOFT_PER_DURABLE: u64 = 8;
/// For so long after a checkpoint, the ctime of the log's directory proves nothing, and each of its names is checked.
const CLOCK_TICK: Duration = Duration::from_millis(25);
/// One check that the store is in place serves for so long.
const GRACE: Duration = Duration::from_millis(1);
/// The events of the watches are read after so many new files.
const ROUND: usize = 512;
/// An entry keeps the bytes of so many new files.
const COPIES: usize = 1000;

/// What `/proc` has of the last caller.
struct Caller {
    thread: u32,
    tasks: OwnedFd,
    descriptors: OwnedFd,
    status: File,
    name: File,
}

/// The name of a new file, and its watch.
type Made = (Vec<u8>, i32);

/// It stands for a store that exists before the command starts.
pub(super) struct Floor {
    dir: tempfile::TempDir,
    home: File,
    log: File,
    /// How much of the present segment is used, and its size.
    logged: u64,
    segment_size: u64,
    records: u64,
    flushed_at: Instant,
    checkpointed_at: Instant,
    checked_at: Instant,
    watches: OwnedFd,
    own_descriptors: OwnedFd,
    caller: Option<Caller>,
    made: Vec<(PathBuf, Vec<Made>)>,
    /// Whether the command makes its directories, as tar does. One announcement then serves each.
    fills_new_directories: bool,
    new_files: usize,
    stashed: usize,
}

fn stat(dir: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<fs::Statx> {
    fs::statx(dir, name, AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

fn look_up(dir: impl AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    let found = fs::openat(dir, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
    stat(&found, c"").map(|_| found)
}

/// Puts a new segment in the place of the last, which keeps another name.
fn new_segment(dir: &Path, size: u64) -> Result<File> {
    let segment = File::create_new(dir.join("new"))?;
    fs::fallocate(&segment, fs::FallocateFlags::empty(), 0, size)?;
    segment.write_all_at(&RECORD, 0).and_then(|()| segment.sync_all())?;
    std::fs::hard_link(dir.join("new"), dir.join(format!("{}.seg", fs::fstat(&segment)?.st_ino)))?;
    std::fs::rename(dir.join("new"), dir.join("log"))?;
    Ok(File::open(dir)?.sync_all().map(|()| segment)?)
}

impl Floor {
    /// Its files lie in `parent`, which must be on the command's filesystem.
    pub(super) fn new(parent: &Path) -> Result<Floor> {
        let dir = tempfile::tempdir_in(parent)?;
        let (log, segment_size) = (new_segment(dir.path(), SEGMENTS[0])?, SEGMENTS[0]);
        let (logged, records, caller, made, new_files, stashed) = Default::default();
        let (home, watches) =
            (File::open(&dir)?, inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?);
        let (own_descriptors, flushed_at) = (fs::open("/proc/self/fd", HANDLE, Mode::empty())?, Instant::now());
        Ok(Floor {
            dir,
            home,
            log,
            logged,
            segment_size,
            records,
            flushed_at,
            checkpointed_at: flushed_at,
            checked_at: flushed_at,
            watches,
            own_descriptors,
            caller,
            made,
            fills_new_directories: false,
            new_files,
            stashed,
        })
    }

    /// Runs `command`, and commits it.
    pub(super) fn run(&mut self, command: &mut Command) -> Result<()> {
        let own_cpus = sched_getaffinity(None)?;
        let (syncs_due, due) = std::sync::mpsc::sync_channel(0);
        let home = self.home.try_clone()?;
        let syncer = std::thread::spawn(move || due.iter().try_for_each(|()| fs::syncfs(&home)));
        let (mut due_at, mut ticked_at) = (WRITE_BEHIND[0], Instant::now());
        supervisor::run(command, &mut |call| {
            let is_tick = ticked_at.elapsed() >= PATIENCE;
            if is_tick {
                ticked_at = Instant::now();
            }
            if is_tick && self.new_files >= due_at && syncs_due.try_send(()).is_ok() {
                due_at = self.new_files + self.new_files.min(WRITE_BEHIND[1]);
            }
            self.answer(call)
        })?;
        drop(syncs_due);
        sched_setaffinity(None, &own_cpus)?;
        syncer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        self.commit()
    }

    fn caller(&mut self, thread: u32) -> Result<&Caller> {
        let (path, known) = (|name| format!("/proc/{thread}/{name}"), self.caller.take());
        let open = || {
            let [tasks, descriptors] = ["task", "fd"].map(|name| fs::open(path(name), HANDLE, Mode::empty()));
            let [status, name] = ["status", "comm"].map(|name| File::open(path(name)));
            anyhow::Ok(Caller { thread, tasks: tasks?, descriptors: descriptors?, status: status?, name: name? })
        };
        Ok(self.caller.insert(known.filter(|it| it.thread == thread).map_or_else(open, Ok)?))
    }

    fn answer(&mut self, call: &Call) -> Result<Reply> {
        self.fills_new_directories |= call.is_at_mkdir();
        let caller = self.caller(call.thread())?;
        stat(&caller.tasks, c"")?;
        if !call.is_known() {
            return Ok(Reply::Continue);
        }
        let (start, Some(path)) = call.subject()? else {
            return Ok(stat(&caller.descriptors, call.argument(0).to_string()).map(|_| Reply::Continue)?);
        };
        let mut dir = match start {
            libc::AT_FDCWD => fs::open(format!("/proc/{}/cwd", call.thread()), HANDLE, Mode::empty()),
            fd => fs::openat(&caller.descriptors, fd.to_string(), HANDLE, Mode::empty()),
        }?;
        caller.status.read_at(&mut [0; 4096], 0)?;
        let (above, name) = path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
        if !above.is_empty() {
            let Ok(found) = fs::openat2(&dir, above, HANDLE, Mode::empty(), ResolveFlags::NO_SYMLINKS) else {
                return Ok(Reply::Continue);
            };
            dir = found;
        }
        stat(&dir, c"")?;
        let is_creation = call.creation();
        let found = match is_creation {
            Some(_) => {
                fs::openat(&dir, name, HANDLE | OFlags::NOFOLLOW, Mode::empty()).and_then(|it| stat(it, c"")).ok()
            }
            None => stat(&dir, name).ok(),
        };
        if is_creation.is_some() {
            caller.name.read_at(&mut [0; 16], 0)?;
        }
        let place = fs::readlinkat(&self.own_descriptors, dir.as_raw_fd().to_string(), Vec::new())?;
        let is_dir = |found: &fs::Statx| fs::FileType::from_raw_mode(found.stx_mode.into()).is_dir();
        let is_empty =
            || fs::Dir::new(fs::openat(&dir, name, OFlags::DIRECTORY, Mode::empty())?).map(|it| it.take(3).count() < 3);
        match (is_creation, found) {
            (Some((flags, mode)), None) => self.create(call, (&dir, place.to_str()?.as_ref()), name, flags, mode),
            (_, Some(found)) if call.is_removal() && (!is_dir(&found) || is_empty()?) => self.stash(call, &dir, name),
            _ => self.log_change(call).map(|()| Reply::Continue),
        }
    }

    /// Checks that the caller waits and that the store is in place, and writes a record.
    fn log_change(&mut self, call: &Call) -> Result<()> {
        call.confirm()?;
        if self.checked_at.elapsed() >= GRACE {
            self.checked_at = Instant::now();
            self.check_store()?;
        }
        self.append()
    }

    fn check_store(&self) -> Result<()> {
        stat(CWD, self.dir.path())?;
        let names = if self.checkpointed_at.elapsed() < CLOCK_TICK { 6 } else { 1 };
        std::iter::repeat_n(c"log", names).chain([c""]).try_for_each(|name| {
            fs::statx(&self.home, name, AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::SIZE).map(drop)
        })?;
        Ok(())
    }

    fn append(&mut self) -> Result<()> {
        if self.logged >= self.segment_size {
            self.log.sync_data()?;
            (self.logged, self.segment_size) = (0, SEGMENTS[1]);
            self.log = new_segment(self.dir.path(), self.segment_size)?;
        }
        self.log.write_all_at(&RECORD, self.logged)?;
        self.logged += RECORD.len() as u64;
        if self.flushed_at.elapsed() > PATIENCE {
            self.flushed_at = self.log.sync_data().map(|()| Instant::now())?;
        }
        Ok(())
    }

    /// Counts so many records of the store's, and takes a checkpoint if they make one due.
    fn count_records(&mut self, records: u64) -> Result<()> {
        self.records += records;
        let is_durable = (self.records / CHECKPOINT).is_multiple_of(SOFT_PER_DURABLE);
        if self.records % CHECKPOINT < records { self.checkpoint(is_durable) } else { Ok(()) }
    }

    fn checkpoint(&mut self, is_durable: bool) -> Result<()> {
        let sync = |file: &File| if is_durable { file.sync_data() } else { Ok(()) };
        sync(&self.log)?;
        for (name, len) in [("index", 48 * CHECKPOINT as usize), ("checkpoint", RECORD.len())] {
            let file = File::create(self.dir.path().join("new"))?;
            file.write_all_at(&vec![1; len], 0).and_then(|()| sync(&file))?;
            fs::renameat(&self.home, "new", &self.home, format!("{name}{}", self.records))?;
            sync(&self.home)?;
        }
        self.checkpointed_at = Instant::now();
        Ok(())
    }

    fn read_events(&self) -> Result<()> {
        loop {
            match rustix::io::read(&self.watches, &mut [0u8; 8192]) {
                Err(rustix::io::Errno::AGAIN) => return Ok(()),
                read => read?,
            };
        }
    }

    fn create(
        &mut self,
        call: &Call,
        (dir, path): (&OwnedFd, &Path),
        name: &[u8],
        flags: OFlags,
        mode: Mode,
    ) -> Result<Reply> {
        let is_again = self.made.last().is_some_and(|(last, _)| last == path);
        // git's names are announced along with their removal.
        let is_announced = is_again || !self.fills_new_directories;
        if is_announced { Ok(call.confirm()?) } else { self.log_change(call) }?;
        let file = fs::openat(dir, name, flags | OFlags::CLOEXEC, mode)?;
        if !self.fills_new_directories {
            // The next cover meets the new file.
            look_up(dir, name)?;
        }
        stat(dir, name)?;
        self.append()?;
        stat(&file, c"")?;
        self.count_records(if is_announced && self.fills_new_directories { 2 } else { 3 })?;
        let watch = |fd: &OwnedFd, events| {
            let link = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
            inotify::add_watch(&self.watches, link, inotify::WatchFlags::CLOSE_WRITE | events)
        };
        let own_watch = watch(&file, inotify::WatchFlags::OPEN)?;
        if !is_again {
            watch(dir, inotify::WatchFlags::empty())?;
            self.made.push((path.into(), Vec::new()));
            sched_setaffinity(None, &only(sched_getcpu()))?;
        }
        self.made.last_mut().context("it has just been added")?.1.push((name.into(), own_watch));
        self.new_files += 1;
        self.new_files.is_multiple_of(ROUND).then(|| self.read_events()).transpose()?;
        let caller = Pid::from_raw(call.thread() as i32);
        let own_cpus = sched_getaffinity(caller)?;
        sched_setaffinity(caller, &only(sched_getcpu()))?;
        let number = call.give(&file)?;
        Ok(sched_setaffinity(caller, &own_cpus).map(|()| Reply::Return(number))?)
    }

    fn stash(&mut self, call: &Call, dir: &OwnedFd, name: &[u8]) -> Result<Reply> {
        fs::accessat(dir, c".", fs::Access::WRITE_OK, AtFlags::EACCESS)?;
        // Once for the cover, and once for the change.
        let _looked_up = look_up(dir, name).and_then(|_| look_up(dir, name))?;
        self.log_change(call)?;
        self.count_records(2)?;
        fs::renameat(dir, name, &self.home, self.stashed.to_string())?;
        self.stashed += 1;
        Ok(Reply::Return(0))
    }

    /// Reads what history keeps of an object, and returns how many bytes it has.
    fn observe(&self, dir: impl AsFd, name: &[u8], bytes: &mut [u8]) -> Result<usize> {
        // The command may have moved what it has made.
        let Ok(found) = look_up(dir, name) else { return Ok(0) };
        let file = fs::openat(&self.own_descriptors, found.as_raw_fd().to_string(), OFlags::CLOEXEC, Mode::empty())?;
        fs::flistxattr(&file, &mut [0u8; 256])?;
        match File::from(file).read(bytes) {
            Err(error) if error.kind() == std::io::ErrorKind::IsADirectory => Ok(0),
            read => Ok(read?),
        }
    }

    fn commit(&mut self) -> Result<()> {
        let (mut manifest, mut bytes) = (Vec::new(), vec![0; 64 << 10]);
        let mut copies = 0..COPIES;
        // The command's files are synced first, and what is observed of them later.
        (!self.made.is_empty()).then(|| fs::syncfs(&self.home)).transpose()?;
        for (path, names) in &self.made {
            let dir = fs::open(path, HANDLE, Mode::empty())?;
            for (name, watch) in names {
                inotify::remove_watch(&self.watches, *watch)?;
                self.log.read_at(&mut [0; 512], 0)?;
                self.observe(&dir, name, &mut bytes)?;
                manifest.extend(RECORD);
                let len = copies.next().map_or(Ok(0), |_| self.observe(&dir, name, &mut bytes))?;
                manifest.extend(&bytes[..len]);
            }
        }
        for name in (0..self.stashed).map(|number| number.to_string().into_bytes()) {
            // A name that was not filled again is found to be free.
            if self.made.is_empty() {
                self.observe(&self.home, &[b"free", &name[..]].concat(), &mut bytes)?;
            }
            self.observe(&self.home, &name, &mut bytes)?;
            manifest.extend(RECORD);
            look_up(&self.home, &name)?;
        }
        std::fs::write(self.dir.path().join("sealed"), &manifest)?;
        fs::syncfs(&self.home)?;
        self.append().and_then(|()| Ok(self.log.sync_data()?))?;
        let file = File::create(self.dir.path().join("manifest"))?;
        file.write_all_at(&manifest, 0).and_then(|()| file.sync_all())?;
        self.home.sync_all()?;

        // The store is left as small as it was.
        let is_spent = |name: &str| ["seg", "sealed", "index", "checkpoint"].iter().any(|part| name.contains(part));
        let names = std::fs::read_dir(&self.dir)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        self.log = new_segment(self.dir.path(), SEGMENTS[0])?;
        let mut spent = names.iter().filter(|name| name.to_str().is_some_and(is_spent));
        spent.try_for_each(|name| fs::unlinkat(&self.home, name, AtFlags::empty()))?;
        self.checkpoint(true)
    }
}

fn only(cpu: usize) -> CpuSet {
    let mut set = CpuSet::new();
    set.set(cpu);
    set
}
