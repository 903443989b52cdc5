//! Noticing that another program has had a file open for writing, while the command writes parts of it.
//!
//! inotify reports each last close of a file that was opened for writing, and not whose it was. The supervisor makes
//! all of the command's opens, so any close beyond those is another program's. That program may not have written.
//!
//! The kernel merges like events that come in a row, and drops those that overflow a queue. Either makes a count too
//! low. So each close is counted in two [`Queue`]s that fail in different ways, and the higher count stands.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use foldhash::HashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};
use undo_fs::external::Identity;

use crate::credentials::{Proc, link_to};
use crate::stat::{Object, Stat};

#[derive(Clone, Copy, Debug)]
enum Queue {
    /// Watches only the files, so their neighbours cannot fill the queue. Their opens keep most closes from merging.
    Files,
    /// Watches the files' directories too, whose own event for each close keeps all closes from merging.
    WithDirectories,
}

const QUEUES: [Queue; 2] = [Queue::Files, Queue::WithDirectories];

#[derive(Clone, Copy, Debug, Default)]
struct Count {
    seen: u64,
    has_overflowed: bool,
}

#[derive(Debug, Default)]
struct Tally {
    /// How often the command has opened the file for writing.
    opens: u64,
    /// The closes by any program, as each queue has counted them.
    closes: [Count; 2],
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
struct Watches {
    inotify: Option<OwnedFd>,
    files: HashMap<i32, Identity>,
}

impl Watches {
    fn add(&mut self, object: &Object, events: WatchFlags) -> Result<i32> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            none => none.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        inotify::add_watch(&*inotify, link_to(&object.fd), events)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Closes {
    /// The watches of each queue.
    watches: [Watches; 2],
    tallies: HashMap<Identity, Tally>,
}

impl Closes {
    /// Starts to count the closes of `file`, if it is not counted already. Fails past the user's limits for inotify.
    pub(crate) fn watch(&mut self, file: &Object, dir: Option<&Object>) -> Result<()> {
        for queue in QUEUES {
            let watches = &mut self.watches[queue as usize];
            let watch = match (queue, dir) {
                (Queue::WithDirectories, Some(dir)) if watches.add(dir, WatchFlags::CLOSE_WRITE).is_ok() => {
                    watches.add(file, WatchFlags::CLOSE_WRITE)
                }
                _ => watches.add(file, WatchFlags::CLOSE_WRITE | WatchFlags::OPEN),
            }?;
            watches.files.insert(watch, file.stat.identity());
        }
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
                let own = tally.own_closes(proc, file);
                let seen = |count: Count| if count.has_overflowed { own } else { count.seen.min(own) };
                tally.closes = tally.closes.map(|count| Count { seen: seen(count), has_overflowed: false });
                tally.stage = Stage::Written;
            });
        }
        Ok(())
    }

    /// The written files that have turned out to be shared since the last call.
    pub(crate) fn newly_shared(&mut self, proc: &Proc) -> Result<Vec<Identity>> {
        self.read_events()?;
        let mut shared = Vec::new();
        for (&file, tally) in self.tallies.iter_mut().filter(|(_, tally)| tally.stage == Stage::Written) {
            let is_unknown = tally.closes.iter().all(|count| count.has_overflowed);
            let closes = tally.closes.iter().map(|count| count.seen).max().unwrap_or(0);
            if is_unknown || closes > 0 && closes > tally.own_closes(proc, file) {
                tally.stage = Stage::Reported;
                shared.push(file);
            }
        }
        Ok(shared)
    }

    fn read_events(&mut self) -> Result<()> {
        QUEUES.into_iter().try_for_each(|queue| self.read_queue(queue as usize))
    }

    fn read_queue(&mut self, queue: usize) -> Result<()> {
        let Watches { inotify: Some(inotify), files } = &self.watches[queue] else { return Ok(()) };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        loop {
            match events.next() {
                Ok(event) if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    self.tallies.values_mut().for_each(|tally| tally.closes[queue].has_overflowed = true);
                }
                Ok(event) => {
                    let file = files.get(&event.wd()).filter(|_| event.events().contains(ReadFlags::CLOSE_WRITE));
                    if let Some(tally) = file.and_then(|file| self.tallies.get_mut(file)) {
                        tally.closes[queue].seen += 1;
                    }
                }
                Err(Errno::AGAIN) => return Ok(()),
                Err(errno) => return Err(errno),
            }
        }
    }
}
