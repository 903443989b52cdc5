//! The trait that a resource implements. The `guide` module explains how its methods fit together.

use std::time::SystemTime;

use bytes::Bytes;
use undo_record::Xid;

use crate::View;

/// Something that transactions change in place. Start with the [guide](crate::guide).
///
/// | implement                                     | if                                                    |
/// |-----------------------------------------------|-------------------------------------------------------|
/// | `restore`, `sync`                             | always                                                |
/// | `purge`                                       | a transaction leaves something to free when it ends   |
/// | `undo_system_action`                          | the resource calls [`View::begin_system_action`]      |
/// | `run_deferred`                                | `restore` calls [`View::defer`]                       |
/// | `is_in_use`, `now`                            | other processes change the resource                   |
/// | `make_room`, `is_out_of_space`, `reclaim`     | undo needs space, and must work on a full disk        |
/// | `redo`, `defer_sync`, `sync_promised`         | transactions call [`crate::Transaction::promise`]     |
/// | `has_lanes`, `is_independent`, `side_by_side` | two threads may share a revert                        |
/// | `remind`                                      | the resource calls [`View::remind_at`]                |
/// | `reverted`                                    | something caches what readers see                     |
/// | `salvage`, `salvage_rest`                     | users can get something out of an abandoned revert    |
pub trait ResourceManager: Send + Sync + Sized + 'static {
    /// The error of this resource, and of every engine call on it. [`crate::Error`] itself will do for a simple one.
    type Error: std::error::Error + From<crate::Error> + Send + 'static;

    /// What has been changed and not yet synced. The default must mean nothing. Each transaction and each slice of a
    /// revert has its own.
    type Dirty: Default + Send;

    /// Makes `undo.key` hold `undo.image`, whatever it holds now.
    ///
    /// The change being undone may have been made wholly, partly or not at all, and the call may be repeated. Note
    /// the key in `dirty` even if it was already right: a killed process may have left it right but not durable.
    ///
    /// After an error the revert stays pending, readers go on using the image, and the call is made again later.
    fn restore(&self, view: &View<Self>, undo: &Undo, dirty: &mut Self::Dirty) -> Result<(), Self::Error>;

    /// Makes everything noted in `dirty` durable. It runs beside other calls, itself included, and may also make other
    /// transactions' changes durable.
    ///
    /// The engine logs a commit or a revert's progress on the strength of it, so it must report every failure.
    fn sync(&self, dirty: Self::Dirty) -> Result<(), Self::Error>;

    /// The purge of a committed or reverted transaction: frees what it left, if it called [`crate::Plan::needs_clean_up`].
    ///
    /// Returns whether it finished; it should stop early when `go_on` says no. It runs beside other calls, and
    /// may be repeated.
    ///
    /// The view is that of the ended transaction. It holds no latch, so other transactions may change
    /// what it says of any key meanwhile.
    fn purge(&self, view: &View<Self>, dirty: &mut Self::Dirty, go_on: &dyn Fn() -> bool) -> Result<bool, Self::Error> {
        let _ = (view, dirty, go_on);
        Ok(true)
    }

    /// Whether the revert of the view's transaction may use two threads for now.
    fn has_lanes(&self, view: &View<Self>) -> Result<bool, Self::Error> {
        let _ = view;
        Ok(false)
    }

    /// Whether a key can be restored beside, before or after any other such key. The rest are restored one by one, in
    /// the order of the log.
    fn is_independent(&self, key: &[u8], image: &[u8]) -> bool {
        let _ = (key, image);
        false
    }

    /// Runs both jobs to their end, `other` on another thread if it can.
    fn side_by_side(&self, own: &mut dyn FnMut(), other: &mut (dyn FnMut() + Send)) {
        other();
        own();
    }

    /// [`ResourceManager::sync`] of what two threads have changed side by side. One sync may serve both.
    fn sync_both(&self, own: Self::Dirty, other: Self::Dirty) -> Result<(), Self::Error> {
        self.sync(own).and_then(|()| self.sync(other))
    }

    /// Says that readers have just stopped using the before-images of aborted transaction `xid`. That changes what they
    /// see only of a key that `restore` has left unlike its image. No latch is held, and whoever waits for the revert waits
    /// for this too.
    fn reverted(&self, xid: Xid) {
        let _ = xid;
    }

    /// Called when the commit of a transaction that has keys becomes visible, before any view can see it. Every reader and
    /// writer waits meanwhile, so it must be short, and must not call the engine.
    fn committed(&self, xid: Xid) {
        let _ = xid;
    }

    /// Whether something outside the engine may still be changing the keys of aborted transaction `xid`. The engine asks
    /// every few milliseconds, and begins the undo at the first no.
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

    /// Frees now the space that restoring a key would free later, and changes nothing that a reader needs.
    ///
    /// When a revert runs out of space, it is called for every key that the transaction still owns, restored or not.
    fn reclaim(&self, view: &View<Self>, undo: &Undo, dirty: &mut Self::Dirty) -> Result<(), Self::Error> {
        let _ = (view, undo, dirty);
        Ok(())
    }

    /// Takes back the change whose `image` was given to [`View::begin_system_action`], and makes that durable itself.
    ///
    /// The change may not have been made, and the call may be repeated. Until it succeeds, every read and write fails.
    fn undo_system_action(&self, view: &View<Self>, image: &[u8]) -> Result<(), Self::Error> {
        let _ = (view, image);
        Ok(())
    }

    /// Keeps an image that [`crate::Engine::abandon`] could not restore somewhere the user can find it.
    fn salvage(&self, view: &View<Self>, undo: &Undo, dirty: &mut Self::Dirty) -> Result<(), Self::Error> {
        let _ = (view, undo, dirty);
        Ok(())
    }

    /// Keeps what `purge` would free, for a transaction that is being abandoned.
    fn salvage_rest(&self, xid: Xid, dirty: &mut Self::Dirty) -> Result<(), Self::Error> {
        let _ = (xid, dirty);
        Ok(())
    }

    /// Gives up a reserve of space, or of whatever else `error` says is lacking. It is called when undo, a purge or
    /// the logging of a decision fails. If it returns true, the engine tries once more at once.
    fn make_room(&self, error: &Self::Error) -> bool {
        let _ = error;
        false
    }

    /// Frees space by giving up something that a user would rather keep. It is called when a revert is still out of
    /// space after [`ResourceManager::reclaim`], and the two take turns for as long as it returns true and the revert
    /// fails.
    fn make_room_at_a_cost(&self) -> bool {
        false
    }

    /// Takes over the changes of a [promised](crate::Transaction::promise) commit, for [`ResourceManager::sync_promised`].
    fn defer_sync(&self, dirty: Self::Dirty) -> Result<(), Self::Error> {
        self.sync(dirty)
    }

    /// Makes durable all that [`ResourceManager::defer_sync`] has taken over, and that [`ResourceManager::redo`] has noted.
    fn sync_promised(&self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Makes the changes that the view's transaction has [promised](crate::Transaction::promise), whichever of them a
    /// crash or a failed sync has left. The call may be repeated.
    fn redo(&self, view: &View<Self>) -> Result<(), Self::Error> {
        let _ = view;
        Ok(())
    }

    /// Does what the resource has put off with [`View::remind_at`]. The view belongs to no transaction, and no plan is
    /// under way. What it logs is flushed afterwards. Without workers it is never called.
    fn remind(&self, view: &View<Self>) -> Result<(), Self::Error> {
        let _ = view;
        Ok(())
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
    /// The transaction that changed the key.
    pub xid: Xid,
    /// The key.
    pub key: Bytes,
    /// What the key must hold.
    pub image: Bytes,
    /// The time from the transaction's last heartbeat until its undo began. Neither the transaction nor its undo changed
    /// the key then, so a change stamped in this range is another program's.
    ///
    /// It is `None` in a rollback to a savepoint. [`Undo::cause`] is the plain way to ask that.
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
    /// Why the key is being restored.
    pub fn cause(&self) -> Cause {
        if self.unattended.is_some() { Cause::Abort } else { Cause::Savepoint }
    }
}
