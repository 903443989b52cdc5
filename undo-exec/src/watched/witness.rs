//! Telling the store which of the command's files no other program has written.
//!
//! It counts closes after writing, as [`super::closes`] does, for every file that the command makes or opens for writing.
//! The kernel merges like events that come in a row, so the file's directory is watched too: its own event for each close
//! keeps them apart. If busy neighbours overflow the queue, no further file is vouched for.
//!
//! A watch takes some of the kernel's memory, and of the user's limit. So once there are many, those of files that the
//! command has closed are given up. From then on the store goes by their mtimes.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};
use undo_fs::Timestamp;
use undo_fs::external::{Identity, Request};

use crate::credentials::link_to;
use crate::stat::Object;

/// The events are read after so many opens, which keeps the queue short.
const ROUND: usize = 512;
/// So many watches are kept, whether or not their files are closed.
const FEW: usize = 1024;

#[derive(Debug)]
struct Tally {
    file: Identity,
    /// The command's opens, less anyone's closes.
    open: u64,
    /// Whether it was closed at the last round, and has not been touched since.
    is_idle: bool,
    /// The watch of its directory.
    dir: Option<i32>,
}

#[derive(Debug, Default)]
pub(crate) struct Witness {
    inotify: Option<OwnedFd>,
    /// The tally of each file, by its inotify watch.
    tallies: HashMap<i32, Tally>,
    /// The watches of directories, and the one that was asked for last.
    dirs: HashSet<i32>,
    last_dir: Option<(Identity, i32)>,
    /// The files whose closes cannot be counted.
    disregarded: HashSet<Identity>,
    /// When the last round found the idle files closed.
    last_round: Timestamp,
    opens_since: usize,
    /// Whether the witness has missed events or failed to watch a file, so that its counts prove nothing.
    is_blind: bool,
    /// What the store has yet to be told.
    reports: Vec<Request>,
}

fn unwatch(inotify: &OwnedFd, watch: i32) -> Result<()> {
    match inotify::remove_watch(inotify, watch) {
        // The watch of an object that has just been deleted is gone already.
        Err(Errno::INVAL) => Ok(()),
        removed => removed,
    }
}

impl Witness {
    /// Call it when the command is about to change the bytes or the mtime of a file, which was found in `dir`. `opens`
    /// is how many descriptors for writing that takes.
    pub(crate) fn attend(&mut self, handle: impl AsFd, file: Identity, dir: Option<&Object>, opens: u64) {
        if self.disregarded.contains(&file) {
            return;
        }
        // Opens are watched too, since their events keep most closes from merging if the file moves to another
        // directory.
        match self.watch(handle, WatchFlags::CLOSE_WRITE | WatchFlags::OPEN) {
            Ok(watch) => {
                let dir = dir.and_then(|dir| self.watch_dir(dir));
                let tally = self.tallies.entry(watch).or_insert(Tally { file, open: 0, is_idle: false, dir });
                (tally.open, tally.is_idle, tally.dir) = (tally.open + opens, false, dir.or(tally.dir));
                self.opens_since += 1;
            }
            // Only a file that can be read can be watched.
            Err(Errno::ACCESS) => self.disregard(file),
            Err(errno) => self.go_blind(errno),
        }
    }

    /// Call it for a file that the command may have open through descriptors which were not counted.
    pub(crate) fn disregard(&mut self, file: Identity) {
        self.tallies.retain(|_, tally| tally.file != file);
        self.disregarded.insert(file);
    }

    /// Call it when the command first writes a file that it opened earlier. The write shows that the command still has
    /// the file open, whatever closes were counted.
    pub(crate) fn note_still_open(&mut self, file: Identity) {
        if let Some(tally) = self.tallies.values_mut().find(|tally| tally.file == file) {
            (tally.open, tally.is_idle) = (tally.open.max(1), false);
        }
    }

