//! Going through a manifest in the byte order of its paths, in both states at once.
//!
//! At each directory the names of the two states are merged. `a.txt` sorts between `a` and `a/b`, so a directory is
//! entered only when the names before its slash are done. No path is spelt out but the present one.

use std::io::Result;
use std::path::{Path, PathBuf};

use undo_disk::path_of;
use undo_state::FileType;
use undo_table::{Cursor, Table};

use crate::manifest::NameKey;
use crate::{Facts, Item, Manifest, When};

/// The names in a directory, however many. Some may turn out to hold nothing.
pub type Names = Table<Vec<u8>, ()>;

/// A directory's names, and how far a reader has got in them.
pub type Listing = (Names, Cursor<Vec<u8>, ()>);

/// The two states of the tree themselves. They have the contents of a directory that was moved or removed whole.
pub trait States {
    /// What is at `path` in one state, if anything.
    fn facts(&mut self, when: When, path: &Path) -> Result<Option<Facts>>;

    /// The names in a directory of one state.
    fn names(&mut self, when: When, dir: &Path) -> Result<Names>;
}

/// What one state has at a path.
#[derive(Debug)]
pub(crate) enum Occupant {
    Item(u32, Box<Item>),
    /// An object with no item. `elsewhere` is its path in the other state, if its directory has moved.
    Unlisted {
        facts: Box<Facts>,
        elsewhere: Option<PathBuf>,
    },
}

/// What the state that the transaction found has at a path, and what the one that it made has.
pub(crate) type Row = [Option<Occupant>; 2];

/// A directory of one state.
#[derive(Debug, Default)]
struct Dir {
    item: Option<u32>,
    items: Option<Cursor<NameKey, u32>>,
    /// Whether it may hold names that have no item and yet differ.
    has_unlisted: bool,
    elsewhere: Option<PathBuf>,
    listing: Option<Box<Listing>>,
}

#[derive(Debug)]
struct Frame {
    /// The length of its path, with a slash unless it is the root's.
    prefix: usize,
    dirs: [Dir; 2],
    /// Directories to enter, with a slash after each name. The next is last.
    pending: Vec<(Vec<u8>, [Dir; 2])>,
}

#[derive(Debug)]
pub(crate) struct PathOrder {
    sides: [When; 2],
    frames: Vec<Frame>,
    /// The root's own row has the path ".", and sorts as that.
    is_root_due: bool,
    /// The path of the last row.
    pub path: Vec<u8>,
}

impl Dir {
    fn of_item(number: u32, when: When) -> Dir {
        Dir { item: Some(number), items: Some(Cursor::new(&(number, when as u8))), ..Dir::default() }
    }

    fn next_name(&mut self, manifest: &Manifest) -> Result<Option<&Vec<u8>>> {
        let item = self.items.as_mut().map_or(Ok(None), |items| items.peek(&manifest.names))?.map(|(key, _)| &key.2);
        let listed = self.listing.as_deref_mut().map_or(Ok(None), |(names, cursor)| cursor.peek(names))?;
        Ok(item.into_iter().chain(listed.map(|(name, ())| name)).min())
    }

    /// Passes `name`. Returns its item, and whether the listing has it.
    fn take(&mut self, manifest: &Manifest, name: &[u8]) -> Result<(Option<u32>, bool)> {
        let (mut item, mut is_listed) = (None, false);
        if let Some(items) = &mut self.items
            && items.peek(&manifest.names)?.is_some_and(|(key, _)| key.2 == name)
        {
            item = items.next(&manifest.names)?.map(|(_, number)| number);
        }
        if let Some((names, cursor)) = self.listing.as_deref_mut()
            && cursor.peek(names)?.is_some_and(|(listed, ())| listed == name)
        {
            is_listed = cursor.next(names)?.is_some();
        }
        Ok((item, is_listed))
    }
}

impl PathOrder {
    pub(crate) fn new(manifest: &Manifest) -> PathOrder {
        let sides = manifest.outcome.found_and_made();
        let root = Frame { prefix: 0, dirs: sides.map(|when| Dir::of_item(0, when)), pending: Vec::new() };
        PathOrder { sides, frames: vec![root], is_root_due: manifest.end > 0, path: Vec::new() }
    }

