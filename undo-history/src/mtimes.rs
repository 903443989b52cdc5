//! Having builds notice an undo.
//!
//! make, ninja and cargo take an output for up to date if its sources are older. A source that went back to its old
//! bytes and its old mtime would leave the broken output standing. So a path whose bytes change gets the present time.

use undo_fs::archive::{Facts, Inspector};
use undo_fs::{FileType, Timestamp};

use crate::Result;
use crate::content::have_same_content;
use crate::draft::{Draft, NodeId, ObjectId, ROOT, path_of};

/// A larger file is no source, and history knows it by its mtime.
const MAX_SIZE: u64 = 4 << 20;

/// Gives `now` to each file that the draft rewrites, or puts at a path where the disk has other bytes.
pub(crate) fn refresh(draft: &mut Draft, disk: &mut Inspector, now: Timestamp) -> Result<()> {
    // The last directory on the disk, and what the draft has at its path.
    let mut last: Option<(NodeId, Option<NodeId>)> = None;
    for id in 0..draft.node_count {
        let node = draft.node(id)?;
        let Some((dir, name)) = node.disk_place().filter(|_| node.is_live && node.kind == FileType::File) else {
            continue;
        };
        let Some((_, found)) = draft.object(node.object)?.on_disk else { continue };
        if node.place.is_some() {
            refresh_if_other(draft, node.object, &found, now)?;
        }
        if node.is_in_place() {
            continue;
        }
        if last.is_none_or(|(known, _)| known != *dir) {
            let path = draft.disk_path(*dir)?;
            last = Some((*dir, draft.descend(disk, ROOT, path.strip_prefix(".").unwrap_or(&path))?));
        }
        let name = path_of(name);
        if let Some(successor) = last.and_then(|(_, dir)| dir).map_or(Ok(None), |dir| draft.descend(disk, dir, name))? {
            refresh_if_other(draft, draft.node(successor)?.object, &found, now)?;
        }
    }
    Ok(())
}

fn refresh_if_other(draft: &mut Draft, id: ObjectId, found: &Facts, now: Timestamp) -> Result<()> {
    let object = draft.object(id)?;
    let is_unwritten = !object.is_patched && object.facts.identity == found.identity;
    let is_source = object.facts.kind == FileType::File && object.facts.size <= MAX_SIZE;
    if is_source && !is_unwritten && !have_same_content(&object.facts, found) {
        draft.change_facts(id, |facts| facts.mtime = now)?;
    }
    Ok(())
}
