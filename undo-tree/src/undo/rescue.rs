//! `.undo/rescued/`: what undo must not destroy, and what it could not put back.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use undo_disk::{Id, Obj, Place, RenameFlag, bytes_of, path_of};
use undo_format::image::{Image, ObjectImage, SlotImage, State};
use undo_format::key::{Key, decode_key};
use undo_txn::{Undo, Xid};

use super::Restorer;
use super::content::{Old, old_range};
use crate::error::unless;
use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::stash::Bin;
use crate::read::observers::Observers;
use crate::read::old_copy::OldCopy;
use crate::{Error, Result};

const RESCUED: &[u8] = b"rescued";
/// Leaves room in a name for an identity and a suffix.
const MAX_NAME: usize = 180;

/// A path as one name: `etc/app.conf` becomes `etc%app.conf`. A `%` of its own is doubled.
pub(super) fn flatten(path: &Path) -> Vec<u8> {
    let escape = |byte| match byte {
        &b'/' => &b"%"[..],
        &b'%' => b"%%",
        byte => std::slice::from_ref(byte),
    };
    let name: Vec<u8> = bytes_of(path).iter().flat_map(escape).copied().collect();
    if name.is_empty() { b"%".into() } else { name[name.len().saturating_sub(MAX_NAME)..].into() }
}

/// Where the suffix of one of the [`variants`] starts.
fn variant_at(name: &[u8]) -> Option<usize> {
    let is_identity = |tail: &[u8]| tail.contains(&b'-') && tail.iter().all(|byte| b"0123456789-.".contains(byte));
    name.windows(2).rposition(|pair| pair == b".~").filter(|&at| is_identity(&name[at + 2..]))
}

/// The path that a rescued or discarded file came from, as far as its name tells.
///
/// `None` if the path was cut short or had a `%` next to a `/` or another `%`, or if the entry is a report, parts of
/// a file, or old bytes that undo could not put back.
pub fn rescued_from(name: &std::ffi::OsStr) -> Option<PathBuf> {
    const UNRESTORED: [&[u8]; 7] = [
        super::discards::PARTS,
        b".later-metadata",
        b".old-content",
        b".new-content",
        b".old-blocks",
        b".old-metadata",
        b".unrestored",
    ];
    let name = name.as_encoded_bytes();
    let stem = &name[..variant_at(name).unwrap_or(name.len())];
    let is_whole = stem != b"stash" && !UNRESTORED.iter().any(|suffix| stem.ends_with(suffix));
    let unescape = |run: &[u8]| match run {
        b"%" => Some(b'/'),
        b"%%" => Some(b'%'),
        [byte] => Some(*byte),
        _ => None,
    };
    let path: Vec<u8> = stem.chunk_by(|a, b| [*a, *b] == *b"%%").map(unescape).collect::<Option<_>>()?;
    let is_path = !path.split(|&byte| byte == b'/').any(|part| matches!(part, b"" | b"." | b".."));
    (is_whole && is_path && stem.len() < MAX_NAME).then(|| path_of(&path).into())
}

/// The names to try in turn, since many paths can flatten to one: `name`, then `name` with the object's identity, and
/// then with a number too.
fn variants(name: &[u8], id: Id) -> impl Iterator<Item = Vec<u8>> {
    let suffixes = [String::new(), format!(".~{id}")].into_iter().chain((2u64..).map(move |n| format!(".~{id}.{n}")));
    // A name that ends like a variant would lose that end in `rescued_from`.
    suffixes.skip(usize::from(variant_at(name).is_some())).map(move |suffix| [name, suffix.as_bytes()].concat())
}

/// Has `fill`, which must not replace anything, fill the first free variant of `name`. Returns that variant.
pub(super) fn fill_free_name(name: &[u8], id: Id, mut fill: impl FnMut(&[u8]) -> Result<()>) -> Result<Vec<u8>> {
    let mut variants = variants(name, id);
    loop {
        let name = variants.next().unwrap_or_default();
        if unless(Errno::EXIST, fill(&name))?.is_some() {
            return Ok(name);
        }
    }
}

/// Links `file` into `dir` under the first free variant of `name`, and returns that, unless it is linked there already.
pub(super) fn link_once(dir: &Obj, file: &Obj, name: &[u8]) -> Result<Option<Vec<u8>>> {
    for name in variants(name, file.id()) {
        match dir.lookup(&name)? {
            Some(other) if other.id() != file.id() => {}
            Some(_) => break,
            None => return Ok(dir.node.link(&name, &*file.node).map(|()| Some(name))?),
        }
    }
    Ok(None)
}

fn report(dir: &Obj, name: &[u8], why: &str) {
    metrics::counter!("undo_rescued_files_total").increment(1);
    tracing::warn!(kept_as = ?dir.trail.path().join(path_of(name)), "rescued {why}");
}

