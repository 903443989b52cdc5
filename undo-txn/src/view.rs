//! What a resource manager can ask of the index while it holds the latch.
//!
//! A view is only ever lent to a closure or a method, for one hold of the latch. So what it says of a key cannot go out
//! of date before the resource has acted on it.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use undo_record::{Body, Lsn, Xid};

use crate::engine::{Core, time_of};
use crate::index::Entry;
use crate::journal::Journal;
use crate::{Error, Owner, Phase, ResourceManager, Standing, TransactionInfo};

/// The most records that are worked on in one hold of the latch.
pub(crate) const BURST: usize = 256;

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

/// A look at the version index, during which no other transaction changes the resource.
///
/// The engine lends one to each read, change and restore. Other writers wait while it lasts, so keep the work short.
/// The one exception is the view of [`ResourceManager::purge`], which holds nobody up.
pub struct View<'a, R> {
    pub(crate) core: &'a Core<R>,
    xid: Xid,
    latch: Latch,
    /// A read has asked to begin a system action, and is to be run again under the exclusive latch.
    pub(crate) wants_exclusive: Cell<bool>,
    /// [`View::defer`] has been called.
    pub(crate) has_deferred: Cell<bool>,
    /// [`View::is_contended`] has said so.
    pub(crate) is_giving_way: Cell<bool>,
    /// A failure may have left a system action in force.
    has_failed: Cell<bool>,
    /// The image that was read last. A resource often asks several questions of one key in a row.
    last_image: RefCell<Option<(Lsn, Bytes)>>,
}

impl<R> std::fmt::Debug for View<'_, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("View").field("xid", &self.xid).finish_non_exhaustive()
    }
}

/// # Reading a key
impl<'a, R: ResourceManager> View<'a, R> {
    pub(crate) fn new(core: &'a Core<R>, xid: Xid, latch: Latch) -> Self {
        let (wants_exclusive, has_deferred, is_giving_way, has_failed, last_image) = Default::default();
        View { core, xid, latch, wants_exclusive, has_deferred, is_giving_way, has_failed, last_image }
    }

    /// The transaction whose own changes this view sees, or [`Xid::NONE`].
    pub fn xid(&self) -> Xid {
        self.xid
    }

    /// The resource.
    pub fn resource(&self) -> &'a R {
        &self.core.resource
    }

    /// The engine's settings.
    pub fn config(&self) -> &'a crate::Config {
        &self.core.config
    }

    /// What a reader must use in place of `key`'s live data, if another transaction has changed it.
    pub fn before_image(&self, key: &[u8]) -> Result<Option<Bytes>, R::Error> {
        let owner = self.owner(key)?.filter(|owner| owner.xid != self.xid && owner.has_changed_it());
        owner.map(|owner| self.image(&owner)).transpose()
    }

    /// Whether other callers are waiting, so that long work should give up the latch and go on in a new call.
    pub fn is_contended(&self) -> bool {
        self.is_giving_way.set(self.is_giving_way.get() || self.has_waiters());
        self.has_waiters()
    }

    /// Like [`View::is_contended`], for work that does not come straight back for the latch.
    pub fn has_waiters(&self) -> bool {
        self.core.waiting.load(Ordering::Relaxed) > 0
    }
}

