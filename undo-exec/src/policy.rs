//! The choices that a [`crate::Command`] offers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::notice::Audience;

/// What becomes of the processes that a successful command leaves running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Leftovers {
    /// The run lasts until they have ended.
    #[default]
    Wait,
    /// They are killed.
    Kill,
    /// They may outlive the transaction: see [`crate::Outcome::release_leftovers`].
    Release,
}

/// Which changes outside the root fail with `EROFS`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outside {
    /// None.
    #[default]
    Allow,
    /// All, except to devices, in caches, and in `$TMPDIR`, else `/tmp`.
    AllowCaches,
    /// All, except to devices and in `$TMPDIR`, else `/tmp`.
    Refuse,
}

#[derive(Debug, Default)]
pub(crate) struct Policy {
    pub(crate) leftovers: Leftovers,
    pub(crate) outside: Outside,
    pub(crate) protects_temporary_files: bool,
    pub(crate) excluded: Vec<String>,
    pub(crate) keeps_mtimes: bool,
    pub(crate) stop: Arc<AtomicUsize>,
    /// Present if this process is a shell's job: see [`crate::Command::as_job`].
    pub(crate) keyboard: Option<Arc<AtomicUsize>>,
    pub(crate) audience: Audience,
}

fn signal_in(flag: &AtomicUsize) -> Option<i32> {
    let signal = flag.load(Ordering::SeqCst);
    (signal != 0).then_some(if signal <= 64 { signal as i32 } else { libc::SIGKILL })
}

impl Policy {
    pub(crate) fn requested_stop(&self) -> Option<i32> {
        signal_in(&self.stop)
    }

    /// A signal from the keyboard that the command may yet handle.
    pub(crate) fn interrupt(&self) -> Option<i32> {
        signal_in(self.keyboard.as_deref()?)
    }

    /// Turns a pending signal from the keyboard into a request to stop.
    pub(crate) fn heed_interrupt(&self) {
        if let Some(signal) = self.interrupt().filter(|_| self.requested_stop().is_none()) {
            self.stop.store(signal as usize, Ordering::SeqCst);
        }
    }

    pub(crate) fn forget_interrupt(&self) {
        self.keyboard.iter().for_each(|flag| flag.store(0, Ordering::SeqCst));
    }
}
