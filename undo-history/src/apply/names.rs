//! Moving names until they are as in the draft.
//!
//! First all that is out of place leaves the tree, deepest first, so every path is still the one on the disk. What
//! has another place waits in the archive. Then the tree is filled from the top down, so every path is the draft's.
//! That order is right for any tangle of moves. Two common cases take one rename, so that no reader misses the name:
//! a file that takes another's place, and a move that depends on no other.

use std::path::PathBuf;

use foldhash::{HashMap, HashSet};
use undo_fs::archive::{Edit, Hashing};
use undo_fs::{FileType, Op, RenameFlag};

use super::Applier;
use crate::Result;
use crate::draft::{Node, NodeId, Origin, path_of};

/// What is known of every node before anything moves.
pub(super) struct Layout {
    is_attached: Vec<bool>,
    /// Whether it is in the tree, and neither it nor a directory above it moves.
    is_still: Vec<bool>,
    /// Whether it is a kept directory that can come back with all that it holds.
    is_importable: Vec<bool>,
    depth_on_disk: Vec<usize>,
}

impl Applier<'_, '_> {
    fn disk_parent(&self, node: NodeId) -> Option<NodeId> {
        if let Origin::Child((parent, _)) = self.draft.nodes[node].origin { Some(parent) } else { None }
    }

    /// A node is always loaded after the directory that it is in on the disk.
    pub(super) fn layout(&mut self) -> Result<Layout> {
        let (draft, count) = (self.draft, self.draft.nodes.len());
        let (mut is_attached, mut is_still, mut depth_on_disk) =
            (vec![false; count], vec![false; count], vec![0; count]);
        self.attached.iter().for_each(|&node| is_attached[node] = true);
        for node in 0..count {
            let parent = self.disk_parent(node);
            is_still[node] =
                draft.nodes[node].is_live && draft.is_in_place(node) && parent.is_none_or(|parent| is_still[parent]);
            depth_on_disk[node] = parent.map_or(0, |parent| depth_on_disk[parent] + 1);
        }
        let is_kept = |node: &Node| !node.is_live && node.origin != Origin::New;
        let mut is_importable = vec![false; count];
        for node in (0..count).filter(|&node| is_attached[node] && is_kept(&draft.nodes[node])) {
            is_importable[node] = !draft.is_dir(node) || self.holds_only_what_stays(node)?;
        }
        for node in (0..count).rev() {
            if let Some(dir) = self.disk_parent(node).filter(|_| draft.is_in_place(node) && !is_importable[node]) {
                is_importable[dir] = false;
            }
        }
        Ok(Layout { is_attached, is_still, is_importable, depth_on_disk })
    }

