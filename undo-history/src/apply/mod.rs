//! Making the disk match a draft, in one transaction.
//!
//! The store flushes its log once for each batch of changes that do not depend on each other. So the work goes in
//! phases across many files: names, then bytes, then attributes. A file that is to change and leave the tree is changed
//! before all that, while it has a path.

mod attributes;
mod bytes;
mod names;
mod preview;

use std::path::PathBuf;

use undo_fs::Op;
use undo_fs::archive::{ArchiveLock, Edit, Inspector};

use crate::Result;
use crate::draft::{Draft, NodeId};
use crate::flags::Flags;
pub(crate) use preview::{changes, files_in_use, verify};

/// Edits are sent to the store once there are this many, or they hold this many bytes.
const MAX_EDITS: usize = 2048;
const MAX_BYTES: usize = 8 << 20;

/// Where a node is at the time: [`Draft::disk_path`] or [`Draft::path`].
type Locate = fn(&Draft, NodeId) -> Result<PathBuf>;

/// The nodes that are in the tree once a draft is applied.
pub(crate) struct Attached {
    /// The nodes, level by level from the root.
    order: Vec<NodeId>,
    all: Flags,
}

impl Attached {
    pub(crate) fn of(draft: &Draft) -> Result<Attached> {
        draft.top_down().map(|order| Attached { all: order.iter().copied().collect(), order })
    }
}

struct Applier<'a, 'd> {
    draft: &'a Draft,
    disk: &'a mut Inspector<'d>,
    lock: &'a ArchiveLock<'a>,
    user: u32,
    attached: &'a Attached,
    /// The objects whose attributes must be looked at in the end.
    touched: Flags,
    edits: Vec<Edit>,
    bytes: usize,
}

/// Makes the disk match `draft`. `disk` must be a locking inspector. `user` is the one whose rights the store has.
pub(crate) fn apply(
    draft: &Draft,
    attached: &Attached,
    disk: &mut Inspector,
    lock: &ArchiveLock,
    user: u32,
) -> Result<()> {
    let altered = draft.objects().filter_map(|row| row.map(|(id, it)| it.is_altered().then_some(id)).transpose());
    let touched = altered.collect::<Result<_>>()?;
    let mut applier = Applier { draft, disk, lock, user, attached, touched, edits: Vec::new(), bytes: 0 };
    let (layout, leaving) = (applier.layout()?, applier.altered_leavers()?);
    if user != 0 {
        applier.open_directories(&layout)?;
    }
    applier.contents(&leaving, Draft::disk_path)?;
    applier.attributes(&leaving, Draft::disk_path)?;
    applier.names(&layout)?;
    let staying = applier.one_name_each()?;
    applier.contents(&staying, Draft::path)?;
    applier.attributes(&staying, Draft::path)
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
    fn altered_leavers(&self) -> Result<Vec<NodeId>> {
        let (mut wanted, mut leavers) = (self.touched.clone(), Vec::new());
        for row in self.draft.nodes().take(if wanted.is_empty() { 0 } else { usize::MAX }) {
            let (id, node) = row?;
            if self.attached.all.has(id) {
                wanted.remove(node.object);
            } else if node.is_live && !node.is_dir() && wanted.has(node.object) {
                leavers.push((id, node.object));
            }
        }
        Ok(leavers.into_iter().filter(|&(_, object)| wanted.remove(object)).map(|(id, _)| id).collect())
    }

    /// One node of each touched object that is in the tree afterwards, level by level. It is a name that the object had
    /// before, if there is one: the new entry can find a changed file again only by the names that its transaction has used.
    fn one_name_each(&self) -> Result<Vec<NodeId>> {
        let (mut wanted, mut chosen) = (self.touched.clone(), Flags::default());
        for must_be_live in [true, false] {
            for row in self.draft.nodes().take(if wanted.is_empty() { 0 } else { usize::MAX }) {
                let (id, node) = row?;
                if self.attached.all.has(id) && (node.is_live || !must_be_live) && wanted.remove(node.object) {
                    chosen.insert(id);
                }
            }
        }
        Ok(self.attached.order.iter().copied().filter(|&node| chosen.has(node)).collect())
    }
}
