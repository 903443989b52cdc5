//! Which entries are in effect.
//!
//! No entry is ever rewritten. The entry of an undo or a redo says in its tag which items of which entries it took
//! back or brought back, and the ledger replays those *effects*, oldest first. So it is right after any crash.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use undo_entry::{Outcome, Summary};
use undo_fs::archive::{Archive, ArchiveLock, Cause};

use crate::tag::{Effect, Items, Role, Tag, encode};
use crate::{Error, Kind, Result, catalog};

const FORGOTTEN: &str = "forgotten";

#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) summary: Summary,
    pub(crate) tag: Tag,
    /// The items that have been taken back.
    pub(crate) undone: Items,
}

impl Row {
    pub(crate) fn kind(&self) -> Kind {
        match (self.tag.role, self.summary.outcome) {
            (Role::Work, Outcome::Committed) => Kind::Committed,
            (Role::Work, Outcome::RolledBack) => Kind::RolledBack,
            (Role::Undo, _) => Kind::Undo,
            (Role::Redo | Role::RedoAsWork, _) => Kind::Redo,
        }
    }

    /// The items that are still in effect.
    pub(crate) fn remaining(&self) -> Items {
        self.undone.gaps(&(0..self.summary.items.max(1))).collect()
    }

    pub(crate) fn is_undone(&self) -> bool {
        !self.undone.is_empty() && self.remaining().is_empty()
    }
}

/// Every entry, and which of its items are in effect. A damaged entry has no row.
#[derive(Debug)]
pub(crate) struct Ledger {
    pub(crate) entries: BTreeMap<u64, Option<Row>>,
    /// The entries that have changed the tree and were forgotten while an older one stayed, with their effects.
    pub(crate) forgotten: BTreeMap<u64, Vec<Effect>>,
}

impl Ledger {
    pub(crate) fn load(archive: Archive) -> Result<Ledger> {
        Ledger::of(archive, catalog::load(archive)?)
    }

    /// [`Ledger::load`], for a caller that has loaded the catalog.
    pub(crate) fn of(archive: Archive, catalog: Vec<(u64, Option<Summary>)>) -> Result<Ledger> {
        // Damaged notes are ignored. An undone entry may then seem in effect, but its undo meets conflicts and harms
        // nothing.
        let notes =
            archive.read_file(FORGOTTEN).or_else(|error| if error.is_damage() { Ok(None) } else { Err(error) })?;
        let forgotten = notes.and_then(|bytes| postcard::from_bytes(&bytes).ok());
        let mut ledger = Ledger { entries: BTreeMap::new(), forgotten: forgotten.unwrap_or_default() };
        // The store itself deletes entries when an undo needs their space, and lists those only among the early
        // expiries.
        for expiry in archive.early_expiries()?.into_iter().filter(|expiry| expiry.cause == Cause::FullDisk) {
            ledger.forgotten.entry(expiry.number).or_default();
        }
        for (id, summary) in catalog {
            let row = summary
                .and_then(|summary| Some(Row { tag: Tag::decode(&summary.tag)?, summary, undone: Items::new() }));
            ledger.forgotten.remove(&id);
            ledger.entries.insert(id, row);
        }
        let own = ledger.rows().map(|(id, row)| (id, &row.tag.effects));
        let all: BTreeMap<_, _> = own.chain(ledger.forgotten.iter().map(|(&id, effects)| (id, effects))).collect();
        let effects: Vec<Effect> = all.into_values().flatten().cloned().collect();
        effects.iter().for_each(|effect| ledger.apply(effect));
        Ok(ledger)
    }

    /// Durably notes what must still be known of `ids` once they are deleted.
    pub(crate) fn note_forgotten(&self, lock: &ArchiveLock, ids: &BTreeSet<u64>) -> Result<()> {
        let Some(&oldest) = self.entries.keys().find(|id| !ids.contains(id)) else { return Ok(()) };
        if ids.iter().all(|&id| id < oldest) {
            return Ok(());
        }
        let mut forgotten = self.forgotten.clone().split_off(&oldest);
        for &id in ids.iter().filter(|&&id| id > oldest) {
            match self.row(id) {
                Ok(row) if row.kind() == Kind::RolledBack => {}
                row => _ = forgotten.insert(id, row.map(|row| row.tag.effects.clone()).unwrap_or_default()),
            }
        }
        Ok(lock.write_file(FORGOTTEN, &encode(&forgotten)?)?)
    }

    pub(crate) fn row(&self, id: u64) -> Result<&Row> {
        self.entries.get(&id).ok_or(Error::UnknownEntry(id))?.as_ref().ok_or_else(|| Error::unreadable(id))
    }

    /// The entries after `id` that have changed the tree, oldest first. Rollbacks are left out, since they leave the
    /// tree as they found it.
    pub(crate) fn later(&self, id: u64) -> Vec<u64> {
        let later = self.entries.range((Bound::Excluded(id), Bound::Unbounded));
        later
            .filter(|(_, row)| row.as_ref().is_none_or(|row| row.kind() != Kind::RolledBack))
            .map(|(&id, _)| id)
            .collect()
    }

    /// The sound entries, newest first.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (u64, &Row)> {
        self.entries.iter().rev().filter_map(|(&id, row)| Some((id, row.as_ref()?)))
    }

    fn apply(&mut self, effect: &Effect) {
        let Some(Some(row)) = self.entries.get_mut(&effect.entry) else { return };
        for range in effect.items.iter().cloned() {
            if effect.is_undone { row.undone.insert(range) } else { row.undone.remove(range) }
        }
    }

    /// Notes that `items` of entry `id` are taken back. Returns the effects of that.
    ///
    /// To take back a whole undo or redo also reverses what that did to other entries.
    pub(crate) fn take_back(&mut self, id: u64, items: Items) -> Result<Vec<Effect>> {
        let row = self.row(id)?;
        let mut effects = Vec::new();
        if row.undone.is_empty() && items == row.remaining() {
            let reversed = |effect: &Effect| Effect { is_undone: !effect.is_undone, ..effect.clone() };
            effects.extend(
                row.tag.effects.iter().rev().filter(|effect| self.entries.contains_key(&effect.entry)).map(reversed),
            );
        }
        effects.push(Effect { entry: id, items, is_undone: true });
        effects.iter().for_each(|effect| self.apply(effect));
        Ok(effects)
    }
}

/// Reduces `effects` to at most two for each entry, with the same outcome, so that undoing undos does not pile them up.
pub(crate) fn condense(effects: Vec<Effect>) -> Vec<Effect> {
    let mut net: BTreeMap<u64, [Items; 2]> = BTreeMap::new();
    for Effect { entry, items, is_undone } in effects {
        let [done, reversed] = {
            let [brought, taken] = net.entry(entry).or_default();
            if is_undone { [taken, brought] } else { [brought, taken] }
        };
        for range in items {
            reversed.gaps(&range).for_each(|gap| done.insert(gap));
            reversed.remove(range);
        }
    }
    // An entry whose effects cancel out keeps an empty effect, which records that its objects may have moved.
    let pair = |(entry, [brought, taken]): (u64, [Items; 2])| {
        let taken = (!taken.is_empty()).then_some(Effect { entry, items: taken, is_undone: true });
        let brought =
            (!brought.is_empty() || taken.is_none()).then_some(Effect { entry, items: brought, is_undone: false });
        brought.into_iter().chain(taken)
    };
    net.into_iter().flat_map(pair).collect()
}
