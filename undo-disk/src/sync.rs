//! Forcing changes to the disk.
//!
//! Whoever changes an object lists it in an [`Unsynced`], and later hands that to the [`Syncer`].
//!
//! One `syncfs` is cheaper than a sync of each of many objects, and serves all who wait for it. But it also waits for
//! what other programs have written. So it is used early while they have little. While they have much, objects go on
//! being synced one by one, until that has taken about as long as the `syncfs` would.
//!
//! The kernel reports a lost write once, to whoever syncs first. So the syncer counts failed syncs, and a sync fails if
//! any other has since its changes began.

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use undo_state::FileType;

use crate::{Disk, Handle, Id, Obj};

/// Past this many objects, a `syncfs` is cheaper unless it has much else to write.
const FEW: usize = 32;
/// Syncing one more object takes about as long as writing this many bytes.
const BYTES_PER_SYNC: u64 = 256 << 10;
/// So much counts as unsynced even on an idle machine: the kernel's count lags, and takes in the caller's own metadata.
const IDLE_BYTES: u64 = 1 << 20;

/// Whether a `syncfs` would now be cheaper than a sync of each of so many `objects`.
pub fn is_worth_a_syncfs(objects: usize) -> bool {
    objects > FEW && crate::linux::unsynced_bytes().unwrap_or(0) / BYTES_PER_SYNC < objects as u64
}

/// What has been changed and not yet synced.
#[derive(Debug, Default)]
pub struct Unsynced {
    few: Vec<(Id, Handle)>,
    everything: bool,
    /// How many objects past [`FEW`] may yet be synced one by one. It is worked out when the first of them comes.
    allowance: Option<u64>,
    /// Whether its owner asks [`Unsynced::is_crowded`] often, and closes handles by syncing early.
    is_batched: bool,
    /// Written files that need a sync each, because one of the whole filesystem would not report their errors.
    written: Vec<(Id, Handle)>,
    /// How many syncs had failed before the first change.
    failures: Option<u64>,
}

impl Unsynced {
    /// Whether nothing has been noted.
    pub fn is_empty(&self) -> bool {
        self.failures.is_none()
    }

    /// Whether the sync will take in the whole filesystem, so that no further object need be named.
    pub fn is_everything(&self) -> bool {
        self.everything
    }

    /// Makes the sync fail if more than `failures` have. Call it for changes that began before they were noted.
    pub fn began_at(&mut self, failures: u64) {
        self.failures = Some(self.failures.map_or(failures, |own| own.min(failures)));
    }

    /// Whether a sync has failed since its first change, so that its own would.
    pub fn may_be_lost(&self, syncer: &Syncer) -> bool {
        self.failures.is_some_and(|failures| failures != syncer.failures())
    }

    /// Promises a call of [`Unsynced::is_crowded`] after each few changes, none of which goes on after that call.
    pub fn sync_in_batches(&mut self) {
        self.is_batched = true;
    }

    fn has_batch(&self) -> bool {
        self.is_batched && self.allowance.is_some()
    }

    /// Whether so many objects are open that [`Unsynced::take_written`] is due.
    pub fn is_crowded(&self, disk: &dyn Disk) -> bool {
        self.written.len() + if self.has_batch() { self.few.len() } else { 0 } >= batch_size(disk)
    }

    /// The written files, and any batch of other objects, to be synced early. If that fails, so does the sync of the rest.
    pub fn take_written(&mut self) -> Unsynced {
        let few = if self.has_batch() { std::mem::take(&mut self.few) } else { Vec::new() };
        Unsynced { few, written: std::mem::take(&mut self.written), failures: self.failures, ..Unsynced::default() }
    }

    /// Whether one more object is to be synced by itself.
    fn admits_another(&mut self, disk: &dyn Disk) -> bool {
        let has_handles = self.few.len() < 4 || !disk.is_short_of_handles();
        if self.allowance.is_none() && self.few.len() < FEW && has_handles {
            return true;
        }
        // The allowance is cut by a margin, since a little is always unsynced, and some of that is the caller's own.
        let worth = || (disk.unsynced_bytes().unwrap_or(0) / BYTES_PER_SYNC).saturating_sub(2 * FEW as u64);
        let left = self.allowance.unwrap_or_else(worth).checked_sub(1);
        self.allowance = left.filter(|_| self.is_batched || has_handles);
        self.allowance.is_some()
    }

    /// Closes the handles if there are many. The sync then takes in the whole filesystem.
    pub fn close_if_many(&mut self) {
        if self.everything || self.few.len() > FEW {
            (self.everything, self.few) = (true, Vec::new());
        }
    }

