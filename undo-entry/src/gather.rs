//! Sorting a transaction's observations, as they are made or as they are read back from its shelf.
//!
//! The first observation of each name and each object counts.

use std::io::Result;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use undo_disk::{Id, Obj, PlaceBuf};
use undo_table::{Scratch, Table};

use crate::framing::{self, Reader};
use crate::observation::{Observation, Observed, SEALED, batch_name, batch_number};
use crate::{Facts, Object, OldBytes, Outcome};

/// A name in a directory, as a key.
pub type Name = (Id, Vec<u8>);

#[derive(Debug)]
pub struct Gathered {
    pub outcome: Outcome,
    /// What each name that the transaction has changed held on the side before, and on the side after.
    pub slots: Table<Name, [Option<Id>; 2]>,
    /// Further names of the objects. One counts only if it is not among the slots.
    pub names: Table<Name, Id>,
    pub objects: Table<Id, Sighting>,
    pub whole_bytes: Table<Id, OldBytes>,
    pub from_outside: Table<Id, ()>,
    pub bytes: Table<u128, ByteBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sighting {
    pub object: Object,
    /// See [`Observed::is_whole`].
    pub is_whole: bool,
}

impl Gathered {
    pub fn new(scratch: &Scratch, outcome: Outcome) -> Gathered {
        Gathered {
            outcome,
            slots: Table::keeping_first(scratch),
            names: Table::keeping_first(scratch),
            objects: Table::keeping_first(scratch),
            whole_bytes: Table::keeping_first(scratch),
            from_outside: Table::keeping_first(scratch),
            bytes: Table::keeping_first(scratch),
        }
    }

    /// Reads back the observations in `papers`. `None` if those of a commit are damaged.
    pub fn read(scratch: &Scratch, papers: &Obj, outcome: Outcome) -> Result<Option<Gathered>> {
        let mut all = Gathered::new(scratch, outcome);
        if outcome == Outcome::RolledBack {
            let mut numbers = Vec::new();
            papers.all_names::<std::io::Error>(|name| Ok((numbers.extend(batch_number(name)), true).1))?;
            numbers.sort_unstable();
            for number in numbers {
                // A batch that is missing or torn was never synced, so no restore has relied on it.
                all.add(framing::read(papers, &batch_name(number))?.unwrap_or_default())?;
            }
            return Ok(Some(all));
        } else if papers.lookup(SEALED)?.is_none() {
            return Ok(Some(all));
        }
        let Some(mut sealed) = Reader::open(papers, SEALED)? else { return Ok(None) };
        while let Some(batch) = sealed.value::<Vec<Observation>>()? {
            if batch.is_empty() {
                return Ok(Some(all));
            }
            all.add(batch)?;
        }
        Ok(None)
    }

    pub fn add(&mut self, batch: Vec<Observation>) -> Result<()> {
        let key = |place: PlaceBuf| (place.dir, place.name.into_vec());
        batch.into_iter().try_for_each(|observation| match observation {
            Observation::Slot { place, logged, live } if self.outcome == Outcome::Committed => {
                self.slots.insert(&key(place), &[logged, live])
            }
            Observation::Slot { place, logged, live } => self.slots.insert(&key(place), &[live, logged]),
            Observation::Name(id, place) => self.names.insert(&key(place), &id),
            Observation::Object(id, observed) => self.objects.insert(&id, &Sighting::of(*observed, self.outcome)),
            Observation::Bytes(digest, bytes) => self.bytes.insert(&digest, &bytes.into()),
            Observation::WholeBytes(id, bytes) => self.whole_bytes.insert(&id, &bytes),
            Observation::FromOutside(id) => self.from_outside.insert(&id, &()),
        })
    }
}

impl Sighting {
    fn of(Observed { live, logged, old_bytes, is_whole }: Observed, outcome: Outcome) -> Sighting {
        let differs = |logged: &Facts| !logged.has_attributes_of(&live) || logged.mtime != live.mtime;
        let logged = logged.filter(|logged| old_bytes.is_some() || differs(logged));
        let (after, before) = match (logged, outcome) {
            (Some(logged), Outcome::RolledBack) => (logged, Some(live)),
            (logged, _) => (live, logged),
        };
        Sighting { object: Object { before, old_bytes, ..Object::unchanged(after) }, is_whole }
    }
}
