//! Making a manifest of observations, which go by identity.
//!
//! Each observed name gives a *link* of an object on the side before, the side after, or both. A link is in the tree
//! on a side if its directory is. An object that has a link on both sides has stayed or moved; any other link is new
//! or gone. Nothing here touches the disk.

use foldhash::{HashMap, HashSet};

use super::observe::{Observation, Observed};
use super::{Item, Kept, Manifest, Object, Outcome, Spot};
use crate::FileType;
use crate::format::key::{Id, PlaceBuf};

/// An object's links, on the side before and on the side after.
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
    pub(super) manifest: Manifest,
    /// Each path on the shelf that the entry keeps, and whether all beneath it stays too.
    pub(super) kept: HashMap<Vec<u8>, bool>,
}

/// `stashed` has the paths of each object's links on the shelf. `None` if the two sides are the same.
pub(super) fn assemble(
    observations: Vec<Observation>,
    outcome: Outcome,
    mut stashed: HashMap<Id, Vec<Vec<u8>>>,
) -> Option<Assembled> {
    let (order, mut links, mut observed) = sort_out(observations, outcome);
    let in_tree = [0, 1].map(|side| directories_in_tree(&links, side));
    let mut drafts = vec![Draft { id: Id::ROOT, places: [None, None], nested: None }];
    let mut dirs_after: HashMap<Id, PlaceBuf> = HashMap::default();
    for id in order {
        let Some([before, after]) = links.remove(&id) else { continue };
        if observed.get(&id).is_some_and(|it| it.live.kind == FileType::Dir) {
            dirs_after.extend(after.first().map(|place| (id, place.clone())));
        }
        let before = before.into_iter().filter(|place| in_tree[0].contains(&place.dir)).collect();
        let (after, nested) = after.into_iter().partition(|place| in_tree[1].contains(&place.dir));
        let removed = stashed.get(&id).filter(|_| outcome == Outcome::Committed).map_or(0, Vec::len);
        pair(id, [before, after], nested, removed, &mut drafts);
    }
    let is_altered = |id: &Id| observed.get(id).is_some_and(Observed::is_altered);
    let drafts = changed_and_their_directories(drafts, is_altered)?;

    let index: HashMap<Id, u32> = drafts.iter().enumerate().map(|(index, draft)| (draft.id, index as u32)).collect();
    let spot = |place: &PlaceBuf| Some(Spot { parent: *index.get(&place.dir)?, name: place.name.to_vec() });
    let (mut manifest, mut objects, mut kept) = (Manifest::default(), HashMap::default(), HashMap::default());
    let whole: HashSet<Id> = observed.iter().filter(|(_, it)| it.is_whole).map(|(&id, _)| id).collect();
    let mut on_shelf = |id: Id| {
        let path = stashed
            .get_mut(&id)
            .and_then(|paths| if paths.len() > 1 { paths.pop() } else { paths.first().cloned() })?;
        kept.insert(path.clone(), outcome == Outcome::Committed && whole.contains(&id));
        Some(path)
    };
    for Draft { id, places: [before, after], nested } in &drafts {
        if let Some(observed) = observed.remove(id) {
            objects.insert(*id, manifest.objects.len() as u32);
            manifest.objects.push(observed.into_object(outcome));
        }
        let kept = match nested {
            _ if before.is_none() || after.is_some() => None,
            None => on_shelf(*id).map(Kept::At),
            Some(place) if index.contains_key(&place.dir) => spot(place).map(Kept::In),
            Some(place) => through_unlisted(place, &dirs_after, &mut on_shelf).map(Kept::At),
        };
        let root = || (*id == Id::ROOT).then(|| Spot { parent: 0, name: Vec::new() });
        let [before, after] = [before, after].map(|place| place.as_ref().map_or_else(root, spot));
        manifest.items.push(Item { object: *objects.get(id)?, before, after, kept });
    }
    // What rolled-back work wrote to a file and then removed is not worth keeping, unless the file has another name.
    if outcome == Outcome::RolledBack {
        let was_there: HashSet<u32> =
            manifest.items.iter().filter(|item| item.before.is_some()).map(|item| item.object).collect();
        for (object, _) in
            manifest.objects.iter_mut().zip(0..).filter(|(it, index)| !was_there.contains(index) && it.after.nlink < 2)
        {
            (object.before, object.old_bytes) = (None, None);
        }
    }
    Some(Assembled { manifest, kept })
}

