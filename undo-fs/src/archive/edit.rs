//! The changes that take things out of entries. They are logged like any other, so a rollback puts them back there.

use std::ops::Range;
use std::path::PathBuf;

use undo_format::key::Role;
use undo_tree::write::Plannable;
use undo_tree::write::planner::{Cursor, Planned, Planner};

use crate::{Error, Op, RenameFlag};

/// One change for [`crate::Transaction::edit`]. Its [paths](super#paths) may lie in entries, and have no limit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Edit {
    /// An ordinary operation.
    Apply(Op),
    /// Moves something from an entry into the tree. If the transaction is kept, all beneath it counts as new.
    Import { from: PathBuf, to: PathBuf, flag: RenameFlag },
    /// Makes a range of a file a hole. The file's length stays.
    PunchHole { path: PathBuf, range: Range<u64> },
}

impl Plannable for Edit {
    const IS_EXTERNAL: bool = false;

    fn plan<'o>(&'o self, planner: &Planner, cursor: &mut Cursor) -> Planned<'o> {
        planner.reaches_archive.set(true);
        match self {
            Edit::Apply(op) => planner.plan(op, cursor),
            Edit::Import { from, to, flag } => {
                let from = planner.resolve(from)?;
                if let Some(dir) = from.found.as_ref().filter(|obj| obj.is_dir()) {
                    planner.lock_intention(dir.id(), Role::Whole, dir.trail.place())?;
                }
                planner.rename(from, to, *flag)
            }
            Edit::PunchHole { path, range } => {
                planner.punch_hole(planner.resolve(path)?.regular_file()?, range.clone(), cursor)
            }
        }
    }

    fn blame(&self, index: usize, cause: Error) -> Error {
        match self {
            Edit::Apply(op) => op.blame(index, cause),
            Edit::Import { to: path, .. } | Edit::PunchHole { path, .. } => cause.at(path),
        }
    }
}
