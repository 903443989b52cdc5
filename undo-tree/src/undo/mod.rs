//! Undo: putting back what a transaction changed, and deleting its stash once it has ended.
//!
//! The engine hands over one key and its before-image at a time. A restore does not reverse a change; it looks at the
//! disk, and makes the key hold the image. So it is right whichever changes survived a crash, and right when repeated.
//!
//! | to undo | see |
//! |---|---|
//! | a rename, link, create or removal | `slot` |
//! | a write, or a change of attributes | `content` |
//!
//! One thing may come out unlike its image: `redate` can give a file whose bytes change the present time.
//!
//! A rollback keeps all that it displaces: in history if the transaction is labelled, and otherwise among the
//! `discards`. `overwritten` copies bytes there, and `purge` moves files there. What `edits` shows to be
//! another program's is named, and kept for good by `rescue` and `copy`. `in_use` leaves alone a file that
//! another program is still working on.

mod content;
mod copy;
mod discards;
mod edits;
mod in_use;
mod links;
mod overwritten;
mod purge;
mod redate;
mod redo;
mod rescue;
mod seen;
mod slot;

use undo_format::image::{Image, ObjectImage, State};
use undo_format::key::{Key, decode_key};
use undo_txn::{Cause, Undo};

use crate::Result;
use crate::namespace::dirty::Dirty;
use crate::namespace::tree::Tree;
use crate::write::direct_readers::DirectReaders;
pub use discards::Discards;
pub use edits::Edits;
pub use in_use::note_writers;
pub use overwritten::Keepers;
pub use purge::{is_undeletable, max_depth, open_up, purge, purge_around};
pub use rescue::rescued_from;
pub use seen::Seen;

/// Objects' attributes can be restored in any order. Names and bytes keep the order of the log.
pub fn is_independent(key: &[u8], image: &[u8]) -> bool {
    let has_only_attributes =
        |image: ObjectImage| matches!(image.state, State::Was(_, Some(touched)) if !touched.has_contents());
    matches!(decode_key(key), Ok(Key::Object(_))) && ObjectImage::decode(image).is_ok_and(has_only_attributes)
}

/// Restores the keys of the transaction whose view `tree` has.
#[derive(Clone, Copy)]
pub struct Restorer<'a> {
    pub tree: &'a Tree<'a>,
}

impl Restorer<'_> {
    fn edits(&self) -> Edits<'_> {
        Edits { tree: self.tree }
    }

    pub fn restore(&self, undo: &Undo, dirty: &mut Dirty) -> Result<()> {
        let key = decode_key(&undo.key)?;
        if undo.cause() == Cause::Abort {
            if self.leave_if_in_use(key, undo, dirty).map_err(|error| error.at(self.path_for(key, undo)))? {
                // A command that has read the key has seen uncommitted data, even though undo leaves it.
                self.tree.files.part::<DirectReaders>().note_undone(undo.xid, key);
                return Ok(());
            }
            self.tree.files.history.before_restoring(self.tree, key, dirty)?;
        }
        let restored = match key {
            Key::Slot(place) => self.restore_slot(place, Image::decode(&undo.image)?, undo, dirty),
            Key::Object(id) => self.restore_object(id, Image::decode(&undo.image)?, undo, dirty),
            Key::Block(id, _) | Key::Span(id, _) => self.restore_range(id, undo, dirty),
            _ => return Ok(()),
        };
        self.tree.files.part::<DirectReaders>().note_undone(undo.xid, key);
        restored.map_err(|error| error.at(self.path_for(key, undo)))
    }
}
