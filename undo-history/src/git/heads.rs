//! The branches that a repository's work trees are on, as they are in a draft.

use std::path::{Path, PathBuf};

use undo_fs::FileType;
use undo_fs::archive::Inspector;

use super::pointers::read;
use crate::Result;
use crate::draft::{Draft, NodeId, path_of};

/// Each HEAD that names a branch which does not exist, with that branch's path in the git directory. It finds none in a
/// repository that has no branch at all, since a new one is like that.
pub(crate) fn heads_without_branch(
    draft: &mut Draft,
    disk: &mut Inspector,
    repository: NodeId,
) -> Result<Vec<(NodeId, PathBuf)>> {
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
        let is_plain = branch.split(|&byte| byte == b'/').all(|name| name.first().is_some_and(|&first| first != b'.'));
        if !is_plain || branch.contains(&0) || draft.descend(disk, repository, path_of(branch))?.is_some() {
            continue;
        }
        let packed = file(draft, disk, repository, "packed-refs")?.map(|(_, text)| text).unwrap_or_default();
        let mut packed = packed.split(u8::is_ascii_whitespace).filter(|word| word.starts_with(b"refs/heads/"));
        let has_any = packed.clone().next().is_some() || has_loose_branch(draft, disk, repository)?;
        if has_any && !packed.any(|name| name == branch) {
            heads.push((head, path_of(branch).into()));
        }
    }
    Ok(heads)
}

fn file(draft: &mut Draft, disk: &mut Inspector, dir: NodeId, name: &str) -> Result<Option<(NodeId, Vec<u8>)>> {
    let Some(id) = draft.descend(disk, dir, Path::new(name))? else { return Ok(None) };
    let node = draft.node(id)?;
    (node.kind == FileType::File).then(|| Ok((id, read(disk, &draft.content(node.object)?)?))).transpose()
}

fn has_loose_branch(draft: &mut Draft, disk: &mut Inspector, repository: NodeId) -> Result<bool> {
    // With reftable, `refs/heads` is a file. But HEAD then names `.invalid`, which is not plain.
    let mut dirs = Vec::from_iter(draft.descend(disk, repository, Path::new("refs/heads"))?);
    while let Some(dir) = dirs.pop() {
        if !draft.node(dir)?.is_dir() {
            return Ok(true);
        }
        let mut children = draft.list(disk, dir)?;
        while let Some((_, child)) = draft.next_child(&mut children)? {
            dirs.push(child);
        }
    }
    Ok(false)
}
