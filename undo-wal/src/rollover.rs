//! Moving to the next segment, without a sync in [`Wal::append`], whose caller may hold a lock.
//!
//! 1. A flush that finds the active segment nearly used up makes the next one, the *spare*, and makes it durable.
//! 2. The append that finds the segment full ends it with a marker, in memory, and goes on in the spare.
//! 3. The next leader makes the old segment durable up to that marker, before it writes anything to the new one.
//!
//! So a marker never points to a segment that a crash can lose, and a segment that holds entries always follows a
//! whole one. Opening relies on exactly that. An append that finds no spare makes one itself, and a failure then
//! refuses only its entry.

use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::sync::Arc;

use parking_lot::MutexGuard;

use crate::error::{Error, Result};
use crate::flush::Goal;
use crate::frame::{Frame, Kind};
use crate::segment::{self, Segment};
use crate::wal::State;
use crate::{Position, Wal};

/// The range of sizes that new segments have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub(crate) least: u32,
    pub(crate) usual: u32,
}

impl Sizes {
    /// Each new segment costs two syncs, so they grow quickly once a process has `appended` much.
    fn after(self, appended: u64) -> u32 {
        appended.saturating_mul(16).clamp(self.least.into(), self.usual.into()) as u32
    }
}

/// The segment after the active one.
#[derive(Debug, Default)]
pub(crate) enum Spare {
    #[default]
    Absent,
    BeingMade,
    Ready(Segment),
    /// Making the spare has failed. No flush tries again, since on a full disk each try briefly takes the last free
    /// space.
    Failed,
}

/// A full segment whose end has yet to be written.
#[derive(Clone, Debug)]
pub(crate) struct Closing {
    pub(crate) segment: Arc<Segment>,
    /// Where `tail` belongs.
    pub(crate) at: Position,
    /// Its last entries, and the marker.
    pub(crate) tail: Arc<Vec<u8>>,
}

fn is_out_of_space(made: &Result<Segment>) -> bool {
    matches!(made, Err(Error::Io { cause, .. }) if matches!(cause.kind(), StorageFull | QuotaExceeded))
}

impl State {
    /// Opening discards a spare, so a process that has logged too little to reach the next segment makes none.
    fn wants_spare(&self) -> bool {
        let room = self.active.len.saturating_sub(self.end().offset());
        matches!(self.spare, Spare::Absent)
            && self.closing.is_none()
            && room < self.active.len / 8 * 3
            && u64::from(room) < self.appended
    }

    fn switch_to(&mut self, next: Segment) {
        assert!(self.closing.is_none(), "W4: two segments are closing");
        assert_eq!(next.number, self.active.number + 1, "W4: a segment is out of order");
        self.push(Kind::Next, &[]);
        self.zeroed = segment::HEADER;
        self.closing = Some(Closing {
            at: std::mem::replace(&mut self.buffered, next.at(segment::HEADER)),
            tail: Arc::new(std::mem::take(&mut self.buffer)),
            segment: std::mem::replace(&mut self.active, Arc::new(next)),
        });
    }
}

