//! Finds the end of a log and makes it safe to append to.

use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result, during};
use crate::frame::{self, Frame, Kind};
use crate::rollover::Sizes;
use crate::scan::Survey;
use crate::segment::{self, Segment};
use crate::storage::{Backend, Directory, Storage};
use crate::{Position, Wal};

/// How to open a log.
#[derive(Clone, Debug)]
pub struct Options {
    segment_size: u32,
    least_segment_size: Option<u32>,
    backend: Backend,
    durable: Option<Position>,
}

impl Default for Options {
    fn default() -> Self {
        Options { segment_size: 16 << 20, least_segment_size: None, backend: Backend::Auto, durable: None }
    }
}

impl Options {
    /// The size of new segments: 16 MiB by default, and between 256 bytes and 1 GiB. A larger entry gets a larger one.
    #[must_use]
    pub fn segment_size(mut self, bytes: u32) -> Self {
        self.segment_size = bytes.clamp(256, 1 << 30);
        self
    }

    /// Starts with segments of this size, which grow to [`Options::segment_size`] as more is appended. It is for a log
    /// that is mostly closed and should then be small: see [`Wal::shrink`].
    #[must_use]
    pub fn least_segment_size(mut self, bytes: Option<u32>) -> Self {
        self.least_segment_size = bytes;
        self
    }

    /// How [`Options::open`] writes.
    #[must_use]
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    /// An earlier value of [`Wal::durable_end`]. Opening checks the log from there, and reads
    /// nothing before it. Without one it checks the last two segments.
    #[must_use]
    pub fn durable_to(mut self, position: Position) -> Self {
        self.durable = Some(position);
        self
    }

    /// Opens the log in `dir`, making both if need be. Fails if the log is open elsewhere.
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<Wal> {
        self.open_in(Arc::new(Directory::open(dir, self.backend).map_err(during("open the log's directory"))?))
    }

    /// Opens the log in `storage`, making it if need be.
    pub fn open_in(&self, storage: Arc<dyn Storage>) -> Result<Wal> {
        let mut numbers = segment::numbers(&*storage)?;
        let usual = self.segment_size;
        let sizes = Sizes { least: self.least_segment_size.map_or(usual, |least| least.clamp(256, usual)), usual };
        let Some(&last) = numbers.last() else {
            if let Some(position) = self.durable.filter(|&position| position != Position::FIRST) {
                return Err(Error::Missing(position.segment()));
            }
            let first = Arc::new(Segment::create(&*storage, 1, sizes.least)?);
            return Ok(Wal::new(storage, sizes, &[1], first, segment::HEADER, segment::HEADER));
        };
        let before_last = last.checked_sub(1).filter(|number| numbers.contains(number));
        let from = self.durable.unwrap_or(Position::new(before_last.unwrap_or(last), segment::HEADER));
        let mut current = Arc::new(Segment::open(&*storage, from.segment(), false)?);
        let mut survey = Survey::of(&current, from.offset())?;
        loop {
            // W2. No log that this crate wrote ends elsewhere, whatever its checksums say.
            if !(segment::HEADER..=current.len - frame::HEADER as u32).contains(&survey.end) {
                return Err(Error::Damaged(current.at(survey.end)));
            }
            let next = (current.number < last).then(|| Segment::open(&*storage, current.number + 1, false));
            let next = next.transpose()?.map(Arc::new);
            let next_survey = next.as_ref().map(|next| Survey::of(next, segment::HEADER)).transpose()?;
            let following = match (&next, &next_survey) {
                (Some(next), Some(survey)) if next.number == last && survey.written == segment::HEADER => Next::Unused,
                (Some(_), _) => Next::Used,
                (None, _) => Next::Absent,
            };
            match judge(&survey, following) {
                Verdict::Damaged => return Err(Error::Damaged(current.at(survey.end))),
                Verdict::NextIsMissing => return Err(Error::Missing(current.number + 1)),
                Verdict::GoesOn => {
                    if following == Next::Unused {
                        rewrite(&current, survey.durable, survey.end + frame::HEADER as u32)?;
                    }
                    (current, survey) = next.zip(next_survey).ok_or(Error::Missing(last))?;
                }
                Verdict::Ends => break,
            }
        }
        if current.number < last {
            storage.remove(&segment::name(last)).map_err(during("remove an unused log segment"))?;
            numbers.pop();
        }
        if survey.written == segment::HEADER {
            // A killed process may have named this segment without syncing the name.
            storage.sync().map_err(during("sync the log's directory"))?;
        }
        let durable = seal_tail(&current, &survey)?;
        let zeroed = current.file.data_end().map_err(during("read the log"))?.min(current.len.into()) as u32;
        let wal = Wal::new(storage, sizes, &numbers, current, survey.end, zeroed);
        wal.note_parked(durable).map(|()| wal)
    }
}

/// The state of the segment after the one being judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    Absent,
    Unused,
    Used,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    GoesOn,
    Ends,
    Damaged,
    NextIsMissing,
}

/// Decides what the end of a segment means. The next segment is made before the marker that points to it, and used only
/// once that marker is durable.
fn judge(survey: &Survey, next: Next) -> Verdict {
    match (survey.marker == Some(Kind::Next), next) {
        _ if survey.durable > survey.end => Verdict::Damaged,
        (true, Next::Absent) => Verdict::NextIsMissing,
        (true, _) => Verdict::GoesOn,
        (false, Next::Used) => Verdict::Damaged,
        (false, _) => Verdict::Ends,
    }
}

/// Makes the entries that were read durable, and erases what follows them, lest a later append line up with it.
/// Returns how far the segment is durable, which is less if it was [parked](Wal::park).
fn seal_tail(segment: &Segment, survey: &Survey) -> Result<u32> {
    let sealed_end = survey.end + frame::HEADER as u32;
    let is_sealed = survey.marker == Some(Kind::Seal) && survey.written <= sealed_end;
    if is_sealed || survey.written == segment::HEADER {
        return Ok(survey.durable);
    }
    let write = |bytes: &[u8], offset: u32| segment.file.write_at(bytes, offset.into());
    write(&vec![0; (survey.written - survey.end) as usize], survey.end).map_err(during("erase a torn log tail"))?;
    rewrite(segment, survey.durable, survey.end)?;
    let seal = Frame { kind: Kind::Seal, durable: survey.end }.encode(segment.salt, segment.at(survey.end));
    write(&seal, survey.end).map(|()| survey.end).map_err(during("write the log"))
}

/// Writes a range again, and syncs. A sync alone is not enough: after a failed one the kernel calls the pages clean.
fn rewrite(segment: &Segment, from: u32, to: u32) -> Result<()> {
    let bytes = segment.read(from, (to - from) as usize)?;
    segment.file.write_and_sync(&bytes, from.into()).map_err(during("flush the log"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tail_has_its_verdict() {
        use Verdict::*;
        for (marker, verdicts) in [
            (None, [Ends, Ends, Damaged]),
            (Some(Kind::Seal), [Ends, Ends, Damaged]),
            (Some(Kind::Next), [NextIsMissing, GoesOn, GoesOn]),
        ] {
            for (next, verdict) in [Next::Absent, Next::Unused, Next::Used].into_iter().zip(verdicts) {
                assert_eq!(judge(&Survey { end: 64, marker, durable: 64, written: 99 }, next), verdict);
                assert_eq!(judge(&Survey { end: 64, marker, durable: 65, written: 99 }, next), Damaged);
            }
        }
    }
}
