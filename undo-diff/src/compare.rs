//! How two versions of an object differ.

use crate::{Error, Result};
use serde::Serialize;
use undo_state::Metadata;

use crate::pair::Pair;
use crate::version::Version;

/// A larger file counts as binary, as it does in git, because comparing lines takes both versions into memory.
const MAX_TEXT: u64 = 512 << 20;

/// One way in which two versions can differ. These are the values of `differs` in the JSON output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Aspect {
    Type,
    Content,
    /// The content may differ: the bytes that would tell were not kept.
    ContentNotKept,
    Mode,
    Owner,
    Xattrs,
    Mtime,
}

/// Turns the error [`Error::NotKept`] into `None`.
pub(crate) fn if_kept<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotKept) => Ok(None),
        result => result.map(Some),
    }
}

/// Every way in which the versions differ. `same_bytes` is given if it is known without reading them.
pub(crate) fn aspects(old: &Version, new: &Version, same_bytes: Option<bool>) -> Result<Vec<Aspect>> {
    let content = if old.stat.kind != new.stat.kind {
        Some(Aspect::Type)
    } else if old.is_dir() {
        (!old.is_same_object(new)).then_some(Aspect::Content)
    } else {
        match if_kept(same_bytes.map_or_else(|| have_same_bytes(old, new), Ok))? {
            Some(true) => None,
            Some(false) => Some(Aspect::Content),
            None => Some(Aspect::ContentNotKept),
        }
    };
    Ok(content.into_iter().chain(metadata_aspects(&old.stat, &new.stat)).collect())
}

pub(crate) fn metadata_aspects(old: &Metadata, new: &Metadata) -> Vec<Aspect> {
    let checks = [
        (Aspect::Mode, old.mode != new.mode),
        (Aspect::Owner, (old.uid, old.gid) != (new.uid, new.gid)),
        (Aspect::Xattrs, old.xattrs != new.xattrs),
        (Aspect::Mtime, old.mtime != new.mtime),
    ];
    checks.into_iter().filter_map(|(aspect, differs)| differs.then_some(aspect)).collect()
}

fn have_same_bytes(a: &Version, b: &Version) -> Result<bool> {
    if a.stat.size != b.stat.size {
        return Ok(false);
    }
    // The two states may cut their parts at different offsets, so `ahead` holds what `b` has given beyond `a`.
    let (mut parts_of_b, mut ahead) = (b.parts(), Vec::new());
    for part in a.parts() {
        let part = part?;
        while ahead.len() < part.len() {
            let Some(more) = parts_of_b.next() else { return Ok(false) };
            ahead.extend(more?);
        }
        if !ahead.starts_with(&part) {
            return Ok(false);
        }
        ahead.drain(..part.len());
    }
    Ok(true)
}

/// What became of a pair's bytes. A missing version counts as an empty one.
pub(crate) enum Content {
    Same,
    Text { old: Vec<u8>, new: Vec<u8> },
    Binary,
    NotKept,
}

impl Content {
    pub(crate) fn of(pair: &Pair) -> Result<Content> {
        let compare = || {
            if let Pair::Changed { old, new, same_bytes } = pair
                && (old.is_dir() || same_bytes.map_or_else(|| have_same_bytes(old, new), Ok)?)
            {
                return Ok(Content::Same);
            }
            let Some(old) = text(pair.before())? else { return Ok(Content::Binary) };
            let Some(new) = text(pair.after())? else { return Ok(Content::Binary) };
            Ok(if old == new { Content::Same } else { Content::Text { old, new } })
        };
        Ok(if_kept(compare())?.unwrap_or(Content::NotKept))
    }
}

/// All of a version's bytes, or `None` if it is binary. Text is anything without a NUL, in any encoding.
fn text(version: Option<&Version>) -> Result<Option<Vec<u8>>> {
    if version.is_some_and(|version| version.stat.size > MAX_TEXT) {
        return Ok(None);
    }
    let mut text = Vec::new();
    for part in version.into_iter().flat_map(Version::parts) {
        let part = part?;
        if part.contains(&0) {
            return Ok(None);
        }
        text.extend(part);
    }
    Ok(Some(text))
}
