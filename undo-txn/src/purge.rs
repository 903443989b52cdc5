//! Purge: freeing what a committed or reverted transaction left behind, and then forgetting the transaction.
//!
//! The resource frees its part and syncs, and only then is `Forget` logged. A crash before that record is durable
//! repeats the purge, which finds nothing left to free, so the record needs no flush.

use undo_record::{Body, Xid};

use crate::backlog::Task;
use crate::engine::Core;
use crate::lease::{OnError, Setback, Setbacks};
use crate::view::Latch;
use crate::{ResourceManager, View};

impl<R: ResourceManager> Core<R> {
    /// Purges leased transactions, with one sync for all.
    pub(crate) fn purge(&self, xids: &[Xid], go_on: &dyn Fn() -> bool, on_error: OnError) -> Setbacks {
        let (mut setbacks, mut purged, mut dirty) = (Setbacks::new(), Vec::new(), R::Dirty::default());
        for &xid in xids.iter().take_while(|_| go_on()) {
            let purge = || self.resource.purge(&View::new(self, xid, Latch::NotHeld), &mut dirty, go_on);
            let is_finished = match self.with_room(purge) {
                Err(_) if on_error == OnError::Salvage => self.resource.salvage_rest(xid, &mut dirty).map(|()| true),
                result => result,
            };
            match is_finished {
                Ok(true) => purged.push(xid),
                Ok(false) => {}
                Err(error) => setbacks.push((xid, Setback::Failed(error.to_string()))),
            }
        }
        let forget = |&xid: &Xid| {
            let table = self.journal.table.lock();
            table.assert_leased(xid, Task::Purge);
            let body = if table.txns[&xid].spares_images { Body::ForgetSparing } else { Body::Forget };
            drop(table);
            self.append_urgently(xid, body).map(drop)
        };
        if let Err(error) = self.resource.sync(dirty).and_then(|()| purged.iter().try_for_each(forget)) {
            setbacks.extend(purged.iter().map(|&xid| (xid, Setback::Failed(error.to_string()))));
        }
        setbacks
    }
}
