//! Analysis: what becomes of each transaction that the log knows.
//!
//! | its records say     | after recovery it is | what is left to do  |
//! |---------------------|----------------------|---------------------|
//! | active              | aborted: a *loser*   | revert, then purge  |
//! | aborted             | aborted: a *loser*   | the rest of that    |
//! | prepared            | prepared             | wait for a decision |
//! | committed, reverted | the same             | purge               |
//!
//! The first row is presumed abort. It is safe because `commit` and `prepare` return only when their record is durable,
//! so nobody has been told that a transaction without one will stand.

use undo_txn::Phase;
use undo_txn::restart::RecoveredState;

/// Rolls back what the crash caught, in memory only. Returns the number of losers.
pub(crate) fn abort_losers(state: &mut RecoveredState) -> u64 {
    let mut losers = 0;
    for (xid, phase) in state.transactions() {
        if matches!(phase, Phase::Active | Phase::Aborted) {
            state.abort(xid);
            losers += 1;
        }
    }
    losers
}
