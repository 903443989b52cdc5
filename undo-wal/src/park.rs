//! Closing the log with no flush, and opening it again with none.

use std::io;
use std::sync::atomic::Ordering;

use crate::Wal;
use crate::error::Result;
use crate::frame::{Frame, Kind};
use crate::wal::State;

impl Wal {
    /// Like [`Wal::write_out`], for a log that is about to be closed with entries whose loss would do no harm.
    ///
    /// The next opening goes on as if there had been no break. It does not flush, as it would after a crash, so
    /// [`Wal::durable_end`] stays before those entries until something asks for a flush.
    pub fn park(&self) -> Result<()> {
        self.write_out()?;
        let state = self.state.lock();
        state.healthy()?;
        let (end, is_at_rest) = (state.end(), state.leading.is_none() && state.closing.is_none());
        if !is_at_rest || state.written != end || state.durable == end || state.parked.is_some() {
            return Ok(());
        }
        let seal = Frame { kind: Kind::Seal, durable: state.durable.offset() }.encode(state.active.salt, end);
        state.active.file.write_at(&seal, end.offset().into()).map_err(|cause| self.fail(state, cause))
    }

    /// Tells a log that has just been opened how far its last segment is durable.
    pub(crate) fn note_parked(&self, durable: u32) -> Result<()> {
        let mut state = self.state.lock();
        let (segment, len) = (state.active.clone(), state.written.offset() - durable);
        if len > 0 {
            state.durable = segment.at(durable);
            state.parked = Some((segment.clone(), segment.read(durable, len as usize)?));
        }
        self.durable.store(state.durable.into(), Ordering::Release);
        Ok(())
    }
}

impl State {
    /// Writes the parked entries again. The kernel may have failed to write them meanwhile, with nobody to tell, and a
    /// sync would then skip their pages.
    pub(crate) fn unpark(&mut self) -> io::Result<()> {
        self.parked
            .take()
            .map_or(Ok(()), |(segment, bytes)| segment.file.write_at(&bytes, self.durable.offset().into()))
    }
}
