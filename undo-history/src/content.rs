//! The bytes of a file at some time: a file on the disk, with old bytes from entries laid over it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;
use undo_entry::{Facts, Object, OldBytes};
use undo_fs::archive::{Hashing, Inspector};
use undo_fs::{ErrorKind, FileType, Timestamp};

use crate::loaded::{Loaded, in_entry};
use crate::{Error, Result};

const PART: u64 = 1 << 20;

/// Old bytes that are laid over a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Patch {
    pub(crate) entry: u64,
    pub(crate) bytes: OldBytes,
    /// The data of `bytes`, if it has no file of its own.
    inline: Vec<u8>,
    /// See [`Object::copy_seal`].
    seal: Option<(u64, Timestamp)>,
    /// The file's length afterwards.
    pub(crate) size: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Content {
    /// The file in the tree or the archive that the patches lie on, unless they need none.
    pub(crate) base: Option<PathBuf>,
    /// In the order in which they are laid on.
    pub(crate) patches: Vec<Patch>,
    pub(crate) size: u64,
}

/// `ranges`, in pieces that fit in memory.
pub(crate) fn parts(ranges: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    ranges.iter().flat_map(|range| range.clone().step_by(PART as usize).map(|start| start..range.end.min(start + PART)))
}

/// Whether two objects hold the same: the same bytes, or the same target. Two directories always do.
///
/// A file that has no digest goes by its identity, size and mtime.
pub(crate) fn have_same_content(a: &Facts, b: &Facts) -> bool {
    a.kind == b.kind
        && match (a.kind, a.digest.zip(b.digest)) {
            (FileType::File, Some((a, b))) => a == b,
            (FileType::File, None) => (a.identity, a.size, a.mtime) == (b.identity, b.size, b.mtime),
            _ => a.target == b.target,
        }
}

impl Patch {
    /// The patch that lays `bytes` over a file. They are the old bytes of `object`, in part or whole.
    pub(crate) fn new(entry: &Loaded, object: &Object, bytes: &OldBytes) -> Result<Patch> {
        let digest = bytes.digest.filter(|_| bytes.path.is_empty() && !bytes.data.is_empty());
        let inline = entry.blame(digest.map_or(Ok(None), |digest| entry.manifest.bytes(digest)))?.unwrap_or_default();
        Ok(Patch { entry: entry.id, bytes: bytes.clone(), inline, seal: object.copy_seal, size: object.before().size })
    }

    /// The patch that gives a file these bytes, which come from `entry`.
    pub(crate) fn of_bytes(entry: u64, inline: Vec<u8>) -> Patch {
        let size = inline.len() as u64;
        Patch { entry, bytes: OldBytes::dense(size), inline, seal: None, size }
    }

    /// The old bytes in `range`, where the patch must have data.
    pub(crate) fn read(&self, disk: &Inspector, range: Range<u64>) -> Result<Vec<u8>> {
        let len = (range.end - range.start) as usize;
        let read = if self.bytes.path.is_empty() {
            let earlier = self.bytes.data.iter().map(|it| it.end.min(range.start).saturating_sub(it.start));
            Ok(self.inline.iter().skip(earlier.sum::<u64>() as usize).take(len).copied().collect())
        } else {
            disk.read(&in_entry(self.entry, &self.bytes.path), range.start, len)
        };
        match read {
            Ok(bytes) if bytes.len() == len => Ok(bytes),
            Ok(_) => Err(Error::damaged(self.entry, "a copy of old bytes is cut short")),
            Err(error) if error.kind() == ErrorKind::Io => {
                Err(Error::damaged(self.entry, format_args!("a copy of old bytes cannot be read: {error}")))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Whether its bytes are those that were kept.
    fn is_intact(&self, disk: &Inspector) -> Result<bool> {
        if let Some(digest) = self.bytes.digest {
            let mut hasher = XxHash3_128::new();
            parts(&self.bytes.data).try_for_each(|part| self.read(disk, part).map(|bytes| hasher.write(&bytes)))?;
            return Ok(hasher.finish_128() == digest);
        }
        let Some(seal) = self.seal else { return Ok(true) };
        let copy = disk.glance(&in_entry(self.entry, &self.bytes.path), Hashing::Skip)?;
        Ok(copy.is_some_and(|copy| (copy.size, copy.mtime) == seal))
    }
}

impl Content {
    /// Refuses patches that are not as they were kept. `path` names the file in the error.
    pub(crate) fn verify(&self, disk: &Inspector, path: impl FnOnce() -> Result<PathBuf>) -> Result<()> {
        for patch in &self.patches {
            if !patch.is_intact(disk)? {
                return Err(Error::altered(patch.entry, &path()?, ""));
            }
        }
        Ok(())
    }

    /// Up to `len` bytes from `offset`.
    pub(crate) fn read(&self, disk: &Inspector, offset: u64, len: usize) -> Result<Vec<u8>> {
        let (start, end) = (offset.min(self.size), offset.saturating_add(len as u64).min(self.size));
        let base: Option<&Path> =
            self.base.as_deref().filter(|_| self.patches.first().is_none_or(|it| !it.bytes.is_whole));
        let mut bytes = base.map_or(Ok(Vec::new()), |base| disk.read(base, start, (end - start) as usize))?;
        let within = |range: &Range<u64>| range.start.clamp(start, end)..range.end.clamp(start, end);
        let local = |range: &Range<u64>| (range.start - start) as usize..(range.end - start) as usize;
        bytes.resize((end - start) as usize, 0);
        for patch in &self.patches {
            for hole in patch.bytes.holes.iter().chain([&(patch.size..u64::MAX)]) {
                bytes[local(&within(hole))].fill(0);
            }
            for range in patch.bytes.data.iter().map(within).filter(|range| !range.is_empty()) {
                bytes[local(&range)].copy_from_slice(&patch.read(disk, range.clone())?);
            }
        }
        Ok(bytes)
    }

    /// The content of the file that `facts` describes, if the manifest of `entry` holds its bytes whole.
    pub(crate) fn inline(entry: &Loaded, facts: &Facts) -> Result<Option<Content>> {
        let bytes = entry.blame(facts.digest.map_or(Ok(None), |digest| entry.manifest.bytes(digest)))?;
        Ok(bytes.map(|bytes| Content { base: None, patches: vec![Patch::of_bytes(entry.id, bytes)], size: facts.size }))
    }
}
