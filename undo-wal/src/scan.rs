//! Reads a segment's frames in order, and looks for valid ones past a gap.

use std::sync::Arc;

use crate::Position;
use crate::error::{Result, during};
use crate::frame::{self, Frame, Kind};
use crate::segment::Segment;

const SMALLEST_READ: usize = 512;
/// A larger buffer would be fresh memory each time, and its page faults cost more than the calls that it saves.
const LARGEST_READ: usize = 32 << 10;

#[derive(Debug)]
pub(crate) struct Scanner {
    pub(crate) segment: Arc<Segment>,
    pub(crate) offset: u32,
    window: Vec<u8>,
    window_at: u32,
}

impl Scanner {
    pub(crate) fn new(segment: Arc<Segment>, offset: u32) -> Self {
        Scanner { segment, offset, window: Vec::new(), window_at: offset }
    }

    /// A scanner at `offset` that has already read up to `len` bytes before it.
    pub(crate) fn with_preceding(segment: Arc<Segment>, offset: u32, len: u32) -> Result<Self> {
        let window_at = offset.saturating_sub(len);
        let window = segment.read(window_at, (offset - window_at) as usize + SMALLEST_READ)?;
        Ok(Scanner { segment, offset, window, window_at })
    }

    /// Moves to `offset`, if what lies there has been read.
    pub(crate) fn move_back(&mut self, offset: u32) -> bool {
        let is_read = (self.window_at..self.offset).contains(&offset);
        self.offset = if is_read { offset } else { self.offset };
        is_read
    }

    pub(crate) fn position(&self) -> Position {
        self.segment.at(self.offset)
    }

    /// At least `len` bytes from the current offset, unless the segment ends first.
    fn peek(&mut self, len: usize) -> Result<&[u8]> {
        let len = len.min(self.segment.len.saturating_sub(self.offset) as usize);
        if (self.offset - self.window_at) as usize + len > self.window.len() {
            // Reads start small, so that one record or a short tail costs one small read.
            // The old window is freed first, so that the new one can have its memory.
            let ahead = (std::mem::take(&mut self.window).len() * 4).clamp(SMALLEST_READ, LARGEST_READ);
            self.window = self.segment.read(self.offset, len.max(ahead))?;
            self.window_at = self.offset;
        }
        Ok(&self.window[(self.offset - self.window_at) as usize..])
    }

    fn header(&mut self) -> Result<Option<Frame>> {
        let (salt, at) = (self.segment.salt, self.position());
        Ok(Frame::decode(self.peek(frame::HEADER)?, salt, at))
    }

    /// The frame at the current offset, if it is whole. Moves past it only if it is an entry.
    pub(crate) fn next(&mut self) -> Result<Option<(Frame, &[u8])>> {
        self.next_accepting(|_| false)
    }

    /// Like [`Scanner::next`], but an entry that fails its checksum counts as whole if `is_acceptable` says so.
    pub(crate) fn next_accepting(&mut self, is_acceptable: impl Fn(&[u8]) -> bool) -> Result<Option<(Frame, &[u8])>> {
        let Some(frame) = self.header()? else { return Ok(None) };
        let Kind::Entry { len, .. } = frame.kind else { return Ok(Some((frame, &[]))) };
        let size = frame::HEADER + len as usize;
        let entry = self.peek(size)?.get(frame::HEADER..size);
        if !entry.is_some_and(|entry| Kind::of(entry) == frame.kind || is_acceptable(entry)) {
            return Ok(None);
        }
        let start = (self.offset - self.window_at) as usize;
        self.offset += size as u32;
        Ok(Some((frame, &self.window[start + frame::HEADER..start + size])))
    }

    /// Moves forward to the next valid header. Raises `written` to the end of the non-zero bytes that it passes.
    pub(crate) fn seek_header(&mut self, written: &mut u32) -> Result<Option<Frame>> {
        let end = self.segment.file.data_end().map_err(during("read the log"))?.min(self.segment.len.into()) as u32;
        while self.offset < end {
            let left = (end - self.offset) as usize;
            let ahead = self.peek(frame::HEADER)?;
            let zeros = leading_zeros(&ahead[..ahead.len().min(left)]) as u32;
            // A header's first word is never zero, but its first three bytes may be.
            if zeros > 3 {
                self.offset += zeros - 3;
                continue;
            }
            if let Some(frame) = self.header()? {
                return Ok(Some(frame));
            }
            self.offset += 1;
            if zeros == 0 {
                *written = self.offset.max(*written);
            }
        }
        Ok(None)
    }
}

fn leading_zeros(bytes: &[u8]) -> usize {
    let whole = bytes.chunks_exact(64).take_while(|chunk| **chunk == [0; 64]).count() * 64;
    whole + bytes[whole..].iter().take_while(|&&byte| byte == 0).count()
}

/// What a segment holds from some offset on.
#[derive(Debug)]
pub(crate) struct Survey {
    /// Where the run of whole entries ends.
    pub(crate) end: u32,
    /// The marker that stands at `end`.
    pub(crate) marker: Option<Kind>,
    /// The highest offset that any frame, also one past `end`, knew to be durable.
    pub(crate) durable: u32,
    /// Where the non-zero bytes end.
    pub(crate) written: u32,
}

impl Survey {
    pub(crate) fn of(segment: &Arc<Segment>, from: u32) -> Result<Survey> {
        let mut scanner = Scanner::new(segment.clone(), from);
        let (mut durable, mut marker) = (from, None);
        while let Some((frame, _)) = scanner.next()? {
            durable = durable.max(frame.durable);
            if !matches!(frame.kind, Kind::Entry { .. }) {
                marker = Some(frame.kind);
                break;
            }
        }
        let (end, mut written) = (scanner.offset, scanner.offset);
        while let Some(frame) = scanner.seek_header(&mut written)? {
            durable = durable.max(frame.durable);
            scanner.offset += frame::HEADER as u32;
            written = scanner.offset;
        }
        Ok(Survey { end, marker, durable, written })
    }
}
