//! What a resource manager can ask of the index while it holds the latch.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use bytes::Bytes;
use undo_record::{Body, Lsn, Xid};

use crate::engine::{Core, time_of};
use crate::index::Entry;
use crate::journal::Journal;
use crate::{Error, Phase, ResourceManager};

/// The most records that are worked on in one hold of the latch.
pub(crate) const BURST: usize = 256;

/// How the owner of a key stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Standing {
    /// Active or prepared.
    Open,
    /// Aborted, and the key is not yet restored.
    Aborted,
    /// Aborted. The key is restored, but others of its keys are not.
    Restored,
    /// Committed or reverted, and not yet cleaned up.
    Ended,
}

/// A transaction that has logged a key, and is not yet forgotten.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Owner {
    /// The transaction.
    pub xid: Xid,
    /// How it stands.
    pub standing: Standing,
    pub(crate) lsn: Lsn,
    pub(crate) lock_only: bool,
}

impl Owner {
    /// Whether the committed state of the key is this owner's before-image, and perhaps not the live data.
    pub fn has_changed_it(&self) -> bool {
        !self.lock_only && matches!(self.standing, Standing::Open | Standing::Aborted)
    }

    /// Whether it has logged an image of the key, and not only locked it.
    pub fn has_image(&self) -> bool {
        !self.lock_only
    }

    /// Orders owners by when they logged their keys.
    pub fn sequence(&self) -> u64 {
        self.lsn.get()
    }
}

/// What the engine knows of a transaction that is not yet forgotten.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TransactionInfo {
    /// Where it is in its life.
    pub phase: Phase,
    /// Its last sign of life. One at work gives a sign twice a second.
    pub last_active: SystemTime,
    /// A time before which undo had not touched its keys, once undo has begun.
    pub undo_began: Option<SystemTime>,
    /// Whether it is prepared, or was before it ended.
    pub was_prepared: bool,
    /// Whether undo, its own or another's, may still rely on its keys. See [`crate::Plan::defer_purge_until`].
    pub serves_undo: bool,
}

/// A place in a walk down a transaction's changes, which can go on in a later view. See [`View::next_changes`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ChangeCursor {
    /// The next record, once the walk has begun.
    next: Option<Option<Lsn>>,
}

impl ChangeCursor {
    /// Whether the walk has reached the transaction's first record.
    pub fn is_finished(&self) -> bool {
        self.next == Some(None)
    }
}

/// How the thread that has a view holds the engine's latch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Latch {
    NotHeld,
    Shared,
    Exclusive,
}

/// The engine while nothing changes but what the owner of the view does.
pub struct View<'a, R> {
    pub(crate) core: &'a Core<R>,
    xid: Xid,
    latch: Latch,
    pub(crate) wants_exclusive: Cell<bool>,
    pub(crate) has_deferred: Cell<bool>,
}

impl<R> std::fmt::Debug for View<'_, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("View").field("xid", &self.xid).finish_non_exhaustive()
    }
}

impl<'a, R: ResourceManager> View<'a, R> {
    pub(crate) fn new(core: &'a Core<R>, xid: Xid, latch: Latch) -> Self {
        View { core, xid, latch, wants_exclusive: Cell::new(false), has_deferred: Cell::new(false) }
    }

    /// The transaction whose own changes this view sees, or [`Xid::NONE`].
    pub fn xid(&self) -> Xid {
        self.xid
    }

