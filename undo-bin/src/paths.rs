//! Turning a path on the command line into a path from the root.
//!
//! A relative path starts at the current directory if that is beneath the root, and otherwise at the root. It may name
//! something that is no longer on disk, so `..` is worked out from the text alone.

use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use undo_home::STORE_DIR;
use undo_rpc::Bytes;

use crate::output::Usage;

/// A directory that an entry began in, unless it is the current one, `here`: from there if it lies beneath, and else whole.
pub(crate) fn elsewhere(dir: Option<&Bytes>, here: Option<&Path>) -> Option<String> {
    let dir = Some(PathBuf::from(dir?.clone())).filter(|dir| Some(&**dir) != here)?;
    Some(undo_screen::shown_path(here.and_then(|here| dir.strip_prefix(here).ok()).unwrap_or(&dir)))
}

/// The current directory, for history. There is none if it has been removed.
pub(crate) fn cwd() -> Option<PathBuf> {
    std::env::current_dir().ok()
}

/// The path of `given` from `root`, which is absolute and free of symlinks. The root itself is the empty path.
pub(crate) fn from_root(root: &Path, given: &Path) -> Result<PathBuf> {
    let start = match std::env::current_dir() {
        Ok(here) if here.starts_with(root) => here,
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(error).context("cannot find the current directory");
        }
        _ => root.into(),
    };
    Ok(resolve(root, &start, given)?)
}

/// [`from_root`] of each path, as the protocol takes them.
pub(crate) fn on_the_wire(root: &Path, given: &[PathBuf]) -> Result<Vec<Bytes>> {
    given.iter().map(|path| Ok(Path::new(".").join(from_root(root, path)?).as_path().into())).collect()
}

fn resolve(root: &Path, start: &Path, given: &Path) -> Result<PathBuf, Usage> {
    let mut absolute = PathBuf::new();
    for component in start.join(given).components() {
        match component {
            Component::ParentDir => _ = absolute.pop(),
            other => absolute.push(other),
        }
    }
    match undo_diff::beneath(root, &absolute) {
        None => Err(Usage(format!("{given:?} is outside the root {root:?}"))),
        // A shell's working directory is in the store too, once a held transaction has removed that directory.
        Some(path) if path.starts_with(STORE_DIR) => Err(Usage(format!("{absolute:?} is in the store, not the tree"))),
        Some(path) => Ok(path.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_resolved_by_its_text_and_stays_in_the_tree() -> io::Result<()> {
        let top = tempfile::tempdir()?;
        let (root, alias) = (top.path().canonicalize()?.join("root"), top.path().join("alias"));
        std::fs::create_dir(&root).and_then(|()| std::os::unix::fs::symlink("root", &alias))?;
        let from_sub = |given: &Path| resolve(&root, &root.join("sub"), given).ok();
        for (given, expected) in [("f", "sub/f"), ("./a//b/", "sub/a/b"), ("gone/../../f", "f"), ("..", "")] {
            assert_eq!(from_sub(given.as_ref()), Some(expected.into()));
        }
        for absolute in [root.join("a/b"), alias.join("a/b")] {
            assert_eq!(from_sub(&absolute), Some("a/b".into()));
        }
        for given in ["../..", "../../root2", "/", "../.undo/log"] {
            assert_eq!(from_sub(given.as_ref()), None, "{given}");
        }
        Ok(())
    }
}
