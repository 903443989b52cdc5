//! A stretch's journal: batches of notes, each with a checksum. The order and types of the fields are part of the format.

use std::io::Result;

use serde::{Deserialize, Serialize};
use undo_disk::{Id, Obj, PlaceBuf};
use undo_entry::framing::{Reader, Writer};
use undo_entry::{Facts, OldBytes};
use undo_state::Timestamp;

pub(crate) const JOURNAL: &[u8] = b"journal";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The entry's tag, and [`undo_disk::Disk::boot`].
    Began(Vec<u8>, Option<u128>),
    /// A name that is about to change, and what it holds.
    Slot(PlaceBuf, Option<Id>),
    /// An object that is older than the stretch.
    Found(Id, Box<Facts>),
    /// An object that the recording has made.
    Made(Id),
    /// The object that was just found has come in from outside, and whether the command had made it there.
    Arrived(Id, bool),
    Named(Id, PlaceBuf),
    /// An object that is about to change in place, as it is now.
    Altering(Id, Box<Facts>),
    /// The object's mtime is about to be set.
    Redating(Id),
    /// The file is about to be opened for writing, and whether only to append.
    Opening(Id, bool),
    Built(Id),
    Saved(Id, Box<Saved>),
    /// The object has one more link on the shelf.
    Shelved(Id),
    /// What a name holds now that its change is over.
    Left(PlaceBuf, Option<Id>),
    Sealed(Id, Box<Facts>),
    /// The object is about to change again.
    Unsealed(Id),
    /// The part of a large file's copy that differs from the file, if any does.
    Differs(Id, Option<OldBytes>),
    /// Contents for the manifest to hold, and their XXH3-128.
    Bytes(u128, Vec<u8>),
    Epilogue(Vec<u8>),
    Ended(Timestamp),
}

/// A file's bytes before the stretch first wrote it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    /// The digest for [`Facts`].
    pub(crate) digest: Option<u128>,
    pub(crate) bytes: OldBytes,
}

pub(crate) struct Journal {
    pub(crate) file: Obj,
    /// What goes at `offset`. It stays after a failed write, so that no batch is missing from the middle.
    unwritten: Writer,
    offset: u64,
    batch: Vec<Note>,
}

impl Journal {
    pub(crate) fn create(dir: &Obj) -> Result<Journal> {
        let node = dir.node.make_file(0o600)?;
        dir.node.link(JOURNAL, &*node)?;
        let file = dir.entry(JOURNAL, node.clone(), node.stat()?);
        Ok(Journal { file, unwritten: Writer::new(), offset: 0, batch: Vec::new() })
    }

    pub(crate) fn push(&mut self, note: Note) {
        self.batch.push(note);
    }

    pub(crate) fn is_written(&self) -> bool {
        self.batch.is_empty() && self.unwritten.in_memory() == 0
    }

    /// Hands the notes to the kernel, so that they outlive this process.
    pub(crate) fn write(&mut self) -> Result<()> {
        if !self.batch.is_empty() {
            self.unwritten.push(&std::mem::take(&mut self.batch))?;
        }
        self.unwritten.write_at(&self.file, self.offset)?;
        self.offset += std::mem::replace(&mut self.unwritten, Writer::headless()).in_memory();
        Ok(())
    }
}

/// Shows `visit` the notes in the stretch `dir`, up to the first batch that is torn.
pub(crate) fn replay(dir: &Obj, mut visit: impl FnMut(Note) -> Result<()>) -> Result<()> {
    let Some(mut reader) = Reader::open(dir, JOURNAL)? else { return Ok(()) };
    while let Some(batch) = reader.value::<Vec<Note>>()? {
        batch.into_iter().try_for_each(&mut visit)?;
    }
    Ok(())
}
