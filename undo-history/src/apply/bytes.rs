//! Writing old bytes back into files, in place.

use std::ops::Range;

use twox_hash::XxHash3_128;
use undo_fs::archive::{Edit, Inspector};
use undo_fs::{ErrorKind, Op};

use super::{Applier, Locate};
use crate::draft::{Draft, NodeId, Patch, in_entry};
use crate::{Error, Result};

const PART: u64 = 1 << 20;

fn parts(ranges: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    ranges.iter().flat_map(|range| range.clone().step_by(PART as usize).map(|start| start..range.end.min(start + PART)))
}

/// The old bytes of a range in which the patch has data.
pub(crate) fn read_patch(disk: &Inspector, patch: &Patch, range: Range<u64>) -> Result<Vec<u8>> {
    let len = (range.end - range.start) as usize;
    match disk.read(&in_entry(patch.entry, patch.bytes.path.as_bytes()), range.start, len) {
        Ok(bytes) if bytes.len() == len => Ok(bytes),
        Ok(_) => Err(Error::damaged(patch.entry, "a copy of old bytes is cut short")),
        Err(error) if error.kind() == ErrorKind::Io => {
            Err(Error::damaged(patch.entry, format_args!("a copy of old bytes cannot be read: {error}")))
        }
        Err(error) => Err(error.into()),
    }
}

/// Refuses a node whose old bytes are not those that were kept.
pub(crate) fn verify(draft: &Draft, disk: &Inspector, node: NodeId) -> Result<()> {
    for patch in &draft.objects[draft.nodes[node].object].patches {
        let Some(digest) = patch.bytes.digest else { continue };
        let mut hasher = XxHash3_128::new();
        parts(&patch.bytes.data)
            .try_for_each(|part| read_patch(disk, patch, part).map(|bytes| hasher.write(&bytes)))?;
        if hasher.finish_128() != digest {
            return Err(Error::damaged(
                patch.entry,
                format_args!("what it keeps of {:?} has been altered", draft.path(node)),
            ));
        }
    }
    Ok(())
}

impl Applier<'_, '_> {
    pub(super) fn contents(&mut self, nodes: &[NodeId], locate: Locate) -> Result<()> {
        let draft = self.draft;
        let object = |node: NodeId| &draft.objects[draft.nodes[node].object];
        let mut files = nodes.to_vec();
        files.retain(|&node| !object(node).patches.is_empty());
        for &node in &files {
            if let Some((_, found)) =
                object(node).on_disk.as_ref().filter(|(_, found)| found.uid == self.user && self.user != 0)
                && found.mode & 0o600 != 0o600
            {
                self.op(Op::Chmod { path: locate(draft, node), mode: found.mode | 0o600 })?;
            }
        }
        for round in 0.. {
            files.retain(|&node| round < object(node).patches.len());
            let patches = || files.iter().map(|&node| (locate(draft, node), &object(node).patches[round]));
            if files.is_empty() {
                break;
            }
            // What the old version did not have goes first, so that its holes come back as holes.
            for (path, patch) in patches() {
                self.op(Op::Truncate { path, length: if patch.bytes.is_whole { 0 } else { patch.size } })?;
            }
            for (path, patch) in patches() {
                for range in patch.bytes.holes.iter().cloned() {
                    self.edit(Edit::PunchHole {
                        path: path.clone(),
                        range: range.start..range.end.next_multiple_of(4096),
                    })?;
                }
                for part in parts(&patch.bytes.data) {
                    let data = read_patch(self.disk, patch, part.clone())?;
                    self.bytes += data.len();
                    self.op(Op::Write { path: path.clone(), data, offset: Some(part.start) })?;
                }
            }
            let ends_in_a_hole =
                |patch: &Patch| patch.bytes.is_whole && patch.bytes.data.last().map_or(0, |last| last.end) < patch.size;
            for (path, patch) in patches().filter(|(_, patch)| ends_in_a_hole(patch)) {
                self.op(Op::Truncate { path, length: patch.size })?;
            }
        }
        self.send()
    }
}
