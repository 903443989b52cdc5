//! Keeping what a rollback displaces.
//!
//! A rollback of a kept transaction takes constant time like any other, so nothing is observed until its keys are
//! restored. Then the rule is that of the log: a key is restored only once its observation is durable. The restore
//! that finds none observes its key and the next few, and defers itself while they are written and synced.
//!
//! After a crash some keys are observed again, when they may be restored already. So batches are numbered, and the
//! first observation of each key is the one that counts.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use undo_entry::Outcome;
use undo_entry::framing::Writer;
use undo_entry::observation::batch_name;
use undo_format::key::{Key, decode_key};
use undo_tree::namespace::dirty::{Deferred, Dirty};
use undo_tree::namespace::files::Files;
use undo_tree::namespace::tree::Tree;
use undo_tree::write::papers;
use undo_tree::write::wanted::Wanted;
use undo_txn::Xid;

use super::observe::{Observer, Purpose};
use super::tag;
use crate::{Error, Result};

/// Records are observed ahead of their restore, so that they share one sync, until the observations take this many
/// bytes.
const READ_AHEAD: usize = 4 << 20;
/// Locks and blocks add no observations, so reading ahead also stops after this many bursts of records.
const MAX_BURSTS: usize = 32;
/// Undo must finish, so after this many failed observations in a row the rollback goes on without an entry.
const MAX_FAILURES: u32 = 3;

/// The state of one rollback's observation.
pub(crate) struct Capture {
    xid: Xid,
    observer: Observer,
    next_batch: usize,
    failures: u32,
    /// Why the entry must be given up. `before_restoring` acts on this later, since giving up needs the latch.
    fatal: Option<String>,
}

impl std::fmt::Debug for Capture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Capture").field("xid", &self.xid).finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct SharedCapture(Mutex<Capture>);

impl Deferred for SharedCapture {
    fn run(&self, files: &Files, _: &dyn Fn() -> bool) -> Result<()> {
        self.0.lock().save(files)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Captures {
    /// `None` for a transaction that is not kept.
    by_xid: Mutex<HashMap<Xid, Option<Arc<SharedCapture>>>>,
}

impl Captures {
    /// Whether a rollback of the transaction is under way, and history keeps what it displaces.
    pub(crate) fn is_keeping(&self, xid: Xid) -> bool {
        self.by_xid.lock().get(&xid).is_some_and(Option::is_some)
    }

    /// Drops the capture of a transaction whose revert is finished.
    pub(crate) fn forget(&self, xid: Xid) {
        self.by_xid.lock().remove(&xid);
    }

    fn of(&self, tree: &Tree) -> Result<Option<Arc<SharedCapture>>> {
        let (xid, mut all) = (tree.view.xid(), self.by_xid.lock());
        if let Some(known) = all.get(&xid) {
            return Ok(known.clone());
        }
        let mut capture = None;
        if tag::read(tree.view, Outcome::RolledBack)?.is_some() {
            tag::number(tree.view)?;
            let observer = Observer::new(&tree.files.scratch(), Purpose::Rollback);
            capture = Some(Arc::new(SharedCapture(Mutex::new(Capture {
                xid,
                observer,
                next_batch: 0,
                failures: 0,
                fatal: None,
            }))));
        }
        all.retain(|&other, _| tree.view.transaction(other).is_some());
        all.insert(xid, capture.clone());
        Ok(capture)
    }

    /// Whether the rollback of this view's transaction is being kept.
    pub(crate) fn is_kept(&self, tree: &Tree) -> Result<bool> {
        Ok(self.of(tree)?.is_some())
    }

    /// Lets the rollback of this view's transaction go on without keeping anything.
    pub(crate) fn give_up(&self, tree: &Tree, cause: &dyn std::fmt::Display) -> Result<()> {
        if self.is_kept(tree)? {
            tag::give_up(tree.view, cause)?;
            self.by_xid.lock().insert(tree.view.xid(), None);
        }
        Ok(())
    }

    /// Defers the restore of `key` until its observation is durable. Call it before a rollback disturbs the key.
    pub(crate) fn before_restoring(&self, tree: &Tree, key: Key, dirty: &mut Dirty) -> Result<()> {
        let key = match key {
            Key::Block(id, _) | Key::Span(id, _) => Key::Object(id),
            Key::Slot(_) | Key::Object(_) => key,
            _ => return Ok(()),
        };
        let Some(shared) = self.of(tree)? else { return Ok(()) };
        // A thread that holds the capture's lock is syncing, and must not be waited for under the latch.
        if let Some(mut capture) = shared.0.try_lock() {
            if let Some(cause) = capture.fatal.take() {
                return self.give_up(tree, &cause);
            }
            match capture.observe(tree, key) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => capture.fail(tree.files, error)?,
            }
        }
        dirty.deferred = Some(shared);
        Err(tree.view.defer())
    }
}

impl Capture {
    fn is_durable(&self) -> bool {
        self.observer.is_idle() && self.observer.observations.is_empty()
    }

