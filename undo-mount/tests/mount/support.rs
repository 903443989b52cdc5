//! A store with a mount.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use undo_fs::{Store, Transaction};
use undo_mount::{Mount, Options};

pub(crate) struct Site {
    _mount: Mount,
    pub(crate) store: Store,
    pub(crate) top: TempDir,
}

/// What `script` prints. It must succeed.
#[track_caller]
pub(crate) fn sh(dir: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", &format!("umask 22; {script}")]).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn wait_until(mut is_done: impl FnMut() -> bool) {
    // Well short of the minute after which the kernel asks again by itself.
    let mut attempts = (0..4000).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(5)));
    assert!(attempts.any(|_| is_done()), "it never happened");
}

impl Site {
    /// A root that `script` has filled, or `None` where there is no FUSE. No worker runs, and every rollback is deferred.
    pub(crate) fn new(script: &str) -> Option<Site> {
        Site::with_workers(script, 0)
    }

    pub(crate) fn with_workers(script: &str, workers: usize) -> Option<Site> {
        let top = undo_testing::can_mount().then(|| tempfile::tempdir().unwrap())?;
        sh(top.path(), &format!("chmod 755 .; mkdir root view; cd root; {script}"));
        let options = undo_fs::Options::default().workers(workers).instant_abort_threshold(0);
        let store = options.open(top.path().join("root")).unwrap();
        let options = Options::default().allow_other(rustix::process::geteuid().is_root());
        Some(Site { _mount: Mount::new(store.nodes(), top.path().join("view"), &options).unwrap(), store, top })
    }

    pub(crate) fn view(&self, path: &str) -> PathBuf {
        self.top.path().join("view").join(path)
    }

    #[track_caller]
    pub(crate) fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.view(path)).unwrap()
    }

    #[track_caller]
    pub(crate) fn in_view(&self, script: &str) -> String {
        sh(&self.view(""), script)
    }

    #[track_caller]
    pub(crate) fn in_root(&self, script: &str) -> String {
        sh(self.store.root(), script)
    }

    pub(crate) fn begin(&self, work: impl FnOnce(&mut Transaction) -> undo_fs::Result<()>) -> Transaction {
        let mut txn = self.store.begin();
        work(&mut txn).unwrap();
        txn
    }

    pub(crate) fn commit(&self, work: impl FnOnce(&mut Transaction) -> undo_fs::Result<()>) {
        self.begin(work).commit().unwrap();
    }
}
