use std::fmt;

/// A place in the log. Later places compare higher. It converts to and from a `u64` for storing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(u64);

impl Position {
    /// Where the first entry of a new log goes.
    pub const FIRST: Position = Position::new(1, crate::segment::HEADER);

    pub(crate) const fn new(segment: u32, offset: u32) -> Self {
        Position((segment as u64) << 32 | offset as u64)
    }

    /// The number of the segment.
    pub const fn segment(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The byte offset in the segment's file.
    pub const fn offset(self) -> u32 {
        self.0 as u32
    }

    pub(crate) const fn plus(self, bytes: usize) -> Self {
        Position(self.0 + bytes as u64)
    }
}

impl From<u64> for Position {
    fn from(number: u64) -> Self {
        Position(number)
    }
}

impl From<Position> for u64 {
    fn from(position: Position) -> u64 {
        position.0
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", crate::segment::name(self.segment()), self.offset())
    }
}
