//! The transactions that are rolled back, and the checks on what they leave.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use undo_rpc::{Client, Op};

use crate::daemon::Daemon;
use crate::shell::{Run, cmd};

pub(super) const COMMITTED: u32 = 0o644;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Workload {
    /// N chmods of N files.
    Distinct,
    /// N chmods of one file. Only the first touch is logged, so this is one image whatever N is.
    OneFile,
    /// As `Distinct`, in a transaction that history keeps.
    Labelled,
}

impl Workload {
    pub(super) const ALL: [Workload; 3] = [Workload::Distinct, Workload::OneFile, Workload::Labelled];

    pub(super) fn name(self) -> &'static str {
        match self {
            Workload::Distinct => "distinct files",
            Workload::OneFile => "one file",
            Workload::Labelled => "labelled",
        }
    }

    fn files(self, n: usize) -> usize {
        if self == Workload::OneFile { 1 } else { n }
    }
}

pub(super) fn path(file: usize) -> PathBuf {
    format!("d{}/f{file}", file / 1000).into()
}

/// Makes the first `n` files of [`path`] beneath `root`, and syncs them.
pub(super) fn write_files(root: &Path, n: usize, content: &[u8]) -> Result<()> {
    for file in 0..n {
        let path = root.join(path(file));
        if file % 1000 == 0 {
            fs::create_dir_all(path.with_file_name(""))?;
        }
        fs::write(&path, content)?;
        fs::set_permissions(path, fs::Permissions::from_mode(COMMITTED))?;
    }
    cmd!("sync", "-f", root).run()
}

pub(super) struct Bench {
    pub(super) program: PathBuf,
    pub(super) trials: usize,
    pub(super) root: PathBuf,
    files: Cell<usize>,
}

impl Bench {
    pub(super) fn new(program: PathBuf, root: PathBuf, trials: usize) -> Bench {
        Bench { program, trials, root, files: Cell::new(0) }
    }

    pub(super) fn daemon(&self, flags: &[&str]) -> Result<Daemon> {
        Daemon::start(&self.program, &self.root, flags)
    }

    /// Grows the tree to `n` files.
    pub(super) fn grow(&self, n: usize) -> Result<()> {
        for file in self.files.replace(self.files.get().max(n))..n {
            if file % 1000 == 0 {
                fs::create_dir_all(self.root.join(path(file).with_file_name("")))?;
            }
            fs::File::create(self.root.join(path(file)))?.set_permissions(fs::Permissions::from_mode(COMMITTED))?;
        }
        cmd!("sync", "-f", &self.root).run()
    }

    /// Leaves a transaction of `n` operations open.
    pub(super) fn fill(&self, client: &mut Client, workload: Workload, n: usize, threshold: Option<u64>) -> Result<()> {
        client.begin_labelled((workload == Workload::Labelled).then_some("chmods"), threshold, None)?;
        for start in (0..n).step_by(2000) {
            let chmod = |i: usize| Op::Chmod { path: path(i % workload.files(n)), mode: [0o400, 0o600][i % 2] };
            client.apply((start..n.min(start + 2000)).map(chmod).collect::<Vec<_>>())?;
        }
        ensure!(
            self.root.join(path(workload.files(n) - 1)).metadata()?.mode() & 0o777 != COMMITTED,
            "nothing was changed"
        );
        Ok(())
    }

    /// Whether the store shows the first and the last file as committed.
    pub(super) fn reads_right(&self, client: &mut Client, workload: Workload, n: usize) -> Result<bool> {
        Ok(client.stat(path(0), None)?.mode.0 == COMMITTED
            && client.stat(path(workload.files(n) - 1), None)?.mode.0 == COMMITTED)
    }

    /// Whether a plain program sees every file as committed.
    pub(super) fn is_restored(&self, workload: Workload, n: usize) -> Result<bool> {
        (0..workload.files(n))
            .try_fold(true, |all, file| Ok(all && self.root.join(path(file)).metadata()?.mode() & 0o777 == COMMITTED))
    }
}
