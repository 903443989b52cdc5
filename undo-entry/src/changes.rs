//! The one stream of changes, sorted by path. It serves open, held and ended transactions, and `log`'s counts.

use std::io::Result;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use undo_disk::{bytes_of, components_path, path_of};
use undo_state::{Change, ChangeKind, FileType, Page};

use crate::path_order::{Occupant, PathOrder, Row, States, is_one_item};
use crate::{Counts, Facts, Item, Kept, Manifest, Outcome, When};

/// Which differences are wanted. Start from [`Scope::default`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scope {
    /// Give every object that differs, as a patch needs them.
    ///
    /// A directory that is moved or removed then no longer stands for what it holds. A path has up to two differences:
    /// first [`ChangeKind::Removed`] for the object that leaves it, and then one for the object that comes. The first
    /// has an `after` version if the object has only moved. Only a file or symlink that is replaced in place is one
    /// [`ChangeKind::Modified`].
    pub expands: bool,
    /// With `expands`, only what lies at or beneath these paths, or on the way to them. An empty list means all.
    pub paths: Vec<PathBuf>,
}

/// An object at one of its paths, in one state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    /// The path from the root. The root's own is ".".
    pub path: PathBuf,
    /// How the object is in that state.
    pub facts: Facts,
}

/// A change, with the versions that it compares.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// Its path and kind.
    pub change: Change,
    /// The version that the transaction found.
    pub before: Option<Version>,
    /// The version that it made.
    pub after: Option<Version>,
    /// Whether the two have the same bytes, if that is known without reading them.
    pub has_same_bytes: Option<bool>,
}

/// Pages through the changes of a manifest. A page that follows the last one costs only what it holds.
#[derive(Debug)]
pub struct Changes {
    manifest: Arc<Manifest>,
    /// Where the last page ended.
    place: Option<Place>,
}

#[derive(Debug)]
struct Place {
    scope: Scope,
    order: PathOrder,
    /// The last path that was given.
    after: Option<Vec<u8>>,
    /// The differences of the next path, which have been read ahead.
    ahead: Vec<Difference>,
}

/// What became of a path, in the plain list.
enum Verdict<'r> {
    Added,
    /// The number is that of another item which had the path or the name before. `None` if the same item had it.
    Modified(Option<u32>),
    Renamed,
    Removed(&'r Item),
}

fn item_of(occupant: &Option<Occupant>) -> Option<(u32, &Item)> {
    if let Some(Occupant::Item(number, item)) = occupant { Some((*number, item)) } else { None }
}

fn judge<'r>(manifest: &Manifest, row: &'r Row) -> Result<Option<Verdict<'r>>> {
    let [found, made] = manifest.outcome.found_and_made();
    let gone = item_of(&row[0]).filter(|(_, old)| old.spot(made).is_none());
    if let Some((_, new)) = item_of(&row[1]).filter(|(_, new)| new.is_changed()) {
        return Ok(Some(match (new.spot(found), new.spot(made)) {
            (Some(was), Some(is)) if was != is && !is_one_item(row) => Verdict::Renamed,
            (None, Some(is)) => {
                // In a renamed directory, a replaced file has one path before and another after.
                let replaced = manifest.child(is.parent, found, &is.name)?;
                let replaced = replaced.map(|number| manifest.item(number).map(|item| (number, item))).transpose()?;
                let replaced = replaced.filter(|(_, item)| item.spot(made).is_none()).map(|(number, _)| number);
                replaced.or(gone.map(|(number, _)| number)).map_or(Verdict::Added, |old| Verdict::Modified(Some(old)))
            }
            _ => Verdict::Modified(None),
        }));
    }
    let Some((old, was)) = gone.and_then(|(_, old)| Some((old, old.spot(found)?))) else { return Ok(None) };
    Ok(manifest.child(was.parent, made, &was.name)?.is_none().then_some(Verdict::Removed(old)))
}

/// Whether a removed item went with its directory, which stands for it in the plain list.
fn went_along(manifest: &Manifest, item: &Item) -> bool {
    let kept_in = if let Some(Kept::In(spot)) = &item.kept { Some(spot) } else { None };
    manifest.outcome == Outcome::Committed && kept_in.is_some() && kept_in == item.before.as_ref()
}

