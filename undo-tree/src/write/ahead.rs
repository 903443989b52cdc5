//! Which changes may go on before their records are durable.
//!
//! A record that is written outlives a kill. The flush is only for a power cut, and can wait if undo would be right
//! without the record:
//!
//! | the change | undo finds it by |
//! |---|---|
//! | Of something that the transaction has made, or of a name in a directory that it has made | The name that the new object or directory came in by |
//! | One whose image is just what the transaction's [cover](undo_cover) holds | Comparing the cover with the disk |
//!
//! The planner reports each image that it logs here. Any other image, and any move of an older object or a directory,
//! makes the next step wait for a flush.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use undo_cover::{Cover, Entry, Pace};
use undo_disk::{BLOCK, Id, Obj, Trail, bytes_of};
use undo_format::attributes::{Attributes, Extent, Touched};
use undo_ignore::Patterns;
use undo_state::{FileType, Timestamp};

use super::covers::Covers;
use super::planner::Planner;
use crate::Result;
use crate::error::unless;

/// A step flushes the log if an earlier one has gone without for this long. Workers, if there are any, do so sooner.
const PATIENCE: Duration = Duration::from_millis(250);
/// The most new names under one cover. Recovery looks each up.
const MAX_NEW_NAMES: usize = 4096;
/// An early cover takes in so many directories of earlier changes.
const MAX_EARLY_SITES: usize = 3;

/// A directory, and the name from which a cover takes it in.
type Site = (Arc<Trail>, Vec<u8>);

/// What a transaction knows of its records that are not yet durable.
#[derive(Debug)]
pub struct Ahead {
    pace: RefCell<Pace>,
    /// The paths that covers leave out. There are no covers without it.
    pub excluded: Option<Patterns>,
    /// The cover, if it stood when the present plan began.
    cover: RefCell<Option<Arc<Cover>>>,
    new_names: Cell<usize>,
    /// Whether a record that is not yet durable must be before the next change.
    owes_flush: Cell<bool>,
    has_flushed: Cell<bool>,
    has_covered_bytes: Cell<bool>,
    /// Where a cover would have spared that flush.
    miss: RefCell<Option<Site>>,
    /// The misses so far of a command that has made only a few changes.
    early_misses: RefCell<Vec<Site>>,
    /// When the oldest change was made whose records may not be durable.
    unflushed_since: Cell<Option<SystemTime>>,
}

impl Ahead {
    /// The first cover is taken after so many changes, or never.
    pub fn new(wait: Option<usize>) -> Ahead {
        let (cover, new_names, owes_flush, has_flushed, has_covered_bytes) = Default::default();
        let (miss, early_misses, unflushed_since) = Default::default();
        let (pace, excluded) = (RefCell::new(Pace::new(wait.unwrap_or(usize::MAX))), wait.map(|_| Patterns::default()));
        Ahead {
            pace,
            excluded,
            cover,
            new_names,
            owes_flush,
            has_flushed,
            has_covered_bytes,
            miss,
            early_misses,
            unflushed_since,
        }
    }

    /// Call it at the start of each plan.
    pub(super) fn begin(&self, planner: &Planner) {
        let (files, xid) = (planner.tree.files, planner.plan.xid());
        self.cover.replace(files.part::<Covers>().of(xid).filter(|cover| cover.stands_at(files.disk.now())));
    }

    /// Call it once a batch is planned, and before its steps. Returns whether the log must be flushed first, and then
    /// logs a new cover if one is due. `is_single` says that the caller gives one operation at a time.
    pub(super) fn conclude(&self, planner: &Planner, is_single: bool) -> Result<bool> {
        let (files, now) = (planner.tree.files, planner.tree.files.disk.now());
        self.cover.take();
        let since = self.unflushed_since.get().unwrap_or(now);
        let is_overdue = !(since..since + PATIENCE).contains(&now);
        // A short transaction flushes each step, so that a power cut leaves nothing of it to rescue.
        let is_short = planner.undone.is_none() && !self.pace.borrow().is_under_way() || !self.has_flushed();
        let must_flush = self.owes_flush.get() || is_overdue || is_short;
        self.unflushed_since.set((!must_flush).then_some(since));
        self.owes_flush.set(must_flush);
        let (miss, mut pace) = (self.miss.take(), self.pace.borrow_mut());
        if is_single {
            pace.note_change(miss.is_none());
        }
        let early = pace.early_budget().filter(|_| planner.undone.is_some() && is_single);
        if let Some(((dir, name), excluded)) = miss.zip(self.excluded.as_ref())
            && !files.disk.is_short_of_handles()
            && let Some(budget) = early.or_else(|| pace.take_budget())
        {
            let (mut cover, mut sites) =
                (Cover::new(now, planner.plan.config().boot, excluded.clone()), self.early_misses.borrow_mut());
            sites.retain(|site| early.is_some() && site.0.id != dir.id);
            let mut survey = || {
                // These directories may have moved since, so they are looked up again.
                for (dir, name) in sites.iter().rev().take(MAX_EARLY_SITES) {
                    let found = unless(Errno::ACCESS, planner.tree.root()?.lookup_path(bytes_of(&dir.path())))?;
                    let found = found.flatten().filter(|found| found.id() == dir.id);
                    found.map_or(Ok(()), |found| cover.survey(&found, name, budget, planner))?;
                }
                // A cached handle may have a trail from before a move.
                let found = planner.tree.directory(dir.id)?.map(|found| Obj { trail: dir.clone(), ..found });
                found.map_or(Ok(()), |found| cover.survey(&found, &name, budget, planner))
            };
            let surveyed = survey();
            sites.push((dir, name));
            match surveyed {
                Err(error) => tracing::warn!(%error, "logging ahead has failed, so each change waits for the disk"),
                Ok(()) if cover.dirs.is_empty() => {}
                Ok(()) => {
                    self.has_covered_bytes.update(|has| has || cover.has_bytes());
                    files.part::<Covers>().log(planner, cover)?;
                    self.new_names.set(0);
                }
            }
        }
        Ok(must_flush)
    }

