//! Reading an object's state, and copying and comparing a file's bytes.

use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::time::Duration;

use twox_hash::XxHash3_128;
use undo_disk::{BLOCK, Disk, Handle, Identity, Obj, Stat};
use undo_entry::{Facts, OldBytes};
use undo_state::FileType;

use crate::finder::if_visible;

/// A file up to this size is known by its digest, and a larger one by its size and times.
pub(crate) const SMALL: u64 = 4 << 20;
/// File times come from a clock that lags by up to this.
pub(crate) const CLOCK_LAG: Duration = Duration::from_millis(20);
/// The command waits for a copy, so no more than this is copied of one file, unless a reflink can.
const MAX_COPIED: u64 = 1 << 30;
/// A copy leaves at least this much of the disk to the command.
const ELBOW_ROOM: u64 = 64 << 20;
const CHUNK: u64 = 1 << 20;
/// If one part in this many differs, the whole copy is kept.
const WHOLE_FROM: u64 = 16;

pub(crate) fn digest(bytes: &[u8]) -> u128 {
    XxHash3_128::oneshot(bytes)
}

pub(crate) fn is_large(stat: &Stat) -> bool {
    stat.kind == FileType::File && stat.size > SMALL
}

/// The object as of its lookup, with no digest.
pub(crate) fn facts(obj: &Obj) -> Result<Facts> {
    let Stat { kind, mode, uid, gid, size, nlink, mtime, ctime, .. } = obj.stat;
    let (ctime, xattrs) = (is_large(&obj.stat).then_some(ctime), if_visible(obj.node.xattrs())?.unwrap_or_default());
    let target = if kind == FileType::Symlink { obj.node.target()? } else { Vec::new() };
    let identity = Identity::of(&obj.stat);
    Ok(Facts { kind, identity, mode, uid, gid, size, nlink, mtime, ctime, xattrs, target, digest: None })
}

/// Opens a regular file for reading. `None` if it is none, may not be read, or is leased.
pub(crate) fn open(obj: &Obj) -> Result<Option<Obj>> {
    let node = (obj.stat.kind == FileType::File).then(|| if_visible(obj.node.open_at_once())).transpose()?;
    Ok(node.flatten().flatten().map(|node| Obj { node, ..obj.clone() }))
}

/// All the bytes of a small file that is open, as far as its `stat` goes.
pub(crate) fn read(file: &Obj) -> Result<Vec<u8>> {
    let mut bytes = vec![0; file.stat.size as usize];
    file.node.read_at(&mut bytes, 0).map(|_| bytes)
}

fn chunks(ranges: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    ranges.iter().flat_map(|it| it.clone().step_by(CHUNK as usize).map(|start| start..it.end.min(start + CHUNK)))
}

/// `range` of `file`, with zeros for what lies past its end.
fn read_range(file: &Handle, range: &Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_at(&mut bytes, range.start).map(|_| bytes)
}

pub(crate) fn digest_of(file: &Handle, ranges: &[Range<u64>]) -> Result<u128> {
    let mut hasher = XxHash3_128::new();
    chunks(ranges).try_for_each(|chunk| read_range(file, &chunk).map(|bytes| hasher.write(&bytes)))?;
    Ok(hasher.finish_128())
}

/// Where the first `size` bytes of `file` have data.
pub(crate) fn data_ranges(file: &Handle, size: u64) -> Result<Vec<Range<u64>>> {
    let mut ranges = Vec::<Range<u64>>::new();
    while let Some(start) = file.next_data(ranges.last().map_or(0, |last| last.end))?.filter(|&start| start < size) {
        ranges.push(start..file.next_hole(start)?.clamp(start + 1, size));
    }
    Ok(ranges)
}

