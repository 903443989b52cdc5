//! Keeping a database and its journals together.
//!
//! A journal holds changes to one version of its database. Beside any other version it corrupts that, as soon as a
//! program opens it. So a file does not go back beside a later journal, nor a journal beside a later database.
//!
//! A rollback leaves every file that is named after one in use. An undo may come weeks later, when `main.c` beside
//! `main` has long been edited, so it goes by the names that databases give their journals.

use undo_entry::{Item, Spot, When};
use undo_fs::FileType;
use undo_fs::archive::Hashing;

use super::Step;
use crate::draft::NodeId;
use crate::{Problem, Result};

/// What SQLite, DuckDB and their like append to the name of a database.
const JOURNALS: [&[u8]; 4] = [b"-wal", b"-journal", b".wal", b".journal"];
/// SQLite's index of its `-wal`. It holds nothing that counts by itself.
const SHARED_MEMORY: &[u8] = b"-shm";

fn suffixes() -> impl Iterator<Item = &'static [u8]> {
    JOURNALS.into_iter().chain([SHARED_MEMORY])
}

/// The name of the database, if `name` is that of a journal.
fn database_of(name: &[u8]) -> Option<&[u8]> {
    suffixes().find_map(|suffix| name.strip_suffix(suffix)).filter(|stem| !matches!(*stem, b"" | b"." | b".."))
}

/// The names of a database and all its journals, given any one of them.
pub(super) fn companions(name: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let stem = database_of(name).unwrap_or(name);
    suffixes().map(move |suffix| [stem, suffix].concat()).chain([stem.into()])
}

impl Step<'_, '_> {
    pub(super) fn guard_journals(&mut self) -> Result<()> {
        self.for_each_selected(|step, number, item| {
            let changes_bytes = item.before != item.after || item.object.old_bytes.is_some();
            if item.object.after.kind != FileType::File || !changes_bytes {
                return Ok(());
            }
            for spot in item.after.iter().chain(item.before.iter().filter(|&spot| Some(spot) != item.after.as_ref())) {
                let Some(dir) = step.staying_directory(spot.parent)? else { continue };
                match database_of(&spot.name) {
                    Some(database) if step.has_other_database(dir, spot, database)? => {
                        return step.leave(number, Problem::NotRestorable);
                    }
                    Some(_) => {}
                    None => step.take_later_journals(dir, spot, item)?,
                }
            }
            Ok(())
        })
    }

    /// The node of a directory, unless the step removes it. Anything new in a removed directory is a conflict anyway.
    fn staying_directory(&mut self, number: u32) -> Result<Option<NodeId>> {
        if self.selected.has(number) && self.entry.item(number)?.before.is_none() {
            Ok(None)
        } else {
            self.find(number)
        }
    }

    /// The entry's changed item of this name beside `spot`, before or after.
    fn item_beside(&self, spot: &Spot, name: &[u8]) -> Result<Option<u32>> {
        let left = self.entry.child(spot.parent, When::After, name)?;
        left.map_or_else(|| self.entry.child(spot.parent, When::Before, name), |item| Ok(Some(item)))
    }

    /// The file of this name, if it holds bytes that the entry did not leave there.
    fn later_file(&mut self, dir: NodeId, name: &[u8]) -> Result<Option<NodeId>> {
        let (draft, disk) = (&mut self.bench.draft, &mut self.bench.disk);
        if !draft.peek(disk, dir, name)?.is_some_and(|found| found.kind == FileType::File && found.size > 0) {
            return Ok(None);
        }
        let Some(node) = draft.child(disk, dir, name, Hashing::Skip)? else { return Ok(None) };
        Ok(self.is_later_work(node)?.then_some(node))
    }

    /// Whether the database will not be the one that the journal at `spot` was written for.
    fn has_other_database(&mut self, dir: NodeId, spot: &Spot, database: &[u8]) -> Result<bool> {
        match self.item_beside(spot, database)? {
            Some(item) if self.selected.has(item) => Ok(false),
            _ => Ok(self.later_file(dir, database)?.is_some()),
        }
    }

    /// Notes each later journal of the file at `spot` as a conflict, and takes it out of the draft.
    fn take_later_journals(&mut self, dir: NodeId, spot: &Spot, item: &Item) -> Result<()> {
        // If a selected file has replaced this one, the journals of the name are checked with that file, and not twice.
        if item.after.as_ref() != Some(spot)
            && let Some(successor) = self.entry.child(spot.parent, When::After, &spot.name)?
            && self.selected.has(successor)
            && self.entry.item(successor)?.object.after.kind == FileType::File
        {
            return Ok(());
        }
        let mut has_journal = false;
        for suffix in suffixes() {
            let name = [&spot.name[..], suffix].concat();
            if (suffix != SHARED_MEMORY || has_journal)
                && self.item_beside(spot, &name)?.is_none_or(|item| !self.selected.has(item))
                && let Some(journal) = self.later_file(dir, &name)?
            {
                has_journal = true;
                self.bench.conflict_at(journal, Problem::Journal)?;
                self.bench.remove(journal)?;
            }
        }
        Ok(())
    }
}
