//! Reading the tree as it was before or after an entry.
//!
//! A path of that state is followed forward in time, through each later entry, until one has an item for it or it
//! reaches the tree as it is now. That takes a few lookups in each manifest, so a read costs what it shows, however
//! large the entries are. What has changed outside history shows as it is now, unless an entry holds the old version.

mod bytes;
mod past;

use std::io;
use std::path::{Component, Path, PathBuf};

use undo_entry::{Facts, Item, Names, When};
use undo_fs::FileType;
use undo_fs::archive::{Bearings, Hashing, Inspector};
use undo_table::Table;

use crate::draft::path_of;
use crate::ledger::Ledger;
use crate::loaded::{Library, Loaded};
use crate::{Error, Result};
pub use past::PastState;

const ENOENT: i32 = 2;
const ENOTDIR: i32 = 20;
const EISDIR: i32 = 21;
const EINVAL: i32 = 22;

/// Which of an entry's two states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The one that its transaction found.
    Before,
    /// The one that its transaction made, also if that was rolled back.
    After,
}

/// The tree at one point of history, and what the last read has found out for the next.
#[derive(Debug)]
pub(crate) struct State {
    library: Library,
    /// The entry, and the later ones that have changed the tree. An index into it is a *stage*.
    chain: Vec<u64>,
    /// Which state of the first entry this is.
    when: When,
    bearings: Bearings,
    /// The last directory of the present tree that was found to be reached without a symlink.
    plain_dir: PathBuf,
    /// The directory that was listed last, and the file that was read last, for the pages that follow.
    listing: Option<(PathBuf, Names)>,
    reading: Option<PathBuf>,
}

/// Where a path of one state leads in the next.
enum Lead {
    /// The entry has this item for it.
    Item(u32),
    /// The entry left it as it was, and at this path.
    Onward(PathBuf),
    Nowhere,
}

/// What a path holds, and who says so.
struct Sighting {
    facts: Facts,
    /// The stage whose entry knows these facts, or else the length of the chain.
    stage: usize,
    /// The item for the path in that stage's entry, and the state in which the item has these facts.
    item: Option<(u32, Item, When)>,
    /// The object's path once that stage's entry has ended, or else in the present tree, if that is known.
    onward: Option<PathBuf>,
}

fn refuse<T>(path: &Path, errno: i32) -> Result<T> {
    Err(undo_fs::Error::from(io::Error::from_raw_os_error(errno)).at(path).into())
}

/// `path` with no `.` in it. The root's is empty.
fn plain(path: &Path) -> Result<PathBuf> {
    let name = |component| match component {
        Component::Normal(name) => Ok(name),
        _ => Err(undo_fs::Error::OutsideRoot("a path must be relative to the root, and cannot hold \"..\"")
            .at(path)
            .into()),
    };
    path.components().filter(|component| *component != Component::CurDir).map(name).collect()
}

fn lead(entry: &Loaded, when: When, path: &Path) -> Result<Lead> {
    let descent = entry.blame(entry.manifest.descend(when, path))?;
    let Some(name) = descent.rest.first() else { return Ok(Lead::Item(descent.item)) };
    let dir = entry.item(descent.item)?;
    // A directory that is in both states can hold names that have no item. So can one that came or went whole.
    let holds_more = dir.is_dir() && (dir.before.is_some() && dir.after.is_some() || dir.object.is_unlisted);
    if !holds_more || entry.child(descent.item, when.other(), name)?.is_some() {
        return Ok(Lead::Nowhere);
    }
    let onward = |dir: PathBuf| Lead::Onward(descent.rest.iter().fold(dir, |path, name| path.join(path_of(name))));
    Ok(entry.path(descent.item, When::After)?.map_or(Lead::Nowhere, onward))
}

