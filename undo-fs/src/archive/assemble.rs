//! Making a manifest of observations, which go by identity.
//!
//! Each observed name gives a *link* of an object on the side before, the side after, or both. A link is in the tree
//! on a side if its directory is. An object that has a link on both sides has stayed or moved; any other link is new
//! or gone. Nothing here touches the disk.

use foldhash::{HashMap, HashSet};

use super::gather::{Brief, Gathered, Name, Objects};
use super::{Item, Kept, Outcome, Spot};
use crate::format::key::{Id, PlaceBuf};

/// One name of one object.
struct Link {
    id: Id,
    place: PlaceBuf,
    /// Whether it is on the side before, and on the side after.
    sides: [bool; 2],
    /// How many objects were met before this one.
    rank: u32,
}

/// An object's names, on the side before and on the side after.
type Links = [Vec<PlaceBuf>; 2];

/// An item whose directories are still named by identity.
struct Draft {
    id: Id,
    places: [Option<PlaceBuf>; 2],
    /// For one that is gone, its name in a directory that is gone too.
    nested: Option<PlaceBuf>,
}

/// A manifest, and which of its shelf's names it needs.
pub(super) struct Assembled {
    pub(super) items: Vec<Item>,
    /// What the items name.
    pub(super) objects: Vec<(Id, Brief)>,
    /// Each path on the shelf that the entry keeps, and whether all beneath it stays too. A path may be repeated.
    pub(super) kept: Vec<(Vec<u8>, bool)>,
}

/// `stashed` gives the paths of an object's links on the shelf. `None` if the two sides are the same.
pub(super) fn assemble<'a, Paths: DoubleEndedIterator<Item = &'a [u8]> + ExactSizeIterator>(
    gathered: &mut Gathered,
    outcome: Outcome,
    stashed: impl Fn(Id) -> Paths,
) -> Option<Assembled> {
    let Gathered { slots, names, objects: observed } = gathered;
    let links = links([std::mem::take(slots), std::mem::take(names)], observed);
    let in_tree = [0, 1].map(|side| directories_in_tree(&links, side, observed));
    let mut drafts = vec![Draft { id: Id::ROOT, places: [None, None], nested: None }];
    let mut dirs_after: HashMap<Id, PlaceBuf> = HashMap::default();
    for links in links.chunk_by(|a, b| a.id == b.id) {
        let (id, on) = (links[0].id, |side: usize| {
            links.iter().filter(move |link| link.sides[side]).map(|link| link.place.clone())
        });
        if observed.is(id, |it| it.is_dir) {
            dirs_after.extend(on(1).next().map(|place| (id, place)));
        }
        let before = on(0).filter(|place| in_tree[0].contains(&place.dir)).collect();
        let (after, nested) = on(1).partition(|place| in_tree[1].contains(&place.dir));
        let removed = if outcome == Outcome::Committed { stashed(id).len() } else { 0 };
        pair(id, [before, after], nested, removed, &mut drafts);
    }
    drop(links);
    keep_changed_and_their_directories(&mut drafts, observed)?;

    let dirs = directories(&drafts, observed);
    let spot = |place: PlaceBuf| Some(Spot { parent: *dirs.get(&place.dir)? as u32, name: place.name.into() });
    let (mut items, mut objects, mut kept) = (Vec::with_capacity(drafts.len()), Vec::<(Id, Brief)>::new(), Vec::new());
    // Items get an object's links on the shelf from the last to the first, and any further items share the first.
    let mut given: HashMap<Id, usize> = HashMap::default();
    let mut on_shelf = |id: Id| {
        let mut paths = stashed(id);
        let from_end = match paths.len() {
            0 | 1 => 0,
            count => (*given.entry(id).and_modify(|given| *given += 1).or_default()).min(count - 1),
        };
        let path = paths.nth_back(from_end)?.to_vec();
        kept.push((path.clone(), outcome == Outcome::Committed && observed.is(id, |it| it.is_whole)));
        Some(path)
    };
    for Draft { id, places: [before, after], nested } in drafts {
        // An object's drafts are adjacent.
        if objects.last().is_none_or(|&(last, _)| last != id) {
            objects.push((id, *observed.briefs.get(&id)?));
        }
        let kept = match nested {
            _ if before.is_none() || after.is_some() => None,
            None => on_shelf(id).map(Kept::At),
            Some(place) if dirs.contains_key(&place.dir) => spot(place).map(Kept::In),
            Some(place) => through_unlisted(&place, &dirs_after, &mut on_shelf).map(Kept::At),
        };
        let root = || (id == Id::ROOT).then(|| Spot { parent: 0, name: Vec::new() });
        let [before, after] = [before, after].map(|place| place.map_or_else(root, spot));
        items.push(Item { object: objects.len() as u32 - 1, before, after, kept });
    }
    Some(Assembled { items, objects, kept })
}