impl Files {
    /// The rescued files, relative to the root.
    pub fn rescued(&self, limit: usize) -> Result<Vec<PathBuf>> {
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

    pub(super) fn rescue_dir(&self, xid: Xid, dirty: &mut Dirty) -> Result<Obj> {
        self.rescue_dir_named(&xid.to_string(), dirty)
    }

    fn rescue_dir_named(&self, name: &str, dirty: &mut Dirty) -> Result<Obj> {
        let top = self.home.dir.own_dir(RESCUED)?;
        let dir = top.own_dir(name.as_bytes())?;
        self.touch(dirty, [&self.home.dir, &top, &dir]);
        Ok(dir)
    }

    /// Runs [`fill_free_name`] for a name in `dir`, and reports the rescue.
    pub(super) fn keep(
        &self,
        dir: &Obj,
        name: &[u8],
        id: Id,
        why: &str,
        fill: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        fill_free_name(name, id, fill).map(|name| report(dir, &name, why))
    }

    /// Makes durable whatever has been rescued for `xid`, also by a process that was killed.
    pub fn sync_rescued(&self, xid: Xid) -> Result<()> {
        let Some(top) = self.home.dir.lookup(RESCUED)? else { return Ok(()) };
        top.lookup(xid.to_string().as_bytes())?.map_or(Ok(()), |dir| self.sync_now([&self.home.dir, &top, &dir]))
    }

    /// Gives `dir` a link to `file`, which was at `path`, unless it has one.
    pub(super) fn rescue_link(&self, dir: &Obj, file: &Obj, path: &Path) -> Result<()> {
        link_once(dir, file, &flatten(path))?.inspect(|name| report(dir, name, "another program's file"));
        Ok(())
    }

    /// Moves `obj` from `from`, a directory of the archive, to the rescued files. `why` goes in the warning.
    pub fn rescue_from_history(&self, from: &Obj, obj: &Obj, why: &str) -> Result<()> {
        let (mut dirty, name) = (Dirty::default(), &obj.trail.name);
        let dir = self.rescue_dir_named("history", &mut dirty)?;
        self.sync(dirty)?;
        let rename = |to: &[u8]| Ok(from.node.rename(name, &*dir.node, to, RenameFlag::NoReplace)?);
        self.keep(&dir, &flatten(path_of(name)), obj.id(), why, rename)?;
        self.sync_now([&dir])
    }

    /// Links `obj`, or every file beneath it, among the rescued files, as if it came from `path`. A repeated call adds
    /// no links.
    pub fn rescue_by_links(&self, obj: &Obj, path: &Path, why: &str) -> Result<()> {
        let mut dirty = Dirty::default();
        let top = self.rescue_dir_named("history", &mut dirty)?;
        if !obj.is_dir() {
            self.touch(&mut dirty, [obj]);
            link_once(&top, obj, &flatten(path))?.inspect(|name| report(&top, name, why));
            return self.sync(dirty);
        }
        let name = [flatten(path), format!(".~{}", obj.id()).into_bytes()].concat();
        report(&top, &name, why);
        // Only the directories on the way to the present one are open.
        let mut way = vec![(obj.clone(), top.own_dir(&name)?, obj.names()?)];
        while let Some((from, to, names)) = way.last_mut() {
            self.touch(&mut dirty, [to]);
            match names.pop().map(|name| from.lookup(&name)).transpose()? {
                Some(Some(dir)) if dir.is_dir() => {
                    let inner = (dir.clone(), to.own_dir(&dir.trail.name)?, dir.names()?);
                    way.push(inner);
                }
                Some(Some(file)) => {
                    self.touch(&mut dirty, [&file]);
                    link_once(to, &file, &file.trail.name)?;
                }
                Some(None) => {}
                None => _ = way.pop(),
            }
        }
        self.sync(dirty)
    }

    pub fn rescue_shelf(&self, xid: Xid, dirty: &mut Dirty) -> Result<()> {
        self.touch(dirty, [&self.stash.top]);
        match self.shelve_single(xid, dirty) {
            Err(error) if super::is_undeletable(&error) => {
                tracing::warn!(%xid, %error, "a replaced file can be neither deleted nor moved, and stays in the stash");
            }
            shelved => shelved?,
        }
        let Some(shelf) = self.stash.shelf(xid)? else { return Ok(()) };
        if self.stash.is_empty(&shelf.0)? {
            return Ok(());
        }
        let dir = self.rescue_dir(xid, dirty)?;
        let rename = |name: &[u8]| {
            Ok(self.stash.top.node.rename(&shelf.0.trail.name, &*dir.node, name, RenameFlag::NoReplace)?)
        };
        self.keep(&dir, b"stash", shelf.0.id(), "what an abandoned transaction had set aside", rename)?;
        self.stash.forget_shelves();
        Ok(())
    }
}

impl Restorer<'_> {
    /// Moves to the rescued files an entry that the transaction cannot show to be its own.
    pub(super) fn rescue_entry(&self, from: &Obj, obj: &Obj, dirty: &mut Dirty) -> Result<()> {
        let path = self.tree.log.logged_path(from.id())?.join(path_of(&obj.trail.name));
        self.move_out(from, obj, &path, "another program's file", dirty)
    }

