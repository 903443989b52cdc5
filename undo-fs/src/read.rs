//! Reads: the disk, with other transactions' changes replaced by their before-images.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rustix::io::Errno;
use undo_txn::Holder;

use crate::error::{errno, unless};
use crate::files::Files;
use crate::image::{Attributes, BlockImage, Image, ObjectImage, SlotImage, State};
use crate::key::{self, BLOCK, Key};
use crate::metadata::Pager;
use crate::object::{Obj, into_path};
use crate::tree::Tree;
use crate::walk::{Guide, is_home, resolve};
use crate::{Error, FileType, Metadata, Page, Result, Xattrs};

const MAY_READ: u32 = 0o400;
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
        let SlotImage { occupant: Some(id), moves_to } = Image::decode(&image)? else { return Ok(None) };
        let obj = self.locate_along(id, moves_to.as_slice())?;
        let obj = obj.ok_or_else(|| Error::Missing(format!("its committed version (inode {id})")))?;
        Ok(Some(dir.entry(name, obj.node, obj.stat)))
    }
}

impl Tree<'_> {
    fn is_anothers_change(&self, holder: &Holder) -> bool {
        holder.xid != self.view.xid() && holder.has_changed_it()
    }

    /// The committed attributes, if another transaction has changed them.
    fn committed(&self, obj: &Obj) -> Result<Option<Attributes>> {
        let holder = self.view.holder(&Key::Object(obj.id()).encode())?;
        let Some(holder) = holder.filter(|holder| self.is_anothers_change(holder)) else { return Ok(None) };
        match ObjectImage::decode(&self.view.image(&holder)?)?.state {
            State::Was(was) => self.changed_by(holder.xid, obj, was).map(Some),
            State::Made { .. } => Ok(None),
        }
    }

    /// Runs `call`, past a denial that only another transaction's change of mode causes.
    fn as_committed<T>(&self, obj: &Obj, needed: u32, mut call: impl FnMut() -> Result<T>) -> Result<T> {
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
        let attributes =
            self.committed(obj)?.map_or_else(|| readable_xattrs(obj).map(|x| Attributes::new(&obj.stat, x)), Ok)?;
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

    pub(crate) fn list(&self, path: &Path, after: Option<&[u8]>, limit: usize) -> Result<Page> {
        let target = resolve(self, path)?;
        let dir = target.existing()?;
        if !dir.is_dir() {
            return errno(Errno::NOTDIR);
        }
        self.as_committed(dir, MAY_READ, || self.entries(dir, after, limit))
    }

    pub(crate) fn entries(&self, dir: &Obj, after: Option<&[u8]>, limit: usize) -> Result<Page> {
        let mut pager = Pager::new(after, limit);
        dir.all_names(|name| {
            if pager.wants(name) && !is_home(dir, name) {
                let holder = self.view.holder(&Key::Slot(dir.slot(name)).encode())?;
                if !holder.is_some_and(|holder| self.is_anothers_change(&holder)) {
                    pager.offer(name, ());
                }
            }
            Ok(limit > 0 || pager.kept.is_empty())
        })?;
        let from = Key::Slot(dir.slot(after.unwrap_or_default())).encode();
        let wanted = |holder: &Holder| self.is_anothers_change(holder);
        self.find_key(&key::slots_of(dir.id()), &from, wanted, |key, holder| {
            let Key::Slot(place) = key else { return Ok(None) };
            if pager.wants(place.name) && SlotImage::decode(&self.view.image(holder)?)?.occupant.is_some() {
                pager.offer(place.name, ());
            }
            Ok(pager.is_past(place.name).then_some(()))
        })?;
        Ok(pager.finish(|name, ()| OsString::from_vec(name)))
    }
}

fn readable_xattrs(obj: &Obj) -> Result<Xattrs> {
    let read = |name: Vec<u8>| Ok(unless(Errno::ACCESS, obj.node.xattr(&name))?.map(|value| (name, value)));
    obj.node.xattr_names()?.into_iter().map(read).filter_map(Result::transpose).collect()
}
