//! The open log: appending, and the life of its segments.
//!
//! ```text
//!   durable          written           buffered             end
//! ─────┼─────────────────┼────────────────┼───────────────────┤
//!      in the page cache   with the leader   in the buffer
//! ```
//!
//! All four lie in the active segment: the log is flushed whole before it moves to the next.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::Mutex;

use crate::error::{Error, Result, during};
use crate::flush::Goal;
use crate::frame::{self, Frame, Kind, MAX_ENTRY};
use crate::group::Group;
use crate::segment::{self, Segment};
use crate::storage::Storage;
use crate::{Options, Position};

/// An append that finds this much in the buffer writes it out first.
const BUFFER_LIMIT: usize = 1 << 20;

/// A log. Share it between threads by reference or in an `Arc`.
///
/// Dropping it does not flush: what nobody waited for may be lost, as in a crash.
#[derive(Debug)]
pub struct Wal {
    pub(crate) storage: Arc<dyn Storage>,
    segment_size: u32,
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
    /// The size of each segment by number.
    segments: BTreeMap<u32, u32>,
}

impl State {
    pub(crate) fn end(&self) -> Position {
        self.buffered.plus(self.buffer.len())
    }

    pub(crate) fn healthy(&self) -> Result<()> {
        self.poison.clone().map_or(Ok(()), |cause| Err(Error::Poisoned(cause)))
    }

    fn push(&mut self, kind: Kind, entry: &[u8]) -> Position {
        let at = self.end();
        let header = Frame { kind, durable: self.durable.offset() }.encode(self.active.salt, at);
        self.buffer.extend_from_slice(&header);
        self.buffer.extend_from_slice(entry);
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
        segment_size: u32,
        numbers: &[u32],
        active: Arc<Segment>,
        end: u32,
        zeroed: u32,
    ) -> Wal {
        let end = active.at(end);
        let state = State {
            segments: numbers.iter().map(|&number| (number, segment_size)).collect(),
            active,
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
        };
        let (round, durable, mapped) = Default::default();
        Wal { storage, segment_size, state: Mutex::new(state), round, durable, mapped }
    }

    /// Adds an entry, without waiting for it to be durable.
    ///
    /// It waits for the disk only when the buffer or the segment is full. If no new segment can be made, the entry
    /// is refused and the log stays usable.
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
            if is_full && state.leading.is_some() {
                self.sleep(state, None);
            } else if is_full {
                let started = self.start_segment(&mut state, needed);
                self.end_round(state);
                started?;
            } else if state.buffer.len() >= BUFFER_LIMIT {
                self.reach(state, Goal::Written(end))?;
            } else {
                state.unflushed_entries += 1;
                return Ok(state.push(kind, entry));
            }
        }
    }

    /// Holds the lock throughout, since nothing may be appended behind the marker.
    fn start_segment(&self, state: &mut State, needed: u32) -> Result<()> {
        let len = self.segment_size.max(segment::HEADER + needed);
        let next = Segment::create(&*self.storage, state.active.number + 1, len)?;
        state.push(Kind::Next, &[]);
        let flushed = state.active.file.write_and_sync(&state.buffer, state.buffered.offset().into());
        flushed.map_err(|cause| state.poisoned_by(cause))?;
        metrics::counter!("undo_wal_written_bytes_total").increment(state.buffer.len() as u64);
        let start = next.at(segment::HEADER);
        state.buffer.clear();
        state.segments.insert(next.number, len);
        (state.durable, state.written, state.buffered) = (start, start, start);
        (state.active, state.zeroed, state.unflushed_entries) = (Arc::new(next), segment::HEADER, 0);
        Ok(())
    }

    /// The position of the oldest entry still kept.
    pub fn start(&self) -> Position {
        let state = self.state.lock();
        Position::new(state.segments.keys().next().copied().unwrap_or(state.active.number), segment::HEADER)
    }

    /// The position just past the newest entry.
    pub fn end(&self) -> Position {
        self.state.lock().end()
    }

    /// The disk space that the segments take, in bytes. Those from before this opening count at the usual size.
    pub fn size(&self) -> u64 {
        self.state.lock().segments.values().map(|&len| u64::from(len)).sum()
    }

    /// `"uring"` or `"sync"`: how the log is written.
    pub fn backend(&self) -> &'static str {
        self.storage.backend()
    }

    /// Deletes the segments before that of `position`, except those whose number `keep` accepts.
    pub fn prune(&self, position: Position, keep: impl Fn(u32) -> bool) -> Result<()> {
        let doomed: Vec<u32> = {
            let state = self.state.lock();
            let older = state.segments.range(..position.segment().min(state.active.number));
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
