//! What a run leaves for its caller to decide.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use undo_fs::external::CommandLock;

use crate::edge::Crossings;
use crate::processes::descendants;
use crate::sys::Spawned;
use crate::{OutsideChanges, Process};

/// Processes that outlive their command. Dropping this kills them, and only then frees the lock.
pub(crate) struct Paused {
    pub(crate) spawned: Spawned,
    pub(crate) _lock: CommandLock,
}

/// How a command has ended. The transaction is still open.
///
/// With [`crate::Leftovers::Release`], processes may be left. Dropping this kills them: do that, or call
/// [`Outcome::kill_leftovers`], before a rollback.
#[non_exhaustive]
pub struct Outcome {
    /// The command's own status. See also [`Outcome::verdict`].
    pub status: ExitStatus,
    /// The signal by which [`crate::Command::stop_on`] has stopped the run.
    pub stopped_by: Option<i32>,
    /// Why a call has failed with `EBUSY`, if one has waited too long for a lock. The work is then incomplete,
    /// whatever the status.
    pub lock_timeout: Option<String>,
    pub(crate) crossings: Crossings,
    pub(crate) paused: Option<Paused>,
}

impl std::fmt::Debug for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Outcome { status, stopped_by, lock_timeout, .. } = self;
        let mut fields = f.debug_struct("Outcome");
        fields.field("status", status).field("stopped_by", stopped_by).field("lock_timeout", lock_timeout);
        fields.finish_non_exhaustive()
    }
}

impl Outcome {
    /// Whether the command has exited with 0, and was neither stopped nor denied a lock.
    pub fn success(&self) -> bool {
        self.verdict().success() && self.lock_timeout.is_none()
    }

    /// The status, or the signal that has stopped the run if the command then exited with 0 or had to be killed.
    pub fn verdict(&self) -> ExitStatus {
        let is_overruled = self.status.success() || self.status.signal() == Some(libc::SIGKILL);
        self.stopped_by.filter(|_| is_overruled).map_or(self.status, ExitStatus::from_raw)
    }

    /// What the command has changed outside the root, and what it was refused there.
    pub fn outside(&self) -> OutsideChanges {
        self.crossings.changes()
    }

    /// Call it before a rollback. It links each older file that the command has moved into the root back to where it
    /// came from, if the file is still in the root and that name is free. The rollback rescues any other.
    pub fn return_moved_files(&mut self) {
        self.kill_leftovers();
        self.crossings.return_moved_files();
    }

    /// Call it after the commit. It lets the processes that are left run on outside any transaction, and returns them.
    ///
    /// They keep the filter, so a process named `undo-keeper` stays to let their calls through. It holds no lock and no
    /// standard stream, and ends with the last of them.
    pub fn release_leftovers(&mut self) -> io::Result<Vec<Process>> {
        let Some(Paused { spawned: Spawned { keeper, listener, .. }, _lock }) = self.paused.take() else {
            return Ok(Vec::new());
        };
        let leftovers = descendants(keeper.pid);
        keeper.release(&listener).map(|()| leftovers)
    }

    /// Kills the processes that are left, and waits until they are gone.
    pub fn kill_leftovers(&mut self) {
        self.paused = None;
    }
}