/// Gives the empty file `copy` the first `size` bytes of `file`, with its holes. `bytes` has them, if they have been read.
pub(crate) fn copy(disk: &dyn Disk, file: &Handle, size: u64, bytes: Option<&[u8]>, copy: &Handle) -> Result<OldBytes> {
    let whole = |data, digest| OldBytes { data, digest, ..OldBytes::dense(0) };
    if bytes.is_none() && file.stat()?.size == size && copy.reflink(&**file, 0..size)? {
        return Ok(whole(data_ranges(copy, size)?, None));
    }
    let mut data = data_ranges(file, size)?;
    if let Some(bytes) = bytes {
        // A write that has come since the read must not part the copy from its digest.
        let is_dense_there =
            |gap: &Range<u64>| bytes[gap.start as usize..gap.end as usize].iter().any(|&byte| byte != 0);
        if gaps(&data, size).iter().any(is_dense_there) {
            data = OldBytes::dense(size).data;
        }
    }
    let (mut hasher, len) = (XxHash3_128::new(), data.iter().map(|it| it.end - it.start).sum::<u64>());
    if len > MAX_COPIED || len > SMALL && disk.space()?.is_some_and(|space| space.free < len + ELBOW_ROOM) {
        return Err(Error::new(ErrorKind::FileTooLarge, "it is too large to copy"));
    }
    for chunk in chunks(&data) {
        let known = bytes.map(|bytes| Ok(bytes[chunk.start as usize..chunk.end as usize].to_vec()));
        let part = known.unwrap_or_else(|| read_range(file, &chunk))?;
        hasher.write(&part);
        copy.write_at(&part, chunk.start)?;
    }
    Ok(whole(data, Some(hasher.finish_128())))
}

/// What the sorted `ranges` leave out of the first `size` bytes.
pub(crate) fn gaps(ranges: &[Range<u64>], size: u64) -> Vec<Range<u64>> {
    let starts = std::iter::once(0).chain(ranges.iter().map(|it| it.end));
    let ends = ranges.iter().map(|it| it.start).chain([size]);
    starts.zip(ends).map(|(start, end)| start..end.min(size)).filter(|gap| !gap.is_empty()).collect()
}

fn extend(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

/// The part of `saved`, which is all of an old version and lies in `old`, that differs from the `new` version. Each
/// comes with its size. `None` if they are the same.
pub(crate) fn difference(saved: &OldBytes, old: (&Handle, u64), new: (&Handle, u64)) -> Result<Option<OldBytes>> {
    let (mut parts, new_data) =
        (OldBytes { is_whole: false, data: Vec::new(), ..saved.clone() }, data_ranges(new.0, new.1)?);
    let (new_holes, mut differing) = (gaps(&new_data, new.1), 0);
    let is_new_hole =
        |at: u64| new_holes.get(new_holes.partition_point(|it| it.end <= at)).is_some_and(|it| it.start <= at);
    for chunk in chunks(&saved.data) {
        let (was, is) = (read_range(old.0, &chunk)?, read_range(new.0, &chunk)?);
        for (start, (was, is)) in
            chunk.step_by(BLOCK as usize).zip(was.chunks(BLOCK as usize).zip(is.chunks(BLOCK as usize)))
        {
            let end = start + was.len() as u64;
            if was != is || end > new.1 || is_new_hole(start) {
                extend(&mut parts.data, start..end);
                differing += end - start;
            }
        }
        if differing > old.1 / WHOLE_FROM {
            return Ok(Some(saved.clone()));
        }
    }
    for hole in gaps(&saved.data, old.1) {
        let filled = new_data[new_data.partition_point(|it| it.end <= hole.start)..].iter();
        let filled = filled.take_while(|it| it.start < hole.end);
        parts.holes.extend(filled.map(|it| it.start.max(hole.start)..it.end.min(hole.end)));
    }
    let is_same = parts.data.is_empty() && parts.holes.is_empty() && old.1 == new.1;
    parts.digest = Some(digest_of(old.0, &parts.data)?);
    Ok(Some(parts).filter(|_| !is_same))
}