/// Each object's links, with the objects in the order met. The first observation of each name counts.
fn links(names: [Vec<Name>; 2], observed: &Objects) -> Vec<Link> {
    let mut taken = HashSet::default();
    let is_first: Vec<bool> = names.iter().flatten().map(|(place, _)| taken.insert(place)).collect();
    drop(taken);
    let (mut links, mut met) = (Vec::new(), HashMap::<Id, (u32, [bool; 2])>::default());
    for ((place, occupants), _) in names.into_iter().flatten().zip(is_first).filter(|(_, is_first)| *is_first) {
        let different = if occupants[0] == occupants[1] { &occupants[..1] } else { &occupants };
        for &id in different.iter().flatten().filter(|_| observed.briefs.contains_key(&place.dir)) {
            let (Some(brief), rank) = (observed.briefs.get(&id), met.len() as u32) else { continue };
            let (rank, has_link) = met.entry(id).or_insert((rank, [false; 2]));
            // Another program's move can make a directory seem to have two names. Only the first on each side counts.
            let sides =
                [0, 1].map(|side| occupants[side] == Some(id) && !std::mem::replace(&mut has_link[side], brief.is_dir));
            links.push(Link { id, place: place.clone(), sides, rank: *rank });
        }
    }
    links.sort_by_key(|link| link.rank);
    links
}

/// The directories that the root leads to on one side.
fn directories_in_tree(links: &[Link], side: usize, observed: &Objects) -> HashSet<Id> {
    let mut children: HashMap<Id, Vec<Id>> = HashMap::default();
    for link in links.iter().filter(|link| link.sides[side] && observed.is(link.id, |it| it.is_dir)) {
        children.entry(link.place.dir).or_default().push(link.id);
    }
    let (mut reached, mut pending) = (HashSet::default(), vec![Id::ROOT]);
    while let Some(dir) = pending.pop() {
        if let Some(children) = children.remove(&dir) {
            pending.extend(children);
        }
        reached.insert(dir);
    }
    reached
}

/// Pairs an object's links before with its links after: first those that are the same name.
///
/// So many as were `removed` to the shelf stay unpaired. If an undo has taken one link from an entry and removed
/// another, that entry will need the second.
fn pair(id: Id, [mut before, mut after]: Links, mut nested: Vec<PlaceBuf>, removed: usize, drafts: &mut Vec<Draft>) {
    if before.len() > 1 || after.len() > 1 {
        let old: HashSet<PlaceBuf> = before.iter().cloned().collect();
        let stayed: Vec<PlaceBuf> = after.extract_if(.., |place| old.contains(place)).collect();
        let has_stayed: HashSet<&PlaceBuf> = stayed.iter().collect();
        before.retain(|place| !has_stayed.contains(place));
        drafts.extend(stayed.iter().map(|place| Draft {
            id,
            places: [Some(place.clone()), Some(place.clone())],
            nested: None,
        }));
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
        drafts.push(Draft { id, places, nested });
    }
}

/// Where each directory is among the drafts.
fn directories(drafts: &[Draft], observed: &Objects) -> HashMap<Id, usize> {
    drafts.iter().map(|draft| draft.id).zip(0..).filter(|&(id, _)| observed.is(id, |it| it.is_dir)).collect()
}

/// `None` if nothing has changed.
fn keep_changed_and_their_directories(drafts: &mut Vec<Draft>, observed: &Objects) -> Option<()> {
    let dirs = directories(drafts, observed);
    let is_changed = |draft: &Draft| draft.places[0] != draft.places[1] || observed.is(draft.id, |it| it.is_altered);
    let mut pending: Vec<usize> = (0..drafts.len()).filter(|&index| is_changed(&drafts[index])).collect();
    let mut is_needed = vec![false; drafts.len()];
    while let Some(next) = pending.pop() {
        if !std::mem::replace(&mut is_needed[next], true) {
            pending.extend(drafts[next].places.iter().flatten().filter_map(|place| dirs.get(&place.dir)));
        }
    }
    is_needed[0].then(|| {
        let mut is_needed = is_needed.into_iter();
        drafts.retain(|_| is_needed.next() == Some(true));
    })
}

/// The path on the shelf of a name in a directory that has no item, because the transaction made and removed it.
fn through_unlisted(
    place: &PlaceBuf,
    dirs: &HashMap<Id, PlaceBuf>,
    on_shelf: &mut impl FnMut(Id) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    let mut way = vec![place];
    while let Some(above) = dirs.get(&way.last()?.dir).filter(|_| way.len() <= dirs.len()) {
        way.push(above);
    }
    let top = on_shelf(way.last()?.dir)?;
    Some(way.iter().rev().fold(top, |path, place| [&path[..], b"/", &place.name].concat()))
}
