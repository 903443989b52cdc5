//! Copying another program's edit to `.undo/rescued/` before undo overwrites it.
//!
//! A copy can take long, so the restore that needs one is deferred, and the copy is made with no latch held. It gets
//! its name only when all of it is durable. It goes in parts, so that a worker can stop, and go on later.

use std::sync::Arc;

use parking_lot::Mutex;
use undo_disk::{Handle, Id, Obj};
use undo_format::attributes::Attributes;
use undo_state::Timestamp;
use undo_txn::Xid;

use super::Edits;
use crate::Result;
use crate::namespace::dirty::{Deferred, Dirty};
use crate::namespace::files::Files;
use crate::namespace::locations::{Lru, lru};

const CHUNK: usize = 256 << 10;
/// So much is copied between two syncs, and before a worker is asked whether to go on.
const PART: u64 = 8 << 20;
/// The most copies that are made of one file, since one that is written all the while would be copied for ever.
const MAX_COPIES: u32 = 16;
/// After a file's second copy, no copy is made that would take their total past this size.
const MAX_COPIED: u64 = 64 << 20;

/// What is being kept of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Part {
    Contents,
    Attributes,
}

#[derive(Debug)]
enum Source {
    File(Handle),
    Text(String),
}

/// A copy that is not finished.
#[derive(Debug)]
struct Copying {
    source: Source,
    name: Vec<u8>,
    /// The copy, and how far it has got.
    target: Option<(Obj, u64)>,
}

/// The copies that are made of one object for one transaction.
#[derive(Debug)]
pub struct Rescue {
    xid: Xid,
    id: Id,
    /// The size and mtime of the version that was copied last, or is being copied.
    version: (u64, Timestamp),
    copying: Option<Copying>,
    /// Whether a copy is finished, and the restore that asked for it has yet to come back. A copy serves that restore
    /// alone: a later one may have found an edit that kept the size and the mtime.
    is_awaited: bool,
    copies: u32,
    bytes: u64,
}

/// The most recently used rescues. One that is dropped unfinished starts again.
#[derive(Debug)]
pub(crate) struct Copies(Mutex<Lru<(Xid, Id, Part), SharedRescue>>);

type SharedRescue = Arc<Mutex<Rescue>>;

impl Default for Copies {
    fn default() -> Self {
        Copies(Mutex::new(lru(4096)))
    }
}

impl Edits<'_> {
    /// Returns true once this version of the file is kept, and false if there are too many copies. Until then it
    /// defers.
    pub(super) fn rescue_copy(&self, obj: &Obj, dirty: &mut Dirty) -> Result<bool> {
        let source = || Ok(Source::File(self.tree.with_permissions_lifted(&[obj], || Ok(obj.node.open(false)?))?));
        self.rescue_part(obj, Part::Contents, source, dirty)
    }

    /// Returns once a note of these attributes is kept. Until then it defers.
    pub(super) fn rescue_attributes(&self, obj: &Obj, attributes: &Attributes, dirty: &mut Dirty) -> Result<()> {
        self.rescue_part(obj, Part::Attributes, || Ok(Source::Text(format!("{attributes}\n"))), dirty).map(drop)
    }

    fn rescue_part(
        &self,
        obj: &Obj,
        part: Part,
        source: impl FnOnce() -> Result<Source>,
        dirty: &mut Dirty,
    ) -> Result<bool> {
        let (xid, id, version) = (self.tree.view.xid(), obj.id(), (obj.stat.size, obj.stat.mtime));
        let new =
            || Arc::new(Mutex::new(Rescue { xid, id, version, copying: None, is_awaited: false, copies: 0, bytes: 0 }));
        let shared = self.tree.files.part::<Copies>().0.lock().get_or_insert((xid, id, part), new).clone();
        // Whoever has the lock is copying, and must not be waited for under the latch.
        if let Some(mut rescue) = shared.try_lock().filter(|rescue| rescue.copying.is_none()) {
            let path = self.tree.log.logged_path(id)?;
            if std::mem::take(&mut rescue.is_awaited) && rescue.version == version {
                return Ok(true);
            } else if rescue.copies >= MAX_COPIES || rescue.copies >= 2 && rescue.bytes + obj.stat.size > MAX_COPIED {
                tracing::warn!(
                    ?path,
                    "another program keeps writing to it, so further copies are among the discarded files"
                );
                return Ok(false);
            }
            let suffix: &[u8] = if part == Part::Contents { b"" } else { b".later-metadata" };
            let name = [&super::rescue::flatten(&path), suffix].concat();
            (rescue.version, rescue.copying) = (version, Some(Copying { source: source()?, name, target: None }));
        }
        dirty.deferred = Some(shared);
        Err(self.tree.view.defer())
    }
}

impl Deferred for Mutex<Rescue> {
    fn run(&self, files: &Files, go_on: &dyn Fn() -> bool) -> Result<()> {
        self.lock().advance(files, go_on)
    }
}

impl Rescue {
    /// Copies one part, and more for as long as `go_on` says.
    fn advance(&mut self, files: &Files, go_on: &dyn Fn() -> bool) -> Result<()> {
        while let Some(copying) = &mut self.copying {
            // The target is taken out until its sync succeeds, so after a failure the copy starts again.
            let mut dirty = Dirty::default();
            let (dir, (size, mtime)) = (files.rescue_dir(self.xid, &mut dirty)?, self.version);
            let (copy, offset) = match copying.target.take() {
                Some(target) => target,
                None => dir
                    .node
                    .make_file(0o600)
                    .and_then(|node| Ok((dir.entry(&copying.name, node.clone(), node.stat()?), 0)))?,
            };
            files.touch_written(&mut dirty, &copy);
            let next = match &copying.source {
                Source::File(source) => copy_part(source, &copy.node, offset..size)?,
                Source::Text(text) => copy.node.write_at(text.as_bytes(), 0).map(|()| None)?,
            };
            if next.is_none() {
                copy.node.set_mtime(mtime)?;
            }
            files.sync(dirty)?;
            if let Some(next) = next {
                copying.target = Some((copy, next));
            } else {
                let mut dirty = Dirty::default();
                files.touch(&mut dirty, [&copy, &dir]);
                files.keep(&dir, &copying.name, self.id, "a later edit", |name| {
                    Ok(dir.node.link(name, &*copy.node)?)
                })?;
                files.sync(dirty)?;
                (self.copying, self.copies, self.bytes) = (None, self.copies + 1, self.bytes + size);
                self.is_awaited = true;
            }
            if !go_on() {
                break;
            }
        }
        Ok(())
    }
}

/// Copies a part of the data in `range`; holes stay holes. Returns where to go on, unless that was the last.
fn copy_part(from: &Handle, to: &Handle, range: std::ops::Range<u64>) -> Result<Option<u64>> {
    let (mut buffer, mut offset, mut copied) = (vec![0; CHUNK], range.start, 0);
    while let Some(start) = from.next_data(offset)?.filter(|&start| start < range.end) {
        if copied >= PART {
            return Ok(Some(start));
        }
        let wanted = from.next_hole(start)?.clamp(start + 1, range.end).min(start + CHUNK as u64) - start;
        let len = from.read_at(&mut buffer[..wanted as usize], start)?;
        to.write_at(&buffer[..len], start)?;
        (offset, copied) = (start + wanted, copied + wanted);
    }
    Ok(to.set_len(range.end).map(|()| None)?)
}
