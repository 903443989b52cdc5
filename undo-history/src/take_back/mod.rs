//! Taking back one entry in a draft.
//!
//! Each item is first found by its path, and compared with its seal. Then all that is new or moved is detached, and
//! all that was moved or removed is attached where it was, from the top down. A conflict is noted and then overridden,
//! so the draft is always what a forced undo would give. Nothing is lost by that: whatever the draft displaces goes
//! into the entry of the undo.
//!
//! Some files mean something only together with others. Before anything moves, `journals` and `repositories` take
//! out of the step what would break a database or a git repository.

mod check;
mod exclude;
mod journals;
mod merge;
mod objects;
mod put_back;
mod removed;
mod repositories;
mod select;

use std::path::PathBuf;
use std::sync::Arc;

use undo_entry::{Item, Spot, When};
use undo_fs::archive::{Hashing, Inspector};
use undo_ignore::Patterns;

use crate::conflicts::Conflicts;
use crate::draft::{Draft, NodeId, ROOT};
use crate::flags::Flags;
use crate::git::{Head, Restored};
use crate::ledger::Ledger;
use crate::loaded::Loaded;
use crate::pool::Pool;
use crate::rescues::Rescues;
use crate::state::State;
use crate::tag::Items;
use crate::{Problem, Request, Result};
use removed::Removed;
pub(crate) use select::changes_any;

/// Values in [`Step::nodes`]: the item has not been looked for yet, or it has and nothing is there.
const UNKNOWN: u32 = u32::MAX;
const ABSENT: u32 = u32::MAX - 1;

/// A draft, and what the steps of one undo share.
pub(crate) struct Workbench<'d> {
    pub(crate) draft: Draft,
    pub(crate) disk: Inspector<'d>,
    pub(crate) pool: Pool,
    pub(crate) conflicts: Conflicts,
    /// What must be kept for good before the draft is applied.
    pub(crate) rescues: Rescues,
    /// The refs, reflogs and indexes that the steps have put back.
    pub(crate) restored_in_git: Vec<Restored>,
    /// The HEADs that the steps have left on branches which are gone, each with its conflict.
    pub(crate) stranded_heads: Vec<(Head, (PathBuf, Problem))>,
    removed: Removed,
    excluded: Patterns,
    merges: bool,
}

/// The work on one entry.
pub(crate) struct Step<'w, 'd> {
    bench: &'w mut Workbench<'d>,
    entry: Arc<Loaded>,
    /// The tree as the entry left it, as far as the later entries tell.
    left: State,
    /// Items that an earlier undo has taken back, and which are therefore where they were before.
    undone: Items,
    /// The items that this step is to take back.
    selected: Flags,
    /// The items that count as taken back: the selected ones, the directories that they turn out to need, and what
    /// stays on purpose.
    taken: Flags,
    /// The selected items that are not as the entry left them.
    differing: Flags,
    /// The node of each item.
    nodes: Vec<u32>,
    /// Objects of the draft that this step has restored, since several names can lead to one.
    restored: Flags,
}

impl<'d> Workbench<'d> {
    pub(crate) fn new(mut disk: Inspector<'d>, pool: Pool, request: &Request) -> Result<Self> {
        let excluded =
            Patterns::from_lines(&Vec::from_iter(request.exclude.iter().map(|line| line.clone().into_bytes())));
        let excluded = excluded.map_err(|problem| std::io::Error::new(std::io::ErrorKind::InvalidInput, problem))?;
        let scratch = &pool.library.scratch;
        let (draft, rescues, removed) = (Draft::new(scratch, &mut disk)?, Rescues::new(scratch), Removed::new(scratch));
        Ok(Workbench {
            draft,
            disk,
            pool,
            conflicts: Conflicts::default(),
            rescues,
            restored_in_git: Vec::new(),
            stranded_heads: Vec::new(),
            removed,
            excluded,
            merges: request.merge,
        })
    }

