//! What applying a draft would do, and what stands in its way.

use std::path::PathBuf;

use undo_entry::Counts;
use undo_fs::archive::Inspector;
use undo_fs::{Change, ChangeKind, FileType};
use undo_table::Table;

use super::Attached;
use crate::Result;
use crate::draft::{Draft, NodeId, path_of};

/// Shows `visit` each file that the draft rewrites or takes from its name, and that another program has open for writing.
pub(crate) fn files_in_use(draft: &Draft, disk: &Inspector, mut visit: impl FnMut(PathBuf)) -> Result<()> {
    for row in draft.nodes() {
        let (id, node) = row?;
        if node.is_live
            && node.kind == FileType::File
            && (node.place.is_none() || draft.object(node.object)?.is_patched)
        {
            let path = draft.disk_path(id)?;
            if disk.is_in_use(&path)? {
                visit(path);
            }
        }
    }
    Ok(())
}

/// Refuses a draft that has old bytes which are not as they were kept.
pub(crate) fn verify(draft: &Draft, disk: &Inspector) -> Result<()> {
    let mut verified = crate::flags::Flags::default();
    for row in draft.nodes() {
        let (id, node) = row?;
        if node.kind == FileType::File && draft.object(node.object)?.is_patched && verified.insert(node.object) {
            draft.content(node.object)?.verify(disk, || draft.path(id))?;
        }
    }
    Ok(())
}

/// What becomes of a path.
#[derive(serde::Serialize, serde::Deserialize)]
enum Fate {
    Added,
    Modified,
    /// Renamed from this node's path on the disk.
    Renamed(NodeId),
    Removed,
}

/// How the draft differs from the disk, as `diff` would say it: the counts, and the first `limit` changes.
pub(crate) fn changes(draft: &Draft, attached: &Attached, limit: usize) -> Result<(Counts, Vec<Change>)> {
    let (mut by_path, key) = (Table::new(&draft.scratch), |path: PathBuf| path.into_os_string().into_encoded_bytes());
    for row in draft.nodes() {
        let (id, node) = row?;
        if node.is_live && !attached.all.has(id) {
            by_path.insert(&key(draft.disk_path(id)?), &Fate::Removed)?;
        }
    }
    for &id in &attached.order {
        let node = draft.node(id)?;
        if node.is_live && node.is_in_place() && !draft.object(node.object)?.is_altered() {
            continue;
        }
        let path = key(draft.path(id)?);
        let fate = match node.is_live {
            true if !node.is_in_place() => Fate::Renamed(id),
            false if by_path.get(&path)?.is_none() => Fate::Added,
            _ => Fate::Modified,
        };
        by_path.insert(&path, &fate)?;
    }
    let (mut counts, mut changes) = (Counts::default(), Vec::new());
    for row in by_path.scan(&()) {
        let (path, fate) = row?;
        let (count, kind) = match fate {
            Fate::Added => (&mut counts.added, ChangeKind::Added),
            Fate::Modified => (&mut counts.modified, ChangeKind::Modified),
            Fate::Renamed(node) => (&mut counts.renamed, ChangeKind::Renamed(draft.disk_path(node)?)),
            Fate::Removed => (&mut counts.removed, ChangeKind::Removed),
        };
        *count += 1;
        changes.extend((changes.len() < limit).then(|| Change::new(path_of(&path).into(), kind)));
    }
    Ok((counts, changes))
}
