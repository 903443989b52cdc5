//! What a transaction adds to the cheapest change there is, a chmod, and what its undo costs.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use undo_fs::{Op, Store, Transaction};

use crate::harness::{Harness, row, seconds, sync};

const MANY: usize = 32_000;
const FEW: usize = 200;

pub fn path(file: usize) -> PathBuf {
    format!("d{}/f{file}", file / 1000).into()
}

pub fn make_files(root: &Path, n: usize) -> Result<()> {
    for file in 0..n {
        if file % 1000 == 0 {
            fs::create_dir(root.join(path(file).with_file_name("")))?;
        }
        fs::File::create(root.join(path(file)))?.set_permissions(fs::Permissions::from_mode(0o644))?;
    }
    Ok(())
}

pub fn chmods(store: &Store, n: usize, mode: u32) -> Result<Transaction> {
    let mut txn = store.begin();
    for start in (0..n).step_by(2000) {
        txn.apply(&(start..n.min(start + 2000)).map(|file| Op::Chmod { path: path(file), mode }).collect::<Vec<_>>())?;
    }
    Ok(txn)
}

/// Returns the seconds that it took.
pub fn revert(root: &Path, txn: Transaction) -> Result<f64> {
    let took = seconds(|| Ok(txn.rollback_and_wait().map(drop)?))?;
    ensure!(root.join(path(0)).metadata()?.mode() & 0o777 == 0o644, "the revert left a wrong mode");
    Ok(took)
}

/// Relative paths, as the store has, so that neither pays for the way to the root.
fn raw(root: &Path, n: usize, mode: u32) -> Result<()> {
    let dir = fs::File::open(root)?;
    (0..n).try_for_each(|file| rustix::fs::chmodat(&dir, path(file), mode.into(), rustix::fs::AtFlags::empty()))?;
    sync(root)
}

pub fn measure(harness: &Harness) -> Result<()> {
    let dir = tempfile::tempdir_in(&harness.scratch)?;
    let root = dir.path();
    make_files(root, MANY)?;
    let store = Store::open(root)?;
    sync(root)?;
    let [commit, plain, reverts] = harness.race([
        ("commit", &|_| Ok(1e3 * seconds(|| Ok(chmods(&store, MANY, 0o600)?.commit()?))?)),
        ("raw calls, syncfs", &|_| Ok(1e3 * seconds(|| raw(root, MANY, 0o644))?)),
        ("revert", &|_| Ok(1e3 * revert(root, chmods(&store, MANY, 0o600)?)?)),
    ])?;
    row("32,000 chmods and their commit", "ms", &commit, &plain, "at most 3");
    row("reverting them", "ms", &reverts, &plain, "at most 2");

    let brief = Harness { scratch: harness.scratch.clone(), trials: 10 * harness.trials };
    let [inline, plain] = brief.race([
        ("inline", &|_| Ok(1e3 * revert(root, chmods(&store, FEW, 0o600)?)?)),
        ("raw calls, syncfs", &|_| {
            raw(root, FEW, 0o600)?;
            Ok(1e3 * seconds(|| raw(root, FEW, 0o644))?)
        }),
    ])?;
    row("inline rollback of 200 chmods", "ms", &inline, &plain, "at most 3");
    Ok(())
}
