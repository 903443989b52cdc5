//! Deciding which of an object's links have stayed, moved, come or gone.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use undo_disk::PlaceBuf;

/// What became of one link.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Pair {
    /// Its place in the tree before, and after.
    pub places: [Option<PlaceBuf>; 2],
    /// For a link that is gone, its name in a directory that is gone too.
    pub nested: Option<PlaceBuf>,
}

impl Pair {
    pub(crate) fn is_gone(&self) -> bool {
        matches!(self.places, [Some(_), None])
    }
}

/// Pairs an object's links before with its links after: first those that are the same name. `nested` are its names in
/// directories that have left the tree.
///
/// `removed` links went to the shelf, and that many stay unpaired instead of counting as moves. If an undo has taken
/// one link from an entry and removed another, that entry will need the second.
pub(crate) fn pair(
    [mut before, mut after]: [Vec<PlaceBuf>; 2],
    mut nested: Vec<PlaceBuf>,
    removed: usize,
) -> Vec<Pair> {
    let mut pairs = Vec::new();
    if before.len() > 1 || after.len() > 1 {
        let old: HashSet<PlaceBuf> = before.iter().cloned().collect();
        let stayed: Vec<PlaceBuf> = after.extract_if(.., |place| old.contains(place)).collect();
        let has_stayed: HashSet<&PlaceBuf> = stayed.iter().collect();
        before.retain(|place| !has_stayed.contains(place));
        pairs.extend(
            stayed.iter().map(|place| Pair { places: [Some(place.clone()), Some(place.clone())], nested: None }),
        );
    }
    // A name that went with its directory is kept there, so it is the last to be taken for a move.
    let went_along: HashSet<PlaceBuf> = nested.iter().cloned().collect();
    before.sort_by_key(|place| !went_along.contains(place));
    let had: HashSet<PlaceBuf> = if nested.is_empty() { HashSet::default() } else { before.iter().cloned().collect() };
    nested.retain(|place| !had.contains(place));
    let mut moves = before.len().saturating_sub(removed + nested.len() + went_along.intersection(&had).count());
    while !before.is_empty() || !after.is_empty() {
        let is_move = moves > 0 || before.is_empty() || before.last() == after.last();
        let places = [before.pop(), if is_move { after.pop() } else { None }];
        moves = moves.saturating_sub(1);
        let nested = match &places {
            [Some(place), None] if went_along.contains(place) => Some(place.clone()),
            [Some(_), None] => nested.pop(),
            _ => None,
        };
        pairs.push(Pair { places, nested });
    }
    pairs
}
