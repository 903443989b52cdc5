//! Saying why a store cannot be reached, in place of a bare "Permission denied".

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;

use crate::{Error, LOG, MARKER, STASH, STORE_DIR, store_dir};

/// Why `user` cannot have a store that is `owner`'s, in a directory that is `roots_owner`'s, and the way out.
pub(super) fn belongs_to(owner: u32, roots_owner: u32, user: u32, is_in_tree: bool) -> String {
    if owner == 0 && roots_owner == user && is_in_tree {
        "its store belongs to root, who is using it or has unfinished or held work in it; it becomes yours when root \
         leaves it idle: as root, stop any daemon, run `undo-bin status`, and commit or roll back what it lists"
            .into()
    } else {
        format!(
            "its store belongs to user {owner}, and only that user may open it; work as that user, or have them \
             run `undo-bin detach` once `undo-bin status` says that it is idle"
        )
    }
}

/// For a caller that has been denied access to the store of `root`: the first thing in the way, if any is.
pub fn explain_denial(root: &Path) -> Option<Error> {
    let (root, user) = (std::path::absolute(root).ok()?, rustix::process::geteuid().as_raw());
    let in_tree = root.join(STORE_DIR);
    let home = store_dir(&root).unwrap_or_else(|_| in_tree.clone());
    // A store outside the tree may lie in a directory that only its owner can enter.
    let seen = home.ancestors().take(if home == in_tree { 1 } else { usize::MAX }).find_map(|dir| dir.metadata().ok());
    if let (Some(seen), Ok(root)) = (seen, root.metadata())
        && ![seen.uid(), 0].contains(&user)
    {
        return Some(Error::Denied(belongs_to(seen.uid(), root.uid(), user, home == in_tree)));
    }
    let (search, edit) = (Access::EXEC_OK, Access::READ_OK | Access::WRITE_OK);
    let mut needs: Vec<_> = root.ancestors().map(|dir| (dir.to_owned(), search, "enter")).collect();
    needs.reverse();
    needs.push((root.clone(), Access::READ_OK, "read"));
    if home != in_tree {
        let above: Vec<_> = home.ancestors().skip(1).collect();
        needs.extend(above.into_iter().rev().map(|dir| (dir.to_owned(), search, "enter")));
    } else if !home.exists() {
        needs.extend(root.ancestors().find(|dir| dir.exists()).map(|dir| (dir.into(), edit, "make a store in")));
    }
    needs.extend([home.clone(), home.join(LOG), home.join(STASH)].map(|dir| (dir, edit | search, "use")));
    needs.extend([(home.join(MARKER), Access::READ_OK, "read"), (home.join("daemon"), Access::WRITE_OK, "connect to")]);
    needs.extend(home.join(LOG).read_dir().into_iter().flatten().flatten().map(|file| (file.path(), edit, "use")));
    let is_denied =
        |path: &Path, access| rustix::fs::accessat(CWD, path, access, AtFlags::EACCESS) == Err(Errno::ACCESS);
    let (path, _, verb) = needs.into_iter().find(|(path, access, _)| is_denied(path, *access))?;
    let facts = path.metadata().map_or_else(
        |_| "leads through a directory that is closed to that user".into(),
        |meta| format!("belongs to user {} and has mode {:o}", meta.uid(), meta.mode() & 0o7777),
    );
    Some(Error::Denied(format!("user {user} may not {verb} {path:?}, which {facts}")))
}