    /// Takes on the changes of `other`.
    pub fn absorb(&mut self, other: impl Into<Unsynced>) {
        let other = other.into();
        self.few.extend(other.few);
        self.written.extend(other.written);
        self.everything |= other.everything;
        other.failures.inspect(|&failures| self.began_at(failures));
    }
}

/// How many files are kept open to be synced one by one.
pub fn batch_size(disk: &dyn Disk) -> usize {
    (disk.handle_budget() / 4).clamp(2, FEW)
}

/// Makes changes durable, for any number of threads.
#[derive(Debug)]
pub struct Syncer {
    disk: Arc<dyn Disk>,
    /// How many syncs have failed. The kernel reports a lost write once, to whoever syncs first, so it may be anyone's.
    failures: AtomicU64,
    /// The objects of all the syncs that are under way.
    objects: AtomicUsize,
    /// How many syncs of everything have begun, and the number of the last that has succeeded. One runs at a time.
    full_syncs: AtomicU64,
    last_full_sync: Mutex<u64>,
    under_way: Mutex<Vec<Weak<Attempt>>>,
}

/// A sync of some objects.
#[derive(Debug)]
struct Attempt {
    ids: Vec<Id>,
    /// Held until the sync's failure, if any, is counted.
    running: Mutex<()>,
}

impl Syncer {
    /// A syncer for `disk`, with no failures counted.
    pub fn new(disk: Arc<dyn Disk>) -> Syncer {
        let (failures, objects, full_syncs, last_full_sync, under_way) = Default::default();
        Syncer { disk, failures, objects, full_syncs, last_full_sync, under_way }
    }

    /// How many syncs have failed so far.
    pub fn failures(&self) -> u64 {
        self.failures.load(Ordering::SeqCst)
    }

    /// Notes a file that is open and about to be written. Its own descriptor is kept for the sync: a descriptor reports
    /// every write that is lost after it was opened, and a later one only those that nobody has been told of.
    pub fn touch_written(&self, unsynced: &mut Unsynced, file: &Obj) {
        let disk = &*self.disk;
        unsynced.failures.get_or_insert_with(|| self.failures());
        if !disk.syncfs_reports_errors() {
            unsynced.few.retain(|(id, _)| *id != file.id());
            if unsynced.written.iter().all(|(id, _)| *id != file.id()) {
                unsynced.written.push((file.id(), file.node.clone()));
            }
        } else if let Some((_, node)) = unsynced.few.iter_mut().find(|(id, node)| *id == file.id() && !node.is_open()) {
            *node = file.node.clone();
        } else {
            self.touch(unsynced, file);
        }
    }

    /// Notes `obj` for the sync. Call it before changing the object.
    pub fn touch(&self, unsynced: &mut Unsynced, obj: &Obj) {
        let disk = &*self.disk;
        unsynced.failures.get_or_insert_with(|| self.failures.load(Ordering::SeqCst));
        if unsynced.everything || unsynced.few.iter().chain(&unsynced.written).any(|(id, _)| *id == obj.id()) {
            return;
        }
        let can_be_opened = matches!(obj.stat.kind, FileType::File | FileType::Dir);
        if can_be_opened && unsynced.admits_another(disk) {
            unsynced.few.push((obj.id(), obj.node.clone()));
        } else {
            (unsynced.everything, unsynced.few) = (true, Vec::new());
        }
    }

    /// Has `later` take on the changes of `unsynced`, with no file open for writing: such a file could not be executed
    /// meanwhile. It needs a `syncfs` that [reports errors](Disk::syncfs_reports_errors).
    pub fn defer(&self, unsynced: Unsynced, later: &mut Unsynced) {
        unsynced.failures.inspect(|&failures| later.began_at(failures));
        later.everything |= unsynced.everything;
        for (id, node) in unsynced.few {
            if later.everything || later.few.iter().any(|(other, _)| *other == id) {
                continue;
            }
            let reader = if node.is_open() && id != Id::ROOT { node.open(false).ok() } else { Some(node) };
            match reader.filter(|_| later.admits_another(&*self.disk)) {
                Some(reader) => later.few.push((id, reader)),
                None => (later.everything, later.few) = (true, Vec::new()),
            }
        }
    }

