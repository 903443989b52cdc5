//! `discarded/`: what rollbacks have displaced, and history does not have.
//!
//! A transaction has up to two directories there, one for each [`Life`]. Both are flat, and their entries are
//! named after their paths as the [rescued](super::rescue) ones are. A directory's age counts from its mtime.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::io::Errno;
use undo_disk::{Obj, RenameFlag, path_of};
use undo_format::image::Finding;
use undo_format::key::Key;
use undo_home::discarded_of;
use undo_state::Timestamp;
use undo_txn::Xid;

use super::rescue::{fill_free_name, flatten};
use crate::error::unless;
use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::tree::Tree;
use crate::{Error, Result};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// The space for what is known to be transactions' own. On a disk that is filling up it is a quarter of what is left.
const MAX_BYTES: u64 = 256 << 20;
/// A file and a directory count as this much at least, which bounds their numbers too.
const FILE_CHARGE: u64 = 16 << 10;
const DIR_CHARGE: u64 = 256 << 10;
/// Copies leave so much of the disk free.
const UNDOS_ROOM: u64 = 4 << 20;
/// The suffix of a directory that holds a transaction's own work, and so may be deleted early.
const OWN: &str = ".own";
/// What a copy's name ends in if it has only parts of its file.
pub(super) const PARTS: &[u8] = b".parts";
/// A name holds less than this much of a path.
pub(super) const NAMED_PATH: usize = 256;

/// How long something is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    /// For what is known to be the transaction's own work: a day, or less if its space is wanted.
    WhileThereIsRoom,
    /// For what may be another program's work: a whole day.
    Day,
}

impl Life {
    pub(super) fn of(finding: Finding) -> Life {
        if finding == Finding::Own { Life::WhileThereIsRoom } else { Life::Day }
    }
}

fn dir_name(xid: Xid, life: Life) -> Vec<u8> {
    format!("{xid}{}", if life == Life::Day { "" } else { OWN }).into_bytes()
}

fn parse(name: &[u8]) -> Option<(Xid, Life)> {
    let name = str::from_utf8(name).ok()?;
    let (number, life) = name.strip_suffix(OWN).map_or((name, Life::Day), |number| (number, Life::WhileThereIsRoom));
    Some((Xid::new(number.parse().ok()?), life))
}

type Batches = BTreeMap<Vec<u8>, Batch>;

/// One directory of the discards.
#[derive(Clone, Copy, Debug)]
struct Batch {
    xid: Xid,
    life: Life,
    time: Timestamp,
    /// The space that the directory is charged with, once it has been measured.
    bytes: Option<u64>,
}

/// What a transaction that is not yet purged may still add of its own work.
#[derive(Clone, Copy, Debug)]
struct Allowance {
    bytes: u64,
    want: Want,
}

/// How badly a transaction's undo lacks space. Each step is taken only when the one before has not helped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Want {
    None,
    /// The transaction's own work is not kept.
    Some,
    /// Bytes of unknown origin are not kept either, while the disk has no room for them.
    Dire,
    /// Bytes of unknown origin are not kept even if the disk seems to have room, as it does under a quota.
    Utter,
}

#[derive(Debug, Default)]
pub struct Discards {
    allowances: Mutex<HashMap<Xid, Allowance>>,
    /// The directories by name, once they have been listed. The lock is held while any is deleted.
    batches: Mutex<Option<Batches>>,
}

fn top(files: &Files) -> Result<Option<Obj>> {
    Ok(files.home.dir.lookup(discarded_of(files.disk.uid()).as_bytes())?)
}

/// The most space that transactions' own work may take. `used` is what it takes now.
fn bound(files: &Files, used: u64) -> Result<u64> {
    Ok(files.disk.space()?.map_or(MAX_BYTES, |space| MAX_BYTES.min(space.free.saturating_add(used) / 4)))
}

/// How much may be copied without taking the space that undo itself needs.
pub(super) fn room_for_copies(files: &Files) -> Result<u64> {
    Ok(files.disk.space()?.map_or(u64::MAX, |space| space.free.saturating_sub(UNDOS_ROOM)))
}

