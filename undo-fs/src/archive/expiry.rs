//! Entries that go before their age: which may on a full disk, and the record by which each is named afterwards.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use undo_disk::Obj;
use undo_entry::framing::{self, Writer};
use undo_entry::manifest_file::Opened;
use undo_tree::error::unless;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::history::Need;
use undo_tree::undo::Discards;

use super::directory::{Directory, delete, numbers_in};
use crate::{Result, Timestamp};

/// An entry younger than this gives up its space only to an undo that cannot finish otherwise.
pub const FIRST_DAY: Duration = Duration::from_secs(24 * 60 * 60);
pub(super) const PINS: &[u8] = b"pins";
const RECORD: &[u8] = b"expired";
const MAX_RECORDED: usize = 2000;
/// On a full disk, entries are deleted until this much is free. No one step of undo needs more.
const ELBOW_ROOM: u64 = 16 << 20;
/// To free less than this is no help to a full disk.
const TRIFLE: u64 = 1 << 20;

/// The entries that never expire. The order and types of these fields are part of the format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pins {
    /// The entries that the user has pinned.
    pub chosen: BTreeSet<u64>,
    /// The entries that may hold what an undo of a chosen entry needs.
    pub needed: BTreeSet<u64>,
}

impl Pins {
    /// Whether an entry is of either kind.
    pub fn spare(&self, number: u64) -> bool {
        self.chosen.contains(&number) || self.needed.contains(&number)
    }
}

/// Why an entry went before its age. The order is part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cause {
    /// The limit on the number of entries.
    Entries,
    /// The limit on their size.
    Bytes,
    /// The disk was full, or nearly.
    FullDisk,
}

/// An entry that went before its age. The order and types of these fields are part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Expiry {
    /// The entry's number.
    pub number: u64,
    /// When the entry was deleted.
    pub time: Timestamp,
    /// Why the entry was deleted.
    pub cause: Cause,
}

pub(super) fn pins(dir: &Obj) -> Result<Option<Pins>> {
    Ok(framing::read_intact(dir, PINS)?)
}

pub(super) fn record(dir: &Obj) -> Result<Option<Vec<Expiry>>> {
    Ok(framing::read(dir, RECORD)?)
}

/// Deletes entries before their age, and records why. The record is written first, so that no crash hides an expiry. On
/// a full disk it is written after the deletion has made room.
pub(super) fn expire_early(files: &Files, dir: &Obj, entries: &[(u64, Cause)]) -> Result<()> {
    let (mut all, time) = (record(dir)?.unwrap_or_default(), files.disk.now().into());
    all.retain(|known| entries.iter().all(|&(number, _)| number != known.number));
    all.extend(entries.iter().map(|&(number, cause)| Expiry { number, time, cause }));
    all.drain(..all.len().saturating_sub(MAX_RECORDED));
    let write =
        || unless(Errno::NOSPC, unless(Errno::DQUOT, Writer::new().value(&all)?.replace(&files.syncer, dir, RECORD)));
    let is_recorded = write()?.flatten().is_some();
    delete(files, dir, &entries.iter().map(|&(number, _)| number).collect::<Vec<_>>())?;
    if !is_recorded && write()?.flatten().is_none() {
        entries.iter().for_each(|(number, _)| tracing::warn!("entry @{number} has expired early, on a full disk"));
    }
    Ok(())
}

/// Whether an entry of this many `bytes` is what fills the disk: little is free, and less than the entry takes.
pub(super) fn fills_the_disk(files: &Files, bytes: u64) -> Result<bool> {
    let is_full = |space: undo_disk::Space| space.free < ELBOW_ROOM.min(space.total / 20) && bytes > space.free;
    Ok(bytes >= TRIFLE && files.disk.space()?.is_some_and(is_full))
}

impl Directory {
    /// Deletes the oldest entries, for a caller that has met a full disk. Returns whether any could go.
    pub(crate) fn give_way(&self, files: &Files, need: Need) -> bool {
        if files.part::<Discards>().give_way(files) {
            return true;
        }
        let (Some(dir), Some(_alone)) = (self.existing(), self.in_use.try_lock()) else { return false };
        let delete = || -> Result<bool> {
            let (pins, day_ago) = (pins(dir)?.unwrap_or_default(), Timestamp::from(files.disk.now() - FIRST_DAY));
            let mut has_deleted = false;
            for oldest in numbers_in(dir)?.into_iter().filter(|&number| !pins.spare(number)) {
                let opened = Opened::of_entry(dir, oldest.to_string().as_bytes())?;
                if need == Need::Room && opened.is_none_or(|opened| opened.summary.time > day_ago) {
                    continue;
                }
                expire_early(files, dir, &[(oldest, Cause::FullDisk)])?;
                has_deleted = true;
                self.has_given_way.store(true, Ordering::Relaxed);
                // The last resort takes one entry at a time, and the undo is tried after each.
                if need == Need::LastResort || files.disk.space()?.is_none_or(|space| space.free >= ELBOW_ROOM) {
                    break;
                }
            }
            Ok(has_deleted)
        };
        delete().unwrap_or_else(|error| {
            tracing::error!(%error, "history cannot free its space");
            false
        })
    }
}
