//! Group commit: the first thread to need the disk leads, and takes everything buffered with it.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::MutexGuard;

use crate::error::{Error, Result};
use crate::frame::{self, Frame, Kind};
use crate::wal::State;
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
    pub(crate) fn poisoned_by(&mut self, cause: io::Error) -> Error {
        tracing::error!(%cause, "the log cannot be written, and takes no more entries");
        self.poison = Some(cause.to_string());
        Error::Io { action: "flush the log", cause }
    }
}

impl Wal {
    /// Waits until the entry at `position`, and every one before it, is durable.
    pub fn flush_to(&self, position: Position) -> Result<()> {
        let mut state = self.state.lock();
        if position >= state.end() {
            return Err(Error::NoEntry(position));
        }
        self.reach(&mut state, Goal::Durable(position.plus(1)))
    }

    /// Waits until every entry appended so far is durable.
    pub fn flush(&self) -> Result<()> {
        let mut state = self.state.lock();
        let end = state.end();
        self.reach(&mut state, Goal::Durable(end))
    }

    /// Hands every entry appended so far to the kernel. They then outlive this process, but not a power cut.
    pub fn write_out(&self) -> Result<()> {
        let mut state = self.state.lock();
        let end = state.end();
        self.reach(&mut state, Goal::Written(end))
    }

    pub(crate) fn reach(&self, state: &mut MutexGuard<'_, State>, goal: Goal) -> Result<()> {
        loop {
            match goal {
                Goal::Written(position) if state.written >= position => return Ok(()),
                Goal::Durable(position) if state.durable >= position => return Ok(()),
                _ => state.healthy()?,
            }
            if state.leading.is_some() {
                self.leader_done.wait(state);
            } else {
                self.lead(state, matches!(goal, Goal::Durable(_)))?;
            }
        }
    }

    fn lead(&self, state: &mut MutexGuard<'_, State>, sync: bool) -> Result<()> {
        let (segment, from, to) = (state.active.clone(), state.buffered, state.end());
        let mut bytes = std::mem::take(&mut state.buffer);
        let (len, sealed_end) = (bytes.len(), to.offset() + frame::HEADER as u32);
        if sync && sealed_end > state.zeroed {
            let is_small = to.offset() - state.durable.offset() < ZERO_AHEAD / 4;
            state.zeroed = segment.len.min(sealed_end + if is_small { ZERO_AHEAD } else { 0 });
            bytes.resize((state.zeroed - from.offset()) as usize, 0);
        }
        let bytes = Arc::new(bytes);
        let entries = if sync { std::mem::take(&mut state.unflushed_entries) } else { 0 };
        (state.buffered, state.leading) = (to, Some(bytes.clone()));
        let outcome = MutexGuard::unlocked(state, || {
            metrics::counter!("undo_wal_written_bytes_total").increment(len as u64);
            if !sync {
                return segment.file.write_at(&bytes, from.offset().into());
            }
            let started = Instant::now();
            segment.file.write_and_sync(&bytes, from.offset().into())?;
            metrics::histogram!("undo_wal_flush_duration_seconds").record(started.elapsed());
            metrics::histogram!("undo_wal_group_commit_entries").record(entries);
            let seal = Frame { kind: Kind::Seal, durable: to.offset() }.encode(segment.salt, to);
            segment.file.write_at(&seal, to.offset().into())
        });
        state.leading = None;
        self.leader_done.notify_all();
        if let Err(cause) = outcome {
            state.unwritten = Some(bytes);
            return Err(state.poisoned_by(cause));
        }
        state.written = to;
        if sync {
            state.durable = to;
        }
        if let (true, Ok(mut spent)) = (state.buffer.is_empty() && len <= 2 << 20, Arc::try_unwrap(bytes)) {
            spent.clear();
            state.buffer = spent;
        }
        Ok(())
    }
}
