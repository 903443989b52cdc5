//! What a user should hear of while the command runs.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::Process;

/// Something that has happened in a run: see [`crate::Command::on_notice`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// The command has been started.
    Started,
    /// The command ended a second ago, and the run waits for these processes.
    Leftovers(Vec<Process>),
    /// The supervisor may not read this process's memory, so it fails all its changes with `EPERM`. It is given once
    /// for each name.
    Unreadable(Process),
    /// A call has failed with `EBUSY`, for this reason. It is given once.
    LockTimeout(String),
    /// A change to this file, from the root, has failed with `EFBIG`, since a limit on the size of files keeps the store
    /// from saving or restoring it.
    TooLarge(PathBuf),
    /// A call waits while a large part of a file is saved. It is given every few milliseconds.
    #[non_exhaustive]
    Saving {
        /// The file, from the root.
        path: PathBuf,
        /// The bytes that are saved so far.
        done: u64,
        /// The bytes that the call needs.
        total: u64,
    },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Notice::Started => write!(f, "the command has started"),
            Notice::Leftovers(processes) => {
                write!(f, "the command has ended; waiting for what it left running: {}", Process::list(processes))
            }
            Notice::Unreadable(process) => write!(f, "{process} can change no file, since its memory cannot be read"),
            Notice::TooLarge(path) => {
                write!(f, "{path:?} is not changed, since its undo would pass the file size limit")
            }
            Notice::Saving { path, done, total } => write!(f, "saving {path:?}: {done} of {total} bytes"),
            Notice::LockTimeout(cause) => write!(f, "{cause}; the call fails with EBUSY, and the run counts as failed"),
        }
    }
}

type Hear = dyn Fn(&Notice) + Send + Sync;

/// Who hears the notices. By default that is the log.
#[derive(Clone, Default)]
pub(crate) struct Audience(pub(crate) Option<Arc<Hear>>);

impl Audience {
    pub(crate) fn tell(&self, notice: Notice) {
        match &self.0 {
            Some(hear) => hear(&notice),
            None if matches!(notice, Notice::Started | Notice::Saving { .. }) => {}
            None => tracing::warn!("{notice}"),
        }
    }
}

impl fmt::Debug for Audience {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Audience").finish_non_exhaustive()
    }
}
