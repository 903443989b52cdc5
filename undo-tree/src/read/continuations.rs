//! What a paged read keeps between its pages, so that all of them together cost one pass.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const MAX_KEPT: usize = 64;
/// The bound on all continuations together. The newest is kept whatever its size.
const MAX_BYTES: usize = 64 << 20;
/// A reader that has not come back after this long has probably stopped.
const LIFETIME: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Kept<K, V> {
    key: K,
    value: V,
    bytes: usize,
    since: Instant,
}

/// The kept continuations, oldest first. Losing one only costs its reader another pass.
#[derive(Debug)]
pub struct Continuations<K, V>(Mutex<Vec<Kept<K, V>>>);

impl<K, V> Default for Continuations<K, V> {
    fn default() -> Self {
        Continuations(Mutex::default())
    }
}

impl<K: PartialEq, V> Continuations<K, V> {
    pub fn take(&self, key: &K) -> Option<V> {
        let mut all = self.0.lock();
        all.iter().rposition(|kept| kept.key == *key).map(|index| all.remove(index).value)
    }

    pub fn keep(&self, key: K, value: V, bytes: usize) {
        let mut all = self.0.lock();
        all.push(Kept { key, value, bytes, since: Instant::now() });
        while all.len() > MAX_KEPT || all.len() > 1 && all.iter().map(|kept| kept.bytes).sum::<usize>() > MAX_BYTES {
            all.remove(0);
        }
    }

    /// Drops the continuations that `is_stale` accepts, and those that have waited too long.
    pub(crate) fn prune(&self, is_stale: impl Fn(&K, &V) -> bool) {
        self.0.lock().retain(|kept| !is_stale(&kept.key, &kept.value) && kept.since.elapsed() < LIFETIME);
    }
}
