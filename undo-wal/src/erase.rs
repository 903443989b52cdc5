//! Overwriting the ends of old entries in place, so that their bytes are gone while their segment stays.
//!
//! No frame is rewritten, since a torn one would hide the entries after it. The end of the entry becomes zeros, and
//! four bytes that give the entry its old checksum. So an erased entry reads like any other, unless a crash has torn the
//! write: see [`crate::Entries::next_or_torn`].

use crate::error::{Error, Result, during};
use crate::frame::{self, Frame, Kind};
use crate::scan::Scanner;
use crate::segment::Segment;
use crate::{Position, Wal};

/// The length of what [`completion`] returns.
const COMPLETION: usize = 4;

/// The bytes that, appended to `start`, give the whole the CRC-32 `wanted`. It runs the checksum's last 32 steps
/// backwards.
fn completion(start: &[u8], wanted: u32) -> [u8; COMPLETION] {
    const POLYNOMIAL: u32 = 0xEDB8_8320;
    let step_back = |state: u32, _| if state >> 31 == 1 { (state ^ POLYNOMIAL) << 1 | 1 } else { state << 1 };
    ((0..32).fold(!wanted, step_back) ^ !crc32fast::hash(start)).to_le_bytes()
}

impl Wal {
    /// Durably overwrites the ends of entries in the segment of `from`, from there up to `until`. `doomed` says how many
    /// of an entry's last bytes are to go; fewer than four cannot. It also gets entries whose erasure was torn.
    ///
    /// A crash can tear these writes, so opening must not check the entries again: `until` must be no later than what it
    /// will be given as [`crate::Options::durable_to`]. Nobody may be reading the doomed bytes.
    pub fn erase(&self, from: Position, until: Position, mut doomed: impl FnMut(&[u8]) -> usize) -> Result<()> {
        let until = {
            let state = self.state.lock();
            state.healthy()?;
            until.min(state.durable)
        };
        // The erasure opens its own handle, so that it cannot take the report of a lost write from a concurrent flush.
        let mut scanner = Scanner::new(Segment::open(&*self.storage, from.segment(), false)?.into(), from.offset());
        let file = scanner.segment.file.clone();
        while scanner.position() < until {
            let at = scanner.position();
            let (crc, entry) = match scanner.next_accepting(|_| true)? {
                Some((Frame { kind: Kind::Entry { crc, .. }, .. }, entry)) => (crc, entry),
                Some((Frame { kind: Kind::Next, .. }, _)) => break,
                _ => return Err(Error::Damaged(at)),
            };
            let len = doomed(entry).min(entry.len());
            if len >= COMPLETION {
                let kept = entry.len() - len;
                let mut erased = entry[..kept].to_vec();
                erased.resize(entry.len() - COMPLETION, 0);
                erased.extend(completion(&erased, crc));
                let offset = at.plus(frame::HEADER + kept).offset();
                file.write_at(&erased[kept..], offset.into()).map_err(during("erase old bytes in the log"))?;
            }
        }
        // A failed sync stops the log, since the lost write may be a newer entry of this segment.
        file.write_and_sync(&[], 0).map_err(|cause| self.fail(self.state.lock(), cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_completion_gives_any_checksum() {
        for start in [&b""[..], b"\0", b"the start of an entry"] {
            for wanted in [0, 1, 0x8000_0000, 0xDEAD_BEEF, u32::MAX] {
                assert_eq!(crc32fast::hash(&[start, &completion(start, wanted)].concat()), wanted);
            }
        }
    }
}