impl Discards {
    /// Returns whether the view's transaction may add something with this `life`. The first call for its own work sets
    /// its allowance, and asks for a purge.
    pub(super) fn admit_more(&self, tree: &Tree, life: Life) -> Result<bool> {
        let xid = tree.view.xid();
        if life == Life::Day {
            return Ok(true);
        } else if let Some(allowance) = self.allowances.lock().get(&xid) {
            return Ok(allowance.bytes > 0);
        }
        let keeps_nothing = tree.view.owner(&Key::Unkept(xid).encode())?.is_some();
        let bytes = if keeps_nothing { 0 } else { bound(tree.files, 0)?.saturating_sub(DIR_CHARGE) };
        tree.view.needs_clean_up_after_undo();
        self.allowances.lock().entry(xid).or_insert(Allowance { bytes, want: Want::None });
        Ok(bytes > 0)
    }

    /// Counts a file or a part of one against the transaction's allowance. A new file is charged with 0 `bytes`.
    pub(super) fn charge(&self, xid: Xid, life: Life, bytes: u64) {
        if let Some(allowance) = self.allowances.lock().get_mut(&xid).filter(|_| life != Life::Day) {
            allowance.bytes = allowance.bytes.saturating_sub(if bytes == 0 { FILE_CHARGE } else { bytes });
        }
    }

    /// Says that the transaction's undo has run out of space.
    pub fn run_short(&self, xid: Xid) {
        let mut allowances = self.allowances.lock();
        let want = allowances.get(&xid).map(|it| it.want).filter(|&want| want != Want::None).unwrap_or(Want::Some);
        allowances.insert(xid, Allowance { bytes: 0, want });
    }

    /// Lets each undo that is out of space give up more. Returns false if none can.
    pub fn run_shorter(&self) -> bool {
        let mut has_changed = false;
        for allowance in self.allowances.lock().values_mut() {
            allowance.want = match allowance.want {
                Want::None | Want::Utter => continue,
                Want::Some => Want::Dire,
                Want::Dire => Want::Utter,
            };
            has_changed = true;
        }
        has_changed
    }

    /// Whether the undo of the view's transaction must drop so many `bytes` of unknown origin, in order to finish.
    pub(super) fn must_forgo(&self, tree: &Tree, bytes: u64) -> Result<bool> {
        let want = self.allowances.lock().get(&tree.view.xid()).map_or(Want::None, |allowance| allowance.want);
        Ok(match want {
            Want::None | Want::Some => false,
            Want::Dire => room_for_copies(tree.files)? <= bytes,
            Want::Utter => true,
        })
    }

    /// The directory of the view's transaction, made if need be. Notes it as about to change.
    pub(super) fn dir_for(&self, tree: &Tree, life: Life, dirty: &mut Dirty) -> Result<Obj> {
        let files = tree.files;
        tree.view.needs_clean_up_after_undo();
        let top = files.home.dir.own_dir(discarded_of(files.disk.uid()).as_bytes())?;
        let dir = top.own_dir(&dir_name(tree.view.xid(), life))?;
        files.touch(dirty, [&files.home.dir, &top, &dir]);
        Ok(dir)
    }

    /// Moves a file, a symlink or an empty directory from `from` to the discards. Returns false if there is no room,
    /// which happens only to the transaction's own work.
    pub(super) fn take(&self, tree: &Tree, [from, obj]: [&Obj; 2], life: Life, dirty: &mut Dirty) -> Result<bool> {
        let xid = tree.view.xid();
        if !self.admit_more(tree, life)? {
            return Ok(false);
        }
        let bytes = if obj.stat.size > FILE_CHARGE { obj.node.allocated()?.max(FILE_CHARGE) } else { FILE_CHARGE };
        let is_own_work = life != Life::Day;
        let exceeds_allowance = || self.allowances.lock().get(&xid).is_some_and(|allowance| allowance.bytes < bytes);
        if is_own_work && exceeds_allowance() {
            return Ok(false);
        }
        let path = match tree.files.stash.is_bin(from) {
            true => tree.log.logged_path_within(obj.id(), NAMED_PATH)?,
            false => tree.log.logged_path_within(from.id(), NAMED_PATH)?.join(path_of(&obj.trail.name)),
        };
        let moved = self.dir_for(tree, life, dirty).and_then(|to| {
            let rename = |name: &[u8]| Ok(from.node.rename(&obj.trail.name, &*to.node, name, RenameFlag::NoReplace)?);
            fill_free_name(&flatten(&path), obj.id(), rename)
        });
        match moved.inspect(|_| self.charge(xid, life, bytes)) {
            Err(error) if is_own_work && tree.files.is_out_of_space(&error) => Ok(false),
            moved => moved.map(|_| true),
        }
    }

