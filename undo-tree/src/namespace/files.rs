//! What the parts of an open store share.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use rustix::io::Errno;
use undo_disk::{Disk, Obj, Syncer, Unsynced};
use undo_home::{Home, SpaceReserve};
use undo_table::Scratch;

use crate::namespace::history::History;
use crate::namespace::locations::{Handles, Locations};
use crate::namespace::stash::Stash;
use crate::{Error, Result};

/// A sorted table keeps so many bytes in memory for each record of a revert's slice. That is 1 MiB by default, and
/// little in the simulator, whose tables then spill too.
const TABLE_BYTES_PER_RECORD: usize = 128;

/// The engine's resource: a tree and its store.
#[derive(Debug)]
pub struct Files {
    /// The filesystem that the tree and the store lie on.
    pub disk: Arc<dyn Disk>,
    /// The root's and the store's directories.
    pub home: Home,
    /// What keeps ended transactions, in place of their purge.
    pub history: Box<dyn History>,
    #[doc(hidden)]
    pub stash: Stash,
    #[doc(hidden)]
    pub reserve: SpaceReserve,
    #[doc(hidden)]
    pub handles: Handles,
    #[doc(hidden)]
    pub locations: Locations,
    #[doc(hidden)]
    pub syncer: Syncer,
    /// When the store was opened. An undo that began earlier was interrupted.
    pub opened_at: SystemTime,
    /// After how many single changes a transaction takes its first cover, if it takes any.
    pub log_ahead_after: Option<usize>,
    /// Whether a cover may open files, and take their bytes.
    pub logs_contents_ahead: bool,
    table_budget: usize,
    /// See [`Files::part`]. There are more places than kinds of part.
    parts: [OnceLock<Box<dyn Any + Send + Sync>>; 32],
}

impl Files {
    /// `slice` is how many records a revert undoes between two syncs.
    pub fn new(
        disk: Arc<dyn Disk>,
        home: Home,
        history: Box<dyn History>,
        reserve: SpaceReserve,
        slice: usize,
    ) -> Result<Files> {
        Ok(Files {
            stash: Stash::new(home.stash()?, slice),
            handles: Handles::new(disk.handle_budget()),
            locations: Locations::default(),
            syncer: Syncer::new(disk.clone()),
            opened_at: disk.now(),
            log_ahead_after: None,
            logs_contents_ahead: false,
            table_budget: slice.saturating_mul(TABLE_BYTES_PER_RECORD).max(1024),
            parts: Default::default(),
            disk,
            home,
            history,
            reserve,
        })
    }

    /// This store's one `T`, which is made at its first use. A higher layer keeps its state here, so that `Files` need
    /// not know the state's type.
    pub fn part<T: Any + Default + Send + Sync>(&self) -> &T {
        let found = self.parts.iter().find_map(|part| part.get_or_init(|| Box::<T>::default()).downcast_ref());
        found.expect("every kind of part has a place")
    }

    /// New room for tables, on the store's filesystem.
    pub fn scratch(&self) -> Scratch {
        Scratch::new(self.stash.top.node.clone(), self.table_budget)
    }

    /// Notes objects that are about to change.
    pub fn touch<const N: usize>(&self, unsynced: &mut Unsynced, objs: [&Obj; N]) {
        objs.into_iter().for_each(|obj| self.syncer.touch(unsynced, obj));
    }

    /// Notes an open file whose contents are about to change.
    pub fn touch_written(&self, unsynced: &mut Unsynced, file: &Obj) {
        self.syncer.touch_written(unsynced, file);
    }

    /// Makes changes durable. It fails if recovery would no longer find the store.
    pub fn sync(&self, unsynced: impl Into<Unsynced>) -> Result<()> {
        let mut unsynced = unsynced.into();
        self.history.before_sync(self, &mut unsynced);
        self.syncer.sync(unsynced)?;
        Ok(self.home.must_exist()?)
    }

    /// Makes the changes to these objects durable.
    pub fn sync_now<const N: usize>(&self, objs: [&Obj; N]) -> Result<()> {
        let mut unsynced = Unsynced::default();
        self.touch(&mut unsynced, objs);
        self.sync(unsynced)
    }

    /// Whether `error` says that the disk or a quota is full.
    pub fn is_out_of_space(&self, error: &Error) -> bool {
        error.is(Errno::NOSPC) || error.is(Errno::DQUOT)
    }
}
