//! Restoring a key to its image, from whatever state the disk is in.

mod content;
mod rescue;
mod slot;

use undo_txn::Undo;

use crate::Result;
use crate::dirty::Dirty;
use crate::image::Image;
use crate::key::Key;
use crate::tree::{Tree, decode_key};

impl Tree<'_> {
    pub(crate) fn restore(&self, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let key = decode_key(&undo.key)?;
        let restored = match key {
            Key::Slot(place) => self.restore_slot(place, Image::decode(&undo.image)?, undo, dirty),
            Key::Object(id) => self.restore_object(id, Image::decode(&undo.image)?, undo, dirty),
            Key::Block(id, offset) => self.restore_block(id, offset, Image::decode(&undo.image)?, undo, dirty),
            Key::Note { .. } => Ok(()),
        };
        restored.map_err(|error| error.at(self.path_for(key, undo)))
    }
}
