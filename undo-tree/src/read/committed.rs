//! Reading the committed state from a disk that also holds uncommitted changes.
//!
//! For each name, object and block that a read meets, it asks the index whether another transaction has changed it.
//! If so, that transaction's before-image stands in for the live data. An aborted transaction counts like an open one
//! until its key is restored, which is why a rollback takes effect at once. The latch keeps both still meanwhile.

use std::path::Path;

use rustix::io::Errno;
use undo_disk::{BLOCK, Obj, into_path};
use undo_format::attributes::Attributes;
use undo_format::image::{BlockImage, Image, ObjectImage, SlotImage, State};
use undo_format::key::Key;
use undo_state::{FileType, Metadata, Xattrs};
use undo_txn::Owner;

use crate::error::unless;
use crate::namespace::files::Files;
use crate::namespace::logged::Span;
use crate::namespace::tree::Tree;
use crate::namespace::walk::{Guide, resolve};
use crate::read::old_copy::OldCopy;
use crate::{Error, Result};

pub const MAY_READ: u32 = 0o400;
const MAY_SEARCH: u32 = 0o100;

/// The tree as a reader sees it: what is committed, and the changes of the transaction whose view it is.
#[derive(Clone, Copy)]
pub struct Committed<'a> {
    pub tree: &'a Tree<'a>,
}

impl Guide for Committed<'_> {
    fn files(&self) -> &Files {
        self.tree.files
    }

    fn top(&self) -> Result<Obj> {
        self.tree.root()
    }

    fn child(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        let Some(image) = self.tree.log.before_image(Key::Slot(dir.slot(name)))? else {
            return self.as_committed(dir, MAY_SEARCH, || Ok(dir.lookup(name)?));
        };
        let SlotImage { occupant: Some(id), moves_to, .. } = Image::decode(&image)? else { return Ok(None) };
        let obj = self.tree.locate_along(id, moves_to.as_slice())?;
        let obj = obj.ok_or_else(|| Error::Missing(format!("its committed version (inode {id})")))?;
        Ok(Some(dir.entry(name, obj.node, obj.stat)))
    }
}

impl Committed<'_> {
    /// The committed attributes, if another transaction has changed them. Their xattrs are right only if
    /// `live_xattrs` gives some.
    pub fn committed_with(
        &self,
        obj: &Obj,
        live_xattrs: impl FnOnce() -> Result<Option<Xattrs>>,
    ) -> Result<Option<Attributes>> {
        let owner = self.tree.view.owner(&Key::Object(obj.id()).encode())?;
        let Some(owner) = owner.filter(|owner| self.tree.log.is_anothers_change(owner)) else { return Ok(None) };
        let image = self.tree.view.image(&owner)?;
        let State::Was(was, touched) = ObjectImage::decode(&image)?.state else { return Ok(None) };
        let present = Attributes::new(&obj.stat, live_xattrs()?.unwrap_or_else(|| was.xattrs.clone()));
        self.tree.log.undone(owner.xid, obj.id(), &was, touched, present).map(Some)
    }

    pub fn committed(&self, obj: &Obj) -> Result<Option<Attributes>> {
        self.committed_with(obj, || Ok(None))
    }

    /// Runs `call`, past a denial that only another transaction's change of mode causes.
    pub fn as_committed<T>(&self, obj: &Obj, needed: u32, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        match call() {
            Err(error) if error.is(Errno::ACCESS) && self.committed(obj)?.is_some_and(|was| was.mode & needed != 0) => {
                self.tree.with_permissions_lifted(&[obj], call)
            }
            result => result,
        }
    }

    pub fn attributes(&self, obj: &Obj) -> Result<Attributes> {
        let all = unless(Errno::ACCESS, self.as_committed(obj, MAY_READ, || Ok(obj.node.xattrs()?)))?;
        let xattrs = all.map_or_else(|| readable_xattrs(obj), Ok)?;
        let committed = self.committed_with(obj, || Ok(Some(xattrs.clone())))?;
        Ok(committed.unwrap_or_else(|| Attributes::new(&obj.stat, xattrs)))
    }

    pub fn stat(&self, path: &Path) -> Result<Metadata> {
        self.metadata(resolve(self, path)?.existing()?)
    }

    pub fn metadata(&self, obj: &Obj) -> Result<Metadata> {
        let Attributes { mode, uid, gid, size, mtime, xattrs } = self.attributes(obj)?;
        let target = (obj.stat.kind == FileType::Symlink).then(|| obj.node.target()).transpose()?.map(into_path);
        let (kind, ino, nlink) = (obj.stat.kind, obj.stat.ino, obj.stat.nlink);
        Ok(Metadata { kind, mode, uid, gid, size, ino, nlink, mtime, target, xattrs })
    }

    /// Up to `len` bytes from `offset`, and whether they reach the end.
    pub fn read_file(&self, obj: &Obj, offset: u64, len: usize) -> Result<(Vec<u8>, bool)> {
        if self.tree.view.may_be_lost(&Key::Object(obj.id()).encode())? {
            return Err(std::io::Error::other(
                "a failed sync may have lost its bytes, which are yet to be written again",
            )
            .into());
        }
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
        let is_anothers = |owner: &Owner| self.tree.log.is_anothers_change(owner);
        for Span { range, copied_by, .. } in self.tree.log.spans(obj.id(), offset..end, usize::MAX, is_anothers)? {
            let from = range.start.max(offset);
            let part = &mut data[(from - offset) as usize..(range.end.min(end) - offset) as usize];
            match copied_by {
                Some(xid) => OldCopy::open(self.tree.files, xid, obj.id())?.read(part, from)?,
                None => part.fill(0),
            }
        }
        for start in (offset / BLOCK * BLOCK..end).step_by(BLOCK as usize) {
            if let Some(image) = self.tree.log.before_image(Key::Block(obj.id(), start))? {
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
}

fn readable_xattrs(obj: &Obj) -> Result<Xattrs> {
    let read = |name: Vec<u8>| Ok(unless(Errno::ACCESS, obj.node.xattr(&name))?.map(|value| (name, value)));
    obj.node.xattr_names()?.into_iter().map(read).filter_map(Result::transpose).collect()
}
