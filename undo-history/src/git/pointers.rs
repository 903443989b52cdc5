//! The files that point to objects: indexes, and the text files that hold refs and reflogs.

use std::collections::BTreeSet;

use gix_hash::{Kind, ObjectId};
use gix_index::entry::{Flags, Mode};
use gix_index::{Entry, State, decode};
use undo_fs::archive::Inspector;

use crate::Result;
use crate::content::Content;

/// A larger file is not read.
const MAX_SIZE: u64 = 64 << 20;

/// Whether `git fsck` follows the file at this path within a git directory.
pub(crate) fn points_to_objects(path: &[u8]) -> bool {
    let names: Vec<&[u8]> = path.split(|&byte| byte == b'/').collect();
    let own = if let [b"worktrees", _, own @ ..] = &names[..] { own } else { &names[..] };
    matches!(own, [b"HEAD" | b"index" | b"packed-refs"] | [b"refs" | b"logs", _, ..])
}

pub(super) fn read(disk: &Inspector, file: &Content) -> Result<Vec<u8>> {
    if file.size > MAX_SIZE { Ok(Vec::new()) } else { file.read(disk, 0, file.size as usize) }
}

/// Parses a git index. An index does not say which hash its repository uses, so both are tried: only the right one
/// parses.
fn parse_index(bytes: &[u8]) -> Option<State> {
    let options =
        decode::Options { thread_limit: Some(1), alloc_limit_bytes: Some(4 * MAX_SIZE as usize), ..Default::default() };
    let parse = |kind| State::from_bytes(bytes, std::time::UNIX_EPOCH.into(), kind, options).ok();
    [Kind::Sha1, Kind::Sha256]
        .into_iter()
        .filter(|_| bytes.starts_with(b"DIRC"))
        .find_map(parse)
        .map(|(state, _)| state)
}

/// Whether both are indexes, with the same paths, modes, objects and flags.
pub(crate) fn stage_the_same(disk: &Inspector, a: &Content, b: &Content) -> Result<bool> {
    let (Some(a), Some(b)) = (parse_index(&read(disk, a)?), parse_index(&read(disk, b)?)) else { return Ok(false) };
    let lasting = Flags::STAGE_MASK | Flags::ASSUME_VALID | Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE;
    let is_same = |(x, y): (&Entry, &Entry)| {
        (x.path(&a), x.mode, x.id, x.flags & lasting) == (y.path(&b), y.mode, y.id, y.flags & lasting)
    };
    // A split index has most of its entries in a shared file, so both indexes must name the same one.
    let shared = |index: &State| index.link().map(|link| link.shared_index_checksum);
    Ok(shared(&a) == shared(&b)
        && a.entries().len() == b.entries().len()
        && a.entries().iter().zip(b.entries()).all(is_same))
}

/// The objects that a file points to.
pub(super) fn ids(disk: &Inspector, file: &Content) -> Result<BTreeSet<ObjectId>> {
    let (bytes, mut ids) = (read(disk, file)?, BTreeSet::new());
    if let Some(index) = parse_index(&bytes) {
        // A submodule's commit lies in another repository.
        ids.extend(index.entries().iter().filter(|entry| entry.mode != Mode::COMMIT).map(|entry| entry.id));
        let mut trees = Vec::from_iter(index.tree());
        while let Some(tree) = trees.pop() {
            ids.extend(tree.num_entries.map(|_| tree.id));
            trees.extend(&tree.children);
        }
    } else {
        // A line of a reflog starts with two ids, a packed ref with one, and a peeled tag with `^` and one.
        for line in bytes.split(|&byte| byte == b'\n').map(|line| line.strip_prefix(b"^").unwrap_or(line)) {
            ids.extend(line.split(u8::is_ascii_whitespace).take(2).map_while(|word| ObjectId::from_hex(word).ok()));
        }
    }
    // git knows the empty tree without storing it.
    ids.retain(|id| !id.is_null() && !id.is_empty_tree());
    Ok(ids)
}
