//! When a flush starts. Threads that commit in a loop all come back just after one ends. If the first of them started
//! the next at once, the rest would miss it, and each flush would serve half of them. So the last of them starts it.

use std::time::{Duration, Instant};

/// Fewer threads than this gain too little from waiting for each other.
const CROWD: u32 = 4;
/// Threads wait for each other for as long as the last flush took, and never for longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(crate) struct Group {
    /// Threads that have asked for a flush since the last one began.
    joined: u32,
    /// How many the last flush served or kept waiting, and until when they are expected back.
    expected: Option<(u32, Instant)>,
}

impl Group {
    pub(crate) fn join(&mut self) {
        self.joined += 1;
    }

    /// How much longer the next flush should wait for others, if at all.
    pub(crate) fn delay(&self, now: impl FnOnce() -> Instant) -> Option<Duration> {
        let (_, deadline) = self.expected.filter(|&(count, _)| count >= CROWD && self.joined < count)?;
        deadline.checked_duration_since(now())
    }

    /// A flush begins. Returns how many it serves.
    pub(crate) fn depart(&mut self) -> u32 {
        std::mem::take(&mut self.joined)
    }

    pub(crate) fn flushed(&mut self, served: u32, started: Instant, now: Instant) {
        self.expected = Some((served + self.joined, now + (now - started).min(LONGEST_WAIT)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Just after a flush that took `took`, served `served` threads and kept one waiting.
    fn after_a_flush(served: u32, took: Duration) -> (Group, Instant) {
        let (mut group, started) = (Group::default(), Instant::now());
        group.join();
        group.flushed(served, started, started + took);
        (group, started + took)
    }

    #[test]
    fn a_crowd_is_awaited_until_it_is_back_or_late() {
        let took = Duration::from_micros(100);
        let (mut group, now) = after_a_flush(4, took);
        assert_eq!([now, now + 2 * took].map(|now| group.delay(|| now)), [Some(took), None]);
        (0..4).for_each(|_| group.join());
        assert_eq!((group.delay(|| now), group.depart()), (None, 5));

        let (group, now) = after_a_flush(4, Duration::from_secs(1));
        assert_eq!(group.delay(|| now), Some(LONGEST_WAIT));
        let (group, now) = after_a_flush(2, took);
        assert_eq!(group.delay(|| now), None);
    }
}
