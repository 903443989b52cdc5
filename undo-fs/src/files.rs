//! Files as a resource manager: what the engine calls, and the state that an open store's parts share.
//!
//! The engine knows only keys and images. It calls in here to restore one, to make changes durable, and to purge an
//! ended transaction's stash, and each call goes on to [`crate::undo`] or [`crate::write::dirty`].

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::io::Errno;
use undo_txn::{Cause, ResourceManager, Undo, View, Xid};

use crate::archive::expiry::Need;
use crate::archive::undecided::Diffs;
use crate::archive::{self, capture::Captures};
use crate::disk::Disk;
use crate::external::direct_readers::DirectReaders;
use crate::format::key::Id;
use crate::home::Home;
use crate::namespace::locations::{Handles, Locations, Lru, lru};
use crate::namespace::object::Obj;
use crate::namespace::stash::{Bin, Stash};
use crate::namespace::tree::Tree;
use crate::nodes::notice::Observers;
use crate::origin::Origins;
use crate::read::listing::Listings;
use crate::read::versions::Versions;
use crate::sorted::Scratch;
use crate::undo::SpaceReserve;
use crate::undo::{Copies, Discards, Keepers, Restorer, Seen};
use crate::write::dirty::{Dirty, Syncer};
use crate::{Error, RenameFlag, Result};

/// A sorted table keeps so many bytes in memory for each record of a revert's slice. That is 1 MiB by default, and
/// little in the simulator, whose tables then spill too.
const TABLE_BYTES_PER_RECORD: usize = 128;

#[derive(Debug)]
pub(crate) struct Files {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) home: Home,
    pub(crate) stash: Stash,
    pub(crate) reserve: SpaceReserve,
    /// Undo that began before this was interrupted.
    pub(crate) opened_at: SystemTime,
    pub(crate) handles: Handles,
    pub(crate) locations: Locations,
    /// For a file with several links, the key at which the search for a spare one goes on.
    pub(crate) spare_cursors: Mutex<Lru<(Xid, Id), Vec<u8>>>,
    pub(crate) copies: Copies,
    pub(crate) seen: Seen,
    pub(crate) archive: archive::directory::Directory,
    pub(crate) captures: Captures,
    pub(crate) discards: Discards,
    pub(crate) keepers: Keepers,
    pub(crate) direct_readers: DirectReaders,
    pub(crate) origins: Origins,
    pub(crate) listings: Listings,
    pub(crate) versions: Versions,
    pub(crate) observers: Arc<Observers>,
    pub(crate) diffs: Diffs,
    table_budget: usize,
    pub(crate) syncer: Syncer,
}

impl Files {
    pub(crate) fn new(disk: Arc<dyn Disk>, home: Home, reserve: SpaceReserve, slice: usize) -> Result<Files> {
        Ok(Files {
            stash: Stash::new(home.stash()?, slice),
            opened_at: disk.now(),
            handles: Handles::new(disk.handle_budget()),
            locations: Locations::default(),
            spare_cursors: Mutex::new(lru(4096)),
            copies: Copies::default(),
            seen: Seen::default(),
            archive: archive::directory::Directory::open(&home, &*disk)?,
            captures: Captures::default(),
            discards: Discards::default(),
            keepers: Keepers::default(),
            direct_readers: DirectReaders::default(),
            origins: Origins::default(),
            listings: Listings::default(),
            versions: Versions::default(),
            observers: Arc::default(),
            diffs: Diffs::default(),
            table_budget: slice.saturating_mul(TABLE_BYTES_PER_RECORD).max(1024),
            syncer: Syncer::default(),
            disk,
            home,
            reserve,
        })
    }

    pub(crate) fn scratch(&self) -> Scratch {
        Scratch::new(self.stash.top.node.clone(), self.table_budget)
    }

    /// Notes objects that are about to change.
    pub(crate) fn touch<const N: usize>(&self, dirty: &mut Dirty, objs: [&Obj; N]) {
        objs.into_iter().for_each(|obj| self.syncer.touch(&*self.disk, dirty, obj));
    }

