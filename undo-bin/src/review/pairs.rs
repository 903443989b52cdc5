//! From a list of changes to every object that they touch, each with its old and its new version.
//!
//! The list may name a removed or renamed directory once, but a patch must name every file in it. So the list serves only
//! to say where to look. Where both states have the same directory at a listed path, the directory alone is taken,
//! because any change within it is listed too. Anywhere else, all that lies beneath the path is taken from both states.
//! Nothing is missed: wherever the states differ, the topmost name on the way whose object differs is in the list.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::Result;
use undo_rpc::Bytes;

use super::selection::Selection;
use super::state::{Comparison, Finder, Version};

/// What became of one name of one object. The two versions of a `Changed` are of the same type.
pub(super) enum Pair<'a> {
    Removed(Version<'a>),
    Added(Version<'a>),
    /// Edited, renamed or both. `may_be_edited` is false if the bytes are known to be the same.
    Changed {
        old: Version<'a>,
        new: Version<'a>,
        may_be_edited: bool,
    },
}

impl<'a> Pair<'a> {
    pub(super) fn before(&self) -> Option<&Version<'a>> {
        match self {
            Pair::Removed(old) | Pair::Changed { old, .. } => Some(old),
            Pair::Added(_) => None,
        }
    }

    pub(super) fn after(&self) -> Option<&Version<'a>> {
        match self {
            Pair::Added(new) | Pair::Changed { new, .. } => Some(new),
            Pair::Removed(_) => None,
        }
    }

    /// The new version, or the old one if there is no other.
    pub(super) fn latest(&self) -> &Version<'a> {
        match self {
            Pair::Removed(version) | Pair::Added(version) | Pair::Changed { new: version, .. } => version,
        }
    }

    pub(super) fn has_new_mtime(&self) -> bool {
        self.before().is_some_and(|old| old.stat.mtime != self.latest().stat.mtime)
    }

    /// The old path, if the object has moved.
    pub(super) fn moved_from(&self) -> Option<&Path> {
        self.before().map(|old| &*old.path).filter(|old| *old != self.latest().path)
    }
}

/// Sorts by path. At one path the removal comes first, which `git apply` requires.
pub(super) fn sort(pairs: &mut [Pair]) {
    pairs.sort_by(|a, b| (&a.latest().path, a.after().is_some()).cmp(&(&b.latest().path, b.after().is_some())));
}

/// A path of the list of changes, in which the root is ".".
pub(super) fn listed_path(path: &Bytes) -> PathBuf {
    if path.0 == b"." { PathBuf::new() } else { path.clone().into() }
}

/// The selected pairs, sorted. A rename across the edge of the selection counts as a removal or an addition.
pub(super) fn find<'a>(comparison: &'a dyn Comparison, selection: &Selection) -> Result<Vec<Pair<'a>>> {
    let changes = comparison.changes()?;
    let (mut before, mut after) = (Finder::new(comparison.before()), Finder::new(comparison.after()));
    let (mut old, mut new) = (Taken::default(), Taken::default());
    for path in changes.iter().flat_map(|change| change.from.iter().chain([&change.path])).map(listed_path) {
        let (was, is) = (before.find(&path)?, after.find(&path)?);
        let is_same = was.as_ref().zip(is.as_ref()).is_some_and(|(was, is)| was.is_same_object(is));
        for (taken, version) in [(&mut old, was), (&mut new, is)] {
            match version {
                Some(version) if is_same => taken.take(version, selection),
                Some(version) => taken.take_tree(version, selection)?,
                None => {}
            }
        }
    }
    let listed = changes.iter().map(|change| listed_path(&change.path)).collect();
    Ok(pair_up(old.versions, new.versions, &listed))
}

/// What has been taken from one state.
#[derive(Default)]
struct Taken<'a> {
    versions: BTreeMap<PathBuf, Version<'a>>,
    /// The directories whose contents are taken.
    walked: HashSet<PathBuf>,
}

impl<'a> Taken<'a> {
    fn take(&mut self, version: Version<'a>, selection: &Selection) {
        if selection.includes(&version) {
            self.versions.insert(version.path.clone(), version);
        }
    }

    fn take_tree(&mut self, top: Version<'a>, selection: &Selection) -> Result<()> {
        let mut pending = vec![top];
        while let Some(version) = pending.pop() {
            let matters = || selection.includes(&version) || selection.wanted_beneath(&version.path).next().is_some();
            if version.is_dir() && matters() && self.walked.insert(version.path.clone()) {
                pending.extend(version.children()?);
            }
            self.take(version, selection);
        }
        Ok(())
    }
}

/// Matches each new version with an old one: the same object at the same path, else the same object at another path,
/// else the file or symlink that it has replaced.
fn pair_up<'a>(
    mut old: BTreeMap<PathBuf, Version<'a>>,
    new: BTreeMap<PathBuf, Version<'a>>,
    listed: &HashSet<PathBuf>,
) -> Vec<Pair<'a>> {
    let mut pairs = Vec::new();
    let mut unmatched: Vec<Version> = new.into_values().collect();
    // Each round offers every unmatched version the old one at a path that `choose` picks.
    let mut round = |old: &mut BTreeMap<PathBuf, Version<'a>>,
                     choose: &mut dyn FnMut(&Version, Option<&Version>) -> Option<PathBuf>| {
        for new in std::mem::take(&mut unmatched) {
            match choose(&new, old.get(&new.path)).and_then(|path| old.remove(&path)) {
                Some(old) => {
                    // An edit is listed under one of the file's names, so a file with several must be compared.
                    let may_be_edited = listed.contains(&new.path) || !old.is_same_object(&new) || new.stat.nlink > 1;
                    pairs.push(Pair::Changed { old, new, may_be_edited });
                }
                None => unmatched.push(new),
            }
        }
    };
    round(&mut old, &mut |new, here| here.filter(|old| old.is_same_object(new)).map(|old| old.path.clone()));
    let mut paths_of: HashMap<String, VecDeque<PathBuf>> = HashMap::new();
    for version in old.values() {
        paths_of.entry(version.stat.ino.clone()).or_default().push_back(version.path.clone());
    }
    round(&mut old, &mut |new, _| paths_of.get_mut(&new.stat.ino)?.pop_front());
    round(&mut old, &mut |new, here| {
        here.filter(|old| old.stat.kind == new.stat.kind && !old.is_dir()).map(|old| old.path.clone())
    });
    pairs.extend(unmatched.into_iter().map(Pair::Added).chain(old.into_values().map(Pair::Removed)));
    sort(&mut pairs);
    pairs
}
