//! Telling the store when a rollback must give restored files the present time.
//!
//! What a command builds in an excluded directory, or outside the root, outlasts its rollback. If the sources went back
//! to their old mtimes, make would take that output for up to date. The store must know before the first such change,
//! since the run may be killed at any time. Whether a path outside the root has really changed shows only at the end,
//! so the request is then withdrawn if none has.

use undo_fs::external;

use super::{Request, Served, Server};
use crate::Error;

/// Which mtimes the store has been asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mtimes {
    /// The old ones, whatever the command changes.
    AlwaysOld,
    /// The old ones, so far.
    Old,
    /// The present time, because the command may have changed a path outside the root.
    PresentForOutside,
    /// The present time, because of a change at an excluded path.
    PresentForExcluded,
}

impl Request<'_> {
    /// Call it before a change at an excluded path is let through.
    pub(super) fn before_excluded_change(&mut self) -> Served<()> {
        self.ask_for_mtimes(Mtimes::PresentForExcluded)
    }

    /// Call it once the edge has admitted a change outside the root, and before that is let through.
    pub(super) fn before_outside_change(&mut self) -> Served<()> {
        let is_due = self.scope.mtimes == Mtimes::Old && self.scope.edge.crossings.may_have_changes();
        if is_due { self.ask_for_mtimes(Mtimes::PresentForOutside) } else { Ok(()) }
    }

    fn ask_for_mtimes(&mut self, wanted: Mtimes) -> Served<()> {
        match self.scope.mtimes {
            Mtimes::AlwaysOld => return Ok(()),
            Mtimes::Old => self.ask(external::Request::KeepMtimes(false))?,
            Mtimes::PresentForOutside | Mtimes::PresentForExcluded => {}
        }
        self.scope.mtimes = wanted;
        Ok(())
    }
}

impl Server<'_> {
    /// Call it when the command has ended.
    pub(crate) fn settle_mtimes(&mut self) -> Result<(), Error> {
        if self.scope.mtimes != Mtimes::PresentForOutside || self.scope.edge.crossings.has_lasting_changes() {
            return Ok(());
        }
        self.txn.request(&external::Request::KeepMtimes(true)).map_err(|cause| Error::Transaction(cause.into()))
    }
}
