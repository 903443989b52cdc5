use std::time::SystemTime;

use bytes::Bytes;
use undo_record::Xid;

use crate::View;

/// Something that transactions change in place. Only `restore` and `sync` are required.
pub trait ResourceManager: Send + Sync + Sized + 'static {
    /// The error of this resource, and of every engine call on it.
    type Error: std::error::Error + From<crate::Error> + Send + 'static;

    /// A note of what has been changed and not yet synced.
    type Dirty: Default + Send;

    /// Makes `undo.key` hold `undo.image`, whatever it holds now.
    ///
    /// The change being undone may have been made wholly, partly or not at all, and the call may be repeated. Note
    /// the key in `dirty` even if it was already right: a killed process may have left it right but not durable.
    fn restore(&self, view: &View<Self>, undo: &Undo, dirty: &mut Self::Dirty) -> Result<(), Self::Error>;

    /// Makes everything noted in `dirty` durable. It runs beside other calls.
    fn sync(&self, dirty: Self::Dirty) -> Result<(), Self::Error>;

    /// Frees what an ended transaction left, if it called [`crate::Plan::needs_clean_up`].
    ///
    /// Returns whether it finished; it should stop early when `go_on` says no. It runs beside other calls, and
    /// may be repeated.
    fn clean_up(&self, xid: Xid, dirty: &mut Self::Dirty, go_on: &dyn Fn() -> bool) -> Result<bool, Self::Error> {
        let _ = (xid, dirty, go_on);
        Ok(true)
    }

    /// [`ResourceManager::clean_up`], for a resource that must look at what the transaction logged.
    ///
    /// The view is that of the ended transaction. It holds no latch, so only that transaction's own keys stand still.
    fn purge(&self, view: &View<Self>, dirty: &mut Self::Dirty, go_on: &dyn Fn() -> bool) -> Result<bool, Self::Error> {
        self.clean_up(view.xid(), dirty, go_on)
    }

    /// Whether something outside the engine may still be changing the keys of aborted transaction `xid`. Its undo
    /// does not begin until that is over.
    fn is_in_use(&self, xid: Xid) -> Result<bool, Self::Error> {
        let _ = xid;
        Ok(false)
    }

    /// Does the slow work that `restore` has put off with [`View::defer`], with no latch held. `restore` is then
    /// called again. It should make some progress, and may stop when `go_on` says no.
    fn run_deferred(&self, dirty: &mut Self::Dirty, go_on: &dyn Fn() -> bool) -> Result<(), Self::Error> {
        let _ = (dirty, go_on);
        Ok(())
    }

    /// Whether `error` says that storage is full, so that [`ResourceManager::reclaim`] may help.
    fn is_out_of_space(&self, error: &Self::Error) -> bool {
        let _ = error;
        false
    }

    /// Frees now the space that undoing a key would free later. When a revert runs out of space, it is called for
    /// every key that the transaction still owns, restored or not.
    fn reclaim(&self, view: &View<Self>, undo: &Undo, dirty: &mut Self::Dirty) -> Result<(), Self::Error> {
        let _ = (view, undo, dirty);
        Ok(())
    }

    /// Durably takes back a temporary change that was announced with [`View::begin_system_action`]. It may be repeated.
    #[doc(hidden)]
    fn undo_system_action(&self, view: &View<Self>, image: &[u8]) -> Result<(), Self::Error> {
        let _ = (view, image);
        Ok(())
    }

    /// Keeps an image that [`crate::Engine::abandon`] could not restore somewhere the user can find it.
    fn salvage(&self, view: &View<Self>, undo: &Undo, dirty: &mut Self::Dirty) -> Result<(), Self::Error> {
        let _ = (view, undo, dirty);
        Ok(())
    }

    /// Keeps what `clean_up` would free, for a transaction that is being abandoned.
    fn salvage_rest(&self, xid: Xid, dirty: &mut Self::Dirty) -> Result<(), Self::Error> {
        let _ = (xid, dirty);
        Ok(())
    }

    /// Called when undo or a decision fails. Returns true if it freed something, so that a retry may succeed.
    fn make_room(&self, error: &Self::Error) -> bool {
        let _ = error;
        false
    }

    /// The time, by the clock that stamps the resource's changes.
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}

/// One key to restore.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Undo {
    /// The transaction that changed it.
    pub xid: Xid,
    /// The key.
    pub key: Bytes,
    /// What it must hold.
    pub image: Bytes,
    /// For an aborted transaction, the time from its last sign of life until undo began: nothing that the engine
    /// knows of changed its keys then. `None` when a live transaction goes back to a savepoint, in which case
    /// every image is restored, strictly from the newest back, and not only each key's oldest.
    pub unattended: Option<std::ops::Range<SystemTime>>,
}

/// Why a key is being restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Its transaction is aborted. Only each key's oldest image is restored, and keys may come in any order.
    Abort,
    /// Its transaction goes back to a savepoint. Every image since then is restored, strictly newest first.
    Savepoint,
}

impl Undo {
    /// Why it is being restored.
    pub fn cause(&self) -> Cause {
        if self.unattended.is_some() { Cause::Abort } else { Cause::Savepoint }
    }
}