    fn watch_dir(&mut self, dir: &Object) -> Option<i32> {
        if self.last_dir.is_none_or(|(last, _)| last != dir.stat.identity()) {
            let watch = self.watch(&dir.fd, WatchFlags::CLOSE_WRITE).ok()?;
            self.dirs.insert(watch);
            self.last_dir = Some((dir.stat.identity(), watch));
        }
        self.last_dir.map(|(_, watch)| watch)
    }

    fn watch(&mut self, handle: impl AsFd, events: WatchFlags) -> Result<i32> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            none => none.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        inotify::add_watch(&*inotify, link_to(&handle), events)
    }

    fn go_blind(&mut self, cause: Errno) {
        if !std::mem::replace(&mut self.is_blind, true) {
            tracing::debug!(%cause, "other programs' writes to the command's files can no longer be ruled out");
        }
    }

    pub(crate) fn is_due(&self) -> bool {
        self.opens_since >= ROUND
    }

    /// What the store must hear of now. Call it a few times a second, and whenever it [is due](Witness::is_due).
    pub(crate) fn report(&mut self) -> Result<Vec<Request>> {
        self.read_events()?;
        if let Some(inotify) = self.inotify.as_ref().filter(|_| self.tallies.len() > FEW) {
            let mut closed = Vec::new();
            for (watch, tally) in self.tallies.extract_if(|_, tally| tally.is_idle) {
                unwatch(inotify, watch)?;
                closed.push(tally.file);
            }
            let needed: HashSet<i32> = self.tallies.values().filter_map(|tally| tally.dir).collect();
            self.dirs.extract_if(|dir| !needed.contains(dir)).try_for_each(|dir| unwatch(inotify, dir))?;
            self.last_dir = None;
            self.vouch(closed, self.last_round);
        }
        self.tallies.values_mut().for_each(|tally| tally.is_idle = tally.open == 0);
        (self.last_round, self.opens_since) = (SystemTime::now().into(), 0);
        Ok(std::mem::take(&mut self.reports))
    }

    /// The closes so far that were not the command's. The store ignores those that come before a file is first saved.
    pub(crate) fn catch_up(&mut self) -> Result<Vec<Request>> {
        self.read_events().map(|()| std::mem::take(&mut self.reports))
    }

    /// The last report. `may_write` says whether any of the command's processes is left.
    pub(crate) fn conclude(&mut self, may_write: bool) -> Result<Vec<Request>> {
        let now = SystemTime::now().into();
        self.read_events()?;
        let closed = self.tallies.drain().filter(|(_, tally)| tally.open == 0 || !may_write);
        let closed = closed.map(|(_, tally)| tally.file).collect();
        self.vouch(closed, now);
        // Closing inotify waits some milliseconds for the kernel to free the watches, so another thread does it.
        if let Some(inotify) = self.inotify.take() {
            let _closed_here_otherwise = std::thread::Builder::new().spawn(move || drop(inotify));
        }
        Ok(std::mem::take(&mut self.reports))
    }

    fn vouch(&mut self, files: Vec<Identity>, time: Timestamp) {
        if !self.is_blind {
            self.reports.extend(files.chunks(FEW).map(|files| Request::Vouch(files.into(), time)));
        }
    }

    fn read_events(&mut self) -> Result<()> {
        let Some(inotify) = &self.inotify else { return Ok(()) };
        let (mut buffer, mut has_overflowed) = ([MaybeUninit::uninit(); 8192], false);
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        loop {
            let (watch, kind) = match events.next() {
                Err(Errno::AGAIN) => break,
                event => event.map(|event| (event.wd(), event.events()))?,
            };
            has_overflowed |= kind.contains(ReadFlags::QUEUE_OVERFLOW);
            if kind.contains(ReadFlags::IGNORED) {
                self.tallies.remove(&watch);
            } else if let Some(tally) = self.tallies.get_mut(&watch).filter(|_| kind.contains(ReadFlags::CLOSE_WRITE)) {
                self.reports.extend((tally.open == 0 && !self.is_blind).then_some(Request::Contest(tally.file)));
                tally.open = tally.open.saturating_sub(1);
            }
        }
        if has_overflowed {
            self.go_blind(Errno::OVERFLOW);
        }
        Ok(())
    }
}