    /// The resource.
    pub fn resource(&self) -> &'a R {
        &self.core.resource
    }

    /// What a reader must use in place of `key`'s live data, if another transaction has changed it.
    pub fn before_image(&self, key: &[u8]) -> Result<Option<Bytes>, R::Error> {
        let owner = self.owner(key)?.filter(|owner| owner.xid != self.xid && owner.has_changed_it());
        owner.map(|owner| self.image(&owner)).transpose()
    }

    /// Who last logged `key`.
    #[doc(hidden)]
    pub fn owner(&self, key: &[u8]) -> Result<Option<Owner>, R::Error> {
        Ok(self.core.journal.with_index(|index| index.get(key))?.and_then(|entry| self.owner_of(entry)))
    }

    /// The first `limit` keys from `from` on that start with `prefix` and whose owner `wanted` accepts, in order.
    #[doc(hidden)]
    pub fn scan(
        &self,
        prefix: &[u8],
        from: &[u8],
        limit: usize,
        wanted: impl Fn(&Owner) -> bool,
    ) -> Result<Vec<(Bytes, Owner)>, R::Error> {
        let pick = |entry| self.owner_of(entry).filter(&wanted);
        Ok(self.core.journal.with_index(|index| index.scan(prefix, from, limit, pick))?)
    }

    /// Like [`View::scan`], but also gives keys that nobody holds any more, so that it reads `limit` keys at most.
    pub fn scan_all(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<(Bytes, Option<Owner>)>, R::Error> {
        let pick = |entry| Some(self.owner_of(entry));
        Ok(self.core.journal.with_index(|index| index.scan(prefix, from, limit, pick))?)
    }

    /// What is known of transaction `xid`, unless it is forgotten.
    pub fn transaction(&self, xid: Xid) -> Option<TransactionInfo> {
        let table = self.core.journal.table.lock();
        table.txns.get(&xid).map(|txn| TransactionInfo {
            phase: txn.phase,
            last_active: time_of(txn.logged.last_active),
            undo_began: (txn.logged.undo_began > 0).then(|| time_of(txn.logged.undo_began)),
            was_prepared: txn.logged.was_prepared,
            serves_undo: matches!(txn.phase, Phase::Aborted | Phase::Reverted)
                || txn.logged.defers_purge_v1 && table.purge_waits_for(txn).is_some(),
        })
    }

    /// Whether any transaction is aborted and not yet reverted.
    pub fn has_aborted(&self) -> bool {
        !self.core.journal.table.lock().aborted.is_empty()
    }

    /// Enters `key` in the index under this view's transaction, so that its undo can remember something. The mark is
    /// not flushed, so a crash may lose it.
    pub fn mark(&self, key: &[u8]) -> Result<(), R::Error> {
        if self.xid != Xid::NONE {
            self.core.append_urgently(self.xid, Body::Mark(Bytes::copy_from_slice(key)))?;
        }
        Ok(())
    }

    /// The error with which `restore` puts off slow work to [`ResourceManager::run_deferred`]. Not for a rollback to
    /// a savepoint.
    pub fn defer(&self) -> R::Error {
        self.has_deferred.set(true);
        Error::Again.into()
    }

    /// The owner's oldest image of its key.
    #[doc(hidden)]
    pub fn image(&self, owner: &Owner) -> Result<Bytes, R::Error> {
        match self.core.journal.read_link(owner.xid, owner.lsn)? {
            (Body::Change(change), _) => Ok(change.image),
            _ => Err(Error::Damaged(format!("the index entry for transaction {}", owner.xid)).into()),
        }
    }

    /// Whether other callers are waiting, so that long work should give up the latch and go on in a new call.
    pub fn is_contended(&self) -> bool {
        self.core.waiting.load(Ordering::Relaxed) > 0
    }

    /// Announces a temporary change that belongs to no transaction, such as lifting a permission.
    ///
    /// `image` is made durable. [`ResourceManager::undo_system_action`] receives it at [`View::undo_system_actions`] with the returned mark,
    /// when the view ends, or after a crash, so nobody else ever sees the change.
    #[doc(hidden)]
    pub fn begin_system_action(&self, image: &[u8]) -> Result<usize, R::Error> {
        if self.latch != Latch::Exclusive {
            self.wants_exclusive.set(true);
            return Err(Error::Again.into());
        }
        let depth = self.core.journal.table.lock().system_actions.len();
        let lsn = self.core.append_urgently(Xid::NONE, Body::Protect(Bytes::copy_from_slice(image)))?;
        self.core.journal.flush_to(lsn).map_err(Error::from)?;
        Ok(depth)
    }

    /// The image of the newest temporary change that is still in force.
    #[doc(hidden)]
    pub fn system_action(&self) -> Option<Bytes> {
        self.core.journal.table.lock().system_actions.last().cloned()
    }

    /// Takes back the temporary changes from `mark` on, newest first.
    #[doc(hidden)]
    pub fn undo_system_actions(&self, mark: usize) -> Result<(), R::Error> {
        loop {
            let (image, depth) = match &self.core.journal.table.lock().system_actions[..] {
                [rest @ .., image] if rest.len() >= mark => (image.clone(), rest.len() as u32),
                _ => return Ok(()),
            };
            self.core.resource.undo_system_action(self, &image)?;
            // Flushed, or a crash could mend it again over what someone has done since.
            let lsn = self.core.append_urgently(Xid::NONE, Body::Mended(depth))?;
            self.core.journal.flush_to(lsn).map_err(Error::from)?;
        }
    }

    /// [`Core::with_room`]. What the first try left to be undone is undone first, or it would undo the second.
    pub(crate) fn with_room(&self, mut attempt: impl FnMut() -> Result<(), R::Error>) -> Result<(), R::Error> {
        let mut has_tried = false;
        self.core.with_room(|| {
            if std::mem::replace(&mut has_tried, true) {
                self.undo_system_actions(0)?;
            }
            attempt()
        })
    }

    /// Shows `visit` the key and image of each key that this view's transaction has changed, newest first.
    pub fn changes(&self, mut visit: impl FnMut(&[u8], Bytes) -> Result<(), R::Error>) -> Result<(), R::Error> {
        let mut records = ChangeCursor::default();
        while !records.is_finished() {
            self.next_changes(&mut records, &mut visit)?;
        }
        Ok(())
    }

    /// Does a short part of [`View::changes`], from where `records` stands. A change whose `visit` fails comes again.
    pub fn next_changes(
        &self,
        records: &mut ChangeCursor,
        mut visit: impl FnMut(&[u8], Bytes) -> Result<(), R::Error>,
    ) -> Result<(), R::Error> {
        let next = records.next.get_or_insert_with(|| self.core.journal.logged(self.xid, |logged| logged.head));
        let mut log = self.core.journal.wal.backwards();
        for _ in 0..BURST {
            let Some(lsn) = *next else { break };
            let (body, prev) = Journal::follow_link(&mut log, self.xid, lsn)?;
            if let Body::Change(change) = body
                && change.first
                && !change.bare
            {
                visit(&change.key, change.image)?;
            }
            *next = prev;
            if self.is_contended() {
                break;
            }
        }
        Ok(())
    }

    fn owner_of(&self, entry: Entry) -> Option<Owner> {
        let table = self.core.journal.table.lock();
        let txn = table.txns.get(&entry.xid)?;
        let standing = match txn.phase {
            Phase::Active | Phase::Prepared => Standing::Open,
            Phase::Aborted if Some(entry.lsn) <= txn.logged.next => Standing::Aborted,
            Phase::Aborted => Standing::Restored,
            _ => Standing::Ended,
        };
        Some(Owner { xid: entry.xid, standing, lsn: entry.lsn, lock_only: entry.lock_only })
    }
}
