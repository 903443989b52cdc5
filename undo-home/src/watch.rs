//! Noticing that the store's files are no longer where recovery would look for them.
//!
//! A log that has been deleted or moved still takes writes through its open descriptors. So before each change and
//! each acknowledgement, the store checks that every name which recovery needs still leads to the object that it
//! led to. Any change of a name moves the ctime of its directory, so while the ctimes of `.undo` and `.undo/log`
//! stand still, no name need be looked at.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, Mode, OFlags, Statx, StatxFlags};
use rustix::io::Errno;
use undo_state::Timestamp;
use undo_wal::storage::{Backend, Directory, File, Storage};

use crate::{CHECKPOINT, Error, Home, LOG, MARKER, Result, STASH, STORE_DIR, is_segment};

/// File times come from a coarse clock, so a second change within this time may leave the same ctime.
const CLOCK_TICK: Duration = Duration::from_millis(25);
/// One check looks at this many of a long log's older files, and the next goes on from there.
const ROUND: usize = 32;

/// The log's directory, locked, with a record of what should be in and around it.
#[derive(Debug)]
pub struct Watch {
    log: Directory,
    root: OwnedFd,
    /// The way from the root to the store: `.undo`, or an absolute path.
    home_path: PathBuf,
    home: OwnedFd,
    home_ino: u64,
    expected: Mutex<Expected>,
}

#[derive(Debug, Default)]
struct Expected {
    in_home: Vec<(&'static str, Fingerprint)>,
    in_log: BTreeMap<String, Fingerprint>,
    /// The ctimes of the two directories when the present round of checks began, if they were old enough to trust.
    ctimes: Option<[Timestamp; 2]>,
    is_round_finished: bool,
    /// The last name in the log that the round has checked.
    cursor: String,
    /// When the last check began, if it succeeded.
    passed_at: Option<Instant>,
}

/// The inode number and, but for a directory, the birth time and size. The store keeps its directories open, so
/// their numbers are not reused.
type Fingerprint = (u64, Option<(Timestamp, u64)>);

fn time(time: fs::StatxTimestamp) -> Timestamp {
    Timestamp { sec: time.tv_sec, nsec: time.tv_nsec }
}

/// The fingerprint of `name`. It leaves out mtime and ctime, since asking for them makes the next write to the log
/// dearer.
fn fingerprint(dir: impl AsFd, name: &str) -> rustix::io::Result<Fingerprint> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::BTIME | StatxFlags::SIZE;
    let stat = fs::statx(dir, name, AtFlags::empty(), wanted)?;
    let is_dir = fs::FileType::from_raw_mode(stat.stx_mode.into()).is_dir();
    Ok((stat.stx_ino, (!is_dir).then(|| (time(stat.stx_btime), stat.stx_size))))
}

