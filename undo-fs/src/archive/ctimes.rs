//! The ctimes that the store's own rollbacks have left on large files.
//!
//! Old parts of a large file fit only the very version that their transaction left. A program can write to the file and
//! keep its size and mtime, but not its ctime. So history takes a ctime for a change, unless the store has caused it.
//! A commit seals the ctime in its entry. A rollback may leave no entry, so its ctimes are noted here.

use parking_lot::Mutex;

use super::framing::{self, Writer};
use crate::external::Identity;
use crate::files::Files;
use crate::namespace::object::Obj;
use crate::undo::MAX_HASHED;
use crate::write::dirty::Dirty;
use crate::{FileType, Result, Timestamp};

const FILE: &[u8] = b"ctimes";
const MAX_NOTES: usize = 4096;

/// Oldest first.
type Notes = Vec<(Identity, Timestamp)>;

/// The notes that are not yet in the archive's file.
#[derive(Debug, Default)]
pub(crate) struct Ctimes(Mutex<Notes>);

fn add(notes: &mut Notes, note: (Identity, Timestamp)) {
    notes.retain(|(identity, _)| *identity != note.0);
    notes.drain(..notes.len().saturating_sub(MAX_NOTES - 1));
    notes.push(note);
}

fn saved(files: &Files) -> Result<Notes> {
    Ok(files.archive.existing().map_or(Ok(None), |dir| framing::read(dir, FILE))?.unwrap_or_default())
}

impl Ctimes {
    /// Call it when undo has changed or moved `obj`, which has `size` bytes.
    pub(crate) fn note(&self, obj: &Obj, size: u64) -> Result<()> {
        if obj.stat.kind == FileType::File && size > MAX_HASHED {
            let stat = obj.node.stat()?;
            add(&mut self.0.lock(), (Identity { ino: stat.ino, born: stat.born }, stat.ctime));
        }
        Ok(())
    }

    pub(super) fn get(&self, files: &Files, identity: Identity) -> Result<Option<Timestamp>> {
        let unsaved = self.0.lock();
        Ok(unsaved.iter().chain(&saved(files)?).find(|note| note.0 == identity).map(|note| note.1))
    }

    /// Writes the new notes, to be synced with `dirty`. Undo must finish, so a failure only costs a later conflict.
    pub(crate) fn save(&self, files: &Files, dirty: &mut Dirty) {
        let mut unsaved = self.0.lock();
        let Some(dir) = files.archive.existing().filter(|_| !unsaved.is_empty()) else { return };
        let mut save = || {
            let mut notes = saved(files)?;
            unsaved.drain(..).for_each(|note| add(&mut notes, note));
            Writer::new().value(&notes)?.write(files, dir, FILE, dirty)
        };
        if let Err(error) = save() {
            tracing::warn!(%error, "history may take a large file that was rolled back for changed");
        }
    }
}
