//! Having builds notice an undo.
//!
//! make, ninja and cargo take an output for up to date if its sources are older. A source that went back to its old
//! bytes and its old mtime would leave the broken output standing. So a path whose bytes change gets the present time.
//!
//! The output of a build keeps its mtime instead, which says what sources it has seen. An undo marks the outputs that
//! it changes in its own entry, so that a redo knows them too.

use std::sync::Arc;

use undo_entry::{Facts, When};
use undo_fs::archive::{Hashing, Inspector};
use undo_fs::external::Identity;
use undo_fs::{FileType, Timestamp, Transaction};
use undo_table::Table;

use crate::content::have_same_content;
use crate::draft::{Draft, NodeId, Object, ObjectId, ROOT, if_reachable, path_of};
use crate::flags::Flags;
use crate::ledger::Ledger;
use crate::loaded::{Library, Loaded};
use crate::{Error, Kind, Result};

/// A larger file keeps its mtime: it is no source file, and history recognises it by that mtime.
const MAX_SIZE: u64 = 4 << 20;

/// The outputs of builds among the files that an undo changes.
pub(crate) struct Outputs {
    /// The entries to take back that have any outputs.
    entries: Vec<Arc<Loaded>>,
    /// The outputs that have been met, by their identities on the disk.
    met: Table<Identity, ()>,
}

impl Outputs {
    pub(crate) fn of(library: &Library, ledger: &Ledger, taken_back: &[u64]) -> Result<Outputs> {
        let mut entries = Vec::new();
        for &id in taken_back {
            if ledger.row(id)?.summary.has_built {
                entries.push(library.entry(id)?);
            }
        }
        Ok(Outputs { entries, met: Table::new(&library.scratch) })
    }

