//! The list of changes, a line each. It tells an edit from a change of metadata, and from a new mtime alone.

use serde::Serialize;
use serde_json::json;
use undo_screen::{PLAIN, Screen, shown_path};
use undo_state::{Bytes, Change, ChangeKind};

use crate::compare::{self, Aspect};
use crate::version::Finder;
use crate::{Comparison, Difference, Result, Selection, Version};

/// The word for a kind of change, in text and in JSON.
pub fn verb(kind: &ChangeKind) -> &'static str {
    match kind {
        ChangeKind::Added => "added",
        ChangeKind::Removed => "removed",
        ChangeKind::Modified => "modified",
        ChangeKind::Renamed(_) => "renamed",
    }
}

/// The change's path, or both paths of a rename.
pub fn names(change: &Change) -> String {
    let from = moved_from(change).map(|from| format!("{} -> ", shown_path(from)));
    from.unwrap_or_default() + &shown_path(&change.path)
}

fn moved_from(change: &Change) -> Option<&std::path::Path> {
    if let ChangeKind::Renamed(from) = &change.kind { Some(from) } else { None }
}

#[derive(Serialize)]
struct JsonEntry {
    path: Bytes,
    change: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<Bytes>,
    /// For a change that has both an old and a new version.
    #[serde(skip_serializing_if = "Option::is_none")]
    differs: Option<Vec<Aspect>>,
}

pub(crate) fn print(
    comparison: &Comparison,
    differences: impl Iterator<Item = Result<Difference>>,
    selection: &Selection,
    as_json: bool,
    screen: &mut Screen,
) -> Result<()> {
    let mut finders = [Finder::new(comparison.before), Finder::new(comparison.after)];
    let mut entry_of = |mut difference: Difference| -> Result<_> {
        let versions = comparison.versions(&mut difference);
        if !selection.is_everything() && !is_selected(&versions, &mut finders, selection)? {
            return Ok(None);
        }
        let differs = match versions {
            [Some(old), Some(new)] if as_json || difference.change.kind == ChangeKind::Modified => {
                Some(compare::aspects(&old, &new, difference.same_bytes)?)
            }
            _ => None,
        };
        Ok(Some((difference.change, differs)))
    };
    let mut entries = differences.filter_map(|difference| difference.and_then(&mut entry_of).transpose());
    if as_json {
        let to_json = |(change, differs): (Change, _)| {
            let (path, from) = (Bytes::from(&*change.path), moved_from(&change).map(Into::into));
            json!(JsonEntry { path, change: verb(&change.kind), from, differs })
        };
        return screen.json_list("changes", entries.map(|entry| entry.map(to_json)), &json!({}));
    }
    entries.try_for_each(|entry| entry.and_then(|(change, differs)| print_line(&change, differs.as_deref(), screen)))
}

fn print_line(change: &Change, differs: Option<&[Aspect]>, screen: &mut Screen) -> Result<()> {
    let is_metadata = |aspect: &Aspect| !matches!(aspect, Aspect::Type | Aspect::Content | Aspect::ContentNotKept);
    let (style, verb) = match (&change.kind, differs) {
        (_, Some([] | [Aspect::Mtime])) => (undo_screen::REMARK, "touched"),
        (_, Some(aspects)) if aspects.iter().all(is_metadata) => (undo_screen::MODIFIED, "metadata"),
        (kind @ ChangeKind::Added, _) => (undo_screen::ADDED, verb(kind)),
        (kind @ ChangeKind::Removed, _) => (undo_screen::REMOVED, verb(kind)),
        (kind @ ChangeKind::Modified, _) => (undo_screen::MODIFIED, verb(kind)),
        (kind @ ChangeKind::Renamed(_), _) => (undo_screen::POSITION, verb(kind)),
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
