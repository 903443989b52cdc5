//! Watched writes: saving a file only when the command writes it, and of a large one only what it writes.
//!
//! A filter can test a descriptor's number. So an older file that is opened for writing is handed over under one of
//! [`NUMBERS`], and the filter stops the writes on those. One rule keeps that safe:
//!
//! > While a file is not saved whole, each descriptor of the command that can write it has a watched number, or can
//! > only append to it, and all from the file's end on is saved.
//!
//! [`Access`] has each call that can write or break the rule, and `serve::write` saves what that call needs first. This
//! module keeps the books.

mod closes;
mod witness;

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use foldhash::HashMap;
use rangemap::RangeSet;
use rustix::fs::{Mode, OFlags};
use undo_fs::external::{Identity, has_writer};

use crate::credentials::link_to;
use crate::stat::Object;
use closes::Closes;
pub(crate) use undo_trap::access::{Access, Data, RWF_NOAPPEND};
use witness::Witness;

/// The watched descriptor numbers: far above most programs' own, and within what `select` and the usual limit allow.
pub(crate) const NUMBERS: Range<i32> = 960..1024;
/// A file up to this size is saved whole at its first write. History keeps all of such a file.
const SMALL: u64 = 4 << 20;
/// Each watched file takes one of the supervisor's descriptors.
const MAX_FILES: usize = 128;
/// A lone write saves this much around it.
const GRAIN: u64 = 32 << 10;
/// The most that is saved ahead of a run of writes.
const MAX_AHEAD: u64 = 32 << 20;

/// A file that the command may have open for writing, and that is not saved whole.
#[derive(Debug)]
pub(crate) struct Watched {
    pub(crate) handle: OwnedFd,
    /// Whether it can be saved in parts.
    pub(crate) is_large: bool,
    /// The ranges that may be written. Unless the set is empty, it includes everything from the file's end on.
    pub(crate) saved: RangeSet<u64>,
    /// Its size when it was opened.
    size: u64,
    /// Whether it may have a descriptor that appends under any number.
    pub(crate) has_unseen_appends: bool,
}

impl Watched {
    pub(crate) fn covers(&self, range: &Range<u64>) -> bool {
        !self.saved.is_empty() && self.saved.gaps(range).next().is_none()
    }

    /// What to save for a write to `range`. A write that extends a saved run doubles it, so a rewrite takes few flushes.
    pub(crate) fn window(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let first = self.saved.gaps(range).next()?;
        let end = self.saved.gaps(range).last().map_or(first.end, |last| last.end);
        let run_at = |offset: Option<u64>| {
            let run = self.saved.get(&offset?)?;
            Some(run.end.min(self.size).saturating_sub(run.start).min(MAX_AHEAD))
        };
        let (start, end) = (first.start / GRAIN * GRAIN, end.checked_next_multiple_of(GRAIN).unwrap_or(u64::MAX));
        let (before, after) = (run_at(start.checked_sub(1)), run_at(Some(end)));
        Some(start.saturating_sub(after.unwrap_or(0))..end.saturating_add(before.unwrap_or(0)))
    }
}

/// A descriptor that has been handed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Given {
    file: Identity,
    /// Whether the descriptor appends. This cannot go stale, since clearing `O_APPEND` has the file saved whole.
    appends: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Watchlist {
    pub(crate) files: HashMap<Identity, Watched>,
    /// What each number may stand for, in one process or another.
    given: HashMap<i32, Vec<Given>>,
    /// Numbers are used in turn, so that most stand for one file.
    turn: usize,
    /// What the store has saved ahead for calls that are put off.
    pub(crate) ahead: HashMap<Identity, RangeSet<u64>>,
    pub(crate) closes: Closes,
    pub(crate) witness: Witness,
}

impl Watchlist {
    /// The files that a descriptor with this number may write at any offset, or append to.
    pub(crate) fn given_as(&self, fd: i32) -> impl Iterator<Item = Identity> {
        self.given.get(&fd).into_iter().flatten().map(|given| given.file)
    }

    /// The files that `fd` may be a writing descriptor of.
    pub(crate) fn candidates(&self, fd: i32) -> impl Iterator<Item = Identity> {
        self.given_as(fd).chain(self.files.iter().filter(|(_, it)| it.has_unseen_appends).map(|(&file, _)| file))
    }