impl Wal {
    /// Waits for `goal`, and then makes the spare if it is due.
    pub(crate) fn reach_and_prepare<'a>(&'a self, state: MutexGuard<'a, State>, goal: Goal) -> Result<()> {
        let may_be_due = state.wants_spare() || state.closing.is_some();
        self.reach(state, goal)?;
        if let Some(state) = may_be_due.then(|| self.state.lock()).filter(|state| state.wants_spare())
            && let Err(error) = self.make_grown_spare(state, 0)
        {
            tracing::warn!(%error, "the next log segment is left to the entry that needs it");
        }
        Ok(())
    }

    /// Takes one step toward an active segment with room for `needed` bytes. The caller then looks again.
    pub(crate) fn roll_over<'a>(&'a self, mut state: MutexGuard<'a, State>, needed: u32) -> Result<()> {
        let len = segment::HEADER + needed;
        if state.closing.is_some() {
            let start = state.active.at(segment::HEADER);
            return self.reach(state, Goal::Written(start));
        }
        match std::mem::take(&mut state.spare) {
            Spare::Ready(next) if next.len >= len => state.switch_to(next),
            Spare::BeingMade => {
                state.spare = Spare::BeingMade;
                self.sleep(state, None);
            }
            _ => self.make_grown_spare(state, len)?,
        }
        Ok(())
    }

    /// Goes on in a new segment of the least size, unless the active one is such and has no spare. Once the older ones
    /// are pruned, the log takes no more than that.
    pub fn shrink(&self) -> Result<()> {
        loop {
            let mut state = self.state.lock();
            state.healthy()?;
            if state.closing.is_some() {
                let start = state.active.at(segment::HEADER);
                self.reach(state, Goal::Written(start))?;
                continue;
            }
            match std::mem::take(&mut state.spare) {
                Spare::Ready(next) if next.len <= self.sizes.least => state.switch_to(next),
                Spare::BeingMade => {
                    state.spare = Spare::BeingMade;
                    self.sleep(state, None);
                }
                Spare::Absent | Spare::Failed if state.active.len <= self.sizes.least => return Ok(()),
                _ => self.make_spare(state, &[self.sizes.least])?,
            }
        }
    }

    /// Goes on in a new segment, so that every entry so far can be pruned.
    pub fn start_segment(&self) -> Result<()> {
        let old = self.end().segment();
        loop {
            let state = self.state.lock();
            state.healthy()?;
            if state.active.number > old && state.closing.is_none() {
                return Ok(());
            }
            self.roll_over(state, 0)?;
        }
    }

    /// Makes a spare of at least `len` bytes. A disk that has no room for a large one may have some for a small one.
    fn make_grown_spare(&self, state: MutexGuard<'_, State>, len: u32) -> Result<()> {
        let lens = [self.sizes.after(state.appended), self.sizes.least].map(|size| size.max(len));
        self.make_spare(state, if lens[0] == lens[1] { &lens[1..] } else { &lens })
    }

    /// Makes a spare of the first of `lens` that there is room for. Appends and flushes go on meanwhile.
    fn make_spare(&self, mut state: MutexGuard<'_, State>, lens: &[u32]) -> Result<()> {
        state.healthy()?;
        let number = state.active.number.checked_add(1).ok_or(Error::Damaged(state.active.at(0)))?;
        state.spare = Spare::BeingMade;
        let made = MutexGuard::unlocked(&mut state, || {
            let create = |len| Segment::create(&*self.storage, number, len);
            lens[1..].iter().fold(create(lens[0]), |made, &len| if is_out_of_space(&made) { create(len) } else { made })
        });
        state.spare = Spare::Failed;
        let outcome = made.map(|next| {
            state.segments.insert(number, next.len);
            state.spare = Spare::Ready(next);
        });
        self.end_round(state);
        outcome
    }

    /// Leads the flush of a full segment's end. Appends go on meanwhile.
    pub(crate) fn close_segment(&self, mut state: MutexGuard<'_, State>, closing: Closing) -> Result<()> {
        assert!(state.leading.is_none() && state.written == closing.at, "W3: a write at {} is out of turn", closing.at);
        state.leading = Some(closing.tail.clone());
        let next = state.active.clone();
        let outcome = MutexGuard::unlocked(&mut state, || {
            metrics::counter!("undo_wal_written_bytes_total").increment(closing.tail.len() as u64);
            closing.segment.file.write_and_sync(&closing.tail, closing.at.offset().into())?;
            // The seal tells the next opening that this segment's name needs no sync.
            let seal = Frame { kind: Kind::Seal, durable: segment::HEADER };
            next.file.write_at(&seal.encode(next.salt, next.at(segment::HEADER)), segment::HEADER.into())
        });
        state.leading = None;
        if let Err(cause) = outcome {
            return Err(self.fail(state, cause));
        }
        let start = state.active.at(segment::HEADER);
        state.advance(start, start);
        state.closing = None;
        self.end_round(state);
        Ok(())
    }
}
