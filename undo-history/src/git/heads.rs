//! The branches that a repository's work trees are on, as they are in a draft.

use std::path::{Path, PathBuf};

use undo_fs::archive::Inspector;
use undo_fs::{FileType, Timestamp};

use super::pointers::read;
use crate::Result;
use crate::draft::{Draft, NodeId, path_of};

const PACKED: &str = "packed-refs";

/// A HEAD, and the branch that it names.
#[derive(Debug)]
pub(crate) struct Head {
    pub(crate) repository: NodeId,
    /// The directory of the work tree's own files.
    dir: NodeId,
    pub(crate) file: NodeId,
    /// The branch's path in the git directory.
    pub(crate) branch: PathBuf,
}

/// git replaces the file whenever it writes it, so that does not count.
impl PartialEq for Head {
    fn eq(&self, other: &Head) -> bool {
        (self.dir, &self.branch) == (other.dir, &other.branch)
    }
}

/// The HEADs of the repository's work trees that are *unborn*: they name a branch which does not exist.
pub(crate) fn unborn_heads(draft: &mut Draft, disk: &mut Inspector, repository: NodeId) -> Result<Vec<Head>> {
    let mut dirs = vec![repository];
    if let Some(linked) = draft.descend(disk, repository, Path::new("worktrees"))? {
        let mut children = draft.list(disk, linked)?;
        while let Some((_, child)) = draft.next_child(&mut children)? {
            dirs.push(child);
        }
    }
    let mut heads = Vec::new();
    for dir in dirs {
        let Some((head, text)) = file(draft, disk, dir, "HEAD")? else { continue };
        let Some(branch) = text.trim_ascii().strip_prefix(b"ref: ") else { continue };
        // With reftable, HEAD names `refs/heads/.invalid`, which is not plain.
        let is_plain = branch.split(|&byte| byte == b'/').all(|name| name.first().is_some_and(|&first| first != b'.'));
        if !is_plain || branch.contains(&0) || draft.descend(disk, repository, path_of(branch))?.is_some() {
            continue;
        }
        if !packed_branches(draft, disk, repository)?.iter().any(|name| name == branch) {
            heads.push(Head { repository, dir, file: head, branch: path_of(branch).into() });
        }
    }
    Ok(heads)
}

/// Whether the branch of an unborn `head` may have been deleted after `time`. A HEAD with no reflog has never been on a
/// commit, as in a new repository.
pub(crate) fn may_have_lost_branch(
    draft: &mut Draft,
    disk: &mut Inspector,
    head: &Head,
    time: Timestamp,
) -> Result<bool> {
    let mut has_changed = false;
    for path in head.branch.ancestors().take_while(|dir| dir.starts_with("refs/heads")).chain([Path::new(PACKED)]) {
        let facts = draft.descend(disk, head.repository, path)?.map(|node| draft.facts(node)).transpose()?;
        has_changed |= facts.is_some_and(|it| it.mtime > time);
    }
    Ok(has_changed && draft.descend(disk, head.dir, Path::new("logs/HEAD"))?.is_some())
}

fn packed_branches(draft: &mut Draft, disk: &mut Inspector, repository: NodeId) -> Result<Vec<Vec<u8>>> {
    let text = file(draft, disk, repository, PACKED)?.map(|(_, text)| text).unwrap_or_default();
    Ok(text.split(u8::is_ascii_whitespace).filter(|word| word.starts_with(b"refs/heads/")).map(Into::into).collect())
}

fn file(draft: &mut Draft, disk: &mut Inspector, dir: NodeId, name: &str) -> Result<Option<(NodeId, Vec<u8>)>> {
    let Some(id) = draft.descend(disk, dir, Path::new(name))? else { return Ok(None) };
    let node = draft.node(id)?;
    (node.kind == FileType::File).then(|| Ok((id, read(disk, &draft.content(node.object)?)?))).transpose()
}
