//! Restoring an object's metadata and a file's blocks.

use undo_txn::Undo;

use super::rescue::is_late_edit;
use crate::dirty::Dirty;
use crate::image::{Attributes, BlockImage, Image, MendImage, ObjectImage, State};
use crate::key::{BLOCK, Id, Key, Role};
use crate::object::Obj;
use crate::tree::Tree;
use crate::{FileType, Result};

impl Tree<'_> {
    pub(super) fn restore_object(&self, id: Id, image: ObjectImage, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        if image.state == (State::Made { is_dir: false }) {
            return Ok(());
        }
        let (obj, was) = match (self.locate_along(id, &[image.place])?, image.state) {
            (Some(obj), State::Was(was)) => (obj, was),
            (Some(dir), State::Made { .. }) => return self.rescue_strangers(&dir, undo, dirty),
            (None, State::Was(_)) => return self.salvage(undo, dirty),
            (None, State::Made { .. }) => return Ok(()),
        };
        let was = self.changed_by(undo.xid, &obj, was)?;
        self.files.touch(dirty, [&obj]);
        if obj.stat.kind == FileType::File {
            self.rescue_if_edited(&obj, &was, undo)?;
            if obj.stat.size != was.size {
                self.insist(&[&obj], || Ok(obj.node.open(true)?))?.set_len(was.size)?;
                return self.put_back(&obj, obj.node.stat()?, &was);
            }
        }
        self.put_back(&obj, obj.stat, &was)
    }

    /// Rescues the entries of a directory that the transaction made, if it never touched their names.
    fn rescue_strangers(&self, dir: &Obj, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        for name in self.insist(&[dir], || Ok(dir.names()?))? {
            if self.own_image(Key::Slot(dir.slot(&name)))?.is_none()
                && let Some(stranger) = self.lookup(dir, &name)?
            {
                self.rescue_entry(undo.xid, dir, &stranger, dirty)?;
            }
        }
        Ok(())
    }

    fn rescue_if_edited(&self, obj: &Obj, was: &Attributes, undo: &Undo) -> Result<()> {
        let is_late = is_late_edit(&obj.stat, Some(was.mtime), undo.unattended.as_ref(), self.files.disk.now());
        if is_late && self.has_role(obj.id(), undo.xid, Role::Written)? {
            self.rescue_copy(undo.xid, obj)
        } else {
            Ok(())
        }
    }

    pub(super) fn restore_block(
        &self,
        id: Id,
        offset: u64,
        image: BlockImage,
        undo: &Undo,
        dirty: &mut Dirty,
    ) -> Result<()> {
        let own = self.own_image(Key::Object(id))?.filter(|_| undo.unattended.is_some());
        let own = own.as_deref().map(ObjectImage::decode).transpose()?;
        if let Some(ObjectImage { state: State::Made { .. }, .. }) = own {
            return Ok(());
        }
        let file = match dirty.last_written.take().filter(|last| last.id() == id) {
            Some(last) => Obj { stat: last.node.stat()?, ..last },
            None => match self.locate_along(id, own.as_ref().map(|own| own.place).as_slice())? {
                Some(obj) => Obj { node: self.insist(&[&obj], || Ok(obj.node.open(true)?))?, ..obj },
                None => return self.salvage(undo, dirty),
            },
        };
        // Writing changes the mtime, and clears setuid bits and capabilities.
        let present = self.attributes(&file)?;
        let size_limit = match own.map(|own| own.state) {
            Some(State::Was(was)) => {
                self.rescue_if_edited(&file, &was, undo)?;
                was.size.max(present.size)
            }
            _ if undo.unattended.is_none() => u64::MAX,
            // The metadata has been handed to a later transaction, so no image would put it right after a crash.
            _ => {
                let protected = self.view.protected();
                let protected = protected.as_deref().map(MendImage::decode).transpose()?;
                if protected.is_none_or(|protected| protected.id != id) {
                    self.protect(&file, present.mode, Some(present.clone()))?;
                }
                present.size
            }
        };
        self.files.touch(dirty, [&file]);
        let written = match image.0 {
            None if offset >= present.size => Ok(()),
            None => file.node.punch_hole(offset..offset + BLOCK),
            Some(old) => {
                let end = (offset + old.len() as u64).max(present.size).min(offset + BLOCK).min(size_limit);
                let mut bytes = old.to_vec();
                bytes.resize(end.saturating_sub(offset) as usize, 0);
                file.node.write_at(&bytes, offset)
            }
        };
        self.put_back(&file, file.node.stat()?, &present)?;
        dirty.last_written = Some(file);
        Ok(written?)
    }
}