    /// Returns once the changes are durable. It fails if any sync has since they began.
    pub fn sync(&self, unsynced: Unsynced) -> io::Result<()> {
        let disk = &*self.disk;
        let Some(failures) = unsynced.failures else { return Ok(()) };
        let own = unsynced.few.len();
        let all = own + self.objects.fetch_add(own, Ordering::Relaxed);
        let is_quiet = || {
            disk.syncfs_reports_errors()
                && disk.unsynced_bytes().is_some_and(|bytes| bytes <= IDLE_BYTES + all as u64 * BYTES_PER_SYNC / 4)
        };
        let synced =
            self.sync_objects(&unsynced, unsynced.everything || own > 0 && all >= disk.several() && is_quiet());
        self.objects.fetch_sub(own, Ordering::Relaxed);
        synced?;
        if self.failures.load(Ordering::SeqCst) != failures {
            return Err(io::Error::other("a sync has failed since these changes were made, so they may be lost"));
        }
        Ok(())
    }

    fn count_failure(&self, _: &io::Error) {
        self.failures.fetch_add(1, Ordering::SeqCst);
    }

    fn sync_objects(&self, unsynced: &Unsynced, all_at_once: bool) -> io::Result<()> {
        let disk = &*self.disk;
        let each = |objects: &[(Id, Handle)]| {
            let (ids, nodes): (_, Vec<Handle>) = objects.iter().cloned().unzip();
            // A sync may open each of its objects again, so they go in chunks to bound the descriptors in use.
            let all = || nodes.chunks(FEW).try_fold(true, |so_far, nodes| Ok(so_far && disk.sync(nodes)?));
            self.attempt(ids, || all().inspect_err(|error| self.count_failure(error)))
        };
        if all_at_once || !each(&[&unsynced.few[..], &unsynced.written].concat())? {
            self.sync_everything(|| disk.sync_everything())?;
            // The written files are open already, so their sync cannot return false for want of a descriptor.
            each(&unsynced.written)?;
        }
        Ok(())
    }

    /// Returns when a `syncfs` has succeeded that began after this call did. It may be another thread's.
    fn sync_everything(&self, syncfs: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let too_early = self.full_syncs.load(Ordering::SeqCst);
        let mut last = self.last_full_sync.lock();
        if *last <= too_early {
            let number = self.full_syncs.fetch_add(1, Ordering::SeqCst) + 1;
            syncfs().inspect_err(|error| self.count_failure(error))?;
            *last = number;
        }
        Ok(())
    }

    /// Runs `sync`, and waits for the syncs under way that share an object: one may have been told of its error.
    fn attempt<T>(&self, ids: Vec<Id>, sync: impl FnOnce() -> T) -> T {
        let own = Arc::new(Attempt { ids, running: Mutex::new(()) });
        let running = own.running.lock();
        self.under_way.lock().push(Arc::downgrade(&own));
        let outcome = sync();
        drop(running);
        let mut under_way = self.under_way.lock();
        under_way.retain(|other| other.upgrade().is_some_and(|other| other.running.is_locked()));
        let others: Vec<_> = under_way.iter().filter_map(Weak::upgrade).collect();
        drop(under_way);
        let rivals = others.iter().filter(|other| other.ids.iter().any(|id| own.ids.contains(id)));
        rivals.for_each(|rival| drop(rival.running.lock()));
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn syncer() -> Syncer {
        Syncer::new(Arc::new(crate::Linux::open(&std::env::temp_dir(), crate::Backend::Sync).unwrap()))
    }

    #[test]
    fn a_syncfs_that_is_under_way_does_not_serve_a_later_change() {
        let (syncer, calls) = (&syncer(), &AtomicU64::new(0));
        let count = || Ok(_ = calls.fetch_add(1, Ordering::SeqCst));
        std::thread::scope(|scope| {
            let with_a_latecomer = || {
                scope.spawn(move || syncer.sync_everything(count).unwrap());
                std::thread::sleep(std::time::Duration::from_millis(20));
                count()
            };
            syncer.sync_everything(with_a_latecomer).unwrap();
        });
        assert_eq!(calls.load(Ordering::SeqCst), 2);
    }

    #[test]
    fn a_sync_learns_of_a_failure_that_another_has_yet_to_count() {
        let (syncer, [shared, apart]) = (&syncer(), [b"a", b"b"].map(|name| Id::announced(Some(name))));
        let ((began, has_begun), (synced, has_synced)) = (mpsc::channel(), mpsc::channel());
        let fail_late = move || {
            began.send(()).unwrap();
            has_synced.recv().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(20));
            syncer.failures.fetch_add(1, Ordering::SeqCst);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| syncer.attempt(vec![shared], fail_late));
            has_begun.recv().unwrap();
            syncer.attempt(vec![apart], || ());
            syncer.attempt(vec![apart, shared], || synced.send(()).unwrap());
            assert_eq!(syncer.failures.load(Ordering::SeqCst), 1);
        });
    }
}
