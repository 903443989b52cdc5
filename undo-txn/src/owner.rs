//! What the index and the transaction table say of a key and of its transaction.

use std::time::SystemTime;

use undo_record::{Lsn, Xid};

use crate::Phase;

/// The state of a key's [`Owner`], as it bears on that key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// Active or prepared. It holds the key's lock.
    Open,
    /// Aborted, and the key is not yet restored.
    Aborted,
    /// Aborted. The key is restored, but others of its keys are not.
    Restored,
    /// Committed or reverted, and not yet purged.
    Ended,
}

/// The transaction that last saved or locked a key, and is not yet forgotten.
///
/// It comes from [`crate::View::owner`] or [`crate::View::scan`], and is true only for as long as that view lasts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Owner {
    /// The transaction.
    pub xid: Xid,
    /// The transaction's state, as it bears on the key.
    pub standing: Standing,
    /// Where its oldest record of the key is.
    pub(crate) lsn: Lsn,
    pub(crate) lock_only: bool,
    pub(crate) is_promised: bool,
}

impl Owner {
    /// Whether the committed state of the key is this owner's before-image, and perhaps not the live data.
    pub fn has_changed_it(&self) -> bool {
        !self.lock_only && matches!(self.standing, Standing::Open | Standing::Aborted)
    }

    /// Whether it has logged an image of the key, and not only locked it.
    pub fn has_image(&self) -> bool {
        !self.lock_only
    }

    /// Whether it has committed by a [promise](crate::Transaction::promise), and recovery may yet redo its changes.
    pub fn is_unforced(&self) -> bool {
        self.is_promised && self.standing == Standing::Ended
    }

    /// Orders owners by when they logged their keys.
    pub fn sequence(&self) -> u64 {
        self.lsn.get()
    }
}

/// What the engine knows of a transaction that is not yet forgotten.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TransactionInfo {
    /// The transaction's phase.
    pub phase: Phase,
    /// Its last heartbeat. One that is making changes logs the time twice a second.
    pub last_active: SystemTime,
    /// A time before which undo had not touched its keys, once undo has begun.
    pub undo_began: Option<SystemTime>,
    /// Whether it is prepared, or was before it ended.
    pub was_prepared: bool,
    /// Whether undo, its own or another's, may still rely on its keys. See [`crate::Plan::defer_purge_until`].
    pub serves_undo: bool,
}
