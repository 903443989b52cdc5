//! Reading git's files, and checking that what an undo puts back points to objects that are still there.
//!
//! `git gc` deletes what nothing points to. A ref, a reflog or an index that comes back afterwards would leave the
//! repository corrupt, and no `--force` can bring its objects back.

mod heads;
mod objects;
mod pointers;

use std::collections::BTreeSet;
use std::path::Path;

use undo_entry::{Kept, When};
use undo_fs::FileType;
use undo_fs::archive::{Hashing, Inspector};

use crate::content::Content;
use crate::draft::{NodeId, if_reachable, path_of};
use crate::ledger::Ledger;
use crate::loaded::Loaded;
use crate::take_back::Workbench;
use crate::{Conflict, Error, Problem, Result};
pub(crate) use heads::{Head, may_have_lost_branch, unborn_heads};
use objects::ObjectStore;
pub(crate) use pointers::{points_to_objects, stage_the_same};

/// A file that points to objects, and that the step of an entry has put back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Restored {
    pub(crate) entry: u64,
    /// The git directory.
    pub(crate) repository: NodeId,
    pub(crate) node: NodeId,
}

/// Whether `entry` has replaced an index with one that stages the same, as `git status` does.
pub(crate) fn has_refreshed_an_index(disk: &Inspector, entry: &Loaded) -> Result<bool> {
    let (mut old, mut new) = (None, None);
    for row in entry.items() {
        let (_, item) = row?;
        match (item.before, item.after, item.kept) {
            (Some(spot), None, Some(Kept::At(path))) if spot.name == b"index" => {
                let path = entry.within(path_of(&path));
                let size = disk.glance(&path, Hashing::Skip)?.filter(|it| it.kind == FileType::File).map(|it| it.size);
                old = size.map(|size| Content { base: Some(path), patches: Vec::new(), size });
            }
            (None, Some(spot), _) if spot.name == b"index" => new = Content::inline(entry, &item.object.after)?,
            _ => {}
        }
    }
    old.zip(new).map_or(Ok(false), |(old, new)| stage_the_same(disk, &old, &new))
}

/// Refuses a draft in which a restored ref, reflog or index points to an object that is gone. `ledger` must have the
/// draft's effects.
pub(crate) fn check(bench: &mut Workbench, ledger: &Ledger) -> Result<()> {
    let (mut restored, mut conflicts) = (std::mem::take(&mut bench.restored_in_git), Vec::new());
    restored.sort_by_key(|it| it.repository);
    for files in restored.chunk_by(|a, b| a.repository == b.repository) {
        let mut store = None;
        for &Restored { entry, repository, node } in files {
            let (draft, disk) = (&mut bench.draft, &mut bench.disk);
            let file = draft.node(node)?;
            if file.kind != FileType::File || !draft.lies_in(node, repository)? {
                continue;
            }
            // The objects that the present file points to need no check: git does not collect them, and the draft
            // removes only newer ones.
            let path = draft.path(node)?;
            let present = if_reachable(disk.glance(&path, Hashing::Skip))?.filter(|it| it.kind == FileType::File);
            let present = present.map(|it| Content { base: Some(path.clone()), patches: Vec::new(), size: it.size });
            let known = present.map_or(Ok(BTreeSet::new()), |present| pointers::ids(disk, &present))?;
            let wanted = pointers::ids(disk, &draft.content(file.object)?)?;
            if wanted.is_subset(&known) {
                continue;
            }
            let store = match &mut store {
                Some(store) => store,
                none => none.insert(ObjectStore::open(draft, disk, repository)?),
            };
            let has_all = wanted
                .difference(&known)
                .try_fold(true, |all, id| Ok::<_, Error>(all && store.has(draft, disk, id)?))?;
            let objects = draft.path(repository)?.join("objects");
            if !has_all || has_lost_ancestors(bench, ledger, entry, &objects)? {
                conflicts.push(Conflict { path, problem: Problem::ObjectsGone, is_mergeable: false });
            }
        }
    }
    conflicts.sort_by(|a, b| a.path.cmp(&b.path));
    conflicts.dedup();
    if conflicts.is_empty() { Ok(()) } else { Err(Error::Conflicts(conflicts)) }
}

/// Whether an undo that is still in effect has removed objects which were there in the time of `entry`.
///
/// git deletes a commit only with all that build on it, so after git it is enough to look for the newest. An undo, by
/// contrast, can remove a commit whose children an entry still holds.
fn has_lost_ancestors(bench: &Workbench, ledger: &Ledger, entry: u64, objects: &Path) -> Result<bool> {
    for (id, row) in ledger.rows().take_while(|&(id, _)| id > entry).filter(|(_, row)| !row.is_undone()) {
        let is_still_undone = |older: u64| older < entry && ledger.row(older).map_or(true, |it| !it.undone.is_empty());
        if !row.tag.effects.iter().any(|effect| effect.is_undone && is_still_undone(effect.entry)) {
            continue;
        }
        let undo = bench.pool.library.entry(id)?;
        for row in undo.find(When::Before, objects)?.into_iter().flat_map(|top| undo.top_down(top, When::Before)) {
            if row.map(|(_, item)| item.after.is_none() && !item.is_dir())? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
