//! Reading entries back, from memory or from a segment.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::frame::{self, Frame, Kind};
use crate::scan::Scanner;
use crate::segment::{self, Segment};
use crate::{Position, Wal};

/// Mapped pages count as the process's memory, so few segments stay mapped.
const MAPPED: usize = 3;
/// When two entries lie within `NEAR` bytes, the `BEHIND` bytes before them are read too.
const NEAR: u32 = 1 << 10;
const BEHIND: u32 = 16 << 10;

enum Source {
    Memory(Vec<u8>),
    Disk(Arc<Segment>),
}

impl Wal {
    /// The entry at a position that [`Wal::append`] gave, flushed or not.
    pub fn read(&self, position: Position) -> Result<Vec<u8>> {
        self.backwards().read(position)
    }

    /// A reader for many entries, each older than the last. It is faster at that than [`Wal::read`].
    pub fn backwards(&self) -> Backwards<'_> {
        Backwards { wal: self, scanner: None }
    }

    /// The durable entries from `from` on, in order, each with its position. They stop at the present
    /// [`Wal::durable_end`], so no crash takes back one of them. Call [`Wal::flush`] first to get all that is appended.
    pub fn entries(&self, from: Position) -> Entries<'_> {
        Entries { wal: self, next: from, end: self.durable_end(), scanner: None }
    }

    /// Like [`Wal::entries`], and goes on to the last entry that is written. A power cut can take back the later ones.
    pub fn written_entries(&self, from: Position) -> Entries<'_> {
        Entries { wal: self, next: from, end: self.state.lock().written, scanner: None }
    }

    fn source(&self, position: Position) -> Result<Source> {
        let state = self.state.lock();
        if position >= state.end() {
            return Err(Error::NoEntry(position));
        }
        let (segment, buffer, buffered) = match &state.closing {
            _ if position.segment() == state.active.number => (&state.active, &state.buffer, state.buffered),
            Some(closing) if position.segment() == closing.segment.number => {
                (&closing.segment, &*closing.tail, closing.at)
            }
            _ => {
                drop(state);
                return self.sealed(position.segment()).map(Source::Disk);
            }
        };
        let (bytes, start) = match state.leading.as_ref().or(state.unwritten.as_ref()) {
            _ if position < state.written => return Ok(Source::Disk(segment.clone())),
            _ if position >= buffered => (buffer, buffered),
            Some(bytes) if position.segment() == state.written.segment() => (&**bytes, state.written),
            _ => return Err(Error::NoEntry(position)),
        };
        let bytes = bytes.get((position.offset() - start.offset()) as usize..).unwrap_or_default();
        match Frame::decode(bytes, segment.salt, position).map(|frame| frame.kind) {
            Some(Kind::Entry { len, .. }) => Ok(Source::Memory(bytes[frame::HEADER..][..len as usize].to_vec())),
            _ => Err(Error::NoEntry(position)),
        }
    }

    fn sealed(&self, number: u32) -> Result<Arc<Segment>> {
        let mut mapped = self.mapped.lock();
        let segment = match mapped.iter().position(|segment| segment.number == number).and_then(|i| mapped.remove(i)) {
            Some(segment) => segment,
            None => Arc::new(Segment::open(&*self.storage, number, true)?),
        };
        mapped.push_front(segment.clone());
        mapped.truncate(MAPPED);
        Ok(segment)
    }
}

/// The reader of [`Wal::backwards`]. Entries that lie close together come from one read of the disk.
#[derive(Debug)]
pub struct Backwards<'a> {
    wal: &'a Wal,
    scanner: Option<Scanner>,
}

impl Backwards<'_> {
    /// Gives what [`Wal::read`] does, for positions in any order.
    pub fn read(&mut self, position: Position) -> Result<Vec<u8>> {
        let (offset, last) = (position.offset(), self.scanner.take());
        let mut last = last.filter(|last| last.segment.number == position.segment());
        let is_near = last.as_ref().is_some_and(|last| last.offset.wrapping_sub(offset) <= NEAR);
        let scanner = match last.take_if(|last| last.move_back(offset)) {
            Some(scanner) => scanner,
            None => match self.wal.source(position)? {
                Source::Memory(entry) => return Ok(entry),
                Source::Disk(segment) => Scanner::with_preceding(segment, offset, if is_near { BEHIND } else { 0 })?,
            },
        };
        match self.scanner.insert(scanner).next()? {
            Some((Frame { kind: Kind::Entry { .. }, .. }, entry)) => Ok(entry.to_vec()),
            _ => Err(Error::Damaged(position)),
        }
    }
}

/// The iterator of [`Wal::entries`]. It ends after its first error.
#[derive(Debug)]
pub struct Entries<'a> {
    wal: &'a Wal,
    next: Position,
    /// Bytes before this were final when the iterator was made, so the scanner may read them ahead.
    end: Position,
    scanner: Option<Scanner>,
}

impl Entries<'_> {
    /// Like [`Iterator::next`], but also gives an entry that fails its checksum, if `may_be_torn` takes it for one whose
    /// [erasure](Wal::erase) a crash may have interrupted.
    pub fn next_or_torn(&mut self, may_be_torn: impl Fn(&[u8]) -> bool) -> Option<Result<(Position, Vec<u8>)>> {
        self.advance(may_be_torn).inspect_err(|_| self.next = self.end).transpose()
    }

    fn advance(&mut self, may_be_torn: impl Fn(&[u8]) -> bool) -> Result<Option<(Position, Vec<u8>)>> {
        while self.next < self.end {
            let at = self.next;
            let scanner = match self.scanner.take() {
                Some(scanner) => scanner,
                None => match self.wal.source(at)? {
                    Source::Disk(segment) => Scanner::new(segment, at.offset()),
                    Source::Memory(_) => unreachable!("W1: the entry at {at} is not written"),
                },
            };
            match self.scanner.insert(scanner).next_accepting(&may_be_torn)? {
                Some((Frame { kind: Kind::Entry { .. }, .. }, entry)) => {
                    self.next = at.plus(frame::HEADER + entry.len());
                    return Ok(Some((at, entry.to_vec())));
                }
                Some((Frame { kind: Kind::Next, .. }, _)) => {
                    (self.next, self.scanner) = (Position::new(at.segment() + 1, segment::HEADER), None);
                }
                _ => return Err(Error::Damaged(at)),
            }
        }
        Ok(None)
    }
}

impl Iterator for Entries<'_> {
    type Item = Result<(Position, Vec<u8>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_or_torn(|_| false)
    }
}
