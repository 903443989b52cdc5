//! Finding and deleting the files that undo has set aside, without opening the store.
//!
//! A rescued file has a name of the form `XID/NAME`. What comes out of history has `history` in place of the XID. What
//! a rollback has discarded is called `discarded/XID/NAME`.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

/// The directory of the store that holds the rescued files.
pub const DIR: &str = "rescued";
/// What the name of a discarded file starts with.
pub const DISCARDED: &str = "discarded";
/// What the name of a file starts with if an undo or a redo has rescued it from history.
pub const HISTORY: &str = "history";

/// The path of the rescued or discarded file `name`, in the store of `root`.
pub fn path_of(root: &Path, name: &Path) -> io::Result<PathBuf> {
    match name.strip_prefix(DISCARDED) {
        Ok(rest) => Ok(undo_home::discarded_dir(root)?.join(rest)),
        Err(_) => Ok(undo_home::store_dir(root)?.join(DIR).join(name)),
    }
}

/// The path in the tree that the file of this `name` came from, if the name tells.
pub fn origin(name: &Path) -> Option<PathBuf> {
    undo_tree::rescued_from(name.file_name().filter(|_| !name.starts_with(HISTORY))?)
}

/// The names of the rescued files, newest transaction first.
pub fn rescued(root: &Path) -> io::Result<Vec<PathBuf>> {
    names_in(&path_of(root, Path::new(""))?)
}

/// The names of the discarded files, newest transaction first.
pub fn discarded(root: &Path) -> io::Result<Vec<PathBuf>> {
    let prefix = Path::new(DISCARDED);
    Ok(names_in(&path_of(root, prefix)?)?.into_iter().map(|name| prefix.join(name)).collect())
}

fn names_in(top: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    if top.try_exists()? {
        let newest_first = |entry: &walkdir::DirEntry| {
            let xid = Path::new(entry.file_name()).file_stem().and_then(|stem| stem.to_str()?.parse::<u64>().ok());
            let xid = xid.filter(|_| entry.depth() == 1);
            (std::cmp::Reverse(xid), entry.file_name().to_owned())
        };
        for entry in walkdir::WalkDir::new(top).min_depth(2).max_depth(2).sort_by_key(newest_first) {
            // The walk opens each directory that it lists, and a rescued one may be unreadable.
            match entry {
                Err(error) if error.depth() == 2 => {}
                // Discarded files can expire at any time.
                Err(error) if error.io_error().is_some_and(|it| it.kind() == io::ErrorKind::NotFound) => {}
                entry => names.push(entry?.path().strip_prefix(top).map_err(io::Error::other)?.into()),
            }
        }
    }
    Ok(names)
}

/// Deletes the file or the directory that has this `name`, whatever its permissions. It refuses one that holds a mount.
pub fn delete(root: &Path, name: &Path) -> io::Result<()> {
    let is_plain = name.components().all(|part| matches!(part, std::path::Component::Normal(_)));
    if !is_plain || name == "" {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{name:?} is not the name of a rescued file")));
    }
    let path = path_of(root, name)?;
    if !path.symlink_metadata()?.is_dir() {
        return std::fs::remove_file(path);
    }
    // Undo rescues what it cannot delete, which includes a directory with a mount in it. So the whole tree is checked
    // for mounts before anything is deleted.
    let mut dirs = vec![path.clone()];
    while let Some(dir) = dirs.pop() {
        let stat = statx(CWD, &dir, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MODE)?;
        if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, format!("{dir:?} is a mount point")));
        }
        if stat.stx_mode & 0o700 != 0o700 {
            std::fs::set_permissions(&dir, std::fs::Permissions::from_mode(u32::from(stat.stx_mode) | 0o700))?;
        }
        for entry in dir.read_dir()? {
            let entry = entry?;
            dirs.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    std::fs::remove_dir_all(path)
}
