//! Moving names until they are as in the draft.
//!
//! First all that is out of place leaves the tree, each name before its directory, so every path is still the one on the disk. What
//! has another place waits in the archive. Then the tree is filled from the top down, so every path is the draft's.
//! That order is right for any tangle of moves. Two common cases take one rename, so that no reader misses the name:
//! a file that takes another's place, and a move that depends on no other.

use std::path::PathBuf;

use undo_fs::archive::{Edit, Hashing};
use undo_fs::{FileType, Op, RenameFlag};

use super::Applier;
use crate::Result;
use crate::draft::{Node, NodeId, Origin, Place, path_of};
use crate::flags::Flags;

/// What is known of every node before anything moves.
#[derive(Default)]
pub(super) struct Layout {
    /// The nodes whose origin lies in the tree.
    live: Flags,
    /// The live nodes that do not move, and lie beneath no directory that does.
    still: Flags,
    /// The live nodes that lose their names.
    leaving: Flags,
    /// The nodes in the archive that can come back with all that they hold.
    importable: Flags,
    /// The nodes that come back as new links to a kept file.
    sharing: Flags,
}

impl Layout {
    /// Whether the node needs no move of its own, since it stays in a directory that stays or moves whole.
    fn comes_along(&self, node: &Node) -> bool {
        node.is_in_place() && node.disk_place().is_none_or(|&(dir, _)| self.live.has(dir) || self.importable.has(dir))
    }
}

impl Applier<'_, '_> {
    pub(super) fn layout(&mut self) -> Result<Layout> {
        let (draft, mut layout, mut staying_behind) = (self.draft, Layout::default(), Vec::new());
        for row in draft.nodes() {
            let (id, node) = row?;
            let parent = node.disk_place().map(|&(dir, _)| dir);
            if node.is_live {
                layout.live.insert(id);
                if !node.is_in_place() {
                    layout.leaving.insert(id);
                } else if parent.is_none_or(|parent| layout.still.has(parent)) {
                    layout.still.insert(id);
                }
            } else if self.attached.all.has(id) && node.shares_origin {
                layout.sharing.insert(id);
            } else if self.attached.all.has(id) && node.origin != Origin::New {
                if !node.is_dir() || self.holds_only_what_stays(id, &node)? {
                    layout.importable.insert(id);
                } else {
                    staying_behind.push(node);
                }
            }
        }
        // A directory cannot come back whole if one within it cannot.
        while let Some(node) = staying_behind.pop() {
            if let Some(&(dir, _)) =
                node.disk_place().filter(|&&(dir, _)| node.is_in_place() && layout.importable.remove(dir))
            {
                staying_behind.push(draft.node(dir)?);
            }
        }
        Ok(layout)
    }

