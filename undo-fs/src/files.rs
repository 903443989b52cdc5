//! Files as a resource manager.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::SystemTime;

use lru::LruCache;
use parking_lot::Mutex;
use rustix::io::Errno;
use undo_txn::{ResourceManager, Undo, View, Xid};

use crate::ballast::Ballast;
use crate::dirty::{Dirty, Syncer};
use crate::disk::Disk;
use crate::home::Home;
use crate::key::Id;
use crate::object::Obj;
use crate::stash::{Bin, Stash};
use crate::tree::Tree;
use crate::{Error, Result};

const CACHED_DIRS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

#[derive(Debug)]
pub(crate) struct Files {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) home: Home,
    pub(crate) stash: Stash,
    pub(crate) ballast: Ballast,
    /// Directories that were looked for by identity. A handle follows its directory, but its trail may be stale.
    pub(crate) dirs: Mutex<LruCache<Id, Obj, foldhash::fast::FixedState>>,
    syncer: Syncer,
}

impl Files {
    pub(crate) fn new(disk: Arc<dyn Disk>, home: Home, ballast: Ballast, slice: usize) -> Result<Files> {
        let stash = Stash::new(home.stash()?, slice);
        let dirs = Mutex::new(LruCache::with_hasher(CACHED_DIRS, Default::default()));
        Ok(Files { disk, home, stash, ballast, dirs, syncer: Syncer::default() })
    }

    /// Notes objects that are about to change.
    pub(crate) fn touch<const N: usize>(&self, dirty: &mut Dirty, objs: [&Obj; N]) {
        objs.into_iter().for_each(|obj| self.syncer.touch(&*self.disk, dirty, obj));
    }

    /// Where transaction `xid` is to stash the object `id`. Notes it as about to change.
    pub(crate) fn bin_for(&self, xid: Xid, id: Id, dirty: &mut Dirty) -> Result<Bin> {
        let (shelf, bin) = self.stash.make_bin(xid, id)?;
        self.touch(dirty, [&bin.0, &shelf.0, &self.stash.top]);
        Ok(bin)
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
        Tree::new(view).restore(undo, dirty)
    }

    fn sync(&self, dirty: Dirty) -> Result<()> {
        self.syncer.sync(&*self.disk, dirty)?;
        self.home.must_exist()
    }

    fn clean_up(&self, xid: Xid, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<bool> {
        self.touch(dirty, [&self.stash.top]);
        self.stash.delete(xid, go_on)
    }

    fn mend(&self, view: &View<Self>, image: &[u8]) -> Result<()> {
        Tree::new(view).mend(image)
    }

    fn salvage(&self, view: &View<Self>, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        Tree::new(view).salvage(undo, dirty)
    }

    fn salvage_rest(&self, xid: Xid, dirty: &mut Dirty) -> Result<()> {
        self.rescue_shelf(xid, dirty)
    }

    fn make_room(&self, error: &Error) -> bool {
        (error.is(Errno::NOSPC) || error.is(Errno::DQUOT)) && self.ballast.release()
    }

    fn before_undo(&self, stopped: SystemTime) {
        self.outwait_clock(stopped);
    }

    fn now(&self) -> SystemTime {
        self.disk.now()
    }
}
