//! When a flush starts. Threads that commit in a loop all come back just after one ends. If the first of them started
//! the next at once, the rest would miss it, and each flush would serve half of them. So the last of them starts it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Wal;

/// Fewer threads than this gain too little from waiting for each other.
const CROWD: u32 = 4;
/// Threads wait for each other for one *pause*: as long as the last flush took, and never longer than this.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// They wait for up to so many pauses while a [`Committer`] is on its way. With more threads than cores, the last of
/// them needs that long to get its turn.
const MOST_PAUSES: u32 = 10;

/// Says, for as long as it lives, that a thread is at work on a short commit. It comes from [`Wal::committer`].
#[derive(Debug)]
pub struct Committer {
    _counted: Arc<()>,
}

impl Wal {
    /// Has the flush of a crowd of threads wait a little longer for this one, which is about to need it too.
    pub fn committer(&self) -> Committer {
        self.state.lock().group.committer()
    }
}

/// The threads that the last flush served or kept waiting.
#[derive(Clone, Copy, Debug)]
struct Expected {
    count: u32,
    since: Instant,
    pause: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Group {
    /// Threads that have asked for a flush since the last one began.
    joined: u32,
    expected: Option<Expected>,
    /// Each [`Committer`] has a reference.
    committers: Arc<()>,
}

impl Group {
    pub(crate) fn join(&mut self) {
        self.joined += 1;
    }

    fn committer(&self) -> Committer {
        Committer { _counted: self.committers.clone() }
    }

    /// How long the next flush should wait for others before it asks again, if at all.
    pub(crate) fn delay(&self, now: impl FnOnce() -> Instant) -> Option<Duration> {
        let Expected { since, pause, .. } = self.expected.filter(|it| it.count >= CROWD && self.joined < it.count)?;
        let is_one_on_its_way = Arc::strong_count(&self.committers) - 1 > self.joined as usize;
        let deadline = since + pause * if is_one_on_its_way { MOST_PAUSES } else { 1 };
        deadline.checked_duration_since(now()).map(|left| left.min(pause))
    }

    /// A flush begins. Returns how many it serves.
    pub(crate) fn depart(&mut self) -> u32 {
        std::mem::take(&mut self.joined)
    }

    pub(crate) fn flushed(&mut self, served: u32, started: Instant, now: Instant) {
        self.expected =
            Some(Expected { count: served + self.joined, since: now, pause: (now - started).min(LONGEST_PAUSE) });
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
        assert_eq!(group.delay(|| now), Some(LONGEST_PAUSE));
        let (group, now) = after_a_flush(2, took);
        assert_eq!(group.delay(|| now), None);
    }

    #[test]
    fn a_late_crowd_is_awaited_only_while_a_committer_is_on_its_way() {
        let took = Duration::from_micros(100);
        let (mut group, now) = after_a_flush(4, took);
        let _joined = group.committer();
        assert_eq!(group.delay(|| now + 2 * took), None);
        let _on_its_way = group.committer();
        assert_eq!([2, MOST_PAUSES + 1].map(|pauses| group.delay(|| now + pauses * took)), [Some(took), None]);
        group.join();
        assert_eq!(group.delay(|| now + 2 * took), None);
    }
}
