//! Group commit: one of the threads that need the disk leads, and takes everything buffered with it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use rustix::thread::futex;

use crate::error::{Error, Result};
use crate::frame::{self, Frame, Kind};
use crate::wal::{BUFFER_LIMIT, State};
use crate::{Position, Wal};

/// The first write to a preallocated block changes the file's metadata, and its sync then costs a commit of the
/// filesystem's journal. So a small flush that pays that price writes this many zeros ahead, for those to come.
const ZERO_AHEAD: u32 = 256 << 10;

/// How far everything before a position must have got.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Goal {
    Written(Position),
    Durable(Position),
}

impl State {
    fn has_reached(&self, goal: Goal) -> bool {
        match goal {
            Goal::Written(position) => self.written >= position,
            Goal::Durable(position) => self.durable >= position,
        }
    }

    pub(crate) fn poisoned_by(&mut self, cause: io::Error) -> Error {
        tracing::error!(%cause, "the log cannot be written, and takes no more entries");
        self.poison = Some(cause.to_string());
        Error::Io { action: "flush the log", cause }
    }
}

impl Wal {
    /// Waits until the entry at `position`, and every one before it, is durable.
    pub fn flush_to(&self, position: Position) -> Result<()> {
        let state = self.state.lock();
        if position >= state.end() {
            return Err(Error::NoEntry(position));
        }
        self.reach_and_prepare(state, Goal::Durable(position.plus(1)))
    }

    /// Waits until every entry appended so far is durable.
    pub fn flush(&self) -> Result<()> {
        let state = self.state.lock();
        let end = state.end();
        self.reach_and_prepare(state, Goal::Durable(end))
    }

    /// Hands every entry appended so far to the kernel. They then outlive this process, but not a power cut.
    pub fn write_out(&self) -> Result<()> {
        let state = self.state.lock();
        let end = state.end();
        self.reach_and_prepare(state, Goal::Written(end))
    }

    /// Stops the log, and wakes those who wait for it to learn so.
    pub(crate) fn fail(&self, mut state: MutexGuard<'_, State>, cause: io::Error) -> Error {
        let error = state.poisoned_by(cause);
        // Creating a file seldom needs the disk, and the mark matters only until the machine restarts.
        if let Err(error) = self.storage.create(crate::FAILED, 0) {
            tracing::error!(%error, "the log cannot be marked as failed");
        }
        self.end_round(state);
        error
    }

    pub(crate) fn reach<'a>(&'a self, mut state: MutexGuard<'a, State>, goal: Goal) -> Result<()> {
        let sync = matches!(goal, Goal::Durable(_));
        if sync && !state.has_reached(goal) {
            state.group.join();
        }
        while !state.has_reached(goal) {
            state.healthy()?;
            if let Err(cause) = state.unpark() {
                return Err(self.fail(state, cause));
            } else if state.leading.is_some() {
                self.sleep(state, None);
            } else if let Some(closing) = state.closing.clone() {
                self.close_segment(state, closing)?;
            } else if let Some(delay) = state.group.delay(Instant::now).filter(|_| sync) {
                // One sleeper watches the clock for all.
                let is_watcher = !std::mem::replace(&mut state.has_watcher, true);
                self.sleep(state, is_watcher.then_some(delay));
                if is_watcher && !self.is_durable(goal) {
                    self.state.lock().has_watcher = false;
                }
            } else {
                return self.lead(state, sync);
            }
            // Most sleepers are done, and need not queue for the lock to learn it.
            if self.is_durable(goal) {
                break;
            }
            state = self.state.lock();
        }
        Ok(())
    }

    fn is_durable(&self, goal: Goal) -> bool {
        let (Goal::Durable(position) | Goal::Written(position)) = goal;
        self.durable.load(Ordering::Acquire) >= position.into()
    }

    /// Gives up the lock, and waits for [`Wal::end_round`]. It may return early.
    pub(crate) fn sleep(&self, mut state: MutexGuard<'_, State>, limit: Option<Duration>) {
        let round = self.round.load(Ordering::Relaxed);
        state.has_sleepers = true;
        drop(state);
        let limit = limit.map(|limit| futex::Timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() });
        // The wait fails if the round has ended, the time is up or a signal comes. The caller looks again in each case.
        let _woken = futex::wait(&self.round, futex::Flags::PRIVATE, round, limit.as_ref());
    }

    /// Gives up the lock, and wakes all sleepers with one system call.
    pub(crate) fn end_round(&self, mut state: MutexGuard<'_, State>) {
        self.durable.store(state.durable.into(), Ordering::Release);
        self.round.fetch_add(1, Ordering::Release);
        state.has_watcher = false;
        if std::mem::take(&mut state.has_sleepers) {
            drop(state);
            futex::wake(&self.round, futex::Flags::PRIVATE, i32::MAX as u32).expect("the address is valid");
        }
    }

    fn lead(&self, mut state: MutexGuard<'_, State>, sync: bool) -> Result<()> {
        let (segment, from, to) = (state.active.clone(), state.buffered, state.end());
        assert!(state.leading.is_none() && state.written == from, "W3: a write at {from} is out of turn");
        assert!(state.durable.segment() == segment.number, "W4: a write at {from} follows an unfinished segment");
        let mut bytes = std::mem::take(&mut state.buffer);
        let (len, sealed_end) = (bytes.len(), to.offset() + frame::HEADER as u32);
        if sync && sealed_end > state.zeroed {
            let is_small = to.offset() - state.durable.offset() < ZERO_AHEAD / 4;
            state.zeroed = segment.len.min(sealed_end + if is_small { ZERO_AHEAD } else { 0 });
            bytes.resize((state.zeroed - from.offset()) as usize, 0);
        }
        let bytes = Arc::new(bytes);
        let (entries, served) =
            if sync { (std::mem::take(&mut state.unflushed_entries), state.group.depart()) } else { (0, 0) };
        (state.buffered, state.leading) = (to, Some(bytes.clone()));
        let started = Instant::now();
        let outcome = MutexGuard::unlocked(&mut state, || {
            metrics::counter!("undo_wal_written_bytes_total").increment(len as u64);
            if !sync {
                segment.file.write_at(&bytes, from.offset().into())?;
                let is_large = len >= BUFFER_LIMIT;
                return if is_large { segment.file.start_writeback(from.offset().into(), len as u64) } else { Ok(()) };
            }
            segment.file.write_and_sync(&bytes, from.offset().into())?;
            metrics::histogram!("undo_wal_flush_duration_seconds").record(started.elapsed());
            metrics::histogram!("undo_wal_group_commit_entries").record(entries);
            let seal = Frame { kind: Kind::Seal, durable: to.offset() }.encode(segment.salt, to);
            segment.file.write_at(&seal, to.offset().into())
        });
        state.leading = None;
        if let Err(cause) = outcome {
            state.unwritten = Some(bytes);
            return Err(self.fail(state, cause));
        }
        let durable = if sync { to } else { state.durable };
        state.advance(durable, to);
        if sync {
            state.group.flushed(served, started, Instant::now());
        }
        if let (true, Ok(mut spent)) = (state.buffer.is_empty() && len <= 2 << 20, Arc::try_unwrap(bytes)) {
            spent.clear();
            state.buffer = spent;
        }
        self.end_round(state);
        Ok(())
    }
}
