//! Reads: the disk, with other transactions' changes replaced by their before-images.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use rustix::io::Errno;
use undo_txn::Owner;

use crate::attributes::Attributes;
use crate::error::unless;
use crate::files::Files;
use crate::image::{BlockImage, HoleImage, Image, ObjectImage, SlotImage, State};
use crate::key::{self, BLOCK, Id, Key};
use crate::object::{Obj, into_path};
use crate::tree::{Tree, decode_key};
use crate::walk::{Guide, resolve};
use crate::{Error, FileType, Metadata, Result, Xattrs};

pub(crate) const MAY_READ: u32 = 0o400;
const MAY_SEARCH: u32 = 0o100;

impl Guide for Tree<'_> {
    fn files(&self) -> &Files {
        self.files
    }

    fn top(&self) -> Result<Obj> {
        self.root()
    }

    fn child(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        let Some(image) = self.view.before_image(&Key::Slot(dir.slot(name)).encode())? else {
            return self.as_committed(dir, MAY_SEARCH, || dir.lookup(name));
        };
        let SlotImage { occupant: Some(id), moves_to, .. } = Image::decode(&image)? else { return Ok(None) };
        let obj = self.locate_along(id, moves_to.as_slice())?;
        let obj = obj.ok_or_else(|| Error::Missing(format!("its committed version (inode {id})")))?;
        Ok(Some(dir.entry(name, obj.node, obj.stat)))
    }
}

impl Tree<'_> {
    pub(crate) fn is_anothers_change(&self, owner: &Owner) -> bool {
        owner.xid != self.view.xid() && owner.has_changed_it()
    }

    /// The committed attributes, if another transaction has changed them. Their xattrs are right only if
    /// `live_xattrs` gives some.
    fn committed_with(
        &self,
        obj: &Obj,
        live_xattrs: impl FnOnce() -> Result<Option<Xattrs>>,
    ) -> Result<Option<Attributes>> {
        let owner = self.view.owner(&Key::Object(obj.id()).encode())?;
        let Some(owner) = owner.filter(|owner| self.is_anothers_change(owner)) else { return Ok(None) };
        let image = self.view.image(&owner)?;
        let State::Was(was, touched) = ObjectImage::decode(&image)?.state else { return Ok(None) };
        let present = Attributes::new(&obj.stat, live_xattrs()?.unwrap_or_else(|| was.xattrs.clone()));
        self.undone(owner.xid, obj.id(), &was, touched, present).map(Some)
    }

    fn committed(&self, obj: &Obj) -> Result<Option<Attributes>> {
        self.committed_with(obj, || Ok(None))
    }

    /// Runs `call`, past a denial that only another transaction's change of mode causes.
    pub(crate) fn as_committed<T>(&self, obj: &Obj, needed: u32, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        match call() {
            Err(error) if error.is(Errno::ACCESS) && self.committed(obj)?.is_some_and(|was| was.mode & needed != 0) => {
                self.insist(&[obj], call)
            }
            result => result,
        }
    }

    pub(crate) fn stat(&self, path: &Path) -> Result<Metadata> {
        let target = resolve(self, path)?;
        let obj = target.existing()?;
        // If the live mode hides them, those of the image stand in.
        let committed = self.committed_with(obj, || unless(Errno::ACCESS, obj.node.xattrs()))?;
        let attributes = committed.map_or_else(|| readable_xattrs(obj).map(|x| Attributes::new(&obj.stat, x)), Ok)?;
        let Attributes { mode, uid, gid, size, mtime, xattrs } = attributes;
        let target = (obj.stat.kind == FileType::Symlink).then(|| obj.node.target()).transpose()?.map(into_path);
        let (kind, ino, nlink) = (obj.stat.kind, obj.stat.ino, obj.stat.nlink);
        Ok(Metadata { kind, mode, uid, gid, size, ino, nlink, mtime, target, xattrs })
    }

    /// Up to `len` bytes from `offset`, and whether they reach the end.
    pub(crate) fn read(&self, path: &Path, offset: u64, len: usize) -> Result<(Vec<u8>, bool)> {
        self.read_file(resolve(self, path)?.regular_file()?, offset, len)
    }

    pub(crate) fn read_file(&self, obj: &Obj, offset: u64, len: usize) -> Result<(Vec<u8>, bool)> {
        let size = self.committed(obj)?.map_or(obj.stat.size, |was| was.size);
        let file = self.as_committed(obj, MAY_READ, || Ok(obj.node.open(false)?))?;
        let len = size.saturating_sub(offset).min(len as u64) as usize;
        let mut data = Vec::new();
        data.try_reserve_exact(len).map_err(std::io::Error::from)?;
        data.resize(len, 0);
        if len == 0 {
            return Ok((data, offset >= size));
        }
        // What another transaction has cut off reads as zeros here, and comes from its images below.
        file.read_at(&mut data, offset)?;
        let end = offset + len as u64;
        for (hole, _) in self.holes(obj.id(), offset..end, usize::MAX, |owner| self.is_anothers_change(owner))? {
            data[(hole.start.max(offset) - offset) as usize..(hole.end.min(end) - offset) as usize].fill(0);
        }
        for start in (offset / BLOCK * BLOCK..end).step_by(BLOCK as usize) {
            if let Some(image) = self.view.before_image(&Key::Block(obj.id(), start).encode())? {
                let from = start.max(offset);
                let old = BlockImage::decode(&image)?
                    .0
                    .and_then(|old| old.get((from - start) as usize..))
                    .unwrap_or_default();
                let part = &mut data[(from - offset) as usize..(end.min(start + BLOCK) - offset) as usize];
                let kept = old.len().min(part.len());
                part[..kept].copy_from_slice(&old[..kept]);
                part[kept..].fill(0);
            }
        }
        Ok((data, end >= size))
    }

    /// The first `limit` logged holes of a file that overlap `range`, and whose owner `wanted` accepts, each with its key.
    pub(crate) fn holes(
        &self,
        id: Id,
        range: Range<u64>,
        limit: usize,
        wanted: impl Fn(&Owner) -> bool,
    ) -> Result<Vec<(Range<u64>, Bytes)>> {
        let (mut from, mut holes) = (Key::Hole(id, range.start.saturating_add(1)).encode(), Vec::new());
        while holes.len() < limit
            && let Some((key, owner)) = self.view.scan(&key::holes_of(id), &from, 1, &wanted)?.pop()
            && let Key::Hole(_, end) = decode_key(&key)?
            && let HoleImage(start) = Image::decode(&self.view.image(&owner)?)?
            && start < range.end
        {
            from = key::after(&key);
            holes.push((start..end, key));
        }
        Ok(holes)
    }
}

fn readable_xattrs(obj: &Obj) -> Result<Xattrs> {
    let read = |name: Vec<u8>| Ok(unless(Errno::ACCESS, obj.node.xattr(&name))?.map(|value| (name, value)));
    obj.node.xattr_names()?.into_iter().map(read).filter_map(Result::transpose).collect()
}
