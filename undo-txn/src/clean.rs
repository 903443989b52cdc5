//! Cleaning up after ended transactions, and forgetting them.

use undo_record::{Body, Xid};

use crate::engine::Core;
use crate::{ResourceManager, View};

impl<R: ResourceManager> Core<R> {
    /// Cleans up after the claimed transactions, with one sync for all. Returns the failures.
    pub(crate) fn clean(&self, xids: &[Xid], go_on: &dyn Fn() -> bool, abandons: bool) -> Vec<(Xid, String)> {
        let (mut failures, mut cleaned, mut dirty) = (Vec::new(), Vec::new(), R::Dirty::default());
        for &xid in xids.iter().take_while(|_| go_on()) {
            let result = match self.with_room(|| self.resource.purge(&View::new(self, xid, false), &mut dirty, go_on)) {
                Err(_) if abandons => self.resource.salvage_rest(xid, &mut dirty).map(|()| true),
                result => result,
            };
            match result {
                Ok(true) => cleaned.push(xid),
                Ok(false) => {}
                Err(error) => failures.push((xid, error.to_string())),
            }
        }
        // The record needs no flush: without it the clean-up is repeated, and finds nothing.
        let forget = |()| cleaned.iter().try_for_each(|&xid| self.append_urgently(xid, Body::Forget).map(drop));
        if let Err(error) = self.resource.sync(dirty).and_then(forget) {
            failures.extend(cleaned.iter().map(|&xid| (xid, error.to_string())));
        }
        failures
    }
}
