//! Locking keys and logging their before-images.
//!
//! A key's lock is its entry in the index, so one record both locks the key and keeps its image. A plan runs under the
//! latch and must not wait there. It notes what is in its way and fails, and `Transaction::plan` clears that and runs it
//! again. Repeating is safe because a plan changes nothing, and an image of an unchanged key restores it to itself.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;

use bytes::Bytes;
use undo_record::{Body, Change, Lsn, Xid};

use crate::journal::FRAMING;
use crate::transaction::Chain;
use crate::{Error, Owner, ResourceManager, Standing, View};

/// What stands between a plan and its keys.
#[derive(Debug, Default)]
pub(crate) struct Obstacles {
    /// The open transaction met first.
    pub(crate) open: Option<Xid>,
    /// A promised commit that was met, and must be forced first.
    pub(crate) unforced: Option<Xid>,
    /// Keys of aborted transactions, in the order met.
    pub(crate) aborted: BTreeMap<Xid, Vec<(Bytes, Owner)>>,
}

/// A transaction's means to take keys, within [`crate::Transaction::plan`]. It is also a [`View`].
///
/// If another transaction is in the way, a method fails. Pass the error on: the engine waits for that transaction or
/// restores its key, and runs the closure again. What the closure had logged stays logged.
pub struct Plan<'a, R> {
    pub(crate) view: &'a View<'a, R>,
    pub(crate) chain: &'a RefCell<Chain>,
    pub(crate) obstacles: &'a RefCell<Obstacles>,
    pub(crate) logged: Cell<u64>,
}

impl<R> std::fmt::Debug for Plan<'_, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plan").field(self.view).finish_non_exhaustive()
    }
}

impl<'a, R> Deref for Plan<'a, R> {
    type Target = View<'a, R>;

    fn deref(&self) -> &View<'a, R> {
        self.view
    }
}

/// # Taking keys
impl<R: ResourceManager> Plan<'_, R> {
    /// Locks `key` and logs what `image` returns, unless the transaction has done so since its last savepoint.
    ///
    /// `image` must give what the key holds now. The lock lasts until the transaction ends.
    pub fn save(&self, key: &[u8], image: impl FnOnce() -> Result<Vec<u8>, R::Error>) -> Result<(), R::Error> {
        let own = self.access(key)?.filter(|own| !own.lock_only);
        if own.is_some_and(|own| self.chain.borrow().covers(key, own.lsn)) {
            return Ok(());
        }
        self.log(key, Some(image()?), own.is_none())?;
        if own.is_some() {
            self.chain.borrow_mut().note_saved_again(key);
        }
        Ok(())
    }

    /// Locks `key` against other writers, with no image. It must be saved before it is changed.
    pub fn lock(&self, key: &[u8]) -> Result<(), R::Error> {
        self.access(key)?.map_or_else(|| self.log(key, None, true), |_| Ok(()))
    }

    /// Gives up a key that the transaction has only locked or annotated. A saved key must not be given: it would never be
    /// restored.
    pub fn unlock(&self, key: &[u8]) -> Result<(), R::Error> {
        if self.owner(key)?.is_some_and(|owner| owner.xid == self.xid()) {
            self.view.core.journal.append(self.xid(), Body::Release(Bytes::copy_from_slice(key)))?;
        }
        Ok(())
    }

    /// Keeps `value` under a key that no other transaction uses, in place of any earlier one. It does not count
    /// against [`crate::Config::max_undo_bytes`]. `restore` is called for it as for any image.
    pub fn annotate(&self, key: &[u8], value: Vec<u8>) -> Result<(), R::Error> {
        self.log_within(None, key, Some(value), true)
    }

    /// Counts `bytes` of undo that the resource keeps outside the log, and that the next image refers to. Like logged
    /// bytes, they count toward the instant-abort threshold and [`crate::Config::max_undo_bytes`].
    pub fn count_kept(&self, bytes: u64) -> Result<(), R::Error> {
        self.admit(self.limit(), bytes)?;
        self.view.core.journal.append(self.xid(), Body::Kept(bytes))?;
        self.chain.borrow_mut().bytes += bytes;
        Ok(())
    }

    /// The bytes of undo that this run of the closure has logged. Use it to end a batch at about 1 MiB.
    pub fn logged_bytes(&self) -> u64 {
        self.logged.get()
    }

    /// A number that grows with each record of the transaction. It compares with [`Owner::sequence`].
    pub fn sequence(&self) -> u64 {
        Lsn::or_zero(self.chain.borrow().head)
    }

    fn limit(&self) -> Option<u64> {
        if self.chain.borrow().is_amended {
            return None;
        }
        [self.view.core.config.max_undo_bytes, self.chain.borrow().max_bytes].into_iter().flatten().min()
    }

    /// Fails unless `size` more bytes of undo may be logged.
    fn admit(&self, limit: Option<u64>, size: u64) -> Result<(), Error> {
        match limit.filter(|&limit| self.chain.borrow().bytes + size > limit) {
            _ if self.is_blocked() => Err(Error::Again),
            Some(limit) => Err(Error::Limit { what: "the transaction's undo, in bytes,", limit }),
            None => Ok(()),
        }
    }

    fn log(&self, key: &[u8], image: Option<Vec<u8>>, first: bool) -> Result<(), R::Error> {
        self.log_within(self.limit(), key, image, first)
    }

    fn log_within(&self, limit: Option<u64>, key: &[u8], image: Option<Vec<u8>>, first: bool) -> Result<(), R::Error> {
        self.must_be_mended()?;
        let (lock_only, head) = (image.is_none(), self.chain.borrow().head);
        let mut change = Change::new(head, Bytes::copy_from_slice(key), image.unwrap_or_default().into());
        (change.first, change.bare, change.litters) = (first, lock_only, self.chain.borrow().needs_purge);
        let size = change.encoded_len() as u64 + FRAMING;
        self.admit(limit, size)?;
        let (core, mut chain) = (self.view.core, self.chain.borrow_mut());
        if self.logged.get() == 0 && !chain.is_amended {
            // The heartbeat comes before the images. Otherwise a crash could keep them and lose it, and the transaction's
            // own changes would seem to have been made after it stopped.
            chain.tick(core, self.xid())?;
        }
        chain.head = Some(core.journal.append(self.xid(), Body::Change(change))?);
        chain.bytes += size;
        self.logged.set(self.logged.get() + size);
        Ok(())
    }
}

