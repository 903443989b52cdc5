//! Reading a transaction's observations back from its shelf.
//!
//! There can be millions. An object's facts take several times the memory when decoded, so they stay encoded until the
//! manifest is written. The few that decide a manifest's shape are copied into a [`Brief`].

use foldhash::HashMap;

use super::capture::{batch_name, batch_number};
use super::framing::{self, Reader};
use super::observe::{Observation, Observed, SEALED};
use super::{Facts, Object, Outcome};
use crate::format::key::{Id, PlaceBuf};
use crate::namespace::object::Obj;
use crate::{FileType, Result};

/// A name, and what it held on the side before and on the side after.
pub(super) type Name = (PlaceBuf, [Option<Id>; 2]);

#[derive(Default)]
pub(super) struct Gathered {
    /// The names that the transaction has changed.
    pub(super) slots: Vec<Name>,
    /// Further names of the objects. One counts only if it is not among the slots.
    pub(super) names: Vec<Name>,
    pub(super) objects: Objects,
}

/// The first observation of each object.
#[derive(Default)]
pub(super) struct Objects {
    pub(super) briefs: HashMap<Id, Brief>,
    encoded: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) struct Brief {
    /// Where its [`Object`] starts in [`Objects::encoded`].
    offset: usize,
    pub(super) is_dir: bool,
    pub(super) is_altered: bool,
    /// See [`Observed::is_whole`].
    pub(super) is_whole: bool,
}

impl Objects {
    pub(super) fn is(&self, id: Id, what: impl Fn(&Brief) -> bool) -> bool {
        self.briefs.get(&id).is_some_and(what)
    }

    pub(super) fn decode(&self, brief: Brief) -> Result<Object> {
        Ok(postcard::from_bytes(&self.encoded[brief.offset..]).map_err(std::io::Error::other)?)
    }

    fn add(&mut self, id: Id, observed: Observed, outcome: Outcome) -> Result<()> {
        let Observed { live, logged, old_bytes, is_whole } = observed;
        let differs = |logged: &Facts| !logged.has_attributes_of(&live) || logged.mtime != live.mtime;
        let is_altered = old_bytes.is_some() || logged.as_ref().is_some_and(differs);
        let is_dir = live.kind == FileType::Dir;
        let (after, before) = match (logged.filter(|_| is_altered), outcome) {
            (Some(logged), Outcome::RolledBack) => (logged, Some(live)),
            (logged, _) => (live, logged),
        };
        let object = Object { after, before, old_bytes, is_unlisted: is_whole && outcome == Outcome::RolledBack };
        self.briefs.insert(id, Brief { offset: self.encoded.len(), is_dir, is_altered, is_whole });
        self.encoded.extend(framing::encode(&object)?);
        Ok(())
    }
}

impl Gathered {
    pub(super) fn read(papers: &Obj, outcome: Outcome) -> Result<Gathered> {
        let mut all = Gathered::default();
        if outcome == Outcome::RolledBack {
            let mut numbers: Vec<usize> = papers.names()?.iter().filter_map(|name| batch_number(name)).collect();
            numbers.sort_unstable();
            for number in numbers {
                // A batch that is missing or torn was never synced, so no restore has relied on it.
                all.add(framing::read(papers, &batch_name(number))?.unwrap_or_default(), outcome)?;
            }
            return Ok(all);
        }
        if papers.lookup(SEALED)?.is_none() {
            return Ok(all);
        }
        if let Some(mut sealed) = Reader::open(papers, SEALED)? {
            while let Some(batch) = sealed.value::<Vec<Observation>>()? {
                if batch.is_empty() {
                    return Ok(all);
                }
                all.add(batch, outcome)?;
            }
        }
        tracing::warn!("these changes cannot be kept in history, since what was noted of them is damaged");
        Ok(Gathered::default())
    }

    fn add(&mut self, batch: Vec<Observation>, outcome: Outcome) -> Result<()> {
        for observation in batch {
            match observation {
                Observation::Slot { place, logged, live } => self
                    .slots
                    .push((place, if outcome == Outcome::Committed { [logged, live] } else { [live, logged] })),
                Observation::Name(id, place) => self.names.push((place, [Some(id); 2])),
                Observation::Object(id, _) if self.objects.briefs.contains_key(&id) => {}
                Observation::Object(id, observed) => self.objects.add(id, *observed, outcome)?,
            }
        }
        Ok(())
    }
}
