//! Writing old bytes back into files, in place.

use std::path::PathBuf;

use undo_fs::Op;
use undo_fs::archive::Edit;

use super::{Applier, Locate};
use crate::Result;
use crate::content::{Patch, parts};
use crate::draft::NodeId;

/// The most files that go through the phases together.
const FILES_AT_ONCE: usize = 512;

impl Applier<'_, '_> {
    pub(super) fn contents(&mut self, nodes: &[NodeId], locate: Locate) -> Result<()> {
        for nodes in nodes.chunks(FILES_AT_ONCE) {
            let mut files = Vec::new();
            for &node in nodes {
                let id = self.draft.node(node)?.object;
                let Some(object) = Some(self.draft.object(id)?).filter(|object| object.is_patched) else { continue };
                let path = locate(self.draft, node)?;
                if let Some((_, found)) = object.on_disk.filter(|(_, found)| found.uid == self.user && self.user != 0)
                    && found.mode & 0o600 != 0o600
                {
                    self.op(Op::Chmod { path: path.clone(), mode: found.mode | 0o600 })?;
                }
                files.push((path, self.draft.patches(id)?));
            }
            for round in 0..files.iter().map(|(_, patches)| patches.len()).max().unwrap_or(0) {
                self.lay_on(&Vec::from_iter(
                    files.iter().filter_map(|(path, patches)| Some((path, patches.get(round)?))),
                ))?;
            }
        }
        self.send()
    }

    /// Lays one patch on each file.
    fn lay_on(&mut self, patches: &[(&PathBuf, &Patch)]) -> Result<()> {
        // Each file is truncated first, to nothing if its patch is whole, so that the old version's holes come back as
        // holes.
        for &(path, patch) in patches {
            self.op(Op::Truncate { path: path.clone(), length: if patch.bytes.is_whole { 0 } else { patch.size } })?;
        }
        for &(path, patch) in patches {
            for range in &patch.bytes.holes {
                self.edit(Edit::PunchHole {
                    path: path.clone(),
                    range: range.start..range.end.next_multiple_of(4096),
                })?;
            }
            for part in parts(&patch.bytes.data) {
                let data = patch.read(self.disk, part.clone())?;
                self.bytes += data.len();
                self.op(Op::Write { path: path.clone(), data, offset: Some(part.start) })?;
            }
        }
        let ends_in_a_hole =
            |patch: &Patch| patch.bytes.is_whole && patch.bytes.data.last().map_or(0, |last| last.end) < patch.size;
        for &(path, patch) in patches.iter().filter(|(_, patch)| ends_in_a_hole(patch)) {
            self.op(Op::Truncate { path: path.clone(), length: patch.size })?;
        }
        Ok(())
    }
}