impl State {
    pub(crate) fn new(library: &Library, ledger: &Ledger, id: u64, when: When) -> State {
        let (chain, (bearings, plain_dir, listing, reading)) =
            ([vec![id], ledger.later(id)].concat(), Default::default());
        State { library: library.clone(), chain, when, bearings, plain_dir, listing, reading }
    }

    /// The other state of the same entry.
    pub(crate) fn other_side(&self) -> State {
        let (bearings, plain_dir, listing, reading) = Default::default();
        State {
            library: self.library.clone(),
            chain: self.chain.clone(),
            when: self.when.other(),
            bearings,
            plain_dir,
            listing,
            reading,
        }
    }

    pub(crate) fn follow(&mut self, ledger: &Ledger) -> Result<()> {
        let id = self.chain[0];
        ledger.row(id)?;
        self.chain = [vec![id], ledger.later(id)].concat();
        Ok(())
    }

    /// The later entries that have changed the tree, oldest first.
    pub(crate) fn later(&self) -> &[u64] {
        &self.chain[1..]
    }

    /// Forgets the directories of the present tree that it has been in, since any program may have moved them.
    pub(crate) fn look_afresh(&mut self) {
        (self.bearings, self.plain_dir) = Default::default();
    }

    fn when_at(&self, stage: usize) -> When {
        if stage == 0 { self.when } else { When::Before }
    }

    fn on_disk<T>(&mut self, look: impl FnOnce(&Inspector) -> Result<T>) -> Result<T> {
        let mut disk = self.library.store.archive().inspector();
        disk.swap_bearings(&mut self.bearings);
        let found = look(&disk);
        disk.swap_bearings(&mut self.bearings);
        found
    }

    /// What the present tree has at `path`, unless a symlink or a file is on the way.
    fn in_tree(&mut self, path: &Path, hashing: Hashing) -> Result<Option<Facts>> {
        let parent = path.parent().unwrap_or(path);
        let unknown: Vec<&Path> = parent.ancestors().take_while(|dir| !self.plain_dir.starts_with(dir)).collect();
        for dir in unknown.into_iter().rev() {
            if self.on_disk(|disk| Ok(disk.glance(dir, Hashing::Skip)?))?.is_none_or(|it| it.kind != FileType::Dir) {
                return Ok(None);
            }
            dir.clone_into(&mut self.plain_dir);
        }
        self.on_disk(|disk| Ok(disk.glance(&Path::new(".").join(path), hashing)?))
    }

    fn sight(&mut self, path: &Path) -> Result<Option<Sighting>> {
        let (mut path, mut found) = (plain(path)?, None);
        for stage in 0..self.chain.len() {
            let (entry, when) = (self.library.entry(self.chain[stage])?, self.when_at(stage));
            match lead(&entry, when, &path)? {
                Lead::Nowhere => return Ok(None),
                Lead::Onward(onward) => path = onward,
                Lead::Item(number) => {
                    let (item, onward) = (entry.item(number)?, entry.path(number, When::After)?);
                    found = Some(Sighting {
                        facts: item.object.facts(when).clone(),
                        stage,
                        item: Some((number, item, when)),
                        onward,
                    });
                    break;
                }
            }
        }
        if found.is_none() {
            let facts = self.in_tree(&path, Hashing::Skip)?;
            found = facts.map(|facts| Sighting { facts, stage: self.chain.len(), item: None, onward: Some(path) });
        }
        let Some(found) = found else { return Ok(None) };
        // An earlier entry may have changed the same file through another of its names.
        for stage in (0..found.stage).filter(|_| found.facts.kind != FileType::Dir) {
            if let Some((number, item)) = self.library.entry(self.chain[stage])?.link(found.facts.identity)? {
                let when = self.when_at(stage);
                let facts = item.object.facts(when).clone();
                return Ok(Some(Sighting { facts, stage, item: Some((number, item, when)), onward: None }));
            }
        }
        Ok(Some(found))
    }

