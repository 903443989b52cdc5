//! Telling the store which files are the outputs of a build, and so keep their mtimes when they are undone.
//!
//! The first process that makes or writes a file decides. So `make && strip app` leaves an output, and a source that
//! the command has edited stays a source whatever a build then does to it.

use rustix::fs::FileType;
use undo_fs::external::{self, Failure};

use super::{Request, Served};
use crate::stat::Stat;

impl Request<'_> {
    /// Finds out whether the caller is part of a build. Call it before a call's first change, so that a failure fails
    /// only that call.
    pub(super) fn identify_caller(&mut self) -> Served<()> {
        self.is_build = self.scope.builds.include(self.caller)?;
        Ok(())
    }

    /// Call it before the request that lets the caller write `file`, so that both reach the log together.
    pub(super) fn note_if_built(&mut self, file: &Stat) -> Result<(), Failure> {
        if self.is_build && file.kind == FileType::RegularFile {
            self.txn.request(&external::Request::Built(file.identity()))?;
        }
        Ok(())
    }

    /// Call it before some of the bytes of the older `file` are exposed.
    pub(super) fn note_writer(&mut self, file: &Stat) -> Served<()> {
        if !self.saved.get(file).has_writer {
            self.identify_caller()?;
            self.note_if_built(file)?;
            self.saved.get_mut(file).has_writer = true;
        }
        Ok(())
    }
}
