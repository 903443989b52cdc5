//! The 16 bytes in front of each entry.
//!
//! The header's own checksum covers the position and the segment's salt, so a frame is valid only where it was
//! written. Each frame says how much of the segment was durable at the time, which tells damage from a torn tail.

use crate::Position;

/// The largest entry, in bytes.
pub const MAX_ENTRY: usize = 256 << 20;
pub(crate) const HEADER: usize = 16;

const SEAL: u32 = 1;
const NEXT: u32 = 2;
const ENTRY: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Entry {
        len: u32,
        crc: u32,
    },
    /// Follows a finished flush, to vouch for it. The next entry overwrites it.
    Seal,
    /// The log goes on in the next segment, which exists.
    Next,
}

impl Kind {
    pub(crate) fn of(entry: &[u8]) -> Kind {
        Kind::Entry { len: entry.len() as u32, crc: crc32fast::hash(entry) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub(crate) kind: Kind,
    /// Every byte of the segment before this offset was durable when the frame was made.
    pub(crate) durable: u32,
}

impl Frame {
    pub(crate) fn encode(self, salt: u64, at: Position) -> [u8; HEADER] {
        let (tag, crc) = match self.kind {
            Kind::Entry { len, crc } => (ENTRY | len, crc),
            Kind::Seal => (SEAL, 0),
            Kind::Next => (NEXT, 0),
        };
        let mut out = [0; HEADER];
        for (field, value) in out.chunks_exact_mut(4).zip([tag, self.durable, crc]) {
            field.copy_from_slice(&value.to_le_bytes());
        }
        let check = checksum(&out[..12], salt, at);
        out[12..].copy_from_slice(&check.to_le_bytes());
        out
    }

    /// The frame at the start of `bytes`, if there is a valid one.
    pub(crate) fn decode(bytes: &[u8], salt: u64, at: Position) -> Option<Frame> {
        let header = bytes.first_chunk::<HEADER>()?;
        let [tag, durable, crc, check] = [0, 4, 8, 12].map(|offset| word(header, offset));
        let kind = match tag {
            SEAL => Kind::Seal,
            NEXT => Kind::Next,
            _ if tag & ENTRY != 0 && (tag & !ENTRY) as usize <= MAX_ENTRY => Kind::Entry { len: tag & !ENTRY, crc },
            _ => return None,
        };
        (durable <= at.offset() && check == checksum(&header[..12], salt, at)).then_some(Frame { kind, durable })
    }
}

pub(crate) fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn checksum(fields: &[u8], salt: u64, at: Position) -> u32 {
    let mut input = [0; 28];
    input[..12].copy_from_slice(fields);
    input[12..20].copy_from_slice(&salt.to_le_bytes());
    input[20..].copy_from_slice(&u64::from(at).to_le_bytes());
    crc32fast::hash(&input)
}