impl Observed {
    fn is_altered(&self) -> bool {
        let differs = |logged: &super::Facts| !logged.has_attributes_of(&self.live) || logged.mtime != self.live.mtime;
        self.old_bytes.is_some() || self.logged.as_ref().is_some_and(differs)
    }

    fn into_object(self, outcome: Outcome) -> Object {
        let is_altered = self.is_altered();
        let (after, before) = match (self.logged.filter(|_| is_altered), outcome) {
            (Some(logged), Outcome::RolledBack) => (logged, Some(self.live)),
            (logged, _) => (self.live, logged),
        };
        Object {
            after,
            before,
            old_bytes: self.old_bytes,
            is_unlisted: self.is_whole && outcome == Outcome::RolledBack,
        }
    }
}

/// The objects in the order met, their links, and their facts. The first observation of each thing counts.
fn sort_out(observations: Vec<Observation>, outcome: Outcome) -> (Vec<Id>, HashMap<Id, Links>, HashMap<Id, Observed>) {
    let (mut slots, mut names, mut observed) = (Vec::new(), Vec::new(), HashMap::default());
    for observation in observations {
        match observation {
            Observation::Slot { place, logged, live } if outcome == Outcome::Committed => {
                slots.push((place, [logged, live]))
            }
            Observation::Slot { place, logged, live } => slots.push((place, [live, logged])),
            Observation::Name(id, place) => names.push((place, [Some(id); 2])),
            Observation::Object(id, facts) => _ = observed.entry(id).or_insert(*facts),
        }
    }
    let (mut order, mut links, mut taken) = (Vec::new(), HashMap::<Id, Links>::default(), HashSet::default());
    for (place, occupants) in slots.into_iter().chain(names).filter(|(place, _)| taken.insert(place.clone())) {
        for (side, id) in occupants.into_iter().enumerate().filter_map(|(side, id)| Some((side, id?))) {
            let Some(facts) = observed.get(&id).filter(|_| observed.contains_key(&place.dir)) else { continue };
            let links = &mut links.entry(id).or_insert_with(|| (order.push(id), Links::default()).1)[side];
            // Another program's move can make a directory seem to have two names.
            if facts.live.kind != FileType::Dir || links.is_empty() {
                links.push(place.clone());
            }
        }
    }
    (order, links, observed)
}

/// The objects that the root leads to on one side.
fn directories_in_tree(links: &HashMap<Id, Links>, side: usize) -> HashSet<Id> {
    let mut children: HashMap<Id, Vec<Id>> = HashMap::default();
    for (&id, links) in links {
        links[side].iter().for_each(|place| children.entry(place.dir).or_default().push(id));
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

/// `None` if nothing has changed.
fn changed_and_their_directories(drafts: Vec<Draft>, is_altered: impl Fn(&Id) -> bool) -> Option<Vec<Draft>> {
    let index: HashMap<Id, usize> = drafts.iter().enumerate().map(|(index, draft)| (draft.id, index)).collect();
    let is_changed = |draft: &Draft| draft.places[0] != draft.places[1] || is_altered(&draft.id);
    let mut pending: Vec<usize> = (0..drafts.len()).filter(|&index| is_changed(&drafts[index])).collect();
    let mut is_needed = vec![false; drafts.len()];
    while let Some(next) = pending.pop() {
        if !std::mem::replace(&mut is_needed[next], true) {
            pending.extend(drafts[next].places.iter().flatten().filter_map(|place| index.get(&place.dir)));
        }
    }
    is_needed[0].then(|| {
        drafts.into_iter().zip(is_needed).filter_map(|(draft, is_needed)| is_needed.then_some(draft)).collect()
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
