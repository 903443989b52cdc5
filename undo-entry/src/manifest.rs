//! The change set of one transaction, open, held or ended: each changed name, before and after.
//!
//! It is five [sorted tables](undo_table), so that a reader pays only for the rows that it asks for.

use std::io::Result;
use std::path::{Path, PathBuf};

use serde_bytes::ByteBuf;
use undo_disk::{Identity, bytes_of, components, path_of};
use undo_table::{Cursor, Scratch, Table, damaged};

use crate::{Item, Kept, Outcome, Spot, When};

/// The key of a name: its directory's item, the state, and the name itself.
pub(crate) type NameKey = (u32, u8, Vec<u8>);

/// The difference between two states of the tree.
///
/// It has an [`Item`] for each changed name, and for each directory on the way to one. Item 0 is the root. An item
/// gives its directory by number, so moving a directory changes no item beneath it. A damaged block fails a call with
/// [`std::io::ErrorKind::InvalidData`].
#[derive(Debug)]
pub struct Manifest {
    /// How the transaction ended.
    pub outcome: Outcome,
    /// Each item's number is below this.
    pub end: u32,
    /// The items, by number.
    pub items: Table<u32, Item>,
    /// Each item's number, by its directory and name, before and after.
    pub names: Table<NameKey, u32>,
    /// The numbers of the items that name each object.
    pub identities: Table<(Identity, u32), ()>,
    /// Small contents, by their XXH3-128.
    pub bytes: Table<u128, ByteBuf>,
    /// Each path that the entry keeps of its shelf, and whether all beneath it stays too.
    pub shelf: Table<Vec<u8>, bool>,
}

/// How far a path leads among a manifest's items.
#[derive(Debug)]
pub struct Descent<'p> {
    /// The last item on the way. It may be the root.
    pub item: u32,
    /// The names that follow that item's.
    pub rest: Vec<&'p [u8]>,
}

impl Manifest {
    /// A manifest with no items.
    pub fn new(scratch: &Scratch, outcome: Outcome) -> Manifest {
        Manifest {
            outcome,
            end: 0,
            items: Table::new(scratch),
            names: Table::new(scratch),
            identities: Table::new(scratch),
            bytes: Table::new(scratch),
            shelf: Table::new(scratch),
        }
    }

    /// Adds an item, and indexes it by name and by identity.
    pub fn add(&mut self, number: u32, item: &Item) -> Result<()> {
        self.end = self.end.max(number + 1);
        for when in [When::Before, When::After].into_iter().filter(|_| number != 0) {
            if let Some(Spot { parent, name }) = item.spot(when) {
                self.names.insert(&(*parent, when as u8, name.clone()), &number)?;
            }
        }
        self.identities.insert(&(item.object.after.identity, number), &())?;
        self.items.insert(&number, item)
    }

    /// Each item's number is below this.
    pub fn end(&self) -> u32 {
        self.end
    }

    /// The item of a number that this manifest has given.
    pub fn item(&self, number: u32) -> Result<Item> {
        self.items.get(&number)?.filter(|item| number == 0 || item.is_sound()).ok_or_else(damaged)
    }

    /// All items, by number.
    pub fn items(&self) -> impl Iterator<Item = Result<(u32, Item)>> {
        let is_sound = |(number, item): &(u32, Item)| *number < self.end && (*number == 0 || item.is_sound());
        self.items.scan(&()).map(move |row| Some(row?).filter(is_sound).ok_or_else(damaged))
    }

    /// The item that has `name` in the directory `dir`, in one state.
    pub fn child(&self, dir: u32, when: When, name: &[u8]) -> Result<Option<u32>> {
        self.names.get(&(dir, when as u8, name.into()))
    }

    /// The items in the directory `dir` in one state, by name.
    pub fn children(&self, dir: u32, when: When) -> impl Iterator<Item = Result<(Vec<u8>, u32)>> {
        let mut cursor = Cursor::new(&(dir, when as u8));
        std::iter::from_fn(move || cursor.next(&self.names).transpose()).map(|row| row.map(|(key, item)| (key.2, item)))
    }

