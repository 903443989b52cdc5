//! Finding a name for a file that the draft changes, and knows only by links that stay in the archive.
//!
//! Say one entry links a file, and the next writes through that link and removes it. An undo of both must restore the
//! file's bytes, though neither entry names its first link. Only then is the tree searched.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use undo_fs::FileType;
use undo_fs::archive::{Hashing, Inspector};
use undo_fs::external::Identity;

use crate::Result;
use crate::apply::is_altered;
use crate::draft::{Draft, NodeId, Origin, ROOT, path_of};

/// Loads a link in the tree for each such file that has one. The search goes through `reader`, which locks nothing.
pub(crate) fn load_other_links(draft: &mut Draft, disk: &mut Inspector, reader: Inspector) -> Result<()> {
    let paths = search(reader, out_of_reach(draft))?;
    if paths.is_empty() {
        return Ok(());
    }
    // The draft may have moved a directory on the way, so a node that is loaded goes by its place on the disk.
    let loaded: HashMap<Origin, NodeId> = draft.nodes.iter().map(|node| node.origin.clone()).zip(0..).collect();
    for path in paths {
        let mut node = Some(ROOT);
        for name in path.iter().map(OsStrExt::as_bytes) {
            let Some(dir) = node else { break };
            node = match loaded.get(&Origin::Child((dir, name.into()))) {
                Some(&child) => Some(child),
                None => draft.child(disk, dir, name, Hashing::Skip)?,
            };
        }
    }
    Ok(())
}

/// The changed files that have a link which the draft does not know, and none that it does in the tree.
fn out_of_reach(draft: &Draft) -> HashSet<Identity> {
    let (mut links, mut is_in_tree) = (vec![0; draft.objects.len()], vec![false; draft.objects.len()]);
    for node in &draft.nodes {
        links[node.object] += 1;
        is_in_tree[node.object] |= node.is_live;
    }
    draft.top_down().into_iter().for_each(|node| is_in_tree[draft.nodes[node].object] = true);
    let outside = draft.objects.iter().enumerate().filter(|&(index, object)| !is_in_tree[index] && is_altered(object));
    outside
        .filter_map(|(index, object)| object.on_disk.as_ref().filter(|(_, facts)| facts.nlink > links[index]))
        .filter_map(|(_, facts)| (facts.kind != FileType::Dir).then_some(facts.identity))
        .collect()
}

/// One path for each of the `wanted` files that the tree has.
fn search(mut reader: Inspector, mut wanted: HashSet<Identity>) -> Result<Vec<PathBuf>> {
    let (mut found, mut dirs) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop().filter(|_| !wanted.is_empty()) {
        let names = reader.names(if dir.as_os_str().is_empty() { Path::new(".") } else { &dir });
        for name in if_reachable(names)? {
            let path = dir.join(path_of(&name));
            match if_reachable(reader.facts(&path, Hashing::Skip))? {
                Some(facts) if facts.kind == FileType::Dir => dirs.push(path),
                Some(facts) if wanted.remove(&facts.identity) => found.push(path),
                _ => {}
            }
        }
    }
    Ok(found)
}

/// Passes over what is another user's, on another filesystem, or just removed by another program.
fn if_reachable<T: Default>(look: undo_fs::Result<T>) -> undo_fs::Result<T> {
    use ErrorKind::{CrossesDevices, NotADirectory, NotFound, PermissionDenied};
    look.or_else(|error| match error.raw_os_error().map(|errno| std::io::Error::from_raw_os_error(errno).kind()) {
        Some(CrossesDevices | NotADirectory | NotFound | PermissionDenied) => Ok(T::default()),
        _ => Err(error),
    })
}
