//! The ctimes that the store has found and left on large files.
//!
//! Old parts of a large file fit only the very version that their transaction left. A program can write to the file and
//! keep its size and mtime, but not its ctime. So history takes a ctime for a change, unless the store has caused it.
//! An entry seals the ctime of each file that it lists. But work that leaves a file as it was, such as a rollback or a move
//! there and back, does not list it, so the ctime that work leaves is noted here. And since the store's own work wipes out
//! another program's ctime, so is the ctime that it finds.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use undo_disk::{Identity, Obj, Unsynced};
use undo_entry::framing::{self, Writer};
use undo_format::image::MAX_HASHED;
use undo_format::key::Key;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::tree::Tree;
use undo_txn::{Owner, Phase};

use crate::archive::hook::HasArchive;
use crate::{FileType, Result, Timestamp};

const FILE: &[u8] = b"ctimes";
const MAX_NOTES: usize = 4096;

/// What the store knows of a large file's ctimes, besides the seals of entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NotedCtimes {
    /// The ctime that the latest work has left, last, and any later ones that were noted before it.
    pub left: Vec<Timestamp>,
    /// The ctimes that transactions have found, except those that such work had left.
    pub found: Vec<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Note {
    file: Identity,
    ctime: Timestamp,
    is_found: bool,
}

/// The notes that are not yet in the archive's file, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Ctimes(Mutex<Vec<Note>>);

fn add(notes: &mut Vec<Note>, note: Note) {
    if !note.is_found {
        // A recording's work is noted late. By then other work may have found its ctime, and left a later one.
        let is_outdated = |old: &Note| old.ctime == note.ctime || !old.is_found && old.ctime < note.ctime;
        notes.retain(|old| old.file != note.file || !is_outdated(old));
    } else if notes.iter().any(|old| (old.file, old.ctime) == (note.file, note.ctime)) {
        return;
    }
    notes.drain(..notes.len().saturating_sub(MAX_NOTES - 1));
    notes.push(note);
}

/// The notes in the archive's file, with the `unsaved` ones.
fn all(files: &Files, unsaved: &[Note]) -> Result<Vec<Note>> {
    let mut notes = files.archive().existing().map_or(Ok(None), |dir| framing::read(dir, FILE))?.unwrap_or_default();
    unsaved.iter().for_each(|&note| add(&mut notes, note));
    Ok(notes)
}

fn is_large(obj: &Obj, size: u64) -> bool {
    obj.stat.kind == FileType::File && size > MAX_HASHED
}

impl Ctimes {
    /// Notes the ctime that the store has left by changing or moving `obj`, if its `size` makes it a large file.
    pub(crate) fn note(&self, obj: &Obj, size: u64) -> Result<()> {
        if is_large(obj, size) {
            let stat = obj.node.stat()?;
            add(&mut self.0.lock(), Note { file: Identity::of(&stat), ctime: stat.ctime, is_found: false });
        }
        Ok(())
    }

    /// Notes the ctimes that a recording has found and left on a large file.
    pub(super) fn note_recorded(&self, file: Identity, [found, left]: [Timestamp; 2]) {
        let mut notes = self.0.lock();
        add(&mut notes, Note { file, ctime: found, is_found: true });
        add(&mut notes, Note { file, ctime: left, is_found: false });
    }

    /// Notes the ctime of a large file that a writer has looked up. A file that an unfinished transaction uses is
    /// skipped, since that transaction may have caused the ctime.
    pub(crate) fn note_found(&self, tree: &Tree, obj: &Obj) -> Result<()> {
        if !is_large(obj, obj.stat.size) || tree.files.archive().existing().is_none() {
            return Ok(());
        }
        let is_at_work = |user: &Owner| {
            tree.view.transaction(user.xid).is_some_and(|txn| !matches!(txn.phase, Phase::Committed | Phase::Reverted))
        };
        let owner = tree.view.owner(&Key::Object(obj.id()).encode())?;
        if !owner.iter().chain(&tree.log.lockers(obj.id())?).any(is_at_work) {
            add(&mut self.0.lock(), Note { file: Identity::of(&obj.stat), ctime: obj.stat.ctime, is_found: true });
        }
        Ok(())
    }

    pub(super) fn get(&self, files: &Files, file: Identity) -> Result<NotedCtimes> {
        let mut noted = NotedCtimes::default();
        for note in all(files, &self.0.lock())?.into_iter().filter(|note| note.file == file) {
            match note.is_found {
                true => noted.found.push(note.ctime),
                false => noted.left.push(note.ctime),
            }
        }
        Ok(noted)
    }

    /// Writes the new notes, to be synced with `dirty`. Undo must finish, so after a failure they wait for the next sync.
    pub(crate) fn save(&self, files: &Files, dirty: &mut Unsynced) {
        let mut unsaved = self.0.lock();
        let Some(dir) = files.archive().existing().filter(|_| !unsaved.is_empty()) else { return };
        match all(files, &unsaved)
            .and_then(|notes| Ok(Writer::new().value(&notes)?.write(&files.syncer, dir, FILE, dirty)?))
        {
            Ok(()) => unsaved.clear(),
            Err(error) => tracing::warn!(%error, "history may take a large file for changed that is not"),
        }
    }
}
