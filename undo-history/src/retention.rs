//! The limits on history, and which entries are past them. Nothing here touches the disk.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use undo_fs::archive::{Cause, FIRST_DAY};

/// How much history a store keeps. The order and types of these fields are part of the format.
///
/// The oldest entries go first, and a pinned one neither goes nor counts. While `entries` or `bytes` has its default, it
/// spares every entry for its first day. With any other value it applies at once, and spares only the newest entry, and
/// one that the newest has taken back in part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Retention {
    /// The age of an entry. Default 14.
    pub days: u64,
    /// The number of entries. Default 1,000.
    pub entries: u64,
    /// Their size together. An entry that alone exceeds it goes by itself, and costs no other. Default 2 GiB.
    pub bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Retention { days: 14, entries: 1000, bytes: 2 << 30 }
    }
}

/// An entry that is not pinned, as the limits see it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub(crate) id: u64,
    /// `None` if the entry is damaged.
    pub(crate) age: Option<Duration>,
    pub(crate) bytes: u64,
    /// Whether this is the newest entry, or one that the newest has taken back in part.
    pub(crate) is_in_hand: bool,
}

/// Why an entry goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The entry has reached the age limit, or the user has forgotten it.
    Due,
    Early(Cause),
}

impl Retention {
    /// The entries that are past the limits. Both lists have the newest first.
    pub(crate) fn excess(self, candidates: &[Candidate]) -> Vec<(u64, Verdict)> {
        let (default, max_age) =
            (Retention::default(), FIRST_DAY.saturating_mul(self.days.try_into().unwrap_or(u32::MAX)));
        let (mut excess, mut count, mut bytes) = (Vec::new(), 0, 0u64);
        // A damaged entry has no age, and takes that of the next newer entry.
        let mut age = Duration::ZERO;
        for entry in candidates {
            age = entry.age.unwrap_or(age);
            let (is_young, is_oversize) = (age < FIRST_DAY, entry.bytes > self.bytes);
            bytes = bytes.saturating_add(if is_oversize { 0 } else { entry.bytes });
            let spares = |is_default: bool| entry.is_in_hand || is_default && is_young;
            let verdict = if age >= max_age {
                Some(Verdict::Due)
            } else if is_oversize && !(is_young && spares(self.bytes == default.bytes))
                || bytes > self.bytes && !spares(self.bytes == default.bytes)
            {
                Some(Verdict::Early(Cause::Bytes))
            } else {
                (count >= self.entries && !spares(self.entries == default.entries))
                    .then_some(Verdict::Early(Cause::Entries))
            };
            count += u64::from(verdict.is_none());
            excess.extend(verdict.map(|verdict| (entry.id, verdict)));
        }
        excess
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Due, Early};
    use super::*;

    const GIB: u64 = 1 << 30;

    /// Each entry is its age in hours and its size, newest first. They are numbered from 0.
    fn excess(limits: Retention, entries: &[(u64, u64)]) -> Vec<(u64, Verdict)> {
        let candidate = |(id, &(hours, bytes)): (u64, &(u64, u64))| Candidate {
            id,
            age: Some(Duration::from_secs(hours * 3600)),
            bytes,
            is_in_hand: id == 0,
        };
        limits.excess(&(0..).zip(entries).map(candidate).collect::<Vec<_>>())
    }

    #[test]
    fn the_defaults_spare_a_first_day() {
        let limits = Retention::default();
        assert_eq!(excess(limits, &[(0, 1), (1, 3 * GIB), (2, GIB), (3, GIB), (23, GIB)]), []);
        assert_eq!(excess(limits, &[(23, 1); 1500]), []);
        assert_eq!(excess(limits, &[(0, GIB), (25, GIB), (26, 1), (14 * 24, 1)]), [(2, Early(Cause::Bytes)), (3, Due)]);
        assert_eq!(excess(limits, &[(25, 1); 1001]), [(1000, Early(Cause::Entries))]);
    }

    #[test]
    fn an_entry_that_alone_is_too_large_goes_by_itself() {
        assert_eq!(excess(Retention::default(), &[(25, 3 * GIB), (26, GIB), (27, 1)]), [(0, Early(Cause::Bytes))]);
        let limits = Retention { bytes: 10, ..Retention::default() };
        assert_eq!(excess(limits, &[(0, 11), (0, 11), (0, 5), (0, 5)]), [(1, Early(Cause::Bytes))]);
    }

    #[test]
    fn a_limit_that_is_set_applies_at_once_and_spares_the_newest() {
        let limits = |entries, bytes| Retention { entries, bytes, ..Retention::default() };
        assert_eq!(excess(limits(0, GIB), &[(0, 1); 2]), [(1, Early(Cause::Entries))]);
        assert_eq!(excess(limits(9, 10), &[(0, 6), (0, 6), (0, 1)]), [1, 2].map(|id| (id, Early(Cause::Bytes))));
    }
}