    /// Whether everything in a kept directory stays in it in the draft. An object that a program has made there since
    /// the entry counts as staying: a shell makes such objects when its working directory has been taken away.
    fn holds_only_what_stays(&mut self, dir: NodeId, node: &Node) -> Result<bool> {
        let (draft, path) = (self.draft, self.draft.disk_path(dir)?);
        for row in self.disk.names(&draft.scratch, &path)?.scan(&()) {
            let place = (dir, row?.0);
            let stays = match draft.known_child(&place)? {
                Some(child) => child.map_or(Ok(false), |child| draft.node(child).map(|child| child.is_in_place()))?,
                None => (self.disk.facts(&path.join(path_of(&place.1)), Hashing::Skip)?.zip(node.kept_since))
                    .is_some_and(|(found, since)| found.identity.born > since),
            };
            if !stays {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Without root, gives the owner all permissions on each directory that the work passes through or moves.
    pub(super) fn open_directories(&mut self, layout: &Layout) -> Result<()> {
        let (draft, mut used) = (self.draft, Flags::default());
        for row in draft.nodes() {
            let (id, node) = row?;
            let moves = (self.attached.all.has(id) || node.is_live) && !layout.comes_along(&node);
            if !moves && !self.touched.has(node.object) {
                continue;
            }
            let mut pending = vec![(id, node)];
            while let Some((id, node)) = pending.pop() {
                if node.is_dir() && !used.insert(id) {
                    continue;
                }
                let in_draft = node.place.as_ref().filter(|_| self.attached.all.has(id));
                for &(dir, _) in node.disk_place().into_iter().chain(in_draft).filter(|&&(dir, _)| !used.has(dir)) {
                    pending.push((dir, draft.node(dir)?));
                }
            }
        }
        for dir in used.iter() {
            let object = draft.node(dir)?.object;
            if let Some((_, found)) = draft.object(object)?.on_disk
                && found.uid == self.user
                && found.mode & 0o700 != 0o700
            {
                self.touched.insert(object);
                self.op(Op::Chmod { path: draft.disk_path(dir)?, mode: found.mode | 0o700 })?;
            }
        }
        Ok(())
    }

    pub(super) fn names(&mut self, layout: &Layout) -> Result<()> {
        let (draft, attached, mut waiting, mut replacing) =
            (self.draft, self.attached, Flags::default(), Flags::default());
        let xid = self.disk.transaction().map(|txn| txn.xid().get()).unwrap_or_default();
        let waiting_room = |node: NodeId| PathBuf::from(format!("/waiting-{xid}-{node}"));
        for id in layout.sharing.iter() {
            waiting.insert(id);
            self.op(Op::Link { from: draft.disk_path(id)?, to: waiting_room(id) })?;
        }
        for id in layout.leaving.iter().rev() {
            let node = draft.node(id)?;
            let Some(origin) = node.disk_place() else { continue };
            match node.place.as_ref().filter(|_| attached.all.has(id)) {
                Some(to) if layout.still.has(origin.0) && layout.still.has(to.0) && self.is_free(to)? => {
                    self.op(Op::Rename {
                        from: draft.disk_path(id)?,
                        to: draft.path(id)?,
                        flag: RenameFlag::NoReplace,
                    })?;
                }
                Some(_) => {
                    waiting.insert(id);
                    self.op(Op::Rename {
                        from: draft.disk_path(id)?,
                        to: waiting_room(id),
                        flag: RenameFlag::NoReplace,
                    })?;
                }
                // The node's directory leaves the tree too, and takes the node along.
                None if !attached.all.has(origin.0) => {}
                None => match self.file_that_replaces(layout, &node, origin)? {
                    Some(next) => _ = replacing.insert(next),
                    None => self.op(Op::RemoveTree { path: draft.disk_path(id)? })?,
                },
            }
        }
        for &id in &attached.order {
            if waiting.has(id) {
                self.op(Op::Rename { from: waiting_room(id), to: draft.path(id)?, flag: RenameFlag::NoReplace })?;
            } else if layout.live.has(id) || layout.comes_along(&draft.node(id)?) {
            } else if layout.importable.has(id) {
                let flag = if replacing.has(id) { RenameFlag::Replace } else { RenameFlag::NoReplace };
                self.edit(Edit::Import { from: draft.disk_path(id)?, to: draft.path(id)?, flag })?;
            } else {
                self.make(id)?;
            }
        }
        self.send()
    }

    /// Whether the disk has nothing at a place in a directory that does not move.
    fn is_free(&self, place: &Place) -> Result<bool> {
        Ok(self.disk.glance(&self.draft.path_of_place(place)?, Hashing::Skip)?.is_none())
    }

    /// The kept file that can take the name of the file `node` in one rename.
    fn file_that_replaces(&self, layout: &Layout, node: &Node, origin: &Place) -> Result<Option<NodeId>> {
        let Some(id) = self.draft.known_child(origin)?.flatten().filter(|&id| layout.importable.has(id)) else {
            return Ok(None);
        };
        let next = self.draft.node(id)?;
        Ok((!next.is_dir() && !node.is_dir() && next.object != node.object).then_some(id))
    }

    /// Makes an object that neither the tree nor the archive has. Its bytes and attributes come later.
    fn make(&mut self, node: NodeId) -> Result<()> {
        let (path, facts) = (self.draft.path(node)?, self.draft.facts(node)?);
        self.touched.insert(self.draft.node(node)?.object);
        self.op(match facts.kind {
            FileType::Dir => Op::Mkdir { path, mode: Some(0o700), parents: false },
            FileType::Symlink => Op::Symlink { path, target: path_of(&facts.target).into() },
            FileType::File | FileType::Other => Op::Create { path, data: Vec::new(), mode: Some(0o600) },
        })
    }
}
