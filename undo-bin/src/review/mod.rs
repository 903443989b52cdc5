//! Showing how two states of the tree differ: as a list, as counts of lines, or as a patch.
//!
//! All of it is written against the traits in `state`, and knows nothing of where the states come from. `held`
//! implements them for a held transaction, and `entry` for an entry of history.

mod compare;
pub(crate) mod entry;
pub(crate) mod held;
mod lines;
mod list;
mod pairs;
mod patch;
mod selection;
mod stat;
pub(crate) mod state;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Result;

use crate::args::Review;
use crate::screen::{PLAIN, Screen};
use selection::Selection;
use state::Comparison;

/// Shows `comparison` in the form that `flags` ask for. `root` is what their paths are resolved against.
pub(crate) fn show(
    comparison: &dyn Comparison,
    root: &Path,
    flags: &Review,
    as_json: bool,
    screen: &mut Screen,
) -> Result<()> {
    let selection = Selection::new(root, &flags.paths, &flags.exclude)?;
    if flags.stat || flags.patch {
        let pairs = pairs::find(comparison, &selection)?;
        if flags.stat {
            stat::print(&pairs, as_json, screen)?;
        }
        if flags.stat && flags.patch && !pairs.is_empty() {
            screen.line(PLAIN, "")?;
        }
        if flags.patch {
            patch::print(pairs, flags.binary, screen)?;
        }
    } else {
        list::print(comparison, &selection, as_json, screen)?;
    }
    Ok(screen.flush()?)
}