    pub(crate) fn facts(&mut self, path: &Path) -> Result<Option<Facts>> {
        Ok(self.sight(path)?.map(|sighting| sighting.facts))
    }

    /// An object's metadata.
    pub(crate) fn stat(&mut self, path: impl AsRef<Path>) -> Result<Facts> {
        self.look_afresh();
        self.facts(path.as_ref())?.map_or_else(|| refuse(path.as_ref(), ENOENT), Ok)
    }

    /// The names that a directory may hold: those that any later state has in it.
    pub(crate) fn names(&mut self, dir: &Path) -> Result<Names> {
        let (mut path, scratch) = (plain(dir)?, self.library.scratch.clone());
        let mut names = Table::new(&scratch);
        for stage in 0..self.chain.len() {
            let (entry, when) = (self.library.entry(self.chain[stage])?, self.when_at(stage));
            let onward = match lead(&entry, when, &path)? {
                Lead::Nowhere => None,
                Lead::Onward(onward) => Some(onward),
                Lead::Item(dir) => {
                    for child in entry.manifest.children(dir, when) {
                        names.insert(&entry.blame(child)?.0, &())?;
                    }
                    entry.path(dir, When::After)?
                }
            };
            let Some(onward) = onward else { return Ok(names) };
            path = onward;
        }
        if self.in_tree(&path, Hashing::Skip)?.is_some_and(|dir| dir.kind == FileType::Dir) {
            for row in self.on_disk(|disk| Ok(disk.names(&scratch, &Path::new(".").join(&path))?))?.scan(&()) {
                names.insert(&row?.0, &())?;
            }
        }
        Ok(names)
    }

    /// The first `limit` of a directory's names that sort after `after`, and whether others follow.
    pub(crate) fn list_page(
        &mut self,
        path: impl AsRef<Path>,
        after: Option<&[u8]>,
        limit: usize,
    ) -> Result<(Vec<Vec<u8>>, bool)> {
        let path = path.as_ref();
        if self.stat(path)?.kind != FileType::Dir {
            return refuse(path, ENOTDIR);
        }
        let known = self.listing.take().filter(|(listed, _)| listed == path && after.is_some());
        let candidates = known.map_or_else(|| self.names(path), |(_, names)| Ok(names))?;
        let from = after.map(|after| [after, &[0]].concat()).unwrap_or_default();
        let (mut cursor, mut names) = (undo_table::Cursor::new(&()).starting_at(&from), Vec::new());
        while let Some((name, ())) = cursor.next(&candidates)? {
            if self.facts(&path.join(path_of(&name)))?.is_none() {
                continue;
            } else if names.len() == limit {
                self.listing = Some((path.into(), candidates));
                return Ok((names, true));
            }
            names.push(name);
        }
        Ok((names, false))
    }

    /// Up to `len` bytes from `offset`, and whether they reach the end. Fails with [`Error::NotKept`] if history does
    /// not have them.
    pub(crate) fn read_at(&mut self, path: impl AsRef<Path>, offset: u64, len: usize) -> Result<(Vec<u8>, bool)> {
        let path = path.as_ref();
        self.look_afresh();
        let Some(sighting) = self.sight(path)? else { return refuse(path, ENOENT) };
        match sighting.facts.kind {
            FileType::File => {}
            kind => return refuse(path, if kind == FileType::Dir { EISDIR } else { EINVAL }),
        }
        let content = self.content(sighting)?.ok_or_else(|| Error::NotKept(path.into()))?;
        // The checksums of a large copy are read once, and not for each part.
        let is_verified = self.reading.take().is_some_and(|last| last == path && offset > 0);
        let bytes = self.on_disk(|disk| {
            if is_verified { Ok(()) } else { content.verify(disk, || Ok(path.into())) }?;
            content.read(disk, offset, len)
        })?;
        let is_last = offset.saturating_add(len as u64) >= content.size;
        self.reading = Some(path.into());
        Ok((bytes, is_last))
    }
}
