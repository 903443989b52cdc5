//! Reading within a transaction from other threads. A [`crate::Transaction`] itself is not `Sync`.

use undo_record::Xid;

use crate::engine::Core;
use crate::transaction::Health;
use crate::{ResourceManager, View};

/// Reads with an open transaction's changes. It comes from [`crate::Transaction::reader`].
pub struct Reader<'a, R> {
    pub(crate) core: &'a Core<R>,
    pub(crate) xid: Xid,
    pub(crate) health: &'a Health,
}

impl<R> Clone for Reader<'_, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Reader<'_, R> {}

impl<R> std::fmt::Debug for Reader<'_, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reader").field("xid", &self.xid).finish_non_exhaustive()
    }
}

impl<'a, R: ResourceManager> Reader<'a, R> {
    /// The engine's resource manager.
    pub fn resource(self) -> &'a R {
        &self.core.resource
    }

    /// See [`crate::Transaction::read`].
    pub fn read<T>(self, read: impl FnMut(&View<R>) -> Result<T, R::Error>) -> Result<T, R::Error> {
        self.health.check()?;
        self.core.read(self.xid, read)
    }
}
