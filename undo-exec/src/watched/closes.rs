//! Noticing that another program has had a file open for writing, while the command writes parts of it.
//!
//! inotify reports each last close of a file that was opened for writing, and not whose it was. The supervisor makes
//! all of the command's opens, so any close beyond those is another program's. That program may not have written.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use foldhash::HashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};
use undo_fs::external::Identity;

use crate::credentials::{Proc, link_to};
use crate::stat::{Object, Stat};

#[derive(Debug, Default)]
struct Tally {
    /// The command's.
    opens: u64,
    /// Anyone's.
    closes: u64,
    /// Descriptors that the command may still have: each number, and the thread that got it last.
    held: HashMap<i32, u32>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unwritten,
    Written,
    Reported,
}

impl Tally {
    /// The most closes that can be the command's. Call it after the events are read.
    fn own_closes(&mut self, proc: &Proc, file: Identity) -> u64 {
        let leads_to = |thread, fd| proc.follow(thread, fd, |dir, link| Stat::following(dir, link));
        self.held.retain(|&fd, &mut thread| leads_to(thread, fd).is_ok_and(|stat| stat.identity() == file));
        self.opens.saturating_sub(self.held.len() as u64)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Closes {
    inotify: Option<OwnedFd>,
    by_watch: HashMap<i32, Identity>,
    tallies: HashMap<Identity, Tally>,
}

impl Closes {
    /// Starts to count, unless it has. That fails past the user's limits for inotify.
    pub(crate) fn watch(&mut self, file: &Object, dir: Option<&Object>) -> Result<()> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            none => none.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        let watch = |object: &Object| inotify::add_watch(&*inotify, link_to(&object.fd), WatchFlags::CLOSE_WRITE);
        // The kernel merges like events that come in a row. The directory's own event for each close keeps them apart.
        if let Some(dir) = dir {
            let _mostly_needless = watch(dir);
        }
        self.by_watch.insert(watch(file)?, file.stat.identity());
        self.tallies.entry(file.stat.identity()).or_default();
        Ok(())
    }

    /// Call it for each time that the file is opened for writing on the command's behalf.
    pub(crate) fn note_open(&mut self, file: Identity) {
        self.tallies.entry(file).and_modify(|tally| tally.opens += 1);
    }

    pub(crate) fn note_held(&mut self, file: Identity, thread: u32, fd: i32) {
        self.tallies.entry(file).and_modify(|tally| _ = tally.held.insert(fd, thread));
    }

    /// Call it before a part of the file is saved. What others have done before the first part does no harm.
    pub(crate) fn note_write(&mut self, proc: &Proc, file: Identity) -> Result<()> {
        if self.tallies.get(&file).is_some_and(|tally| tally.stage == Stage::Unwritten) {
            self.read_events()?;
            self.tallies.entry(file).and_modify(|tally| {
                (tally.closes, tally.stage) = (tally.closes.min(tally.own_closes(proc, file)), Stage::Written);
            });
        }
        Ok(())
    }

    /// The written files that have turned out to be shared since the last call.
    pub(crate) fn newly_shared(&mut self, proc: &Proc) -> Result<Vec<Identity>> {
        self.read_events()?;
        let mut shared = Vec::new();
        for (&file, tally) in self.tallies.iter_mut().filter(|(_, tally)| tally.stage == Stage::Written) {
            if tally.closes > 0 && tally.closes > tally.own_closes(proc, file) {
                tally.stage = Stage::Reported;
                shared.push(file);
            }
        }
        Ok(shared)
    }

    fn read_events(&mut self) -> Result<()> {
        let Some(inotify) = &self.inotify else { return Ok(()) };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        loop {
            match events.next() {
                // Anybody's closes may have been lost.
                Ok(event) if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    self.tallies.values_mut().for_each(|tally| tally.closes = u64::MAX);
                }
                Ok(event) => {
                    let file =
                        self.by_watch.get(&event.wd()).filter(|_| event.events().contains(ReadFlags::CLOSE_WRITE));
                    if let Some(tally) = file.and_then(|file| self.tallies.get_mut(file)) {
                        tally.closes = tally.closes.saturating_add(1);
                    }
                }
                Err(Errno::AGAIN) => return Ok(()),
                Err(errno) => return Err(errno),
            }
        }
    }
}
