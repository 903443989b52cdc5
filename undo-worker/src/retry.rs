//! When to try again after a failure. Nothing is ever given up on: only `Engine::abandon` does that.

use std::time::{Duration, Instant};

use undo_txn::backlog::Failures;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The pause after a failed checkpoint. It does not back off, since the log grows until a checkpoint succeeds.
const CHECKPOINT_PAUSE: Duration = Duration::from_millis(1600);

/// When a revert or a purge is due again.
pub(crate) fn task_at(failures: Failures) -> Instant {
    failures.last_at + back_off(failures.count)
}

/// When a checkpoint is due again.
pub(crate) fn checkpoint_at(failures: Failures) -> Instant {
    failures.last_at + CHECKPOINT_PAUSE
}

/// The pause doubles with each failure in a row.
fn back_off(failures: u32) -> Duration {
    FIRST_PAUSE.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(LONGEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_slow_down_to_a_ceiling() {
        assert_eq!(
            [1, 2, 3, 9, 10, u32::MAX].map(|n| back_off(n).as_millis()),
            [100, 200, 400, 25_600, 30_000, 30_000]
        );
    }
}
