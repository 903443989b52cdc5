//! The list of changes, a line each. It tells an edit from a change of metadata, and from a new mtime alone.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use undo_rpc::reply::{Change, ChangeKind};

use super::compare::{self, Aspect};
use super::pairs::listed_path;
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
    comparison: &dyn Comparison,
    selection: &Selection,
    as_json: bool,
    screen: &mut Screen,
) -> Result<()> {
    let changes = comparison.changes()?;
    let mut states = States {
        before: Finder::new(comparison.before()),
        after: Finder::new(comparison.after()),
        renames: Renames::new(&changes),
    };
    let mut entries = Vec::new();
    for change in changes {
        if selection.is_everything() || states.is_selected(&change, selection)? {
            let differs = match change.change {
                ChangeKind::Modified => Some(states.differences(&change)?),
                ChangeKind::Renamed if as_json => Some(states.differences(&change)?),
                _ => None,
            };
            entries.push(Entry { change, differs });
        }
    }
    if as_json {
        return Ok(screen.json(&json!({ "changes": entries }))?);
    }
    for Entry { change, differs } in entries {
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
        screen.line(PLAIN, names(&change))?;
    }
    Ok(())
}

struct States<'a> {
    before: Finder<'a>,
    after: Finder<'a>,
    renames: Renames,
}

impl States<'_> {
    fn differences(&mut self, change: &Change) -> Result<Vec<Aspect>> {
        let path = listed_path(&change.path);
        match (self.before.find(&self.renames.old_path(&path))?, self.after.find(&path)?) {
            (Some(old), Some(new)) => compare::aspects(&old, &new),
            // One object was removed from this path, and another added to a directory that has moved here.
            _ => Ok(vec![Aspect::Content]),
        }
    }

    /// Whether the change is to a selected path, or adds, removes or moves a directory that holds one.
    fn is_selected(&mut self, change: &Change, selection: &Selection) -> Result<bool> {
        for path in change.from.iter().chain([&change.path]).map(listed_path) {
            let (old, new) = (self.before.find(&path)?, self.after.find(&path)?);
            let is_included = |version: &Option<Version>| version.as_ref().is_some_and(|it| selection.includes(it));
            if is_included(&old) || is_included(&new) {
                return Ok(true);
            } else if old.zip(new).is_some_and(|(old, new)| old.is_same_object(&new)) {
                continue;
            }
            for wanted in selection.wanted_beneath(&path) {
                if is_included(&self.before.find(wanted)?) || is_included(&self.after.find(wanted)?) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

/// Finds the old path of an object that was renamed, or that lies beneath a renamed directory.
struct Renames {
    /// From each new path to the old one.
    origins: HashMap<PathBuf, PathBuf>,
    /// The lengths of those new paths. Hashing every ancestor of a deep path would take the square of its length.
    lengths: HashSet<usize>,
}

impl Renames {
    fn new(changes: &[Change]) -> Renames {
        let origin = |change: &Change| Some((listed_path(&change.path), listed_path(change.from.as_ref()?)));
        let origins: HashMap<_, _> = changes.iter().filter_map(origin).collect();
        Renames { lengths: origins.keys().map(|path| path.as_os_str().len()).collect(), origins }
    }

    fn old_path(&self, path: &Path) -> PathBuf {
        let mut candidates = path.ancestors().filter(|dir| self.lengths.contains(&dir.as_os_str().len()));
        let moved = |dir| Some(self.origins.get(dir)?.iter().chain(path.strip_prefix(dir).ok()?).collect());
        candidates.find_map(moved).unwrap_or_else(|| path.into())
    }
}
