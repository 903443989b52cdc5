//! What a transaction, or one slice of a revert, carries until its next sync.

use std::fmt::Debug;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use undo_disk::{Id, Obj, Unsynced};
use undo_state::Timestamp;
use undo_txn::Xid;

use crate::Result;
use crate::namespace::files::Files;
use crate::namespace::logged::Profile;

/// Slow work that a restore waits for. It runs with no latch held, and the restore is then tried again.
pub trait Deferred: Debug + Send + Sync {
    /// Makes some progress, and may stop when `go_on` says no.
    fn run(&self, files: &Files, go_on: &dyn Fn() -> bool) -> Result<()>;
}

/// The changes that are not yet synced, and what undo remembers for as long.
#[derive(Debug, Default)]
pub struct Dirty {
    unsynced: Unsynced,
    /// The file that undo wrote to last, open for writing.
    pub last_written: Option<Obj>,
    /// What a deferred restore waits for.
    pub deferred: Option<Arc<dyn Deferred>>,
    /// Objects that undo has failed to find since the last sync.
    pub missing: HashSet<Id>,
    /// The profile of the transaction that undo has worked on last.
    pub profile: Option<Profile>,
    pub redating: Redating,
}

/// What redating remembers during one slice of a revert.
#[derive(Debug, Default)]
pub struct Redating {
    pub stamps: HashMap<Xid, Timestamp>,
    /// The files that were opened for writing, and still hold their committed bytes.
    pub unchanged: HashSet<(Xid, Id)>,
    /// The directory that was looked up last, and the one that the committed state has at its path.
    pub counterpart: Option<(Id, Option<Id>)>,
}

impl Deref for Dirty {
    type Target = Unsynced;

    fn deref(&self) -> &Unsynced {
        &self.unsynced
    }
}

impl DerefMut for Dirty {
    fn deref_mut(&mut self) -> &mut Unsynced {
        &mut self.unsynced
    }
}

impl From<Dirty> for Unsynced {
    fn from(dirty: Dirty) -> Unsynced {
        dirty.unsynced
    }
}
