//! A resource manager with range reads: an ordered map of strings.
//!
//! The map is in memory, and each sync writes all of it to one file. That keeps the storage out of the way of the
//! example; a B-tree would use the engine in the same way. docs/resource-manager.md walks through it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use undo_txn::{Engine, Error, Owner, Plan, ResourceManager, Transaction, Undo, View};

/// Keys and their values, in order.
pub type Entries = BTreeMap<String, String>;

/// How many keys one look at the index returns.
const PAGE: usize = 256;

/// The map. A key is its own bytes, which sort as the string does. Its image is its value, or `null`, in JSON.
#[derive(Debug)]
pub struct OrderedMap {
    dir: PathBuf,
    /// What the map holds now, committed or not.
    live: Mutex<Entries>,
    /// Held for the whole of a sync, so that an older copy of the map never replaces a newer one.
    syncing: Mutex<()>,
}

fn damaged<T>(_: T) -> Error {
    Error::Damaged("the map, or its undo,".into())
}

fn decode(key: &[u8], image: &[u8]) -> Result<(String, Option<String>), Error> {
    Ok((String::from_utf8(key.into()).map_err(damaged)?, serde_json::from_slice(image).map_err(damaged)?))
}

fn assign(entries: &mut Entries, key: String, value: Option<String>) {
    match value {
        Some(value) => entries.insert(key, value),
        None => entries.remove(&key),
    };
}

impl OrderedMap {
    /// Opens and recovers the map in the directory `dir`.
    pub fn open(dir: &Path) -> Result<Engine<OrderedMap>, Error> {
        let entries = match fs::read(dir.join("map")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Entries::new(),
            bytes => serde_json::from_slice(&bytes?).map_err(damaged)?,
        };
        let map = OrderedMap { dir: dir.into(), live: Mutex::new(entries), syncing: Mutex::default() };
        undo_recovery::open(dir.join("log"), map)
    }

    fn live(&self) -> MutexGuard<'_, Entries> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn live_range(&self, keys: &Range<&str>) -> Entries {
        let live = self.live();
        let within = live.range(keys.start.to_owned()..).take_while(|(key, _)| key.as_str() < keys.end);
        within.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl ResourceManager for OrderedMap {
    type Error = Error;
    /// Whether the file is behind the map.
    type Dirty = bool;

    fn restore(&self, _: &View<Self>, undo: &Undo, dirty: &mut bool) -> Result<(), Error> {
        let (key, value) = decode(&undo.key, &undo.image)?;
        assign(&mut self.live(), key, value);
        *dirty = true;
        Ok(())
    }

    /// This also writes other transactions' uncommitted changes. That is safe, as their images are already durable.
    fn sync(&self, dirty: bool) -> Result<(), Error> {
        if !dirty {
            return Ok(());
        }
        let _turn = self.syncing.lock().unwrap_or_else(PoisonError::into_inner);
        let bytes = serde_json::to_vec(&*self.live()).map_err(io::Error::from)?;
        let mut file = File::create(self.dir.join("map.new"))?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        fs::rename(self.dir.join("map.new"), self.dir.join("map"))?;
        Ok(File::open(&self.dir)?.sync_all()?)
    }
}

/// The entries within `keys` as they are committed, with the changes of the view's own transaction.
pub fn range(view: &View<OrderedMap>, keys: Range<&str>) -> Result<Entries, Error> {
    let mut entries = view.resource().live_range(&keys);
    for (key, owner) in changed_by_others(view, &keys)? {
        let (key, committed) = decode(key.as_bytes(), &view.image(&owner)?)?;
        assign(&mut entries, key, committed);
    }
    Ok(entries)
}

/// The keys within `keys` whose live value is not the committed one. Some of them are missing from the live map.
fn changed_by_others(view: &View<OrderedMap>, keys: &Range<&str>) -> Result<Vec<(String, Owner)>, Error> {
    let (mut found, mut from) = (Vec::new(), keys.start.as_bytes().to_vec());
    loop {
        let page = view.scan(b"", &from, PAGE, |owner| owner.xid != view.xid() && owner.has_changed_it())?;
        for (key, owner) in &page {
            if key[..] >= *keys.end.as_bytes() {
                return Ok(found);
            }
            found.push((String::from_utf8(key.to_vec()).map_err(damaged)?, *owner));
        }
        match page.last() {
            Some((last, _)) if page.len() == PAGE => from = [&last[..], &[0]].concat(),
            _ => return Ok(found),
        }
    }
}

/// Adds entries, or replaces their values.
pub fn insert(txn: &mut Transaction<OrderedMap>, entries: &Entries) -> Result<(), Error> {
    txn.plan(|plan| save_all(plan, entries.keys()))?;
    txn.apply(|view, dirty| {
        view.resource().live().extend(entries.clone());
        *dirty = true;
        Ok(())
    })
}

/// Removes the entries within `keys`. It waits for other transactions that have changed any.
pub fn remove_range(txn: &mut Transaction<OrderedMap>, keys: Range<&str>) -> Result<(), Error> {
    let saved = txn.plan(|plan| {
        // A key that another transaction has removed comes back if that one rolls back, so it must be taken too.
        let mut wanted: BTreeSet<String> = plan.resource().live_range(&keys).into_keys().collect();
        wanted.extend(changed_by_others(plan, &keys)?.into_iter().map(|(key, _)| key));
        save_all(plan, &wanted).map(|()| wanted)
    })?;
    // Only the saved keys: others may have added to the range since the plan.
    txn.apply(|view, dirty| {
        let mut live = view.resource().live();
        saved.iter().for_each(|key| _ = live.remove(key));
        *dirty = true;
        Ok(())
    })
}

/// Saves each key. When one is blocked it still asks for the rest, so that they are all restored with one sync.
fn save_all<'a>(plan: &Plan<OrderedMap>, keys: impl IntoIterator<Item = &'a String>) -> Result<(), Error> {
    let mut outcome = Ok(());
    for key in keys {
        let image = || Ok(serde_json::to_vec(&plan.resource().live().get(key)).map_err(io::Error::from)?);
        match plan.save(key.as_bytes(), image) {
            Err(error) if plan.is_blocked() => outcome = Err(error),
            saved => saved?,
        }
    }
    outcome
}