    /// Starts the day of the view's transaction's directories, and deletes older ones that have expired or exceed the
    /// bound. Call it when the transaction will add nothing more.
    pub fn close(&self, tree: &Tree, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<()> {
        let (files, xid) = (tree.files, tree.view.xid());
        self.allowances.lock().remove(&xid);
        let Some(top) = top(files)? else { return Ok(()) };
        let (mut batches, time, mut has_grown) = (self.batches.lock(), files.disk.now().into(), false);
        let batches = listed(&mut batches, &top)?;
        for life in [Life::WhileThereIsRoom, Life::Day] {
            let Some(dir) = top.lookup(&dir_name(xid, life))? else { continue };
            // A process that was killed may have left its renames unsynced.
            files.touch(dirty, [&files.home.dir, &top, &dir]);
            dir.node.set_mtime(time)?;
            batches.insert(dir_name(xid, life), Batch { xid, life, time, bytes: None });
            has_grown |= life != Life::Day;
            if life == Life::Day {
                tracing::warn!(
                    %xid,
                    "another program may have edited what this rollback or recovery displaced, so that is kept for a day; \
                     `undo-bin rescued list --discarded` shows it"
                );
            }
        }
        let has_ended = |other| other == xid || tree.view.transaction(other).is_none();
        let mut doomed = past_their_day(batches, time, &has_ended);
        if has_grown {
            doomed.extend(beyond_the_bound(files, &top, batches, &has_ended)?);
        }
        delete(&top, batches, doomed, go_on)
    }

    /// Deletes the directories that are over a day old. `has_ended` says whether a transaction is purged.
    pub fn expire(&self, files: &Files, has_ended: &dyn Fn(Xid) -> bool) -> Result<()> {
        let Some(top) = top(files)? else { return Ok(()) };
        let mut batches = self.batches.lock();
        let batches = listed(&mut batches, &top)?;
        let doomed = past_their_day(batches, files.disk.now().into(), has_ended);
        delete(&top, batches, doomed, &|| true)
    }

    /// Durably deletes all that transactions which have ended have left.
    pub fn forget(&self, files: &Files, has_ended: &dyn Fn(Xid) -> bool) -> Result<()> {
        delete_where(files, &mut self.batches.lock(), &|batch| has_ended(batch.xid)).map(drop)
    }

    /// Deletes all that may go early, for a caller that has met a full disk. Returns whether there was any.
    pub fn give_way(&self, files: &Files) -> bool {
        let Some(mut batches) = self.batches.try_lock() else { return false };
        delete_where(files, &mut batches, &|batch| batch.life != Life::Day).unwrap_or_else(|error| {
            tracing::error!(%error, "what rollbacks have displaced cannot be deleted");
            false
        })
    }
}

fn listed<'a>(batches: &'a mut Option<Batches>, top: &Obj) -> Result<&'a mut Batches> {
    if let Some(batches) = batches {
        return Ok(batches);
    }
    let mut found = Batches::new();
    for name in top.names()? {
        if let Some(((xid, life), dir)) = parse(&name).zip(top.lookup(&name)?.filter(Obj::is_dir)) {
            found.insert(name, Batch { xid, life, time: dir.stat.mtime, bytes: None });
        }
    }
    Ok(batches.insert(found))
}

