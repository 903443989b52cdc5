//! What a manifest comes to path by path, as `diff` and `log` say it.

use std::path::PathBuf;

use foldhash::{HashMap, HashSet};

use super::manifest::top_down;
use super::{Counts, Item, Manifest, Outcome, Spot};
use crate::{Change, ChangeKind};

impl Manifest {
    /// What the transaction did, as `diff` says it, by path.
    pub fn changes(&self, outcome: Outcome) -> Vec<Change> {
        let (old, new) = sides(outcome);
        let path = |item, side| self.path(item, side).filter(|path| *path != PathBuf::new()).unwrap_or(".".into());
        let change = |(item, kind)| match kind {
            Kind::Added => Change { path: path(item, new), kind: ChangeKind::Added },
            Kind::Modified => Change { path: path(item, new), kind: ChangeKind::Modified },
            Kind::Renamed => Change { path: path(item, new), kind: ChangeKind::Renamed(path(item, old)) },
            Kind::Removed => Change { path: path(item, old), kind: ChangeKind::Removed },
        };
        let kinds = kinds(&self.items, |object| self.objects[object as usize].before.is_some(), outcome);
        let mut changes: Vec<Change> = kinds.into_iter().map(change).collect();
        changes.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        changes
    }
}

/// `is_altered` says whether the object of that number was changed in place.
pub(super) fn counts(items: &[Item], is_altered: impl Fn(u32) -> bool, outcome: Outcome) -> Counts {
    let kinds = kinds(items, is_altered, outcome);
    let count = |wanted| kinds.iter().filter(|(_, kind)| *kind == wanted).count() as u64;
    let [added, modified, renamed, removed] = [Kind::Added, Kind::Modified, Kind::Renamed, Kind::Removed].map(count);
    Counts { added, modified, renamed, removed }
}

/// One change for each path. Paths are numbered rather than spelt out, since a tree can be very deep.
fn kinds(items: &[Item], is_altered: impl Fn(u32) -> bool, outcome: Outcome) -> Vec<(usize, Kind)> {
    let mut numbers: HashMap<(usize, &[u8]), usize> = HashMap::default();
    let (old, new) = sides(outcome);
    let [old_paths, new_paths] = [old, new].map(|side| {
        let mut paths = vec![0; items.len()];
        for (index, spot) in
            top_down(items, side).into_iter().skip(1).filter_map(|i| Some((i, side(&items[i]).as_ref()?)))
        {
            let next = numbers.len() + 1;
            paths[index] = *numbers.entry((paths[spot.parent as usize], &spot.name)).or_insert(next);
        }
        paths
    });
    let changed = || items.iter().enumerate().filter(|(_, item)| item.before != item.after || is_altered(item.object));
    let mut by_path: HashMap<usize, (usize, Kind)> =
        changed().filter(|(_, item)| new(item).is_none()).map(|(i, _)| (old_paths[i], (i, Kind::Removed))).collect();
    let replaced_in_place: HashSet<&Spot> =
        changed().filter(|(_, item)| new(item).is_none()).filter_map(|(_, item)| old(item).as_ref()).collect();
    for (index, item, spot) in changed().filter_map(|(index, item)| Some((index, item, new(item).as_ref()?))) {
        let kind = match old(item) {
            Some(was) if was != spot && old_paths[index] != new_paths[index] => Kind::Renamed,
            None if !by_path.contains_key(&new_paths[index]) && !replaced_in_place.contains(spot) => Kind::Added,
            _ => Kind::Modified,
        };
        by_path.insert(new_paths[index], (index, kind));
    }
    // In a renamed directory, a replaced file has one path before and another after.
    let refilled: HashSet<&Spot> = changed().filter_map(|(_, item)| new(item).as_ref()).collect();
    let is_refilled = |index: usize| old(&items[index]).as_ref().is_some_and(|spot| refilled.contains(spot));
    by_path.into_values().filter(|&(index, kind)| kind != Kind::Removed || !is_refilled(index)).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Added,
    Modified,
    Renamed,
    Removed,
}

type Side = fn(&Item) -> &Option<Spot>;

/// The state that the transaction found, and the one that it made.
fn sides(outcome: Outcome) -> (Side, Side) {
    let (before, after): (Side, Side) = (|item| &item.before, |item| &item.after);
    if outcome == Outcome::Committed { (before, after) } else { (after, before) }
}
