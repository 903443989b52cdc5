//! Having builds notice an undo.
//!
//! make, ninja and cargo take an output for up to date if its sources are older. A source that went back to its old
//! bytes and its old mtime would leave the broken output standing. So a path whose bytes change gets the present time.
//!
//! The output of a build keeps its mtime instead, which says what sources it has seen. An undo marks the outputs that
//! it changes in its own entry, so that a redo knows them too.

use std::path::Path;
use std::sync::Arc;

use undo_entry::{Facts, When};
use undo_fs::archive::Inspector;
use undo_fs::external::Identity;
use undo_fs::{FileType, Timestamp, Transaction};
use undo_table::Table;

use crate::content::have_same_content;
use crate::draft::{Draft, NodeId, ObjectId, ROOT, path_of};
use crate::flags::Flags;
use crate::ledger::Ledger;
use crate::loaded::{Library, Loaded};
use crate::{Error, Result};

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
            refresh_if_other(draft, outputs, node.object, (id, &found), now)?;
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
            refresh_if_other(draft, outputs, draft.node(successor)?.object, (id, &found), now)?;
        }
    }
    Ok(())
}

/// Gives object `id` the mtime `now` if its bytes differ from the file that it replaces, which is `found` on the disk
/// under `node`. The output of a build is noted instead, and keeps its mtime.
fn refresh_if_other(
    draft: &mut Draft,
    outputs: &mut Outputs,
    id: ObjectId,
    (node, found): (NodeId, &Facts),
    now: Option<Timestamp>,
) -> Result<()> {
    let object = draft.object(id)?;
    let is_unwritten = !object.is_patched && object.facts.identity == found.identity;
    if object.facts.kind != FileType::File || is_unwritten || have_same_content(&object.facts, found) {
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
    // The last directory, and its item in each state of a later entry that has it.
    let mut last: Option<(NodeId, Vec<Listed>)> = None;
    let (mut superseded, mut built) = (Flags::default(), Flags::default());
    for id in 0..draft.node_count {
        let node = draft.node(id)?;
        let Some((dir, name)) = node.place.as_ref().filter(|_| !node.is_in_place()) else { continue };
        // What is in a directory that comes back is found from that one.
        if !draft.node(*dir)?.is_in_place() {
            continue;
        } else if last.as_ref().is_none_or(|(known, _)| known != dir) {
            let path = draft.path(*dir)?;
            last = Some((*dir, listings(library, ledger, oldest, path.strip_prefix(".").unwrap_or(&path))?));
        }
        for (entry, when, dir) in last.iter().flat_map(|(_, listings)| listings) {
            let mut compare = || {
                for row in entry.child(*dir, *when, name)?.into_iter().flat_map(|top| entry.top_down(top, *when)) {
                    let (number, item) = row?;
                    let had = if *when == When::Before { item.object.before() } else { &item.object.after };
                    let path = (had.kind == FileType::File).then(|| entry.path(number, *when)).transpose()?.flatten();
                    let Some(file) = path.map_or(Ok(None), |path| draft.descend(disk, ROOT, &path))? else { continue };
                    if item.object.is_built {
                        built.insert(file);
                    } else if !have_same_content(&draft.facts(file)?, had) {
                        superseded.insert(file);
                    }
                }
                Ok(())
            };
            unless_damaged(compare())?;
        }
    }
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

/// A directory's item in one state of an entry.
type Listed = (Arc<Loaded>, When, u32);

fn listings(library: &Library, ledger: &Ledger, oldest: u64, dir: &Path) -> Result<Vec<Listed>> {
    let mut listings = Vec::new();
    for (id, _) in ledger.rows().take_while(|&(id, _)| id > oldest) {
        unless_damaged(library.entry(id).and_then(|entry| {
            [When::Before, When::After].into_iter().try_for_each(|when| {
                entry.find(when, dir).map(|item| listings.extend(item.map(|item| (entry.clone(), when, item))))
            })
        }))?;
    }
    Ok(listings)
}

/// A damaged entry does not stop the undo of another.
fn unless_damaged(read: Result<()>) -> Result<()> {
    read.or_else(|error| if matches!(error, Error::Damaged { .. }) { Ok(()) } else { Err(error) })
}