    fn move_out(&self, from: &Obj, obj: &Obj, path: &Path, why: &str, dirty: &mut Dirty) -> Result<()> {
        let dir = self.tree.files.rescue_dir(self.tree.view.xid(), dirty)?;
        self.tree.files.touch_slot(dirty, from, &obj.trail.name);
        let rename = |name: &[u8]| Ok(from.node.rename(&obj.trail.name, &*dir.node, name, RenameFlag::NoReplace)?);
        let lifted = &[from, obj][..1 + usize::from(obj.is_dir())];
        self.tree.files.keep(&dir, &flatten(path), obj.id(), why, |name| {
            self.tree.with_permissions_lifted(lifted, || rename(name))
        })
    }

    /// Keeps an image that cannot be restored.
    pub fn salvage(&self, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        const WHY: &str = "an image that cannot be restored";
        self.tree.files.part::<Arc<Observers>>().note_unrestored(undo.xid);
        let key = decode_key(&undo.key)?;
        let path = self.path_for(key, undo);
        let (suffix, image) = match key {
            Key::Slot(place) => {
                if let Some(id) = SlotImage::decode(&undo.image)?.occupant
                    && let Some((bin, obj)) = self.tree.files.stash.fetch(undo.xid, id, Bin::find)?
                {
                    return self.move_out(&bin, &obj, &path, "a file that cannot be put back", dirty);
                }
                (format!("{}-{:08x}.unrestored", place.dir, crc32fast::hash(place.name)), undo.image.to_vec())
            }
            Key::Block(id, _) | Key::Span(id, _) => {
                return self
                    .salvage_range(id, undo, || self.salvage_file(&path, &format!("{id}.old-blocks"), WHY, dirty));
            }
            Key::Object(id) => {
                let mut image = ObjectImage::decode(&undo.image)?;
                // The old values of xattrs that were changed later are in images of their own.
                if let State::Was(first, touched) = &mut image.state {
                    *first = self.tree.log.undone(undo.xid, id, first, *touched, first.clone())?;
                }
                (format!("{id}.old-metadata"), image.encode())
            }
            _ => return Ok(()),
        };
        let file = self.salvage_file(&path, &suffix, WHY, dirty)?;
        Ok(file.node.write_at(undo_format::describe(&undo.key, &image).as_bytes(), 0)?)
    }

    /// Writes the old bytes of a block or a span, if it had any, at their offsets in the file that `to` opens.
    pub(super) fn salvage_range(&self, id: Id, undo: &Undo, to: impl FnOnce() -> Result<Obj>) -> Result<()> {
        match old_range(undo)? {
            Some((range, Old::Logged(bytes))) => Ok(to()?.node.write_at(bytes, range.start)?),
            Some((range, Old::Copied)) => OldCopy::find(self.tree.files, undo.xid, id)?
                .map_or(Ok(()), |copy| copy.salvage(&to()?.node, range).map(drop)),
            Some((_, Old::Hole)) | None => Ok(()),
        }
    }

    /// Rescues `text`, which is what recovery knows of object `id`, where it leaves `place` as another program has it.
    pub fn rescue_left(
        &self,
        (id, place): (Id, Place),
        ending: &str,
        text: &[u8],
        why: &str,
        dirty: &mut Dirty,
    ) -> Result<()> {
        let path = self.tree.log.logged_path(place.dir)?.join(path_of(place.name));
        let file = self.salvage_file(&path, &format!("{id}.left.{ending}"), why, dirty)?;
        let written = file.node.write_at(text, 0);
        // A file that is cut short would pass for the whole text.
        if written.is_err() {
            self.tree.files.rescue_dir(self.tree.view.xid(), dirty)?.node.unlink(&file.trail.name)?;
        }
        Ok(written?)
    }

    /// Opens for writing the rescued file for `path` and `suffix`, and makes it if need be. All the blocks of an object
    /// go to one such file, which a repeated restore finds again, so `suffix` must be unique to the object or slot.
    pub(super) fn salvage_file(&self, path: &Path, suffix: &str, why: &str, dirty: &mut Dirty) -> Result<Obj> {
        let dir = self.tree.files.rescue_dir(self.tree.view.xid(), dirty)?;
        let name = [&flatten(path)[..], b".~", suffix.as_bytes()].concat();
        let file = match dir.lookup(&name)? {
            Some(file) => Obj { node: file.node.open(true)?, ..file },
            None => {
                let node = dir.node.make_file(0o600)?;
                dir.node.link(&name, &*node)?;
                report(&dir, &name, why);
                dir.entry(&name, node.clone(), node.stat()?)
            }
        };
        self.tree.files.touch_written(dirty, &file);
        Ok(file)
    }

    /// The best path that can be given for a key in a message.
    pub(super) fn path_for(&self, key: Key, undo: &Undo) -> PathBuf {
        let of_place = |place: Place| Ok(self.tree.log.logged_path(place.dir)?.join(path_of(place.name)));
        match key {
            Key::Slot(place) => of_place(place),
            Key::Object(_) => {
                ObjectImage::decode(&undo.image).map_err(Error::from).and_then(|image| of_place(image.place))
            }
            Key::Block(id, _) | Key::Span(id, _) => self.tree.log.logged_path(id),
            _ => Ok(PathBuf::new()),
        }
        .unwrap_or_default()
    }
}
