//! The changes of a comparison as pairs of an old and a new version, for a patch or its counts.

use std::path::Path;

use crate::Result;
use undo_state::ChangeKind;

use crate::selection::Selection;
use crate::{Comparison, Difference, Version};

/// What became of one name of one object. The two versions of a `Changed` are of the same type.
pub(crate) enum Pair<'a> {
    Removed(Version<'a>),
    Added(Version<'a>),
    /// Edited, renamed or both. `same_bytes` is given if it is known without reading them.
    Changed {
        old: Version<'a>,
        new: Version<'a>,
        same_bytes: Option<bool>,
    },
}

impl<'a> Pair<'a> {
    pub(crate) fn before(&self) -> Option<&Version<'a>> {
        match self {
            Pair::Removed(old) | Pair::Changed { old, .. } => Some(old),
            Pair::Added(_) => None,
        }
    }

    pub(crate) fn after(&self) -> Option<&Version<'a>> {
        match self {
            Pair::Added(new) | Pair::Changed { new, .. } => Some(new),
            Pair::Removed(_) => None,
        }
    }

    /// The new version, or the old one if there is no other.
    pub(crate) fn latest(&self) -> &Version<'a> {
        match self {
            Pair::Removed(version) | Pair::Added(version) | Pair::Changed { new: version, .. } => version,
        }
    }

    pub(crate) fn has_new_mtime(&self) -> bool {
        self.before().is_some_and(|old| old.stat.mtime != self.latest().stat.mtime)
    }

    /// The old path, if the object has moved.
    pub(crate) fn moved_from(&self) -> Option<&Path> {
        self.before().map(|old| &*old.path).filter(|old| *old != self.latest().path)
    }
}

/// The selected pairs, by path. At one path a removal comes first, which `git apply` requires.
///
/// A change that `must_split`, or a rename across the edge of the selection, is a removal and an addition.
pub(crate) fn pairs<'a>(
    comparison: &Comparison<'a>,
    changes: impl Iterator<Item = Result<Difference>>,
    selection: &Selection,
    must_split: fn(&Version, &Version) -> bool,
) -> impl Iterator<Item = Result<Pair<'a>>> {
    let of_change = move |mut change: Difference| {
        let [old, new] = comparison.versions(&mut change).map(|it| it.filter(|version| selection.includes(version)));
        match (change.change.kind, old, new) {
            // The object has moved, and the change at its new path stands for both.
            (ChangeKind::Removed, Some(old), Some(new)) if !must_split(&old, &new) => [None, None],
            (ChangeKind::Removed, old, _) => [old.map(Pair::Removed), None],
            (_, Some(old), Some(new)) if !must_split(&old, &new) => {
                [Some(Pair::Changed { old, new, same_bytes: change.same_bytes }), None]
            }
            (ChangeKind::Modified, old, new) => [old.map(Pair::Removed), new.map(Pair::Added)],
            (_, _, new) => [new.map(Pair::Added), None],
        }
    };
    changes
        .flat_map(move |change| match change {
            Ok(change) => of_change(change).map(|pair| pair.map(Ok)),
            Err(error) => [Some(Err(error)), None],
        })
        .flatten()
}
