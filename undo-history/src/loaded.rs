//! The entries that one job has opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use undo_entry::{Facts, Item, Manifest, Object, Outcome, When};
use undo_fs::external::Identity;
use undo_fs::{Store, Timestamp};
use undo_table::Scratch;

use crate::tag::{Role, Tag};
use crate::{Error, Result};

/// File times come from a clock that lags by up to this.
const CLOCK_LAG: Duration = Duration::from_millis(10);

/// The earliest time that a file can be given from `time` on.
fn earliest_file_time(time: Timestamp) -> Timestamp {
    (std::time::UNIX_EPOCH + Duration::new(time.sec.max(0) as u64, time.nsec).saturating_sub(CLOCK_LAG)).into()
}

/// An entry whose manifest is open. Its methods are the manifest's, and blame damage on the entry.
#[derive(Debug)]
pub(crate) struct Loaded {
    pub(crate) id: u64,
    /// When its transaction ended.
    pub(crate) time: Timestamp,
    /// An object with a later file time that is none of the entry's items is other work.
    horizon: Timestamp,
    /// For committed work: an object that was born before this time is older than the transaction.
    dawn: Option<Timestamp>,
    pub(crate) manifest: Arc<Manifest>,
}

/// The entries that one job has opened. Clones share them, and their scratch space.
#[derive(Clone, Debug)]
pub(crate) struct Library {
    pub(crate) store: Store,
    pub(crate) scratch: Scratch,
    loaded: Arc<Mutex<HashMap<u64, Arc<Loaded>>>>,
}

impl Library {
    pub(crate) fn new(store: &Store) -> Library {
        Library { store: store.clone(), scratch: store.archive().scratch(), loaded: Arc::default() }
    }

    pub(crate) fn entry(&self, id: u64) -> Result<Arc<Loaded>> {
        if let Some(loaded) = self.loaded.lock().get(&id) {
            return Ok(loaded.clone());
        }
        let archive = self.store.archive();
        let read = archive.summary(id)?.zip(archive.manifest(&self.scratch, id)?);
        let Some((summary, manifest)) = read else {
            return Err(if archive.numbers()?.contains(&id) { Error::unreadable(id) } else { Error::UnknownEntry(id) });
        };
        let (tag, ended) = (Tag::decode(&summary.tag).unwrap_or_default(), earliest_file_time(summary.time));
        let horizon = tag.origin.began.map_or(ended, |began| began.min(ended));
        let is_committed_work = tag.role == Role::Work && summary.outcome == Outcome::Committed;
        let dawn = tag.origin.began.filter(|_| is_committed_work).map(earliest_file_time);
        let loaded = Arc::new(Loaded { id, time: summary.time, horizon, dawn, manifest: Arc::new(manifest) });
        Ok(self.loaded.lock().entry(id).or_insert(loaded).clone())
    }

    /// Whether only the store has changed a large file since an entry `sealed` it. The ctime that it is `found` with,
    /// and each that a transaction has found since, must be from that entry, from a `later` one, or from a rollback.
    pub(crate) fn explains_ctime(&self, found: &Facts, sealed: &Facts, later: &[u64]) -> Result<bool> {
        if sealed.ctime.is_none() || found.ctime == sealed.ctime {
            return Ok(true);
        }
        let noted = self.store.archive().ctimes(found.identity)?;
        let mut open = Vec::from_iter(noted.found.into_iter().map(Some).filter(|&ctime| ctime > sealed.ctime));
        open.extend(found.ctime.is_none_or(|ctime| !noted.left.contains(&ctime)).then_some(found.ctime));
        for &id in later.iter().rev() {
            if open.is_empty() {
                break;
            } else if let Some((_, item)) = self.entry(id)?.link(found.identity)? {
                // An entry that has sealed no ctime may have left any, so it explains them all.
                open.retain(|&ctime| item.object.after.ctime.is_some_and(|left| Some(left) != ctime));
            }
        }
        Ok(open.is_empty())
    }
}

impl Loaded {
    pub(crate) fn blame<T>(&self, read: Result<T, impl Into<undo_fs::Error>>) -> Result<T> {
        read.map_err(Into::<undo_fs::Error>::into).map_err(|error| {
            match error.raw_os_error().map(std::io::Error::from_raw_os_error) {
                Some(cause) if cause.kind() == std::io::ErrorKind::StaleNetworkFileHandle => {
                    Error::UnknownEntry(self.id)
                }
                _ if error.is_damage() => Error::unreadable(self.id),
                _ => error.into(),
            }
        })
    }

    /// Whether an object was made or written after the entry's transaction began.
    pub(crate) fn is_newer(&self, facts: &Facts) -> bool {
        facts.mtime.max(facts.identity.born) > self.horizon
    }

    /// Whether the entry's command brought an older object in from outside the root: by itself, or in a directory that
    /// it then took it out of.
    pub(crate) fn has_brought_in(&self, object: &Object) -> bool {
        object.is_from_outside || !object.was_there && self.dawn.is_some_and(|dawn| object.after.identity.born < dawn)
    }

    pub(crate) fn item(&self, number: u32) -> Result<Item> {
        self.blame(self.manifest.item(number))
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = Result<(u32, Item)>> {
        self.manifest.items().map(|row| self.blame(row))
    }

    pub(crate) fn top_down(&self, top: u32, when: When) -> impl Iterator<Item = Result<(u32, Item)>> {
        self.manifest.top_down(top, when).map(|row| self.blame(row))
    }

    pub(crate) fn child(&self, dir: u32, when: When, name: &[u8]) -> Result<Option<u32>> {
        self.blame(self.manifest.child(dir, when, name))
    }

    pub(crate) fn find(&self, when: When, path: &Path) -> Result<Option<u32>> {
        self.blame(self.manifest.find(when, path))
    }

    pub(crate) fn path(&self, number: u32, when: When) -> Result<Option<PathBuf>> {
        self.blame(self.manifest.path(number, when))
    }

    /// The path of an item for a message: as the entry left it, or else as it was.
    pub(crate) fn shown_path(&self, number: u32) -> Result<PathBuf> {
        let path =
            self.path(number, When::After)?.map_or_else(|| self.path(number, When::Before), |it| Ok(Some(it)))?;
        Ok(path.filter(|path| path != "").unwrap_or(".".into()))
    }

    /// One of the items that name an object.
    pub(crate) fn link(&self, identity: Identity) -> Result<Option<(u32, Item)>> {
        let number = self.blame(self.manifest.links(identity).next().transpose())?;
        number.map(|number| Ok((number, self.item(number)?))).transpose()
    }

    /// The archive's path for something within the entry.
    pub(crate) fn within(&self, path: impl AsRef<Path>) -> PathBuf {
        in_entry(self.id, path)
    }
}

/// The archive's path for something within entry `id`.
pub(crate) fn in_entry(id: u64, path: impl AsRef<Path>) -> PathBuf {
    Path::new("/").join(id.to_string()).join(path)
}
