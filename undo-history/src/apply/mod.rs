//! Making the disk match a draft, in one transaction.
//!
//! The store flushes its log once for each batch of changes that do not depend on each other. So the work goes in
//! phases across all files: names, then bytes, then attributes. A file that is to change and leave the tree is changed
//! before all that, while it has a path.

mod attributes;
mod bytes;
mod names;

use std::collections::BTreeMap;
use std::path::PathBuf;

use undo_fs::archive::{ArchiveLock, Edit, Inspector};
use undo_fs::{Change, ChangeKind, Op};

use crate::Result;
use crate::draft::{Draft, NodeId, Origin};
pub(crate) use bytes::{read_patch, verify};

/// Edits are sent when there are so many, or they hold so many bytes.
const MAX_EDITS: usize = 2048;
const MAX_BYTES: usize = 8 << 20;

/// Where a node is at the time: [`Draft::disk_path`] or [`Draft::path`].
type Locate = fn(&Draft, NodeId) -> PathBuf;

struct Applier<'a, 'd> {
    draft: &'a Draft,
    disk: &'a mut Inspector<'d>,
    lock: &'a ArchiveLock<'a>,
    user: u32,
    /// The nodes that are in the tree afterwards, level by level.
    attached: Vec<NodeId>,
    /// The objects whose attributes must be looked at in the end.
    is_touched: Vec<bool>,
    edits: Vec<Edit>,
    bytes: usize,
}

/// `disk` must be a locking inspector. `user` is the one whose rights the store has.
pub(crate) fn apply(draft: &Draft, disk: &mut Inspector, lock: &ArchiveLock, user: u32) -> Result<()> {
    let is_touched = draft.objects.iter().map(is_altered).collect();
    let mut applier =
        Applier { draft, disk, lock, user, attached: draft.top_down(), is_touched, edits: Vec::new(), bytes: 0 };
    let (layout, leaving, staying) = (applier.layout()?, applier.altered_leavers(), applier.one_name_each());
    if user != 0 {
        applier.open_directories(&layout)?;
    }
    applier.contents(&leaving, Draft::disk_path)?;
    applier.attributes(&leaving, Draft::disk_path)?;
    applier.names(&layout)?;
    applier.contents(&staying, Draft::path)?;
    applier.attributes(&staying, Draft::path)
}

pub(crate) fn is_altered(object: &crate::draft::Object) -> bool {
    let is_same = |(_, was): &(_, undo_fs::archive::Facts)| {
        was.has_attributes_of(&object.facts) && was.mtime == object.facts.mtime
    };
    !object.patches.is_empty() || !object.on_disk.as_ref().is_some_and(is_same)
}

impl Applier<'_, '_> {
    fn edit(&mut self, edit: Edit) -> Result<()> {
        self.edits.push(edit);
        if self.edits.len() >= MAX_EDITS || self.bytes >= MAX_BYTES { self.send() } else { Ok(()) }
    }

    fn op(&mut self, op: Op) -> Result<()> {
        self.edit(Edit::Apply(op))
    }

    fn send(&mut self) -> Result<()> {
        let edits = std::mem::take(&mut self.edits);
        self.bytes = 0;
        let txn = self.disk.transaction().ok_or(undo_fs::Error::Invalid("there is no transaction to apply it in"))?;
        Ok(txn.edit(self.lock, &edits)?)
    }

    /// One node of each file that the draft has changed, and then taken out of the tree.
    fn altered_leavers(&self) -> Vec<NodeId> {
        let (draft, mut is_wanted) = (self.draft, self.is_touched.clone());
        self.attached.iter().for_each(|&node| is_wanted[draft.nodes[node].object] = false);
        let files = (0..draft.nodes.len()).filter(|&node| draft.nodes[node].is_live && !draft.is_dir(node));
        files.filter(|&node| std::mem::take(&mut is_wanted[draft.nodes[node].object])).collect()
    }

    /// One node of each object that is in the tree afterwards, level by level. It is a name that the object had before,
    /// if there is one: the new entry can find a changed file again only by the names that its transaction has used.
    fn one_name_each(&self) -> Vec<NodeId> {
        let (nodes, mut chosen) = (&self.draft.nodes, vec![None; self.draft.objects.len()]);
        for &node in &self.attached {
            let best: &mut Option<NodeId> = &mut chosen[nodes[node].object];
            if best.is_none_or(|best| nodes[node].is_live && !nodes[best].is_live) {
                *best = Some(node);
            }
        }
        self.attached.iter().copied().filter(|&node| chosen[nodes[node].object] == Some(node)).collect()
    }
}

/// How the draft differs from the disk, as `diff` would say it.
pub(crate) fn changes(draft: &Draft) -> Vec<Change> {
    let (attached, mut is_attached) = (draft.top_down(), vec![false; draft.nodes.len()]);
    attached.iter().for_each(|&node| is_attached[node] = true);
    let gone = (0..draft.nodes.len()).filter(|&node| draft.nodes[node].is_live && !is_attached[node]);
    let mut by_path: BTreeMap<_, _> =
        gone.map(|node| (draft.disk_path(node).into_os_string(), ChangeKind::Removed)).collect();
    for node in attached {
        let (object, is_live) = (&draft.objects[draft.nodes[node].object], draft.nodes[node].is_live);
        if is_live && draft.is_in_place(node) && !is_altered(object) {
            continue;
        }
        let path = draft.path(node).into_os_string();
        let kind = match &draft.nodes[node].origin {
            Origin::Child(_) if is_live && !draft.is_in_place(node) => ChangeKind::Renamed(draft.disk_path(node)),
            _ if is_live || by_path.contains_key(&path) => ChangeKind::Modified,
            _ => ChangeKind::Added,
        };
        by_path.insert(path, kind);
    }
    by_path.into_iter().map(|(path, kind)| Change::new(PathBuf::from(path), kind)).collect()
}
