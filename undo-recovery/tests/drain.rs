//! What a drain vouches for, beside an empty backlog.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use undo_txn::{Error, ResourceManager, Undo, View};

/// Its system actions cannot be undone while it is stuck.
struct Sticky {
    is_stuck: AtomicBool,
}

impl ResourceManager for Sticky {
    type Error = Error;
    type Dirty = ();

    fn restore(&self, _: &View<Self>, _: &Undo, _: &mut ()) -> Result<(), Error> {
        Ok(())
    }

    fn sync(&self, _: ()) -> Result<(), Error> {
        Ok(())
    }

    fn undo_system_action(&self, _: &View<Self>, _: &[u8]) -> Result<(), Error> {
        if self.is_stuck.load(SeqCst) { Err(std::io::Error::other("stuck").into()) } else { Ok(()) }
    }
}

#[test]
fn a_drain_fails_while_a_system_action_is_left_in_force() {
    let dir = tempfile::tempdir().unwrap();
    let engine = undo_recovery::open(&dir, Sticky { is_stuck: true.into() }).unwrap();
    engine.read(|view| view.begin_system_action(b"lifted")).unwrap_err();
    assert!(engine.backlog().is_empty());
    assert_eq!(engine.drain().unwrap_err().to_string(), "stuck");
    engine.resource().is_stuck.store(false, SeqCst);
    engine.drain().unwrap();
}