/// # Owners and ranges
///
/// The [guide](crate::guide#4-reading-a-range) builds a range read from these.
impl<R: ResourceManager> View<'_, R> {
    /// The transaction that last saved or locked `key`, unless it has released the key or is forgotten.
    ///
    /// That may be this view's own, or one that has ended. See [`Owner::has_changed_it`].
    pub fn owner(&self, key: &[u8]) -> Result<Option<Owner>, R::Error> {
        Ok(self.core.journal.with_index(|index| index.get(key))?.and_then(|entry| self.owner_of(entry)))
    }

    /// What the key held before `owner` first changed it. `owner` must come from this view, and [`Owner::has_image`].
    pub fn image(&self, owner: &Owner) -> Result<Bytes, R::Error> {
        let mut last = self.last_image.borrow_mut();
        if let Some((_, image)) = last.as_ref().filter(|(lsn, _)| *lsn == owner.lsn) {
            return Ok(image.clone());
        }
        match self.core.journal.read_link(owner.xid, owner.lsn)? {
            (Body::Change(change), _) => Ok(last.insert((owner.lsn, change.image)).1.clone()),
            _ => Err(Error::Damaged(format!("the index entry for transaction {}", owner.xid)).into()),
        }
    }

    /// The first `limit` keys that start with `prefix`, are not below `from`, and have an owner that `wanted` accepts, in
    /// the order of their bytes.
    ///
    /// An empty `prefix` matches every key, and `from` is a whole key, with its prefix.
    ///
    /// Fewer than `limit` means that there are no more. For the next page, pass the last key with a zero byte added as
    /// `from`. The time taken grows with the keys passed over too; [`View::scan_all`] bounds it.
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

    /// Like [`View::scan`], but also gives keys that have no owner any more, so that it reads `limit` keys at most.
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

    /// Whether this view's transaction is the only one that is not forgotten, so that no key has another owner.
    pub fn is_alone(&self) -> bool {
        self.core.journal.table.lock().txns.keys().all(|&xid| xid == self.xid)
    }

    /// Whether `key` belongs to a [promised](crate::Transaction::promise) commit whose forcing has failed, so that the
    /// live data may be wrong until it is redone.
    pub fn may_be_lost(&self, key: &[u8]) -> Result<bool, R::Error> {
        let failed_below = self.core.journal.table.lock().failed_below;
        Ok(failed_below > 0 && self.owner(key)?.is_some_and(|it| it.is_unforced() && it.xid.get() < failed_below))
    }

    /// Whether any transaction is aborted and not yet reverted.
    pub fn has_aborted(&self) -> bool {
        !self.core.journal.table.lock().aborted.is_empty()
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
        Some(Owner {
            xid: entry.xid,
            standing,
            lsn: entry.lsn,
            lock_only: entry.lock_only,
            is_promised: txn.logged.is_promised,
        })
    }
}

/// # A transaction's own changes
impl<R: ResourceManager> View<'_, R> {
    /// Shows `visit` each key that this view's transaction has changed, with its oldest image, newest key first.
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
        self.next_keys(records, |key, image| image.map_or(Ok(()), |image| visit(key, image)))
    }

    /// Like [`View::next_changes`], but also shows each key that the transaction has locked, with no image.
    pub fn next_keys(
        &self,
        records: &mut ChangeCursor,
        mut visit: impl FnMut(&[u8], Option<Bytes>) -> Result<(), R::Error>,
    ) -> Result<(), R::Error> {
        let next = records.next.get_or_insert_with(|| self.core.journal.logged(self.xid, |logged| logged.head));
        let mut log = self.core.journal.wal.backwards();
        for _ in 0..BURST {
            let Some(lsn) = *next else { break };
            let (body, prev) = Journal::follow_link(&mut log, self.xid, lsn)?;
            if let Body::Change(change) = body
                && change.first
            {
                visit(&change.key, (!change.bare).then_some(change.image))?;
            }
            *next = prev;
            if self.is_contended() {
                break;
            }
        }
        Ok(())
    }
}

