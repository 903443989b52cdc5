//! A view gives one answer for a key, whatever the workers do meanwhile.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::sync::Barrier;

use undo_txn::{Error, ResourceManager, Undo, View};

/// A sync after a restore meets the test twice.
struct Paused(Barrier);

impl ResourceManager for Paused {
    type Error = Error;
    type Dirty = bool;

    fn restore(&self, _: &View<Self>, _: &Undo, dirty: &mut bool) -> Result<(), Error> {
        *dirty = true;
        Ok(())
    }

    fn sync(&self, dirty: bool) -> Result<(), Error> {
        if dirty {
            self.0.wait();
            self.0.wait();
        }
        Ok(())
    }
}

#[test]
fn a_revert_does_not_log_its_progress_under_a_reader() {
    let dir = tempfile::tempdir().unwrap();
    let engine = undo_recovery::open(&dir, Paused(Barrier::new(2))).unwrap();
    let mut txn = engine.begin();
    txn.set_instant_abort_threshold(0);
    txn.plan(|plan| plan.save(b"key", || Ok(b"old".to_vec()))).and_then(|()| txn.rollback()).unwrap();
    let second_look = std::thread::scope(|scope| {
        scope.spawn(|| engine.drain().unwrap());
        engine.resource().0.wait();
        engine.read(|view| {
            engine.resource().0.wait();
            // Room for the worker to overtake, if it can.
            std::thread::sleep(std::time::Duration::from_millis(100));
            view.before_image(b"key")
        })
    });
    assert_eq!(second_look.unwrap().unwrap(), "old");
}
