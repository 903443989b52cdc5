//! Which root a command means.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use undo_home::STORE_DIR;
use undo_rpc::Client;

use crate::args::Global;

/// The root that `--root` names, else the nearest directory upward that has a store, else the top of the git work tree,
/// else the current directory.
pub(crate) fn locate(global: &Global) -> Result<PathBuf> {
    locate_or(global, undo_home::work_tree_around)
}

/// `new_root` chooses among the current directory and those above it, if none of them has a store.
fn locate_or(global: &Global, new_root: fn(&Path) -> Option<&Path>) -> Result<PathBuf> {
    let nearest = |here: PathBuf| {
        let existing = undo_home::root_of_store_around(&here).or_else(|| undo_home::find_root(&here));
        existing.unwrap_or_else(|| new_root(&here).unwrap_or(&here).into())
    };
    let root = global.root.clone().map_or_else(|| std::env::current_dir().map(nearest), Ok);
    root.context("cannot find the current directory; if it has been removed, change to another or give --root")
}

/// The root that [`locate`] gives, if this user may reach its store.
pub(crate) fn choose(global: &Global) -> Result<PathBuf> {
    locate(global).and_then(reachable)
}

/// The root that [`choose`] gives, absolute and free of symlinks.
pub(crate) fn real_path(global: &Global) -> Result<PathBuf> {
    choose(global).and_then(real)
}

pub(super) fn real(path: PathBuf) -> Result<PathBuf> {
    path.canonicalize().with_context(|| format!("{path:?}"))
}

/// As [`choose`], for a server. It must not offer its clients a whole work tree that nobody has made a root.
pub(crate) fn choose_to_serve(global: &Global) -> Result<PathBuf> {
    locate_or(global, |_| None).and_then(reachable)
}

fn reachable(root: PathBuf) -> Result<PathBuf> {
    // A root that cannot be examined is reported when it is opened.
    let is_mount = |dir: &Path| undo_mount::is_mounted(dir).unwrap_or(false);
    ensure!(
        !root.canonicalize().is_ok_and(|root| root.ancestors().any(is_mount)),
        "{root:?} is in the read-only mount of a root; work in that root, or name it with --root"
    );
    match Client::socket_of(&root) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(explained(&root, error)),
        _ => Ok(root),
    }
}

/// Explains a failure to reach the store of `root`. If a permission is missing, it names that instead of `error`.
pub(crate) fn explained(root: &Path, error: impl Into<anyhow::Error>) -> anyhow::Error {
    match undo_home::explain_denial(root) {
        Some(cause) => anyhow::Error::new(cause).context(format!("{root:?}")),
        None => error.into().context(format!("{:?}", undo_home::store_dir(root).unwrap_or(root.join(STORE_DIR)))),
    }
}

/// The root, for a command that must not make a store.
pub(crate) fn with_store(global: &Global) -> Result<PathBuf> {
    let root = choose(global)?;
    ensure!(undo_home::has_store(&root).with_context(|| format!("{root:?}"))?, "{root:?} has no store");
    Ok(root)
}
