//! The open log: appending, and the life of its segments.
//!
//! ```text
//!   durable          written           buffered             end
//! ─────┼─────────────────┼────────────────┼───────────────────┤
//!      in the page cache   with the leader   in the buffer
//! ```
//!
//! All four lie in the active segment, except during a rollover. Then `durable` and `written` are still in the one
//! before it.
//!
//! # Invariants
//!
//! Each is asserted where it is kept. Opening refuses a log that would break one.
//!
//! - **W1.** The four positions stand in that order, and none ever moves back.
//! - **W2.** A segment has room for a marker after its last entry.
//! - **W3.** One thread writes at a time, and it starts where the last one stopped.
//! - **W4.** Segments follow each other by number, and one is durable to its end before the next is written to.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::Mutex;

use crate::error::{Error, Result, during};
use crate::flush::Goal;
use crate::frame::{self, Frame, Kind, MAX_ENTRY};
use crate::group::Group;
use crate::rollover::{Closing, Sizes, Spare};
use crate::segment::{self, Segment};
use crate::storage::Storage;
use crate::{Options, Position};

/// An append that finds this much in the buffer writes it out first, unless that means waiting for a sync.
pub(crate) const BUFFER_LIMIT: usize = 1 << 20;
/// With this much in the buffer, an append writes it out even if that means waiting for a sync.
const HARD_BUFFER_LIMIT: usize = 8 << 20;

/// A log. Share it between threads by reference or in an `Arc`.
///
/// Dropping it does not flush: what nobody waited for may be lost, as in a crash.
#[derive(Debug)]
pub struct Wal {
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) sizes: Sizes,
    pub(crate) state: Mutex<State>,
    /// Counts the writes that have ended. Threads that wait for one sleep on it.
    pub(crate) round: AtomicU32,
    /// [`State::durable`] as of the last round.
    pub(crate) durable: AtomicU64,
    /// The sealed segments that were read last, newest first.
    pub(crate) mapped: Mutex<VecDeque<Arc<Segment>>>,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) active: Arc<Segment>,
    pub(crate) closing: Option<Closing>,
    pub(crate) spare: Spare,
    /// The bytes appended since the log was opened.
    pub(crate) appended: u64,
    pub(crate) durable: Position,
    pub(crate) written: Position,
    /// What the leader is writing at `written`, while there is a leader.
    pub(crate) leading: Option<Arc<Vec<u8>>>,
    pub(crate) buffered: Position,
    pub(crate) buffer: Vec<u8>,
    pub(crate) unflushed_entries: u32,
    pub(crate) group: Group,
    pub(crate) has_sleepers: bool,
    /// A sleeper will wake when the group has waited long enough.
    pub(crate) has_watcher: bool,
    /// The active segment's blocks up to here have been written to at least once.
    pub(crate) zeroed: u32,
    pub(crate) poison: Option<String>,
    /// What a failed leader was writing at `written`. It stays readable.
    pub(crate) unwritten: Option<Arc<Vec<u8>>>,
    /// The entries that the log was [parked](Wal::park) with, and their segment, until the first write.
    pub(crate) parked: Option<(Arc<Segment>, Vec<u8>)>,
    /// The size of each segment by number.
    pub(crate) segments: BTreeMap<u32, u32>,
}

impl State {
    pub(crate) fn end(&self) -> Position {
        self.buffered.plus(self.buffer.len())
    }

    pub(crate) fn healthy(&self) -> Result<()> {
        self.poison.clone().map_or(Ok(()), |cause| Err(Error::Poisoned(cause)))
    }

    /// Notes how far a leader has got.
    pub(crate) fn advance(&mut self, durable: Position, written: Position) {
        assert!(self.durable <= durable && self.written <= written, "W1: the log moves back, to {durable}, {written}");
        assert!(durable <= written && written <= self.buffered, "W1: {durable} and {written} are out of order");
        (self.durable, self.written) = (durable, written);
    }

    pub(crate) fn push(&mut self, kind: Kind, entry: &[u8]) -> Position {
        let at = self.end();
        let marker = if matches!(kind, Kind::Entry { .. }) { frame::HEADER } else { 0 };
        let needed = at.offset() as usize + frame::HEADER + entry.len() + marker;
        assert!(needed <= self.active.len as usize, "W2: the frame at {at} overfills its segment");
        let durable = self.durable.max(self.active.at(segment::HEADER)).offset();
        let header = Frame { kind, durable }.encode(self.active.salt, at);
        self.buffer.extend_from_slice(&header);
        self.buffer.extend_from_slice(entry);
        self.appended += (header.len() + entry.len()) as u64;
        at
    }
}