    /// Call it when the flush that [`Ahead::conclude`] has asked for is done.
    pub(super) fn note_flush(&self) {
        self.owes_flush.set(false);
        self.has_flushed.set(true);
    }

    /// Whether the time for a flush is near. The caller must then make one, and no change has to.
    pub fn take_due_flush(&self, now: SystemTime) -> bool {
        let is_due = self.unflushed_since.get().is_some_and(|since| !(since..since + PATIENCE / 2).contains(&now));
        self.unflushed_since.update(|since| since.filter(|_| !is_due));
        is_due
    }

    /// Whether any change has waited for a flush, so that the records before the first change are durable.
    pub fn has_flushed(&self) -> bool {
        self.has_flushed.get()
    }

    /// Whether any cover has held bytes of files.
    pub fn has_covered_bytes(&self) -> bool {
        self.has_covered_bytes.get()
    }
}

impl Planner<'_> {
    /// Has the next step wait until the records so far are durable.
    pub fn owe_flush(&self) {
        self.ahead.inspect(|ahead| ahead.owes_flush.set(true));
    }

    /// Owes a flush for a change of `name` in `dir`, unless `accounts_for_it` says so of the cover.
    fn rely_on_cover(&self, dir: &Arc<Trail>, name: &[u8], accounts_for_it: impl FnOnce(&Cover) -> bool) {
        let Some(ahead) = self.ahead else { return };
        if !ahead.cover.borrow().as_deref().is_some_and(accounts_for_it) {
            self.owe_flush();
            ahead.miss.replace(dir.is_in_tree().then(|| (dir.clone(), name.into())));
        }
    }

    /// [`Planner::rely_on_cover`], for a change of the older object `obj`.
    fn rely_on_entry(&self, obj: &Obj, is_written: bool, agrees: impl FnOnce(&Entry) -> bool) {
        let (Some(ahead), Some(dir)) = (self.ahead, &obj.trail.parent) else { return self.owe_flush() };
        ahead.pace.borrow_mut().note_older(&obj.trail, is_written);
        self.rely_on_cover(dir, &obj.trail.name, |cover| {
            cover.entry(obj.trail.place()).is_some_and(|entry| entry.id == obj.id() && agrees(entry))
        });
    }

    /// Call it before logging any change of the object `id`, or of a name in it.
    pub(super) fn withdraw_others_covers(&self, id: Id) -> Result<()> {
        if !self.plan.is_alone() && self.tree.files.part::<Covers>().withdraw_around(self.plan, id)? {
            self.owe_flush();
        }
        Ok(())
    }

    /// Call it before logging that `name` in `dir`, which holds nothing older, gets something that the transaction makes.
    pub fn note_filling(&self, dir: &Obj, name: &[u8]) -> Result<()> {
        let is_in_own_dir = self.parents.borrow().fresh == Some(dir.id()) || self.tree.log.has_made(dir.id())?;
        let Some(ahead) = self.ahead.filter(|_| !is_in_own_dir) else { return Ok(()) };
        let (place, count) = (dir.slot(name), ahead.new_names.replace(ahead.new_names.get() + 1));
        // Undo empties a name that it has to give back to an older object, whatever that holds.
        let is_own = match self.tree.log.first_occupant(place)? {
            Some(Some(_)) => return Ok(()),
            own => own.is_some(),
        };
        self.rely_on_cover(&dir.trail, name, |cover| {
            count < MAX_NEW_NAMES && (cover.takes_for_new(place) || is_own && cover.entry(place).is_some())
        });
        Ok(())
    }

    /// Call it when another process has made an object. Recovery knows a new one only by its birth time.
    pub fn note_birth(&self, born: Timestamp) {
        let cover = self.tree.files.part::<Covers>().of(self.plan.xid());
        if cover.is_some_and(|cover| !cover.may_have_borne(born)) {
            self.owe_flush();
        }
    }

    /// Call it before logging that the older object `obj` goes to the stash.
    pub(super) fn note_stashing(&self, obj: &Obj) {
        self.rely_on_entry(obj, false, |_| true);
    }

    /// Call it before logging `old` as the first image of the attributes of `obj` that `extents` touch.
    pub(super) fn note_attributes(&self, obj: &Obj, extents: &[Extent], old: &Attributes) {
        if let [Extent::Xattr(_)] = extents {
            return self.owe_flush();
        } else if obj.is_dir() && extents == [Extent::Time] {
            // Recovery need not find this change: every new name in a directory changes its mtime too.
            return;
        }
        // Without a file's bytes, recovery could not tell a new mtime from another program's write.
        let needs_bytes = obj.stat.kind == FileType::File && matches!(extents, [Extent::Content | Extent::Time]);
        self.rely_on_entry(obj, needs_bytes, |entry| {
            let mut covered = old.clone();
            covered.take_from(&entry.attributes(), Touched::by(extents, &obj.stat));
            covered == *old && (entry.bytes.is_some() || !needs_bytes)
        });
    }

    /// Call it before logging that `file` has these `old` bytes at `offset`. With `None` it has a hole from there on.
    pub fn note_bytes(&self, file: &Obj, offset: u64, old: Option<&[u8]>) {
        self.rely_on_entry(file, true, |entry| {
            entry.bytes.as_ref().is_some_and(|bytes| bytes.chunks(BLOCK as usize).nth((offset / BLOCK) as usize) == old)
        });
    }
}
