//! The limits on history, and deleting entries.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use undo_fs::archive::{Space, Summary};
use undo_fs::{Phase, Timestamp};

use crate::ledger::{Ledger, Tag};
use crate::{Error, History, Result, catalog};

const FILE: &str = "retention";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A disk is nearly full when less than a twentieth of it is free, and less than this.
const PLENTY: u64 = 512 << 20;
/// Dropping less history than this is no help to such a disk.
const TRIFLE: u64 = 1 << 20;

/// How much history a store keeps. The oldest entries go first. The order and types of these fields are part of the
/// format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Retention {
    /// The age of an entry. Default 14.
    pub days: u64,
    /// The number of entries. Default 1,000.
    pub entries: u64,
    /// Their size together. The newest entry may exceed it for a day. Default 2 GiB.
    pub bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Retention { days: 14, entries: 1000, bytes: 2 << 30 }
    }
}

impl Retention {
    /// How many of the oldest entries are past the limits. A damaged one has no summary, and goes with the next.
    fn excess(self, entries: &[(u64, Option<Summary>)], now: Timestamp) -> usize {
        let age = |summary: &Summary| age(summary, now);
        let max_age = DAY.saturating_mul(self.days.try_into().unwrap_or(u32::MAX));
        let mut bytes = 0u64;
        let is_within = |(place, (_, summary)): &(u64, &(u64, Option<Summary>))| {
            *place < self.entries
                && summary.as_ref().is_none_or(|summary| {
                    bytes = bytes.saturating_add(summary.bytes);
                    age(summary) < max_age && (bytes <= self.bytes || *place == 0 && age(summary) < DAY)
                })
        };
        entries.len() - (0..).zip(entries.iter().rev()).take_while(is_within).count()
    }
}

fn age(summary: &Summary, now: Timestamp) -> Duration {
    Duration::from_secs(now.sec.saturating_sub(summary.time.sec).max(0) as u64)
}

/// `--force` promises to keep what it displaces. For a day that counts for more than a disk that is nearly full.
fn is_precious(summary: &Summary, now: Timestamp) -> bool {
    age(summary, now) < DAY && postcard::from_bytes(&summary.tag).is_ok_and(|tag: Tag| tag.was_forced)
}

fn is_nearly_full(Space { free, total }: Space) -> bool {
    free < (total / 20).min(PLENTY)
}

impl History {
    /// The store's limits.
    pub fn retention(&self) -> Result<Retention> {
        let bytes = self.store.archive().read_file(FILE)?;
        Ok(bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default())
    }

    /// Sets the store's limits, durably, and deletes the entries that are past them.
    pub fn set_retention(&self, retention: Retention) -> Result<()> {
        self.finish_pending();
        let bytes = postcard::to_stdvec(&retention).map_err(std::io::Error::other)?;
        self.store.archive().lock().write_file(FILE, &bytes)?;
        self.expire().map(drop)
    }

    /// Deletes the entries that are past the limits, and more while the disk is nearly full. Returns how many.
    ///
    /// It does nothing while an undo or a redo is at work, or a rollback is: that may be returning things to entries.
    pub fn expire(&self) -> Result<usize> {
        self.expire_among(&catalog::load(self.store.archive())?)
    }

    /// [`History::expire`], for a caller that has loaded the catalog.
    pub(crate) fn expire_among(&self, entries: &[(u64, Option<Summary>)]) -> Result<usize> {
        let archive = self.store.archive();
        let mut gone = self.retention()?.excess(entries, archive.now().into());
        let is_short = || Ok::<_, Error>(archive.space()?.is_some_and(is_nearly_full));
        if !archive.has_remains() && (entries.is_empty() || gone == 0 && !is_short()?) {
            return Ok(0);
        }
        let is_reverting =
            || self.store.status().transactions.iter().any(|txn| txn.phase == Phase::Aborted && txn.error.is_none());
        let Some(lock) = archive.try_lock().filter(|_| !is_reverting()) else { return Ok(0) };
        lock.delete(&entries[..gone].iter().map(|(id, _)| *id).collect::<Vec<_>>())?;
        let now = archive.now().into();
        let may_go = |(_, summary): &&(u64, Option<Summary>)| !summary.as_ref().is_some_and(|it| is_precious(it, now));
        let bytes = |(_, summary): &(u64, Option<Summary>)| summary.as_ref().map_or(0, |summary| summary.bytes);
        let rest: Vec<_> = entries[gone..].iter().take_while(may_go).collect();
        let mut left: u64 = rest.iter().map(|entry| bytes(entry)).sum();
        for entry @ (id, _) in rest {
            if left < TRIFLE || !is_short()? {
                break;
            }
            tracing::warn!("the disk is nearly full, so entry @{id} is dropped from history");
            lock.delete(&[*id])?;
            (gone, left) = (gone + 1, left - bytes(entry));
        }
        Ok(gone)
    }

    /// Deletes entries, also damaged ones. Their space is free when it returns.
    pub fn forget(&self, ids: &[u64]) -> Result<()> {
        self.forget_some(|all| match ids.iter().find(|id| all.binary_search(id).is_err()) {
            Some(&unknown) => Err(Error::UnknownEntry(unknown)),
            None => Ok(ids.into()),
        })
        .map(drop)
    }

    /// Deletes every entry. Returns their numbers.
    pub fn forget_all(&self) -> Result<Vec<u64>> {
        self.forget_some(Ok)
    }

    fn forget_some(&self, choose: impl FnOnce(Vec<u64>) -> Result<Vec<u64>>) -> Result<Vec<u64>> {
        let archive = self.store.archive();
        let lock = archive.lock();
        self.finish_pending();
        let ids = choose(archive.numbers()?)?;
        let ledger = Ledger::load(archive)?;
        let noted = ledger.note_forgotten(&lock, &ids);
        lock.delete(&ids)?;
        // A full disk has room for the note only now.
        noted.or_else(|_| ledger.note_forgotten(&lock, &ids))?;
        // The log may still hold old bytes of what is forgotten.
        self.store.discard_finished()?;
        Ok(ids)
    }
}