    /// Whether a call needs nothing saved, whichever file its descriptor stands for.
    pub(crate) fn allows(&self, access: &Access) -> bool {
        match *access {
            Access::Write { fd, offset, data } => self.given.get(&fd).into_iter().flatten().all(|given| {
                let range = match (offset, data) {
                    _ if given.appends => 0..0,
                    (Some(offset), Data::Buffer { len, .. }) => offset..offset.saturating_add(len),
                    _ => return false,
                };
                self.files.get(&given.file).is_none_or(|file| file.covers(&range))
            }),
            Access::Transfer { fd, .. } | Access::Duplicate(fd) | Access::Fetch(fd) => {
                self.given_as(fd).next().is_none()
            }
            Access::Reshape { fd, .. } | Access::StopAppending(fd) | Access::Unseen(fd) => {
                self.candidates(fd).next().is_none()
            }
            Access::Send { .. } | Access::Submit { .. } | Access::Unknown => self.files.is_empty(),
            Access::Nothing => true,
        }
    }

    /// Whether `file` is watched, or can be.
    pub(crate) fn has_room_for(&mut self, file: Identity) -> bool {
        if self.files.len() >= MAX_FILES && !self.files.contains_key(&file) {
            self.forget_closed();
        }
        self.files.len() < MAX_FILES || self.files.contains_key(&file)
    }

    /// Starts to watch `file`, which was found in `dir`.
    pub(crate) fn add(&mut self, file: Object, dir: Option<&Object>) {
        // A file is saved in parts only if other programs' writes to it can be noticed.
        let is_large = file.stat.size > SMALL && self.closes.watch(&file, dir).is_ok();
        let (identity, size, handle) = (file.stat.identity(), file.stat.size, file.fd);
        let watched = match self.files.remove(&identity) {
            // The newest handle is the likeliest to have a name still.
            Some(old) => Watched { handle, ..old },
            None => Watched { handle, is_large, saved: RangeSet::new(), size, has_unseen_appends: false },
        };
        self.files.insert(identity, watched);
    }

    /// The next number that is not in `taken`.
    pub(crate) fn free_number(&mut self, taken: &[i32]) -> Option<i32> {
        self.turn = (self.turn + 1) % NUMBERS.len();
        NUMBERS.cycle().skip(self.turn).take(NUMBERS.len()).find(|number| !taken.contains(number))
    }

    pub(crate) fn note_given(&mut self, fd: i32, file: Identity, appends: bool) {
        let (all, given) = (self.given.entry(fd).or_default(), Given { file, appends });
        all.extend(Some(given).filter(|given| !all.contains(given)));
    }

    /// Call it once a file is saved whole, or can no longer be written.
    pub(crate) fn forget(&mut self, file: Identity) {
        self.ahead.remove(&file);
        if self.files.remove(&file).is_some() {
            self.given.values_mut().for_each(|all| all.retain(|given| given.file != file));
        }
    }

    /// Forgets the files that nobody has open for writing any more.
    pub(crate) fn forget_closed(&mut self) {
        let is_closed = |file: &Watched| {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let reader = rustix::fs::open(link_to(&file.handle), flags, Mode::empty());
            reader.is_ok_and(|reader| matches!(has_writer(reader.as_fd()), Ok(Some(false))))
        };
        let closed: Vec<_> = self.files.iter().filter(|(_, file)| is_closed(file)).map(|(&file, _)| file).collect();
        closed.into_iter().for_each(|file| self.forget(file));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many saves the writes of 4 KiB at `offsets` take in a file of 1 GiB, and how many MiB they save.
    fn cost(offsets: impl Iterator<Item = u64>) -> (u32, u64) {
        let (handle, saved) = (tempfile::tempfile().unwrap().into(), std::iter::once(1 << 30..u64::MAX).collect());
        let (mut file, mut saves) =
            (Watched { handle, is_large: true, saved, size: 1 << 30, has_unseen_appends: false }, 0);
        for range in offsets.map(|offset| offset..offset + 4096) {
            if let Some(window) = file.window(&range) {
                file.saved.insert(window);
                saves += 1;
            }
            assert!(file.covers(&range));
        }
        (saves, file.saved.iter().map(|run| run.end.min(1 << 30) - run.start).sum::<u64>() >> 20)
    }

    #[test]
    fn a_rewrite_takes_few_saves_and_scattered_writes_little_space() {
        let pages = || (0..1 << 18).map(|page| page << 12);
        assert!(cost(pages()).0 < 50 && cost(pages().rev()).0 < 50);
        assert!(cost(pages().take(2560)).1 <= 20);
        assert_eq!(cost(pages().step_by(1024)), (256, 8));
    }
}