/// Counts the changes of the plain list, and with them what went with a directory.
pub fn count(manifest: &Manifest) -> Result<Counts> {
    let (mut order, mut counts) = (PathOrder::new(manifest), Counts::default());
    while let Some(row) = order.next(manifest, None, &|_| true)? {
        match judge(manifest, &row)? {
            Some(Verdict::Added) => counts.added += 1,
            Some(Verdict::Modified(_)) => counts.modified += 1,
            Some(Verdict::Renamed) => counts.renamed += 1,
            Some(Verdict::Removed(_)) => counts.removed += 1,
            None => {}
        }
    }
    Ok(counts)
}

impl Difference {
    fn new(path: &Path, kind: ChangeKind, before: Option<Version>, after: Option<Version>) -> Difference {
        let digest = |version: &Option<Version>| version.as_ref()?.facts.digest;
        let has_same_bytes = digest(&before).zip(digest(&after)).map(|(old, new)| old == new);
        Difference { change: Change::new(path.into(), kind), before, after, has_same_bytes }
    }

    /// Sets `has_same_bytes` for a difference between two versions of one object, the one in `occupant`.
    fn of_one_object(mut self, occupant: &Occupant) -> Difference {
        let is_unwritten = match occupant {
            Occupant::Item(_, item) => item.object.old_bytes.is_none(),
            // An unlisted file is unwritten only if it has one link: the transaction may have written through another
            // name.
            Occupant::Unlisted { facts, .. } => facts.nlink == 1,
        };
        self.has_same_bytes = is_unwritten.then_some(true).or(self.has_same_bytes);
        self
    }
}

/// Makes the differences of one row.
struct Describer<'a> {
    manifest: &'a Manifest,
    states: &'a mut dyn States,
    path: &'a Path,
}

impl Describer<'_> {
    /// An item's version in one state, wherever it is there.
    fn version(&self, number: u32, when: When) -> Result<Option<Version>> {
        let Some(path) = self.manifest.path(number, when)? else { return Ok(None) };
        let facts = self.manifest.item(number)?.object.facts(when).clone();
        Ok(Some(Version { path: if number == 0 { ".".into() } else { path }, facts }))
    }

    /// The version that a state has at this path.
    fn here(&self, occupant: &Occupant, when: When) -> Version {
        let facts = match occupant {
            Occupant::Item(_, item) => item.object.facts(when),
            Occupant::Unlisted { facts, .. } => facts,
        };
        Version { path: self.path.into(), facts: facts.clone() }
    }

    /// The version that the other state than `when` has of the same object.
    fn counterpart(&mut self, occupant: &Occupant, when: When) -> Result<Option<Version>> {
        match occupant {
            Occupant::Item(_, item) if item.spot(when.other()).is_none() => Ok(None),
            Occupant::Item(number, _) => self.version(*number, when.other()),
            Occupant::Unlisted { elsewhere: None, .. } => Ok(None),
            Occupant::Unlisted { elsewhere: Some(path), .. } => {
                Ok(self.states.facts(when.other(), path)?.map(|facts| Version { path: path.clone(), facts }))
            }
        }
    }

    /// For an object that both states have at this path.
    fn in_place(&self, occupant: &Occupant) -> Difference {
        let [before, after] = self.manifest.outcome.found_and_made().map(|when| Some(self.here(occupant, when)));
        Difference::new(self.path, ChangeKind::Modified, before, after).of_one_object(occupant)
    }

    fn plain(&mut self, row: &Row) -> Result<Option<Difference>> {
        let ([found, made], path) = (self.manifest.outcome.found_and_made(), self.path);
        let here = |side: usize, when| row[side].as_ref().map(|occupant| self.here(occupant, when));
        Ok(Some(match (judge(self.manifest, row)?, &row[1]) {
            (Some(Verdict::Removed(old)), _) if !went_along(self.manifest, old) => {
                Difference::new(path, ChangeKind::Removed, here(0, found), None)
            }
            (Some(Verdict::Added), _) => Difference::new(path, ChangeKind::Added, None, here(1, made)),
            (Some(Verdict::Modified(Some(old))), _) => {
                Difference::new(path, ChangeKind::Modified, self.version(old, found)?, here(1, made))
            }
            (Some(Verdict::Modified(None)), Some(new)) if is_one_item(row) => self.in_place(new),
            (Some(verdict @ (Verdict::Modified(None) | Verdict::Renamed)), Some(new)) => {
                let (after, before) = (here(1, made), self.counterpart(new, made)?);
                let from = before.as_ref().filter(|_| matches!(verdict, Verdict::Renamed)).map(|it| it.path.clone());
                Difference::new(path, from.map_or(ChangeKind::Modified, ChangeKind::Renamed), before, after)
                    .of_one_object(new)
            }
            _ => return Ok(None),
        }))
    }

    fn expanded(&mut self, row: &Row) -> Result<Vec<Difference>> {
        let ([found, made], path) = (self.manifest.outcome.found_and_made(), self.path);
        if let Some(new @ Occupant::Item(_, item)) = row[1].as_ref().filter(|_| is_one_item(row)) {
            return Ok(Vec::from_iter(item.is_changed().then(|| self.in_place(new))));
        }
        let mut ends = |side: usize, when| match &row[side] {
            Some(it) => Ok::<_, std::io::Error>(Some((it, self.here(it, when), self.counterpart(it, when)?))),
            None => Ok(None),
        };
        Ok(match (ends(0, found)?, ends(1, made)?) {
            (Some((_, old, None)), Some((_, new, None)))
                if old.facts.kind == new.facts.kind && old.facts.kind != FileType::Dir =>
            {
                vec![Difference::new(path, ChangeKind::Modified, Some(old), Some(new))]
            }
            (leaves, comes) => {
                let leaves = leaves.map(|(_, old, to)| Difference::new(path, ChangeKind::Removed, Some(old), to));
                let comes = comes.map(|(occupant, new, from)| match from {
                    Some(from) => Difference::new(path, ChangeKind::Renamed(from.path.clone()), Some(from), Some(new))
                        .of_one_object(occupant),
                    None => Difference::new(path, ChangeKind::Added, None, Some(new)),
                });
                leaves.into_iter().chain(comes).collect()
            }
        })
    }
}

