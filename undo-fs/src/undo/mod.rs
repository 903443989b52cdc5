//! Restoring a key to its image, from whatever state the disk is in.

mod content;
mod copy;
mod edits;
mod purge;
mod rescue;
mod slot;

use undo_txn::Undo;

use crate::Result;
use crate::dirty::Dirty;
use crate::image::{BlockImage, HoleImage, Image};
use crate::key::{BLOCK, Key};
use crate::tree::{Tree, decode_key};
pub(crate) use copy::{Copies, SharedRescue};
pub(crate) use edits::{CLOCK_LAG, GRACE, MAX_HASHED};

impl Tree<'_> {
    pub(crate) fn restore(&self, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let key = decode_key(&undo.key)?;
        let restored = match key {
            Key::Slot(place) => self.restore_slot(place, Image::decode(&undo.image)?, undo, dirty),
            Key::Object(id) => self.restore_object(id, Image::decode(&undo.image)?, undo, dirty),
            Key::Block(id, offset) => {
                self.restore_range(id, offset..offset + BLOCK, BlockImage::decode(&undo.image)?.0, undo, dirty)
            }
            Key::Hole(id, end) => self.restore_range(id, HoleImage::decode(&undo.image)?.0..end, None, undo, dirty),
            _ => return Ok(()),
        };
        self.files.direct_readers.note_undone(undo.xid, key);
        restored.map_err(|error| error.at(self.path_for(key, undo)))
    }
}