    /// Item `top`, and all that lie beneath it in one state. A directory comes before what it holds.
    pub fn top_down(&self, top: u32, when: When) -> impl Iterator<Item = Result<(u32, Item)>> {
        let (mut next, mut way) = (Some(top), Vec::<Cursor<NameKey, u32>>::new());
        let mut advance = move || {
            while next.is_none()
                && let Some(cursor) = way.last_mut()
            {
                next = cursor.next(&self.names)?.map(|(_, number)| number);
                way.pop_if(|_| next.is_none());
            }
            let Some(number) = next.take() else { return Ok(None) };
            let item = Some(self.item(number)?).filter(|_| way.len() <= self.end as usize).ok_or_else(damaged)?;
            way.extend(item.is_dir().then(|| Cursor::new(&(number, when as u8))));
            Ok(Some((number, item)))
        };
        std::iter::from_fn(move || advance().transpose())
    }

    /// The items that name an object.
    pub fn links(&self, identity: Identity) -> impl Iterator<Item = Result<u32>> {
        let mut cursor = Cursor::new(&identity);
        std::iter::from_fn(move || cursor.next(&self.identities).transpose()).map(|row| row.map(|((_, item), ())| item))
    }

    /// Follows `path` from the root in one state, as far as there are items.
    pub fn descend<'p>(&self, when: When, path: &'p Path) -> Result<Descent<'p>> {
        let (mut item, mut names) = (0, components(bytes_of(path)).peekable());
        while let Some(child) = names.peek().map_or(Ok(None), |name| self.child(item, when, name))? {
            (item, _) = (child, names.next());
        }
        Ok(Descent { item, rest: names.collect() })
    }

    /// The item at `path` in one state.
    pub fn find(&self, when: When, path: &Path) -> Result<Option<u32>> {
        self.descend(when, path).map(|descent| descent.rest.is_empty().then_some(descent.item))
    }

    /// The names from item `number` up, by `step`, to one for which that gives a path.
    fn climb(&self, mut number: u32, step: impl Fn(u32, Item) -> Option<Kept>) -> Result<Option<PathBuf>> {
        let mut names = Vec::new();
        while names.len() <= self.end as usize {
            match step(number, self.item(number)?) {
                Some(Kept::In(Spot { parent, name })) => (number, _) = (parent, names.push(name)),
                Some(Kept::At(top)) => {
                    return Ok(Some([&top].into_iter().chain(names.iter().rev()).map(|name| path_of(name)).collect()));
                }
                None => return Ok(None),
            }
        }
        Err(damaged())
    }

    /// The path of an item in one state. The root's is empty.
    pub fn path(&self, number: u32, when: When) -> Result<Option<PathBuf>> {
        self.climb(number, |number, item| match number {
            0 => Some(Kept::At(Vec::new())),
            _ => item.spot(when).cloned().map(Kept::In),
        })
    }

    /// The path within the entry at which an item that is gone was put.
    pub fn kept_path(&self, number: u32) -> Result<Option<PathBuf>> {
        self.climb(number, |_, item| item.kept)
    }

    /// The contents that have this XXH3-128, if the manifest holds them: the old bytes of a small file that was written
    /// in place, or a copy of what the transaction left.
    pub fn bytes(&self, digest: u128) -> Result<Option<Vec<u8>>> {
        Ok(self.bytes.get(&digest)?.map(ByteBuf::into_vec))
    }

    /// Reads all of it, and fails if any part is damaged.
    pub fn verify(&self) -> Result<()> {
        self.items.verify()?;
        self.names.verify()?;
        self.identities.verify()?;
        self.bytes.verify()?;
        self.shelf.verify()
    }

    /// Readies a complete manifest for lookups: see [`Table::settle`].
    pub fn settle(&mut self) -> Result<()> {
        self.items.settle()?;
        self.names.settle()?;
        self.identities.settle()?;
        self.bytes.settle()?;
        self.shelf.settle()
    }
}
