//! The symlinks beneath the root that lead out of it.
//!
//! Resolving a path shows the symlinks that it follows. But a process that has changed into such a link, or has opened
//! it as a directory, starts its later paths outside the root, and the filter saw neither call. To tell that a change
//! was made through the link, the root has to be searched for it.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

/// The most entries that the search looks at, nearest to the root first. It takes some milliseconds, once in a run.
const MAX_SEARCHED: usize = 20_000;

#[derive(Default)]
pub(super) struct Exits {
    has_searched: bool,
    /// Symlinks, from the root, that have yet to be followed.
    unfollowed: Vec<PathBuf>,
    /// The directories that they lead to, each with one such link.
    by_target: BTreeMap<PathBuf, PathBuf>,
}

impl Exits {
    /// The command has made a symlink at `path`, from the root.
    pub(super) fn add(&mut self, path: &Path) {
        self.unfollowed.extend(self.has_searched.then(|| path.into()));
    }

    /// A symlink, from `root`, that leads to a directory above `path`.
    pub(super) fn leading_to(&mut self, root: &Path, path: &Path) -> Option<PathBuf> {
        if !std::mem::replace(&mut self.has_searched, true) {
            self.unfollowed = search(root);
        }
        for link in self.unfollowed.drain(..) {
            // A link to a directory above the root is left out, since every path around the root would be blamed on it.
            let is_exit = |target: &PathBuf| !target.starts_with(root) && !root.starts_with(target);
            if let Some(target) = root.join(&link).canonicalize().ok().filter(is_exit) {
                self.by_target.entry(target).or_insert(link);
            }
        }
        path.ancestors().skip(1).find_map(|dir| self.by_target.get(dir).cloned())
    }
}

/// Finds the symlinks beneath `root`. They only serve a report, so a directory that cannot be listed is skipped.
fn search(root: &Path) -> Vec<PathBuf> {
    let (mut links, mut dirs, mut left) = (Vec::new(), VecDeque::from([PathBuf::new()]), MAX_SEARCHED);
    while let Some(dir) = dirs.pop_front().filter(|_| left > 0) {
        for entry in root.join(&dir).read_dir().into_iter().flatten().flatten().take(left) {
            left -= 1;
            match (entry.file_type(), entry.file_name()) {
                (_, name) if name == ".git" || name == undo_home::STORE_DIR => {}
                (Ok(kind), name) if kind.is_dir() => dirs.push_back(dir.join(name)),
                (Ok(kind), name) if kind.is_symlink() => links.push(dir.join(name)),
                _ => {}
            }
        }
    }
    links
}
