//! Deleting a link that another process has made in this transaction, in place of stashing it.
//!
//! The records are those of any removal. An abort restores only first images, and none of those needs such a link.

use undo_disk::{Id, Obj, Place};

use crate::Result;
use crate::write::planner::Planner;
use crate::write::step::Step;

impl Planner<'_> {
    /// The step that deletes the link of `file` which `step` would stash, or else `step` itself.
    pub(super) fn discarding<'o>(&self, step: Step<'o>, file: Id) -> Result<Step<'o>> {
        let is_disposable = |obj: &Obj, place| Ok::<_, crate::Error>(obj.id() == file && self.is_spare(obj, place)?);
        Ok(match step {
            Step::Remove { dir, obj } if is_disposable(&obj, dir.slot(&obj.trail.name))? => Step::Delete { dir, obj },
            Step::Rename { from, to, swaps: false } | Step::Supplant { from, to }
                if to.found.as_ref().map_or(Ok(false), |old| is_disposable(old, to.place()))? =>
            {
                Step::Overwrite { from, to }
            }
            step => step,
        })
    }

    /// Whether undo can do without the link of `obj` at `place`.
    fn is_spare(&self, obj: &Obj, place: Place) -> Result<bool> {
        // A rollback to a savepoint retraces each step, and so needs every link.
        if obj.is_dir() || self.plan.has_savepoint() {
            return Ok(false);
        }
        let has_come_here = || Ok(self.tree.log.first_occupant(place)?.is_some_and(|first| first != Some(obj.id())));
        if self.is_fresh(obj.id())? { Ok(true) } else { has_come_here().map(|has| has && obj.stat.nlink > 1) }
    }
}
