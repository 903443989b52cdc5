//! Reading a manifest of format 2, which is one value that holds all items. The file is left as it is.
//!
//! The order and types of the fields here are those of that format.

use std::io::Result;

use foldhash::HashSet;
use serde::Deserialize;
use undo_state::Timestamp;
use undo_table::Scratch;

use crate::framing::Reader;
use crate::observation::PAPERS;
use crate::{Counts, Facts, Item, Kept, Manifest, Object, OldBytes, Outcome, Spot, Summary};

pub(crate) const VERSION: u32 = 2;

#[derive(Deserialize)]
struct OldSummary {
    time: Timestamp,
    outcome: Outcome,
    tag: Vec<u8>,
    counts: Counts,
    items: u32,
    bytes: u64,
}

#[derive(Deserialize)]
struct OldManifest {
    items: Vec<OldItem>,
    objects: Vec<OldObject>,
}

#[derive(Deserialize)]
struct OldItem {
    object: u32,
    before: Option<Spot>,
    after: Option<Spot>,
    kept: Option<Kept>,
}

#[derive(Deserialize)]
struct OldObject {
    after: Facts,
    before: Option<Facts>,
    old_bytes: Option<OldBytes>,
    is_unlisted: bool,
}

/// What the entry keeps of its shelf.
#[derive(Deserialize)]
struct Needed {
    paths: Vec<(Vec<u8>, bool)>,
    copies: Vec<String>,
}

pub(crate) fn summary(reader: &mut Reader) -> Result<Option<Summary>> {
    Ok(reader.value()?.map(|OldSummary { time, outcome, tag, counts, items, bytes }| Summary {
        time,
        outcome,
        tag,
        epilogue: Vec::new(),
        counts,
        items,
        bytes,
        has_built: false,
        is_incomplete: false,
    }))
}

/// Reads the manifest that follows the summary. Each item keeps its number, by which later entries refer to it.
pub(crate) fn manifest(reader: &mut Reader, scratch: &Scratch, outcome: Outcome) -> Result<Option<Manifest>> {
    let (Some(OldManifest { items, objects }), Some(Needed { paths, copies })) = (reader.value()?, reader.value()?)
    else {
        return Ok(None);
    };
    let was_there: HashSet<u32> = items.iter().filter(|item| item.before.is_some()).map(|item| item.object).collect();
    let mut manifest = Manifest::new(scratch, outcome);
    for (number, OldItem { object: index, before, after, kept }) in (0..).zip(items) {
        let Some(old) = objects.get(index as usize) else { return Ok(None) };
        let mut object = Object {
            before: old.before.clone(),
            old_bytes: old.old_bytes.clone(),
            is_unlisted: old.is_unlisted,
            was_there: was_there.contains(&index),
            // Format 2 has no notes of the ctimes that the store's own rollbacks cause, so its ctimes prove nothing.
            ..Object::unchanged(Facts { ctime: None, ..old.after.clone() })
        };
        object.note_if_whole();
        manifest.add(number, &Item { before, after, kept, object })?;
    }
    let copies = copies.into_iter().map(|name| (format!("{PAPERS}/{name}").into_bytes(), true));
    paths.into_iter().chain(copies).try_for_each(|(path, is_whole)| manifest.shelf.insert(&path, &is_whole))?;
    manifest.settle()?;
    Ok(Some(manifest))
}
