//! Keeping what is known of paths in the root up to date across the transaction's renames.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};

/// Moves the entries of `known` at and beneath each first path to the second, all at once.
pub fn follow<T>(known: &mut BTreeMap<PathBuf, T>, moves: &[(&Path, &Path)]) {
    let mut arrivals = Vec::new();
    for &(from, to) in moves {
        let after = known.range::<Path, _>((Bound::Included(from), Bound::Unbounded));
        let within: Vec<_> = after.map(|(now, _)| now.clone()).take_while(|now| now.starts_with(from)).collect();
        arrivals.extend(within.iter().filter_map(|now| Some((rebased(now, from, to), known.remove(now)?))));
    }
    known.extend(arrivals);
}

/// `path`, which is `old` or lies beneath it, with `new` in the place of that.
pub fn rebased(path: &Path, old: &Path, new: &Path) -> PathBuf {
    new.components().chain(path.components().skip(old.components().count())).collect()
}