/// # Depending on a key without taking it
impl<R: ResourceManager> Plan<'_, R> {
    /// Makes sure that `key`'s live data is committed or the transaction's own, so that the plan can read it directly.
    ///
    /// It takes no lock, so that holds only until the closure returns. Returns the key's owner if that is this
    /// transaction.
    pub fn access(&self, key: &[u8]) -> Result<Option<Owner>, R::Error> {
        let Some(owner) = self.owner(key)? else { return Ok(None) };
        if owner.xid == self.xid() {
            return Ok(Some(owner));
        }
        self.wait_for(&owner)?;
        if !owner.has_changed_it() {
            return Ok(None);
        }
        self.obstacles.borrow_mut().aborted.entry(owner.xid).or_default().push((Bytes::copy_from_slice(key), owner));
        Err(Error::Again.into())
    }

    /// Has the plan run again when `owner` has committed or rolled back, if it is another transaction, and open.
    ///
    /// With [`View::scan`] this builds shared locks: each sharer locks a key of its own under one prefix, and a writer
    /// waits for every owner that it finds there.
    pub fn wait_for(&self, owner: &Owner) -> Result<(), R::Error> {
        if owner.is_unforced() {
            self.obstacles.borrow_mut().unforced = Some(owner.xid);
            return Err(Error::Again.into());
        } else if owner.standing != Standing::Open || owner.xid == self.xid() {
            return Ok(());
        }
        self.obstacles.borrow_mut().open.get_or_insert(owner.xid);
        Err(Error::Again.into())
    }

    /// Whether an earlier call found another transaction in its way. The plan then logs nothing more, and must end in an
    /// error.
    ///
    /// It may first go on asking for keys. Those of an aborted transaction are then restored together, with one sync.
    pub fn is_blocked(&self) -> bool {
        let obstacles = self.obstacles.borrow();
        obstacles.open.is_some() || obstacles.unforced.is_some() || !obstacles.aborted.is_empty()
    }
}

/// # Savepoints
///
/// [`Plan::save`] is enough when each key can be restored by itself. These are for keys that depend on each other.
impl<R: ResourceManager> Plan<'_, R> {
    /// Whether the transaction has a savepoint.
    pub fn has_savepoint(&self) -> bool {
        !self.chain.borrow().savepoints.is_empty()
    }

    /// Whether the transaction first took the key of `own` after its newest savepoint, or has no savepoint.
    pub fn is_since_savepoint(&self, own: &Owner) -> bool {
        self.chain.borrow().is_since_savepoint(own.lsn)
    }

    /// Like [`Plan::save`], but always logs `image`, so that a rollback to a savepoint passes through each state in turn.
    pub fn save_step(&self, key: &[u8], image: Vec<u8>) -> Result<(), R::Error> {
        let is_first = self.access(key)?.is_none_or(|own| own.lock_only);
        self.log(key, Some(image), is_first)
    }

    /// Logs an image that only a rollback to a savepoint restores, if there is a savepoint. It takes no lock.
    pub fn save_for_savepoint(
        &self,
        key: &[u8],
        image: impl FnOnce() -> Result<Vec<u8>, R::Error>,
    ) -> Result<(), R::Error> {
        if self.has_savepoint() { self.log(key, Some(image()?), false) } else { Ok(()) }
    }
}

/// # Purge
impl<R: ResourceManager> Plan<'_, R> {
    /// Has [`ResourceManager::purge`] run when the transaction has ended.
    ///
    /// The next record carries the request, so call it before saving the key whose change leaves something to free.
    pub fn needs_clean_up(&self) {
        self.chain.borrow_mut().needs_purge = true;
    }

    /// If the transaction commits, delays its purge until that of transaction `other`, whose undo may need what this
    /// one leaves behind. This transaction's keys stay in the index until then. `other` must not be open.
    pub fn defer_purge_until(&self, other: Xid) -> Result<(), R::Error> {
        self.needs_clean_up();
        let journal = &self.view.core.journal;
        if !journal.logged(self.xid(), |logged| logged.purge_after.contains(&other)) {
            journal.append(self.xid(), Body::After(other))?;
        }
        Ok(())
    }
}
