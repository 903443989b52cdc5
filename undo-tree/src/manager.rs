//! Files as a resource manager: what the engine calls.
//!
//! The engine knows only keys and images. It calls in here to restore one, to make changes durable, and to purge an
//! ended transaction's stash.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::io::Errno;
use undo_disk::{Backend, Linux};
use undo_home::{Home, SpaceReserve};
use undo_recovery::Mode;
use undo_txn::{Cause, Config, Engine, ResourceManager, Undo, View, Xid};
use undo_wal::storage::Directory;

use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::history::Need;
use crate::namespace::tree::Tree;
use crate::read::observers::Observers;
use crate::read::versions::Versions;
use crate::undo::{self, Discards, Keepers, Restorer, Seen};
use crate::write::covers::Covers;
use crate::write::redo::Promised;
use crate::{Error, Result};

/// Opens and recovers a bare engine over `root`, with its log in the root's `.undo`. It has no workers and no history.
///
/// It refuses a store that `undo-fs` has made, whose history it would not keep.
pub fn open(root: &Path) -> Result<Engine<Files>> {
    let disk = Arc::new(Linux::open(root, Backend::Auto)?);
    if undo_home::has_store(root)? {
        return Err(Error::Refused("it has a store, which is for undo-fs to open".into()).at(root));
    }
    let home = Home::open(&*disk)?;
    let log = Arc::new(Directory::open(home.path(root).join("log"), Backend::Auto)?);
    let config = Config::default();
    let files = Files::new(disk, home, Box::new(()), SpaceReserve::new(log.clone(), 0, 0), config.revert_slice)?;
    undo_recovery::recover(log, files, config, Mode::Deferred, |_| Ok(()))
}

impl ResourceManager for Files {
    type Error = Error;
    type Dirty = Dirty;

    fn restore(&self, view: &View<Self>, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        dirty.sync_in_batches();
        if dirty.is_crowded(&*self.disk) {
            return Err(view.defer());
        }
        let mut tree = Tree::new(view);
        if undo.cause() == Cause::Abort {
            tree.log.recall(&mut dirty.profile)?;
        }
        tree.missing.replace(std::mem::take(&mut dirty.missing));
        let restored = Restorer { tree: &tree }.restore(undo, dirty);
        dirty.missing = tree.missing.take();
        restored
    }

    /// Other transactions get the second core. History, kept bytes and new mtimes each need the order of the log.
    fn has_lanes(&self, view: &View<Self>) -> Result<bool> {
        let tree = Tree::new(view);
        let needs_order = || -> Result<bool> {
            Ok(self.history.is_kept(&tree)?
                || tree.log.has_later_attributes(view.xid())?
                || tree.log.gives_new_mtimes()?)
        };
        Ok(view.is_alone() && !needs_order()? && self.disk.has_second_core())
    }

    fn is_independent(&self, key: &[u8], image: &[u8]) -> bool {
        undo::is_independent(key, image)
    }

    fn side_by_side(&self, own: &mut dyn FnMut(), other: &mut (dyn FnMut() + Send)) {
        self.disk.side_by_side(own, other);
    }

    fn sync_both(&self, mut own: Dirty, other: Dirty) -> Result<()> {
        own.absorb(other);
        self.sync(own)
    }

    fn run_deferred(&self, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<()> {
        match dirty.deferred.take() {
            Some(work) => work.run(self, go_on),
            None => self.sync(dirty.take_written()),
        }
    }

    fn committed(&self, xid: Xid) {
        self.part::<Versions>().note_commit(xid);
    }

    fn defer_sync(&self, dirty: Dirty) -> Result<()> {
        self.syncer.defer(dirty.into(), &mut self.part::<Promised>().0.lock());
        Ok(())
    }

    fn sync_promised(&self) -> Result<()> {
        let unsynced = std::mem::take(&mut *self.part::<Promised>().0.lock());
        self.sync(unsynced)
    }

    fn redo(&self, view: &View<Self>) -> Result<()> {
        let mut dirty = Dirty::default();
        Restorer { tree: &Tree::new(view) }.redo(&mut dirty).and(self.defer_sync(dirty))
    }

    fn remind(&self, view: &View<Self>) -> Result<()> {
        self.part::<Covers>().flush_behind(view)
    }

    fn reverted(&self, xid: Xid) {
        self.part::<Covers>().forget(xid);
        self.part::<Arc<Observers>>().announce_revert(xid);
    }

    fn is_in_use(&self, xid: Xid) -> Result<bool> {
        Ok(self.stash.top.node.has_byte_lock(xid.get())?)
    }

    fn is_out_of_space(&self, error: &Error) -> bool {
        self.is_out_of_space(error)
    }

    fn reclaim(&self, view: &View<Self>, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        if dirty.is_crowded(&*self.disk) {
            self.sync(dirty.take_written())?;
        }
        let tree = Tree::new(view);
        self.history.give_up(&tree, &"the disk is full, and the undo needs their space")?;
        self.part::<Discards>().run_short(undo.xid);
        Restorer { tree: &tree }.reclaim(undo, dirty)
    }

    fn sync(&self, dirty: Dirty) -> Result<()> {
        self.sync(dirty)
    }

    fn purge(&self, view: &View<Self>, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<bool> {
        // Only a committed transaction waits for its announcement. A commit that fails is rolled back and purged by the
        // very thread that holds the announcement, which would wait for itself.
        if view.transaction(view.xid()).is_some_and(|txn| txn.phase == undo_txn::Phase::Committed) {
            self.part::<Arc<Observers>>().await_announcement(view.xid());
        }
        let tree = Tree::new(view);
        let is_finished = match self.history.file_away(&tree, dirty, go_on)? {
            Some(is_finished) => is_finished,
            None => undo::purge(&tree, dirty, go_on)?,
        };
        if is_finished {
            self.part::<Discards>().close(&tree, dirty, go_on)?;
            self.part::<Keepers>().forget(view.xid());
            self.part::<Seen>().forget(view.xid());
        }
        Ok(is_finished)
    }

    fn undo_system_action(&self, view: &View<Self>, image: &[u8]) -> Result<()> {
        Tree::new(view).undo_system_action(image)
    }

    fn salvage(&self, view: &View<Self>, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        Restorer { tree: &Tree::new(view) }.salvage(undo, dirty)
    }

    fn salvage_rest(&self, xid: Xid, dirty: &mut Dirty) -> Result<()> {
        self.rescue_shelf(xid, dirty)
    }

    fn make_room(&self, error: &Error) -> bool {
        if error.is(Errno::MFILE) || error.is(Errno::NFILE) {
            let has_closed = self.handles.clear() | self.disk.release_descriptors();
            self.handles.set_budget(self.disk.handle_budget());
            return has_closed;
        }
        self.is_out_of_space(error) && self.part::<Discards>().give_way(self) | self.reserve.release()
    }

    fn make_room_at_a_cost(&self) -> bool {
        self.history.give_way(self, Need::Room)
            || self.part::<Discards>().run_shorter()
            || self.history.give_way(self, Need::LastResort)
    }

    fn now(&self) -> SystemTime {
        self.disk.now()
    }
}