    /// Observes `key`, and perhaps the next few records. Returns whether `key` may be restored now.
    fn observe(&mut self, tree: &Tree, key: Key) -> Result<bool> {
        let take_up = |observer: &mut Observer, key| match observer.has_seen(key)? {
            true => Ok(()),
            false => tree.log.own_image(key)?.map_or(Ok(()), |image| observer.take_up(tree, key, &image)),
        };
        let was_durable = self.is_durable();
        take_up(&mut self.observer, key)?;
        if self.is_durable() {
            return Ok(true);
        }
        let wanted = if was_durable { tree.files.part::<Wanted>().take() } else { Vec::new() };
        for key in &wanted {
            take_up(&mut self.observer, decode_key(key)?)?;
        }
        self.observer.work(tree)?;
        // Reading ahead is skipped when a writer waits for a key, so that the writer does not also wait for others.
        for _ in 0..if was_durable && wanted.is_empty() { MAX_BURSTS } else { 0 } {
            if !self.observer.is_idle() || tree.view.is_contended() || self.observer.weight() > READ_AHEAD {
                break;
            }
            let is_last = self.observer.take_up_next(tree)?;
            self.observer.work(tree)?;
            if is_last {
                break;
            }
        }
        Ok(false)
    }

    /// Counts a failure and returns it, so that the restore is tried again. On a full disk, or after too many failures,
    /// it marks the entry to be given up instead.
    fn fail(&mut self, files: &Files, error: Error) -> Result<()> {
        let is_full = files.is_out_of_space(&error);
        self.failures += 1;
        if is_full || self.failures >= MAX_FAILURES {
            self.fatal = Some(error.to_string());
            return Ok(());
        }
        Err(error)
    }

    /// Makes durable what has been observed. It runs with no latch held.
    pub(crate) fn save(&mut self, files: &Files) -> Result<()> {
        let is_batch_ready = self.observer.is_idle() && !self.is_durable() && self.fatal.is_none();
        // A batch must not be durable before the copies that it names.
        let copies = if is_batch_ready {
            std::mem::take(&mut self.observer.dirty).into()
        } else {
            self.observer.dirty.take_written()
        };
        if let Err(error) = files.sync(copies) {
            self.fatal = Some(error.to_string());
        } else if is_batch_ready {
            self.write_batch(files).or_else(|error| self.fail(files, error))?;
        }
        Ok(())
    }

    fn write_batch(&mut self, files: &Files) -> Result<()> {
        let mut dirty = Dirty::default();
        let papers = papers(files, self.xid, &mut dirty)?;
        while papers.lookup(&batch_name(self.next_batch))?.is_some() {
            self.next_batch += 1;
        }
        let name = batch_name(self.next_batch);
        Writer::new().value(&self.observer.observations)?.write(&files.syncer, &papers, &name, &mut dirty)?;
        files.sync(dirty)?;
        (self.observer.observations, self.next_batch, self.failures) = (Vec::new(), self.next_batch + 1, 0);
        Ok(())
    }
}
