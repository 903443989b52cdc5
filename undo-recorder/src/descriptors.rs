//! What the command, that is the recorder's descendants, has open. Some processes do not let the recorder look.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use foldhash::HashSet;
use rustix::fs::{CWD, FileType};
use undo_trap::processes::descendants;
use undo_trap::stat::Stat;

/// Each descriptor's link in `/proc`.
fn links() -> impl Iterator<Item = PathBuf> {
    let listings =
        descendants(std::process::id()).into_iter().flat_map(|it| std::fs::read_dir(format!("/proc/{}/fd", it.pid)));
    listings.flatten().flatten().map(|fd| fd.path())
}

pub(crate) fn open_inodes() -> HashSet<u64> {
    links().flat_map(|link| Stat::following(CWD, link)).map(|stat| stat.ino).collect()
}

/// The absolute paths of the regular files that are open for writing.
pub(crate) fn files_open_for_writing() -> HashSet<PathBuf> {
    // A link's mode says how its descriptor was opened.
    let writes = |link: &PathBuf| link.symlink_metadata().is_ok_and(|it| it.permissions().mode() & 0o200 != 0);
    let is_file =
        |link: &PathBuf| Stat::following(CWD, link).is_ok_and(|it| it.kind == FileType::RegularFile && it.links > 0);
    links().filter(writes).filter(is_file).flat_map(std::fs::read_link).collect()
}
