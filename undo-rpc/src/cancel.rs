//! Giving up on a call that takes long.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A call gets this long in any case. So a command can tidy up after a signal, and a client that sends a small change
/// and hangs up has it made.
pub(crate) const GRACE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Cancel {
    is_unwanted: Arc<dyn Fn() -> bool + Send + Sync>,
    call_began: Arc<Mutex<Instant>>,
    /// Whether [`Cancel::now`] has been called since the call began.
    is_asked: Arc<AtomicBool>,
}

impl Cancel {
    pub(crate) fn new(is_unwanted: impl Fn() -> bool + Send + Sync + 'static) -> Cancel {
        Cancel {
            is_unwanted: Arc::new(is_unwanted),
            call_began: Arc::new(Mutex::new(Instant::now())),
            is_asked: Arc::default(),
        }
    }

    pub(crate) fn begin_call(&self) {
        *self.call_began.lock() = Instant::now();
        self.is_asked.store(false, Ordering::Relaxed);
    }

    /// Cancels the call that is under way, and no later one.
    pub(crate) fn now(&self) {
        self.is_asked.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_due(&self) -> bool {
        self.is_asked.load(Ordering::Relaxed) || self.call_began.lock().elapsed() >= GRACE && (self.is_unwanted)()
    }
}

impl std::fmt::Debug for Cancel {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Cancel").finish_non_exhaustive()
    }
}

// A caller's closure is only ever asked a question, so a panic leaves nothing half done in it.
impl std::panic::UnwindSafe for Cancel {}
impl std::panic::RefUnwindSafe for Cancel {}