    /// Whether an entry has an output at the path of `node`, or as one of `files`. Neither test is enough alone: a file
    /// with the same bytes may have replaced the output, and its directory may have moved.
    fn include(&self, draft: &Draft, node: NodeId, files: [Identity; 2]) -> Result<bool> {
        for entry in &self.entries {
            for file in files {
                if entry.link(file)?.is_some_and(|(_, item)| item.object.is_built) {
                    return Ok(true);
                }
            }
            let path = draft.disk_path(node)?;
            for when in [When::Before, When::After] {
                if let Some(number) = entry.find(when, path.strip_prefix(".").unwrap_or(&path))?
                    && entry.item(number)?.object.is_built
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Marks the outputs that [`refresh`] has met as built, in the undo's own transaction.
    pub(crate) fn mark(&self, txn: &mut Transaction) -> Result<()> {
        Ok(self.met.scan(&()).try_for_each(|row| txn.mark_built(row?.0))?)
    }
}

/// Gives `now`, if any, to each file that the draft rewrites, or puts at a path where the disk has other bytes, unless
/// it is one of the `outputs`.
pub(crate) fn refresh(
    draft: &mut Draft,
    disk: &mut Inspector,
    outputs: &mut Outputs,
    now: Option<Timestamp>,
) -> Result<()> {
    if now.is_none() && outputs.entries.is_empty() {
        return Ok(());
    }
    // The last directory on the disk, and what the draft has at its path.
    let mut last: Option<(NodeId, Option<NodeId>)> = None;
    for id in 0..draft.node_count {
        let node = draft.node(id)?;
        let Some((dir, name)) = node.disk_place().filter(|_| node.is_live && node.kind == FileType::File) else {
            continue;
        };
        let Some((_, found)) = draft.object(node.object)?.on_disk else { continue };
        if node.place.is_some() {
            refresh_if_other(draft, disk, outputs, node.object, (id, &found), now)?;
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
            refresh_if_other(draft, disk, outputs, draft.node(successor)?.object, (id, &found), now)?;
        }
    }
    Ok(())
}

/// Gives object `id` the mtime `now` if its bytes differ from the file that it replaces, which is `found` on the disk
/// under `node`. The output of a build is noted instead, and keeps its mtime.
fn refresh_if_other(
    draft: &mut Draft,
    disk: &Inspector,
    outputs: &mut Outputs,
    id: ObjectId,
    (node, found): (NodeId, &Facts),
    now: Option<Timestamp>,
) -> Result<()> {
    let object = draft.object(id)?;
    let is_unwritten = !object.is_patched && object.facts.identity == found.identity;
    if object.facts.kind != FileType::File || is_unwritten || has_content(draft, disk, id, found)? {
        return Ok(());
    }
    if outputs.include(draft, node, [found.identity, object.facts.identity])? {
        outputs.met.insert(&found.identity, &())?;
    } else if let Some(now) = now.filter(|_| object.facts.size <= MAX_SIZE) {
        draft.change_facts(id, |facts| facts.mtime = now)?;
    }
    Ok(())
}

/// Gives `now` to each file that comes to a path where an entry after `oldest` has had other bytes, unless it is an output.
/// A build may have seen those bytes, though the path is free by now.
pub(crate) fn refresh_returning(
    draft: &mut Draft,
    disk: &mut Inspector,
    outputs: &Outputs,
    (library, ledger, oldest): (&Library, &Ledger, u64),
    now: Timestamp,
) -> Result<()> {
    let mut verdicts = Verdicts::default();
    if has_moved_any(draft)? {
        for (id, row) in ledger.rows().take_while(|&(id, _)| id > oldest) {
            let judged = library.entry(id).and_then(|entry| {
                let is_work = matches!(row.kind(), Kind::Committed | Kind::RolledBack);
                verdicts.add(draft, disk, &entry, When::Before, false)?;
                verdicts.add(draft, disk, &entry, When::After, is_work)
            });
            // A damaged entry does not stop the undo of another.
            judged.or_else(|error| if matches!(error, Error::Damaged { .. }) { Ok(()) } else { Err(error) })?;
        }
    }
    let Verdicts { superseded, built } = verdicts;
    for file in superseded.iter().filter(|&file| !built.has(file)) {
        let facts = draft.facts(file)?;
        if facts.kind == FileType::File
            && facts.size <= MAX_SIZE
            && !outputs.include(draft, file, [facts.identity; 2])?
        {
            draft.change_facts(draft.node(file)?.object, |facts| facts.mtime = now)?;
        }
    }
    Ok(())
}

fn has_moved_any(draft: &Draft) -> Result<bool> {
    for row in draft.nodes() {
        let (_, node) = row?;
        if node.place.is_some() && !node.is_in_place() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What later entries show of the nodes that come to a path.
#[derive(Default)]
struct Verdicts {
    /// The path may have had other bytes.
    superseded: Flags,
    /// It has had the output of a build.
    built: Flags,
}

impl Verdicts {
    /// Walks one state of `entry` and the draft side by side. If it `has_moves`, a directory that the entry has moved to a
    /// path counts as other bytes for all beneath, since the entry does not list what was in it.
    fn add(
        &mut self,
        draft: &mut Draft,
        disk: &mut Inspector,
        entry: &Loaded,
        when: When,
        has_moves: bool,
    ) -> Result<()> {
        let mut dirs = vec![(0, ROOT, false)];
        while let Some((listed, dir, dir_returns)) = dirs.pop() {
            for child in entry.manifest.children(listed, when) {
                let (name, number) = entry.blame(child)?;
                let found = match dir_returns {
                    true => draft.child(disk, dir, &name, Hashing::Skip)?,
                    false => draft.known_child(&(dir, name))?.flatten(),
                };
                let Some(id) = found else { continue };
                let (node, item) = (draft.node(id)?, entry.item(number)?);
                let had = if when == When::Before { item.object.before() } else { &item.object.after };
                let returns = dir_returns || !node.is_in_place();
                if node.is_dir() && item.is_dir() {
                    let has_come = item.before != item.after && (item.before.is_some() || item.object.is_unlisted);
                    if returns && has_moves && has_come && had.identity != draft.facts(id)?.identity {
                        self.supersede_all(draft, disk, id)?;
                    }
                    dirs.push((number, id, returns));
                } else if returns && node.kind == FileType::File && had.kind == FileType::File {
                    if item.object.is_built {
                        self.built.insert(id);
                    } else if !has_content(draft, disk, node.object, had)? {
                        self.superseded.insert(id);
                    }
                }
            }
        }
        Ok(())
    }

    fn supersede_all(&mut self, draft: &mut Draft, disk: &mut Inspector, top: NodeId) -> Result<()> {
        let mut pending = vec![top];
        while let Some(id) = pending.pop() {
            if self.superseded.insert(id) && draft.node(id)?.is_dir() {
                let mut children = draft.list(disk, id)?;
                while let Some((_, child)) = draft.next_child(&mut children)? {
                    pending.push(child);
                }
            }
        }
        Ok(())
    }
}

/// Whether object `id` has the bytes of `other`. It may have been loaded without being read.
fn has_content(draft: &mut Draft, disk: &Inspector, id: ObjectId, other: &Facts) -> Result<bool> {
    let Object { on_disk, mut facts, is_patched } = draft.object(id)?;
    let may_be_copy = !have_same_content(&facts, other) && facts.size == other.size && other.digest.is_some();
    if let Some((node, _)) = on_disk.filter(|_| may_be_copy && facts.digest.is_none() && !is_patched) {
        facts.digest = if_reachable(disk.glance(&draft.disk_path(node)?, Hashing::Read))?.and_then(|it| it.digest);
        draft.change_facts(id, |kept| kept.digest = facts.digest)?;
    }
    Ok(have_same_content(&facts, other))
}
