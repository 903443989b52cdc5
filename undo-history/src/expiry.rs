//! Deleting entries: those that are past the limits, and those that the user forgets. Pins keep an entry for good.

use std::collections::BTreeSet;
use std::time::Duration;

use undo_disk::Space;
use undo_entry::Summary;
use undo_fs::archive::{ArchiveLock, Cause, Expiry, FIRST_DAY, Pins};
use undo_fs::{Phase, Timestamp};

use crate::ledger::Ledger;
use crate::retention::{Candidate, Verdict};
use crate::tag::{Tag, encode};
use crate::{Error, History, Result, Retention, catalog};

const FILE: &str = "retention";
/// A disk is nearly full when less than a twentieth of it is free, and less than this.
const PLENTY: u64 = 512 << 20;
/// A nearly full disk expires entries early only if together they take at least this much.
const TRIFLE: u64 = 1 << 20;

type Catalog = [(u64, Option<Summary>)];

fn age(time: Timestamp, now: Timestamp) -> Duration {
    Duration::from_secs(now.sec.saturating_sub(time.sec).max(0) as u64)
}

fn is_nearly_full(Space { free, total }: Space) -> bool {
    free < (total / 20).min(PLENTY)
}

/// The `chosen` entries that exist, and the undos and redos that may have moved their objects, however indirectly.
fn with_what_they_need(catalog: &Catalog, chosen: &BTreeSet<u64>) -> Pins {
    let mut pins = Pins::default();
    for (id, summary) in catalog.iter().take(if chosen.is_empty() { 0 } else { usize::MAX }) {
        let effects = summary.as_ref().and_then(|it| Tag::decode(&it.tag)).map(|tag| tag.effects).unwrap_or_default();
        if chosen.contains(id) {
            pins.chosen.insert(*id);
        } else if effects.iter().any(|effect| pins.spare(effect.entry)) {
            pins.needed.insert(*id);
        }
    }
    pins
}

/// The entries that may expire, newest first.
fn candidates(catalog: &Catalog, pins: &Pins, now: Timestamp) -> Vec<Candidate> {
    let newest = catalog.last().map(|(id, summary)| (*id, summary.as_ref().and_then(|it| Tag::decode(&it.tag))));
    let is_in_hand = |id: u64, items: u32| {
        let (Some((newest, tag)), all) = (&newest, 0..items) else { return false };
        let mut effects = tag.iter().flat_map(|tag| &tag.effects).filter(|effect| effect.is_undone);
        id == *newest || effects.any(|effect| effect.entry == id && effect.items.gaps(&all).next().is_some())
    };
    let candidate = |(id, summary): &(u64, Option<Summary>)| Candidate {
        id: *id,
        age: summary.as_ref().map(|summary| age(summary.time, now)),
        bytes: summary.as_ref().map_or(0, |summary| summary.bytes),
        is_in_hand: is_in_hand(*id, summary.as_ref().map_or(0, |summary| summary.items)),
    };
    catalog.iter().rev().filter(|(id, _)| !pins.spare(*id)).map(candidate).collect()
}

impl History {
    /// The store's limits. If their file is damaged it fails, and nothing expires until they are set again.
    pub fn retention(&self) -> Result<Retention> {
        let bytes = self.store.archive().read_file(FILE)?;
        Ok(bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default())
    }

    /// Sets the store's limits, durably, and deletes the entries that are past them.
    pub fn set_retention(&self, retention: Retention) -> Result<()> {
        self.finish_pending();
        self.store.archive().lock().write_file(FILE, &encode(&retention)?)?;
        self.expire().map(drop)
    }

    /// The pinned entries. If their file is damaged there seem to be none, and nothing expires until one is pinned
    /// or unpinned.
    pub(crate) fn pins(&self) -> Result<BTreeSet<u64>> {
        match self.store.archive().pins() {
            Err(error) if error.is_damage() => Ok(BTreeSet::new()),
            pins => Ok(pins?.chosen),
        }
    }