fn stamp(dir: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<Statx> {
    let wanted = StatxFlags::INO | StatxFlags::CTIME | StatxFlags::NLINK;
    fs::statx(dir, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW, wanted)
}

fn verify(dir: impl AsFd, within: &str, name: &str, expected: &Fingerprint) -> Result<()> {
    match fingerprint(dir, name) {
        Ok(found) if found == *expected => Ok(()),
        Ok(_) | Err(Errno::NOENT) => Err(Error::Missing(format!("{STORE_DIR}/{within}{name}"))),
        Err(errno) => Err(Error::Io(errno.into()).at(format!("{STORE_DIR}/{within}{name}"))),
    }
}

/// Whether recovery needs this file of the log. The version index is left out, since it can be made again from the log.
fn is_needed(name: &str) -> bool {
    is_segment(name) || name == CHECKPOINT
}

impl Watch {
    /// Opens and locks the log of the store `home`, whose root is at `root`. Fails with `ENOENT` if the store has left
    /// its place meanwhile.
    pub fn open(root: &Path, home: &Home, backend: Backend) -> io::Result<Watch> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let root = fs::open(root, flags, Mode::empty())?;
        let home_path = home.path(Path::new(""));
        let (home_ino, home) = (home.dir.stat.ino, fs::openat(&root, &home_path, flags, Mode::empty())?);
        if stamp(&home, "")?.stx_ino != home_ino {
            return Err(Errno::NOENT.into());
        }
        let log = Directory::open(format!("/proc/self/fd/{}/{LOG}", home.as_raw_fd()), backend)?;
        // The store may have been detached or removed during the wait for its lock.
        if stamp(&root, &home_path)?.stx_ino != home_ino || stamp(&log, "")?.stx_nlink == 0 {
            return Err(Errno::NOENT.into());
        }
        Ok(Watch { log, root, home_path, home, home_ino, expected: Mutex::default() })
    }

    /// The directory that is locked.
    pub(super) fn log_stat(&self) -> io::Result<fs::Stat> {
        Ok(fs::fstat(&self.log)?)
    }

    /// Expects from now on what the store holds now. Call it before any other thread uses the log.
    pub fn arm(&self) -> io::Result<()> {
        let mut expected = self.expected.lock();
        expected.in_home = vec![(LOG, fingerprint(&self.log, ".")?)];
        for name in [STASH, MARKER] {
            expected.in_home.push((name, fingerprint(&self.home, name)?));
        }
        self.list()?.iter().try_for_each(|name| self.expect(&mut expected, name))
    }

    fn expect(&self, expected: &mut Expected, name: &str) -> io::Result<()> {
        if is_needed(name) {
            expected.in_log.insert(name.into(), fingerprint(&self.log, name)?);
        }
        Ok(())
    }

    /// Fails with the name of something that recovery needs and would not find. A check that has passed within `grace`
    /// stands for this one.
    pub(super) fn check(&self, grace: Duration) -> Result<()> {
        let (expected, now) = (&mut *self.expected.lock(), Instant::now());
        if expected.passed_at.is_none_or(|then| now >= then + grace) {
            expected.passed_at = None;
            self.look(expected)?;
            expected.passed_at = Some(now);
        }
        Ok(())
    }

    fn look(&self, expected: &mut Expected) -> Result<()> {
        let home = match stamp(&self.root, &self.home_path) {
            // A transaction may take search permission from the root, so the store is then examined through its own
            // descriptor.
            Err(Errno::ACCESS) => stamp(&self.home, ""),
            found => found,
        };
        let home = match home {
            Ok(home) if home.stx_ino == self.home_ino && home.stx_nlink > 0 => home,
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => {
                return Err(Error::Missing(self.home_path.display().to_string()));
            }
            Err(errno) => return Err(Error::Io(errno.into())),
        };
        let ctimes = [home, stamp(&self.log, "").map_err(io::Error::from)?].map(|stat| time(stat.stx_ctime));
        if expected.ctimes != Some(ctimes) {
            let recent = Timestamp::from(SystemTime::now() - CLOCK_TICK);
            expected.ctimes = ctimes.iter().all(|&ctime| ctime < recent).then_some(ctimes);
            (expected.is_round_finished, expected.cursor) = (false, String::new());
        }
        if !expected.is_round_finished {
            self.check_names(expected)?;
        }
        // Emptying a file changes no name, so the last two segments, one of which takes the log's writes, are always
        // checked.
        let newest = expected.in_log.iter().rev().filter(|(name, _)| is_segment(name));
        newest.take(2).try_for_each(|(name, file)| verify(&self.log, "log/", name, file))
    }

    fn check_names(&self, expected: &mut Expected) -> Result<()> {
        expected.in_home.iter().try_for_each(|(name, object)| verify(&self.home, "", name, object))?;
        let mut rest = expected.in_log.range::<str, _>((Bound::Excluded(&*expected.cursor), Bound::Unbounded));
        let round: Vec<_> = rest.by_ref().take(ROUND).collect();
        let is_finished = rest.next().is_none();
        let checkpoint = expected.in_log.get_key_value(CHECKPOINT).filter(|_| !is_finished);
        round.iter().chain(&checkpoint).try_for_each(|(name, file)| verify(&self.log, "log/", name, file))?;
        expected.cursor = round.last().map_or_else(String::new, |(name, _)| (*name).clone());
        expected.is_round_finished = is_finished;
        Ok(())
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.log.as_fd()
    }
}

/// The files that recovery needs get their names by a rename when they are whole, so `rename` starts to watch them.
impl Storage for Watch {
    fn list(&self) -> io::Result<Vec<String>> {
        self.log.list()
    }

    fn create(&self, name: &str, reserve: u64) -> io::Result<Arc<dyn File>> {
        self.log.create(name, reserve)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.log.open(name)
    }

    fn open_sealed(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.log.open_sealed(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut expected = self.expected.lock();
        self.log.rename(from, to)?;
        expected.in_log.remove(from);
        self.expect(&mut expected, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.expected.lock().in_log.remove(name);
        self.log.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.log.sync()
    }

    fn backend(&self) -> &'static str {
        self.log.backend()
    }
}
