//! Keeping a command from building on work that is undone.
//!
//! A command reads the directory directly and takes no lock to do so. What it writes to a file may therefore come
//! from another transaction's uncommitted changes to that file. Those can be undone and forgotten before the command
//! writes, so each command's transaction keeps a set of all the keys that undo has restored since it began. If it
//! takes one of them, it fails.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use foldhash::HashSet;
use foldhash::quality::FixedState;
use parking_lot::Mutex;
use undo_format::key::Key;
use undo_txn::Xid;

use crate::{Error, Result};

/// The hashes of the keys that undo has restored.
#[derive(Debug, Default)]
pub struct Undone(Mutex<HashSet<u64>>);

#[derive(Debug, Default)]
pub struct DirectReaders(Mutex<Vec<(Xid, Weak<Undone>)>>);

/// A file's contents count as the object.
fn hash(key: Key) -> u64 {
    let key = if let Key::Block(id, _) | Key::Span(id, _) = key { Key::Object(id) } else { key };
    FixedState::default().hash_one(key.encode())
}

impl DirectReaders {
    /// Returns a set for transaction `xid`. Undo adds each key that it restores, until the set is dropped.
    pub fn add(&self, xid: Xid) -> Arc<Undone> {
        let (undone, mut readers) = (Arc::default(), self.0.lock());
        readers.retain(|(_, undone)| undone.strong_count() > 0);
        readers.push((xid, Arc::downgrade(&undone)));
        undone
    }

    pub fn note_undone(&self, owner: Xid, key: Key) {
        for undone in self.0.lock().iter().filter(|(xid, _)| *xid != owner).filter_map(|(_, undone)| undone.upgrade()) {
            undone.0.lock().insert(hash(key));
        }
    }
}

impl Undone {
    pub fn check(&self, key: Key) -> Result<()> {
        let undone = self.0.lock();
        if !undone.is_empty() && undone.contains(&hash(key)) { Err(Error::ReadUndone) } else { Ok(()) }
    }
}
