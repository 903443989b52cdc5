//! Following a path through the symlinks of one state.

use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;
use undo_state::State;

use crate::{Result, Version};

/// The most symlinks that one path may lead through, as in the kernel.
const MAX_SYMLINKS: usize = 40;

/// What opening `path` would find in `state`. It follows symlinks as long as they stay beneath `root`, which is the
/// tree's absolute path.
pub fn follow<'a>(state: &'a impl State, root: &Path, path: &Path) -> Result<Version<'a>> {
    let find = |path| -> Result<_> { Ok(Version::at(state, path)?.ok_or(io::Error::from(Errno::NOENT))?) };
    let outside = || io::Error::new(io::ErrorKind::InvalidInput, "a symlink leads out of the root");
    let (mut here, mut rest, mut symlinks) = (find(PathBuf::new())?, path.to_path_buf(), 0);
    while let Some(step) = rest.components().next() {
        let after_step = rest.components().skip(1).collect::<PathBuf>();
        let next = match step {
            _ if !here.is_dir() => return Err(io::Error::from(Errno::NOTDIR).into()),
            Component::Normal(name) => find(here.path.join(name))?,
            Component::ParentDir => find(here.path.parent().ok_or_else(outside)?.into())?,
            _ => here.clone(),
        };
        let Some(target) = next.stat.target.clone() else {
            (here, rest) = (next, after_step);
            continue;
        };
        symlinks += 1;
        if symlinks > MAX_SYMLINKS {
            return Err(io::Error::from(Errno::LOOP).into());
        } else if target.is_absolute() {
            rest = beneath(root, &target).ok_or_else(outside)?.join(after_step);
            here = find(PathBuf::new())?;
        } else {
            rest = target.join(after_step);
        }
    }
    Ok(here)
}

/// What follows `root` in the path `absolute`, which may reach the root through symlinks.
pub fn beneath<'a>(root: &Path, absolute: &'a Path) -> Option<&'a Path> {
    absolute.strip_prefix(root).ok().or_else(|| {
        let aliases = absolute.ancestors().filter(|dir| dir.canonicalize().is_ok_and(|real| real == root));
        absolute.strip_prefix(aliases.last()?).ok()
    })
}
