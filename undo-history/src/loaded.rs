//! The entries that one job has opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use undo_fs::archive::{Facts, Item, Manifest, Scratch, When};
use undo_fs::external::Identity;
use undo_fs::{Store, Timestamp};

use crate::tag::Tag;
use crate::{Error, Result};

/// File times come from a clock that lags by up to this.
const CLOCK_LAG: Duration = Duration::from_millis(10);

/// An entry whose manifest is open. Its methods are the manifest's, and blame damage on the entry.
#[derive(Debug)]
pub(crate) struct Loaded {
    pub(crate) id: u64,
    /// When its transaction ended.
    pub(crate) time: Timestamp,
    /// What has a later time, and is none of its items, is other work.
    horizon: Timestamp,
    pub(crate) manifest: Arc<Manifest>,
}

/// Clones share the entries that are open, and their scratch space.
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
        let (summary, manifest) = read.ok_or_else(|| Error::unreadable(id))?;
        let ended = Duration::new(summary.time.sec.max(0) as u64, summary.time.nsec).saturating_sub(CLOCK_LAG);
        let (ended, began) =
            (Timestamp::from(std::time::UNIX_EPOCH + ended), Tag::decode(&summary.tag).and_then(|it| it.origin.began));
        let horizon = began.map_or(ended, |began| began.min(ended));
        let loaded = Arc::new(Loaded { id, time: summary.time, horizon, manifest: Arc::new(manifest) });
        Ok(self.loaded.lock().entry(id).or_insert(loaded).clone())
    }

    /// Whether the store itself may have given a large file the ctime that it is `found` with: by the entry that
    /// has `sealed` it, by one of the `later` ones, or by a rollback.
    pub(crate) fn explains_ctime(&self, found: &Facts, sealed: &Facts, later: &[u64]) -> Result<bool> {
        if sealed.ctime.is_none() || found.ctime == sealed.ctime {
            return Ok(true);
        } else if self.store.archive().ctime_after_rollback(found.identity)? == found.ctime {
            return Ok(true);
        }
        for &id in later.iter().rev() {
            if let Some((_, item)) = self.entry(id)?.link(found.identity)? {
                return Ok(item.object.after.ctime.is_none_or(|ctime| Some(ctime) == found.ctime));
            }
        }
        Ok(false)
    }
}

impl Loaded {
    pub(crate) fn blame<T>(&self, read: undo_fs::Result<T>) -> Result<T> {
        read.map_err(|error| match error.raw_os_error().map(std::io::Error::from_raw_os_error) {
            Some(cause) if cause.kind() == std::io::ErrorKind::StaleNetworkFileHandle => Error::UnknownEntry(self.id),
            _ if error.is_damage() => Error::unreadable(self.id),
            _ => error.into(),
        })
    }

    /// Whether an object was made or written after the entry's transaction began.
    pub(crate) fn is_newer(&self, facts: &Facts) -> bool {
        facts.mtime.max(facts.identity.born) > self.horizon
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
