//! The summaries of all entries. They are cached in one file, so that listing a thousand does not open each.

use std::collections::BTreeMap;

use undo_entry::Summary;
use undo_fs::archive::{Archive, ArchiveLock};

use crate::Result;

const NAME: &str = "catalog";
/// Rewriting the cache costs about as much as reading this many entries.
const SLACK: usize = 8;

/// Each entry's summary, oldest first. A damaged one has none.
pub(crate) fn load(archive: Archive) -> Result<Vec<(u64, Option<Summary>)>> {
    let numbers = archive.numbers()?;
    let cached = if numbers.len() > SLACK { archive.read_cache(NAME)? } else { None };
    let cached: Vec<(u64, Option<Summary>)> =
        cached.and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default();
    let (mut cached, mut misses) = (BTreeMap::from_iter(cached), 0);
    let summary = |number| match cached.remove(&number).flatten() {
        Some(summary) => Ok((number, Some(summary))),
        None => {
            archive.summary(number).inspect(|summary| misses += usize::from(summary.is_some())).map(|it| (number, it))
        }
    };
    let mut all = numbers.into_iter().map(summary).collect::<Result<Vec<_>, _>>()?;
    if all.iter().any(|(_, summary)| summary.is_none()) {
        // An entry that another thread has deleted since the listing is not damaged.
        let left = archive.numbers()?;
        all.retain(|(number, _)| left.binary_search(number).is_ok());
    }
    if let Some(lock) = (misses > SLACK).then(|| archive.try_lock()).flatten() {
        cache(&lock, &all);
    }
    Ok(all)
}

/// Writes the cache. Deleting an entry deletes the cache, so call this afterwards with the entries that are left.
pub(crate) fn cache(lock: &ArchiveLock, all: &[(u64, Option<Summary>)]) {
    let write = || Ok::<_, crate::Error>(lock.write_cache(NAME, &crate::tag::encode(all)?)?);
    if let Some(Err(error)) = (all.len() > SLACK).then(write) {
        tracing::debug!(%error, "the summaries of history are not cached");
    }
}
