//! Showing how two states of the tree differ: as a list, as counts of lines, or as a patch.
//!
//! The changes come as a stream, sorted by path, and none is kept in memory. The bytes are read through the trait in
//! `state`, which `held` implements for a held transaction, and `entry` for an entry of history.

mod compare;
pub(crate) mod entry;
pub(crate) mod held;
mod lines;
mod list;
mod pair;
mod patch;
mod selection;
mod stat;
pub(crate) mod state;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Result;
use undo_rpc::reply::Change;
use undo_rpc::{Bytes, Detail};

use crate::args::Review;
use crate::screen::Screen;
use selection::Selection;
use state::Comparison;

/// A stream of changes, sorted by path.
pub(crate) type Changes<'a> = Box<dyn Iterator<Item = Result<Change>> + 'a>;

/// Gives the changes between two states, as [`undo_rpc::Client::changes`] does.
pub(crate) trait Source {
    fn changes(&mut self, detail: Detail, paths: Vec<Bytes>) -> Changes<'_>;
}

/// Shows `comparison` in the form that `flags` ask for. `root` is what their paths are resolved against.
pub(crate) fn show(
    comparison: &Comparison,
    source: &mut dyn Source,
    root: &Path,
    flags: &Review,
    as_json: bool,
    screen: &mut Screen,
) -> Result<()> {
    let selection = Selection::new(root, &flags.paths, &flags.exclude)?;
    if flags.stat {
        let changes = source.changes(Detail::Expanded, selection.on_the_wire());
        let has_rows = stat::print(pair::pairs(comparison, changes, &selection, |_, _| false), as_json, screen)?;
        if has_rows && flags.patch {
            screen.line(crate::screen::PLAIN, "")?;
        }
    }
    if flags.patch {
        let changes = source.changes(Detail::Expanded, selection.on_the_wire());
        patch::print(pair::pairs(comparison, changes, &selection, patch::must_be_split), flags.binary, screen)?;
    } else if !flags.stat {
        list::print(comparison, source.changes(Detail::Versions, Vec::new()), &selection, as_json, screen)?;
    }
    Ok(screen.flush()?)
}