    /// Keeps entries until they are unpinned or forgotten, and with them the undos and redos that they need.
    pub fn pin(&self, ids: &[u64]) -> Result<()> {
        self.change_pins(ids, |pins| pins.extend(ids))
    }

    /// Lets entries expire again.
    pub fn unpin(&self, ids: &[u64]) -> Result<()> {
        self.change_pins(ids, |pins| pins.retain(|id| !ids.contains(id)))
    }

    fn change_pins(&self, ids: &[u64], change: impl FnOnce(&mut BTreeSet<u64>)) -> Result<()> {
        self.finish_pending();
        let archive = self.store.archive();
        let (lock, catalog, mut chosen) = (archive.lock(), catalog::load(archive)?, self.pins()?);
        must_exist(ids, &Vec::from_iter(catalog.iter().map(|(id, _)| *id)))?;
        change(&mut chosen);
        Ok(lock.set_pins(&with_what_they_need(&catalog, &chosen))?)
    }

    /// Brings the pins up to date after an undo or a redo, whose entry may now hold what a pinned entry needs.
    pub(crate) fn spare_what_pins_need(&self, lock: &ArchiveLock) {
        let spare = || -> Result<()> {
            let (archive, chosen) = (self.store.archive(), self.pins()?);
            if chosen.is_empty() {
                return Ok(());
            }
            self.finish_pending();
            let pins = with_what_they_need(&catalog::load(archive)?, &chosen);
            if pins == archive.pins()? { Ok(()) } else { Ok(lock.set_pins(&pins)?) }
        };
        // The undo has already committed, so a failure here is only logged. Expiry works out the needed entries afresh.
        if let Err(error) = spare() {
            tracing::warn!(%error, "a full disk may cost the entry of this undo, which a pinned entry needs");
        }
    }

    /// The entries that have gone before their age in the last two weeks, oldest first.
    pub fn early_expiries(&self) -> Result<Vec<Expiry>> {
        let archive = self.store.archive();
        let is_recent = |expiry: &Expiry| age(expiry.time, archive.now().into()) < FIRST_DAY * 14;
        Ok(archive.early_expiries()?.into_iter().filter(is_recent).collect())
    }

    /// Deletes the entries that are past the limits, and while the disk is nearly full those past their first day.
    /// Returns how many.
    ///
    /// It does nothing while an undo, a redo or a rollback is at work, since a rollback may be returning objects to
    /// entries.
    pub fn expire(&self) -> Result<usize> {
        self.store.archive().take_in_recorded().err().inspect(crate::history::warn_of_recordings);
        self.expire_among(&catalog::load(self.store.archive())?)
    }

    /// [`History::expire`], for a caller that has loaded the catalog.
    pub(crate) fn expire_among(&self, catalog: &Catalog) -> Result<usize> {
        let archive = self.store.archive();
        let judge = |catalog: &Catalog| -> Result<(Vec<_>, Vec<Candidate>)> {
            let mut entries =
                candidates(catalog, &with_what_they_need(catalog, &archive.pins()?.chosen), archive.now().into());
            let excess = self.retention()?.excess(&entries);
            let going: BTreeSet<u64> = excess.iter().map(|&(id, _)| id).collect();
            entries.retain(|it| it.age.is_some_and(|age| age >= FIRST_DAY) && !going.contains(&it.id));
            Ok((excess, entries))
        };
        let is_short = |old: &[Candidate]| {
            let is_worthwhile = old.iter().map(|entry| entry.bytes).sum::<u64>() >= TRIFLE;
            Ok::<_, Error>(is_worthwhile && archive.space()?.is_some_and(is_nearly_full))
        };
        let (excess, old) = if catalog.is_empty() { Default::default() } else { judge(catalog)? };
        if !archive.has_remains() && excess.is_empty() && !is_short(&old)? {
            return Ok(0);
        }
        let is_reverting =
            || self.store.status().transactions.iter().any(|txn| txn.phase == Phase::Aborted && txn.error.is_none());
        let Some(lock) = archive.try_lock().filter(|_| !is_reverting()) else { return Ok(0) };
        // Someone may have pinned an entry, or undone one, before the lock was taken.
        let mut catalog = catalog::load(archive)?;
        let (mut gone, mut old) = judge(&catalog)?;
        self.delete(&lock, &mut catalog, &gone)?;
        while is_short(&old)?
            && let Some(oldest) = old.pop()
        {
            gone.push((oldest.id, Verdict::Early(Cause::FullDisk)));
            self.delete(&lock, &mut catalog, &gone[gone.len() - 1..])?;
        }
        Ok(gone.len())
    }

