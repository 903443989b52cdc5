//! The list of changes, a line each. It tells an edit from a change of metadata, and from a new mtime alone.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use undo_rpc::reply::{Change, ChangeKind};

use super::Changes;
use super::compare::{self, Aspect};
use super::selection::Selection;
use super::state::{Comparison, Finder, Version};
use crate::changes::{names, verb};
use crate::screen::{self, PLAIN, Screen};

#[derive(Serialize)]
struct Entry {
    #[serde(flatten)]
    change: Change,
    /// For a change that has both an old and a new version.
    #[serde(skip_serializing_if = "Option::is_none")]
    differs: Option<Vec<Aspect>>,
}

pub(super) fn print(
    comparison: &Comparison,
    changes: Changes,
    selection: &Selection,
    as_json: bool,
    screen: &mut Screen,
) -> Result<()> {
    let mut finders = [Finder::new(&*comparison.before), Finder::new(&*comparison.after)];
    let mut entry_of = |mut change: Change| {
        let versions = comparison.versions(&mut change);
        if !selection.is_everything() && !is_selected(&versions, &mut finders, selection)? {
            return Ok(None);
        }
        let differs = match (versions, change.same_bytes.take()) {
            ([Some(old), Some(new)], same_bytes) if as_json || change.change == ChangeKind::Modified => {
                Some(compare::aspects(&old, &new, same_bytes)?)
            }
            _ => None,
        };
        anyhow::Ok(Some(Entry { change, differs }))
    };
    let mut entries = changes.filter_map(|change| change.and_then(&mut entry_of).transpose());
    if as_json {
        return screen.json_list("changes", entries.map(|entry| Ok(json!(entry?))), &json!({}));
    }
    entries.try_for_each(|entry| print_line(&entry?, screen))
}

fn print_line(Entry { change, differs }: &Entry, screen: &mut Screen) -> Result<()> {
    let is_metadata = |aspect: &Aspect| !matches!(aspect, Aspect::Type | Aspect::Content | Aspect::ContentNotKept);
    let (style, verb) = match (change.change, differs.as_deref()) {
        (_, Some([] | [Aspect::Mtime])) => (screen::REMARK, "touched"),
        (_, Some(aspects)) if aspects.iter().all(is_metadata) => (screen::MODIFIED, "metadata"),
        (kind @ ChangeKind::Added, _) => (screen::ADDED, verb(kind)),
        (kind @ ChangeKind::Removed, _) => (screen::REMOVED, verb(kind)),
        (kind @ ChangeKind::Modified, _) => (screen::MODIFIED, verb(kind)),
        (kind @ ChangeKind::Renamed, _) => (screen::POSITION, verb(kind)),
    };
    screen.write(style, format!("{verb:<9}"))?;
    Ok(screen.line(PLAIN, names(change))?)
}

/// Whether a change is to a selected path, or adds, removes or moves a directory that holds one.
fn is_selected(versions: &[Option<Version>; 2], finders: &mut [Finder; 2], selection: &Selection) -> Result<bool> {
    let stays = matches!(versions, [Some(old), Some(new)] if old.is_same_object(new) && old.path == new.path);
    for (version, finder) in versions.iter().zip(finders) {
        let Some(version) = version else { continue };
        if selection.includes(version) {
            return Ok(true);
        }
        for wanted in selection.wanted_beneath(&version.path).filter(|_| !stays) {
            if finder.find(wanted)?.is_some_and(|found| selection.includes(&found)) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
