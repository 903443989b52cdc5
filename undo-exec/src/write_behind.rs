//! Writing a command's files to the disk while it runs, so that its commit has little left to wait for.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

/// How many changed objects make the first sync due. Each later one waits for as many more as there are, up to the second
/// number. Below that, a sync is made only if it writes nothing that the commit would have left alone.
const FIRST: usize = 512;
const BATCH: usize = 2048;

/// Syncs the root's filesystem in the background. The commit still makes its own sync. A failed sync stops the command,
/// since the commit would fail by the same error.
pub(crate) struct WriteBehind {
    filesystem: Arc<File>,
    due_at: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

impl WriteBehind {
    pub(crate) fn new(root: &Path) -> io::Result<WriteBehind> {
        Ok(WriteBehind { filesystem: Arc::new(File::open(root)?), due_at: FIRST, syncing: None })
    }

    /// Starts a sync if one is due now that so many `objects` have been changed. Fails if the last one has.
    pub(crate) fn advance(&mut self, objects: usize) -> io::Result<()> {
        let is_due = objects >= self.due_at && (objects >= BATCH || undo_disk::is_worth_a_syncfs(objects));
        if is_due && self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.finish()?;
            self.due_at = objects + objects.min(BATCH);
            let (filesystem, thread) = (self.filesystem.clone(), std::thread::Builder::new().name("undo-sync".into()));
            // The command may have used up the user's threads, and can do without this one.
            self.syncing = thread.spawn(move || Ok(rustix::fs::syncfs(filesystem)?)).ok();
        }
        Ok(())
    }

    /// Waits for the sync that is under way. Once the command `is_stopped` it waits no longer: a rollback needs no
    /// sync, and a commit makes its own.
    pub(crate) fn finish_unless(&mut self, is_stopped: impl Fn() -> bool) -> io::Result<()> {
        while self.syncing.as_ref().is_some_and(|syncing| !syncing.is_finished()) {
            if is_stopped() {
                return Ok(());
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.finish()
    }

    fn finish(&mut self) -> io::Result<()> {
        let Some(syncing) = self.syncing.take() else { return Ok(()) };
        let synced = syncing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        synced.map_err(|cause| io::Error::new(cause.kind(), format!("cannot sync the filesystem: {cause}")))
    }
}