    /// Whether all that a kept directory holds stays in it. So does what a program has made there since, as a shell
    /// does whose directory was taken away.
    fn holds_only_what_stays(&mut self, dir: NodeId) -> Result<bool> {
        let (node, path) = (&self.draft.nodes[dir], self.draft.disk_path(dir));
        for name in self.disk.names(&path)? {
            let stays = match node.children.get(&name) {
                Some(child) => child.is_some_and(|child| self.draft.is_in_place(child)),
                None => (self.disk.facts(&path.join(path_of(&name)), Hashing::Skip)?.zip(node.kept_since))
                    .is_some_and(|(found, since)| found.identity.born > since),
            };
            if !stays {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the node needs no move of its own, since it stays in a directory that stays or moves whole.
    fn comes_along(&self, layout: &Layout, node: NodeId) -> bool {
        self.draft.is_in_place(node)
            && self.disk_parent(node).is_none_or(|dir| self.draft.nodes[dir].is_live || layout.is_importable[dir])
    }

    /// Without root, gives the owner all permissions on each directory that the work passes through or moves.
    pub(super) fn open_directories(&mut self, layout: &Layout) -> Result<()> {
        let draft = self.draft;
        let is_busy = |node: NodeId| {
            (layout.is_attached[node] || draft.nodes[node].is_live) && !self.comes_along(layout, node)
                || self.is_touched[draft.nodes[node].object]
        };
        let mut is_used: Vec<bool> = (0..draft.nodes.len()).map(is_busy).collect();
        for &node in self.attached.iter().rev() {
            draft.nodes[node].place.iter().for_each(|place| is_used[place.0] |= is_used[node]);
        }
        for node in (0..draft.nodes.len()).rev() {
            self.disk_parent(node).inspect(|&parent| is_used[parent] |= is_used[node]);
        }
        for node in (0..draft.nodes.len()).filter(|&node| is_used[node]) {
            let object = draft.nodes[node].object;
            if let Some((_, found)) = &draft.objects[object].on_disk
                && found.kind == FileType::Dir
                && found.uid == self.user
                && found.mode & 0o700 != 0o700
            {
                self.is_touched[object] = true;
                self.op(Op::Chmod { path: draft.disk_path(node), mode: found.mode | 0o700 })?;
            }
        }
        Ok(())
    }

    pub(super) fn names(&mut self, layout: &Layout) -> Result<()> {
        let draft = self.draft;
        let mut leaving: Vec<NodeId> =
            (0..draft.nodes.len()).filter(|&node| draft.nodes[node].is_live && !draft.is_in_place(node)).collect();
        leaving.sort_by_key(|&node| std::cmp::Reverse(layout.depth_on_disk[node]));
        let vacated: HashSet<&Origin> = leaving.iter().map(|&node| &draft.nodes[node].origin).collect();
        let (mut sources, mut replacing) = (HashMap::<NodeId, PathBuf>::default(), HashSet::default());
        let xid = self.disk.transaction().map(|txn| txn.xid().get()).unwrap_or_default();
        for node in leaving {
            let (Origin::Child((dir, name)), from) = (&draft.nodes[node].origin, draft.disk_path(node)) else {
                continue;
            };
            match draft.nodes[node].place.clone().filter(|_| layout.is_attached[node]) {
                Some(to)
                    if layout.is_still[*dir]
                        && layout.is_still[to.0]
                        && !vacated.contains(&Origin::Child(to.clone())) =>
                {
                    self.op(Op::Rename { from, to: draft.path(node), flag: RenameFlag::NoReplace })?;
                }
                Some(_) => {
                    let to = sources.entry(node).or_insert(format!("/waiting-{xid}-{node}").into()).clone();
                    self.op(Op::Rename { from, to, flag: RenameFlag::NoReplace })?;
                }
                // It goes with its directory.
                None if !layout.is_attached[*dir] => {}
                None => match draft.nodes[*dir].children.get(name).copied().flatten() {
                    Some(next)
                        if layout.is_importable[next]
                            && !draft.is_dir(next)
                            && !draft.is_dir(node)
                            && draft.nodes[next].object != draft.nodes[node].object =>
                    {
                        replacing.insert(next);
                    }
                    _ => self.op(Op::RemoveTree { path: from })?,
                },
            }
        }
        for node in self.attached.clone() {
            if let Some(from) = sources.remove(&node) {
                self.op(Op::Rename { from, to: draft.path(node), flag: RenameFlag::NoReplace })?;
            } else if draft.nodes[node].is_live || self.comes_along(layout, node) {
            } else if layout.is_importable[node] {
                let flag = if replacing.contains(&node) { RenameFlag::Replace } else { RenameFlag::NoReplace };
                self.edit(Edit::Import { from: draft.disk_path(node), to: draft.path(node), flag })?;
            } else {
                self.make(node)?;
            }
        }
        self.send()
    }

    /// Makes an object that is nowhere to be had. Its bytes and attributes come later.
    fn make(&mut self, node: NodeId) -> Result<()> {
        let (path, facts) = (self.draft.path(node), self.draft.facts(node));
        self.is_touched[self.draft.nodes[node].object] = true;
        self.op(match facts.kind {
            FileType::Dir => Op::Mkdir { path, mode: Some(0o700), parents: false },
            FileType::Symlink => Op::Symlink { path, target: path_of(&facts.target).into() },
            FileType::File | FileType::Other => Op::Create { path, data: Vec::new(), mode: Some(0o600) },
        })
    }
}
