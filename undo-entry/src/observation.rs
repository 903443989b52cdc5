//! What is noted of a transaction's changes while it still owns them. A manifest is made from these.

use serde::{Deserialize, Serialize};
use undo_disk::{Id, PlaceBuf};

use crate::{Facts, OldBytes};

/// The directory in an entry that has the observations, the copies and the manifest.
pub const PAPERS: &str = "papers";
/// The file with the observations of a transaction that is to commit, in batches. An empty one ends them.
pub const SEALED: &[u8] = b"sealed";

/// The file with one batch of a rollback's observations.
pub fn batch_name(number: usize) -> Vec<u8> {
    format!("displaced.{number}").into_bytes()
}

pub fn batch_number(name: &[u8]) -> Option<usize> {
    str::from_utf8(name).ok()?.strip_prefix("displaced.")?.parse().ok()
}

/// One fact about a transaction's changes. The order and types of these fields are part of the format.
#[derive(Debug, Serialize, Deserialize)]
pub enum Observation {
    /// A name that the transaction has changed: what the log says that it held, and what it holds.
    Slot {
        place: PlaceBuf,
        logged: Option<Id>,
        live: Option<Id>,
    },
    /// A name of an object. It counts only if the transaction has not changed that name.
    Name(Id, PlaceBuf),
    Object(Id, Box<Observed>),
    /// Contents for the manifest to hold, and their XXH3-128.
    Bytes(u128, #[serde(with = "serde_bytes")] Vec<u8>),
    /// See [`Object::whole_bytes`](super::Object::whole_bytes).
    WholeBytes(Id, OldBytes),
    /// A command has brought this older object in from outside the root.
    FromOutside(Id),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Observed {
    pub live: Facts,
    /// Present if the transaction has changed the object in place.
    pub logged: Option<Facts>,
    /// The bytes of the version that is displaced.
    pub old_bytes: Option<OldBytes>,
    /// Whether this is a directory that the transaction did not empty name by name.
    pub is_whole: bool,
}