impl Scope {
    fn meets(&self, path: &Path) -> bool {
        let meets = |wanted: PathBuf| path.starts_with(&wanted) || wanted.starts_with(path);
        !self.expands || self.paths.is_empty() || self.paths.iter().map(|wanted| components_path(wanted)).any(meets)
    }
}

impl Changes {
    /// The changes of `manifest`.
    pub fn new(manifest: Arc<Manifest>) -> Changes {
        Changes { manifest, place: None }
    }

    /// The differences at the paths that sort after `after`. There are `limit`, or one more so that no path is split.
    pub fn page(
        &mut self,
        states: &mut dyn States,
        scope: &Scope,
        after: Option<&Path>,
        limit: usize,
    ) -> Result<Page<Difference>> {
        let (manifest, after) = (&*self.manifest, after.map(|after| bytes_of(after).to_vec()));
        let mut place =
            self.place.take().filter(|place| place.scope == *scope && place.after == after).unwrap_or_else(|| Place {
                scope: scope.clone(),
                order: PathOrder::new(manifest),
                after: after.clone(),
                ahead: Vec::new(),
            });
        let enters = |dir: &[u8]| {
            after.as_deref().is_none_or(|after| dir > after || after.starts_with(dir)) && scope.meets(path_of(dir))
        };
        let mut items = Vec::new();
        while place.ahead.is_empty() || items.len() < limit {
            items.append(&mut place.ahead);
            let expanding = scope.expands.then_some(&mut *states as &mut dyn States);
            let Some(row) = place.order.next(manifest, expanding, &enters)? else {
                return Ok(Page { items, more: false });
            };
            let path = path_of(&place.order.path);
            if Some(&place.order.path) > after.as_ref() && scope.meets(path) {
                let mut describer = Describer { manifest, states, path };
                place.ahead =
                    if scope.expands { describer.expanded(&row)? } else { Vec::from_iter(describer.plain(&row)?) };
            }
        }
        place.after = items.last().map(|last| bytes_of(&last.change.path).into()).or(place.after);
        self.place = Some(place);
        Ok(Page { items, more: true })
    }
}
