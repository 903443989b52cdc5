//! Deleting what an entry holds.

use rustix::io::Errno;
use undo_disk::Obj;
use undo_tree::error::unless;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::stash::Bin;
use undo_tree::undo::{is_undeletable, max_depth, open_up};

use crate::{Error, RenameFlag, Result, Timestamp};

/// Deletes the entry `name` of the archive, with all that it holds, at any depth and whatever its modes. If a part
/// cannot be deleted, the rest is, before the error is returned.
///
/// `since` is when the entry was kept. An object that is born later in one of its directories is another program's, and
/// is rescued.
pub(super) fn delete_entry(files: &Files, archive: &Obj, name: &[u8], since: Option<Timestamp>) -> Result<()> {
    Deletion { files, since }.delete(archive, name, None, max_depth(files))
}

struct Deletion<'a> {
    files: &'a Files,
    since: Option<Timestamp>,
}

impl Deletion<'_> {
    fn delete(&self, parent: &Obj, name: &[u8], top: Option<&Bin>, levels: usize) -> Result<()> {
        if unless(Errno::ISDIR, unless(Errno::NOENT, parent.node.unlink(name)))?.is_some() {
            return Ok(());
        }
        let Some(dir) = parent.lookup(name)? else { return Ok(()) };
        open_up(&dir)?;
        if let (Some(top), 0) = (top, levels) {
            let hoist = |to: &[u8]| Ok(parent.node.rename(name, &*top.0.node, to, RenameFlag::NoReplace)?);
            return top.add(dir.id(), hoist).map(drop);
        }
        // The stash names what it takes from the tree by identity, so only a directory from the tree has one in its
        // path.
        let was_in_tree = dir.trail.ancestry().any(|step| step.name.starts_with(step.id.to_string().as_bytes()));
        let since = self.since.filter(|&since| was_in_tree && dir.stat.mtime > since);
        let top = top.cloned().unwrap_or_else(|| Bin(dir.clone()));
        while unless(Errno::NOTEMPTY, parent.node.remove_dir(name))?.is_none() {
            let mut refusal = Ok(());
            dir.all_names::<Error>(|name| {
                let late = since.map(|since| dir.lookup(name).map(|it| it.filter(|it| it.stat.born > since)));
                let deleted = late.transpose().map_err(Error::from).and_then(|late| match late.flatten() {
                    Some(late) => Ok(self.files.rescue_from_history(&dir, &late, "another program's file")?),
                    None => self.delete(&dir, name, Some(&top), levels - 1),
                });
                match deleted {
                    Err(error) if is_undeletable(&error) => refusal = Err(error),
                    deleted => deleted?,
                }
                Ok(true)
            })?;
            refusal?;
        }
        Ok(())
    }
}
