//! What a transaction adds to the cheapest change there is, a chmod, and what its undo costs.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::{AtFlags, OFlags, StatxFlags};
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

/// The system calls of a revert, on two threads, with its sync after each slice.
fn floor(root: &Path, n: usize, mode: u32) -> Result<()> {
    const SLICE: usize = 2 * 8192;
    const FCHMODAT2: libc::c_long = 452;
    let dirs = (0..n).step_by(1000).map(|file| fs::File::open(root.join(path(file).with_file_name(""))));
    let dirs = dirs.collect::<Result<Vec<_>, _>>()?;
    let restore = |file: usize| {
        let fd = rustix::fs::openat(&dirs[file / 1000], format!("f{file}"), OFlags::PATH | OFlags::NOFOLLOW, 0.into())?;
        rustix::fs::statx(&fd, c"", AtFlags::EMPTY_PATH, StatxFlags::ALL)?;
        // SAFETY: the descriptor is open, and the kernel only reads the empty path.
        let result = unsafe { libc::syscall(FCHMODAT2, fd.as_raw_fd(), c"".as_ptr(), mode, libc::AT_EMPTY_PATH) };
        ensure!(result == 0, "fchmodat2: {}", std::io::Error::last_os_error());
        Ok(())
    };
    for start in (0..n).step_by(SLICE) {
        let lane = |lane| (start..n.min(start + SLICE)).filter(|file| file / 16 % 2 == lane).try_for_each(restore);
        std::thread::scope(|scope| {
            let other = scope.spawn(|| lane(1));
            lane(0).and(other.join().expect("a lane panicked"))
        })?;
        sync(root)?;
    }
    Ok(())
}

pub fn measure(harness: &Harness) -> Result<()> {
    let dir = tempfile::tempdir_in(&harness.scratch)?;
    let root = dir.path();
    make_files(root, MANY)?;
    let store = Store::open(root)?;
    sync(root)?;
    let [commit, plain, reverts, least] = harness.race([
        ("commit", &|_| Ok(1e3 * seconds(|| Ok(chmods(&store, MANY, 0o600)?.commit()?))?)),
        ("raw calls, syncfs", &|_| Ok(1e3 * seconds(|| raw(root, MANY, 0o644))?)),
        ("revert", &|_| Ok(1e3 * revert(root, chmods(&store, MANY, 0o600)?)?)),
        ("the floor", &|_| {
            raw(root, MANY, 0o600)?;
            Ok(1e3 * seconds(|| floor(root, MANY, 0o644))?)
        }),
    ])?;
    row("32,000 chmods and their commit", "ms", &commit, &plain, "at most 3");
    row("reverting them", "ms", &reverts, &plain, "at most 1.5");
    row("reverting them", "ms", &reverts, &least, "at most 1.25");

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