    /// The next path that has an item, or with `states` any that may differ. It enters a directory only if `enters`
    /// accepts its path, which ends in a slash. After an error it must not be used again.
    pub(crate) fn next(
        &mut self,
        manifest: &Manifest,
        mut states: Option<&mut dyn States>,
        enters: &dyn Fn(&[u8]) -> bool,
    ) -> Result<Option<Row>> {
        while let Some(frame) = self.frames.last_mut() {
            let [old, new] = &mut frame.dirs;
            let root = (self.is_root_due && frame.prefix == 0).then(|| b".".to_vec());
            let name = old.next_name(manifest)?.into_iter().chain(new.next_name(manifest)?).chain(&root).min().cloned();
            self.path.truncate(frame.prefix);
            if let Some((dir, mut dirs)) =
                frame.pending.pop_if(|(dir, _)| name.as_ref().is_none_or(|name| *dir < *name))
            {
                self.path.extend(&dir);
                if enters(&self.path) {
                    for (dir, when) in dirs.iter_mut().zip(self.sides).filter(|(dir, _)| dir.has_unlisted) {
                        let names =
                            states.as_mut().map(|it| it.names(when, path_of(&self.path[..self.path.len() - 1])));
                        dir.listing = names.transpose()?.map(|names| Box::new((names, Cursor::new(&()))));
                    }
                    self.frames.push(Frame { prefix: self.path.len(), dirs, pending: Vec::new() });
                }
                continue;
            }
            let Some(name) = name else {
                self.frames.pop();
                continue;
            };
            self.path.extend(&name);
            if Some(&name) == root.as_ref() {
                self.is_root_due = false;
                let root = || manifest.item(0).map(|root| Some(Occupant::Item(0, Box::new(root))));
                return Ok(Some([root()?, root()?]));
            }
            let mut row = Row::default();
            for ((occupant, dir), when) in row.iter_mut().zip(&mut frame.dirs).zip(self.sides) {
                *occupant = match (dir.take(manifest, &name)?, &mut states) {
                    ((Some(number), _), _) => Some(Occupant::Item(number, Box::new(manifest.item(number)?))),
                    // A listed name counts only if the other state has no item for it. If that has one, the name is
                    // empty in this state.
                    ((None, true), Some(states))
                        if dir.item.map_or(Ok(None), |dir| manifest.child(dir, when.other(), &name))?.is_none() =>
                    {
                        let elsewhere = dir.elsewhere.as_ref().map(|dir| dir.join(path_of(&name)));
                        let facts = states.facts(when, path_of(&self.path))?;
                        facts.map(|facts| Occupant::Unlisted { facts: Box::new(facts), elsewhere })
                    }
                    _ => None,
                };
            }
            let dirs = [0, 1].map(|side| dir_of(manifest, &row, side, self.sides[side], states.is_some()));
            if let [old, new] = dirs
                && let dirs = [old?, new?]
                && dirs.iter().any(Option::is_some)
            {
                frame.pending.push(([&name[..], b"/"].concat(), dirs.map(Option::unwrap_or_default)));
            }
            return Ok(Some(row));
        }
        Ok(None)
    }
}

/// Whether both states have the same item at the path.
pub(crate) fn is_one_item(row: &Row) -> bool {
    matches!(row, [Some(Occupant::Item(old, _)), Some(Occupant::Item(new, _))] if old == new)
}

/// The directory that one side of `row` has, if it has one.
fn dir_of(manifest: &Manifest, row: &Row, side: usize, when: When, wants_unlisted: bool) -> Result<Option<Dir>> {
    Ok(match &row[side] {
        Some(Occupant::Item(number, item)) if item.is_dir() => {
            let may_differ = wants_unlisted && !is_one_item(row);
            let elsewhere = may_differ.then(|| manifest.path(*number, when.other())).transpose()?.flatten();
            let has_unlisted = elsewhere.is_some() || may_differ && item.object.is_unlisted;
            Some(Dir { has_unlisted, elsewhere, ..Dir::of_item(*number, when) })
        }
        Some(Occupant::Unlisted { facts, elsewhere }) if facts.kind == FileType::Dir => {
            Some(Dir { has_unlisted: true, elsewhere: elsewhere.clone(), ..Dir::default() })
        }
        _ => None,
    })
}
