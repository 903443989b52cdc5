//! Running a transaction again when it has lost a race with another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::Transaction;
use crate::{Error, ErrorKind, Store};

const MAX_ATTEMPTS: u32 = 32;
/// The longest pause before the second attempt. It doubles with each attempt, up to [`MAX_PAUSE`].
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// Whether a call of a transaction has met a deadlock or a conflict. The caller's own error type may hide that.
#[derive(Debug, Default)]
pub(crate) struct Race(AtomicBool);

impl Race {
    pub(crate) fn note(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::Deadlock | ErrorKind::Conflict) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    fn is_lost(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Store {
    /// Runs `work` in a transaction, and commits if it returns `Ok`. Otherwise the transaction is rolled back.
    ///
    /// If it fails after a deadlock or a conflict, `work` runs again in a new transaction, up to 32 times in all. So it
    /// should have no other effects. A read takes no lock: [`lock`](Transaction::lock) a file before you read it, if what
    /// you write depends on it.
    ///
    /// ```
    /// # let root = tempfile::tempdir()?;
    /// # std::fs::write(root.path().join("visits"), "41")?;
    /// let store = undo_fs::Store::open(&root)?;
    /// let visits = store.transact(|txn| -> Result<u32, Box<dyn std::error::Error>> {
    ///     txn.lock("visits")?;
    ///     let visits = txn.read_to_string("visits")?.parse::<u32>()? + 1;
    ///     txn.put("visits", visits.to_string())?;
    ///     Ok(visits)
    /// })?;
    /// assert_eq!(visits, 42);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn transact<T, E: From<Error>>(&self, mut work: impl FnMut(&mut Transaction) -> Result<T, E>) -> Result<T, E> {
        let (mut attempts, mut longest_pause) = (1, FIRST_PAUSE);
        loop {
            let mut txn = self.begin();
            match work(&mut txn).and_then(|value| Ok(txn.check().map(|()| value)?)) {
                Ok(value) => return Ok(txn.commit().map(|()| value)?),
                Err(error) if !txn.race.is_lost() || attempts == MAX_ATTEMPTS => return Err(error),
                Err(_) => _ = txn.rollback()?,
            }
            // The pause is random, since rivals that start again at the same moment would meet again.
            std::thread::sleep(longest_pause.mul_f32(fastrand::f32()));
            (attempts, longest_pause) = (attempts + 1, MAX_PAUSE.min(longest_pause * 2));
        }
    }
}
