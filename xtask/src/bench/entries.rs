//! The time that it takes to make a large entry of history, after a commit and after a rollback.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use undo_rpc::Op;

use super::table::{Samples, Table, figure, millis, validity};
use super::workload::{Bench, COMMITTED, path, write_files};
use crate::daemon::Daemon;
use crate::shell::{Run, cmd};

const OLD: &[u8] = b"old\n";
const NEW: &[u8] = b"new\n";
const PRIVATE: u32 = 0o600;

/// What a transaction does to each of N paths.
#[derive(Clone, Copy)]
enum Work {
    NewFiles,
    Writes,
    Chmods,
}

impl Work {
    const ALL: [Work; 3] = [Work::NewFiles, Work::Writes, Work::Chmods];

    fn name(self) -> &'static str {
        match self {
            Work::NewFiles => "new files",
            Work::Writes => "writes in place",
            Work::Chmods => "chmods",
        }
    }

    /// A new file goes beside the old one of its number.
    fn path(self, file: usize) -> PathBuf {
        if let Work::NewFiles = self { path(file).with_extension("new") } else { path(file) }
    }

    fn op(self, file: usize) -> Op {
        let path = self.path(file);
        match self {
            Work::NewFiles => Op::Create { path, data: NEW.into(), mode: Some(COMMITTED) },
            Work::Writes => Op::Write { path, data: NEW.into(), offset: Some(0) },
            Work::Chmods => Op::Chmod { path, mode: PRIVATE },
        }
    }

    /// The bytes and the mode at each path, if there is a file.
    fn leaves(self, ending: Ending) -> Option<(Vec<u8>, u32)> {
        match (self, ending) {
            (Work::NewFiles | Work::Writes, Ending::Commit) => Some((NEW.into(), COMMITTED)),
            (Work::Chmods, Ending::Commit) => Some((OLD.into(), PRIVATE)),
            (Work::NewFiles, _) => None,
            (Work::Writes | Work::Chmods, _) => Some((OLD.into(), COMMITTED)),
        }
    }
}

/// How a transaction ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// With a label.
    Commit,
    LabelledRollback,
    UnlabelledRollback,
}

/// Does `work` in a new tree. Returns the time from the commit or rollback until nothing is pending, and whether the
/// files and history are then right.
fn trial(bench: &Bench, root: &Path, work: Work, n: usize, ending: Ending) -> Result<(f64, bool)> {
    write_files(root, n, OLD)?;
    let mut daemon = Daemon::start(&bench.program, root, &[])?;
    let is_labelled = ending != Ending::UnlabelledRollback;
    daemon.client.begin_labelled(is_labelled.then_some("work"), None, None)?;
    for start in (0..n).step_by(2000) {
        daemon.client.apply((start..n.min(start + 2000)).map(|file| work.op(file)).collect::<Vec<_>>())?;
    }
    // Writing the changes out is no part of making an entry.
    rustix::fs::syncfs(fs::File::open(root)?)?;

    let started = Instant::now();
    if ending == Ending::Commit { daemon.client.commit() } else { daemon.client.rollback(false).map(drop) }?;
    daemon.client.drain()?;
    let time = millis(started);

    let found = |path: PathBuf| Some((fs::read(&path).ok()?, path.metadata().ok()?.mode() & 0o777));
    let are_files_right = (0..n).all(|file| found(root.join(work.path(file))) == work.leaves(ending));
    let counts = format!(": {n} {}", if let Work::NewFiles = work { "added" } else { "modified" });
    let has_entry = cmd!(&bench.program, "log", "--root", root).text()?.contains(&counts);
    daemon.stop()?;
    fs::remove_dir_all(root)?;
    Ok((time, are_files_right && has_entry == is_labelled))
}

/// `n` is the number of paths in the large entry. The rest is measured at a tenth of that.
pub(super) fn measure(bench: &Bench, scratch: &Path, n: usize) -> Result<Table> {
    let header = ["work", "what", "ms", "spread", "beside", "its_ms", "ratio", "target", "files"];
    let mut table =
        Table::new("entries", "Making an entry: from the commit or ROLLBACK until nothing is pending", &header);
    let (root, tenth) = (scratch.join("entries"), n / 10);
    let comparisons = [
        (
            [(n, Ending::Commit), (tenth, Ending::Commit)],
            [format!("a commit of {n} paths"), format!("of {tenth}"), "at most 12".into()],
        ),
        (
            [(tenth, Ending::LabelledRollback), (tenth, Ending::UnlabelledRollback)],
            [format!("a labelled revert of {tenth} paths"), "unlabelled".into(), "at most 2".into()],
        ),
    ];
    for (sides, texts) in comparisons {
        for work in Work::ALL {
            let (mut times, mut is_valid) = (<[Samples; 2]>::default(), true);
            for _ in 0..bench.trials {
                for (samples, (n, ending)) in times.iter_mut().zip(sides) {
                    let (time, is_right) = trial(bench, &root, work, n, ending)?;
                    samples.add(time);
                    is_valid &= is_right;
                }
            }
            let ([ours, theirs], [what, beside, target]) = (times, texts.clone());
            let (name, ratio) = (work.name().into(), figure(ours.middle() / theirs.middle()));
            let files = validity(is_valid);
            table.push([name, what, ours.median(), ours.spread(), beside, theirs.median(), ratio, target, files]);
        }
    }
    Ok(table)
}
