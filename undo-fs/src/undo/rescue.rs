//! `.undo/rescued/`: what undo must not destroy, and what it could not put back.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use undo_txn::{Undo, Xid};

use crate::dirty::Dirty;
use crate::disk::{Handle, Stat};
use crate::error::unless;
use crate::files::Files;
use crate::image::{BlockImage, Image, ObjectImage, SlotImage};
use crate::key::{self, Key, Place};
use crate::object::{Obj, bytes_of, path_of};
use crate::stash::Bin;
use crate::tree::{Tree, decode_key};
use crate::{FileType, RenameFlag, Result, Timestamp};

const RESCUED: &[u8] = b"rescued";
/// A transaction logs the time twice a second, so its own changes are never this much later than the last one.
const GRACE: Duration = Duration::from_secs(3);
/// File times come from a clock that lags by up to a few ticks.
const CLOCK_LAG: Duration = Duration::from_millis(50);
/// Leaves room in a name for a suffix.
const MAX_NAME: usize = 220;
const COPY_CHUNK: usize = 256 << 10;

/// Whether another program changed a file after its transaction had stopped.
pub(super) fn is_late_edit(
    stat: &Stat,
    old_mtime: Option<Timestamp>,
    unattended: Option<&Range<SystemTime>>,
    now: SystemTime,
) -> bool {
    let Some(unattended) = unattended.filter(|_| stat.kind == FileType::File) else { return false };
    let stopped = Timestamp::from(unattended.start + GRACE);
    let before_undo = stat.ctime < (unattended.end - CLOCK_LAG).into();
    // Once undo has begun it changes ctimes itself, but it leaves no mtime but the old one.
    let has_new_mtime = stat.mtime > stopped && stat.mtime <= now.into() && Some(stat.mtime) != old_mtime;
    stat.ctime > stopped && (before_undo || has_new_mtime)
}

/// A path as one name: `etc/app.conf` becomes `etc%app.conf`.
fn flatten(path: &std::path::Path) -> Vec<u8> {
    let path = bytes_of(path);
    let tail = path[path.len().saturating_sub(MAX_NAME)..].iter();
    if path.is_empty() { b"%".into() } else { tail.map(|&byte| if byte == b'/' { b'%' } else { byte }).collect() }
}

/// `name`, then `name.~1`, and so on.
fn variants(name: Vec<u8>) -> impl Iterator<Item = Vec<u8>> {
    (0..).map(move |n: u64| if n == 0 { name.clone() } else { [&name[..], format!(".~{n}").as_bytes()].concat() })
}

fn report(dir: &Obj, name: &[u8], why: &str) {
    metrics::counter!("undo_rescued_files_total").increment(1);
    tracing::warn!(kept_as = ?dir.trail.path().join(path_of(name)), "rescued {why}");
}

impl Files {
    /// Keeps an edit that came just before a late undo from passing for undo's own change.
    pub(crate) fn outwait_clock(&self, stopped: SystemTime) {
        if self.disk.now() > stopped + GRACE {
            self.disk.pause(CLOCK_LAG);
        }
    }

    /// The rescued files, relative to the root.
    pub(crate) fn rescued(&self, limit: usize) -> Result<Vec<PathBuf>> {
        let (Some(top), mut paths) = (self.home.dir.lookup(RESCUED)?, Vec::new()) else { return Ok(Vec::new()) };
        let mut names = top.names()?;
        names.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
        for name in names {
            if let Some(dir) = top.lookup(&name)?.filter(|dir| dir.is_dir() && paths.len() < limit) {
                paths.extend(dir.names()?.iter().map(|name| dir.trail.path().join(path_of(name))));
            }
        }
        paths.truncate(limit);
        Ok(paths)
    }

    fn rescue_dir(&self, xid: Xid, dirty: &mut Dirty) -> Result<Obj> {
        let top = self.home.dir.own_dir(RESCUED)?;
        let dir = top.own_dir(xid.to_string().as_bytes())?;
        self.touch(dirty, [&self.home.dir, &top, &dir]);
        Ok(dir)
    }