impl Wal {
    /// Opens the log in `dir` with default [`Options`], making both if need be. The parent of `dir` must exist.
    pub fn open(dir: impl AsRef<Path>) -> Result<Wal> {
        Options::default().open(dir)
    }

    pub(crate) fn new(
        storage: Arc<dyn Storage>,
        sizes: Sizes,
        numbers: &[u32],
        active: Arc<Segment>,
        end: u32,
        zeroed: u32,
    ) -> Wal {
        let end = active.at(end);
        let len_of = |number| if number == active.number { active.len } else { sizes.usual };
        let state = State {
            segments: numbers.iter().map(|&number| (number, len_of(number))).collect(),
            active,
            closing: None,
            spare: Spare::Absent,
            appended: 0,
            durable: end,
            written: end,
            leading: None,
            buffered: end,
            buffer: Vec::new(),
            unflushed_entries: 0,
            group: Group::default(),
            has_sleepers: false,
            has_watcher: false,
            zeroed,
            poison: None,
            unwritten: None,
            parked: None,
        };
        let (round, durable, mapped) = Default::default();
        Wal { storage, sizes, state: Mutex::new(state), round, durable, mapped }
    }

    /// Adds an entry, without waiting for it to be durable.
    ///
    /// While flushes come at least once in a third of a segment, it makes no sync and waits for none: they get the next
    /// segment ready. If no new segment can be made, the entry is refused and the log stays usable.
    pub fn append(&self, entry: &[u8]) -> Result<Position> {
        if entry.len() > MAX_ENTRY {
            return Err(Error::TooLarge(entry.len()));
        }
        let kind = Kind::of(entry);
        // There is always room for one marker after the last entry.
        let needed = (entry.len() + 2 * frame::HEADER) as u32;
        loop {
            let mut state = self.state.lock();
            state.healthy()?;
            let end = state.end();
            let is_full = needed > state.active.len.saturating_sub(end.offset());
            let is_busy = state.leading.is_some() || state.closing.is_some();
            if is_full {
                self.roll_over(state, needed)?;
            } else if state.buffer.len() >= if is_busy { HARD_BUFFER_LIMIT } else { BUFFER_LIMIT } {
                self.reach(state, Goal::Written(end))?;
            } else {
                state.unflushed_entries += 1;
                return Ok(state.push(kind, entry));
            }
        }
    }

    /// The position of the oldest entry still kept.
    pub fn start(&self) -> Position {
        let state = self.state.lock();
        Position::new(state.segments.keys().next().copied().unwrap_or(state.active.number), segment::HEADER)
    }

    /// The position just past the newest entry, which may not be durable yet.
    pub fn end(&self) -> Position {
        self.state.lock().end()
    }

    /// The position just past the newest durable entry. [`Wal::entries`] stops here.
    ///
    /// A position up to this one keeps its meaning through any crash. A later one may be given to another entry.
    pub fn durable_end(&self) -> Position {
        self.state.lock().durable
    }

    /// The disk space that the segments take, in bytes. Those filled before this opening count at the usual size.
    pub fn size(&self) -> u64 {
        self.state.lock().segments.values().map(|&len| u64::from(len)).sum()
    }

    /// The size of each segment by its number, as [`Wal::size`] counts them.
    pub fn segment_sizes(&self) -> BTreeMap<u32, u32> {
        self.state.lock().segments.clone()
    }

    /// `"uring"` or `"sync"`: how the log is written.
    pub fn backend(&self) -> &'static str {
        self.storage.backend()
    }

    /// Deletes the segments before that of `position`, except those whose number `keep` accepts.
    pub fn prune(&self, position: Position, keep: impl Fn(u32) -> bool) -> Result<()> {
        let doomed: Vec<u32> = {
            let state = self.state.lock();
            let older = state.segments.range(..position.segment().min(state.durable.segment()));
            older.map(|(&number, _)| number).filter(|&number| !keep(number)).collect()
        };
        for number in doomed {
            self.mapped.lock().retain(|segment| segment.number != number);
            match self.storage.remove(&segment::name(number)) {
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {}
                removed => removed.map_err(during("remove a log segment"))?,
            }
            self.state.lock().segments.remove(&number);
        }
        Ok(())
    }
}