    /// Takes back what is in effect of entry `id` at or beneath `paths`. No paths means all.
    ///
    /// Returns the items that now count as taken back, unless there was nothing to take back.
    pub(crate) fn take_back(&mut self, ledger: &Ledger, id: u64, paths: &[PathBuf]) -> Result<Option<Items>> {
        let (row, library) = (ledger.row(id)?, self.pool.library.clone());
        let (entry, remaining) = (library.entry(id)?, row.remaining());
        entry.blame(entry.manifest.verify())?;
        let (selected, in_effect) = select::select(&entry, &remaining, paths)?;
        if selected.is_empty() {
            return Ok(None);
        }
        let mut nodes = vec![UNKNOWN; entry.manifest.end() as usize];
        nodes[0] = ROOT;
        let (left, undone, taken) =
            (State::new(&library, ledger, id, When::After), row.undone.clone(), selected.clone());
        let (differing, restored) = Default::default();
        let mut step = Step { bench: self, entry, left, undone, selected, taken, differing, nodes, restored };
        step.leave_excluded()?;
        if step.selected.is_empty() {
            return Ok(None);
        }
        let taken = step.run()?;
        Ok(Some(if in_effect.iter().all(|item| taken.has(item)) { remaining } else { taken.ranges() }))
    }

    fn remove(&mut self, node: NodeId) -> Result<()> {
        self.removed.add(self.draft.facts(node)?.identity, node)?;
        self.draft.detach(node)
    }

    pub(crate) fn conflict_at(&mut self, node: NodeId, problem: Problem) -> Result<()> {
        self.draft.path(node).map(|path| self.conflicts.add(path, problem))
    }
}

impl Step<'_, '_> {
    fn run(mut self) -> Result<Flags> {
        let repositories = self.guard_repositories()?;
        self.leave_unfitting_parts()?;
        self.guard_journals()?;
        // The items' paths are those of the state that the entry left, so all are looked up before anything moves.
        self.check_seals()?;
        let with_directories = self.with_their_directories()?;
        self.find_strangers()?;
        let unborn = self.unborn_heads(&repositories)?;
        self.take_out()?;
        self.put_all_back(&with_directories)?;
        self.check_heads(&repositories, &unborn)?;
        self.note_restored_in(&repositories)?;
        Ok(self.taken)
    }

    /// Runs `visit` on each selected item, by number.
    fn for_each_selected(&mut self, mut visit: impl FnMut(&mut Self, u32, &Item) -> Result<()>) -> Result<()> {
        let entry = self.entry.clone();
        entry.items().try_for_each(|row| match row? {
            (number, item) if self.selected.has(number) => visit(self, number, &item),
            _ => Ok(()),
        })
    }

    /// Takes an item out of the step, so that it stays in effect.
    fn leave(&mut self, number: u32, problem: Problem) -> Result<()> {
        self.selected.remove(number);
        self.taken.remove(number);
        self.conflict(number, problem)
    }

    /// The node of an item that has been looked for.
    fn node(&self, number: u32) -> Option<NodeId> {
        Some(self.nodes[number as usize]).filter(|&node| node < ABSENT)
    }

    fn set_node(&mut self, number: u32, node: Option<NodeId>) {
        self.nodes[number as usize] = node.unwrap_or(ABSENT);
    }

    /// Where an item should be now.
    fn spot<'i>(&self, number: u32, item: &'i Item) -> Option<&'i Spot> {
        item.spot(if self.undone.contains(&number) { When::Before } else { When::After })
    }

    /// What is where the item should be now. Directories on the way are looked up first.
    fn find(&mut self, number: u32) -> Result<Option<NodeId>> {
        let (mut way, mut next, mut node) = (Vec::new(), Some(number), None);
        while let Some(number) = next.take().filter(|_| way.len() <= self.nodes.len()) {
            if *self.nodes.get(number as usize).ok_or_else(|| crate::Error::unreadable(self.entry.id))? != UNKNOWN {
                node = self.node(number);
                break;
            }
            let item = self.entry.item(number)?;
            next = self.spot(number, &item).map(|spot| spot.parent);
            way.push((number, item));
        }
        for (number, item) in way.into_iter().rev() {
            let (spot, Workbench { draft, disk, .. }) = (self.spot(number, &item), &mut *self.bench);
            let child =
                |(spot, dir): (&Spot, _)| draft.child(disk, dir, &spot.name, Hashing::UnlessLike(&item.object.after));
            node = spot.zip(node).map_or(Ok(None), child)?;
            self.set_node(number, node);
        }
        Ok(node)
    }

    fn conflict(&mut self, number: u32, problem: Problem) -> Result<()> {
        self.entry.shown_path(number).map(|path| self.bench.conflicts.add(path, problem))
    }
}