    /// Deletes entries from the disk and from `catalog`. What must still be known of them is noted first.
    fn delete(
        &self,
        lock: &ArchiveLock,
        catalog: &mut Vec<(u64, Option<Summary>)>,
        entries: &[(u64, Verdict)],
    ) -> Result<()> {
        let ids: BTreeSet<u64> = entries.iter().map(|&(id, _)| id).collect();
        let early = |&(id, verdict): &(u64, Verdict)| {
            if let Verdict::Early(cause) = verdict { Some((id, cause)) } else { None }
        };
        let (early, ledger) = (
            Vec::from_iter(entries.iter().rev().filter_map(early)),
            Ledger::of(self.store.archive(), catalog.clone())?,
        );
        let noted = ledger.note_forgotten(lock, &ids);
        if !early.is_empty() {
            lock.expire_early(&early)?;
        }
        if early.is_empty() || early.len() < ids.len() {
            lock.delete(&Vec::from_iter(ids.iter().copied()))?;
        }
        // If a full disk refused the note of the forgotten entries, the deletion has now made room for it.
        noted.or_else(|_| ledger.note_forgotten(lock, &ids))?;
        catalog.retain(|(id, _)| !ids.contains(id));
        catalog::cache(lock, catalog);
        // The log may still hold old bytes of the deleted entries' files.
        Ok(self.store.discard_finished()?)
    }

    /// Deletes entries, also pinned and damaged ones. Their space is free when it returns.
    pub fn forget(&self, ids: &[u64]) -> Result<()> {
        self.store.archive().take_in_recorded().err().inspect(crate::history::warn_of_recordings);
        self.forget_some(|all| must_exist(ids, &all).map(|()| ids.into())).map(drop)
    }

    /// Deletes every entry, and all that rollbacks have [discarded](undo_home::discarded_dir). Returns the entries' numbers.
    pub fn forget_all(&self) -> Result<Vec<u64>> {
        // On a full disk, the recorded changes can become entries only once the others are gone.
        let mut ids = match self.catch_up_with_recordings() {
            Ok(()) => Vec::new(),
            Err(_) => self.forget_some(Ok).and_then(|ids| self.catch_up_with_recordings().map(|()| ids))?,
        };
        ids.extend(self.forget_some(Ok)?);
        Ok(self.store.forget_discarded().map(|()| ids)?)
    }

    fn forget_some(&self, choose: impl FnOnce(Vec<u64>) -> Result<Vec<u64>>) -> Result<Vec<u64>> {
        let archive = self.store.archive();
        let lock = archive.lock();
        self.finish_pending();
        let mut catalog = catalog::load(archive)?;
        let ids = choose(catalog.iter().map(|(id, _)| *id).collect())?;
        self.delete(&lock, &mut catalog, &Vec::from_iter(ids.iter().map(|&id| (id, Verdict::Due))))?;
        let chosen = self.pins()?;
        if ids.iter().any(|id| chosen.contains(id)) {
            lock.set_pins(&with_what_they_need(&catalog, &chosen))?;
        }
        // The log may also hold the file names and the labels of the forgotten entries.
        self.store.discard_log_of_finished()?;
        Ok(ids)
    }
}

/// Fails if any of `ids` is missing from `all`, which must be sorted.
fn must_exist(ids: &[u64], all: &[u64]) -> Result<()> {
    ids.iter().find(|id| all.binary_search(id).is_err()).map_or(Ok(()), |&unknown| Err(Error::UnknownEntry(unknown)))
}