    /// Has `fill`, which must not replace anything, fill the first free variant of `name` in `dir`.
    fn keep(&self, dir: &Obj, name: Vec<u8>, why: &str, mut fill: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        for name in variants(name) {
            if unless(Errno::EXIST, fill(&name))?.is_some() {
                report(dir, &name, why);
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn rescue_shelf(&self, xid: Xid, dirty: &mut Dirty) -> Result<()> {
        self.touch(dirty, [&self.stash.top]);
        let Some(shelf) = self.stash.shelf(xid)? else { return Ok(()) };
        if self.stash.is_empty(&shelf.0)? {
            return Ok(());
        }
        let dir = self.rescue_dir(xid, dirty)?;
        let rename = |name: &[u8]| {
            Ok(self.stash.top.node.rename(&shelf.0.trail.name, &*dir.node, name, RenameFlag::NoReplace)?)
        };
        self.keep(&dir, b"stash".into(), "what an abandoned transaction had set aside", rename)?;
        self.stash.forget_shelves();
        Ok(())
    }
}

impl Tree<'_> {
    /// Moves an entry that the transaction cannot show to be its own.
    pub(super) fn rescue_entry(&self, xid: Xid, from: &Obj, obj: &Obj, dirty: &mut Dirty) -> Result<()> {
        self.move_out(xid, from, obj, flatten(&obj.trail.path()), "another program's file", dirty)
    }

    fn move_out(&self, xid: Xid, from: &Obj, obj: &Obj, name: Vec<u8>, why: &str, dirty: &mut Dirty) -> Result<()> {
        let dir = self.files.rescue_dir(xid, dirty)?;
        self.files.touch(dirty, [from]);
        let rename = |name: &[u8]| Ok(from.node.rename(&obj.trail.name, &*dir.node, name, RenameFlag::NoReplace)?);
        self.files.keep(&dir, name, why, |name| self.insist(&[from, obj], || rename(name)))
    }

    /// Durably copies a file that undo is about to overwrite, unless this version of it has been copied.
    pub(super) fn rescue_copy(&self, xid: Xid, obj: &Obj) -> Result<()> {
        let mut dirty = Dirty::default();
        let (dir, name) = (self.files.rescue_dir(xid, &mut dirty)?, flatten(&obj.trail.path()));
        let mut earlier = variants(name.clone()).map_while(|name| dir.lookup(&name).transpose());
        if earlier
            .find(|copy| copy.as_ref().map_or(true, |copy| copy.stat.mtime == obj.stat.mtime))
            .transpose()?
            .is_none()
        {
            let node = dir.node.make_file(0o600)?;
            copy(&self.insist(&[obj], || Ok(obj.node.open(false)?))?, &node, obj.stat.size)?;
            node.set_mtime(obj.stat.mtime)?;
            let copy = dir.entry(&name, node.clone(), node.stat()?);
            // A name must not promise a copy that is not all there.
            self.files.sync_now([&copy])?;
            self.files.touch(&mut dirty, [&copy]);
            self.files.keep(&dir, name, "a later edit", |name| Ok(dir.node.link(name, &*node)?))?;
        }
        undo_txn::ResourceManager::sync(self.files, dirty)
    }

    /// Keeps an image that cannot be restored.
    pub(crate) fn salvage(&self, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let key = decode_key(&undo.key)?;
        let name = flatten(&self.path_for(key, undo));
        let (suffix, offset, bytes) = match key {
            Key::Slot(_) => {
                if let Some(id) = SlotImage::decode(&undo.image)?.occupant
                    && let Some((bin, obj)) = self.files.stash.fetch(undo.xid, id, Bin::find)?
                {
                    return self.move_out(undo.xid, &bin, &obj, name, "a file that cannot be put back", dirty);
                }
                (".unrestored", 0, crate::describe(&undo.key, &undo.image).into_bytes())
            }
            Key::Block(_, offset) => {
                (".old-blocks", offset, BlockImage::decode(&undo.image)?.0.unwrap_or_default().into())
            }
            _ => (".old-metadata", 0, crate::describe(&undo.key, &undo.image).into_bytes()),
        };
        if bytes.is_empty() {
            return Ok(());
        }
        let (dir, name) = (self.files.rescue_dir(undo.xid, dirty)?, [&name[..], suffix.as_bytes()].concat());
        let file = match dir.lookup(&name)? {
            Some(file) => Obj { node: file.node.open(true)?, ..file },
            None => {
                let node = dir.node.make_file(0o600)?;
                dir.node.link(&name, &*node)?;
                report(&dir, &name, "an image that cannot be restored");
                dir.entry(&name, node.clone(), node.stat()?)
            }
        };
        self.files.touch(dirty, [&file]);
        Ok(file.node.write_at(&bytes, offset)?)
    }

    /// The best path that can be given for a key in a message.
    pub(super) fn path_for(&self, key: Key, undo: &Undo) -> PathBuf {
        let of_place = |place: Place| {
            let dir = self.directory(place.dir).ok().flatten();
            dir.map_or_else(|| format!("inode-{}", place.dir).into(), |dir| dir.trail.path()).join(path_of(place.name))
        };
        match key {
            Key::Slot(place) | Key::Note { place, .. } => Some(of_place(place)),
            Key::Object(_) => ObjectImage::decode(&undo.image).ok().map(|image| of_place(image.place)),
            Key::Block(id, _) => {
                self.find_note(&key::notes_of(id), |place, _| Ok(Some(of_place(place)))).ok().flatten()
            }
        }
        .unwrap_or_default()
    }
}

/// Holes stay holes.
fn copy(from: &Handle, to: &Handle, size: u64) -> Result<()> {
    let (mut buffer, mut offset) = (vec![0; COPY_CHUNK], 0);
    to.set_len(size)?;
    while let Some(start) = from.next_data(offset)? {
        let len = from.read_at(&mut buffer, start)?;
        to.write_at(&buffer[..len], start)?;
        offset = start + len.max(1) as u64;
    }
    Ok(())
}
