//! A resource manager that is not about file operations: fixed-size records, updated in place in one file.
//!
//! docs/resource-manager.md walks through it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use undo_txn::{Engine, Error, ResourceManager, Transaction, Undo, View};

/// One record.
pub type Record = [u8; 64];

/// A file of records. A record's key is its number, and its image is its bytes.
#[derive(Debug)]
pub struct Records(File);

fn offset(number: u32) -> u64 {
    u64::from(number) * size_of::<Record>() as u64
}

fn damaged<T>(_: T) -> Error {
    Error::Damaged("a record's undo".into())
}

impl Records {
    /// Opens and recovers the table in the directory `dir`, with room for at least `count` records.
    pub fn open(dir: &Path, count: u32) -> Result<Engine<Records>, Error> {
        let file =
            fs::OpenOptions::new().read(true).write(true).create(true).truncate(false).open(dir.join("records"))?;
        if file.metadata()?.len() < offset(count) {
            file.set_len(offset(count))?;
            file.sync_all()?;
            File::open(dir)?.sync_all()?;
        }
        undo_recovery::open(dir.join("log"), Records(file))
    }

    /// What the file holds now, committed or not.
    fn live(&self, number: u32) -> Result<Record, Error> {
        let mut record = [0; 64];
        self.0.read_exact_at(&mut record, offset(number))?;
        Ok(record)
    }
}

impl ResourceManager for Records {
    type Error = Error;
    /// Whether the file needs a sync.
    type Dirty = bool;

    fn restore(&self, _: &View<Self>, undo: &Undo, dirty: &mut bool) -> Result<(), Error> {
        let number = u32::from_be_bytes(undo.key[..].try_into().map_err(damaged)?);
        *dirty = true;
        Ok(self.0.write_all_at(&undo.image, offset(number))?)
    }

    fn sync(&self, dirty: bool) -> Result<(), Error> {
        Ok(if dirty { self.0.sync_data() } else { Ok(()) }?)
    }
}

/// A record as it is committed, or as the view's own transaction has left it.
pub fn get(view: &View<Records>, number: u32) -> Result<Record, Error> {
    match view.before_image(&number.to_be_bytes())? {
        Some(image) => image[..].try_into().map_err(damaged),
        None => view.resource().live(number),
    }
}

/// Overwrites records, with one flush of the log for each thousand.
pub fn set(txn: &mut Transaction<Records>, changes: &[(u32, Record)]) -> Result<(), Error> {
    for batch in changes.chunks(1000) {
        txn.plan(|plan| {
            let save = |number: u32| plan.save(&number.to_be_bytes(), || plan.resource().live(number).map(Vec::from));
            batch.iter().try_for_each(|&(number, _)| save(number))
        })?;
        txn.apply(|view, dirty| {
            *dirty = true;
            Ok(batch.iter().try_for_each(|(number, record)| view.resource().0.write_all_at(record, offset(*number)))?)
        })?;
    }
    Ok(())
}
