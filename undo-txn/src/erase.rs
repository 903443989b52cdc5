//! Erasing the images that must not outlast their transaction: see [`crate::Config::must_erase`].
//!
//! A segment stays for as long as it is the newest, or any transaction needs it. So such images are overwritten where
//! they lie. A crash can tear those writes, so a checkpoint first moves the start of recovery past them. It also lists
//! the places that are yet to be erased, and an `Erased` record after it says that they are.
//!
//! A transaction that has logged no such image adds no place, and so causes none of this work. Nor does one whose
//! images are [spared](View::spare_images): they go with the next erasure that there is.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use undo_record::{Body, Change, Lsn, Record, Xid};
use undo_wal::Position;

use crate::backlog::Backlog;
use crate::error::Result;
use crate::journal::{Journal, start_of};
use crate::table::Logged;
use crate::{Engine, ResourceManager, View};

/// How long an erasure waits in the background. All transactions that finish meanwhile share its syncs.
const GATHER: Duration = Duration::from_secs(2);

/// [`crate::Config::must_erase`].
pub(crate) type MustErase = fn(key: &[u8], image: &[u8]) -> bool;

/// For each segment that may hold images to erase, the position from which it may.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Places(BTreeMap<u32, Position>);

impl Places {
    pub(crate) fn add(&mut self, place: Position) {
        self.0.entry(place.segment()).and_modify(|known| *known = place.min(*known)).or_insert(place);
    }

    /// Adds the places where `txn` has such images, if it has any.
    pub(crate) fn add_those_of(&mut self, txn: &Logged) {
        let Some(first) = txn.first_to_erase.map(|lsn| Position::from(lsn.get())) else { return };
        let segments = txn.segments.iter().filter(|&&segment| segment >= first.segment());
        segments.for_each(|&segment| self.add(start_of(segment).max(first)));
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = Position> {
        self.0.values().copied()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The places where forgotten transactions have left images to erase.
#[derive(Debug, Default)]
pub(crate) struct Unerased {
    /// The places that the last checkpoint lists, or that a failed checkpoint was to list.
    pub(crate) listed: Places,
    /// The places of the transactions that have been forgotten since that checkpoint.
    recent: Places,
    /// The places that make no erasure due.
    pub(crate) spared: Places,
    /// When the next erasure in the background is due. There is none while one is under way.
    pub(crate) due_at: Option<Instant>,
}

impl Unerased {
    pub(crate) fn note_forgotten(&mut self, txn: &Logged, is_spared: bool) {
        if is_spared { &mut self.spared } else { &mut self.recent }.add_those_of(txn);
        self.schedule();
    }

    fn stop_sparing(&mut self) {
        std::mem::take(&mut self.spared).iter().for_each(|place| self.recent.add(place));
    }

    /// Lists the recent places too, for a checkpoint.
    pub(crate) fn list(&mut self) {
        std::mem::take(&mut self.recent).iter().for_each(|place| self.listed.add(place));
    }

    /// Drops the places whose segments are deleted.
    pub(crate) fn keep_within(&mut self, segments: &BTreeMap<u32, u32>) {
        for places in [&mut self.listed, &mut self.spared] {
            places.0.retain(|segment, _| segments.contains_key(segment));
        }
    }

    /// Makes an erasure due if there is anything to erase, and none is due already.
    pub(crate) fn schedule(&mut self) {
        if self.due_at.is_none() && !self.is_empty() {
            self.due_at = Some(Instant::now() + GATHER);
        }
    }

    fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.recent.is_empty()
    }
}

impl Logged {
    /// Assumes images to erase from the first segment on, for a checkpoint that does not say where they begin.
    pub(crate) fn may_have_images_anywhere(&mut self) {
        self.first_to_erase = self.segments.first().and_then(|&segment| Lsn::new(start_of(segment).into()));
    }
}

/// The change in an entry of the log, if it has one of a transaction that `is_live` rejects.
pub(crate) fn dead_change(entry: &[u8], is_live: impl Fn(Xid) -> bool) -> Option<Change> {
    match Record::decode(Bytes::copy_from_slice(entry)) {
        Ok(Record { xid, body: Body::Change(change), .. }) if !is_live(xid) => Some(change),
        _ => None,
    }
}

impl Journal {
    /// Erases the images of all transactions that are forgotten by now.
    fn erase(&self) -> Result<()> {
        // An erasure that is under way keeps its places listed, so this returns early only if all are really gone.
        let is_done = || self.table.lock().unerased.is_empty();
        if is_done() {
            return Ok(());
        }
        let next_run = &mut *self.checkpointing.lock();
        if is_done() {
            return Ok(());
        }
        self.table.lock().unerased.stop_sparing();
        let taken = self.take_checkpoint(next_run)?;
        let places = self.table.lock().unerased.listed.clone();
        for place in places.iter() {
            let doomed = |entry: &[u8]| {
                let dead = dead_change(entry, |xid| taken.live.contains(&xid));
                dead.filter(|dead| (self.must_erase)(&dead.key, &dead.image)).map_or(0, |dead| dead.image.len())
            };
            self.wal.erase(place, taken.replay_from, doomed)?;
        }
        // The record needs no flush: if a crash loses it, the erasure is repeated.
        if !places.is_empty() && !taken.lists_live_images {
            self.append(Xid::NONE, Body::Erased)?;
        }
        Ok(())
    }
}

impl<R: ResourceManager> Engine<R> {
    /// Durably erases from the log what [`crate::Config::must_erase`] accepts of the transactions that are finished.
    /// If there is nothing of the kind it does no I/O.
    ///
    /// [`Engine::drain`] and [`Engine::flush`] do this too, and `undo-worker` does within seconds, unless all
    /// that there is to erase is [spared](View::spare_images).
    pub fn erase_finished(&self) -> Result<(), R::Error> {
        self.0.journal.table.lock().unerased.stop_sparing();
        Ok(self.0.journal.erase()?)
    }
}

impl<R: ResourceManager> View<'_, R> {
    /// For a purge that keeps a copy of the transaction's images anyway: lets them stay in the log until the next
    /// erasure. Call [`Engine::erase_finished`] when the copy goes.
    pub fn spare_images(&self) {
        if let Some(txn) = self.core.journal.table.lock().txns.get_mut(&self.xid()) {
            txn.spares_images = true;
        }
    }
}

impl<R: ResourceManager> Backlog<'_, R> {
    /// When [`Backlog::erase`] is due, if finished transactions have left something to erase.
    pub fn erasure_due_at(&self) -> Option<Instant> {
        self.0.journal.table.lock().unerased.due_at
    }

    /// Like [`Engine::erase_finished`], but a failure is logged, and makes the erasure due again later.
    pub fn erase(&self) {
        if let Err(error) = self.try_erase() {
            tracing::warn!(%error, "old bytes of finished transactions are still in the log");
        }
    }

    pub(crate) fn try_erase(&self) -> Result<()> {
        let journal = &self.0.journal;
        journal.table.lock().unerased.due_at = None;
        let erased = journal.erase();
        journal.table.lock().unerased.schedule();
        if self.erasure_due_at().is_some() {
            self.wake();
        }
        erased
    }
}