fn past_their_day(batches: &Batches, now: Timestamp, has_ended: &dyn Fn(Xid) -> bool) -> Vec<Vec<u8>> {
    let is_over_a_day_old = |batch: &Batch| now.sec.saturating_sub(batch.time.sec) > DAY.as_secs() as i64;
    let is_due = |batch: &Batch| is_over_a_day_old(batch) && has_ended(batch.xid);
    batches.iter().filter(|(_, batch)| is_due(batch)).map(|(name, _)| name.clone()).collect()
}

/// The directories of transactions' own work that must go, oldest first, for the rest to fit the [`bound`].
fn beyond_the_bound(
    files: &Files,
    top: &Obj,
    batches: &mut Batches,
    has_ended: &dyn Fn(Xid) -> bool,
) -> Result<Vec<Vec<u8>>> {
    let mut own = Vec::new();
    let is_own_work = |batch: &Batch| batch.life != Life::Day;
    for (name, batch) in batches.iter_mut().filter(|(_, batch)| is_own_work(batch) && has_ended(batch.xid)) {
        let bytes = batch.bytes.map_or_else(|| measure(top, name), Ok)?;
        own.push((batch.time, batch.xid, *batch.bytes.insert(bytes), name));
    }
    own.sort_unstable();
    let used: u64 = own.iter().map(|&(_, _, bytes, _)| bytes).sum();
    let (mut excess, mut doomed) = (used.saturating_sub(bound(files, used)?), Vec::new());
    for (.., bytes, name) in own {
        doomed.extend((excess > 0).then(|| name.clone()));
        excess = excess.saturating_sub(bytes);
    }
    Ok(doomed)
}

fn measure(top: &Obj, name: &[u8]) -> Result<u64> {
    let (Some(dir), mut bytes) = (top.lookup(name)?, DIR_CHARGE) else { return Ok(0) };
    dir.all_names::<Error>(|name| {
        bytes += dir.lookup(name)?.map_or(Ok(0), |file| file.node.allocated())?.max(FILE_CHARGE);
        Ok(true)
    })?;
    Ok(bytes)
}

/// Deletes the directories that `is_doomed` accepts, and syncs so that their space is free. Returns whether there were
/// any.
fn delete_where(files: &Files, batches: &mut Option<Batches>, is_doomed: &dyn Fn(&Batch) -> bool) -> Result<bool> {
    let Some(top) = top(files)? else { return Ok(false) };
    // Transactions that are still at work may have added directories.
    *batches = None;
    let batches = listed(batches, &top)?;
    let doomed = Vec::from_iter(batches.iter().filter(|(_, batch)| is_doomed(batch)).map(|(name, _)| name.clone()));
    if doomed.is_empty() {
        return Ok(false);
    }
    delete(&top, batches, doomed, &|| true)?;
    files.sync_now([&top]).map(|()| true)
}

/// What is left when `go_on` says no is deleted by a later call.
fn delete(top: &Obj, batches: &mut Batches, names: Vec<Vec<u8>>, go_on: &dyn Fn() -> bool) -> Result<()> {
    for name in names {
        if let Some(dir) = top.lookup(&name)? {
            let emptied = dir.all_names::<Error>(|name| {
                if unless(Errno::ISDIR, unless(Errno::NOENT, dir.node.unlink(name)))?.is_none() {
                    dir.node.remove_dir(name)?;
                }
                Ok(go_on())
            });
            match emptied.and_then(|is_empty| Ok(is_empty.then(|| top.node.remove_dir(&name)).transpose()?)) {
                Ok(None) => return Ok(()),
                Ok(Some(())) => {}
                // A directory that cannot be deleted must hold up neither the other directories nor the purge.
                Err(error) if super::is_undeletable(&error) || error.is(Errno::NOTEMPTY) => {
                    tracing::warn!(%error, path = ?dir.trail.path(), "what a rollback has displaced cannot be deleted");
                }
                Err(error) => return Err(error.at(dir.trail.path())),
            }
        }
        batches.remove(&name);
    }
    Ok(())
}
