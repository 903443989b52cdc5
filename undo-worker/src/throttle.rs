//! Keeping a revert out of the way of live transactions.
//!
//! A commit's sync also waits for what a revert has written to the same disk. So once a transaction begins during a
//! slice, the slice ends early, and the worker rests for as long as it worked. An idle engine reverts at full speed.

use std::time::Duration;

use crate::schedule::Job;

/// How long a slice may last once it competes with a transaction.
const SHORT_SLICE: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_millis(10);

/// The limits on one slice. Each `begun` is the engine's count of transactions at the time of the call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Throttle {
    /// A purge or a checkpoint.
    Unlimited,
    Revert {
        begun_at_start: u64,
    },
}

impl Throttle {
    pub(crate) fn new(job: &Job, begun: u64) -> Throttle {
        if job.is_revert() { Throttle::Revert { begun_at_start: begun } } else { Throttle::Unlimited }
    }

    fn competes(self, begun: u64) -> bool {
        matches!(self, Throttle::Revert { begun_at_start } if begun != begun_at_start)
    }

    /// Whether the slice may go on. It is asked at each record, so it reads the clock only if it must.
    pub(crate) fn allows(self, begun: u64, elapsed: impl FnOnce() -> Duration) -> bool {
        !self.competes(begun) || elapsed() <= SHORT_SLICE
    }

    /// How long to rest after a slice that took `elapsed`.
    pub(crate) fn rest(self, begun: u64, elapsed: Duration) -> Option<Duration> {
        self.competes(begun).then(|| elapsed.min(LONGEST_REST))
    }
}

#[cfg(test)]
mod tests {
    use undo_txn::backlog::Task;

    use super::*;

    #[test]
    fn only_a_revert_that_competes_with_a_transaction_is_held_back() {
        let ms = Duration::from_millis;
        let [revert, purge] = [Task::Revert, Task::Purge].map(|task| Throttle::new(&Job::Slice(task, Vec::new()), 7));
        assert!(revert.allows(7, || ms(500)) && revert.rest(7, ms(500)).is_none());
        assert!(purge.allows(8, || ms(500)) && purge.rest(8, ms(500)).is_none());
        assert!(revert.allows(8, || ms(1)) && !revert.allows(8, || ms(2)));
        assert_eq!([ms(2), ms(500)].map(|took| revert.rest(8, took)), [Some(ms(2)), Some(ms(10))]);
    }
}