    /// Notes an open file whose contents are about to change.
    pub(crate) fn touch_written(&self, dirty: &mut Dirty, file: &Obj) {
        self.syncer.touch_written(&*self.disk, dirty, file);
    }

    /// Notes a name that is about to be filled or emptied.
    pub(crate) fn touch_slot(&self, dirty: &mut Dirty, dir: &Obj, name: &[u8]) {
        self.touch(dirty, [dir]);
        self.listings.note_change(dir.slot(name));
    }

    /// Where transaction `xid` is to stash the object `id`. Notes it as about to change.
    pub(crate) fn bin_for(&self, xid: Xid, id: Id, dirty: &mut Dirty) -> Result<Bin> {
        let (shelf, bin) = self.stash.make_bin(xid, id)?;
        self.touch(dirty, [&bin.0, &shelf.0, &self.stash.top]);
        Ok(bin)
    }

    /// Moves the single of transaction `xid`, if it has one, to its shelf.
    pub(crate) fn shelve_single(&self, xid: Xid, dirty: &mut Dirty) -> Result<()> {
        let Some(single) = self.stash.single(xid)? else { return Ok(()) };
        let (top, bin) = (&self.stash.top.node, self.bin_for(xid, single.id(), dirty)?);
        let rename = |name: &[u8]| Ok(top.rename(&single.trail.name, &*bin.0.node, name, RenameFlag::NoReplace)?);
        bin.add(single.id(), rename).map(drop)
    }

    pub(crate) fn sync_now<const N: usize>(&self, objs: [&Obj; N]) -> Result<()> {
        let mut dirty = Dirty::default();
        self.touch(&mut dirty, objs);
        self.sync(dirty)
    }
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

    fn run_deferred(&self, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<()> {
        if let Some(capture) = dirty.capture.take() {
            return capture.lock().save(self);
        } else if let Some(keeper) = dirty.keeper.take() {
            return keeper.sync(self);
        }
        match dirty.rescue.take() {
            Some(rescue) => rescue.lock().advance(self, go_on),
            None => self.sync(dirty.take_written()),
        }
    }

    fn committed(&self, xid: Xid) {
        self.versions.note_commit(xid);
    }

    fn reverted(&self, xid: Xid) {
        self.observers.announce_revert(xid);
    }

    fn is_in_use(&self, xid: Xid) -> Result<bool> {
        Ok(self.stash.top.node.has_command_lock(xid.get())?)
    }

    fn is_out_of_space(&self, error: &Error) -> bool {
        error.is(Errno::NOSPC) || error.is(Errno::DQUOT)
    }

    fn reclaim(&self, view: &View<Self>, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        if dirty.is_crowded(&*self.disk) {
            self.sync(dirty.take_written())?;
        }
        let tree = Tree::new(view);
        self.captures.give_up(&tree, &"the disk is full, and the undo needs their space")?;
        self.discards.run_short(undo.xid);
        Restorer { tree: &tree }.reclaim(undo, dirty)
    }

    fn sync(&self, mut dirty: Dirty) -> Result<()> {
        self.archive.ctimes.save(self, &mut dirty);
        self.syncer.sync(&*self.disk, dirty)?;
        self.home.must_exist()
    }

    fn purge(&self, view: &View<Self>, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<bool> {
        // A commit that fails is rolled back, and purged, by the very thread that holds its announcement.
        if view.transaction(view.xid()).is_some_and(|txn| txn.phase == undo_txn::Phase::Committed) {
            self.observers.await_announcement(view.xid());
        }
        let tree = Tree::new(view);
        let is_finished = archive::file_away::purge(&tree, dirty, go_on)?;
        if is_finished {
            self.discards.close(&tree, dirty, go_on)?;
            self.keepers.forget(view.xid());
            self.seen.forget(view.xid());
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
        self.is_out_of_space(error) && self.discards.give_way(self) | self.reserve.release()
    }

    fn make_room_at_a_cost(&self) -> bool {
        self.archive.give_way(self, Need::Room)
            || self.discards.run_shorter()
            || self.archive.give_way(self, Need::LastResort)
    }

    fn now(&self) -> SystemTime {
        self.disk.now()
    }
}
