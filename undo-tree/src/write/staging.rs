//! Making the file of a lone `put` or `create` outside the latch, while other threads wait for that.
//!
//! Making a file takes about as long as all the rest that the operation does under the latch. So the plan only says
//! which file it wants, and is made again once that exists. The directory cannot change what a new file inherits
//! meanwhile, since the first plan has taken an intention lock on it.

use std::cell::Cell;

use undo_disk::{Handle, Id, Obj};

use super::planner::Planner;
use crate::Result;

/// How far the file has got. Each variant that has a directory also has a mode.
#[derive(Default)]
pub(super) enum Staging {
    /// The plan makes the file itself.
    #[default]
    Off,
    Allowed,
    Wanted(Obj, u32),
    Made(Id, u32, Handle),
}

impl Staging {
    /// Makes the file if the plan wants one, and returns whether it did. After a failure the next plan makes the file
    /// itself, and so meets the error in its turn.
    pub(super) fn advance(this: &Cell<Staging>) -> bool {
        let Staging::Wanted(dir, mode) = this.take() else { return false };
        this.set(dir.node.make_file(mode).map_or(Staging::Off, |file| Staging::Made(dir.id(), mode, file)));
        true
    }
}

impl Planner<'_> {
    /// Whether the plan is to end here, and be made again with a new file in `dir`.
    pub(super) fn awaits_file(&self, dir: &Obj, mode: u32) -> bool {
        let Some(staging) = self.staging else { return false };
        let (awaits, next) = match staging.take() {
            Staging::Allowed if self.plan.has_waiters() && !self.plan.is_blocked() => {
                (true, Staging::Wanted(dir.clone(), mode))
            }
            other => (false, other),
        };
        staging.set(next);
        awaits
    }

    /// A file in `dir` that has no name yet.
    pub(super) fn new_file(&self, dir: &Obj, mode: u32) -> Result<Handle> {
        match self.staging.map(Cell::take) {
            Some(Staging::Made(id, has, file)) if (id, has) == (dir.id(), mode) => Ok(file),
            _ => Ok(dir.node.make_file(mode)?),
        }
    }
}
