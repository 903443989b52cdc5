//! Forcing changes to the disk.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::disk::{Disk, Handle};
use crate::key::Id;
use crate::object::Obj;
use crate::{FileType, Result};

/// Up to this many objects are synced one by one, which does not wait for other programs' data.
const FEW: usize = 32;

/// What has been changed and not yet synced.
#[derive(Debug, Default)]
pub(crate) struct Dirty {
    few: Vec<(Id, Handle)>,
    everything: bool,
    /// How many syncs had failed before the first change.
    failures: Option<u64>,
    /// The file that undo wrote to last, open for writing.
    pub(crate) last_written: Option<Obj>,
}

impl Dirty {
    pub(crate) fn is_empty(&self) -> bool {
        self.failures.is_none()
    }

    /// Whether the sync will take in the whole filesystem, so that no further object need be named.
    pub(crate) fn is_everything(&self) -> bool {
        self.everything
    }

    pub(crate) fn absorb(&mut self, other: Dirty) {
        self.few.extend(other.few);
        self.everything |= other.everything;
        self.failures = self.failures.into_iter().chain(other.failures).min();
    }
}

#[derive(Debug, Default)]
pub(crate) struct Syncer {
    /// The kernel reports a lost write once, to whoever syncs first. It may have been anyone's.
    failures: AtomicU64,
    syncing_everything: Mutex<()>,
    under_way: Mutex<Vec<Weak<Attempt>>>,
}

/// A sync of some objects.
#[derive(Debug)]
struct Attempt {
    ids: Vec<Id>,
    /// Held until its failure, if any, is counted.
    running: Mutex<()>,
}

impl Syncer {
    /// Call it before changing `obj`.
    pub(crate) fn touch(&self, disk: &dyn Disk, dirty: &mut Dirty, obj: &Obj) {
        dirty.failures.get_or_insert_with(|| self.failures.load(Ordering::SeqCst));
        if dirty.everything || dirty.few.iter().any(|(id, _)| *id == obj.id()) {
            return;
        }
        let can_be_opened = matches!(obj.stat.kind, FileType::File | FileType::Dir);
        if can_be_opened && dirty.few.len() < FEW && (dirty.few.len() < 4 || !disk.is_short_of_handles()) {
            dirty.few.push((obj.id(), obj.node.clone()));
        } else {
            (dirty.everything, dirty.few) = (true, Vec::new());
        }
    }

    pub(crate) fn sync(&self, disk: &dyn Disk, dirty: Dirty) -> Result<()> {
        let Some(failures) = dirty.failures else { return Ok(()) };
        let count = |_: &std::io::Error| _ = self.failures.fetch_add(1, Ordering::SeqCst);
        let (ids, nodes): (_, Vec<Handle>) = dirty.few.into_iter().unzip();
        if dirty.everything || !self.attempt(ids, || disk.sync(&nodes).inspect_err(count))? {
            let _alone = self.syncing_everything.lock();
            disk.sync_everything().inspect_err(count)?;
        }
        if self.failures.load(Ordering::SeqCst) != failures {
            return Err(
                std::io::Error::other("a sync has failed since these changes were made, so they may be lost").into()
            );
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

    #[test]
    fn a_sync_learns_of_a_failure_that_another_has_yet_to_count() {
        let (syncer, [shared, apart]) = (&Syncer::default(), [b"a", b"b"].map(|name| Id::intended(Some(name))));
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
