//! Finding a name for a file that the draft changes, and knows only by links that stay in the archive.
//!
//! Say one entry links a file, and the next writes through that link and removes it. An undo of both must restore the
//! file's bytes, though neither entry names its first link. Only then is the tree searched.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use undo_fs::FileType;
use undo_fs::archive::{Hashing, Inspector};
use undo_fs::external::Identity;
use undo_table::{Scratch, Table};

use crate::Result;
use crate::draft::{Draft, NodeId, ObjectId, Place, ROOT, if_reachable, path_of};

/// Loads a link in the tree for each changed file that the draft knows only by links in the archive. The search goes
/// through `reader`, which locks nothing.
pub(crate) fn load_other_links(draft: &mut Draft, disk: &mut Inspector, reader: Inspector) -> Result<()> {
    let paths = search(&reader, &draft.scratch, out_of_reach(draft)?)?;
    if paths.is_empty() {
        return Ok(());
    }
    // The draft may have moved a directory on the way, so a node that is loaded goes by its place on the disk.
    let mut loaded: Table<Place, NodeId> = Table::new(&draft.scratch);
    for row in draft.nodes() {
        let (id, node) = row?;
        node.disk_place().map_or(Ok(()), |place| loaded.insert(place, &id))?;
    }
    for path in paths {
        let mut node = Some(ROOT);
        for name in path.iter().map(OsStrExt::as_bytes) {
            let Some(dir) = node else { break };
            node = match loaded.get(&(dir, name.into()))? {
                Some(child) => Some(child),
                None => draft.child(disk, dir, name, Hashing::Skip)?,
            };
        }
    }
    Ok(())
}

/// The changed files for which the draft knows no link in the tree, and which have links that it does not know.
fn out_of_reach(draft: &Draft) -> Result<HashSet<Identity>> {
    // Each suspect has its identity, and the number of its links that have not yet been found in the draft.
    let mut suspects: HashMap<ObjectId, (Identity, u64)> = HashMap::default();
    for row in draft.objects() {
        let (id, object) = row?;
        if let Some((first, facts)) = object.on_disk.as_ref().filter(|(_, it)| it.kind != FileType::Dir && it.nlink > 1)
            && object.is_altered()
            && !draft.node(*first)?.is_live
        {
            suspects.insert(id, (facts.identity, facts.nlink));
        }
    }
    for row in draft.nodes().take(if suspects.is_empty() { 0 } else { usize::MAX }) {
        let (id, node) = row?;
        if let Some((_, unknown)) = suspects.get_mut(&node.object) {
            let is_in_tree = node.is_live || draft.lies_in(id, ROOT)?;
            *unknown = if is_in_tree { 0 } else { unknown.saturating_sub(1) };
        }
    }
    Ok(suspects.into_values().filter(|&(_, unknown)| unknown > 0).map(|(identity, _)| identity).collect())
}

/// One path for each of the `wanted` files that the tree has.
fn search(reader: &Inspector, scratch: &Scratch, mut wanted: HashSet<Identity>) -> Result<Vec<PathBuf>> {
    let (mut found, mut dirs) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop().filter(|_| !wanted.is_empty()) {
        let names = reader.names(scratch, if dir.as_os_str().is_empty() { Path::new(".") } else { &dir });
        for row in if_reachable(names.map(Some))?.iter().flat_map(|names| names.scan(&())) {
            let path = dir.join(path_of(&row?.0));
            match if_reachable(reader.glance(&path, Hashing::Skip))? {
                Some(facts) if facts.kind == FileType::Dir => dirs.push(path),
                Some(facts) if wanted.remove(&facts.identity) => found.push(path),
                _ => {}
            }
        }
    }
    Ok(found)
}
