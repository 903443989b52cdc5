//! Finding the process that has a store open.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{LOG, store_dir};

/// The process that holds the lock on the store of `root`, if `/proc` shows one.
pub fn holder(root: &Path) -> Option<u32> {
    let log = store_dir(root).ok()?.join(LOG).metadata().ok()?;
    let device = format!("{:02x}:{:02x}", rustix::fs::major(log.dev()), rustix::fs::minor(log.dev()));
    // On btrfs and overlays, the device in `/proc/locks` is not the one that `stat` gives, so the process's descriptors
    // are checked too.
    let has_it_open = |pid: u32| {
        let open = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        open.filter_map(|fd| fd.path().metadata().ok()).any(|it| (it.dev(), it.ino()) == (log.dev(), log.ino()))
    };
    // See proc_locks(5). A line reads "1: FLOCK ADVISORY WRITE 812 fe:01:1234 0 EOF".
    std::fs::read_to_string("/proc/locks").ok()?.lines().find_map(|line| {
        let [_, "FLOCK", _, "WRITE", pid, file, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (pid, (its_device, ino)) = (pid.parse().ok().filter(|&pid| pid != 0)?, file.rsplit_once(':')?);
        (ino.parse() == Ok(log.ino()) && (its_device == device || has_it_open(pid))).then_some(pid)
    })
}