/// # Within a restore
impl<R: ResourceManager> View<'_, R> {
    /// Makes this view's transaction the lock-only owner of `key`, so that one step of its undo can leave word for a later
    /// one, which finds it with [`View::owner`] or [`View::scan`].
    ///
    /// It replaces any other owner, so use a key that no other transaction does. A crash may lose the mark, as it is not
    /// flushed.
    pub fn mark(&self, key: &[u8]) -> Result<(), R::Error> {
        if self.xid != Xid::NONE {
            self.core.append_urgently(self.xid, Body::Mark(Bytes::copy_from_slice(key)))?;
        }
        Ok(())
    }

    /// Like [`View::mark`], and no crash loses it. It costs a flush of the log while others wait.
    pub fn mark_durably(&self, key: &[u8]) -> Result<(), R::Error> {
        self.mark(key)?;
        let flushed = self.core.journal.wal.flush();
        Ok(flushed.inspect_err(|_| self.core.has_lost_mark.store(true, Ordering::Relaxed)).map_err(Error::from)?)
    }

    /// Has [`ResourceManager::purge`] run when this view's transaction has ended, for a restore that leaves something to
    /// tidy. Unlike [`crate::Plan::needs_clean_up`] it is not logged, so a crash may lose it.
    pub fn needs_clean_up_after_undo(&self) {
        if let Some(txn) = self.core.journal.table.lock().txns.get_mut(&self.xid) {
            txn.logged.needs_purge = true;
        }
    }

    /// The error with which `restore` puts off slow work to [`ResourceManager::run_deferred`]. Note the work in the `Dirty`
    /// first.
    pub fn defer(&self) -> R::Error {
        self.has_deferred.set(true);
        Error::Again.into()
    }

    /// [`Core::with_room`], for work that can be repeated. A system action that is undone late would spoil it, so it
    /// starts with none left from a failure, and starts again if it has gone on past one.
    pub(crate) fn with_room(&self, mut attempt: impl FnMut() -> Result<(), R::Error>) -> Result<(), R::Error> {
        const MAX_TRIES: usize = 3;
        self.core.with_room(|| {
            for _ in 0..MAX_TRIES {
                self.mend()?;
                attempt().inspect_err(|_| self.has_failed.set(true))?;
                if !self.has_failed.get() {
                    return Ok(());
                }
            }
            Err(Error::Again.into())
        })
    }

    /// Call it before logging an image. One that is read past a failed system action may hold that action's change.
    pub(crate) fn must_be_mended(&self) -> Result<(), Error> {
        let unmended = || io::Error::other("a temporary change could not be taken back");
        if self.has_failed.get() { Err(unmended().into()) } else { Ok(()) }
    }

    /// Call it before a restore. It fails if that could act on something that an earlier failure has left.
    pub(crate) fn mend(&self) -> Result<(), R::Error> {
        if self.core.has_lost_mark.load(Ordering::Relaxed) {
            self.core.journal.wal.flush().map_err(Error::from)?;
        }
        if self.has_failed.take() { self.undo_system_actions(0) } else { Ok(()) }
    }
}

/// # System actions
///
/// A system action is a temporary change that belongs to no transaction, such as lifting a permission. They nest.
impl<R: ResourceManager> View<'_, R> {
    /// Durably logs `image`, which says how to take back a change that the caller is about to make. Returns a mark for
    /// [`View::undo_system_actions`].
    ///
    /// [`ResourceManager::undo_system_action`] gets the image at that call, when the view ends, or after a crash, so no
    /// other view ever sees the change. It costs two flushes of the log.
    ///
    /// In a read, the first call fails: pass the error on, and the read is run again with the latch to itself. It cannot
    /// be used in a purge.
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

    /// The image of the newest system action that is still in force.
    pub fn system_action(&self) -> Option<Bytes> {
        self.core.journal.table.lock().system_actions.last().cloned()
    }

    /// Undoes the system action that returned `mark`, and all later ones, newest first. A mark of 0 undoes them all.
    ///
    /// If it fails within a plan, that plan can log no further image.
    pub fn undo_system_actions(&self, mark: usize) -> Result<(), R::Error> {
        self.undo_back_to(mark).inspect_err(|_| self.has_failed.set(true))
    }

    fn undo_back_to(&self, mark: usize) -> Result<(), R::Error> {
        loop {
            let (image, depth) = match &self.core.journal.table.lock().system_actions[..] {
                [rest @ .., image] if rest.len() >= mark => (image.clone(), rest.len() as u32),
                _ => return Ok(()),
            };
            self.core.resource.undo_system_action(self, &image)?;
            // The record is flushed, or recovery could undo the action again, over changes made since.
            let lsn = self.core.append_urgently(Xid::NONE, Body::Mended(depth))?;
            self.core.journal.flush_to(lsn).map_err(Error::from)?;
        }
    }
}
