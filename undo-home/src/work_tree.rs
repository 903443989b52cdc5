//! Finding the git work tree that a new root should cover.

use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};

/// The top of the work tree around `here`, which is absolute and free of symlinks, if that is fit to be a root.
///
/// Like git, the search stays on one mount and below `GIT_CEILING_DIRECTORIES`, and distrusts a stranger's repository.
/// A home directory that is a work tree holds far more than a project, so it does not count.
pub fn work_tree_around(here: &Path) -> Option<&Path> {
    let real = |path: PathBuf| path.is_absolute().then(|| path.canonicalize().ok()).flatten();
    let ceilings = std::env::var_os("GIT_CEILING_DIRECTORIES").unwrap_or_default();
    let ceilings: Vec<PathBuf> = std::env::split_paths(&ceilings).filter_map(real).collect();
    let (mount, owner) = mount_and_owner(here)?;
    let is_searched = |dir: &&Path| *dir == here || !ceilings.iter().any(|ceiling| ceiling == dir);
    let top = here.ancestors().take_while(is_searched).find(|dir| is_top(dir))?;
    let is_trusted = |path: &Path| {
        mount_and_owner(path).is_some_and(|(_, it)| it == owner || it == rustix::process::geteuid().as_raw())
    };
    let is_fit = mount_and_owner(top)?.0 == mount
        && is_trusted(top)
        && is_trusted(&top.join(".git"))
        && std::env::home_dir().and_then(real).is_none_or(|home| home != top);
    is_fit.then_some(top)
}

/// The mount and the owner of `path`. The device is part of the mount, since a btrfs subvolume has its own, and no
/// rename leaves one.
fn mount_and_owner(path: &Path) -> Option<((u64, u32, u32), u32)> {
    let stat = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::UID | StatxFlags::MNT_ID).ok()?;
    Some(((stat.stx_mnt_id, stat.stx_dev_major, stat.stx_dev_minor), stat.stx_uid))
}

/// Whether `dir` is the top of a work tree. In a submodule or a linked work tree, `.git` is a file that names the
/// repository: see gitrepository-layout(5).
fn is_top(dir: &Path) -> bool {
    const LINK: [u8; 8] = *b"gitdir: ";
    let (entry, mut start) = (dir.join(".git"), [0; LINK.len()]);
    if entry.is_file() {
        std::fs::File::open(entry).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == LINK
    } else {
        entry.join("HEAD").symlink_metadata().is_ok()
    }
}
