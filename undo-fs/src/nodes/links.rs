//! Counting a file's hard links in the committed state.
//!
//! The disk's count includes links in the stash, and links that unfinished transactions have made. Each transaction
//! logs every place that it moves a link from or to. So the count is the disk's, less the stash's, and corrected at
//! each of those places by what its before-image holds.

use foldhash::HashSet;
use parking_lot::Mutex;
use undo_disk::{Id, Obj, PlaceBuf};
use undo_format::image::{Image, SlotImage};
use undo_format::key::{self, Key};
use undo_tree::namespace::locations::{Lru, lru};
use undo_tree::namespace::tree::Tree;

use crate::{Result, Timestamp};

/// A count, and what it is true for: the disk's count and ctime, and the transactions that a reader does not see.
type Counted = (u64, (u64, Timestamp, Vec<undo_txn::Xid>));

/// The latest counts. Without them, a `stat` of each of a file's N uncommitted links would cost N² lookups.
#[derive(Debug)]
pub(super) struct Counts(Mutex<Lru<Id, Counted>>);

impl Default for Counts {
    fn default() -> Self {
        Counts(Mutex::new(lru(64)))
    }
}

impl Counts {
    pub(super) fn of(&self, tree: &Tree, obj: &Obj) -> Result<u64> {
        if obj.is_dir() {
            return Ok(1);
        }
        let (id, lockers) = (obj.id(), tree.log.lockers(obj.id())?);
        if lockers.is_empty() {
            // A purge takes no latch, so one may have ended since `obj.stat` was read.
            return Ok(if obj.stat.nlink > 1 { obj.node.stat()?.nlink } else { obj.stat.nlink });
        }
        let basis = (obj.stat.nlink, obj.stat.ctime, tree.log.unfinished_lockers(id)?);
        if let Some((count, _)) = self.0.lock().get(&id).filter(|(_, known)| *known == basis) {
            return Ok(*count);
        }
        let (mut on_disk, mut stashed) = (obj.stat.nlink, 0);
        // A purge may delete a link between the count of the stash and the `stat`, so both are repeated until the link
        // count stands still.
        for _ in 0..3 {
            stashed = lockers.iter().map(|locker| tree.files.stash.count(locker.xid, id)).sum::<Result<u64>>()?;
            let before = std::mem::replace(&mut on_disk, obj.node.stat()?.nlink);
            if before == on_disk {
                break;
            }
        }
        let (mut removed, mut made, mut seen) = (0, 0, HashSet::default());
        for &xid in &basis.2 {
            tree.log.find_location(&key::intentions_from(id, xid), |place, _| {
                if seen.insert(PlaceBuf::from(place))
                    && let Some(image) = tree.log.before_image(Key::Slot(place))?
                {
                    removed += u64::from(SlotImage::decode(&image)?.occupant == Some(id));
                    made += u64::from(tree.held_at(id, place)?.is_some());
                }
                Ok(None::<()>)
            })?;
        }
        let count = (on_disk + removed).saturating_sub(stashed + made);
        self.0.lock().put(id, (count, basis));
        Ok(count)
    }
}
